"""The view's immutable leaves, such as JAX's. They cannot stand on the store, so they are made anew from it."""

from collections.abc import Mapping
from typing import Any

import torch

from .._store.store import Store
from .._tree import leaves
from .._tree.walk import Walk
from .casts import unchanged_by_casts


def take(store: Store, live: Walk) -> dict[str, Any]:
    """By path, the average of each immutable leaf, as an array of that leaf's kind."""
    return {
        path: leaves.like(live.leaves[path], slot.tensors[0].to(slot.spec.dtype))
        for path, slot in store.by_path.items()
        if leaves.is_immutable(live.leaves[path])
    }


def copy_edits_to_store(store: Store, before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """An immutable leaf is written by putting another in its place, as a Flax module does."""
    for path, slot in store.by_path.items():
        old = before.get(path)
        new = now.get(path)
        if new is old or not leaves.is_immutable(old) or not (leaves.is_array(new) and leaves.has_values(path, new)):
            continue
        average = slot.tensors[0]
        values = leaves.as_tensor(path, new)
        if values.shape == average.shape:
            shown = average.to(slot.spec.dtype) if leaves.is_deleted(old) else leaves.as_tensor(path, old)
            same = unchanged_by_casts(values, shown.to(values.device)).to(average.device)
            leaves.write(path, average, torch.where(same, average, values.to(average)))
