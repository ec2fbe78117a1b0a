"""`FullyShardedDataParallel`, which joins a module's parameters into one flat one and shards that."""

from collections.abc import Hashable

import torch
from torch import Tensor

from ..._base import torch_private
from .flat import Range, stand_in
from .interface import Adapter


class Fsdp1(Adapter):
    """One wrapper. Each parameter is read from the flat shard, whatever the model shows at the moment."""

    engine = "FSDP1"
    manages = staticmethod(torch_private.is_fsdp1_module)

    def shards(self, what: str) -> dict[int, Tensor | None]:
        try:
            flat = torch_private.fsdp1_flat(self.module)
        except AttributeError as error:
            raise TypeError(
                f"{what} is sharded by the FSDP1 of torch {torch.__version__}, which this emapytree does not know "
                f"({error}). Upgrade emapytree, or shard with FSDP2 (fully_shard)."
            ) from error
        if flat is None:
            return {}
        if flat.is_tensor_parallel:
            raise TypeError(f"{what} has FSDP1 on top of tensor parallelism, which is not supported. Use FSDP2.")
        found: dict[int, Tensor | None] = {id(flat.parameter): None}
        for piece in flat.pieces:
            layout = Range(piece.shape, piece.start, piece.stop, flat.device, flat.group, flat.replicas, piece.strides)
            leaf = stand_in(piece.original, flat.shard, piece.offset, layout)
            found.update(dict.fromkeys(map(id, piece.shown), leaf))
        return found

    def drop_gathered(self) -> None:
        if torch_private.fsdp1_is_summoned(self.module):
            raise RuntimeError(
                "The shards of an FSDP1 model cannot be written inside summon_full_params(), which would write its "
                "own copy back. Enter swapped() first."
            )
        torch_private.fsdp1_free_gathered(self.module)

    def fingerprint(self) -> Hashable:
        return torch_private.fsdp1_fingerprint(self.module)
