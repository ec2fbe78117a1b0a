"""What the user has done to a built view, other than write in place: assigned, cast, removed or reshaped its leaves.

It is found from two walks of the view. `stood_on` has, by path, the memory of each tensor at the earlier one.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from .._base import memory
from .._store.store import Slot, Store, write_values
from .._tree import leaves
from .._tree.walk import Walk, owner_prefix
from .casts import is_cast_of, unchanged_by_casts


def broken_paths(before: Walk, now: Walk, stood_on: Mapping[str, Tensor], store: Store, altered: set[str]) -> list[str]:
    """The leaves that were removed or reshaped, whose module was replaced, or that are shared and were assigned.

    The `altered` ones may be assigned by their own layers.
    """
    modules_before = dict(before.modules)
    modules_now = dict(now.modules)
    broken = []
    for path, shown in stood_on.items():
        found = now.leaves.get(path)
        prefix = owner_prefix(path)
        slot = store.by_path.get(path)
        may_resize = slot is not None and slot.rule == "copy"
        is_gone = not leaves.has_memory(found) or modules_now.get(prefix) is not modules_before.get(prefix)
        is_reshaped = not is_gone and leaves.describe(path, found).shape != shown.shape and not may_resize
        is_new_shared = slot is None and path not in altered and _is_new_parameter(found, before.leaves[path])
        if is_gone or is_reshaped or (is_new_shared and not is_cast_of(leaves.as_tensor(path, found), shown)):
            broken.append(path)
    return broken


def _is_new_parameter(found: object, earlier: object) -> bool:
    """A cast or a move keeps a parameter the same object."""
    return isinstance(found, nn.Parameter) and found is not earlier


def replacements(
    before: Walk, now: Walk, stood_on: Mapping[str, Tensor], store: Store
) -> dict[str, tuple[Tensor, Tensor]]:
    """By path, the new values and the old ones of each leaf that was assigned, cast or moved."""
    found = {}
    for path, leaf in before.leaves.items():
        new = now.leaves.get(path, leaf)
        if not leaves.is_array(new) or not leaves.has_values(path, new):
            continue
        if path in stood_on:
            values = memory.plain(leaves.as_tensor(path, new))
            if leaves.identity(values) != leaves.identity(stood_on[path]):
                found[path] = (values, stood_on[path])
        elif path in store.by_path and leaves.is_immutable(leaf) and new is not leaf:  # So Flax modules write.
            shown = store.by_path[path].tensors[0] if leaves.is_deleted(leaf) else leaves.as_tensor(path, leaf)
            found[path] = (leaves.as_tensor(path, new), shown)
    return found


def take(slot: Slot, values: Tensor, shown: Tensor, float8_too: bool) -> None:
    """Make these values the average, except where they are only a cast of what the view has `shown` of it."""
    average = slot.tensors[0]
    if values.shape == average.shape == shown.shape:
        is_unedited = unchanged_by_casts(values, shown.to(values.device), float8_too).to(average.device)
        values = torch.where(is_unedited, average, values.to(average))
    if values.shape == average.shape or slot.rule == "copy":
        write_values([(slot, 0, values)])
