"""A live tree compiled into pairs of (averages, live tensor), valid for as long as its guard says so."""

import zlib
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from .._base import memory
from .._guard.guard import Guard
from .._kernels import Pair, Pass
from .._read.targets import Targets
from .._store.store import Slot, Store
from .._tree import leaves, sharding
from .._tree.walk import Walk
from ..schedules import _FLOAT32_LEAST_RATE


class Plan:
    """One tree's leaves paired with the store's slots. It holds raw pointers: use it only while `is_valid()`."""

    def __init__(self, walk: Walk, store: Store, *, is_live: bool = True) -> None:
        """The store follows the live tree. Any other is only checked against it, and its plan serves once."""
        if is_live:
            walks = [walk, *store.follow(walk)]
        else:
            store.look_up()
            store.check(walk)
        self.walk, self.tree, self._store = walk, walk.tree, store
        self.slots = [slot for slot in store.slots if slot.rule != "keep"]
        self.gathering = sharding.gathering(module for _, module in walk.modules)
        self.frozen = [walk.leaves[path] for path in store.frozen]
        # A copy of a leaf goes stale, and a view of a JAX array would keep its owner from donating it.
        self.reusable = all(leaves.is_viewable(walk.leaves[slot.paths[0]]) for slot in store.slots)
        self._guard = None
        if is_live and self.reusable and all(walk.watchable for walk in walks):
            self._guard = Guard(walks, [tensor for slot in store.slots for tensor in slot.tensors])
        dtypes = {slot.tensors[0].dtype for slot in self.slots if slot.rule == "average"}
        self.least_rate = _FLOAT32_LEAST_RATE if dtypes - {torch.float64, torch.complex128} else 0.0
        self._work: Pass | None = None
        self._mirrors: Mapping[Slot, Tensor] | None = None

    def is_valid(self) -> bool:
        return self._guard is not None and self._guard.is_valid()

    def work(self, mirrors: Mapping[Slot, Tensor]) -> Pass:
        """The pass that updates the averages, and with them these cast copies."""
        if self._work is None or mirrors is not self._mirrors:
            self._work, self._mirrors = Pass([self._pair(slot, mirrors.get(slot)) for slot in self.slots]), mirrors
        return self._work

    def _pair(self, slot: Slot, mirror: Tensor | None) -> Pair:
        path = slot.paths[0]
        leaf = self.walk.leaves[path]
        if not all(map(memory.is_backed, slot.tensors)):
            raise RuntimeError(f"The average of {path!r} was freed through an alias. Build a new EMAPytree.")
        position = zlib.crc32(path.encode(errors="replace"))
        trained = getattr(leaf, "requires_grad", False)
        return Pair(slot.tensors, leaves.as_tensor(path, leaf), slot.rule == "average", trained, position, mirror)

    @cached_property
    def targets(self) -> Targets:
        return Targets(self.walk, self._store)

    def kernel_names(self) -> set[str] | None:
        return self._work.names() if self._work else None

    def release(self) -> None:
        """Let go of leaves that cannot be held, once the device has finished reading them."""
        for device in {slot.spec.device for slot in self.slots if slot.spec.device.type == "cuda"}:
            if any(map(leaves.is_jax, self.walk.leaves.values())):
                torch.cuda.current_stream(device).synchronize()
        self._work = None

    def find_nonfinite(self, work: Pass) -> str | None:
        """Where the live tree has a NaN or an infinity that its average lacks. All ranks agree."""
        index = work.find_nonfinite()
        if sharding.any_rank(index is not None, self._process_groups()):
            return "another rank's part of the tree" if index is None else repr(self.slots[index].paths[0])
        return None

    def _process_groups(self) -> list[tuple[Any, torch.device]]:
        groups = sharding.process_groups(slot.spec.sharding for slot in self.slots)
        for _, module in self.walk.modules:
            if isinstance(module, nn.parallel.DistributedDataParallel):
                groups.append((module.process_group, module.device))
        return groups
