"""The weighted sum of saved profiles, and how much of it is their rounding."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .._base import memory
from .._base.mean import weighted_means
from . import _snapshots
from ._history import Snapshot

_PIECE = 2**17  # Elements at a time, so that temporaries stay small.


class Term(NamedTuple):
    """One profile of one snapshot."""

    snapshot: Snapshot
    profile: int

    def tensors(self, paths: list[str]) -> Iterator[Tensor]:
        """The profile's averages of these leaves, one at a time."""
        keys = [_snapshots.key(path, self.profile) for path in paths]
        return _snapshots.tensors(self.snapshot.path, keys)


class Mix:
    """The weighted sum of some terms, which are read one file at a time. The coefficients sum to 1."""

    def __init__(self, paths: list[str], terms: list[Term], coefficients: list[float]) -> None:
        # For each leaf that is saved in 16 bits, what each term's rounding adds to the sum's relative variance. It is
        # kept by the term's index, because a leaf that has infinities is read twice.
        variances: dict[str, dict[int, float]] = {}

        def read(index: int, paths: list[str]) -> Iterator[Tensor]:
            for path, tensor in zip(paths, terms[index].tensors(paths)):
                if tensor.element_size() < 4:
                    variances.setdefault(path, {})[index] = (coefficients[index] * _eps(tensor)) ** 2
                yield tensor

        self.means, _ = weighted_means(paths, coefficients, read)
        self._variances = {path: sum(by_term.values()) for path, by_term in variances.items()}

    def rounding(self, first: Term, second: Term) -> float:
        """The error to expect of rounding, as a share of the distance that two terms had before they were rounded."""
        if not self._variances:
            return 0.0
        # All three are sums of squares over every element.
        error = 0.0  # What rounding is expected to have done to the mix.
        apart = 0.0  # How far apart the two terms are, as saved.
        noise = 0.0  # What rounding is expected to have done to those two.
        paths = list(self.means)
        for path, *pair in zip(paths, first.tensors(paths), second.tensors(paths)):
            for mean, one, other in memory.pieces([self.means[path], *pair], _PIECE):
                apart += _sum_of_squares(one.to(mean.dtype) - other)
                if path in self._variances and _has_moved(mean, one, other):
                    scale = _rounding_scale(mean)
                    error += scale * self._variances[path]
                    noise += scale * (_eps(one) ** 2 + _eps(other) ** 2)
        if distance := _before_rounding(apart, noise):
            return math.sqrt(error / distance)
        return math.inf if error else 0.0


def _has_moved(mean: Tensor, one: Tensor, other: Tensor) -> bool:
    """What is the same in every snapshot is rounded the same way in each, and the coefficients cannot amplify that."""
    return bool((mean != one).any() or (other != one).any())


def _rounding_scale(values: Tensor) -> float:
    """The total variance of rounding these values, over eps squared.

    The error is uniform over a gap of eps times the power of two below the value, and so has a twelfth of that gap's
    square for its variance.
    """
    powers_of_two = values.abs().log2().floor().exp2()
    return _sum_of_squares(powers_of_two) / 12


def _before_rounding(apart: float, noise: float) -> float:
    """An estimate of the squared distance that two tensors had, from that of their rounded values."""
    if apart >= 2 * noise:
        return apart - noise  # Values that are far apart gain the variance of both roundings.
    return apart**2 / (4 * noise)  # Close values come to differ by a whole gap, but only rarely.


def _eps(tensor: Tensor) -> float:
    return torch.finfo(tensor.dtype).eps


def _sum_of_squares(tensor: Tensor) -> float:
    """Over the finite elements."""
    return float(tensor.abs().nan_to_num(0, 0, 0).double().square().sum())
