"""The probe, compiled by Numba. It is only an accelerator: plain.py gives the same answers more slowly.

What it reads:

- A dict's entries, through `PyDict_Next` and `PyDict_GetItem` of Python's C API. Objects are compared by address.
- A dict's length, from the word that follows the object's header, as the macro `PyDict_GET_SIZE` does.
- A tensor's pointer, dtype, shape and strides, through the `aoti_torch_get_*` functions of torch's
  stable C interface. They take a *handle*: the address of the field in which the Python object keeps its C++ tensor.

Why that is safe:

- A probe keeps alive every object whose address it has noted, so no address can come to mean another object.
- The scan keeps the interpreter lock, so no other Python thread changes a dict or a tensor meanwhile.
- It writes only to its own tables. It reads a shape only after torch has confirmed the number of dimensions.

How it checks itself: before the first use, choice.py makes each kind of change to a small tree. If the probe misses
one, or cannot be built, the plain probe is used instead.
"""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import carray, types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable
from torch import Tensor

from .._base import torch_private
from .._kernels.jit import compile_builtin, pointer, prefetch
from .plain import Entries


def _fields(names: str) -> Any:
    """The dtype of a table whose rows have these fields, all int64."""
    return np.dtype([(name, np.int64) for name in names.split()])


# The tables that a scan takes. An object is given by its address, which is its `id`.

# `position` is where the entry was last seen to stand in its dict.
_ENTRY = _fields("dict key value position")
_DICT = _fields("dict length")
# Of a private tensor only the pointer counts. Another has `dim` rows in the table of axes, from `first_axis` on.
_TENSOR = _fields("handle is_private first_axis data_ptr dtype dim")
_AXIS = _fields("length stride")
# The only row of this table has the addresses of the C functions. They differ from one process to the next, so they
# cannot be part of code that is cached on disk.
_API = _fields("PyDict_GetItem PyDict_Next get_data_ptr get_dtype get_dim get_sizes get_strides")

# Stands for the answer of a getter that has failed. No true answer is -2.
_FAILED = -2
_DICT_LENGTH_OFFSET = object.__basicsize__


class Probe:
    """Takes the arguments of `plain.Probe`, and gives the same answers."""

    def __init__(
        self, entries: Entries, dicts: list[dict[Any, Any]], tensors: list[Tensor], private: list[Tensor]
    ) -> None:
        self._kept_alive = (entries, dicts, tensors, private)
        self._scan = _scan_of(entries, dicts, _tensor_table(tensors, private))
        self._scan(True)

    def holds(self) -> bool:
        return self._scan(False)


def _tensor_table(tensors: list[Tensor], private: list[Tensor]) -> Any:
    """A row for each tensor, in which a scan has yet to record what torch says."""
    table = np.zeros(len(tensors) + len(private), _TENSOR)
    table["handle"] = _addresses(tensors + private) + _handle_offset()
    table["is_private"][len(tensors) :] = 1
    table["dim"][: len(tensors)] = [tensor.dim() for tensor in tensors]
    table["first_axis"] = table["dim"].cumsum() - table["dim"]
    return table


def _scan_of(entries: Entries, dicts: list[dict[Any, Any]], tensor_table: Any) -> Callable[[bool], bool]:
    """The compiled `_scan`, with all its tables bound to it."""
    entry_table = np.zeros(len(entries.dicts), _ENTRY)
    entry_table["dict"] = _addresses(entries.dicts)
    entry_table["key"] = _addresses(entries.keys)
    entry_table["value"] = _addresses(entries.values)

    dict_table = np.zeros(len(dicts), _DICT)
    dict_table["dict"] = _addresses(dicts)
    dict_table["length"] = [len(container) for container in dicts]

    axis_table = np.zeros(tensor_table["dim"].sum(), _AXIS)
    return functools.partial(_compiled_scan(), _api_table(), entry_table, dict_table, tensor_table, axis_table)


def _addresses(objects: Sequence[Any]) -> Any:
    return np.fromiter(map(id, objects), np.int64, len(objects))


@functools.cache
def _handle_offset() -> int:
    return torch_private.handle_offset()


@functools.cache
def _api_table() -> Any:
    library = torch_private.library()
    table = np.zeros(1, _API)
    for name in _API.names:
        is_pythons = name.startswith("Py")
        function = getattr(ctypes.pythonapi, name) if is_pythons else getattr(library, f"aoti_torch_{name}")
        table[name] = ctypes.cast(function, ctypes.c_void_p).value
    return table


@functools.cache
def _compiled_scan() -> Any:
    tables = [numba.from_dtype(row)[::1] for row in (_API, _ENTRY, _DICT, _TENSOR, _AXIS)]
    return compile_builtin(_scan, types.boolean(*tables, types.boolean))


# The compiled code. The objects that it looks at are scattered over the heap, so each loop prefetches those of a later
# row. Without that, most of the time goes on waiting for memory.


def _scan(api_table: Any, entries: Any, dicts: Any, tensors: Any, axes: Any, is_first: bool) -> bool:
    """Say whether everything is as the tables have it. The first scan fills them in."""
    api = api_table[0]
    if is_first:
        _record_positions(api, entries)
        _record_tensors(api, tensors, axes)
    return bool(_entries_agree(api, entries) and _lengths_agree(dicts) and _tensors_agree(api, tensors, axes))


@register_jitable
def _entries_agree(api: Any, entries: Any) -> bool:
    for index in range(len(entries)):
        prefetch(_row_ahead(entries, index, 16).dict)
        entry = entries[index]
        if _stands_at(api, entry, entry.position):
            continue
        # The entry may only have moved within its dict, so look it up by its key.
        if _call(api.PyDict_GetItem, (entry.dict, entry.key)) != entry.value:
            return False
    return True


