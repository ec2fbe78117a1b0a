"""Noticing each real step of an optimizer, for `attach` and the callbacks. Start with `StepHook`.

What the user holds is often a wrapper of a wrapper. Some of those only pass `step()` on, and skip it while gradients
accumulate. Others, such as Lookahead, change the weights again after the inner step. So the innermost optimizer says
whether a step was real, and the outermost wrapper that acts says when it is over.
"""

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
    while True:
        inner = getattr(found[-1], "optimizer", None)
        if not hasattr(inner, "step") or any(inner is layer for layer in found):
            return found
        found.append(inner)


def acting_layers(optimizer: Any) -> list[Any]:
    """The `layers` that may write the weights, from the outside in. The last layer always does."""
    *wrappers, last = layers(optimizer)
    return [wrapper for wrapper in wrappers if not _only_passes_on(wrapper)] + [last]


def _only_passes_on(wrapper: Any) -> bool:
    return any(kind.__module__.partition(".")[0] in _PASS_ON for kind in type(wrapper).__mro__)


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
    if engine is not None:
        return engine
    if plain is not None:
        return plain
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
    # Python keeps an object's attributes in the object itself or in a dict, so the owner is one or two steps away.
    holders = gc.get_referrers(optimizer)
    attribute_dicts = [holder for holder in holders if type(holder) is dict and holder.get("optimizer") is optimizer]
    if attribute_dicts:
        holders += gc.get_referrers(*attribute_dicts)
    for holder in holders:
        if _is_deepspeed(holder) and vars(holder).get("optimizer") is optimizer:
            return holder
    return None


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
    wrapper_code = Optimizer.profile_hook_step(_frames).__code__  # Of the wrapper of step() that runs the hooks.
    for frame in _frames():
        function = frame.f_code.co_name
        module = frame.f_globals.get("__name__", "")
        if frame.f_code is wrapper_code:
            open_steps += any(value is optimizer for value in frame.f_locals.values())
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
        # The optimizer holds this object, so this one refers to it and to its bound method weakly.
        self._optimizer = weakref.ref(optimizer)
        self._earlier = vars(optimizer).get("step")  # What someone else had already put in the method's place.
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
        """Drop a listener. With the last one, the optimizer gets its own step() back."""
        step = reference()
        if step is None:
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
    step = optimizer.step
    key = object()
    step.listeners[key] = (torch.compiler.disable(before), torch.compiler.disable(after))
    # The reference is weak, or the step, its listeners and the hook that keeps this function would form a cycle.
    return [functools.partial(_HookedStep.remove, weakref.ref(step), key)]


def _was_skipped(optimizer: Any) -> bool:
    if _is_deepspeed(optimizer):
        return bool(getattr(optimizer, "overflow", False))
    # GradScaler calls a fused optimizer even for a step that it skips, and tells it through this.
    return bool(getattr(optimizer, "found_inf", None))


class StepHook:
    """Calls a function after each real step of an optimizer, until removed. `attach` returns one.

    Steps that `GradScaler` skips and those of gradient accumulation do not count. The optimizer keeps the hook alive,
    and the hook does not keep the optimizer. As a context manager, it is removed at the end of the block.

    Args:
        optimizer: An optimizer, a wrapper of one such as Accelerate's, or a DeepSpeed engine.
        after: Is called once a step has really happened.
        before: Is called ahead of each step.
    """

    def __init__(
        self, optimizer: Any, after: Callable[[], object], before: Callable[[], object] = lambda: None
    ) -> None:
        inner = innermost(optimizer)
        self._optimizer = weakref.ref(inner)
        self._after = after
        self._before = before
        self._in_wrapper = False  # Whether the step() of an acting wrapper is running.
        self._stepped_in_wrapper = False  # Whether `after` is to be called when that returns.
        self._removers = _listen(inner, self._stepping, self._stepped)
        outermost, *others = acting_layers(optimizer)
        is_wrapped = bool(others) and outermost is not inner
        if is_wrapped and not _is_deepspeed(inner) and hasattr(outermost, "step"):
            self._removers += _listen(outermost, self._entering_wrapper, self._leaving_wrapper)

    def _stepping(self) -> None:
        if _is_real_step(self.optimizer):
            self._before()

    def _stepped(self) -> None:
        if _is_real_step(self.optimizer) and not _was_skipped(self.optimizer):
            self._stepped_in_wrapper = self._in_wrapper
            if not self._in_wrapper:
                self._after()

    def _entering_wrapper(self) -> None:
        self._in_wrapper = True
        self._stepped_in_wrapper = False

    def _leaving_wrapper(self) -> None:
        self._in_wrapper = False
        if self._stepped_in_wrapper:
            self._stepped_in_wrapper = False
            self._after()

    @property
    def optimizer(self) -> Any:
        """The innermost optimizer, whose steps are watched, or None once that is gone."""
        return self._optimizer()

    @property
    def active(self) -> bool:
        """False once the hook has been removed."""
        return bool(self._removers)

    def remove(self) -> None:
        """Stop listening. It is safe to repeat."""
        while self._removers:
            self._removers.pop()()

    def __enter__(self) -> "StepHook":
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()
