"""Writing the average into a tree for a while, and giving the training values back.

Usually that is three copies: to a backup, from the average, and from the backup. The rest of this file is for layers
that change their weights with their mode, and for users who cast, move or replace leaves inside the block.
"""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base import memory
from .._base.errors import names
from .._base.memory import plain
from .._tree import leaves
from .._tree.walk import Walk
from . import modes, restoring
from .intercept import Patch
from .protection import Protected, Protection, can_protect, keep_fast_paths
from .targets import Targets

# The swaps that are open, outermost first. No supported way leads from a tensor to the swap that has written it, so
# this list is what keeps every average, of whatever owner, from being fed swapped-in weights.
OPEN: list["Swap"] = []


class _Held(NamedTuple):
    """A leaf of the live tree, and the values that it had before the swap."""

    path: str
    leaf: Any
    original: Tensor  # The memory that the leaf stood on then.
    values: Tensor  # The backup. For a shared leaf it is `original` itself, which nothing writes.


class Swap:
    """The training values of a tree, held aside while the tree holds an average.

    Stored leaves are backed up, since an exchange would round a float32 average through bfloat16. Shared leaves
    are too large for that, and are protected: a write moves them to a copy. `restore` is safe to repeat, so that it
    can be finished after an interrupt.
    """

    def __init__(self, owner: object, targets: Targets, is_unchanged: Callable[[], bool]) -> None:
        """Take the backup. `is_unchanged` tells later whether the tree still has the same leaves in the same memory."""
        self.owner = owner
        self._targets = targets
        self._is_unchanged = is_unchanged
        targets.check_ties()
        targets.prepare_to_write()
        self._backup = targets.copy_values()
        self._modes_on_entry = modes.Modes(targets.walk, targets.reacting)
        self._merged_on_entry = [(layer, layer.merged) for layer, _ in targets.adapters]
        self._protections: list[Protection] = []
        self._patches: list[Patch] = []
        # If a layer was in eval mode on entry, the backup has its merged weights. These are the unmerged ones, by path.
        self._unmerged: dict[str, Tensor] = {}
        # How far `restore` has come, in case it is called again.
        self._modes_at_exit: modes.Modes | None = None
        self._values_are_back = False

    # Entering.

    def enter(self, write_average: bool = True) -> None:
        """Open the swap. Without `write_average` the tree keeps its values, and `restore` undoes what is done to them.

        Layers are switched in either case, since `restore` needs their unmerged weights to switch them back.
        """
        targets = self._targets
        if targets.shared:
            self._modes_on_entry.refuse_if_rewritten()
        OPEN.append(self)
        self._protect_shared_leaves()
        if self._modes_on_entry.any_in_eval:
            self._modes_on_entry.to_training()
            self._note_unmerged_values()
            # A layer may have replaced a leaf to unmerge it. This puts the known leaf back, with the new values.
            self._write_back(instead=self._unmerged)
        if write_average:
            targets.write_average()
        self._modes_on_entry.restore()

    def _protect_shared_leaves(self) -> None:
        for target in self._targets.shared:
            if can_protect(target.leaf):
                self._protections.append(Protection(target.leaf))
        if self._protections:
            self._patches = keep_fast_paths(module for _, module in self._targets.walk.modules)

    def _note_unmerged_values(self) -> None:
        """Keep a copy of each leaf that the switch to training mode has changed."""
        found = self._walk_again().leaves
        for held in self._held():
            now = plain(leaves.as_tensor(held.path, found[held.path]))
            if memory.same_storage(now, held.values):  # A shared leaf that nothing has written.
                continue
            device = held.values.device
            if not torch.equal(now.to(device), held.values):
                self._unmerged[held.path] = now.to(device, copy=True)

    def _held(self) -> list[_Held]:
        stored = [_Held(*target, backup) for target, backup in zip(self._targets.stored, self._backup)]
        shared = [_Held(*target, target.tensor) for target in self._targets.shared]
        return stored + shared

    def _walk_again(self) -> Walk:
        """A walk of the tree as it is now."""
        on_entry = self._targets.walk
        return Walk(on_entry.tree, on_entry.iterators)

    # Leaving.

    def restore(self) -> None:
        """Give the tree its training values back and close the swap. If that fails, the error carries those values."""
        if self not in OPEN:
            return
        try:
            lost = self._restore()
        except Exception as error:
            self._close()
            raise self._failure(f"The training weights could not be put back after swapped() ({error!r}).") from error
        self._close()
        if lost:
            raise self._failure(
                f"{names(lost)} changed shape, lost its memory or was removed or replaced inside swapped(), so the "
                f"model could not be put back as it was. To merge, strip or resize the average, use ema.export()."
            )

    def _restore(self) -> list[str]:
        """Returns the paths of the leaves and layers that could not be put back."""
        targets = self._targets
        targets.prepare_to_write()
        if self._modes_at_exit is None:
            self._modes_at_exit = modes.Modes(targets.walk, targets.reacting)
        lost: list[str] = []
        if not self._values_are_back:
            self._unmerge_what_was_merged_by_hand()
            self._modes_at_exit.to_training()
            lost = self._return_to_entry()
            self._values_are_back = not lost
        self._end_protections()
        self._modes_at_exit.restore()  # The modes that the user set inside the block stay.
        return lost

    def _unmerge_what_was_merged_by_hand(self) -> None:
        """Undo a `merge_adapter()` inside the block. A layer that merges with its mode unmerges with it too."""
        for layer, was_merged in self._merged_on_entry:
            was_merged_inside = layer.merged and not was_merged
            if was_merged_inside and layer not in self._targets.reacting and hasattr(layer, "unmerge"):
                layer.unmerge()

    def _return_to_entry(self) -> list[str]:
        """Take a tree in training mode to the modes and bits that it had on entry. Returns the paths that failed."""
        if self._modes_on_entry.any_in_eval:
            # Layers merge and cache as they go back to eval mode, and must do so from the training weights.
            self._write_back(instead=self._unmerged)
            self._modes_on_entry.restore()
        # Merging again may round differently, so the backup is written last.
        lost = self._write_back(instead={})
        self._modes_on_entry.note_weights_restored()
        return lost + self._layers_that_changed_merging()

    def _layers_that_changed_merging(self) -> list[str]:
        """The paths of the adapters whose `merged` flag no longer fits the weights that they had on entry."""
        changed = {layer for layer, was_merged in self._merged_on_entry if layer.merged != was_merged}
        if not changed:
            return []
        return [prefix.removesuffix(".") for prefix, module in self._targets.walk.modules if module in changed]

    def _write_back(self, instead: Mapping[str, Tensor]) -> list[str]:
        """Give each leaf its values from before the swap, or those in `instead`. Returns the paths that failed."""
        targets = self._targets
        if not instead and self._is_unchanged():
            targets.write(self._backup)
            return []
        found: dict[str, Any] = {}
        with contextlib.suppress(ValueError, TypeError):  # If the tree can no longer be walked, all leaves are lost.
            walk = self._walk_again()
            found = walk.leaves | walk.non_persistent
        wanted = [held._replace(values=instead.get(held.path, held.values)) for held in self._held()]
        targets.walk.put_back({id(held.leaf) for held in wanted})
        lost = []
        for path, leaf, original, values in wanted:
            if not restoring.put_back(path, leaf, found.get(path), original, values, path in targets.resizable):
                lost.append(path)
        for path, _, original in targets.non_persistent:
            restoring.undo_rounding_cast(path, found.get(path), original)
        with contextlib.suppress(ValueError, TypeError):
            self._write_to_successors(wanted, lost)
        torch.clear_autocast_cache()  # Its casts of the averaged weights would hide the training ones.
        return lost

    def _write_to_successors(self, wanted: list[_Held], lost: list[str]) -> None:
        """Give a leaf's values to whatever still has its place, and add to `lost` each path for which that fails.

        Such an object sits in a layer or container that was made inside the swap, which `Walk.put_back` does not know.
        """
        found = self._walk_again().leaves
        for path, leaf, _, values in wanted:
            for alias in self._targets.aliases[path]:
                successor = found.get(alias)
                if successor is leaf or path in lost:
                    continue
                if not restoring.pass_to_successor(path, leaf, successor, values):
                    lost.append(path)

    def _end_protections(self) -> None:
        for protection in self._protections:
            protection.end()
        for patch in self._patches:
            patch.remove()

    def _close(self) -> None:
        self._end_protections()
        OPEN[:] = [swap for swap in OPEN if swap is not self]

    def _failure(self, message: str) -> RuntimeError:
        """An error that carries the training values, which may exist nowhere else now."""
        weights = {}
        for held in self._held():
            for alias in self._targets.aliases[held.path]:
                weights[alias] = held.values
        error = RuntimeError(f"{message} All training values are in this exception's `weights` attribute.")
        error.weights = weights  # type: ignore[attr-defined]
        return error

    # What others ask of an open swap.

    def show_training_values(self, state: dict[str, Any]) -> None:
        """In a model's state dict, put the training values where the swapped-in ones are."""
        # The backup serves for layers that merge in eval mode too, since it is what a save on entry would have had.
        by_identity = {leaves.identity(held.leaf): held.values for held in self._held()}
        for key, entry in state.items():
            if not isinstance(entry, Tensor):
                continue
            values = by_identity.get(leaves.identity(entry))
            if values is None:
                continue
            template = plain(entry) if isinstance(entry, Protected) else entry.detach()
            state[key] = leaves.like(template, values)

    def has_written(self, walk: Walk) -> bool:
        """Whether any leaf of a tree lies in memory that holds this swap's average."""
        written = _tensors_with_memory({target.path: target.leaf for target in self._targets.stored})
        return memory.find_overlap(written, _tensors_with_memory(walk.leaves)) is not None


def _tensors_with_memory(by_path: Mapping[str, Any]) -> list[tuple[str, Tensor]]:
    return [(path, leaves.as_tensor(path, leaf)) for path, leaf in by_path.items() if leaves.has_memory(leaf)]


def refuse_inside(owner: object, action: str, walk: Walk | None = None) -> None:
    """Raise if this owner has a swap open, or if any swap has written to this tree."""
    for swap in OPEN:
        if swap.owner is owner or (walk and swap.has_written(walk)):
            raise RuntimeError(
                f"Cannot {action} inside swapped(): the live tree holds the average there. Leave the "
                f"`with` block first."
            )
