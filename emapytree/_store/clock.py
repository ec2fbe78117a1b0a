"""The counters of an average."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._base import torch_private

COUNTERS = ("step", "initted", "applied_at", "gap", "updates", "passes")


def regular_updates(step: Any, warm_up: int, update_every: int) -> Any:
    """`u` at this step, if no update was ever skipped and no setting changed. Valid after the warm-up."""
    return (step - 1) // update_every - (warm_up - 1) // update_every


@dataclass
class Clock:
    """Python integers, which are the truth, and the tensors that were handed out for them.

    Those may be written in place: scripts for ema-pytorch do so, and torch.distributed.checkpoint loads that
    way. A tensor speaks for its counter until the next step, and merely reading one changes nothing.
    """

    step: int = 0
    initted: int = 0
    applied_at: int = 0  # The step of the last applied update.
    gap: int = 0  # That update's `n`.
    updates: int = 0  # That update's `u`.
    passes: int = 0  # Every write so far: the seed of stochastic rounding.
    handed_out: dict[str, tuple[Tensor, int]] = field(default_factory=dict)  # With the value that each was given.
    mean_step: float | None = None  # None while it follows from the settings. See lag.py.

    def counts(self, step: int, warm_up: int) -> tuple[int, int, int]:
        """A schedule's `t`, `n` and `u` for an update at this step."""
        t = step - warm_up
        if t <= 0:
            return t, 0, 0
        if step == self.applied_at:
            return t, max(1, min(self.gap, t)), max(1, self.updates)
        gap = step - self.applied_at
        return t, gap if gap < t else t, self.updates + 1

    def jump_to(self, step: int, warm_up: int, update_every: int) -> None:
        """Stand where a run with these settings does after `step` steps."""
        applied_at = step - (step - 1) % update_every if step else 0
        updates = max(0, regular_updates(step, warm_up, update_every)) if step else 0
        vars(self).update(step=step, applied_at=applied_at, gap=update_every, updates=updates, mean_step=None)

    def as_tensor(self, counter: str) -> Tensor:
        value = getattr(self, counter)
        tensor, given = self.handed_out.get(counter, (None, None))
        if tensor is None or given != value:
            with torch.inference_mode(False):
                tensor = torch.tensor(value, dtype=torch.bool if counter == "initted" else torch.int64, device="cpu")
            self.handed_out[counter] = tensor, value
        return tensor

    def read_back(self, warm_up: int, update_every: int) -> bool:
        """Take in what was written to the tensors. True if that was a whole state, and not a step or a flag."""
        written = {
            counter: int(tensor)
            for counter, (tensor, given) in list(self.handed_out.items())
            if int(tensor) != given or torch_private.version(tensor)
        }
        is_state = bool(written.keys() - {"step", "initted"})
        if not is_state and written.get("step", self.step) != self.step:
            self.jump_to(written["step"], warm_up, update_every)
        vars(self).update(written)
        for counter in written:
            self.handed_out.pop(counter, None)
        return is_state
