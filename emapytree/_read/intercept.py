"""Stand-ins for one method of one module, which a copy or a pickle of the module does not have."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn


class Patch:
    """Stands in the module's `vars` until removed, unless something else already does. It makes no cycle."""

    def __init__(self, module: nn.Module, method: str) -> None:
        self._module = weakref.ref(module)
        self._method = method
        if not isinstance(module, torch.jit.ScriptModule):
            vars(module).setdefault(method, self)

    def call_original(self, *args: Any, **kwargs: Any) -> Any:
        module = self._module()
        return getattr(type(module), self._method)(module, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        # Looked up while the new module is still empty, which finds the method of its class.
        return getattr, (self._module(), self._method)

    def remove(self) -> None:
        module = self._module()
        if module is not None and vars(module).get(self._method) is self:
            del vars(module)[self._method]


class Intercept(Patch):
    """Runs the method inside the context that `around` gives. That is a bound method, which it holds weakly."""

    def __init__(self, module: nn.Module, method: str, around: Callable[[], Any]) -> None:
        self._around = weakref.WeakMethod(around)
        super().__init__(module, method)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        around = self._around()
        with around() if around else contextlib.nullcontext():
            return self.call_original(*args, **kwargs)
