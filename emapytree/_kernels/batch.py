"""Many leaves as one flat tensor, a bounded number of elements at a time, for torch's own operations."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import starmap
from typing import Any

import torch
from torch import Tensor

from .._base import memory
from .._base.copies import copier
from .pairs import Pair

CPU_ELEMENTS = 2**19  # So that what one operation has touched is still in cache for the next.
DEVICE_BYTES = 240 * 2**20  # Of temporaries. On a device it is the number of operations that costs.


class Batch:
    """Pieces of pairs, each in memory order, laid end to end.

    It holds the pieces of the targets, and only how to cut the sources: views of those would have to be made again
    for new ones, and would hold a model's memory after it has moved.
    """

    def __init__(self) -> None:
        self.count = 0
        self.shifts: list[int] = []  # Each piece's position in the stream of noise, less its start in the batch.
        self._targets: list[Sequence[Tensor]] = []
        self._cuts: list[tuple[int, Any]] = []
        self._spans: list[tuple[torch.Size, int]] = []

    def add(self, place: int, whole: Tensor, targets: Sequence[Tensor], source: Tensor, position: int) -> None:
        cut = source is not whole and (source.shape, source.stride(), source.storage_offset() - whole.storage_offset())
        self._cuts.append((place, cut))
        self._targets.append(targets)
        self._spans.append((source.shape, self.count))
        self.shifts.append(position - self.count)
        self.count += source.numel()

    @cached_property
    def columns(self) -> list[list[Tensor]]:
        """For each average, its pieces."""
        return [list(column) for column in zip(*self._targets)]

    def sources(self, wholes: Sequence[Tensor]) -> list[Tensor]:
        return [_piece(wholes[place], *cut) if cut else wholes[place] for place, cut in self._cuts]

    def parts(self, flat: Tensor) -> list[Tensor]:
        """Views shaped like the pieces, of a flat tensor that starts where its storage does."""
        if not flat.is_cpu and flat.device.type in ("lazy", "xla"):  # They cannot follow a write through `as_strided`.
            return [flat.narrow(0, start, shape.numel()).view(shape) for shape, start in self._spans]
        return list(starmap(flat.as_strided, self._layout))

    def fill(self, flat: Tensor, pieces: list[Tensor]) -> list[Tensor]:
        """Copy pieces into their parts of a flat tensor, and return those."""
        parts = self.parts(flat)
        copier(flat, pieces[0])(parts, pieces)
        return parts

    @cached_property
    def _layout(self) -> list[tuple[torch.Size, list[int], int]]:
        strides = {shape: [shape[dim + 1 :].numel() for dim in range(len(shape))] for shape in dict(self._spans)}
        return [(shape, strides[shape], start) for shape, start in self._spans]


def cut(pairs: Sequence[Pair], places: Iterable[int], bytes_each: int, in_place: bool = False) -> list[Batch]:
    """The pairs at these places as batches, for work that needs so many bytes of temporaries an element.

    Work that is usually `in_place` leaves more of the CPU's cache to the pairs, and is quickest on whole tensors.
    """
    if not pairs[0].targets[0].is_cpu:
        limit = DEVICE_BYTES // bytes_each
        largest = limit // 8  # Smaller pieces leave less of each batch empty.
    elif in_place:
        limit, largest = 4 * CPU_ELEMENTS, 8 * CPU_ELEMENTS
    else:
        limit = largest = CPU_ELEMENTS
    found: list[Batch] = []
    for place in places:
        pair = pairs[place]
        position = pair.position
        for *targets, source in memory.pieces([*pair.targets, pair.source], largest):
            if not found or found[-1].count + source.numel() > limit:
                found.append(Batch())
            found[-1].add(place, pair.source, targets, source, position)
            position += source.numel()
    return found


def _piece(whole: Tensor, shape: torch.Size, strides: tuple[int, ...], offset: int) -> Tensor:
    return whole.as_strided(shape, strides, whole.storage_offset() + offset)
