"""The cheap check that a tree is still what it was, which is what makes the kernels' raw pointers safe.

A plan asks its `Guard` before each update, and the view asks its own before each read. The guard gives the bulk of the
work, the dicts and the plain tensors, to a *probe*, and checks the rarer containers and tensors itself.

- `plain.py` is the probe in Python. It defines what is checked, so read it first.
- `compiled.py` is an accelerator, which gives the same answers and needs Numba.
- `choice.py` tries the probes out, and picks the quickest that works.

The view uses this folder too, so it imports nothing from the rest of `_update/`.
"""

from collections.abc import Iterable, Sequence
from operator import is_
from typing import Any

from torch import Tensor

from ..._tree import containers, leaves, sharding
from ..._tree.walk import Walk
from . import choice
from .plain import Entries


class Guard:
    """Watches the containers and leaves of some walks, and the memory of some private tensors.

    While `is_valid()`, every container holds the same objects, and every tensor among the leaves has the same
    pointer, storage size, shape, strides and dtype. It keeps all that it watches alive.

    Args:
        walks: Fresh walks of the trees to watch. All must be `watchable`.
        private: Tensors that only the library holds, such as the averages. Others can still move or free their memory
            through an alias, so that is watched.
    """

    def __init__(self, walks: Sequence[Walk], private: Iterable[Tensor] = ()) -> None:
        self._sequences = [sequence for walk in walks for sequence in walk.sequences]
        self._nodes = [node for walk in walks for node in walk.nodes]

        tensors, self._wrappers = _tensors_and_wrappers(walks)
        self._wrapper_fingerprints = self._fingerprints_of_wrappers()

        self._sharded_modules = []  # Each with its fingerprint. Those that have none need no watching.
        for walk in walks:
            for module in walk.sharded_modules:
                fingerprint = module.fingerprint()
                if fingerprint is not None:
                    self._sharded_modules.append((module, fingerprint))

        dicts = [container for walk in walks for container in walk.dicts]
        probe_class = choice.quickest_probe()
        self._probe = probe_class(_entries(walks), dicts, tensors, list(private))

    def is_valid(self) -> bool:
        """Whether everything is as it was when the guard was made, or at the last `record`."""
        for sequence, items in self._sequences:
            if len(sequence) != len(items) or not all(map(is_, sequence, items)):
                return False
        for container, node in self._nodes:
            if not _still_holds(container, node):
                return False
        if self._wrappers and self._fingerprints_of_wrappers() != self._wrapper_fingerprints:
            return False
        for module, fingerprint in self._sharded_modules:
            if module.fingerprint() != fingerprint:
                return False
        return self._probe.is_valid()

    def record(self) -> None:
        """Accept the memory that the tensors have now. None of them may have gained or lost a dimension."""
        self._probe.record()
        self._wrapper_fingerprints = self._fingerprints_of_wrappers()

    def _fingerprints_of_wrappers(self) -> list[Any]:
        return [leaves.fingerprint(wrapper) for wrapper in self._wrappers]


def _entries(walks: Sequence[Walk]) -> Entries:
    entries = Entries([], [], [])
    for walk in walks:
        dicts, keys, values = walk.entries
        entries.dicts.extend(dicts)
        entries.keys.extend(keys)
        entries.values.extend(values)
    return entries


def _tensors_and_wrappers(walks: Sequence[Walk]) -> tuple[list[Tensor], list[Any]]:
    """The tensors whose memory a probe can read, and the leaves that wrap such a tensor, as a DTensor does."""
    tensors = []
    wrappers = []
    for walk in walks:
        for leaf in (*walk.leaves.values(), *walk.non_persistent.values()):
            if leaves.is_inspectable(leaf):
                tensors.append(leaf)
            elif leaves.is_wrapper(leaf):
                wrappers.append(leaf)
                inner = sharding.local(leaf)
                if leaves.is_inspectable(inner):
                    tensors.append(inner)
    return tensors, wrappers


def _still_holds(container: Any, before: containers.Node) -> bool:
    now = containers.expand(container)
    if now is None or now.keys != before.keys:
        return False
    return all(map(is_, now.children, before.children))
