"""A copy of a tree that runs on other leaves."""

import copy
import functools
from collections.abc import Callable, Mapping
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

from .._base import memory, torch_private
from .._base.errors import name
from .._tree import leaves, references
from .._tree.walk import SkippedByWalk, Walk, wrapped_child

_REMEDY = "Evaluate inside `with ema.swapped():`, or pass a second model as ema_pytree."


def clone(prefix: str, module: nn.Module, given: Mapping[str, Any], unstored: set[str]) -> nn.Module:
    """Copy the module at `prefix`, less its wrappers, with the given leaves and non-persistent buffers.

    The copy is in the module's own mode, and cannot run a live leaf unless that is `unstored`.
    """
    own, what = Walk(module), f"The module at {name(prefix[:-1])}"
    if own.adapters:
        raise RuntimeError(f"{what} is sharded by {own.adapters[0].engine}, so it cannot be copied. {_REMEDY}")
    pairs = [(leaf, given[prefix + path]) for path, leaf in (own.leaves | own.non_persistent).items()]
    live = _Live({prefix + path: leaf for path, leaf in own.leaves.items() if prefix + path not in unstored}, pairs)

    def is_live(value: Any) -> bool:
        return live.path_of(value) is not None

    result = _copy(own, pairs, what, {})
    if references.find(result, is_live, through_functions=True) is None:
        return _with_leaves(result, own, prefix, given)
    # deepcopy shares functions, and these hold the live model. Most, like a hook that logs, never run its weights.
    holders = [
        f for f in references.functions(result) if references.find(f, is_live, through_functions=True) is not None
    ]
    result = _copy(own, pairs, what, {id(f): _Watched(f, live, what) for f in holders})
    leaked = references.find(result, is_live, through_functions=True, stop_at=_Watched)
    if leaked is not None:
        raise _runs_live(what, live.path_of(leaked))
    return _with_leaves(result, own, prefix, given)


class _Live:
    """Recognises the live leaves that a copy must not run, and views of them such as a `weight.detach()`."""

    def __init__(self, found: Mapping[str, Any], pairs: list[tuple[Any, Any]]) -> None:
        lent = {_storage(new) for _, new in pairs} | {None}
        self._by_id = {id(leaf): path for path, leaf in found.items()}
        self._by_storage = {_storage(leaf): path for path, leaf in found.items() if _storage(leaf) not in lent}

    def path_of(self, value: Any) -> str | None:
        return self._by_id.get(id(value), self._by_storage.get(_storage(value)))


def _storage(value: Any) -> Any:
    has_storage = issubclass(type(value), Tensor) and leaves.is_inspectable(value) and value.numel()
    return torch_private.storage_id(value) if has_storage else None


def _with_leaves(result: nn.Module, own: Walk, prefix: str, given: Mapping[str, Any]) -> nn.Module:
    """TorchScript, and any module that copies itself, may have ignored deepcopy's memo."""
    originals = {id(part) for _, part in own.modules}
    for inner, part in Walk(result).modules:
        if id(part) in originals:
            raise RuntimeError(f"The module at {name((prefix + inner)[:-1])} is its own deep copy. {_REMEDY}")
        for table in torch_private.module_tables(part)[:2]:
            for key, leaf in list(table.items()):
                if given.get(prefix + inner + key, leaf) is not leaf:
                    table[key] = given[prefix + inner + key]
    return result


def _copy(own: Walk, pairs: list[tuple[Any, Any]], what: str, functions: dict[int, Any]) -> nn.Module:
    memo: dict[int, Any] = {id(leaf): new for leaf, new in pairs} | functions
    for _, part in own.modules:
        state = vars(part)
        for value in [*state.values(), *dict(torch_private.module_tables(part)[2].items()).values()]:
            if isinstance(value, SkippedByWalk):
                memo[id(value)] = None
            elif type(value) is MethodType and id(value.__func__) in functions:
                memo[id(value)] = _BoundLater(functions[id(value.__func__)], value.__self__)
        if "_original_forward" in state and "forward" in state:
            memo[id(state["forward"])] = None  # Accelerate's autocast wrapper, bound to the live module.
    try:
        with _OtherTensors(pairs):
            # A copy of DDP would start collectives of its own.
            for _, part in reversed(own.modules):
                if inner := wrapped_child(part):
                    memo[id(part)] = copy.deepcopy(torch_private.module_tables(part)[2][inner], memo)
            result: nn.Module = copy.deepcopy(own.tree, memo)
    except Exception as error:
        raise RuntimeError(f"{what} cannot be deep-copied ({error!r}). {_REMEDY}") from error
    for _, part in own.modules:
        if id(part) in memo and not isinstance(part, torch.jit.ScriptModule) and not wrapped_child(part):
            _tidy(part, memo[id(part)], memo)
    return result


