"""Writing the average into a tree for a while. Whatever is done to the averaged weights meanwhile is then undone.

Usually that is three copies: to a backup, from the average, and from the backup. The rest of this file is for layers
that change their weights with their mode, and for users who merge, cast or replace leaves inside the block.
"""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._base import memory, torch_private
from .._base.errors import names
from .._base.interrupts import despite_interrupts
from .._tree import leaves
from .._tree.walk import Walk, owner_prefix
from . import modes, quirks
from .casts import is_cast_of
from .destinations import Destination, Destinations
from .patches import Before

# The swaps that are open, outermost first. No supported way leads from a tensor to the swap that has written it, so
# this list is what keeps every average, of whatever owner, from being fed swapped-in weights.
OPEN: list["Swap"] = []


@contextlib.contextmanager
def swapped(owner: object, tree: Destinations, *, writes: bool = True, is_saved: bool = False) -> Iterator["Swap"]:
    """A block in which a tree holds the average, and after which it has its own bits back.

    Args:
        owner: The average.
        tree: Where the average is to go.
        writes: With False the tree keeps its values, and only what is done to them inside is undone.
        is_saved: Whether a checkpoint that is taken inside gets the training values too, as a callback sees to.
    """
    swap = Swap(owner, tree, is_saved)
    try:
        try:
            swap.enter(writes=writes)
            yield swap
        finally:
            despite_interrupts(swap.restore)
    finally:  # An interrupt may come between the block and the first attempt to restore.
        despite_interrupts(swap.restore)


