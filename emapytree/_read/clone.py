"""Copies of a tree's modules that run on other leaves."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from .._base import torch_private
from .._base.errors import name, warn
from .._tree.walk import SkippedByWalk, Walk, wrapped_child
from . import closures, quirks
from .aliases import Aliases
from .closures import Memo

_REMEDY = "Evaluate inside `with ema.swapped():`, or pass a second model as ema_pytree."


def clone(walk: Walk, given: Mapping[str, Any]) -> dict[str, nn.Module]:
    """Copy the outermost modules of a tree, less their wrappers, with the given leaves and non-persistent buffers.

    Returns the copies by the prefix of their paths. Each is in its original's mode.
    """
    root_ids = set(map(id, walk.roots))
    roots = {prefix: module for prefix, module in reversed(walk.modules) if id(module) in root_ids}
    for prefix, module in walk.modules:
        for sharded in walk.sharded_modules:
            if sharded.module is module:
                raise RuntimeError(f"{_at(prefix)} is sharded by {sharded.engine}, so it cannot be copied. {_REMEDY}")
    modules = [module for _, module in walk.modules]
    everything = walk.leaves | walk.non_persistent
    tensors = [(leaf, given[path]) for path, leaf in everything.items() if isinstance(leaf, Tensor)]
    memo = sharing_process_groups(modules)
    memo.update((id(leaf), given[path]) for path, leaf in everything.items())
    for module in modules:
        _leave_out_additions(module, memo)
    aliases = Aliases(tensors)
    with aliases:
        # A wrapper's copy is that of the module inside it. A copy of DDP would start collectives of its own.
        for prefix, module in reversed(walk.modules):
            if inner := wrapped_child(module):
                memo[id(module)] = _deep_copy(prefix, _children(module)[inner], memo)
        copies = {prefix: _deep_copy(prefix, module, memo) for prefix, module in roots.items()}
    _check_and_complete(copies, walk, given, memo)
    distinct_modules = {id(module): module for module in modules}
    for module in distinct_modules.values():
        is_ordinary = not isinstance(module, torch.jit.ScriptModule) and not wrapped_child(module)
        if is_ordinary and id(module) in memo:
            _tidy(module, memo)
    closures.Redirection(memo, aliases).finish()
    _check_functions(list(copies.values()), walk, _REMEDY)
    return copies


def sharing_process_groups(modules: Iterable[nn.Module]) -> Memo:
    """A memo to start a deep copy of these modules with. A process group cannot be copied, and need not be."""
    attributes = (value for module in modules for value in vars(module).values())
    return {id(group): group for group in torch_private.process_groups(attributes)}


def finish_deep_copy(walk: Walk, copies: list[nn.Module], memo: Memo, remedy: str) -> None:
    """Have the hooks and patched methods in a plain deep copy of the walked tree run that copy's weights."""
    tensors = [(leaf, memo.get(id(leaf))) for leaf in (walk.leaves | walk.non_persistent).values()]
    closures.Redirection(memo, Aliases(tensors)).finish()
    _check_functions(copies, walk, remedy)


def _check_functions(copies: list[nn.Module], live: Walk, remedy: str) -> None:
    if method := closures.method_that_reaches(copies, live):
        raise RuntimeError(
            f"The model cannot be copied: what stands for {method} reaches the live model through a global or another "
            f"object, so a copy would run the raw weights. Let it use `self`. {remedy}"
        )
    if holder := closures.function_that_names(copies, live):
        warn(
            f"a function in {holder} holds the live weights in a global or a container. If it computes with them, the "
            f"averaged model runs raw weights there. Let it use the module that it is given, or use ema.swapped()."
        )


def _at(prefix: str) -> str:
    return f"The module at {name(prefix[:-1])}"


def _children(module: nn.Module) -> Any:
    return torch_private.module_tables(module)[2]


def _deep_copy(prefix: str, module: nn.Module, memo: Memo) -> nn.Module:
    try:
        return copy.deepcopy(module, memo)
    except Exception as error:
        raise RuntimeError(f"{_at(prefix)} cannot be deep-copied ({error!r}). {_REMEDY}") from error


def _leave_out_additions(module: nn.Module, memo: Memo) -> None:
    """Have deepcopy put None in place of an average inside the model, and of Accelerate's autocast wrapper."""
    state = vars(module)
    for value in [*state.values(), *dict(_children(module).items()).values()]:
        if isinstance(value, SkippedByWalk):
            memo[id(value)] = None
    if quirks.ends_in_autocast_wrapper(module):
        memo[id(state["forward"])] = None


def _check_and_complete(copies: Mapping[str, nn.Module], walk: Walk, given: Mapping[str, Any], memo: Memo) -> None:
    """TorchScript, and any module that copies itself, may have ignored deepcopy's memo."""
    live_ids = {id(module) for _, module in walk.modules}
    live_by_prefix = dict(walk.modules)
    for root_prefix, root in copies.items():
        for inner_prefix, module in Walk(root).modules:
            prefix = root_prefix + inner_prefix
            if id(module) in live_ids:
                raise RuntimeError(f"{_at(prefix)} is its own deep copy. {_REMEDY}")
            if prefix in live_by_prefix:
                memo.setdefault(id(live_by_prefix[prefix]), module)
            for table in torch_private.module_tables(module)[:2]:
                for key, leaf in list(table.items()):
                    if given.get(prefix + key, leaf) is not leaf:
                        table[key] = given[prefix + key]


def _tidy(original: nn.Module, memo: Memo) -> None:
    """Finish, in the copy of one module, what deepcopy could not do."""
    module: Any = memo[id(original)]
    state: Any = vars(module)
    for key, child in _children(original).items():
        if isinstance(child, SkippedByWalk):  # It becomes a plain attribute, or a Sequential would call it.
            state[key] = _children(module).pop(key, None)
    if quirks.ends_in_autocast_wrapper(original) and "_original_forward" in state:
        state["forward"] = state.pop("_original_forward")
    torch_private.remove_forward_hooks(module, _calls_deepspeed_engine)
    if type(module) is type(original) and parametrize.is_parametrized(module):
        # The class is the live module's alone: removing a parametrization edits it, and its cache is that module's.
        kind = type(module)
        keys: Any = module.parametrizations
        properties = {key: _parametrized(key, getattr(kind, key).fset) for key in keys}
        module.__class__ = type(kind.__name__, kind.__bases__, {**vars(kind), **properties})


def _calls_deepspeed_engine(hook: Any) -> bool:
    """DeepSpeed's engine times and profiles the model from hooks on it. A copy has no engine, so it goes without."""
    return getattr(hook, "__module__", None) == "deepspeed.runtime.engine"


def _parametrized(key: str, setter: Any) -> property:
    def value(self):  # type: ignore[no-untyped-def]  # Unannotated for TorchScript.
        return self.parametrizations[key]()

    return property(value, setter)
