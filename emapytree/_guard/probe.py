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

# A tensor that has kept its pointer has kept its device, so a `Probe` starts at `_POINTER`.
_GETTERS = (
    *("device_type", "device_index"),
    *("data_ptr", "storage_size", "storage_offset", "dtype", "dim", "sizes", "strides"),
)
_POINTER, _DIM, _ALL = _GETTERS.index("data_ptr"), _GETTERS.index("dim"), len(_GETTERS)
_HEAD = 8 + _ALL  # Four counts, a word for answers, the first getter to ask, and the functions.
_COMPARE, _RECORD, _RECORD_POINTERS = range(3)


class Probe:
    """A record of addresses to check. The caller keeps every object alive, so none can come to mean another."""

    def __init__(
        self, entries: list[list[Any]], dicts: list[dict[Any, Any]], tensors: list[Tensor], private: list[Tensor]
    ) -> None:
        """Nobody else can reshape a private tensor, so only its storage is looked at."""
        words = _table(entries, dicts, tensors, private, _POINTER)
        self.record, self.is_valid = _bound(words, _RECORD), _bound(words, _COMPARE)
        self.record()


class Likeness:
    """Recognises plain tensors that differ from some earlier ones only in their addresses. It holds none of them."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._words = _table([[], [], []], [], tensors, [], 0)
        _bound(self._words, _RECORD)()
        self._compare, self._handles = _bound(self._words, _RECORD_POINTERS), self._words[_HEAD:][: len(tensors)]
        lengths = np.array([_DIM + 1 + 2 * tensor.dim() for tensor in tensors])
        self._pointers = _HEAD + len(tensors) + lengths.cumsum() - lengths + _POINTER
        self._offsets = np.array([tensor.storage_offset() * tensor.element_size() for tensor in tensors])
        self._backed = np.count_nonzero(self._words[self._pointers])

    def storages(self, tensors: list[Tensor]) -> list[int] | None:
        """Where their storages start, or None if they differ in more than that."""
        np.add(_ids(tensors), _load()[2], out=self._handles)
        pointers = self._words[self._pointers] if self._compare() else None
        if pointers is None or np.count_nonzero(pointers) != self._backed:
            return None
        return (pointers - self._offsets).tolist()  # type: ignore[no-any-return]


def _table(entries: list[list[Any]], dicts: list[Any], tensors: list[Tensor], private: list[Tensor], first: int) -> Any:
    _, functions, offset = _load()
    answers = (_DIM + 1 - first) * len(tensors) + 2 * (sum(map(Tensor.dim, tensors)) + len(private))
    return np.concatenate(
        [
            np.array([len(entries[0]), len(dicts), len(tensors), len(private), 0, first, *functions], dtype=np.int64),
            np.array([_ids(column) for column in entries]).T.ravel(),
            np.array([_ids(dicts), list(map(len, dicts))], dtype=np.int64).T.ravel(),
            _ids(tensors + private) + offset,
            np.zeros(answers, dtype=np.int64),
        ]
    )


def _bound(words: Any, mode: int) -> Any:
    scan = functools.partial(_load()[0], *map(ctypes.c_void_p, (words.ctypes.data, len(words), mode)))
    vars(scan)["words"] = words  # It has only their address.
    return scan


def _ids(objects: Sequence[Any]) -> Any:
    return np.fromiter(map(id, objects), np.int64, len(objects))


@functools.cache
def _load() -> tuple[Any, list[int], int]:
    library = torch_private.library()
    functions = [ctypes.pythonapi.PyDict_GetItem, ctypes.pythonapi.PyDict_Size]
    functions += [getattr(library, f"aoti_torch_get_{getter}") for getter in _GETTERS]
    compiled = compile_c(_scan, "int64(int64, int64, int64)")
    # PYFUNCTYPE keeps the interpreter lock, so no other thread changes a dict during the scan.
    scan: Any = ctypes.PYFUNCTYPE(ctypes.c_int64)(compiled.address)
    scan.argtypes = None  # They are converted beforehand.
    scan.owner = compiled
    addresses = [ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions]
    return scan, addresses, torch_private.handle_offset()


def _scan(address: int, length: int, mode: int) -> int:
    """1 if everything is as recorded, after noting down what `mode` asks for."""
    words = carray(pointer(address), length, np.int64)
    entries, dicts, tensors, private = words[0], words[1], words[2], words[3]
    first, get_item, get_size, getters = words[5], words[6], words[7], words[8:_HEAD]
    at = _HEAD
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
        for getter in range(_ALL):  # With constant bounds, the loop is unrolled.
            if getter < first or (index >= tensors and getter > _POINTER + 1):
                continue
            words[4] = 0  # The getters answer through this word, and return a nonzero int32 on failure.
            if np.int32(_call(getters[getter], handles[index], address + 32)):
                return 0
            # The two answers after the number of dimensions point to that many words.
            dim, is_word = words[4] if getter == _DIM else dim, getter <= _DIM
            answer = carray(pointer(address + 32 if is_word else words[4]), 1 if is_word else dim, np.int64)
            for i in range(len(answer)):
                if mode == _RECORD or (mode == _RECORD_POINTERS and getter == _POINTER):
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