@register_jitable
def _record_positions(api: Any, entries: Any) -> None:
    """Note where each entry stands in its dict. A wrong position costs only time, so the search is short."""
    for index in range(len(entries)):
        entry = entries[index]
        follows_in_same_dict = index > 0 and entries[index - 1].dict == entry.dict
        first_guess = entries[index - 1].position + 1 if follows_in_same_dict else 0
        entry.position = first_guess
        for position in range(first_guess, first_guess + 32):
            if _stands_at(api, entry, position):
                entry.position = position
                break


@register_jitable
def _stands_at(api: Any, entry: Any, position: int) -> Any:
    """Whether the entry's key and value come next in its dict from this position. That is quicker than a lookup."""
    key = _new_word(0)
    value = _new_word(0)
    found = np.int32(_call(api.PyDict_Next, (entry.dict, _new_word(position), key, value)))
    return found != 0 and _word_at(key) == entry.key and _word_at(value) == entry.value


@register_jitable
def _lengths_agree(dicts: Any) -> bool:
    for index in range(len(dicts)):
        prefetch(_row_ahead(dicts, index, 16).dict)
        if _word_at(dicts[index].dict + _DICT_LENGTH_OFFSET) != dicts[index].length:
            return False
    return True


@register_jitable
def _tensors_agree(api: Any, tensors: Any, axes: Any) -> bool:
    for index in range(len(tensors)):
        # A handle leads to the C++ tensor, so the first is fetched far ahead, and four cache lines of the second later.
        prefetch(_row_ahead(tensors, index, 16).handle)
        cpp_tensor = _word_at(_row_ahead(tensors, index, 8).handle)
        for line in range(4):
            prefetch(cpp_tensor + 64 * line)

        tensor = tensors[index]
        if not _answers(api.get_data_ptr, tensor.handle, tensor.data_ptr):
            return False
        if not tensor.is_private and not _form_agrees(api, tensor, axes):
            return False
    return True


@register_jitable(inline="always")  # A call would count references to `axes`, once for each tensor.
def _form_agrees(api: Any, tensor: Any, axes: Any) -> bool:
    if not _answers(api.get_dtype, tensor.handle, tensor.dtype):
        return False
    if not _answers(api.get_dim, tensor.handle, tensor.dim):
        return False
    lengths = _ask(api.get_sizes, tensor.handle)  # This and the next are addresses of arrays of `dim` words.
    strides = _ask(api.get_strides, tensor.handle)
    if lengths == _FAILED or strides == _FAILED:
        return False
    for dim in range(tensor.dim):
        axis = axes[tensor.first_axis + dim]
        if _word_at(lengths + 8 * dim) != axis.length or _word_at(strides + 8 * dim) != axis.stride:
            return False
    return True


@register_jitable
def _record_tensors(api: Any, tensors: Any, axes: Any) -> None:
    """Write what torch says into the tables. `dim` stays as it is, since the table of axes has room for no other."""
    for tensor in tensors:
        tensor.data_ptr = _ask(api.get_data_ptr, tensor.handle)
        if not tensor.is_private:
            tensor.dtype = _ask(api.get_dtype, tensor.handle)
            _record_axes(api, tensor, axes)


@register_jitable
def _record_axes(api: Any, tensor: Any, axes: Any) -> None:
    lengths = _ask(api.get_sizes, tensor.handle)
    strides = _ask(api.get_strides, tensor.handle)
    has_same_dim = _answers(api.get_dim, tensor.handle, tensor.dim)
    if not has_same_dim or lengths == _FAILED or strides == _FAILED:
        return  # `_form_agrees` will find the same, and say no.
    for dim in range(tensor.dim):
        axis = axes[tensor.first_axis + dim]
        axis.length = _word_at(lengths + 8 * dim)
        axis.stride = _word_at(strides + 8 * dim)


@register_jitable
def _answers(getter: int, handle: int, recorded: int) -> Any:
    """Whether one of torch's getters gives the recorded answer. A failure agrees with nothing."""
    return recorded != _FAILED and _ask(getter, handle) == recorded


@register_jitable
def _ask(getter: int, handle: int) -> Any:
    """The answer of one of torch's getters, or `_FAILED`. It answers through a pointer, and returns an int32 status."""
    answer = _new_word(0)
    status = np.int32(_call(getter, (handle, answer)))
    return _word_at(answer) if status == 0 else _FAILED


@register_jitable(inline="always")
def _row_ahead(table: Any, index: int, distance: int) -> Any:
    return table[min(index + distance, len(table) - 1)]


@register_jitable
def _word_at(address: int) -> Any:
    return carray(pointer(address), 1, np.int64)[0]


# Two operations that Numba lacks, in LLVM's terms.

_I64 = ir.IntType(64)


@intrinsic
def _new_word(typing_context: Any, value: Any) -> Any:
    """The address of a new int64 with this value, on the calling function's stack, for a C function to write to."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = cgutils.alloca_once_value(builder, args[0])
        return builder.ptrtoint(word, _I64)

    return types.int64(types.int64), generate


@intrinsic
def _call(typing_context: Any, function: Any, arguments: Any) -> Any:
    """Call the C function at an address with a tuple of word-sized arguments, and return its result as an int64."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        function_type = ir.FunctionType(_I64, [_I64] * len(arguments))
        callee = builder.inttoptr(args[0], function_type.as_pointer())
        return builder.call(callee, cgutils.unpack_tuple(builder, args[1]))

    return types.int64(types.int64, arguments), generate
