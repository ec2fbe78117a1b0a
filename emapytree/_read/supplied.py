"""`ema_pytree=`: a view that the user has built. It is called the supplied tree, to tell it from the live one."""

import numbers
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from .._base import memory, torch_private
from .._base.errors import name, names, warn
from .._store import fitting
from .._store.store import Slot, Store
from .._tree import containers, leaves, sharding
from .._tree.walk import Walk, materialize
from ..schedules import Schedule
from . import closures, modes, quirks
from .view import View

_MATCH_THE_LIVE_TREE = "Give it the live tree's paths and shapes, or give what it lacks the rule 'share'."


def resolve(ema_pytree: Any) -> Any:
    """The tree itself, or what a factory returns. Modules and other callable trees are not factories."""
    if isinstance(ema_pytree, numbers.Real | str | Schedule):
        raise TypeError(
            f"The second argument is ema_pytree, a tree to keep the average in, but it is {ema_pytree!r}. Write "
            f"EMAPytree(tree, schedule={ema_pytree!r})."
        )
    is_tree = isinstance(ema_pytree, nn.Module) or containers.expand(ema_pytree) is not None
    if callable(ema_pytree) and not is_tree:
        ema_pytree = ema_pytree()
    return materialize(ema_pytree)


def warn_of_live_functions(supplied: Walk, live: Walk) -> None:
    """`copy.deepcopy` shares a patched `forward`, which then goes on running the original."""
    holder = closures.method_that_reaches(supplied.roots, live) or closures.function_that_names(supplied.roots, live)
    if holder:
        warn(
            f"in the model that is to hold the average, a function in {holder} holds the live weights. If it computes "
            f"with them, that model runs raw weights. Pass no second model, or one that is built anew."
        )


