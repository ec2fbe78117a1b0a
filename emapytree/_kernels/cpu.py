"""The Numba kernel: all leaves of one dtype in a single vectorised, threaded pass over raw pointers.

`Fused` writes the pairs' addresses into a *table*, with one row for each pair, and describes an update in a *job*.
Each thread runs the compiled function on that job. It treats all the leaves as one long run of elements, and claims one
block of that run after another until none is left.

The caller must have checked, just before each update, that the pairs' memory is where it was.
"""

import ctypes
import functools
import itertools
import platform
import struct
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import carray, types
from numba.core.registry import cpu_target
from numba.extending import intrinsic, overload, register_jitable

from .._base.memory import GRAIN
from . import rounding, threads
from .flag import Flag
from .jit import compile_c, pointer
from .pairs import Pair, Step, addresses_of, flat_addresses

# The elements that a thread claims at a time. Their live values stay in cache while each average is updated.
BLOCK = 2**15
# Smaller leaves are not worth sharing out. They lie side by side in memory, so threads would contend for cache lines.
_LEAST_SHARED = 2**10

# The columns of the table, all int64.
_END = 0  # The number of elements in this pair and all before it.
_POSITION = 1  # The pair's position in the stream of rounding noise.
_NUMBER = 2  # What to write into the flag for this pair.
_SOURCE = 3  # The address of the source.
_MIRROR = 4  # The address of the mirror, or 0.
_TARGETS = 5  # From here on, the address of each target.

# The 8-byte words of a job. The first four are fixed, and each update sets the rest.
_TABLE = 0  # The address of the table.
_ROWS = 1
_COLUMNS = 2
_FLAG = 3  # The address of the flag's word, or 0 if the kernel does not skip.
_NEXT_BLOCK = 4  # The first block that no thread has claimed.
_NOISE_OFFSET = 5
_RATES = 6  # From here on, a float64 rate for each target.

# A scan for NaNs has a job of its own, with the same first three words.
_NEXT_ROW = 3  # The first row that no thread has claimed.
_FOUND = 4  # 1 once a NaN or an infinity has been seen.


def _converts_float16() -> bool:
    """Whether the processor converts float16 itself. Elsewhere LLVM would call a helper that Numba does not link."""
    _, _, features = cpu_target.target_context.codegen().magic_tuple()
    return platform.machine() in ("arm64", "aarch64") or "+f16c" in features


# The type of array element for each dtype. Numba has no half-precision arrays, so integers stand for their bits.
_ELEMENTS = {torch.float32: np.float32, torch.float64: np.float64, torch.bfloat16: np.uint16}
if _converts_float16():
    _ELEMENTS[torch.float16] = np.int16
_BFLOAT16 = types.uint16
_FLOAT16 = types.int16


class Fused:
    """A `Kernel` that holds a table of the pairs' addresses, and the compiled loop over it."""

    name = "numba"
    is_fused = True
    dtypes = tuple(_ELEMENTS)
    trial_size = 1001  # The elements of the longest leaf in trial.py: too few to start torch's threads.

    def __init__(self, pairs: Sequence[Pair], flag: Flag | None) -> None:
        self.places = [pair.place for pair in pairs]
        self._flag = flag  # The job has only its address.
        targets = pairs[0].targets
        self._rounds = targets[0].dtype in rounding.DROPPED_BITS
        self._source_dtype = pairs[0].source.dtype
        self._work = _compiled(targets[0].dtype, self._source_dtype).ctypes

        sizes = [pair.source.numel() for pair in pairs]
        ends = itertools.accumulate(sizes)
        rows = [[end, pair.noise_position, pair.place + 1, *addresses_of(pair)] for end, pair in zip(ends, pairs)]
        self._table = np.array(rows, dtype=np.int64)
        self._shares = _count_shares(sizes)

        self._job = (ctypes.c_int64 * (_RATES + len(targets)))()
        self._job[_TABLE] = self._table.ctypes.data
        self._job[_ROWS] = len(rows)
        self._job[_COLUMNS] = len(rows[0])
        self._job[_FLAG] = 0 if flag is None else flag.word.data_ptr()
        self._job_address = ctypes.c_void_p(ctypes.addressof(self._job))
        # Takes the next block, the noise offset and the rates, and writes them into the job.
        words = struct.Struct(f"2q{len(targets)}d")
        self._set_job = functools.partial(words.pack_into, self._job, 8 * _NEXT_BLOCK)

    def steps(self, rates: Sequence[float], seed: int, exposed: bool) -> Iterable[Step]:
        noise_offset = rounding.offset(seed) if self._rounds else 0
        # Setting the job is a step of its own, so that the second step is safe to repeat after an interrupt: a
        # finished block is not claimed twice.
        start_job = functools.partial(self._set_job, 0, noise_offset, *rates)
        run_job = threads.parallel_step(self._work, self._job_address, self._shares)
        return start_job, run_job

    def sources_are_finite(self) -> bool:
        """The quick look for `on_nonfinite`, in one pass where torch would take an operation for each leaf."""
        job = (ctypes.c_int64 * (_FOUND + 1))(*self._job[:_NEXT_ROW])
        scan = _compiled_scan(self._source_dtype).ctypes
        threads.parallel_step(scan, ctypes.c_void_p(ctypes.addressof(job)), self._shares)()
        return not job[_FOUND]

    def rebind(self, sources: list[torch.Tensor]) -> bool:
        if not sources:
            return True
        addresses = flat_addresses(sources)
        if addresses is None:
            return False
        self._table[:, _SOURCE] = addresses
        return True


