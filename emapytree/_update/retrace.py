"""Finding the leaves of a tree that has the form of an earlier one, so that its plan need not be made again.

A functional training loop passes a new dict of new tensors to each update, a JAX tree is always new, and some modules
rebind a buffer at each step. The guard rejects all of these, yet only the leaves' addresses have changed. Whenever this
file is in doubt it gives None, and the tree is planned anew.
"""

from collections.abc import Callable, Sequence
from operator import attrgetter, is_
from typing import Any

import optree
from torch import Tensor, nn

from .._base import memory, torch_private
from .._store.store import Store
from .._tree import leaves
from .._tree.containers import NAMESPACE
from .._tree.walk import SCALARS, Walk

# From a tree to its leaves in a given order of paths, or to None if its containers are not the expected ones.
_Finder = Callable[[Any], list[Any] | None]


class Retrace:
    """What a tree must be like for a store to fit it as it is. It holds none of the stored leaves.

    The tree must have the same modules, paths and ties, and the same shared tensors. Its stored leaves must have the
    same forms, on memory that is not the store's.
    """

    def __init__(self, walk: Walk, store: Store, wanted: list[str]) -> None:
        # The paths of which the caller wants the leaves come first, then the other stored ones, then the shared ones.
        self._paths = list(dict.fromkeys([*wanted, *store.by_path, *store.shared]))
        self._wanted_count = len(wanted)
        self._stored_count = len(store.by_path)
        self._modules = walk.modules
        self._unsaved_paths = set(walk.non_persistent)
        self._iterators = walk.iterators
        self._finder: _Finder | None = None  # It stands in for a walk, once the tree has been rebound.

        places = {path: place for place, path in enumerate(self._paths)}
        self._ties = [(places[slot.paths[0]], places[path]) for slot in store.slots for path in slot.paths[1:]]
        found = [walk.leaves[path] for path in self._paths]
        self._forms = _forms(found[: self._stored_count])
        self._shared = _shared_identities(found[self._stored_count :])
        self._averages = [tensor for slot in store.slots for tensor in slot.tensors]
        self._addresses = list(map(Tensor.data_ptr, self._averages))
        self._storages = set(map(torch_private.storage_id, self._averages))

    def leaves_of(self, tree: Any) -> list[Any] | None:
        """The wanted leaves of a tree, or None if it needs a plan of its own."""
        if self._forms is None or list(map(Tensor.data_ptr, self._averages)) != self._addresses:
            return None
        found = (self._finder and self._finder(tree)) or self._find_by_walking(tree)
        if found is None:
            return None
        stored = found[: self._stored_count]
        if _forms(stored) != self._forms or not self._have_own_memory(stored):
            return None
        if _shared_identities(found[self._stored_count :]) != self._shared:
            return None
        if any(leaves.identity(found[first]) != leaves.identity(found[other]) for first, other in self._ties):
            return None
        return found[: self._wanted_count]

    def _find_by_walking(self, tree: Any) -> list[Any] | None:
        walk = Walk(tree, self._iterators)
        has_same_paths = walk.leaves.keys() == set(self._paths) and walk.non_persistent.keys() == self._unsaved_paths
        if not has_same_paths or _ids(walk.modules) != _ids(self._modules):
            return None
        walk.forget_other_iterators()
        if walk.watchable and not walk.nodes and not walk.iterators:
            if isinstance(tree, nn.Module):
                self._finder = _module_finder(walk, self._paths)
            elif not walk.modules:
                self._finder = _container_finder(walk, self._paths)
        return [walk.leaves[path] for path in self._paths]

    def _have_own_memory(self, stored: list[Any]) -> bool:
        """Whether each tensor among these leaves has all its memory, and none of it is the store's."""
        tensors = [leaf for leaf in stored if type(leaf) in leaves.PLAIN]
        try:
            storages = list(map(Tensor.untyped_storage, tensors))
        except (RuntimeError, NotImplementedError):  # A traced tensor has no storage.
            return False
        if not self._storages.isdisjoint(torch_private.ids_of_storages(storages)):
            return False
        # Most tensors are exactly their storage, which is quicker to see than that one lies within it.
        sizes = (storage.nbytes() for storage in storages)
        return all(tensor.nbytes == size or memory.is_backed(tensor) for tensor, size in zip(tensors, sizes))


