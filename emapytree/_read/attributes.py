"""The plain attributes of the view's modules, such as a temperature. Each follows the live one when that changes."""

import copy
import functools
import inspect
from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._base import torch_private
from .._guard import Entries, quickest_probe
from .._tree import leaves
from .._tree.walk import SCALARS, SkippedByWalk, Walk, wrapped_child
from . import closures, quirks
from .aliases import Aliases

# A change inside an attribute is seen too, as in `config.temperature` or PEFT's `scaling["default"]`. The search ends
# at this depth, and at a container that is too long to be settings, such as a vocabulary.
_DEPTH = 3
_MOST_ITEMS = 256
_SEQUENCES = (list, tuple, set, deque)
# What every module has: its mode, its tensors, its children and its hooks.
_BUILT_IN = frozenset(vars(nn.Module())) | torch_private.NOT_COPIED


class Attributes:
    """Pairs the modules of a live tree with those of a copy that has just been made of it.

    The check runs at each update and each read, over every module. So it is left to the guard's probe.
    """

    def __init__(self, live: Walk, own: Walk) -> None:
        # A wrapper has the prefix of the module inside it, and no copy.
        own_modules = dict(own.modules)
        self._pairs = {
            module: own_modules[prefix]
            for prefix, module in live.modules
            if prefix in own_modules and not wrapped_child(module) and not isinstance(module, torch.jit.ScriptModule)
        }
        weights = {torch_private.storage_id(leaf) for leaf in live.leaves.values() if leaves.is_inspectable(leaf)}
        self._tables = [_Table(module, twin, weights, _DEPTH) for module, twin in self._pairs.items()]
        self._watch()

    def _watch(self) -> None:
        nested = chain.from_iterable(table.with_children() for table in self._tables)
        distinct = {id(table.live): table for table in nested}.values()  # Many modules hold the same config.
        entries = Entries(
            [table.live for table in distinct for _ in table.seen],
            [key for table in distinct for key in table.seen],
            [value for table in distinct for value in table.seen.values()],
        )
        self._probe = quickest_probe()(entries, [table.live for table in distinct], [], [])
        self._mutable = [table.seen[key] for table in distinct for key in table.contents]
        self._contents = list(map(_contents, self._mutable))

    def have_changed(self) -> bool:
        if not self._probe.holds():
            return True
        return bool(self._mutable) and list(map(_contents, self._mutable)) != self._contents

    def follow_changes(self) -> None:
        if not self.have_changed():
            return
        copier = functools.cache(self._copier)  # Most changes are of numbers, which need none.
        for table in self._tables:
            table.follow(lambda value: value if type(value) in SCALARS else copier()(value))
        self._watch()

    def _copier(self) -> Callable[[Any], Any]:
        """Copies a value as the whole tree was: what it holds of the live model becomes the view's."""
        tensors = []
        for module, twin in self._pairs.items():
            for table, own_table in zip(torch_private.module_tables(module)[:2], torch_private.module_tables(twin)):
                tensors += [(leaf, own_table[key]) for key, leaf in table.items() if own_table.get(key) is not None]
        memo = {id(live): own for live, own in chain(self._pairs.items(), tensors)}
        aliases = Aliases(tensors)

        def copied(value: Any) -> Any:
            try:
                with aliases:
                    return closures.Redirection(memo, aliases).of(copy.deepcopy(value, memo))
            except Exception:  # It is such a thing as an open file, which both models can use.
                return value

        return copied


