"""Mirrors: the cast copies of averages that the view of a half-precision model runs on.

A mirror equals its average, rounded to nearest, unless its user has written to it. So an element that differs is an
*edit*. Before an update each edit replaces the average's element, and afterwards the mirror is written again.

The fused kernels do both as they go. This file does them with torch's own operations, for all other mirrors.
"""

from collections.abc import Iterable
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base import memory
from .._base.copies import copier
from .._base.torch_private import foreach_copy_
from .batch import Batch, limits_for, split_into_batches
from .pairs import Pair

# Pieces of up to this many elements are joined, which is cheaper than a comparison of each.
_SMALL = 2**14


class _Mirrored(NamedTuple):
    """Averages and, in the same order, their mirrors."""

    averages: list[Tensor]
    mirrors: list[Tensor]


class Mirrors:
    """(average, mirror) pairs, grouped by devices and dtypes. Both methods need inference mode, and can be repeated."""

    def __init__(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
        groups: dict[tuple[Any, ...], _Mirrored] = {}
        for average, mirror in pairs:
            if average.numel():
                is_dense = memory.dense_alike([average, mirror])  # One that is not would slow a whole list.
                kind = (average.device, average.dtype, mirror.device, mirror.dtype, is_dense)
                group = groups.setdefault(kind, _Mirrored([], []))
                group.averages.append(average)
                group.mirrors.append(mirror)
        self.groups = list(groups.values())

    def copy_edits(self) -> None:
        """Take what was written to the mirrors into the averages."""
        for batch in self._batches:
            if batch.may_have_edits():
                batch.copy_edits()

    def write(self) -> None:
        """Make each mirror its average, rounded to nearest."""
        for averages, mirrors in self.groups:
            copy = copier(mirrors[0], averages[0])
            copy(mirrors, averages)

    @cached_property
    def _batches(self) -> list["_MirrorBatch"]:
        found = []
        for averages, mirrors in self.groups:
            pairs = [Pair([average], mirror, averaged=True) for average, mirror in zip(averages, mirrors)]
            # `_MirrorBatch.copy_edits` holds two temporaries of each dtype, and a mask.
            bytes_per_element = 2 * averages[0].element_size() + 2 * mirrors[0].element_size() + 1
            limits = limits_for(averages[0], bytes_per_element)
            for batch in split_into_batches(pairs, limits):
                found.append(_MirrorBatch(batch, mirrors))
        return found


class _MirrorBatch:
    """A batch of averages, with the matching pieces of their mirrors."""

    def __init__(self, batch: Batch, whole_mirrors: list[Tensor]) -> None:
        self._batch = batch
        self._averages = batch.columns[0]
        self._mirrors = batch.sources(whole_mirrors)
        self._comparisons = _plan_comparisons(self._averages, self._mirrors)

    def may_have_edits(self) -> bool:
        """False if a quick look shows none, as is usual. It copies less than `copy_edits` does."""
        if self._comparisons is None:
            return True
        for averages, mirrors in self._comparisons:
            shown = _joined(mirrors)
            rounded = _joined(averages).to(shown.dtype, copy=True)
            if _bytes_differ(rounded, shown):
                return True
        return False

    def copy_edits(self) -> None:
        values = self._averages[0].new_empty(self._batch.count)
        shown = values.new_empty(self._batch.count, dtype=self._mirrors[0].dtype)
        results = self._batch.fill(values, self._averages)
        self._batch.fill(shown, self._mirrors)

        # On the CPU a comparison of bytes is many times faster than `where`. On a device it would have to wait.
        if values.is_cpu and not _bytes_differ(values.to(shown.dtype, copy=True), shown):
            return
        is_unedited = shown == values.to(shown.dtype)
        torch.where(is_unedited, values, shown.to(values.dtype), out=values)
        foreach_copy_(self._averages, results)


def _plan_comparisons(averages: list[Tensor], mirrors: list[Tensor]) -> list[_Mirrored] | None:
    """Flat views to compare in one go: each large piece by itself, and all the small ones together.

    None where a look would not pay: on a device, or if a piece has no flat view.
    """
    if not all(tensor.is_cpu and tensor.is_contiguous() for tensor in averages + mirrors):
        return None
    comparisons = []
    small = _Mirrored([], [])
    for average, mirror in zip(averages, mirrors):
        if average.numel() > _SMALL:
            comparisons.append(_Mirrored([average.view(-1)], [mirror.view(-1)]))
        else:
            small.averages.append(average.view(-1))
            small.mirrors.append(mirror.view(-1))
    if small.averages:
        comparisons.append(small)
    return comparisons


def _joined(parts: list[Tensor]) -> Tensor:
    """Flat tensors as one, which is a copy unless there is only a large one."""
    if len(parts[0]) > _SMALL:
        return parts[0]
    # Without `out`, autocast refuses the half dtype that it does not cast to.
    return torch.cat(parts, out=parts[0].new_empty(0))


def _bytes_differ(temporary: Tensor, other: Tensor) -> bool:
    """Compare two flat tensors of one dtype. The first is overwritten."""
    differences = temporary.view(torch.uint8).bitwise_xor_(other.view(torch.uint8))
    return bool(differences.amax())
