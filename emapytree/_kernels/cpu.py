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

from . import rounding, threads
from .jit import compile_c, pointer
from .pairs import Pair, Step, addresses

BLOCK = 2**15  # Elements that a thread claims at a time. Their live values stay in cache for every average.
BLOCKS_TO_THREAD = 4  # For less, waking a second thread costs more than it saves.

# Numba has no half-precision arrays, so two integer types stand for their bits.
_BF16, _F16 = np.uint16, np.int16
_ELEMENTS = {torch.float32: np.float32, torch.float64: np.float64, torch.bfloat16: _BF16}
if platform.machine() in ("arm64", "aarch64") or "+f16c" in cpu_target.target_context.codegen().magic_tuple()[2]:
    _ELEMENTS[torch.float16] = _F16  # Elsewhere LLVM would call a helper that Numba does not link.


class Fused:
    """A table of the pairs' addresses, and the compiled loop over it."""

    name = "numba"
    keeps_mirrors = False
    dtypes = tuple(_ELEMENTS)
    trial_size = 1001

    def __init__(self, pairs: Sequence[Pair]) -> None:
        targets, source = pairs[0].targets, pairs[0].source
        self._rounds = targets[0].dtype in rounding.DROPPED_BITS
        self._work = _compiled(targets[0].dtype, source.dtype).ctypes
        # A row per leaf: where it ends among all elements, its noise position, and its addresses.
        self._table = np.array(
            [(p.source.numel(), p.position, p.source.data_ptr(), *(t.data_ptr() for t in p.targets)) for p in pairs],
            dtype=np.int64,
        )
        self._table[:, 0] = self._table[:, 0].cumsum()
        blocks = -(-int(self._table[-1, 0]) // BLOCK)
        self._threads = blocks if blocks >= BLOCKS_TO_THREAD else 1
        # The job: the next free block, the noise offset, the table's address and shape, the rates.
        self._job = (ctypes.c_int64 * (5 + len(targets)))()
        self._where = self._table.ctypes.data, *self._table.shape
        self._address = ctypes.c_void_p(ctypes.addressof(self._job))
        self._pack = struct.Struct(f"5q{len(targets)}d").pack_into

    def rebind(self, sources: Sequence[torch.Tensor] | None) -> bool:
        found = addresses(sources) if sources else None
        if found:
            self._table[:, 2] = found
        return bool(found) or not sources

    def steps(self, rates: Sequence[float], seed: int) -> Iterable[Step]:
        self._pack(self._job, 0, 0, rounding.offset(seed) if self._rounds else 0, *self._where, *rates)
        return (threads.call(self._work, self._address, self._threads),)


@functools.cache
def _compiled(target_dtype: torch.dtype, source_dtype: torch.dtype) -> Any:
    target_type, source_type = _ELEMENTS[target_dtype], _ELEMENTS[source_dtype]

    def work(address: Any) -> None:
        job = carray(address, 5, np.int64)
        table = carray(pointer(job[2]), (job[3], job[4]), np.int64)
        rates = carray(address, 2 + job[4], np.float64)[5:]
        total, row = table[-1, 0], 0
        while True:
            start = _claim(address) * BLOCK
            if start >= total:
                break
            stop = min(start + BLOCK, total)
            while start < stop:
                while table[row, 0] <= start:
                    row += 1
                first = table[row - 1, 0] if row else 0
                low, high = start - first, min(stop, table[row, 0]) - first
                source = carray(pointer(table[row, 2]), high, source_type)[low:]
                for index in range(len(rates)):
                    target = carray(pointer(table[row, 3 + index]), high, target_type)[low:]
                    _lerp(target, source, rates[index], table[row, 1] + low + job[1])
                start = first + high

    return compile_c(work, "void(voidptr)", f"_{target_dtype}_{source_dtype}".replace("torch.", ""))


def _lerp(target: Any, source: Any, rate: float, position: int) -> None:
    """Compiled only: the loop for the target's type."""


@overload(_lerp, inline="never")
def _choose_loop(target, source, rate, position):  # type: ignore[no-untyped-def]
    real = np.float64 if target.dtype == types.float64 else np.float32
    largest, stride = np.finfo(real).max, rounding.STRIDE

    def loop(target, source, rate, position):  # type: ignore[no-untyped-def]
        counter = np.uint32(position * stride)  # Stepped in 32 bits, or each vector of counters takes two.
        for i in range(len(target)):
            value = _widen(target[i])
            value = _fma(real(rate), real(_widen(source[i])) - _clamp(value, largest), value)
            target[i] = _narrow(value, target[i], counter)
            counter = np.uint32(counter + stride)

    return loop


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
def _narrow(context: Any, value: Any, like: Any, counter: Any) -> Any:
    """`rounding.noise` and `rounding.round_`. In LLVM's terms, as Numba would widen integers to 64 bits."""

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
        return builder.atomic_rmw("add", builder.bitcast(args[0], word.as_pointer()), word(1), "monotonic")

    return types.int64(types.voidptr), generate
