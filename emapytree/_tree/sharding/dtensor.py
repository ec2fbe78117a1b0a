"""DTensors, which FSDP2 and tensor parallelism make of parameters."""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .interface import Group


def is_dtensor(value: Any) -> bool:
    """Importing DTensor takes long, so this does not: if nobody else has, there can be none."""
    if type(value) is Tensor:
        return False
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local(tensor: Any) -> Tensor:
    """This rank's part of a DTensor. Any other tensor as it is."""
    # `to_local()` would give a new object at each call, and a guard could not tell whether it is still the same.
    shard: Tensor = tensor._local_tensor if is_dtensor(tensor) else tensor
    return shard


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
        # The public `DTensor.from_local` would move a shard that is kept on the host back to the accelerator.
        from torch.distributed.tensor import DTensor
        from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

        contiguous_strides = torch.empty(self.shape, device="meta").stride()
        meta = TensorMeta(self.shape, contiguous_strides, shard.dtype)
        return DTensor(shard, DTensorSpec(self.mesh, self.placements, meta), requires_grad=False)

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
