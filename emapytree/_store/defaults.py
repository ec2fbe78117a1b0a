"""The rule of a leaf that the user gave none: state that is not a weight is copied.

Such state is recognised by name and not by import, so a flat state dict and another library's copy of a layer get the
same rule as torch's own module.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from .._tree.leaves import category
from .._tree.walk import Walk, owner_prefix

# The base classes of the modules in which quantization and sparsity keep their ranges and masks.
_OBSERVER_CLASSES = {"ObserverBase", "FakeQuantizeBase", "FakeSparsity", "FakeStructuredSparsity"}
# The names under which torch attaches such modules, which is all that a state dict shows of them.
_OBSERVER_NAMES = {"activation_post_process", "weight_fake_quant"}


def is_exact(leaf: Any, dtype: torch.dtype) -> bool:
    """Whether a mean of two values means nothing: integers, and bits that are packed into a float dtype."""
    # bitsandbytes marks its packed weights with `quant_state`, and torch's float4_e2m1fn_x2 has two numbers in one.
    is_packed = hasattr(leaf, "quant_state") or str(dtype).endswith("_x2")
    return category(dtype) == "integer" or is_packed


def copied_paths(walk: Walk) -> set[str]:
    """The float leaves that averaging would spoil."""
    observers = {prefix for prefix, module in walk.modules if _is_observer(module)}
    copied = set()
    for path, leaf in walk.leaves.items():
        # An observer's parameter, such as a learned scale, is trained like any weight.
        is_observed_state = _is_in_observer(path, observers) and not isinstance(leaf, nn.Parameter)
        if is_observed_state or _is_singular_vector(path, walk.leaves) or _is_pruning_mask(path, walk.leaves):
            copied.add(path)
    return copied


def is_pruned(path: str, paths: Collection[str]) -> bool:
    """Whether this is a "weight_orig" among the paths, beside which torch's pruning has put a "weight_mask"."""
    if not path.endswith("_orig") or path not in paths:
        return False
    return path.removesuffix("_orig") + "_mask" in paths


def _is_pruning_mask(path: str, paths: Collection[str]) -> bool:
    return path.endswith("_mask") and path.removesuffix("_mask") + "_orig" in paths


def _is_singular_vector(path: str, paths: Collection[str]) -> bool:
    """Spectral norm's `u` and `v` may flip sign at each step, and their mean is no unit vector."""
    if "batch_stats." in path and (path.endswith("/u") or ", 'u')" in path):
        return True  # These are the spellings of Flax's linen and of its nnx.
    if not path.endswith(("_u", "_v")):
        return False
    stem = path[:-2]
    if "parametrizations." in stem and stem.endswith("."):
        # torch's parametrization keeps them as "parametrizations.weight.0._u" and "._v".
        return f"{stem}_u" in paths and f"{stem}_v" in paths
    # torch's older hook keeps "weight_u" beside "weight_orig", and a widely copied wrapper beside "weight_bar".
    is_named_after_a_weight = bool(stem) and not stem.endswith(".")
    return is_named_after_a_weight and (f"{stem}_orig" in paths or f"{stem}_bar" in paths)


def _is_observer(module: nn.Module) -> bool:
    return any(base.__name__ in _OBSERVER_CLASSES for base in type(module).__mro__)


def _is_in_observer(path: str, observers: set[str]) -> bool:
    return owner_prefix(path) in observers or not _OBSERVER_NAMES.isdisjoint(path.split("."))
