"""Finishes a deep copy of a model, so that its patched methods and hooks run the copy's weights.

`deepcopy` shares functions. One that holds a part of the model directly, as the `forward` that TRL or diffusers puts in
place does, is rebuilt around the copy's part. Any other stays shared. A replaced method that would then still run the
live model is refused. A hook may only log what it reaches, so one that names the live weights draws a warning.
"""

import contextlib
import dis
import functools
import gc
import io
import logging
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from .._base import torch_private
from .._tree import leaves, references
from .._tree.walk import SkippedByWalk, Walk
from .aliases import Aliases
from .patches import Before

Memo = dict[int, Any]  # As `deepcopy` keeps it: each copy under the id of its original.

# In a notebook, every logger, stream and thread leads to all the user's variables.
_DEAD_ENDS = (*references.DEAD_ENDS, nn.Module, SkippedByWalk, Before, logging.Logger, io.IOBase, threading.Thread)
# The search from a hook looks inside these types alone. Other objects, such as a trainer, lead everywhere.
_TRANSPARENT = (dict, list, tuple, set, CellType, FunctionType, MethodType, functools.partial, weakref.ref)
_STANDARD_LIBRARY = os.path.dirname(os.__file__)


class Redirection:
    """Rebuilds functions around what one deep copy has made. Nothing that the copy does not own is changed."""

    def __init__(self, memo: Memo, aliases: Aliases) -> None:
        self._memo = memo
        self._aliases = aliases

    def finish(self) -> None:
        """Replace the functions in every object that the copy has made."""
        made = [new for key, new in self._memo.items() if key not in (id(self._memo), id(new))]
        for new in made:
            if type(new) is functools.partial:
                new.__setstate__((self.of(new.func), new.args, new.keywords, vars(new)))  # type: ignore[attr-defined]
            elif type(new) is list:
                new[:] = map(self._of_entry, new)
            elif isinstance(new, dict):
                self._fill(new)
            if not isinstance(new, Tensor | type) and type(new).__dictoffset__:
                self._fill(vars(new))

    def _fill(self, table: dict[Any, Any]) -> None:
        for key, value in list(table.items()):
            if (new := self._of_entry(value)) is not value:
                table[key] = new

    def _of_entry(self, value: Any) -> Any:
        is_shared_by_deepcopy = type(value) in (FunctionType, MethodType, weakref.ref)
        return self.of(value) if is_shared_by_deepcopy else value

    def of(self, value: Any) -> Any:
        """What the copy must hold in place of this value, which is usually the value itself."""
        kind = type(value)
        if self._memo.get(id(value)) is not None:
            return self._memo[id(value)]
        if kind is FunctionType:
            return self._of_function(value)
        if kind is MethodType:
            return self._rebuilt(value, MethodType, [value.__func__, value.__self__], {})
        if kind is functools.partial:
            return self._rebuilt(value, functools.partial, [value.func, *value.args], value.keywords)
        if kind is weakref.ref and self._memo.get(id(value())) is not None:
            return weakref.ref(self._memo[id(value())])
        if self._aliases.is_alias(value) and (view := self._aliases.same_view(value)) is not None:
            return view
        return value

    def _rebuilt(self, value: Any, build: Any, parts: list[Any], named_parts: dict[str, Any]) -> Any:
        new_parts = list(map(self.of, parts))
        new_named_parts = {key: self.of(part) for key, part in named_parts.items()}
        if _same_objects([*new_parts, *new_named_parts.values()], [*parts, *named_parts.values()]):
            return value
        return build(*new_parts, **new_named_parts)

    def _of_function(self, function: FunctionType) -> FunctionType:
        self._memo[id(function)] = function  # It may call itself.
        old_cells = function.__closure__ or ()
        old_defaults = function.__defaults__ or ()
        old_keywords = function.__kwdefaults__ or {}
        cells = tuple(map(self._of_cell, old_cells))
        defaults = tuple(map(self.of, old_defaults))
        keywords = {key: self.of(value) for key, value in old_keywords.items()}
        if _same_objects([*cells, *defaults, *keywords.values()], [*old_cells, *old_defaults, *old_keywords.values()]):
            return function

        # A function that calls itself finds itself in a cell, and the new one must find the new one.
        own_cells = {index: CellType() for index, cell in enumerate(cells) if _content(cell) is function}
        cells = tuple(own_cells.get(index, cell) for index, cell in enumerate(cells))
        new = FunctionType(function.__code__, function.__globals__, None, defaults, cells)
        for cell in own_cells.values():
            cell.cell_contents = new
        functools.update_wrapper(new, function)
        new.__kwdefaults__ = keywords
        new.__dict__ = {key: self.of(value) for key, value in vars(function).items()}
        self._memo[id(function)] = new
        return new

    def _of_cell(self, cell: CellType) -> CellType:
        content = _content(cell)
        new = self.of(content)
        return cell if new is content else CellType(new)


