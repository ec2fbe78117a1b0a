"""Copies of the average: as a flat dict, or as a whole model. Neither needs the live tree to match the store."""

import copy
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._base import memory, torch_private
from .._base.errors import name, names, warn
from .._store import defaults, fitting, moves
from .._store.store import Store
from .._tree import leaves, sharding
from .._tree.walk import Walk
from . import modes, quirks, swap
from .clone import clone
from .destinations import Destinations


@torch.inference_mode(False)
def weights(walk: Walk, store: Store, dtype: torch.dtype | None, gather: bool) -> dict[str, Tensor]:
    """The average and the shared leaves by path. For a module, it is a state dict with the metadata of one."""
    shared = shared_values(walk, store)
    result = {}
    seen_shared = set()
    # The order is the model's. Averages whose leaves have left the model come last.
    for path in dict.fromkeys([*walk.leaves, *store.by_path]):
        leaf = walk.leaves.get(path)
        if slot := store.by_path.get(path):
            tensor = slot.exported()
            live_dtype = slot.spec.dtype
            must_copy = True
        elif path in shared:
            tensor = shared[path]
            live_dtype = tensor.dtype
            # A frozen backbone is too large to copy. Only its tied names are, as safetensors demands.
            must_copy = id(leaf) in seen_shared or not isinstance(leaf, Tensor)
            seen_shared.add(id(leaf))
        else:
            continue
        cast = tensor.to(_dtype_for(leaf, live_dtype, asked=dtype), copy=must_copy)
        tensor = sharding.like(tensor, cast.contiguous() if cast.layout == torch.strided else cast)
        result[path] = sharding.full(tensor) if gather else tensor
    result.update(_extra_state(walk))
    if not isinstance(walk.tree, nn.Module):
        return result
    # Without its version, a module takes a state for an old one, and refuses it or fills in defaults.
    versions = {prefix[:-1]: {"version": torch_private.state_version(module)} for prefix, module in walk.modules}
    return torch_private.with_metadata(result, versions)


def _dtype_for(leaf: Any, live_dtype: torch.dtype, asked: torch.dtype | None) -> torch.dtype:
    """The dtype that was asked for, if this leaf may be cast, and else its live one."""
    may_cast = live_dtype.is_floating_point and not defaults.is_exact(leaf, live_dtype)
    if asked is not None and may_cast:
        return asked
    return live_dtype


def _extra_state(walk: Walk) -> dict[str, Any]:
    """What modules save through `get_extra_state`. It is not averaged, but a strict load needs it."""
    return {
        f"{prefix}_extra_state": module.get_extra_state()
        for prefix, module in walk.modules
        if type(module).get_extra_state is not nn.Module.get_extra_state
    }


def shared_values(walk: Walk, store: Store) -> dict[str, Tensor]:
    """By path, the shared arrays as they are in training, wherever Accelerate keeps them."""
    if not store.shared:
        return {}
    modes.refuse_if_merged_by_hand(modes.adapters(walk), "read the average")
    values = {}
    for path, leaf in (walk.leaves | quirks.offloaded_values(walk) | unaltered_values(walk, store)).items():
        if path not in store.shared or not leaves.is_array(leaf):
            continue
        tensor = leaf if isinstance(leaf, Tensor) else leaves.as_tensor(path, leaf)
        if tensor.is_meta or (memory.is_dense(tensor) and not memory.is_backed(tensor)):
            raise ValueError(
                f"{name(path)} is shared with the live tree, where it has no values now: it is on the meta device, or "
                f"its memory was freed. Load it first, or save the averaged leaves alone with ema.save()."
            )
        values[path] = sharding.like(tensor, tensor.detach())
    return values


@torch.inference_mode(False)
def unaltered_values(walk: Walk, store: Store) -> dict[str, Tensor]:
    """By path, the training values of the shared weights that live layers have altered in eval mode."""
    reacting = modes.reacting(walk) if store.shared else []
    paths = modes.self_altered_paths(walk) & store.shared if modes.any_in_eval(reacting) else set()
    if not paths:
        return {}
    # Unmerging rounds, so a swap that averages nothing gives the live model its bits back.
    destinations = Destinations(walk.again(), Store({}, shared=paths))
    with swap.swapped(None, destinations, writes=False), modes.in_training_mode(walk, reacting):
        found = walk.again().leaves
        return {path: found[path].detach().clone() for path in paths}


# A whole model.