def _tidy(original: nn.Module, part: nn.Module, memo: dict[int, Any]) -> None:
    """Finish what the memo could only hold a place for."""
    state = vars(part)
    for key, child in torch_private.module_tables(original)[2].items():
        if isinstance(child, SkippedByWalk):  # Or a Sequential would call it.
            state[key] = torch_private.module_tables(part)[2].pop(key, None)
    if "_original_forward" in state and state.get("forward", part) is None:
        state["forward"] = state.pop("_original_forward")
    for key, value in state.items():
        if isinstance(value, _BoundLater):
            state[key] = functools.partial(value.function, memo.get(id(value.owner), value.owner))
        elif type(value) is MethodType and isinstance(value.__func__, functools.partial):
            state[key] = MethodType(copy.deepcopy(value.__func__, memo), value.__self__)
    if type(part) is type(original) and parametrize.is_parametrized(part):
        # The class is the live module's alone: removing a parametrization edits it, and its cache is that module's.
        kind = type(part)
        own = {key: _parametrized(key, getattr(kind, key).fset) for key in part.parametrizations}  # type: ignore[union-attr]
        part.__class__ = type(kind.__name__, kind.__bases__, {**vars(kind), **own})


def _parametrized(key: str, setter: Any) -> property:
    def value(self):  # type: ignore[no-untyped-def]  # Unannotated for TorchScript.
        return self.parametrizations[key]()

    return property(value, setter)


class _BoundLater:
    """Stands for a method whose function is watched, until its object has been copied."""

    def __init__(self, function: Callable[..., Any], owner: Any) -> None:
        self.function, self.owner = function, owner


class _OtherTensors(TorchFunctionMode):
    """Copies the tensors that are not leaves: a view of a leaf becomes the same view of the leaf's copy."""

    def __init__(self, pairs: list[tuple[Any, Any]]) -> None:
        super().__init__()
        self._by_storage: dict[Any, list[tuple[Tensor, Tensor]]] = {}
        self._moves: dict[torch.device, torch.device] = {}
        for leaf, new in pairs:
            if leaves.is_inspectable(leaf) and isinstance(new, Tensor):
                self._by_storage.setdefault(torch_private.storage_id(leaf), []).append((leaf, new))
                if not leaf.is_cpu:
                    self._moves[leaf.device] = new.device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") != "__deepcopy__":
            return func(*args, **(kwargs or {}))
        tensor = args[0]
        if not leaves.is_inspectable(tensor):
            return func(tensor if tensor.is_leaf else tensor.detach(), *args[1:])
        for leaf, new in self._by_storage.get(torch_private.storage_id(tensor), ()):
            start = tensor.storage_offset() - leaf.storage_offset()
            inside = 0 <= start <= memory.extent(leaf) - memory.extent(tensor)
            if inside and (tensor.dtype, leaf.stride(), leaf.shape) == (leaf.dtype, new.stride(), new.shape):
                return new.detach().as_strided(tensor.shape, tensor.stride(), new.storage_offset() + start)
        # Detached, because deepcopy refuses computed tensors, like the weight that weight_norm leaves.
        return tensor.detach().to(self._moves.get(tensor.device, tensor.device), copy=True)


class _Watched:
    """A function that holds the live model. It runs as it is, until it would compute with a live leaf."""

    def __init__(self, function: FunctionType, live: _Live, what: str) -> None:
        functools.update_wrapper(self, function)
        self._function, self._live, self._what = function, live, what

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with _Refusing(self._live, self._what):
            return self._function(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Watched":
        return self


class _Refusing(TorchFunctionMode):
    """Raises before any operation on the given tensors. Their dtype, device and shape may be read."""

    def __init__(self, live: _Live, what: str) -> None:
        super().__init__()
        self._live, self._what = live, what

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        values = (item for value in (*args, *kwargs.values()) for item in _items(value))
        path = next((path for path in map(self._live.path_of, values) if path is not None), None)
        only_looks = getattr(func, "__name__", "") in ("__get__", "size", "dim", "numel")
        if path is not None and (not only_looks or isinstance(func(*args, **kwargs), Tensor)):
            raise _runs_live(self._what, path)
        return func(*args, **kwargs)


def _items(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else (value,)


def _runs_live(what: str, path: Any) -> RuntimeError:
    return RuntimeError(
        f"{what} has a patched method, hook or closure that would run the live {name(path)} in its copy. {_REMEDY}"
    )
