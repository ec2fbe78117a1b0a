"""`Plan`: the live tree's leaves paired with their averages, and kept for as long as the tree allows.

Walking a tree and checking it against the store costs far more than a small update. So it is done once, and at each
update the engine takes the first of three roads that is open:

1. `plan.is_valid()`: the guard confirms that nothing has changed.
2. `plan.rebind(tree)`: the tree has other leaves of the same form, and the plan reads those from now on.
3. A new `Plan`.
"""

import zlib
from collections.abc import Mapping
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn

from .._base import memory
from .._base.errors import names
from .._kernels import Pair, Pass
from .._read import modes
from .._read.targets import Targets
from .._store.store import Slot, Store
from .._tree import leaves, sharding
from .._tree.walk import Walk
from ..schedules import _FLOAT32_LEAST_RATE
from .guard import Guard
from .pattern import TreePattern

# A guard is costly to build, and useless for a tree that is new at each update. So a tree that was rebound gets one
# again only once it has been found unchanged this many times in a row.
_CALLS_TO_GUARD = 8


class Plan:
    """One tree's leaves, paired with the store's slots, and what the engine must know of that tree at each update.

    Its pass holds raw pointers. Use it only right after the plan was made, or `is_valid()` or `rebind()` has said yes.

    Attributes:
        tree: The tree that it reads.
        slots: The slots that an update writes, which are all but those with the rule "keep".
        guard: What `is_valid` asks, or None if the tree cannot be watched or has lately been rebound.
        reusable: False if the plan may not hold on to the leaves between updates. See `release`.
        unstored: The leaves that have no slot, by path, as of the last `rebind`.
        frozen: The parameters that `trainable_only` left out.
        adapters: The layers, by path, whose trained adapters can be merged into their weights, as LoRA's can.
        gathering: The sharded modules that must be prepared before their shards are read.
        least_rate: A rate below this is mostly lost to the rounding of the averages.
    """

    def __init__(self, walk: Walk, store: Store, *, is_live: bool = True) -> None:
        """The store follows the live tree. Any other tree is only checked against it, and its plan serves once."""
        self._other_walks: list[Walk] = []  # Of the trees that must stay as they are too, such as a supplied store's.
        self._pattern: TreePattern | None = None
        if is_live:
            self._other_walks = store.follow(walk)
            self._pattern = TreePattern(walk, store, self._other_walks)
        else:
            store.look_up()
            store.check(walk)

        self.tree = walk.tree
        self._store = store
        self._iterators = walk.iterators
        self._walk: Walk | None = walk
        self._targets: Targets | None = None

        # These four lists run in parallel, with one item for each pair.
        self._places = [place for place, slot in enumerate(store.slots) if slot.rule != "keep"]
        self.slots = [store.slots[place] for place in self._places]
        self._paths = [slot.paths[0] for slot in self.slots]
        self._leaves = [walk.leaves[path] for path in self._paths]

        self.unstored: dict[str, Any] = {}
        self.frozen = [walk.leaves[path] for path in store.frozen]
        self.adapters = modes.trained_adapters(walk)
        self.gathering = sharding.gathering(module for _, module in walk.modules)
        self.least_rate = _least_rate(self.slots)
        # A copy of a leaf goes stale, and a view of a JAX array would keep its owner from donating it.
        self.reusable = all(leaves.is_viewable(walk.leaves[slot.paths[0]]) for slot in store.slots)
        self._process_groups = _process_groups(walk, self.slots)
        self._jax_gpus = _jax_gpus(self.slots, self._leaves)

        self._work: Pass | None = None
        self._work_mirrors: Mapping[Slot, Tensor] | None = None  # The mirrors that `_work` was built with.
        self._work_is_bound = False  # Whether `_work` reads the current leaves.
        self._unchanged_calls = 0
        self.guard = self._new_guard()

    # Keeping up with the tree.

    def is_valid(self) -> bool:
        """Whether the tree and the averages are known to be exactly as the plan found them."""
        return self.guard is not None and self.guard.is_valid()

    def rebind(self, tree: Any) -> bool:
        """Read this tree from now on, if it differs from the last one only in which arrays are its leaves."""
        self.guard = None
        if self._pattern is None:
            return False
        found = self._pattern.match(tree)
        if found is None:
            return False

        new_leaves = [found[place] for place in self._places]
        is_unchanged = tree is self.tree and all(map(is_, new_leaves, self._leaves))
        self._work_is_bound = False
        self._walk = None
        self._targets = None
        self._leaves = new_leaves
        self.tree = tree
        self.unstored = {path: found[place] for path, place in self._pattern.unstored}
        self.frozen = [self.unstored[path] for path in self._store.frozen if path in self.unstored]

        self._unchanged_calls = self._unchanged_calls + 1 if is_unchanged else 0
        if self._unchanged_calls >= _CALLS_TO_GUARD and self.reusable:
            self._unchanged_calls = 0
            self.guard = self._new_guard()
        return True

    def _new_guard(self) -> Guard | None:
        if self._pattern is None or not self.reusable:
            return None
        walks = [self.walk, *self._other_walks]
        if not all(walk.watchable for walk in walks):
            return None
        return Guard(walks, self._pattern.averages)

    @property
    def walk(self) -> Walk:
        """A walk of the current tree. After `rebind`, it is made only when someone asks."""
        if self._walk is None:
            self._walk = Walk(self.tree, self._iterators)
        return self._walk

    @property
    def targets(self) -> Targets:
        """The tree's leaves as places to write the average to, for `swapped` and `copy_to`."""
        if self._targets is None:
            targets = Targets(self.walk, self._store)
            if self.guard is None:  # A swap asks the guard whether the tree has changed inside the block.
                self.guard = self._new_guard()
            self._targets = targets
        return self._targets

    # The pass.

    def work(self, mirrors: Mapping[Slot, Tensor]) -> Pass:
        """The pass that updates the averages from the current leaves, and with them these cast copies of the view."""
        if self._work is None or mirrors is not self._work_mirrors:
            pairs = [_pair(slot, leaf, mirrors.get(slot)) for slot, leaf in zip(self.slots, self._leaves)]
            self._work = Pass(pairs)
            self._work_mirrors = mirrors
        elif not self._work_is_bound and self._pattern is not None:
            self._work.rebind(self._pattern.forms.as_tensors(self._paths, self._leaves))
        self._work_is_bound = True
        return self._work

    def release(self) -> None:
        """After an update of a plan that is not `reusable`, let go of the tensors that were made of its leaves."""
        for device in self._jax_gpus:  # JAX knows nothing of torch's streams, and could reuse memory that they read.
            torch.cuda.current_stream(device).synchronize()
        self._work_is_bound = False
        if self._work is not None:
            self._work.rebind(None)

    def find_nonfinite(self, work: Pass) -> str | None:
        """Where the live tree has a NaN or an infinity that its average lacks, for a message. All ranks agree."""
        place = work.find_nonfinite()
        if not sharding.any_rank(place is not None, self._process_groups):
            return None
        if place is None:
            return "another rank's part of the tree"
        return repr(self._paths[place])

    def kernel_names(self) -> set[str] | None:
        """The names of the kernels that the pass runs, or None if there is no pass yet or it needs no kernel."""
        if self._work is None:
            return None
        return self._work.names() or None

    # Changes that no guard sees, since they leave the tree's form as it is.

    def has_thawed(self) -> bool:
        """Whether a parameter that `trainable_only` left out has come to need gradients."""
        return any(leaf.requires_grad for leaf in self.frozen)

    def merged(self) -> list[str]:
        """The paths of the layers whose adapters are now merged into their weights."""
        return [path for path, layer in self.adapters.items() if layer.merged]

    def refuse_if_merged(self) -> None:
        """Raise if a merge has left no base weights for the averaged adapters to be added to.

        Layers that merge on a change of mode are let through, since they can be switched back as needed.
        """
        merged = [path for path in self.merged() if not modes.reacts(self.adapters[path])]
        if merged:
            raise RuntimeError(
                f"The adapters of {names(merged)} are merged into the live weights, so the averaged adapters cannot "
                f"take their place. Unmerge them first, or use ema.export()."
            )


