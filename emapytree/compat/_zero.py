"""Parameters under DeepSpeed ZeRO-3, which are empty between uses. `EMAModel` keeps whole averages of them."""

import importlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor


def is_managed(parameter: Tensor) -> bool:
    return hasattr(parameter, "ds_id")


def is_partitioned(parameter: Any) -> bool:
    return is_managed(parameter) and parameter.ds_status.name != "AVAILABLE"


def full_shape(parameter: Tensor) -> torch.Size:
    return getattr(parameter, "ds_shape", parameter.shape)


def gathered(parameters: Iterable[Tensor]) -> Iterator[Tensor]:
    """Each parameter, whole until the next is asked for. Every rank must take part."""
    for parameter in parameters:
        if is_partitioned(parameter):
            with importlib.import_module("deepspeed").zero.GatheredParameters(parameter):
                yield parameter
        else:
            yield parameter
