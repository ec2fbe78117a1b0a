"""Updates across devices, through two staging buffers: one is filled while the other is averaged."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .pairs import Pair, Step, batches

BUFFER_BYTES = 2**24


def buffer_like(source: Tensor, count: int, device: torch.device) -> Tensor:
    """Room on `device` for `count` of the source's elements, pinned if that lets a transfer run unwatched."""
    with torch.inference_mode(False):
        pinned = source.is_cuda and device.type == "cpu"
        return torch.empty(count, dtype=source.dtype, device=device, pin_memory=pinned)


def send(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> list[Any]:
    """Start copying into buffers. Returns the CUDA events to wait for before the host may read them."""
    devices = set()
    with torch.inference_mode():
        for target, source in zip(targets, sources):
            to_host = source.is_cuda and target.is_cpu
            target.copy_(source, non_blocking=to_host)
            devices |= {source.device} if to_host else set()
    return [torch.cuda.current_stream(device).record_event() for device in devices]


class Staged:
    """Pairs on two devices. It owns the buffers, and a pass from each batch's place in them to the averages."""

    def __init__(self, pairs: Sequence[Pair], make_pass: Callable[[list[Pair]], Any]) -> None:
        source, device = pairs[0].source, pairs[0].targets[0].device
        self._pairs = pairs
        self._limit = min(BUFFER_BYTES // source.element_size(), sum(pair.source.numel() for pair in pairs))
        buffers = [buffer_like(source, self._limit, device) for _ in range(2)]
        self._places: list[list[Tensor]] = []
        self.passes = []
        with torch.inference_mode(False), torch.no_grad():
            for index, batch in enumerate(batches(pairs, self._limit)):
                sizes = [pair.source.numel() for pair in batch]
                parts = buffers[index % 2][: sum(sizes)].split(sizes)
                places = [part.view(pair.source.shape) for part, pair in zip(parts, batch)]
                self._places.append(places)
                self.passes.append(make_pass([p._replace(source=place) for p, place in zip(batch, places)]))

    def steps(self, rates: Sequence[float], seed: int) -> Iterator[Step]:
        # The sources are cut up afresh: kept views would hold device memory after the model has moved.
        transfers = (
            send(places, [pair.source for pair in batch])
            for places, batch in zip(self._places, batches(self._pairs, self._limit))
        )
        arriving = next(transfers)
        for part in self.passes:
            events, arriving = arriving, next(transfers, [])
            for event in events:
                event.synchronize()
            yield from part.steps(rates, seed)
