"""Noticing an average that follows nothing, because training writes other arrays than the ones it reads."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._base import memory, torch_private
from .._base.errors import warn
from .._store.store import Store
from .._tree import leaves
from .._tree.walk import Walk

_LEAST_STEPS = 20  # In fewer steps than these, a warm-up or a test may rightly have changed nothing.
_MOST_STEPS = 500  # The look waits for the device, so it is made when the average is read, or else after so many.


class Stillness:
    """The checksums of a live tree's weights at one step. Buffers are left out, since a forward alone moves those."""

    def __init__(self) -> None:
        self._step: int | None = None
        self._checksums = torch.empty(0, device="cpu")

    def note_update(self, walk: Callable[[], Walk], store: Store, step: int) -> bool:
        """Take the checksums after the first update. Returns whether it is time to look."""
        if self._step is None:
            self._checksums = memory.checksums(_weights(walk(), store).values())
            self._step = step
        return self.steps_watched(step) >= _MOST_STEPS

    def steps_watched(self, step: int) -> int:
        return 0 if self._step is None else step - self._step

    def can_tell(self, step: int) -> bool:
        return self.steps_watched(step) >= _LEAST_STEPS

    def warn_if_still(self, walk: Walk, store: Store, step: int) -> None:
        """Warn if the weights are what they were, and the average is no more than a copy of them."""
        weights = _weights(walk, store)
        if not weights or not torch.equal(memory.checksums(weights.values()).cpu(), self._checksums.cpu()):
            return
        if all(torch.equal(store.by_path[path].tensors[0].to(live), live) for path, live in weights.items()):
            warn(
                f"the live tree has not changed in {self.steps_watched(step):,} steps, so the average is only a copy "
                f"of it. If each step makes a new tree, as in JAX, pass that: ema.update(params). Otherwise build the "
                f"average on the very model that is trained, and attach it to that model's optimizer."
            )


def _weights(walk: Walk, store: Store) -> dict[str, Tensor]:
    found = {}
    for slot in store.slots:
        path = slot.paths[0]
        leaf = walk.leaves.get(path)
        is_buffer = bool(walk.modules) and type(leaf) is Tensor
        if slot.rule != "keep" and not is_buffer and leaves.has_values(path, leaf) and not leaves.is_deleted(leaf):
            found[path] = leaves.as_tensor(path, leaf)
    return found


def warn_if_unrelated(optimizer: Any, walk: Walk) -> None:
    """Warn if an optimizer steps none of a tree's tensors. A sharding engine's steps tensors of its own."""
    if not isinstance(optimizer, torch.optim.Optimizer) or walk.sharded_modules:
        return
    stepped = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    in_tree = [leaves.as_tensor(path, leaf) for path, leaf in walk.leaves.items() if leaves.has_memory(leaf)]
    if not all(map(leaves.is_inspectable, stepped)):
        return
    storages = {torch_private.storage_id(tensor) for tensor in stepped}
    if storages.isdisjoint(map(torch_private.storage_id, in_tree)):
        warn(
            "this optimizer has none of the live tree's tensors, so the average may follow weights that never change. "
            "Build the average on the very model that the optimizer trains. If it steps copies of the weights, call "
            "ema.update() once those have been written back."
        )
