"""The leaves of a tree as places to write the average."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base import copies, memory, torch_private
from .._base.errors import name, names
from .._base.interrupts import despite_interrupts
from .._guard import Guard
from .._store.defaults import is_pruned
from .._store.store import Slot, Store, group
from .._tree import leaves, sharding
from .._tree.walk import Walk, owner_prefix
from . import modes, quirks


class Destination(NamedTuple):
    """One distinct leaf of a tree."""

    paths: list[str]
    leaf: Any
    tensor: Tensor  # A plain tensor on the memory that the leaf had when the tree was checked.


class Destinations:
    """What a swap or `copy_to` needs to know of a checked tree. It is valid for as long as the tree's plan is.

    Attributes:
        stored: The leaves that have an average.
        slots: The slot of each of those.
        shared: The other leaves, as far as they are ordinary tensors.
    """

    def __init__(self, walk: Walk, store: Store) -> None:
        self.walk = walk
        self.stored: list[Destination] = []
        self.slots: list[Slot] = []
        self._store = store
        for paths in group(store.by_path, lambda path: leaves.identity(walk.leaves[path])):
            leaf = walk.leaves[paths[0]]
            if not leaves.is_writable(leaf):
                raise TypeError(
                    f"{name(paths[0])} is immutable or read-only, so the average cannot be written into it. Use "
                    f"ema.ema_pytree, which is the averaged tree."
                )
            self.stored.append(Destination(paths, leaf, memory.plain(leaves.as_tensor(paths[0], leaf))))
            self.slots.append(store.by_path[paths[0]])

        self.shared: list[Destination] = []
        for paths in group(store.shared, lambda path: id(walk.leaves[path])):
            leaf = walk.leaves[paths[0]]
            if leaves.is_inspectable(sharding.local(leaf)) and not leaf.is_meta:
                self.shared.append(Destination(paths, leaf, memory.plain(sharding.local(leaf))))

        self.guard = Guard(walk)
        self.reacting = modes.reacting(walk)
        self._gathering = walk.gathering()
        self._tied = [destination for destination in self.stored if len(destination.paths) > 1]
        self._tensors = [destination.tensor for destination in self.stored]
        self.averages = [slot.tensors[0] for slot in self.slots]
        # Whether whole lists can be handed to torch, with no look at each leaf.
        self._is_simple = all(map(_takes_plain_copy, self.stored, self.averages))

    @cached_property
    def self_altered(self) -> set[str]:
        """The shared paths that the model's own layers may write."""
        shared = self._store.shared
        return (modes.self_altered_paths(self.walk) & shared) | modes.statistics_among(shared, self.walk)

    @cached_property
    def pruned(self) -> list[tuple[Any, str]]:
        """Each module with the name of a weight that torch's pruning computes at every forward."""
        modules = dict(self.walk.modules)
        found = [path for path in self.walk.leaves if is_pruned(path, self.walk.leaves)]
        owned = [(modules.get(owner_prefix(path)), path.rpartition(".")[2].removesuffix("_orig")) for path in found]
        return [(module, key) for module, key in owned if module is not None and key in vars(module)]

    @cached_property
    def mergeable(self) -> dict[str, Any]:
        return modes.mergeable(self.walk)

    @cached_property
    def irreversible(self) -> list[tuple[Any, str]]:
        """Each module with the name of a method that adds or removes layers, which a swap could not undo."""
        modules = (module for _, module in self.walk.modules)
        return [
            (each, method) for each in modules for method in quirks.unload_methods(each) + quirks.fuse_methods(each)
        ]

    def check_ties(self) -> None:
        """Raise if one leaf would have to hold two different averages."""
        for paths, _, _ in self._tied:
            first, *others = {self._store.by_path[path].tensors[0] for path in paths}
            if not all(torch.equal(first, other) for other in others):
                raise ValueError(
                    f"{names(paths)} are one tied tensor, but their averages differ. Tie weights before building "
                    f"the EMAPytree, or call reset()."
                )

    def prepare_to_write(self) -> None:
        """Make sure that nothing goes on using the values that the leaves have now."""
        sharding.prepare_to_write(self._gathering, self._tensors)

    @torch.inference_mode(False)
    def copy_values(self) -> list[Tensor]:
        """The stored leaves' values, each on its average's device."""
        tensors = self._tensors
        if not self._is_simple:
            tensors = [memory.plain(leaves.as_tensor(paths[0], leaf)) for paths, leaf, _ in self.stored]
        return [tensor.to(average.device, copy=True) for tensor, average in zip(tensors, self.averages)]

    def write(self, values: Sequence[Tensor]) -> None:
        """Give the tree one value for each stored leaf. A layer may have replaced that leaf on a change of mode."""
        try:
            if self._is_simple and self.guard.holds():
                with torch_private.inference_mode(True):
                    copies.copy_all(self._tensors, values)
                return
            found = self.walk.again().leaves
            for destination, value in zip(self.stored, values):
                leaves.assign(destination.paths[0], found[destination.paths[0]], value)
        finally:
            torch.clear_autocast_cache()  # Its casts of the old weights would hide the new ones.

    def write_for_good(self, keep: float, shared: Mapping[str, Tensor]) -> None:
        """Write `keep * live + (1 - keep) * average`, and give shared leaves these values."""
        self.check_ties()
        self.prepare_to_write()
        with modes.in_training_mode(self.walk, self.reacting):
            found = self.walk.again().leaves
            values = self._blended(found, keep)  # All are computed before any is written, since leaves may overlap.

            def write() -> None:
                if keep < 1:
                    self.write(values)
                for path, value in shared.items():
                    if leaves.identity(found[path]) != leaves.identity(value):
                        leaves.write(path, found[path], value)

            despite_interrupts(write)

    def _blended(self, found: Mapping[str, Any], keep: float) -> list[Tensor]:
        """What each stored leaf gets. One that is copied and not averaged, like a counter, is not blended."""
        values = []
        for (paths, _, _), slot, average in zip(self.stored, self.slots, self.averages):
            if keep and slot.rule == "average":
                live = leaves.as_tensor(paths[0], found[paths[0]]).detach().to(average.device)
                values.append(_blend(live, average, keep))
            else:
                values.append(average)
        return values


def _takes_plain_copy(destination: Destination, average: Tensor) -> bool:
    """Whether a `copy_` into the destination's tensor is all that it takes to write its leaf."""
    if not leaves.is_viewable(destination.leaf) or memory.repeats_itself(destination.tensor):
        return False
    return destination.tensor.shape == average.shape


def _blend(live: Tensor, average: Tensor, keep: float) -> Tensor:
    """`keep * live + (1 - keep) * average`, computed in float32 or wider and rounded once."""
    wide = torch.promote_types(torch.promote_types(average.dtype, live.dtype), torch.float32)
    mixed = keep * live.to(wide) + (1 - keep) * average.to(wide)
    # Where the two agree, as in a frozen weight, the rounding of the products must not move the value.
    return torch.where(live == average, live, mixed.to(live.dtype))
