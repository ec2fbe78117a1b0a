"""A module's tensors by path, and the plain arithmetic that the stand-ins do outside an update.

A tensor has a *name*, which `named_parameters()` gives and ema-pytorch's arguments use, and a *path*, which the core
uses. The path is the name without the segments that wrappers such as DDP and `torch.compile` add.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..integration import path_of_key

HALVES = (torch.float16, torch.bfloat16)
_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)


class Entry(NamedTuple):
    """A parameter or buffer, and where its module holds it.

    Attributes:
        name: Its name in the outermost module.
        owner: The submodule on which it is registered.
        key: Its attribute there.
        tensor: What that attribute held when the entry was made.
    """

    name: str
    owner: nn.Module
    key: str
    tensor: Tensor


# These two functions cannot be left to `Walk`. They must see a module as ema-pytorch does, with each tensor's name, and
# with the tensor that the module shows now. A `Walk` keeps no names, and shows shards in place of gathered parameters.


def modules(root: nn.Module) -> Iterator[tuple[str, str, nn.Module]]:
    """For each module, parents first: the prefix of its tensors' names, that of their paths, and the module."""
    yield "", "", root
    seen = {"": ("", root)}  # By name, each module's prefix of paths and the module itself.
    for name, module in root.named_modules(remove_duplicate=False):
        if not name:
            continue
        parent_name, _, key = name.rpartition(".")
        path_prefix, parent = seen[parent_name]
        is_added_by_wrapper = isinstance(parent, _PARALLEL) or not path_of_key(key)
        if not is_added_by_wrapper:
            path_prefix += f"{key}."
        seen[name] = (path_prefix, module)
        yield f"{name}.", path_prefix, module


def entries(root: nn.Module) -> dict[str, Entry]:
    """Every parameter and buffer by path. A tied one is under each of its paths."""
    found = {}
    for name_prefix, path_prefix, module in modules(root):
        parameters = module.named_parameters(recurse=False, remove_duplicate=False)
        buffers = module.named_buffers(recurse=False, remove_duplicate=False)
        for key, tensor in (*parameters, *buffers):
            found[path_prefix + key] = Entry(name_prefix + key, module, key, tensor)
    return found


def is_float(tensor: Tensor) -> bool:
    """Whether it can be averaged, which a complex tensor also can."""
    return tensor.is_floating_point() or tensor.is_complex()


def widened(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which a tensor of this dtype is averaged."""
    return torch.float32 if dtype in HALVES else dtype


def copy_into(target: Tensor, source: Tensor) -> None:
    """Overwrite `target` with `source`, which may have any device and dtype."""
    target.copy_(source)


def lerp_into(target: Tensor, source: Tensor, weight: float) -> None:
    """Move `target` toward `source`, on any device. Half precision is rounded once, at the end."""
    if weight == 1:
        target.copy_(source)
    elif target.dtype in HALVES:
        wide = target.float()
        wide.lerp_(source.to(wide), weight)
        target.copy_(wide)
    else:
        target.lerp_(source.to(target), weight)