class _Table:
    """The attributes of a live object, or the items of a live dict, with those of its copy.

    Attributes:
        seen: The entries that are followed, as they were when last looked at.
        contents: For those that can change in place, what they held then.
    """

    def __init__(self, live: Any, own: Any, weights: set[int], depth: int) -> None:
        self._module = live if isinstance(live, nn.Module) else None
        self.live: dict[Any, Any] = live if isinstance(live, dict) else vars(live)
        self._own: dict[Any, Any] = own if isinstance(own, dict) else vars(own)
        self._weights = weights  # The ids of the live weights' storages. A view of one is a view in the copy too.
        self._depth = depth
        self._record()

    def _record(self) -> None:
        self._size = len(self.live)
        self.seen: dict[Any, Any] = {key: value for key, value in self.live.items() if self._follows(key, value)}
        self.contents = {}
        self._children = []
        for key, value in self.seen.items():
            own: Any = self._own.get(key)
            if type(value) in SCALARS or type(own) is not type(value) or own is value:
                continue
            if leaves.is_inspectable(value) and torch_private.storage_id(value) in self._weights:
                continue
            if _has_contents(value):
                self.contents[key] = _contents(value)
            if self._depth > 1:
                self._children += [_Table(*pair, self._weights, self._depth - 1) for pair in _settings_in(value, own)]

    def _follows(self, key: Any, value: Any) -> bool:
        if self._module is None:
            return True
        is_own_state = key in _BUILT_IN or quirks.is_own_state(key) or isinstance(value, SkippedByWalk)
        return not is_own_state and not closures.is_method_name(self._module, key)

    def with_children(self) -> Iterator["_Table"]:
        yield self
        for child in self._children:
            yield from child.with_children()

    def follow(self, copied: Callable[[Any], Any]) -> None:
        """Give the copy what has changed in the live object. What its user has set there stays until then."""
        for child in self._children:
            child.follow(copied)
        changed = {key for key, value in self.seen.items() if self.live.get(key, self) is not value}
        changed |= {key for key, was in self.contents.items() if _contents(self.seen[key]) != was}
        if not changed and len(self.live) == self._size:
            return

        changed |= {key for key, value in self.live.items() if key not in self.seen and self._follows(key, value)}
        # A module may leave something out of its copies, as a LightningModule does its trainer.
        state = self.live if self._module is None else torch_private.state_for_copies(self._module)
        for key in changed:
            if key not in state:
                self._own.pop(key, None)
            elif getattr(state[key], "grad_fn", None) is None:  # Otherwise it was computed from the raw weights.
                self._own[key] = copied(state[key])
        self._record()


# Settings get a table, and are followed entry by entry.


def _settings_in(value: Any, own: Any) -> list[tuple[Any, Any]]:
    """The settings that an attribute is or lists, each with its copy."""
    is_listing = isinstance(value, list | tuple) and len(value) == len(own) <= _MOST_ITEMS
    pairs = zip(value, own) if is_listing else [(value, own)]
    return [
        (live, twin) for live, twin in pairs if type(twin) is type(live) and twin is not live and _is_settings(live)
    ]


def _is_settings(value: Any) -> bool:
    """Whether this is a short dict, or an object such as a config."""
    if isinstance(value, Tensor | nn.Module) or inspect.isroutine(value):
        return False
    entries = value if isinstance(value, dict) else getattr(value, "__dict__", None)
    return isinstance(entries, dict) and len(entries) <= _MOST_ITEMS


# Whatever else can change in place is copied whole when its contents do.


def _has_contents(value: Any) -> bool:
    kind: type = type(value)
    if isinstance(value, tuple):
        return not all(type(item) in SCALARS for item in value)
    return isinstance(value, (Tensor, np.ndarray, *_SEQUENCES)) or bool(_slots(kind))


def _contents(value: Any, depth: int = _DEPTH) -> Any:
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
        return [_contents(item, depth - 1) for item in value]
    if depth and isinstance(value, dict) and len(value) <= _MOST_ITEMS:
        return {key: _contents(item, depth - 1) for key, item in value.items()}
    if depth and (slots := _slots(kind)):
        return id(value), [_contents(getattr(value, slot, None), depth - 1) for slot in slots]
    return id(value)


@functools.cache
def _slots(kind: type) -> list[str]:
    """The attributes of a class whose objects have no dict, such as `dataclass(slots=True)` makes."""
    if kind.__dictoffset__:
        return []
    tables = [vars(base) for base in kind.__mro__ if "__slots__" in vars(base)]
    return [key for table in tables for key, member in table.items() if inspect.ismemberdescriptor(member)]
