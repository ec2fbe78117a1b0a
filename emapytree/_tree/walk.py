"""Any tree to `{path: leaf}`, and back.

A leaf's path is the keys that lead to it, joined by dots, as in a module's `state_dict()`. While it descends, the walk
carries a prefix, which is the path so far with a final dot: "" at the root, then "encoder.", then "encoder.weight.".
"""

import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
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
MAX_ITERATOR_ITEMS = 1_000_000
# Values of these types are neither leaves nor containers. They are carried along as they are.
SCALARS = (type(None), bool, int, float, complex, str, bytes)
# The wrapper of Lightning's Fabric has the model a second time under this name.
_FABRIC_ORIGINAL = "_original_module"

# An iterator can be read only once, so the owner of a tree keeps its items between walks: by the iterator's id, the
# iterator itself and what `materialize` made of it.
Iterators = dict[int, tuple[Any, Any]]
# What a container holds, each with what it adds to the prefix.
_Children = list[tuple[str, Any]]


class SkippedByWalk:
    """Marks an average that sits inside the tree it follows."""


class Walk:
    """A tree's leaves by path, and a record of its containers from which a change can be seen cheaply.

    It describes the tree as it was when walked, and walking changes nothing in the tree.

    Attributes:
        leaves: Every array, by path. An unknown object that hides arrays counts as a leaf too, so that it is refused
            or given a rule.
        non_persistent: The buffers that a module needs but does not save, by path. They are not among `leaves`.
        scalars: The Python numbers, strings and the like in the containers, by path. They are no `leaves` either.
        modules: Every module with the prefix of its paths, parents first.
        roots: The modules that are not inside another module.
        sharded_modules: The modules whose parameters are sharded over several ranks.
        dicts: The plain dicts, and each module's tables of parameters, buffers and children.
        sequences: The lists, and the sets of non-persistent names, each with a copy of its items.
        nodes: Every other container that can be changed, with what it held.
        watchable: Whether every change to the tree's structure would show in those three records.
    """

    def __init__(self, tree: Any, iterators: Iterators | None = None) -> None:
        self.tree = tree
        self.iterators: Iterators = {} if iterators is None else iterators
        self._met_iterators: set[int] = set()
        self.leaves: dict[str, Any] = {}
        self.non_persistent: dict[str, Tensor] = {}
        self.scalars: dict[str, Any] = {}
        self.modules: list[tuple[str, nn.Module]] = []
        self.roots: list[nn.Module] = []
        self.sharded_modules: list[sharding.ShardedModule] = []
        self.dicts: list[dict[Any, Any]] = []
        self.sequences: list[tuple[Any, list[Any]]] = []
        self.nodes: list[tuple[Any, containers.Node]] = []
        self.watchable = True
        # A sharded model may show a gathered or emptied tensor. By that tensor's id, the shard that is its leaf.
        self._shards = sharding.shards_of_gathered()
        self._visit(tree, "", ancestors=set(), in_module=False)

    # From the tree to its leaves.

    def _visit(self, value: Any, prefix: str, ancestors: set[int], in_module: bool) -> None:
        """Record a value and all that it holds. `ancestors` has the ids of the containers that led to it."""
        path = prefix[:-1]
        if isinstance(value, Tensor):
            leaf = self._shards.get(id(value), value)
            if leaf is not None:  # FSDP1's flat parameter is no leaf, since each of its parts is one.
                self._add_leaf(path, leaf)
            return
        if type(value) in SCALARS or isinstance(value, SkippedByWalk):
            if not in_module:  # An average counts as the None that `rebuild` puts in its place.
                self.scalars[path] = value if type(value) in SCALARS else None
            return
        if is_array(value):
            self._add_leaf(path, value)
            return
        if id(value) in ancestors:
            raise ValueError(f"{name(path)} contains itself. Break the cycle: a tree cannot have one.")

        if isinstance(value, nn.Module):
            if not in_module:
                self.roots.append(value)
            in_module = True
            self._record_module(value, prefix)
            children = self._module_children(value)
        elif node := self._expand(value, path):
            self._record_container(value, node)
            children = [(f"{key}.", child) for key, child in zip(node.keys, node.children)]
        else:
            if _hides_weights(value):
                self._add_leaf(path, value)
            return

        if len(ancestors) == MAX_DEPTH:
            raise ValueError(f"{prefix[:60]!r}... is nested over {MAX_DEPTH} levels deep. Flatten the tree.")
        ancestors.add(id(value))
        for segment, child in children:
            self._visit(child, prefix + segment, ancestors, in_module)
        ancestors.remove(id(value))

    def _add_leaf(self, path: str, leaf: Any) -> None:
        if path in self.leaves:
            raise ValueError(f"Two leaves have the path {path!r}. Rename a key so that they differ as text.")
        self.leaves[path] = leaf

    def _expand(self, value: Any, path: str) -> containers.Node | None:
        """Open a container, or give None if this is not one. An iterator counts as the list or dict of its items."""
        # An open file is an iterator too, but it holds no leaves and must not be read.
        if isinstance(value, Iterator) and not hasattr(value, "read"):
            if id(value) not in self.iterators:
                self.iterators[id(value)] = (value, materialize(value, path))
            self._met_iterators.add(id(value))
            _, items = self.iterators[id(value)]
            return containers.expand(items)
        return containers.expand(value)

    def _record_container(self, container: Any, node: containers.Node) -> None:
        if type(container) in (dict, OrderedDict):
            self.dicts.append(container)
        elif type(container) is list:
            self.sequences.append((container, list(container)))
        elif not isinstance(container, tuple | Iterator):  # A tuple, or an iterator that was read, cannot change.
            self.nodes.append((container, node))

    def _record_module(self, module: nn.Module, prefix: str) -> None:
        self.modules.append((prefix, module))
        for sharded in sharding.gathering([module]):
            self.sharded_modules.append(sharded)
            for shown_id, shard in sharded.shards(f"The module at {name(prefix[:-1])}").items():
                # The first shard that is found for a tied parameter serves all its paths, which keeps them tied.
                self._shards.setdefault(shown_id, shard)

        parameters, buffers, submodules = torch_private.module_tables(module)
        if isinstance(module, torch.jit.ScriptModule):
            self.watchable = False  # Its tables are C++ objects, and not dicts.
        else:
            self.dicts += [parameters, buffers, submodules]

        if unsaved := torch_private.non_persistent_names(module):
            self.sequences.append((unsaved, list(unsaved)))
            for key, buffer in buffers.items():
                if key in unsaved and buffer is not None:
                    self.non_persistent[prefix + key] = buffer

    def _module_children(self, module: nn.Module) -> _Children:
        """A module's parameters, saved buffers and submodules, in the order of its `state_dict()`."""
        parameters, buffers, submodules = torch_private.module_tables(module)
        children = [(f"{key}.", parameter) for key, parameter in parameters.items()]
        for key, tensor in sharding.marks.tensor_attributes(module).items():
            if id(tensor) in self._shards or sharding.hidden_by(tensor):
                children.append((f"{key}.", tensor))

        unsaved = torch_private.non_persistent_names(module)
        for key, buffer in buffers.items():
            if key not in unsaved:
                children.append((f"{key}.", buffer))

        if len(submodules):
            children += _submodule_children(module, submodules)
        if PACKED_PARAMETERS in vars(module):
            children.append((f"{PACKED_PARAMETERS}.", getattr(module, PACKED_PARAMETERS)))
        return children

    # What is done with a finished walk.

    @property
    def numbers(self) -> set[str]:
        """The paths of the scalars that may become arrays."""
        return {path for path, value in self.scalars.items() if isinstance(value, int | float)}

    def gathering(self) -> list[sharding.ShardedModule]:
        """The modules, inside the tree or around it, whose gathered copies a write to the leaves must drop."""
        return self.sharded_modules + sharding.gathering_outside(self.leaves.values(), self.sharded_modules)

    @cached_property
    def entries(self) -> tuple[list[dict[Any, Any]], list[Any], list[Any]]:
        """Every `dict[key]` that led to the leaves, as parallel lists of dicts, keys and values.

        The values are those of the first time that this is asked for.
        """
        dicts: list[dict[Any, Any]] = []
        keys: list[Any] = []
        # A module's table can be replaced as a whole, so its place among the module's attributes is an entry too.
        for _, module in self.modules:
            dicts += [vars(module)] * len(MODULE_TABLES)
            keys += MODULE_TABLES
        for container in self.dicts:
            dicts += [container] * len(container)
            keys += container.keys()
        values = list(map(dict.get, dicts, keys))
        return dicts, keys, values

    def put_back(self, ids: set[int]) -> None:
        """Return the leaves with these ids to the dicts and lists in which something has replaced them.

        An entry that was removed is not brought back.
        """
        for container, key, leaf in zip(*self.entries):
            if id(leaf) in ids and container.get(key) is not None:
                container[key] = leaf
        for sequence, items in self.sequences:
            for index, leaf in enumerate(items[: len(sequence)]):
                if id(leaf) in ids:
                    sequence[index] = leaf

    def forget_other_iterators(self) -> None:
        """Drop the items of the iterators that earlier trees had, once this tree has taken their place."""
        for key in self.iterators.keys() - self._met_iterators:
            del self.iterators[key]

    def again(self) -> "Walk":
        """A walk of the same tree as it is now."""
        return Walk(self.tree, self.iterators)

    def rebuild(
        self,
        leaves: Mapping[str, Any],
        replace_module: Callable[[str, nn.Module], Any] | None = None,
        finish: Callable[[Any, Any], Any] | None = None,
        earlier: Any = None,
    ) -> Any:
        """A tree like this one with other leaves. What is not a leaf or a container is carried over.

        Args:
            leaves: The new leaves, by path.
            replace_module: Gives what takes the place of an outermost module, from its prefix and the module.
                Modules are not rebuilt, so without it they are carried over.
            finish: Gives what takes the place of each new container, from that container and from what `earlier`
                has in the same place.
            earlier: A tree that was rebuilt before.
        """
        return _Rebuilder(self, leaves, replace_module, finish).build(self.tree, "", earlier)


