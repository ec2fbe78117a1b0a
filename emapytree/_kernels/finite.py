"""Whether many averages on the CPU are all finite, by as few sums as their layout allows."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from .._base import blocks
from .._base.memory import GRAIN
from . import threads

_SMALL = 2**13  # Joining tensors up to this size is cheaper than a sum of each.


class Finite:
    """A look at tensors of one dtype, valid while they stay where they are."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._small: list[Tensor] = []
        self._whole: list[Tensor] = []
        self._by_thread: list[Tensor] = []
        by_size = defaultdict(list)
        self._tensors = list(tensors)
        for tensor in self._tensors:
            by_size[tensor.numel() if tensor.numel() > GRAIN else 0].append(tensor)
        for size, group in by_size.items():
            parts = min(torch.get_num_threads(), -(-size // GRAIN))
            for run in blocks.joined(group):
                if run.numel() <= _SMALL and run.is_contiguous():
                    self._small.append(run.view(-1))
                elif parts > 1 and run.numel() > size and size % parts == 0:
                    # Each thread then reads the part of each tensor that it is about to lerp, into its own cache.
                    self._by_thread.append(run.view(-1, parts, size // parts))
                else:
                    self._whole.append(run)

    def __call__(self) -> bool:
        """True only if all are finite. A sum that overflows gives False too."""
        if threads.has_forked:  # A larger sum could wait for ever for the parent's threads.
            summands = self._tensors
        else:
            summands = self._whole + [run.sum((0, 2)) for run in self._by_thread]
            summands += [torch.cat(self._small)] if self._small else []
        return sum(map(Tensor.item, map(torch.sum, summands))) * 0 == 0
