"""The averages: one slot for each distinct leaf, found by path and never by position."""

import weakref
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from .._base import arguments, errors
from .._base.errors import name
from .._base.grouping import grouped
from .._tree import leaves
from .._tree.leaves import Spec, category
from .._tree.walk import Walk
from .rules import checked_rules

ADAPT = "If the model was changed on purpose, call ema.adapt(), as each update does with on_change='adapt'."


@dataclass(eq=False)
class Slot:
    """The averages of one leaf, however many paths lead to it."""

    paths: list[str]  # Sorted, so that a tied tensor's first name does not depend on the tree's order.
    rule: str  # What an update does with the leaf: "average", "copy" or "keep". A shared leaf has no slot.
    spec: Spec  # Of the live leaf, when the store was fitted to it.
    tensors: list[Tensor]  # Usually one. `PostHocEMA` keeps several averages of each averaged leaf.

    def exported(self, index: int = 0) -> Tensor:
        """One of the tensors, marked with its layout if it is a shard."""
        tensor = self.tensors[index].detach()
        return self.spec.sharding.wrap(tensor) if self.spec.sharding else tensor

    def takes_shape(self, shape: tuple[int, ...]) -> bool:
        """Whether the leaf may have this shape. One that is only copied may change its shape freely."""
        return shape == self.spec.shape or self.rule == "copy"


# A slot, which of its tensors is meant, and the values that this is to get.
Write = tuple[Slot, int, Tensor]


@dataclass(eq=False, frozen=True)
class Store:
    """The averages of one tree, and the options that shape them. Each path of the tree is in one slot, or is shared.

    Its structure never changes. `fitting.fitted` gives a new store for a changed tree, so a refusal or an interrupt
    leaves the old one whole.
    """

    # The user's options.
    rules: dict[str, str]
    trainable_only: bool = False
    dtype: torch.dtype | None = None
    device: torch.device | None = None
    copies: int = 1  # How many averages are kept of each averaged leaf.

    # The tree that it was fitted to.
    slots: list[Slot] = field(default_factory=list)
    shared: set[str] = field(default_factory=set)  # The paths at which the averaged model uses the live leaf.
    frozen: set[str] = field(default_factory=set)  # The paths that `trainable_only` leaves without an average.
    thawed: set[str] = field(default_factory=set)  # The paths that it left out earlier, and that have one now.
    numbers: set[str] = field(default_factory=set)  # The paths of Python numbers, which are not leaves.
    modules: dict[str, "weakref.ref[nn.Module]"] = field(default_factory=dict)  # By prefix.

    @cached_property
    def by_path(self) -> dict[str, Slot]:
        """The slot of each stored path."""
        return {path: slot for slot in self.slots for path in slot.paths}

    def difference(self, walk: Walk, optional: Iterable[str] = ()) -> str:
        """How a tree's paths differ from the store's, for a message. Empty if it lacks only `optional` ones, if any."""
        # A number may turn into an array and back, as the step of a Flax state does at its first compiled update.
        arrays = walk.leaves.keys() - self.numbers
        counters = (path for path in walk.numbers if path in self.by_path and self.by_path[path].rule == "copy")
        return errors.difference([*arrays, *counters, *optional], [*self.by_path, *self.shared])

    def check(self, walk: Walk, what: str = "The tree", optional: Iterable[str] = (), remedy: str = ADAPT) -> None:
        """Raise unless a tree has the paths, shapes and kinds of dtype of the averages.

        The tree may lack the `optional` paths. An error calls it `what`, and ends with the `remedy`.
        """
        if difference := self.difference(walk, optional):
            raise ValueError(f"{what} does not match the average: it {difference}. {remedy}")
        for path, slot in self.by_path.items():
            if path not in walk.leaves:
                continue
            spec = leaves.describe(path, walk.leaves[path])
            check_sharding(path, spec, slot)
            if not slot.takes_shape(spec.shape):
                had = tuple(slot.spec.shape)
                raise ValueError(f"{name(path)} has shape {tuple(spec.shape)}, but its average has {had}. {remedy}")
            if category(spec.dtype) != category(slot.spec.dtype):
                raise TypeError(f"{name(path)} has dtype {spec.dtype}, but it had {slot.spec.dtype}. {remedy}")

    def other_device(self) -> torch.device | None:
        """Where the averages are, if that is not where the live tree is."""
        first = self.slots[0]
        device = first.tensors[0].device
        return device if device != first.spec.device else None

    def refrozen(self, paths: Collection[str]) -> "Store":
        """This store as it was before the leaves at these paths thawed."""
        slots = [slot for slot in self.slots if slot.paths[0] not in paths]
        return replace(self, slots=slots, shared=self.shared.union(paths), frozen=self.frozen.union(paths))

    def _tensor_ids(self) -> set[int]:
        return {id(tensor) for slot in self.slots for tensor in slot.tensors}

    def has_tensors_of(self, other: "Store") -> bool:
        return self._tensor_ids() >= other._tensor_ids()

    @torch.inference_mode(False)
    def apart_from(self, other: "Store") -> "Store":
        """This store with a copy of each tensor that the other has too."""
        common = other._tensor_ids()
        slots = []
        for slot in self.slots:
            tensors = [tensor.clone() if id(tensor) in common else tensor for tensor in slot.tensors]
            slots.append(replace(slot, tensors=tensors))
        return replace(self, slots=slots)

    @torch.inference_mode(False)
    def moved_to(self, device: torch.device) -> "Store":
        """This store with its averages on another device."""
        slots = []
        for slot in self.slots:
            check_device(slot.paths[0], device, slot.tensors[0].dtype)
            slots.append(replace(slot, tensors=[tensor.to(device) for tensor in slot.tensors]))
        return replace(self, slots=slots)


