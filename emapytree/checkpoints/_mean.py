"""The arithmetic of `average`."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._base import torch_private
from .._base.reader import Reader
from . import _pieces

# In every source, a tensor, or some that count as one.
Column = Sequence[Tensor | list[Tensor]]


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
        self._uncounted: dict[str, int] = {}  # Bytes. A bundle is computed once for each file that it is part of.
        self._is_plain_sum = len({share for share, _ in self._terms}) == 1 < len(self._terms)

    def items(self, columns: dict[str, list[Any]]) -> dict[str, Any]:
        """For each key, the mean of its value in every source."""
        items = {name: self._item(name, column) for name, column in columns.items()}
        small = {name: item for name, item in items.items() if len(columns[name]) > 1 and _is_small_float(item)}
        for names in _bundles(small):
            piece, start = functools.partial(self._bundle, {name: columns[name] for name in names}), 0
            for name in names:
                items[name].piece, items[name].start = piece, start
                start += items[name].count
        return items

    def _item(self, name: str, column: list[Any]) -> Any:
        last = column[-1]
        if not isinstance(last, Tensor):
            return last
        self._uncounted[name] = last.nbytes
        can_be_cut = all(_pieces.can_be_cut(tensor, self._reader) for tensor in column)
        return _pieces.Item(last.shape, last.dtype, functools.partial(self._piece, name, column), can_be_cut)

    def _piece(self, name: str, column: list[Tensor], span: slice) -> Tensor:
        last, count = column[-1], span.stop - span.start
        scratch = self._buffers.get("read", last.dtype, count)
        read = functools.partial(_pieces.read, span=span, reader=self._reader, scratch=scratch)
        if len(column) > 1 and (last.is_floating_point() or last.is_complex()):
            part = self._finite_mean(column, span, scratch)
            if not np.isfinite(part.numpy()).all():
                part = self._mean_with_infinities(name, column, read)
            if self._overflows(part, last.dtype):
                self.overflowed.add(name)
        else:
            part = read(last, scratch=self._buffers.get("last", last.dtype, count))
            others = column[:-1] if last.numel() > 1 else []  # A single integer is a counter.
            if name not in self.unequal and not all(torch.equal(read(other), part) for other in others):
                self.unequal.add(name)
        self._count({name: count * last.element_size()})
        return part

    def _count(self, sizes: dict[str, int]) -> None:
        with self._lock:
            sizes = {name: min(size, self._uncounted[name]) for name, size in sizes.items()}
            for name, size in sizes.items():
                self._uncounted[name] -= size
            self._advance(sum(sizes.values()))

    def _bundle(self, columns: dict[str, list[Tensor]], _: slice) -> Tensor:
        """Small tensors of one dtype as one piece, since for each of them Python would take longer than the sum."""
        joined = [list(tensors) for tensors in zip(*columns.values())]
        dtype, counts = joined[-1][0].dtype, list(map(Tensor.numel, joined[-1]))
        result = self._buffers.get("bundle", dtype, sum(counts))
        part = self._finite_mean(joined, slice(0, len(result)), result)
        if np.isfinite(part.numpy()).all() and not self._overflows(part, dtype):
            self._count({name: column[-1].nbytes for name, column in columns.items()})
            return part if part.dtype == dtype else _pieces.copy(result, part)
        for (name, column), own in zip(columns.items(), result.split(counts)):  # To learn which it is.
            _pieces.copy(own, self._piece(name, column, slice(0, len(own))))
        return result

    def _finite_mean(self, column: Column, span: slice, scratch: Tensor) -> Tensor:
        """Right wherever it is finite."""
        read = functools.partial(_pieces.read, span=span, reader=self._reader, scratch=scratch)
        part = None
        if self._is_plain_sum and scratch.dtype in (torch.float32, torch.float64):
            part = self._plain_mean(column, span, scratch)
        elif self._terms[-1][0] > 0 and scratch.dtype in (torch.float16, torch.bfloat16):
            part = self._wider_sum(column, read, scratch)
        return self._running_mean(column, read, scratch) if part is None else part

    def _overflows(self, part: Tensor, dtype: torch.dtype) -> bool:
        if self._terms[-1][0] > 0 or dtype.is_complex:  # Only with a negative share can it exceed every source.
            return False
        sizes = np.abs(part.numpy())
        return bool(np.isfinite(sizes[sizes > torch.finfo(dtype).max]).any())

    def _plain_mean(self, column: Column, span: slice, scratch: Tensor) -> Tensor | None:
        """For equal shares: one addition for each source.

        A sum would round the values that are equal in all sources, so these are followed and put back. If they are
        many but not all, the result is None.
        """
        mean = self._buffers.get("mean", scratch.dtype, len(scratch))
        total, spare = mean.numpy(), scratch.numpy()

        def read(tensor: Any, into: np.ndarray[Any, Any] = spare) -> Any:
            if _pieces.read_into(into, tensor, span, self._reader):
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

    def _wider_sum(self, column: Column, read: Callable[..., Tensor], scratch: Tensor) -> Tensor:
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

    def _running_mean(self, column: Column, read: Callable[..., Tensor], scratch: Tensor) -> Tensor:
        """Which leaves a value exact if it is the same in every source."""
        dtype = scratch.dtype
        wide = torch.complex64 if dtype.is_complex else torch.float32
        if dtype.itemsize > wide.itemsize or self._terms[-1][0] < 0:  # Negative shares cancel the leading digits.
            wide = torch.complex128 if dtype.is_complex else torch.float64
        mean = self._buffers.get("mean", wide, len(scratch))
        means, in_scratch = _pieces.cut(mean), _pieces.cut(scratch)
        spare = self._buffers.get("widened", wide, len(scratch)) if dtype != wide else None
        widened = () if spare is None else _pieces.cut(spare)
        (total, first), *others = self._terms
        if (part := read(column[first], scratch=scratch if widened else mean)) is not mean:
            _pieces.copy(mean, part)
        for share, index in others:
            part, total = read(column[index]), total + share
            parts = in_scratch if part is scratch else _pieces.cut(part)
            if widened:
                torch_private.foreach_copy_(widened, parts)
            torch_private.foreach_lerp_(means, widened or parts, share / total)
        if others:  # A lerp turns -0.0 into 0.0.
            values, last = (t.resolve_conj().resolve_neg().numpy() for t in (mean, part if spare is None else spare))
            values, last = values.view(values.real.dtype), np.ascontiguousarray(last).view(last.real.dtype)
            if (zeros := values == 0).any():
                np.copysign(values, last, out=values, where=zeros)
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


def _is_small_float(item: Any) -> bool:
    is_float = isinstance(item, _pieces.Item) and (item.dtype.is_floating_point or item.dtype.is_complex)
    return is_float and item.can_be_cut and 0 < item.count <= _pieces.PIECE // 2


def _bundles(items: dict[str, _pieces.Item]) -> list[list[str]]:
    """Names of two or more items of one dtype that fit into a piece."""
    found: list[list[str]] = []
    filling: dict[torch.dtype, tuple[list[str], int]] = {}
    for name, item in items.items():
        names, room = filling.get(item.dtype, ([], 0))
        if item.count > room:
            names, room = [], _pieces.PIECE
            found.append(names)
        names.append(name)
        filling[item.dtype] = names, room - item.count
    return [names for names in found if names[1:]]
