"""Copies of whole lists of tensors, within what torch's foreach copy can do on a device.

On a device its fused kernel raises for a dtype that it was not built for. Older releases also choose that kernel for
targets of mixed dtypes, and write them all as if they had the first one's. On the CPU it is a plain loop, with neither
fault.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .grouping import grouped
from .torch_private import foreach_copy_

_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128)
_FUSED_DTYPES = frozenset((torch.bool, torch.uint8, *_INTEGER_OF_SIZE.values(), *_FLOATS))


def copier(target: Tensor, source: Tensor) -> Callable[..., Any]:
    """What to call in place of `foreach_copy_`, for targets that all have this one's dtype and sources likewise."""
    has_fused_kernel = target.dtype in _FUSED_DTYPES and source.dtype in _FUSED_DTYPES
    if has_fused_kernel or target.is_cpu:
        return foreach_copy_
    if target.dtype == source.dtype and not target.is_complex():
        return _copy_as_integers
    return _copy_one_by_one


def copy_all(targets: list[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy each source into its target, for lists of any dtypes and devices."""
    if not targets:
        return
    if targets[0].is_cpu:
        foreach_copy_(targets, list(sources))
        return
    for alike in grouped(zip(targets, sources), lambda pair: tuple((each.device, each.dtype) for each in pair)):
        copy = copier(*alike[0])
        copy(*map(list, zip(*alike)))


def _copy_as_integers(targets: list[Tensor], sources: list[Tensor], non_blocking: bool = False) -> None:
    """A copy without a cast moves only bits, so integers of the same size can stand in for a dtype such as float8."""
    integer = _INTEGER_OF_SIZE[targets[0].element_size()]
    target_bits = [target.view(integer) for target in targets]
    source_bits = [source.view(integer) for source in sources]
    foreach_copy_(target_bits, source_bits, non_blocking=non_blocking)


def _copy_one_by_one(targets: list[Tensor], sources: list[Tensor], non_blocking: bool = False) -> None:
    for target, source in zip(targets, sources):
        target.copy_(source, non_blocking=non_blocking)
