"""Stochastic rounding to half precision, in torch. The fused kernels repeat it step for step."""

import torch
from torch import Tensor

MULTIPLIERS = (0x7FEB352D, 0x846CA68B)  # Of Chris Wellons's public-domain "lowbias32" integer hash.

# Mantissa bits, and the lowest float32 exponent field at which the grid still gets finer.
GRIDS = {torch.bfloat16: (7, 8), torch.float16: (10, 113)}


def signed(value: int) -> int:
    return (value + 2**31) % 2**32 - 2**31


def offset(seed: int) -> int:
    """Where one update starts in the stream of noise: 31 well-mixed bits."""
    for multiplier in MULTIPLIERS:
        seed = (seed ^ seed >> 16) * multiplier % 2**32
    return seed >> 1


def noise(counters: Tensor) -> Tensor:
    """A uniform value in [0, 1) for each int32 counter. Overwrites the counters."""
    for shift, multiplier in zip((16, 15), MULTIPLIERS):
        counters ^= (counters >> shift).bitwise_and_(2 ** (32 - shift) - 1)
        counters *= signed(multiplier)
    return counters.bitwise_right_shift_(8).bitwise_and_(2**24 - 1).float().mul_(2.0**-24)


def add(value: Tensor, change: Tensor, uniform: Tensor, dtype: torch.dtype) -> Tensor:
    """`value + change` on the grid of `dtype`, rounded up or down so that the mean is exact.

    The change is rounded in units of the grid's spacing. Rounding the float32 sum would lose a change
    below 2**-24 of the value, and stall at extreme decays.
    """
    mantissa, lowest = GRIDS[dtype]
    total = value + change
    exponent = torch.maximum(value.abs(), total.abs()).view(torch.int32).bitwise_right_shift_(23)
    spacing = exponent.clamp_(min=lowest).sub_(mantissa).bitwise_left_shift_(23).view(torch.float32)
    units = value / spacing
    whole = units.floor()
    rounded = units.sub_(whole).addcdiv_(change, spacing).add_(uniform).floor_().add_(whole).mul_(spacing)
    return torch.where((change != 0) & (total.abs() < torch.inf), rounded, total)
