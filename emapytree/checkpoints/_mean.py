"""The mean of each tensor for `average`, and the warnings about what was met on the way."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._base.errors import names, warn
from .._base.mean import weighted_means
from ._tensors import AnyTensor, LazyTensor, is_continuous, read


class Mean:
    """Averages a column, which is one tensor as each source has it. Only the sum and one term are in memory."""

    def __init__(self, shares: list[float], labels: list[str], advance: Callable[[int], Any]) -> None:
        self._shares = shares
        self._labels = labels
        self._advance = advance  # Is told the bytes of each finished tensor.
        self._has_negative_shares = min(shares) < 0
        self._unequal: set[str] = set()  # The tensors of integers that differ between sources.
        self._not_finite: dict[str, str] = {}  # The tensors to which a source brought NaN or infinity, and its label.
        self._overflowed: set[str] = set()  # Those whose mean is too large for their dtype.

    def of(self, name: str, column: list[Any]) -> Any:
        """The mean, to be computed when it is read. A module's extra state is the last source's."""
        last = column[-1]
        if name.endswith("_extra_state"):
            return last
        return LazyTensor(last.shape, last.dtype, functools.partial(self._compute, name, column))

    def _compute(self, name: str, column: list[AnyTensor]) -> Tensor:
        result = self._mean(name, column) if is_continuous(column[-1]) else self._last(name, column)
        self._advance(result.nbytes)
        return result

    def _last(self, name: str, column: list[AnyTensor]) -> Tensor:
        last = read(column[-1])
        is_counter = last.numel() == 1
        if not is_counter and not all(torch.equal(read(other), last) for other in column[:-1]):
            self._unequal.add(name)
        return last

    def _mean(self, name: str, column: list[AnyTensor]) -> Tensor:
        # Negative shares cancel the leading digits, so they need more.
        precision = torch.float64 if self._has_negative_shares else torch.float32
        means, not_finite = weighted_means([name], self._shares, lambda index, _: [read(column[index])], precision)
        mean = means[name]
        result = mean.to(column[-1].dtype)
        if not_finite:
            self._find_diverged(name, column)
        # Only with a negative share can the mean exceed every source.
        if self._has_negative_shares and (result.isinf() & mean.isfinite()).any():
            self._overflowed.add(name)
        return result

    def _find_diverged(self, name: str, column: list[AnyTensor]) -> None:
        """Note a source that is not finite where another is. A mask may be infinite in every source."""
        first, *others = (index for index, share in enumerate(self._shares) if share)
        finite = read(column[first]).isfinite()
        for index in others:
            differs = read(column[index]).isfinite() != finite
            if differs.any():
                self._not_finite[name] = self._labels[index if finite[differs].any() else first]
                return

    def warn(self) -> None:
        """Call this once every tensor has been read."""
        if self._not_finite:
            warn(
                f"the mean of {names(sorted(self._not_finite))} has NaN or infinity, from "
                f"{names(sorted(set(self._not_finite.values())))}. If the run diverged there, leave those sources out."
            )
        if self._overflowed:
            warn(f"the mean of {names(sorted(self._overflowed))} overflows its dtype. Cast the sources to a wider one.")
        if self._unequal:
            warn(
                f"{names(sorted(self._unequal))} hold integers that differ between the sources, and are taken from the "
                f"last. If they are quantized weights, the result is not their mean: dequantize the sources first."
            )
