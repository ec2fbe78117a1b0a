"""Writing the average into a tree for a while, and giving the training values back."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._base import memory, torch_private
from .._base.errors import names
from .._base.memory import plain
from .._tree import leaves
from .._tree.walk import Walk
from . import modes
from .casts import is_cast_of
from .intercept import Patch
from .protection import Protected, Protection, can_protect, keep_fast_paths
from .targets import Targets

# No supported way leads from a tensor to the swap that has written it. This list keeps every average, of whatever
# owner, from being fed swapped-in weights.
OPEN: list["Swap"] = []


class Swap:
    """The training values of a tree, held aside while the tree holds an average.

    Stored leaves are backed up, since an exchange would round a float32 average through bfloat16. Shared leaves
    are too large for that, and are protected: a write moves them to a copy. `restore` may be called again and again.
    """

    def __init__(self, owner: object, targets: Targets, is_unchanged: Callable[[], bool]) -> None:
        self.owner = owner
        self._targets = targets
        self._is_unchanged = is_unchanged
        targets.check_ties()
        targets.prepare_to_write()
        self._backup = targets.copy_values()
        self._modes = modes.Modes(targets.walk, targets.reacting)
        self._merged = [(layer, layer.merged) for layer, _ in targets.adapters]
        self._protections: list[Protection] = []
        self._patches: list[Patch] = []
        self._unmerged: dict[str, Tensor] = {}  # The training values that differ in training mode.
        self._modes_at_exit: modes.Modes | None = None
        self._values_are_back = False

    def enter(self, write_average: bool = True) -> None:
        targets = self._targets
        if targets.shared:
            self._modes.refuse_if_rewritten()
        OPEN.append(self)
        for _, leaf, _ in targets.shared:
            if can_protect(leaf):
                self._protections.append(Protection(leaf))
        if self._protections:
            self._patches = keep_fast_paths(module for _, module in targets.walk.modules)
        if self._modes.any_in_eval:
            self._modes.to_training()
            now = Walk(targets.walk.tree, targets.walk.iterators).leaves
            for path, _, before in self._held():
                values = plain(leaves.as_tensor(path, now[path]))
                if not memory.same_storage(values, before) and not torch.equal(values.to(before.device), before):
                    self._unmerged[path] = values.to(before.device, copy=True)
            self._write(self._unmerged)  # Puts back any leaf that a layer replaced.
        if write_average:
            targets.write_average()
        self._modes.restore()

    def _held(self) -> list[tuple[str, Any, Tensor]]:
        """Each leaf with its first path and its training values."""
        stored = self._targets.stored
        return [(path, leaf, values) for (path, leaf, _), values in zip(stored, self._backup)] + self._targets.shared

    def restore(self) -> None:
        if self not in OPEN:
            return
        try:
            lost = self._restore()
        except Exception as error:
            raise self._failure(f"The training weights could not be put back after swapped() ({error!r}).") from error
        if lost:
            raise self._failure(
                f"{names(lost)} changed shape, lost its memory or was removed or replaced inside swapped(), so the "
                f"model could not be put back as it was. To merge, strip or resize the average, use ema.export()."
            )
        self._close()

    def _restore(self) -> list[str]:
        targets = self._targets
        targets.prepare_to_write()
        if self._modes_at_exit is None:
            self._modes_at_exit = modes.Modes(targets.walk, targets.reacting)
        lost: list[str] = []
        if not self._values_are_back:
            for layer, was_merged in self._merged:
                if layer.merged and not was_merged and layer not in targets.reacting and hasattr(layer, "unmerge"):
                    layer.unmerge()
            self._modes_at_exit.to_training()
            if self._modes.any_in_eval:
                self._write(self._unmerged)
                self._modes.restore()
            lost = self._write({})
            self._modes.note_weights_restored()
            lost += [prefix[:-1] for prefix in self._layers_that_changed_merging()]
            self._values_are_back = not lost
        self._end_protections()
        self._modes_at_exit.restore()
        return lost

    def _layers_that_changed_merging(self) -> list[str]:
        changed = {layer for layer, was_merged in self._merged if layer.merged != was_merged}
        return [prefix for prefix, module in self._targets.walk.modules if module in changed] if changed else []

    def _write(self, instead: dict[str, Tensor]) -> list[str]:
        """Give each leaf its training values, or others. Returns the paths for which that cannot be done."""
        targets = self._targets
        if not instead and self._is_unchanged():
            targets.write(self._backup)
            return []
        now: dict[str, Any] = {}
        with contextlib.suppress(ValueError, TypeError):
            walk = Walk(targets.walk.tree, targets.walk.iterators)
            now = walk.leaves | walk.non_persistent
        targets.walk.put_back({id(leaf) for _, leaf, _ in self._held()})
        originals = [original for _, _, original in targets.stored + targets.shared]
        lost = []
        for (path, leaf, values), original in zip(self._held(), originals):
            may_resize = path in targets.resizable
            if not _put_back(path, leaf, now.get(path), original, instead.get(path, values), may_resize):
                lost.append(path)
        for path, _, original in targets.non_persistent:
            found = now.get(path)
            if _is_cast_of(found, original):
                _put_back(path, found, found, original, original, False)
        with contextlib.suppress(ValueError, TypeError):
            # What is still another object sits in a layer or container that was made inside the swap.
            now = Walk(targets.walk.tree, targets.walk.iterators).leaves
            for path, leaf, values in self._held():
                values = instead.get(path, values)
                for other in (now.get(alias) for alias in targets.aliases[path]):
                    if other is not leaf and path not in lost and not _stands_in(path, other, leaf, values):
                        lost.append(path)
        torch.clear_autocast_cache()
        return lost

    def _end_protections(self) -> None:
        for protection in self._protections:
            protection.end()
        for patch in self._patches:
            patch.remove()

    def _close(self) -> None:
        self._end_protections()
        OPEN[:] = [swap for swap in OPEN if swap is not self]

    def _failure(self, message: str) -> RuntimeError:
        self._close()
        error = RuntimeError(f"{message} All training values are in this exception's `weights` attribute.")
        aliases = self._targets.aliases
        error.weights = {alias: values for path, _, values in self._held() for alias in aliases[path]}  # type: ignore[attr-defined]
        return error

    def show_training_values(self, state: dict[str, Any]) -> None:
        """In a model's state dict, put the training values where the swapped-in ones are."""
        # Whatever layers have merged in eval mode, they had merged on entry too.
        held = {leaves.identity(leaf): values for _, leaf, values in self._held()}
        for key, entry in state.items():
            if isinstance(entry, Tensor) and (values := held.get(leaves.identity(entry))) is not None:
                state[key] = leaves.like(plain(entry) if isinstance(entry, Protected) else entry.detach(), values)

    def has_written(self, walk: Walk) -> bool:
        """Whether any leaf of a tree lies in memory that holds this swap's average."""
        mine = [
            (path, leaves.as_tensor(path, leaf)) for path, leaf, _ in self._targets.stored if leaves.has_memory(leaf)
        ]
        theirs = [(path, leaves.as_tensor(path, leaf)) for path, leaf in walk.leaves.items() if leaves.has_memory(leaf)]
        return memory.find_overlap(mine, theirs) is not None


