"""The kernel for every device, dtype and layout, from torch's own operations.

It has three ways to compute `a += rate * (b - clamp(a))`:

- torch's lerp takes one pass. It gives the right result as long as the average is finite, but turns an infinite one
  into NaN. So it gets only *trusted* pairs, which are trained weights that were finite when the kernel was built, and
  on the CPU, where looking costs no wait, any batch whose averages have just been seen to be finite.
- `_general_step` follows the formula, in four passes.
- `_rounded_step` follows it in float32 and rounds stochastically, for averages in half precision.

The last two compute into temporaries and return the one operation that writes the averages, since only a step may.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from .._base.torch_private import foreach_add_, foreach_copy_, foreach_lerp_, foreach_sub_, inference_mode
from . import nonfinite, rounding
from .batch import Batch, limits_for, split_into_batches
from .pairs import Pair, Step, columns_of, pick


class Foreach:
    """A `Kernel` that holds its pairs cut into batches, and their current sources."""

    name = "foreach"
    is_fused = False

    def __init__(self, pairs: Sequence[Pair]) -> None:
        target = pairs[0].targets[0]
        self._sources = [pair.source for pair in pairs]
        self._device = target.device
        self._on_cpu = target.is_cpu
        self._rounds = target.dtype in rounding.DROPPED_BITS
        self._can_lerp = target.dtype in (torch.float32, torch.float64)
        # A complex source is always copied, since it may be lazily conjugated, and then has no view as real numbers.
        self._converts_sources = pairs[0].source.dtype != target.dtype or target.is_complex()

        self._scratch_dtype = torch.float32 if self._rounds else target.dtype
        scratch_rows = 3 if self._rounds else 2
        in_place = self._can_lerp and not self._converts_sources
        limits = limits_for(target, scratch_rows * self._scratch_dtype.itemsize, in_place)

        with inference_mode(True):
            self._trusted = _trained_and_finite(pairs) if self._can_lerp else []
            others = sorted(set(range(len(pairs))).difference(self._trusted))
            self._trusted_batches = split_into_batches(pairs, self._trusted, limits)
            self._other_batches = split_into_batches(pairs, others, limits)
        self._trusted_columns = columns_of(pairs[place].targets for place in self._trusted)
        self._largest_batch = max(batch.count for batch in self._trusted_batches + self._other_batches)

    def steps(self, rates: Sequence[float], seed: int) -> Iterator[Step]:
        # From a rate of 0.5, torch's lerp uses another formula, and so rounds differently from the Numba kernel.
        rounds_differently = self._on_cpu and max(rates) >= 0.5
        may_lerp = self._can_lerp and not rounds_differently
        scratch = _Scratch(self._largest_batch, self._scratch_dtype, self._device)

        if may_lerp and not self._converts_sources:
            # The usual case. It needs no temporaries, and so no batches.
            sources = pick(self._sources, self._trusted)
            for targets, rate in zip(self._trusted_columns, rates):
                yield partial(foreach_lerp_, targets, sources, rate)
        else:
            for batch in self._trusted_batches:
                yield from self._batch_steps(batch, rates, scratch, may_lerp, is_trusted=True)

        for batch in self._other_batches:
            if self._rounds:
                sources = batch.sources(self._sources)
                for targets, rate in zip(batch.columns, rates):
                    yield _rounded_step(batch, targets, sources, rate, seed, scratch)
            else:
                yield from self._batch_steps(batch, rates, scratch, may_lerp, is_trusted=False)

    def _batch_steps(
        self, batch: Batch, rates: Sequence[float], scratch: "_Scratch", may_lerp: bool, is_trusted: bool
    ) -> Iterator[Step]:
        """One step for each of the averages of a batch that needs no rounding."""
        sources = batch.sources(self._sources)
        if self._converts_sources:
            sources = batch.fill(scratch.row(0, batch), sources)
        for targets, rate in zip(batch.columns, rates):
            if may_lerp and (is_trusted or self._are_seen_finite(targets)):
                yield partial(foreach_lerp_, targets, sources, rate)
            else:
                yield _general_step(batch, targets, sources, rate, scratch.row(1, batch))

    def _are_seen_finite(self, averages: list[Tensor]) -> bool:
        """True only if all are finite. On a device the look would have to wait, so the answer there is False."""
        return self._on_cpu and math.isfinite(sum(average.sum().item() for average in averages))

    def rebind(self, sources: Sequence[Tensor] | None) -> bool:
        new_sources = list(sources or ())
        # Nothing is known of the values of new sources, and on the CPU it is cheap to do without trust.
        if self._on_cpu and not self._has_same_trusted_memory(new_sources):
            self._other_batches = self._trusted_batches + self._other_batches
            self._trusted_batches = []
            self._trusted_columns = []
            self._trusted = []
        self._sources = new_sources
        return True

    def _has_same_trusted_memory(self, new_sources: list[Tensor]) -> bool:
        if not new_sources:
            return False
        old_and_new = ((self._sources[place], new_sources[place]) for place in self._trusted)
        return all(old is new or old.is_set_to(new) for old, new in old_and_new)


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


def _trained_and_finite(pairs: Sequence[Pair]) -> list[int]:
    """The places of the trained pairs whose source and averages are all finite now. It waits for a device once."""
    trained = [place for place, pair in enumerate(pairs) if pair.trained]
    if not trained or pairs[0].source.is_meta:
        return trained
    columns = columns_of([pairs[place].source, *pairs[place].targets] for place in trained)
    flags = torch.stack([nonfinite.look_finite(column) for column in columns])
    are_finite = flags.all(dim=0).tolist()
    return [place for place, is_finite in zip(trained, are_finite) if is_finite]


def _general_step(batch: Batch, targets: list[Tensor], sources: list[Tensor], rate: float, flat: Tensor) -> Step:
    """Compute the gaps `clamp(a) - b` in `flat`, and return the step `a -= rate * gap`."""
    gaps = batch.fill(flat, targets)
    if flat.is_complex():  # torch cannot clamp complex numbers, so each is taken as two real ones.
        flat = torch.view_as_real(flat)
        targets = _as_real(targets)
        sources = _as_real(sources)
        gaps = _as_real(gaps)
    largest = torch.finfo(flat.dtype).max
    flat.clamp_(-largest, largest)
    foreach_sub_(gaps, sources)
    return partial(foreach_add_, targets, gaps, alpha=-rate)


def _as_real(tensors: list[Tensor]) -> list[Tensor]:
    return [torch.view_as_real(tensor) for tensor in tensors]


def _rounded_step(
    batch: Batch, targets: list[Tensor], sources: list[Tensor], rate: float, seed: int, scratch: _Scratch
) -> Step:
    """Compute the new averages in float32, round them to the targets' dtype, and return the step that copies them."""
    values = scratch.row(0, batch)
    live = scratch.row(1, batch)
    spare = scratch.row(2, batch)
    results = batch.fill(values, targets)
    batch.fill(live, sources)

    largest = torch.finfo(torch.float32).max
    gaps = torch.clamp(values, -largest, largest, out=spare)
    gaps.sub_(live)
    values.add_(gaps, alpha=-rate)

    counters = live.view(torch.int32)  # The live values have been used, so their row is free.
    _write_counters(counters, batch, seed)
    rounding.round_(values, counters, spare, targets[0].dtype)
    return partial(foreach_copy_, targets, results)


def _write_counters(counters: Tensor, batch: Batch, seed: int) -> None:
    """Give each element of the batch its counter in the stream of noise, multiplied by `rounding.STRIDE`."""
    torch.arange(batch.count, out=counters, device=counters.device)
    counters.mul_(rounding.STRIDE)
    # So far the count runs from the start of the batch. Shift each piece to count from its own position.
    offset = rounding.offset(seed)
    shifts = [rounding.strided(offset + piece.position - piece.start) for piece in batch.pieces]
    foreach_add_(batch.parts(counters), shifts)
