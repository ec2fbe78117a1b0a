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
from .pairs import Pair, Step, addresses, make, table_row

BLOCK = 2**11  # Elements per program.
BLOCKS_PER_ROW = 2**4
AVERAGES_PER_LAUNCH = 4  # The kernel has an argument for each one's rate.
OPTIONS = {"num_warps": 4, "enable_fp_fusion": True}
BITS = {torch.float64: 64, torch.float32: 32, torch.float16: 16, torch.bfloat16: -16}

# A row is for a run of elements: how many are left in its leaf, its noise position, whether an address is unfit for
# wide loads, and the addresses. A mirror's is 0 if there is none.
LEFT, POSITION, UNALIGNED, SOURCE, MIRROR, TARGETS = range(6)

_LEFT, _POSITION, _UNALIGNED, _SOURCE, _MIRROR, _TARGETS = map(tl.constexpr, range(6))
_STRIDE, _MULTIPLIER = tl.constexpr(rounding.STRIDE), tl.constexpr(rounding.MULTIPLIER)
_TINY = tl.constexpr(rounding.FLOAT16_TINY)


class Fused:
    """Tables of the pairs' addresses on the device, and the launch over them."""

    name = "triton"
    keeps_mirrors = True
    dtypes = tuple(BITS)
    trial_size = BLOCK + 1001  # One full block and one partial.

    def __init__(self, pairs: Sequence[Pair]) -> None:
        target, source = pairs[0].targets[0], pairs[0].source
        self._device, self._size, self._target_size = target.device, source.element_size(), target.element_size()
        per_load = 16 // max(self._size, self._target_size)
        self._constants = {"PER_LOAD": per_load, "TARGET": BITS[target.dtype], "LIVE": BITS[source.dtype]}
        self._leaves = np.array(list(map(table_row, pairs)), dtype=np.int64)
        self._tables = self._uploaded()

    def rebind(self, sources: Sequence[torch.Tensor] | None) -> bool:
        found = addresses(sources) if sources else None
        if found and found != self._leaves[:, SOURCE].tolist():
            self._leaves[:, SOURCE] = found
            self._tables = self._uploaded()
        return bool(found) or not sources

    def _uploaded(self) -> list[torch.Tensor]:
        leaves, run = self._leaves, BLOCK * BLOCKS_PER_ROW
        leaves[:, UNALIGNED] = np.bitwise_or.reduce(leaves[:, SOURCE:], axis=1) % 16
        counts = -(-leaves[:, LEFT] // run)
        starts = run * (np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts))
        steps = np.array([-1, 1, 0, self._size, self._size] + [self._target_size] * (leaves.shape[1] - TARGETS))
        rows = np.repeat(leaves, counts, axis=0)
        rows += starts[:, None] * steps * ((np.arange(len(steps)) != MIRROR) | (rows != 0))
        tables = []
        for first in range(TARGETS, rows.shape[1], AVERAGES_PER_LAUNCH):
            table = torch.from_numpy(np.hstack([rows[:, :TARGETS], rows[:, first : first + AVERAGES_PER_LAUNCH]]))
            # From pinned memory, the upload does not wait for the device.
            tables.append(
                table.pin_memory().to(self._device, non_blocking=True) if self._device.type == "cuda" else table
            )
            rows[:, MIRROR] = 0  # It is of the first average.
        return tables

    def steps(self, rates: Sequence[float], seed: int) -> Iterable[Step]:
        starts = range(0, len(rates), AVERAGES_PER_LAUNCH)
        shares = (rates[start : start + AVERAGES_PER_LAUNCH] for start in starts)
        return [functools.partial(self._launch, table, share, seed) for table, share in zip(self._tables, shares)]

    def run(self, rates: Sequence[float], seed: int, done: list[object]) -> None:
        make(self.steps(rates, seed), done)

    def _launch(self, table: torch.Tensor, rates: Sequence[float], seed: int) -> None:
        # Triton would round a Python float to float32, so rates travel as their bits. Those of 0 would be an int32.
        padded = [max(rate, 1e-300) for rate in rates] + [1.0] * (AVERAGES_PER_LAUNCH - len(rates))
        bits = struct.unpack("4q", struct.pack("4d", *padded))
        with torch.cuda.device(self._device) if self._device.type == "cuda" else contextlib.nullcontext():
            launch = kernel[(len(table) * BLOCKS_PER_ROW,)]
            launch(table, len(rates), rounding.offset(seed), *bits, BLOCK, BLOCKS_PER_ROW, **self._constants, **OPTIONS)


