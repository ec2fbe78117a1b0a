"""Continue an average that another library started. docs/checkpoint-files.md lists the layouts."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from . import EMAPytree, schedules
from .checkpoints._extract import find
from .checkpoints._reader import Reader
from .integration import check_weights, live_leaves, warn

__all__ = ["import_state"]


def import_state(
    ema: EMAPytree,
    state: Mapping[str, Any] | str | os.PathLike[str],
    *,
    step: int | None = None,
    parameters: Iterable[Tensor] | None = None,
    key: str | None = None,
    trusted: bool = False,
) -> None:
    """Load the average in anyone's checkpoint, or a plain model `state_dict`, and continue from its step.

    Use it to switch to emapytree in the middle of a run. `ema` is changed in place. Settings are not imported, so
    build it with the schedule that the run is to go on with. The age of the imported weights is unknown, so for
    the warning of lag they count as new.

    Args:
        ema: The average to load into, built on the model that was trained.
        state: A loaded checkpoint, a file or a folder.
        step: The number of steps behind the average. It overrides the checkpoint's own. With neither, the
            average counts as fully warmed up.
        parameters: For a layout without names, the live parameters in the order that the other library
            was given them. By default, all or else the trainable ones, in the model's order.
        key: Which average is meant, if there are several or none is marked as one. Dots reach nested entries.
        trusted: Whether to allow real unpickling, which can run any code. Before torch 2.10, every pickle needs it.

    Raises:
        ValueError: If the checkpoint has no average, has several, or has one that does not fit the model.
    """
    if not isinstance(ema, EMAPytree):
        raise TypeError(f"ema must be an EMAPytree, but is a {type(ema).__name__}. Pass its `.ema`, if it has one.")
    live = live_leaves(ema)
    with Reader(trusted) as reader:
        found = find(state, key, reader, paths=live.keys())
        own = found.own_state() if step is None else None
        if own and not _continues_exactly(ema, own, found.average.started):
            own = None
        values = own or found.for_import(live, step, parameters)
    if own:
        ema.load_state_dict(own)
        return
    try:
        check_weights(ema, values)
    except ValueError as error:
        raise error if isinstance(state, Mapping) else ValueError(f"{state}: {error}") from None
    average = found.average
    if step is None:
        step = _warmed_up(ema) if average.step is None else average.step
    if step == 0 and average.started and not average.in_warm_up:
        step = 1  # The first update copies the live weights, so it must count as made.
    ema.load_weights(values, step=step)
    ema.initted = average.started
    if average.started and 0 < step <= ema.update_after_step:
        warn(
            f"the imported average is at step {step}, and a warm-up of {ema.update_after_step} steps would overwrite "
            f"it. update_after_step is now 0: pass that when you resume."
        )
        ema.update_after_step = 0
        ema.load_weights(values, step=step)  # The count of updates depends on the warm-up.
    if average.started and step > 0:
        # Our schedule says nothing of how old the imported weights are. Loaded without a step, they count as new.
        ema.load_weights(values)


def _continues_exactly(ema: EMAPytree, state: Mapping[str, Tensor], started: bool) -> bool:
    """Whether this state of ours is of the same tree, and is not within a warm-up that would overwrite it."""
    in_warm_up = started and int(state["applied_at"]) < ema.update_after_step
    return not in_warm_up and state.keys() == ema.state_dict().keys()


def _warmed_up(ema: EMAPytree) -> int:
    """A step from which the decay no longer changes."""
    every = ema.update_every
    steps: list[int] = [10**exponent * every for exponent in range(13)]
    schedule: Any = ema.schedule
    decays = [
        schedule(t, every, t // every) if isinstance(schedule, schedules.Schedule) else schedule(t) for t in steps
    ]
    if decays[-1] != decays[-2]:
        raise ValueError(
            f"The checkpoint has no step, and the decay of {ema.schedule!r} never levels off. Pass step=, "
            f"the number of steps behind the average."
        )
    return int(ema.update_after_step) + steps[decays.index(decays[-1])]
