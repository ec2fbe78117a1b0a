"""What the view refuses before it writes, because it would spoil the average or reach the live model."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from .._base import torch_private
from .._base.errors import name
from .._tree import leaves
from .._tree.walk import Walk
from . import modes, quirks
from .casts import is_cast_of
from .patches import Before


def install(own: Walk, live: Walk, shared: Mapping[str, Any], paths: Iterable[str]) -> list[Before]:
    """Have a new view refuse to merge an adapter, to fuse projections, and to load other values for a shared leaf.

    Args:
        own: A walk of the view.
        live: A walk of the tree that it is a copy of.
        shared: By path, the live leaves that have no average. The caller keeps it current.
        paths: Those of them that the view has no copy of.
    """
    patches = []
    modules = dict(own.modules)
    for prefix, layer in modes.mergeable(live).items():
        # A layer that merges on a change of mode has copies of its weights, and may call the same method.
        if prefix in modules and not modes.reacts(layer):
            patches += [Before(modules[prefix], method, _refuse_merge) for method in quirks.merge_methods(layer)]
    for module in modules.values():
        patches += [Before(module, method, _refuse_fusion) for method in quirks.fuse_methods(module)]

    paths_below: dict[str, list[str]] = {}
    for path in paths:
        prefixes = ["", *(path[: end + 1] for end, character in enumerate(path) if character == ".")]
        for prefix in prefixes:
            paths_below.setdefault(prefix, []).append(path)
    for prefix in paths_below.keys() & modules.keys():
        check = functools.partial(_check_load, shared, paths_below[prefix], prefix)
        patches.append(Before(modules[prefix], torch_private.LOADS_TENSORS, check))
    return patches


def _refuse_merge(*_: Any, **__: Any) -> None:
    raise RuntimeError(
        "ema.ema_model is the running average, so an adapter cannot be merged into it. Merge a copy instead: "
        "ema.export().merge_and_unload()."
    )


def _refuse_fusion(*_: Any, **__: Any) -> None:
    raise RuntimeError(
        "ema.ema_model is the running average, so its projections cannot be fused: the fused weights would never be "
        "updated. Fuse those of a copy, from ema.export()."
    )


def _check_load(
    shared: Mapping[str, Any], paths: list[str], own_prefix: str, state: dict[str, Any], prefix: str, *_: Any
) -> None:
    """torch asks the outermost module first, with its own copy of the state. So nothing has been written yet."""
    for path in paths:
        key = prefix + path.removeprefix(own_prefix)
        live = shared.get(path)
        value = state.get(key)
        if not isinstance(value, Tensor) or live is None or leaves.identity(value) == leaves.identity(live):
            continue
        can_compare = leaves.has_memory(value) and leaves.has_memory(live)
        if not can_compare or not is_cast_of(leaves.as_tensor(path, value), leaves.as_tensor(path, live)):
            raise RuntimeError(
                f"{name(path)} is shared with the live model, so ema.ema_model cannot load other values for it. "
                f"Load them into the model itself or into ema.export(), or leave them out and pass strict=False."
            )
        state[key] = live.detach()  # The values may be rounded, and the live weight must keep its digits.
