"""The averaged tree that users call, derived from the store and kept current."""

import contextlib
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._base import memory, torch_private
from .._base.errors import name, names, warn
from .._base.protection import Protection, can_protect, plain
from .._guard.guard import Guard
from .._store.store import Slot, Store, group
from .._tree import leaves
from .._tree.walk import Walk
from . import modes
from .clone import clone
from .export import unmerged_values
from .intercept import Intercept
from .links import Link, unlinked
from .view_base import NoView


class View(NoView):
    """A copy of the live tree's structure whose leaves are `Link`s to the store, or snapshots of it if immutable.

    It owns its containers, modules and cast copies. Nothing done to it reaches the live tree. A write to a stored
    leaf reaches the average, unless a layer made it on a change of mode, or it came with surgery.
    """

    def __init__(self, owner: Any, store: Store, walk: Walk) -> None:
        super().__init__()
        self.tree: Any = None
        self._owner, self._store = weakref.ref(owner), store
        self._links: dict[str, Link] = {}  # By first path.
        self._others: dict[str, tuple[Any, Any]] = {}  # Unlinked leaves, each after the live one that it stands for.
        self._roots: dict[str, nn.Module] = {}
        self._own = Walk(None)
        self._outline: Any = None
        self._intercepts: list[Intercept] = []
        self._switching = self._snapshots_are_old = False
        self._follow(walk)

    # Following the live tree.

    def following(self, walk: Walk) -> NoView:
        try:
            self._follow(walk, snapshots_too=False)
        except RuntimeError as error:
            warn(f"earlier references to ema_pytree are no longer kept current. {error}")
            return self._abandon()
        return self

    def current(self, owner: Any) -> Any:
        if self._snapshots and (self._snapshots_are_old or any(map(leaves.is_deleted, self._snapshots))):
            self._follow(owner.plan.walk)
        return self.tree

    @torch.inference_mode(False)
    def _follow(self, live: Walk, snapshots_too: bool = True) -> None:
        """Match a walk of the live tree. Leaves and root modules that were handed out are changed in place."""
        everything, slots = live.leaves | live.non_persistent, self._store.by_path
        immutable = [path for path in slots if leaves.is_immutable(everything[path])]
        outline = [(prefix, type(module)) for prefix, module in live.modules], set(everything)
        self._live_reacting = modes.reacting(live)
        must_copy = self._link(live, everything) or outline != self._outline
        if immutable and not snapshots_too and not must_copy:
            return self._watch()
        given = {path: link.leaf for link in self._links.values() for path in link.paths}
        given |= {path: leaf for path, (_, leaf) in self._others.items()}
        self._snapshots = [leaves.like(everything[p], slots[p].tensors[0].to(slots[p].spec.dtype)) for p in immutable]
        given |= dict(zip(immutable, self._snapshots))
        earlier = {prefix: module.training for prefix, module in self._own.modules}
        copies = must_copy and bool(live.modules)
        unstored = everything.keys() - slots.keys()

        def module_for(prefix: str, module: nn.Module) -> nn.Module:
            return self._adopt(prefix, clone(prefix, module, given, unstored)) if copies else self._roots[prefix]

        tree = live.rebuild(given, module_for, modes.jax_modules_to_eval, self.tree)
        # Keep the containers too, unless one of their leaves had to be replaced.
        if must_copy or any(self._own.leaves.get(path) is not given[path] for path in live.leaves):
            self.tree = tree if immutable or not self._has_leaves(given, live) else self.tree
        self._outline, self._snapshots_are_old = outline, False
        self._watch()
        if copies:
            self._set_up_modules(live, earlier)

    def _has_leaves(self, given: Mapping[str, Any], live: Walk) -> bool:
        now = Walk(self.tree).leaves
        return now.keys() == live.leaves.keys() and all(leaf is given[path] for path, leaf in now.items())

    def _link(self, live: Walk, everything: dict[str, Any]) -> bool:
        """Point a link at each leaf's source. True if the modules must be copied again."""
        store, old, changed = self._store, self._links, False
        first = store.slots[0]
        elsewhere = first.tensors[0].device if first.tensors[0].device != first.spec.device else None
        # Merging an adapter writes the frozen weights. That is surgery, and must not pass for an edit.
        any_trained = any(getattr(leaf, "requires_grad", False) for leaf in live.leaves.values())
        wanted: list[tuple[list[str], Slot | None]] = [(slot.paths, slot) for slot in store.slots]
        unstored = [path for path in everything if path not in store.by_path]
        wanted += [(paths, None) for paths in group(unstored, lambda path: id(everything[path]))]
        self._links, others, self._others = {}, self._others, {}
        for paths, slot in wanted:
            leaf, link = everything[paths[0]], old.get(paths[0])
            if slot is None and not (can_protect(leaf) or leaves.is_inspectable(leaf)):
                held = others.get(paths[0], (None, None))
                changed |= held[0] is not leaf and bool(live.modules)
                held = held if held[0] is leaf else (leaf, unlinked(leaf, paths[0] in live.leaves))
                self._others.update(dict.fromkeys(paths, held))
            elif not leaves.is_immutable(leaf):
                source = slot.tensors[0] if slot else plain(leaf)
                form = (slot.spec.dtype, source.device) if slot else (leaf.dtype, elsewhere or leaf.device)
                frozen = any_trained and isinstance(leaf, nn.Parameter) and not leaf.requires_grad
                if link is None or (link.paths, link.slot is None) != (paths, slot is None) or not link.suits(leaf):
                    link, changed = Link(paths, leaf, slot, form[1], protected=frozen or slot is None), True
                else:
                    changed |= self._relink(link, slot, source, form, live)
                link.live_form, self._links[paths[0]] = form, link
        return changed

    def _relink(self, link: Link, slot: Slot | None, source: Tensor, form: Any, live: Walk) -> bool:
        link.slot, before = slot, link.leaf
        if form != link.live_form:
            link.show(source, *form)
            return True
        if memory.identity(source) == memory.identity(link.source) or not source.numel() + link.source.numel():
            return False
        link.show(source, link.dtype, link.device)
        if slot is None and link.paths[0] in live.non_persistent:
            self._take_rebound_buffer(link, live)
        return slot is not None or link.leaf is not before or self.reacts_to_mode

    def _take_rebound_buffer(self, link: Link, live: Walk) -> None:
        """A cache that the live module made anew comes with the numbers that describe it, such as its length."""
        for path in link.paths:
            prefix, _, key = path.rpartition(".")
            owners = [dict(walk.modules).get(f"{prefix}." if prefix else "") for walk in (live, self._own)]
            if owners[0] is not None and owners[1] is not None:
                torch_private.module_tables(owners[1])[1][key] = link.leaf
                vars(owners[1]).update({k: v for k, v in vars(owners[0]).items() if type(v) in (int, float)})
        link.taken_over = False

    def _adopt(self, prefix: str, new: nn.Module) -> nn.Module:
        old = self._roots.get(prefix)
        if old is not None and type(old) is type(new):
            old.__dict__, new = vars(new), old
        self._roots[prefix] = new
        return new

    def _set_up_modules(self, live: Walk, earlier: dict[str, bool]) -> None:
        """New copies are in the live modules' mode. Give them the view's, on weights with nothing merged."""
        self._remove_intercepts()
        for link in self._links.values():
            link.taken_over = False
        reacting = modes.reacting(self._own)
        self.reacts_to_mode = bool(reacting)
        for path, values in unmerged_values(live, self._store).items():
            if path in self._links:
                self._links[path].keep_apart(values)
        with self._changing_mode():
            modes.Modes(self._own, reacting).to_training()
        self._return_to_bases()
        with self._changing_mode():
            modes.set_to_eval(self._own)
            for prefix, module in self._own.modules:
                if earlier.get(prefix, module.training) != module.training:
                    module.train(earlier[prefix])
        owner = self._owner()
        self._intercepts = [Intercept(module, "train", self._user_changes_mode) for module in reacting]
        if owner is not None:
            if not owner.clock.initted:
                self._intercepts += [Intercept(root, "state_dict", self._user_saves) for root in self._own.roots]
            self.wait_for(owner.runner)

    def _walk(self) -> Walk:
        return self._own

    # Following what its user does to it.

    def _watch(self) -> None:
        """Record the view as it is now, to be compared with later."""
        self._own = own = Walk(self.tree)
        self._guard = Guard([own]) if own.watchable else None
        self._merged = modes.merged_flags(own)
        links = self._links.values()
        mirrors = {link.slot: link.base for link in links if link.slot and link.is_mirror}
        if [(slot, id(t)) for slot, t in mirrors.items()] != [(slot, id(t)) for slot, t in self.mirrors.items()]:
            self.mirrors = mirrors
        self._copies = [link for link in links if link.is_copy]
        self._outside_pass = [link for link in self._copies if link.slot not in mirrors]
        self._moved_off = [link for link in links if not link.taken_over and not link.is_on_base()]
        self._written_by_pass = [link.values() for link in links if link.slot and isinstance(link.leaf, Tensor)]
        self._note_versions()

    def checked(self, keep_edits: bool = True) -> NoView:
        """This view, with its leaves linked again if they were rebound. After surgery, no view."""
        if self._guard is not None and self._guard.is_valid():
            return self
        if self._switching:
            return self
        now = Walk(self.tree)
        found = now.leaves | now.non_persistent
        cause = self._surgery(found) or self._put_leaves_back()
        if cause:
            warn(
                f"{cause} in ema.ema_pytree, so that tree is no longer kept current. The average is intact, and "
                f"ema.ema_pytree gives a new view. To merge, strip or reshape the averaged model, use ema.export()."
            )
            return self._abandon()
        self._take_rebound(found, keep_edits)
        self._own.put_back({id(link.leaf) for link in self._links.values() if not link.taken_over})
        self._watch()
        return self

    def _put_leaves_back(self) -> str:
        """Return the view's own leaves to its own containers. What is still foreign then is not its to change."""
        saved = [link for link in self._links.values() if link.paths[0] in self._own.leaves]
        self._own.put_back({id(link.leaf) for link in saved})
        now = Walk(self.tree).leaves
        foreign = [path for link in saved for path in link.paths if now.get(path, link.leaf) is not link.leaf]
        return f"{names(foreign)} came to belong to another layer or container" if foreign else ""

    def _surgery(self, found: Mapping[str, Any]) -> str:
        for link in self._links.values():
            for path in link.paths if link.paths[0] in self._own.leaves else ():
                leaf = found.get(path)
                if not leaves.is_array(leaf) or not leaves.has_values(path, leaf):
                    return f"{name(path)} was removed or emptied"
                if link.values(leaf).shape != link.base.shape and not (link.slot and link.slot.rule == "copy"):
                    return f"{name(path)} was reshaped"
        return "an adapter was merged or unmerged" if any(m.merged != was for m, was in self._merged) else ""

    def _take_rebound(self, found: Mapping[str, Any], keep_edits: bool) -> None:
        owner, dropped, parted = self._owner(), [], []
        live = owner.walk(owner.live).leaves if owner is not None else {}
        for link in self._links.values():
            leaf = next((found.get(p) for p in link.paths if found.get(p) is not link.leaf), link.leaf)
            if link.taken_over or (leaf is link.leaf and link.is_where_it_was()):
                continue
            path, is_saved = link.paths[0], link.paths[0] in self._own.leaves
            values: Any = link.values(leaf) if leaves.is_array(leaf) and leaves.has_values(path, leaf) else None
            same_shape = values is not None and values.shape == link.base.shape
            if not is_saved and not (same_shape and link.unchanged(values).all()):
                link.taken_over = leaf is not link.leaf  # The view's own cache. A write in place lasts until an update.
                continue
            if link.slot and same_shape and keep_edits:
                link.copy_edits_to_source(values, rebound=True)
            elif not link.slot and not link.unchanged(values).all():
                dropped.append(path)
            if leaves.is_inspectable(live.get(path)) and memory.same_storage(values, live[path]) and link.slot:
                parted.append(path)
            own_leaf = link.leaf
            link.show(link.source, values.dtype, values.device)
            if link.leaf is not own_leaf:
                self._own.put_back({id(own_leaf)}, link.leaf)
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

    def _abandon(self) -> NoView:
        self._remove_intercepts()
        links, self._links = list(self._links.values()), {}
        vars(self).update(tree=None, _own=Walk(None), _guard=None, _roots={}, _merged=[], _written_by_pass=[])
        for link in links:
            link.leave()
        return NoView()

    def copy_edits_to_store(self) -> None:
        self._copy_edits(self._copies)

    def _copy_edits(self, copies: list[Link]) -> None:
        if self._copies and self._store_versions() != self._versions:
            # Here the store is what was written, through a tensor of state_dict().
            for link, now, then in zip(self._copies, self._store_versions(), self._versions):
                if now != then:
                    link.copy_from_source()
        for link in copies:
            if link.slot:
                link.copy_edits_to_source(link.base if leaves.is_viewable(link.leaf) else link.values())
        for link in self._moved_off:
            link.copy_edits_after_mode_change()
        self._note_versions()

    def _store_versions(self) -> list[int]:
        return [torch_private.version(link.source) if link.slot else 0 for link in self._copies]

    def _note_versions(self) -> None:
        self._versions = self._store_versions()

    # Following the store.

    def before_update(self, initted: int) -> None:
        if not initted:
            self._warn_if_first_update_overwrites()
        if self._copies or self._moved_off:
            self._copy_edits(self._outside_pass)

    def after_update(self) -> None:
        self._snapshots_are_old = True
        if self._outside_pass or self._moved_off or self.reacts_to_mode:
            self._refresh(self._outside_pass)
        if self._copies:
            self._note_versions()
        # The fused kernels write behind autograd's back. It must still refuse a stale backward pass.
        torch.autograd.graph.increment_version(self._written_by_pass)

    def copy_from_store(self) -> None:
        moved = [link for link in self._links.values() if link.slot and link.slot.tensors[0] is not link.source]
        for link in moved:
            source = link.slot.tensors[0]  # type: ignore[union-attr]
            link.show(source, link.dtype, source.device if source.device != link.source.device else link.device)
        if moved:
            self._outline = None  # So that the modules' other tensors follow when the live tree is next walked.
            self._watch()
        self._refresh([link for link in self._copies if link.slot in self.mirrors], switch=False)
        self.after_update()

    def _refresh(self, copies: list[Link], switch: bool = True) -> None:
        live_is_merged = not all(module.training for module in self._live_reacting)
        for link in copies:
            if link.slot or not (link.follows_mode and live_is_merged):
                link.copy_from_source()
        if not switch:
            return
        now = modes.Modes(self._own, modes.reacting(self._own) if self.reacts_to_mode else [])
        if now.any_in_eval:
            with self._changing_mode():
                now.to_training()
        self._return_to_bases()
        if now.any_in_eval:
            with self._changing_mode():
                now.restore()

    def _return_to_bases(self) -> None:
        for link in self._moved_off:
            link.return_to_base()
        if any(leaves.is_viewable(link.leaf) for link in self._moved_off):
            self._watch()

    # Layers that act when their mode changes.

    @contextlib.contextmanager
    def _changing_mode(self) -> Iterator[None]:
        """What layers write in here goes to copies that are the view's own."""
        if not self.reacts_to_mode:
            yield
            return
        self._switching = True
        protections = [Protection(link.leaf) for link in self._links.values() if can_protect(link.leaf)]
        try:
            yield
        finally:
            self._switching = False
            for protection in protections:
                protection.end()
            if self._guard is None or not self._guard.is_valid() or self._moved_off:
                self._note_mode_change()
            self._merged = [(layer, layer.merged) for layer, _ in self._merged]  # type: ignore[misc]

    def _note_mode_change(self) -> None:
        now = Walk(self.tree)
        for link in self._links.values():
            path = link.paths[0]
            if path in now.non_persistent or path not in self._own.leaves:
                link.taken_over |= now.non_persistent.get(path) is not link.leaf
            elif path not in now.leaves:
                raise RuntimeError(
                    f"{name(path)} is removed by its layer's eval(), so there is no view. Use ema.export()."
                )
            else:
                link.note_mode_change(now.leaves[path])
        self._watch()

    @contextlib.contextmanager
    def _user_changes_mode(self) -> Iterator[None]:
        owner = None if self._switching else self._owner()
        with contextlib.ExitStack() as stack:
            if owner:
                stack.enter_context(owner.reading())
            if owner and owner.view is self:
                stack.enter_context(self._changing_mode())
            yield

    @contextlib.contextmanager
    def _user_saves(self) -> Iterator[None]:
        if owner := self._owner():
            owner.warn_if_not_averaged(old_copy_too=False)
        yield

    def _remove_intercepts(self) -> None:
        while self._intercepts:
            self._intercepts.pop().remove()

    __del__ = _remove_intercepts
