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
) -> tuple[dict[str, Tensor], list[str]]:
    """For each key the mean of the sources' tensors, and the keys whose means may hold NaN or infinity.

    The weights sum to 1, and the means are at least as wide as `precision`.

    Each source moves the mean towards itself by its part of the weight so far. Unlike a sum that is divided at the
    end, that carries a value exactly if it is the same in every source, as frozen weights and masks are.
    A source whose weight is zero is not read.
    """
    means = _running_means(keys, weights, read, precision, Tensor.lerp_)
    # The quick lerp turns an infinity into NaN, so the few tensors that are not finite are done again with care.
    if not_finite := [key for key in keys if not _is_finite(means[key])]:
        means |= _running_means(not_finite, weights, read, precision, _lerp_keeping_infinities)
    return means, not_finite


def _running_means(
    keys: list[str],
    weights: Sequence[float],
    read: Read,
    precision: torch.dtype,
    lerp: Callable[[Tensor, Tensor, float], object],
) -> dict[str, Tensor]:
    sources = [index for index, weight in enumerate(weights) if weight]
    # Weights may be negative. With the largest first, the weight so far is never zero.
    first, *others = sorted(sources, key=lambda index: -weights[index])
    means = {key: _widened(tensor, precision) for key, tensor in zip(keys, read(first, keys))}
    weight_so_far = weights[first]
    for index in others:
        weight_so_far += weights[index]
        rate = weights[index] / weight_so_far
        for key, tensor in zip(keys, read(index, keys)):
            for mean, piece in zip(_pieces(means[key]), _pieces(tensor)):
                lerp(mean, piece.to(mean.dtype), rate)
    return means


def _is_finite(tensor: Tensor) -> bool:
    """Quick, and also false for values so large that their sum overflows."""
    return math.isfinite(abs(tensor.sum().item()))


def _lerp_keeping_infinities(mean: Tensor, piece: Tensor, rate: float) -> None:
    """Slower than `lerp_`, which subtracts the two and so turns an infinity into NaN."""
    mean.copy_(torch.where(mean == piece, mean, (1 - rate) * mean + rate * piece))


def _widened(tensor: Tensor, precision: torch.dtype) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, precision), copy=True, memory_format=torch.contiguous_format)


def _pieces(tensor: Tensor) -> Sequence[Tensor]:
    if tensor.numel() <= _PIECE:
        return [tensor]
    return tuple(tensor.reshape(-1).split(_PIECE))
