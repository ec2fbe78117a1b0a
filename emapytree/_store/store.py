"""The accumulators: one per distinct leaf, matched to the live tree by path."""

import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from .._base import arguments, errors, memory
from .._base.errors import name
from .._tree import leaves
from .._tree.leaves import Spec, category
from .._tree.walk import Walk
from . import defaults
from .homes import Homes
from .rules import Matcher, check_all_match, checked_rules

ADAPT = "If the model was changed on purpose, call ema.adapt(), as each update does with on_change='adapt'."


@dataclass(eq=False)
class Slot:
    """The averages of one leaf, however many paths lead to it."""

    paths: list[str]  # Sorted, so that a tied tensor's first name does not depend on the tree's order.
    rule: str
    spec: Spec  # Of the live leaf, when last seen.
    tensors: list[Tensor]  # One for each average that is kept of the leaf.

    def exported(self, index: int = 0) -> Tensor:
        """One of the tensors as files want it: contiguous, and a DTensor if it is a shard."""
        tensor = self.tensors[index].detach().contiguous()
        return self.spec.sharding.wrap(tensor) if self.spec.sharding else tensor


def group(paths: Iterable[str], key: Callable[[str], Hashable]) -> list[list[str]]:
    groups: dict[Hashable, list[str]] = {}
    for path in paths:
        groups.setdefault(key(path), []).append(path)
    return [sorted(tied) for tied in groups.values()]


