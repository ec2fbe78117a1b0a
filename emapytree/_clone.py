"""A copy of a module that runs on other tensors."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from . import _reach, _tree
from ._errors import name


def clone(
    prefix: str, module: nn.Module, leaves: Mapping[str, Any], shared: set[str], device: torch.device
) -> nn.Module:
    """Copy the module at `prefix`, less its wrappers, with `leaves` in place of its own."""
    own = _tree.Walk(module)
    memo: dict[int, Any] = {id(leaf): leaves[prefix + path] for path, leaf in own.leaves.items()}
    what = f"The module at {name(prefix[:-1])}"
    remedy = "Evaluate inside `with ema.swapped():`, or pass a second model as ema_pytree."
    for _, part in own.modules:
        if _tree.is_fsdp2(part):
            raise RuntimeError(f"{what} is sharded by FSDP2, so it cannot be copied. {remedy}")
        _prepare(part, memo, device)
    try:
        # A copy of DDP would start collectives of its own.
        for _, part in reversed(own.modules):
            if inner := _tree.wrapped_child(part):
                memo[id(part)] = copy.deepcopy(part._modules[inner], memo)
        result = copy.deepcopy(module, memo)
    except Exception as error:
        raise RuntimeError(f"{what} cannot be deep-copied ({error!r}). {remedy}") from error
    for part in result.modules():
        if "_original_forward" in vars(part) and vars(part).get("forward", part) is None:
            part.forward = vars(part).pop("_original_forward")

    live = {id(leaf): prefix + path for path, leaf in own.leaves.items() if prefix + path not in shared}
    leaked = _reach.find(result, lambda value: id(value) in live, through_functions=True)
    if leaked is not None:
        raise RuntimeError(
            f"{what} has a patched method, hook or closure that would run the live {name(live[id(leaked)])} "
            f"in its copy. {remedy}"
        )
    return result.eval()


def _prepare(module: nn.Module, memo: dict[int, Any], device: torch.device) -> None:
    """Decide what stands for the parts of a module that deepcopy would get wrong."""
    state = vars(module)
    for value in [*state.values(), *dict(state["_buffers"].items()).values()]:
        if isinstance(value, Tensor) and id(value) not in memo:
            # Detached, because deepcopy refuses computed tensors, like the weight that weight_norm leaves.
            memo[id(value)] = value.detach().to(value.device if value.is_cpu else device, copy=True)
    for value in [*state.values(), *dict(state["_modules"].items()).values()]:
        if isinstance(value, _tree.Untracked):
            memo[id(value)] = None
    if "_original_forward" in state and "forward" in state:
        memo[id(state["forward"])] = None  # Accelerate's autocast wrapper, bound to the live module.
