"""The cheap check that trees and their tensors are still what they were when a plan was made."""

import functools
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor

from .. import _kernels
from .._tree import containers, leaves, sharding
from .._tree.walk import Walk
from . import plain

_LAYOUT = attrgetter("layout")


class Guard:
    """Watches the walks' containers and leaves, and the memory of some private tensors besides.

    While `is_valid()`, every container holds the same objects, and every tensor has the same pointer, storage
    size, shape, strides and dtype.
    """

    def __init__(self, walks: Sequence[Walk], private: Iterable[Tensor] = ()) -> None:
        self._entries: list[list[Any]] = [[], [], []]
        for walk in walks:
            for column, more in zip(self._entries, walk.entries):
                column += more
        self._dicts = [container for walk in walks for container in walk.dicts]
        self._sequences = [sequence for walk in walks for sequence in walk.sequences]
        self._nodes = [node for walk in walks for node in walk.nodes]
        self._tensors: list[Tensor] = []
        self._wrappers = []
        for walk in walks:
            for leaf in (*walk.leaves.values(), *walk.non_persistent.values()):
                if leaves.is_inspectable(leaf):
                    self._tensors.append(leaf)
                elif leaves.is_wrapper(leaf):
                    self._wrappers.append(leaf)
                    if leaves.is_inspectable(inner := sharding.local(leaf)):
                        self._tensors.append(inner)
        self._fingerprints = list(map(leaves.fingerprint, self._wrappers))
        adapters = [(adapter, adapter.fingerprint()) for walk in walks for adapter in walk.adapters]
        self._adapters = [(adapter, before) for adapter, before in adapters if before is not None]
        self._private = list(private)
        probe = _compiled()
        kind = probe.Probe if probe else plain.QuickProbe if _usable(plain.QuickProbe) else plain.Probe
        self._probe = kind(self._entries, self._dicts, self._tensors, self._private)
        if not (self._sequences or self._nodes or self._wrappers or self._adapters):
            vars(self)["is_valid"] = self._probe.is_valid  # Nothing else is left to check.

    def record(self) -> None:
        """Accept the memory that the tensors have now. None may have gained or lost a dimension."""
        self._probe.record()
        self._fingerprints = list(map(leaves.fingerprint, self._wrappers))

    def is_valid(self) -> bool:
        for items, before in self._sequences:
            if len(items) != len(before) or not all(map(is_, items, before)):
                return False
        for value, node in self._nodes:
            now = containers.expand(value)
            if now is None or now.keys != node.keys or not all(map(is_, now.children, node.children)):
                return False
        if self._wrappers and list(map(leaves.fingerprint, self._wrappers)) != self._fingerprints:
            return False
        if self._adapters and any(adapter.fingerprint() != before for adapter, before in self._adapters):
            return False
        return bool(self._probe.is_valid())


def likeness(values: list[Any]) -> Any:
    """A compiled way to recognise tensors laid out as these are, or None if there is none."""
    probe = _compiled()
    if probe and values and are_plain(values) and all(value.is_cpu or value.is_cuda for value in values):
        return probe.Likeness(values)
    return None


def are_plain(values: list[Any]) -> bool:
    """Whether they are tensors of which the compiled check sees everything."""
    is_dense = set(map(type, values)).issubset(leaves.PLAIN) and set(map(_LAYOUT, values)) == {torch.strided}
    return is_dense and not any(map(Tensor.is_neg, values)) and not any(map(Tensor.is_conj, values))


def _compiled() -> Any:
    probe = _kernels.compiled("_guard.probe", "numba")
    return probe if probe and _usable(probe.Probe) else None


@functools.cache
def _usable(kind: Any) -> bool:
    """Whether a kind of probe works with this build of torch: it must notice each kind of change."""
    changes: list[Callable[[dict[str, Any]], object]] = [
        lambda tree: tree.update(w=None),
        lambda tree: tree.update(other=None),
        lambda tree: tree["w"].t_(),
        lambda tree: tree["w"].as_strided_((1, 2), (2, 1)),
        lambda tree: setattr(tree["w"], "data", tree["w"].clone()),
        lambda tree: setattr(tree["w"], "data", tree["w"].view(torch.int32)),
    ]
    try:
        for change in changes:
            tensor = torch.zeros(2, 2, dtype=torch.float32, device="cpu")
            tree, keep = {"w": tensor}, tensor.detach()
            check = kind([[tree], ["w"], [tensor]], [tree], [tensor], [keep])
            was_valid = check.is_valid()
            change(tree)
            if not was_valid or check.is_valid():
                return False
    except Exception:  # The plain probe gives the same answers, only more slowly.
        return False
    return True
