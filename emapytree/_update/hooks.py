"""Notice each real step of an optimizer."""

import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.optim import Optimizer


def innermost(optimizer: Any) -> Optimizer:
    """The optimizer that does the stepping, inside wrappers such as Accelerate's and Lightning's."""
    while isinstance(getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = optimizer.optimizer
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer, but is a {type(optimizer).__name__}.")
    return optimizer


def _open_steps(optimizer: Optimizer) -> int:
    """How many calls of step() are under way. A subclass that calls super().step() runs the hooks twice.

    torch tells a hook nothing of that, so its wrapper's frames are counted.
    """
    frame: FrameType | None = sys._getframe()
    count = 0
    while frame is not None:
        if frame.f_code.co_name == "wrapper" and frame.f_globals.get("__name__") == Optimizer.__module__:
            count += frame.f_locals.get("self") is optimizer
        frame = frame.f_back
    return count


class StepHook:
    """Calls `before` ahead of each step and `after` once it has really happened, until removed.

    The optimizer keeps the hook alive, and the hook does not keep the optimizer.
    """

    def __init__(
        self, optimizer: Any, after: Callable[[], object], before: Callable[[], object] = lambda: None
    ) -> None:
        optimizer = innermost(optimizer)
        self._optimizer, self._after = weakref.ref(optimizer), after
        # A compiled optimizer step must call the hooks, not trace them.
        self._handles = [
            optimizer.register_step_pre_hook(torch.compiler.disable(lambda *_: before())),
            optimizer.register_step_post_hook(torch.compiler.disable(self._stepped)),
        ]

    def _stepped(self, optimizer: Optimizer, *_: Any) -> None:
        if _open_steps(optimizer) > 1:
            return
        # GradScaler calls a fused optimizer even for a step that it skips, and tells it through this.
        found_inf = getattr(optimizer, "found_inf", None)
        if found_inf is None or not found_inf:
            self._after()

    @property
    def optimizer(self) -> Optimizer | None:
        return self._optimizer()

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
