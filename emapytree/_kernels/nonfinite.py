"""Looking for NaNs and infinities with torch's own operations.

A quick look, by one reduction of each tensor, finds the *suspects*. A suspect need not be at fault: its sum may have
overflowed, or it may be a mask whose infinities its average has too. Only a close look tells.
"""

import cmath
from collections.abc import Sequence

import torch
from torch import Tensor

from .._base import memory
from .._base.grouping import grouped
from .._base.torch_private import foreach_norm, inference_mode, without_autocast
from .flag import Flag
from .pairs import Pair, kind_of, pick

# A look that needs temporaries takes this many elements at a time.
_PIECE_ELEMENTS = 2**20

# Tensors that one operation can take together, after a label for each.
Labelled = tuple[list[int], list[Tensor]]


def suspects(lists: Sequence[Labelled], flag: Flag | None = None) -> set[int]:
    """The labels of the suspects among tensors of one device. A `flag` is read in the same one wait for it."""
    _, first_tensors = lists[0]
    if first_tensors[0].is_cpu:
        return {label for labels, tensors in lists for label, each in zip(labels, tensors) if not has_finite_sum(each)}
    answers = torch.cat([_look_on_device(tensors) for _, tensors in lists])
    if answers.is_meta:
        return set()
    are_finite = answers.tolist() if flag is None else flag.read_with(answers)
    all_labels = [label for labels, _ in lists for label in labels]
    return {label for label, is_finite in zip(all_labels, are_finite) if not is_finite}


def has_finite_sum(tensor: Tensor) -> bool:
    return cmath.isfinite(_total(tensor).item())


def _look_on_device(tensors: list[Tensor]) -> Tensor:
    """For each tensor, whether it is clear of suspicion."""
    if _lacks_reductions(tensors[0]):
        totals = list(map(_total, tensors))
    else:
        # The largest magnitude cannot overflow, but only CUDA's is known to carry a NaN through.
        order = torch.inf if tensors[0].is_cuda else 2
        totals = list(foreach_norm(tensors, order))
    return torch.stack(totals).isfinite()


def _total(tensor: Tensor) -> Tensor:
    """The sum of a tensor of any dtype, which is finite only if all its elements are."""
    if not _lacks_reductions(tensor):
        return tensor.sum()
    sums = [_widened(piece).sum() for (piece,) in memory.pieces([tensor], _PIECE_ELEMENTS)]
    return torch.stack(sums).sum()


class Search:
    """What `on_nonfinite="raise"` asks for before an update. It holds the pairs' averages, and none of their sources.

    Attributes:
        count: How many of the sources could be other than finite.
    """

    def __init__(self, pairs: Sequence[Pair]) -> None:
        self._averages = [pair.targets[0] for pair in pairs]
        floats = [pair for pair in pairs if can_be_nonfinite(pair.source)]
        self.count = len(floats)
        self._places = [
            [[pair.place for pair in alike] for alike in grouped(together, kind_of)]
            for together in grouped(floats, lambda pair: pair.source.device)
        ]

    def find(self, sources: list[Tensor]) -> int | None:
        """The first place whose source has a NaN, or an infinity that its average lacks."""
        found: set[int] = set()
        with inference_mode(True), without_autocast():
            for kinds_of_device in self._places:
                found |= suspects([(places, pick(sources, places)) for places in kinds_of_device])
            at_fault = (place for place in sorted(found) if not _is_sound(self._averages[place], sources[place]))
            return next(at_fault, None)


def _is_sound(average: Tensor, source: Tensor) -> bool:
    """The close look: whether each element is finite or equals its average."""
    flags = []
    for old, live in memory.pieces([average, source], _PIECE_ELEMENTS):
        live = _widened(live.to(old.device))
        is_sound = live.isfinite() | (live == _widened(old))
        flags.append(is_sound.all())
    return bool(torch.stack(flags).all())


def can_be_nonfinite(tensor: Tensor) -> bool:
    if tensor.numel() == 0:
        return False
    if str(tensor.dtype).endswith("_x2"):  # Packed float4 has neither NaN nor infinity.
        return False
    return tensor.is_floating_point() or tensor.is_complex()


def _lacks_reductions(tensor: Tensor) -> bool:
    """True for float8 and complex32, which torch cannot sum."""
    return tensor.element_size() == 1 or tensor.dtype == torch.complex32


def _widened(tensor: Tensor) -> Tensor:
    """The tensor in a dtype that torch can sum."""
    if not _lacks_reductions(tensor):
        return tensor
    return tensor.to(torch.complex64 if tensor.is_complex() else torch.float32)
