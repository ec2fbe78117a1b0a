"""The counters of an average."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

COUNTERS = ("step", "initted", "applied_at", "gap", "updates", "passes")


def regular_updates(step: Any, warm_up: int, update_every: int) -> Any:
    """`u` at this step, if no update was ever skipped and no setting changed. Valid after the warm-up."""
    return (step - 1) // update_every - (warm_up - 1) // update_every


@dataclass
class Clock:
    step: int = 0
    initted: int = 0
    applied_at: int = 0  # The step of the last applied update.
    gap: int = 0  # That update's `n`.
    updates: int = 0  # That update's `u`.
    passes: int = 0  # Every write so far: the seed of stochastic rounding.
    lent: dict[str, Tensor] = field(default_factory=dict)

    def counts(self, step: int, warm_up: int) -> tuple[int, int, int]:
        """A schedule's `t`, `n` and `u` for an update at this step."""
        t = step - warm_up
        if t <= 0:
            return t, 0, 0
        if step == self.applied_at:
            return t, max(1, min(self.gap, t)), max(1, self.updates)
        return t, min(step - self.applied_at, t), self.updates + 1

    def tensor(self, counter: str) -> Tensor:
        with torch.inference_mode(False):
            dtype = torch.bool if counter == "initted" else torch.int64
            return torch.tensor(getattr(self, counter), dtype=dtype, device="cpu")

    def lend(self, counter: str) -> Tensor:
        """A counter as a tensor. ema-pytorch's are buffers, and scripts write to them in place."""
        if counter not in self.lent:
            self.lent[counter] = self.tensor(counter)
        return self.lent[counter]

    def collect(self) -> None:
        while self.lent:
            counter, tensor = self.lent.popitem()
            if int(tensor) != getattr(self, counter):
                setattr(self, counter, int(tensor))
                self.applied_at = self.step if counter == "step" else self.applied_at
