"""The average as a flat dict, ready for `load_state_dict` or safetensors."""

from typing import Any

import torch
from torch import Tensor, nn

from . import _arrays, _sharding
from ._store import Store
from ._tree import Walk


@torch.inference_mode(False)
def weights(walk: Walk, store: Store, dtype: torch.dtype | None, gather: bool) -> dict[str, Tensor]:
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"dtype must be a floating-point torch dtype, but is {dtype!r}.")
    slots, result, seen = store.by_path(), {}, set()
    for path, leaf in walk.leaves.items():
        if path in slots:
            tensor, (_, live, _, sharding), copy = slots[path].tensors[0], slots[path].spec, True
        elif _arrays.is_array(leaf):
            # A frozen backbone is too large to copy. Only its tied names are, as safetensors demands.
            tensor = _sharding.local(leaf) if isinstance(leaf, Tensor) else _arrays.as_tensor(path, leaf)
            sharding = _sharding.Sharding.of(leaf) if _sharding.is_dtensor(leaf) else None
            live, copy = tensor.dtype, id(leaf) in seen or not isinstance(leaf, Tensor)
            seen.add(id(leaf))
        else:
            continue
        tensor = tensor.detach().to(dtype if dtype and live.is_floating_point else live, copy=copy)
        if _arrays.is_inspectable(tensor):
            tensor = tensor.contiguous()
        result[path] = tensor if not sharding else sharding.gather(tensor) if gather else sharding.wrap(tensor)
    return {**result, **extra_state(walk)}


def extra_state(walk: Walk) -> dict[str, Any]:
    """What modules save through `get_extra_state`. It is not averaged, but a strict load needs it."""
    return {
        f"{prefix}_extra_state": module.get_extra_state()
        for prefix, module in walk.modules
        if type(module).get_extra_state is not nn.Module.get_extra_state
    }
