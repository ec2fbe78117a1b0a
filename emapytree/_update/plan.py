"""`Plan`: the live leaves paired with their averages. Making one costs far more than a small update, so it is kept."""

import zlib
from collections.abc import Mapping
from functools import cached_property
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn

from .._base.errors import name
from .._guard import Guard
from .._kernels import Pair, Pass
from .._read import modes
from .._read.targets import Targets
from .._store.store import Slot, Store
from .._tree import leaves, sharding
from .._tree.walk import Walk
from .retrace import Retrace

# A guard is costly to build, and useless for a tree that is new at each update. So a tree that was rebound gets one
# again only once it has been found unchanged this many times in a row.
_CALLS_TO_GUARD = 8


class Plan:
    """One tree's leaves, paired with the slots of a store that fits it.

    Its pass has raw pointers. Use it only right after the plan was made, or `holds` or `rebind` has said yes.

    Args:
        walk: A fresh walk of the tree.
        store: A store that has been checked against it.
        mirrors: The view's casts of the averages, which the pass keeps current too.
        skips: Whether the pass leaves out live values that are not finite.

    Attributes:
        paths: The first path of each pair, by its place in the pass.
        adapters: By prefix, the layers whose trained adapters can be merged into their weights, as LoRA's can.
        sharded_modules: Those that must be prepared before their shards are read.
    """

    def __init__(self, walk: Walk, store: Store, mirrors: Mapping[Slot, Tensor], skips: bool) -> None:
        self.tree = walk.tree
        self.mirrors = mirrors
        self._store = store
        self._skips = skips
        self._iterators = walk.iterators
        self._walk: Walk | None = walk
        self._targets: Targets | None = None

        self._slots = [slot for slot in store.slots if slot.rule != "keep"]
        self.paths = [slot.paths[0] for slot in self._slots]
        self._leaves = [walk.leaves[path] for path in self.paths]
        self._work: Pass | None = None
        self._work_is_bound = False  # Whether `_work` reads the current leaves.
        # A copy of a leaf goes stale, and a view of a JAX array would keep its owner from donating it.
        self._may_hold_sources = all(map(leaves.is_viewable, self._leaves))

        self.adapters = modes.adapters(walk)
        self.sharded_modules = walk.sharded_modules
        self._frozen = [walk.leaves[path] for path in store.frozen]
        self._averages = [tensor for slot in store.slots for tensor in slot.tensors]
        self._guard: Guard | None = Guard(walk, self._averages)
        self._retrace = Retrace(walk, store, self.paths)
        self._unchanged_calls = 0

    # Keeping up with the tree.

    def holds(self, tree: Any) -> bool:
        """Whether this is the plan's tree, and it and the averages are exactly as the plan found them."""
        return tree is self.tree and self._guard is not None and self._guard.holds() and not self._has_thawed()

    def _has_thawed(self) -> bool:
        """Whether a parameter that `trainable_only` left out has come to need gradients."""
        return bool(self._frozen) and any(leaf.requires_grad for leaf in self._frozen)

    def rebind(self, tree: Any) -> bool:
        """Read this tree from now on, if it differs from the last one only in which arrays are its leaves."""
        self._guard = None
        found = None if self._has_thawed() else self._retrace.leaves_of(tree)
        if found is None:
            return False
        is_unchanged = tree is self.tree and all(map(is_, found, self._leaves))
        self._work_is_bound = False
        self._walk = None
        self._targets = None
        self._leaves = found
        self.tree = tree

        self._unchanged_calls = self._unchanged_calls + 1 if is_unchanged else 0
        if self._unchanged_calls == _CALLS_TO_GUARD:
            self._unchanged_calls = 0
            self._guard = Guard(self.walk(), self._averages)
        return True

    def walk(self) -> Walk:
        """A walk of the current tree. After `rebind`, it is made only when someone asks."""
        if self._walk is None:
            self._walk = Walk(self.tree, self._iterators)
        return self._walk

    def targets(self) -> Targets:
        """The tree's leaves as places to write the average to."""
        if self._targets is None:
            self._targets = Targets(self.walk(), self._store)
        return self._targets

    # The pass.

    def work(self) -> Pass:
        """The pass that updates the averages from the current leaves. Call `release` after it has run."""
        if self._work is None:
            self._work = Pass(list(map(self._pair, self._slots, self._sources())), self._skips)
        elif not self._work_is_bound:
            self._work.rebind(self._sources())
        self._work_is_bound = True
        return self._work

    @torch.inference_mode()
    def take_masks(self) -> None:
        """Give the buffers' averages the infinities that the buffers have, so that a pass does not find them new."""
        for slot, leaf, source in zip(self._slots, self._leaves, self._sources()):
            is_buffer = type(leaf) is Tensor
            if is_buffer and slot.rule == "average" and source.element_size() > 1:  # `isinf` can fail on float8.
                for average in (*slot.tensors, self.mirrors.get(slot)):
                    if average is not None:
                        live = source.to(average)
                        average.copy_(live.where(live.isinf(), average))

    def _sources(self) -> list[Tensor]:
        return leaves.as_tensors(self.paths, self._leaves)

    def _pair(self, slot: Slot, source: Tensor) -> Pair:
        # A leaf's rounding noise follows from its path, and so does not depend on the order of the tree.
        position = zlib.crc32(slot.paths[0].encode(errors="replace"))
        return Pair(slot.tensors, source, slot.rule == "average", position=position, mirror=self.mirrors.get(slot))

    def release(self) -> None:
        """Let go of the tensors that were made of leaves which may not be held between updates."""
        if self._may_hold_sources or self._work is None:
            return
        for device in self._gpus:  # JAX knows nothing of torch's streams, and could reuse memory that they read.
            torch.cuda.current_stream(device).synchronize()
        self._work_is_bound = False
        self._work.rebind(None)

    @cached_property
    def _gpus(self) -> set[torch.device]:
        return {slot.spec.device for slot in self._slots if slot.spec.device.type == "cuda"}

    @property
    def last_work(self) -> Pass | None:
        """The pass, if one has been asked for."""
        return self._work

    # What is refused before a pass runs.

    @cached_property
    def averaged_adapters(self) -> dict[str, Any]:
        """The adapters whose frozen weights are stored too, so that a merge would get into the average."""
        stored = {id(self.walk().leaves[path]) for path in self._store.by_path}
        found = {}
        for prefix, layer in self.adapters.items():
            if any(id(parameter) in stored and not parameter.requires_grad for parameter in layer.parameters()):
                found[prefix] = layer
        return found

    def find_nonfinite(self) -> str | None:
        """Where the live tree has a NaN or an infinity that its average lacks, for a message. All ranks agree."""
        place = self.work().find_nonfinite()
        if not sharding.any_rank(place is not None, self._process_groups):
            return None
        return "another rank's part of the tree" if place is None else name(self.paths[place])

    @cached_property
    def _process_groups(self) -> list[sharding.Group]:
        """The groups of ranks that share or replicate the tree."""
        groups = sharding.process_groups(slot.spec.sharding for slot in self._slots)
        for _, module in self.walk().modules:
            if isinstance(module, nn.parallel.DistributedDataParallel):
                groups.append((module.process_group, module.device))
        return groups
