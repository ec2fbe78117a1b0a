"""Writing the average into a tree: for good, or with a backup that is restored."""

import contextlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from . import _arrays
from ._errors import name, names
from ._store import Slot, Store, group
from ._tree import Walk

ACTIVE: list["Swap"] = []  # So that no average, of whatever owner, is fed swapped-in weights.


def destinations(walk: Walk, store: Store) -> list[tuple[list[str], Any, Slot]]:
    """Each distinct leaf of a checked tree with its paths and the slot to write there, or an error if one cannot be."""
    slots = store.by_path()
    found = []
    for paths in group(slots, lambda path: _arrays.identity(walk.leaves[path])):
        leaf, slot = walk.leaves[paths[0]], slots[paths[0]]
        if not _arrays.is_writable(leaf):
            raise TypeError(
                f"{name(paths[0])} is immutable or read-only, so the average cannot be written into it. Use "
                f"ema.ema_pytree, which is the averaged tree."
            )
        others = [slots[path].tensors[0] for path in paths if slots[path] is not slot]
        if not all(torch.equal(other, slot.tensors[0]) for other in others):
            raise ValueError(
                f"{names(paths)} are one tied tensor, but their averages differ. Tie weights before building "
                f"the EMAPytree, or call reset()."
            )
        found.append((paths, leaf, slot))
    return found


def write(values: Iterable[tuple[str, Any, Tensor]]) -> None:
    try:
        for path, leaf, value in values:
            _arrays.write(path, leaf, value)
    finally:
        torch.clear_autocast_cache()  # Its casts of the old weights would hide the new ones.


def blend(walk: Walk, store: Store, keep: float) -> None:
    values = []
    # All are computed before any is written, since leaves may overlap.
    for (path, *_), leaf, slot in destinations(walk, store):
        value = slot.tensors[0]
        if keep and slot.rule == "average":
            live = _arrays.as_tensor(path, leaf).detach().to(value.device)
            wide = torch.promote_types(torch.promote_types(value.dtype, live.dtype), torch.float32)
            mixed = keep * live.to(wide) + (1 - keep) * value.to(wide)
            value = torch.where(live == value, live, mixed.to(live.dtype))
        values.append((path, leaf, value))
    if keep < 1:
        write(values)


class Swap:
    """The live values, held aside. Exchanging them would round a float32 average through bfloat16."""

    def __init__(self, owner: object, walk: Walk, store: Store) -> None:
        self.owner, self._walk = owner, walk
        targets = destinations(walk, store)
        with torch.inference_mode(False):
            self._backup = [
                (paths, leaf, _arrays.as_tensor(paths[0], leaf).detach().to(slot.tensors[0].device, copy=True))
                for paths, leaf, slot in targets
            ]
        self.leaves = {id(walk.leaves[path]) for paths, _, _ in targets for path in paths}
        ACTIVE.append(self)
        try:
            write((paths[0], leaf, slot.tensors[0]) for paths, leaf, slot in targets)
        except BaseException:
            self.restore()
            raise

    def show_originals(self, state: dict[str, Any]) -> None:
        """In a model's state dict, put the training values where the swapped-in ones are."""
        originals = {_arrays.identity(leaf): value for _, leaf, value in self._backup}
        for key, entry in state.items():
            if isinstance(entry, Tensor) and (value := originals.get(_arrays.identity(entry))) is not None:
                state[key] = _arrays.like(entry.detach(), value)

    def restore(self) -> None:
        ACTIVE.remove(self)
        # Walk again: leaves may have been rebound since, and FSDP2 must drop its gathered averages.
        now: dict[str, Any] = {}
        with contextlib.suppress(ValueError, TypeError):
            now = Walk(self._walk.tree, self._walk.iterators).leaves
        values, lost = [], []
        for paths, original, value in self._backup:
            path, leaves = paths[0], [original, *(now[alias] for alias in paths if alias in now)]
            for leaf in {id(leaf): leaf for leaf in leaves}.values():
                if _fits(path, leaf, value):
                    values.append((path, leaf, value))
                else:
                    lost.append((path, value))
        write(values)
        if lost:
            error = RuntimeError(
                f"{names(dict(lost))} changed shape or lost its memory inside swapped(), so the training "
                f"values could not be put back. They are in this exception's `weights` attribute."
            )
            error.weights = dict(lost)  # type: ignore[attr-defined]
            raise error


def _fits(path: str, leaf: Any, value: Tensor) -> bool:
    try:
        return _arrays.is_writable(leaf) and _arrays.describe(path, leaf).shape == value.shape
    except (TypeError, ValueError, RuntimeError):
        return False


def refuse_if_swapped(owner: object, action: str, walk: Walk | None = None) -> None:
    for swap in ACTIVE:
        if swap.owner is owner or (walk and not swap.leaves.isdisjoint(map(id, walk.leaves.values()))):
            raise RuntimeError(
                f"Cannot {action} inside swapped(): the live tree holds the average there. Leave the "
                f"`with` block first."
            )


def copy_shared(live: Walk, other: Walk, store: Store) -> None:
    """Give another tree the live values of the leaves that are not stored, so that it is complete."""
    pairs = [(path, other.leaves[path], live.leaves[path]) for path in store.shared]
    write(
        (path, leaf, _arrays.as_tensor(path, source))
        for path, leaf, source in pairs
        if leaf is not source and _arrays.is_array(source)
    )
