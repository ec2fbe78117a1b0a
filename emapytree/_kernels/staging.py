"""Updates across devices, through two staging buffers: one is filled while the other is averaged."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._base.copies import copier
from .._base.torch_private import inference_mode
from .pairs import Pair, Step, batches, pick

BUFFER_BYTES = 2**24
_ALIGNMENT = 64  # In elements. A buffer that is cut from a larger one starts on a cache line.


def buffer_like(source: Tensor, count: int, device: torch.device) -> Tensor:
    """Room on `device` for `count` of the source's elements, pinned if that lets a transfer run unwatched."""
    with torch.inference_mode(False):
        return torch.empty(count, dtype=source.dtype, device=device, pin_memory=_is_pinned(source, device))


def _is_pinned(source: Tensor, device: torch.device) -> bool:
    return source.is_cuda and device.type == "cpu"


def buffers_like(sources: Sequence[Tensor], devices: Sequence[torch.device]) -> list[Tensor]:
    """Flat room for the whole of each source, on the device given for it."""
    buffers: dict[int, Tensor] = {}
    pinned: dict[tuple[torch.device, torch.dtype], list[int]] = {}
    for place, (source, device) in enumerate(zip(sources, devices)):
        if _is_pinned(source, device) and source.numel():
            pinned.setdefault((source.device, source.dtype), []).append(place)
        else:
            buffers[place] = buffer_like(source, source.numel(), device)
    for places in pinned.values():
        places.sort(key=lambda place: sources[place].numel(), reverse=True)
        buffers.update(zip(places, _packed([sources[place] for place in places])))
    return [buffers[place] for place in range(len(sources))]


def _packed(sources: Sequence[Tensor]) -> Iterator[Tensor]:
    """Pinned room for sources of one dtype, which come largest first.

    torch rounds each pinned allocation up to a power of two. So the buffers are cut from a few allocations of just
    such sizes, and each goes into the first that still has room for it.
    """
    counts = [math.ceil(source.numel() / _ALIGNMENT) * _ALIGNMENT for source in sources]
    remaining = sum(counts)
    free: list[Tensor] = []  # The unused end of each allocation.
    for source, count in zip(sources, counts):
        index = next((index for index, end in enumerate(free) if len(end) >= count), len(free))
        if index == len(free):
            least_that_fits = 2 ** (count - 1).bit_length()
            most_that_fills = 2 ** (remaining.bit_length() - 1)
            free.append(buffer_like(source, max(least_that_fits, most_that_fills), torch.device("cpu")))
        yield free[index][: source.numel()]
        free[index] = free[index][count:]
        remaining -= count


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
