"""Finishes a deep copy of a model, so that its patched methods and hooks run the copy's weights.

`deepcopy` shares functions and weak references. One that holds the live model would have the copy run the raw
weights. So whatever lies on a route from the copy to the live model is copied too, shallowly, and all else that
such a function holds stays shared: a list that it logs to, or the other attributes of a trainer.
"""

import collections
import contextlib
import copy
import dis
import functools
import gc
import io
import logging
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import BuiltinMethodType, CellType, CodeType, FunctionType, GeneratorType, MemberDescriptorType, MethodType
from typing import Any, NoReturn

from torch import Tensor, nn

from .._base import torch_private
from .._tree import references
from .._tree.walk import SkippedByWalk
from . import stand_ins
from .aliases import Aliases

# In a notebook, every logger, stream and thread leads to all the user's variables.
_DEAD_ENDS = (*references.DEAD_ENDS, SkippedByWalk, logging.Logger, io.IOBase, threading.Thread)
_STANDARD_LIBRARY = os.path.dirname(os.__file__)

Memo = dict[int, Any]  # As `deepcopy` keeps it: each copy under the id of its original.


def sharing_process_groups(modules: Iterable[nn.Module]) -> Memo:
    """A memo to start a deep copy of these modules with. A process group cannot be copied, and need not be."""
    attributes = (value for module in modules for value in vars(module).values())
    return {id(group): group for group in torch_private.process_groups(attributes)}


def redirect(copies: list[nn.Module], originals: Iterable[Any], memo: Memo, remedy: str) -> None:
    """Point all that `copies` still hold of the `originals`, a model's modules and tensors, at their copies.

    Args:
        copies: The results of `deepcopy`. They are changed in place, and nothing else is.
        originals: What the copies must not reach. One for which `memo` has no other object is left shared.
        memo: The one that made the copies.
        remedy: Ends the error that is raised, now or on use, for a route that cannot be copied.
    """
    redirect_modules([module for root in copies for module in root.modules()], originals, memo, remedy)


def redirect_modules(modules: list[nn.Module], originals: Iterable[Any], memo: Memo, remedy: str) -> None:
    """Like `redirect`, but given every module of the copies and not only the outermost."""
    redirection = _Redirection(modules, originals, memo, remedy)
    if redirection.find_routes():
        redirection.copy_routes()
        if redirection.find_routes():
            raise RuntimeError(f"A patched method, hook or closure would run the live model in its copy. {remedy}")


def parts(value: Any) -> list[Any]:
    """What an object refers to. For a function that includes the globals which it reads."""
    kind = type(value)
    if issubclass(kind, _DEAD_ENDS):
        return []
    if kind is FunctionType:
        return [*_own_parts(value), *_globals_read_by(value).values()]
    if kind is _WithGlobals:
        return [*_own_parts(value.function), value.replaced]
    if kind is GeneratorType and sys.version_info < (3, 11):
        # There a generator keeps its variables in a frame, and the search does not enter frames.
        return list(value.gi_frame.f_locals.values()) if value.gi_frame else []
    if kind is weakref.ref:
        return [value()]
    if kind in weakref.ProxyTypes:
        with contextlib.suppress(ReferenceError, AttributeError):
            return [value.__repr__.__self__]  # A proxy has no other way to its object.
    return gc.get_referents(value)


def _own_parts(function: Any) -> list[Any]:
    return [function.__closure__, function.__defaults__, function.__kwdefaults__, vars(function)]


def _globals_read_by(function: FunctionType) -> dict[str, Any]:
    """A script keeps its model, trainer and helpers in globals. A library keeps caches there, which are left shut."""
    scope = function.__globals__
    found = {name: scope[name] for name in _names_loaded(function.__code__) if name in scope}
    file = function.__code__.co_filename
    if file.startswith(_STANDARD_LIBRARY) or "site-packages" in file or "dist-packages" in file:
        return {name: value for name, value in found.items() if issubclass(type(value), nn.Module | Tensor)}
    return found


