"""The end of the warm-up, where that depends on the run: for a share of it, or for updates by the epoch."""

from typing import Any

from .._base import arguments
from .._base.errors import warn
from .._ema import EMAPytree


def is_share(update_after_step: Any) -> bool:
    return isinstance(update_after_step, float) and 0 < update_after_step < 1


def place(ema: EMAPytree, given: Any, steps: int | None, done: int, steps_per_call: int | None) -> None:
    """Set `ema.update_after_step`, which counts calls of `update`, from the callback's argument of that name.

    Args:
        ema: The average, new or restored.
        given: A share of the run, or a number of training steps.
        steps: The training steps of the whole run, if they are known.
        done: How many of them were made before a resume.
        steps_per_call: 1, or the steps of an epoch if the average is updated by the epoch and they are known.
    """
    if not is_share(given) and arguments.integer("update_after_step", given, 0) == 0:
        return
    if steps_per_call is None:
        raise _unknown_length(given, "an epoch")
    first_step = given
    if is_share(given):
        if steps is None:
            raise _unknown_length(given, "the run")
        first_step = round(given * steps, 6)  # 0.29 * 100 falls just short of 29.
    latest = int(first_step // steps_per_call)

    # The average has counted fewer calls than the trainer if it joined late, or if steps were skipped. It has counted
    # more if it comes from an earlier run. A restored start that these explain is kept, so that a resume is exact.
    calls = int(ema.step)
    missed = max(0, done // steps_per_call - calls) if done else -calls
    start = max(latest - missed, min(ema.update_after_step, latest))
    if ema.is_averaging and start > ema.update_after_step:
        warn(
            f"in this run, update_after_step={given} means step {int(first_step)}, which is later than when the "
            f"average began. Any steps before that overwrite it. To go on with it, pass the earlier step instead."
        )
    ema.update_after_step = start


def _unknown_length(given: Any, of: str) -> ValueError:
    return ValueError(
        f"update_after_step={given} cannot be placed, since the trainer does not know how many steps {of} has. Give "
        f"the data a length, or give update_after_step and update_every as numbers of steps."
    )
