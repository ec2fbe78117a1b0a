"""Pictures of schedules. Needs the `plot` extra."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ._base import arguments, errors
from .posthoc import _profiles
from .schedules import _checked, _Given

__all__ = ["schedules"]


def schedules(named: _Given | Mapping[str, _Given], steps: int) -> Any:
    """Draw a schedule, or several by label: its decay over a run, and each step's weight at the end.

    Returns the matplotlib figure.
    """
    pyplot = errors.require("matplotlib.pyplot", "plot")
    t = np.arange(1, arguments.integer("steps", steps, 2) + 1)
    figure, (decays, profiles) = pyplot.subplots(1, 2, figsize=(11, 4), layout="constrained")
    for label, given in (named if isinstance(named, Mapping) else {repr(named): named}).items():
        schedule = _checked(given)
        decays.plot(t, _profiles.rates(schedule, len(t)), label=label)
        weights = np.diff(_profiles.cumulative(schedule, len(t)))
        # The first update copies, and what is left of that can dwarf every other step's weight.
        left = f" (and {weights[0]:.0%} on step 1)" if weights[0] >= 0.005 else ""
        profiles.plot(t[1:], weights[1:], label=label + left)
    decays.set(xlabel="step", ylabel="1 - decay", yscale="log", title="Decay")
    profiles.set(xlabel="step", ylabel="weight", title="Weight of each step in the final average")
    profiles.legend(fontsize="small")
    return figure
