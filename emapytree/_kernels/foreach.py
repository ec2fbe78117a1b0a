"""The kernel for every device, dtype and layout, from torch's own operations."""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import rounding
from .pairs import Pair, batches

# Elements per batch, which bounds the temporaries. On a CPU they should also stay in cache.
CPU_BATCH = 2**18
DEVICE_BATCH = 2**20


class Foreach:
    name = "foreach"

    def __init__(self, pairs: Sequence[Pair]) -> None:
        target, source = pairs[0].targets[0], pairs[0].source
        self._dtype = target.dtype
        self._limit = CPU_BATCH if target.is_cpu else DEVICE_BATCH
        self._pairs = pairs
        # torch's lerp is one pass where the general formula is four, but it turns infinities into NaN. It
        # is given only trained weights that are finite now, and only where looking costs no device sync.
        self._finite: list[Pair] = []
        self._others: list[Pair] = []
        lerps = target.is_cpu and target.dtype in (torch.float32, torch.float64)
        for pair in pairs:
            finite = lerps and pair.trained and all(map(_is_finite, [pair.source, *pair.targets]))
            (self._finite if finite else self._others).append(pair)
        self._direct = _columns(self._finite) if self._finite and source.dtype == target.dtype else None

    def lerp(self, weights: Sequence[float], seed: int) -> None:
        with torch.inference_mode():
            if max(weights) >= 0.5:  # From here torch's lerp rounds differently from the other kernels.
                return self._general(self._pairs, weights, seed)
            if self._direct:
                _lerp(*self._direct, weights)
            elif self._finite:
                for batch in batches(self._finite, self._limit):
                    columns, sources = _columns(batch)
                    _lerp(columns, [source.to(self._dtype) for source in sources], weights)
            if self._others:
                self._general(self._others, weights, seed)

    def _general(self, pairs: Sequence[Pair], weights: Sequence[float], seed: int) -> None:
        for batch in batches(pairs, self._limit):
            if self._dtype in rounding.GRIDS:
                _round(batch, weights, seed)
                continue
            columns, sources = _columns(batch)
            if sources[0].dtype != self._dtype:
                sources = [source.to(self._dtype) for source in sources]
            if self._dtype.is_complex:
                sources = [torch.view_as_real(source.resolve_conj()) for source in sources]
                columns = [list(map(torch.view_as_real, targets)) for targets in columns]
            for targets, weight in zip(columns, weights):
                largest = torch.finfo(targets[0].dtype).max
                gaps = torch._foreach_clamp_min(targets, -largest)
                torch._foreach_clamp_max_(gaps, largest)
                torch._foreach_sub_(gaps, sources)
                torch._foreach_add_(targets, gaps, alpha=-weight)


class Copy:
    def __init__(self, pairs: Sequence[Pair]) -> None:
        self._columns, self._sources = _columns(pairs)

    def run(self) -> None:
        with torch.inference_mode():
            for targets in self._columns:
                torch._foreach_copy_(targets, self._sources)


def _columns(pairs: Sequence[Pair]) -> tuple[list[list[Tensor]], list[Tensor]]:
    return [list(column) for column in zip(*(pair.targets for pair in pairs))], [p.source for p in pairs]


def _is_finite(tensor: Tensor) -> bool:
    return tensor.element_size() > 1 and bool(tensor.detach().sum().isfinite())


def _lerp(columns: list[list[Tensor]], sources: list[Tensor], weights: Sequence[float]) -> None:
    for targets, weight in zip(columns, weights):
        torch._foreach_lerp_(targets, sources, weight)


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([t.reshape(-1) for t in tensors]) if len(tensors) > 1 else tensors[0].reshape(-1)


def _round(batch: list[Pair], weights: Sequence[float], seed: int) -> None:
    columns, sources = _columns(batch)
    live, sizes = _joined(sources).float(), [source.numel() for source in sources]
    ramp, start = torch.arange(max(sizes), dtype=torch.int32, device=live.device), rounding.offset(seed)
    counters = [ramp[:size] + rounding.signed(pair.position + start) for pair, size in zip(batch, sizes)]
    uniform, largest = rounding.noise(_joined(counters)), torch.finfo(torch.float32).max
    for targets, weight in zip(columns, weights):
        value = _joined(targets).float()
        change = (live - value.clamp(-largest, largest)).mul_(weight)
        parts = rounding.add(value, change, uniform, targets[0].dtype).split(sizes)
        torch._foreach_copy_(targets, [part.view(target.shape) for part, target in zip(parts, targets)])
