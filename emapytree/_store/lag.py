"""How old the weights in an average are.

An average is a weighted mean of the weights of past steps. Its *mean step* is the same mean of those steps' numbers,
and its *lag* is how far that lies behind the present step.

In a regular run, the mean step follows from the settings and the step, so nothing is tracked or saved. Once a run
departs from its settings, as with `update(decay=...)`, the clock tracks the mean step and checkpoints record it.
"""

import ast
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from .. import schedules
from .clock import regular_updates

# A run of more updates is cut into this many stretches, each with one decay. That is right to about 0.2%.
_MOST_STRETCHES = 256


class Timing(NamedTuple):
    """The settings that decide when an average is updated, and by how much."""

    schedule: Callable[[int], float]
    warm_up: int
    update_every: int

    def mean_step(self, steps: int) -> float:
        """The mean step of an average that has followed these settings for so many steps."""
        if steps == 0:
            return 0.0
        every = self.update_every
        copied_steps = min(steps, max(self.warm_up, 1))
        step = copied_steps - (copied_steps - 1) % every  # The last update that copied.
        remaining = (steps - step) // every
        stretch = math.ceil(remaining / _MOST_STRETCHES)
        lag = 0.0
        while remaining:
            count = min(stretch, remaining)
            rate = self._rate_at(step + (count + 1) // 2 * every)
            lag = _lag_after(lag, rate, count, every)
            step += count * every
            remaining -= count
        return step - lag

    def _rate_at(self, step: int) -> float:
        t = step - self.warm_up
        u = regular_updates(step, self.warm_up, self.update_every)
        return float(schedules._rate(self.schedule, t, min(t, self.update_every), u))

    def is_long_by_design(self) -> bool:
        """Whether the schedule names its length as a share of the run, so that the user knows its lag."""
        return isinstance(self.schedule, schedules.Uniform | schedules.PowerFunction)


def _lag_after(lag: float, rate: float, count: int, every: int) -> float:
    """Apply `lag = (1 - rate) * (lag + every)` `count` times, as a geometric series."""
    if rate == 0:
        return lag + count * every
    if rate == 1:
        return 0.0
    forgotten = -math.expm1(count * math.log1p(-rate))
    steady_lag = every * (1 - rate) / rate
    return lag + forgotten * (steady_lag - lag)


def saved_mean_step(settings: Mapping[str, str], steps: int, timing: Timing) -> float | None:
    """The mean step of a checkpoint with these settings, or None if it is that of a regular run by `timing`."""
    if "mean_step" in settings:
        return float(settings["mean_step"])
    saved = saved_timing(settings)
    if saved is None or saved == timing:
        return None
    return saved.mean_step(steps)


def saved_timing(settings: Mapping[str, str]) -> Timing | None:
    """The timing that a checkpoint records, or None if its schedule is a user's own."""
    schedule = _schedule_from_repr(settings.get("schedule", ""))
    if schedule is None:
        return None
    return Timing(schedule, int(settings["update_after_step"]), int(settings["update_every"]))


def _schedule_from_repr(text: str) -> Any:
    """One of our own schedules, or None for any other text."""
    kind = text.partition("(")[0]
    if kind not in schedules.__all__:
        return None
    try:
        call: Any = ast.parse(text, mode="eval").body
        fields = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
        return getattr(schedules, kind)(**fields)
    except (AttributeError, SyntaxError, TypeError, ValueError):  # A user's class may have the name of one of ours.
        return None
