"""Copies of the average: as a flat dict, or as a whole model. Neither needs the live tree to match the store."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._base import memory, torch_private
from .._base.errors import name, names, warn
from .._base.memory import plain
from .._store import defaults
from .._store.store import Slot, Store
from .._tree import leaves, sharding
from .._tree.walk import Walk
from . import modes, quirks
from .clone import clone
from .link import unlinked
from .protection import Protection, can_protect


@torch.inference_mode(False)
def weights(walk: Walk, store: Store, dtype: torch.dtype | None, gather: bool) -> dict[str, Tensor]:
    """The average and the shared leaves by path. For a module, it is a state dict with the metadata of one."""
    unstored = _shared_leaves(walk, store)
    result = {}
    seen_shared = set()
    # The order is the model's. Averages whose leaves have left the model come last.
    for path in dict.fromkeys([*walk.leaves, *store.by_path]):
        leaf = walk.leaves.get(path)
        if slot := store.by_path.get(path):
            tensor = slot.exported()
            live_dtype = slot.spec.dtype
            must_copy = True
        elif path in unstored:
            tensor = shared(path, unstored[path])
            live_dtype = tensor.dtype
            # A frozen backbone is too large to copy. Only its tied names are, as safetensors demands.
            must_copy = id(leaf) in seen_shared or not isinstance(leaf, Tensor)
            seen_shared.add(id(leaf))
        else:
            continue
        cast = tensor.to(_dtype_for(leaf, live_dtype, asked=dtype), copy=must_copy)
        tensor = sharding.like(tensor, cast)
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


def shared(path: str, leaf: Any) -> Tensor:
    """A shared leaf as a file needs it: detached, unprotected and, if it is an ordinary tensor, contiguous."""
    _check_has_values(path, leaf)
    if leaves.is_inspectable(leaf):
        return sharding.like(leaf, plain(leaf).contiguous())
    if isinstance(leaf, Tensor):
        return leaf.detach()
    return leaves.as_tensor(path, leaf).detach()


def shared_values(walk: Walk, store: Store) -> dict[str, Tensor]:
    """The live values of the shared leaves, which make another tree complete."""
    found = _shared_leaves(walk, store)
    for path, leaf in found.items():
        _check_has_values(path, leaf)
    return {path: leaves.as_tensor(path, leaf) for path, leaf in found.items()}


def _shared_leaves(walk: Walk, store: Store) -> dict[str, Any]:
    """The shared arrays as they are in training, wherever they are kept and whatever is merged into them now."""
    if not store.shared:
        return {}
    found = walk.leaves | quirks.offloaded_values(walk) | unmerged_values(walk, store)
    return {path: leaf for path, leaf in found.items() if path in store.shared and leaves.is_array(leaf)}


def _check_has_values(path: str, leaf: Any) -> None:
    if not isinstance(leaf, Tensor):
        return
    if leaf.is_meta or (memory.is_dense(leaf) and not memory.is_backed(leaf)):
        raise ValueError(
            f"{name(path)} is shared with the live tree, where it has no values now: it is on the meta device, or its "
            f"memory was freed. Load it first, or save the averaged leaves alone with ema.save()."
        )


def _extra_state(walk: Walk) -> dict[str, Any]:
    """What modules save through `get_extra_state`. It is not averaged, but a strict load needs it."""
    return {
        f"{prefix}_extra_state": module.get_extra_state()
        for prefix, module in walk.modules
        if type(module).get_extra_state is not nn.Module.get_extra_state
    }


@torch.inference_mode(False)
def model(walk: Walk, store: Store, dtype: torch.dtype | None) -> Any:
    """A copy of the walked tree that holds the average, in eval mode, and shares no memory with anything."""
    if not store.fits(walk):
        store = _adapted(walk, store)
    modes.refuse_if_forward_writes(walk, store.shared)
    sources = _sources(walk, store)
    tree = _cloned(walk, _new_leaves(walk, store, sources, dtype))
    own = Walk(tree)
    copied_modes = modes.Modes(own, modes.reacting(own))
    merged = modes.merged_by_hand(walk)
    if copied_modes.any_in_eval or merged:
        # The copy believes its adapters merged, or holds a cache of the raw weights. Undoing that subtracts what was
        # never added to its leaves, so they are written once more.
        copied_modes.to_training()
        modes.unmerge(own, merged)
        for path, leaf in Walk(tree).leaves.items():
            if path in sources and isinstance(leaf, Tensor):
                leaves.write(path, leaf, sources[path])
    modes.set_to_eval(own)
    return tree


def _sources(walk: Walk, store: Store) -> dict[str, Tensor]:
    """By path, the values that an export must have. An unstored leaf that is no ordinary tensor has no entry."""
    live = walk.leaves | walk.non_persistent | unmerged_values(walk, store)
    unstored = {path: plain(leaf) for path, leaf in live.items() if leaves.is_inspectable(leaf)}
    return unstored | {path: slot.tensors[0] for path, slot in store.by_path.items()}


def _new_leaves(walk: Walk, store: Store, sources: Mapping[str, Tensor], dtype: torch.dtype | None) -> dict[str, Any]:
    """A new leaf for each path, on the store's device. Tied ones stay tied."""
    never_cast = quirks.float32_buffers(walk)
    made: dict[int, Any] = {}  # By the id of what tied paths have in common: their slot, or else their leaf.
    result = {}
    for path, leaf in (walk.leaves | walk.non_persistent).items():
        slot = store.by_path.get(path)
        key = id(slot or leaf)
        if key not in made:
            asked = None if path in never_cast else dtype
            made[key] = _new_leaf(leaf, slot, sources.get(path), asked, store)
        result[path] = made[key]
    return result


