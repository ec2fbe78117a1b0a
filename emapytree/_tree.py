"""Any tree to `{path: leaf}`, and back."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from . import _arrays, _nodes, _reach
from ._errors import name

MAX_DEPTH = 100
_SCALARS = (type(None), bool, int, float, complex, str, bytes)
_MODULE_DICTS = ("_parameters", "_buffers", "_modules")
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")

# Iterators met inside a tree, by id, with their items. The owner of the tree keeps this between walks.
Listed = dict[int, tuple[Any, Any]]


class Untracked:
    """Marks what a walk skips: an average that sits inside the tree it follows."""


def listed(tree: Any, path: str = "") -> Any:
    """An iterator as a list, or as a dict if it yields names, like `named_parameters()`."""
    if not isinstance(tree, Iterator):
        return tree
    items = []
    for item in tree:
        if isinstance(item, _SCALARS):  # Stops an endless counter at its first item.
            raise TypeError(f"{name(path)} is an iterator that yields {item!r}. Take it out of the tree.")
        items.append(item)
    if items and all(type(item) is tuple and len(item) == 2 and type(item[0]) is str for item in items):
        return dict(items) if len(dict(items)) == len(items) else items
    return items


def wrapped_child(module: nn.Module) -> str | None:
    """The name under which torch.compile, DDP or activation checkpointing keeps the real module."""
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return "module"
    children = vars(module)["_modules"]
    return next((key for key in _WRAPPED if key in children), None)


def unwrapped(key: str) -> str:
    """A `state_dict()` key less the segments that torch.compile and activation checkpointing add."""
    return ".".join(part for part in key.split(".") if part not in _WRAPPED)


def is_fsdp2(module: nn.Module) -> bool:
    return hasattr(type(module), "reshard") and hasattr(type(module), "_get_fsdp_state")


class Walk:
    """A tree's leaves by path, and a record of its containers from which a change can be seen cheaply.

    Besides arrays, `leaves` has any unknown object that hides some, so that it is refused or given a rule.
    """

    def __init__(self, tree: Any, iterators: Listed | None = None) -> None:
        self.tree = tree
        self.iterators: Listed = {} if iterators is None else iterators
        self.leaves: dict[str, Any] = {}
        self.modules: list[tuple[str, nn.Module]] = []
        self.dicts: list[dict[Any, Any]] = []
        self.sequences: list[Any] = []
        self.nodes: list[tuple[Any, _nodes.Node]] = []
        self.watchable = True
        self._visit(tree, "", set())

    def _visit(self, value: Any, prefix: str, ancestors: set[int]) -> None:
        if isinstance(value, Tensor):
            return self._add(prefix[:-1], value)
        if type(value) in _SCALARS or isinstance(value, Untracked):
            return None
        if _arrays.is_array(value):
            return self._add(prefix[:-1], value)
        if id(value) in ancestors:
            raise ValueError(f"{name(prefix[:-1])} contains itself. Break the cycle: a tree cannot have one.")
        children = self._children(value, prefix)
        if children is None:
            if _reach.find(value, _is_weight, through_functions=False) is not None:
                self._add(prefix[:-1], value)
            return None
        if len(ancestors) == MAX_DEPTH:
            raise ValueError(f"{prefix[:60]!r}... is nested over {MAX_DEPTH} levels deep. Flatten the tree.")
        ancestors.add(id(value))
        for key, child in children:
            self._visit(child, prefix + key, ancestors)
        ancestors.remove(id(value))

    def _add(self, path: str, leaf: Any) -> None:
        if path in self.leaves:
            raise ValueError(f"Two leaves have the path {path!r}. Rename a key so that they differ as text.")
        self.leaves[path] = leaf

    def _children(self, value: Any, prefix: str) -> list[tuple[str, Any]] | None:
        if isinstance(value, nn.Module):
            return self._module_children(value, prefix)
        node = self._expand(value, prefix)
        if node is None:
            return None
        if type(value) in (dict, OrderedDict):
            self.dicts.append(value)
        elif type(value) is list:
            self.sequences.append(value)
        elif not isinstance(value, tuple | Iterator):
            self.nodes.append((value, node))
        return [(f"{key}.", child) for key, child in zip(node.keys, node.children)]

    def _expand(self, value: Any, prefix: str) -> _nodes.Node | None:
        if isinstance(value, Iterator) and not hasattr(value, "read"):
            if id(value) not in self.iterators:
                self.iterators[id(value)] = value, listed(value, prefix[:-1])
            value = self.iterators[id(value)][1]
        return _nodes.expand(value)

    def _module_children(self, module: Any, prefix: str) -> list[tuple[str, Any]]:
        if is_fsdp2(module):
            module.reshard()  # After a forward with no backward, the root's parameters are still gathered.
        self.modules.append((prefix, module))
        state = vars(module)
        parameters, buffers, modules = tables = [state[key] for key in _MODULE_DICTS]
        if isinstance(module, torch.jit.ScriptModule):
            self.watchable = False  # Its tables are C++ objects.
        else:
            self.dicts += tables
        skipped = state["_non_persistent_buffers_set"]
        if skipped:
            self.sequences.append(skipped)
        inner = wrapped_child(module) if len(modules) else None
        children = [(f"{key}.", value) for key, value in parameters.items()]
        children += [(f"{key}.", value) for key, value in buffers.items() if key not in skipped]
        children += [("" if key == inner else f"{key}.", value) for key, value in modules.items()]
        if "_packed_params" in state:  # Quantized layers keep their weights in an opaque object.
            children.append(("_packed_params.", state["_packed_params"]))
        return children

    def entries(self) -> tuple[list[dict[Any, Any]], list[Any], list[Any]]:
        """Every `container[key]` that led to the leaves, as three parallel lists with the values."""
        containers = [vars(module) for _, module in self.modules for _ in _MODULE_DICTS]
        keys: list[Any] = [*_MODULE_DICTS] * len(self.modules)
        for container in self.dicts:
            containers += [container] * len(container)
            keys += container
        return containers, keys, list(map(dict.get, containers, keys))

    def rebuild(self, leaves: Mapping[str, Any], replace_module: Callable[[str, nn.Module], Any] | None = None) -> Any:
        """A tree like this one with other leaves. What is not a leaf or a container is carried over."""

        def build(value: Any, prefix: str) -> Any:
            if isinstance(value, Untracked):
                return None
            if prefix[:-1] in leaves and self.leaves[prefix[:-1]] is value:
                return leaves[prefix[:-1]]
            if isinstance(value, nn.Module):
                return replace_module(prefix, value) if replace_module else value
            node = None if type(value) in _SCALARS else self._expand(value, prefix)
            if node is None:
                return value
            return node.build([build(child, f"{prefix}{key}.") for key, child in zip(node.keys, node.children)])

        return build(self.tree, "")


def _is_weight(value: Any) -> bool:
    return isinstance(value, torch.ScriptObject) or (_arrays.is_array(value) and not isinstance(value, np.generic))
