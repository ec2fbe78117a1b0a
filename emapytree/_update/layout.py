"""What a plan keeps when its tree is rebuilt or rebound: where the leaves are, and what they must look like."""

from functools import cached_property
from operator import attrgetter
from typing import Any

from torch import Tensor, UntypedStorage

from .._base import memory
from .._guard.guard import Guard, are_plain, likeness
from .._store.store import Store
from .._tree import leaves
from .._tree.retrace import Forms, Retrace, retracer
from .._tree.walk import Walk

_BYTES = attrgetter("nbytes")


class Layout:
    """Recognises a tree that the store would follow without a change. It holds none of the tree's leaves."""

    def __init__(self, walk: Walk, store: Store, other_walks: list[Walk]) -> None:
        """`other_walks` are of trees that must stay as they are: a supplied store's."""
        stored = [slot.paths[0] for slot in store.slots]
        self.paths = list(dict.fromkeys([*stored, *walk.leaves, *walk.non_persistent]))  # The slots' come first.
        places = {path: place for place, path in enumerate(self.paths)}
        self.unstored = [(path, place) for path, place in places.items() if path not in store.by_path]
        self._ties = [(place, places[path]) for place, slot in enumerate(store.slots) for path in slot.paths[1:]]
        self._modules, self._iterators, self._saved = walk.modules, walk.iterators, set(walk.leaves)
        self._count = len(stored)
        values = [walk.leaves[path] for path in stored]
        self.forms = Forms(values)
        self._tensors = [place for place, value in enumerate(values) if isinstance(value, Tensor)]
        self._is_contiguous = all(values[place].is_contiguous() for place in self._tensors)
        self.averages = [tensor for slot in store.slots for tensor in slot.tensors]
        # Only tensors can be told apart from a supplied store's quickly.
        usable = not other_walks or (len(self._tensors) == len(values) and all(w.watchable for w in other_walks))
        self._rest = Guard(other_walks, self.averages) if usable else None
        self._retrace: Retrace | None = None
        self._likeness: Any = None

    def leaves_of(self, tree: Any) -> list[Any] | None:
        """The tree's leaves in the order of `paths`, or None if it needs a plan of its own."""
        if self._rest is None or not self._rest.is_valid():
            return None
        found = self._retrace(tree) if self._retrace else None
        if found is None:
            walk = Walk(tree, self._iterators)
            everything = walk.leaves | walk.non_persistent
            if walk.leaves.keys() != self._saved or len(everything) != len(self.paths) or not self._has_modules(walk):
                return None
            found, self._retrace = list(map(everything.get, self.paths)), retracer(walk, self.paths)
        if self.unstored and not all(leaves.is_array(found[place]) for _, place in self.unstored):
            return None
        if not self._fit(found[: self._count]):
            return None
        for first, other in self._ties:
            if found[first] is not found[other] and leaves.identity(found[first]) != leaves.identity(found[other]):
                return None
        return found

    def _has_modules(self, walk: Walk) -> bool:
        same_count = len(walk.modules) == len(self._modules)
        return same_count and all(a == b and m is n for (a, m), (b, n) in zip(walk.modules, self._modules))

    def _fit(self, stored: list[Any]) -> bool:
        """Whether the kernels can read these leaves in place of the last ones."""
        if self._likeness and are_plain(stored) and (storages := self._likeness.storages(stored)):
            return self._addresses.isdisjoint(storages)
        fit = self.forms.match(stored) and self._have_own_memory(stored)
        if fit and self._likeness is None:
            self._likeness = likeness(stored) or False
        return fit

    @cached_property
    def _addresses(self) -> set[int]:
        """Where the store's storages start. A lazy backend's would raise if they were asked themselves."""
        return {t.data_ptr() - int(t.storage_offset()) * t.element_size() for t in self.averages} - {0}

    def _have_own_memory(self, stored: list[Any]) -> bool:
        """Whether each tensor has all its memory, and none of it is the store's."""
        tensors = stored if len(self._tensors) == len(stored) else [stored[place] for place in self._tensors]
        try:
            storages = list(map(Tensor.untyped_storage, tensors))
            if not self._addresses.isdisjoint(map(UntypedStorage.data_ptr, storages)):
                return False
        except (RuntimeError, NotImplementedError):  # It is traced, and has no storage.
            return False
        fills_storage = self._is_contiguous and list(map(UntypedStorage.nbytes, storages)) == list(map(_BYTES, tensors))
        return (fills_storage and not any(map(Tensor.storage_offset, tensors))) or all(map(memory.is_backed, tensors))
