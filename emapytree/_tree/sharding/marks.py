"""The marks by which each engine's modules and tensors are known.

Every walk asks these questions. An engine's own file is loaded only once one of them is answered with yes.
"""

import sys
from typing import Any

from torch import Tensor, nn

from ..._base import torch_private


def is_fsdp2(module: nn.Module) -> bool:
    # Before release 2.6, torch has the class in the second of these modules.
    for name in ("torch.distributed.fsdp", "torch.distributed._composable.fsdp"):
        if kind := getattr(sys.modules.get(name), "FSDPModule", None):
            return isinstance(module, kind)
    return False


def fsdp2_modules() -> list[Any]:
    """All the FSDP2 modules in the process. No parameter leads back to the module that manages it."""
    registry = getattr(sys.modules.get("torch.distributed._composable_state"), "_module_state_mapping", ())
    return [module for module in registry if is_fsdp2(module)]


def is_fsdp1(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FullyShardedDataParallel)


def is_flattened(tensor: Tensor) -> bool:
    """Whether this is one of FSDP1's flat parameters, or a parameter or view that stands for a part of one."""
    with torch_private.without_subclasses():
        return hasattr(tensor, "_fsdp_flattened") or hasattr(tensor._base, "_is_flat_param")


def tensor_attributes(module: nn.Module) -> dict[str, Tensor]:
    """Without `use_orig_params`, FSDP1 turns a module's parameters into plain attributes. They are among these."""
    attributes = vars(module)
    if attributes.get("_fsdp_use_orig_params", True):
        return {}
    return {key: value for key, value in attributes.items() if isinstance(value, Tensor)}


def is_partitioned(tensor: Any) -> bool:
    """Whether DeepSpeed's ZeRO-3 manages this parameter."""
    return hasattr(tensor, "ds_id")


def partitioned_parameters(module: nn.Module) -> list[Any]:
    parameters, _, _ = torch_private.module_tables(module)
    return [parameter for parameter in parameters.values() if is_partitioned(parameter)]
