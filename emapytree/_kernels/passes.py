"""`Pass`: one update of all the pairs, whatever their devices and dtypes."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from .._base import torch_private
from .._base.copies import copier
from . import choice, nonfinite
from .mirrors import Mirrors
from .pairs import Kernel, Pair, Step, columns_of, has_flat_mirror, is_flat, pick, run_remaining
from .staging import Staged

_NO_SOURCE: Any = None


class Pass:
    """Pairs grouped by device and dtype, with kernels for each group, chosen when they are first needed.

    A pair is known by its *place*, which is its index in `sources`. The sources can be exchanged by `rebind`.

    The kernels keep raw pointers, so the caller must have checked, just before each use, that the pairs' memory is
    where it was.
    """

    def __init__(self, pairs: Sequence[Pair]) -> None:
        self.sources = [pair.source for pair in pairs]
        # The pairs are kept without their sources, so that `rebind` has one list to replace.
        self._unbound_pairs = [pair.with_source(_NO_SOURCE) for pair in pairs]

        self._averaged: list[_Group] = []
        self._copied: list[_Group] = []
        self._staged: list[tuple[list[int], Staged]] = []
        for places in _places_by_kind(pairs):
            members = [pairs[place] for place in places]
            if crosses_devices(members[0]):
                self._staged.append((places, Staged(members, Pass)))
            elif members[0].averaged:
                self._averaged.append(_Group(places, members))
            else:
                self._copied.append(_Group(places, members))

        self._kernels: list[tuple[list[int], Kernel]] | None = None  # Each with the places of its pairs.
        self._all_mirrors = _mirrors_of(pairs)
        self._mirrors_outside_kernels = self._all_mirrors
        self._is_one_fused_kernel = False  # Whether the kernels, when last chosen, left the pass nothing else to do.
        self._search: nonfinite.Search | None = None

    @property
    def pairs(self) -> list[Pair]:
        """The pairs, with the current sources."""
        return [pair.with_source(source) for pair, source in zip(self._unbound_pairs, self.sources)]

    def run(self, rates: Sequence[float], seed: int, done: list[object] | None = None) -> None:
        """Move the averages toward their sources, and copy the pairs that are not averaged.

        Args:
            rates: Each pair's nth target moves by `rates[n]` of the way. If all are 1, the update is a true copy.
            seed: Selects the noise for stochastic rounding.
            done: An empty list, in which the pass notes its progress. After an interrupt, a call with the same list
                makes the rest of the update, and nothing twice.
        """
        if done is None:
            done = []
        is_lerp = 0 < rates[0] < 1
        if is_lerp and self._kernels and self._is_one_fused_kernel:
            # These are the very steps that `self.steps` would give. Taking them directly, and without inference mode,
            # saves about a sixth of a small model's update.
            _, kernel = self._kernels[0]
            run_remaining(kernel.steps(rates, seed), done)
        else:
            with torch_private.inference_mode(True):
                run_remaining(self.steps(rates, seed), done)

    def steps(self, rates: Sequence[float], seed: int) -> Iterator[Step]:
        """The writes of one update, in order, under the rules of `Kernel.steps`."""
        kernels = []
        copied = self._copied
        mirrors = self._all_mirrors
        if min(rates) == 1:
            copied = self._averaged + self._copied
            self._kernels = None  # The foreach kernel's knowledge of which averages are finite ends with a copy.
        elif any(rates):
            kernels = self._chosen_kernels()
            mirrors = self._mirrors_outside_kernels

        if mirrors.groups:
            yield mirrors.copy_edits
        for _, kernel in kernels:
            yield from kernel.steps(rates, seed)
        for group in copied:
            yield from group.copy_steps(self.sources)
        for _, staged in self._staged:
            yield from staged.steps(rates, seed)
        if mirrors.groups:
            yield mirrors.write

    def _chosen_kernels(self) -> list[tuple[list[int], Kernel]]:
        """The kernels for the averaged groups. Choosing may import a compiler, so a mere copy never asks."""
        if self._kernels is None:
            pairs = self.pairs
            kernels = []
            for group in self._averaged:
                kernels += choice.choose(pairs, group.places)
            self._mirrors_outside_kernels = _mirrors_left_by(kernels, pairs)
            has_other_work = bool(self._copied or self._staged or self._mirrors_outside_kernels.groups)
            self._is_one_fused_kernel = [kernel.is_fused for _, kernel in kernels] == [True] and not has_other_work
            self._kernels = kernels
        return self._kernels

    def rebind(self, sources: Sequence[Tensor] | None) -> None:
        """Read from these tensors from now on, one for each pair, and let go of the old ones.

        Each must have the shape, strides, dtype and device of the source that it replaces. After None, the pass
        is not used until it has others.
        """
        # The kernels are set aside meanwhile, so that an interrupt leaves none with old addresses.
        kernels = self._kernels
        self._kernels = None
        self.sources = list(sources or ())
        if kernels is not None and all(kernel.rebind(self._sources_at(places)) for places, kernel in kernels):
            self._kernels = kernels
        for places, staged in self._staged:
            staged.rebind(self._sources_at(places))

    def _sources_at(self, places: list[int]) -> list[Tensor] | None:
        return pick(self.sources, places) if self.sources else None

    def find_nonfinite(self) -> int | None:
        """The place of the first pair whose source has a NaN, or an infinity that its average lacks."""
        if self._search is None:
            averages = [pair.targets[0] for pair in self._unbound_pairs]
            self._search = nonfinite.Search(averages, self.sources)
        if self._kernels_see_all_finite(self._search.count):
            return None
        return self._search.find(self.sources)

    def _kernels_see_all_finite(self, floating_sources: int) -> bool:
        """Whether kernels that can scan their sources hold all the floating-point ones, and find nothing in them."""
        scans = []
        covered = 0
        for places, kernel in self._kernels or []:
            if hasattr(kernel, "sources_are_finite"):
                scans.append(kernel.sources_are_finite)
                covered += len(places)
        return covered == floating_sources and all(scan() for scan in scans)

    def names(self) -> set[str]:
        """The names of the kernels that run, or that should once they are chosen."""
        names = self._own_names()
        for _, staged in self._staged:
            for inner_pass in staged.passes:
                names |= inner_pass.names()
        return names

    def _own_names(self) -> set[str]:
        if self._kernels is not None:
            return {kernel.name for _, kernel in self._kernels}
        pairs = self.pairs
        names = set()
        for group in self._averaged:
            for place, average in zip(group.places, group.columns[0]):
                flat = not pairs or is_flat(pairs[place])  # With no sources to look at, assume the usual.
                names.add(choice.expected_name(average, group.source_dtype, flat))
        return names


class _Group:
    """Pairs on one device that agree in dtypes. It holds none of their sources."""

    def __init__(self, places: list[int], pairs: list[Pair]) -> None:
        self.places = places
        self.columns = columns_of(pair.targets for pair in pairs)
        self.source_dtype = pairs[0].source.dtype
        self._copy = copier(pairs[0].targets[0], pairs[0].source)

    def copy_steps(self, all_sources: list[Tensor]) -> list[Step]:
        sources = pick(all_sources, self.places)
        return [partial(self._copy, targets, sources) for targets in self.columns]


def crosses_devices(pair: Pair) -> bool:
    return pair.targets[0].device != pair.source.device


def _places_by_kind(pairs: Sequence[Pair]) -> list[list[int]]:
    """The places of the pairs that have elements, in lists that one operation can take together."""
    groups: dict[tuple[Any, ...], list[int]] = {}
    for place, pair in enumerate(pairs):
        if pair.source.numel():
            target = pair.targets[0]
            kind = (target.device, pair.source.device, target.dtype, pair.source.dtype, pair.averaged)
            groups.setdefault(kind, []).append(place)
    return list(groups.values())


def _mirrors_of(pairs: Iterable[Pair]) -> Mirrors:
    return Mirrors((pair.targets[0], pair.mirror) for pair in pairs if pair.mirror is not None)


def _mirrors_left_by(kernels: list[tuple[list[int], Kernel]], pairs: list[Pair]) -> Mirrors:
    """The mirrors that none of these kernels keeps current as it goes."""
    kept: set[int] = set()
    for places, kernel in kernels:
        if kernel.is_fused:
            kept.update(place for place in places if has_flat_mirror(pairs[place]))
    return _mirrors_of(pair for place, pair in enumerate(pairs) if place not in kept)