@functools.lru_cache(maxsize=1024)
def _names_loaded(code: CodeType) -> frozenset[str]:
    names = {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
    nested = (_names_loaded(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return frozenset(names.union(*nested))


class _Redirection:
    """The routes from a copy to the live model, and the objects that take the places of those along them.

    Objects that the copy owns are changed in place. Any other is replaced by a stand-in or a shallow copy.
    """

    def __init__(self, modules: list[nn.Module], originals: Iterable[Any], memo: Memo, remedy: str) -> None:
        self._memo = memo
        self._remedy = remedy
        originals = list(originals)
        pairs = [(value, memo[id(value)]) for value in originals if memo.get(id(value), value) is not value]
        self._live = {id(value) for value, _ in pairs}
        self._aliases = Aliases(pairs)
        original_ids = set(map(id, originals))
        self._modules = [module for module in modules if id(module) not in original_ids]
        self._owned = {id(new) for key, new in memo.items() if id(new) != key} | set(map(id, self._modules))
        self._on_routes: dict[int, Any] = {}
        self._replacements: dict[int, Any] = {}
        self._unfilled: list[Any] = []

    def _is_live(self, value: Any) -> bool:
        if id(value) in self._live:
            return True
        return id(value) not in self._owned and self._aliases.is_alias(value)

    def find_routes(self) -> bool:
        """Note each object through which the copy reaches the live model. False if there is none."""
        holders = collections.defaultdict(list)
        reached = []
        for value, held in references.reachable(self._modules, self._parts):
            if self._is_live(value):
                reached.append(value)
            for part in held:
                holders[id(part)].append(value)
        routes = references.reachable(reached, lambda value: holders[id(value)])
        self._on_routes = {id(value): value for value, _ in routes}
        return bool(reached)

    def _parts(self, value: Any) -> list[Any]:
        if id(value) in self._live:
            return []
        return [part for part in parts(value) if gc.is_tracked(part)]  # The rest cannot hold a module.

    def copy_routes(self) -> None:
        # A replacement is made first and filled later, since routes may be long and may have cycles.
        for module in self._modules:
            self._replacement(module)
        while self._unfilled:
            self._fill(self._unfilled.pop())

    def _replacement(self, value: Any) -> Any:
        """What the copy must hold in place of `value`, which is usually `value` itself."""
        if self._memo.get(id(value)) is not None:
            value = self._memo[id(value)]
        if id(value) not in self._on_routes:
            return value
        if id(value) not in self._replacements:
            new = self._new(value)
            if new is None:
                new = _Uncopied(type(value).__name__, self._remedy)
            self._replacements[id(value)] = new
            self._owned.add(id(new))
        return self._replacements[id(value)]

    def _new(self, value: Any) -> Any:
        """An immutable object is built from its parts' replacements. A mutable one gets them from `_fill`."""
        kind = type(value)
        if issubclass(kind, Tensor):
            return self._aliases.same_view(value)
        if kind is FunctionType:
            return self._new_function(value)
        if kind is MethodType:
            return MethodType(self._replacement(value.__func__), self._replacement(value.__self__))
        if kind is BuiltinMethodType:
            return getattr(self._replacement(value.__self__), value.__name__)
        if kind is weakref.ref or kind in weakref.ProxyTypes:
            return self._new_weak_reference(value)
        if issubclass(kind, tuple):
            return tuple.__new__(kind, map(self._replacement, value))
        if id(value) in self._owned:
            new = value
        elif stand_ins.is_possible(value):
            unshared_names = {name for name, part in vars(value).items() if self._is_replaced(part)}
            new = stand_ins.make(value, unshared_names)
        else:
            new = _shallow_copy(value)
        if new is not None:
            self._unfilled.append(new)
        return new

    def _is_replaced(self, value: Any) -> bool:
        return id(value) in self._on_routes or self._memo.get(id(value)) is not None

    def _new_weak_reference(self, reference: Any) -> Any:
        make = weakref.ref if type(reference) is weakref.ref else weakref.proxy
        (old,) = parts(reference)
        target = self._replacement(old)
        if id(old) in self._memo:
            return make(target)
        return make(target, lambda _: target)  # The callback keeps alive a shallow copy, which nothing else holds.

    def _new_function(self, function: FunctionType) -> Any:
        new = function
        if any(id(part) in self._on_routes for part in _own_parts(function)):
            cells = tuple(map(self._new_cell, function.__closure__ or ()))
            new = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, cells)
            new.__kwdefaults__ = function.__kwdefaults__
            for attribute in functools.WRAPPER_ASSIGNMENTS:
                setattr(new, attribute, getattr(function, attribute))
            vars(new).update(vars(function))
            self._unfilled.append(new)
        replaced = {name: value for name, value in _globals_read_by(function).items() if id(value) in self._on_routes}
        if not replaced:
            return new
        self._unfilled.append(replaced)
        return _WithGlobals(new, replaced)

    def _new_cell(self, cell: CellType) -> Any:
        # A variable for something else of the model's, such as a cache, must name the copy's as well.
        if any(self._memo.get(id(content), content) is not content for content in gc.get_referents(cell)):
            self._on_routes[id(cell)] = cell
        return self._replacement(cell)

    def _fill(self, new: Any) -> None:
        """Replace the parts of an object that is the copy's own."""
        replace = self._replacement
        if isinstance(new, CellType):
            new.cell_contents = replace(new.cell_contents)
        elif isinstance(new, FunctionType):
            new.__defaults__ = replace(new.__defaults__)
            new.__kwdefaults__ = replace(new.__kwdefaults__)
        elif isinstance(new, functools.partial):
            keywords = {key: replace(value) for key, value in new.keywords.items()}
            new.__setstate__((replace(new.func), replace(new.args), keywords, dict(vars(new))))  # type: ignore[attr-defined]
        elif isinstance(new, list | collections.deque):
            for index, item in enumerate(list(new)):
                new[index] = replace(item)
        elif isinstance(new, set):
            members = list(map(replace, new))
            new.clear()
            new.update(members)
        elif isinstance(new, dict):
            self._fill_dict(new)
        if type(new).__dictoffset__:  # It has attributes.
            self._fill_dict(vars(new))
        for slot in _slots(type(new)):
            with contextlib.suppress(AttributeError):  # The slot is empty.
                slot.__set__(new, replace(slot.__get__(new)))

    def _fill_dict(self, new: dict[Any, Any]) -> None:
        kind = collections.OrderedDict if isinstance(new, collections.OrderedDict) else dict
        items = [(self._replacement(key), self._replacement(value)) for key, value in kind.items(new)]
        # A subclass may forbid writes, or do more than write.
        kind.clear(new)
        for key, value in items:
            kind.__setitem__(new, key, value)


def _shallow_copy(value: Any) -> Any:
    """None unless the copy can be changed, and dropped, without any effect on the original."""
    if type(value) is CellType:
        return CellType(value.cell_contents)
    if hasattr(type(value), "__del__"):
        return None
    try:
        new = copy.copy(value)
    except Exception:
        return None
    if new is value:
        return None
    if type(new).__dictoffset__ and vars(new) is vars(value):
        object.__setattr__(new, "__dict__", dict(vars(value)))
    return new


def _slots(kind: type) -> Iterator[Any]:
    for base in kind.__mro__:
        if "__slots__" in vars(base):
            yield from (member for member in vars(base).values() if isinstance(member, MemberDescriptorType))


class _WithGlobals:
    """Calls a function with other values for some of its globals. It reads and assigns the rest as usual."""

    def __init__(self, function: FunctionType, replaced: dict[str, Any]) -> None:
        self.function = function
        self.replaced = replaced
        self.__name__ = function.__name__

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """Where `inspect` looks for the signature."""
        return self.function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        function = self.function
        before = function.__globals__ | self.replaced
        scope = dict(before)
        call = FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)
        call.__kwdefaults__ = function.__kwdefaults__
        try:
            return call(*args, **kwargs)
        finally:
            for name, value in scope.items():
                if name not in before or value is not before[name]:
                    home = self.replaced if name in self.replaced else function.__globals__
                    home[name] = value


class _Uncopied:
    """Stands for an object that holds the live model and cannot be copied. Only its use is an error."""

    def __init__(self, kind: str, remedy: str) -> None:
        self._message = (
            f"A patched method, hook or closure of the averaged model uses a {kind} that holds the live weights and "
            f"cannot be copied. {remedy}"
        )

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(self._message)

    __call__ = __getitem__ = __iter__ = __next__ = _refuse

    def __getattr__(self, attribute: str) -> NoReturn:
        if attribute.startswith("_"):  # As `copy` and `pickle` expect of what they look for.
            raise AttributeError(attribute)
        self._refuse()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        raise RuntimeError(references.find((args, kwargs), lambda value: type(value) is cls)._message)
