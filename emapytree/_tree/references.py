"""A search of what an arbitrary object refers to, for tensors that a tree walk would miss."""

import gc
from collections.abc import Callable, Iterable, Iterator
from types import FrameType, FunctionType, ModuleType
from typing import Any

from torch import Tensor

# What these refer to is no part of any model, and would lead a search through the whole program.
DEAD_ENDS = (type, ModuleType, FrameType, Tensor, str, int, float)


def reachable(roots: Iterable[Any], parts: Callable[[Any], list[Any]]) -> Iterator[tuple[Any, list[Any]]]:
    """Each object that `parts` leads to from the roots, once, together with its own parts."""
    # This holds the objects as well as their ids, since the id of a freed object could be given to another.
    seen: dict[int, Any] = {}
    pending = list(roots)
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        its_parts = parts(value)
        yield value, its_parts
        pending += its_parts


def find(root: Any, wanted: Callable[[Any], bool]) -> Any:
    """The first object in `root`'s data that is `wanted`, or None. What a function closes over is not data."""
    for value, _ in reachable([root], _data_in):
        if wanted(value):
            return value
    return None


def _data_in(value: Any) -> list[Any]:
    """What an object refers to, as the garbage collector sees it."""
    # `isinstance` would ask the object for its `__class__`, and so run the code of a proxy.
    if issubclass(type(value), (*DEAD_ENDS, FunctionType)):
        return []
    is_decorated_function = callable(value) and hasattr(value, "__wrapped__")
    if is_decorated_function:
        return []
    return gc.get_referents(value)
