"""Compile a function with Numba, cached on disk."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

# Numba notices a change only to the compiled function's own file, so what that file inlines goes into the name.
_HELPERS = zlib.crc32(b"".join(Path(__file__).with_name(name).read_bytes() for name in ("jit.py", "rounding.py")))


def compile_c(function: Callable[..., Any], signature: str, variant: str = "") -> Any:
    """For any thread to call through a pointer."""
    return _cached(numba.cfunc, function, signature, variant)


def compile_builtin(function: Callable[..., Any], signature: str) -> Any:
    """For Python to call, at less cost than through ctypes. It keeps the interpreter lock."""
    return _cached(numba.njit, function, signature, "").get_overload(signature)


def _cached(compiler: Any, function: Callable[..., Any], signature: str, variant: str) -> Any:
    # Each variant gets its own cache files: two processes that add to one index can cross their entries.
    function.__qualname__ = f"{function.__name__}{variant}_{_HELPERS:08x}"
    try:
        return compiler(signature, cache=True, error_model="numpy")(function)
    except (RuntimeError, OSError, EOFError):  # There is nowhere to write the cache, or it is damaged.
        return compiler(signature, error_model="numpy")(function)


@intrinsic
def prefetch(context: Any, address: Any) -> Any:
    """Ask for the cache line at an address. Only a hint: it is harmless whatever the address."""

    def generate(target: Any, builder: Any, signature: Any, args: Any) -> None:
        byte, word = target.get_value_type(numba.types.voidptr), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [byte, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(args[0], byte), word(0), word(3), word(1)])

    return numba.types.void(numba.types.int64), generate


@intrinsic
def pointer(context: Any, address: Any) -> Any:
    """An integer address as a `void *`, for `numba.carray`."""

    def generate(target: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], target.get_value_type(numba.types.voidptr))

    return numba.types.voidptr(numba.types.int64), generate
