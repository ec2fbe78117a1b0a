"""The Triton kernel: one launch for all leaves of one dtype, over a table of raw pointers.

`Fused` cuts each leaf into runs of `ROW_ELEMENTS`, and uploads a table with one row for each run. The launch has
`BLOCKS_PER_ROW` programs for each row, so a program finds its row by a division, and needs no search.

The caller must have checked, just before each update, that the pairs' memory is where it was.
"""

import contextlib
import functools
import struct
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from .._base.torch_private import inference_mode
from . import rounding
from .flag import Flag
from .pairs import Pair, Step, addresses_of, flat_addresses

BLOCK = 2**11  # The elements that one program updates.
BLOCKS_PER_ROW = 2**4
ROW_ELEMENTS = BLOCK * BLOCKS_PER_ROW
AVERAGES_PER_LAUNCH = 4  # The kernel has an argument for each one's rate.
OPTIONS = {"num_warps": 4, "enable_fp_fusion": True}
# The code by which the kernel knows each dtype: its bits, with a minus sign to tell bfloat16 from float16.
BITS = {torch.float64: 64, torch.float32: 32, torch.float16: 16, torch.bfloat16: -16}

# The columns of the table, all int64.
LEFT = 0  # The number of elements from the start of this run to the end of its leaf.
POSITION = 1  # The run's position in the stream of rounding noise.
UNALIGNED = 2  # Nonzero if one of the addresses is no multiple of 16, and so is unfit for wide loads.
FLAG = 3  # The address of the flag's word, or 0 if the kernel does not skip.
NUMBER = 4  # What to write there for this run's pair.
SOURCE = 5  # The address of the run in the source.
MIRROR = 6  # Its address in the mirror, or 0.
TARGETS = 7  # From here on, its address in each target.

# A kernel can read a global only if that is a `constexpr`.
_LEFT = tl.constexpr(LEFT)
_POSITION = tl.constexpr(POSITION)
_UNALIGNED = tl.constexpr(UNALIGNED)
_FLAG = tl.constexpr(FLAG)
_NUMBER = tl.constexpr(NUMBER)
_SOURCE = tl.constexpr(SOURCE)
_MIRROR = tl.constexpr(MIRROR)
_TARGETS = tl.constexpr(TARGETS)
_STRIDE = tl.constexpr(rounding.STRIDE)
_MULTIPLIER = tl.constexpr(rounding.MULTIPLIER)
_TINY = tl.constexpr(rounding.FLOAT16_TINY)


