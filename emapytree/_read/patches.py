"""Stepping in ahead of one method of one module. A copy or a pickle of the module has its ordinary method."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import nn


class Before:
    """Stands in the module's `vars` until removed. It calls `action` with the method's arguments, and then the method.

    It holds the module weakly, so that it makes no cycle.
    """

    def __init__(self, module: nn.Module, method: str, action: Callable[..., object]) -> None:
        self._module: Any = weakref.ref(module)
        self._method = method
        self._action = action
        self._earlier = vars(module).get(method)
        vars(module)[method] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._action(*args, **kwargs)
        if self._earlier is not None:
            return self._earlier(*args, **kwargs)
        module = self._module()
        return getattr(type(module), self._method)(module, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        # This is looked up while the new module is still empty, and so finds the method of its class.
        return getattr, (self._module(), self._method)

    def remove(self) -> None:
        module = self._module()
        if module is None or vars(module).get(self._method) is not self:
            return
        if self._earlier is None:
            del vars(module)[self._method]
        else:
            vars(module)[self._method] = self._earlier
