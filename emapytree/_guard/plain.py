"""The guard's check without a compiler."""

from collections.abc import Callable, Iterable
from operator import attrgetter, eq, is_
from typing import Any

from torch import Tensor, UntypedStorage

from .._base import torch_private

_DTYPE = attrgetter("dtype")


class Probe:
    """Takes the arguments of the compiled `Probe`, and gives the same answers."""

    def __init__(
        self, entries: list[list[Any]], dicts: list[dict[Any, Any]], tensors: list[Tensor], private: list[Tensor]
    ) -> None:
        self._entries, self._dicts, self._tensors, self._private = entries, dicts, tensors, private
        self._storages = [storage for storage in map(Tensor.untyped_storage, private) if storage.resizable()]
        self.record()

    def record(self) -> None:
        with torch_private.without_subclasses():
            self._recorded = self._numbers(), list(self._forms())
            self._look_the_same = self._quick_check()

    def is_valid(self) -> bool:
        (dicts, keys, values), (numbers, forms) = self._entries, self._recorded
        try:
            with torch_private.without_subclasses():
                return (
                    all(map(is_, map(dict.__getitem__, dicts, keys), values))
                    and self._numbers() == numbers
                    and (self._look_the_same() or all(map(eq, self._forms(), forms)))
                )
        except (KeyError, RuntimeError):  # A key is gone, or a tensor has become one without strides.
            return False

    def _numbers(self) -> list[int]:
        return [
            *map(len, self._dicts),
            *map(Tensor.data_ptr, self._tensors),
            *map(UntypedStorage.nbytes, map(Tensor.untyped_storage, self._tensors)),
            *map(Tensor.data_ptr, self._private),
            *map(UntypedStorage.nbytes, self._storages),
        ]

    def _forms(self) -> Iterable[Any]:
        """Lazy, which keeps the garbage collector quiet."""
        return zip(map(Tensor.size, self._tensors), map(Tensor.stride, self._tensors), map(_DTYPE, self._tensors))

    def _quick_check(self) -> Callable[[], bool]:
        """One whose yes makes a look at the forms needless."""
        return lambda: False


class QuickProbe(Probe):
    """Has torch compare the forms, in a fifth of the time."""

    def _quick_check(self) -> Callable[[], bool]:
        return torch_private.form_check(self._tensors)
