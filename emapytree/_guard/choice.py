"""Which probe a guard uses. The quicker ones rest on details of Python and torch, so each is tried out first."""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import torch

from .. import _kernels
from . import plain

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

    def holds(self) -> bool: ...


def quickest_probe() -> Callable[..., AnyProbe]:
    """The class of the quickest probe that works here. Each takes the arguments of `plain.Probe`."""
    compiled = _compiled_module()
    if compiled is not None:
        return compiled.Probe  # type: ignore[no-any-return]
    if _works(plain.QuickProbe):
        return plain.QuickProbe
    return plain.Probe


def _compiled_module() -> Any:
    """compiled.py, or None if Numba is missing or switched off, or if its probe fails the trial."""
    module = _kernels.compiled("_guard.compiled", "numba")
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
    held_at_first = probe.holds()
    change(tree)
    return held_at_first and not probe.holds()
