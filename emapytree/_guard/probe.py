"""The guard's check, compiled: it reads dicts and tensors through the C interfaces of Python and torch.

Tensors are read with torch's stable C shim.
"""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import carray, types
from numba.extending import intrinsic
from torch import Tensor

from .._base import torch_private
from .._kernels.jit import compile_c, pointer, prefetch

_GETTERS = ("data_ptr", "storage_size", "storage_offset", "dtype", "dim", "sizes", "strides")


class Probe:
    """A record of addresses to check. The caller keeps every object alive, so none can come to mean another."""

    def __init__(
        self, entries: list[list[Any]], dicts: list[dict[Any, Any]], tensors: list[Tensor], private: list[Tensor]
    ) -> None:
        """Nobody else can reshape a private tensor, so only its storage is looked at."""
        scan, functions, offset = _load()
        self._words = np.concatenate(
            [
                np.array([len(entries[0]), len(dicts), len(tensors), len(private), 0, *functions], dtype=np.int64),
                np.array([_ids(column) for column in entries]).T.ravel(),
                np.array([_ids(dicts), list(map(len, dicts))], dtype=np.int64).T.ravel(),
                _ids(tensors + private) + offset,
                np.zeros(5 * len(tensors) + 2 * (sum(map(Tensor.dim, tensors)) + len(private)), dtype=np.int64),
            ]
        )
        place = self._words.ctypes.data, len(self._words)
        self.record = functools.partial(scan, *place, 1)
        self.record()
        self.is_valid = functools.partial(scan, *map(ctypes.c_int64, (*place, 0)))


def _ids(objects: Sequence[Any]) -> Any:
    return np.fromiter(map(id, objects), np.int64, len(objects))


@functools.cache
def _load() -> tuple[Any, list[int], int]:
    library = torch_private.library()
    functions = [ctypes.pythonapi.PyDict_GetItem, ctypes.pythonapi.PyDict_Size]
    functions += [getattr(library, f"aoti_torch_get_{getter}") for getter in _GETTERS]
    compiled = compile_c(_scan, "int64(int64, int64, int64)")
    # PYFUNCTYPE keeps the interpreter lock, so no other thread changes a dict during the scan.
    scan: Any = ctypes.PYFUNCTYPE(*[ctypes.c_int64] * 4)(compiled.address)
    scan.owner = compiled
    addresses = [ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions]
    return scan, addresses, torch_private.handle_offset()


def _scan(address: int, length: int, record: int) -> int:
    """1 if everything is as recorded. With `record`, first note down what the tensors are."""
    words = carray(pointer(address), length, np.int64)
    entries, dicts, tensors, private = words[0], words[1], words[2], words[3]
    get_item, get_size, getters = words[5], words[6], words[7:14]
    at = 14
    # The objects are scattered over the heap. Without the prefetches, most of the time goes on waiting for them.
    for _ in range(entries):
        prefetch(words[min(at + 48, length - 1)])
        if _call(get_item, words[at], words[at + 1]) != words[at + 2]:
            return 0
        at += 3
    for _ in range(dicts):
        prefetch(words[min(at + 32, length - 1)])
        if _call(get_size, words[at], 0) != words[at + 1]:
            return 0
        at += 2
    handles = words[at : at + tensors + private]
    at += len(handles)
    for index in range(len(handles)):
        prefetch(handles[min(index + 16, len(handles) - 1)])
        ahead = carray(pointer(handles[min(index + 8, len(handles) - 1)]), 1, np.int64)[0]
        for line in range(4):
            prefetch(ahead + 64 * line)
        dim = 0
        for getter in range(7 if index < tensors else 2):
            words[4] = 0  # The getters answer through this word, and return a nonzero int32 on failure.
            if np.int32(_call(getters[getter], handles[index], address + 32)):
                return 0
            # The fifth answer is the number of dimensions. The two after it point to that many words.
            dim = words[4] if getter == 4 else dim
            answer = carray(pointer(address + 32 if getter < 5 else words[4]), 1 if getter < 5 else dim, np.int64)
            for i in range(len(answer)):
                if record:
                    words[at] = answer[i]
                elif words[at] != answer[i]:
                    return 0
                at += 1
    return 1


@intrinsic
def _call(context: Any, function: Any, first: Any, second: Any) -> Any:
    """Call the C function at an address with two word-sized arguments."""

    def generate(target: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = ir.IntType(64)
        return builder.call(builder.inttoptr(args[0], ir.FunctionType(word, [word] * 2).as_pointer()), args[1:])

    return types.int64(types.int64, types.int64, types.int64), generate