def _count_shares(sizes: list[int]) -> int:
    """How many threads leaves of these sizes could keep busy."""
    blocks = sum(size for size in sizes if size >= _LEAST_SHARED) // BLOCK
    if blocks < threads.SHARES_TO_WAKE and max(sizes) <= GRAIN:
        # torch itself would start no thread for so small a tree, and a process that has can hang after a fork.
        return 1
    return blocks


# The compiled code, from the outer loop inward.


@functools.cache
def _compiled(target_dtype: torch.dtype, source_dtype: torch.dtype) -> Any:
    """The C function that each thread runs, given the address of a job."""
    target_type = _ELEMENTS[target_dtype]
    source_type = _ELEMENTS[source_dtype]

    def work(address: Any) -> None:
        job = carray(address, _RATES, np.int64)
        table = carray(pointer(job[_TABLE]), (job[_ROWS], job[_COLUMNS]), np.int64)
        target_count = job[_COLUMNS] - _TARGETS
        rates = carray(address, _RATES + target_count, np.float64)[_RATES:]
        total = table[-1, _END]

        row = 0  # A thread's blocks come in order, so it never has to look at an earlier row.
        while True:
            start = BLOCK * _fetch_and_increment(job[_NEXT_BLOCK:].ctypes.data)
            if start >= total:
                return
            block_end = min(start + BLOCK, total)
            while start < block_end:  # One round for each leaf that the block touches.
                while table[row, _END] <= start:
                    row += 1
                leaf_start = table[row - 1, _END] if row else 0
                stop = min(block_end, table[row, _END])
                span = (start - leaf_start, stop - leaf_start)
                _update_span(table[row], span, rates, job, target_type, source_type)
                start = stop

    variant = f"_{target_dtype}_{source_dtype}".replace("torch.", "")
    return compile_c(work, "void(voidptr)", variant)


@functools.cache
def _compiled_scan(source_dtype: torch.dtype) -> Any:
    """The C function that each thread runs to look for NaNs and infinities, one leaf at a time."""
    source_type = _ELEMENTS[source_dtype]

    def scan(address: Any) -> None:
        job = carray(address, _FOUND + 1, np.int64)
        table = carray(pointer(job[_TABLE]), (job[_ROWS], job[_COLUMNS]), np.int64)
        while True:
            row = _fetch_and_increment(job[_NEXT_ROW:].ctypes.data)
            if row >= len(table):
                return
            leaf_start = table[row - 1, _END] if row else 0
            source = carray(pointer(table[row, _SOURCE]), table[row, _END] - leaf_start, source_type)
            found = False
            for i in range(len(source)):
                found |= not np.isfinite(_widen(source[i]))
            if found:
                job[_FOUND] = 1

    return compile_c(scan, "void(voidptr)", f"_scan_{source_dtype}".replace("torch.", ""))


