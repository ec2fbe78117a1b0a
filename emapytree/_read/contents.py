"""Looking inside the value of a plain attribute, for attributes.py."""

import functools
import inspect
from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._base import torch_private
from .._tree import leaves
from .._tree.walk import SCALARS

# A change inside an attribute is seen too, as in `config.temperature` or PEFT's `scaling["default"]`. The search ends
# at this depth, and at a container that is too long to be settings, such as a vocabulary.
DEPTH = 3
_MOST_ITEMS = 256
_SEQUENCES = (list, tuple, set, deque)
_SIZES = (int, torch.dtype, torch.device)  # What a cache is made for. A float, a flag or a name is a setting.


def is_copy(own: Any, value: Any) -> bool:
    """Whether the view has an object of its own in the place of a live one."""
    return type(value) not in SCALARS and type(own) is type(value) and own is not value


# Settings get a table, and are followed entry by entry.


def settings_in(value: Any, own: Any) -> list[tuple[Any, Any]]:
    """The settings that an attribute is or lists, each with its copy."""
    is_listing = isinstance(value, list | tuple) and len(value) == len(own) <= _MOST_ITEMS
    pairs = zip(value, own) if is_listing else [(value, own)]
    return [(live, twin) for live, twin in pairs if is_copy(twin, live) and _is_settings(live)]


def _is_settings(value: Any) -> bool:
    """Whether this is a short dict, or an object such as a config."""
    if isinstance(value, Tensor | nn.Module) or inspect.isroutine(value):
        return False
    entries = value if isinstance(value, dict) else getattr(value, "__dict__", None)
    return isinstance(entries, dict) and len(entries) <= _MOST_ITEMS


# Whatever else can change in place is copied whole when its contents do.


def has_contents(value: Any) -> bool:
    kind: type = type(value)
    if isinstance(value, tuple):
        return not all(type(item) in SCALARS for item in value)
    return isinstance(value, (Tensor, np.ndarray, *_SEQUENCES)) or bool(_slots(kind))


def contents_of(value: Any, depth: int = DEPTH) -> Any:
    """Changes when an array is written, or a short container or what it holds is edited."""
    kind: type = type(value)
    if kind in SCALARS:
        return value
    if isinstance(value, Tensor):
        # torch does not count a write through `.data`. Where that costs little, the values show it.
        is_cheap = leaves.is_inspectable(value) and value.is_cpu and value.numel() <= _MOST_ITEMS
        return id(value), 0 if value.is_inference() else torch_private.version(value), is_cheap and value.tolist()
    if isinstance(value, np.ndarray):
        return id(value), value.size <= _MOST_ITEMS and value.tobytes()
    if depth and isinstance(value, _SEQUENCES) and len(value) <= _MOST_ITEMS:
        return [contents_of(item, depth - 1) for item in value]
    if depth and isinstance(value, dict) and len(value) <= _MOST_ITEMS:
        return {key: contents_of(item, depth - 1) for key, item in value.items()}
    if depth and (slots := _slots(kind)):
        return id(value), [contents_of(getattr(value, slot, None), depth - 1) for slot in slots]
    return id(value)


@functools.cache
def _slots(kind: type) -> list[str]:
    """The attributes of a class whose objects have no dict, such as `dataclass(slots=True)` makes."""
    if kind.__dictoffset__:
        return []
    tables = [vars(base) for base in kind.__mro__ if "__slots__" in vars(base)]
    return [key for table in tables for key, member in table.items() if inspect.ismemberdescriptor(member)]


# What belongs to a cache.


def has_tensor(value: Any) -> bool:
    """Whether this is or lists a tensor that is no parameter, and was not computed from one."""
    items = value if isinstance(value, _SEQUENCES) and len(value) <= _MOST_ITEMS else [value]
    return any(type(item) is Tensor and item.grad_fn is None for item in items)


def is_size(value: Any) -> bool:
    items = value if isinstance(value, tuple) else [value]
    return any(type(item) in _SIZES for item in items)
