"""Quick ways to the leaves of a tree that has the containers of an earlier one, and to the values of those leaves."""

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
    """A shortcut past walking trees like this one, which has just been walked. None if there is no shortcut."""
    if walk.nodes or walk.iterators or not walk.watchable:
        return None
    if isinstance(walk.tree, nn.Module):
        return _in_module(walk, paths)
    return None if walk.modules else _in_containers(walk, paths)


class _Path(str):
    """Stands in a tree where the leaf with this path does."""


def _in_containers(walk: Walk, paths: Sequence[str]) -> Retrace | None:
    marked = walk.rebuild({path: _Path(path) for path in paths})
    found, structure = optree.tree_flatten(marked, none_is_leaf=True, namespace=NAMESPACE)
    places = {value: place for place, value in enumerate(found) if type(value) is _Path}
    others = [place for place, value in enumerate(found) if type(value) is not _Path]
    if len(places) != len(paths):
        return None
    order = [places[_Path(path)] for path in paths]

    def retrace(tree: Any) -> list[Any] | None:
        try:
            values = structure.flatten_up_to(tree)
        except ValueError:
            return None
        if others and not all(type(values[place]) in SCALARS for place in others):
            return None
        return list(map(values.__getitem__, order))

    return retrace


def _in_module(walk: Walk, paths: Sequence[str]) -> Retrace | None:
    tables = [(prefix, table) for prefix, module in walk.modules for table in torch_private.module_tables(module)[:2]]
    homes = {prefix + key: (table, key) for prefix, table in tables for key in table}
    if not homes.keys() >= set(paths):
        return None
    leaf_tables, leaf_keys = zip(*map(homes.__getitem__, paths))
    is_leaf = {(id(table), key) for table, key in zip(leaf_tables, leaf_keys)}
    dicts, keys, values = zip(*(entry for entry in zip(*walk.entries) if (id(entry[0]), entry[1]) not in is_leaf))
    # A buffer may be rebound by registering it again, as one that is no longer saved.
    with_buffers = (module for _, module in walk.modules if torch_private.module_tables(module)[1])
    watched: list[Sized] = [*walk.dicts, *map(torch_private.non_persistent_names, with_buffers)]
    root, sizes, sequences = walk.tree, list(map(len, watched)), walk.sequences

    def retrace(tree: Any) -> list[Any] | None:
        if tree is not root or list(map(len, watched)) != sizes or any(list(now) != was for now, was in sequences):
            return None
        if not all(map(is_, map(dict.get, dicts, keys), values)):
            return None
        return list(map(dict.get, leaf_tables, leaf_keys))

    return retrace


_TENSOR_FORM = attrgetter("shape", "dtype", "device", "layout")
_JAX_FORM = attrgetter("shape", "dtype", "sharding")
_NUMPY_FORM = attrgetter("shape", "dtype", "strides", "flags.aligned")


class Forms:
    """All that a kernel assumes of some leaves besides their addresses. It holds none of the leaves."""

    def __init__(self, values: Sequence[Any]) -> None:
        self._types = list(map(type, values))
        self._only_tensors = set(self._types).issubset(leaves.PLAIN)
        self._known = all(kind in leaves.PLAIN or not issubclass(kind, Tensor) for kind in self._types)
        self._only_host_jax = all(_is_plain_host_jax(value) for value in values)
        self._forms = self._of(values) if self._known else None

    def match(self, values: list[Any]) -> bool:
        if self._only_tensors:
            is_same_kind = set(map(type, values)).issubset(leaves.PLAIN)
        else:
            is_same_kind = self._known and list(map(type, values)) == self._types
        try:
            return is_same_kind and self._of(values) == self._forms
        except (RuntimeError, AttributeError):  # It is nested, say, and has no shape.
            return False

    def _of(self, values: Sequence[Any]) -> Any:
        if self._only_tensors:
            return [list(map(look, values)) for look in (_TENSOR_FORM, Tensor.stride, Tensor.is_neg, Tensor.is_conj)]
        return list(map(_JAX_FORM if self._only_host_jax else _form, values))

    def as_tensors(self, paths: Sequence[str], values: list[Any]) -> list[Tensor]:
        """`leaves.as_tensor` of each, for values that `match`."""
        if self._only_tensors:
            return values
        if not self._only_host_jax or any(value.is_deleted() for value in values):
            return list(map(leaves.as_tensor, paths, values))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns of writes to read-only arrays, and a source gets none.
            return list(map(torch.from_numpy, map(np.asarray, values)))


def _is_plain_host_jax(value: Any) -> bool:
    if not leaves.is_jax(value) or leaves.is_prng_key(value):
        return False
    return value.dtype.type.__module__ == "numpy" and all(
        device.platform == "cpu" for device in value.sharding.device_set
    )


def _form(value: Any) -> Any:
    if isinstance(value, Tensor):
        return _TENSOR_FORM(value), value.stride(), value.is_neg(), value.is_conj()
    return _JAX_FORM(value) if leaves.is_jax(value) else _NUMPY_FORM(value)