@register_jitable
def _update_span(row: Any, span: Any, rates: Any, job: Any, target_type: Any, source_type: Any) -> None:
    """Update each average of one leaf, in the elements from `span[0]` up to `span[1]`."""
    start, stop = span
    source = carray(pointer(row[_SOURCE]), stop, source_type)[start:]
    counter = job[_NOISE_OFFSET] + row[_POSITION] + start
    skips = job[_FLAG] != 0
    for index in range(len(rates)):
        target = carray(pointer(row[_TARGETS + index]), stop, target_type)[start:]
        if index == 0 and row[_MIRROR]:
            mirror = carray(pointer(row[_MIRROR]), stop, source_type)[start:]
            is_unfinished = _lerp(target, source, mirror, rates[index], counter)
            must_report = is_unfinished and _finish(target, source, mirror, rates[index], counter, skips)
        else:
            is_unfinished = _lerp(target, source, None, rates[index], counter)
            must_report = is_unfinished and _finish(target, source, None, rates[index], counter, skips)
        if must_report:
            carray(pointer(job[_FLAG]), 1, np.int32)[0] = row[_NUMBER]


def _lerp(target: Any, source: Any, mirror: Any, rate: float, first_counter: int) -> Any:
    """The inner loop. It exists only in compiled code, where `_lerp_for_types` supplies it.

    It moves the elements whose gap to the live value is finite, and returns whether it has left any to `_finish`.
    """


@overload(_lerp, inline="never")
def _lerp_for_types(target, source, mirror, rate, first_counter):  # type: ignore[no-untyped-def]
    """Numba calls this with the types of the arguments, and compiles a loop without the branches that they rule out."""
    real = np.float64 if target.dtype == types.float64 else np.float32
    largest: Any = np.finfo(real).max
    stride = rounding.STRIDE
    is_bfloat16 = target.dtype == _BFLOAT16

    def loop(target, source, mirror, rate, first_counter):  # type: ignore[no-untyped-def]
        # The counter is stepped in 32 bits. In 64, each vector of counters would take two registers.
        counter = np.uint32(first_counter * stride)
        all_are_finite = True
        for i in range(len(target)):
            old = target[i]
            if mirror is not None:
                shown = mirror[i]
                edit = _widen(shown)
                was = _widen(old)
                # `_nearest` could round a NaN into a number, so where the average is NaN, the mirror always wins.
                is_unedited = (edit == _widen(_nearest(was, shown))) & (was == was)
                if is_bfloat16 and edit != edit:
                    edit = np.float32(np.nan)  # The usual NaN, which `_nearest` leaves a NaN.
                old = old if is_unedited else _nearest(edit, old)

            value = _widen(old)
            gap = real(_widen(source[i])) - value
            is_finite = abs(gap) <= largest
            all_are_finite &= is_finite
            value = _fma(real(rate), gap if is_finite else real(0), value)
            new = _round_stochastically(value, old, counter)
            target[i] = new

            if mirror is not None:
                # A NaN here is a new one or came from the mirror's dtype, so `_nearest` leaves it a NaN.
                mirror[i] = _nearest(_widen(new), shown)
            counter = np.uint32(counter + stride)
        return not all_are_finite

    return loop


@register_jitable
def _finish(target: Any, source: Any, mirror: Any, rate: float, first_counter: int, skips: bool) -> bool:
    """Apply the rules of `Kernel` to the elements that `_lerp` has left, and return whether to raise the flag.

    These rules would slow the inner loop by a third. Here they cost only the rare span that needs them.
    """
    must_report = False
    for i in range(len(target)):
        value = _widen(target[i])
        live = _nearest(_widen(source[i]), value)
        if live == value or np.isfinite(live - value):
            continue
        if skips and not np.isfinite(live):
            must_report = True
            continue
        takes_live = np.isinf(value) or (skips and np.isnan(value))
        value = live if takes_live else _fma(_nearest(rate, value), live - value, value)
        if np.isnan(value):
            value = _nearest(np.nan, value)  # The usual NaN, which no rounding turns into a number.
        target[i] = _round_stochastically(value, target[i], np.uint32((first_counter + i) * rounding.STRIDE))
        if mirror is not None:
            mirror[i] = _nearest(_widen(target[i]), mirror[i])
    return must_report


# Operations that Numba lacks, in LLVM's terms. Numba calls an intrinsic with the types of its arguments. The intrinsic
# returns its signature, and a function that emits its instructions for the values in `args`.

_I16 = ir.IntType(16)
_I32 = ir.IntType(32)
_I64 = ir.IntType(64)
_HALF = ir.HalfType()
_FLOAT = ir.FloatType()


