"""A warning for a teacher, made by the caller, whose functions still reach the live model.

`copy.deepcopy` does not copy functions. So in a teacher that was made that way, a hook or a patched method may still
compute with the student's weights.
"""

import functools
import weakref
from collections.abc import Iterator
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import nn

from .._base.errors import warn
from .._read import closures
from .._tree import references

# The search looks inside these types alone. Other objects, such as a trainer, lead everywhere and raise false alarms.
_OPENED = (dict, list, tuple, CellType, FunctionType, MethodType, functools.partial, weakref.ref)


def warn_of_live_closures(teacher: nn.Module, live: nn.Module) -> None:
    """Warn of the first attribute of the teacher that leads to weights which only the live model has."""
    in_teacher = {id(part) for _, part in _parts_with_weights(teacher)}
    live_names = {id(part): name for name, part in _parts_with_weights(live) if id(part) not in in_teacher}
    for attribute, item in _reachable_from_attributes(teacher):
        if id(item) in live_names:
            name = live_names[id(item)]
            held = repr(name) if name else "model"
            warn(
                f"{attribute} has a hook or closure that holds the live {held}. If it computes with that, "
                f"ema_model runs raw weights. Leave ema_model out, or pass a second model, built anew."
            )
            return


def _reachable_from_attributes(teacher: nn.Module) -> Iterator[tuple[str, Any]]:
    """Each object that an attribute of one of the teacher's modules leads to, after that attribute's full name."""
    opened: dict[int, Any] = {}  # It keeps the objects alive, so that no id is used twice.

    def parts(value: Any) -> list[Any]:
        if id(value) in opened or not issubclass(type(value), _OPENED):
            return []
        opened[id(value)] = value
        return closures.parts(value)

    for prefix, module in teacher.named_modules(prefix="ema_model"):
        for key, value in module.__dict__.items():
            for item, _ in references.reachable([value], parts):
                yield f"{prefix}.{key}", item


def _parts_with_weights(root: nn.Module) -> Iterator[tuple[str, Any]]:
    """A module's tensors, and its submodules that have any, each after its name."""
    yield from root.named_parameters()
    yield from root.named_buffers()
    for name, module in root.named_modules():
        tensors = [*module.parameters(), *module.buffers()]
        if tensors:
            yield name, module
