"""What the engine asks of a view, and the two simple answers: there is none, or it is the caller's own tree."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._base import torch_private
from .._base.errors import names, warn
from .._store.store import Slot, Store
from .._store.supplied import SuppliedStore
from .._tree import sharding
from .._tree.walk import Walk
from . import modes
from .intercept import Intercept
from .protection import Protection, can_protect


class NoView:
    """Until `ema_pytree` is read, there is nothing to keep current."""

    tree: Any = None
    reacts_to_mode = False  # Whether `after_update` calls layers' own `train`.
    has_snapshots = False  # Whether `current` must be asked again after an update.

    def __init__(self) -> None:
        self.mirrors: Mapping[Slot, Tensor] = {}  # Cast copies that the pass updates. It is replaced, not edited.
        # Until the first update: the path, the average and its sum at the start, for each averaged parameter.
        self._first_sums: list[tuple[str, Tensor, Tensor]] | None = None

    def checked(self, keep_edits: bool = True) -> "NoView":
        """The view to go on with, after a look at what its user has done to it."""
        return self

    def following(self, walk: Walk) -> "NoView":
        """The view to go on with, now that the store has followed this walk of the live tree."""
        return self

    def follows_unstored(self, unstored: Mapping[str, Any]) -> bool:
        """Follow a tree in which only leaves were rebound, given its unstored ones. False if that needs a walk."""
        return True

    def current(self, owner: Any) -> Any:
        """The tree to hand to the user. `owner` is the engine."""
        return self.tree

    def prepare_for_graph(self) -> None:
        """torch.compile is about to trace the tree."""

    def copy_edits_to_store(self) -> None:
        """Before the store is read: take into it what the user has written to the view."""

    def copy_from_store(self) -> None:
        """After the store was written: refresh whatever the view has derived from it."""

    def before_update(self, initted: int) -> None:
        """Like `copy_edits_to_store`, less the mirrors, which the pass looks at itself."""

    def after_update(self) -> None:
        """Like `copy_from_store`, less the mirrors."""

    def _walk(self) -> Walk:
        return Walk(None)

    def wait_for(self, runner: Any) -> None:
        """Make the view's modules wait for an overlapped update, however they are reached."""
        if not runner.overlaps:
            return
        for _, module in self._walk().modules:
            if not isinstance(module, torch.jit.ScriptModule):
                module.register_forward_pre_hook(runner.wait)
                module.register_state_dict_pre_hook(runner.wait)
                module.register_load_state_dict_pre_hook(runner.wait)
                Intercept(module, torch_private.MOVES_TENSORS, runner.idle)

    def note_first_values(self, store: Store) -> None:
        """Before any update: remember enough to tell whether weights get loaded into the view."""
        if self._first_sums is not None:
            return
        own = self._walk()
        sums = []
        for slot in store.slots:
            path = slot.paths[0]
            # Buffers are left out, since a teacher in training mode writes its own.
            is_buffer = bool(own.modules) and not isinstance(own.leaves.get(path), nn.Parameter)
            if slot.rule == "average" and not is_buffer:
                average = slot.tensors[0]
                sums.append((path, average, average.sum()))
        self._first_sums = sums

    def _warn_if_first_update_overwrites(self) -> None:
        sums = self._first_sums
        self._first_sums = None
        if not sums:
            return
        self.copy_edits_to_store()
        written = []
        for path, average, first_sum in sums:
            if not average.sum().isclose(first_sum, rtol=0, atol=0, equal_nan=True):
                written.append(path)
        if written:
            warn(
                f"{names(written)} were written through ema.ema_pytree, but the first update copies the live "
                f"weights over them. To start from saved weights, use ema.reset(weights) or ema.load_weights, "
                f"with update_after_step=0."
            )

    def forget_first_values(self) -> None:
        self._first_sums = None


class SuppliedView(NoView):
    """The caller's `ema_pytree`, which is the store itself. Only what its layers derive from it can go stale."""

    def __init__(self, store: SuppliedStore) -> None:
        super().__init__()
        self._store = store
        self.tree = store.tree
        self._own = Walk(None)
        self._reacting: list[nn.Module] = []
        self._gathering: list[Any] = []

    def freeze(self) -> None:
        """Switch off the tree's gradients, and put it in eval mode."""
        own = self._store.walk()
        stored = {path: own.leaves[path] for path in self._store.by_path}
        for leaf in stored.values():
            if not isinstance(leaf, Tensor) or not leaf.requires_grad:
                continue
            if leaf.is_leaf:
                leaf.requires_grad_(False)
            else:
                leaf.detach_()
        # A leaf that has left its protected memory after `eval()` is one that a layer has written.
        protections = {}
        if modes.reacting(own):
            protections = {path: Protection(leaf) for path, leaf in stored.items() if can_protect(leaf)}
        modes.set_to_eval(own)
        merged = [path for path, protection in protections.items() if not protection.covers(stored[path])]
        for protection in protections.values():
            protection.end()
        if merged:
            warn(
                f"eval() rewrites {names(merged)} of ema_pytree, as when an adapter is merged, and those tensors are "
                f"the average itself, so it will be wrong. Leave ema_pytree out, and use the view that is made."
            )

    def _walk(self) -> Walk:
        return self._store.walk()

    def following(self, walk: Walk | None) -> NoView:
        self._own = self._store.walk()
        self._reacting = modes.reacting(self._own)
        self._gathering = self._own.gathering()
        self.reacts_to_mode = bool(self._reacting)
        return self

    def before_update(self, initted: int) -> None:
        if not initted:
            self._warn_if_first_update_overwrites()
        sharding.drop_gathered(self._gathering)

    def after_update(self) -> None:
        if self._reacting:
            now = modes.Modes(self._own, self._reacting)
            now.to_training()
            now.restore()

    def copy_from_store(self) -> None:
        self.following(None)
        sharding.drop_gathered(self._gathering)
        self.after_update()
