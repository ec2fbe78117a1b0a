"""A search of what an arbitrary object refers to, for tensors that a tree walk would miss."""

import gc
import weakref
from collections.abc import Callable, Iterator
from types import FrameType, FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

_DEAD_ENDS = (type, ModuleType, FrameType, Tensor, str, int, float)


def find(root: Any, wanted: Callable[[Any], bool], *, through_functions: bool, stop_at: Any = ()) -> Any:
    """The first object reachable from `root` that is `wanted`, or None. Objects of type `stop_at` are not opened."""
    return next(filter(wanted, _reachable(root, through_functions, (_DEAD_ENDS, stop_at))), None)


def functions(root: Any) -> list[FunctionType]:
    """The functions that `root` holds, without those that only they hold."""
    return [value for value in _reachable(root, True, (_DEAD_ENDS, FunctionType)) if type(value) is FunctionType]


def _reachable(root: Any, through_functions: bool, dead_ends: Any) -> Iterator[Any]:
    seen: dict[int, Any] = {}
    pending = [root]
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        yield value
        if issubclass(type(value), dead_ends):
            continue
        if type(value) is FunctionType:
            if through_functions:
                named = map(value.__globals__.get, value.__code__.co_names)
                pending += [item for item in named if isinstance(item, nn.Module | Tensor)]
                pending += [value.__closure__, value.__defaults__, value.__kwdefaults__]
        elif type(value) is weakref.ref:
            pending += [value()] if through_functions else []
        elif through_functions or not (callable(value) and hasattr(value, "__wrapped__")):
            pending += gc.get_referents(value)
