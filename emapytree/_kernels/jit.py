"""Compile a function to a C entry point with Numba, cached on disk."""

from collections.abc import Callable
from typing import Any

import numba
from numba.extending import intrinsic


def compile_c(function: Callable[..., Any], signature: str, variant: str = "") -> Any:
    # Each variant gets its own cache files: two processes that add to one index can cross their entries.
    function.__qualname__ = f"{function.__name__}{variant}"
    try:
        return numba.cfunc(signature, cache=True, error_model="numpy")(function)
    except (RuntimeError, OSError, EOFError):  # There is nowhere to write the cache, or it is damaged.
        return numba.cfunc(signature, error_model="numpy")(function)


@intrinsic
def pointer(context: Any, address: Any) -> Any:
    """An integer address as a `void *`, for `numba.carray`."""

    def generate(target: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], target.get_value_type(numba.types.voidptr))

    return numba.types.voidptr(numba.types.int64), generate
