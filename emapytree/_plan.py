"""A live tree compiled into pairs of (averages, live tensor), valid for as long as its guard holds."""

import zlib
from functools import cached_property

import torch
from torch import nn

from . import _arrays, _memory, _sharding
from ._guard import Guard
from ._kernels import Pair, Pass
from ._store import Slot, Store
from ._tree import Walk


class Plan:
    def __init__(self, walk: Walk, store: Store, adapt: bool = True) -> None:
        """Without `adapt` the tree is only a visitor: the store stays as it is, and the plan serves once."""
        if adapt:
            walks = [walk, *store.follow(walk)]
        else:
            store.refresh()
            store.check(walk)
        self.walk = walk
        self.slots = [slot for slot in store.slots if slot.rule != "keep"]
        self.frozen = [walk.leaves[path] for path in store.frozen]
        stored = [walk.leaves[slot.paths[0]] for slot in store.slots]
        # A copy of a leaf goes stale, and a view of a JAX array would keep its owner from donating it.
        self.lasting = all(map(_arrays.is_viewable, stored))
        self._guard = None
        if adapt and self.lasting and all(walk.watchable for walk in walks):
            self._guard = Guard(walks, [tensor for slot in store.slots for tensor in slot.tensors])
        dtypes = {slot.tensors[0].dtype for slot in self.slots if slot.rule == "average"}
        # Below this weight, float32 rounds away any change smaller than a sixteenth of the value.
        self.least_weight = 2.0**-20 if dtypes - {torch.float64, torch.complex128} else 0.0

    def holds(self) -> bool:
        return self._guard is not None and self._guard.holds()

    def pair(self, slot: Slot) -> Pair:
        path = slot.paths[0]
        leaf = self.walk.leaves[path]
        if not all(map(_memory.is_backed, slot.tensors)):
            raise RuntimeError(f"The average of {path!r} was freed through an alias. Build a new EMAPytree.")
        position = zlib.crc32(path.encode(errors="replace"))
        trained = getattr(leaf, "requires_grad", False)
        return Pair(slot.tensors, _arrays.as_tensor(path, leaf), slot.rule == "average", trained, position)

    @cached_property
    def pairs(self) -> list[Pair]:
        return [self.pair(slot) for slot in self.slots]

    @cached_property
    def work(self) -> Pass:
        return Pass(self.pairs)

    def kernel_names(self) -> set[str]:
        names = self.work.names()
        if not self.lasting:
            self.release()
        return names

    def release(self) -> None:
        """Give back borrowed leaves, once the device has finished reading them."""
        for device in {slot.spec.device for slot in self.slots if slot.spec.device.type == "cuda"}:
            if any(map(_arrays.is_jax, self.walk.leaves.values())):
                torch.cuda.current_stream(device).synchronize()
        vars(self).pop("pairs", None)
        vars(self).pop("work", None)

    def find_nonfinite(self) -> str | None:
        """Where the live tree has a NaN or an infinity that its average lacks. All ranks agree."""
        floats = [
            (slot, pair)
            for slot, pair in zip(self.slots, self.pairs)
            if _arrays.category(pair.source.dtype) != "integer"
        ]
        with torch.inference_mode():
            # A sum is finite only if all its terms are, and is much cheaper than isfinite().
            sums = [(p.source if p.source.element_size() > 1 else p.source.float()).sum() for _, p in floats]
            suspects = [item for item, total in zip(floats, sums) if not abs(total.item()) < torch.inf]
            found = next((repr(slot.paths[0]) for slot, pair in suspects if _is_poisoned(pair)), None)
        if _sharding.any_rank(found is not None, self._process_groups()):
            return found or "another rank's part of the tree"
        return None

    def _process_groups(self) -> list[tuple[object, torch.device]]:
        meshes = {slot.spec.sharding.mesh: None for slot in self.slots if slot.spec.sharding}
        groups = [(group, torch.device(mesh.device_type)) for mesh in meshes for group in mesh.get_all_groups()]
        for _, module in self.walk.modules:
            if isinstance(module, nn.parallel.DistributedDataParallel):
                groups.append((module.process_group, module.device))
        return groups


def _is_poisoned(pair: Pair) -> bool:
    for average, live in _memory.pieces([pair.targets[0], pair.source], 2**20):
        live, average = (t if t.element_size() > 1 else t.float() for t in (live.to(average.device), average))
        if not (live.isfinite() | (live == average)).all():
            return True
    return False
