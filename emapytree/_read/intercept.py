"""A context around one method of one module, which a copy or a pickle of the module does not have."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn


class Intercept:
    """Stands in the module's `vars` until removed. It holds both sides weakly, so it makes no cycle."""

    def __init__(self, module: nn.Module, method: str, around: Callable[[], Any]) -> None:
        self._module, self._method, self._around = weakref.ref(module), method, weakref.WeakMethod(around)
        if not isinstance(module, torch.jit.ScriptModule):
            vars(module).setdefault(method, self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module, around = self._module(), self._around()
        with around() if around else contextlib.nullcontext():
            return getattr(type(module), self._method)(module, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        # Looked up while the new module is still empty, which finds the method of its class.
        return getattr, (self._module(), self._method)

    def remove(self) -> None:
        module = self._module()
        if module is not None and vars(module).get(self._method) is self:
            del vars(module)[self._method]
