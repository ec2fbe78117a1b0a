"""`Plan`: the live leaves paired with their averages. Making one costs far more than a small update, so it is kept."""

import zlib
from collections.abc import Sequence
from functools import cached_property
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn

from .._base.errors import name
from .._guard import Guard
from .._kernels import Pair, Pass
from .._read import modes
from .._read.destinations import Destinations
from .._read.view import View
from .._store.store import Slot, Store
from .._tree import leaves, sharding
from .._tree.walk import Walk
from .overlap import Overlapped
from .retrace import Retrace

# A guard is costly to build, and useless for a tree that is new at each update. So a tree that was rebound gets one
# again only once it has been found unchanged this many times in a row.
_CALLS_TO_GUARD = 8


class Plan:
    """One tree's leaves, paired with the slots of a store that fits it.

    Its pass has raw pointers. Use it only right after the plan was made, or `follows` has said yes.

    Args:
        walk: A fresh walk of the tree.
        store: A store that has been checked against it.
        view: The average's view, whose mirrors the pass keeps current too.
        on_nonfinite: As for `EMAPytree`.
        overlap: Whether to run in the background. With a view it never does, since nothing could make that wait.

    Attributes:
        adapters: By prefix, the layers whose trained adapters can be merged into their weights, as LoRA's can.
    """

    def __init__(self, walk: Walk, store: Store, view: View | None, on_nonfinite: str, overlap: bool) -> None:
        self._tree = walk.tree
        self._store = store
        self._mirrors = view.mirrors if view else {}
        # A view lets the user write the averages at any time, but "propagate" asks for no look at each update.
        self._is_exposed = self._stays_exposed = view is not None and on_nonfinite != "propagate"
        self._on_nonfinite = on_nonfinite
        self.overlaps = overlap and view is None
        self._iterators = walk.iterators
        self._walk: Walk | None = walk
        self._destinations: Destinations | None = None

        self._slots = [slot for slot in store.slots if slot.rule != "keep"]
        self._paths = [slot.paths[0] for slot in self._slots]
        self._leaves = [walk.leaves[path] for path in self._paths]
        self._pass: Any = None  # A `Pass`, once an update has needed it.
        self._is_bound = False  # Whether the pass reads the current leaves.
        # A copy of a leaf goes stale, and a view of a JAX array would keep its owner from donating it.
        self._may_hold_sources = all(map(leaves.is_viewable, self._leaves))

        self.adapters = modes.adapters(walk)
        self._sharded_modules = walk.sharded_modules
        self._frozen = [walk.leaves[path] for path in store.frozen]
        self._averages = [tensor for slot in store.slots for tensor in slot.tensors]
        self._guard: Guard | None = Guard(walk, self._averages)
        self._retrace = Retrace(walk, store, self._paths)
        self._unchanged_calls = 0

    # Keeping up with the tree.

    def follows(self, tree: Any) -> bool:
        """Whether the plan serves this tree: the same one unchanged, or one that differs only in its arrays."""
        if self.overlaps:
            self.wait()
        if self._frozen and any(leaf.requires_grad for leaf in self._frozen):
            return False  # A parameter that `trainable_only` left out has thawed.
        is_unchanged = tree is self._tree and self._guard is not None and self._guard.holds()
        return is_unchanged or self._rebind(tree)

    def _rebind(self, tree: Any) -> bool:
        self._guard = None
        found = self._retrace.leaves_of(tree)
        if found is None:
            return False
        is_unchanged = tree is self._tree and all(map(is_, found, self._leaves))
        self._is_bound = False
        self._walk = None
        self._destinations = None
        self._leaves = found
        self._tree = tree

        self._unchanged_calls = self._unchanged_calls + 1 if is_unchanged else 0
        if self._unchanged_calls == _CALLS_TO_GUARD:
            self._unchanged_calls = 0
            self._guard = Guard(self.walk(), self._averages)
        return True

    def walk(self) -> Walk:
        """A walk of the current tree. After `_rebind`, it is made only when someone asks."""
        if self._walk is None:
            self._walk = Walk(self._tree, self._iterators)
        return self._walk

    def destinations(self) -> Destinations:
        """The tree's leaves as places to write the average to."""
        if self._destinations is None:
            self._destinations = Destinations(self.walk(), self._store)
        return self._destinations

    # An update is `prepare`, `run` and `release`.

    def prepare(self, is_first: bool) -> None:
        """Have the pass read the current leaves, or raise what `on_nonfinite="raise"` asks for."""
        if self._sharded_modules:  # FSDP and ZeRO may need their shards made current before those are read.
            sharding.before_update(self._sharded_modules)
        if self._pass is None:
            pairs = list(map(self._pair, self._slots, self._sources()))
            self.overlaps = self.overlaps and Overlapped.can_take(pairs)
            self._pass = (Overlapped if self.overlaps else Pass)(pairs, skips=self._on_nonfinite == "skip")
        elif not self._is_bound:
            self._pass.rebind(self._sources())
        self._is_bound = True
        if self._on_nonfinite == "raise":
            self._refuse_nonfinite(self._pass.find_nonfinite())
        elif is_first and self._on_nonfinite == "skip" and self.walk().modules:
            self._take_masks()

    def run(self, rates: Sequence[float], seed: int, done: list[object]) -> None:
        """As `Pass.run`."""
        self._pass.run(rates, seed, done, self._is_exposed)
        self._is_exposed = self._stays_exposed

    @torch.inference_mode()
    def _take_masks(self) -> None:
        """The model may have been loaded since the average was built, so a buffer's infinities are not news."""
        for slot, leaf, source in zip(self._slots, self._leaves, self._sources()):
            is_buffer = type(leaf) is Tensor
            if is_buffer and slot.rule == "average" and source.element_size() > 1:  # `isinf` can fail on float8.
                for average in (*slot.tensors, self._mirrors.get(slot)):
                    if average is not None:
                        live = source.to(average)
                        average.copy_(live.where(live.isinf(), average))

    def _sources(self) -> list[Tensor]:
        return leaves.as_tensors(self._paths, self._leaves)

    def _pair(self, slot: Slot, source: Tensor) -> Pair:
        # A leaf's rounding noise follows from its path, and so does not depend on the order of the tree.
        noise_position = zlib.crc32(slot.paths[0].encode(errors="replace"))
        return Pair(slot.tensors, source, slot.rule == "average", noise_position, mirror=self._mirrors.get(slot))

    def release(self) -> None:
        """Let go of the tensors that were made of leaves which may not be held between updates."""
        if self._may_hold_sources or self._pass is None:
            return
        for device in self._gpus:  # JAX knows nothing of torch's streams, and could reuse memory that they read.
            torch.cuda.current_stream(device).synchronize()
        self._is_bound = False
        self._pass.rebind([])

    @cached_property
    def _gpus(self) -> set[torch.device]:
        return {slot.spec.device for slot in self._slots if slot.spec.device.type == "cuda"}

    def note_exposure(self) -> None:
        """The user has been given the averages, and may write anything to them before the next update."""
        self._is_exposed = True

    def wait(self) -> None:
        """Return once no update is in the background, or raise what that update raised."""
        if self.overlaps and self._pass is not None:
            self._pass.wait()

    def take_skipped(self, wait: bool) -> str | None:
        """The path of a leaf of which an update has left something out, as by `Pass.take_skipped`."""
        place = None if self._pass is None else self._pass.take_skipped(wait)
        return None if place is None else self._paths[place]

    def kernel_names(self) -> set[str]:
        return self._pass.names() if self._pass else set()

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

    def _refuse_nonfinite(self, place: int | None) -> None:
        """Raise if any rank has found a place."""
        if sharding.any_rank(place is not None, self._process_groups):
            where = "another rank's part of the tree" if place is None else name(self._paths[place])
            raise FloatingPointError(
                f"{where} has a NaN or an infinity that its average does not. The average is unchanged. Restore the "
                f"weights, or use on_nonfinite='skip'."
            )

    @cached_property
    def _process_groups(self) -> list[sharding.Group]:
        """The groups of ranks that share or replicate the tree."""
        groups = sharding.process_groups(slot.spec.sharding for slot in self._slots)
        for _, module in self.walk().modules:
            if isinstance(module, nn.parallel.DistributedDataParallel):
                groups.append((module.process_group, module.device))
        return groups
