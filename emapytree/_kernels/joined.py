"""Small leaves on the CPU without Numba, where torch's cost for each tensor outweighs the arithmetic.

The store puts small averages side by side in memory, so a run of them is one flat tensor. `Joined` copies their sources
into a buffer of the same layout, with one `torch.cat` for each shape of row. The update is then that of a single pair.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._base import memory
from . import nonfinite
from .pairs import Pair, Step

BUFFER_ELEMENTS = 2**18
_LEAST_PAIRS = 4  # For fewer, joining costs more than it saves.


def runs(pairs: Sequence[Pair], places: list[int]) -> list[list[int]]:
    """The runs of these pairs, which agree in their dtypes, that can be joined. Each is in the order of its memory."""
    small = [place for place in places if _may_join(pairs[place])]
    found: list[list[int]] = []
    count = 0
    for place in sorted(small, key=lambda place: pairs[place].targets[0].data_ptr()):
        pair = pairs[place]
        count += pair.source.numel()
        if not found or count > BUFFER_ELEMENTS or not _follows(pair, pairs[found[-1][-1]]):
            found.append([])
            count = pair.source.numel()
        found[-1].append(place)
    return [run for run in found if len(run) >= _LEAST_PAIRS]


def _may_join(pair: Pair) -> bool:
    """Stochastic rounding is left out, since its noise belongs to each leaf."""
    target = pair.targets[0]
    is_plain = target.dtype in (torch.float32, torch.float64) and pair.source.element_size() > 1
    return is_plain and all(map(memory.is_small, pair.targets))


def _follows(pair: Pair, before: Pair) -> bool:
    ends = [target.data_ptr() + target.nbytes for target in before.targets]
    return ends == [target.data_ptr() for target in pair.targets]


class Joined:
    """Runs of pairs that agree in their dtypes, and the one buffer through which they go in turn.

    It has the methods of `staging.Staged`. `make_pass` builds a `Pass`, whose module imports this one.
    """

    def __init__(self, runs_of_pairs: list[list[Pair]], make_pass: Callable[[list[Pair]], Any]) -> None:
        pairs = list(itertools.chain.from_iterable(runs_of_pairs))
        self._sources = [pair.source for pair in pairs]
        self._targets = [pair.targets for pair in pairs]  # The flat tensors do not keep their memory alive.
        self._skipped: int | None = None
        counts = [sum(pair.source.numel() for pair in run) for run in runs_of_pairs]

        self.passes = []
        self._joins: list[list[tuple[Callable[..., Tensor], slice, Tensor]]] = []
        first = 0
        with torch.inference_mode(False):
            buffer = self._sources[0].new_empty(max(counts))
            for run, count in zip(runs_of_pairs, counts):
                flat_targets = [memory.from_start_of(target, count) for target in run[0].targets]
                self.passes.append(make_pass([Pair(flat_targets, buffer[:count], averaged=True)]))
                self._joins.append(list(_joins(run, first, buffer)))
                first += len(run)

    def rebind(self, sources: Sequence[Tensor] | None) -> None:
        self._sources = list(sources or ())

    def take_skipped(self, wait: bool) -> int | None:
        place, self._skipped = self._skipped, None
        return place

    def steps(self, rates: Sequence[float], seed: int) -> Iterator[Step]:
        for joins, flat_pass in zip(self._joins, self.passes):
            for join, members, out in joins:
                join(self._sources[members], out=out)
            yield from flat_pass.steps(rates, seed)
            yield partial(self._note_skipped, flat_pass)

    def _note_skipped(self, flat_pass: Any) -> None:
        """A flat pass knows only that it has left something out, so the pair is looked for."""
        if flat_pass.take_skipped(False) is not None:
            averages = [targets[0] for targets in self._targets]
            self._skipped = nonfinite.Search(averages, self._sources).find(self._sources)


def _joins(run: list[Pair], first: int, buffer: Tensor) -> Iterator[tuple[Callable[..., Tensor], slice, Tensor]]:
    """For each stretch of a run whose rows have one shape: what joins it, which sources it has, and where they go."""
    start = 0
    for (dims, row), stretch in itertools.groupby(run, key=lambda pair: memory.row_shape(pair.source)):
        counts = [pair.source.numel() for pair in stretch]
        out = buffer[start : start + sum(counts)].view(-1, *row)
        yield (torch.cat if dims else torch.stack), slice(first, first + len(counts)), out
        first += len(counts)
        start += sum(counts)