@dataclass
class _Rebuilder:
    """The arguments of one call of `Walk.rebuild`, which stay the same on the way down the tree."""

    walk: Walk
    leaves: Mapping[str, Any]
    replace_module: Callable[[str, nn.Module], Any] | None
    finish: Callable[[Any, Any], Any] | None

    def build(self, value: Any, prefix: str, earlier: Any) -> Any:
        path = prefix[:-1]
        if isinstance(value, SkippedByWalk):
            return None
        # A container can have the same path as a leaf, as `{"a": {"b": {}}, "a.b": leaf}` does.
        if path in self.leaves and self.walk.leaves.get(path) is value:
            return self.leaves[path]
        if isinstance(value, nn.Module):
            return self.replace_module(prefix, value) if self.replace_module else value
        if type(value) in SCALARS:
            return value
        node = self.walk._expand(value, path)
        if node is None:
            return value

        earlier_children = _children_by_key(earlier)
        children = []
        for key, child in zip(node.keys, node.children):
            children.append(self.build(child, f"{prefix}{key}.", earlier_children.get(key)))
        container = node.build(children)
        return self.finish(container, earlier) if self.finish else container


def _children_by_key(value: Any) -> dict[Any, Any]:
    if value is not None and (node := containers.expand(value)):
        return dict(zip(node.keys, node.children))
    return {}


