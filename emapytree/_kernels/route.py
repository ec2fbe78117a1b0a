"""`Route`: the steps of an update, in order, once it is known which kernel takes which pairs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from .flag import Flag
from .foreach import Foreach
from .mirrors import Mirrors
from .nonfinite import can_be_nonfinite
from .pairs import NO_SUSPECTS, Kernel, Pair, Step, has_flat_mirror, pick
from .watch import Watch

Kernels = list[tuple[list[int], Kernel]]  # Each with the places of its pairs.


class Route:
    """Kernels, and what they leave undone: the watch for values that are not finite, mirrors, and sending flags.

    Attributes:
        lone_kernel: A fused kernel whose steps are the whole route, or None.
    """

    def __init__(self, pairs: Sequence[Pair], kernels: Kernels, flags: Mapping[torch.device, Flag]) -> None:
        """`pairs` are all those of the pass. `flags` has one for each device of a kernel, or none without skipping."""
        self.kernels = kernels
        self._watches = _watches_for(pairs, kernels, flags)
        self._mirrors = _mirrors_left_by(kernels, pairs)
        self._sends = [flag.send for flag in flags.values() if flag.word.is_cuda]
        is_lone = [kernel.is_fused for _, kernel in kernels] == [True] and not (self._mirrors.groups or self._sends)
        self.lone_kernel = kernels[0][1] if is_lone else None

    def steps(self, rates: Sequence[float], seed: int, sources: list[Tensor], more: Iterable[Step]) -> Iterator[Step]:
        """The steps of one update, under the rules of `Kernel.steps`. `more` are those of pairs that have no kernel."""
        suspects = NO_SUSPECTS
        for watch in self._watches:
            # The look is a step, so that an interrupted update goes on with the suspects that it began with.
            yield partial(watch.look, sources)
            suspects |= watch.suspects
        if self._mirrors.groups:
            yield self._mirrors.copy_edits
        for _, kernel in self.kernels:
            yield from kernel.steps(rates, seed, suspects)
        yield from more
        if self._mirrors.groups:
            yield self._mirrors.write
        for watch in self._watches:
            yield watch.note_versions
        yield from self._sends

    def rebind(self, sources: list[Tensor]) -> bool:
        """As `Kernel.rebind`, with the sources of the whole pass, or an empty list for None."""
        return all(kernel.rebind(pick(sources, places) if sources else None) for places, kernel in self.kernels)


def _watches_for(pairs: Sequence[Pair], kernels: Kernels, flags: Mapping[torch.device, Flag]) -> list[Watch]:
    """One watch for each device on which a foreach kernel could meet a value that it must take care of."""
    watched: dict[torch.device, dict[int, Pair]] = {}
    lerped: dict[torch.device, list[int]] = {}
    for places, kernel in kernels:
        source = pairs[places[0]].source
        if not isinstance(kernel, Foreach) or not can_be_nonfinite(source):
            continue
        if not kernel.copies:
            lerped.setdefault(source.device, []).extend(places)
        if flags or not kernel.copies:  # Without skipping, a plain copy is right for any value.
            watched.setdefault(source.device, {}).update((place, pairs[place]) for place in places)
    return [Watch(own, lerped.get(device, []), flags.get(device)) for device, own in watched.items()]


def _mirrors_left_by(kernels: Kernels, pairs: Sequence[Pair]) -> Mirrors:
    """The mirrors that none of these kernels keeps current as it goes."""
    kept: set[int] = set()
    for places, kernel in kernels:
        if kernel.is_fused:
            kept.update(place for place in places if has_flat_mirror(pairs[place]))
    left = (pair for place, pair in enumerate(pairs) if place not in kept)
    return Mirrors((pair.targets[0], pair.mirror) for pair in left if pair.mirror is not None)
