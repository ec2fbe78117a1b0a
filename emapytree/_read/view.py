"""The averaged tree that users call, derived from the store and kept current."""

import contextlib
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import type_before_parametrizations

from .._base import torch_private
from .._base.errors import name, names, warn
from .._guard.guard import Guard
from .._store.store import Store
from .._tree import leaves
from .._tree.walk import Walk
from . import modes
from .clone import clone
from .export import unmerged_values
from .intercept import Intercept
from .link import Link, unchanged_by_casts
from .links import Links
from .protection import Protection, can_protect
from .view_base import NoView


class View(NoView):
    """A copy of the live tree's structure whose leaves are linked to the store, or snapshots of it if immutable.

    It owns its containers, modules and cast copies. Nothing done to it reaches the live tree. A write to a stored
    leaf reaches the average, unless a layer made it on a change of mode, or it came with surgery.
    """

    _intercepts: Sequence[Intercept] = ()

    def __init__(self, owner: Any, store: Store, walk: Walk) -> None:
        super().__init__()
        self._owner, self._store, self._links = weakref.ref(owner), store, Links(store)
        self._roots: dict[str, nn.Module] = {}
        self._own = Walk(None)
        self._outline: Any = None
        self._reacting: list[nn.Module] = []
        self._switched_off: list[nn.Module] = []  # The live adapters that were off when they were copied.
        self._rescaling = modes.Rescaling(self._own)
        self._switching = self._snapshots_are_old = False
        self._follow(walk)

    def _walk(self) -> Walk:
        return self._own

    def current(self, owner: Any) -> Any:
        if self._switched_off and not all(map(modes.is_switched_off, self._switched_off)):
            self.copy_edits_to_store()
            self._outline = None
            self._follow(owner.plan.walk)
        if self._snapshots and (self._snapshots_are_old or any(map(leaves.is_deleted, self._snapshots))):
            self._follow(owner.plan.walk)
        if self._links.apart:
            self._links.copy_apart()
        return self.tree

    def prepare_for_graph(self) -> None:
        if [link for link in self._links.by_path.values() if link.prepare_for_graph()]:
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
        moved = None if self.reacts_to_mode and unstored else self._links.follow_unstored(unstored)
        if moved and self._guard:
            self._take_cache_lengths(moved)
            self._guard.record()
        return moved is not None

    @torch.inference_mode(False)
    def _follow(self, live: Walk, snapshots_too: bool = True) -> None:
        """Match a walk of the live tree. Leaves and root modules that were handed out are changed in place."""
        slots, unstored = self._store.by_path, (live.leaves | live.non_persistent).keys() - self._store.by_path.keys()
        outline = [(prefix, type(module)) for prefix, module in live.modules], unstored, set(slots)
        self._live_modules, self._live_reacting = dict(live.modules), modes.reacting(live)
        changed, rebound = self._links.follow(live, modes.Rescaling(live).paths(live, self._store.shared))
        changed = changed or outline != self._outline or bool(rebound and self._reacting)
        immutable = [path for path in slots if leaves.is_immutable(live.leaves[path])]
        self._take_cache_lengths(rebound)
        earlier = {prefix: module.training for prefix, module in self._own.modules}
        if changed or (immutable and snapshots_too):
            averages = (slots[path].tensors[0].to(slots[path].spec.dtype) for path in immutable)
            self._snapshots = [leaves.like(live.leaves[path], average) for path, average in zip(immutable, averages)]
            self.has_snapshots = bool(immutable)
            given = self._links.leaves() | dict(zip(immutable, self._snapshots))

            def module_for(prefix: str, module: nn.Module) -> nn.Module:
                return self._adopt(prefix, clone(prefix, module, given, unstored)) if changed else self._roots[prefix]

            tree = live.rebuild(given, module_for, modes.jax_modules_to_eval, self.tree)
            # Keep the containers too, unless one of their leaves had to be replaced.
            held = Walk(self.tree).leaves
            if held.keys() != live.leaves.keys() or any(leaf is not given[path] for path, leaf in held.items()):
                self.tree = tree
            self._outline, self._snapshots_are_old = outline, False
        self._watch()
        if changed and live.modules:
            self._set_up_modules(live, earlier)

    def _take_cache_lengths(self, rebound: list[Link]) -> None:
        """A cache that a live module made anew comes with the numbers that describe it, such as its length."""
        own = dict(self._own.modules) if rebound else {}
        for link in rebound:
            for path in link.paths if link.paths[0] not in self._own.leaves else ():
                prefix, key = path[: path.rfind(".") + 1], path[path.rfind(".") + 1 :]
                if prefix in own and prefix in self._live_modules:
                    numbers = {k: v for k, v in vars(self._live_modules[prefix]).items() if _is_number(v)}
                    vars(own[prefix]).update(numbers)
                    torch_private.module_tables(own[prefix])[1][key] = link.leaf
            link.taken_over = False

    def _adopt(self, prefix: str, new: nn.Module) -> nn.Module:
        old = self._roots.get(prefix)
        if old is not None and type_before_parametrizations(old) is type_before_parametrizations(new):
            old.__class__, old.__dict__, new = type(new), vars(new), old
        self._roots[prefix] = new
        return new

    def _set_up_modules(self, live: Walk, earlier: dict[str, bool]) -> None:
        """New copies are in the live modules' mode. Give them the view's, on weights with nothing merged."""
        self._remove_intercepts()
        self._switched_off = [layer for layer, _ in modes.merged_flags(live) if modes.is_switched_off(layer)]
        self._reacting, self._rescaling = modes.reacting(self._own), modes.Rescaling(self._own)
        self.reacts_to_mode = bool(self._reacting or self._rescaling)
        for link in self._links.by_path.values():
            link.taken_over = False
        for path, values in unmerged_values(live, self._store).items():
            if path in self._links.by_path:
                self._links.by_path[path].keep_apart(values)
        self._to_training_form(modes.Modes(self._own, self._reacting))
        with self._changing_mode():
            modes.set_to_eval(self._own)
            for prefix, module in self._own.modules:
                if earlier.get(prefix, module.training) != module.training:
                    module.train(earlier[prefix])
        self._intercepts = [Intercept(module, "train", self._user_changes_mode) for module in self._reacting]
        if owner := self._owner():
            if not owner.clock.initted:
                saving = (Intercept(root, "state_dict", self._user_saves) for root in self._own.roots)
                self._intercepts = [*self._intercepts, *saving]
            self.wait_for(owner.runner)

    # Following what its user does to it.

    def _watch(self) -> None:
        """Record the view as it is now, to be compared with later."""
        self._own = own = Walk(self.tree)
        self._merged = modes.merged_flags(own)
        self._links.sort()
        self.mirrors = self._links.mirrors
        self._guard = Guard([own], self.mirrors.values()) if own.watchable else None

    def checked(self, keep_edits: bool = True) -> NoView:
        if (self._guard is not None and self._guard.is_valid()) or self._switching:
            return self
        if self._rescaling.is_on():
            self._note_mode_change()
        now = Walk(self.tree)
        found = now.leaves | now.non_persistent
        cause = self._links.surgery(found, self._own.leaves) or self._put_leaves_back()
        if not cause and any(layer.merged != was_merged for layer, was_merged in self._merged):
            cause = "an adapter was merged or unmerged"
        if cause:
            warn(
                f"{cause} in ema.ema_pytree, so that tree is no longer kept current. The average goes on, with "
                f"whatever was written into it in place, and ema.ema_pytree gives a new view. To merge, strip or "
                f"reshape the averaged model, use ema.export()."
            )
            return self._abandon()
        owner = self._owner()
        try:
            if keep_edits:
                self._take_replaced_snapshots(found)
            self._links.take_rebound(found, self._own, owner.walk_if_possible().leaves if owner else {}, keep_edits)
        finally:  # A warning may be raised as an error.
            self._watch()
        return self

    def _take_replaced_snapshots(self, found: Mapping[str, Any]) -> None:
        """An immutable leaf is written by putting another in its place, as a Flax module does."""
        for path, slot in self._store.by_path.items() if self._snapshots else ():
            old, new = self._own.leaves.get(path), found.get(path)
            if new is not old and leaves.is_immutable(old) and leaves.is_array(new) and leaves.has_values(path, new):
                average, values = slot.tensors[0], leaves.as_tensor(path, new)
                shown = average.to(slot.spec.dtype) if leaves.is_deleted(old) else leaves.as_tensor(path, old)
                if values.shape == average.shape:
                    same = unchanged_by_casts(values, shown.to(values.device)).to(average.device)
                    leaves.write(path, average, torch.where(same, average, values.to(average)))

    def _put_leaves_back(self) -> str:
        """Return the view's own leaves to its own containers. What is still foreign then is not its to change."""
        saved = [link for path, link in self._links.by_path.items() if path in self._own.leaves]
        self._own.put_back({id(link.leaf) for link in saved})
        now = Walk(self.tree).leaves
        foreign = [path for link in saved for path in link.paths if now.get(path, link.leaf) is not link.leaf]
        return f"{names(foreign)} came to belong to another layer or container" if foreign else ""

    def _abandon(self) -> NoView:
        self._remove_intercepts()
        links = list(self._links.by_path.values())
        vars(self).clear()  # So that a leaf lives on only if the user holds it.
        for link in links:
            link.leave()
        return NoView()

    def copy_edits_to_store(self) -> None:
        self._links.copy_edits_to_store(mirrors_too=True)

    # Following the store.

    def before_update(self, initted: int) -> None:
        if not initted:
            self._warn_if_first_update_overwrites()
        if self._links.copies or self._links.moved_off:
            self._links.copy_edits_to_store(mirrors_too=False)

    def after_update(self) -> None:
        self._snapshots_are_old, links = True, self._links
        if links.outside_pass or links.moved_off or self.reacts_to_mode:
            self._refresh(links.outside_pass)
        if links.apart:
            links.copy_apart()
        links.note_update()

    def copy_from_store(self) -> None:
        if self._links.follow_store():
            self._outline = None  # So that the modules' other tensors follow when the live tree is next walked.
            self._watch()
        self._snapshots_are_old = True
        self._refresh(self._links.copies)
        self._links.note_update()

    def _refresh(self, copies: list[Link]) -> None:
        live_is_merged = not all(module.training for module in self._live_reacting)
        for link in copies:
            if link.slot or not (link.follows_mode and live_is_merged):
                link.copy_from_source()
        now = modes.Modes(self._own, self._reacting)
        self._to_training_form(now)
        if now.any_in_eval:
            with self._changing_mode():
                now.restore()

    # Layers that act when their mode changes.

    def _to_training_form(self, now: modes.Modes) -> None:
        """Leave no layer with anything merged or cached, and every leaf on its base."""
        if now.any_in_eval:
            with self._changing_mode():
                now.to_training()
        self._rescaling.clear()
        moved_off = self._links.moved_off
        for link in moved_off:
            link.return_to_base()
        if any(leaves.is_viewable(link.leaf) for link in moved_off):
            self._watch()

    @contextlib.contextmanager
    def _changing_mode(self) -> Iterator[None]:
        """What layers write in here goes to copies that are the view's own."""
        if not self._reacting:
            yield
            return
        self._switching = True
        protections = [Protection(link.leaf) for link in self._links.by_path.values() if can_protect(link.leaf)]
        try:
            yield
        finally:
            self._switching = False
            for protection in protections:
                protection.end()
            if self._guard is None or not self._guard.is_valid() or self._links.moved_off:
                self._note_mode_change()
            self._merged = [(layer, layer.merged) for layer, _ in self._merged]

    def _note_mode_change(self) -> None:
        now = Walk(self.tree)
        for path, link in self._links.by_path.items():
            if path in now.non_persistent or path not in self._own.leaves:
                link.taken_over |= now.non_persistent.get(path) is not link.leaf
            elif path in now.leaves:
                link.note_mode_change(now.leaves[path])
            else:
                raise RuntimeError(f"eval() removes {name(path)}, so the model has no view. Use ema.export().")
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
        for intercept in self._intercepts:
            intercept.remove()
        self._intercepts = ()

    __del__ = _remove_intercepts


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) or (type(value) is torch.Tensor and not value.dim() and not value.requires_grad)
