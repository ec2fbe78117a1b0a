"""Telling a cast from an edit. A cast there and back, like `half().float()`, cannot be seen as it happens."""

import torch
from torch import Tensor

_HALVES = (torch.bfloat16, torch.float16)
# A chain is the dtypes that some values may have passed through, in order.
_CHAINS = [(torch.bfloat16,), (torch.float16,), (torch.float32,), _HALVES, _HALVES[::-1]]
_FLOAT8_CHAINS = [(torch.float8_e4m3fn,), (torch.float8_e5m2,)]


def unchanged_by_casts(values: Tensor, before: Tensor, float8_too: bool = True) -> Tensor:
    """A mask of the elements that casts alone explain, by the one chain of casts that explains most of them."""
    best = values == before.to(values.dtype)
    if not values.is_floating_point():
        return best
    chains = list(_CHAINS)
    if float8_too and (values.is_cpu or values.is_cuda):  # Other devices may have no float8.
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


def is_cast_of(values: Tensor, before: Tensor) -> bool:
    """Whether casts and a move explain all of `values`."""
    if values.is_meta or values.shape != before.shape:
        return False
    return bool(unchanged_by_casts(values, before.to(values.device)).all())


def has_been_float8(values: Tensor, before: Tensor) -> bool:
    """Whether only a cast through float8 explains these values. Constants prove nothing: it rounds 1.05 to 1."""
    if not values.is_floating_point() or not values.numel() or values.shape != before.shape or values.is_meta:
        return False
    if unchanged_by_casts(values, before.to(values.device), float8_too=False).all():  # This is the usual cast.
        return False
    flat = values.float().flatten()
    return bool((flat != flat[0]).any()) and is_cast_of(values, before)
