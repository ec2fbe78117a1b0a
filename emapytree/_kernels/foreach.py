"""The kernel for every device, dtype and layout, from torch's own operations. It also makes all copies.

torch's lerp and copy are right only for finite values. So an update begins with a quick look. A pair in which that
finds anything else is a *suspect*, and is taken the slow way, element by element. groups.py has both ways.

Looking at every tensor would cost as much as the lerp. So the averages are looked at only in the first update, after
the user has had them (`exposed`), and where they were suspects or can overflow. The sources are looked at in every
update that skips. Without skipping, a new infinity therefore goes unseen, and can turn into NaN.
"""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from .._base.grouping import grouped
from . import nonfinite
from .flag import Flag
from .groups import Group
from .pairs import NO_SOURCE, Pair, Step, columns_of, kind_of, pick

# On a device, copying up to this many elements the slow way is cheaper than the wait for a look.
_NOT_WORTH_A_WAIT = 2**22


class Foreach:
    """A `Kernel` for pairs on one device, which it waits for at most once. With `copies`, it copies all of them.

    It holds their current sources, and knows a pair by its index among them.
    """

    name = "foreach"
    is_fused = False

    def __init__(self, pairs: Sequence[Pair], flag: Flag | None, copies: bool = False) -> None:
        self.places = [pair.place for pair in pairs]
        self._unbound_pairs = [pair.with_source(NO_SOURCE) for pair in pairs]
        self._sources = [pair.source for pair in pairs]
        self._flag = flag

        # Lists of indices, one for each kind of pair.
        self._kinds = grouped(range(len(pairs)), lambda index: kind_of(pairs[index]))
        self._lerped_kinds = [kind for kind in self._kinds if pairs[kind[0]].averaged and not copies]
        floats = [kind for kind in self._kinds if nonfinite.can_be_nonfinite(pairs[kind[0]].source)]
        # Without skipping, a plain copy is right for any value.
        self._watched_kinds = floats if flag else self._lerped_kinds
        if not self._lerped_kinds:
            self.name = ""  # It only copies.

        self._suspects: set[int] | None = None  # None until the first look.
        self._groups: list[tuple[list[int], Group]] = []
        watched = {index for kind in self._watched_kinds for index in kind}
        is_little = sum(pairs[index].source.numel() for index in watched) <= _NOT_WORTH_A_WAIT
        spares_the_wait = is_little and not self._lerped_kinds and not pairs[0].source.is_cpu
        if not watched or spares_the_wait:
            self._watched_kinds = []  # There is never a look, and whatever could be NaN is always a suspect.
            self._regroup(watched)

    def rebind(self, sources: list[Tensor]) -> bool:
        self._sources = sources
        return True

    def steps(self, rates: Sequence[float], seed: int, exposed: bool) -> Iterator[Step]:
        if self._watched_kinds:
            # The look is a step, so that an interrupted update goes on with the suspects that it began with.
            yield partial(self._look, exposed)
        for indices, group in self._groups:
            yield from group.steps(pick(self._sources, indices), rates, seed)

    def _look(self, exposed: bool) -> None:
        """Find the suspects, among the tensors that the top of this file names."""
        old = self._suspects
        if old is not None and self._flag is None and not exposed:
            return
        lists = [(kind, pick(self._sources, kind)) for kind in self._watched_kinds]
        for kind in self._lerped_kinds:
            may_overflow = self._unbound_pairs[kind[0]].targets[0].dtype == torch.float16
            doubted = kind if old is None or exposed or may_overflow else sorted(old.intersection(kind))
            if doubted:
                averages = columns_of(self._unbound_pairs[index].targets for index in doubted)
                lists += [(doubted, column) for column in averages]
        suspects = nonfinite.suspects(lists, self._flag)
        if suspects != old:
            self._regroup(suspects)

    def _regroup(self, suspects: set[int]) -> None:
        """Make a group of each kind's suspects, and one of its other pairs."""
        groups = []
        for kind in self._kinds:
            copies = kind not in self._lerped_kinds
            for indices in grouped(kind, suspects.__contains__):
                pairs = [self._unbound_pairs[index].with_source(self._sources[index]) for index in indices]
                groups.append((indices, Group(pairs, self._flag, copies, is_suspect=indices[0] in suspects)))
        self._groups = groups
        self._suspects = suspects
