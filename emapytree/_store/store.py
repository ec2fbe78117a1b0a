"""The accumulators: one slot for each distinct leaf, matched to the live tree by path.

A store meets a live tree in two ways. `follow` goes along with changes that cost the average nothing, such as a move
to another device, and refuses all others. `adapt` accepts any tree, and keeps what it can of the averages.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._base import arguments, errors, memory
from .._base.errors import name
from .._base.interrupts import despite_interrupts
from .._tree import leaves
from .._tree.leaves import Spec, category
from .._tree.walk import Walk
from . import defaults
from .homes import ModulePositions, Moves
from .rules import Matcher, check_all_match, checked_rules

ADAPT = "If the model was changed on purpose, call ema.adapt(), as each update does with on_change='adapt'."


@dataclass(eq=False)
class Slot:
    """The averages of one leaf, however many paths lead to it."""

    paths: list[str]  # Sorted, so that a tied tensor's first name does not depend on the tree's order.
    rule: str  # What an update does with the leaf: "average", "copy" or "keep". A shared leaf has no slot.
    spec: Spec  # Of the live leaf, when it was last seen.
    tensors: list[Tensor]  # Usually one. `PostHocEMA` keeps several averages of each averaged leaf.

    def exported(self, index: int = 0) -> Tensor:
        """One of the tensors as files want it: contiguous, and marked with its layout if it is a shard."""
        tensor = self.tensors[index].detach().contiguous()
        return self.spec.sharding.wrap(tensor) if self.spec.sharding else tensor

    def takes_shape(self, shape: tuple[int, ...]) -> bool:
        """Whether the leaf may have this shape. One that is only copied may change its shape freely."""
        return shape == self.spec.shape or self.rule == "copy"

    def hold(self, spec: Spec, tensors: list[Tensor]) -> None:
        """Replace the spec and the tensors together, so that an interrupt cannot leave them with different shapes."""

        def assign() -> None:
            self.spec = spec
            self.tensors = tensors

        despite_interrupts(assign)


class Changes(NamedTuple):
    """What it would cost to adapt a store to a tree."""

    started: list[str]  # The paths that would start from their live values, wholly or in part.
    lost: list[str]  # The paths of the averages that would be dropped or cut.


class Store:
    """The averages, in memory that the library allocates.

    Each path of the live tree is in exactly one slot, or is shared. A method that raises has changed no value.

    Attributes:
        slots: The stored leaves.
        shared: The paths that have no slot, because the averaged model uses the live leaf there.
        frozen: Those of the shared paths that `trainable_only` chose.
        copies: How many averages are kept of each averaged leaf.
        copies_handed_out: Each average of which `state_dict()` gave out a contiguous copy, with that copy.
    """

    # These two have defaults on the class, because the pickles of earlier releases lack them.
    copies_handed_out: Sequence[tuple[Tensor, Tensor]] = ()
    _module_positions = ModulePositions()  # As of the last tree that the store followed.

    def __init__(
        self, *, rules: Any = None, trainable_only: bool = False, dtype: Any = None, device: Any = None, copies: int = 1
    ) -> None:
        self.dtype = arguments.storage_dtype("dtype", dtype)
        self.device = _checked_device(device)
        self.rules = checked_rules(rules)
        self.trainable_only = arguments.flag("trainable_only", trainable_only)
        self.copies = copies
        self.slots: list[Slot] = []
        self.shared: set[str] = set()
        self.frozen: set[str] = set()

    @cached_property
    def by_path(self) -> dict[str, Slot]:
        """The slot of each stored path."""
        return _by_path(self.slots)

    def start(self, walk: Walk) -> None:
        """Give each leaf of the live tree its rule, and its average its present value."""
        if walk.leaves:  # An empty tree gets a better error from `adapt`.
            check_all_match(self.rules, walk.leaves)
        self.adapt(walk)

    def _commit(self, slots: list[Slot], shared: set[str], frozen: set[str], positions: ModulePositions) -> None:
        """Replace all that describes the tree together, so that an interrupt cannot leave a mix of old and new."""
        by_path = _by_path(slots)

        def assign() -> None:
            self.slots = slots
            self.by_path = by_path
            self.shared = shared
            self.frozen = frozen
            self._module_positions = positions

        despite_interrupts(assign)

    # Following the live tree. This happens whenever a plan is made.

    @torch.inference_mode(False)
    def follow(self, walk: Walk) -> list[Walk]:
        """Check the live tree, and follow its ties, dtypes, devices and strides.

        Returns the walks of any other trees that a plan must watch. Only a supplied store has one.
        """
        specs = self.check(walk)
        slots = []
        for slot in self.slots:
            slots += _split_if_untied(slot, walk)
        self._commit(slots, self.shared, self.frozen, ModulePositions(walk))
        for slot in slots:
            path = slot.paths[0]
            self._follow_leaf(slot, specs[path], walk.leaves[path])
        return []

    def check(
        self, walk: Walk, what: str = "The tree", optional: Iterable[str] = (), remedy: str = ADAPT
    ) -> dict[str, Spec]:
        """The specs of a tree's stored leaves, or an error if they do not match the averages.

        The tree may lack the `optional` paths. An error calls it `what`, and ends with the `remedy`.
        """
        if mismatch := errors.difference([*walk.leaves, *optional], self._all_paths()):
            raise ValueError(f"{what} does not match the average: it {mismatch}. {remedy}")
        specs = {}
        for path, slot in self.by_path.items():
            spec = leaves.describe(path, walk.leaves[path])
            if spec.sharding != slot.spec.sharding:
                raise _sharded_differently(path)
            if not slot.takes_shape(spec.shape):
                raise ValueError(
                    f"{name(path)} has shape {tuple(spec.shape)}, but its average has {tuple(slot.spec.shape)}. "
                    f"{remedy}"
                )
            if category(spec.dtype) != category(slot.spec.dtype):
                raise TypeError(f"{name(path)} has dtype {spec.dtype}, but it had {slot.spec.dtype}. {remedy}")
            specs[path] = spec
        return specs

    def fits(self, walk: Walk) -> bool:
        """Whether a tree has the paths, shapes and kinds of dtype that the averages have, and so needs no `adapt`."""
        if walk.leaves.keys() != self._all_paths():
            return False
        for path, slot in self.by_path.items():
            leaf = walk.leaves[path]
            if not leaves.has_values(path, leaf):
                continue  # `adapt` could not help with such a leaf, and `check` will say what is wrong with it.
            spec = leaves.describe(path, leaf)
            if not slot.takes_shape(spec.shape) or category(spec.dtype) != category(slot.spec.dtype):
                return False
        return True

    def _all_paths(self) -> set[str]:
        return self.shared.union(self.by_path)

    def _follow_leaf(self, slot: Slot, spec: Spec, live: Any) -> None:
        """Give a slot's tensors the device, dtype and strides that suit the live leaf as it is now."""
        path = slot.paths[0]
        average = slot.tensors[0]
        moves_with_leaf = self.device is None and spec.device != slot.spec.device
        device = spec.device if moves_with_leaf else average.device
        dtype = self._storage_dtype(slot.rule, spec.dtype, average.dtype)

        if spec.shape != average.shape:  # This is a copied leaf, such as an observer's range after its first forward.
            values = leaves.as_tensor(path, live).detach()
            slot.hold(spec, [values.to(device, dtype, copy=True)])
            return

        is_aliased = _starts_in_the_same_memory(live, average)
        if is_aliased:
            errors.warn(
                f"{name(path)} was made to share memory with its average, so training wrote to both. "
                f"They are apart again. To put the average into the model, use copy_to() or swapped()."
            )
        strides = _strides_to_match(live, average)
        is_stored_well = (device, dtype, strides) == (average.device, average.dtype, average.stride())
        if is_aliased or not is_stored_well:
            _check_device_holds(path, device, dtype)
            slot.tensors = [
                torch.empty_strided(spec.shape, strides, dtype=dtype, device=device).copy_(tensor)
                for tensor in slot.tensors
            ]
        slot.spec = spec

    def _storage_dtype(self, rule: str, live: torch.dtype, held: torch.dtype | None = None) -> torch.dtype:
        """The dtype in which to keep a leaf of the dtype `live`, whose average has had the dtype `held` so far.

        Unless the user chose one, an average has at least single precision, and never loses double precision.
        """
        if rule != "average":
            return live
        if live.is_complex:
            deciding = {self.dtype} if self.dtype else {live, held}
            is_double = torch.float64 in deciding or torch.complex128 in deciding
            return torch.complex128 if is_double else torch.complex64
        if self.dtype:
            return self.dtype
        return torch.float64 if torch.float64 in (live, held) else torch.float32

    # Adapting to a tree with other paths or shapes. A new store does this too, from no slots at all.

    @torch.inference_mode(False)
    def adapt(self, walk: Walk) -> None:
        """Take this tree's paths and shapes. What was averaged so far is kept wherever it still has a place."""
        slots, shared, frozen = self._assign_rules(walk)
        moves = self._module_positions.moves(walk)
        for slot in slots:
            self._fill(slot, walk, self._predecessor(slot.paths, walk, moves))
        self._commit(slots, shared, frozen, ModulePositions(walk))

    def adapted_copy(self, walk: Walk) -> "Store":
        """What `adapt` would make of this store, which stays as it is. Unchanged averages are not copied."""
        other = Store(
            rules=self.rules,
            trainable_only=self.trainable_only,
            dtype=self.dtype,
            device=self.device,
            copies=self.copies,
        )
        other._commit(self.slots, self.shared, self.frozen, self._module_positions)
        other.adapt(walk)
        return other

    def changes(self, walk: Walk) -> Changes:
        """What `adapt` would start from live values, and what it would lose."""
        moves = self._module_positions.moves(walk)
        started = []
        kept_whole = set()
        for path, leaf in walk.leaves.items():
            old = self._predecessor([path], walk, moves)
            if old is None:
                started.append(path)
                continue
            # A sharded leaf shows its full shape, where its spec has the shard's. `adapt` never reshapes one.
            shape = old.spec.shape if old.spec.sharding else getattr(leaf, "shape", ())
            if shape != old.spec.shape:
                started.append(path)
            if _fits_inside(old.spec.shape, shape):
                kept_whole.add(old)
        lost = [slot.paths[0] for slot in self.slots if slot.rule == "average" and slot not in kept_whole]
        return Changes(started, lost)

    def _assign_rules(self, walk: Walk) -> tuple[list[Slot], set[str], set[str]]:
        """The slots that this tree needs, still without tensors, and its shared and its frozen paths."""
        if not walk.leaves:
            raise ValueError(
                f"The tree, a {type(walk.tree).__name__}, holds no arrays. Pass a module or a container of "
                f"tensors. Python numbers are not averaged: wrap them in torch.tensor()."
            )
        matcher = Matcher(self.rules)
        copied = defaults.copied_paths(walk)
        moves = self._module_positions.moves(walk)
        slots = []
        shared: set[str] = set()
        frozen: set[str] = set()
        for paths in _ties(walk.leaves, walk):
            leaf = walk.leaves[paths[0]]
            rule = matcher.choose(paths)
            is_left_out = self.trainable_only and rule is None and _is_frozen_parameter(leaf)
            # A parameter that was frozen during the run keeps the average that it has.
            if is_left_out and self._predecessor(paths, walk, moves) is None:
                frozen.update(paths)
                rule = "share"
            if rule == "share":
                shared.update(paths)
            else:
                slots.append(_empty_slot(paths, leaf, rule, copied))
        if not slots:
            raise ValueError("Every leaf is shared, so nothing is averaged. Check rules and trainable_only.")
        return slots, shared, frozen

    def _predecessor(self, paths: list[str], walk: Walk, moves: Moves) -> Slot | None:
        """The slot that has averaged this leaf so far: under one of its paths, or before a move or pruning."""
        if not self.slots:
            return None
        for path in paths:
            earlier = moves.get(path, path)
            if earlier is None:
                continue
            # torch's pruning renames "weight" to "weight_orig", and making it permanent renames it back.
            candidates = [earlier]
            if defaults.is_pruned(path, walk.leaves):
                candidates.append(earlier.removesuffix("_orig"))
            if defaults.is_pruned(f"{earlier}_orig", self.by_path):
                candidates.append(f"{earlier}_orig")
            for candidate in candidates:
                if candidate in self.by_path:
                    return self.by_path[candidate]
        return None

    def _fill(self, slot: Slot, walk: Walk, old: Slot | None) -> None:
        """Give a new slot its tensors: the old slot's averages as far as they reach, and live values elsewhere."""
        path = slot.paths[0]
        if old and slot.spec.sharding != old.spec.sharding:
            raise _sharded_differently(path)
        if old and (old.rule != slot.rule or category(old.spec.dtype) != category(slot.spec.dtype)):
            old = None
        if old and old.paths == slot.paths and old.spec.shape == slot.spec.shape:
            slot.spec = old.spec  # With the old spec, the next `follow` sees whether the leaf was moved or cast.
            slot.tensors = old.tensors
            return

        live = leaves.as_tensor(path, walk.leaves[path]).detach()
        held_dtype = old.tensors[0].dtype if old else None
        dtype = self._storage_dtype(slot.rule, live.dtype, held_dtype)
        count = self.copies if slot.rule == "average" else 1
        slot.tensors = [_copy_of(path, live, dtype, self.device or live.device) for _ in range(count)]
        if old and len(old.spec.shape) == live.dim():
            _carry_over(old, slot, live)

    # Writing values that come from elsewhere, such as a checkpoint.

    def write(self, values: Iterable[tuple[Slot, int, Tensor]]) -> None:
        """Overwrite each slot's nth tensor with checked values. A copied leaf takes their shape."""
        for slot, index, value in values:
            if value.shape != slot.tensors[index].shape:
                self._reshape(slot, value.shape)
            leaves.write(slot.paths[0], slot.tensors[index], value)

    @torch.inference_mode(False)
    def _reshape(self, slot: Slot, shape: torch.Size) -> None:
        slot.hold(slot.spec._replace(shape=shape), [slot.tensors[0].new_empty(shape)])

    def take_back_copies(self) -> None:
        """After a load into the tensors of `state_dict()`, write those that were copies into their averages."""
        for average, copy in self.copies_handed_out:
            leaves.write("", average, copy)

    # Where the averages are.

    def look_up(self) -> None:
        """Make `Slot.tensors` current without looking at the live tree. Only a supplied store's can be stale."""

    @torch.inference_mode(False)
    def move(self, device: torch.device) -> None:
        """Move the averages, as `ema.to(device)` asks. They stay if the user chose a device for them."""
        if self.device is not None:
            return
        for slot in self.slots:
            _check_device_holds(slot.paths[0], device, slot.tensors[0].dtype)
        for slot in self.slots:
            slot.tensors = [tensor.to(device) for tensor in slot.tensors]

    def other_device(self) -> torch.device | None:
        """Where the averages are, if that is not where the live tree is."""
        first = self.slots[0]
        device = first.tensors[0].device
        return device if device != first.spec.device else None

    def options_for_float64(self) -> str:
        """The arguments that would give these averages twice the precision, for a warning."""
        if any(slot.tensors[0].is_mps for slot in self.slots):
            return "dtype=torch.float64 and device='cpu' (MPS has no float64)"
        return "dtype=torch.float64"


