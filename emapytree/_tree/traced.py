"""A walk that torch.compile can follow: trees of tensors in Python's own containers, and in those that torch knows."""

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
        self.tree, self.obstacle = tree, ""
        self.leaves: dict[str, Any] = {}
        self._visit(tree, "")

    def _visit(self, value: Any, prefix: str) -> None:
        if isinstance(value, Tensor):
            if prefix[:-1] in self.leaves:
                self.obstacle = f"Two leaves have the path {name(prefix[:-1])}. Rename a key."
            self.leaves[prefix[:-1]] = value
        elif node := _expand(value):
            for key, child in zip(node.keys, node.children):
                self._visit(child, f"{prefix}{key}.")
        elif type(value) not in SCALARS:
            self.obstacle = (
                f"{name(prefix[:-1])} is a {type(value).__name__}, which cannot be walked in a graph. Use tensors in "
                f"dicts, lists, tuples, named tuples and dataclasses."
            )

    def rebuild(self, leaves: Mapping[str, Any]) -> Any:
        return _rebuilt(self.tree, "", leaves)


def _rebuilt(value: Any, prefix: str, leaves: Mapping[str, Any]) -> Any:
    if isinstance(value, Tensor):
        return leaves[prefix[:-1]]
    node = _expand(value)
    if node is None:
        return value
    return node.build([_rebuilt(child, f"{prefix}{key}.", leaves) for key, child in zip(node.keys, node.children)])


def _expand(value: Any) -> containers.Node | None:
    kind: Any = type(value)
    if kind in (dict, OrderedDict):
        return containers.Node(list(value), list(value.values()), lambda new: kind(zip(list(value), new)))
    if kind in (list, tuple):
        return containers.Node(range(len(value)), value, kind)
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        return containers.Node(kind._fields, list(value), lambda new: kind(*new))
    if kind in PYTREE_NODES:
        return containers.torch_node(value)
    return containers.record(value) if dataclasses.is_dataclass(kind) else None
