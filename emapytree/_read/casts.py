"""Telling a cast from an edit. A cast there and back, like `half().float()`, cannot be seen as it happens."""

import torch
from torch import Tensor

from .._store.store import Slot, write_values

_HALVES = (torch.bfloat16, torch.float16)
# A chain is the dtypes that some values may have passed through, in order.
_CHAINS = [(torch.bfloat16,), (torch.float16,), (torch.float32,), _HALVES, _HALVES[::-1]]
_FLOAT8_CHAINS = [(torch.float8_e4m3fn,), (torch.float8_e5m2,)]


def unchanged_by_casts(values: Tensor, before: Tensor) -> Tensor:
    """A mask of the elements that casts alone explain, by the one chain of casts that explains most of them."""
    best = values == before.to(values.dtype)
    if not values.is_floating_point():
        return best
    chains = list(_CHAINS)
    if values.is_cpu or values.is_cuda:  # Other devices may have no float8.
        chains += _FLOAT8_CHAINS
    for chain in chains:
        if best.all():
            break
        cast = before
        for dtype in chain:
            cast = cast.to(dtype)
        same = values == cast.to(values.dtype)
        # A chain that explains only a minority has matched them by chance.
        if same.sum() > max(int(best.sum()), values.numel() // 2):
            best = same
    return best


def take_edits(slot: Slot, values: Tensor, shown: Tensor) -> None:
    """Make these values the average, except where they are only a cast of what the view has `shown` of it."""
    average = slot.tensors[0]
    if values.shape == average.shape == shown.shape:
        is_unedited = unchanged_by_casts(values, shown.to(values.device)).to(average.device)
        values = torch.where(is_unedited, average, values.to(average))
    if values.shape == average.shape or slot.rule == "copy":
        write_values([(slot, 0, values)])


def is_cast_of(values: Tensor, before: Tensor) -> bool:
    """Whether casts and a move explain all of `values`."""
    if values.is_meta or values.shape != before.shape:
        return False
    return bool(unchanged_by_casts(values, before.to(values.device)).all())
