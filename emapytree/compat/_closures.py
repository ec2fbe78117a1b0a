"""A warning for a teacher, made by the caller, whose functions still reach the live model."""

import functools
import weakref
from collections.abc import Iterator
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import nn

from .._base.errors import warn
from .._read import closures
from .._tree import references

# Other objects, such as a trainer, lead everywhere, and would raise false alarms.
_OPENED = (dict, list, tuple, CellType, FunctionType, MethodType, functools.partial, weakref.ref)


def warn_of_live_closures(teacher: nn.Module, live: nn.Module) -> None:
    own = {id(part) for _, part in _with_weights(teacher)}
    names = {id(part): name for name, part in _with_weights(live) if id(part) not in own}
    opened: dict[int, Any] = {}

    def parts(value: Any) -> list[Any]:
        if id(value) in opened or not issubclass(type(value), _OPENED):
            return []
        opened[id(value)] = value
        return closures.parts(value)

    for prefix, module in teacher.named_modules():
        for key, value in vars(module).items():
            for item, _ in references.reachable([value], parts):
                if id(item) in names:
                    where = ".".join(filter(None, ["ema_model", prefix, key]))
                    held = repr(names[id(item)]) if names[id(item)] else "model"
                    warn(
                        f"{where} has a hook or closure that holds the live {held}. If it computes with that, "
                        f"ema_model runs raw weights. Leave ema_model out, or pass a second model, built anew."
                    )
                    return


def _with_weights(root: nn.Module) -> Iterator[tuple[str, Any]]:
    """The tensors, and the modules that have any."""
    yield from root.named_parameters()
    yield from root.named_buffers()
    for name, module in root.named_modules():
        if [*module.parameters(), *module.buffers()]:
            yield name, module
