"""The search of the live values that `on_nonfinite="raise"` asks for. watch.py shares its quick look.

A quick look, by one reduction of each source, finds the *suspects*. A suspect need not be at fault: its sum may have
overflowed, or it may be a mask whose infinities its average has too. So each suspect then gets a close look.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from .._base import memory
from .._base.torch_private import foreach_norm, inference_mode

# A look that needs temporaries takes this many elements at a time.
_PIECE_ELEMENTS = 2**20


class Search:
    """The places of the floating-point sources, grouped by device and dtype. It holds none of the sources.

    It waits for each device once, and again only for a suspect that is new. The suspects of the last search, such as
    a constant mask, get their close look before the wait.
    """

    def __init__(self, averages: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        self._averages = averages
        self._last_suspects: list[int] = []
        places = [place for place, source in enumerate(sources) if can_be_nonfinite(source)]
        self.count = len(places)  # How many of the sources could be non-finite.
        self._places: dict[torch.device, list[list[int]]] = {}
        for group in groups_for_look(sources, places):
            self._places.setdefault(sources[group[0]].device, []).append(group)

    def find(self, sources: Sequence[Tensor]) -> int | None:
        """The first place whose source has a NaN, or an infinity that its average lacks."""
        with inference_mode(True):
            suspects: dict[int, bool | None] = {}
            for device in self._places:
                suspects |= self._suspects_on(device, sources)
            self._last_suspects = sorted(suspects)

            for place in self._last_suspects:
                is_sound = suspects[place]
                if is_sound is None:
                    is_sound = bool(_is_sound(self._averages[place], sources[place]))
                if not is_sound:
                    return place
        return None

    def _suspects_on(self, device: torch.device, sources: Sequence[Tensor]) -> dict[int, bool | None]:
        """The places of a device's suspects, each with the verdict of its close look, or None if it has had none."""
        places = []
        flags = []
        for group in self._places[device]:
            places += group
            flags.append(look_finite([sources[place] for place in group]))
        old_suspects = [place for place in self._last_suspects if sources[place].device == device]
        for place in old_suspects:
            flags.append(_is_sound(self._averages[place], sources[place]).unsqueeze(0))

        answers = torch.cat(flags).tolist()  # This is the one wait for the device.
        verdicts = dict(zip(old_suspects, answers[len(places) :]))
        return {place: verdicts.get(place) for place, is_finite in zip(places, answers) if not is_finite}


def groups_for_look(tensors: Sequence[Tensor], indices: Iterable[int]) -> list[list[int]]:
    """These indices, in groups for `look_finite`. A tensor that is not dense would slow a group of dense ones."""
    groups: dict[tuple[torch.device, torch.dtype, bool], list[int]] = {}
    for index in indices:
        tensor = tensors[index]
        groups.setdefault((tensor.device, tensor.dtype, memory.dense_alike([tensor])), []).append(index)
    return list(groups.values())


def look_finite(tensors: list[Tensor]) -> Tensor:
    """A flag for each tensor of one device and dtype: true only if it is finite, false also if its sum overflows."""
    first = tensors[0]
    if first.is_cpu or _lacks_reductions(first):
        totals = [total(tensor) for tensor in tensors]
    else:
        # The largest magnitude cannot overflow, but only CUDA's is known to carry a NaN through.
        order = torch.inf if first.is_cuda else 2
        totals = list(foreach_norm(tensors, order))
    # Without `out`, autocast refuses the half dtype that it does not cast to.
    return torch.stack(totals, out=totals[0].new_empty(len(totals))).isfinite()


def total(tensor: Tensor) -> Tensor:
    """The sum of a tensor of any dtype, which is finite only if all its elements are."""
    if not _lacks_reductions(tensor):
        return tensor.sum()
    sums = [_widened(piece).sum() for (piece,) in memory.pieces([tensor], _PIECE_ELEMENTS)]
    return torch.stack(sums).sum()


def _is_sound(average: Tensor, source: Tensor) -> Tensor:
    """The close look: a flag, on the source's device, of whether each element is finite or equals its average."""
    flags = []
    for old, live in memory.pieces([average, source], _PIECE_ELEMENTS):
        live = _widened(live.to(old.device))
        is_sound = live.isfinite() | (live == _widened(old))
        flags.append(is_sound.all())
    return torch.stack(flags).all().to(source.device)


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
