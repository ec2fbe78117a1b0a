"""The average as a flat dict, ready for `load_state_dict` or safetensors."""

from typing import Any

import torch
from torch import Tensor, nn

from . import _arrays, _errors, _sharding
from ._store import Slot, Store
from ._tree import Walk


@torch.inference_mode(False)
def weights(walk: Walk, store: Store, dtype: torch.dtype | None, gather: bool) -> dict[str, Tensor]:
    _errors.float_dtype("dtype", dtype)
    slots, result, seen = store.by_path(), {}, set()
    for path, leaf in walk.leaves.items():
        if path in slots:
            tensor, live, copy = exported(slots[path], slots[path].tensors[0]), slots[path].spec.dtype, True
        elif _arrays.is_array(leaf):
            # A frozen backbone is too large to copy. Only its tied names are, as safetensors demands.
            tensor = shared(path, leaf)
            live, copy = tensor.dtype, id(leaf) in seen or not isinstance(leaf, Tensor)
            seen.add(id(leaf))
        else:
            continue
        tensor = tensor.to(dtype if dtype and live.is_floating_point else live, copy=copy)
        result[path] = _sharding.full(tensor) if gather else tensor
    return {**result, **_extra_state(walk)}


def exported(slot: Slot, tensor: Tensor) -> Tensor:
    """One of a slot's tensors as files want it: contiguous, and a DTensor if it is a shard."""
    tensor = tensor.detach().contiguous()
    return slot.spec.sharding.wrap(tensor) if slot.spec.sharding else tensor


def shared(path: str, leaf: Any) -> Tensor:
    tensor = (leaf if isinstance(leaf, Tensor) else _arrays.as_tensor(path, leaf)).detach()
    return tensor.contiguous() if _arrays.is_inspectable(tensor) else tensor


def _extra_state(walk: Walk) -> dict[str, Any]:
    """What modules save through `get_extra_state`. It is not averaged, but a strict load needs it."""
    return {
        f"{prefix}_extra_state": module.get_extra_state()
        for prefix, module in walk.modules
        if type(module).get_extra_state is not nn.Module.get_extra_state
    }
