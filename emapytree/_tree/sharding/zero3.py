"""DeepSpeed ZeRO-3, which empties each parameter and keeps an equal part of it, padded, in its `ds_tensor`.

Stages 1 and 2 keep parameters whole, and need nothing of this folder.
"""

import re
import sys
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from .flat import Range, stand_in
from .interface import ShardedModule
from .marks import partitioned_parameters

# The releases of DeepSpeed whose attributes are known to mean what this file takes them to.
OLDEST = (0, 16)
NEWEST = (0, 20)


class Zero3(ShardedModule):
    """A module that has partitioned parameters of its own."""

    engine = "DeepSpeed ZeRO-3"

    def shards(self, what: str) -> dict[int, Tensor | None]:
        _check_version(what)
        shards: dict[int, Tensor | None] = {}
        for parameter in partitioned_parameters(self.module):
            if mode := _unknown_mode(parameter):
                raise TypeError(
                    f"{what} is partitioned by DeepSpeed ZeRO-3 with {mode}, which is not supported. Do without "
                    f"that, or use ZeRO-2 or FSDP2."
                )
            shards[id(parameter)] = stand_in(parameter, parameter.ds_tensor, 0, _layout(parameter))
        return shards

    def drop_gathered(self) -> None:
        for parameter in partitioned_parameters(self.module):
            if parameter.ds_status.name == "NOT_AVAILABLE":  # It is not gathered.
                continue
            if optimizer := getattr(parameter, "_z3_optimizer", None):
                # This also waits for prefetches. It frees the whole model, so the other parameters are then skipped.
                optimizer.empty_partition_cache()
            elif parameter.ds_status.name == "AVAILABLE":
                parameter.partition()
            else:
                raise RuntimeError(
                    "DeepSpeed ZeRO-3 is still prefetching parameters, so their shards cannot be written. Call "
                    "engine.optimizer.empty_partition_cache() first."
                )

    def fingerprint(self) -> Hashable:
        parameters = partitioned_parameters(self.module)
        return tuple((parameter.ds_tensor.data_ptr(), parameter.requires_grad) for parameter in parameters)


def _layout(parameter: Any) -> Range:
    """Which elements this rank has. The last ranks' partitions end in padding, or are nothing else."""
    size = parameter.ds_tensor.numel()
    rank = torch.distributed.get_rank(parameter.ds_process_group)
    start = min(size * rank, parameter.ds_numel)
    stop = min(size * (rank + 1), parameter.ds_numel)
    group = parameter.ds_process_group or torch.distributed.group.WORLD
    return Range(parameter.ds_shape, start, stop, parameter.device, group)


def _check_version(what: str) -> None:
    version = getattr(sys.modules.get("deepspeed"), "__version__", "unknown")
    major_and_minor = tuple(int(number) for number in re.findall(r"\d+", version)[:2])
    if not OLDEST <= major_and_minor <= NEWEST:
        raise TypeError(
            f"{what} is partitioned by DeepSpeed ZeRO-3 of version {version}, but this emapytree knows "
            f"{OLDEST[0]}.{OLDEST[1]} to {NEWEST[0]}.{NEWEST[1]}. Install one of those, or use ZeRO-2 or FSDP2."
        )


def _unknown_mode(parameter: Any) -> str | None:
    """The option of DeepSpeed, if any, under which `ds_tensor` is not simply this rank's part of the values."""
    shard = parameter.ds_tensor
    ranks = torch.distributed.get_world_size(parameter.ds_process_group)
    if parameter.nvme_swapper is not None:
        return "parameters offloaded to NVMe"
    if parameter.ds_zero_param_process_group is not None:
        return "secondary partitions (zero_hpz_partition_size)"
    if hasattr(shard, "ds_quant_scale") or shard.dtype != parameter.dtype:
        return "quantized partitions"
    if ranks != torch.distributed.get_world_size():
        return "partitions over only some of the ranks (MiCS, or tensor or expert parallelism)"
    padded_size = (parameter.ds_numel + ranks - 1) // ranks
    if shard.numel() != padded_size:
        return "partitions that are offloaded by offload_states(), or of an unknown size"
    return None
