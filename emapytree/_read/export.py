"""Copies of the average: as a flat dict, or as a whole model. Neither needs the live tree to match the store."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._base.errors import names, warn
from .._base.memory import plain
from .._store import defaults
from .._store.store import Store
from .._tree import leaves, sharding
from .._tree.walk import Walk
from . import modes
from .clone import clone
from .link import unlinked
from .protection import Protection, can_protect


@torch.inference_mode(False)
def weights(walk: Walk, store: Store, dtype: torch.dtype | None, gather: bool) -> dict[str, Tensor]:
    slots, result, seen = store.by_path, {}, set()
    unmerged = unmerged_values(walk, store)
    for path in dict.fromkeys([*walk.leaves, *slots]):
        leaf = walk.leaves.get(path)
        if path in slots:
            tensor, live, must_copy = slots[path].exported(), slots[path].spec.dtype, True
        elif path in store.shared and leaves.is_array(leaf):
            # A frozen backbone is too large to copy. Only its tied names are, as safetensors demands.
            tensor = shared(path, unmerged.get(path, leaf))
            live, must_copy = tensor.dtype, id(leaf) in seen or not isinstance(leaf, Tensor)
            seen.add(id(leaf))
        else:
            continue
        tensor = sharding.like(tensor, tensor.to(_wanted(dtype, leaf, live), copy=must_copy))
        result[path] = sharding.full(tensor) if gather else tensor
    return {**result, **_extra_state(walk)}


def _wanted(dtype: torch.dtype | None, leaf: Any, live: torch.dtype) -> torch.dtype:
    return dtype if dtype and live.is_floating_point and not defaults.is_exact(leaf, live) else live


def shared(path: str, leaf: Any) -> Tensor:
    """A shared leaf as files want it."""
    if leaves.is_inspectable(leaf):
        return sharding.like(leaf, plain(leaf).contiguous())
    return (leaf if isinstance(leaf, Tensor) else leaves.as_tensor(path, leaf)).detach()


def shared_values(walk: Walk, store: Store) -> dict[str, Tensor]:
    """The live values of the shared leaves, which make another tree complete."""
    unmerged = unmerged_values(walk, store)
    found = ((path, unmerged.get(path, walk.leaves.get(path))) for path in store.shared)
    return {path: leaves.as_tensor(path, leaf) for path, leaf in found if leaves.is_array(leaf)}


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
    unmerged, everything = unmerged_values(walk, store), walk.leaves | walk.non_persistent
    modes.Rescaling(walk).paths(walk, store.shared)
    elsewhere = store.other_device()
    exact = _rotary_frequencies(walk)
    sources: dict[str, Tensor] = {}
    made: dict[int, Any] = {}
    given: dict[str, Any] = {}
    for path, leaf in everything.items():
        slot = store.by_path.get(path)
        if id(slot or leaf) not in made:
            if slot or leaves.is_inspectable(leaf):
                source = sources[path] = slot.tensors[0] if slot else plain(unmerged.get(path, leaf))
                wanted = _wanted(None if path in exact else dtype, leaf, slot.spec.dtype if slot else leaf.dtype)
                new_leaf = leaves.like(leaf, source.to(source.device if slot else elsewhere, wanted, copy=True))
                if isinstance(leaf, nn.Parameter):
                    new_leaf.requires_grad_(leaf.requires_grad)
            else:
                new_leaf = copy.deepcopy(leaf)
            made[id(slot or leaf)] = new_leaf
        given[path] = made[id(slot or leaf)]
    tree = _cloned(walk, given, store)
    own = Walk(tree)
    modes.Rescaling(own).clear()
    now = modes.Modes(own, modes.reacting(own))
    merged = modes.merged_by_hand(walk)
    if now.any_in_eval or merged:  # The copy believes its adapters merged, or holds a cache of the raw weights.
        now.to_training()
        modes.unmerge(own, merged)
        for path, leaf in Walk(tree).leaves.items():
            if path in sources and isinstance(leaf, Tensor):
                leaves.write(path, leaf, sources[path])
    modes.set_to_eval(own)
    return tree


def _adapted(walk: Walk, store: Store) -> Store:
    started, lost = store.changes(walk)
    lost = [path for path in lost if path not in walk.leaves]
    if len(lost) == sum(slot.rule == "average" for slot in store.slots) > 0:
        raise ValueError(
            f"{names(lost)} have left the model, as after merge_and_unload(), so none of the average has a place in "
            f"it. Load ema.weights() into a model built as this one was. Next time, change ema.export() instead."
        )
    store, notes = store.adapted_copy(walk), []
    if new := [path for path in started if path in store.by_path]:
        notes.append(f"{names(new)} are new or resized, so what has no average yet is exported with its live values.")
    if lost:
        notes.append(f"{names(lost)} have left the model, so the export lacks their averages. ema.weights() has them.")
    if notes:
        warn(" ".join(notes))
    return store


def _rotary_frequencies(walk: Walk) -> set[str]:
    """transformers builds these in float32 for a model of any dtype. Rounded, they shift distant positions."""
    owners = {prefix for prefix, module in walk.modules if type(module).__module__.startswith("transformers")}
    return {path for path in walk.non_persistent if path.endswith("inv_freq") and path[: path.rfind(".") + 1] in owners}


def _cloned(walk: Walk, given: Mapping[str, Any], store: Store) -> Any:
    return walk.rebuild(given, lambda p, module: clone(p, module, given, store.shared), modes.jax_modules_to_eval)


@torch.inference_mode(False)
def unmerged_values(walk: Walk, store: Store) -> dict[str, Tensor]:
    """The training values of the shared leaves into which live layers have merged something.

    They are found by unmerging a copy of the model, which borrows the live weights.
    """
    merged = modes.merged_by_hand(walk) if store.shared else []
    if not store.shared or (not merged and all(module.training for module in modes.reacting(walk))):
        return {}
    borrowed: dict[int, Any] = {}
    protections: dict[int, Protection] = {}
    everything = walk.leaves | walk.non_persistent
    for path, leaf in everything.items():
        if id(leaf) not in borrowed:
            borrowed[id(leaf)] = alias = unlinked(leaf, path in walk.leaves)
            if can_protect(alias):
                protections[id(leaf)] = Protection(alias)
    try:
        tree = _cloned(walk, {path: borrowed[id(leaf)] for path, leaf in everything.items()}, store)
    except RuntimeError:  # A model that cannot be copied is read as it stands.
        return {}
    own = Walk(tree)
    modes.Modes(own, modes.reacting(own)).to_training()
    modes.unmerge(own, merged)
    found = {path: leaf for path, leaf in Walk(tree).leaves.items() if path in store.shared and path in everything}
    protected = ((path, leaf, protections.get(id(everything[path]))) for path, leaf in found.items())
    return {path: plain(leaf) for path, leaf, protection in protected if protection and not protection.covers(leaf)}
