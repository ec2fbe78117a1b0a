"""Warnings of runs that go on, but are unlikely to give the average that was meant."""

from collections.abc import Sequence

from .._base.errors import names, warn
from .._store.clock import Clock
from .._store.lag import Timing
from .._store.store import Store
from ..schedules import _warn_of_float32
from .plan import Plan

# An average whose lag is over this share of the run is nearly always worse than a shorter one. See docs/decay.md.
_MOST_LAG = 1 / 3
# A run of up to this many steps is a test of the code, in which any usual decay lags.
_TRIAL_STEPS = 20


class Notices:
    """Remembers which warnings an average has given, since those of `update` must not come at each step."""

    def __init__(self) -> None:
        self.given: set[str] = set()
        self.holds_given_weights = False  # Whether the average was loaded or reset from other weights than the live.
        self.lag_will_pass = False  # Set by a callback during a run that it expects to end without too much lag.
        self.steps_per_call = 1  # The training steps for each call of `update`. More, if a callback calls by the epoch.

    def _is_new(self, topic: str) -> bool:
        is_new = topic not in self.given
        self.given.add(topic)
        return is_new

    def if_too_small(self, rates: Sequence[float], plan: Plan, store: Store) -> None:
        """Warn if a rate is so small that the store's dtype rounds most of the update away."""
        for rate in rates:
            if 0 < rate < plan.least_rate and "resolution" not in self.given:
                _warn_of_float32(rate, f"Pass {store.options_for_float64()}")
                self.given.add("resolution")

    def if_lagging(
        self, timing: Timing, calls: int, mean_step: float | None, *, is_forecast: bool = False, leftover: int = 0
    ) -> None:
        """Warn if an average is too old.

        Args:
            timing: The average's settings.
            calls: The calls of `update`.
            mean_step: Counted in those calls. None for that of a regular run by `timing`.
            is_forecast: Whether the run is still to come.
            leftover: The training steps after the last call, which a last epoch that is cut short leaves.
        """
        run = calls * self.steps_per_call + leftover
        if "lag" in self.given or run <= _TRIAL_STEPS:
            return
        # A schedule that is long by design excuses its own lag, but not that of steps which were never averaged.
        is_excused = timing.is_long_by_design() and leftover <= _MOST_LAG * run
        if is_excused and mean_step is None:
            return
        lag_in_calls = calls - (timing.mean_step(calls) if mean_step is None else mean_step)
        lag = lag_in_calls * self.steps_per_call + leftover
        if lag <= _MOST_LAG * run:
            return
        # A few skipped updates, or a late start, leave such an average about as long as was asked.
        if is_excused and lag_in_calls <= 1.2 * (calls - timing.mean_step(calls)):
            return
        self.given.add("lag")
        age = f"{lag:,.0f} steps, {lag / run:.0%} of the run"
        if is_forecast:
            finding = (
                f"the average will lag: at the end of these {run:,} steps, the mean age of its weights will be {age}"
            )
        else:
            finding = f"the average lags: after {run:,} steps, the mean age of its weights is {age}"
        remedy = 'Train with schedule="auto", whose length grows with the run'
        if leftover:
            remedy = f'The last {leftover:,} steps complete no epoch. Pass update_every=1 and schedule="auto"'
        warn(
            f"{finding}. So old an average is usually worse than the raw weights. {remedy}, and see which weights are "
            f"better with emapytree.compare or a callback's compare=True."
        )

    def if_copy_overwrites(self, warm_up: int) -> None:
        """An update is about to copy. Warn if that overwrites weights that the user has just put into the average."""
        if self.holds_given_weights:
            self.holds_given_weights = False
            warn(
                f"the weights that the average was given are overwritten by the live ones, since updates copy during "
                f"the warm-up of {warm_up} steps. To go on from them, pass update_after_step=0."
            )

    def if_merged(self, plan: Plan, store: Store) -> None:
        if store.shared:  # With `trainable_only`, the weights that an adapter is merged into are not averaged.
            return
        merged = plan.merged()
        if merged and self._is_new("merged"):
            warn(
                f"the adapters of {names(merged)} are merged into their weights, so the average will count them "
                f"twice. Unmerge them first, as they are in training, or pass trainable_only=True."
            )

    def thawed(self, plan: Plan, store: Store) -> None:
        if self._is_new("thawed"):
            paths = sorted(path for path in store.frozen if plan.walk.leaves[path].requires_grad)
            warn(
                f"{names(paths)} now require gradients, but trainable_only left them out when they were "
                f"frozen, so they are not averaged. Call ema.adapt() to average them from here on."
            )


def raise_or_warn_of_nonfinite(where: str, policy: str) -> None:
    """Raise for the policy "raise". For any other, say that the update is skipped, which the engine then does."""
    cause = f"{where} has a NaN or an infinity that its average does not"
    if policy == "raise":
        raise FloatingPointError(f"{cause}. The average is unchanged. Restore the weights, or use on_nonfinite='skip'.")
    warn(f"{cause}, so this update is skipped.")


def if_not_averaged(clock: Clock, warm_up: int, update_every: int) -> None:
    is_old_copy = 0 < clock.applied_at < min(clock.step, warm_up)
    if not clock.initted:
        warn(
            "the average has had no update, so it is still the tree as it was at construction. Call "
            "ema.update() after each optimizer step, or ema.attach(optimizer)."
        )
    elif is_old_copy and update_every > 3:  # With more frequent updates, the copy is too recent to matter.
        warn(
            f"the warm-up of {warm_up} steps has not ended, so at step {clock.step} the average is only a copy of the "
            f"weights of step {clock.applied_at}. Use the live weights, or pass update_after_step=0 and update_every=1."
        )
