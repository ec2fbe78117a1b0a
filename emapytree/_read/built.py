"""The view that the library builds, on first use: a copy of the live tree around the averages."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from .._base import memory, torch_private
from .._base.errors import names
from .._store.store import Slot, Store
from .._tree import leaves
from .._tree.walk import Walk, owner_prefix
from . import casts, export, modes, quirks, refusals
from .attributes import Attributes
from .buffers import Buffers
from .clone import clone
from .patches import Before
from .view import View


class BuiltView(View):
    """Owns its containers, modules, mirrors and copies. Tensors and modules that it has handed out stay current.

    Besides mirrors it has two kinds of leaves that are neither an average nor the live tensor.

    - A *copy* is rewritten from its source, and never read back. Those are the weights that layers alter, shared
      statistics, and shared leaves that are shown in another dtype or on another device.
    - A *snapshot* is an immutable array, such as JAX's. It is made anew at the first read after an update.
    """

    def __init__(self, live: Walk, store: Store) -> None:
        super().__init__(None, store)
        # What `_copy` makes.
        self._outline: Any = None  # Of the live tree that was copied.
        self._roots: dict[str, nn.Module] = {}  # The outermost modules, by prefix.
        self._attributes = Attributes(self._own, self._own)
        self._buffers = Buffers()
        self._refusals: list[Before] = []
        self._altered: set[str] = set()  # The paths that are copies whatever their dtype and device.
        self._shares_statistics = False
        # What `follow` has seen of the live tree, by path.
        self._shared: dict[str, Any] = {}  # The leaves that have no average.
        self._made_from: dict[str, Any] = {}  # Each tensor's live dtype and source.
        self._unaltered: Callable[[], dict[str, Tensor]] = dict  # Gives shared weights that live layers have altered.
        # What `_look` has seen of this tree, by path.
        self._memory: dict[str, Tensor] = {}  # What each tensor stood on.
        self._copies: dict[str, int | None] = {}  # The version of each copy's source when it was last written.
        self._snapshots_are_old = False
        self.follow(live, store)

    def current(self, live: Callable[[], Walk]) -> Any:
        if not isinstance(self.tree, nn.Module) and self._needs_new_containers(live()):
            self._build_containers(live(), self._own.leaves)
            self._look()
        has_changed = self._attributes.have_changed() or (self._buffers and self._buffers.have_changed())
        may_be_old = has_changed or self._shares_statistics  # torch does not count BatchNorm's writes.
        if may_be_old and not torch.compiler.is_compiling():  # torch.export would take the copying for the model's.
            self._refresh()
        return self.tree

    def _needs_new_containers(self, live: Walk) -> bool:
        if self.has_snapshots:  # JAX deletes an array that its user donates to a compiled function.
            return self._snapshots_are_old or any(map(leaves.is_deleted, self._own.leaves.values()))
        return live.numbers != self._own.numbers

    def _source(self, path: str) -> Tensor | None:
        """What a path shows: its average, or else the live tensor. None for a leaf that is no ordinary tensor."""
        if slot := self._store.by_path.get(path):
            return slot.tensors[0]
        leaf = self._shared.get(path)
        return leaves.as_tensor(path, leaf) if leaves.has_memory(leaf) else None

    def _look(self) -> None:
        """Take the tree as it is now for its normal state."""
        own = self._own = Walk(self.tree)
        self._memory = {}
        mirrors: dict[Slot, Tensor] = {}
        copies = {}
        for path, leaf in own.leaves.items():
            source = self._source(path)
            if source is None or not (leaves.has_memory(leaf) or path in self._altered):
                continue
            shown = self._memory[path] = leaves.as_tensor(path, leaf).data
            if memory.start(shown) == memory.start(source) and shown.dtype == source.dtype:
                continue
            if path in self._altered or path in self._shared:
                copies[path] = self._copies.get(path)
            else:
                mirrors[self._store.by_path[path]] = shown
        self._copies = copies
        self._watch(mirrors, has_derived=self.has_snapshots or bool(copies))

    # From the view to the store.

    @torch.inference_mode(False)
    def take_in(self, store: Store) -> str:
        was_store_written = self._take_in_mirrors()
        if self._guard is None or not self._guard.holds():
            now = Walk(self.tree)
            if broken := self._broken_paths(now):
                return f"{names(broken)} was removed, reshaped or replaced"
            self._take_in_replacements(now, keeps_edits=not was_store_written)
        if was_store_written:
            self.show_store()
        return ""

    def _broken_paths(self, now: Walk) -> list[str]:
        modules_before = dict(self._own.modules)
        modules_now = dict(now.modules)
        broken = []
        for path, shown in self._memory.items():
            found = now.leaves.get(path)
            prefix = owner_prefix(path)
            if not leaves.has_memory(found) or modules_now.get(prefix) is not modules_before.get(prefix):
                broken.append(path)
                continue
            slot = self._store.by_path.get(path)
            may_resize = slot is not None and slot.rule == "copy"
            if leaves.describe(path, found).shape != shown.shape and not may_resize:
                broken.append(path)
        return broken

    def _take_in_replacements(self, now: Walk, keeps_edits: bool) -> None:
        """Take the values of leaves that were assigned or cast, and stand the view's leaves on their sources again."""
        before = self._own
        before.put_back({id(before.leaves[path]) for path in self._memory if path not in self._altered})
        for path, leaf in before.leaves.items():
            slot = self._store.by_path.get(path)
            found = now.leaves.get(path, leaf)
            if path in self._altered or not leaves.is_array(found) or not leaves.has_values(path, found):
                continue
            if slot and leaves.is_immutable(leaf) and found is not leaf and keeps_edits:  # So Flax modules write.
                shown = slot.tensors[0] if leaves.is_deleted(leaf) else leaves.as_tensor(path, leaf)
                casts.take_edits(slot, leaves.as_tensor(path, found), shown)
            if path not in self._memory:
                continue
            values = memory.plain(leaves.as_tensor(path, found))
            if leaves.identity(values) != leaves.identity(self._memory[path]):
                if slot and keeps_edits:
                    casts.take_edits(slot, values, self._memory[path])
                if isinstance(leaf, Tensor):
                    self._point(path, leaf, values.dtype, values.device)
        self._look()

    def give_up(self) -> None:
        for path, leaf in self._own.leaves.items():
            if path in self._store.by_path and leaves.is_inspectable(leaf) and leaves.has_values(path, leaf):
                leaf.data = leaf.data.clone()
        for patch in self._refusals:
            patch.remove()

    # From the live tree and the store to the view.

    @torch.inference_mode(False)
    def follow(self, live: Walk, store: Store) -> None:
        modes.refuse_if_forward_writes(live, store.shared)
        self._store = store
        self._shared.clear()  # The refusals hold this very dict.
        for path in store.shared:
            if isinstance(live.leaves[path], Tensor) and not live.leaves[path].is_meta:
                self._shared[path] = live.leaves[path]
        outline = _outline(live, store)
        if outline != self._outline:
            self._outline = None  # So that a copy which is cut short is made again.
            self._copy(live)
            self._outline = outline
        has_altered_shared = not self._altered.isdisjoint(store.shared)
        self._unaltered = functools.partial(export.unaltered_values, live, store) if has_altered_shared else dict

        for path, leaf in Walk(self.tree).leaves.items():
            source = self._source(path)
            if source is None or not isinstance(leaf, Tensor):
                continue
            live_dtype, source_now = live.leaves[path].dtype, leaves.identity(source)
            old_dtype, old_source = self._made_from.get(path, (live_dtype, source_now))
            if (old_dtype, old_source) != (live_dtype, source_now):
                # A cast of the live model is followed. Otherwise the view keeps the dtype that its user gave it.
                self._point(path, leaf, leaf.dtype if live_dtype == old_dtype else live_dtype, self._device(source))
            self._made_from[path] = (live_dtype, source_now)
        self._snapshots_are_old = True
        self._look()
        self._buffers.pair(live, self._own, list(live.non_persistent))
        self._refresh()

    def _device(self, source: Tensor) -> torch.device:
        return self._store.other_device() or source.device

    def _point(self, path: str, leaf: Tensor, dtype: torch.dtype, device: torch.device) -> None:
        """Stand a tensor on its source, or on a cast of that. One that layers alter keeps its values."""
        source: Any = leaf if path in self._altered else self._source(path)
        leaf.data = leaves.like(leaf, source.data.to(device, dtype)).data

    def _copy(self, live: Walk) -> None:
        """Copy the live tree anew. The outermost modules stay the same objects, in the same modes."""
        store = self._store
        statistics = modes.statistics_among(store.shared, live)
        self._shares_statistics = bool(statistics)
        self._altered = modes.self_altered_paths(live) | statistics
        self._altered |= {path for path in store.by_path if _cannot_be_viewed(live.leaves[path])}
        self._made_from = {}
        self._copies = {}
        sources = export.sources(live, store)
        given = export.new_leaves(live, store, sources, None, copied=self._altered.union(live.non_persistent))
        given |= {path: leaves.read_only(given[path]) for path in store.shared}

        earlier_modes = {prefix: module.training for prefix, module in self._own.modules}
        self._roots = {prefix: _moved_into(self._roots.get(prefix), new) for prefix, new in clone(live, given).items()}
        self._build_containers(live, given)
        own = Walk(self.tree)
        export.settle(own, {path: sources[path] for path in self._altered if path in sources})
        for prefix, module in own.modules:
            if earlier_modes.get(prefix, module.training) != module.training:
                modes.set_mode(module, earlier_modes[prefix])
        self._attributes = Attributes(live, own)
        self._refusals = refusals.install(own, live, self._shared, store.shared - self._altered)

    def _build_containers(self, live: Walk, given: Mapping[str, Any]) -> None:
        """Put containers like the live ones around these leaves, and around new snapshots of the immutable ones."""
        snapshots = {}
        for path, leaf in live.leaves.items():
            if leaves.is_immutable(leaf):
                slot = self._store.by_path.get(path)
                snapshots[path] = leaves.like(leaf, slot.tensors[0].to(slot.spec.dtype)) if slot else leaf
        new_leaves = {**given, **snapshots}
        self.tree = live.rebuild(new_leaves, lambda at, _: self._roots[at], quirks.jax_modules_to_eval, self.tree)
        self.has_snapshots = bool(snapshots)
        self._snapshots_are_old = False

    def after_update(self) -> None:
        self._snapshots_are_old = True
        self._refresh(is_update=True)
        super().after_update()

    def show_store(self) -> None:
        for path, slot in self._store.by_path.items():  # A load may have given a copied leaf another shape.
            if path in self._memory and self._memory[path].shape != slot.tensors[0].shape:
                leaf = self._own.leaves[path]
                self._point(path, leaf, leaf.dtype, leaf.device)
                self._look()
        super().show_store()

    def _refresh(self, is_update: bool = False) -> None:
        """Rewrite all that follows the live tree, or is computed from the weights."""
        if not self._reacting:
            self._follow_unstored(is_update)
            return
        with torch.inference_mode(False), modes.in_training_mode(self._own, self._reacting):
            self._follow_unstored(is_update)
            for module in self._reacting:  # Each may just have been given a live layer's cache of the raw weights.
                modes.set_mode(module, True)
        if self._guard is None or not self._guard.holds():  # A layer has replaced a leaf to merge it.
            self._look()

    def _follow_unstored(self, is_update: bool) -> None:
        self._attributes.follow_changes()
        if self._buffers:
            self._buffers.follow_changes()
            if is_update:
                self._buffers.copy_unwritten()
        if self._copies:
            self._write_copies()

    def _write_copies(self) -> None:
        found = self._own.leaves if self._guard and self._guard.holds() else Walk(self.tree).leaves
        unaltered = self._unaltered()
        for path, version in self._copies.items():
            live: Any = self._shared.get(path)
            is_frozen_base = isinstance(live, nn.Parameter) and not live.requires_grad and path not in self._altered
            if is_frozen_base:  # That is too large to copy at each update.
                self._copies[path] = torch_private.version(live)
                if self._copies[path] == version:
                    continue
            source: Any = unaltered.get(path, self._source(path))
            leaves.write(path, found[path], source)


