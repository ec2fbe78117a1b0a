"""Recognising a tree that has new leaves in an old form, so that its plan can be rebound and not made again.

A functional training loop passes a new dict of new tensors to each update, a JAX tree is always new, and some modules
rebind a buffer at each step. The guard rejects all of these, yet only the leaves' addresses have changed.
"""

from functools import cached_property
from typing import Any

from torch import Tensor, UntypedStorage

from .._base import memory
from .._store.store import Store
from .._tree import leaves
from .._tree.retrace import Forms, Retrace, retracer
from .._tree.walk import Walk
from .guard import Guard
from .guard.choice import are_plain, likeness


class TreePattern:
    """What a tree must look like for the store to follow it without any change. It holds none of the tree's leaves.

    A tree matches if it has the same modules, paths and ties, and if its stored leaves have the same forms, on memory
    that is not the store's.

    Attributes:
        paths: Every path of the tree. Each slot's first path comes first, in the order of the store's slots.
        unstored: The paths that have no slot, each with its index in `paths`.
        forms: The shapes, strides, dtypes and devices of the stored leaves.
        averages: All the store's tensors.
    """

    def __init__(self, walk: Walk, store: Store, other_walks: list[Walk]) -> None:
        """`other_walks` are of trees that must stay exactly as they are, which a supplied store's must."""
        stored_paths = [slot.paths[0] for slot in store.slots]
        self.paths = list(dict.fromkeys([*stored_paths, *walk.leaves, *walk.non_persistent]))
        places = {path: place for place, path in enumerate(self.paths)}
        self.unstored = [(path, place) for path, place in places.items() if path not in store.by_path]
        self._stored_count = len(stored_paths)
        self._saved_paths = set(walk.leaves)
        self._modules = walk.modules
        self._iterators = walk.iterators

        self._ties: list[tuple[int, int]] = []  # Two places in `paths` that must hold the same tensor.
        for place, slot in enumerate(store.slots):
            for path in slot.paths[1:]:
                self._ties.append((place, places[path]))

        stored = [walk.leaves[path] for path in stored_paths]
        self.forms = Forms(stored)
        self._tensor_places = [place for place, leaf in enumerate(stored) if isinstance(leaf, Tensor)]
        self._all_contiguous = all(stored[place].is_contiguous() for place in self._tensor_places)
        self.averages = [tensor for slot in store.slots for tensor in slot.tensors]

        # No tree matches once the store itself has changed, or if that could not be noticed. Beside a supplied store
        # all leaves must be tensors, since only theirs can quickly be told from the store's memory.
        all_tensors = len(self._tensor_places) == len(stored)
        can_watch_supplied = all_tensors and all(other.watchable for other in other_walks)
        self._store_guard: Guard | None = None
        if not other_walks or can_watch_supplied:
            self._store_guard = Guard(other_walks, self.averages)

        # Two shortcuts, which are built only once a tree has been rebound, since most trees never are.
        self._retrace: Retrace | None = None  # Stands in for a walk.
        self._likeness: Any = None  # Stands in for the look at forms and memory, where there is a compiler.
        self._has_tried_likeness = False

    def match(self, tree: Any) -> list[Any] | None:
        """The tree's leaves in the order of `paths`, or None if the tree needs a plan of its own."""
        if self._store_guard is None or not self._store_guard.is_valid():
            return None
        found = self._retrace(tree) if self._retrace else None
        if found is None:
            found = self._leaves_by_walking(tree)
        if found is None:
            return None
        if not all(leaves.is_array(found[place]) for _, place in self.unstored):
            return None
        if not self._can_read(found[: self._stored_count]):
            return None
        if not all(_are_tied(found[first], found[other]) for first, other in self._ties):
            return None
        return found

    def _leaves_by_walking(self, tree: Any) -> list[Any] | None:
        """The tree's leaves in the order of `paths`, with None for a missing one. None if it has another structure."""
        walk = Walk(tree, self._iterators)
        all_leaves = walk.leaves | walk.non_persistent
        has_same_paths = walk.leaves.keys() == self._saved_paths and len(all_leaves) == len(self.paths)
        if not has_same_paths or not self._has_same_modules(walk):
            return None
        self._retrace = retracer(walk, self.paths)
        return [all_leaves.get(path) for path in self.paths]

    def _has_same_modules(self, walk: Walk) -> bool:
        if len(walk.modules) != len(self._modules):
            return False
        for (prefix, module), (old_prefix, old_module) in zip(walk.modules, self._modules):
            if prefix != old_prefix or module is not old_module:
                return False
        return True

    def _can_read(self, stored: list[Any]) -> bool:
        """Whether the kernels can read these leaves in place of the last ones."""
        if self._likeness is not None and are_plain(stored):
            storage_addresses = self._likeness.storage_addresses(stored)
            if storage_addresses is not None:
                return self._store_addresses.isdisjoint(storage_addresses)

        if not self.forms.match(stored) or not self._have_own_memory(stored):
            return False
        if not self._has_tried_likeness:
            self._likeness = likeness(stored)
            self._has_tried_likeness = True
        return True

    def _have_own_memory(self, stored: list[Any]) -> bool:
        """Whether each tensor among these leaves has all its memory, and none of it is the store's."""
        tensors = [stored[place] for place in self._tensor_places]
        try:
            storages = [tensor.untyped_storage() for tensor in tensors]
            storage_addresses = [storage.data_ptr() for storage in storages]
        except (RuntimeError, NotImplementedError):  # A traced tensor has no storage.
            return False
        if not self._store_addresses.isdisjoint(storage_addresses):
            return False
        # Most tensors are exactly their storage, which is quicker to see than that one lies within it.
        if self._all_contiguous and all(map(_fills_storage, tensors, storages)):
            return True
        return all(memory.is_backed(tensor) for tensor in tensors)

    @cached_property
    def _store_addresses(self) -> set[int]:
        """Where the store's storages start. They are worked out, since a lazy backend's storage raises if asked."""
        addresses = set()
        for average in self.averages:
            addresses.add(average.data_ptr() - int(average.storage_offset()) * average.element_size())
        return addresses - {0}


def _are_tied(first: Any, other: Any) -> bool:
    return first is other or leaves.identity(first) == leaves.identity(other)


def _fills_storage(contiguous: Tensor, storage: UntypedStorage) -> bool:
    return contiguous.nbytes == storage.nbytes() and contiguous.storage_offset() == 0
