"""The view: the averaged tree that users call. Its tensors are the averages themselves, or *mirrors*, casts of them.

There are three rules.

1. What is written to a stored tensor, in place or by assignment, is written to the average. A cast is no write.
2. A shared tensor is the live one. A layer that would alter it unasked gets a copy, and a merge or a load is refused.
3. A view that has lost or reshaped a weight is no longer the average, and is given up.

This file has what `built.BuiltView` and `supplied.SuppliedView` have in common.
"""

import abc
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn

from .._base import memory, torch_private
from .._guard import Guard
from .._kernels.mirrors import Mirrors
from .._store import fitting
from .._store.store import Slot, Store
from .._tree import leaves
from .._tree.walk import Walk
from . import modes
from .marks import Marks


class View(abc.ABC):
    """A second tree that shows a store. The average calls its methods in this order.

    1. `holds`, before each use. If it does not, `take_in` brings what the user has done into the store.
    2. `fitted` and `follow`, whenever the live tree is planned anew.
    3. `before_update` and `after_update` around each pass, or `show_store` after a load.

    Attributes:
        tree: What the user is given.
        mirrors: The casts that a pass compares for edits and rewrites. A new dict takes its place if they change.
        has_immutables: Whether the tree has immutable leaves, so that `current` must be asked again after an update.
        marks: See marks.py. The average has them only while an update may copy.
    """

    def __init__(self, tree: Any, store: Store) -> None:
        self.tree = tree
        self.mirrors: dict[Slot, Tensor] = {}
        self.has_immutables = False
        self.marks: Marks | None = None
        self._store = store
        self._own = Walk(None)  # The tree as it was when last looked at.
        self._guard: Guard | None = None
        self._reacting: list[nn.Module] = []
        self._stored_tensors: list[Tensor] = []
        self._derived_from: list[Tensor] = []  # The averages, if the view has anything that is computed from them.
        self._versions: list[int] = []

    def holds(self) -> bool:
        """Whether the tree has the tensors that it had, and no average was written in place through a state."""
        return self._guard is not None and self._guard.holds() and not self._was_store_written()

    @abc.abstractmethod
    def take_in(self, store: Store) -> str:
        """Write to the store what the user has written to the view. Returns what has broken the view, if anything."""

    def fitted(self, store: Store, live: Walk, thaw: Collection[str] = ()) -> Store:
        """The store for a live tree."""
        return fitting.fitted(store, live, thaw=thaw)

    @abc.abstractmethod
    def follow(self, live: Walk, store: Store) -> None:
        """Show this store, in the form of this live tree."""

    def before_update(self) -> None:  # noqa: B027
        """The pass is about to write the averages."""

    def after_update(self) -> None:
        """The averages and the mirrors have been written. Bring the rest up to date. It is safe to repeat."""
        torch.autograd.graph.increment_version(self._stored_tensors)  # So torch refuses a backward through old weights.
        if self._derived_from:
            self._versions = torch_private.versions(self._derived_from)

    def show_store(self) -> None:
        """Like `after_update`, when only the averages have been written."""
        with torch_private.inference_mode(True):
            self._paired_mirrors().write()
        self.after_update()

    def current(self, live: Callable[[], Walk]) -> Any:
        """The tree to hand out. `live` gives a walk of the live tree."""
        return self.tree

    def give_up(self) -> None:  # noqa: B027
        """Leave the tree to its user as an ordinary model."""

    def set_marks(self, wanted: bool) -> None:
        """Note the averages as they are now, to tell later whether the user has put other weights into the view."""
        self.marks = None  # The old ones take their patches off first.
        if wanted:
            self.marks = Marks(self._own, self._store)

    # For the subclasses.

    def _watch(self, mirrors: dict[Slot, Tensor], has_derived: bool) -> None:
        """Take `_own` for the tree's normal state, with these mirrors. `has_derived` if it has other copies too."""
        stored = [leaf for path, leaf in self._own.leaves.items() if path in self._store.by_path]
        self._stored_tensors = [leaf for leaf in stored if isinstance(leaf, Tensor)]
        self._reacting = modes.reacting(self._own)
        if _identities(mirrors) != _identities(self.mirrors):
            self.mirrors = mirrors
        has_derived = has_derived or bool(mirrors or self._reacting)
        averages = [slot.tensors[0] for slot in self._store.slots] if has_derived else []
        self._derived_from = [average for average in averages if not average.is_inference()]
        self._versions = torch_private.versions(self._derived_from)
        self._guard = Guard(self._own)

    def _paired_mirrors(self) -> Mirrors:
        backed = [(slot.tensors[0], mirror) for slot, mirror in self.mirrors.items() if memory.is_backed(mirror)]
        return Mirrors(backed)

    def _was_store_written(self) -> bool:
        return bool(self._derived_from) and self._versions != torch_private.versions(self._derived_from)

    def _take_in_mirrors(self) -> bool:
        """Take the mirrors' edits. Returns True if the store was written instead, so that `show_store` is due."""
        if self._was_store_written():
            return True
        with torch_private.inference_mode(True):
            self._paired_mirrors().copy_edits()
        self._versions = torch_private.versions(self._derived_from)
        return False


def _identities(mirrors: dict[Slot, Tensor]) -> dict[Slot, Any]:
    return {slot: leaves.identity(mirror) for slot, mirror in mirrors.items()}
