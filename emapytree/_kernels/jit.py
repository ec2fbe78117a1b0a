"""What the CPU kernel and the compiled guard share: compiling with Numba, cached on disk, and raw pointers."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

# Numba renews its cache only when the compiled function's own file changes. These files are compiled in too, so a
# checksum of them goes into the name under which the function is cached.
_INLINED_FILES = [Path(__file__).with_name(name) for name in ("jit.py", "rounding.py")]
_CHECKSUM = zlib.crc32(b"".join(path.read_bytes() for path in _INLINED_FILES))


def compile_c(function: Callable[..., Any], signature: str, variant: str = "") -> Any:
    """A C function, which any thread can call through a pointer. `variant` tells closures of one function apart."""
    return _compile(numba.cfunc, function, signature, variant)


def compile_builtin(function: Callable[..., Any], signature: Any) -> Any:
    """A function for Python to call, at less cost than through ctypes.

    It keeps the interpreter lock. It does not check that its arguments have the signature's types.
    """
    dispatcher = _compile(numba.njit, function, signature, variant="")
    return dispatcher.get_overload(signature)


def _compile(decorator: Any, function: Callable[..., Any], signature: Any, variant: str) -> Any:
    # Each variant gets its own cache files, since two processes that add to one index can cross their entries.
    function.__qualname__ = f"{function.__name__}{variant}_{_CHECKSUM:08x}"
    try:
        return decorator(signature, cache=True, error_model="numpy")(function)
    except (RuntimeError, OSError, EOFError):  # There is nowhere to write the cache, or it is damaged.
        return decorator(signature, error_model="numpy")(function)


@intrinsic
def pointer(typing_context: Any, address: Any) -> Any:
    """An integer address as a `void *`, for `numba.carray`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(numba.types.voidptr))

    return numba.types.voidptr(numba.types.int64), generate


@intrinsic
def prefetch(typing_context: Any, address: Any) -> Any:
    """Ask for the cache line at an address. It is only a hint, and is harmless whatever the address."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        void_pointer = context.get_value_type(numba.types.voidptr)
        int32 = ir.IntType(32)
        function_type = ir.FunctionType(ir.VoidType(), [void_pointer, int32, int32, int32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        # The three numbers mean: for reading, into every level of the cache, and of data.
        builder.call(function, [builder.inttoptr(args[0], void_pointer), int32(0), int32(3), int32(1)])

    return numba.types.void(numba.types.int64), generate
