"""`Watch`: which pairs torch's plain lerp or copy would get wrong in this update.

Those operations are right only for finite values. A pair in which a quick look finds anything else is a *suspect*, and
the foreach kernel takes it the slow way, element by element. The fused kernels need no watch.

A look at everything would cost as much as the lerp. So the sources are looked at in each update only when skipping,
and the averages only if they are suspects already, or if their version counters show a write from outside. Two things
go unseen, and turn into NaN where a fused kernel would recover: an infinity or a NaN that is written to an average
behind torch's back, as through `.data`, and without skipping, an infinity that is new in a source.
"""

import cmath
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._base import memory, torch_private
from . import nonfinite
from .flag import Flag
from .pairs import Pair

# On a device, copying up to this many elements the slow way is cheaper than the wait for a look.
_NOT_WORTH_A_WAIT = 2**22


class Watch:
    """The suspects among the pairs of one device. It holds no source, and waits at most once in an update."""

    def __init__(self, pairs: Mapping[int, Pair], lerped: Sequence[int], flag: Flag | None) -> None:
        """`pairs` are by place, and those that are not `lerped` are copied. There is a flag only when skipping."""
        self._places = list(pairs)
        self._flag = flag
        self._averages = {place: _written_by_update(pairs[place]) for place in lerped}
        self._all_averages = [tensor for tensors in self._averages.values() for tensor in tensors]
        self._has_versions = not any(tensor.is_inference() for tensor in self._all_averages)
        self._versions: list[int] | None = None  # As the last update left them.
        self._looks: dict[bool, _Look] = {}  # For the current suspects, by whether the averages were written.

        sources = [pair.source for pair in pairs.values()]
        copies_little = not lerped and sum(source.numel() for source in sources) <= _NOT_WORTH_A_WAIT
        self._suspects_all = copies_little and not sources[0].is_cpu
        self.suspects = frozenset(pairs if self._suspects_all else ())

    def look(self, sources: list[Tensor]) -> None:
        """Begin an update, by finding its suspects. `sources` are those of the whole pass."""
        is_written = self._versions is None or self._versions != torch_private.versions(self._all_averages)
        if self._suspects_all or (self._flag is None and not is_written):
            return
        if is_written not in self._looks:
            averages = {place: own for place, own in self._averages.items() if is_written or place in self.suspects}
            self._looks[is_written] = _Look(sources, self._places, averages, self.suspects)
        suspects = self._looks[is_written].suspects(sources, self._flag)
        if suspects != self.suspects:
            self._looks = {}
            self.suspects = suspects

    def note_versions(self) -> None:
        """End an update, whose own writes leave finite averages finite."""
        if self._has_versions:
            self._versions = torch_private.versions(self._all_averages)


def _written_by_update(pair: Pair) -> Sequence[Tensor]:
    """A mirror counts as an average, since its edits are about to enter one."""
    return pair.targets if pair.mirror is None else [*pair.targets, pair.mirror]


class _Look:
    """The sources at some places and some averages, in groups that one operation can take.

    A tensor is known by its index in a list of all the sources, followed by these averages.
    """

    def __init__(
        self, sources: list[Tensor], places: list[int], averages: Mapping[int, Sequence[Tensor]], old: frozenset[int]
    ) -> None:
        """`old` has the suspects of the last update."""
        self._averages = [tensor for own in averages.values() for tensor in own]
        self._place_of = {place: place for place in places}
        owners = [place for place, own in averages.items() for _ in own]
        self._place_of.update(enumerate(owners, start=len(sources)))

        tensors = sources + self._averages
        self._is_on_host = sources[places[0]].is_cpu
        if self._is_on_host:
            # A mask would spoil the sum of its group at each update, so the old suspects stand alone.
            alone = {index for index, place in self._place_of.items() if place in old}
            self._groups = _groups_to_join(tensors, list(self._place_of), alone)
        else:
            self._groups = nonfinite.groups_for_look(tensors, self._place_of)

    def suspects(self, sources: list[Tensor], flag: Flag | None) -> frozenset[int]:
        tensors = sources + self._averages
        found = self._found_on_host(tensors) if self._is_on_host else self._found_on_device(tensors, flag)
        return frozenset(self._place_of[index] for index in found)

    def _found_on_host(self, tensors: list[Tensor]) -> list[int]:
        found = []
        for group in self._groups:
            if len(group) > 1:
                members = [tensors[index] for index in group]
                # Without `out`, autocast refuses the half dtype that it does not cast to.
                if _has_finite_sum(torch.cat(members, out=members[0].new_empty(0))):
                    continue
            for index in group:
                if not _has_finite_sum(tensors[index]):
                    found.append(index)
        return found

    def _found_on_device(self, tensors: list[Tensor], flag: Flag | None) -> list[int]:
        answers = torch.cat([nonfinite.look_finite([tensors[index] for index in group]) for group in self._groups])
        if answers.is_meta:
            return []
        are_finite = answers.tolist() if flag is None else flag.read_with(answers)
        indices = [index for group in self._groups for index in group]
        return [index for index, is_finite in zip(indices, are_finite) if not is_finite]


def _has_finite_sum(tensor: Tensor) -> bool:
    return cmath.isfinite(nonfinite.total(tensor).item())


def _groups_to_join(tensors: list[Tensor], indices: list[int], alone: set[int]) -> list[list[int]]:
    """Groups that `torch.cat` can join. None is so large that its sum would start torch's threads."""
    groups: list[list[int]] = []
    filling: dict[Any, tuple[list[int], int]] = {}  # For each kind of tensor, its newest group and that group's size.
    for index in indices:
        tensor = tensors[index]
        if index in alone or tensor.dim() == 0 or tensor.numel() > memory.SMALL:
            groups.append([index])
            continue
        kind = (tensor.dtype, memory.row_shape(tensor))
        group, count = filling.get(kind, ([], memory.GRAIN))
        if count + tensor.numel() >= memory.GRAIN:
            group, count = [], 0
            groups.append(group)
        group.append(index)
        filling[kind] = (group, count + tensor.numel())
    return groups