def _content(cell: CellType) -> Any:
    """None for an empty cell."""
    return next(iter(gc.get_referents(cell)), None)


def _same_objects(these: list[Any], those: list[Any]) -> bool:
    return all(this is that for this, that in zip(these, those))


# Finding what still runs the live model. Each search gives the name of the attribute, or "".


def method_that_reaches(copies: Iterable[nn.Module], live: Walk) -> str:
    """A replaced method of these models that leads, by whatever way, to weights that only the live tree has."""
    modules = [module for root in copies for module in root.modules()]
    own = set(map(id, modules))

    def parts(value: Any) -> list[Any]:
        # Another module, such as a LightningModule around the model, may lead there too.
        is_other_module = issubclass(type(value), nn.Module) and id(value) not in own
        return gc.get_referents(value) if is_other_module else _parts(value)

    methods = (entry for entry in _attributes(modules) if callable(entry[2]) and is_method_name(*entry[:2]))
    return _first_that_reaches(methods, parts, _is_live(modules, live))


def function_that_names(copies: Iterable[nn.Module], live: Walk) -> str:
    """A hook or another function of these models that has such weights in a variable or a plain container."""
    modules = [module for root in copies for module in root.modules()]

    def parts(value: Any) -> list[Any]:
        return _parts(value) if issubclass(type(value), _TRANSPARENT) else []

    return _first_that_reaches(_attributes(modules), parts, _is_live(modules, live))


def is_method_name(module: nn.Module, key: str) -> bool:
    return callable(getattr(type(module), key, None))


def _attributes(modules: list[nn.Module]) -> Iterator[tuple[nn.Module, str, Any]]:
    return ((module, key, value) for module in modules for key, value in vars(module).items())


def _first_that_reaches(
    attributes: Iterable[tuple[nn.Module, str, Any]], parts: Callable[[Any], list[Any]], wanted: Callable[[Any], bool]
) -> str:
    searched: dict[int, Any] = {}  # Many modules hold the same objects. It keeps them alive, so no id is used twice.

    def new_parts(value: Any) -> list[Any]:
        is_new = id(value) not in searched
        searched[id(value)] = value
        return parts(value) if is_new else []

    for module, key, start in attributes:
        if any(wanted(value) for value, _ in references.reachable([start], new_parts)):
            return f"{type(module).__name__}.{key}"
    return ""


def _is_live(own_modules: list[nn.Module], live: Walk) -> Callable[[Any], bool]:
    """Tells whether an object is a module with weights, or a tensor, that the live tree has and a copy does not."""
    own_tensors = [tensor for module in own_modules for tensor in (*module.parameters(False), *module.buffers(False))]
    storages = _storage_ids(live.leaves.values()) - _storage_ids(own_tensors)
    modules = {id(module) for _, module in live.modules if next(module.parameters(), None) is not None}
    modules.difference_update(map(id, own_modules))
    return lambda value: id(value) in modules or not storages.isdisjoint(_storage_ids([value]))


def _storage_ids(values: Iterable[Any]) -> set[int]:
    return {torch_private.storage_id(value) for value in values if leaves.is_inspectable(value)}


def _parts(value: Any) -> list[Any]:
    """What an object refers to. For a function that includes the globals which it reads."""
    kind = type(value)
    if issubclass(kind, _DEAD_ENDS):
        return []
    if kind is FunctionType:
        return [value.__closure__, value.__defaults__, value.__kwdefaults__, *_globals_read_by(value)]
    if kind is weakref.ref:
        return [value()]
    if kind in weakref.ProxyTypes:
        with contextlib.suppress(ReferenceError, AttributeError):
            return [value.__repr__.__self__]  # A proxy has no other way to its object.
    return [part for part in gc.get_referents(value) if gc.is_tracked(part)]  # The rest cannot hold a module.


def _globals_read_by(function: FunctionType) -> list[Any]:
    """A script keeps its model, trainer and helpers in globals. A library keeps caches there, which are left shut."""
    file = function.__code__.co_filename
    if file.startswith(_STANDARD_LIBRARY) or "site-packages" in file or "dist-packages" in file:
        return []
    return [function.__globals__.get(variable) for variable in _globals_named_in(function.__code__)]


@functools.lru_cache(maxsize=1024)
def _globals_named_in(code: CodeType) -> frozenset[str]:
    variables = {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
    nested = (_globals_named_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return frozenset(variables.union(*nested))