class Swap:
    """The training values of a tree, held aside. `restore` is safe to repeat, so an interrupt cannot tear it.

    Stored leaves are backed up, since an exchange would round a float32 average through bfloat16. A shared base is too
    large for that, so a shared leaf is backed up only if its layer alters it, or just before a merge or a load does.
    """

    def __init__(self, owner: object, tree: Destinations, is_saved: bool) -> None:
        self.owner = owner
        self.is_saved = is_saved
        self._tree = tree
        tree.check_ties()
        tree.prepare_to_write()
        self._backup = tree.copy_values()
        self._shared_backup: dict[str, Tensor] = {}  # By the first path.
        self._unsaved_buffers = _unsaved_buffers(tree.walk)
        self._pruned = [(module, key, getattr(module, key)) for module, key in tree.pruned]
        self._unmerged = [layer for layer in tree.mergeable.values() if not getattr(layer, "merged", True)]
        self._modes_on_entry = modes.Modes(tree.walk, tree.reacting)
        self._modes_at_exit: modes.Modes | None = None
        self._patches: list[Before] = []

    def enter(self, writes: bool) -> None:
        tree = self._tree
        OPEN.append(self)
        if tree.shared:
            self._protect_shared_leaves()
        for module, method in tree.irreversible:
            self._patches.append(Before(module, method, functools.partial(self._refuse, method)))
        if writes:
            with modes.in_training_mode(tree.walk, tree.reacting):
                tree.write(tree.averages)

    def _refuse(self, method: str, *_: Any, **__: Any) -> None:
        raise self._failure(
            f"Cannot call {method}() inside swapped(), since the model could not be put back as it was. Call it on a "
            f"copy, from ema.export()."
        )

    def _protect_shared_leaves(self) -> None:
        tree = self._tree
        by_owner: dict[str, list[Destination]] = {}
        for destination in tree.shared:
            if not tree.self_altered.isdisjoint(destination.paths):
                self._back_up([destination])
            for path in destination.paths:
                by_owner.setdefault(owner_prefix(path), []).append(destination)

        for prefix, module in tree.walk.modules:
            if prefix in by_owner:
                back_up = functools.partial(self._back_up, by_owner[prefix])
                self._patches.append(Before(module, torch_private.LOADS_TENSORS, back_up))
        for prefix, layer in tree.mergeable.items():
            owners = (prefix + key + "." * bool(key) for key, _ in layer.named_modules())
            back_up = functools.partial(self._back_up, [each for owner in owners for each in by_owner.get(owner, [])])
            self._patches += [Before(layer, method, back_up) for method in quirks.merge_methods(layer)]

    @torch.inference_mode(False)
    def _back_up(self, shared: list[Destination], *_: Any, **__: Any) -> None:
        averages = self._tree.averages
        for paths, _leaf, tensor in shared:
            if paths[0] not in self._shared_backup:
                self._shared_backup[paths[0]] = tensor.to(averages[0].device if averages else None, copy=True)

    def _held(self) -> list[tuple[Destination, Tensor]]:
        """Each leaf with its training values. For a shared leaf that has no backup, those are its own memory."""
        shared = [(each, self._shared_backup.get(each.paths[0], each.tensor)) for each in self._tree.shared]
        return [*zip(self._tree.stored, self._backup), *shared]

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
        """Returns the paths of the leaves that could not be put back."""
        tree = self._tree
        tree.prepare_to_write()
        if self._modes_at_exit is None:
            self._modes_at_exit = modes.Modes(tree.walk, tree.reacting)
        for layer in self._unmerged:
            if layer.merged and layer not in tree.reacting:
                quirks.unmerge(layer)
        self._modes_at_exit.to_training()
        lost = self._write_back()
        if self._modes_on_entry.any_in_eval:
            # Layers must make their caches from the training weights. Those that merge do so a second time, since the
            # backup has their merged weights, so it is written once more.
            self._modes_on_entry.restore()
            self._write_back()
            self._modes_on_entry.note_weights_restored()
        self._modes_at_exit.restore()  # The modes that the user set inside the block stay.
        return lost

    def _write_back(self) -> list[str]:
        tree = self._tree
        lost = []
        if tree.guard.holds():
            tree.write(self._backup)
        else:
            lost = self._put_leaves_back()
        for paths, _, tensor in tree.shared if self._shared_backup else ():
            if paths[0] in self._shared_backup and memory.is_backed(tensor):
                leaves.write(paths[0], tensor, self._shared_backup[paths[0]])
        for table, key, buffer in self._unsaved_buffers:
            now = table.get(key)
            # A cache that has grown stays, but a cast or a move is undone.
            if now is not buffer and leaves.is_inspectable(now) and (now.is_meta or is_cast_of(now, buffer)):
                table[key] = buffer
        for module, key, before in self._pruned if not lost else ():
            if getattr(module, key) is not before:  # The next round of pruning ranks this, so it must be raw.
                setattr(module, key, getattr(module, f"{key}_orig").detach() * getattr(module, f"{key}_mask"))
        torch.clear_autocast_cache()  # Its casts of the averaged weights would hide the training ones.
        return lost

    def _put_leaves_back(self) -> list[str]:
        """Undo casts, moves and replacements of leaves, and write the backup. Returns the paths that failed."""
        tree = self._tree
        walk = tree.walk
        fixed = [destination for destination, slot in zip(tree.stored, tree.slots) if slot.rule != "copy"]
        lost = [paths[0] for paths, leaf, tensor in fixed if type(leaf) in leaves.PLAIN and leaf.shape != tensor.shape]
        walk.put_back(set(map(id, walk.leaves.values())))
        for destination in (*tree.stored, *tree.shared):
            _return_to_its_memory(destination)

        found: Mapping[str, Any] = {}
        with contextlib.suppress(ValueError, TypeError):  # If the tree can no longer be walked, all leaves are lost.
            found = walk.again().leaves
        for destination, values in zip(tree.stored, self._backup):
            # The leaf itself is written in any case, since an optimizer may still hold it.
            _overwrite(destination.paths[0], destination.leaf, values)
            for path in destination.paths:
                if not _overwrite(path, found.get(path), values) or _was_replaced(destination.leaf, found[path]):
                    lost.append(path)
        for paths, leaf, _ in tree.shared:
            lost += [path for path in paths if path not in found or _was_replaced(leaf, found[path])]
        return list(dict.fromkeys(lost))

    def _close(self) -> None:
        for patch in reversed(self._patches):
            patch.remove()
        self._patches = []
        OPEN[:] = [swap for swap in OPEN if swap is not self]

    def _failure(self, message: str) -> RuntimeError:
        """An error that carries the training values, which may exist nowhere else now."""
        error: Any = RuntimeError(f"{message} All training values are in this exception's `weights` attribute.")
        error.weights = {path: values for destination, values in self._held() for path in destination.paths}
        return error  # type: ignore[no-any-return]

    # What others ask of an open swap.

    def show_training_values(self, state: dict[str, Any]) -> None:
        """In a model's state dict, put the training values where the swapped-in ones are."""
        by_identity = {leaves.identity(destination.leaf): values for destination, values in self._held()}
        for key, entry in state.items():
            if isinstance(entry, Tensor) and leaves.identity(entry) in by_identity:
                state[key] = leaves.like(entry.detach(), by_identity[leaves.identity(entry)])

    def has_written(self, walk: Walk) -> bool:
        """Whether any leaf of a tree lies in memory that holds this swap's average."""
        written = _tensors_with_memory({destination.paths[0]: destination.leaf for destination in self._tree.stored})
        return memory.find_overlap(written, _tensors_with_memory(walk.leaves)) is not None


