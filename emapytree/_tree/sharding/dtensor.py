"""DTensors, and FSDP2, which shards parameters as DTensors."""

import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._base import torch_private
from .interface import Adapter, Group


def is_dtensor(value: Any) -> bool:
    if type(value) is Tensor:
        return False
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local(tensor: Any) -> Tensor:
    return torch_private.local_shard(tensor) if is_dtensor(tensor) else tensor


class Sharding(NamedTuple):
    """The `Layout` of a DTensor."""

    mesh: Any
    placements: tuple[Any, ...]
    shape: torch.Size

    @classmethod
    def of(cls, tensor: Any) -> "Sharding":
        return cls(tensor.device_mesh, tuple(tensor.placements), tensor.shape)

    @property
    def part(self) -> str:
        return ""

    def position(self) -> list[int]:
        """Which shard this is. An unpickled mesh still tells that of the rank that pickled it."""
        coordinate = self.mesh.get_coordinate() or ()
        return [index for index, placement in zip(coordinate, self.placements) if not placement.is_replicate()]

    def wrap(self, shard: Tensor) -> Tensor:
        return torch_private.make_dtensor(shard, *self)

    def gather(self, shard: Tensor) -> Tensor:
        spread: Any = self.wrap(shard.to(self.mesh.device_type))
        whole: Tensor = spread.full_tensor()
        return whole.to(shard.device)

    def cut(self, whole: Tensor) -> Tensor:
        """This rank's shard of a tensor that it has whole. No other rank takes part."""
        from torch.distributed.tensor import DTensor, Replicate, distribute_tensor

        if torch.__version__ >= "2.7":
            return local(distribute_tensor(whole.detach(), self.mesh, self.placements, src_data_rank=None))
        # Here `distribute_tensor` always scatters from the first rank. Sharding a replica sends nothing.
        replica = DTensor.from_local(whole.detach(), self.mesh, [Replicate()] * self.mesh.ndim, run_check=False)
        return local(replica.redistribute(placements=self.placements))

    def groups(self) -> list[Group]:
        return [(group, torch.device(self.mesh.device_type)) for group in self.mesh.get_all_groups()]


class Fsdp2(Adapter):
    """A module given to `fully_shard`. A forward pass may leave gathered parameters in place of its DTensors."""

    engine = "FSDP2"
    manages = staticmethod(torch_private.is_fsdp2_module)

    def shards(self, what: str) -> dict[int, Tensor | None]:
        try:
            return {id(shown): shard for shown, shard in torch_private.fsdp2_shards(self.module) if shown is not shard}
        except AttributeError as error:
            raise TypeError(
                f"{what} is sharded by the FSDP2 of torch {torch.__version__}, which this emapytree does not know "
                f"({error}). Upgrade emapytree."
            ) from error

    def drop_gathered(self) -> None:
        self.module.reshard()

    before_update = drop_gathered


def all_managed() -> Iterator[tuple[Any, list[tuple[Tensor, Tensor]]]]:
    """Each FSDP2 module in the process, with what stands in the model and the shard for each of its parameters."""
    for module in torch_private.fsdp2_modules():
        try:
            pairs = torch_private.fsdp2_shards(module)
        except (AttributeError, AssertionError):  # It may have nothing to do with the tree. Inside one, it is refused.
            continue
        yield module, pairs
