"""The kernel for every device, dtype and layout, from torch's own operations.

torch's lerp is one pass where the general formula is four. It gives the same result as long as the average is
finite, and turns an infinite one into NaN. So it is given:

- trained weights that are finite when the kernel is built, which are trusted from then on;
- on the CPU, where looking costs no wait, any batch whose averages a sum has just shown to be finite.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from .._base.torch_private import foreach_add_, foreach_copy_, foreach_lerp_, foreach_sub_, inference_mode
from . import nonfinite, rounding
from .batch import Batch, cut
from .pairs import Pair, Step, pick

Scratch = Callable[[int, Batch], Tensor]


class Foreach:
    """Pairs cut into batches, and the current sources. Its steps are to be made in inference mode."""

    name = "foreach"
    keeps_mirrors = False

    def __init__(self, pairs: Sequence[Pair]) -> None:
        target = pairs[0].targets[0]
        self._sources = [pair.source for pair in pairs]
        self._dtype, self._device, self._on_cpu = target.dtype, target.device, target.is_cpu
        self._rounds = target.dtype in rounding.DROPPED_BITS
        self._lerps = target.dtype in (torch.float32, torch.float64)
        self._converts = pairs[0].source.dtype != target.dtype or target.is_complex()
        with inference_mode(True):
            trusted = _trained_and_finite(pairs) if self._lerps else []
            others = sorted(set(range(len(pairs))).difference(trusted))
            bytes_each = 12 if self._rounds else 2 * target.element_size()
            in_place = self._lerps and not self._converts
            self._batches = [(batch, True) for batch in cut(pairs, trusted, bytes_each, in_place)]
            self._batches += [(batch, False) for batch in cut(pairs, others, bytes_each, in_place)]
        self._largest = max(batch.count for batch, _ in self._batches)
        self._trusted = trusted
        self._whole = [list(column) for column in zip(*(pairs[place].targets for place in trusted))]

    def rebind(self, sources: Sequence[Tensor] | None) -> bool:
        old, new = self._sources, list(sources or ())
        kept = (old[place] is new[place] or old[place].is_set_to(new[place]) for place in self._trusted)
        if self._on_cpu and self._trusted and not (new and all(kept)):
            self._batches, self._trusted, self._whole = [(batch, False) for batch, _ in self._batches], [], []
        self._sources = new
        return True

    def steps(self, rates: Sequence[float], seed: int) -> Iterator[Step]:
        rows: dict[int, Tensor] = {}

        def scratch(row: int, batch: Batch) -> Tensor:
            if row not in rows:
                dtype = torch.float32 if self._rounds else self._dtype
                rows[row] = torch.empty(self._largest, dtype=dtype, device=self._device)
            return rows[row][: batch.count]

        # From a rate of 0.5, torch's lerp rounds differently from the Numba kernel.
        lerps = self._lerps and not (self._on_cpu and max(rates) >= 0.5)
        uncut = lerps and not self._converts
        if uncut:
            for targets, rate in zip(self._whole, rates):
                yield partial(foreach_lerp_, targets, pick(self._sources, self._trusted), rate)
        for batch, trusted in self._batches:
            if trusted and uncut:
                continue
            sources = batch.sources(self._sources)
            if self._converts and not self._rounds:
                sources = batch.fill(scratch(0, batch), sources)
            for targets, rate in zip(batch.columns, rates):
                if self._rounds:
                    yield _rounded(batch, targets, sources, rate, seed, scratch)
                elif lerps and (trusted or (self._on_cpu and _sums_are_finite(targets))):
                    yield partial(foreach_lerp_, targets, sources, rate)
                else:
                    yield _general(batch, targets, sources, rate, scratch(1, batch))


def _sums_are_finite(tensors: list[Tensor]) -> bool:
    return math.isfinite(sum(tensor.sum().item() for tensor in tensors))


def _trained_and_finite(pairs: Sequence[Pair]) -> list[int]:
    trained = [place for place, pair in enumerate(pairs) if pair.trained]
    if not trained or pairs[0].source.is_meta:
        return trained
    columns = zip(*([pairs[place].source, *pairs[place].targets] for place in trained))
    finite = torch.stack([nonfinite.look_finite(list(column)) for column in columns]).all(0).tolist()
    return [place for place, is_finite in zip(trained, finite) if is_finite]


def _general(batch: Batch, targets: list[Tensor], sources: list[Tensor], rate: float, flat: Tensor) -> Step:
    gaps = batch.fill(flat, targets)
    if flat.is_complex():
        flat = torch.view_as_real(flat)
        targets, sources, gaps = ([torch.view_as_real(t) for t in tensors] for tensors in (targets, sources, gaps))
    largest = torch.finfo(flat.dtype).max
    flat.clamp_(-largest, largest)
    foreach_sub_(gaps, sources)
    return partial(foreach_add_, targets, gaps, alpha=-rate)


def _rounded(
    batch: Batch, targets: list[Tensor], sources: list[Tensor], rate: float, seed: int, scratch: Scratch
) -> Step:
    values, live, spare = (scratch(row, batch) for row in range(3))
    results = batch.fill(values, targets)
    batch.fill(live, sources)
    largest = torch.finfo(torch.float32).max
    values.add_(torch.clamp(values, -largest, largest, out=spare).sub_(live), alpha=-rate)
    counters, offset = live.view(torch.int32), rounding.offset(seed)
    torch.arange(batch.count, out=counters, device=counters.device).mul_(rounding.STRIDE)
    foreach_add_(batch.parts(counters), [rounding.strided(shift + offset) for shift in batch.shifts])
    rounding.round_(values, counters, spare, targets[0].dtype)
    return partial(foreach_copy_, targets, results)
