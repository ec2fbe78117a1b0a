"""DTensors: each rank keeps and updates its own shard."""

import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._base import torch_private


def is_dtensor(value: Any) -> bool:
    if type(value) is Tensor:
        return False
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local(tensor: Any) -> Tensor:
    return torch_private.local_shard(tensor) if is_dtensor(tensor) else tensor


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
        return torch_private.make_dtensor(shard, *self)

    def gather(self, shard: Tensor) -> Tensor:
        """The full tensor, on the shard's device. A collective."""
        spread: Any = self.wrap(shard.to(self.mesh.device_type))
        whole: Tensor = spread.full_tensor()
        return whole.to(shard.device)

    def cut(self, whole: Tensor) -> Tensor:
        """This rank's shard of a full tensor that every rank holds."""
        from torch.distributed.tensor import distribute_tensor

        return local(distribute_tensor(whole.detach(), self.mesh, self.placements, src_data_rank=None))


def true_leaves(module: nn.Module) -> dict[int, Tensor]:
    """By id, the shard behind each parameter that this module has left gathered, as a forward pass does."""
    if not torch_private.is_fsdp2_module(module):
        return {}
    return {id(shown): shard for shown, shard in torch_private.fsdp2_shards(module) if shown is not shard}


def gathering(modules: Iterable[nn.Module]) -> list[Any]:
    """Those of the modules that may keep gathered copies of their shards."""
    return list(filter(torch_private.is_fsdp2_module, modules))


def drop_gathered(modules: Iterable[Any]) -> None:
    """Make modules from `gathering` gather again. Every write to their shards needs it."""
    for module in modules:
        module.reshard()


def process_groups(shardings: Iterable[Sharding | None]) -> list[tuple[Any, torch.device]]:
    """The groups over which some leaves are spread, each with the device for its collectives."""
    meshes = dict.fromkeys(sharding.mesh for sharding in shardings if sharding)
    return [(group, torch.device(mesh.device_type)) for mesh in meshes for group in mesh.get_all_groups()]


def is_first_rank(groups: Iterable[tuple[Any, torch.device]]) -> bool:
    return all(torch.distributed.get_rank(group) == 0 for group, _ in groups)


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
