"""`fitted`: the store for a tree. Starting, thawing, adapting and following a cast or a move are this one function."""

import weakref
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from .._base import errors, memory
from .._base.errors import name
from .._base.grouping import grouped
from .._tree import leaves
from .._tree.leaves import category
from .._tree.walk import Walk
from . import defaults, moves
from .rules import Matcher, check_all_match
from .store import Slot, Store, check_device, check_sharding, group


@torch.inference_mode(False)
def fitted(store: Store, walk: Walk, homes: Mapping[str, Tensor] | None = None, thaw: Collection[str] = ()) -> Store:
    """A store for this tree, which takes over the tensors that still serve. New leaves start from their live values.

    Args:
        store: The store so far. It stays as it is.
        walk: A walk of the live tree.
        homes: By path, the user's own tensors, which are to be the averages as they stand.
        thaw: Paths that are to have an average although they are frozen.
    """
    _check_has_leaves(store, walk)
    homes = homes or {}
    earlier = moves.predecessors(store, walk)
    matcher = Matcher(store.rules)
    copied_by_default = defaults.copied_paths(walk)
    slots = []
    shared: set[str] = set()
    frozen: set[str] = set()

    for paths in _tied_paths(walk, earlier, homes):
        path = paths[0]
        leaf = walk.leaves[path]
        old = earlier.get(path)
        rule = matcher.choose(paths)
        # A parameter that is frozen during the run keeps the average that it has.
        has_average = path in thaw or (old is not None and path not in store.frozen)
        if rule is None and store.trainable_only and _is_frozen_parameter(leaf) and not has_average:
            frozen.update(paths)
            rule = "share"
        if rule == "share" and path in homes:
            rule = "copy"  # The user's tree has a tensor of its own here, which only copying keeps current.
        if rule == "share":
            shared.update(paths)
            continue
        slot = _empty_slot(paths, leaf, rule, copied_by_default)
        if old:
            check_sharding(path, slot.spec, old)
        slot.tensors = [homes[path]] if path in homes else _tensors_for(slot, leaf, old, store)
        slots.append(slot)

    if not slots:
        raise ValueError("Every leaf is shared, so nothing is averaged. Check rules and trainable_only.")
    held = [*homes.values(), *(slot.tensors[0] for slot in store.slots)]
    _place_side_by_side(slots, set(map(id, held)))
    return replace(
        store,
        slots=slots,
        shared=shared,
        frozen=frozen,
        thawed=(store.thawed | store.frozen) - frozen,
        numbers=walk.numbers,
        modules={prefix: weakref.ref(module) for prefix, module in walk.modules},
    )


def _check_has_leaves(store: Store, walk: Walk) -> None:
    if not walk.leaves:
        raise ValueError(
            f"The tree, a {type(walk.tree).__name__}, holds no arrays. Pass a module or a container of "
            f"tensors. Python numbers are not averaged: wrap them in torch.tensor()."
        )
    if not store.slots:  # Later on, the layer that a glob names may rightly be removed.
        check_all_match(store.rules, walk.leaves)


def _tied_paths(walk: Walk, earlier: Mapping[str, Slot], homes: Mapping[str, Tensor]) -> list[list[str]]:
    """The paths that lead to the same live memory, in groups. Paths that have separate averages stay apart."""

    def live_and_average(path: str) -> tuple[Any, Any]:
        average = leaves.identity(homes[path]) if path in homes else earlier.get(path)
        return leaves.identity(walk.leaves[path]), average

    return group(walk.leaves, live_and_average)


def _is_frozen_parameter(leaf: Any) -> bool:
    return isinstance(leaf, nn.Parameter) and not leaf.requires_grad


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


def _place_side_by_side(slots: list[Slot], held: set[int]) -> None:
    """Lay the new small averages out as _kernels/joined.py wants them. The `held` tensors stay where they are."""
    small = [slot for slot in slots if id(slot.tensors[0]) not in held and memory.is_small(slot.tensors[0])]
    for alike in grouped(small, lambda slot: (slot.rule, slot.spec.dtype, slot.tensors[0].dtype)):
        alike.sort(key=lambda slot: slot.tensors[0].shape[1:])
        columns = [memory.side_by_side(list(column)) for column in zip(*(slot.tensors for slot in alike))]
        for slot, tensors in zip(alike, zip(*columns)):
            slot.tensors = list(tensors)