def refuse_inside(owner: object, action: str, walk: Walk | None = None) -> None:
    """Raise if this owner has a swap open, or if any swap has written to this tree."""
    for swap in OPEN:
        if swap.owner is owner or (walk and swap.has_written(walk)):
            raise RuntimeError(
                f"Cannot {action} inside swapped(): the live tree holds the average there. Leave the "
                f"`with` block first."
            )


def refuse_checkpoint_inside(walk: Walk) -> None:
    """Raise if a checkpoint of this tree would have an average in place of its raw weights."""
    if any(not swap.is_saved and swap.has_written(walk) for swap in OPEN):
        raise RuntimeError(
            "Cannot take a checkpoint of the average inside swapped(): the model holds the average there, so the "
            "checkpoint would lack the raw weights, and a resume would train on from the average. Take it after the "
            "`with` block, and do not resume from any part that has already been written, as by Accelerate's "
            "save_state(). To write the average alone, ema.weights() and ema.save() work inside."
        )


def _tensors_with_memory(by_path: Mapping[str, Any]) -> list[tuple[str, Tensor]]:
    return [(path, leaves.as_tensor(path, leaf)) for path, leaf in by_path.items() if leaves.has_memory(leaf)]


def _unsaved_buffers(walk: Walk) -> list[tuple[Any, str, Tensor]]:
    """Each non-persistent buffer as it is now, with its module's table and its key there."""
    modules = dict(walk.modules) if walk.non_persistent else {}
    found = []
    for path in walk.non_persistent:
        prefix = owner_prefix(path)
        _, table, _ = torch_private.module_tables(modules[prefix])
        key = path.removeprefix(prefix)
        if key in table and leaves.is_inspectable(table[key]) and not table[key].is_meta:
            found.append((table, key, table[key]))
    return found


def _return_to_its_memory(destination: Destination) -> None:
    """Undo a cast or a move of a leaf, which has taken its gradient along."""
    _, leaf, tensor = destination
    if type(leaf) not in leaves.PLAIN or leaves.identity(leaf) == leaves.identity(tensor):
        return
    with torch_private.inference_mode(tensor.is_inference()):
        leaf.data = tensor
        if leaf.is_leaf and leaf.grad is not None and leaf.grad.shape == tensor.shape:
            leaf.grad.data = leaf.grad.data.to(tensor)


def _overwrite(path: str, leaf: Any, values: Tensor) -> bool:
    """Write values into a leaf. False, with nothing written, if it cannot hold them exactly."""
    if not leaves.is_writable(leaf) or not leaves.has_values(path, leaf):
        return False
    spec = leaves.describe(path, leaf)
    if spec.shape != values.shape or torch.promote_types(spec.dtype, values.dtype) != spec.dtype:
        return False
    leaves.write(path, leaf, values)
    return True


def _was_replaced(leaf: Any, found: Any) -> bool:
    """Whether another object stands for a parameter. An optimizer knows only the old one."""
    return isinstance(leaf, nn.Parameter) and found is not leaf and leaves.identity(found) != leaves.identity(leaf)
