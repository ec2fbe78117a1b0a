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
    seen: dict[int, Any] = {}  # It holds the objects too, so that no id is used twice.
    pending = list(roots)
    while pending:
        value = pending.pop()
        if id(value) not in seen:
            seen[id(value)] = value
            found = parts(value)
            yield value, found
            pending += found


def find(root: Any, wanted: Callable[[Any], bool]) -> Any:
    """The first object in `root`'s data that is `wanted`, or None. What a function closes over is not data."""
    return next((value for value, _ in reachable([root], _data_in) if wanted(value)), None)


def _data_in(value: Any) -> list[Any]:
    if issubclass(type(value), (*DEAD_ENDS, FunctionType)):
        return []
    is_decorated_function = callable(value) and hasattr(value, "__wrapped__")
    return [] if is_decorated_function else gc.get_referents(value)
