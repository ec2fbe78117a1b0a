"""The leaves of a tree as places to write the average."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base import copies, memory, torch_private
from .._base.errors import name, names
from .._base.interrupts import despite_interrupts
from .._base.memory import plain
from .._store.store import Slot, Store, group
from .._tree import leaves, sharding
from .._tree.walk import Walk
from . import modes
from .protection import can_protect


class Target(NamedTuple):
    """One distinct leaf of a tree."""

    path: str  # The first of its paths.
    leaf: Any
    tensor: Tensor  # A plain tensor on the memory that the leaf had when the tree was checked.


def _takes_plain_copy(target: Target, average: Tensor) -> bool:
    """Whether a `copy_` into the target's tensor is all that it takes to write its leaf."""
    if not leaves.is_viewable(target.leaf) or memory.repeats_itself(target.tensor):
        return False
    return target.tensor.shape == average.shape


class Targets:
    """What a swap or `copy_to` needs to know of a checked tree. It is valid for as long as the tree's plan is."""

    def __init__(self, walk: Walk, store: Store) -> None:
        self.walk = walk
        self.aliases: dict[str, list[str]] = {}  # All the paths of each stored or shared leaf, by the first.
        self.stored: list[Target] = []
        self.slots: list[Slot] = []  # The average of each stored leaf.
        self.resizable: set[str] = set()  # The paths of the stored leaves whose shape the model is free to change.
        self._ties: list[tuple[list[str], Slot, Slot]] = []  # Tied leaves that have more than one average.
        self._find_stored(store)
        self.shared: list[Target] = []
        self._find_shared(store)
        self.non_persistent = [
            Target(path, buffer, plain(buffer))
            for path, buffer in walk.non_persistent.items()
            if leaves.is_inspectable(buffer)
        ]
        self.reacting = modes.reacting(walk)
        self.adapters = modes.merged_flags(walk)
        walk.entries  # noqa: B018  The first use records where each leaf is, so that a swap can put it back.
        self.gathering = walk.gathering()

        self._tensors = [target.tensor for target in self.stored]
        self._averages = [slot.tensors[0] for slot in self.slots]
        # Whether whole lists can be handed to torch, with no look at each leaf.
        self._is_simple = all(map(_takes_plain_copy, self.stored, self._averages))
        self._on_one_device = all(
            tensor.device == average.device for tensor, average in zip(self._tensors, self._averages)
        )

    def _find_stored(self, store: Store) -> None:
        live = self.walk.leaves
        for paths in group(store.by_path, lambda path: leaves.identity(live[path])):
            path = paths[0]
            slot = store.by_path[path]
            if not leaves.is_writable(live[path]):
                raise TypeError(
                    f"{name(path)} is immutable or read-only, so the average cannot be written into it. Use "
                    f"ema.ema_pytree, which is the averaged tree."
                )
            self.stored.append(Target(path, live[path], plain(leaves.as_tensor(path, live[path]))))
            self.slots.append(slot)
            self.aliases[path] = paths
            if slot.rule == "copy":
                self.resizable.add(path)
            for alias in paths:
                if store.by_path[alias] is not slot:
                    self._ties.append((paths, slot, store.by_path[alias]))

    def _find_shared(self, store: Store) -> None:
        """Leave out those that a swap can neither protect nor put back, such as quantized weights."""
        live = self.walk.leaves
        watched = [path for path in store.shared if can_protect(live[path]) or leaves.is_inspectable(live[path])]
        for paths in group(watched, lambda path: id(live[path])):
            path = paths[0]
            self.shared.append(Target(path, live[path], plain(live[path])))
            self.aliases[path] = paths

    def check_ties(self) -> None:
        """Raise if one leaf would have to hold two different averages."""
        for paths, slot, other in self._ties:
            if not torch.equal(other.tensors[0], slot.tensors[0]):
                raise ValueError(
                    f"{names(paths)} are one tied tensor, but their averages differ. Tie weights before building "
                    f"the EMAPytree, or call reset()."
                )

    def prepare_to_write(self) -> None:
        """Make sure that nothing goes on using the values that the leaves have now."""
        sharding.drop_gathered(self.gathering)
        # FSDP's CPU offload uploads pinned shards on streams of its own, and the host does not wait for them.
        if torch.cuda.is_initialized() and any(tensor.is_cpu and tensor.is_pinned() for tensor in self._tensors):
            torch.cuda.synchronize()

    @torch.inference_mode(False)
    def copy_values(self) -> list[Tensor]:
        """The stored leaves' values, each on its average's device."""
        if self._is_simple and self._on_one_device:
            return list(map(Tensor.clone, self._tensors))
        values = (plain(leaves.as_tensor(path, leaf)) for path, leaf, _ in self.stored)
        return [tensor.to(average.device, copy=True) for tensor, average in zip(values, self._averages)]

    def write(self, values: Sequence[Tensor]) -> None:
        """Give the stored leaves these values. The leaves must be in the memory that they had when checked."""
        try:
            if self._is_simple:
                with torch_private.inference_mode(True):
                    copies.copy_all(self._tensors, values)
            else:
                self._write_each(values)
        finally:
            torch.clear_autocast_cache()  # Its casts of the old weights would hide the new ones.

    def _write_each(self, values: Sequence[Tensor]) -> None:
        """Like `write`, but it looks up each leaf's memory anew."""
        for target, value in zip(self.stored, values):
            leaves.assign(target.path, target.leaf, value)

    def write_average(self) -> None:
        self.write(self._averages)

    def write_for_good(self, keep: float, shared: Mapping[str, Tensor]) -> None:
        """Write `keep * live + (1 - keep) * average`, and give shared leaves these values."""
        self.check_ties()
        self.prepare_to_write()
        earlier_modes = modes.Modes(self.walk, self.reacting)
        earlier_modes.to_training()
        values = self._blended(keep)  # All are computed before any is written, since leaves may overlap.

        def write() -> None:
            if keep < 1 and earlier_modes.any_in_eval:  # A layer may have rebound its weights to unmerge them.
                self._write_each(values)
            elif keep < 1:
                self.write(values)
            for path, value in shared.items():
                leaf = self.walk.leaves[path]
                if leaves.identity(leaf) != leaves.identity(value):
                    leaves.write(path, leaf, value)
            earlier_modes.restore()

        despite_interrupts(write)

    def _blended(self, keep: float) -> list[Tensor]:
        """What each stored leaf gets. One that is copied and not averaged, like a counter, is not blended."""
        values = []
        for target, slot, average in zip(self.stored, self.slots, self._averages):
            if keep and slot.rule == "average":
                live = leaves.as_tensor(target.path, target.leaf).detach().to(average.device)
                values.append(_blend(live, average, keep))
            else:
                values.append(average)
        return values


def _blend(live: Tensor, average: Tensor, keep: float) -> Tensor:
    """`keep * live + (1 - keep) * average`, computed in float32 or wider and rounded once."""
    wide = torch.promote_types(torch.promote_types(average.dtype, live.dtype), torch.float32)
    mixed = keep * live.to(wide) + (1 - keep) * average.to(wide)
    # Where the two agree, as in a frozen weight, the rounding of the products must not move the value.
    return torch.where(live == average, live, mixed.to(live.dtype))