class Fused:
    """A `Kernel` that holds tables of the pairs' addresses on the device, one for each launch of an update."""

    name = "triton"
    is_fused = True
    dtypes = tuple(BITS)
    # The elements of the longest leaf in trial.py: a full row, and a second with one full block and one partial.
    trial_size = ROW_ELEMENTS + BLOCK + 1001

    def __init__(self, pairs: Sequence[Pair], flag: Flag | None) -> None:
        self.places = [pair.place for pair in pairs]
        self._flag = flag  # The tables have only its address.
        target = pairs[0].targets[0]
        source = pairs[0].source
        self._device = target.device
        self._source_size = source.element_size()
        self._target_size = target.element_size()
        per_load = 16 // max(self._source_size, self._target_size)
        self._constants = {"PER_LOAD": per_load, "TARGET": BITS[target.dtype], "LIVE": BITS[source.dtype]}

        # The first row of each leaf, from which its other rows follow.
        flag_address = 0 if flag is None else flag.word.data_ptr()
        first_rows = [
            [pair.source.numel(), pair.noise_position, 0, flag_address, pair.place + 1, *addresses_of(pair)]
            for pair in pairs
        ]
        self._leaves = np.array(first_rows, dtype=np.int64)
        self._tables = [table.to(self._device, non_blocking=True) for table in self._host_tables(self._leaves)]

    def steps(self, rates: Sequence[float], seed: int, exposed: bool) -> Iterable[Step]:
        launches = []
        for index, table in enumerate(self._tables):
            first = index * AVERAGES_PER_LAUNCH
            launches.append(functools.partial(self._launch, table, rates[first : first + AVERAGES_PER_LAUNCH], seed))
        return launches

    def rebind(self, sources: list[torch.Tensor]) -> bool:
        if not sources:
            return True
        addresses = flat_addresses(sources)
        if addresses is None:
            return False
        changed = np.flatnonzero(self._leaves[:, SOURCE] != addresses)
        if len(changed):
            self._leaves[:, SOURCE] = addresses
            self._upload(changed[0], changed[-1] + 1)
        return True

    def _upload(self, start: int, stop: int) -> None:
        """Write the rows of the leaves from `start` up to `stop` into the tables again."""
        first_row = int(_row_counts(self._leaves[:start]).sum())
        with inference_mode(True):
            for table, rows in zip(self._tables, self._host_tables(self._leaves[start:stop])):
                table[first_row : first_row + len(rows)].copy_(rows, non_blocking=True)

    def _rows(self, leaves: Any) -> Any:
        """A row for each run of each of these leaves, with the addresses of all its averages."""
        counts = _row_counts(leaves)
        rows = np.repeat(leaves, counts, axis=0)
        rows[:, UNALIGNED] = np.bitwise_or.reduce(rows[:, SOURCE:], axis=1) % 16

        # So far each row is a copy of its leaf's first. Move it on by the elements that come before its run.
        first_row_of_leaf = np.repeat(counts.cumsum() - counts, counts)
        before = (np.arange(len(rows)) - first_row_of_leaf) * ROW_ELEMENTS
        has_mirror = rows[:, MIRROR] != 0
        rows[:, LEFT] -= before
        rows[:, POSITION] += before
        rows[:, SOURCE] += before * self._source_size
        rows[has_mirror, MIRROR] += before[has_mirror] * self._source_size
        rows[:, TARGETS:] += before[:, None] * self._target_size
        return rows

    def _host_tables(self, leaves: Any) -> list[torch.Tensor]:
        """The rows of these leaves, as a table for each `AVERAGES_PER_LAUNCH` of the averages."""
        rows = self._rows(leaves)
        tables = []
        for first in range(TARGETS, rows.shape[1], AVERAGES_PER_LAUNCH):
            targets = rows[:, first : first + AVERAGES_PER_LAUNCH]
            table = torch.from_numpy(np.hstack([rows[:, :TARGETS], targets]))
            if self._device.type == "cuda":  # It is the CPU in Triton's interpreter.
                table = table.pin_memory()  # From pinned memory, an upload does not wait for the device.
            tables.append(table)
            rows[:, MIRROR] = 0  # A mirror belongs to the first average, so later launches have none.
        return tables

    def _launch(self, table: torch.Tensor, rates: Sequence[float], seed: int) -> None:
        # Triton would round a Python float to float32, so each rate travels as the bits of a float64. It would take
        # the bits of 0 for an int32 and compile again, so a rate of 0 is replaced by one too small to matter.
        nonzero_rates = [max(rate, 1e-300) for rate in rates]
        unused_rates = [1.0] * (AVERAGES_PER_LAUNCH - len(rates))
        bits = struct.unpack("4q", struct.pack("4d", *nonzero_rates, *unused_rates))
        on_device = torch.cuda.device(self._device) if self._device.type == "cuda" else contextlib.nullcontext()
        with on_device:
            launch = kernel[(len(table) * BLOCKS_PER_ROW,)]
            launch(table, len(rates), rounding.offset(seed), *bits, BLOCK, BLOCKS_PER_ROW, **self._constants, **OPTIONS)