class SuppliedView(View):
    """The user's own second tree, whose tensors are the *homes* of the averages. Nothing else in it is touched.

    It has every stored path, may lack shared ones, and shares no stored memory with the live tree. The user may move
    or replace its tensors, so they are looked up again by path.
    """

    def __init__(self, tree: Any, coerce_dtype: bool) -> None:
        super().__init__(tree, Store({}))  # An unpickled tree may not be whole yet, so it is not walked here.
        self.coerce_dtype = coerce_dtype
        self._gathering: list[sharding.ShardedModule] = []

    def _walk(self) -> Walk:
        return Walk(self.tree, self._own.iterators)

    def _walk_to_fit(self) -> Walk:
        """A walk whose leaves must match the store. This and `_mirrors_in` are for `compat` to override."""
        return self._walk()

    def _mirrors_in(self, own: Walk) -> dict[Slot, Tensor]:
        return {}

    def take_in(self, store: Store) -> str:
        """A leaf that the user has taken out or reshaped keeps its last tensor, so that the average can be saved."""
        if self._take_in_mirrors():
            self.show_store()
        if self._guard is not None and self._guard.holds():
            return ""
        found = self._walk().leaves
        for slot in store.slots:
            path = slot.paths[0]
            leaf = found.get(path)
            is_home = slot not in self.mirrors and _can_be_home(path, leaf)
            if is_home and slot.takes_shape(leaves.describe(path, leaf).shape):
                slot.tensors = [_home(path, leaf)]
        return ""

    def fitted(self, store: Store, live: Walk, thaw: Collection[str] = ()) -> Store:
        own = self._walk_to_fit()
        new = fitting.fitted(store, live, self._homes(own, live), thaw)
        new.check(own, "ema_pytree", optional=new.shared, remedy=_MATCH_THE_LIVE_TREE)
        for slot in new.slots:
            path = slot.paths[0]
            spec = leaves.describe(path, own.leaves[path])
            if spec.dtype != slot.spec.dtype and not self.coerce_dtype:
                raise TypeError(
                    f"{name(path)} is {spec.dtype} in ema_pytree, but {slot.spec.dtype} in the live tree. "
                    f"Pass coerce_dtype=True to convert at each update."
                )
            if not _can_be_home(path, own.leaves[path]):
                raise ValueError(
                    f"{name(path)} of ema_pytree cannot be updated in place: it is immutable, read-only, expanded or "
                    f"reversed. Give it a contiguous copy, or leave ema_pytree out so that the store is allocated."
                )
        _refuse_shared_memory(new, own, live)
        for slot in new.slots:
            path = slot.paths[0]
            if slot.tensors[0].shape != slot.spec.shape:  # A copied leaf, such as an observer's range, has grown.
                leaves.assign(path, own.leaves[path], leaves.as_tensor(path, live.leaves[path]))
                slot.tensors = [_home(path, own.leaves[path])]
        return new

    def _homes(self, own: Walk, live: Walk) -> dict[str, Tensor]:
        """By path, a tensor on the memory of each leaf that is the supplied tree's own."""
        homes = {}
        for path, leaf in own.leaves.items():
            is_the_live_leaf = path in live.leaves and leaves.identity(leaf) == leaves.identity(live.leaves[path])
            if _can_be_home(path, leaf) and not is_the_live_leaf:
                homes[path] = _home(path, leaf)
        return homes

    def follow(self, live: Walk, store: Store) -> None:
        self._store = store
        self._own = self._walk()
        self._gathering = self._own.gathering()
        self._watch(self._mirrors_in(self._own), has_derived=False)

    def freeze(self, live: Walk) -> None:
        """Switch off the tree's gradients, and put it in eval mode."""
        own = self._own
        altering = tuple(prefix for prefix, module in live.modules if quirks.alters_weights_in_eval(module))
        if altered := [path for path in modes.self_altered_paths(live) if path.startswith(altering)]:
            raise ValueError(
                f"In eval mode the layers of ema_pytree would rewrite {names(sorted(altered))}, and those tensors are "
                f"the average itself. Leave ema_pytree out, and use ema.ema_model."
            )
        warn_of_live_functions(own, live)
        for leaf in self._stored_tensors:
            if leaf.is_leaf:
                leaf.requires_grad_(False)
            else:
                leaf.detach_()
        modes.set_to_eval(own)

    def before_update(self) -> None:
        sharding.drop_gathered(self._gathering)

    def after_update(self) -> None:
        if self._reacting:
            with modes.in_training_mode(self._own, self._reacting):
                pass  # The layers drop their caches on the way in.
        super().after_update()

    def show_store(self) -> None:
        own = self._walk()
        for path, slot in self._store.by_path.items():  # A load may have given a copied leaf another shape.
            leaf: Any = own.leaves.get(path)
            if slot.rule == "copy" and leaves.is_inspectable(leaf) and leaf.shape != slot.tensors[0].shape:
                leaf.data = slot.tensors[0]
        sharding.drop_gathered(own.gathering())
        super().show_store()

    @torch.inference_mode(False)
    def move(self, device: torch.device) -> None:
        """Move the tree in place: its modules as `to()` would, and then the tensors outside any module."""
        for _, module in self._walk().modules:
            torch_private.convert_own_tensors(module, lambda tensor: tensor.to(device))
        for path, leaf in self._walk().leaves.items():
            if type(leaf) in leaves.PLAIN and path not in self._store.shared and leaf.device != device:
                leaf.data = leaf.data.to(device)


def _home(path: str, leaf: Any) -> Tensor:
    """A tensor on a leaf's memory. With `.data`, it counts only the writes that do not come through the leaf."""
    return leaves.as_tensor(path, leaf).data


def _can_be_home(path: str, leaf: Any) -> bool:
    """Whether a kernel could write the average into a leaf."""
    if not leaves.is_writable(leaf) or not leaves.has_memory(leaf):
        return False
    tensor = leaves.as_tensor(path, leaf)
    shows_other_values = tensor.is_conj() or tensor.is_neg()  # torch applies these lazily, at each read.
    return not shows_other_values and not memory.repeats_itself(tensor)


def _refuse_shared_memory(store: Store, own: Walk, live: Walk) -> None:
    """An update writes the supplied tensors, so none may overlap another, or a live leaf."""
    firsts = [slot.paths[0] for slot in store.slots]
    written = [(f"{name(path)} of ema_pytree", leaves.as_tensor(path, own.leaves[path])) for path in firsts]
    viewable = [path for path in store.by_path if leaves.is_viewable(live.leaves[path])]
    read = [(f"{name(path)} of the live tree", leaves.as_tensor(path, live.leaves[path])) for path in viewable]
    if clash := memory.find_overlap(written, read, within_first=True):
        raise ValueError(
            f"{clash[0]} shares memory with {clash[1]}, so an update would overwrite it. Give each tensor "
            f"of ema_pytree its own memory, with clone() or copy.deepcopy."
        )
