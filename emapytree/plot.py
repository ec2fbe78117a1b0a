"""Pictures of schedules. Needs the `plot` extra."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ._base import arguments, errors
from .posthoc import _profiles
from .schedules import _checked, _Given

__all__ = ["schedules"]


def schedules(named: _Given | Mapping[str, _Given], steps: int) -> Any:
    """Draw what schedules do over a run, to compare them before training.

    The left panel has `1 - decay` at each step. The right one has the weight of each step in the final average. Both
    assume an update at every step, and no warm-up.

    Args:
        named: A schedule, or several by their labels. `"auto"` and plain decays are accepted too.
        steps: The length of the run, at least 2.

    Returns:
        The matplotlib figure.

    Examples:
        >>> figure = schedules({"auto": "auto", "classic": 0.999}, steps=2000)
        >>> [label.get_text() for label in figure.axes[1].get_legend().get_texts()]
        ['auto', 'classic (and 14% on step 1)']
    """
    pyplot = errors.require("matplotlib.pyplot", "plot")
    steps = arguments.integer("steps", steps, 2)
    if not isinstance(named, Mapping):
        named = {repr(named): named}

    t = np.arange(1, steps + 1)
    figure, (rate_axes, weight_axes) = pyplot.subplots(1, 2, figsize=(11, 4), layout="constrained")
    for label, given in named.items():
        label = str(label)
        schedule = _checked(given)
        rate_axes.plot(t, _profiles.rates(schedule, steps), label=label)
        weights = np.diff(_profiles.cumulative(schedule, steps))
        # The first update copies, and what is left of that can dwarf every other step's weight. So it is not drawn,
        # but told in the legend.
        note = f" (and {weights[0]:.0%} on step 1)" if weights[0] >= 0.005 else ""
        weight_axes.plot(t[1:], weights[1:], label=label + note)
    rate_axes.set(xlabel="step", ylabel="1 - decay", yscale="log", title="Decay")
    weight_axes.set(xlabel="step", ylabel="weight", title="Weight of each step in the final average")
    weight_axes.legend(fontsize="small")
    return figure
