"""The counters of an average. An update moves them with `Clock.count`, except `passes`: see _update/whole.py."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base import torch_private

# The counters that a checkpoint holds, in the order of the fields of `Clock`.
COUNTERS = ("step", "initted", "applied_at", "gap", "updates", "passes")


def regular_updates(step: Any, warm_up: int, update_every: int) -> Any:
    """`u` at this step, if no update was ever skipped and no setting changed. Valid after the warm-up."""
    return (step - 1) // update_every - (warm_up - 1) // update_every


class Tick(NamedTuple):
    """The three counts that a schedule is given for one update. During the warm-up, `t` is 0 or less."""

    t: int  # The steps since the warm-up.
    n: int  # The steps since the last applied update.
    u: int  # The applied updates since the warm-up, this one included.


@dataclass
class Clock:
    """Owns the counters as Python integers, which are the truth, and the tensors that were handed out for them.

    Those tensors may be written in place: scripts for ema-pytorch do so, and torch.distributed.checkpoint loads that
    way. A tensor speaks for its counter until the next step, and merely reading one changes nothing.
    """

    step: int = 0  # The calls of `update`, applied or not.
    initted: int = 0  # 1 once the average has been updated, reset or loaded.
    applied_at: int = 0  # The step of the last applied update.
    gap: int = 0  # That update's `n`.
    updates: int = 0  # That update's `u`.
    passes: int = 0  # The runs of the kernels so far, which seed stochastic rounding.
    handed_out: dict[str, tuple[Tensor, int]] = field(default_factory=dict)  # Each with the value that it was given.
    mean_step: float | None = None  # None while it follows from the settings. See lag.py.

    def is_due(self, update_every: int) -> bool:
        """Whether the next step is applied. Those are 1, 1 + update_every and so on, and a first update at any step."""
        return not self.initted or self.step % update_every == 0

    def tick(self, step: int, warm_up: int) -> Tick:
        """The counts for an update at this step, which is numbered from 1. The warm-up is steps 1 to `warm_up`."""
        t = step - warm_up
        if t <= 0:
            return Tick(t, 0, 0)
        if step == self.applied_at:  # `get_current_decay` asks about the update that was just made.
            return Tick(t, max(1, min(self.gap, t)), max(1, self.updates))
        return Tick(t, min(step - self.applied_at, t), self.updates + 1)

    def count(self, step: int, applied: Tick | None = None, mean_step: float | None = None) -> None:
        """Stand at this step, with the counts of its update if one was applied. It is safe to repeat."""
        self.step = step
        if applied is not None:
            self.initted = 1
            self.applied_at = step
            self.gap = applied.n
            self.updates = applied.u
            self.mean_step = mean_step

    def jump_to(self, step: int, warm_up: int, update_every: int) -> None:
        """Stand where a run with these settings does after `step` steps."""
        self.step = step
        self.gap = update_every
        self.mean_step = None
        if step == 0:
            self.applied_at = 0
            self.updates = 0
        else:
            self.applied_at = step - (step - 1) % update_every
            self.updates = max(0, regular_updates(step, warm_up, update_every))

    def as_tensor(self, counter: str) -> Tensor:
        """A counter as a tensor, which stays the same object for as long as the counter keeps its value."""
        value = getattr(self, counter)
        tensor, given = self.handed_out.get(counter, (None, None))
        if tensor is None or given != value:
            dtype = torch.bool if counter == "initted" else torch.int64
            with torch.inference_mode(False):
                tensor = torch.tensor(value, dtype=dtype, device="cpu")
            self.handed_out[counter] = (tensor, value)
        return tensor

    def read_back(self, warm_up: int, update_every: int) -> bool:
        """Take in what was written to the tensors. True if that was a whole state, and not only a step or a flag."""
        written = {}
        for counter, (tensor, given) in list(self.handed_out.items()):
            # A write of the same value shows only in the tensor's version.
            if int(tensor) != given or torch_private.version(tensor) > 0:
                written[counter] = int(tensor)
        is_state = bool(written.keys() - {"step", "initted"})
        if not is_state and written.get("step", self.step) != self.step:
            self.jump_to(written["step"], warm_up, update_every)
        for counter, value in written.items():
            setattr(self, counter, value)
        for counter in written:
            self.handed_out.pop(counter, None)
        return is_state
