"""Stochastic rounding of float32 to half precision, in torch. The fused kernels repeat it step for step.

Rounded to nearest, a half-precision average would stall, since an update moves it by less than its spacing. So random
bits are added below the last bit that is kept, and the rest is cut off. A value then rounds away from zero with a
probability equal to the part that was cut, and the average is right in expectation.

The noise comes from no generator. Each element has a *counter*: the update's `offset`, plus its pair's position, plus
its index in memory. Its noise is the top bits of `mix(counter * STRIDE)`, where `mix(h) = (h ^ h >> 16) * MULTIPLIER`
in 32 bits. So the noise is the same on every kernel, however the work is cut up, and in a run that was resumed.
"""

import math

import torch
from torch import Tensor

# How many of float32's 23 fraction bits each half-precision dtype lacks.
DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}
# The smallest normal float16. Below it, the spacing stops shrinking.
FLOAT16_TINY = 2.0**-14

STRIDE = 0x61C88647
MULTIPLIER = 0x7FEB352D


def offset(seed: int) -> int:
    """Where one update starts in the stream of counters: 31 well-mixed bits."""
    for _ in range(4):
        seed = ((seed ^ seed >> 16) * MULTIPLIER + STRIDE) % 2**32
    return seed >> 1


def strided(counter: int) -> int:
    """`counter * STRIDE`, wrapped around to an int32."""
    return (counter * STRIDE + 2**31) % 2**32 - 2**31


def round_(values: Tensor, counters: Tensor, spare: Tensor, dtype: torch.dtype) -> None:
    """Move float32 values, in place, to numbers that `dtype` has.

    Args:
        values: A flat float32 tensor.
        counters: Each value's int32 counter, already multiplied by `STRIDE`. They are overwritten.
        spare: A temporary like `values`, which is overwritten.
        dtype: bfloat16 or float16.
    """
    dropped = DROPPED_BITS[dtype]
    noise = _mix_(counters, spare.view(torch.int32), dropped)
    if dtype == torch.float16:
        # Below FLOAT16_TINY, float16 lacks more bits than usual. Adding that much lifts a value into the range that
        # has the same spacing and lacks the usual number.
        lift = torch.abs(values, out=spare)
        lift.lt_(FLOAT16_TINY).mul_(FLOAT16_TINY).copysign_(values)
        values += lift
        _cut_with_noise_(values, noise, dropped)
        values -= lift
    else:
        _cut_with_noise_(values, noise, dropped)


def _mix_(counters: Tensor, spare: Tensor, bits: int) -> Tensor:
    """Turn each counter into so many random bits. A shift of an int32 repeats its sign, which the masks take off."""
    high_half = torch.bitwise_right_shift(counters, 16, out=spare)
    high_half.bitwise_and_(0xFFFF)
    counters.bitwise_xor_(high_half)
    counters.mul_(MULTIPLIER)
    counters.bitwise_right_shift_(32 - bits)
    return counters.bitwise_and_(2**bits - 1)


def _cut_with_noise_(values: Tensor, noise: Tensor, dropped: int) -> None:
    # Noise could carry a NaN's payload into its sign, so each NaN is first replaced by the usual one.
    values.nan_to_num_(math.nan, math.inf, -math.inf)
    bits = values.view(torch.int32)
    bits.add_(noise)
    bits.bitwise_and_(-(2**dropped))