def _new_leaf(leaf: Any, slot: Slot | None, source: Tensor | None, asked: torch.dtype | None, store: Store) -> Any:
    """A leaf of the same kind as the live one, with a copy of the values of `source`."""
    if source is None:  # It is no ordinary tensor, and only its own class knows how to copy it.
        return copy.deepcopy(leaf)
    device = source.device if slot or source.is_meta else store.other_device()
    live_dtype = slot.spec.dtype if slot else leaf.dtype
    new = leaves.like(leaf, source.to(device, _dtype_for(leaf, live_dtype, asked), copy=True))
    if isinstance(leaf, nn.Parameter):
        new.requires_grad_(leaf.requires_grad)
    return new


def _adapted(walk: Walk, store: Store) -> Store:
    """A copy of the store that fits a tree which has changed. A warning says what that has cost."""
    started, lost = store.changes(walk)
    lost = [path for path in lost if path not in walk.leaves]
    averages = sum(slot.rule == "average" for slot in store.slots)
    if lost and len(lost) == averages:
        raise ValueError(
            f"{names(lost)} have left the model, as after merge_and_unload(), so none of the average has a place in "
            f"it. Load ema.weights() into a model built as this one was. Next time, change ema.export() instead."
        )
    store = store.adapted_copy(walk)
    notes = []
    if new := [path for path in started if path in store.by_path]:
        notes.append(f"{names(new)} are new or resized, so what has no average yet is exported with its live values.")
    if lost:
        notes.append(f"{names(lost)} have left the model, so the export lacks their averages. ema.weights() has them.")
    if notes:
        warn(" ".join(notes))
    return store


def _cloned(walk: Walk, given: Mapping[str, Any]) -> Any:
    roots = clone(walk, given)
    return walk.rebuild(given, lambda prefix, _: roots[prefix], quirks.jax_modules_to_eval)


@torch.inference_mode(False)
def unmerged_values(walk: Walk, store: Store) -> dict[str, Tensor]:
    """The training values of the shared leaves into which live layers have merged something.

    They are found by unmerging a copy of the model, which borrows the live weights under protection.
    """
    if not store.shared:
        return {}
    merged = modes.merged_by_hand(walk)
    live_modes = modes.Modes(walk, modes.reacting(walk))
    live_modes.refuse_if_rewritten()
    if not merged and not live_modes.any_in_eval:
        return {}
    everything = walk.leaves | walk.non_persistent
    # These three are by the id of the live leaf, so that tied leaves stay tied in the copy.
    distinct = {id(leaf): (path, leaf) for path, leaf in everything.items()}
    borrowed = {key: unlinked(leaf, is_saved=path in walk.leaves) for key, (path, leaf) in distinct.items()}
    protections = {key: Protection(alias) for key, alias in borrowed.items() if can_protect(alias)}
    try:
        tree = _cloned(walk, {path: borrowed[id(leaf)] for path, leaf in everything.items()})
    except RuntimeError:  # A model that cannot be copied is read as it stands.
        return {}
    own = Walk(tree)
    modes.Modes(own, modes.reacting(own)).to_training()
    modes.unmerge(own, merged)
    result = {}
    for path, leaf in Walk(tree).leaves.items():
        protection = protections.get(id(everything.get(path)))
        was_written = protection is not None and not protection.covers(leaf)
        if was_written and path in store.shared:
            result[path] = plain(leaf)
    return result
