"""Shards that are a range of the flattened tensor, as FSDP1 and ZeRO-3 make them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from .interface import Group

# The layout of each such shard. The shard is a plain tensor, so that the kernels take it. Its layout cannot be an
# attribute, because that would be pickled with the tensor, and a process group cannot be pickled.
LAYOUTS: Any = WeakIdKeyDictionary()


class Range(NamedTuple):
    """The `Layout` in which this rank has the elements from `start` to `stop`, and no other of its group has them."""

    shape: torch.Size
    start: int
    stop: int
    device: torch.device  # Where collectives run.
    group: Any  # None if this rank has all the elements.
    replicas: Any = None  # The group of the ranks that have the same range.
    strides: tuple[int, ...] | None = None  # Given if elements are counted in the order of a memory format.

    @property
    def part(self) -> str:
        return f"[{self.start}:{self.stop}]"

    def wrap(self, shard: Tensor) -> Tensor:
        LAYOUTS[shard] = self
        return shard

    def gather(self, shard: Tensor) -> Tensor:
        flat = torch.zeros(self.shape.numel(), dtype=shard.dtype, device=self.device)
        flat[self.start : self.stop] = shard.detach()
        if self.group is not None:
            # `all_gather` wants ranges of one length. A sum of bytes, of which all but one are zero, is as exact.
            torch.distributed.all_reduce(flat.view(torch.uint8), group=self.group)
        if self.strides:
            return flat.as_strided(self.shape, self.strides).contiguous().to(shard.device)
        return flat.view(self.shape).to(shard.device)

    def cut(self, whole: Tensor) -> Tensor:
        whole = whole.detach()
        if self.strides:
            flat = whole.new_empty(whole.numel())
            flat.as_strided(self.shape, self.strides).copy_(whole)
        else:
            flat = whole.reshape(-1)
        return flat[self.start : self.stop]

    def groups(self) -> list[Group]:
        return [(group, self.device) for group in (self.group, self.replicas) if group is not None]


@torch.inference_mode(False)
def stand_in(original: Tensor, buffer: Tensor, offset: int, layout: Range) -> Tensor:
    """A parameter for the walk, on this rank's elements of `original`, which begin at `offset` in the buffer."""
    count = layout.stop - layout.start
    values = buffer.detach()[offset : offset + count] if count else buffer.new_empty(0)
    leaf: Any = nn.Parameter(values, original.requires_grad)
    if hasattr(original, "quant_state"):  # By this attribute the store knows packed bits, which it must not average.
        leaf.quant_state = None
    return layout.wrap(leaf)
