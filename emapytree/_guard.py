"""The cheap check that trees and their tensors are still what they were when a plan was made."""

import functools
from collections.abc import Iterable, Sequence
from itertools import chain
from operator import attrgetter, eq, is_
from typing import Any

import torch
from torch import Tensor

from . import _arrays, _kernels, _nodes, _sharding
from ._tree import Walk

_DTYPE = attrgetter("dtype")


class Guard:
    """Watches the walks' containers and leaves, and the memory of some private tensors besides."""

    def __init__(self, walks: Sequence[Walk], private: Iterable[Tensor] = ()) -> None:
        self._entries: list[list[Any]] = [[], [], []]
        for walk in walks:
            for column, more in zip(self._entries, walk.entries()):
                column += more
        self._dicts = [container for walk in walks for container in walk.dicts]
        self._sequences = [(items, list(items)) for walk in walks for items in walk.sequences]
        self._nodes = [node for walk in walks for node in walk.nodes]
        self._tensors: list[Tensor] = []
        self._wrappers = []
        for walk in walks:
            for leaf in walk.leaves.values():
                if _arrays.is_inspectable(leaf):
                    self._tensors.append(leaf)
                elif _arrays.is_wrapper(leaf):
                    self._wrappers.append(leaf)
                    if _arrays.is_inspectable(inner := _sharding.local(leaf)):
                        self._tensors.append(inner)
        self._fingerprints = list(map(_arrays.fingerprint, self._wrappers))
        self._private = list(private)
        probe = _kernels.compiled("probe", "numba")
        self._probe = None
        if probe and _usable(probe):
            self._probe = probe.Probe(self._entries, self._dicts, self._tensors, self._private)
        else:
            self._storages = list(map(Tensor.untyped_storage, self._private))
            self._recorded = list(self._measures())

    def holds(self) -> bool:
        for items, before in self._sequences:
            if len(items) != len(before) or not all(map(is_, items, before)):
                return False
        for value, node in self._nodes:
            now = _nodes.expand(value)
            if now is None or now.keys != node.keys or not all(map(is_, now.children, node.children)):
                return False
        if self._wrappers and list(map(_arrays.fingerprint, self._wrappers)) != self._fingerprints:
            return False
        if self._probe:
            return bool(self._probe.holds())
        containers, keys, values = self._entries
        try:
            return all(map(is_, map(dict.__getitem__, containers, keys), values)) and all(
                map(eq, self._measures(), self._recorded)
            )
        except (KeyError, RuntimeError):  # A key is gone, or a tensor has become one without strides.
            return False

    def _measures(self) -> Iterable[Any]:
        """Lazy and a tensor at a time, which keeps the cache warm and the garbage collector quiet."""
        tensors, storage = self._tensors, torch.UntypedStorage
        return chain(
            map(len, self._dicts),
            zip(
                map(Tensor.data_ptr, tensors),
                map(storage.nbytes, map(Tensor.untyped_storage, tensors)),
                map(Tensor.size, tensors),
                map(Tensor.stride, tensors),
                map(_DTYPE, tensors),
            ),
            zip(map(storage.data_ptr, self._storages), map(storage.nbytes, self._storages)),
        )


@functools.cache
def _usable(probe: Any) -> bool:
    """Whether the compiled check works with this build of torch: it must notice a tensor being changed."""
    try:
        tensor = torch.zeros(2, 2, device="cpu")
        check = probe.Probe([[], [], []], [], [tensor], [])
        return bool(check.holds()) and tensor.t_() is tensor and not check.holds()
    except Exception:  # The check in Python gives the same answers, only more slowly.
        return False