def _pair(slot: Slot, leaf: Any, mirror: Tensor | None) -> Pair:
    path = slot.paths[0]
    written = slot.tensors if mirror is None else [*slot.tensors, mirror]
    if not all(memory.is_backed(tensor) for tensor in written):
        raise RuntimeError(f"The average of {path!r} was freed through an alias. Build a new EMAPytree.")
    return Pair(
        targets=slot.tensors,
        source=leaves.as_tensor(path, leaf),
        averaged=slot.rule == "average",
        trained=getattr(leaf, "requires_grad", False),
        # A leaf's rounding noise follows from its path, and so does not depend on the order of the tree.
        position=zlib.crc32(path.encode(errors="replace")),
        mirror=mirror,
    )


def _least_rate(slots: list[Slot]) -> float:
    dtypes = {slot.tensors[0].dtype for slot in slots if slot.rule == "average"}
    is_double_precision = dtypes <= {torch.float64, torch.complex128}
    return 0.0 if is_double_precision else _FLOAT32_LEAST_RATE


def _jax_gpus(slots: list[Slot], stored: list[Any]) -> set[torch.device]:
    """The GPUs on which these leaves have JAX arrays."""
    devices = {slot.spec.device for slot, leaf in zip(slots, stored) if leaves.is_jax(leaf)}
    return {device for device in devices if device.type == "cuda"}


def _process_groups(walk: Walk, slots: list[Slot]) -> list[tuple[Any, torch.device]]:
    """The groups of ranks that share or replicate the tree, each with the device on which it communicates."""
    groups = sharding.process_groups(slot.spec.sharding for slot in slots)
    for _, module in walk.modules:
        if isinstance(module, nn.parallel.DistributedDataParallel):
            groups.append((module.process_group, module.device))
    return groups
