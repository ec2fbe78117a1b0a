"""Mirrors: the cast copies of averages that the view of a half-precision model runs on.

A mirror equals its average, rounded to nearest, unless its user has written to it. So an element that differs is an
*edit*. Before an update each edit replaces the average's element, and afterwards the mirror is written again.

The fused kernels do both as they go. This file does them with torch's own operations, for all other mirrors.
"""

from collections.abc import Iterable
from functools import cached_property

import torch
from torch import Tensor

from .._base.copies import copier
from .._base.grouping import grouped
from .._base.torch_private import foreach_copy_
from .batch import Batch, limits_for, split_into_batches
from .pairs import Pair, kind_of


class Mirrors:
    """(average, mirror) pairs, grouped by devices and dtypes. Both methods need inference mode, and can be repeated."""

    def __init__(self, mirrored: Iterable[tuple[Tensor, Tensor]]) -> None:
        pairs = [Pair([average], mirror, averaged=True) for average, mirror in mirrored if average.numel()]
        self.groups = grouped(pairs, kind_of)

    def copy_edits(self) -> None:
        """Take what was written to the mirrors into the averages."""
        for batch, mirrors in self._batches:
            _copy_edits(batch, mirrors)

    def write(self) -> None:
        """Make each mirror its average, rounded to nearest."""
        for pairs in self.groups:
            copy = copier(pairs[0].source, pairs[0].targets[0])
            copy([pair.source for pair in pairs], [pair.targets[0] for pair in pairs])

    @cached_property
    def _batches(self) -> list[tuple[Batch, list[Tensor]]]:
        """Each batch of averages, with the matching pieces of their mirrors."""
        found = []
        for pairs in self.groups:
            average, mirrors = pairs[0].targets[0], [pair.source for pair in pairs]
            # `_copy_edits` holds two temporaries of each dtype, and a mask.
            limits = limits_for(average, 2 * average.element_size() + 2 * mirrors[0].element_size() + 1)
            found += [(batch, batch.sources(mirrors)) for batch in split_into_batches(pairs, limits)]
        return found


def _copy_edits(batch: Batch, mirrors: list[Tensor]) -> None:
    (averages,) = batch.columns
    shown = averages[0].new_empty(batch.count, dtype=mirrors[0].dtype)
    batch.fill(shown, mirrors)
    if shown.is_cpu and not _may_differ(batch, shown):  # On a device, the answer would have to be waited for.
        return
    values = averages[0].new_empty(batch.count)
    results = batch.fill(values, averages)
    is_unedited = shown == values.to(shown.dtype)
    torch.where(is_unedited, values, shown.to(values.dtype), out=values)
    foreach_copy_(averages, results)


def _may_differ(batch: Batch, shown: Tensor) -> bool:
    """Compares bytes, which on the CPU is many times faster than `where`."""
    rounded = torch.empty_like(shown)
    batch.fill(rounded, batch.columns[0])
    return bool(rounded.view(torch.uint8).bitwise_xor_(shown.view(torch.uint8)).amax())
