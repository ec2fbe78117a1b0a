"""The probe in Python, which runs where there is no compiler and defines what the compiled one checks.

It runs at each update, over every leaf. So its loops are written with `map`, which keeps them in C.
"""

from collections.abc import Iterator
from operator import attrgetter, eq, is_
from typing import Any, NamedTuple

from torch import Tensor, UntypedStorage

from ..._base import torch_private

_DTYPE = attrgetter("dtype")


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
        tensors: Each must keep its pointer and the size of its storage, and its *form*: shape, strides and dtype.
        private: Each must keep its pointer and the size of its storage. Nobody else can change its form.
    """

    def __init__(
        self, entries: Entries, dicts: list[dict[Any, Any]], tensors: list[Tensor], private: list[Tensor]
    ) -> None:
        self._entries = entries
        self._dicts = dicts
        self._tensors = tensors
        self._private = private
        # A private tensor stays on its storage, so that need not be fetched at each check.
        storages = [tensor.untyped_storage() for tensor in private]
        self._private_storages = [storage for storage in storages if storage.resizable()]
        self.record()

    def record(self) -> None:
        """Accept the memory and the forms that the tensors have now."""
        with torch_private.without_subclasses():
            self._recorded_numbers = self._numbers()
            self._record_forms()

    def is_valid(self) -> bool:
        """Whether everything is as recorded."""
        try:
            with torch_private.without_subclasses():
                return self._has_same_entries() and self._numbers() == self._recorded_numbers and self._has_same_forms()
        except (KeyError, RuntimeError):  # A key is gone, or a tensor has become one without strides.
            return False

    def _has_same_entries(self) -> bool:
        values_now = map(dict.__getitem__, self._entries.dicts, self._entries.keys)
        return all(map(is_, values_now, self._entries.values))

    def _numbers(self) -> list[int]:
        """The dicts' lengths, and the tensors' pointers and storage sizes."""
        return [
            *map(len, self._dicts),
            *map(Tensor.data_ptr, self._tensors),
            *map(UntypedStorage.nbytes, map(Tensor.untyped_storage, self._tensors)),
            *map(Tensor.data_ptr, self._private),
            *map(UntypedStorage.nbytes, self._private_storages),
        ]

    def _record_forms(self) -> None:
        self._recorded_forms = list(self._forms())

    def _has_same_forms(self) -> bool:
        return all(map(eq, self._forms(), self._recorded_forms))

    def _forms(self) -> Iterator[Any]:
        """One tensor's form at a time. A list of so many tuples would set off the garbage collector."""
        shapes = map(Tensor.size, self._tensors)
        strides = map(Tensor.stride, self._tensors)
        dtypes = map(_DTYPE, self._tensors)
        return zip(shapes, strides, dtypes)


class QuickProbe(Probe):
    """Has torch compare the forms, in a fifth of the time."""

    def _record_forms(self) -> None:
        super()._record_forms()
        self._torch_sees_same_forms = torch_private.form_check(self._tensors)

    def _has_same_forms(self) -> bool:
        # torch also says no to changes that are harmless here, such as entering autocast. So only its yes is final.
        return self._torch_sees_same_forms() or super()._has_same_forms()
