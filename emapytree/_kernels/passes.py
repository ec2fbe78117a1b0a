"""`Pass`: one update of all the pairs, whatever their devices and dtypes."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from .._base import memory, torch_private
from . import choice, joined, nonfinite
from .flag import Flag
from .foreach import Foreach
from .pairs import NO_SOURCE, NO_SUSPECTS, Pair, Step, is_flat, pick, run_remaining
from .route import Kernels, Route
from .staging import Staged

# What an update does to the averaged pairs. It holds them if all rates are 0, and copies them if all are 1.
_Action = Literal["hold", "lerp", "copy"]
# On the CPU, foreach takes about this many elements at a time, so that what it has looked at is in cache for the lerp.
_IN_CACHE = 2**21


class _Group(NamedTuple):
    """Pairs on one device that one operation can take together."""

    places: list[int]
    device: torch.device
    averaged: bool
    expected_kernel: str

    @property
    def may_fuse(self) -> bool:
        return self.expected_kernel != Foreach.name


class Pass:
    """Pairs grouped by device and dtype, with kernels for each group, chosen when they are first needed.

    A pair is known by its *place*, which is its index in `sources`. The sources can be exchanged by `rebind`.

    The kernels keep raw pointers, so the caller must have checked, just before each use, that the pairs' memory is
    where it was.

    The targets may be written in place between updates. The foreach kernel learns of that from their version counters,
    and then looks at them again. It raises those counters itself, which a fused kernel does not.

    Attributes:
        skips: Whether live values that are not finite are left out, as `Kernel` lays down.
    """

    def __init__(self, pairs: Sequence[Pair], skips: bool) -> None:
        self.skips = skips
        self.sources = [pair.source for pair in pairs]
        # The pairs are kept without their sources, so that `rebind` has one list to replace.
        self._unbound_pairs = [pair.with_source(NO_SOURCE) for pair in pairs]

        self._groups: list[_Group] = []
        # Pairs that go through passes of their own, each part with its places. A part has `steps`, `rebind`,
        # `take_skipped` and `passes`. Its mirrors are left to this pass.
        self._parts: list[tuple[list[int], Any]] = []
        for places in _places_by_kind(pairs):
            self._add(pairs, places)

        self._flags: dict[torch.device, Flag] = {}
        self._route: Route | None = None
        self._action: _Action = "hold"  # What the route was made for.
        self._search: nonfinite.Search | None = None

    def _add(self, pairs: Sequence[Pair], places: list[int]) -> None:
        """Take on pairs of one kind."""
        make_pass = partial(Pass, skips=self.skips)
        first = pairs[places[0]]
        if crosses_devices(first):
            self._parts.append((places, Staged(_members(pairs, places), make_pass)))
            return
        group = _group_of(places, first)
        if group.averaged and group.device.type == "cpu" and not group.may_fuse:
            if runs := joined.runs(pairs, places):
                in_runs = [place for run in runs for place in run]
                self._parts.append((in_runs, joined.Joined([_members(pairs, run) for run in runs], make_pass)))
                places = sorted(set(places).difference(in_runs))
            places, *others = _in_cache(pairs, places) if self.skips else [places]
            self._parts += [(chunk, make_pass(_members(pairs, chunk))) for chunk in others]
        if places:
            self._groups.append(group._replace(places=places))

    @property
    def passes(self) -> list["Pass"]:
        """As a part of another pass, it has only itself."""
        return [self]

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
        kernel = self._route.lone_kernel if self._route else None
        if kernel is not None and 0 < rates[0] < 1 and not self._parts:
            # These are the very steps that `self.steps` would give. Taking them directly, and without inference mode,
            # saves about a sixth of a small model's update.
            run_remaining(kernel.steps(rates, seed, NO_SUSPECTS), done)
        else:
            with torch_private.inference_mode(True):
                run_remaining(self.steps(rates, seed), done)

    def steps(self, rates: Sequence[float], seed: int) -> Iterator[Step]:
        """The steps of one update, in order, under the rules of `Kernel.steps`."""
        action: _Action = "copy" if min(rates) == 1 else "lerp" if any(rates) else "hold"
        if self._route is None or action != self._action:
            self._route = None  # An interrupt must not leave a route under the name of another action.
            self._action = action
            self._route = self._new_route(action)
        steps_of_parts = (step for _, part in self._parts for step in part.steps(rates, seed))
        return self._route.steps(rates, seed, self.sources, steps_of_parts)

    def _new_route(self, action: _Action) -> Route:
        """Choosing a kernel may import a compiler, so a mere copy never asks."""
        pairs = self.pairs
        kernels: Kernels = []
        for group in self._groups:
            if self.skips and group.device not in self._flags:
                self._flags = self._flags | {group.device: Flag(group.device)}  # Another thread may be reading them.
            flag = self._flags.get(group.device)
            if action == "copy" or not group.averaged:
                kernels.append((group.places, Foreach(pick(pairs, group.places), group.places, flag, copies=True)))
            elif action == "lerp":
                kernels += choice.choose(pairs, group.places, flag, group.may_fuse)
        return Route(pairs, kernels, self._flags)

    def rebind(self, sources: Sequence[Tensor] | None) -> None:
        """Read from these tensors from now on, one for each pair, and let go of the old ones.

        Each must have the shape, strides, dtype and device of the source that it replaces. After None, the pass
        is not used until it has others.
        """
        # The route is set aside meanwhile, so that an interrupt leaves no kernel with old addresses.
        route = self._route
        self._route = None
        self.sources = list(sources or ())
        if route is not None and route.rebind(self.sources):
            self._route = route
        for places, part in self._parts:
            part.rebind([self.sources[place] for place in places] if self.sources else None)

    def take_skipped(self, wait: bool) -> int | None:
        """The place of a pair of which an element was left out since the last call, or None.

        Args:
            wait: Whether to wait for the devices, whose current streams must come after the last update. Without it,
                what a device has left out is told some updates late.
        """
        found = None
        for flag in self._flags.values():
            if (place := flag.take(wait)) is not None:
                found = place
        for places, part in self._parts:
            if (index := part.take_skipped(wait)) is not None:
                found = places[index]
        return found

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
        for places, kernel in self._route.kernels if self._route else []:
            if hasattr(kernel, "sources_are_finite"):
                scans.append(kernel.sources_are_finite)
                covered += len(places)
        return covered == floating_sources and all(scan() for scan in scans)

    def names(self) -> set[str]:
        """The names of the kernels that average, or that should once they are chosen."""
        return self._own_names().union(*(inner.names() for inner in self._inner_passes()))

    def _own_names(self) -> set[str]:
        if self._route is not None and self._action == "lerp":
            return {kernel.name for places, kernel in self._route.kernels if self._unbound_pairs[places[0]].averaged}
        pairs = self.pairs
        names = set()
        for group in self._groups:
            for place in group.places if group.averaged else []:
                flat = not pairs or is_flat(pairs[place])  # With no sources to look at, assume the usual.
                names.add(group.expected_kernel if flat else Foreach.name)
        return names

    def _inner_passes(self) -> list["Pass"]:
        return [inner for _, part in self._parts for inner in part.passes]


def crosses_devices(pair: Pair) -> bool:
    return pair.targets[0].device != pair.source.device


def _members(pairs: Sequence[Pair], places: list[int]) -> list[Pair]:
    return [pairs[place]._replace(mirror=None) for place in places]


def _in_cache(pairs: Sequence[Pair], places: list[int]) -> list[list[int]]:
    """The places in chunks, of which there is at least one. A leaf that is too large is a chunk by itself."""
    chunks: list[list[int]] = [[]]
    count = 0
    for place in places:
        count += pairs[place].source.numel()
        if count > _IN_CACHE and chunks[-1]:
            chunks.append([])
            count = pairs[place].source.numel()
        chunks[-1].append(place)
    return chunks


def _is_dense(pair: Pair) -> bool:
    return memory.dense_alike([*pair.targets, pair.source])


def _places_by_kind(pairs: Sequence[Pair]) -> list[list[int]]:
    """The places of the pairs that have elements, in lists that one operation can take together.

    On a device, torch takes a whole list one tensor at a time if any of them is not dense. So those stand apart.
    """
    groups: dict[tuple[Any, ...], list[int]] = {}
    for place, pair in enumerate(pairs):
        if pair.source.numel():
            target = pair.targets[0]
            is_apart = not _is_dense(pair) and target.device == pair.source.device
            kind = (target.device, pair.source.device, target.dtype, pair.source.dtype, pair.averaged, is_apart)
            groups.setdefault(kind, []).append(place)
    return list(groups.values())


def _group_of(places: list[int], first: Pair) -> _Group:
    target = first.targets[0]
    name = choice.expected_name(target, first.source.dtype, _is_dense(first)) if first.averaged else Foreach.name
    return _Group(places, target.device, first.averaged, name)
