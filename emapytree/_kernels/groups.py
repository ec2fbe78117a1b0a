"""`Group`: the arithmetic of the foreach kernel, for pairs that one of torch's operations can take together.

Most groups take one pass of torch's lerp or copy. The others are computed in scratch memory, a batch at a time:

- The suspects, which may have values that are not finite.
- Averages in half precision, which are computed in float32 and rounded stochastically, and complex ones.
"""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from .._base.copies import copier
from .._base.torch_private import foreach_add_, foreach_lerp_, foreach_mul_
from . import rounding
from .batch import Batch, limits_for, split_into_batches
from .flag import Flag
from .pairs import NO_SOURCE, Pair, Step, columns_of

# The temporaries of an element that is computed, in rows of scratch. The masks of a suspect take as much again.
_SCRATCH_ROWS = 3


def may_lerp(average: Tensor, rates: Sequence[float]) -> bool:
    """Whether torch's lerp gives a fused kernel's bits. From a rate of 0.5, it uses another formula than Numba's."""
    return average.dtype in (torch.float32, torch.float64) and not (max(rates) >= 0.5 and average.is_cpu)


class Group:
    """Pairs of one kind. It holds no source: its steps are given one for each pair.

    Args:
        pairs: With their sources.
        flag: As for a `Kernel`.
        copies: Whether to copy, whatever the rates are.
        is_suspect: Whether the pairs may have values that are not finite.
    """

    def __init__(self, pairs: Sequence[Pair], flag: Flag | None, copies: bool, is_suspect: bool) -> None:
        self._unbound_pairs = [pair.with_source(NO_SOURCE) for pair in pairs]
        self._flag = flag
        self._copies = copies
        self._is_suspect = is_suspect
        self._columns = columns_of(pair.targets for pair in pairs)
        self._target = pairs[0].targets[0]  # It stands for the device and the dtype of all.
        self._copy = copier(self._target, pairs[0].source)
        self._converts_sources = pairs[0].source.dtype != self._target.dtype
        self._batches: list[Batch] = []

    def steps(self, sources: list[Tensor], rates: Sequence[float], seed: int) -> Iterator[Step]:
        """As `Kernel.steps`."""
        if self._is_suspect or not (self._copies or may_lerp(self._target, rates)):
            compute = self._suspect_step if self._is_suspect else self._computed_step
            for batch, scratch in self._in_batches(sources):
                pieces = batch.sources(sources)
                for targets, rate in zip(batch.columns, rates):
                    yield compute(batch, targets, pieces, rate, seed, scratch)
        elif self._copies:
            for targets in self._columns:
                yield partial(self._copy, targets, sources)
        elif self._converts_sources:
            for batch, scratch in self._in_batches(sources):
                converted = batch.fill(scratch.row(0, batch), batch.sources(sources))
                for targets, rate in zip(batch.columns, rates):
                    yield partial(foreach_lerp_, targets, converted, rate)
        else:
            for targets, rate in zip(self._columns, rates):
                yield partial(foreach_lerp_, targets, sources, rate)

    def _in_batches(self, sources: list[Tensor]) -> list[tuple[Batch, "_Scratch"]]:
        """Each batch, with the scratch that they all share."""
        dtype = _working_dtype(self._target.dtype)
        if not self._batches:
            pairs = list(map(Pair.with_source, self._unbound_pairs, sources))
            rows = 2 * _SCRATCH_ROWS if self._is_suspect else _SCRATCH_ROWS
            self._batches = split_into_batches(pairs, limits_for(self._target, rows * dtype.itemsize))
        scratch = _Scratch(max(batch.count for batch in self._batches), dtype, self._target.device)
        return [(batch, scratch) for batch in self._batches]

    def _computed_step(
        self, batch: Batch, targets: list[Tensor], sources: list[Tensor], rate: float, seed: int, scratch: "_Scratch"
    ) -> Step:
        """Compute new averages from finite values, and return the step that writes them."""
        values = scratch.row(0, batch)
        live = scratch.row(1, batch)
        results = batch.fill(values, targets)
        batch.fill(live, sources)
        _lerp_(values, live, rate)
        _round_(values, targets[0].dtype, batch, seed, scratch)
        return partial(copier(targets[0], values), targets, results)

    def _suspect_step(
        self, batch: Batch, targets: list[Tensor], sources: list[Tensor], rate: float, seed: int, scratch: "_Scratch"
    ) -> Step:
        """Compute new averages from any values, by the rules of `Kernel`, and return the step that writes them."""
        values = scratch.row(0, batch)
        live = scratch.row(1, batch)
        old = scratch.row(2, batch)
        results = batch.fill(values, targets)
        batch.fill(live, sources)
        if values.is_cpu and torch.equal(values, live):  # This spares a constant mask the selections, which are slow.
            return _write_nothing
        old.copy_(values)

        if self._copies:
            values.copy_(live)
        else:
            _lerp_(values, live.clone(), rate)
            takes_live = old.isinf() if self._flag is None else ~old.isfinite()
            torch.where(takes_live, live, values, out=values)
        if self._flag is not None:
            is_left_out = ~live.isfinite() if self._unbound_pairs[0].averaged else live.isnan()
            torch.where(is_left_out, old, values, out=values)
            self._report(is_left_out & (live != old), batch, self._flag)
        if not self._copies:
            _round_(values, targets[0].dtype, batch, seed, scratch)
        return partial(copier(targets[0], values), targets, results)

    def _report(self, marked: Tensor, batch: Batch, flag: Flag) -> None:
        """Raise the flag for a pair that has a marked element, if there is one, without asking the device which."""
        numbers = marked.int()
        places = [self._unbound_pairs[piece.pair_index].place for piece in batch.pieces]
        foreach_mul_(batch.parts(numbers), [place + 1 for place in places])
        torch.maximum(flag.word, numbers.max(), out=flag.word)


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
    shifts = [rounding.strided(offset + piece.noise_position - piece.start) for piece in batch.pieces]
    foreach_add_(batch.parts(counters), shifts)
    rounding.round_(values, counters, scratch.row(2, batch), dtype)
