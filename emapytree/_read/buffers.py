"""The view's non-persistent buffers: plain copies that follow the live ones.

They are constants, settings and caches. No checkpoint has them, so they have no average.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._base import memory, torch_private
from .._base.copies import copy_all
from .._base.memory import plain
from .._store.store import Store, group
from .._tree import leaves
from .casts import is_cast_of
from .link import Change, Form, is_same

# torch counts the writes to a tensor, except those through `.data`. Finding those takes a pass over the values. A read
# makes it for a buffer of up to so many elements. An update does for all, unless they pass this share of the average.
_SMALL = 4096
_SHARE_OF_AVERAGE = 1 / 16


def can_follow(buffer: Any) -> bool:
    """Any other buffer, such as a sparse one, is copied once."""
    is_dense = isinstance(buffer, Tensor) and memory.is_dense(buffer)
    return is_dense and not buffer.is_meta and memory.is_backed(buffer)


class _Buffer:
    """A copy of one live buffer, the `source`. It is written through `memory`, so torch counts only others' writes."""

    def __init__(self, paths: list[str], live: Tensor, form: Form) -> None:
        self.paths = paths
        self.source = plain(live)
        self.live_form = form  # The user may have cast the view since.
        self.leaf = live  # For its class, until the next line.
        self.renew(*form)

    @torch.inference_mode(False)
    def renew(self, dtype: torch.dtype, device: torch.device) -> None:
        """Make a new leaf."""
        self.memory = self.source.to(device, dtype, copy=True)
        self.leaf = leaves.like(self.leaf, self.memory.data)
        self._note_copy()

    @torch.inference_mode(False)
    def copy_from_source(self) -> None:
        if self.memory.shape == self.source.shape:
            self.memory.copy_(self.source)
        else:
            self.memory = self.source.to(self.memory, copy=True)
            self.leaf.data = self.memory
        self._note_copy()

    def following(self, paths: list[str], live: Tensor) -> "_Buffer":
        """A copy of another live tensor. It is a new one if paths were tied or untied, as by dynamic rotary scaling."""
        if paths != self.paths:
            other = _Buffer(paths, live, self.live_form)
            other.renew(self.memory.dtype, self.memory.device)
            return other
        self.source = plain(live)
        self.copy_from_source()
        return self

    def _note_copy(self) -> None:
        self._source_version = _version(self.source)
        self._leaf_version = _version(self.leaf)
        # On an accelerator, a comparison would have to wait for the device.
        is_compared = self.source.is_cpu and self.source.numel() <= _SMALL
        self._last_values = self.source.clone() if is_compared else None

    def was_source_written(self) -> bool:
        return _version(self.source) != self._source_version

    def has_source_changed(self) -> bool:
        if self.was_source_written():
            return True
        return self._last_values is not None and not torch.equal(self.source, self._last_values)

    def was_leaf_written(self) -> bool:
        """Whether the view's own forward, or its user, has written to the leaf."""
        return _version(self.leaf) != self._leaf_version


def _version(tensor: Tensor) -> int:
    """torch keeps no count for a tensor that was made in inference mode."""
    return 0 if tensor.is_inference() else torch_private.version(tensor)


