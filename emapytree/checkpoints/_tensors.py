"""Tensors whose values are read or computed only when they are needed, so that one at a time is in memory."""

import math
import zlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .._base import files


@dataclass(eq=False, slots=True)
class LazyTensor:
    """A shape and a dtype, and a function that gives the values. What it gives may be a view of a source."""

    shape: torch.Size
    dtype: torch.dtype
    produce: Callable[[], Tensor]

    def numel(self) -> int:
        return self.shape.numel()

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.produce().clone()


AnyTensor = Tensor | LazyTensor


def saved(key: str, shape: Sequence[int], dtype: torch.dtype, produce: Callable[[], Tensor]) -> AnyTensor:
    """A tensor in a file. Counters and our settings are read at once, because layouts are recognised by them."""
    if math.prod(shape) <= 1 or (dtype == torch.uint8 and key.endswith("settings")):
        return produce()
    return LazyTensor(torch.Size(shape), dtype, produce)


def read(tensor: AnyTensor) -> Tensor:
    """The values on the CPU, for reading only."""
    return tensor.produce() if isinstance(tensor, LazyTensor) else tensor.detach().cpu()


def copied(value: Any) -> Any:
    """A tensor's values in contiguous memory of their own, tied to no file. Anything else is returned as it is."""
    return read(value).clone(memory_format=torch.contiguous_format) if isinstance(value, AnyTensor) else value


def cast(tensor: AnyTensor, dtype: torch.dtype) -> AnyTensor:
    if tensor.dtype == dtype:
        return tensor
    return LazyTensor(tensor.shape, dtype, lambda: read(tensor).to(dtype))


def nbytes(tensor: AnyTensor) -> int:
    return tensor.numel() * tensor.dtype.itemsize


def is_continuous(tensor: AnyTensor) -> bool:
    """Whether a mean of such tensors makes sense, as it does not of integers and booleans."""
    return tensor.dtype.is_floating_point or tensor.dtype.is_complex


def _is_plain(tensor: Any) -> bool:
    is_strided = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return is_strided and not (tensor.is_quantized or tensor.is_meta)


def is_readable(tensor: AnyTensor) -> bool:
    return isinstance(tensor, LazyTensor) or _is_plain(tensor)


def is_float(value: Any) -> bool:
    return is_readable(value) and value.is_floating_point()


def fingerprint(tensor: AnyTensor) -> Hashable:
    """Equal for equal tensors."""
    data = files.raw_bytes(read(tensor))
    return tensor.shape, tensor.dtype, bytes(data[:256]), zlib.crc32(data)


def check_readable(key: str, tensor: AnyTensor) -> None:
    if not is_readable(tensor):
        raise ValueError(f"{key!r} is sparse, quantized, sharded or has no values. Save it as a whole, dense tensor.")


def identity(value: Any) -> Hashable:
    """Equal for the names of a tied tensor in a `state_dict`, which are separate objects."""
    if _is_plain(value) and value.data_ptr():
        return value.data_ptr(), value.dtype, value.shape, value.stride()
    return id(value)
