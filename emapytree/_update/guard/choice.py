"""Which probe a guard uses. The quicker ones rest on details of Python and torch, so each is tried out first."""

import functools
from collections.abc import Callable
from operator import attrgetter
from typing import Any, Protocol

import torch
from torch import Tensor

from ... import _kernels
from ..._tree import leaves
from . import plain

_LAYOUT = attrgetter("layout")

# One change of each kind that a probe must notice, to a tree that holds a 2 by 2 tensor under "w".
_CHANGES: dict[str, Callable[[dict[str, Any]], object]] = {
    "another value": lambda tree: tree.update(w=None),
    "a new key": lambda tree: tree.update(other=None),
    "other strides": lambda tree: tree["w"].t_(),
    "another shape": lambda tree: tree["w"].as_strided_((1, 2), (2, 1)),
    "other memory": lambda tree: setattr(tree["w"], "data", tree["w"].clone()),
    "another dtype": lambda tree: setattr(tree["w"], "data", tree["w"].view(torch.int32)),
}


class AnyProbe(Protocol):
    """What a guard asks of a probe. `plain.Probe` documents it."""

    def record(self) -> None: ...

    def is_valid(self) -> bool: ...


def quickest_probe() -> Callable[..., AnyProbe]:
    """The class of the quickest probe that works here. Each takes the arguments of `plain.Probe`."""
    compiled = _compiled_module()
    if compiled is not None:
        return compiled.Probe  # type: ignore[no-any-return]
    if _works(plain.QuickProbe):
        return plain.QuickProbe
    return plain.Probe


def likeness(values: list[Any]) -> Any:
    """A `compiled.Likeness` of these leaves, or None if there is no compiler or it could not read them."""
    compiled = _compiled_module()
    if compiled is None or not are_plain(values):
        return None
    if not all(value.is_cpu or value.is_cuda for value in values):  # Elsewhere a pointer need not be an address.
        return None
    return compiled.Likeness(values)


def are_plain(values: list[Any]) -> bool:
    """Whether these leaves, at least one, are all tensors of which the compiled probe sees everything that matters."""
    if not set(map(type, values)).issubset(leaves.PLAIN):
        return False
    if set(map(_LAYOUT, values)) != {torch.strided}:
        return False
    return not any(map(Tensor.is_neg, values)) and not any(map(Tensor.is_conj, values))


def _compiled_module() -> Any:
    """compiled.py, or None if Numba is missing or switched off, or if its probe fails the trial."""
    module = _kernels.compiled("_update.guard.compiled", "numba")
    if module is None or not _works(module.Probe):
        return None
    return module


@functools.cache
def _works(probe_class: Any) -> bool:
    """Whether a class of probe accepts an unchanged tree and notices each kind of change, with this build of torch."""
    try:
        return all(_notices(probe_class, change) for change in _CHANGES.values())
    except Exception:  # No warning is due, since the plain probe gives the same answers.
        return False


def _notices(probe_class: Any, change: Callable[[dict[str, Any]], object]) -> bool:
    tensor = torch.zeros(2, 2, dtype=torch.float32, device="cpu")
    tree = {"w": tensor}
    alias = tensor.detach()  # It keeps the old memory in use, so that a clone cannot get the same address.
    probe = probe_class(plain.Entries([tree], ["w"], [tensor]), [tree], [tensor], [alias])
    was_valid = probe.is_valid()
    change(tree)
    return was_valid and not probe.is_valid()