def _hides_weights(unknown: Any) -> bool:
    """Whether an object that is no container refers to an array, or to the packed weights of a quantized layer."""

    def is_weight(value: Any) -> bool:
        if isinstance(value, torch.ScriptObject):
            return True
        return is_array(value) and not isinstance(value, np.generic)

    return references.find(unknown, is_weight) is not None


# Wrappers add nothing to a path, so that a model keeps its averages when it is compiled or distributed.


def wrapped_child(module: nn.Module) -> str | None:
    """The name under which a wrapper, such as torch.compile's, DDP or FSDP1, keeps the real module."""
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel) or _is_deepspeed_engine(module):
        return "module"
    _, _, submodules = torch_private.module_tables(module)
    for key in WRAPPED_CHILDREN:
        if key in submodules:
            return key
    return None


def _is_deepspeed_engine(module: nn.Module) -> bool:
    engine_class = getattr(sys.modules.get("deepspeed.runtime.engine"), "DeepSpeedEngine", None)
    return engine_class is not None and isinstance(module, engine_class)


def _submodule_children(module: nn.Module, submodules: Mapping[str, Any]) -> _Children:
    wrapped = wrapped_child(module)
    children = []
    for key, submodule in submodules.items():
        is_fabrics_duplicate = wrapped is not None and key == _FABRIC_ORIGINAL
        if key == wrapped:
            children.append(("", submodule))
        elif not is_fabrics_duplicate:
            children.append((f"{key}.", submodule))
    return children


def owner_prefix(path: str) -> str:
    """The prefix of the module that holds a leaf: "encoder.0." for "encoder.0.weight", and "" for "weight"."""
    return path[: path.rfind(".") + 1]


def path_of_key(key: str) -> str:
    """A `state_dict()` key less the segments that wrappers such as torch.compile's add.

    Args:
        key: A key such as "_orig_mod.head.weight".
    """
    return ".".join(part for part in key.split(".") if part not in WRAPPED_CHILDREN)


# Iterators, such as `model.parameters()`.


def materialize(tree: Any, path: str = "") -> Any:
    """An iterator as a list, or as a dict if it yields names, like `named_parameters()`. Other trees as they are."""
    if not isinstance(tree, Iterator):
        return tree
    items = []
    for item in islice(tree, MAX_ITERATOR_ITEMS + 1):
        if isinstance(item, SCALARS):  # This stops an endless counter at its first item.
            raise TypeError(f"{name(path)} is an iterator that yields {item!r}. Take it out of the tree.")
        items.append(item)
    if len(items) > MAX_ITERATOR_ITEMS:
        raise ValueError(
            f"{name(path)} is an iterator that yields over {MAX_ITERATOR_ITEMS:,} items, and may never end. Take it "
            f"out of the tree, or pass a list."
        )
    if items and all(map(_is_named_item, items)):
        by_name = dict(items)
        if len(by_name) == len(items):  # With a repeated name, a dict would lose an item.
            return by_name
    return items


def _is_named_item(item: Any) -> bool:
    return type(item) is tuple and len(item) == 2 and type(item[0]) is str
