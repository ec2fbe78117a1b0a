"""All the leaves of a view, kept in step with the store in both directions."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from .._base import memory, torch_private
from .._base.errors import name, names, warn
from .._base.memory import plain
from .._store.store import Slot, Store, group
from .._tree import leaves
from .._tree.walk import Walk
from .casts import is_cast_of
from .link import Change, Link, SharedLink, Sharing, State, StoredLink, unlinked
from .protection import can_protect


class Links:
    """A `Link` for each distinct mutable leaf. It knows nothing of the containers and modules that hold them.

    After anything that may have moved a leaf, `sort` must be called before the next update.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        # Each by its first path.
        self.stored: dict[str, StoredLink] = {}
        self.shared: dict[str, SharedLink] = {}
        # For unstored leaves that can have no link, such as quantized ones: the live leaf and the view's.
        self._unlinked: dict[str, tuple[Any, Any]] = {}
        self.mirrors: Mapping[Slot, Tensor] = {}
        self._mirror_places: list[Any] = []
        self.sort()

    def all(self) -> list[Link]:
        return [*self.stored.values(), *self.shared.values()]

    def leaves(self) -> dict[str, Any]:
        linked = {path: link.leaf for link in self.all() for path in link.paths}
        return linked | {path: leaf for path, (_, leaf) in self._unlinked.items()}

    def sort(self) -> None:
        """Note which links an update must attend to. Usually there are none, or only mirrors."""
        stored = self.stored.values()
        mirrors = {link.slot: link.base for link in stored if link.is_mirror}
        places = [(slot, id(tensor), memory.identity(tensor)) for slot, tensor in mirrors.items()]
        if places != self._mirror_places:  # A pass has their addresses, and `share_memory_()` changes those.
            self.mirrors = mirrors
            self._mirror_places = places
        # The lists are made here so that an update need not look at every link.
        self._copies = [link for link in stored if link.is_copy]
        self._copies_outside_pass = [link for link in self._copies if link.slot not in mirrors]
        self._shared_copies = [link for link in self.shared.values() if link.is_copy]
        self._compiled = [link for link in self._shared_copies if link.sharing is Sharing.COMPILED]
        self.off_base = [link for link in self.all() if link.state() is not State.ON_BASE]
        self.needs_refresh = bool(self._copies_outside_pass or self._shared_copies or self.off_base)
        self._shown = [link.values() for link in stored if isinstance(link.leaf, Tensor)]
        self._copied_averages = [link.source for link in self._copies]
        self._versions = torch_private.versions(self._copied_averages)

    def _stored_copies(self, mirrors_too: bool) -> list[StoredLink]:
        """The links whose base is a copy of their average, with or without those that the pass keeps current."""
        return self._copies if mirrors_too else self._copies_outside_pass

    # Following the live tree.

    def follow_stored(self, live: Walk, protected: Collection[str]) -> Change:
        """Link a leaf to each slot whose live leaf is mutable."""
        old = self.stored
        self.stored = {}
        change = Change.NONE
        for slot in self._store.slots:
            path = slot.paths[0]
            leaf = live.leaves[path]
            if leaves.is_immutable(leaf):
                continue
            link = old.get(path)
            if link is None or not link.suits(slot.paths, leaf):
                link = StoredLink(slot, leaf, protected=path in protected)
                change = Change.REMADE
            elif link.follow(slot.tensors[0], StoredLink.form_for(slot)):
                change = Change.REMADE  # The modules may keep views of the old average.
            link.slot = slot
            self.stored[path] = link
        return change

    def follow_unstored(self, unstored: Mapping[str, Any]) -> Change:
        """Give the view a leaf for each of these live ones."""
        old_links = self.shared
        old_unlinked = self._unlinked
        self.shared = {}
        self._unlinked = {}
        change = Change.NONE
        for paths in group(unstored, lambda path: id(unstored[path])):
            path = paths[0]
            leaf = unstored[path]
            is_saved = path in self._store.shared
            if is_saved and _can_link(leaf):
                link = old_links.get(path)
                form = leaf.dtype, self._store.other_device() or leaf.device
                if link is None or not link.suits(paths, leaf):
                    link = SharedLink(paths, leaf, form)
                    change = Change.REMADE
                else:
                    change = max(change, link.follow(plain(leaf), form))
                self.shared[path] = link
            else:
                pair = old_unlinked.get(path)
                if pair is None or pair[0] is not leaf:
                    pair = leaf, unlinked(leaf, is_saved)
                    change = Change.REMADE
                self._unlinked.update(dict.fromkeys(paths, pair))
        return change

    # Following what the user does to them.

    def surgery(self, found: Mapping[str, Any]) -> str:
        """What has been done to the leaves, now `found`, that no average can follow. Empty if nothing has."""
        for link in self.all():
            may_resize = isinstance(link, StoredLink) and link.slot.rule == "copy"
            for path in link.paths:
                leaf = found.get(path)
                if not leaves.is_array(leaf) or not leaves.has_values(path, leaf):
                    return f"{name(path)} was removed or emptied"
                if link.values(leaf).shape != link.base.shape and not may_resize:
                    return f"{name(path)} was reshaped"
        return ""

    def take_moved(self, found: Mapping[str, Any], own: Walk, live: Mapping[str, Any], keep_edits: bool) -> None:
        """Take in the values of leaves that were replaced or have moved, and put each on a base again.

        Args:
            found: What is at each path of the view now.
            own: The view as it was, whose containers get their leaves back.
            live: The live leaves, which the user may have put into the view.
            keep_edits: False if the store has been written since, and so is the truth.
        """
        dropped = []  # Shared leaves that the user has written to.
        parted = []  # Stored leaves that the user has put on the live tree's memory.
        for link in self.all():
            path = link.paths[0]
            leaf = _leaf_now(link, found)
            if leaf is link.leaf and link.state() is not State.MOVED:
                continue
            values = link.values(leaf)
            if isinstance(link, StoredLink):
                if keep_edits and values.shape == link.base.shape:
                    link.take_moved(values)
                if leaves.is_inspectable(live.get(path)) and memory.same_storage(values, live[path]):
                    parted.append(path)
                if leaf is link.leaf and link.undo_move():
                    continue
            elif not is_cast_of(values, link.base):
                dropped.append(path)
            before = link.leaf
            link.show(link.source, values.dtype, values.device)
            if link.leaf is not before:
                own.put_back({id(before)}, link.leaf)
        own.put_back({id(link.leaf) for link in self.all()})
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
        """A leaf that stands on its average needs nothing. These are the edits of all the others."""
        if self._copies and (versions := torch_private.versions(self._copied_averages)) != self._versions:
            # Here the store is what was written, through a tensor of state_dict().
            for link, now, then in zip(self._copies, versions, self._versions):
                if now != then:
                    link.copy_from_source()
        for link in self._stored_copies(mirrors_too):
            link.take_edits_of_copy()
        for other in self.off_base:
            if isinstance(other, StoredLink):
                other.take_edits_since_rewrite()
        if mirrors_too:
            self._versions = torch_private.versions(self._copied_averages)

    # Following the store.

    def follow_store(self) -> bool:
        """Stand on the tensors that the slots have now. True if any has another than before."""
        moved = [link for link in self.stored.values() if link.slot.tensors[0] is not link.source]
        for link in moved:
            source = link.slot.tensors[0]
            store_has_moved = source.device != link.source.device
            link.show(source, link.base.dtype, source.device if store_has_moved else link.base.device)
        return bool(moved)

    def copy_from_sources(self, mirrors_too: bool, live_is_merged: bool) -> None:
        """Refresh the bases that are copies."""
        for link in self._stored_copies(mirrors_too):
            link.copy_from_source()
        for shared in self._shared_copies:
            if not (live_is_merged and shared.sharing is Sharing.UNMERGED):
                shared.copy_from_source()

    def refresh_compiled(self) -> None:
        """These were the live tensors until a graph needed copies, so a read still shows the live values."""
        for link in self._compiled:
            link.copy_from_source()

    def note_update(self) -> None:
        if self._copies:
            self._versions = torch_private.versions(self._copied_averages)
        # The fused kernels write behind autograd's back. It must still refuse a stale backward pass.
        torch.autograd.graph.increment_version(self._shown)


def _leaf_now(link: Link, found: Mapping[str, Any]) -> Any:
    """What has replaced the link's leaf at any of its paths, or else that leaf."""
    for path in link.paths:
        if found[path] is not link.leaf:
            return found[path]
    return link.leaf


def _can_link(leaf: Any) -> bool:
    """A meta tensor has no memory to stand on. Accelerate's hooks fill the view's, as they do the live one."""
    return can_protect(leaf) or (leaves.is_inspectable(leaf) and not leaf.is_meta)
