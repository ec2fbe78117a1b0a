"""Ranks that hold different weights under the same paths: pipeline stages, and experts that are spread over ranks.

Such weights are not shards of one tensor, so nothing can gather them. A rank's *role*, such as "stage-1-of-2", says
which of them it holds. A state records its role, and no rank loads that of another. Where the role cannot be told,
`claim_file` still keeps two ranks from saving different averages to one path. Nothing here waits for another rank.
"""

import contextlib
import gc
import json
import os
import sys
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from .._base import files, torch_private
from .._base.errors import warn
from .._tree import leaves, sharding
from .._tree.walk import Walk
from . import checkpoint
from .store import Store

_OWN_FILE = "Have each rank save to a path of its own, such as f'ema-{rank}.safetensors', and load that same file."
_SAMPLE_SIZE = 256  # The elements of each average by which two ranks' are compared.


def role_of(walk: Walk, store: Store) -> str | None:
    """This rank's role, or None if no stored leaf is known to differ between ranks."""
    stored = [leaf for path, leaf in walk.leaves.items() if path in store.by_path]
    return "+".join([*_stage_roles(stored), *_expert_roles(stored)]) or None


def _stage_roles(stored: list[Any]) -> list[str]:
    stages = [stage for stage in _pipeline_stages() if stage.num_stages > 1]
    if not stages:
        return []
    identities = set(map(leaves.identity, stored))
    held = set()
    for stage in stages:
        if not identities.isdisjoint(map(leaves.identity, Walk(stage.submod).leaves.values())):
            held.add((stage.stage_index, stage.num_stages))
    if not held:
        return []
    indices = "-".join(str(index) for index, _ in sorted(held))  # An interleaved schedule gives a rank several.
    return [f"stage-{indices}-of-{max(held)[1]}"]


def _pipeline_stages() -> list[Any]:
    """Every stage of torch's pipelining in this process. A stage leaves no mark on its module to find it by."""
    pipelining = sys.modules.get("torch.distributed.pipelining")
    if pipelining is None:
        return []
    kinds = set(_subclasses(pipelining.PipelineStage.__base__))
    # Each instance refers to its class. One whose constructor raised may be incomplete.
    return [found for found in gc.get_referrers(*kinds) if type(found) in kinds and hasattr(found, "num_stages")]


def _subclasses(kind: Any) -> Iterator[type]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _expert_roles(stored: list[Any]) -> list[str]:
    """DeepSpeed marks each parameter of an expert with the name of the group over which the experts are spread."""
    groups = sys.modules.get("deepspeed.utils.groups")
    if groups is None:
        return []
    names = {getattr(leaf, "group_name", None) for leaf in stored}
    spread = (group for name, group in groups._get_expert_parallel_group_dict().items() if name in names)
    return sorted(f"experts-{group.rank()}-of-{group.size()}" for group in spread if group.size() > 1)


def settings_for(role: str | None, store: Store) -> dict[str, str]:
    """What a state adds to its settings. Without a role that is nothing."""
    if role is None:
        return {}
    return {"role": role, "rank": str(sharding.rank_and_world_size()[0]), "paths": _checksum_of_paths(store)}


def _checksum_of_paths(store: Store) -> str:
    return f"{zlib.crc32(json.dumps(sorted(store.by_path)).encode()):08x}"


def check_state(state: Mapping[str, Any], role: str | None, store: Store) -> None:
    """Raise if a state is the average of weights that another rank holds."""
    checkpoint.check_version(state)
    has_own_keys = all(checkpoint.key(slot.paths[0]) + checkpoint.part(slot) in state for slot in store.slots)
    with checkpoint.recorded_settings(state) as recorded:
        saved = recorded  # The block would report our own error as damage.
    check_settings(saved, role, store, has_own_keys)


def check_settings(saved: Mapping[str, str], role: str | None, store: Store, has_own_keys: bool = True) -> None:
    """`check_state`, given a state's settings and whether it has a key for each of this store's averages."""
    rank, ranks = sharding.rank_and_world_size()
    if ranks == 1 or saved.get("role", role) == role:
        return
    if role is None and saved.get("rank") == str(rank):
        return  # The load may come before the stage is built, or the engine initialised.
    if has_own_keys and saved.get("paths") != _checksum_of_paths(store):
        return  # Stages with different paths shared a key of torch.distributed.checkpoint, which kept one's settings.
    here = f"this rank holds {role}" if role else "this is another rank, whose stage or engine has yet to be built"
    raise ValueError(
        f"The checkpoint has the average of {saved['role']}, from rank {saved.get('rank')}, but {here}. {_OWN_FILE} "
        f"With torch.distributed.checkpoint, give each its own key."
    )


def warn_of_gathering(role: str | None, store: Store) -> None:
    """With no shards to gather, whoever asks for it must expect the whole model."""
    if role and not any(slot.spec.sharding for slot in store.slots):
        warn(
            f"gather=True joins only shards, so these are this rank's weights ({role}) and not the whole model's. "
            f"Leave it out, and keep each rank's weights."
        )


def claim_file(target: Path, step: int, tensors: Mapping[str, Tensor], walk: Walk, store: Store) -> None:
    """Raise if another rank saves other weights to this file, at this step.

    The first rank to arrive leaves a checksum in the process group's key-value store, and later ones compare theirs.
    """
    rank = sharding.rank_and_world_size()[0]
    checksum = _checksum_of_weights(tensors, walk, store)
    disk = target.parent.stat().st_ino  # The folder's inode tells one disk from another.
    try:
        save = _next_save(target, step)
        first = torch_private.default_store().compare_set(f"{save}/on/{disk}", "", checksum)
    except RuntimeError:  # The rank that served the store may have finished. That must not lose the average.
        return
    if first != checksum.encode():
        raise ValueError(
            f"Another rank saves different weights to {target}, as pipeline stages and experts would, so one average "
            f"would replace the other. Rank {rank} has written nothing. {_OWN_FILE} If the ranks are copies, as under "
            f"DDP, have rank 0 alone save, and give each average its own path."
        )


def pass_over_file(target: Path, step: int) -> None:
    """Count a save that this rank leaves to another, so that the ranks' later saves are still compared in pairs."""
    with contextlib.suppress(RuntimeError):  # As in `claim_file`, the key-value store may be gone.
        _next_save(target, step)


def _next_save(target: Path, step: int) -> str:
    """A key for this rank's next save to a file at a step. A later run in the same processes may use both again."""
    rank, _ = sharding.rank_and_world_size()
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT")  # torchrun's store may outlast a restart of the ranks.
    name = "emapytree/" + json.dumps([str(target.resolve()), step, attempt])
    turn = torch_private.default_store().add(f"{name}/saves/{rank}", 1)
    return f"{name}/{turn}"


def _checksum_of_weights(tensors: Mapping[str, Tensor], walk: Walk, store: Store) -> str:
    """Of what data-parallel ranks have in common: the averaged parameters, and not BatchNorm's statistics."""
    averaged = sorted(slot.paths[0] for slot in store.slots if slot.rule == "average")
    parameters = [path for path in averaged if isinstance(walk.leaves.get(path), nn.Parameter)]
    checksum = 0
    for path in parameters or [path for path in averaged if "running_" not in path]:
        values = tensors[checkpoint.key(path)].view(-1)
        sample = values[:: len(values) // _SAMPLE_SIZE + 1]
        checksum = zlib.crc32(checkpoint.key(path).encode(errors="replace"), checksum)
        checksum = zlib.crc32(files.raw_bytes(sample), checksum)
    return f"{checksum:08x}"
