"""The guard's check, compiled: it reads dicts and tensors through the C interfaces of Python and torch.

No struct layout is assumed. Tensors are read with torch's stable C shim, and the one offset needed, that of
the C++ tensor within its Python object, is found by looking.
"""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import carray, types
from numba.extending import intrinsic, register_jitable
from torch import Tensor

from .jit import compile_c, pointer

_GETTERS = ("data_ptr", "storage_size", "storage_offset", "dtype", "dim", "sizes", "strides")


class Probe:
    """The caller keeps every object alive, so that no address here can come to mean another."""

    def __init__(
        self, entries: Sequence[Sequence[Any]], dicts: Sequence[dict[Any, Any]], tensors: Sequence[Tensor]
    ) -> None:
        self._scan, functions, offset = _load()
        self._words = np.concatenate(
            [
                np.array([len(entries[0]), len(dicts), len(tensors), 0, *functions], dtype=np.int64),
                np.array([_ids(column) for column in entries]).T.ravel(),
                np.array([_ids(dicts), list(map(len, dicts))], dtype=np.int64).T.ravel(),
                _ids(tensors) + offset,
                np.zeros(5 * len(tensors) + 2 * sum(map(Tensor.dim, tensors)), dtype=np.int64),
            ]
        )
        self._address = self._words.ctypes.data
        self._scan(self._address, len(self._words), 1)
        self.holds = functools.partial(self._scan, self._address, len(self._words), 0)


def _ids(objects: Sequence[Any]) -> Any:
    return np.fromiter(map(id, objects), np.int64, len(objects))


@functools.cache
def _load() -> tuple[Any, list[int], int]:
    library, sample = ctypes.CDLL(torch._C.__file__), torch.empty(1)
    functions = [ctypes.pythonapi.PyDict_GetItem, ctypes.pythonapi.PyDict_Size]
    functions += [getattr(library, f"aoti_torch_get_{getter}") for getter in _GETTERS]
    fields = (ctypes.c_int64 * (torch._C.TensorBase.__basicsize__ // 8)).from_address(id(sample))
    compiled = compile_c(_scan, "int64(int64, int64, int64)")
    # PYFUNCTYPE keeps the interpreter lock, so no other thread changes a dict during the scan.
    scan: Any = ctypes.PYFUNCTYPE(*[ctypes.c_int64] * 4)(compiled.address)
    scan.owner = compiled
    addresses = [ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions]
    return scan, addresses, 8 * list(fields).index(sample._cdata)


def _scan(address: int, length: int, record: int) -> int:
    """1 if everything is as recorded. With `record`, first note down what the tensors are."""
    words = carray(pointer(address), length, np.int64)
    at = 13
    for _ in range(words[0]):
        if _call(words[4], words[at], words[at + 1]) != words[at + 2]:
            return 0
        at += 3
    for _ in range(words[1]):
        if _call(words[5], words[at], 0) != words[at + 1]:
            return 0
        at += 2
    handles = words[at : at + words[2]]
    at += len(handles)
    for handle in handles:
        for getter in range(6, 13):
            words[3] = 0  # The getters answer through this word, and return a nonzero int32 on failure.
            if np.int32(_call(words[getter], handle, address + 24)):
                return 0
            if getter < 11:
                count, values = 1, address + 24
                dim = words[3]  # The last scalar. It is compared before it is used as a length.
            else:
                count, values = dim, words[3]
            if not _same(words, at, carray(pointer(values), count, np.int64), record):
                return 0
            at += count
    return 1


@register_jitable(inline="always")
def _same(words: Any, at: int, values: Any, record: int) -> bool:
    for i in range(len(values)):
        if record:
            words[at + i] = values[i]
        elif words[at + i] != values[i]:
            return False
    return True


@intrinsic
def _call(context: Any, function: Any, first: Any, second: Any) -> Any:
    """Call the C function at an address with two word-sized arguments."""

    def generate(target: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = ir.IntType(64)
        return builder.call(builder.inttoptr(args[0], ir.FunctionType(word, [word] * 2).as_pointer()), args[1:])

    return types.int64(types.int64, types.int64, types.int64), generate
