"""Cast copies of averages, which the view runs on, from torch's own operations.

A mirror equals its average, rounded, unless its user has written to it. So an element that differs is an edit:
it replaces the average's before an update, and afterwards the mirror is written again.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from .._base import memory

_PIECE = 2**20


def copy_edits(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    """For each (average, mirror), take what was written to the mirror into the average. Needs inference mode."""
    for pair in pairs:
        for average, mirror in memory.pieces(pair, _PIECE):
            values = mirror.to(average.device)
            average.copy_(torch.where(values == average.to(values.dtype), average, values.to(average.dtype)))
