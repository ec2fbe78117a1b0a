"""Notice each real step of an optimizer."""

import functools
import gc
import sys
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch.optim import Optimizer

from .._base import torch_private

# DeepSpeed's optimizers after whose step() the model has its new weights. Others write them in the background.
_DEEPSPEED = (
    "DeepSpeedZeroOptimizer",
    "DeepSpeedZeroOptimizer_Stage3",
    "BF16_Optimizer",
    "FP16_Optimizer",
    "FP16_UnfusedOptimizer",
)
# The packages whose wrappers only pass step() on, or skip it. Others, such as Lookahead, may write the weights too.
_PASS_ON = ("accelerate", "deepspeed", "emapytree", "lightning", "lightning_fabric", "pytorch_lightning")


def layers(optimizer: Any) -> list[Any]:
    """The object and what it wraps, from the outside in. Accelerate, Lightning and DeepSpeed all say `optimizer`."""
    found = [optimizer]
    while hasattr(inner := getattr(found[-1], "optimizer", None), "step") and all(inner is not x for x in found):
        found.append(inner)
    return found


def acting_layers(optimizer: Any) -> list[Any]:
    """The `layers` that may write the weights, from the outside in. The last layer always does."""
    *wrappers, last = layers(optimizer)
    packages = ({kind.__module__.partition(".")[0] for kind in type(layer).__mro__} for layer in wrappers)
    return [layer for layer, found in zip(wrappers, packages) if found.isdisjoint(_PASS_ON)] + [last]


def innermost(optimizer: Any) -> Any:
    """The optimizer that is called only for real steps, and whose step() ends with new weights in the model.

    Under DeepSpeed that is not the torch optimizer, which is stepped once for each group, on master weights.
    """
    found = layers(optimizer)
    plain = next((layer for layer in reversed(found) if isinstance(layer, Optimizer)), None)
    engine = next(filter(_is_deepspeed, reversed(found)), None) or _deepspeed_around(plain)
    if engine is not None and type(engine).__name__ not in _DEEPSPEED:
        raise TypeError(
            f"DeepSpeed's {type(engine).__name__} is not supported: its weights may still be changing when step() "
            f"returns. Use plain ZeRO, or call ema.update() where the weights are complete."
        )
    if engine is not None or plain is not None:
        return plain if engine is None else engine
    if not all(hasattr(found[-1], attribute) for attribute in ("step", "param_groups", "__dict__", "__weakref__")):
        raise TypeError(
            f"optimizer must be a torch.optim.Optimizer, a DeepSpeed engine, or a wrapper with step() and "
            f"param_groups, but is a {type(optimizer).__name__}. Call ema.update() after each step instead."
        )
    return found[-1]


def _is_deepspeed(value: Any) -> bool:
    module = sys.modules.get("deepspeed.runtime.base_optimizer")
    return module is not None and issubclass(type(value), module.DeepSpeedOptimizer)


def _deepspeed_around(optimizer: Optimizer | None) -> Any:
    """DeepSpeed leaves no mark on the optimizer that it takes over, so its own is looked for."""
    if optimizer is None or "deepspeed" not in sys.modules:
        return None
    holders = gc.get_referrers(optimizer)
    attributes = [holder for holder in holders if type(holder) is dict and holder.get("optimizer") is optimizer]
    candidates = filter(_is_deepspeed, holders + (gc.get_referrers(*attributes) if attributes else []))
    return next((found for found in candidates if vars(found).get("optimizer") is optimizer), None)


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_real_step(optimizer: Any) -> bool:
    """torch tells a hook nothing of who is stepping, so the stack is read.

    A subclass that calls super().step() runs the hooks twice, and torch.distributed.checkpoint steps with a
    learning rate of 0 to create the optimizer's state.
    """
    open_steps = 0
    for frame in _frames():
        function, module = frame.f_code.co_name, frame.f_globals.get("__name__", "")
        if function == "wrapper" and module == Optimizer.__module__:
            open_steps += frame.f_locals.get("self") is optimizer
        elif (module, function) == torch_private.DUMMY_STEP:
            return False
        elif function == "step" and module.startswith("deepspeed.") and _is_deepspeed(frame.f_locals.get("self")):
            raise RuntimeError(
                "The average was attached before DeepSpeed took the optimizer over, so it would see stale weights. "
                "Call ema.attach(engine) after deepspeed.initialize() or accelerator.prepare()."
            )
    return open_steps <= 1


