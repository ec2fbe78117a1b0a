"""Updates whose live values are on another device than their averages, as with a store that is offloaded to the CPU.

`Staged` carries the values across a batch at a time, through two buffers: one is filled while the other is averaged.
_update/overlap.py uses `buffers_like` and `Transfer` too.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base import memory
from .._base.copies import copier
from .._base.grouping import grouped
from .._base.torch_private import inference_mode
from .batch import Limits, split_into_batches
from .pairs import Kernel, Pair, Step, pick

BUFFER_BYTES = 2**24
_ALIGNMENT = 64  # In elements. A buffer that is cut from a larger one starts on a cache line.


class Staged:
    """A `Kernel` for pairs on two devices, which agree in those and in their dtypes. It leaves mirrors to the pass.

    It owns the two buffers. `choose` gives it kernels for each batch, which read that batch's place in a buffer.
    """

    is_fused = False

    def __init__(self, pairs: Sequence[Pair], choose: Callable[[list[Pair]], list[Kernel]]) -> None:
        first = pairs[0]
        self.places = [pair.place for pair in pairs]
        self._sources = [pair.source for pair in pairs]
        total = sum(source.numel() for source in self._sources)
        length = min(BUFFER_BYTES // first.source.element_size(), total)
        buffers = [buffer_like(first.source, length, first.targets[0].device) for _ in range(2)]

        self._transfers: list[Transfer] = []
        self._kernels: list[list[Kernel]] = []
        self._batches = split_into_batches(pairs, Limits(batch=length, piece=length))
        for index, batch in enumerate(self._batches):
            parts = batch.parts(buffers[index % 2])
            self._transfers.append(Transfer(parts, batch.sources(self._sources)))
            local_pairs = [
                Pair(piece.targets, part, first.averaged, piece.noise_position, place=self.places[piece.pair_index])
                for piece, part in zip(batch.pieces, parts)
            ]
            self._kernels.append(choose(local_pairs))
        self.name = self._kernels[0][0].name

    def rebind(self, sources: list[Tensor]) -> bool:
        self._sources = sources
        return True

    def steps(self, rates: Sequence[float], seed: int, exposed: bool) -> Iterator[Step]:
        """The steps of each batch's kernels, given once the batch has arrived and the next is on its way."""
        arrivals = self._start_transfer(0)
        for index, kernels in enumerate(self._kernels):
            next_arrivals = self._start_transfer(index + 1)
            for event in arrivals:
                event.synchronize()
            for kernel in kernels:
                yield from kernel.steps(rates, seed, exposed)
            arrivals = next_arrivals

    def _start_transfer(self, index: int) -> list[Any]:
        """Start to fill a buffer with this batch, if there is one, and return the events that mark its arrival."""
        if index == len(self._batches):
            return []
        sources = self._batches[index].sources(self._sources)
        return self._transfers[index].start(sources)


class _Route(NamedTuple):
    """The copies of a transfer that one operation can make."""

    places: list[int]
    buffers: list[Tensor]
    copy: Callable[..., Any]
    is_download: bool


class Transfer:
    """Copies into fixed buffers, with one operation for each dtype and pair of devices. It holds no source."""

    def __init__(self, buffers: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        """The sources only show what kind of tensors `start` will be given."""

        def kind(place: int) -> Hashable:
            buffer, source = buffers[place], sources[place]
            return source.device, buffer.device, source.dtype, memory.dense_alike([buffer, source])

        # torch would copy a whole group one by one if it had a tensor that is empty or is not dense.
        not_empty = [place for place, source in enumerate(sources) if source.numel()]
        self._routes = []
        self._downloading_gpus = set()
        for places in grouped(not_empty, kind):
            own_buffers = [buffers[place] for place in places]
            source = sources[places[0]]
            is_download = _is_download(source, own_buffers[0].device)
            self._routes.append(_Route(places, own_buffers, copier(own_buffers[0], source), is_download))
            if is_download:
                self._downloading_gpus.add(source.device)

    def start(self, sources: list[Tensor]) -> list[Any]:
        """Start to copy, and return the CUDA events to wait for before the host may read the buffers."""
        with inference_mode(True):
            for route in self._routes:
                route.copy(route.buffers, pick(sources, route.places), non_blocking=route.is_download)
        return [torch.cuda.current_stream(device).record_event() for device in self._downloading_gpus]


def _is_download(source: Tensor, device: torch.device) -> bool:
    """Whether a copy goes from a GPU to the host. Into pinned memory, such a copy runs while the host goes on."""
    return source.is_cuda and device.type == "cpu"


def buffer_like(source: Tensor, count: int, device: torch.device) -> Tensor:
    """Flat room on `device` for `count` of the source's elements, which is pinned for a download."""
    with torch.inference_mode(False):
        return torch.empty(count, dtype=source.dtype, device=device, pin_memory=_is_download(source, device))


def buffers_like(sources: Sequence[Tensor], devices: Sequence[torch.device]) -> list[Tensor]:
    """Flat room for the whole of each source, on the device given for it."""
    buffers: dict[int, Tensor] = {}
    pinned: dict[tuple[torch.device, torch.dtype], list[int]] = {}
    for place, (source, device) in enumerate(zip(sources, devices)):
        if _is_download(source, device) and source.numel():
            pinned.setdefault((source.device, source.dtype), []).append(place)
        else:
            buffers[place] = buffer_like(source, source.numel(), device)
    for places in pinned.values():
        places.sort(key=lambda place: sources[place].numel(), reverse=True)
        packed = _packed([sources[place] for place in places])
        buffers.update(zip(places, packed))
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
