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
    """None for anything that is not a container. Modules are the walk's own business."""
    if not optree.tree_is_leaf(value, namespace=NAMESPACE):
        # optree sorts a dict's keys, but users expect their own order back.
        builtin_dict = isinstance(value, dict) and type(value).__module__ in ("builtins", "collections")
        return _mapping(value) if builtin_dict else _optree(value)
    if type(value) in PYTREE_NODES:
        return torch_node(value)
    if "jax" in sys.modules and (node := _jax(value)):
        return node
    if isinstance(value, Mapping):
        return _mapping(value)
    if isinstance(value, SimpleNamespace) or (dataclasses.is_dataclass(value) and not isinstance(value, type)):
        return record(value)
    if isinstance(value, ValuesView):
        return sequence(list(value))
    return None


def sequence(items: list[Any]) -> Node:
    return Node(range(len(items)), items, list)


def _optree(value: Any) -> Node:
    children, metadata, keys, build = optree.tree_flatten_one_level(value, namespace=NAMESPACE)[:4]
    if optree.is_namedtuple(value):
        keys = value._fields
    return Node(keys, children, lambda new: build(metadata, new))


def torch_node(value: Any) -> Node:
    kind = PYTREE_NODES[type(value)]
    children, context = kind.flatten_fn(value)
    keys: Sequence[Any] = range(len(children))
    if kind.flatten_with_keys_fn is not None:
        keys = [_key(entry) for entry, _ in kind.flatten_with_keys_fn(value)[0]]
    elif isinstance(value, Mapping) and len(value) == len(children):
        by_child = {id(child): key for key, child in value.items()}
        keys = [by_child.pop(id(child), index) for index, child in enumerate(children)]
    return Node(keys, children, lambda new: kind.unflatten_fn(new, context))


def _jax(value: Any) -> Node | None:
    util = sys.modules["jax"].tree_util
    if hasattr(util, "is_tree_node") and not util.is_tree_node(type(value)):
        return None  # Opening an iterable that is no node would draw a warning.
    calls = iter([False])  # Only the first thing asked about, the value itself, is opened.
    entries, structure = util.tree_flatten_with_path(value, is_leaf=lambda _: next(calls, True))
    if structure.node_data() is None:
        return None
    return Node([_key(path[0]) for path, _ in entries], [child for _, child in entries], structure.unflatten)


def _key(entry: Any) -> Any:
    return next((getattr(entry, field) for field in ("key", "name", "idx") if hasattr(entry, field)), entry)


def _mapping(value: Mapping[Any, Any]) -> Node:
    keys, children = list(value), list(value.values())

    def build(new: list[Any]) -> Any:
        if type(value) in (dict, MappingProxyType):
            return type(value)(dict(zip(keys, new)))  # type: ignore[call-arg]
        # A shallow copy could share an inner dict with the live mapping, and then overwrite its entries.
        result = copy.deepcopy(value, dict(zip(map(id, children), new)))
        if getattr(value, "__dict__", None) is value:  # A dict that doubles as its own attributes.
            result.__dict__ = result  # type: ignore[assignment]
        if isinstance(result, MutableMapping):
            for key, child in zip(keys, new):
                if result[key] is not child:
                    result[key] = child
        return result

    return Node(keys, children, build)


def record(value: Any) -> Node:
    fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    keys = [key for key in dict.fromkeys([*fields, *getattr(value, "__dict__", ())]) if hasattr(value, key)]

    def build(new: list[Any]) -> Any:
        result = copy.copy(value)
        for key, child in zip(keys, new):
            object.__setattr__(result, key, child)
        return result

    return Node(keys, [getattr(value, key) for key in keys], build)
