"""A store made of the caller's own tensors: `ema_pytree=`."""

import numbers
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from .._base import memory, torch_private
from .._base.errors import name
from .._tree import containers, leaves
from .._tree.walk import Iterators, Walk, materialize
from ..schedules import Schedule
from .store import Slot, Store, group


def resolve(ema_pytree: Any) -> Any:
    """The tree itself, or what a factory returns. Modules and other callable trees are not factories."""
    if isinstance(ema_pytree, numbers.Real | str | Schedule):
        raise TypeError(
            f"The second argument is ema_pytree, a tree to keep the average in, but it is {ema_pytree!r}. Write "
            f"EMAPytree(tree, schedule={ema_pytree!r})."
        )
    is_tree = isinstance(ema_pytree, nn.Module) or containers.expand(ema_pytree) is not None
    return materialize(ema_pytree() if callable(ema_pytree) and not is_tree else ema_pytree)


class SuppliedStore(Store):
    """The tensors stay the caller's, who may move or rebind them, so they are looked up again by path.

    The caller's tree has every stored path, may lack shared ones, and shares no stored memory with the live tree.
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
        return Walk(self.tree, self._iterators)

    def adapt(self, walk: Walk) -> None:
        """The caller must have changed their tree like the live one. Its values are the averages."""
        slots, shared, frozen = self._assign_rules(walk)
        # Where the caller's tree has a tensor of its own for a shared leaf, only copying keeps it current.
        own = self.walk().leaves
        for path in sorted(shared.intersection(own)):
            live = walk.leaves[path]
            if own[path] is not live and leaves.identity(own[path]) != leaves.identity(live):
                shared.remove(path)
                slots.append(Slot([path], "copy", leaves.describe(path, live), []))
        before = dict(vars(self))
        try:
            self._set_slots(slots, shared=shared, frozen=frozen)
            self.follow(walk)
        except BaseException:
            vars(self).update(before)
            raise

    def _predecessor(self, paths: list[str], walk: Walk, moves: dict[str, str | None]) -> Slot | None:
        return super()._predecessor([path for path in paths if path not in self.frozen], walk, moves)

    def _check_own(self) -> tuple[Walk, dict[str, leaves.Spec]]:
        own = self.walk()
        remedy = "Give it the live tree's paths and shapes, or give what it lacks the rule 'share'."
        return own, self.check(own, "ema_pytree", self.shared, remedy)

    def follow(self, walk: Walk) -> list[Walk]:
        specs, (own, own_specs), held = self.check(walk), self._check_own(), self.by_path
        slots = []
        for paths in group(held, lambda p: (leaves.identity(walk.leaves[p]), leaves.identity(own.leaves[p]))):
            path = paths[0]
            if own_specs[path].dtype != specs[path].dtype and not self.coerce_dtype:
                raise TypeError(
                    f"{name(path)} is {own_specs[path].dtype} in ema_pytree, but {specs[path].dtype} in the "
                    f"live tree. Pass coerce_dtype=True to convert at each update."
                )
            if own_specs[path].shape != specs[path].shape:  # Only a copied leaf gets here.
                leaves.assign(path, own.leaves[path], leaves.as_tensor(path, walk.leaves[path]))
            slots.append(replace(held[path], paths=paths, spec=specs[path], tensors=[_tensor(path, own)]))
        clash = memory.find_overlap(
            [(f"{name(slot.paths[0])} of ema_pytree", slot.tensors[0]) for slot in slots],
            [
                (f"{name(path)} of the live tree", leaves.as_tensor(path, walk.leaves[path]))
                for path in held
                if leaves.is_viewable(walk.leaves[path])
            ],
        )
        if clash:
            raise ValueError(
                f"{clash[0]} shares memory with {clash[1]}, so an update would overwrite it. Give each tensor "
                f"of ema_pytree its own memory, with clone() or copy.deepcopy."
            )
        self._set_slots(slots)
        return [own]

    def look_up(self) -> None:
        own = self.walk()
        for slot in self.slots:
            # A leaf that the caller has taken out or reshaped keeps its last tensor, so the average can be saved.
            leaf = own.leaves.get(slot.paths[0])
            if leaves.is_array(leaf):
                shape = leaves.describe(slot.paths[0], leaf).shape
                if shape == slot.spec.shape or slot.rule == "copy":
                    vars(slot).update(spec=slot.spec._replace(shape=shape), tensors=[_tensor(slot.paths[0], own)])

    def _reshape(self, slot: Slot, shape: torch.Size) -> None:
        leaves.assign(slot.paths[0], self.walk().leaves[slot.paths[0]], slot.tensors[0].new_empty(shape))
        self.look_up()

    def move(self, device: torch.device) -> None:
        for _, module in self.walk().modules:
            torch_private.convert_own_tensors(module, lambda tensor: tensor.to(device))
        for path, leaf in self.walk().leaves.items():
            if type(leaf) in leaves.PLAIN and path not in self.shared and leaf.device != device:
                leaf.data = leaf.data.to(device)


def _tensor(path: str, own: Walk) -> Tensor:
    leaf = own.leaves[path]
    if leaves.is_writable(leaf) and leaves.is_viewable(leaf):
        tensor = leaves.as_tensor(path, leaf).detach()
        if not (memory.repeats_itself(tensor) or tensor.is_conj() or tensor.is_neg()):
            return tensor
    raise ValueError(
        f"{name(path)} of ema_pytree cannot be updated in place: it is immutable, read-only, expanded or "
        f"reversed. Give it a contiguous copy, or leave ema_pytree out so that the store is allocated."
    )
