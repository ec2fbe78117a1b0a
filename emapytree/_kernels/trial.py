"""The trial that a fused kernel must pass at first use: a small update with every feature, compared with foreach.

Compilers and drivers differ from one machine to the next, and no test suite has met them all.
"""

from typing import Any

import torch
from torch import Tensor

from .._base import torch_private
from .flag import Flag
from .foreach import Foreach
from .mirrors import Mirrors
from .pairs import Pair, run_remaining

_RATES = [0.3, 0.1]
_MARGIN = 16  # The elements on each side of a tensor, which no kernel may write.


def agrees_with_foreach(kernel_class: Any, device: torch.device, target: torch.dtype, source: torch.dtype) -> bool:
    """Whether the kernel writes and reports what foreach does, both with and without skipping."""
    for skips in (True, False):
        with torch_private.inference_mode(True):
            found, found_place = _Case(kernel_class.trial_size, device, target, source).run(kernel_class, skips)
            expected, expected_place = _Case(kernel_class.trial_size, device, target, source).run(Foreach, skips)
        # Where only one side fuses the multiply-add, a rare value rounds the other way in half precision.
        all_are_near = found.isclose(expected, rtol=0.02, atol=1e-5, equal_nan=True).all()
        share_equal = found.isclose(expected, rtol=1e-5, atol=1e-5, equal_nan=True).double().mean()
        if not (all_are_near and share_equal > 0.995 and found_place == expected_place):
            return False
    return True


class _Case:
    """Two leaves with two averages each: one that is not aligned for wide loads, and a long one with a mirror."""

    def __init__(self, size: int, device: torch.device, target: torch.dtype, source: torch.dtype) -> None:
        self._device = device
        self._memory: list[Tensor] = []
        self._pairs: list[Pair] = []
        for count, shift in ((size // 8, 1), (size, 0)):
            averages = [self._ramp(-3, 2, count, target, shift), self._ramp(4, 1, count, target, shift)]
            live = self._ramp(5, -1, count, source, shift)
            live[1] = averages[0][1] = averages[1][1] = -torch.inf  # A mask, which is not reported.
            averages[0][2] = torch.inf
            averages[1][3] = torch.nan
            self._pairs.append(Pair(averages, live, averaged=True, noise_position=count, place=len(self._pairs)))

        long = self._pairs[1]
        mirror = self._ramp(0, 0, size, source, shift=0).copy_(long.targets[0])
        for index in (5, -5):  # A kernel may take the start of a leaf and its end by different branches.
            long.source[index] = torch.nan
            long.source[index + 1] = torch.inf
            mirror[index + 2] = 9
        self._pairs[1] = long._replace(mirror=mirror)

    def _ramp(self, first: float, last: float, count: int, dtype: torch.dtype, shift: int) -> Tensor:
        start = _MARGIN + shift
        memory = torch.linspace(first, last, start + count + _MARGIN, dtype=torch.float32, device=self._device)
        self._memory.append(memory.to(dtype))
        return self._memory[-1][start : start + count]

    def run(self, kernel_class: Any, skips: bool) -> tuple[Tensor, int | None]:
        """All the memory after one update, and the place that was reported."""
        flag = Flag(self._device) if skips else None
        long: Any = self._pairs[1]
        mirrors = Mirrors([] if kernel_class.is_fused else [(long.targets[0], long.mirror)])
        mirrors.copy_edits()
        run_remaining(kernel_class(self._pairs, flag).steps(_RATES, 1, False), done=[])
        mirrors.write()
        reported = flag.take(wait=True) if flag else None
        return torch.cat([tensor.double() for tensor in self._memory]), reported
