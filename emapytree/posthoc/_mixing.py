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

_PIECE = 2**17


class Term(NamedTuple):
    """One profile of one snapshot."""

    snapshot: Snapshot
    profile: int

    def tensors(self, paths: list[str]) -> Iterator[Tensor]:
        return _snapshots.tensors(self.snapshot.path, [f"{self.profile}/{path}" for path in paths])


class Mix:
    """The weighted sum of some terms, which are read one file at a time. The coefficients sum to 1."""

    def __init__(self, paths: list[str], terms: list[Term], coefficients: list[float]) -> None:
        # For each leaf that is saved in 16 bits, (coefficient * eps) ** 2 by the index of the term.
        variances: dict[str, dict[int, float]] = {}

        def read(index: int, paths: list[str]) -> Iterator[Tensor]:
            for path, tensor in zip(paths, terms[index].tensors(paths)):
                if tensor.element_size() < 4:
                    variances.setdefault(path, {})[index] = (coefficients[index] * _eps(tensor)) ** 2
                yield tensor

        self.means = weighted_means(paths, coefficients, read)
        self._rounding = {path: sum(by_term.values()) for path, by_term in variances.items()}

    def rounding(self, first: Term, second: Term) -> float:
        """The error to expect of rounding, as a share of the distance that two terms had before theirs."""
        if not self._rounding:
            return 0.0
        paths = list(self.means)
        error = noise = apart = 0.0
        for path, *pair in zip(paths, first.tensors(paths), second.tensors(paths)):
            for mean, one, other in memory.pieces([self.means[path], *pair], _PIECE):
                apart += _squares(one.to(mean.dtype) - other)
                # What is the same in every snapshot has nothing for the coefficients to amplify.
                if path in self._rounding and bool((mean != one).any() or (other != one).any()):
                    # Rounding is uniform over a gap of eps times the power of two below the value.
                    spread = _squares(mean.abs().log2().floor().exp2()) / 12
                    error += spread * self._rounding[path]
                    noise += spread * (_eps(one) ** 2 + _eps(other) ** 2)
        # Values far apart gain the variance of both roundings. Close ones differ by a whole gap, but only rarely.
        distance = apart - noise if apart >= 2 * noise else apart**2 / (4 * noise)
        return math.sqrt(error / distance) if distance else math.inf if error else 0.0


def _eps(tensor: Tensor) -> float:
    return torch.finfo(tensor.dtype).eps


def _squares(tensor: Tensor) -> float:
    return float(tensor.abs().nan_to_num(0, 0, 0).double().square().sum())