# Tied leaves: several paths that lead to the same memory.


def group(paths: Iterable[str], key: Callable[[str], Hashable]) -> list[list[str]]:
    """The paths in sorted groups, one for each value of the key, in the order in which those first appear."""
    groups: dict[Hashable, list[str]] = {}
    for path in paths:
        groups.setdefault(key(path), []).append(path)
    return [sorted(tied) for tied in groups.values()]


def _ties(paths: Iterable[str], walk: Walk) -> list[list[str]]:
    return group(paths, lambda path: leaves.identity(walk.leaves[path]))


def _split_if_untied(slot: Slot, walk: Walk) -> list[Slot]:
    """The slot, and a copy of it for each group of its paths that no longer leads to the same leaf as the first."""
    if len(slot.paths) == 1:
        return [slot]
    still_tied, *untied = _ties(slot.paths, walk)
    slots = [slot]
    for paths in untied:
        slots.append(replace(slot, paths=paths, tensors=[tensor.clone() for tensor in slot.tensors]))
    slot.paths = still_tied
    return slots


def _by_path(slots: Iterable[Slot]) -> dict[str, Slot]:
    return {path: slot for slot in slots for path in slot.paths}


# Helpers of `follow`.


def _starts_in_the_same_memory(live: Any, average: Tensor) -> bool:
    if type(live) not in leaves.PLAIN or not average.numel():
        return False
    return memory.start(live) == memory.start(average)


