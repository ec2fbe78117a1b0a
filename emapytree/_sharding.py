"""DTensors: each rank keeps and updates its own shard."""

import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor


def is_dtensor(value: Any) -> bool:
    if type(value) is Tensor:
        return False
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local(tensor: Any) -> Tensor:
    return tensor._local_tensor if is_dtensor(tensor) else tensor  # type: ignore[no-any-return]


def full(tensor: Tensor) -> Tensor:
    """A plain tensor as it is, or a DTensor gathered, which is a collective."""
    return Sharding.of(tensor).gather(local(tensor)) if is_dtensor(tensor) else tensor


class Sharding(NamedTuple):
    """How a full tensor is spread over the ranks."""

    mesh: Any
    placements: tuple[Any, ...]
    shape: torch.Size

    @classmethod
    def of(cls, tensor: Any) -> "Sharding":
        return cls(tensor.device_mesh, tuple(tensor.placements), tensor.shape)

    def wrap(self, shard: Tensor) -> Tensor:
        # Not DTensor.from_local, which would move an offloaded shard back to the accelerator.
        from torch.distributed.tensor import DTensor
        from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

        meta = TensorMeta(self.shape, torch.empty(self.shape, device="meta").stride(), shard.dtype)
        return DTensor(shard, DTensorSpec(self.mesh, self.placements, meta), requires_grad=False)

    def gather(self, shard: Tensor) -> Tensor:
        """The full tensor, on the shard's device. A collective."""
        spread: Any = self.wrap(shard.to(self.mesh.device_type))
        whole: Tensor = spread.full_tensor()
        return whole.to(shard.device)

    def cut(self, whole: Tensor) -> Tensor:
        """This rank's shard of a full tensor that every rank holds."""
        from torch.distributed.tensor import distribute_tensor

        return local(distribute_tensor(whole.detach(), self.mesh, self.placements, src_data_rank=None))


def any_rank(found: bool, groups: Iterable[tuple[Any, torch.device]]) -> bool:
    """Whether `found` is true on any rank of these process groups. A collective, if there are groups."""
    for group, device in groups:
        vote = torch.tensor(int(found), device=device)
        torch.distributed.all_reduce(vote, torch.distributed.ReduceOp.MAX, group)
        found = bool(vote)
    return found


def rank_and_world_size() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return 0, 1
