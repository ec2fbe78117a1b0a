"""Giving one leaf its training values back after a swap, inside which it may have been cast, moved or replaced."""

from typing import Any

import torch
from torch import Tensor, nn

from .._base import memory, torch_private
from .._tree import leaves
from .casts import is_cast_of
from .protection import Protected


def put_back(path: str, leaf: Any, found: Any, original: Tensor, values: Tensor, may_resize: bool) -> bool:
    """Give a leaf its values back. A move or a widening cast stays, and a cast that would round them is undone.

    Args:
        path: The leaf's path.
        leaf: The object that the tree had at that path before the swap.
        found: What the tree had there at the end of the block, or None.
        original: The memory that the leaf stood on before the swap.
        values: What the leaf must hold. For a leaf without a backup, this is `original` itself.
        may_resize: Whether the model is free to change the leaf's shape.

    Returns:
        False if the leaf is lost: it was removed, resized or emptied.
    """
    has_backup = values is not original
    if not leaves.is_inspectable(leaf) or not leaves.is_inspectable(found):
        # Only an ordinary tensor can be given other memory. Any other leaf is written where it is.
        if has_backup and not _overwrite(path, leaf, values):
            return False
        return found is not None

    was_resized = found.shape != original.shape and not may_resize
    has_no_values_left = not has_backup and not memory.is_backed(original)
    if was_resized or found.is_meta or has_no_values_left:
        return False

    dtype = found.dtype if _holds_exactly(found.dtype, original.dtype) else original.dtype
    fits_original = found.device == original.device and dtype == original.dtype and memory.is_backed(original)
    # A protected leaf's original memory is its only backup, so no other values may be written there.
    would_spoil_backup = has_backup and isinstance(leaf, Protected)
    with torch_private.inference_mode(original.is_inference()):
        if fits_original and not would_spoil_backup:
            leaf.data = original
            if has_backup:
                leaves.write(path, original, values)
        else:
            leaf.data = values.to(found.device, dtype, copy=True)
        _cast_gradient(leaf, dtype)
    return True


def _cast_gradient(leaf: Tensor, dtype: torch.dtype) -> None:
    """A module's cast takes the gradients along, so undoing it must too."""
    if not leaf.requires_grad or not leaf.is_leaf:
        return
    if leaf.grad is not None and leaf.grad.dtype != dtype:
        leaf.grad.data = leaf.grad.data.to(dtype)


def undo_rounding_cast(path: str, found: Any, original: Tensor) -> None:
    """Give a non-persistent buffer its digits back, if a cast is all that happened to it. Any other change stays."""
    if not leaves.is_inspectable(found) or memory.same_storage(found, original):
        return
    if is_cast_of(found, original):
        put_back(path, leaf=found, found=found, original=original, values=original, may_resize=False)


def pass_to_successor(path: str, leaf: Any, successor: Any, values: Tensor) -> bool:
    """Give a leaf's values to the object that has taken its place. False if that does not make up for the leaf.

    It never does for a parameter: an optimizer knows only the old one, and the new layer may be of another kind.
    """
    was_written = _overwrite(path, successor, values)
    return was_written and not isinstance(leaf, nn.Parameter)


def _overwrite(path: str, leaf: Any, values: Tensor) -> bool:
    """Write the values into a leaf in place. False, with nothing written, if it cannot hold them exactly."""
    if not leaves.is_writable(leaf) or not leaves.has_values(path, leaf):
        return False
    spec = leaves.describe(path, leaf)
    if spec.shape != values.shape or not _holds_exactly(spec.dtype, values.dtype):
        return False
    leaves.write(path, leaf, values)
    return True


def _holds_exactly(dtype: torch.dtype, other: torch.dtype) -> bool:
    """Whether every value of the dtype `other` is also a value of `dtype`."""
    if dtype == other:
        return True
    return leaves.category(dtype) == leaves.category(other) and dtype.itemsize > other.itemsize
