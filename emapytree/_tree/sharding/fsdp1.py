"""FSDP1, or `FullyShardedDataParallel`, which joins a module's parameters into one flat one and shards that.

A wrapper has a *handle*, unless it has no parameters of its own, and the handle has the flat parameter. Each rank's
shard of that holds a range of elements, possibly an empty one, of each original parameter.
"""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from .flat import Range, stand_in
from .interface import ShardedModule


class Fsdp1(ShardedModule):
    """One wrapper. Each parameter is read from the flat shard, whatever the model shows at the moment."""

    engine = "FSDP1"

    def shards(self, what: str) -> dict[int, Tensor | None]:
        try:
            handle = self.module._handle
            if handle is None:
                return {}
            if any(extension is not None for extension in handle.flat_param._param_extensions):
                raise TypeError(f"{what} has FSDP1 on top of tensor parallelism, which is not supported. Use FSDP2.")
            return self._shards_of(handle.flat_param)
        except AttributeError as error:
            raise TypeError(
                f"{what} is sharded by the FSDP1 of torch {torch.__version__}, which this emapytree does not know "
                f"({error}). Upgrade emapytree, or shard with FSDP2 (fully_shard)."
            ) from error

    def _shards_of(self, flat: Any) -> dict[int, Tensor | None]:
        shards: dict[int, Tensor | None] = {id(flat): None}  # The flat parameter itself is no leaf.
        by_owner_and_name = {}
        for index, info in enumerate(flat._param_infos):
            original = flat._params[index] if flat._params else flat
            offset = flat._shard_param_infos[index].offset_in_shard or 0
            leaf = stand_in(original, _local_shard(flat), offset, self._layout(flat, index))
            by_owner_and_name[info.module, info.param_name] = leaf
            shards[id(getattr(info.module, info.param_name))] = leaf
        # A tied parameter is in the flat one only once, but the model may show another view of it under each name.
        for tied in flat._shared_param_infos:
            shown = getattr(tied.module, tied.param_name)
            shards[id(shown)] = by_owner_and_name[tied.prim_module, tied.prim_param_name]
        return shards

    def _layout(self, flat: Any, index: int) -> Range:
        """Which elements of one original parameter this rank has."""
        part = flat._shard_param_infos[index]
        start = stop = 0
        if part.in_shard:
            start = part.intra_param_start_idx
            stop = part.intra_param_end_idx + 1

        # Newer releases flatten a parameter in the order of its memory, which differs for channels_last.
        contiguities = getattr(flat, "_contiguities", None)
        strides = None
        if contiguities and not contiguities[index]:
            strides = tuple(flat._strides[index])

        handle = self.module._handle
        if handle.uses_sharded_strategy:
            group = handle.process_group
            replicas = getattr(self.module, "_inter_node_pg", None)  # Only hybrid sharding has that.
        else:
            group = None
            replicas = handle.process_group
        return Range(flat._shapes[index], start, stop, handle.device, group, replicas, strides)

    def drop_gathered(self) -> None:
        from torch.distributed.utils import _free_storage

        handle = self.module._handle
        if handle is None:
            return
        if handle._training_state.name == "SUMMON_FULL_PARAMS":
            raise RuntimeError(
                "The shards of an FSDP1 model cannot be written inside summon_full_params(), which would write its "
                "own copy back. Enter swapped() first."
            )
        # After a forward pass the root keeps its gathered parameter, and would use it again.
        if gathered := _gathered_buffers(handle.flat_param):
            with torch.inference_mode(False), torch.no_grad():
                handle.reshard(True)
            handle._prefetched = False
            for buffer in gathered:
                _free_storage(buffer)

    def fingerprint(self) -> Hashable:
        if self.module._handle is None:
            return ()
        flat = self.module._handle.flat_param
        originals = flat._params or [flat]
        return _local_shard(flat).data_ptr(), *(parameter.requires_grad for parameter in originals)


def _local_shard(flat: Any) -> Tensor:
    """Until the first forward pass has set the attribute, the flat parameter is itself the shard."""
    shard: Tensor = getattr(flat, "_local_shard", flat)
    return shard


def _gathered_buffers(flat: Any) -> list[Tensor]:
    """The buffers into which the flat parameter is gathered, if they hold memory now."""
    if not hasattr(flat, "_full_param_padded"):
        return []
    buffers = [flat._full_param_padded, getattr(flat, "_full_prec_full_param_padded", None)]
    return [buffer for buffer in buffers if buffer is not None and buffer.untyped_storage().nbytes()]
