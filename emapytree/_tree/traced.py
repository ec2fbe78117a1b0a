"""A walk that torch.compile can follow: trees of tensors in Python's own containers, and in those that torch knows.

`Walk` calls into optree's C++ code and the garbage collector, and either would break a graph.
"""

import dataclasses
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from .._base.errors import name
from .._base.torch_private import PYTREE_NODES
from . import containers
from .walk import SCALARS


class TracedWalk:
    """Gives the paths that `Walk` does, unless it has an `obstacle`, which says what only `Walk` can open."""

    def __init__(self, tree: Any) -> None:
        self.tree = tree
        self.obstacle = ""
        self.leaves: dict[str, Any] = {}
        self._visit(tree, "")

    def _visit(self, value: Any, prefix: str) -> None:
        path = prefix[:-1]
        if isinstance(value, Tensor):
            if path in self.leaves:
                self.obstacle = f"Two leaves have the path {name(path)}. Rename a key."
            self.leaves[path] = value
        elif node := _expand(value):
            for key, child in zip(node.keys, node.children):
                self._visit(child, f"{prefix}{key}.")
        elif type(value) not in SCALARS:
            self.obstacle = (
                f"{name(path)} is a {type(value).__name__}, which cannot be walked in a graph. Use tensors in "
                f"dicts, lists, tuples, named tuples and dataclasses."
            )

    def rebuild(self, leaves: Mapping[str, Any]) -> Any:
        """A tree like this one, with these leaves by path."""
        return _rebuild(self.tree, "", leaves)


def _rebuild(value: Any, prefix: str, leaves: Mapping[str, Any]) -> Any:
    if isinstance(value, Tensor):
        return leaves[prefix[:-1]]
    node = _expand(value)
    if node is None:
        return value
    children = [_rebuild(child, f"{prefix}{key}.", leaves) for key, child in zip(node.keys, node.children)]
    return node.build(children)


def _expand(value: Any) -> containers.Node | None:
    """`containers.expand`, for the containers that can be opened inside a graph."""
    kind: Any = type(value)
    if kind in (dict, OrderedDict):
        keys = list(value)
        return containers.Node(keys, list(value.values()), lambda children: kind(zip(keys, children)))
    if kind in (list, tuple):
        return containers.Node(range(len(value)), value, kind)
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        return containers.Node(kind._fields, list(value), lambda children: kind(*children))
    if kind in PYTREE_NODES:
        return containers.torch_node(value)
    if dataclasses.is_dataclass(kind):
        return containers.record_node(value)
    return None
