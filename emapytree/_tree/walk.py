"""Any tree to `{path: leaf}`, and back."""

import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._base import torch_private
from .._base.errors import name
from .._base.torch_private import MODULE_TABLES, PACKED_PARAMETERS, WRAPPED_CHILDREN
from . import containers, references, sharding
from .leaves import is_array

MAX_DEPTH = 100
MAX_ITEMS = 1_000_000  # Of one iterator.
FABRIC_ORIGINAL = "_original_module"  # Fabric's wrapper has the model a second time under this name.
SCALARS = (type(None), bool, int, float, complex, str, bytes)

# Iterators met inside a tree, by id, with their items. The owner of the tree keeps this between walks.
Iterators = dict[int, tuple[Any, Any]]


class SkippedByWalk:
    """Marks an average that sits inside the tree it follows."""


def materialize(tree: Any, path: str = "") -> Any:
    """An iterator as a list, or as a dict if it yields names, like `named_parameters()`. Other trees as they are."""
    if not isinstance(tree, Iterator):
        return tree
    items = []
    for item in islice(tree, MAX_ITEMS + 1):
        if isinstance(item, SCALARS):  # Stops an endless counter at its first item.
            raise TypeError(f"{name(path)} is an iterator that yields {item!r}. Take it out of the tree.")
        items.append(item)
    if len(items) > MAX_ITEMS:
        raise ValueError(
            f"{name(path)} is an iterator that yields over {MAX_ITEMS:,} items, and may never end. Take it out of "
            f"the tree, or pass a list."
        )
    if items and all(type(item) is tuple and len(item) == 2 and type(item[0]) is str for item in items):
        return dict(items) if len(dict(items)) == len(items) else items
    return items


def wrapped_child(module: nn.Module) -> str | None:
    """The name under which a wrapper, such as torch.compile's, DDP or FSDP1, keeps the real module."""
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return "module"
    if isinstance(module, getattr(sys.modules.get("deepspeed.runtime.engine"), "DeepSpeedEngine", ())):
        return "module"
    children = torch_private.module_tables(module)[2]
    return next((key for key in WRAPPED_CHILDREN if key in children), None)


def path_of_key(key: str) -> str:
    """A `state_dict()` key less the segments that wrappers such as torch.compile's add."""
    return ".".join(part for part in key.split(".") if part not in WRAPPED_CHILDREN)


