"""The lists of parameters that `EMAModel` is given: checking them, and recognising what was written into them.

Such a list has no names, so its tensors are matched with the `EMAModel`'s own by position.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from .._base import memory
from .._tree.sharding import is_dtensor, local
from ._tensors import HALVES
from ._zero import full_shape, is_partitioned

_SAME_SELECTION = "They are matched by position, so pass the same selection of the same model, in the same order."


def as_list(parameters: Iterable[Tensor] | nn.Module) -> list[Tensor]:
    """The parameters in a new list, unchecked. diffusers also takes a module for them."""
    if isinstance(parameters, nn.Module):
        return list(parameters.parameters())
    return list(parameters)


def checked(
    parameters: Iterable[Tensor] | nn.Module, *, argument: str = "parameters", may_gather: bool = False
) -> list[Tensor]:
    """The parameters in a list. Each must be a tensor, and one that ZeRO-3 has left whole, unless `may_gather`."""
    given = as_list(parameters)
    for index, value in enumerate(given):
        if not isinstance(value, Tensor):
            raise TypeError(
                f"{argument}[{index}] is a {type(value).__name__}. Pass tensors, as model.parameters() gives."
            )
        if is_partitioned(value) and not may_gather:
            raise RuntimeError(
                f"{argument}[{index}] is partitioned by DeepSpeed ZeRO-3, and only step() gathers. Pass the parameters "
                f"of an unpartitioned model, or call this inside deepspeed.zero.GatheredParameters."
            )
    return given


def matched(
    parameters: Iterable[Tensor], held: Sequence[Tensor], *, argument: str = "parameters", may_gather: bool = False
) -> list[Tensor]:
    """As `checked`, and the parameters must have the count and the shapes of the tensors that are `held`."""
    given = checked(parameters, argument=argument, may_gather=may_gather)
    if len(given) != len(held):
        raise ValueError(f"{argument} has {len(given)} tensors, but the EMAModel has {len(held)}. {_SAME_SELECTION}")
    for index, (parameter, own) in enumerate(zip(given, held)):
        if full_shape(parameter) != own.shape:
            raise ValueError(
                f"{argument}[{index}] has shape {tuple(full_shape(parameter))}, but the EMAModel's has "
                f"{tuple(own.shape)}. {_SAME_SELECTION}"
            )
    return given


def writable(parameters: Iterable[Tensor], values: Sequence[Tensor]) -> list[Tensor]:
    """As `matched`, and each parameter must be sharded as its value is, so that `write` cannot fail half way."""
    given = matched(parameters, values)
    for index, (parameter, value) in enumerate(zip(given, values)):
        check_sharded_alike(index, parameter, value)
    return given


def check_sharded_alike(index: int, parameter: Tensor, held: Tensor) -> None:
    """Raise if one of the two is a DTensor and the other is not."""
    if is_dtensor(held) and not is_dtensor(parameter):
        raise RuntimeError(
            f"parameters[{index}] is a whole tensor, but the EMAModel's is a shard. FSDP2 leaves parameters gathered "
            f"after a forward pass with no backward: call model.reshard(), and then pass model.parameters() again. "
            f"For a model that is not sharded, copy from full_tensor() of each of shadow_params."
        )
    if is_dtensor(parameter) and not is_dtensor(held):
        raise RuntimeError(
            f"parameters[{index}] is a shard, but the EMAModel's is a whole tensor. Build the EMAModel after "
            f"sharding, and if a forward pass has run, call model.reshard() first."
        )


def write(parameters: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    """Overwrite each parameter with its value."""
    for parameter, value in zip(parameters, values):
        parameter.data.copy_(value.data)
    torch.clear_autocast_cache()  # Autocast's cached casts of the old weights would hide the new ones.


# Recognising parameters, and the values that they hold.


def same_memory(these: Sequence[Tensor], those: Sequence[Tensor]) -> bool:
    """Whether two lists are the same parameters, even if one has them as `.data` or detached."""
    return [local(tensor).data_ptr() for tensor in these] == [local(tensor).data_ptr() for tensor in those]


def checksum(tensor: Tensor) -> int:
    """Of this rank's values. A cast that keeps them keeps it too."""
    values = local(tensor).detach()
    return int(memory.checksum(values if values.is_complex() else values.float()))


def checksums_once_written(parameter: Tensor, value: Tensor) -> set[int]:
    """The checksums that a parameter can have while it holds this value. A pipeline may cast it meanwhile."""
    written = local(value).detach().to(parameter.device, parameter.dtype)
    dtypes = {written.dtype}
    if written.is_floating_point():
        dtypes.update(HALVES)
    return {checksum(written.to(dtype)) for dtype in dtypes}
