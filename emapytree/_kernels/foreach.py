"""The kernel for every device, dtype and layout, from torch's own operations."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .._base.torch_private import foreach_add_, foreach_copy_, foreach_lerp_, foreach_sub_, inference_mode
from . import rounding
from .pairs import Pair, Step, batches

# Elements per batch, which bounds the temporaries. On a CPU they should also stay in cache.
CPU_BATCH = 2**19
DEVICE_BATCH = 2**20


class Columns(NamedTuple):
    """Pairs as the lists that the foreach functions take."""

    targets: list[list[Tensor]]
    sources: list[Tensor]
    positions: list[int]

    @classmethod
    def of(cls, pairs: Sequence[Pair]) -> "Columns":
        targets = [list(column) for column in zip(*(pair.targets for pair in pairs))]
        return cls(targets, [pair.source for pair in pairs], [pair.position for pair in pairs])


class Foreach:
    """Pairs cut into batches. Its steps are to be made in inference mode."""

    name = "foreach"
    keeps_mirrors = False

    def __init__(self, pairs: Sequence[Pair]) -> None:
        target = pairs[0].targets[0]
        self._pairs, self._dtype, self._on_cpu = pairs, target.dtype, target.is_cpu
        self._converts = pairs[0].source.dtype != target.dtype
        # torch's lerp is one pass where the general formula is four, but it turns infinities into NaN. It
        # is given only trained weights that are finite now, and only where looking costs no device sync.
        finite: list[Pair] = []
        others: list[Pair] = []
        lerps = target.is_cpu and target.dtype in (torch.float32, torch.float64)
        for pair in pairs:
            is_finite = lerps and pair.trained and all(map(_is_finite, [pair.source, *pair.targets]))
            (finite if is_finite else others).append(pair)
        with inference_mode(True):
            self._finite = list(self._cut(finite)) if self._converts or not finite else [Columns.of(finite)]
            # On a device, kept pieces would hold the model's memory after it has moved away.
            self._others = list(self._cut(others)) if self._on_cpu else []

    def rebind(self, sources: Sequence[Tensor] | None) -> bool:
        return False

    def _cut(self, pairs: Sequence[Pair]) -> Iterable[Columns]:
        return map(Columns.of, batches(pairs, CPU_BATCH if self._on_cpu else DEVICE_BATCH))

    def steps(self, rates: Sequence[float], seed: int) -> Iterator[Step]:
        general: Iterable[Columns] = self._others
        # From a rate of 0.5, torch's lerp rounds differently from the other kernels.
        if not self._on_cpu or (self._finite and max(rates) >= 0.5):
            general = self._cut(self._pairs)
        else:
            for batch in self._finite:
                sources = self._converted(batch.sources)
                for targets, rate in zip(batch.targets, rates):
                    yield partial(foreach_lerp_, targets, sources, rate)
        if self._dtype in rounding.DROPPED_BITS:
            yield from self._round(general, rates, rounding.offset(seed))
        else:
            for batch in general:
                yield from self._exact(batch, rates)

    def _converted(self, sources: list[Tensor]) -> list[Tensor]:
        return [source.to(self._dtype) for source in sources] if self._converts else sources

    def _exact(self, batch: Columns, rates: Sequence[float]) -> Iterator[Step]:
        columns, sources = batch.targets, self._converted(batch.sources)
        if self._dtype.is_complex:
            sources = [torch.view_as_real(source.resolve_conj()) for source in sources]
            columns = [list(map(torch.view_as_real, targets)) for targets in columns]
        for targets, rate in zip(columns, rates):
            yield _move(targets, sources, rate)

    def _round(self, work: Iterable[Columns], rates: Sequence[float], offset: int) -> Iterator[Step]:
        ramp = None
        for batch in work:
            live, sizes = _joined(batch.sources).float(), [source.numel() for source in batch.sources]
            if ramp is None or len(ramp) < max(sizes):
                ramp = torch.arange(max(sizes), dtype=torch.int32, device=live.device).mul_(rounding.STRIDE)
            counters = [ramp[:size] + rounding.strided(at + offset) for at, size in zip(batch.positions, sizes)]
            noise = rounding.noise(_joined(counters), self._dtype)
            for targets, rate in zip(batch.targets, rates):
                values = _joined(targets).float()
                _move([values], [live], rate)()
                rounding.round_(values, noise, self._dtype)
                yield partial(
                    foreach_copy_, targets, [part.view_as(t) for part, t in zip(values.split(sizes), targets)]
                )


def _move(targets: list[Tensor], sources: list[Tensor], rate: float) -> Step:
    largest = torch.finfo(targets[0].dtype).max
    gaps = [target.clamp(-largest, largest) for target in targets]
    foreach_sub_(gaps, sources)
    return partial(foreach_add_, targets, gaps, alpha=-rate)


def _is_finite(tensor: Tensor) -> bool:
    return tensor.element_size() > 1 and bool(tensor.detach().sum().isfinite())


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([t.reshape(-1) for t in tensors]) if len(tensors) > 1 else tensors[0].reshape(-1)
