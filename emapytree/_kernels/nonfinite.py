"""The look at the live values that `on_nonfinite` asks for: a quick one for suspects, and a close one at those."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._base import memory
from .._base.torch_private import foreach_norm, inference_mode


class Search:
    """The floating-point sources at some places, grouped by device and dtype. It holds none of them.

    It waits for each device once, and again only for a suspect that is new: the last ones, such as a constant mask,
    are looked at closely before the wait.
    """

    def __init__(self, averages: Sequence[Tensor], sources: Sequence[Tensor], places: Iterable[int]) -> None:
        self._averages = averages
        self._suspects: list[int] = []
        self._devices: dict[torch.device, dict[torch.dtype, list[int]]] = {}
        for place in places:
            source = sources[place]
            is_packed = str(source.dtype).endswith("_x2")  # float4 has neither NaN nor infinity.
            if source.numel() and (source.is_floating_point() or source.is_complex()) and not is_packed:
                self._devices.setdefault(source.device, {}).setdefault(source.dtype, []).append(place)

    def find(self, sources: Sequence[Tensor], suspects: list[int]) -> int | None:
        """The first place, of its own and these others, whose source has a NaN or an infinity its average lacks."""
        if not (suspects or self._devices):
            return None
        sound: dict[int, Any] = {}
        with inference_mode(True):
            for device, groups in self._devices.items():
                places = [place for group in groups.values() for place in group]
                known = [place for place in self._suspects if sources[place].device == device]
                flags = [look_finite([sources[place] for place in group]) for group in groups.values()]
                flags += [_is_sound(self._averages[place], sources[place])[None] for place in known]
                answers = torch.cat(flags).tolist()
                suspects = suspects + [place for place, is_finite in zip(places, answers) if not is_finite]
                sound.update(zip(known, answers[len(places) :]))
            self._suspects = sorted(suspects)
            for place in self._suspects:
                if not (sound[place] if place in sound else _is_sound(self._averages[place], sources[place])):
                    return place
        return None


def look_finite(tensors: list[Tensor]) -> Tensor:
    """A flag for each tensor of one device and dtype: true only if it is finite, false also if its sum overflows."""
    first = tensors[0]
    if _is_narrow(first):
        totals = [_widened(tensor).sum() for tensor in tensors]
    elif first.is_cpu:
        totals = list(map(torch.sum, tensors))
    else:
        # The largest magnitude cannot overflow, but only CUDA's is known to carry a NaN through.
        totals = list(foreach_norm(tensors, torch.inf if first.is_cuda else 2))
    # Without `out`, autocast refuses the half dtype that it does not cast to.
    return torch.stack(totals, out=totals[0].new_empty(len(totals))).isfinite()


def _is_narrow(tensor: Tensor) -> bool:
    """float8 and complex32 have no reductions."""
    return tensor.element_size() == 1 or tensor.dtype == torch.complex32


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.complex64 if tensor.is_complex() else torch.float32) if _is_narrow(tensor) else tensor


def _is_sound(average: Tensor, source: Tensor) -> Tensor:
    flags = []
    for old, live in memory.pieces([average, source], 2**20):
        live, old = _widened(live.to(old.device)), _widened(old)
        flags.append((live.isfinite() | (live == old)).all())
    return torch.stack(flags).all().to(source.device)
