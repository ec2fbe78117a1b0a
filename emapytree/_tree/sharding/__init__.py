"""Sharded models: each rank keeps and updates its own shard.

A `Layout` says how one tensor is spread, and an `Adapter` finds an engine's shards in a module. Both are in
interface.py, and the core knows nothing else of any engine.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ..._base import torch_private
from .dtensor import Fsdp2, Sharding, all_managed, is_dtensor, local
from .flat import LAYOUTS
from .fsdp1 import Fsdp1
from .interface import Adapter, Group, Layout
from .zero3 import Zero3, is_partitioned

__all__ = ["Adapter", "Layout", "Sharding", "is_dtensor", "local"]

_ADAPTERS: tuple[type[Adapter], ...] = (Fsdp2, Fsdp1, Zero3)


def layout_of(value: Any) -> Layout | None:
    """None for anything that is not a shard."""
    if is_dtensor(value):
        return Sharding.of(value)
    return LAYOUTS.get(value) if LAYOUTS and isinstance(value, Tensor) else None


def like(shard: Any, tensor: Tensor) -> Tensor:
    """A tensor that was computed from a shard, as a shard again. Only DTensors stay one by themselves."""
    layout = layout_of(shard)
    return layout.wrap(tensor) if layout and not is_dtensor(tensor) else tensor


def full(tensor: Tensor) -> Tensor:
    """A whole tensor as it is, or a shard gathered, which is a collective."""
    layout = layout_of(tensor)
    return layout.gather(local(tensor)) if layout else tensor


def hidden_by(tensor: Tensor) -> str | None:
    """The engine that keeps this parameter's values elsewhere, where only its adapter finds them."""
    if is_partitioned(tensor):
        return Zero3.engine
    return Fsdp1.engine if torch_private.is_fsdp1_parameter(tensor) else None


def gathering(modules: Iterable[nn.Module]) -> list[Adapter]:
    """An adapter for each of the modules that may keep gathered copies of its shards."""
    return [adapter(module) for module in modules for adapter in _ADAPTERS if adapter.manages(module)]


def behind_gathered() -> dict[int, Tensor | None]:
    """By the id of each gathered FSDP2 parameter, its shard. A tree may have it without the module that gathered it."""
    return {id(shown): shard for _, pairs in all_managed() for shown, shard in pairs if shown is not shard}


def around(leaves: Iterable[Any], inside: Iterable[Adapter]) -> list[Adapter]:
    """Adapters for the modules outside a tree that gather some of its leaves: a submodule's parent, say."""
    shards, known = {id(leaf) for leaf in leaves if is_dtensor(leaf)}, {adapter.module for adapter in inside}
    outside = ((module, pairs) for module, pairs in all_managed() if module not in known) if shards else ()
    return [Fsdp2(module) for module, pairs in outside if any(id(shard) in shards for _, shard in pairs)]


def drop_gathered(adapters: Iterable[Adapter]) -> None:
    """Make modules gather again. Every write to their shards needs it."""
    for adapter in adapters:
        adapter.drop_gathered()


def before_update(adapters: Iterable[Adapter]) -> None:
    for adapter in adapters:
        adapter.before_update()


def process_groups(layouts: Iterable[Layout | None]) -> list[Group]:
    """The groups over which some leaves are spread, in the same order on every rank."""
    return list(dict.fromkeys(group for layout in dict.fromkeys(layouts) if layout for group in layout.groups()))


def is_first_rank(groups: Iterable[Group]) -> bool:
    return all(torch.distributed.get_rank(group) == 0 for group, _ in groups)


def any_rank(found: bool, groups: Iterable[Group]) -> bool:
    """Whether `found` is true on any rank of these process groups. A collective, if there are groups."""
    for group, device in groups:
        vote = torch.tensor(int(found), device=device)
        torch.distributed.all_reduce(vote, torch.distributed.ReduceOp.MAX, group)
        found = bool(vote)
    return found


def rank_and_world_size() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return 0, 1


def has_other_ranks() -> bool:
    return rank_and_world_size()[1] > 1