@torch.inference_mode(False)
def model(walk: Walk, store: Store, dtype: torch.dtype | None) -> Any:
    """A copy of the walked tree that holds the average, in eval mode, and shares no memory with anything."""
    modes.refuse_if_merged_by_hand(modes.adapters(walk), "export")
    modes.refuse_if_forward_writes(walk, store.shared)
    if _has_changed(walk, store):
        store = _adapted(walk, store)
    values = sources(walk, store)
    given = new_leaves(walk, store, values, dtype, copied=walk.leaves | walk.non_persistent)
    for path, leaf in walk.leaves.items():
        if isinstance(leaf, nn.Parameter):
            given[path].requires_grad_(leaf.requires_grad)
    roots = clone(walk, given)
    tree = walk.rebuild(given, lambda prefix, _: roots[prefix], quirks.jax_modules_to_eval)
    settle(Walk(tree), {path: values[path] for path in modes.self_altered_paths(walk)})
    return tree


def sources(walk: Walk, store: Store) -> dict[str, Tensor]:
    """By path, the values that a copy must show. An unstored leaf that does not show its memory has no entry."""
    found = {}
    for path, leaf in (walk.leaves | walk.non_persistent | unaltered_values(walk, store)).items():
        if path in store.by_path:
            found[path] = store.by_path[path].tensors[0]
        elif leaves.has_memory(leaf) or (leaves.is_inspectable(leaf) and leaf.is_meta):
            found[path] = leaves.as_tensor(path, leaf).detach()
    return found


def new_leaves(
    walk: Walk, store: Store, values: Mapping[str, Tensor], dtype: torch.dtype | None, copied: Collection[str]
) -> dict[str, Any]:
    """For each path, a leaf of the live one's kind that needs no gradient, on the store's device. Ties are kept.

    A leaf stands on the memory of its values, unless it needs a cast or its path is among the `copied`.
    """
    never_cast = quirks.float32_buffers(walk)
    made: dict[int, Any] = {}  # By the id of what tied paths have in common: their slot, or else their leaf.
    result = {}
    for path, leaf in (walk.leaves | walk.non_persistent).items():
        slot = store.by_path.get(path)
        key = id(slot or leaf)
        source = values.get(path)
        if key not in made and source is None:  # Only its own class knows how to copy it.
            made[key] = copy.deepcopy(leaf) if path in copied else leaf
        elif key not in made and source is not None:
            device = None if slot or source.is_meta else store.other_device()
            wanted = _dtype_for(leaf, slot.spec.dtype if slot else source.dtype, None if path in never_cast else dtype)
            # With `.data`, the new leaf counts its writes apart from its source.
            made[key] = leaves.like(leaf, source.to(device, wanted, copy=path in copied).data)
        result[path] = made[key]
    return result


def settle(copied: Walk, unaltered: Mapping[str, Tensor]) -> None:
    """Put a new copy in eval mode, with nothing merged or cached from the raw weights.

    It has the live layers' modes and flags. If it believes its adapters merged, it takes out what was never added to
    its leaves, so those that layers alter are written once more.
    """
    modes.Modes(copied, modes.reacting(copied)).to_training()
    found = copied.again().leaves if unaltered else {}
    for path, values in unaltered.items():
        leaves.write(path, found[path], values)
    modes.set_to_eval(copied)


def _has_changed(walk: Walk, store: Store) -> bool:
    """A leaf that has lost its values is no change, since an export needs only its average."""
    if store.difference(walk) or not store.numbers.isdisjoint(walk.leaves):
        return True
    readable = [path for path in store.by_path if leaves.has_values(path, walk.leaves.get(path))]
    return any(leaves.describe(path, walk.leaves[path]).shape != store.by_path[path].spec.shape for path in readable)


def _adapted(walk: Walk, store: Store) -> Store:
    """A store for a tree that has changed, with a warning of the leaves that have no average."""
    earlier = moves.predecessors(store, walk)
    with_a_place = set(earlier.values())
    if gone := [slot.paths[0] for slot in store.slots if slot.rule == "average" and slot not in with_a_place]:
        raise ValueError(
            f"{names(gone)} have left the model, as after merge_and_unload(), so an export would lack their averages. "
            f"Load ema.weights() with strict=False into a model built as this one was, and merge that. If layers "
            f"were removed on purpose, call ema.adapt() first."
        )
    new = fitting.fitted(store, walk)
    averaged = [path for path, slot in new.by_path.items() if slot.rule == "average"]
    started = [
        path for path in averaged if path not in earlier or earlier[path].spec.shape != new.by_path[path].spec.shape
    ]
    if started:
        warn(f"{names(started)} are new or resized, so what has no average is exported with its live values.")
    return new