def _outline(live: Walk, store: Store) -> Any:
    """All that, if it changes, takes a new copy of the tree. An ordinary tensor can just be given other memory."""
    modules = [(prefix, id(module), type(module)) for prefix, module in live.modules]
    arrays = {}
    for path, leaf in live.leaves.items():
        slot = store.by_path.get(path)
        if slot and not isinstance(leaf, Tensor) and not leaves.is_immutable(leaf):
            arrays[path] = (leaves.identity(slot.tensors[0]), leaf.dtype)
        elif not slot and not leaves.is_inspectable(leaf) and not leaves.is_immutable(leaf):
            arrays[path] = (id(leaf), None)
    return modules, [slot.paths for slot in store.slots], store.shared, arrays


def _cannot_be_viewed(leaf: Any) -> bool:
    """Whether this is a NumPy array whose byte order torch lacks."""
    return not isinstance(leaf, Tensor) and not leaves.is_immutable(leaf) and not leaf.dtype.isnative


def _moved_into(old: nn.Module | None, new: nn.Module) -> nn.Module:
    """Move a new copy into the module that the user may hold."""
    if old is None or type_before_parametrizations(old) is not type_before_parametrizations(new):
        return new
    old.__class__ = type(new)
    old.__dict__ = vars(new)
    return old
