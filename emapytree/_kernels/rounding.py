"""Stochastic rounding of float32 to half precision, in torch. The fused kernels repeat it step for step.

Random bits are added below the last bit that is kept, and the rest is cut off, so a value rounds away from
zero with a probability equal to the part that was cut.
"""

import math

import torch
from torch import Tensor

DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}
FLOAT16_TINY = 2.0**-14  # Below this, float16's spacing stops shrinking.

# An element's noise is the top of mix(counter * STRIDE), with mix(h) = (h ^ h >> 16) * MULTIPLIER in 32 bits.
STRIDE, MULTIPLIER = 0x61C88647, 0x7FEB352D


def offset(seed: int) -> int:
    """Where one update starts in the stream of counters: 31 well-mixed bits."""
    for _ in range(4):
        seed = ((seed ^ seed >> 16) * MULTIPLIER + STRIDE) % 2**32
    return seed >> 1


def strided(counter: int) -> int:
    """`counter * STRIDE` as an int32."""
    return (counter * STRIDE + 2**31) % 2**32 - 2**31


def round_(values: Tensor, counters: Tensor, spare: Tensor, dtype: torch.dtype) -> None:
    """Move float32 values onto the grid of `dtype`.

    The int32 counters are already multiplied by STRIDE. They are overwritten, as is `spare`, which is like the values.
    """
    bits = DROPPED_BITS[dtype]
    high = torch.bitwise_right_shift(counters, 16, out=spare.view(torch.int32)).bitwise_and_(0xFFFF)
    noise = counters.bitwise_xor_(high).mul_(MULTIPLIER).bitwise_right_shift_(32 - bits).bitwise_and_(2**bits - 1)
    if dtype == torch.float16:
        values += torch.abs(values, out=spare).lt_(FLOAT16_TINY).mul_(FLOAT16_TINY).copysign_(values)
    values.nan_to_num_(math.nan, math.inf, -math.inf)  # Noise could carry a NaN's payload into its sign.
    values.view(torch.int32).add_(noise).bitwise_and_(-(2**bits))
    if dtype == torch.float16:
        values -= spare
