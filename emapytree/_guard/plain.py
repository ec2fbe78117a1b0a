"""The probe in Python, which runs where there is no compiler and defines what the compiled one checks.

It runs at each update, over every leaf. So its loops are written with `map`, which keeps them in C.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import compress, repeat
from operator import attrgetter, eq, is_
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._base import torch_private

_DTYPE = attrgetter("dtype")
_MISSING = object()


class Entries(NamedTuple):
    """Three parallel lists, which say that `dicts[i][keys[i]] is values[i]`."""

    dicts: list[dict[Any, Any]]
    keys: list[Any]
    values: list[Any]


class Probe:
    """A record of some dicts and tensors, to compare them with later. It keeps them all alive.

    Args:
        entries: Each must still hold the very same object.
        dicts: Each must keep its length, which shows that it has no new entry.
        tensors: Each must keep its pointer, which freeing or resizing its storage changes too, and its *form*: its
            shape, strides and dtype.
        private: Each must keep its pointer. Nobody else can change its form.
    """

    def __init__(
        self, entries: Entries, dicts: list[dict[Any, Any]], tensors: list[Tensor], private: list[Tensor]
    ) -> None:
        # One comparison of a dict with its copy is several times as quick as a look at each entry. For an empty
        # dict, its length is quicker still.
        comparable = Counter(id(table) for table, _, value in zip(*entries) if _equals_only_itself(value))
        self._compared = [table for table in dicts if comparable[id(table)] == len(table) > 0]
        self._copies = list(map(dict, self._compared))
        compared = set(map(id, self._compared))
        self._dicts = [table for table in dicts if id(table) not in compared]
        is_left = [id(table) not in compared for table in entries.dicts]
        self._entries = Entries(*(list(compress(column, is_left)) for column in entries))

        self._tensors = tensors
        self._all_tensors = private + tensors
        self._recorded_numbers = self._numbers()
        self._recorded_forms = list(self._forms())

    def holds(self) -> bool:
        """Whether everything is as recorded."""
        try:
            return self._has_same_entries() and self._numbers() == self._recorded_numbers and self._has_same_forms()
        except (RuntimeError, TypeError, ValueError):  # An array was compared with another.
            return False

    def _has_same_entries(self) -> bool:
        values_now = map(dict.get, self._entries.dicts, self._entries.keys, repeat(_MISSING))
        return all(map(is_, values_now, self._entries.values)) and self._compared == self._copies

    def _numbers(self) -> list[int]:
        return [*map(len, self._dicts), *map(Tensor.data_ptr, self._all_tensors)]

    def _has_same_forms(self) -> bool:
        return all(map(eq, self._forms(), self._recorded_forms))

    def _forms(self) -> Iterator[Any]:
        """One tensor's form at a time. A list of so many tuples would set off the garbage collector."""
        shapes = map(Tensor.size, self._tensors)
        strides = map(Tensor.stride, self._tensors)
        dtypes = map(_DTYPE, self._tensors)
        return zip(shapes, strides, dtypes)


def _equals_only_itself(value: Any) -> bool:
    """Whether `==` with any other object is false or an error, as it is for a tensor of several elements."""
    if type(value) in (Tensor, nn.Parameter):
        return bool(value.numel() > 1)
    return value is None or (isinstance(value, nn.Module) and type(value).__eq__ is object.__eq__)


class QuickProbe(Probe):
    """Has torch compare the forms, in a fifth of the time."""

    def __init__(self, *watched: Any) -> None:
        super().__init__(*watched)
        self._torch_sees_same_forms = torch_private.form_check(self._tensors)

    def _has_same_forms(self) -> bool:
        # torch also says no to changes that are harmless here, such as entering autocast. So only its yes is final.
        return self._torch_sees_same_forms() or super()._has_same_forms()