@intrinsic
def _widen(typing_context: Any, element: Any) -> Any:
    """An array element as a float. The bits of a half-precision number become a float32."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if element == _BFLOAT16:  # bfloat16 is the top half of a float32.
            bits = builder.shl(builder.zext(args[0], _I32), _I32(16))
            return builder.bitcast(bits, _FLOAT)
        if element == _FLOAT16:
            return builder.fpext(builder.bitcast(args[0], _HALF), _FLOAT)
        return args[0]

    result = element if isinstance(element, types.Float) else types.float32
    return result(element), generate


@intrinsic
def _nearest(typing_context: Any, value: Any, like: Any) -> Any:
    """A float as an element of the type of `like`, rounded as torch casts it: to half precision by way of float32.

    In bfloat16 a NaN stays one only if its lower 16 bits are 0.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if isinstance(like, types.Float):
            return context.cast(builder, args[0], value, like)
        single = context.cast(builder, args[0], value, types.float32)
        if like == _FLOAT16:
            return _emit_float16_bits(builder, single)
        # Add just under half of bfloat16's spacing, and one more if the last bit kept is odd, so ties go to even.
        bits = builder.bitcast(single, _I32)
        last_bit_kept = builder.and_(builder.lshr(bits, _I32(16)), _I32(1))
        bits = builder.add(builder.add(bits, _I32(0x7FFF)), last_bit_kept)
        return _emit_top_half(builder, bits)

    return like(value, like), generate


@intrinsic
def _round_stochastically(typing_context: Any, value: Any, like: Any, counter: Any) -> Any:
    """A float as an element of the type of `like`, by the steps of `rounding.round_` if that is half precision.

    A NaN stays one only if the bits to be dropped are 0, as they are in one that was widened from that type.

    It is written in LLVM's terms because Numba would widen the integers to 64 bits.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        number, _, strided_counter = args
        if isinstance(like, types.Float):
            return number
        if like == _BFLOAT16:
            dropped = rounding.DROPPED_BITS[torch.bfloat16]
            return _emit_top_half(builder, _emit_bits_with_noise(builder, number, strided_counter, dropped))
        dropped = rounding.DROPPED_BITS[torch.float16]
        lift = _emit_float16_lift(builder, number)
        bits = _emit_bits_with_noise(builder, builder.fadd(number, lift), strided_counter, dropped)
        rounded = builder.bitcast(builder.and_(bits, _I32(-(2**dropped))), _FLOAT)
        return _emit_float16_bits(builder, builder.fsub(rounded, lift))

    return like(value, like, types.uint32), generate


def _emit_bits_with_noise(builder: Any, number: Any, strided_counter: Any, dropped: int) -> Any:
    """The bits of a float32, with noise added to the lowest `dropped` of them."""
    mixed = builder.xor(strided_counter, builder.lshr(strided_counter, _I32(16)))
    mixed = builder.mul(mixed, _I32(rounding.MULTIPLIER))
    noise = builder.lshr(mixed, _I32(32 - dropped))
    return builder.add(builder.bitcast(number, _I32), noise)


def _emit_float16_lift(builder: Any, number: Any) -> Any:
    """`FLOAT16_TINY` for a float32 of a smaller magnitude, and otherwise zero, with the number's sign."""
    bits = builder.bitcast(number, _I32)
    magnitude = builder.and_(bits, _I32(2**31 - 1))
    sign = builder.and_(bits, _I32(-(2**31)))
    tiny = builder.bitcast(_FLOAT(rounding.FLOAT16_TINY), _I32)
    is_small = builder.icmp_unsigned("<", magnitude, tiny)
    lift = builder.select(is_small, tiny, _I32(0))
    return builder.bitcast(builder.or_(lift, sign), _FLOAT)


def _emit_top_half(builder: Any, bits: Any) -> Any:
    return builder.trunc(builder.lshr(bits, _I32(16)), _I16)


def _emit_float16_bits(builder: Any, number: Any) -> Any:
    return builder.bitcast(builder.fptrunc(number, _HALF), _I16)


@intrinsic
def _fma(typing_context: Any, x: Any, y: Any, z: Any) -> Any:
    """`x * y + z`, fused wherever the processor can, as in torch's own kernels."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        real = args[0].type
        function = builder.module.declare_intrinsic("llvm.fmuladd", [real], ir.FunctionType(real, [real] * 3))
        return builder.call(function, args)

    return z(z, z, z), generate


@intrinsic
def _fetch_and_increment(typing_context: Any, address: Any) -> Any:
    """The int64 at an address, to which one is added atomically. So no two threads get the same number."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = builder.inttoptr(args[0], _I64.as_pointer())
        return builder.atomic_rmw("add", word, _I64(1), "monotonic")

    return types.int64(types.uintp), generate
