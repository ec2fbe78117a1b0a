"""The plain attributes of the view's modules, such as a temperature. Each follows the live one when that changes.

A cached tensor is valid only with the sizes that it was made for, and the view's forward may have cached for others.
So a module that has a new tensor is followed *whole*: with all its tensors and sizes, whether those changed or not.
"""

import copy
import functools
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import torch
from torch import nn

from .._base import torch_private
from .._guard import Entries, quickest_probe
from .._tree import leaves
from .._tree.walk import SCALARS, SkippedByWalk, Walk, wrapped_child
from . import closures, quirks
from .aliases import Aliases
from .contents import DEPTH, contents_of, has_contents, has_tensor, is_copy, is_size, settings_in

# What every module has: its mode, its tensors, its children and its hooks.
_BUILT_IN = frozenset(vars(nn.Module())) | torch_private.NOT_COPIED


class Attributes:
    """Pairs the modules of a live tree with those of a copy that has just been made of it.

    The check runs at each update and each read, over every module. So it is left to the guard's probe. A module is
    known by its id, since a metric of torchmetrics hashes its changing state.
    """

    def __init__(self, live: Walk, own: Walk) -> None:
        # A wrapper has the prefix of the module inside it, and no copy.
        own_modules = dict(own.modules)
        self._pairs = [
            (module, own_modules[prefix])
            for prefix, module in live.modules
            if prefix in own_modules and not wrapped_child(module) and not isinstance(module, torch.jit.ScriptModule)
        ]
        weights = {torch_private.storage_id(leaf) for leaf in live.leaves.values() if leaves.is_inspectable(leaf)}
        self._tables = {id(module): _Table(module, twin, weights, DEPTH) for module, twin in self._pairs}
        self._watch()

    def _watch(self) -> None:
        nested = chain.from_iterable(table.with_children() for table in self._tables.values())
        distinct = {id(table.live): table for table in nested}.values()  # Many modules hold the same config.
        entries = Entries(
            [table.live for table in distinct for _ in table.seen],
            [key for table in distinct for key in table.seen],
            [value for table in distinct for value in table.seen.values()],
        )
        self._probe = quickest_probe()(entries, [table.live for table in distinct], [], [])
        self._mutable = [table.seen[key] for table in distinct for key in table.contents]
        self._contents = list(map(contents_of, self._mutable))

    def have_changed(self) -> bool:
        if not self._probe.holds():
            return True
        return bool(self._mutable) and list(map(contents_of, self._mutable)) != self._contents

    def follow_changes(self, with_new_buffers: set[int]) -> set[int]:
        """Give the copy what has changed, and return the ids of the live modules that were followed whole.

        Those are the modules in `with_new_buffers`, and the ones that have a new tensor in a plain attribute.
        """
        have_changed = self.have_changed()
        copier = functools.cache(self._copier)  # Most changes are of numbers, which need none.

        def copied(value: Any) -> Any:
            return value if type(value) in SCALARS else copier()(value)

        whole = set(with_new_buffers)
        for module_id in self._tables if have_changed else self._tables.keys() & whole:
            if self._tables[module_id].follow(copied, whole=module_id in whole):
                whole.add(module_id)
        if have_changed:
            self._watch()
        return whole

    def _copier(self) -> Callable[[Any], Any]:
        """Copies a value as the whole tree was: what it holds of the live model becomes the view's."""
        tensors = []
        for module, twin in self._pairs:
            for table, own_table in zip(torch_private.module_tables(module)[:2], torch_private.module_tables(twin)):
                tensors += [(leaf, own_table[key]) for key, leaf in table.items() if own_table.get(key) is not None]
        memo = {id(live): own for live, own in chain(self._pairs, tensors)}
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
            if not is_copy(own, value):
                continue
            if leaves.is_inspectable(value) and torch_private.storage_id(value) in self._weights:
                continue
            if has_contents(value):
                self.contents[key] = contents_of(value)
            if self._depth > 1:
                self._children += [_Table(*pair, self._weights, self._depth - 1) for pair in settings_in(value, own)]

    def _follows(self, key: Any, value: Any) -> bool:
        if self._module is None:
            return True
        is_own_state = key in _BUILT_IN or quirks.is_own_state(key) or isinstance(value, SkippedByWalk)
        return not is_own_state and not closures.is_method_name(self._module, key)

    def with_children(self) -> Iterator["_Table"]:
        yield self
        for child in self._children:
            yield from child.with_children()

    def _replaced_or_edited(self) -> set[Any]:
        """The keys of the entries that are not as they were seen."""
        keys = {key for key, value in self.seen.items() if self.live.get(key, self) is not value}
        keys |= {key for key, was in self.contents.items() if contents_of(self.seen[key]) != was}
        if keys or len(self.live) != self._size:
            keys |= {key for key, value in self.live.items() if key not in self.seen and self._follows(key, value)}
        return keys

    def _is_as_before(self, key: Any) -> bool:
        """Whether an entry was only assigned an equal value, as by choosing the adapter that is active."""
        is_in_both = key in self.seen and key in self.live
        return is_in_both and contents_of(self.live[key]) == self.contents.get(key, contents_of(self.seen[key]))

    def _cache_keys(self) -> set[Any]:
        """The keys of the tensors and sizes, on either side, in which the copy may differ."""
        sides = {key: (self.live[key], self._own.get(key)) for key in self.seen if key in self.live}
        in_cache = (key for key, values in sides.items() if any(has_tensor(each) or is_size(each) for each in values))
        return {key for key in in_cache if contents_of(self.live[key]) != contents_of(self._own.get(key))}

    def follow(self, copied: Callable[[Any], Any], whole: bool = False) -> bool:
        """Give the copy what has changed in the live object, and say whether that was followed whole.

        What the user has set in the copy stays until then.
        """
        for child in self._children:
            whole |= child.follow(copied)
        touched = self._replaced_or_edited()
        if not touched and not whole and len(self.live) == self._size:
            return False

        whole |= any(has_tensor(self.live.get(key)) or has_tensor(self.seen.get(key)) for key in touched)
        changed = {key for key in touched if not self._is_as_before(key)}
        if whole:
            changed |= self._cache_keys()
        # A module may leave something out of its copies, as a LightningModule does its trainer.
        state = self.live if self._module is None else torch_private.state_for_copies(self._module)
        for key in changed:
            if key not in self.live:
                self._own.pop(key, None)
            elif key in state and getattr(state[key], "grad_fn", None) is None:  # Or it comes of the raw weights.
                self._own[key] = copied(state[key])
        self._record()
        return whole
