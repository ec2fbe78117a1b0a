"""The rule of a leaf that the user gave none: state that is not a weight is copied.

It is recognised by name and not by import, so a flat state dict and another library's copy of a layer get the
same rule as torch's own module.
"""

from typing import Any

import torch
from torch import nn

from .._tree.leaves import category
from .._tree.walk import Walk

_OBSERVERS = {"ObserverBase", "FakeQuantizeBase", "FakeSparsity", "FakeStructuredSparsity"}
_OBSERVER_NAMES = {"activation_post_process", "weight_fake_quant"}


def is_exact(leaf: Any, dtype: torch.dtype) -> bool:
    """Whether a mean of two values means nothing: integers, and bits that are packed into a float dtype."""
    return category(dtype) == "integer" or hasattr(leaf, "quant_state") or str(dtype).endswith("_x2")


def copied_paths(walk: Walk) -> set[str]:
    """The float leaves that averaging would spoil."""
    observers = {p for p, module in walk.modules if not _OBSERVERS.isdisjoint(c.__name__ for c in type(module).__mro__)}
    return {
        path
        for path, leaf in walk.leaves.items()
        if _is_singular_vector(path, walk)
        or pruned_name(path.removesuffix("_mask") + "_orig", walk.leaves) == path.removesuffix("_mask") != path
        or (_is_observed(path, observers) and not isinstance(leaf, nn.Parameter))
    }


def pruned_name(path: str, paths: Any) -> str | None:
    """ "weight" for "weight_orig", if torch's pruning has put a mask beside it."""
    plain = path.removesuffix("_orig")
    return plain if plain != path and path in paths and f"{plain}_mask" in paths else None


def _is_singular_vector(path: str, walk: Walk) -> bool:
    """Spectral norm's `u` and `v` may flip sign at each step, and their mean is no unit vector."""
    if "batch_stats." in path and (path.endswith("/u") or ", 'u')" in path):  # Flax's linen and nnx.
        return True
    if not path.endswith(("_u", "_v")):
        return False
    stem = path[:-2]
    if stem.endswith(".") or not stem:
        return f"{stem}_u" in walk.leaves and f"{stem}_v" in walk.leaves and "parametrizations." in stem
    return f"{stem}_orig" in walk.leaves or f"{stem}_bar" in walk.leaves


def _is_observed(path: str, observers: set[str]) -> bool:
    return path[: path.rfind(".") + 1] in observers or not _OBSERVER_NAMES.isdisjoint(path.split("."))