def _put_back(path: str, leaf: Any, found: Any, original: Tensor, values: Tensor, may_resize: bool) -> bool:
    """Give `values` to a leaf that stood on `original`, where the tree now has `found`."""
    if not leaves.is_inspectable(leaf) or not leaves.is_inspectable(found):
        return (values is original or _overwrite(path, leaf, values)) and found is not None
    if found.shape != original.shape and not may_resize:
        return False
    # A move or a widening cast stays. A cast that would round the training values is undone.
    dtype = found.dtype if _holds_exactly(found.dtype, original.dtype) else original.dtype
    is_in_place = (found.device, dtype) == (original.device, original.dtype) and memory.is_backed(original)
    with torch_private.inference_mode(original.is_inference()):
        if found.is_meta or (values is original and not memory.is_backed(original)):
            return False
        # A shared leaf's `original` is its only backup, and is never written.
        if is_in_place and (values is original or not isinstance(leaf, Protected)):
            leaf.data = original
            if values is not original:
                leaves.write(path, original, values)
        else:
            leaf.data = values.to(found.device, dtype, copy=True)
        if leaf.requires_grad and leaf.is_leaf and leaf.grad is not None and leaf.grad.dtype != dtype:
            leaf.grad.data = leaf.grad.data.to(dtype)
    return True


def _stands_in(path: str, other: Any, leaf: Any, values: Tensor) -> bool:
    """Give a leaf's values to the object that has taken its place. That does not do for a parameter, as
    an optimizer knows only the old one, and its layer may be of another kind.
    """
    return _overwrite(path, other, values) and not isinstance(leaf, nn.Parameter)


def _overwrite(path: str, leaf: Any, values: Tensor) -> bool:
    if not leaves.is_writable(leaf) or not leaves.has_values(path, leaf):
        return False
    spec = leaves.describe(path, leaf)
    if spec.shape != values.shape or not _holds_exactly(spec.dtype, values.dtype):
        return False
    leaves.write(path, leaf, values)
    return True


def _holds_exactly(dtype: torch.dtype, values: torch.dtype) -> bool:
    same_kind = leaves.category(dtype) == leaves.category(values)
    return dtype == values or (same_kind and dtype.itemsize > values.itemsize)


def _is_cast_of(found: Any, original: Tensor) -> bool:
    return leaves.is_inspectable(found) and not memory.same_storage(found, original) and is_cast_of(found, original)


def refuse_inside(owner: object, action: str, walk: Walk | None = None) -> None:
    """Raise if this owner has a swap open, or if any swap has written to this tree."""
    for swap in OPEN:
        if swap.owner is owner or (walk and swap.has_written(walk)):
            raise RuntimeError(
                f"Cannot {action} inside swapped(): the live tree holds the average there. Leave the "
                f"`with` block first."
            )
