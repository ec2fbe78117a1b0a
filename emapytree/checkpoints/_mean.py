"""The mean of one tensor for `average`, or a refusal if it would not be a working weight."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._base.mean import weighted_means
from ._tensors import AnyTensor, LazyTensor, is_continuous, read


class Mean:
    """Averages a column, which is one tensor as each source has it. Only the sum and one term are in memory."""

    def __init__(self, shares: list[float], labels: list[str], advance: Callable[[int], Any]) -> None:
        self._shares = shares
        self._labels = labels
        self._advance = advance  # Is told the bytes of each finished tensor.
        self._counted = [index for index, share in enumerate(shares) if share]
        self._has_negative_shares = min(shares) < 0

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
        *others, newest = self._counted
        last = read(column[newest])
        is_counter = last.numel() == 1 and last.dtype not in (torch.int8, torch.uint8)
        for index in [] if is_counter else others:
            if not _may_stand_for(last, read(column[index])):
                raise ValueError(
                    f"{name!r} holds integers that differ between {self._labels[index]} and {self._labels[newest]}, "
                    f"as quantized weights and indices do, and those have no mean. Dequantize the sources, or pass "
                    f"dicts without it."
                )
        return last

    def _mean(self, name: str, column: list[AnyTensor]) -> Tensor:
        # Negative shares cancel the leading digits, so they need more.
        precision = torch.float64 if self._has_negative_shares else torch.float32
        means, not_finite = weighted_means([name], self._shares, lambda index, _: [read(column[index])], precision)
        mean = means[name]
        result = mean.to(column[-1].dtype)
        if not_finite:
            self._check_not_diverged(name, column, mean)
        # Only with a negative share can the mean exceed every source.
        if self._has_negative_shares and (result.isinf() & mean.isfinite()).any():
            raise ValueError(f"The mean of {name!r} overflows {result.dtype}. Cast the sources to a wider dtype.")
        return result

    def _check_not_diverged(self, name: str, column: list[AnyTensor], mean: Tensor) -> None:
        """An infinity that every source has, as in a mask, is no fault."""
        shared = mean.isinf()
        for index in self._counted:
            shared &= read(column[index]).isinf()
        for index in self._counted:
            if not (read(column[index]).isfinite() | shared).all():
                raise ValueError(f"{name!r} has NaN or infinity in {self._labels[index]}. Leave that source out.")


def _may_stand_for(last: Tensor, other: Tensor) -> bool:
    """Whether the two are equal, or are counts or flags that have moved in one direction only."""
    if last.dtype in (torch.int64, torch.bool):
        return bool((other <= last).all() or (other >= last).all())
    return torch.equal(other, last)