class Buffers:
    """A copy of each distinct buffer. It has the live values after each update, and each read that finds them changed.

    So what the view writes to one lasts until then. If the view puts another tensor in its place, as a growing cache
    does, that stays until the live module does the same.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._all: list[_Buffer] = []
        # The modules of both trees by prefix, which the view keeps current.
        self.live_modules: dict[str, nn.Module] = {}
        self.own_modules: dict[str, nn.Module] = {}
        self._sort()

    def __bool__(self) -> bool:
        return bool(self._all)

    def leaves(self) -> dict[str, Tensor]:
        return {path: buffer.leaf for buffer in self._all for path in buffer.paths}

    def _sort(self) -> None:
        """Choose the buffers that each update copies, whether or not torch has counted a write."""
        chosen = {buffer for buffer in self._all if buffer.memory.device == buffer.source.device}
        large = {buffer for buffer in chosen if buffer.memory.numel() > _SMALL}
        if large:
            affordable = _SHARE_OF_AVERAGE * sum(slot.tensors[0].nbytes for slot in self._store.slots)
            if sum(buffer.memory.nbytes for buffer in large) > affordable:
                chosen -= large
        self._always_copied = [buffer for buffer in self._all if buffer in chosen or buffer.source.is_inference()]

    # Following the live tree.

    def follow(self, live: Mapping[str, Tensor]) -> Change:
        """Have a copy of each of these live buffers, for which `can_follow` holds."""
        old = {path: buffer for buffer in self._all for path in buffer.paths}
        self._all = []
        change = Change.NONE
        for paths in group(live, lambda path: id(live[path])):
            tensor = live[paths[0]]
            buffer = old.get(paths[0])
            form = tensor.dtype, self._store.other_device() or tensor.device
            is_new = any(path not in old for path in paths)
            if buffer is None or is_new or buffer.live_form != form or buffer.source.dim() != tensor.dim():
                buffer = _Buffer(paths, tensor, form)
                change = Change.REMADE
            elif buffer.paths != paths or not is_same(plain(tensor), buffer.source):
                buffer = buffer.following(paths, tensor)
                self._put_in_place(buffer)
                # A cache that a module made anew comes with the numbers that describe it, like its length and scale.
                self._take_numbers(buffer, (int, float))
                change = max(change, Change.REBOUND)
            self._all.append(buffer)
        self._sort()
        return change

    def copy_changed(self) -> bool:
        """Before a read: copy the buffers that have changed in the live tree. True if there was one."""
        changed = [buffer for buffer in self._all if buffer.has_source_changed()]
        for buffer in changed:
            self._overwrite(buffer)
        return bool(changed)

    def copy_all(self) -> None:
        """At an update: give every buffer the live values."""
        for buffer in self._all:
            if buffer.was_source_written() or buffer.was_leaf_written():
                self._overwrite(buffer)
        if chosen := self._always_copied:
            with torch_private.inference_mode(True):
                copy_all([buffer.memory for buffer in chosen], [buffer.source for buffer in chosen])

    def _overwrite(self, buffer: _Buffer) -> None:
        if buffer.was_leaf_written():
            # The view has filled its own cache, and its count of what is filled would belie the live values.
            self._take_numbers(buffer, (int,))
        buffer.copy_from_source()

    def _take_numbers(self, buffer: _Buffer, kinds: tuple[type, ...]) -> None:
        """Give the buffer's modules in the view the live ones' scalar tensors, and their attributes of these types."""
        for prefix, _ in map(_split, buffer.paths):
            if prefix in self.own_modules:
                attributes = vars(self.live_modules[prefix]).items()
                numbers = {key: value for key, value in attributes if type(value) in kinds}
                numbers |= {key: value.clone() for key, value in attributes if _is_scalar_tensor(value)}
                vars(self.own_modules[prefix]).update(numbers)

    # Following what the user does to them.

    def take_casts(self, found: Mapping[str, Any]) -> None:
        """Go on following each buffer that was only cast or moved, in its new form. `found` is the view's, now."""
        for buffer in self._all:
            leaf: Any = found.get(buffer.paths[0])
            if not can_follow(leaf):
                continue
            if leaf is buffer.leaf and is_same(plain(leaf), buffer.memory):
                continue
            if is_cast_of(plain(leaf), buffer.memory):
                buffer.renew(leaf.dtype, leaf.device)
                self._put_in_place(buffer)
            elif leaf is buffer.leaf:  # It was given other memory, so it is the view's own from now on.
                buffer.renew(buffer.memory.dtype, buffer.memory.device)
        self._sort()

    def _put_in_place(self, buffer: _Buffer) -> None:
        for prefix, key in map(_split, buffer.paths):
            if prefix in self.own_modules:
                torch_private.module_tables(self.own_modules[prefix])[1][key] = buffer.leaf


def _split(path: str) -> tuple[str, str]:
    """A buffer's path as its module's prefix and its own name."""
    prefix, dot, key = path.rpartition(".")
    return prefix + dot, key


def _is_scalar_tensor(value: Any) -> bool:
    return type(value) is Tensor and not value.dim() and not value.requires_grad