def _ids(modules: list[tuple[str, nn.Module]]) -> list[tuple[str, int]]:
    """Modules cannot be compared with `==`, which for a metric of torchmetrics builds a new one."""
    return [(prefix, id(module)) for prefix, module in modules]


# Forms: all that a kernel assumes of a leaf besides its address.

_TENSOR_FORM = attrgetter("shape", "dtype", "device", "layout")


def _forms(values: list[Any]) -> list[Any] | None:
    """None if a leaf has more to it than a form shows, as a DTensor has."""
    try:
        if leaves.PLAIN.issuperset(map(type, values)):  # The usual case goes a list at a time.
            return [
                list(map(aspect, values)) for aspect in (_TENSOR_FORM, Tensor.stride, Tensor.is_neg, Tensor.is_conj)
            ]
        return list(map(_form, values))
    except (RuntimeError, AttributeError):  # A nested tensor has no shape, and what is no array has none of these.
        return None


def _form(leaf: Any) -> Any:
    if type(leaf) in leaves.PLAIN:
        return _TENSOR_FORM(leaf), leaf.stride(), leaf.is_neg(), leaf.is_conj()
    if hasattr(leaf, "sharding"):  # JAX's.
        return type(leaf), leaf.shape, leaf.dtype, leaf.sharding
    return type(leaf), leaf.shape, leaf.dtype, leaf.strides, leaf.flags.aligned


def _shared_identities(shared: list[Any]) -> list[Any]:
    """The view stands on the shared leaves' memory. Only an immutable one is read anew each time."""
    return [None if leaves.is_immutable(leaf) else (id(leaf), _address(leaf)) for leaf in shared]


def _address(leaf: Any) -> int | None:
    return leaf.data_ptr() if leaves.is_inspectable(leaf) else None


# Two ways past the walk, which would take about as long as the update.


class _Marker(str):
    """Stands in a tree where the leaf with this path does."""


def _container_finder(walk: Walk, paths: Sequence[str]) -> _Finder | None:
    """For dicts, lists and tuples. It has optree flatten each tree, which that does in C++."""
    # optree has its own order of leaves. A tree of markers shows where in that order each path comes.
    markers = {path: _Marker(path) for path in paths}
    flat, structure = optree.tree_flatten(walk.rebuild(markers), none_is_leaf=True, namespace=NAMESPACE)
    position_of_path = {value: position for position, value in enumerate(flat) if type(value) is _Marker}
    if len(position_of_path) != len(paths):
        return None
    leaf_positions = [position_of_path[markers[path]] for path in paths]
    other_positions = set(range(len(flat))).difference(leaf_positions)

    def find(tree: Any) -> list[Any] | None:
        try:
            values = structure.flatten_up_to(tree)
        except ValueError:
            return None
        # Anything but a scalar could be a new leaf, or hold one.
        if not all(type(values[position]) in SCALARS for position in other_positions):
            return None
        return [values[position] for position in leaf_positions]

    return find


def _module_finder(walk: Walk, paths: Sequence[str]) -> _Finder | None:
    """For a module. It reads each leaf from its table, after checking that all else in the tables is as it was."""
    entry_of_path: dict[str, tuple[Any, str]] = {}
    sized: list[Any] = list(walk.dicts)
    for prefix, module in walk.modules:
        parameters, buffers, _ = torch_private.module_tables(module)
        for table in (parameters, buffers):
            entry_of_path |= {prefix + key: (table, key) for key in table}
        if buffers:  # A buffer may be rebound by registering it again, as one that is no longer saved.
            sized.append(torch_private.non_persistent_names(module))
    if not entry_of_path.keys() >= set(paths):
        return None
    tables, keys = zip(*(entry_of_path[path] for path in paths))

    # Every entry that is not a tensor, such as a submodule, must keep its value.
    fixed = [entry for entry in zip(*walk.entries) if not isinstance(entry[2], Tensor)]
    fixed_tables, fixed_keys, fixed_values = zip(*fixed)
    sizes = list(map(len, sized))
    root = walk.tree  # The function must not hold the walk, which would keep the old leaves alive.

    def find(tree: Any) -> list[Any] | None:
        if tree is not root or list(map(len, sized)) != sizes:
            return None
        if not all(map(is_, map(dict.get, fixed_tables, fixed_keys), fixed_values)):
            return None
        return list(map(dict.get, tables, keys))

    return find
