"""Parameters under DeepSpeed ZeRO-3, which are empty between uses. `EMAModel` keeps whole averages of them."""

import importlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor


def is_managed(parameter: Tensor) -> bool:
    """Whether ZeRO-3 has taken it over, be it whole or partitioned at this moment."""
    return hasattr(parameter, "ds_id")


def is_partitioned(parameter: Any) -> bool:
    """Whether this rank has only its part of it at this moment."""
    return is_managed(parameter) and parameter.ds_status.name != "AVAILABLE"


def full_shape(parameter: Tensor) -> torch.Size:
    """Its shape when it is whole."""
    return getattr(parameter, "ds_shape", parameter.shape)


def gathered(parameters: Iterable[Tensor]) -> Iterator[Tensor]:
    """Each parameter, whole until the next is asked for. Every rank must take part."""
    for parameter in parameters:
        if is_partitioned(parameter):
            with importlib.import_module("deepspeed").zero.GatheredParameters(parameter):
                yield parameter
        else:
            yield parameter