# The tensors of one slot.


def _tensors_for(slot: Slot, leaf: Any, old: Slot | None, store: Store) -> list[Tensor]:
    """The old slot's tensors if they still serve. Otherwise new ones, with its values as far as those still hold."""
    path = slot.paths[0]
    if old is not None and leaves.is_deleted(leaf):  # JAX's next step has taken it, and the average can still be read.
        return old.tensors
    live = leaves.as_tensor(path, leaf).detach()
    count = store.copies if slot.rule == "average" else 1
    if old is None or old.rule != slot.rule or category(old.spec.dtype) != category(live.dtype):
        dtype = _storage_dtype(slot, store, held=None)
        return [_copy_of(path, live, dtype, store.device or live.device) for _ in range(count)]

    held = old.tensors[0]
    if not memory.is_backed(held):
        raise RuntimeError(f"The average of {name(path)} was freed through an alias. Build a new EMAPytree.")
    dtype = _storage_dtype(slot, store, held.dtype)
    moves_with_leaf = store.device is None and live.device != old.spec.device
    device = live.device if moves_with_leaf else held.device
    is_aliased = held.numel() > 0 and memory.start(held) == memory.start(live)
    if is_aliased:
        errors.warn(
            f"{name(path)} was made to share memory with its average, so training wrote to both. "
            f"They are apart again. To put the average into the model, use copy_to() or swapped()."
        )

    # When tied leaves are parted, only the one with the slot's first path takes its tensors over.
    is_heir = old.paths[0] in slot.paths
    has_same_form = (held.shape, held.dtype, held.device) == (live.shape, dtype, device)
    if is_heir and has_same_form and _is_laid_out_like(live, held) and not is_aliased:
        return old.tensors
    tensors = [_copy_of(path, live, dtype, device) for _ in range(count)]
    _carry_over(old, slot, tensors, live)
    return tensors


def _storage_dtype(slot: Slot, store: Store, held: torch.dtype | None) -> torch.dtype:
    """Unless the user chose one, an average has at least single precision, and never loses double precision."""
    if slot.rule != "average":
        return slot.spec.dtype
    deciding = {store.dtype} if store.dtype else {slot.spec.dtype, held}
    is_double = torch.float64 in deciding or torch.complex128 in deciding
    if slot.spec.dtype.is_complex:
        return torch.complex128 if is_double else torch.complex64
    return store.dtype or (torch.float64 if is_double else torch.float32)


def _is_laid_out_like(live: Tensor, average: Tensor) -> bool:
    """The fused kernels need both sides laid out alike, so an average follows a switch to channels_last."""
    if live.stride() == average.stride() or not memory.dense_alike([live]):
        return True
    return memory.dense_alike([live, average])


def _copy_of(path: str, live: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    check_device(path, device, dtype)
    tensor = torch.empty_like(live, dtype=dtype, device=device)
    if type(tensor) is not Tensor and not leaves.has_values(path, tensor):
        raise TypeError(f"The average of {name(path)} would have no values. Build it outside FakeTensorMode.")
    return tensor.copy_(memory.castable(live, tensor))


def _carry_over(old: Slot, new: Slot, tensors: list[Tensor], live: Tensor) -> None:
    """Copy the old averages into the first corner of the new ones, as into the old rows of a grown embedding.

    A leaf that has shrunk keeps its live values, since nothing tells which of its rows were removed.
    """
    old_shape = old.tensors[0].shape
    if not moves.fits_inside(old_shape, live.shape) or (new.rule == "copy" and old_shape != live.shape):
        return
    corner = tuple(map(slice, old_shape))
    pruning_was_made_permanent = f"{new.paths[0]}_orig" in old.paths
    for tensor, average in zip(tensors, old.tensors):
        tensor[corner] = memory.castable(average, tensor)
        if pruning_was_made_permanent:  # The mask is gone, and its zeros are now in the weight itself.
            tensor.masked_fill_((live == 0).to(tensor.device), 0)
