"""Notice each real step of an optimizer."""

import sys
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer


def innermost(optimizer: Any) -> Optimizer:
    """The optimizer that does the stepping, inside wrappers such as Accelerate's and Lightning's."""
    while isinstance(getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = optimizer.optimizer
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer, but is a {type(optimizer).__name__}.")
    return optimizer


class StepHook:
    """Calls `before` ahead of each step and `after` once it has really happened, until removed."""

    def __init__(self, optimizer: Any, after: Callable[[], None], before: Callable[[], None] | None = None) -> None:
        self.optimizer = innermost(optimizer)
        self._after = after
        self._handles = [self.optimizer.register_step_post_hook(self._stepped)]
        if before is not None:
            self._handles.append(self.optimizer.register_step_pre_hook(lambda *_: before()))

    def _stepped(self, optimizer: Optimizer, *_: Any) -> None:
        # A subclass that calls super().step() runs the hooks twice. Only the outer call counts.
        wrapper = sys._getframe(1)
        frame = wrapper.f_back
        while frame is not None:
            if frame.f_code is wrapper.f_code and frame.f_locals.get("self") is optimizer:
                return
            frame = frame.f_back
        # GradScaler calls a fused optimizer even for a step that it skips, and tells it through this.
        found_inf = getattr(optimizer, "found_inf", None)
        if found_inf is None or not found_inf:
            self._after()

    @property
    def active(self) -> bool:
        return bool(self._handles)

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def __enter__(self) -> "StepHook":
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()
