"""The weighted mean of saved tensors, for `checkpoints.average` and for post-hoc synthesis."""

import math
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

_PIECE = 2**20  # Elements at a time, so that temporaries stay small.

# Takes a source's index and some keys, and gives its tensors under those keys, on the CPU.
Read = Callable[[int, list[str]], Iterable[Tensor]]


def weighted_means(
    keys: list[str], weights: Sequence[float], read: Read, precision: torch.dtype = torch.float32
) -> dict[str, Tensor]:
    """For each key, the mean of the sources' tensors, at least as wide as `precision`. The weights sum to 1.

    Each source moves the mean towards itself by its part of the weight so far. Unlike a sum that is divided at the
    end, that carries a value exactly if it is the same in every source, as frozen weights and masks are.
    A source whose weight is zero is not read.
    """
    # With the largest first, the weight so far is never zero.
    order = sorted((index for index, weight in enumerate(weights) if weight), key=lambda index: -weights[index])

    def means_by(move: Callable[[Tensor, Tensor, float], object], keys: list[str]) -> dict[str, Tensor]:
        means = {key: _widened(tensor, precision) for key, tensor in zip(keys, read(order[0], keys))}
        total = weights[order[0]]
        for index in order[1:]:
            total += weights[index]
            for key, tensor in zip(keys, read(index, keys)):
                for mean, piece in zip(_pieces(means[key]), _pieces(tensor)):
                    move(mean, piece.to(mean.dtype), weights[index] / total)
        return means

    means = means_by(Tensor.lerp_, keys)
    not_finite = [key for key in keys if not is_finite(means[key])]
    return means | means_by(_lerp_keeping_infinities, not_finite) if not_finite else means


def is_finite(tensor: Tensor) -> bool:
    """Quick, and also false for values so large that their sum overflows."""
    return math.isfinite(abs(tensor.sum().item()))


def _lerp_keeping_infinities(mean: Tensor, piece: Tensor, rate: float) -> None:
    """Slower than `lerp_`, which subtracts the two and so turns an infinity into NaN."""
    mean.copy_(torch.where(mean == piece, mean, (1 - rate) * mean + rate * piece))


def _widened(tensor: Tensor, precision: torch.dtype) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, precision), copy=True, memory_format=torch.contiguous_format)


def _pieces(tensor: Tensor) -> Sequence[Tensor]:
    return tensor.reshape(-1).split(_PIECE) if tensor.numel() > _PIECE else [tensor]
