"""The Numba kernel: all leaves of one dtype in a single vectorised, threaded pass over raw pointers.

The caller must have checked, just before each update, that the pairs' memory is where it was.
"""

import ctypes
import functools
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
from .jit import compile_c, pointer
from .pairs import Pair, Step, addresses, table_row

BLOCK = 2**15  # Elements that a thread claims at a time. Their live values stay in cache for every average.

# Numba has no half-precision arrays, so two integer types stand for their bits.
_BF16, _F16 = np.uint16, np.int16
_ELEMENTS = {torch.float32: np.float32, torch.float64: np.float64, torch.bfloat16: _BF16}
if platform.machine() in ("arm64", "aarch64") or "+f16c" in cpu_target.target_context.codegen().magic_tuple()[2]:
    _ELEMENTS[torch.float16] = _F16  # Elsewhere LLVM would call a helper that Numba does not link.


# A job is these integers, and then the rates.
_TABLE, _ROWS, _COLUMNS, _NEXT_BLOCK, _OFFSET, _SCANS, _RATES = range(7)
_START = 8 * _NEXT_BLOCK  # The byte from which each update sets it.
# A leaf's row: where it ends among all elements, its noise position, what a scan found, and its addresses.
_END, _POSITION, _SUSPECT, _SOURCE, _MIRROR, _TARGETS = range(6)


class Fused:
    """A table of the pairs' addresses, and the compiled loop over it."""

    name = "numba"
    keeps_mirrors = True
    dtypes = tuple(_ELEMENTS)
    trial_size = 1001

    def __init__(self, pairs: Sequence[Pair]) -> None:
        targets, source = pairs[0].targets, pairs[0].source
        self._rounds = targets[0].dtype in rounding.DROPPED_BITS
        self._work = _compiled(targets[0].dtype, source.dtype).ctypes
        self._table = np.array(list(map(table_row, pairs)), dtype=np.int64)
        self._table[:, _END] = self._table[:, _END].cumsum()
        self._sources, self._suspects = self._table[:, _SOURCE], self._table[:, _SUSPECT]
        self._blocks = int(self._table[-1, _END]) // BLOCK
        if self._blocks < threads.SHARES_TO_WAKE and max(pair.source.numel() for pair in pairs) <= GRAIN:
            self._blocks = 1  # torch would start no thread for such a tree, and one that has can hang after a fork.
        self._job = (ctypes.c_int64 * (_RATES + len(targets)))(self._table.ctypes.data, *self._table.shape)
        self._address = ctypes.c_void_p(ctypes.addressof(self._job))
        self._set_job = struct.Struct(f"3q{len(targets)}d").pack_into

    def rebind(self, sources: Sequence[torch.Tensor] | None) -> bool:
        found = addresses(sources) if sources else None
        if found:
            self._sources[:] = found
        return bool(found) or not sources

    def steps(self, rates: Sequence[float], seed: int) -> Iterable[Step]:
        # Setting the job is a step of its own, so that finishing an update does not hand out its blocks again.
        start = functools.partial(self._set_job, self._job, _START, 0, rounding.offset(seed), 0, *rates)
        return start, threads.call(self._work, self._address, self._blocks)

    def run(self, rates: Sequence[float], seed: int, done: list[object]) -> None:
        if not done:
            self._set_job(self._job, _START, 0, rounding.offset(seed) if self._rounds else 0, 0, *rates)
            done.append(None)
        threads.call(self._work, self._address, self._blocks)()  # Again, it finds no block left.

    def suspects(self) -> list[int]:
        """The pairs whose source has a NaN or an infinity."""
        self._job[_NEXT_BLOCK], self._job[_SCANS] = 0, 1
        self._suspects.fill(0)
        threads.call(self._work, self._address, self._blocks)()
        return self._suspects.nonzero()[0].tolist()


@functools.cache
def _compiled(target_dtype: torch.dtype, source_dtype: torch.dtype) -> Any:
    target_type, source_type = _ELEMENTS[target_dtype], _ELEMENTS[source_dtype]

    def work(address: Any) -> None:
        job = carray(address, _RATES, np.int64)
        table = carray(pointer(job[_TABLE]), (job[_ROWS], job[_COLUMNS]), np.int64)
        rates = carray(address, _RATES + job[_COLUMNS] - _TARGETS, np.float64)[_RATES:]
        total, row = table[-1, _END], 0
        last = (total - 1) // BLOCK
        while True:
            block = _claim(job[_NEXT_BLOCK:].ctypes.data)
            if block > last:
                break
            # A scan goes backwards, so that it ends with what the update reads first in cache.
            start = (last - block if job[_SCANS] else block) * BLOCK
            stop = min(start + BLOCK, total)
            while row and table[row - 1, _END] > start:
                row -= 1
            while start < stop:
                while table[row, _END] <= start:
                    row += 1
                first = table[row - 1, _END] if row else 0
                low, high = start - first, min(stop, table[row, _END]) - first
                start = first + high
                source = carray(pointer(table[row, _SOURCE]), high, source_type)[low:]
                if job[_SCANS]:
                    if _has_nonfinite(source):
                        table[row, _SUSPECT] = 1
                    continue
                position = table[row, _POSITION] + low + job[_OFFSET]
                for index in range(len(rates)):
                    target = carray(pointer(table[row, _TARGETS + index]), high, target_type)[low:]
                    if index == 0 and table[row, _MIRROR]:
                        mirror = carray(pointer(table[row, _MIRROR]), high, source_type)[low:]
                        _lerp(target, source, mirror, rates[index], position)
                    else:
                        _lerp(target, source, None, rates[index], position)

    return compile_c(work, "void(voidptr)", f"_{target_dtype}_{source_dtype}".replace("torch.", ""))


