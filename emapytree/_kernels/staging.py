"""Updates across devices, through two staging buffers: one is filled while the other is averaged."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._base.copies import copier
from .._base.torch_private import inference_mode
from .pairs import Pair, Step, batches, pick

BUFFER_BYTES = 2**24


def buffer_like(source: Tensor, count: int, device: torch.device) -> Tensor:
    """Room on `device` for `count` of the source's elements, pinned if that lets a transfer run unwatched."""
    with torch.inference_mode(False):
        pinned = source.is_cuda and device.type == "cpu"
        return torch.empty(count, dtype=source.dtype, device=device, pin_memory=pinned)


class Transfer:
    """Copies into fixed buffers, with one operation for each dtype and pair of devices. It holds no source."""

    def __init__(self, buffers: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        groups: dict[tuple[torch.device, torch.device, torch.dtype], list[int]] = {}
        for place, (buffer, source) in enumerate(zip(buffers, sources)):
            if source.numel():  # torch would copy the whole group one by one.
                groups.setdefault((source.device, buffer.device, source.dtype), []).append(place)
        self._groups = []
        for (origin, goal, _), places in groups.items():
            copy, to_host = copier(buffers[places[0]], sources[places[0]]), (origin.type, goal.type) == ("cuda", "cpu")
            self._groups.append((places, [buffers[place] for place in places], copy, to_host))
        self._to_host_from = {origin for origin, goal, _ in groups if (origin.type, goal.type) == ("cuda", "cpu")}

    def start(self, sources: list[Tensor]) -> list[Any]:
        """Returns the CUDA events to wait for before the host may read the buffers."""
        with inference_mode(True):
            for places, buffers, copy, to_host in self._groups:
                copy(buffers, pick(sources, places), non_blocking=to_host)
        return [torch.cuda.current_stream(device).record_event() for device in self._to_host_from]


class Staged:
    """Pairs on two devices. It owns the buffers, and a pass from each batch's place in them to the averages."""

    def __init__(self, pairs: Sequence[Pair], make_pass: Callable[[list[Pair]], Any]) -> None:
        source, device = pairs[0].source, pairs[0].targets[0].device
        self._targets, self._sources = [pair.targets[:1] for pair in pairs], [pair.source for pair in pairs]
        self._limit = min(BUFFER_BYTES // source.element_size(), sum(pair.source.numel() for pair in pairs))
        buffers = [buffer_like(source, self._limit, device) for _ in range(2)]
        self._transfers: list[Transfer] = []
        self.passes = []
        with torch.inference_mode(False), torch.no_grad():
            for index, batch in enumerate(batches(pairs, self._limit)):
                sizes = [pair.source.numel() for pair in batch]
                parts = buffers[index % 2][: sum(sizes)].split(sizes)
                places = [part.view(pair.source.shape) for part, pair in zip(parts, batch)]
                self._transfers.append(Transfer(places, [pair.source for pair in batch]))
                self.passes.append(make_pass([p._replace(source=place) for p, place in zip(batch, places)]))

    def rebind(self, sources: Sequence[Tensor] | None) -> None:
        self._sources = list(sources or ())

    def steps(self, rates: Sequence[float], seed: int) -> Iterator[Step]:
        # The sources are cut up afresh: kept views would hold device memory after the model has moved.
        pairs = (Pair(targets, source, True) for targets, source in zip(self._targets, self._sources))
        started = (
            transfer.start([pair.source for pair in batch])
            for transfer, batch in zip(self._transfers, batches(pairs, self._limit))
        )
        arriving = next(started)
        for part in self.passes:
            events, arriving = arriving, next(started, [])
            for event in events:
                event.synchronize()
            yield from part.steps(rates, seed)
