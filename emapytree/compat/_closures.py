"""Finds the functions through which a copy of a model still reaches the original. `deepcopy` shares functions."""

import functools
import gc
import weakref
from collections.abc import Collection, Iterator
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from ..integration import warn

_CONTAINERS = (dict, list, tuple, CellType, MethodType, functools.partial)


def warn_of_live_closures(copied: nn.Module, live: nn.Module) -> None:
    own = {id(part) for _, part in _parts(copied)}
    names = {id(part): name for name, part in _parts(live) if id(part) not in own}
    seen: dict[int, Any] = {}
    for prefix, module in copied.named_modules():
        for key, value in vars(module).items():
            found = next((names[id(item)] for item in _reached(value, own, seen) if id(item) in names), None)
            if found is not None:
                where = ".".join(filter(None, ["ema_model", prefix, key]))
                warn(
                    f"{where} has a hook or closure that holds the live {repr(found) if found else 'model'}. If it "
                    f"computes with that, ema_model runs raw weights. Make it a method or a module, or pass a "
                    f"second model, built anew, as ema_model."
                )
                return


def _parts(root: nn.Module) -> Iterator[tuple[str, Any]]:
    """The tensors, and the modules that have any."""
    yield from root.named_parameters()
    yield from root.named_buffers()
    yield from ((name, m) for name, m in root.named_modules() if any(True for _ in (*m.parameters(), *m.buffers())))


def _reached(root: Any, own: Collection[int], seen: dict[int, Any]) -> Iterator[Any]:
    """What functions and plain containers hold. Other objects, such as a trainer, lead everywhere and stay shut."""
    pending = [root]
    while pending:
        value = pending.pop()
        if id(value) in seen or id(value) in own:
            continue
        seen[id(value)] = value
        yield value
        if type(value) is FunctionType:
            named = map(value.__globals__.get, value.__code__.co_names)
            pending += [item for item in named if issubclass(type(item), nn.Module | Tensor)]
            pending += [value.__closure__, value.__defaults__, value.__kwdefaults__]
        elif type(value) is weakref.ref:
            pending.append(value())
        elif issubclass(type(value), _CONTAINERS):
            pending += gc.get_referents(value)