def _lerp(target: Any, source: Any, mirror: Any, rate: float, position: int) -> None:
    """Compiled only: the loop for the target's type, with or without a mirror."""


@overload(_lerp, inline="never")
def _choose_loop(target, source, mirror, rate, position):  # type: ignore[no-untyped-def]
    real = np.float64 if target.dtype == types.float64 else np.float32
    largest, stride = np.finfo(real).max, rounding.STRIDE
    rounds_edits = target.dtype == types.uint16

    def loop(target, source, mirror, rate, position):  # type: ignore[no-untyped-def]
        counter = np.uint32(position * stride)  # Stepped in 32 bits, or each vector of counters takes two.
        for i in range(len(target)):
            old = target[i]
            if mirror is not None:
                shown, was = mirror[i], _widen(old)
                edit = _widen(shown)
                is_kept = (edit == _widen(_nearest(was, shown))) & (was == was)
                if rounds_edits and edit != edit:
                    edit = np.float32(np.nan)
                old = old if is_kept else _nearest(edit, old)
            value = _widen(old)
            value = _fma(real(rate), real(_widen(source[i])) - _clamp(value, largest), value)
            target[i] = new = _narrow(value, old, counter)
            if mirror is not None:
                mirror[i] = _nearest(_widen(new), shown)  # A NaN here is a new one, or came from the mirror's type.
            counter = np.uint32(counter + stride)

    return loop


@register_jitable
def _has_nonfinite(source: Any) -> bool:
    found = np.uint32(0)  # Bits, because a loop that gathers booleans vectorises badly.
    for i in range(len(source)):
        value = _widen(source[i])
        found = np.uint32(found | np.float32(value - value).view(np.uint32))
    return bool(found)


@register_jitable
def _clamp(value: Any, largest: Any) -> Any:
    value = value if value < largest else largest
    return value if value > -largest else -largest


@intrinsic
def _widen(context: Any, element: Any) -> Any:
    def generate(target: Any, builder: Any, signature: Any, args: Any) -> Any:
        if element == types.uint16:
            word = ir.IntType(32)
            return builder.bitcast(builder.shl(builder.zext(args[0], word), word(16)), ir.FloatType())
        if element == types.int16:
            return builder.fpext(builder.bitcast(args[0], ir.HalfType()), ir.FloatType())
        return args[0]

    return (element if isinstance(element, types.Float) else types.float32)(element), generate


@intrinsic
def _nearest(context: Any, value: Any, like: Any) -> Any:
    """A float as an element of another's type, rounded as torch casts it: to half precision by way of float32.

    In bfloat16 a NaN stays one only if its lower 16 bits are 0.
    """

    def generate(target: Any, b: Any, signature: Any, args: Any) -> Any:
        if isinstance(like, types.Float):
            return target.cast(b, args[0], value, like)
        word, half, single = ir.IntType(32), ir.IntType(16), target.cast(b, args[0], value, types.float32)
        if like == types.int16:
            return b.bitcast(b.fptrunc(single, ir.HalfType()), half)
        bits = b.bitcast(single, word)
        to_even = b.add(b.add(bits, word(0x7FFF)), b.and_(b.lshr(bits, word(16)), word(1)))
        return b.trunc(b.lshr(to_even, word(16)), half)

    return like(value, like), generate


@intrinsic
def _narrow(context: Any, value: Any, like: Any, counter: Any) -> Any:
    """`rounding.round_`. In LLVM's terms, as Numba would widen integers to 64 bits."""

    def generate(target: Any, b: Any, signature: Any, args: Any) -> Any:
        if isinstance(like, types.Float):
            return args[0]
        word, half, single = ir.IntType(32), ir.IntType(16), ir.FloatType()
        dropped = rounding.DROPPED_BITS[torch.bfloat16 if like == types.uint16 else torch.float16]
        noise = b.mul(b.xor(args[2], b.lshr(args[2], word(16))), word(rounding.MULTIPLIER))
        noise = b.lshr(noise, word(32 - dropped))

        def with_noise(x: Any) -> Any:
            bits = b.bitcast(x, word)
            return b.select(b.fcmp_ordered("ord", x, x), b.add(bits, noise), bits)

        if like == types.uint16:
            return b.trunc(b.lshr(with_noise(args[0]), word(16)), half)
        bits, tiny = b.bitcast(args[0], word), b.bitcast(single(rounding.FLOAT16_TINY), word)
        small = b.icmp_unsigned("<", b.and_(bits, word(2**31 - 1)), tiny)
        lift = b.bitcast(b.or_(b.select(small, tiny, word(0)), b.and_(bits, word(-(2**31)))), single)
        rounded = b.bitcast(b.and_(with_noise(b.fadd(args[0], lift)), word(-(2**dropped))), single)
        return b.bitcast(b.fptrunc(b.fsub(rounded, lift), ir.HalfType()), half)

    return like(value, like, types.uint32), generate


@intrinsic
def _fma(context: Any, x: Any, y: Any, z: Any) -> Any:
    """`x * y + z`, fused wherever the processor can, as in torch's own kernels."""

    def generate(target: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = args[0].type
        function = builder.module.declare_intrinsic("llvm.fmuladd", [kind], ir.FunctionType(kind, [kind] * 3))
        return builder.call(function, args)

    return z(z, z, z), generate


@intrinsic
def _claim(context: Any, address: Any) -> Any:
    """The number of the job's next free block, taken atomically."""

    def generate(target: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = ir.IntType(64)
        return builder.atomic_rmw("add", builder.inttoptr(args[0], word.as_pointer()), word(1), "monotonic")

    return types.int64(types.uintp), generate
