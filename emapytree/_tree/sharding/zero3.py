"""DeepSpeed ZeRO-3, which empties each parameter and keeps an equal part of it, padded, in its `ds_tensor`.

Stages 1 and 2 keep parameters whole, and need no adapter.
"""

import re
import sys
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from ..._base import torch_private
from .flat import Range, stand_in
from .interface import Adapter

OLDEST, NEWEST = (0, 16), (0, 20)


def is_partitioned(tensor: Any) -> bool:
    return hasattr(tensor, "ds_id")


def _partitioned(module: nn.Module) -> list[Any]:
    return list(filter(is_partitioned, torch_private.module_tables(module)[0].values()))


class Zero3(Adapter):
    """A module that has partitioned parameters of its own."""

    engine = "DeepSpeed ZeRO-3"

    @staticmethod
    def manages(module: nn.Module) -> bool:
        return bool(_partitioned(module))

    def shards(self, what: str) -> dict[int, Tensor | None]:
        version = getattr(sys.modules.get("deepspeed"), "__version__", "unknown")
        if not OLDEST <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= NEWEST:
            raise TypeError(
                f"{what} is partitioned by DeepSpeed ZeRO-3 of version {version}, but this emapytree knows "
                f"{OLDEST[0]}.{OLDEST[1]} to {NEWEST[0]}.{NEWEST[1]}. Install one of those, or use ZeRO-2 or FSDP2."
            )
        found: dict[int, Tensor | None] = {}
        for parameter in _partitioned(self.module):
            if mode := _unknown_mode(parameter):
                raise TypeError(
                    f"{what} is partitioned by DeepSpeed ZeRO-3 with {mode}, which is not supported. Do without "
                    f"that, or use ZeRO-2 or FSDP2."
                )
            group, size = parameter.ds_process_group, parameter.ds_tensor.numel()
            rank = torch.distributed.get_rank(group)
            start, stop = (min(size * index, parameter.ds_numel) for index in (rank, rank + 1))
            layout = Range(parameter.ds_shape, start, stop, parameter.device, group or torch.distributed.group.WORLD)
            found[id(parameter)] = stand_in(parameter, parameter.ds_tensor, 0, layout)
        return found

    def drop_gathered(self) -> None:
        for parameter in _partitioned(self.module):
            if parameter.ds_status.name == "NOT_AVAILABLE":
                continue
            # The optimizer also waits for prefetches. It frees the whole model, so it is called at most once.
            if optimizer := getattr(parameter, "_z3_optimizer", None):
                optimizer.empty_partition_cache()
            elif parameter.ds_status.name == "AVAILABLE":
                parameter.partition()
            else:
                raise RuntimeError(
                    "DeepSpeed ZeRO-3 is still prefetching parameters, so their shards cannot be written. Call "
                    "engine.optimizer.empty_partition_cache() first."
                )

    def fingerprint(self) -> Hashable:
        return tuple((p.ds_tensor.data_ptr(), p.requires_grad) for p in _partitioned(self.module))


def _unknown_mode(parameter: Any) -> str | None:
    shard, ranks = parameter.ds_tensor, torch.distributed.get_world_size(parameter.ds_process_group)
    if parameter.nvme_swapper is not None:
        return "parameters offloaded to NVMe"
    if parameter.ds_zero_param_process_group is not None:
        return "secondary partitions (zero_hpz_partition_size)"
    if hasattr(shard, "ds_quant_scale") or shard.dtype != parameter.dtype:
        return "quantized partitions"
    if ranks != torch.distributed.get_world_size():
        return "partitions over only some of the ranks (MiCS, or tensor or expert parallelism)"
    if shard.numel() != -(-parameter.ds_numel // ranks):
        return "partitions that are offloaded by offload_states(), or of an unknown size"
    return None
