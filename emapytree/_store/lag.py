"""How old the weights in an average are.

An average is a weighted mean of the weights of past steps. Its *mean step* is the same mean of those steps' numbers,
and its *lag* is how far that lies behind the present step. Each update moves the mean step as it moves the weights.
`Timing` forecasts it for a *regular* run, in which no setting changes.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from .. import schedules
from .._base.errors import warn

# An average whose lag is over this share of the run is nearly always worse than a shorter one. See docs/decay.md.
_MOST_LAG = 1 / 3
# A run of up to this many steps is a test of the code, in which any usual decay lags.
_TRIAL_STEPS = 20
# A run of more updates is cut into this many stretches, each with one decay. That is right to about 0.2%.
_MOST_STRETCHES = 256


def regular_updates(step: Any, warm_up: int, update_every: int) -> Any:
    """How many updates a regular run has applied since its warm-up. Valid after the warm-up."""
    return (step - 1) // update_every - (warm_up - 1) // update_every


class Timing(NamedTuple):
    """The settings that decide when an average is updated, and by how much."""

    schedule: Callable[[int], float]
    warm_up: int
    update_every: int

    def last_applied(self, step: int) -> int:
        """The last step up to this one whose update is applied. Those are 1, 1 + update_every and so on."""
        return max(0, step - (step - 1) % self.update_every)

    def mean_step(self, steps: int) -> float:
        """The mean step of a regular run of so many steps."""
        every = self.update_every
        step = self.last_applied(min(steps, max(self.warm_up, 1)))  # The last update that copied.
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

    def explains(self, steps: int, mean_step: float) -> bool:
        """Whether the user has asked for about this lag, by a schedule whose length is a share of the run."""
        if not isinstance(self.schedule, schedules.Uniform | schedules.PowerFunction):
            return False
        return steps - mean_step <= 1.2 * (steps - self.mean_step(steps))


def _lag_after(lag: float, rate: float, count: int, every: int) -> float:
    """Apply `lag = (1 - rate) * (lag + every)` `count` times, as a geometric series."""
    if rate == 0:
        return lag + count * every
    if rate == 1:
        return 0.0
    forgotten = -math.expm1(count * math.log1p(-rate))
    steady_lag = every * (1 - rate) / rate
    return lag + forgotten * (steady_lag - lag)


def is_too_long(lag: float, steps: int) -> bool:
    return steps > _TRIAL_STEPS and lag > _MOST_LAG * steps


def warn_of(lag: float, steps: int, *, is_forecast: bool = False, remedy: str = "") -> None:
    """Say that an average is too old after so many steps, or that it will be."""
    age = f"{lag:,.0f} steps, {lag / steps:.0%} of the run"
    if is_forecast:
        finding = f"will lag: at the end of these {steps:,} steps, the mean age of its weights will be {age}"
    else:
        finding = f"lags: after {steps:,} steps, the mean age of its weights is {age}"
    remedy = remedy or 'Train with the default decay and update_every=1, or with schedule="auto"'
    warn(
        f"the average {finding}. So old an average is usually worse than the raw weights. {remedy}, and see which "
        f"weights are better with emapytree.compare or a callback's compare=True."
    )