def empty_store(
    rules: Any, trainable_only: Any = False, dtype: Any = None, device: Any = None, copies: int = 1
) -> Store:
    """A store with no slots yet, from the user's arguments."""
    return Store(
        rules=checked_rules(rules),
        trainable_only=arguments.flag("trainable_only", trainable_only),
        dtype=arguments.storage_dtype("dtype", dtype),
        device=_checked_device(device),
        copies=copies,
    )


@torch.inference_mode(False)
def write_values(writes: Iterable[Write]) -> None:
    """Overwrite averages with checked values. A copied leaf takes their shape."""
    for slot, index, value in writes:
        if value.shape != slot.tensors[index].shape:
            slot.tensors = [slot.tensors[0].new_empty(value.shape)]
        leaves.write(slot.paths[0], slot.tensors[index], value)


def group(paths: Iterable[str], key: Callable[[str], Hashable]) -> list[list[str]]:
    """The paths in sorted groups, one for each value of the key, in the order in which those first appear."""
    return list(map(sorted, grouped(paths, key)))


def check_sharding(path: str, spec: Spec, slot: Slot) -> None:
    if spec.sharding != slot.spec.sharding:
        raise ValueError(
            f"{name(path)} is sharded differently from its average. Build the EMAPytree after sharding, and move "
            f"an average between layouts with save() and load(), or with torch.distributed.checkpoint."
        )


def check_device(path: str, device: torch.device, dtype: torch.dtype) -> None:
    if device.type == "mps" and dtype in (torch.float64, torch.complex128):
        raise TypeError(
            f"The average of {name(path)} is {dtype}, which MPS does not have. Pass device='cpu' to keep it on the "
            f"host, or dtype=torch.float32."
        )


def _checked_device(given: Any) -> torch.device | None:
    if given is None:
        return None
    try:
        device = torch.empty(0, device=given).device  # This tries the device, and turns "cuda" into "cuda:0".
    except (RuntimeError, TypeError, AssertionError) as error:
        raise ValueError(f"device={given!r} cannot be used: {error}") from error
    if device.type == "meta":
        raise ValueError("device='meta' cannot hold an average. Choose a real device.")
    return device
