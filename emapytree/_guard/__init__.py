"""The cheap check that a tree is still what it was, which is what makes the kernels' raw pointers safe.

A plan asks its `Guard` before each update, and the view asks its own before each read. The guard gives the bulk of the
work, the dicts and the plain tensors, to a *probe*, and checks the rarer containers and tensors itself.

- `plain.py` is the probe in Python. It defines what is checked, so read it first.
- `compiled.py` is an accelerator, which gives the same answers and needs Numba.
- `choice.py` tries the probes out, and picks the quickest that works.
"""

from collections.abc import Iterable
from itertools import compress
from operator import is_
from typing import Any

from torch import Tensor

from .._tree import containers, leaves, sharding
from .._tree.walk import Walk
from .choice import quickest_probe
from .plain import Entries

__all__ = ["Entries", "Guard", "quickest_probe"]


class Guard:
    """Watches the containers and leaves of a walk, and the memory of some private tensors.

    While it `holds`, every container has the same objects, and every tensor among the leaves has the same pointer,
    shape, strides and dtype. A non-persistent buffer may be replaced, since no kernel reads it.

    Args:
        walk: A fresh walk of the tree to watch.
        private: Tensors that only the library holds, such as the averages. Others can still move or free their memory
            through an alias, so that is watched.
    """

    def __init__(self, walk: Walk, private: Iterable[Tensor] = ()) -> None:
        self._walk = walk
        self._wrappers = [leaf for leaf in walk.leaves.values() if leaves.is_wrapper(leaf)]
        self._sharded_modules = [module for module in walk.sharded_modules if module.fingerprint() is not None]
        self._fingerprints = self._fingerprints_now()
        tensors = [tensor for tensor in map(sharding.local, walk.leaves.values()) if leaves.is_inspectable(tensor)]
        self._probe = quickest_probe()(_watched_entries(walk), walk.dicts, tensors, list(private))

    def holds(self) -> bool:
        """Whether everything is as it was when the guard was made."""
        walk = self._walk
        for sequence, items in walk.sequences:
            if len(sequence) != len(items) or not all(map(is_, sequence, items)):
                return False
        for container, node in walk.nodes:
            if not _still_holds(container, node):
                return False
        if not walk.watchable and not _has_same_leaves(walk):
            return False
        if self._fingerprints and self._fingerprints != self._fingerprints_now():
            return False
        return self._probe.holds()

    def _fingerprints_now(self) -> list[Any]:
        """Of what a probe cannot read: leaves that wrap their memory, as a DTensor does, and sharded modules."""
        return [*map(leaves.fingerprint, self._wrappers), *(module.fingerprint() for module in self._sharded_modules)]


def _watched_entries(walk: Walk) -> Entries:
    unsaved = set(map(id, walk.non_persistent.values())).difference(map(id, walk.leaves.values()))
    is_watched = [id(value) not in unsaved for value in walk.entries[2]]
    return Entries(*(list(compress(column, is_watched)) for column in walk.entries))


def _has_same_leaves(walk: Walk) -> bool:
    now = walk.again().leaves
    return now.keys() == walk.leaves.keys() and all(map(is_, now.values(), walk.leaves.values()))


def _still_holds(container: Any, before: containers.Node) -> bool:
    now = containers.expand(container)
    if now is None or now.keys != before.keys:
        return False
    return all(map(is_, now.children, before.children))
