"""The Triton kernel: one launch for all leaves of one dtype, over a table of raw pointers.

The caller must have checked, just before each update, that the pairs' memory is where it was.
"""

import contextlib
import functools
import struct
from collections.abc import Iterable, Sequence

import numpy as np
import torch
import triton
import triton.language as tl

from . import rounding
from .pairs import Pair, Step

BLOCK = 2**11  # Elements per program.
BLOCKS_PER_ROW = 2**4
OPTIONS = {"num_warps": 4, "enable_fp_fusion": True}
BITS = {torch.float64: 64, torch.float32: 32, torch.float16: 16, torch.bfloat16: -16}

_STRIDE, _MULTIPLIER = tl.constexpr(rounding.STRIDE), tl.constexpr(rounding.MULTIPLIER)
_TINY = tl.constexpr(rounding.FLOAT16_TINY)


class Fused:
    """Tables of the pairs' addresses on the device, and the launch over them."""

    name = "triton"
    dtypes = tuple(BITS)
    trial_size = BLOCK + 1001  # One full block and one partial.

    def __init__(self, pairs: Sequence[Pair]) -> None:
        self._pairs = pairs  # Keeps the memory alive.
        target, source = pairs[0].targets[0], pairs[0].source
        self._constants = constants(target.dtype, source.dtype)
        self._device = target.device
        # A row per run of elements: how many are left in its leaf, its noise position, and two addresses.
        steps = np.array([-1, 1, source.element_size(), target.element_size()])
        starts = [np.arange(0, pair.source.numel(), BLOCK * BLOCKS_PER_ROW)[:, None] for pair in pairs]
        self._tables = []
        for index in range(len(pairs[0].targets)):
            firsts = [(p.source.numel(), p.position, p.source.data_ptr(), p.targets[index].data_ptr()) for p in pairs]
            table = torch.from_numpy(np.concatenate([first + start * steps for first, start in zip(firsts, starts)]))
            # From pinned memory, the upload does not wait for the device.
            self._tables.append(table.pin_memory().to(self._device, non_blocking=True) if target.is_cuda else table)

    def steps(self, rates: Sequence[float], seed: int) -> Iterable[Step]:
        return [functools.partial(self._launch, table, rate, seed) for table, rate in zip(self._tables, rates)]

    def _launch(self, table: torch.Tensor, rate: float, seed: int) -> None:
        # Triton would round a Python float to float32, so the rate travels as its bits.
        (bits,) = struct.unpack("q", struct.pack("d", max(rate, 1e-300)))
        with torch.cuda.device(self._device) if self._device.type == "cuda" else contextlib.nullcontext():
            kernel[(len(table) * BLOCKS_PER_ROW,)](table, bits, rounding.offset(seed), **self._constants, **OPTIONS)


def constants(target: torch.dtype, source: torch.dtype) -> dict[str, int]:
    return {"TARGET": BITS[target], "SOURCE": BITS[source], "BLOCK": BLOCK, "PER_ROW": BLOCKS_PER_ROW}


@triton.jit(do_not_specialize=["rate_bits", "offset"])
def kernel(  # type: ignore[no-untyped-def]
    table, rate_bits, offset, TARGET: tl.constexpr, SOURCE: tl.constexpr, BLOCK: tl.constexpr, PER_ROW: tl.constexpr
):
    row = table + tl.program_id(0) // PER_ROW * 4
    start = tl.program_id(0) % PER_ROW * BLOCK
    left, position, source, target = tl.load(row), tl.load(row + 1), tl.load(row + 2), tl.load(row + 3)
    rate, first = rate_bits.to(tl.float64, bitcast=True), (position + offset + start).to(tl.uint32)
    # Triton emits wide loads only where it is told of alignment and there is no mask.
    if (start + BLOCK <= left) & ((source | target) % 16 == 0):
        index = tl.arange(0, BLOCK)
        targets = tl.multiple_of(_pointer(target, TARGET) + start, 16) + index
        sources = tl.multiple_of(_pointer(source, SOURCE) + start, 16) + index
        _lerp(targets, sources, None, rate, first + index.to(tl.uint32), TARGET, SOURCE)
    elif start < left:
        for part in range(0, BLOCK, 128):
            some = part + tl.arange(0, 128)
            at = start + some
            mask, counter = at < left, first + some.to(tl.uint32)
            _lerp(_pointer(target, TARGET) + at, _pointer(source, SOURCE) + at, mask, rate, counter, TARGET, SOURCE)


@triton.jit
def _pointer(address, KIND: tl.constexpr):  # type: ignore[no-untyped-def]
    if KIND == 64:
        return address.to(tl.pointer_type(tl.float64))
    elif KIND == 32:
        return address.to(tl.pointer_type(tl.float32))
    elif KIND == 16:
        return address.to(tl.pointer_type(tl.float16))
    else:
        return address.to(tl.pointer_type(tl.uint16))  # bfloat16 is the top half of a float32.


@triton.jit
def _load(pointers, mask, KIND: tl.constexpr):  # type: ignore[no-untyped-def]
    values = tl.load(pointers, mask)
    if KIND == -16:
        values = (values.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return values


@triton.jit
def _lerp(targets, sources, mask, rate, counter, TARGET: tl.constexpr, SOURCE: tl.constexpr):  # type: ignore[no-untyped-def]
    real: tl.constexpr = tl.float64 if TARGET == 64 else tl.float32
    value, live = _load(targets, mask, TARGET).to(real), _load(sources, mask, SOURCE).to(real)
    largest = tl.full(value.shape, 1.7976931348623157e308 if TARGET == 64 else 3.4028234663852886e38, real)
    value = tl.fma(rate.to(real), live - tl.maximum(tl.minimum(value, largest), -largest), value)
    if TARGET == -16:
        tl.store(targets, (_with_noise(value, counter, 16) >> 16).to(tl.uint16), mask)
    elif TARGET == 16:
        lift = tl.where(tl.abs(value) < _TINY, tl.where(value < 0, -_TINY, _TINY), 0.0)
        rounded = (_with_noise(value + lift, counter, 13) >> 13 << 13).to(tl.float32, bitcast=True)
        tl.store(targets, (rounded - lift).to(tl.float16), mask)
    else:
        tl.store(targets, value, mask)


@triton.jit
def _with_noise(value, counter, DROPPED: tl.constexpr):  # type: ignore[no-untyped-def]
    noise = counter * _STRIDE
    noise = ((noise ^ (noise >> 16)) * _MULTIPLIER) >> (32 - DROPPED)
    bits = value.to(tl.uint32, bitcast=True)
    return tl.where(value == value, bits + noise, bits)
