"""The leaves of a tree as places to write the average."""

from collections.abc import Mapping, Sequence
from typing import Any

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


class Targets:
    """What a swap or `copy_to` needs to know of a checked tree. It is valid for as long as the tree's plan is.

    Each list has a distinct leaf's first path, the leaf, and a plain tensor on the memory that it has now.
    """

    def __init__(self, walk: Walk, store: Store) -> None:
        self.walk = walk
        self.stored: list[tuple[str, Any, Tensor]] = []
        self.aliases: dict[str, list[str]] = {}
        self.slots: list[Slot] = []
        self._ties: list[tuple[list[str], Slot, Slot]] = []  # Tied leaves that have more than one average.
        for paths in group(store.by_path, lambda path: leaves.identity(walk.leaves[path])):
            path = paths[0]
            leaf = walk.leaves[path]
            slot = store.by_path[path]
            if not leaves.is_writable(leaf):
                raise TypeError(
                    f"{name(path)} is immutable or read-only, so the average cannot be written into it. Use "
                    f"ema.ema_pytree, which is the averaged tree."
                )
            self.stored.append((path, leaf, plain(leaves.as_tensor(path, leaf))))
            self.slots.append(slot)
            self.aliases[path] = paths
            self._ties += [(paths, slot, store.by_path[p]) for p in paths if store.by_path[p] is not slot]
        watched = [
            path for path in store.shared if can_protect(walk.leaves[path]) or leaves.is_inspectable(walk.leaves[path])
        ]
        shared = group(watched, lambda path: id(walk.leaves[path]))
        self.aliases.update((paths[0], paths) for paths in shared)
        self.shared = [(path, walk.leaves[path], plain(walk.leaves[path])) for path, *_ in shared]
        self.non_persistent = [(p, b, plain(b)) for p, b in walk.non_persistent.items() if leaves.is_inspectable(b)]
        self.resizable = {path for (path, _, _), slot in zip(self.stored, self.slots) if slot.rule == "copy"}
        self.reacting = modes.reacting(walk)
        self.adapters = modes.merged_flags(walk)
        walk.entries  # noqa: B018  Recorded now, so that a swap can put leaves back.
        self.gathering = walk.gathering()
        self._tensors = [tensor for _, _, tensor in self.stored]
        self._averages = [slot.tensors[0] for slot in self.slots]
        # Whether whole lists can be handed to torch, with no look at each leaf.
        self._is_simple = all(
            leaves.is_viewable(leaf) and not memory.repeats_itself(tensor) and tensor.shape == average.shape
            for (_, leaf, tensor), average in zip(self.stored, self._averages)
        )
        self._on_one_device = all(a.device == b.device for a, b in zip(self._tensors, self._averages))

    def check_ties(self) -> None:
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
        try:
            if self._is_simple:
                with torch_private.inference_mode(True):
                    copies.copy_all(self._tensors, values)
            else:
                for (path, leaf, _), value in zip(self.stored, values):
                    leaves.assign(path, leaf, value)
        finally:
            torch.clear_autocast_cache()  # Its casts of the old weights would hide the new ones.

    def write_average(self) -> None:
        self.write(self._averages)

    def write_for_good(self, keep: float, shared: Mapping[str, Tensor]) -> None:
        """Write `keep * live + (1 - keep) * average`, and give shared leaves these values."""
        self.check_ties()
        self.prepare_to_write()
        now = modes.Modes(self.walk, self.reacting)
        now.to_training()
        values = self._blended(keep)  # All are computed before any is written, since leaves may overlap.

        def write() -> None:
            if keep < 1 and now.any_in_eval:  # A layer may have rebound its weights.
                for (path, leaf, _), value in zip(self.stored, values):
                    leaves.assign(path, leaf, value)
            elif keep < 1:
                self.write(values)
            for path, value in shared.items():
                if leaves.identity(self.walk.leaves[path]) != leaves.identity(value):
                    leaves.write(path, self.walk.leaves[path], value)
            now.restore()

        despite_interrupts(write)

    def _blended(self, keep: float) -> list[Tensor]:
        values = []
        for (path, leaf, _), slot, value in zip(self.stored, self.slots, self._averages):
            if keep and slot.rule == "average":
                live = leaves.as_tensor(path, leaf).detach().to(value.device)
                wide = torch.promote_types(torch.promote_types(value.dtype, live.dtype), torch.float32)
                mixed = keep * live.to(wide) + (1 - keep) * value.to(wide)
                value = torch.where(live == value, live, mixed.to(live.dtype))
            values.append(value)
        return values
