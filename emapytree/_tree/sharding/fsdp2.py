"""FSDP2, or `fully_shard`, which shards each parameter as a DTensor."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .interface import ShardedModule

# For each parameter that a module manages, what the model shows now and the shard. They differ while it is gathered.
Parameters = list[tuple[Tensor, Tensor]]


class Fsdp2(ShardedModule):
    """A module given to `fully_shard`. A forward pass may leave gathered parameters in place of its DTensors."""

    engine = "FSDP2"

    def shards(self, what: str) -> dict[int, Tensor | None]:
        try:
            return by_gathered_id(_parameters_of(self.module))
        except AttributeError as error:
            raise TypeError(
                f"{what} is sharded by the FSDP2 of torch {torch.__version__}, which this emapytree does not know "
                f"({error}). Upgrade emapytree."
            ) from error

    def drop_gathered(self) -> None:
        self.module.reshard()

    def before_update(self) -> None:
        self.drop_gathered()


def by_gathered_id(parameters: Parameters) -> dict[int, Tensor | None]:
    """The shards of those parameters that are gathered, by the id of the gathered tensor."""
    return {id(shown): shard for shown, shard in parameters if shown is not shard}


def with_parameters(modules: list[Any]) -> Iterator[tuple[Any, Parameters]]:
    """Each of these FSDP2 modules with its parameters."""
    for module in modules:
        try:
            parameters = _parameters_of(module)
        except (AttributeError, AssertionError):
            continue  # The module may have nothing to do with the tree. If it is in the tree, `shards` refuses it.
        yield module, parameters


def _parameters_of(module: Any) -> Parameters:
    state = module._get_fsdp_state()
    # Older releases have one group at most, or None for a module without parameters of its own.
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    parameters = []
    for group in filter(None, groups):
        for managed in group.fsdp_params:
            shown = getattr(managed._module_info.module, managed._module_info.param_name)
            parameters.append((shown, managed.sharded_param))
    return parameters
