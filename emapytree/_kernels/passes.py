"""`Pass`: one update of all the pairs, whatever their devices and dtypes."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from .._base import memory, torch_private
from . import choice, nonfinite
from .flag import Flag
from .foreach import Foreach
from .pairs import NO_SOURCE, NO_SUSPECTS, Pair, Step, is_flat, pick, run_remaining
from .route import Kernels, Route
from .staging import Staged

# What an update does to the averaged pairs. It holds them if all rates are 0, and copies them if all are 1.
_Action = Literal["hold", "lerp", "copy"]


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
        self._staged: list[tuple[list[int], Staged]] = []
        for places in _places_by_kind(pairs):
            if crosses_devices(pairs[places[0]]):
                members = [pairs[place] for place in places]
                self._staged.append((places, Staged(members, lambda local_pairs: Pass(local_pairs, skips))))
            else:
                self._groups.append(_group_of(places, pairs[places[0]]))

        self._flags: dict[torch.device, Flag] = {}
        self._route: Route | None = None
        self._action: _Action = "hold"  # What the route was made for.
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
        kernel = self._route.lone_kernel if self._route else None
        if kernel is not None and 0 < rates[0] < 1 and not self._staged:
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
        staged_steps = (step for _, staged in self._staged for step in staged.steps(rates, seed))
        return self._route.steps(rates, seed, self.sources, staged_steps)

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
        for places, staged in self._staged:
            staged.rebind(pick(self.sources, places) if self.sources else None)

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
        for places, staged in self._staged:
            if (index := staged.take_skipped(wait)) is not None:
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
        return [inner for _, staged in self._staged for inner in staged.passes]


def crosses_devices(pair: Pair) -> bool:
    return pair.targets[0].device != pair.source.device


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
