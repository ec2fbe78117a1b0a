"""A shortcut past the walk, for a tree that has the containers of an earlier one but other leaves.

A functional training loop passes a new dict at each update, and a layer may rebind a buffer at each step. Walking
such a tree again takes about as long as its update. So after one walk, `retracer` makes a function that goes straight
to the leaves, and `Forms` tells whether the kernels can read those in place of the last ones.

Nothing depends on the shortcut: whenever it is in doubt it gives None, and the caller walks the tree.
"""

import warnings
from collections.abc import Callable, Sequence, Sized
from operator import attrgetter, is_
from typing import Any

import numpy as np
import optree
import torch
from torch import Tensor, nn

from .._base import torch_private
from . import leaves
from .containers import NAMESPACE
from .walk import SCALARS, Walk

# From a tree to its leaves in a given order of paths, or to None if its containers are not the expected ones.
Retrace = Callable[[Any], list[Any] | None]


def retracer(walk: Walk, paths: Sequence[str]) -> Retrace | None:
    """A shortcut to these paths in trees like this one, which has just been walked. None if there is no shortcut.

    There is one for a module, and one for a tree of dicts, lists and tuples that has no modules.
    """
    has_other_containers = walk.nodes or walk.iterators
    if has_other_containers or not walk.watchable:
        return None
    if isinstance(walk.tree, nn.Module):
        return _module_retracer(walk, paths)
    if not walk.modules:
        return _container_retracer(walk, paths)
    return None


class _Marker(str):
    """Stands in a tree where the leaf with this path does."""


def _container_retracer(walk: Walk, paths: Sequence[str]) -> Retrace | None:
    """Has optree flatten each tree, which it does in C++, and picks the leaves from the flat list."""
    # optree has its own order of leaves. A tree of markers shows where in that order each path comes.
    markers = {path: _Marker(path) for path in paths}
    flat, structure = optree.tree_flatten(walk.rebuild(markers), none_is_leaf=True, namespace=NAMESPACE)
    position_of_path: dict[str, int] = {}
    other_positions = []
    for position, value in enumerate(flat):
        if type(value) is _Marker:
            position_of_path[value] = position
        else:
            other_positions.append(position)
    if len(position_of_path) != len(paths):
        return None
    leaf_positions = [position_of_path[path] for path in paths]

    def retrace(tree: Any) -> list[Any] | None:
        try:
            values = structure.flatten_up_to(tree)
        except ValueError:
            return None
        # Anything but a scalar could be a new leaf, or hold one.
        if not all(type(values[position]) in SCALARS for position in other_positions):
            return None
        return [values[position] for position in leaf_positions]

    return retrace


def _module_retracer(walk: Walk, paths: Sequence[str]) -> Retrace | None:
    """Reads each leaf from its module's table, after checking that all else in the tables is as it was."""
    table_and_key = {}
    sized: list[Sized] = list(walk.dicts)
    for prefix, module in walk.modules:
        parameters, buffers, _ = torch_private.module_tables(module)
        for table in (parameters, buffers):
            for key in table:
                table_and_key[prefix + key] = (table, key)
        if buffers:  # A buffer may be rebound by registering it again, as one that is no longer saved.
            sized.append(torch_private.non_persistent_names(module))
    if not table_and_key.keys() >= set(paths):
        return None
    leaf_entries = [table_and_key[path] for path in paths]

    # Every entry that is not a leaf, such as a submodule, must keep its value.
    may_change = {(id(table), key) for table, key in leaf_entries}
    fixed = [(table, key, value) for table, key, value in zip(*walk.entries) if (id(table), key) not in may_change]
    fixed_tables, fixed_keys, fixed_values = zip(*fixed)
    sizes = list(map(len, sized))
    # The function must not hold the walk, which would keep the old leaves alive.
    root = walk.tree
    sequences = walk.sequences

    def retrace(tree: Any) -> list[Any] | None:
        if tree is not root or list(map(len, sized)) != sizes:
            return None
        if any(list(sequence) != items for sequence, items in sequences):
            return None
        if not all(map(is_, map(dict.get, fixed_tables, fixed_keys), fixed_values)):
            return None
        return [table.get(key) for table, key in leaf_entries]

    return retrace


_TENSOR_FORM = attrgetter("shape", "dtype", "device", "layout")
_JAX_FORM = attrgetter("shape", "dtype", "sharding")
_NUMPY_FORM = attrgetter("shape", "dtype", "strides", "flags.aligned")


class Forms:
    """All that a kernel assumes of some leaves besides their addresses. It holds none of the leaves.

    The two usual cases, plain tensors alone and JAX arrays on the host alone, are handled a list at a time.
    """

    def __init__(self, values: Sequence[Any]) -> None:
        self._types = list(map(type, values))
        self._only_tensors = leaves.PLAIN.issuperset(self._types)
        self._only_host_jax = all(map(_is_plain_host_jax, values))
        # A subclass, such as DTensor, has more to it than a form shows. Such leaves never match.
        self._has_subclass = any(issubclass(kind, Tensor) and kind not in leaves.PLAIN for kind in self._types)
        self._forms = None if self._has_subclass else self._forms_of(values)

    def match(self, values: list[Any]) -> bool:
        """Whether these leaves have the recorded forms, one for one."""
        if not self._types_match(values):
            return False
        try:
            return self._forms_of(values) == self._forms
        except (RuntimeError, AttributeError):  # A nested tensor, for one, has no shape.
            return False

    def _types_match(self, values: list[Any]) -> bool:
        if self._only_tensors:  # A parameter may take the place of a tensor.
            return leaves.PLAIN.issuperset(map(type, values))
        return not self._has_subclass and list(map(type, values)) == self._types

    def _forms_of(self, values: Sequence[Any]) -> list[Any]:
        if self._only_tensors:
            aspects = (_TENSOR_FORM, Tensor.stride, Tensor.is_neg, Tensor.is_conj)
            return [list(map(aspect, values)) for aspect in aspects]
        if self._only_host_jax:
            return list(map(_JAX_FORM, values))
        return list(map(_form, values))

    def as_tensors(self, paths: Sequence[str], values: list[Any]) -> list[Tensor]:
        """`leaves.as_tensor` of each, for values that `match`."""
        if self._only_tensors:
            return values
        if self._only_host_jax and not any(value.is_deleted() for value in values):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # torch warns that these could be written, but they are only read.
                return [torch.from_numpy(np.asarray(value)) for value in values]
        return list(map(leaves.as_tensor, paths, values))


def _is_plain_host_jax(value: Any) -> bool:
    """Whether this is a JAX array that torch can view through NumPy as it is."""
    if not leaves.is_jax(value) or leaves.is_prng_key(value):
        return False
    has_numpy_dtype = value.dtype.type.__module__ == "numpy"
    return has_numpy_dtype and all(device.platform == "cpu" for device in value.sharding.device_set)


def _form(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return _TENSOR_FORM(leaf), leaf.stride(), leaf.is_neg(), leaf.is_conj()
    if leaves.is_jax(leaf):
        return _JAX_FORM(leaf)
    return _NUMPY_FORM(leaf)
