"""All the leaves of a view, kept in step with the store in both directions."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._base import memory, torch_private
from .._base.copies import copy_all
from .._base.errors import name, names, warn
from .._base.memory import plain
from .._store.store import Slot, Store, group
from .._tree import leaves
from .._tree.walk import Walk
from .link import Link, unlinked
from .protection import can_protect


class Links:
    """A `Link` for each distinct mutable leaf. It knows nothing of the containers and modules that hold them.

    After anything that may have moved a leaf, `sort` must be called before the next update.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self.by_path: dict[str, Link] = {}  # By first path.
        self._others: dict[str, tuple[Any, Any]] = {}  # Unlinked leaves, each after the live one that it stands for.
        self.mirrors: Mapping[Slot, Tensor] = {}
        self._mirror_places: list[Any] = []
        self.sort()

    def leaves(self) -> dict[str, Any]:
        linked = {path: link.leaf for link in self.by_path.values() for path in link.paths}
        return linked | {path: leaf for path, (_, leaf) in self._others.items()}

    def sort(self) -> None:
        """Note which links an update must attend to."""
        links = self.by_path.values()
        mirrors = {link.slot: link.base for link in links if link.slot and link.is_mirror}
        places = [(slot, id(tensor), memory.identity(tensor)) for slot, tensor in mirrors.items()]
        if places != self._mirror_places:  # A pass has their addresses, and `share_memory_()` changes those.
            self.mirrors, self._mirror_places = mirrors, places
        self.copies = [link for link in links if link.is_copy]
        self.apart: dict[Any, list[Link]] = {}
        for link in links:
            if link.is_apart and not link.follows_mode:
                self.apart.setdefault((link.dtype, link.device), []).append(link)
        apart = {link for group in self.apart.values() for link in group}
        self.outside_pass = [link for link in self.copies if link.slot not in mirrors and link not in apart]
        self.moved_off = [link for link in links if not link.taken_over and not link.is_on_base()]
        self._stored_copies = [link for link in self.copies if link.slot]
        self._averages = [link.source for link in self._stored_copies]
        self._shown = [link.values() for link in links if link.slot and isinstance(link.leaf, Tensor)]
        self._versions = torch_private.versions(self._averages)

    # Following the live tree.

    def follow(self, live: Walk, also_protected: Collection[str]) -> tuple[bool, list[Link]]:
        """Point a link at each leaf's source.

        Returns whether modules must be copied again, and the links of unstored leaves that were only rebound.
        """
        store, everything = self._store, live.leaves | live.non_persistent
        # Merging an adapter writes the frozen weights. That is surgery, and must not pass for an edit.
        any_trained = any(getattr(leaf, "requires_grad", False) for leaf in live.leaves.values())
        wanted: list[tuple[list[str], Slot | None]] = [(slot.paths, slot) for slot in store.slots]
        unstored = [path for path in everything if path not in store.by_path]
        wanted += [(paths, None) for paths in group(unstored, lambda path: id(everything[path]))]
        old, others, changed, rebound = self.by_path, self._others, False, []
        self.by_path, self._others = {}, {}
        for paths, slot in wanted:
            path, leaf, link = paths[0], everything[paths[0]], old.get(paths[0])
            if slot is None and not (can_protect(leaf) or leaves.is_inspectable(leaf)):
                held = others.get(path, (None, None))
                changed |= held[0] is not leaf
                held = held if held[0] is leaf else (leaf, unlinked(leaf, path in live.leaves))
                self._others.update(dict.fromkeys(paths, held))
            elif not leaves.is_immutable(leaf):
                source = slot.tensors[0] if slot else plain(leaf)
                form = (slot.spec.dtype, source.device) if slot else self._unstored_form(leaf)
                frozen = any_trained and isinstance(leaf, nn.Parameter) and not leaf.requires_grad
                if link is None or (link.paths, link.slot is None) != (paths, slot is None) or not link.suits(leaf):
                    link, changed = Link(paths, leaf, slot, form[1], frozen or not slot or path in also_protected), True
                elif form != link.live_form:
                    link.show(source, *form)
                    changed = True
                elif not _is_same(source, link.source):
                    before = link.leaf
                    link.show(source, link.dtype, link.device)
                    changed |= slot is not None or link.leaf is not before
                    rebound.append(link)
                link.slot, link.live_form, self.by_path[path] = slot, form, link
        return changed, rebound

    def follow_unstored(self, unstored: Mapping[str, Any]) -> list[Link] | None:
        """The quick part of `follow`: the links that it moved, or None, with none moved, if that is not enough."""
        moved = []
        for path, leaf in unstored.items():
            link = self.by_path.get(path)
            if link is None:
                if path in self._others and self._others[path][0] is not leaf:
                    return None
            elif not leaves.is_inspectable(leaf) or any(unstored[alias] is not leaf for alias in link.paths):
                return None
            elif not _is_same(source := plain(leaf), link.source):
                is_simple = not (link.is_copy or link.taken_over) and source.dim() == link.source.dim()
                if not is_simple or self._unstored_form(leaf) != link.live_form:
                    return None
                moved.append((link, source))
        for link, source in moved:
            link.show(source, link.dtype, link.device)
        return [link for link, _ in moved]

    def _unstored_form(self, leaf: Tensor) -> tuple[torch.dtype, torch.device]:
        return leaf.dtype, self._store.other_device() or leaf.device

    # Following what the user does to them.

    def surgery(self, found: Mapping[str, Any], saved: Collection[str]) -> str:
        """What has been done to the leaves, now `found`, that no average can follow. Empty if nothing has."""
        for link in self.by_path.values():
            for path in link.paths if link.paths[0] in saved else ():
                leaf = found.get(path)
                if not leaves.is_array(leaf) or not leaves.has_values(path, leaf):
                    if link.slot and _failed_to_grow(leaf, link.source):
                        return f"{name(path)} failed to grow, so any write to it since has overwritten other averages,"
                    return f"{name(path)} was removed or emptied"
                if link.values(leaf).shape != link.base.shape and not (link.slot and link.slot.rule == "copy"):
                    return f"{name(path)} was reshaped"
        return ""

    def take_rebound(self, found: Mapping[str, Any], own: Walk, live: Mapping[str, Any], keep_edits: bool) -> None:
        """Take in the values of leaves that were rebound, cast or moved to a copy, and link them again."""
        dropped, parted = [], []
        for path, link in self.by_path.items():
            leaf = next((found.get(p) for p in link.paths if found.get(p) is not link.leaf), link.leaf)
            if link.taken_over or (leaf is link.leaf and link.is_where_it_was()):
                continue
            values: Any = link.values(leaf) if leaves.is_array(leaf) and leaves.has_values(path, leaf) else None
            same_shape = values is not None and values.shape == link.base.shape
            if path not in own.leaves and not (same_shape and link.unchanged(values).all()):
                link.taken_over = leaf is not link.leaf  # The view's own cache. A write in place lasts until an update.
                continue
            if link.slot and same_shape and keep_edits:
                link.copy_edits_to_source(values, rebound=True)
            elif not link.slot and not link.unchanged(values).all():
                dropped.append(path)
            if link.slot and leaves.is_inspectable(live.get(path)) and memory.same_storage(values, live[path]):
                parted.append(path)
            before = link.leaf
            if leaf is not before or not link.undo_move():
                link.show(link.source, values.dtype, values.device)
            if link.leaf is not before:
                own.put_back({id(before)}, link.leaf)
        own.put_back({id(link.leaf) for link in self.by_path.values() if not link.taken_over})
        if dropped:
            warn(
                f"{names(dropped)} are shared with the live tree, so what was written to them in ema.ema_pytree is "
                f"dropped. The live tree is intact. For a model that is yours to change, use ema.export()."
            )
        if parted:
            warn(
                f"{names(parted)} of ema.ema_pytree were made to share memory with the live tree. The average has "
                f"taken their values, and they are apart again. To copy, use ema.copy_params_from_pytree_to_ema()."
            )

    def copy_edits_to_store(self, mirrors_too: bool) -> None:
        if self._averages and (versions := torch_private.versions(self._averages)) != self._versions:
            # Here the store is what was written, through a tensor of state_dict().
            for link, now, then in zip(self._stored_copies, versions, self._versions):
                if now != then:
                    link.copy_from_source()
        for link in self.copies if mirrors_too else self.outside_pass:
            if link.slot:
                link.copy_edits_to_source(link.base if leaves.is_viewable(link.leaf) else link.values())
        for link in self.moved_off:
            link.copy_edits_after_mode_change()
        if mirrors_too:
            self._versions = torch_private.versions(self._averages)

    # Following the store.

    def follow_store(self) -> bool:
        """Stand on the tensors that the slots have now. True if any has another than before."""
        moved = [(link, link.slot.tensors[0]) for link in self.by_path.values() if link.slot]
        moved = [(link, source) for link, source in moved if source is not link.source]
        for link, source in moved:
            link.show(source, link.dtype, source.device if source.device != link.source.device else link.device)
        return bool(moved)

    def copy_apart(self) -> None:
        with torch_private.inference_mode(True):
            for links in self.apart.values():
                copy_all([link.base for link in links], [link.source for link in links])

    def note_update(self) -> None:
        if self._averages:
            self._versions = torch_private.versions(self._averages)
        # The fused kernels write behind autograd's back. It must still refuse a stale backward pass.
        torch.autograd.graph.increment_version(self._shown)


def _failed_to_grow(leaf: Any, average: Tensor) -> bool:
    """torch gives a tensor its new shape before it finds that the storage cannot be resized."""
    return isinstance(leaf, Tensor) and memory.same_storage(leaf, average) and not leaf.untyped_storage().resizable()


def _is_same(first: Tensor, second: Tensor) -> bool:
    return memory.identity(first) == memory.identity(second) or (first.shape == second.shape and not first.numel())
