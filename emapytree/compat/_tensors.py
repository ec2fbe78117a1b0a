"""A module's tensors by path, and the plain arithmetic that the stand-ins do outside an update."""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..integration import path_of_key

HALVES = (torch.float16, torch.bfloat16)
_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)


class Entry(NamedTuple):
    """A parameter or buffer, and where its module holds it."""

    name: str  # As in `named_parameters()`, with the segments that wrappers add.
    owner: nn.Module
    key: str
    tensor: Tensor


def modules(root: nn.Module) -> Iterator[tuple[str, str, nn.Module]]:
    """Each module after the prefix of its tensors' names, and that of their paths, which leave wrappers out."""
    seen: dict[str, tuple[str, nn.Module]] = {}
    for name, module in root.named_modules(remove_duplicate=False):
        path = ""
        if name:
            above, _, key = name.rpartition(".")
            path, parent = seen[above]
            path += "" if isinstance(parent, _PARALLEL) or not path_of_key(key) else f"{key}."
        seen[name] = path, module
        yield f"{name}." if name else "", path, module


def entries(root: nn.Module) -> dict[str, Entry]:
    """Every parameter and buffer by path. A tied one is under each of its paths."""
    return {
        path + key: Entry(name + key, module, key, tensor)
        for name, path, module in modules(root)
        for key, tensor in chain(module.named_parameters("", False, False), module.named_buffers("", False, False))
    }


def is_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def widened(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALVES else dtype


def copy_into(target: Tensor, source: Tensor) -> None:
    target.copy_(source)


def lerp_into(target: Tensor, source: Tensor, weight: float) -> None:
    """Move `target` toward `source`, on any device. Half precision is rounded once, at the end."""
    dtype = widened(target.dtype)
    if weight == 1:
        target.copy_(source)
    elif dtype == target.dtype:
        target.lerp_(source.to(target), weight)
    else:
        target.copy_(target.to(dtype).lerp_(source.to(target.device, dtype), weight))
