"""Small leaves on the CPU without Numba, where torch's cost for each tensor outweighs the arithmetic.

The store puts small averages side by side in memory, so a *run* of them whose rows have one shape is a single tensor.
`torch.cat` makes one like it of their sources. One sum then looks at them all, and one lerp moves them all.
"""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from .._base import memory
from .._base.grouping import grouped
from .flag import Flag
from .foreach import Foreach
from .groups import may_lerp
from .nonfinite import has_finite_sum
from .pairs import Pair, Step, kind_of

_RUN_ELEMENTS = memory.GRAIN  # A run of this size stays in cache, and starts none of torch's threads.
_LEAST_PAIRS = 4  # For fewer, joining costs more than it saves.


def split(pairs: list[Pair]) -> tuple[list[list[Pair]], list[Pair]]:
    """The runs among these pairs, each in the order of its memory, and the pairs that are in none."""
    runs: list[list[Pair]] = []
    for alike in grouped(filter(_may_join, pairs), lambda pair: (kind_of(pair), pair.source.shape[1:])):
        alike.sort(key=lambda pair: pair.targets[0].data_ptr())
        count = 0
        for before, pair in zip([None, *alike], alike):
            count += pair.source.numel()
            if before is None or count > _RUN_ELEMENTS or not _follows(pair, before):
                runs.append([])
                count = pair.source.numel()
            runs[-1].append(pair)
    runs = [run for run in runs if len(run) >= _LEAST_PAIRS]
    in_runs = {id(pair) for run in runs for pair in run}
    return runs, [pair for pair in pairs if id(pair) not in in_runs]


def _may_join(pair: Pair) -> bool:
    """Stochastic rounding is left out, since its noise belongs to each leaf."""
    is_plain = pair.targets[0].dtype in (torch.float32, torch.float64) and pair.source.element_size() > 1
    return is_plain and all(map(memory.is_small, pair.targets))


def _follows(pair: Pair, before: Pair) -> bool:
    ends = [target.data_ptr() + target.nbytes for target in before.targets]
    return ends == [target.data_ptr() for target in pair.targets]


class Joined(Foreach):
    """The foreach kernel for one run. In its first update, and while it has a suspect, it takes each pair by itself."""

    def __init__(self, run: Sequence[Pair], flag: Flag | None, copies: bool) -> None:
        super().__init__(run, flag, copies)
        count = sum(pair.source.numel() for pair in run)
        row = run[0].source.shape[1:]
        self._joined_targets = [memory.from_start_of(target, count).view(-1, *row) for target in run[0].targets]
        self._goes_as_one = False

    def steps(self, rates: Sequence[float], seed: int, exposed: bool) -> Iterator[Step]:
        live = torch.cat(self._sources).type_as(self._joined_targets[0])
        yield partial(self._choose_way, live, rates, exposed)  # As a step, it is not made again after an interrupt.
        if not self._goes_as_one:
            yield from super().steps(rates, seed, exposed)
            return
        for target, rate in zip(self._joined_targets, rates):
            yield partial(target.lerp_, live, rate) if self._lerped_kinds else partial(target.copy_, live)

    def _choose_way(self, live: Tensor, rates: Sequence[float], exposed: bool) -> None:
        is_ordinary = self._suspects == set() and (not self._lerped_kinds or may_lerp(self._joined_targets[0], rates))
        sources = [live] if self._flag else []
        doubted = sources + self._joined_targets if exposed else sources
        self._goes_as_one = is_ordinary and all(map(has_finite_sum, doubted))
