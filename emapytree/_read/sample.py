"""A few values of a model, by which to tell later that it was given other weights."""

import weakref
from collections.abc import Mapping

import torch
from torch import Tensor

from .._store.store import Store
from .._tree import sharding

_LEAVES, _VALUES = 32, 16


class Sample:
    """The first values of some trained leaves. A hook on loading would be pickled with the model, and miss `copy_`."""

    def __init__(self, store: Store, live: Mapping[str, Tensor]) -> None:
        averaged = (slot.paths[0] for slot in store.slots if slot.rule == "average")
        trained = [path for path in averaged if path in live and live[path].requires_grad]
        self._store = weakref.ref(store)
        self._values = {path: _first(live[path]) for path in trained[:: len(trained) // _LEAVES + 1]}

    def was_replaced(self, store: Store, live: Mapping[str, Tensor]) -> bool:
        """Whether most leaves now hold neither these values nor the average. A move or a cast is no change."""
        if self._store() is not store:
            return False
        changed = []
        for path, before in self._values.items():
            if before.numel() and path in live and path in store.by_path:
                now = _first(live[path])
                changed.append(not (_is_cast(now, before) or _is_cast(now, _first(store.by_path[path].tensors[0]))))
        return 2 * sum(changed) > len(changed)


def _first(tensor: Tensor) -> Tensor:
    return (
        sharding.local(tensor)
        .detach()
        .reshape(-1)[:_VALUES]
        .to("cpu", copy=True, memory_format=torch.contiguous_format)
    )


def _is_cast(now: Tensor, before: Tensor) -> bool:
    return torch.equal(now.view(torch.uint8), before.to(now.dtype).view(torch.uint8))
