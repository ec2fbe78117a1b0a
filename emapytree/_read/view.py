"""The averaged tree that users call, derived from the store and kept current."""

import contextlib
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import type_before_parametrizations

from .._base.errors import name, names, warn
from .._store.store import Store
from .._tree import leaves
from .._tree.walk import Walk
from .._update.guard import Guard
from . import modes, quirks, snapshots
from .buffers import Buffers, can_follow
from .clone import clone
from .export import unmerged_values
from .intercept import Intercept, Patch
from .link import Change
from .links import Links
from .protection import Protection, can_protect, keep_fast_paths
from .view_base import NoView


class View(NoView):
    """A copy of the live tree's structure around leaves of its own.

    There are three kinds of leaves. A *link* shows an average or a shared live tensor, by using its memory or a cast
    copy of it. A *buffer* is a copy of a non-persistent buffer. A *snapshot* is an immutable array, made anew.

    The view owns its containers, modules and cast copies. Nothing done to it reaches the live tree. A write to a stored
    leaf reaches the average, unless a layer made it on a change of mode, or it came with *surgery*: removing, reshaping
    or merging weights. After surgery the engine gives that view up.

    It inherits from `NoView`, whose methods are the interface and do nothing.
    """

    def __init__(self, owner: Any, store: Store, walk: Walk) -> None:
        super().__init__()
        self._intercepts: list[Patch] = []
        self._owner = weakref.ref(owner)
        self._store = store
        self._links = Links(store)
        self._buffers = Buffers(store)
        self._snapshots: dict[str, Any] = {}
        self._snapshots_are_old = False
        self._roots: dict[str, nn.Module] = {}  # The outermost modules, by prefix.
        self._outline: Any = None  # The live modules and paths that those were copied from. None to copy again.
        # The view as it was when last looked at.
        self._own = Walk(None)
        self._guard: Guard | None = None
        self._merged: list[tuple[Any, bool]] = []
        # Layers that act when their mode changes.
        self._reacting: list[nn.Module] = []
        self._live_reacting: list[nn.Module] = []
        self._switched_off: list[nn.Module] = []  # The live adapters that were off when they were copied.
        self._is_switching = False
        self._follow(walk)

    def _walk(self) -> Walk:
        return self._own

    def current(self, owner: Any) -> Any:
        """The tree to hand out, after refreshing those leaves that an update leaves alone."""
        if self._switched_off and not all(map(modes.is_switched_off, self._switched_off)):
            # The modules were copied while an adapter was off, as inside `disable_adapter()`, and it is on again.
            self.copy_edits_to_store()
            self._outline = None
            self._follow(owner.plan.walk)
        if self._snapshots and self._needs_new_snapshots():
            self._follow(owner.plan.walk)
        self._links.refresh_compiled()
        if self._buffers and not torch.compiler.is_compiling():  # torch.export would take the copying for the model's.
            self._refresh_buffers()
        return self.tree

    def _needs_new_snapshots(self) -> bool:
        """JAX deletes an array that its user donates to a compiled function."""
        return self._snapshots_are_old or any(map(leaves.is_deleted, self._snapshots.values()))

    def _refresh_buffers(self) -> None:
        if self._buffers.copy_changed() and self._reacting:
            # The buffer may be a cache of the raw weights, which the view's layer must make again.
            self.copy_edits_to_store()
            self._switch_again()

    def prepare_for_graph(self) -> None:
        self._refresh_buffers()
        for link in self._links.shared.values():
            link.prepare_for_graph()
        self._watch()

    # Following the live tree.

    def following(self, walk: Walk) -> NoView:
        try:
            self._follow(walk, snapshots_too=False)
        except RuntimeError as error:
            warn(f"earlier references to ema_pytree are no longer kept current. {error}")
            return self._abandon()
        return self

    def follows_unstored(self, unstored: Mapping[str, Any]) -> bool:
        change = self._follow_unstored(unstored)
        if change is Change.REMADE:
            self._outline = None
            return False
        if change is Change.REBOUND and self._guard:
            self._guard.record()
        return True

    def _follow_unstored(self, unstored: Mapping[str, Any]) -> Change:
        shared = self._store.shared
        buffers = {path: leaf for path, leaf in unstored.items() if path not in shared and can_follow(leaf)}
        others = {path: leaf for path, leaf in unstored.items() if path not in buffers}
        change = max(self._buffers.follow(buffers), self._links.follow_unstored(others))
        if change is Change.REBOUND and self._reacting:
            return Change.REMADE  # What a live layer has rebound may be merged, or a cache of the raw weights.
        return change

    @torch.inference_mode(False)
    def _follow(self, live: Walk, snapshots_too: bool = True) -> None:
        """Match a walk of the live tree. Leaves and root modules that were handed out are changed in place."""
        modes.refuse_if_forward_writes(live, self._store.shared)
        self._live_reacting = modes.reacting(live)
        self._buffers.live_modules = dict(live.modules)
        unstored = {path: leaf for path, leaf in live.leaves.items() if path in self._store.shared}
        unstored |= live.non_persistent
        stored_change = self._links.follow_stored(live, protected=modes.paths_that_layers_write(live))
        unstored_change = self._follow_unstored(unstored)
        module_types = [(prefix, type(module)) for prefix, module in live.modules]
        outline = (module_types, set(live.leaves), set(unstored))
        must_copy = Change.REMADE in (stored_change, unstored_change) or outline != self._outline
        earlier_modes = {prefix: module.training for prefix, module in self._own.modules}
        if must_copy or (self._snapshots and snapshots_too):
            self._rebuild(live, must_copy)
            self._outline = outline
        self._watch()
        if must_copy and live.modules:
            self._set_up_modules(live, earlier_modes)

    def _rebuild(self, live: Walk, modules_too: bool) -> None:
        """Take new snapshots, and build the tree around the view's leaves."""
        self._snapshots = snapshots.take(self._store, live)
        self._snapshots_are_old = False
        self.has_snapshots = bool(self._snapshots)
        given = self._links.leaves() | self._buffers.leaves() | self._snapshots
        if modules_too:
            self._buffers.copy_all()  # The modules' other attributes are about to be the live ones too.
            self._roots = {prefix: self._adopt(prefix, new) for prefix, new in clone(live, given).items()}
        tree = live.rebuild(given, lambda prefix, _: self._roots[prefix], quirks.jax_modules_to_eval, self.tree)
        # Keep the containers too, unless one of their leaves had to be replaced.
        held = Walk(self.tree).leaves
        if held.keys() != live.leaves.keys() or any(leaf is not given[path] for path, leaf in held.items()):
            self.tree = tree

    def _adopt(self, prefix: str, new: nn.Module) -> nn.Module:
        """Move a new copy into the module that the user may hold."""
        old = self._roots.get(prefix)
        if old is None or type_before_parametrizations(old) is not type_before_parametrizations(new):
            return new
        old.__class__ = type(new)
        old.__dict__ = vars(new)
        return old

    def _set_up_modules(self, live: Walk, earlier_modes: dict[str, bool]) -> None:
        """New copies are in the live modules' mode. Give them the view's, on weights with nothing merged."""
        self._remove_intercepts()
        self._switched_off = [layer for layer, _ in modes.merged_flags(live) if modes.is_switched_off(layer)]
        self._reacting = modes.reacting(self._own)
        self.reacts_to_mode = bool(self._reacting)
        for path, values in unmerged_values(live, self._store).items():
            if path in self._links.shared:
                self._links.shared[path].show_unmerged(values)
        self._to_training_form(modes.Modes(self._own, self._reacting))
        with self._changing_mode():
            modes.set_to_eval(self._own)
            for prefix, module in self._own.modules:
                if earlier_modes.get(prefix, module.training) != module.training:
                    module.train(earlier_modes[prefix])
        self._intercepts = [Intercept(module, "train", self._user_changes_mode) for module in self._reacting]
        self._intercepts += keep_fast_paths(module for _, module in self._own.modules)
        if owner := self._owner():
            if not owner.clock.initted:
                self._intercepts += [Intercept(root, "state_dict", self._user_saves) for root in self._own.roots]
            self.wait_for(owner.runner)

    # Following what its user does to it.

    def _watch(self) -> None:
        """Record the view as it is now, to be compared with later."""
        self._own = Walk(self.tree)
        self._merged = modes.merged_flags(self._own)
        self._buffers.own_modules = dict(self._own.modules)
        self._links.sort()
        self.mirrors = self._links.mirrors
        self._guard = Guard([self._own], self.mirrors.values()) if self._own.watchable else None

    def checked(self, keep_edits: bool = True) -> NoView:
        if (self._guard is not None and self._guard.is_valid()) or self._is_switching:
            return self
        if any(map(quirks.has_rewritten, self._reacting)):  # A forward has finished a change of mode.
            self._note_mode_change()
        now = Walk(self.tree)
        if cause := self._surgery(now):
            warn(
                f"{cause} in ema.ema_pytree, so that tree is no longer kept current. The average goes on, with "
                f"whatever was written into it in place, and ema.ema_pytree gives a new view. To merge, strip or "
                f"reshape the averaged model, use ema.export()."
            )
            return self._abandon()
        owner = self._owner()
        live = owner.walk_if_possible().leaves if owner else {}
        try:
            if keep_edits and self._snapshots:
                snapshots.copy_edits_to_store(self._store, self._own.leaves, now.leaves)
            self._buffers.take_casts(now.non_persistent)
            self._links.take_moved(now.leaves | now.non_persistent, self._own, live, keep_edits)
        finally:  # A warning may be raised as an error.
            self._watch()
        return self

    def _surgery(self, now: Walk) -> str:
        """What has been done to the view that no average can follow. Empty if nothing has."""
        if cause := self._links.surgery(now.leaves | now.non_persistent):
            return cause
        # Once the view's own containers have their leaves back, any that is still foreign is not its to change.
        links = self._links.all()
        self._own.put_back({id(link.leaf) for link in links})
        held = Walk(self.tree).leaves
        foreign = []
        for link in links:
            foreign += [path for path in link.paths if held.get(path, link.leaf) is not link.leaf]
        if foreign:
            return f"{names(foreign)} came to belong to another layer or container"
        if any(layer.merged != was_merged for layer, was_merged in self._merged):
            return "an adapter was merged or unmerged"
        return ""

    def _abandon(self) -> NoView:
        """Leave the tree to its user as an ordinary model, which no longer shows the store."""
        self._remove_intercepts()
        links = list(self._links.stored.values())
        # Let go of the tree first, so that a leaf is copied only if the user holds it.
        self.tree = None
        self._guard = None
        self._own = Walk(None)
        self._links = Links(self._store)
        self._buffers = Buffers(self._store)
        self._roots = {}
        self._merged = []
        self._reacting = []
        for link in links:
            link.leave()
        return NoView()

    def copy_edits_to_store(self) -> None:
        self._links.copy_edits_to_store(mirrors_too=True)

    # Following the store.

    def before_update(self, initted: int) -> None:
        if not initted:
            self._warn_if_first_update_overwrites()
        self._links.copy_edits_to_store(mirrors_too=False)
        if self._buffers:
            self._buffers.copy_all()  # Not afterwards: an overlapped update ends while training writes the live ones.

    def after_update(self) -> None:
        self._snapshots_are_old = True
        if self._links.needs_refresh or self._reacting:
            self._links.copy_from_sources(mirrors_too=False, live_is_merged=modes.any_in_eval(self._live_reacting))
            self._switch_again()
        self._links.note_update()

    def copy_from_store(self) -> None:
        if self._links.follow_store():
            self._outline = None  # So that the modules' other tensors follow when the live tree is next walked.
            self._watch()
        self._snapshots_are_old = True
        self._links.copy_from_sources(mirrors_too=True, live_is_merged=modes.any_in_eval(self._live_reacting))
        self._switch_again()
        self._links.note_update()

    # Layers that act when their mode changes.

    def _switch_again(self) -> None:
        """Have the layers merge and cache anew, from what the bases hold now."""
        now = modes.Modes(self._own, self._reacting)
        self._to_training_form(now)
        if now.any_in_eval:
            with self._changing_mode():
                now.restore()

    def _to_training_form(self, now: modes.Modes) -> None:
        """Leave no layer with anything merged or cached, and every leaf on its base."""
        if now.any_in_eval:
            with self._changing_mode():
                now.to_training()
        off_base = self._links.off_base
        for link in off_base:
            link.return_to_base()
        if any(leaves.is_viewable(link.leaf) for link in off_base):
            self._watch()

    @contextlib.contextmanager
    def _changing_mode(self) -> Iterator[None]:
        """What layers write in here goes to copies that are the view's own."""
        if not self._reacting:
            yield
            return
        self._is_switching = True
        protections = [Protection(link.leaf) for link in self._links.all() if can_protect(link.leaf)]
        try:
            yield
        finally:
            self._is_switching = False
            for protection in protections:
                protection.end()
            if self._guard is None or not self._guard.is_valid() or self._links.off_base:
                self._note_mode_change()
            self._merged = [(layer, layer.merged) for layer, _ in self._merged]

    def _note_mode_change(self) -> None:
        """Tell each link what its layer has made of its leaf, so that this is not taken for the user's edit."""
        now = Walk(self.tree).leaves
        for link in self._links.all():
            path = link.paths[0]
            if path not in now:
                raise RuntimeError(f"eval() removes {name(path)}, so the model has no view. Use ema.export().")
            link.note_mode_change(now[path])
        self._watch()

    # What the intercepts run around the user's calls.

    @contextlib.contextmanager
    def _user_changes_mode(self) -> Iterator[None]:
        """Surrounds a reacting layer's `train`. It adds nothing if the view itself or a parent is switching."""
        owner = None if self._is_switching else self._owner()
        with contextlib.ExitStack() as stack:
            if owner:
                stack.enter_context(owner.reading())
            if owner and owner.view is self:
                stack.enter_context(self._changing_mode())
            yield

    @contextlib.contextmanager
    def _user_saves(self) -> Iterator[None]:
        """Surrounds `state_dict` of a view that was built before the first update."""
        if owner := self._owner():
            owner.warn_if_not_averaged(old_copy_too=False)
        yield

    def _remove_intercepts(self) -> None:
        for intercept in self._intercepts:
            intercept.remove()
        self._intercepts = []

    __del__ = _remove_intercepts
