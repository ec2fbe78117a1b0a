"""The unit of work that every kernel takes."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from .. import _memory


class Pair(NamedTuple):
    targets: Sequence[Tensor]  # The averages. The nth moves by the nth weight of an update.
    source: Tensor
    averaged: bool  # Else it is copied.
    trained: bool = False
    position: int = 0  # Where the first element stands in the stream of rounding noise.


class Kernel(Protocol):
    """Built from averaged pairs that agree in devices and dtypes.

    Every kernel computes `a += weight * (b - clamp(a))`, where `clamp` limits to the finite range. For
    finite values that is a lerp. An infinite `a` stays so, where a lerp would take inf - inf.
    """

    name: str

    def lerp(self, weights: Sequence[float], seed: int) -> None: ...


def is_flat(pair: Pair) -> bool:
    """Whether a kernel can treat each tensor of the pair as an aligned array, element for element."""
    tensors = [*pair.targets, pair.source]
    return (
        _memory.dense_alike(tensors)
        and not pair.source.is_neg()
        and not any(tensor.data_ptr() % tensor.element_size() for tensor in tensors)
    )


def batches(pairs: Iterable[Pair], limit: int) -> Iterator[list[Pair]]:
    """Lists of at most `limit` elements in all, with large pairs cut up, each piece in memory order."""
    batch: list[Pair] = []
    room = limit
    for pair in pairs:
        position = pair.position
        for *targets, source in _memory.pieces([*pair.targets, pair.source], limit):
            count = source.numel()
            if count > room:
                yield batch
                batch, room = [], limit
            batch.append(Pair(targets, source, pair.averaged, pair.trained, position))
            room -= count
            position += count
    if batch:
        yield batch
