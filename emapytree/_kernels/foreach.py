"""The kernel for every device, dtype and layout, from torch's own operations. It also makes all copies.

Most pairs take one pass of torch's lerp or copy. The others are computed in scratch memory, a batch at a time:

- The suspects, which may have values that are not finite. See watch.py.
- Averages in half precision, which are computed in float32 and rounded stochastically, and complex ones.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial

import torch
from torch import Tensor

from .._base.copies import copier
from .._base.torch_private import foreach_add_, foreach_lerp_, foreach_mul_
from . import rounding
from .batch import Batch, limits_for, split_into_batches
from .flag import Flag
from .pairs import NO_SOURCE, Pair, Step, columns_of, pick

# The temporaries of an element that is computed, in rows of scratch. The masks of a suspect take as much again.
_SCRATCH_ROWS = 3


class Foreach:
    """A `Kernel` that holds its pairs and their current sources. With `copies`, it copies whatever the rates are."""

    name = "foreach"
    is_fused = False

    def __init__(self, pairs: Sequence[Pair], places: Sequence[int], flag: Flag | None, copies: bool = False) -> None:
        self.copies = copies
        self._unbound_pairs = [pair.with_source(NO_SOURCE) for pair in pairs]
        self._sources = [pair.source for pair in pairs]
        self._places = places
        self._flag = flag

        target = pairs[0].targets[0]
        self._copy = copier(target, pairs[0].source)
        self._on_cpu = target.is_cpu
        self._can_lerp = target.dtype in (torch.float32, torch.float64)
        self._converts_sources = pairs[0].source.dtype != target.dtype
        self._sort(frozenset())

    def rebind(self, sources: Sequence[Tensor] | None) -> bool:
        self._sources = list(sources or ())
        return True

    def steps(self, rates: Sequence[float], seed: int, suspects: frozenset[int]) -> Iterator[Step]:
        if suspects != self._sorted_for:
            self._sort(suspects)
        if self._ordinary.indices:
            yield from self._ordinary_steps(rates, seed)
        if self._suspect.indices:
            for batch, scratch in self._suspect.batches(self._sources, 2 * _SCRATCH_ROWS):
                for targets, rate in zip(batch.columns, rates):
                    yield self._suspect_step(batch, targets, rate, seed, scratch)

    def _sort(self, suspects: frozenset[int]) -> None:
        ordinary = [index for index, place in enumerate(self._places) if place not in suspects]
        others = [index for index, place in enumerate(self._places) if place in suspects]
        self._ordinary = _Selection(self._unbound_pairs, ordinary)
        self._suspect = _Selection(self._unbound_pairs, others)
        self._sorted_for = suspects

    def _ordinary_steps(self, rates: Sequence[float], seed: int) -> Iterator[Step]:
        ordinary = self._ordinary
        # From a rate of 0.5, torch's lerp uses another formula, and so rounds differently from the Numba kernel.
        may_lerp = self._can_lerp and not (self._on_cpu and max(rates) >= 0.5)
        if self.copies:
            for targets in ordinary.columns:
                yield partial(self._copy, targets, pick(self._sources, ordinary.indices))
        elif may_lerp and not self._converts_sources:
            for targets, rate in zip(ordinary.columns, rates):
                yield partial(foreach_lerp_, targets, pick(self._sources, ordinary.indices), rate)
        elif may_lerp:
            for batch, scratch in ordinary.batches(self._sources, _SCRATCH_ROWS):
                converted = batch.fill(scratch.row(0, batch), batch.sources(self._sources))
                for targets, rate in zip(batch.columns, rates):
                    yield partial(foreach_lerp_, targets, converted, rate)
        else:
            for batch, scratch in ordinary.batches(self._sources, _SCRATCH_ROWS):
                for targets, rate in zip(batch.columns, rates):
                    yield self._computed_step(batch, targets, rate, seed, scratch)

    def _computed_step(self, batch: Batch, targets: list[Tensor], rate: float, seed: int, scratch: "_Scratch") -> Step:
        """Compute new averages from finite values, and return the step that writes them."""
        values = scratch.row(0, batch)
        live = scratch.row(1, batch)
        results = batch.fill(values, targets)
        batch.fill(live, batch.sources(self._sources))
        _lerp_(values, live, rate)
        _round_(values, targets[0].dtype, batch, seed, scratch)
        return partial(copier(targets[0], values), targets, results)

    def _suspect_step(self, batch: Batch, targets: list[Tensor], rate: float, seed: int, scratch: "_Scratch") -> Step:
        """Compute new averages from any values, by the rules of `Kernel`, and return the step that writes them."""
        values = scratch.row(0, batch)
        live = scratch.row(1, batch)
        old = scratch.row(2, batch)
        results = batch.fill(values, targets)
        batch.fill(live, batch.sources(self._sources))
        if self._on_cpu and torch.equal(values, live):  # This spares a constant mask the selections, which are slow.
            return _write_nothing
        old.copy_(values)

        if self.copies:
            values.copy_(live)
        else:
            _lerp_(values, live.clone(), rate)
            takes_live = old.isinf() if self._flag is None else ~old.isfinite()
            torch.where(takes_live, live, values, out=values)
        if self._flag is not None:
            is_left_out = ~live.isfinite() if self._unbound_pairs[0].averaged else live.isnan()
            torch.where(is_left_out, old, values, out=values)
            self._report(is_left_out & (live != old), batch, self._flag)
        if not self.copies:
            _round_(values, targets[0].dtype, batch, seed, scratch)
        return partial(copier(targets[0], values), targets, results)

    def _report(self, marked: Tensor, batch: Batch, flag: Flag) -> None:
        """Raise the flag for a pair that has a marked element, if there is one, without asking the device which."""
        numbers = marked.int()
        foreach_mul_(batch.parts(numbers), [self._places[piece.place] + 1 for piece in batch.pieces])
        torch.maximum(flag.word, numbers.max(), out=flag.word)


class _Selection:
    """The pairs at some indices, as whole columns or cut into batches. It holds no source."""

    def __init__(self, unbound_pairs: list[Pair], indices: list[int]) -> None:
        self.indices = indices
        self._unbound_pairs = unbound_pairs
        self._batches: list[Batch] = []

    @cached_property
    def columns(self) -> list[list[Tensor]]:
        return columns_of(self._unbound_pairs[index].targets for index in self.indices)

    def batches(self, sources: list[Tensor], rows: int) -> list[tuple[Batch, "_Scratch"]]:
        """Batches for work that needs so many rows of temporaries, each with the scratch that they all share."""
        target = self._unbound_pairs[0].targets[0]
        dtype = _working_dtype(target.dtype)
        if not self._batches:
            pairs = [pair.with_source(source) for pair, source in zip(self._unbound_pairs, sources)]
            self._batches = split_into_batches(pairs, self.indices, limits_for(target, rows * dtype.itemsize))
        scratch = _Scratch(max(batch.count for batch in self._batches), dtype, target.device)
        return [(batch, scratch) for batch in self._batches]


class _Scratch:
    """The temporaries of one update: numbered flat rows, allocated on first use and shared by all its batches."""

    def __init__(self, length: int, dtype: torch.dtype, device: torch.device) -> None:
        self._length = length
        self._dtype = dtype
        self._device = device
        self._rows: dict[int, Tensor] = {}

    def row(self, number: int, batch: Batch) -> Tensor:
        if number not in self._rows:
            self._rows[number] = torch.empty(self._length, dtype=self._dtype, device=self._device)
        return self._rows[number][: batch.count]


def _working_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype itself, or single precision if it has less."""
    if dtype in (torch.float64, torch.complex128):
        return dtype
    return torch.complex64 if dtype.is_complex else torch.float32


def _write_nothing() -> None:
    """A step that keeps the number of steps the same."""


def _lerp_(values: Tensor, live: Tensor, rate: float) -> None:
    """`values += rate * (live - values)`, rounded as in the fused kernels. `live` is overwritten."""
    if values.is_complex():  # A complex product would carry an infinity in one part into the other, as a NaN.
        values = torch.view_as_real(values)
        live = torch.view_as_real(live)
    values.add_(live.sub_(values), alpha=rate)


def _round_(values: Tensor, dtype: torch.dtype, batch: Batch, seed: int, scratch: _Scratch) -> None:
    """Round a batch's values stochastically if `dtype` is half precision. Rows 1 and 2 are overwritten."""
    if dtype not in rounding.DROPPED_BITS:
        return
    counters = scratch.row(1, batch).view(torch.int32)
    torch.arange(batch.count, out=counters, device=counters.device)
    counters.mul_(rounding.STRIDE)
    # So far the count runs from the start of the batch. Shift each piece to count from its own position.
    offset = rounding.offset(seed)
    shifts = [rounding.strided(offset + piece.position - piece.start) for piece in batch.pieces]
    foreach_add_(batch.parts(counters), shifts)
    rounding.round_(values, counters, scratch.row(2, batch), dtype)
