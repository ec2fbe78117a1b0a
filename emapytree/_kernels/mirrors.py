"""Cast copies of averages, which the view runs on, from torch's own operations.

A mirror equals its average, rounded to nearest, unless its user has written to it. So an element that differs is an
edit: it replaces the average's before an update, and afterwards the mirror is written again.
"""

from collections.abc import Iterable
from functools import cached_property
from itertools import starmap
from typing import Any

import torch
from torch import Tensor

from .._base.copies import copier
from .._base.torch_private import foreach_copy_
from .batch import Batch, cut
from .pairs import Pair

_SMALL = 2**14  # Pieces up to this size are joined, which is cheaper than a comparison of each.

# Flat views of averages and of their mirrors, which are compared in one go.
Run = tuple[list[Tensor], list[Tensor]]


class Mirrors:
    """(average, mirror) pairs, grouped by devices and dtypes. Both methods need inference mode, and can be repeated."""

    def __init__(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
        groups: dict[tuple[Any, ...], tuple[list[Tensor], list[Tensor]]] = {}
        for average, mirror in pairs:
            if average.numel():
                key = average.device, average.dtype, mirror.device, mirror.dtype
                averages, mirrors = groups.setdefault(key, ([], []))
                averages.append(average)
                mirrors.append(mirror)
        self.groups = list(groups.values())

    def copy_edits(self) -> None:
        for batch, mirrors, runs in self._batches:
            if runs is None or any(starmap(_differ, runs)):
                _copy_edits(batch, batch.columns[0], batch.sources(mirrors))

    def write(self) -> None:
        for averages, mirrors in self.groups:
            copier(mirrors[0], averages[0])(mirrors, averages)

    @cached_property
    def _batches(self) -> list[tuple[Batch, list[Tensor], list[Run] | None]]:
        found = []
        for averages, mirrors in self.groups:
            pairs = [Pair([average], mirror, True) for average, mirror in zip(averages, mirrors)]
            bytes_each = 2 * averages[0].element_size() + 2 * mirrors[0].element_size() + 1
            found += [(batch, mirrors, _runs(batch, mirrors)) for batch in cut(pairs, range(len(pairs)), bytes_each)]
        return found


def copy_edits(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    """For each (average, mirror), take what was written to the mirror into the average. Needs inference mode."""
    Mirrors(pairs).copy_edits()


def _runs(batch: Batch, mirrors: list[Tensor]) -> list[Run] | None:
    """How to learn that a batch has no edits, as is usual, without copying it. None where looking would not pay."""
    pieces = list(zip(batch.columns[0], batch.sources(mirrors)))
    if not all(tensor.is_cpu and tensor.is_contiguous() for piece in pieces for tensor in piece):
        return None
    flat = [(average.view(-1), mirror.view(-1)) for average, mirror in pieces]
    small = [piece for piece in flat if len(piece[0]) <= _SMALL]
    runs = [([average], [mirror]) for average, mirror in flat if len(average) > _SMALL]
    return [*runs, ([average for average, _ in small], [mirror for _, mirror in small])] if small else runs


def _differ(averages: list[Tensor], mirrors: list[Tensor]) -> bool:
    values, shown = (parts[0] if len(parts[0]) > _SMALL else _joined(parts) for parts in (averages, mirrors))
    rounded = values.to(shown.dtype, copy=True)
    return bool(rounded.view(torch.uint8).bitwise_xor_(shown.view(torch.uint8)).amax())


def _joined(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts, out=parts[0].new_empty(0))  # Without `out`, autocast refuses the other half dtype.


def _copy_edits(batch: Batch, averages: list[Tensor], mirrors: list[Tensor]) -> None:
    values = averages[0].new_empty(batch.count)
    shown = values.new_empty(batch.count, dtype=mirrors[0].dtype)
    results = batch.fill(values, averages)
    batch.fill(shown, mirrors)
    rounded = values.to(shown.dtype)
    # Edits are rare, and on the CPU a comparison of bytes is many times faster than `where`.
    if not values.is_cpu or (rounded.view(torch.uint8) ^ shown.view(torch.uint8)).amax():
        torch.where(shown == rounded, values, shown.to(values.dtype), out=values)
        foreach_copy_(averages, results)
