"""Copies of whole lists of tensors, within what torch's foreach copy can do on a device.

Its fused kernel raises for a dtype that it was not built for. Older releases also choose it for targets of mixed
dtypes, and write them all as if they had the first one's. On the CPU it is a plain loop, with neither fault.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .torch_private import foreach_copy_

_BY_SIZE = {dtype.itemsize: dtype for dtype in (torch.int8, torch.int16, torch.int32, torch.int64)}
_FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128
_FUSED = frozenset((torch.bool, torch.uint8, *_BY_SIZE.values(), *_FLOATS))


def copier(target: Tensor, source: Tensor) -> Callable[..., Any]:
    """What to call in place of `foreach_copy_`, for targets that all have this one's dtype and sources likewise."""
    if (target.dtype in _FUSED and source.dtype in _FUSED) or target.is_cpu:
        return foreach_copy_
    return _as_integers if target.dtype == source.dtype and not target.is_complex() else _one_by_one


def copy_all(targets: list[Tensor], sources: Sequence[Tensor]) -> None:
    """For lists of any dtypes and devices."""
    if targets[0].is_cpu:
        foreach_copy_(targets, list(sources))
        return
    groups: dict[tuple[Any, ...], list[tuple[Tensor, Tensor]]] = {}
    for target, source in zip(targets, sources):
        groups.setdefault((target.device, source.device, target.dtype, source.dtype), []).append((target, source))
    for pairs in groups.values():
        copier(*pairs[0])(*map(list, zip(*pairs)))


def _as_integers(targets: list[Tensor], sources: list[Tensor], non_blocking: bool = False) -> None:
    dtype = _BY_SIZE[targets[0].element_size()]
    foreach_copy_([t.view(dtype) for t in targets], [t.view(dtype) for t in sources], non_blocking=non_blocking)


def _one_by_one(targets: list[Tensor], sources: list[Tensor], non_blocking: bool = False) -> None:
    for target, source in zip(targets, sources):
        target.copy_(source, non_blocking=non_blocking)
