"""The view that the library builds, on first use: a copy of the live tree around the averages."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from .._base import memory
from .._base.errors import names
from .._store.store import Slot, Store
from .._tree import leaves
from .._tree.walk import Walk
from . import casts, edits, export, modes, quirks, refusals
from .attributes import Attributes
from .buffers import Buffers
from .clone import clone
from .patches import Before
from .rewritten import Rewritten
from .view import View


class BuiltView(View):
    """Owns its containers, modules, mirrors and copies. Tensors and modules that it has handed out stay current.

    Besides mirrors, two kinds of its leaves are neither an average nor the live tensor: those of rewritten.py, and
    immutable arrays such as JAX's, which are made anew at the first read after an update.

    `_clone` makes the tree. `_look` notes what each leaf stands on, and `_refresh` updates all that is derived.
    """

    def __init__(self, live: Walk, store: Store) -> None:
        super().__init__(None, store)
        # What `_clone` makes.
        self._outline: Any = None  # Of the live tree that was cloned.
        self._roots: dict[str, nn.Module] = {}  # The outermost modules, by prefix.
        self._attributes = Attributes(self._own, self._own)
        self._buffers = Buffers()
        self._rewritten = Rewritten(self._own, Store({}))
        self._refusals: list[Before] = []
        # What was last seen, by path.
        self._shared: dict[str, Any] = {}  # The live leaves that have no average.
        self._made_from: dict[str, Any] = {}  # Each tensor's live dtype and source.
        self._stood_on: dict[str, Tensor] = {}  # Each tensor's memory.
        self._immutables_are_old = False
        self.follow(live, store)

    def current(self, live: Callable[[], Walk]) -> Any:
        if not isinstance(self.tree, nn.Module) and self._needs_new_containers(live()):
            self._build_containers(live(), self._own.leaves)
            self._look()
        if torch.compiler.is_compiling():  # torch.export would take the looking and the copying for the model's.
            return self.tree
        if self._has_unstored_changes() or self._rewritten.has_statistics:
            self._refresh()
        return self.tree

    def _has_unstored_changes(self) -> bool:
        return self._attributes.have_changed() or self._buffers.have_changed()

    def _needs_new_containers(self, live: Walk) -> bool:
        if self.has_immutables:  # JAX deletes an array that its user donates to a compiled function.
            return self._immutables_are_old or any(map(leaves.is_deleted, self._own.leaves.values()))
        return live.scalars != self._own.scalars

    def _source(self, path: str) -> Tensor | None:
        """What a path shows: its average, or else the live tensor. None for a leaf that is no ordinary tensor."""
        if slot := self._store.by_path.get(path):
            return slot.tensors[0]
        leaf = self._shared.get(path)
        return leaves.as_tensor(path, leaf) if leaves.has_memory(leaf) else None

    def _look(self) -> None:
        """Take the tree as it is now for its normal state."""
        own = self._own = Walk(self.tree)
        self._share_like_the_store()
        self._stood_on = {}
        mirrors: dict[Slot, Tensor] = {}
        rewritten = []
        for path, leaf in own.leaves.items():
            source = self._source(path)
            if source is None or not (leaves.has_memory(leaf) or path in self._rewritten.altered):
                continue
            shown = self._stood_on[path] = leaves.as_tensor(path, leaf).data
            if memory.start(shown) == memory.start(source) and shown.dtype == source.dtype:
                continue
            if path in self._rewritten.altered or path in self._shared:
                rewritten.append(path)
            else:
                mirrors[self._store.by_path[path]] = shown
        self._rewritten.set_paths(rewritten)
        self._watch(mirrors, has_derived=self.has_immutables or bool(rewritten))

    def _share_like_the_store(self) -> None:
        """After `share_memory()`, other processes must see the mirrors and the buffers move too."""
        average = self._store.slots[0].tensors[0]
        if average.is_cpu and average.is_shared():
            for path, leaf in (self._own.leaves | self._own.non_persistent).items():
                if path not in self._shared and leaves.is_inspectable(leaf):
                    leaf.share_memory_()

    # From the view to the store.

    @torch.inference_mode(False)
    def take_in(self, store: Store) -> str:
        was_store_written = self._take_in_mirrors()
        if self._guard is None or not self._guard.holds():
            now = Walk(self.tree)
            if broken := edits.broken_paths(self._own, now, self._stood_on, self._store, self._rewritten.altered):
                return f"{names(broken)} was removed, reshaped or replaced"
            self._take_in_replacements(now, keeps_edits=not was_store_written)
        if was_store_written:
            self.show_store()
        return ""

    def _take_in_replacements(self, now: Walk, keeps_edits: bool) -> None:
        """Take the values of leaves that were assigned or cast, and stand the view's leaves on their sources again."""
        before, altered = self._own, self._rewritten.altered
        before.put_back({id(before.leaves[path]) for path in self._stood_on if path not in altered})
        replaced = edits.replacements(before, now, self._stood_on, self._store)
        # Without proof in some leaf, values that a cast through float8 would give were assigned.
        float8_too = any(casts.has_been_float8(values, shown) for values, shown in replaced.values())
        for path, (values, shown) in replaced.items():
            if path in altered:
                continue
            if path in self._store.by_path and keeps_edits:
                edits.take(self._store.by_path[path], values, shown, float8_too)
            if isinstance(before.leaves[path], Tensor):
                self._point(path, before.leaves[path], values.dtype, values.device)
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
            self._outline = None  # So that a clone which is cut short is made again.
            self._clone(live)
            self._outline = outline
        self._rewritten.follow(live, store)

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
        self._immutables_are_old = True
        self._look()
        self._buffers.pair(live, self._own, list(live.non_persistent))
        self._refresh()

    def _device(self, source: Tensor) -> torch.device:
        return self._store.other_device() or source.device

    def _point(self, path: str, leaf: Tensor, dtype: torch.dtype, device: torch.device) -> None:
        """Stand a tensor on its source, or on a cast of that. One that layers alter keeps its values."""
        source: Any = leaf if path in self._rewritten.altered else self._source(path)
        leaf.data = leaves.like(leaf, source.data.to(device, dtype)).data

    def _clone(self, live: Walk) -> None:
        """Copy the live tree anew. The outermost modules stay the same objects, in the same modes."""
        store = self._store
        self._rewritten = Rewritten(live, store)
        self._made_from = {}
        sources = export.sources(live, store)
        own_leaves = export.new_leaves(
            live, store, sources, None, copied=self._rewritten.altered.union(live.non_persistent)
        )
        own_leaves |= {path: leaves.read_only(own_leaves[path]) for path in store.shared}

        earlier_modes = {prefix: module.training for prefix, module in self._own.modules}
        self._roots = {
            prefix: _moved_into(self._roots.get(prefix), new) for prefix, new in clone(live, own_leaves).items()
        }
        self._build_containers(live, own_leaves)
        own = Walk(self.tree)
        export.settle(own, {path: sources[path] for path in self._rewritten.altered if path in sources})
        for prefix, module in own.modules:
            if earlier_modes.get(prefix, module.training) != module.training:
                modes.set_mode(module, earlier_modes[prefix])
        self._attributes = Attributes(live, own)
        self._refusals = refusals.install(own, live, self._shared, store.shared - self._rewritten.altered)

    def _build_containers(self, live: Walk, own_leaves: Mapping[str, Any]) -> None:
        """Put containers like the live ones around these leaves, and around new immutable ones."""
        immutables = {}
        for path, leaf in live.leaves.items():
            if leaves.is_immutable(leaf):
                slot = self._store.by_path.get(path)
                immutables[path] = leaves.like(leaf, slot.tensors[0].to(slot.spec.dtype)) if slot else leaf
        new_leaves = {**own_leaves, **immutables}
        self.tree = live.rebuild(new_leaves, lambda at, _: self._roots[at], quirks.jax_modules_to_eval, self.tree)
        self.has_immutables = bool(immutables)
        self._immutables_are_old = False

    def after_update(self) -> None:
        self._immutables_are_old = True
        self._refresh(is_update=True)
        super().after_update()

    def show_store(self) -> None:
        for path, slot in self._store.by_path.items():  # A load may have given a copied leaf another shape.
            if path in self._stood_on and self._stood_on[path].shape != slot.tensors[0].shape:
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
        if self._has_unstored_changes():
            whole = self._attributes.follow_changes(self._buffers.modules_with_new_tensors())
            self._buffers.follow_changes(whole)
        if is_update and self._buffers:
            self._buffers.copy_unwritten()
        if self._rewritten:
            own = self._own if self._guard and self._guard.holds() else Walk(self.tree)
            self._rewritten.write(own.leaves, self._shared, self._source)


def _outline(live: Walk, store: Store) -> Any:
    """All that, if it changes, takes a new clone of the tree. An ordinary tensor can just be given other memory."""
    modules = [(prefix, id(module), type(module)) for prefix, module in live.modules]
    arrays = {}
    for path, leaf in live.leaves.items():
        slot = store.by_path.get(path)
        if slot and not isinstance(leaf, Tensor) and not leaves.is_immutable(leaf):
            arrays[path] = (leaves.identity(slot.tensors[0]), leaf.dtype)
        elif not slot and not leaves.is_inspectable(leaf) and not leaves.is_immutable(leaf):
            arrays[path] = (id(leaf), None)
    return modules, [slot.paths for slot in store.slots], store.shared, arrays


def _moved_into(old: nn.Module | None, new: nn.Module) -> nn.Module:
    """Move a new copy into the module that the user may hold."""
    if old is None or type_before_parametrizations(old) is not type_before_parametrizations(new):
        return new
    old.__class__ = type(new)
    old.__dict__ = vars(new)
    return old
