"""Pairs cut into batches of bounded size, so that an update's temporaries stay small however large the model is.

A batch is some pieces of pairs, laid end to end. A small pair is one piece, and a large one is cut into several.
`Batch.fill` copies the pieces into one flat tensor, so that a single torch operation can work on all of them.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from .._base import memory
from .._base.copies import copier
from .pairs import Pair, columns_of

# The elements of a batch on the CPU: so few that what one operation has touched is still in cache for the next.
CPU_ELEMENTS = 2**19
# The temporaries of a batch on a device. There it is the number of operations that costs, so batches are large.
DEVICE_BYTES = 240 * 2**20


class Limits(NamedTuple):
    """The most elements that a batch and a piece may have. A piece that is larger than `batch` is a batch by itself."""

    batch: int
    piece: int


def limits_for(average: Tensor, bytes_per_element: int) -> Limits:
    """The limits that suit an average's device.

    Args:
        average: Any one of the averages.
        bytes_per_element: The temporaries that the work needs.
    """
    if not average.is_cpu:
        elements = DEVICE_BYTES // bytes_per_element
        return Limits(batch=elements, piece=elements // 8)  # Smaller pieces leave less of each batch empty.
    return Limits(batch=CPU_ELEMENTS, piece=CPU_ELEMENTS)


class _Window(NamedTuple):
    """Where a piece lies in the memory of its whole source, in elements."""

    strides: tuple[int, ...]
    offset: int


class Piece(NamedTuple):
    """A part of a pair, with its dimensions in the order of the first target's memory.

    It holds views of the targets, but only a description of its part of the source. A view of the source would have
    to be made again for each new one, and would hold a model's memory after the model has moved.
    """

    pair_index: int
    targets: Sequence[Tensor]
    shape: torch.Size
    window: _Window | None  # None if the piece is the whole source, as it is.
    noise_position: int  # Where its first element stands in the stream of rounding noise.
    start: int  # Where its first element stands in the batch.

    def part_of(self, source: Tensor) -> Tensor:
        if self.window is None:
            return source
        return source.as_strided(self.shape, self.window.strides, source.storage_offset() + self.window.offset)


class Batch:
    """Pieces laid end to end, which have `count` elements in all. It holds no source."""

    def __init__(self) -> None:
        self.pieces: list[Piece] = []
        self.count = 0

    @cached_property
    def columns(self) -> list[list[Tensor]]:
        """For each of the averages that a leaf has, the pieces' targets."""
        return columns_of(piece.targets for piece in self.pieces)

    def sources(self, whole_sources: Sequence[Tensor]) -> list[Tensor]:
        """The pieces' parts of these sources, of which there is one for each pair."""
        return [piece.part_of(whole_sources[piece.pair_index]) for piece in self.pieces]

    def parts(self, flat: Tensor) -> list[Tensor]:
        """Views shaped like the pieces, of a flat tensor that starts where its storage does."""
        if flat.device.type in ("lazy", "xla"):  # These backends cannot follow a write through `as_strided`.
            return [flat.narrow(0, piece.start, piece.shape.numel()).view(piece.shape) for piece in self.pieces]
        return [flat.as_strided(shape, strides, start) for shape, strides, start in self._geometry_of_parts]

    @cached_property
    def _geometry_of_parts(self) -> list[tuple[torch.Size, list[int], int]]:
        return [(piece.shape, _contiguous_strides(piece.shape), piece.start) for piece in self.pieces]

    def fill(self, flat: Tensor, tensors: list[Tensor]) -> list[Tensor]:
        """Copy one tensor for each piece into its part of a flat tensor, and return those parts."""
        parts = self.parts(flat)
        copy = copier(flat, tensors[0])
        copy(parts, tensors)
        return parts


def split_into_batches(pairs: Sequence[Pair], limits: Limits) -> list[Batch]:
    """The pairs as batches, in the same order."""
    batches: list[Batch] = []
    for index, pair in enumerate(pairs):
        position = pair.noise_position
        for *targets, source in memory.pieces([*pair.targets, pair.source], limits.piece):
            count = source.numel()
            if not batches or batches[-1].count + count > limits.batch:
                batches.append(Batch())
            batch = batches[-1]
            window = _window_of(source, pair.source)
            batch.pieces.append(Piece(index, targets, source.shape, window, position, batch.count))
            batch.count += count
            position += count
    return batches


def _window_of(part: Tensor, whole: Tensor) -> _Window | None:
    if part is whole:
        return None
    return _Window(part.stride(), int(part.storage_offset() - whole.storage_offset()))


def _contiguous_strides(shape: torch.Size) -> list[int]:
    return [shape[dim + 1 :].numel() for dim in range(len(shape))]