class _HookedStep:
    """Stands in for the step() of an optimizer that runs no hooks, for as long as it has listeners."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer, self._earlier = weakref.ref(optimizer), vars(optimizer).get("step")
        self._step = weakref.WeakMethod(optimizer.step) if self._earlier is None else lambda: self._earlier
        self.listeners: dict[object, tuple[Callable[[], object], Callable[[], object]]] = {}
        if self._earlier is not None:  # A learning-rate scheduler looks for the mark that it left there.
            functools.update_wrapper(self, self._earlier)

    @property
    def __func__(self) -> Callable[..., Any]:
        """What a learning-rate scheduler takes from step(), to wrap it in turn."""
        return lambda _, *args, **kwargs: self(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._optimizer(), "step")  # A copy of the optimizer has its class's own step().

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        step: Any = self._step()
        listeners = list(self.listeners.values())
        for before, _ in listeners:
            before()
        result = step(*args, **kwargs)
        for _, after in listeners:
            after()
        return result

    @staticmethod
    def remove(reference: "weakref.ref[_HookedStep]", listener: object) -> None:
        if (step := reference()) is None:
            return
        del step.listeners[listener]
        optimizer = step._optimizer()
        if not step.listeners and optimizer is not None and step is optimizer.step:
            del vars(optimizer)["step"]
            if step._earlier is not None:
                vars(optimizer)["step"] = step._earlier


def _listen(optimizer: Any, before: Callable[[], object], after: Callable[[], object]) -> list[Callable[[], None]]:
    """Have each call of step() call these two. Returns the functions that undo it."""
    if torch_private.runs_step_hooks(optimizer):
        # A compiled optimizer step must call the hooks, not trace them.
        return [
            optimizer.register_step_pre_hook(torch.compiler.disable(lambda *_: before())).remove,
            optimizer.register_step_post_hook(torch.compiler.disable(lambda *_: after())).remove,
        ]
    if not isinstance(vars(optimizer).get("step"), _HookedStep):
        vars(optimizer)["step"] = _HookedStep(optimizer)
    step, listener = vars(optimizer)["step"], object()
    step.listeners[listener] = torch.compiler.disable(before), torch.compiler.disable(after)
    return [functools.partial(_HookedStep.remove, weakref.ref(step), listener)]  # The listeners lead back to these.


def _was_skipped(optimizer: Any) -> bool:
    if _is_deepspeed(optimizer):
        return bool(getattr(optimizer, "overflow", False))
    # GradScaler calls a fused optimizer even for a step that it skips, and tells it through this.
    return bool(getattr(optimizer, "found_inf", None))


class StepHook:
    """Calls `before` ahead of each step and `after` once it has really happened, until removed.

    The optimizer keeps the hook alive, and the hook does not keep the optimizer.
    """

    def __init__(
        self, optimizer: Any, after: Callable[[], object], before: Callable[[], object] = lambda: None
    ) -> None:
        inner, (*wrappers, _) = innermost(optimizer), acting_layers(optimizer)
        self._optimizer, self._after, self._before = weakref.ref(inner), after, before
        self._in_wrapper = self._stepped_in_wrapper = False
        self._removers = _listen(inner, self._stepping, self._stepped)
        if wrappers and wrappers[0] is not inner and not _is_deepspeed(inner) and hasattr(wrappers[0], "step"):
            self._removers += _listen(wrappers[0], self._entering_wrapper, self._leaving_wrapper)

    def _stepping(self) -> None:
        if _is_real_step(self.optimizer):
            self._before()

    def _stepped(self) -> None:
        if _is_real_step(self.optimizer) and not _was_skipped(self.optimizer):
            self._stepped_in_wrapper = self._in_wrapper
            if not self._in_wrapper:
                self._after()

    def _entering_wrapper(self) -> None:
        self._in_wrapper, self._stepped_in_wrapper = True, False

    def _leaving_wrapper(self) -> None:
        stepped, self._in_wrapper, self._stepped_in_wrapper = self._stepped_in_wrapper, False, False
        if stepped:
            self._after()

    @property
    def optimizer(self) -> Any:
        """What `innermost` found, or None once that is gone."""
        return self._optimizer()

    @property
    def active(self) -> bool:
        return bool(self._removers)

    def remove(self) -> None:
        while self._removers:
            self._removers.pop()()

    def __enter__(self) -> "StepHook":
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()
