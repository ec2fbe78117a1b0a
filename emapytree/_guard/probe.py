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
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable
from torch import Tensor

from .._base import torch_private
from .._kernels.jit import compile_builtin, pointer, prefetch

# A tensor that has kept its pointer has kept its place, so only a `Likeness` asks for that.
_STORAGE, _FORM = ("data_ptr", "storage_size"), ("dtype", "dim", "sizes", "strides")
_GETTERS = (*_STORAGE, *_FORM, "device_type", "device_index", "storage_offset")
_ALL = len(_GETTERS)
_HEAD = 10 + _ALL  # Four counts, three words for answers, whether to ask for places, and the functions.
_COMPARE, _RECORD, _RECORD_POINTERS = range(3)
_FAILED = -2
_DICT_SIZE = object.__basicsize__  # Where a dict keeps its length, as the macro PyDict_GET_SIZE knows.


class Probe:
    """A record of addresses to check. The caller keeps every object alive, so none can come to mean another."""

    def __init__(
        self, entries: list[list[Any]], dicts: list[dict[Any, Any]], tensors: list[Tensor], private: list[Tensor]
    ) -> None:
        """Nobody else can reshape a private tensor, so only its storage is looked at."""
        words = _table(entries, dicts, tensors, private, places=False)
        self.record, self.is_valid = _bound(words, _RECORD), _bound(words, _COMPARE)
        self.record()


