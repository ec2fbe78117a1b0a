"""The view's non-persistent buffers. They have no average, and are copies that follow the live ones."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from .._base import copies, torch_private
from .._tree import leaves
from .._tree.walk import Walk, owner_prefix
from .casts import is_cast_of


class Buffers:
    """Pairs each non-persistent buffer of a live tree with that of a copy.

    A module's buffers follow together when a live one changes, as attributes.py explains. torch does not count a write
    through `.data`, so an update also copies those that the view has not written itself. What the view has written,
    such as a longer cache, is otherwise kept.
    """

    def __init__(self) -> None:
        self._buffers: dict[tuple[int, int, str], _Buffer] = {}  # By the two modules' ids and the key there.

    def __bool__(self) -> bool:
        return bool(self._buffers)

    def pair(self, live: Walk, own: Walk, paths: list[str]) -> None:
        """Follow the live buffers at these paths from now on. What is known of those already followed is kept."""
        live_modules, own_modules = dict(live.modules), dict(own.modules)
        uses = Counter(map(id, own.non_persistent.values()))
        found = {}
        for path in paths:
            prefix = owner_prefix(path)
            if prefix in own_modules:
                module, twin, key = live_modules[prefix], own_modules[prefix], path.removeprefix(prefix)
                place = (id(module), id(twin), key)
                is_tied = uses[id(own.non_persistent.get(path))] > 1
                found[place] = self._buffers.get(place) or _Buffer(path, module, twin, key, is_tied)
        self._buffers = found

    def have_changed(self) -> bool:
        return any(map(_Buffer.has_changed, self._buffers.values()))

    def modules_with_new_tensors(self) -> set[int]:
        """The ids of the live modules in which a buffer has changed."""
        return {module_id for (module_id, _, _), buffer in self._buffers.items() if buffer.has_new_source()}

    def follow_changes(self, whole: set[int]) -> None:
        """Copy the buffers of the live modules with these ids, and those that a cast of the view has rounded."""
        for (module_id, _, _), buffer in self._buffers.items():
            if module_id in whole or buffer.has_changed():
                buffer.follow(is_due=module_id in whole)

    def written_paths(self) -> set[str]:
        return {buffer.path for buffer in self._buffers.values() if not buffer.is_unwritten()}

    def copy_unwritten(self) -> None:
        """Copy each buffer that the view has left alone."""
        unwritten = [buffer for buffer in self._buffers.values() if buffer.is_unwritten()]
        pairs = {id(buffer.target): (buffer.target, buffer.source()) for buffer in unwritten}  # Once, if tied.
        if not pairs:
            return
        targets, sources = zip(*pairs.values())
        with torch_private.inference_mode(True):
            copies.copy_all(list(targets), sources)
        for buffer in unwritten:
            buffer.note_copy()


class _Buffer:
    """One buffer of the view, the *target*, and what it and its live *source* were at the last copy."""

    def __init__(self, path: str, live: nn.Module, own: nn.Module, key: str, is_tied: bool) -> None:
        self._modules = live, own  # While these live, no other module can have their ids.
        _, self._live_table, _ = torch_private.module_tables(live)
        _, self._own_table, _ = torch_private.module_tables(own)
        self._own_names = torch_private.non_persistent_names(own)
        self.path = path
        self._key = key
        self._is_tied = is_tied
        self.target: Any = _entry(self._own_table, key)
        self._note_source(self.source() if self.target is not None else None)
        self.note_copy()

    def source(self) -> Any:
        return _entry(self._live_table, self._key)

    def _note_source(self, source: Any) -> None:
        self._noted_source = source  # While this lives, no other tensor can have its stamp.
        self._source_stamp = _stamp(source)

    def note_copy(self) -> None:
        self._target_stamp = _stamp(self.target)

    def _shown(self) -> Any:
        return _entry(self._own_table, self._key)

    def has_new_source(self) -> bool:
        return _stamp(self.source()) != self._source_stamp

    def has_changed(self) -> bool:
        return self.has_new_source() or self._shown() is not self.target

    def is_unwritten(self) -> bool:
        """Whether the target is still what was copied into it, and can take the source's values."""
        source, target = self.source(), self.target
        if self._shown() is not target and self._was_cast():
            target = self.target = self._shown()
            self.note_copy()
        is_as_copied = self._shown() is target and _stamp(target) == self._target_stamp
        return is_as_copied and _has_values(source) and _has_values(target) and source.shape == target.shape

    def _was_cast(self) -> bool:
        """Whether another tensor stands in the target's place only because the view was cast or moved."""
        shown = self._shown()
        is_as_copied = _stamp(self.target) == self._target_stamp
        return is_as_copied and _has_values(shown) and _has_values(self.target) and is_cast_of(shown, self.target)

    @torch.inference_mode(False)
    def follow(self, is_due: bool) -> None:
        source, shown, old_stamp = self.source(), self._shown(), self._source_stamp
        self._note_source(source)
        is_due = is_due or self._was_cast()
        self.target = shown
        if not is_due or not _has_values(source):
            return  # The view has put a tensor of its own there.

        # The view keeps the dtype and the device that it has, unless the live model was cast or moved.
        was_live_cast = old_stamp is None or old_stamp[:2] != (source.dtype, source.device)
        like = source if was_live_cast or not _has_values(shown) else shown
        if like is shown and shown.shape == source.shape and not self._is_tied:
            leaves.write(self._key, shown, source)
        else:
            self.target = self._own_table[self._key] = source.detach().to(like.device, like.dtype, copy=True)
            self._own_names.add(self._key)
        self.note_copy()


def _entry(table: Any, key: str) -> Any:
    return table[key] if key in table else None  # noqa: SIM401  TorchScript's tables have no `get`.


def _has_values(buffer: Any) -> bool:
    """Any other buffer, such as a sparse one, is copied once."""
    return leaves.is_inspectable(buffer) and not buffer.is_meta


def _stamp(buffer: Any) -> tuple[Any, ...] | None:
    """Changes when a tensor is replaced, cast, moved or written, other than through `.data`."""
    if type(buffer) is not Tensor or buffer.layout != torch.strided:
        return None
    version = 0 if buffer.is_inference() else torch_private.version(buffer)
    return buffer.dtype, buffer.device, id(buffer), buffer.data_ptr(), version
