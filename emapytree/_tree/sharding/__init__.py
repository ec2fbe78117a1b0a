"""Sharded models: each rank keeps and updates its own shard, so an update needs no communication.

The rest of the package uses the functions of this file, and knows nothing else of any engine.

- `interface.py` has the two abstractions. A `Layout` says how one tensor is spread over the ranks, and a
  `ShardedModule` finds an engine's shards in a module. Read it first.
- `dtensor.py` and `flat.py` are the two layouts: a DTensor's, and a range of the flattened tensor.
- `fsdp2.py`, `fsdp1.py` and `zero3.py` each have the `ShardedModule` of one engine. Those engines have no public way
  to their shards, so these files and `dtensor.py` use private names. The distributed tests try them.
- `marks.py` recognises the engines, so that the file of each is loaded only when a model uses it.

To support another engine, write its mark and its `ShardedModule`, and add them to `gathering`.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from . import marks
from .dtensor import Sharding, is_dtensor, local
from .flat import LAYOUTS
from .interface import Group, Layout, ShardedModule

__all__ = ["Group", "Layout", "ShardedModule", "Sharding", "is_dtensor", "local", "marks"]


# Tensors.


def layout_of(value: Any) -> Layout | None:
    """How a shard's tensor is spread over the ranks. None for anything that is not a shard."""
    if is_dtensor(value):
        return Sharding.of(value)
    if LAYOUTS and isinstance(value, Tensor):
        return LAYOUTS.get(value)  # type: ignore[no-any-return]
    return None


def like(shard: Any, tensor: Tensor) -> Tensor:
    """A tensor that was computed from a shard, as a shard again. Only DTensors stay one by themselves."""
    layout = layout_of(shard)
    if layout is None or is_dtensor(tensor):
        return tensor
    return layout.wrap(tensor)


def full(tensor: Tensor) -> Tensor:
    """A whole tensor as it is, or a shard gathered, which is a collective."""
    layout = layout_of(tensor)
    if layout is None:
        return tensor
    return layout.gather(local(tensor))


def hidden_by(tensor: Tensor) -> str | None:
    """The name of the engine that keeps this parameter's values elsewhere, where only its module leads to them."""
    if marks.is_partitioned(tensor):
        from .zero3 import Zero3

        return Zero3.engine
    if marks.is_flattened(tensor):
        from .fsdp1 import Fsdp1

        return Fsdp1.engine
    return None


# Modules. For a forward pass, an engine gathers full copies of a module's parameters, and it may keep those.


def gathering(modules: Iterable[nn.Module]) -> list[ShardedModule]:
    """Those of the modules that an engine has sharded, and that may therefore keep gathered copies."""
    found: list[ShardedModule] = []
    for module in modules:
        if marks.is_fsdp2(module):
            from .fsdp2 import Fsdp2

            found.append(Fsdp2(module))
        if marks.is_fsdp1(module):
            from .fsdp1 import Fsdp1

            found.append(Fsdp1(module))
        if marks.partitioned_parameters(module):
            from .zero3 import Zero3

            found.append(Zero3(module))
    return found


def gathering_outside(leaves: Iterable[Any], inside: Iterable[ShardedModule]) -> list[ShardedModule]:
    """The modules outside a tree that gather some of its leaves, as the parent of an averaged submodule may."""
    shard_ids = {id(leaf) for leaf in leaves if is_dtensor(leaf)}
    if not shard_ids:
        return []
    from . import fsdp2

    known = {sharded.module for sharded in inside}
    outside: list[ShardedModule] = []
    for module, parameters in fsdp2.with_parameters(marks.fsdp2_modules()):
        if module not in known and any(id(shard) in shard_ids for _, shard in parameters):
            outside.append(fsdp2.Fsdp2(module))
    return outside


def shards_of_gathered() -> dict[int, Tensor | None]:
    """By the id of each FSDP2 parameter that is gathered now, its shard.

    This covers the whole process, since a tree may have such a parameter without the module that gathered it.
    """
    modules = marks.fsdp2_modules()
    if not modules:
        return {}
    from . import fsdp2

    shards: dict[int, Tensor | None] = {}
    for _, parameters in fsdp2.with_parameters(modules):
        shards |= fsdp2.by_gathered_id(parameters)
    return shards


def drop_gathered(modules: Iterable[ShardedModule]) -> None:
    """Make the modules gather again. After a write to their shards, a kept copy would have the old values."""
    for sharded in modules:
        sharded.drop_gathered()


def prepare_to_write(modules: Iterable[ShardedModule], leaves: Iterable[Any]) -> None:
    """Make sure that nothing goes on using the values that these leaves of the modules have now."""
    drop_gathered(modules)
    # FSDP's CPU offload uploads pinned shards on streams of its own, and the host does not wait for them.
    shards = (local(leaf) for leaf in leaves if isinstance(leaf, Tensor))
    if torch.cuda.is_initialized() and any(shard.is_cpu and shard.is_pinned() for shard in shards):
        torch.cuda.synchronize()


def before_update(modules: Iterable[ShardedModule]) -> None:
    for sharded in modules:
        sharded.before_update()


# Ranks.


def process_groups(layouts: Iterable[Layout | None]) -> list[Group]:
    """The distinct groups over which some leaves are spread, in the same order on every rank."""
    groups = []
    for layout in dict.fromkeys(layouts):
        if layout is not None:
            groups += layout.groups()
    return list(dict.fromkeys(groups))


def is_first_rank(groups: Iterable[Group]) -> bool:
    """Whether this process comes first in every one of the groups. With no groups, it does."""
    return all(torch.distributed.get_rank(group) == 0 for group, _ in groups)


def any_rank(found: bool, groups: Iterable[Group]) -> bool:
    """Whether `found` is true on any rank of these process groups. A collective, if there are groups."""
    for group, device in groups:
        vote = torch.tensor(int(found), device=device)
        torch.distributed.all_reduce(vote, torch.distributed.ReduceOp.MAX, group)
        found = bool(vote)
    return found


def rank_and_world_size() -> tuple[int, int]:
    """In the default process group. A process that is in none is rank 0 of 1."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return 0, 1


def has_other_ranks() -> bool:
    _, world_size = rank_and_world_size()
    return world_size > 1