class Likeness:
    """Recognises plain tensors that differ from some earlier ones only in their addresses. It holds none of them."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._words = _table([[], [], []], [], tensors, [], places=True)
        _bound(self._words, _RECORD)()
        self._compare, self._handles = _bound(self._words, _RECORD_POINTERS), self._words[_HEAD:][: len(tensors)]
        lengths = np.array([_ALL - 2 + 2 * tensor.dim() for tensor in tensors])
        self._pointers = _HEAD + len(tensors) + lengths.cumsum() - lengths
        self._offsets = np.array([tensor.storage_offset() * tensor.element_size() for tensor in tensors])
        self._backed = np.count_nonzero(self._words[self._pointers])

    def storages(self, tensors: list[Tensor]) -> list[int] | None:
        """Where their storages start, or None if they differ in more than that."""
        np.add(_ids(tensors), _load()[2], out=self._handles)
        pointers = self._words[self._pointers] if self._compare() else None
        if pointers is None or np.count_nonzero(pointers) != self._backed:
            return None
        return (pointers - self._offsets).tolist()  # type: ignore[no-any-return]


def _table(
    entries: list[list[Any]], dicts: list[Any], tensors: list[Tensor], private: list[Tensor], places: bool
) -> Any:
    _, functions, offset = _load()
    answers = (7 if places else 4) * len(tensors) + 2 * (sum(map(Tensor.dim, tensors)) + len(private))
    return np.concatenate(
        [
            np.array([*map(len, (entries[0], dicts, tensors, private)), 0, 0, 0, places, *functions], dtype=np.int64),
            np.array([*map(_ids, entries), np.zeros(len(entries[0]), np.int64)]).T.ravel(),
            np.array([_ids(dicts), list(map(len, dicts))], dtype=np.int64).T.ravel(),
            _ids(tensors + private) + offset,
            np.zeros(answers, dtype=np.int64),
        ]
    )


def _bound(words: Any, mode: int) -> Any:
    scan = functools.partial(_load()[0], words.ctypes.data, len(words), mode)
    vars(scan)["words"] = words  # It has only their address.
    return scan


def _ids(objects: Sequence[Any]) -> Any:
    return np.fromiter(map(id, objects), np.int64, len(objects))


@functools.cache
def _load() -> tuple[Any, list[int], int]:
    library = torch_private.library()
    functions = [ctypes.pythonapi.PyDict_GetItem, ctypes.pythonapi.PyDict_Next]
    functions += [getattr(library, f"aoti_torch_get_{getter}") for getter in _GETTERS]
    scan = compile_builtin(_scan, "int64(int64, int64, int64)")  # So no other thread changes a dict meanwhile.
    addresses = [ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions]
    return scan, addresses, torch_private.handle_offset()


def _scan(address: int, length: int, mode: int) -> int:
    """1 if everything is as recorded, after noting down what `mode` asks for."""
    words = carray(pointer(address), length, np.int64)
    entries, dicts, tensors, private = words[0], words[1], words[2], words[3]
    places, get_item, getters = words[7], words[8], words[10:_HEAD]
    at = _HEAD
    # The objects are scattered over the heap. Without the prefetches, most of the time goes on waiting for them.
    for _ in range(entries):
        prefetch(words[min(at + 64, length - 1)])
        if mode == _RECORD:  # Where the entry stands in its dict: most likely soon after the last one.
            words[at + 3] = words[at - 1] + 1 if at > _HEAD and words[at] == words[at - 4] else 0
            for position in range(words[at + 3], words[at + 3] + 32):
                if _stands_at(words, at, position):
                    words[at + 3] = position
                    break
        if not _stands_at(words, at, words[at + 3]) and _call(get_item, (words[at], words[at + 1])) != words[at + 2]:
            return 0
        at += 4
    for _ in range(dicts):
        prefetch(words[min(at + 32, length - 1)])
        if _word(words[at] + _DICT_SIZE) != words[at + 1]:
            return 0
        at += 2
    handles = words[at : at + tensors + private]
    at += len(handles)
    for index in range(len(handles)):
        prefetch(handles[min(index + 16, len(handles) - 1)])
        ahead = _word(handles[min(index + 8, len(handles) - 1)])
        for line in range(4):
            prefetch(ahead + 64 * line)
        handle, record = handles[index], mode == _RECORD
        # Written out, since a loop over the getters takes a fifth longer.
        same = _agrees(words, at, _ask(words, getters[0], handle), mode != _COMPARE)
        same &= _agrees(words, at + 1, _ask(words, getters[1], handle), record)
        at += 2
        if index < tensors:
            dim = _ask(words, getters[3], handle)
            same &= _agrees(words, at, _ask(words, getters[2], handle), record) & _agrees(words, at + 1, dim, record)
            sizes, strides = _ask(words, getters[4], handle), _ask(words, getters[5], handle)
            if not same or dim == _FAILED or sizes == _FAILED or strides == _FAILED:
                return 0
            at += 2
            for i in range(dim):
                same &= _agrees(words, at, _word(sizes + 8 * i), record)
                same &= _agrees(words, at + 1, _word(strides + 8 * i), record)
                at += 2
            for getter in range(6, _ALL if places else 6):
                same &= _agrees(words, at, _ask(words, getters[getter], handle), record)
                at += 1
        if not same:
            return 0
    return 1


@register_jitable
def _stands_at(words: Any, at: int, position: int) -> Any:
    """Whether a dict has an entry's key and value at this position, which is quicker to learn than to look it up."""
    words[4], answers = position, np.int64(words.ctypes.data) + 32
    found = np.int32(_call(words[9], (words[at], answers, answers + 8, answers + 16)))
    return found != 0 and words[5] == words[at + 1] and words[6] == words[at + 2]


@register_jitable
def _ask(words: Any, getter: int, handle: int) -> Any:
    """The getters answer through a word of ours, and return a nonzero int32 on failure."""
    words[4] = 0
    return _FAILED if np.int32(_call(getter, (handle, np.int64(words.ctypes.data) + 32))) else words[4]


@register_jitable
def _agrees(words: Any, at: int, answer: int, record: bool) -> Any:
    if record:
        words[at] = answer
    return words[at] == answer and answer != _FAILED


@register_jitable
def _word(address: int) -> Any:
    return carray(pointer(address), 1, np.int64)[0]


@intrinsic
def _call(context: Any, function: Any, arguments: Any) -> Any:
    """Call the C function at an address with a tuple of word-sized arguments."""

    def generate(target: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(ir.IntType(64), [ir.IntType(64)] * len(arguments))
        return builder.call(builder.inttoptr(args[0], kind.as_pointer()), cgutils.unpack_tuple(builder, args[1]))

    return types.int64(types.int64, arguments), generate
