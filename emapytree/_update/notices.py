"""Warnings of runs that go on, but are unlikely to give the average that was meant."""

import torch

from .. import schedules
from .._base.errors import name, warn
from .._store import lag
from .._store.clock import Counts
from .._store.store import Store


class Notices:
    """The warnings of one average.

    Attributes:
        issued: The topics of those that are given only once, and have been.
    """

    def __init__(self) -> None:
        self.issued: set[str] = set()

    def once(self, topic: str, message: str) -> None:
        if topic not in self.issued:
            self.issued.add(topic)
            warn(message)

    def of_skipping(self, path: str) -> None:
        self.once(
            "skipped",
            f"{name(path)} had a NaN or a new infinity, which the average has left out, as it will any other. It "
            f"cannot leave out the huge finite values of a run that blows up, so if training has diverged, resume "
            f"from an earlier checkpoint. To stop at the first NaN, pass on_nonfinite='raise'. A mask that changes "
            f"needs the rule 'copy'.",
        )

    def of_resolution(self, rate: float, store: Store) -> None:
        """Say if the store is too coarse for this rate, which is too small for float32."""
        if "resolution" in self.issued:
            return
        self.issued.add("resolution")
        averages = [slot.tensors[0] for slot in store.slots if slot.rule == "average"]
        if any(average.dtype not in (torch.float64, torch.complex128) for average in averages):
            on_host = " and device='cpu' (MPS has no float64)" if any(average.is_mps for average in averages) else ""
            schedules._warn_of_float32(rate, f"Pass dtype=torch.float64{on_host}")

    def of_age(self, counts: Counts, timing: lag.Timing) -> None:
        """Say if an average that is about to be used has not begun, is an old copy, or lags."""
        step = counts.step
        age = step - counts.mean_step
        is_old_copy = 0 < counts.applied_at < min(step, timing.warm_up)
        if not counts.initted:
            warn(
                "the average has had no update, so it is still the tree as it was at construction. Call "
                "ema.update() after each optimizer step, or ema.attach(optimizer)."
            )
        elif is_old_copy and timing.update_every > 3:  # With more frequent updates, the copy is too recent to matter.
            warn(
                f"the warm-up of {timing.warm_up} steps has not ended for the average, which at step {step} is only a "
                f"copy of the weights of step {counts.applied_at}. Use the live weights, or pass update_every=1."
            )
        elif "lag" not in self.issued and lag.is_too_long(age, step) and not timing.explains(step, counts.mean_step):
            self.issued.add("lag")
            lag.warn_of(age, step)
