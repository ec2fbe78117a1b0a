"""The arithmetic of `average`."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._base import torch_private
from .._base.reader import Reader
from . import _pieces


class Mean:
    """Sums one piece of one tensor at a time, so its memory depends on neither the sources nor the model."""

    def __init__(self, shares: list[float], reader: Reader, advance: Callable[[int], Any]) -> None:
        # Largest first, so that the partial sums stay away from zero. A source with no share may hold anything.
        self._terms = sorted(((share, index) for index, share in enumerate(shares) if share), reverse=True)
        self._reader, self._advance = reader, advance
        self._buffers, self._lock = _pieces.Buffers(), threading.Lock()
        self.unequal: set[str] = set()  # The tensors of integers that differ between sources.
        self.not_finite: dict[str, int] = {}  # The tensors to which a source brought NaN or infinity, and its index.
        self.overflowed: set[str] = set()  # Those whose mean is too large for their dtype.
        self._is_plain_sum = len({share for share, _ in self._terms}) == 1 < len(self._terms)

    def item(self, name: str, column: list[Any]) -> Any:
        """The mean of one key's value in every source."""
        last = column[-1]
        if not isinstance(last, Tensor):
            return last
        can_be_cut = all(_pieces.can_be_cut(tensor, self._reader) for tensor in column)
        return _pieces.Item(last.shape, last.dtype, functools.partial(self._piece, name, column), can_be_cut)

    def _piece(self, name: str, column: list[Tensor], span: slice) -> Tensor:
        last, count = column[-1], span.stop - span.start
        scratch = self._buffers.get("read", last.dtype, count)
        read = functools.partial(_pieces.read, span=span, reader=self._reader, scratch=scratch)
        if len(column) > 1 and (last.is_floating_point() or last.is_complex()):
            part = None
            if self._is_plain_sum and last.dtype in (torch.float32, torch.float64):
                part = self._plain_mean(column, span, scratch)
            elif self._terms[-1][0] > 0 and last.dtype in (torch.float16, torch.bfloat16):
                part = self._wider_sum(column, read, scratch)
            part = self._running_mean(column, read, scratch) if part is None else part
            if not np.isfinite(part.numpy()).all():
                part = self._mean_with_infinities(name, column, read)
            if self._terms[-1][0] < 0 and last.is_floating_point():  # Only then can it exceed every source.
                sizes = np.abs(part.numpy())
                if np.isfinite(sizes[sizes > torch.finfo(last.dtype).max]).any():
                    self.overflowed.add(name)
        else:
            part = read(last, scratch=self._buffers.get("last", last.dtype, count))
            others = column[:-1] if last.numel() > 1 else []  # A single integer is a counter.
            if name not in self.unequal and not all(torch.equal(read(other), part) for other in others):
                self.unequal.add(name)
        with self._lock:
            self._advance(count * last.element_size())
        return part

    def _plain_mean(self, column: list[Tensor], span: slice, scratch: Tensor) -> Tensor | None:
        """For equal shares: one addition for each source, straight from its file.

        A sum would round the values that are equal in all sources, so these are followed and put back. If they are
        many but not all, the result is None.
        """
        mean = self._buffers.get("mean", scratch.dtype, len(scratch))
        total, spare = mean.numpy(), scratch.numpy()

        def read(tensor: Tensor, into: np.ndarray[Any, Any] = spare) -> Any:
            if tensor.is_contiguous() and self._reader.read_into(into, tensor, span.start):
                return into
            return _pieces.read(tensor, span, self._reader, scratch).resolve_neg().numpy()

        first, second, *others = (column[index] for _, index in self._terms)
        with np.errstate(all="ignore"):
            a, b = read(first, total), read(second)
            same = a == b
            count = np.count_nonzero(same)
            if count == len(same):
                total[:] = a
                return mean if all((read(tensor) == total).all() for tensor in others) else None
            if count > len(same) // 16:
                return None
            places = np.flatnonzero(same if count else same[:0])
            values = a[places]
            np.add(a, b, out=total)
            for part in map(read, others):
                total += part
                if len(places):
                    same = part[places] == values
                    places, values = places[same], values[same]
            total /= len(self._terms)
        total[places] = values
        return mean

    def _wider_sum(self, column: list[Tensor], read: Callable[..., Tensor], scratch: Tensor) -> Tensor:
        """For 16 bits. Rounding the result back restores a value that is the same in every source."""
        mean = self._buffers.get("mean", torch.float32, len(scratch))
        means, in_scratch = _pieces.cut(mean), _pieces.cut(scratch)
        (largest, first), *others = self._terms
        _pieces.copy(mean, read(column[first]))
        for share, index in others:
            part = read(column[index])
            torch_private.foreach_add_(
                means, in_scratch if part is scratch else _pieces.cut(part), alpha=share / largest
            )
        np.divide(mean.numpy(), sum(share / largest for share, _ in self._terms), out=mean.numpy())
        return mean

    def _running_mean(self, column: list[Tensor], read: Callable[..., Tensor], scratch: Tensor) -> Tensor:
        """Which leaves a value exact if it is the same in every source."""
        dtype = scratch.dtype
        wide = torch.complex64 if dtype.is_complex else torch.float32
        if dtype.itemsize > wide.itemsize or self._terms[-1][0] < 0:  # Negative shares cancel the leading digits.
            wide = torch.complex128 if dtype.is_complex else torch.float64
        mean = self._buffers.get("mean", wide, len(scratch))
        means, in_scratch = _pieces.cut(mean), _pieces.cut(scratch)
        widened = _pieces.cut(self._buffers.get("widened", wide, len(scratch))) if dtype != wide else ()
        (total, first), *others = self._terms
        if (part := read(column[first], scratch=scratch if widened else mean)) is not mean:
            _pieces.copy(mean, part)
        for share, index in others:
            part, total = read(column[index]), total + share
            parts = in_scratch if part is scratch else _pieces.cut(part)
            if widened:
                torch_private.foreach_copy_(widened, parts)
            torch_private.foreach_lerp_(means, widened or parts, share / total)
        return mean

    def _mean_with_infinities(self, name: str, column: list[Tensor], read: Callable[..., Tensor]) -> Tensor:
        """The plain sum, in which no infinity is subtracted from itself."""
        first = read(column[self._terms[0][1]])
        first = first.to(torch.complex128 if first.is_complex() else torch.float64, copy=True)
        total, same = torch.zeros_like(first), torch.ones_like(first, dtype=torch.bool)
        finite = first.isfinite()
        for share, index in self._terms:
            part = read(column[index]).to(first.dtype)
            total.add_(part, alpha=share)
            same &= part == first
            if (differs := part.isfinite() != finite).any():  # A mask may be infinite in every source.
                self.not_finite.setdefault(name, index if finite[differs].any() else self._terms[0][1])
        return torch.where(same, first, total)