# Only the dtypes are compiled in, so the program that has checked itself is the one that always runs.
@triton.jit(do_not_specialize=["count", "offset", "rate0", "rate1", "rate2", "rate3"])
def kernel(  # type: ignore[no-untyped-def]
    table,
    count,
    offset,
    rate0,
    rate1,
    rate2,
    rate3,
    BLOCK: tl.constexpr,
    PER_ROW: tl.constexpr,
    PER_LOAD: tl.constexpr,
    TARGET: tl.constexpr,
    LIVE: tl.constexpr,
):
    row = table + tl.program_id(0) // PER_ROW * (_TARGETS + count)
    start = tl.program_id(0) % PER_ROW * BLOCK
    left, first = tl.load(row + _LEFT), (tl.load(row + _POSITION) + offset).to(tl.uint32)
    # Triton emits wide loads only where it is told of alignment and there is no mask.
    if (start + BLOCK <= left) & (tl.load(row + _UNALIGNED) == 0):
        # With the same elements of both dtypes in each thread, nothing is exchanged through shared memory.
        whole = tl.max_contiguous(tl.arange(0, BLOCK), PER_LOAD)
        _update(row, count, rate0, rate1, rate2, rate3, first, start, whole, None, TARGET, LIVE)
    elif start < left:
        for part in range(start, tl.minimum(start + BLOCK, left).to(tl.int32), 128):
            index = tl.arange(0, 128)
            _update(row, count, rate0, rate1, rate2, rate3, first, part, index, part + index < left, TARGET, LIVE)


@triton.jit
def _update(  # type: ignore[no-untyped-def]
    row, count, rate0, rate1, rate2, rate3, first, start, index, mask, TARGET: tl.constexpr, LIVE: tl.constexpr
):
    """Some elements of each average. The live values are read once for all of them."""
    real: tl.constexpr = tl.float64 if TARGET == 64 else tl.float32
    mirror, counter = tl.load(row + _MIRROR), first + (start + index).to(tl.uint32)
    live = _load(_pointers(tl.load(row + _SOURCE), start, index, mask, LIVE), mask, LIVE).to(real)
    largest = tl.full(live.shape, 1.7976931348623157e308 if TARGET == 64 else 3.4028234663852886e38, real)
    for n in range(count):
        rate = tl.where(n < 2, tl.where(n == 0, rate0, rate1), tl.where(n == 2, rate2, rate3))
        targets = _pointers(tl.load(row + _TARGETS + n), start, index, mask, TARGET)
        value, mirrored = _load(targets, mask, TARGET), (mirror != 0) & (n == 0)
        if mirrored:
            shown = _load(_pointers(mirror, start, index, mask, LIVE), mask, LIVE)
            value = tl.where(shown == _nearest(value, LIVE), value, _nearest(shown, TARGET))
        gap = live - tl.maximum(tl.minimum(value, largest), -largest)
        value = _rounded(tl.fma(rate.to(tl.float64, bitcast=True).to(real), gap, value), counter, TARGET)
        _store(targets, value, mask, TARGET)
        if mirrored:
            _store(_pointers(mirror, start, index, mask, LIVE), _nearest(value, LIVE), mask, LIVE)


@triton.jit
def _pointers(address, start, index, mask, KIND: tl.constexpr):  # type: ignore[no-untyped-def]
    """Without a mask, the address must be a multiple of 16."""
    if KIND == 64:
        base = address.to(tl.pointer_type(tl.float64)) + start
    elif KIND == 32:
        base = address.to(tl.pointer_type(tl.float32)) + start
    elif KIND == 16:
        base = address.to(tl.pointer_type(tl.float16)) + start
    else:
        base = address.to(tl.pointer_type(tl.uint16)) + start  # bfloat16 is the top half of a float32.
    if mask is None:
        base = tl.multiple_of(base, 16)
    return base + index


@triton.jit
def _load(pointers, mask, KIND: tl.constexpr):  # type: ignore[no-untyped-def]
    """Half precision comes as float32, here and from the functions below."""
    values = tl.load(pointers, mask)
    if KIND == -16:
        values = (values.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    elif KIND == 16:
        values = values.to(tl.float32)
    return values


@triton.jit
def _store(pointers, values, mask, KIND: tl.constexpr):  # type: ignore[no-untyped-def]
    if KIND == -16:
        values = (values.to(tl.uint32, bitcast=True) >> 16).to(tl.uint16)
    elif KIND == 16:
        values = values.to(tl.float16)
    tl.store(pointers, values, mask)


@triton.jit
def _nearest(values, KIND: tl.constexpr):  # type: ignore[no-untyped-def]
    """As torch casts: to half precision by way of float32."""
    values = values.to(tl.float64 if KIND == 64 else tl.float32)
    if KIND == -16:
        bits = values.to(tl.uint32, bitcast=True)
        to_even = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16).to(tl.float32, bitcast=True)
        values = tl.where(values == values, to_even, float("nan"))
    elif KIND == 16:
        values = values.to(tl.float16).to(tl.float32)
    return values


@triton.jit
def _rounded(value, counter, KIND: tl.constexpr):  # type: ignore[no-untyped-def]
    """`rounding.round_`."""
    if KIND == -16:
        value = _cut_with_noise(value, counter, 16)
    elif KIND == 16:
        lift = tl.where(tl.abs(value) < _TINY, tl.where(value < 0, -_TINY, _TINY), 0.0)
        value = _nearest(_cut_with_noise(value + lift, counter, 13) - lift, KIND)
    return value


@triton.jit
def _cut_with_noise(value, counter, DROPPED: tl.constexpr):  # type: ignore[no-untyped-def]
    noise = counter * _STRIDE
    noise = ((noise ^ (noise >> 16)) * _MULTIPLIER) >> (32 - DROPPED)
    bits = value.to(tl.uint32, bitcast=True)
    return (tl.where(value == value, bits + noise, bits) >> DROPPED << DROPPED).to(tl.float32, bitcast=True)