class Walk:
    """A tree's leaves by path, and a record of its containers from which a change can be seen cheaply.

    It describes the tree as it was when walked, and changes nothing in it. Besides arrays, `leaves` has any
    unknown object that hides some, so that it is refused or given a rule.
    """

    def __init__(self, tree: Any, iterators: Iterators | None = None) -> None:
        self.tree = tree
        self.iterators: Iterators = {} if iterators is None else iterators
        self.leaves: dict[str, Any] = {}
        self.non_persistent: dict[str, Tensor] = {}  # Buffers that a model needs, but does not save.
        self.modules: list[tuple[str, nn.Module]] = []  # Each with the prefix of its paths, parents first.
        self.roots: list[nn.Module] = []  # The modules that are not inside another.
        self.dicts: list[dict[Any, Any]] = []
        self.sequences: list[tuple[Any, list[Any]]] = []  # Each with its items.
        self.nodes: list[tuple[Any, containers.Node]] = []
        self.watchable = True
        self.adapters: list[sharding.Adapter] = []
        self._shards = sharding.behind_gathered()  # By the id of what stands for each in the model.
        self._in_module = False
        self._visit(tree, "", set())

    def _visit(self, value: Any, prefix: str, ancestors: set[int]) -> None:
        if isinstance(value, Tensor):
            leaf = self._shards.get(id(value), value)
            return None if leaf is None else self._add(prefix[:-1], leaf)
        if type(value) in SCALARS or isinstance(value, SkippedByWalk):
            return None
        if is_array(value):
            return self._add(prefix[:-1], value)
        if id(value) in ancestors:
            raise ValueError(f"{name(prefix[:-1])} contains itself. Break the cycle: a tree cannot have one.")
        children = self._children(value, prefix)
        if children is None:
            if references.find(value, _is_weight) is not None:
                self._add(prefix[:-1], value)
            return None
        if len(ancestors) == MAX_DEPTH:
            raise ValueError(f"{prefix[:60]!r}... is nested over {MAX_DEPTH} levels deep. Flatten the tree.")
        is_root = isinstance(value, nn.Module) and not self._in_module
        if is_root:
            self.roots.append(value)
            self._in_module = True
        ancestors.add(id(value))
        for key, child in children:
            self._visit(child, prefix + key, ancestors)
        self._in_module &= not is_root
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
            self.sequences.append((value, list(value)))
        elif not isinstance(value, tuple | Iterator):
            self.nodes.append((value, node))
        return [(f"{key}.", child) for key, child in zip(node.keys, node.children)]

    def _expand(self, value: Any, prefix: str) -> containers.Node | None:
        if isinstance(value, Iterator) and not hasattr(value, "read"):
            if id(value) not in self.iterators:
                self.iterators[id(value)] = value, materialize(value, prefix[:-1])
            value = self.iterators[id(value)][1]
        return containers.expand(value)

    def _module_children(self, module: Any, prefix: str) -> list[tuple[str, Any]]:
        for adapter in sharding.gathering([module]):
            self.adapters.append(adapter)
            for shown, shard in adapter.shards(f"The module at {name(prefix[:-1])}").items():
                self._shards.setdefault(shown, shard)  # A tied parameter stays one object.
        self.modules.append((prefix, module))
        parameters, buffers, modules = tables = torch_private.module_tables(module)
        if isinstance(module, torch.jit.ScriptModule):
            self.watchable = False  # Its tables are C++ objects.
        else:
            self.dicts += tables
        if skipped := torch_private.non_persistent_names(module):
            self.sequences.append((skipped, list(skipped)))
            kept = ((key, value) for key, value in buffers.items() if key in skipped and value is not None)
            self.non_persistent.update((prefix + key, value) for key, value in kept)
        inner = wrapped_child(module) if len(modules) else None
        children = [(f"{key}.", value) for key, value in parameters.items()]
        for key, value in torch_private.fsdp1_attributes(module).items():
            if id(value) in self._shards or sharding.hidden_by(value):
                children.append((f"{key}.", value))
        children += [(f"{key}.", value) for key, value in buffers.items() if key not in skipped]
        again = FABRIC_ORIGINAL if inner else None
        children += [("" if key == inner else f"{key}.", value) for key, value in modules.items() if key != again]
        if PACKED_PARAMETERS in vars(module):
            children.append((f"{PACKED_PARAMETERS}.", vars(module)[PACKED_PARAMETERS]))
        return children

    def gathering(self) -> list[sharding.Adapter]:
        """All that may keep gathered copies of the leaves, inside the tree or around it. A write must drop those."""
        return self.adapters + sharding.around(self.leaves.values(), self.adapters)

    @cached_property
    def entries(self) -> tuple[list[dict[Any, Any]], list[Any], list[Any]]:
        """Every `container[key]` that led to the leaves, as three parallel lists with the values as first read."""
        dicts = [vars(module) for _, module in self.modules for _ in MODULE_TABLES]
        keys: list[Any] = [*MODULE_TABLES] * len(self.modules)
        for container in self.dicts:
            dicts += [container] * len(container)
            keys += container
        return dicts, keys, list(map(dict.get, dicts, keys))

    def put_back(self, ids: set[int], instead: Any = None) -> None:
        """Return the leaves with these ids to the dicts and lists in which something has replaced them.

        With `instead`, that object takes their places.
        """
        for container, key, value in zip(*self.entries):
            if id(value) in ids and container.get(key) is not None:
                container[key] = value if instead is None else instead
        for sequence, items in self.sequences:
            for index, item in enumerate(items[: len(sequence)]):
                if id(item) in ids:
                    sequence[index] = item if instead is None else instead

    def rebuild(
        self,
        leaves: Mapping[str, Any],
        replace_module: Callable[[str, nn.Module], Any] | None = None,
        finish: Callable[[Any, Any], Any] | None = None,
        earlier: Any = None,
    ) -> Any:
        """A tree like this one with other leaves. What is not a leaf or a container is carried over.

        Each new container goes through `finish`, together with what the tree `earlier` has in its place.
        """
        return self._build(self.tree, "", earlier, leaves, replace_module, finish)

    def _build(self, value: Any, prefix: str, earlier: Any, *arguments: Any) -> Any:
        leaves, replace_module, finish = arguments
        if isinstance(value, SkippedByWalk):
            return None
        if prefix[:-1] in leaves and self.leaves.get(prefix[:-1]) is value:
            return leaves[prefix[:-1]]
        if isinstance(value, nn.Module):
            return replace_module(prefix, value) if replace_module else value
        node = None if type(value) in SCALARS else self._expand(value, prefix)
        if node is None:
            return value
        old = None if earlier is None else containers.expand(earlier)
        before = dict(zip(old.keys, old.children)) if old else {}
        items = zip(node.keys, node.children)
        built = node.build([self._build(child, f"{prefix}{key}.", before.get(key), *arguments) for key, child in items])
        return finish(built, earlier) if finish else built


def _is_weight(value: Any) -> bool:
    return isinstance(value, torch.ScriptObject) or (is_array(value) and not isinstance(value, np.generic))
