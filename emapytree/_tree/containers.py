"""One level of a container: its keys, its children, and how to build one like it."""

import copy
import dataclasses
import sys
from collections.abc import Callable, Mapping, MutableMapping, Sequence, ValuesView
from types import MappingProxyType, SimpleNamespace
from typing import Any, NamedTuple

import optree

from .._base.torch_private import PYTREE_NODES

NAMESPACE = "emapytree"  # Where users register their own containers with optree.


class Node(NamedTuple):
    """A container opened. `build` makes one like it from other children, in the same order."""

    keys: Sequence[Any]
    children: Sequence[Any]
    build: Callable[[list[Any]], Any]


def expand(value: Any) -> Node | None:
    """Open a container, or give None for anything else. Modules are opened by the walk itself.

    A type that is registered with optree, torch or JAX is opened as it was registered, in that order of preference.
    """
    if not optree.tree_is_leaf(value, namespace=NAMESPACE):
        if _is_builtin_dict(value):  # optree would sort the keys, but users expect their own order back.
            return _mapping_node(value)
        return _optree_node(value)
    if type(value) in PYTREE_NODES:
        return torch_node(value)
    if "jax" in sys.modules and (node := _jax_node(value)):
        return node
    if isinstance(value, Mapping):
        return _mapping_node(value)
    if isinstance(value, SimpleNamespace) or _is_dataclass_instance(value):
        return record_node(value)
    if isinstance(value, ValuesView):
        return Node(range(len(value)), list(value), list)
    return None


def _is_builtin_dict(value: Any) -> bool:
    return isinstance(value, dict) and type(value).__module__ in ("builtins", "collections")


def _is_dataclass_instance(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def _optree_node(value: Any) -> Node:
    children, metadata, keys, unflatten = optree.tree_flatten_one_level(value, namespace=NAMESPACE)[:4]
    if optree.is_namedtuple(value):
        keys = value._fields
    return Node(keys, children, lambda new_children: unflatten(metadata, new_children))


def torch_node(value: Any) -> Node:
    """Open a container whose type is registered with torch's pytrees."""
    registered = PYTREE_NODES[type(value)]
    children, context = registered.flatten_fn(value)
    keys: Sequence[Any]
    if registered.flatten_with_keys_fn is not None:
        entries, _ = registered.flatten_with_keys_fn(value)
        keys = [_plain_key(entry) for entry, _ in entries]
    elif isinstance(value, Mapping) and len(value) == len(children):
        # The type was registered without keys and may have reordered its values, so each is found by its identity.
        key_of_child = {id(child): key for key, child in value.items()}
        keys = [key_of_child.pop(id(child), index) for index, child in enumerate(children)]
    else:
        keys = range(len(children))
    return Node(keys, children, lambda new_children: registered.unflatten_fn(new_children, context))


def _jax_node(value: Any) -> Node | None:
    """Open a container whose type is registered with JAX, or give None if it is not."""
    tree_util = sys.modules["jax"].tree_util
    if hasattr(tree_util, "is_tree_node") and not tree_util.is_tree_node(type(value)):
        return None  # Flattening an iterable that is not registered would draw a warning.

    # Calling everything else a leaf opens exactly one level.
    entries, structure = tree_util.tree_flatten_with_path(value, is_leaf=lambda part: part is not value)
    if structure.node_data() is None:
        return None
    keys = [_plain_key(path[0]) for path, _ in entries]
    children = [child for _, child in entries]
    return Node(keys, children, structure.unflatten)


def _plain_key(entry: Any) -> Any:
    """The key, attribute name or index inside one of the objects in which torch and JAX spell a path."""
    for field in ("key", "name", "idx"):
        if hasattr(entry, field):
            return getattr(entry, field)
    return entry


def _mapping_node(mapping: Mapping[Any, Any]) -> Node:
    keys = list(mapping)
    children = list(mapping.values())

    def build(new_children: list[Any]) -> Any:
        if type(mapping) is dict:
            return dict(zip(keys, new_children))
        if type(mapping) is MappingProxyType:
            return MappingProxyType(dict(zip(keys, new_children)))

        # A shallow copy could share an inner dict with the live mapping, and then overwrite its entries. With this
        # memo, deepcopy puts each new child in the place of the old one, and copies no leaf.
        memo = dict(zip(map(id, children), new_children))
        result = copy.deepcopy(mapping, memo)
        if getattr(mapping, "__dict__", None) is mapping:  # It is a dict that doubles as its own attributes.
            result.__dict__ = result  # type: ignore[assignment]
        if isinstance(result, MutableMapping):
            # The memo has one entry for a child that stood under two keys, and a class may copy in its own way.
            for key, child in zip(keys, new_children):
                if result[key] is not child:
                    result[key] = child
        return result

    return Node(keys, children, build)


def record_node(record: Any) -> Node:
    """Open a dataclass or a `SimpleNamespace`: the fields that are set, and then any other attributes."""
    fields = []
    if dataclasses.is_dataclass(record):
        fields = [field.name for field in dataclasses.fields(record)]
    attributes = getattr(record, "__dict__", ())
    keys = [key for key in dict.fromkeys([*fields, *attributes]) if hasattr(record, key)]

    def build(new_children: list[Any]) -> Any:
        result = copy.copy(record)
        for key, child in zip(keys, new_children):
            object.__setattr__(result, key, child)  # This works on a frozen dataclass too.
        return result

    return Node(keys, [getattr(record, key) for key in keys], build)
