"""Noticing that the user has put weights into the view, for as long as an update may copy over them."""

from typing import Any

import torch
from torch import Tensor

from .._base import memory, torch_private
from .._store.store import Store
from .._tree import sharding
from .._tree.walk import Walk
from . import quirks
from .patches import Before


class Marks:
    """A checksum of each averaged parameter of a view. Buffers are left out, since a teacher writes its own."""

    def __init__(self, own: Walk, store: Store) -> None:
        renormalized = quirks.renormalized_paths(own)
        self._averages = []
        for slot in store.slots:
            path = slot.paths[0]
            is_buffer = bool(own.modules) and type(own.leaves.get(path)) is Tensor
            if slot.rule == "average" and not is_buffer and path not in renormalized:
                self._averages.append(slot.tensors[0])
        self._checksums = memory.checksums(self._averages)

        # The patches must not hold this object, which would keep the averages alive for as long as the tree.
        loads: list[bool] = []
        self._loads = loads

        def note_load(state: dict[str, Any], prefix: str, *_: Any) -> None:
            loads.append(any(key.startswith(prefix) for key in state))  # A parent's state may have nothing for it.

        self._patches = [Before(root, torch_private.LOADS_TENSORS, note_load) for root in own.roots]

    def was_loaded(self) -> bool:
        """Whether `load_state_dict` has brought any weights, even those that the view had."""
        return any(self._loads)

    def were_overwritten(self) -> bool:
        # DDP overwrites the tensors of a view that is a submodule, so among several ranks only a load counts.
        if sharding.has_other_ranks() and not self.was_loaded():
            return False
        return not torch.equal(memory.checksums(self._averages), self._checksums)

    def __del__(self) -> None:
        for patch in getattr(self, "_patches", ()):
            patch.remove()
