"""A store made of the caller's own tensors: `ema_pytree=`.

Here the caller's tree is called the supplied tree, to tell it from the live one.
"""

import numbers
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from .._base import memory, torch_private
from .._base.errors import name
from .._tree import containers, leaves
from .._tree.leaves import Spec
from .._tree.walk import Iterators, Walk, materialize
from ..schedules import Schedule
from .homes import Moves
from .store import Slot, Store, group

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


class SuppliedStore(Store):
    """The tensors stay the caller's, who may move or rebind them, so they are looked up again by path.

    The supplied tree has every stored path, may lack shared ones, and shares no stored memory with the live tree.
    """

    def __init__(self, tree: Any, coerce_dtype: bool, **options: Any) -> None:
        super().__init__(**options)
        if self.dtype is not None or self.device is not None:
            raise ValueError(
                "The tensors of ema_pytree are the store, so dtype and device cannot be given with it. "
                "Cast or move ema_pytree itself."
            )
        self.tree = tree
        self.coerce_dtype = coerce_dtype
        self._iterators: Iterators = {}

    def walk(self) -> Walk:
        """A walk of the supplied tree as it is now."""
        return Walk(self.tree, self._iterators)

    def follow(self, walk: Walk) -> list[Walk]:
        """Check both trees, and put the supplied tree's present tensors into the slots."""
        live_specs = self.check(walk)
        supplied = self.walk()
        supplied_specs = self.check(supplied, "ema_pytree", optional=self.shared, remedy=_MATCH_THE_LIVE_TREE)

        def identity_in_both(path: str) -> Hashable:
            return leaves.identity(walk.leaves[path]), leaves.identity(supplied.leaves[path])

        slots = []
        for paths in group(self.by_path, identity_in_both):  # Paths share a slot only if both trees tie them.
            path = paths[0]
            self._check_dtype(path, supplied_specs[path], live_specs[path])
            if supplied_specs[path].shape != live_specs[path].shape:  # `check` allows this only of a copied leaf.
                leaves.assign(path, supplied.leaves[path], leaves.as_tensor(path, walk.leaves[path]))
            tensor = _updatable_tensor(path, supplied.leaves[path])
            slots.append(replace(self.by_path[path], paths=paths, spec=live_specs[path], tensors=[tensor]))
        self._refuse_shared_memory(slots, walk)
        self._commit(slots, self.shared, self.frozen, self._module_positions)
        return [supplied]

    def _check_dtype(self, path: str, supplied: Spec, live: Spec) -> None:
        if supplied.dtype != live.dtype and not self.coerce_dtype:
            raise TypeError(
                f"{name(path)} is {supplied.dtype} in ema_pytree, but {live.dtype} in the live tree. "
                f"Pass coerce_dtype=True to convert at each update."
            )

    def _refuse_shared_memory(self, slots: list[Slot], walk: Walk) -> None:
        """An update writes the slots' tensors, so none may overlap another, or a live leaf."""
        written = [(f"{name(slot.paths[0])} of ema_pytree", slot.tensors[0]) for slot in slots]
        read = []
        for path in self.by_path:
            if leaves.is_viewable(walk.leaves[path]):
                read.append((f"{name(path)} of the live tree", leaves.as_tensor(path, walk.leaves[path])))
        if clash := memory.find_overlap(written, read, within_first=True):
            raise ValueError(
                f"{clash[0]} shares memory with {clash[1]}, so an update would overwrite it. Give each tensor "
                f"of ema_pytree its own memory, with clone() or copy.deepcopy."
            )

    def adapt(self, walk: Walk) -> None:
        """The caller must have changed the supplied tree like the live one. Its values are the averages."""
        slots, shared, frozen = self._assign_rules(walk)
        # Where the supplied tree has a tensor of its own for a shared leaf, only copying keeps that one current.
        supplied = self.walk().leaves
        for path in sorted(shared.intersection(supplied)):
            live = walk.leaves[path]
            is_the_live_leaf = supplied[path] is live or leaves.identity(supplied[path]) == leaves.identity(live)
            if not is_the_live_leaf:
                shared.remove(path)
                slots.append(Slot([path], "copy", leaves.describe(path, live), tensors=[]))

        # `follow` gives the new slots their tensors. If it refuses either tree, the store goes back to the old slots.
        before = (self.slots, self.shared, self.frozen, self._module_positions)
        try:
            self._commit(slots, shared, frozen, self._module_positions)
            self.follow(walk)
        except BaseException:
            self._commit(*before)
            raise

    def _predecessor(self, paths: list[str], walk: Walk, moves: Moves) -> Slot | None:
        # A frozen path may have a slot here, but only the one that `adapt` added for copying, which is no average.
        averaged_paths = [path for path in paths if path not in self.frozen]
        return super()._predecessor(averaged_paths, walk, moves)

    def look_up(self) -> None:
        """Put the supplied tree's present tensors into the slots.

        A leaf that the caller has taken out or reshaped keeps its last tensor, so that the average can still be saved.
        """
        supplied = self.walk()
        for slot in self.slots:
            path = slot.paths[0]
            leaf = supplied.leaves.get(path)
            if not leaves.is_array(leaf):
                continue
            shape = leaves.describe(path, leaf).shape
            if slot.takes_shape(shape):
                slot.hold(slot.spec._replace(shape=shape), [_updatable_tensor(path, leaf)])

    def _reshape(self, slot: Slot, shape: torch.Size) -> None:
        path = slot.paths[0]
        leaves.assign(path, self.walk().leaves[path], slot.tensors[0].new_empty(shape))
        self.look_up()

    def move(self, device: torch.device) -> None:
        """Move the supplied tree in place: its modules as `to()` would, and then the tensors outside any module."""
        for _, module in self.walk().modules:
            torch_private.convert_own_tensors(module, lambda tensor: tensor.to(device))
        for path, leaf in self.walk().leaves.items():
            is_stored_tensor = type(leaf) in leaves.PLAIN and path not in self.shared
            if is_stored_tensor and leaf.device != device:
                leaf.data = leaf.data.to(device)


def _updatable_tensor(path: str, leaf: Any) -> Tensor:
    """A tensor on the memory of a supplied leaf, or an error if a kernel could not write the average there."""
    if leaves.is_writable(leaf) and leaves.is_viewable(leaf):
        tensor = leaves.as_tensor(path, leaf).detach()
        shows_other_values = tensor.is_conj() or tensor.is_neg()  # torch applies these lazily, at each read.
        if not shows_other_values and not memory.repeats_itself(tensor):
            return tensor
    raise ValueError(
        f"{name(path)} of ema_pytree cannot be updated in place: it is immutable, read-only, expanded or "
        f"reversed. Give it a contiguous copy, or leave ema_pytree out so that the store is allocated."
    )