def _row_counts(leaves: Any) -> Any:
    return (leaves[:, LEFT] + ROW_ELEMENTS - 1) // ROW_ELEMENTS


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
    """One program, which updates one block of one row of the table.

    Args:
        table: The rows, each of `_TARGETS + count` int64 words.
        count: How many averages each row has.
        offset: Where this update starts in the stream of rounding noise.
        rate0: The bits of the first average's rate, a float64. `rate1` to `rate3` are those of the others.
        BLOCK: The elements that a program updates.
        PER_ROW: The programs that share a row.
        PER_LOAD: The elements of the wider dtype that fit into one load of 16 bytes.
        TARGET: The averages' dtype, as its code in `BITS`.
        LIVE: The code of the sources' and mirrors' dtype.
    """
    row = table + tl.program_id(0) // PER_ROW * (_TARGETS + count)
    start = tl.program_id(0) % PER_ROW * BLOCK
    left, first = tl.load(row + _LEFT), (tl.load(row + _POSITION) + offset).to(tl.uint32)
    # Triton emits wide loads only where it is told of alignment and there is no mask.
    if (start + BLOCK <= left) & (tl.load(row + _UNALIGNED) == 0):
        # With the same elements of both dtypes in each thread, no values are exchanged through shared memory.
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
    """Update the elements `start + index` of each average of a row. The live values are read once for all of them.

    `first` is the noise counter of the row's first element. `mask` is None for a whole, aligned block. The first
    average takes in its mirror's edits before, and writes the mirror after, as mirrors.py lays down.
    """
    real: tl.constexpr = tl.float64 if TARGET == 64 else tl.float32
    mirror, counter = tl.load(row + _MIRROR), first + (start + index).to(tl.uint32)
    live = _load(_pointers(tl.load(row + _SOURCE), start, index, mask, LIVE), mask, LIVE).to(real)
    largest = tl.full(live.shape, 1.7976931348623157e308 if TARGET == 64 else 3.4028234663852886e38, real)
    flag = tl.load(row + _FLAG)
    is_finite = tl.abs(live) <= largest
    left_out = tl.zeros(live.shape, tl.int32)
    for n in range(count):
        rate = tl.where(n < 2, tl.where(n == 0, rate0, rate1), tl.where(n == 2, rate2, rate3))
        targets = _pointers(tl.load(row + _TARGETS + n), start, index, mask, TARGET)
        value, mirrored = _load(targets, mask, TARGET), (mirror != 0) & (n == 0)
        if mirrored:
            shown = _load(_pointers(mirror, start, index, mask, LIVE), mask, LIVE)
            value = tl.where(shown == _nearest(value, LIVE), value, _nearest(shown, TARGET))
        moved = tl.fma(rate.to(tl.float64, bitcast=True).to(real), live - value, value)
        if flag != 0:
            left_out = tl.where(is_finite | (live == value), left_out, 1)
            value = tl.where(is_finite, tl.where(tl.abs(value) <= largest, moved, live), value)
        else:
            # A live NaN must come by way of the arithmetic, after which no rounding turns it into a number.
            value = tl.where((tl.abs(value) > largest) & (live == live), live, moved)
        value = _rounded(value, counter, TARGET)
        _store(targets, value, mask, TARGET)
        if mirrored:
            _store(_pointers(mirror, start, index, mask, LIVE), _nearest(value, LIVE), mask, LIVE)
    if mask is not None:
        left_out = tl.where(mask, left_out, 0)
    if tl.max(left_out, axis=0) != 0:
        tl.store(flag.to(tl.pointer_type(tl.int32)), tl.load(row + _NUMBER).to(tl.int32))


@triton.jit
def _pointers(address, start, index, mask, KIND: tl.constexpr):  # type: ignore[no-untyped-def]
    """Pointers to the elements `start + index` of an array. Without a mask, its address must be a multiple of 16."""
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
    """The values at these pointers. Half precision comes as float32, here and from the functions below."""
    values = tl.load(pointers, mask)
    if KIND == -16:
        values = (values.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    elif KIND == 16:
        values = values.to(tl.float32)
    return values


@triton.jit
def _store(pointers, values, mask, KIND: tl.constexpr):  # type: ignore[no-untyped-def]
    """Write values that have already been rounded to the dtype."""
    if KIND == -16:
        values = (values.to(tl.uint32, bitcast=True) >> 16).to(tl.uint16)
    elif KIND == 16:
        values = values.to(tl.float16)
    tl.store(pointers, values, mask)


@triton.jit
def _nearest(values, KIND: tl.constexpr):  # type: ignore[no-untyped-def]
    """Round to the nearest number of a dtype, as torch casts: to half precision by way of float32."""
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
    """Round stochastically if the dtype is half precision, by the steps of `rounding.round_`."""
    if KIND == -16:
        value = _cut_with_noise(value, counter, 16)
    elif KIND == 16:
        lift = tl.where(tl.abs(value) < _TINY, tl.where(value < 0, -_TINY, _TINY), 0.0)
        value = _nearest(_cut_with_noise(value + lift, counter, 13) - lift, KIND)
    return value


@triton.jit
def _cut_with_noise(value, counter, DROPPED: tl.constexpr):  # type: ignore[no-untyped-def]
    """Add noise to the lowest `DROPPED` bits of a float32, unless it is a NaN, and then clear those bits."""
    noise = counter * _STRIDE
    noise = ((noise ^ (noise >> 16)) * _MULTIPLIER) >> (32 - DROPPED)
    bits = value.to(tl.uint32, bitcast=True)
    return (tl.where(value == value, bits + noise, bits) >> DROPPED << DROPPED).to(tl.float32, bitcast=True)