def _strides_to_match(live: Any, average: Tensor) -> tuple[int, ...]:
    """The fused kernels need both sides laid out alike, so an average follows a switch to channels_last."""
    has_other_strides = type(live) in leaves.PLAIN and live.stride() != average.stride()
    if has_other_strides and memory.dense_alike([live]):
        return tuple(live.stride())
    return average.stride()


# Helpers of `adapt`.


def _is_frozen_parameter(leaf: Any) -> bool:
    return isinstance(leaf, nn.Parameter) and not leaf.requires_grad


def _fits_inside(inner: tuple[int, ...], outer: tuple[int, ...]) -> bool:
    return len(inner) == len(outer) and all(size <= room for size, room in zip(inner, outer))


def _empty_slot(paths: list[str], leaf: Any, rule: str | None, copied_by_default: set[str]) -> Slot:
    """A slot without tensors, with the user's rule for the leaf or else the default one."""
    spec = leaves.describe(paths[0], leaf)
    is_exact = defaults.is_exact(leaf, spec.dtype)
    if is_exact and rule == "average":
        held = "packed bits" if spec.dtype.is_floating_point else f"dtype {spec.dtype}"
        raise ValueError(
            f"{name(paths[0])} has {held}, which cannot be averaged. Put a 'copy' rule for it first in rules."
        )
    if rule is None:
        is_copied = is_exact or not copied_by_default.isdisjoint(paths)
        rule = "copy" if is_copied else "average"
    return Slot(paths, rule, spec, tensors=[])


def _copy_of(path: str, live: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    _check_device_holds(path, device, dtype)
    tensor = torch.empty_like(live, dtype=dtype, device=device)
    if type(tensor) is not Tensor and not leaves.has_values(path, tensor):
        raise TypeError(f"The average of {name(path)} would have no values. Build it outside FakeTensorMode.")
    return tensor.copy_(memory.castable(live, tensor))


def _carry_over(old: Slot, new: Slot, live: Tensor) -> None:
    """Copy the old averages into the corner that both shapes have, such as the old rows of a grown embedding."""
    corner = tuple(slice(min(sizes)) for sizes in zip(old.spec.shape, live.shape))
    pruning_was_made_permanent = f"{new.paths[0]}_orig" in old.paths
    for tensor, average in zip(new.tensors, old.tensors):
        tensor[corner] = average[corner]
        if pruning_was_made_permanent:  # The mask is gone, and its zeros are now in the weight itself.
            tensor.masked_fill_((live == 0).to(tensor.device), 0)


# Refusals.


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