class Store:
    """The averages, in memory that the library allocates.

    Each path of the live tree is in exactly one slot, or is shared. A method that raises has changed no value.
    """

    # Contiguous copies that `state_dict()` gave out in place of averages, which a load may fill in place.
    copies_handed_out: Sequence[tuple[Tensor, Tensor]] = ()
    _homes = Homes()  # As of the last tree that it followed.

    def __init__(
        self, *, rules: Any = None, trainable_only: bool = False, dtype: Any = None, device: Any = None, copies: int = 1
    ) -> None:
        self.dtype = arguments.storage_dtype("dtype", dtype)
        try:
            self.device = None if device is None else torch.empty(0, device=device).device
        except (RuntimeError, TypeError, AssertionError) as error:
            raise ValueError(f"device={device!r} cannot be used: {error}") from error
        if self.device is not None and self.device.type == "meta":
            raise ValueError("device='meta' cannot hold an average. Choose a real device.")
        self.rules = checked_rules(rules)
        self.trainable_only = arguments.flag("trainable_only", trainable_only)
        self.copies = copies
        self.slots: list[Slot] = []
        self.shared: set[str] = set()
        self.frozen: set[str] = set()  # The shared paths that `trainable_only` chose.

    @cached_property
    def by_path(self) -> dict[str, Slot]:
        return _by_path(self.slots)

    def _set_slots(self, slots: list[Slot], **others: Any) -> None:
        vars(self).update(slots=slots, by_path=_by_path(slots), **others)

    def start(self, walk: Walk) -> None:
        """Give each leaf of the live tree its rule, and its average its present value."""
        if walk.leaves:
            check_all_match(self.rules, walk.leaves)
        self.adapt(walk)

    @torch.inference_mode(False)
    def adapt(self, walk: Walk) -> None:
        """Take this tree's paths and shapes. What was averaged so far is kept wherever it still has a place."""
        slots, shared, frozen = self._assign_rules(walk)
        moves = self._homes.earlier_paths(walk)
        for slot in slots:
            slot.tensors = self._starting_values(slot, walk, self._predecessor(slot.paths, walk, moves))
        self._set_slots(slots, shared=shared, frozen=frozen, _homes=Homes(walk))

    def changes(self, walk: Walk) -> tuple[list[str], list[str]]:
        """The paths that `adapt` would start from live values, and the averages that it would lose or cut."""
        moves, started, kept = self._homes.earlier_paths(walk), [], set()
        for path, leaf in walk.leaves.items():
            old, shape = self._predecessor([path], walk, moves), getattr(leaf, "shape", ())
            if old and old.spec.sharding:  # Its spec is the shard's.
                shape = old.spec.shape
            if old and len(shape) == len(old.spec.shape) and all(map(operator.ge, shape, old.spec.shape)):
                kept.add(old)
            if old is None or shape != old.spec.shape:
                started.append(path)
        return started, [slot.paths[0] for slot in self.slots if slot.rule == "average" and slot not in kept]

    def _assign_rules(self, walk: Walk) -> tuple[list[Slot], set[str], set[str]]:
        if not walk.leaves:
            raise ValueError(
                f"The tree, a {type(walk.tree).__name__}, holds no arrays. Pass a module or a container of "
                f"tensors. Python numbers are not averaged: wrap them in torch.tensor()."
            )
        matcher, copied = Matcher(self.rules), defaults.copied_paths(walk)
        moves = self._homes.earlier_paths(walk)
        slots, shared, frozen = [], set(), set()
        for paths in group(walk.leaves, lambda path: leaves.identity(walk.leaves[path])):
            path, leaf, rule = paths[0], walk.leaves[paths[0]], matcher.choose(paths)
            is_frozen = self.trainable_only and isinstance(leaf, nn.Parameter) and not leaf.requires_grad
            if not rule and is_frozen and self._predecessor(paths, walk, moves) is None:
                rule = "share"
                frozen.update(paths)
            if rule == "share":
                shared.update(paths)
                continue
            spec = leaves.describe(path, leaf)
            exact = defaults.is_exact(leaf, spec.dtype)
            if exact and rule == "average":
                held = "packed bits" if spec.dtype.is_floating_point else f"dtype {spec.dtype}"
                raise ValueError(
                    f"{name(path)} has {held}, which cannot be averaged. Put a 'copy' rule for it first in rules."
                )
            slots.append(
                Slot(paths, rule or ("copy" if exact or not copied.isdisjoint(paths) else "average"), spec, [])
            )
        if not slots:
            raise ValueError("Every leaf is shared, so nothing is averaged. Check rules and trainable_only.")
        return slots, shared, frozen

    def _predecessor(self, paths: list[str], walk: Walk, moves: dict[str, str | None]) -> Slot | None:
        """The slot that has averaged this leaf so far: under one of its paths, or before a move or pruning."""
        for path in paths if self.slots else ():
            if (was := moves.get(path, path)) is None:
                continue
            before_pruning = was.removesuffix("_orig") if defaults.pruned_name(path, walk.leaves) else None
            while_pruned = f"{was}_orig" if defaults.pruned_name(f"{was}_orig", self.by_path) else None
            for earlier in (was, before_pruning, while_pruned):
                if earlier is not None and earlier in self.by_path:
                    return self.by_path[earlier]
        return None

    def _starting_values(self, slot: Slot, walk: Walk, old: Slot | None) -> list[Tensor]:
        path = slot.paths[0]
        if old and slot.spec.sharding != old.spec.sharding:
            raise _sharded_differently(path)
        if old and (old.rule, category(old.spec.dtype)) != (slot.rule, category(slot.spec.dtype)):
            old = None
        if old and old.paths == slot.paths and old.spec.shape == slot.spec.shape:
            slot.spec = old.spec  # So that `follow` sees a move or a cast.
            return old.tensors
        live = leaves.as_tensor(path, walk.leaves[path]).detach()
        dtype = self._storage_dtype(slot.rule, live.dtype, old.tensors[0].dtype if old else None)
        device = self.device or live.device
        _check_device_holds(path, device, dtype)
        if slot.rule == "average":
            tensors = [torch.empty_like(live, dtype=dtype, device=device) for _ in range(self.copies)]
        else:
            tensors = [torch.empty_like(live, device=device)]
        if type(tensors[0]) is not Tensor and not leaves.has_values(path, tensors[0]):
            raise TypeError(f"The average of {name(path)} would have no values. Build it outside FakeTensorMode.")
        for tensor in tensors:
            tensor.copy_(memory.castable(live, tensor))
        if old and len(old.spec.shape) == live.dim():
            overlap = tuple(slice(min(sizes)) for sizes in zip(old.spec.shape, live.shape))
            for tensor, average in zip(tensors, old.tensors):
                tensor[overlap] = average[overlap]
                if f"{path}_orig" in old.paths:  # Pruning was made permanent: its zeros are now in the weight.
                    tensor.masked_fill_((live == 0).to(tensor.device), 0)
        return tensors

    def _storage_dtype(self, rule: str, live: torch.dtype, held: torch.dtype | None = None) -> torch.dtype:
        if rule != "average":
            return live
        wide = {self.dtype} if self.dtype else {live, held}
        if live.is_complex:
            return torch.complex128 if wide & {torch.float64, torch.complex128} else torch.complex64
        return self.dtype or (torch.float64 if torch.float64 in wide else torch.float32)

    def check(
        self, walk: Walk, what: str = "The tree", optional: Iterable[str] = (), remedy: str = ADAPT
    ) -> dict[str, Spec]:
        """The specs of a tree's stored leaves, or an error if they do not match the averages."""
        if mismatch := errors.difference([*walk.leaves, *optional], self.shared.union(self.by_path)):
            raise ValueError(f"{what} does not match the average: it {mismatch}. {remedy}")
        specs = {}
        for path, slot in self.by_path.items():
            new = specs[path] = leaves.describe(path, walk.leaves[path])
            old = slot.spec
            if new.sharding != old.sharding:
                raise _sharded_differently(path)
            if new.shape != old.shape and slot.rule != "copy":
                shapes = f"has shape {tuple(new.shape)}, but its average has {tuple(old.shape)}"
                raise ValueError(f"{name(path)} {shapes}. {remedy}")
            if category(new.dtype) != category(old.dtype):
                raise TypeError(f"{name(path)} has dtype {new.dtype}, but it had {old.dtype}. {remedy}")
        return specs

    def fits(self, walk: Walk) -> bool:
        """Whether a tree has the paths, shapes and kinds of dtype that the averages have."""
        if walk.leaves.keys() != self.shared.union(self.by_path):
            return False
        # A leaf without values has not changed in a way that `adapt` could answer.
        found = ((path, slot, walk.leaves[path]) for path, slot in self.by_path.items())
        specs = ((slot, leaves.describe(path, leaf)) for path, slot, leaf in found if leaves.has_values(path, leaf))
        return all(
            (new.shape == slot.spec.shape or slot.rule == "copy") and category(new.dtype) == category(slot.spec.dtype)
            for slot, new in specs
        )

    def adapted_copy(self, walk: Walk) -> "Store":
        """What `adapt` would make of this store, which stays as it is. Unchanged averages are not copied."""
        other = object.__new__(Store)
        vars(other).update(vars(self))
        other.adapt(walk)
        return other

    @torch.inference_mode(False)
    def follow(self, walk: Walk) -> list[Walk]:
        """Check the live tree, and follow its ties, dtypes, devices and layouts.

        Returns the walks of any other trees that must be watched.
        """
        specs = self.check(walk)
        slots = []
        for slot in self.slots:
            ties = (
                group(slot.paths, lambda path: leaves.identity(walk.leaves[path])) if slot.paths[1:] else [slot.paths]
            )
            slots += [slot, *(replace(slot, paths=p, tensors=[t.clone() for t in slot.tensors]) for p in ties[1:])]
            slot.paths = ties[0]
        self._set_slots(slots, _homes=Homes(walk))
        for slot in slots:
            self._follow_leaf(slot, specs[slot.paths[0]], walk.leaves[slot.paths[0]])
        return []

    def _follow_leaf(self, slot: Slot, spec: Spec, live: Any) -> None:
        held = slot.tensors[0]
        device = spec.device if self.device is None and spec.device != slot.spec.device else held.device
        dtype = self._storage_dtype(slot.rule, spec.dtype, held.dtype)
        if spec.shape != held.shape:  # A copied leaf, such as an observer's range after its first forward.
            values = leaves.as_tensor(slot.paths[0], live).detach()
            vars(slot).update(spec=spec, tensors=[values.to(device, dtype, copy=True)])
            return
        # The fused kernels need both sides laid out alike, after a switch to channels_last too.
        relay = type(live) in leaves.PLAIN and live.stride() != held.stride() and memory.dense_alike([live])
        aliased = type(live) in leaves.PLAIN and held.numel() and memory.start(live) == memory.start(held)
        if aliased:
            errors.warn(
                f"{name(slot.paths[0])} was made to share memory with its average, so training wrote to both. "
                f"They are apart again. To put the average into the model, use copy_to() or swapped()."
            )
        if aliased or relay or device != held.device or dtype != held.dtype:
            _check_device_holds(slot.paths[0], device, dtype)
            layout = live if relay else held
            slot.tensors = [
                torch.empty_strided(spec.shape, layout.stride(), dtype=dtype, device=device).copy_(tensor)
                for tensor in slot.tensors
            ]
        slot.spec = spec

    def options_for_float64(self) -> str:
        """The arguments that would give these averages twice the precision."""
        on_mps = any(slot.tensors[0].is_mps for slot in self.slots)
        return "dtype=torch.float64 and device='cpu' (MPS has no float64)" if on_mps else "dtype=torch.float64"

    def other_device(self) -> torch.device | None:
        """Where the averages are, if that is not where the live tree is."""
        first = self.slots[0]
        return first.tensors[0].device if first.tensors[0].device != first.spec.device else None

    def look_up(self) -> None:
        """Make `Slot.tensors` current without looking at the live tree. They always are, in this class."""

    def take_back_copies(self) -> None:
        for average, copy in self.copies_handed_out:
            leaves.write("", average, copy)

    def write(self, values: Iterable[tuple[Slot, int, Tensor]]) -> None:
        """Overwrite each slot's nth tensor with checked values. A copied leaf takes their shape."""
        for slot, index, value in values:
            if value.shape != slot.tensors[index].shape:
                self._reshape(slot, value.shape)
            leaves.write(slot.paths[0], slot.tensors[index], value)

    @torch.inference_mode(False)
    def _reshape(self, slot: Slot, shape: torch.Size) -> None:
        vars(slot).update(spec=slot.spec._replace(shape=shape), tensors=[slot.tensors[0].new_empty(shape)])

    @torch.inference_mode(False)
    def move(self, device: torch.device) -> None:
        if self.device is None:
            for slot in self.slots:
                _check_device_holds(slot.paths[0], device, slot.tensors[0].dtype)
            for slot in self.slots:
                slot.tensors = [tensor.to(device) for tensor in slot.tensors]


def _by_path(slots: Iterable[Slot]) -> dict[str, Slot]:
    return {path: slot for slot in slots for path in slot.paths}


def _check_device_holds(path: str, device: torch.device, dtype: torch.dtype) -> None:
    if device.type == "mps" and dtype in (torch.float64, torch.complex128):
        raise TypeError(
            f"The average of {name(path)} is {dtype}, which MPS does not have. Pass device='cpu' to keep it on the "
            f"host, or dtype=torch.float32."
        )


def _sharded_differently(path: str) -> ValueError:
    return ValueError(
        f"{name(path)} is sharded differently from its average. Build the EMAPytree after sharding, and move "
        f"an average between layouts with save() and load(), or with torch.distributed.checkpoint."
    )
