"""A live tree compiled into pairs of (averages, live tensor), and kept up with the tree for as long as it can be."""

import zlib
from collections.abc import Mapping
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn

from .._base import memory
from .._base.errors import names
from .._guard.guard import Guard
from .._kernels import Pair, Pass
from .._read import modes
from .._read.targets import Targets
from .._store.store import Slot, Store
from .._tree import leaves, sharding
from .._tree.walk import Walk
from ..schedules import _FLOAT32_LEAST_RATE
from .layout import Layout

# A tree that was rebound gets a guard again once it has been found unchanged so often. Until then that would not pay.
_CALLS_TO_GUARD = 8


class Plan:
    """One tree's leaves bound to a `Layout` and paired with the store's slots.

    Its pass holds raw pointers: use it only right after `is_valid()` or `rebind()` has said yes.
    """

    def __init__(self, walk: Walk, store: Store, *, is_live: bool = True) -> None:
        """The store follows the live tree. Any other is only checked against it, and its plan serves once."""
        self._other_walks = store.follow(walk) if is_live else []
        if not is_live:
            store.look_up()
            store.check(walk)
        self.tree, self._store, self._iterators = walk.tree, store, walk.iterators
        self._walk: Walk | None = walk
        self._targets: Targets | None = None
        self._layout = Layout(walk, store, self._other_walks) if is_live else None
        self._places = [place for place, slot in enumerate(store.slots) if slot.rule != "keep"]
        self.slots = [store.slots[place] for place in self._places]
        self._paths = [slot.paths[0] for slot in self.slots]
        self._leaves = [walk.leaves[path] for path in self._paths]  # One for each of `slots`.
        self.unstored: dict[str, Any] = {}  # As of the last `rebind`.
        self.frozen = [walk.leaves[path] for path in store.frozen]
        self.adapters = modes.trained_adapters(walk)
        self.gathering = sharding.gathering(module for _, module in walk.modules)
        self._groups = _process_groups(walk, self.slots)
        # A copy of a leaf goes stale, and a view of a JAX array would keep its owner from donating it.
        self.reusable = all(leaves.is_viewable(walk.leaves[slot.paths[0]]) for slot in store.slots)
        jax_slots = (slot for slot, leaf in zip(self.slots, self._leaves) if leaves.is_jax(leaf))
        self._jax_devices = {slot.spec.device for slot in jax_slots if slot.spec.device.type == "cuda"}
        dtypes = {slot.tensors[0].dtype for slot in self.slots if slot.rule == "average"}
        self.least_rate = _FLOAT32_LEAST_RATE if dtypes - {torch.float64, torch.complex128} else 0.0
        self._work: Pass | None = None
        self._work_is_bound, self._unchanged = False, 0
        self._mirrors: Mapping[Slot, Tensor] | None = None
        self.guard = self._new_guard()

    def _new_guard(self) -> Guard | None:
        walks = [self.walk, *self._other_walks]
        if self._layout and self.reusable and all(walk.watchable for walk in walks):
            return Guard(walks, self._layout.averages)
        return None

    def is_valid(self) -> bool:
        return self.guard is not None and self.guard.is_valid()

    def rebind(self, tree: Any) -> bool:
        """Read this tree from now on, if only its leaves' identities and addresses differ from the last one's."""
        layout, self.guard = self._layout, None
        found = layout.leaves_of(tree) if layout else None
        if layout is None or found is None:
            return False
        stored = list(map(found.__getitem__, self._places))
        is_same = tree is self.tree and all(map(is_, stored, self._leaves))
        self.tree, self._leaves, self._work_is_bound = tree, stored, False
        self._walk = self._targets = None
        if layout.unstored:
            self.unstored = {path: found[place] for path, place in layout.unstored}
            self.frozen = [self.unstored[path] for path in self._store.frozen if path in self.unstored]
        self._unchanged = self._unchanged + 1 if is_same else 0
        if self._unchanged >= _CALLS_TO_GUARD and self.reusable:
            self.guard, self._unchanged = self._new_guard(), 0
        return True

    @property
    def walk(self) -> Walk:
        if self._walk is None:
            self._walk = Walk(self.tree, self._iterators)
        return self._walk

    @property
    def targets(self) -> Targets:
        if self._targets is None:
            self._targets, self.guard = Targets(self.walk, self._store), self.guard or self._new_guard()
        return self._targets

    def work(self, mirrors: Mapping[Slot, Tensor]) -> Pass:
        """The pass that updates the averages, and with them these cast copies."""
        if self._work is None or mirrors is not self._mirrors:
            self._work = Pass([_pair(slot, leaf, mirrors.get(slot)) for slot, leaf in zip(self.slots, self._leaves)])
        elif not self._work_is_bound and self._layout:
            self._work.rebind(self._layout.forms.as_tensors(self._paths, self._leaves))
        self._mirrors, self._work_is_bound = mirrors, True
        return self._work

    def has_thawed(self) -> bool:
        """Whether a parameter that `trainable_only` left out has come to need gradients."""
        return any(leaf.requires_grad for leaf in self.frozen)

    def merged(self) -> list[str]:
        return [path for path, layer in self.adapters.items() if layer.merged]

    def refuse_if_merged(self) -> None:
        """Layers that merge on a change of mode are switched as needed. Others have left no base to add to."""
        if merged := [path for path in self.merged() if not modes.reacts(self.adapters[path])]:
            raise RuntimeError(
                f"The adapters of {names(merged)} are merged into the live weights, so the averaged adapters cannot "
                f"take their place. Unmerge them first, or use ema.export()."
            )

    def kernel_names(self) -> set[str] | None:
        return (self._work.names() or None) if self._work else None

    def release(self) -> None:
        """Let go of leaves that cannot be held, once the device has finished reading them."""
        for device in self._jax_devices:
            torch.cuda.current_stream(device).synchronize()
        self._work_is_bound = False
        if self._work:
            self._work.rebind(None)

    def find_nonfinite(self, work: Pass) -> str | None:
        """Where the live tree has a NaN or an infinity that its average lacks. All ranks agree."""
        index = work.find_nonfinite()
        if sharding.any_rank(index is not None, self._groups):
            return "another rank's part of the tree" if index is None else repr(self._paths[index])
        return None


def _pair(slot: Slot, leaf: Any, mirror: Tensor | None) -> Pair:
    path = slot.paths[0]
    if not all(map(memory.is_backed, slot.tensors if mirror is None else [*slot.tensors, mirror])):
        raise RuntimeError(f"The average of {path!r} was freed through an alias. Build a new EMAPytree.")
    position = zlib.crc32(path.encode(errors="replace"))
    trained = getattr(leaf, "requires_grad", False)
    return Pair(slot.tensors, leaves.as_tensor(path, leaf), slot.rule == "average", trained, position, mirror)


def _process_groups(walk: Walk, slots: list[Slot]) -> list[tuple[Any, torch.device]]:
    groups = sharding.process_groups(slot.spec.sharding for slot in slots)
    replicated = (module for _, module in walk.modules if isinstance(module, nn.parallel.DistributedDataParallel))
    return groups + [(module.process_group, module.device) for module in replicated]
