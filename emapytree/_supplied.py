"""A store made of the caller's own tensors: `ema_pytree=`."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from . import _arrays, _memory, _nodes, _tree
from ._errors import name
from ._store import Slot, Store, group
from ._tree import Walk


def resolve(ema_pytree: Any) -> Any:
    """The tree itself, or what a factory returns. Modules and other callable trees are not factories."""
    is_tree = isinstance(ema_pytree, nn.Module) or _nodes.expand(ema_pytree) is not None
    return _tree.listed(ema_pytree() if callable(ema_pytree) and not is_tree else ema_pytree)


class SuppliedStore(Store):
    """The tensors stay the caller's, who may move or rebind them, so they are looked up again by path."""

    def __init__(self, tree: Any, coerce_dtype: bool, **options: Any) -> None:
        super().__init__(**options)
        if self.dtype is not None or self.device is not None:
            raise ValueError(
                "The tensors of ema_pytree are the store, so dtype and device cannot be given with it. "
                "Cast or move ema_pytree itself."
            )
        self.tree = tree
        self.coerce_dtype = coerce_dtype
        self._iterators: _tree.Listed = {}

    def walk(self) -> Walk:
        return Walk(self.tree, self._iterators)

    def add(self, walk: Walk) -> None:
        if self.slots:
            raise ValueError("Leaves cannot be added to a supplied ema_pytree. Leave that option out.")
        super().add(walk)
        # Where the caller's tree has a tensor of its own for a shared leaf, only copying keeps it current.
        own = self.walk().leaves
        for path in sorted(self.shared.intersection(own)):
            live = walk.leaves[path]
            if own[path] is not live and _arrays.identity(own[path]) != _arrays.identity(live):
                self.shared.remove(path)
                self.slots.append(Slot([path], "copy", _arrays.describe(path, live), []))
        self.follow(walk)

    def _fill(self, slots: list[Slot], walk: Walk) -> None:
        """Nothing to allocate: `follow` finds the tensors."""

    def freeze(self) -> None:
        own = self.walk()
        for slot in self.slots:
            for leaf in map(own.leaves.get, slot.paths):
                if isinstance(leaf, Tensor) and leaf.requires_grad:
                    leaf.requires_grad_(False) if leaf.is_leaf else leaf.detach_()
        for _, module in own.modules:
            module.eval()

    def follow(self, walk: Walk) -> list[Walk]:
        specs, own = self.check(walk), self.walk()
        own_specs, held = self.check(own, "ema_pytree"), self.by_path()
        slots = []
        for paths in group(held, lambda p: (_arrays.identity(walk.leaves[p]), _arrays.identity(own.leaves[p]))):
            path = paths[0]
            if own_specs[path].dtype != specs[path].dtype and not self.coerce_dtype:
                raise TypeError(
                    f"{name(path)} is {own_specs[path].dtype} in ema_pytree, but {specs[path].dtype} in the "
                    f"live tree. Pass coerce_dtype=True to convert at each update."
                )
            slots.append(replace(held[path], paths=paths, spec=specs[path], tensors=[_tensor(path, own)]))
        clash = _memory.find_overlap(
            [(f"{name(slot.paths[0])} of ema_pytree", slot.tensors[0]) for slot in slots],
            [
                (f"{name(path)} of the live tree", _arrays.as_tensor(path, walk.leaves[path]))
                for path in held
                if _arrays.is_viewable(walk.leaves[path])
            ],
        )
        if clash:
            raise ValueError(
                f"{clash[0]} shares memory with {clash[1]}, so an update would overwrite it. Give each tensor "
                f"of ema_pytree its own memory, with clone() or copy.deepcopy."
            )
        self.slots = slots
        return [own]

    def refresh(self) -> None:
        own = self.walk()
        self.check(own, "ema_pytree")
        for slot in self.slots:
            slot.tensors = [_tensor(slot.paths[0], own)]

    def move(self, device: torch.device) -> None:
        own = self.walk()
        for _, module in own.modules:
            module._apply(lambda tensor: tensor.to(device), recurse=False)
        for path, leaf in self.walk().leaves.items():
            if type(leaf) in _arrays.PLAIN and path not in self.shared and leaf.device != device:
                leaf.data = leaf.data.to(device)


def _tensor(path: str, own: Walk) -> Tensor:
    leaf = own.leaves[path]
    if _arrays.is_writable(leaf) and _arrays.is_viewable(leaf):
        tensor = _arrays.as_tensor(path, leaf).detach()
        if not (_memory.repeats_itself(tensor) or tensor.is_conj() or tensor.is_neg()):
            return tensor
    raise ValueError(
        f"{name(path)} of ema_pytree cannot be updated in place: it is immutable, read-only, expanded or "
        f"reversed. Give it a contiguous copy, or leave ema_pytree out so that the store is allocated."
    )
