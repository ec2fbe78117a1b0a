"""One leaf of the view. It *stands on* a tensor when its `.data` is that tensor, so that the two share memory."""

import enum
import weakref
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from .._base import memory, torch_private
from .._base.memory import plain
from .._kernels import mirrors
from .._store.store import Slot
from .._tree import leaves
from .casts import unchanged_by_casts
from .protection import Protection, can_protect

Form = tuple[torch.dtype, torch.device]


class State(enum.Enum):
    """Where a link's leaf is, and so what its values mean."""

    ON_BASE = enum.auto()  # It shows the source. This is the usual state.
    REWRITTEN = enum.auto()  # Its layer has merged into it, on a private copy. That is no edit.
    MOVED = enum.auto()  # Its user has cast it, rebound it, or written to it while it was protected.
    BY_VALUE = enum.auto()  # It cannot stand on a tensor, like a big-endian array. Each update writes it anew.


class Change(enum.IntEnum):
    """What following the live tree has done to the view's leaves. Of several changes, the greatest counts."""

    NONE = 0
    REBOUND = 1  # A leaf shows another tensor, of the same kind and number of dimensions.
    REMADE = 2  # A leaf is new, or is of another kind, so the modules must be copied again.


class Link:
    """A mutable leaf of the view, which shows a `source`: an average, or a live tensor that is not stored.

    `base` always has the source's values. It is the source itself or, in another dtype or on another device, a
    copy. The library writes only to memory that it allocated, whatever the leaf is rebound to.
    """

    def __init__(self, paths: list[str], live: Any, source: Tensor, form: Form, *, protected: bool) -> None:
        self.paths = paths
        self.source = source
        self._live_form = form  # What the live tree last asked for. The user may have cast the leaf since.
        self._is_protected = protected
        self._protection: Protection | None = None
        self._rewritten_to: Hashable = None  # The memory in which its layer left the leaf.
        self.base = self._new_base(*form)
        self.leaf = leaves.like(live, self.base)
        self._protect()

    @property
    def is_copy(self) -> bool:
        return self.base is not self.source

    def state(self) -> State:
        place = memory.identity(self.values())
        if not self.base.numel() or place == memory.identity(self.base):
            return State.ON_BASE
        if not leaves.is_viewable(self.leaf):
            return State.BY_VALUE
        return State.REWRITTEN if place == self._rewritten_to else State.MOVED

    def values(self, leaf: Any = None) -> Tensor:
        """Those of the leaf, or of what has taken its place."""
        return plain(leaves.as_tensor(self.paths[0], self.leaf if leaf is None else leaf))

    def suits(self, paths: list[str], live: Any) -> bool:
        """Whether this link can go on standing for a live leaf with these paths."""
        is_same_kind = all(isinstance(live, kind) == isinstance(self.leaf, kind) for kind in (Tensor, nn.Parameter))
        return is_same_kind and paths == self.paths

    def follow(self, source: Tensor, form: Form) -> Change:
        """Show this source. The leaf keeps the form that its user gave it, unless the live tree asks for a new one."""
        if form != self._live_form:
            self._live_form = form
            self.show(source, *form)
            return Change.REMADE
        if is_same(source, self.source):
            return Change.NONE
        leaf = self.leaf
        dimensions = self.source.dim()
        self.show(source, self.base.dtype, self.base.device)
        return Change.REBOUND if self.leaf is leaf and source.dim() == dimensions else Change.REMADE

    def show(self, source: Tensor, dtype: torch.dtype, device: torch.device) -> None:
        """Stand on a new base. The leaf stays the same object if it can."""
        self.source = source
        self.base = self._new_base(dtype, device)
        self.return_to_base()

    @torch.inference_mode(False)
    def _new_base(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        return self.source.to(device, dtype)

    @torch.inference_mode(False)
    def return_to_base(self) -> None:
        """Drop whatever the leaf holds now."""
        self._rewritten_to = None
        self._unprotect()
        if _can_stand_on(self.leaf, self.base):
            self.leaf.data = self.base
        elif not leaves.is_viewable(self.leaf) and self.leaf.shape == self.base.shape:
            leaves.write(self.paths[0], self.leaf, self.base)
        elif self.state() is not State.ON_BASE:
            self.leaf = leaves.like(self.leaf, self.base)
        self._protect()

    def copy_from_source(self) -> None:
        if self.is_copy:
            with torch_private.inference_mode(True):
                self.base.copy_(self.source)

    def note_mode_change(self, leaf: Any) -> None:
        """The leaf's layer has switched mode, and now has this leaf."""
        self.leaf = leaf
        if self.state() is not State.ON_BASE:
            self._rewritten_to = memory.identity(self.values())
            self._note_rewrite()

    def _note_rewrite(self) -> None:
        raise NotImplementedError

    def _protect(self) -> None:
        if self._is_protected and can_protect(self.leaf):
            self._protection = Protection(self.leaf)

    def _unprotect(self) -> None:
        if self._protection:
            self._protection.end()
            self._protection = None


class StoredLink(Link):
    """Shows an average. What the user writes to the leaf is an edit of that average.

    It is protected only if a layer may merge into it, since such a write must not pass for an edit.
    """

    def __init__(self, slot: Slot, live: Any, *, protected: bool) -> None:
        self.slot = slot
        self._as_rewritten: Tensor | None = None  # What its layer left in the leaf, to tell later edits from that.
        super().__init__(slot.paths, live, slot.tensors[0], self.form_for(slot), protected=protected)

    @staticmethod
    def form_for(slot: Slot) -> Form:
        return slot.spec.dtype, slot.tensors[0].device

    @property
    def is_mirror(self) -> bool:
        """Whether the base is a copy that the pass of an update can keep current."""
        is_cast = self.is_copy and self.base.device == self.source.device
        return is_cast and self.slot.rule == "average" and leaves.is_viewable(self.leaf)

    def return_to_base(self) -> None:
        self._as_rewritten = None
        super().return_to_base()

    def _note_rewrite(self) -> None:
        self._as_rewritten = self.values().clone()

    def undo_move(self) -> bool:
        """If only a write has moved a protected leaf off its base, put it back there with all the views of it."""
        if not (self._protection and self._protection.move_back(self.leaf)):
            return False
        self.copy_from_source()
        return self.state() is State.ON_BASE

    def take_edits_of_copy(self) -> None:
        """Take into the average each element that was written in a base which is a copy."""
        with torch_private.inference_mode(True):
            mirrors.copy_edits([(self.source, self.base if leaves.is_viewable(self.leaf) else self.values())])

    def take_edits_since_rewrite(self) -> None:
        if self._as_rewritten is None:
            return
        with torch_private.inference_mode(True):
            values = self.values()
            self._take(values, where=values != self._as_rewritten)
            self._as_rewritten.copy_(values)
        self.copy_from_source()

    def take_moved(self, values: Tensor) -> None:
        """Take into the average each element of `values` that is more than a cast of what the leaf showed."""
        with torch_private.inference_mode(True):
            shown = self.source.to(self.base.dtype) if self._as_rewritten is None else self._as_rewritten
            self._take(values, where=~unchanged_by_casts(values, shown.to(values.device)))

    def _take(self, values: Tensor, where: Tensor) -> None:
        self.source.copy_(torch.where(where.to(self.source.device), values.to(self.source), self.source))

    @torch.inference_mode(False)
    def leave(self) -> None:
        """Stop showing the average. If anyone still holds the leaf, it moves to a copy."""
        if self.is_copy or not _can_stand_on(self.leaf, self.base) or self.state() is not State.ON_BASE:
            return
        held = weakref.ref(self.leaf)
        self.leaf = None
        if (leaf := held()) is not None:
            leaf.data = self.base.clone()


class Sharing(enum.Enum):
    """What the base of a shared leaf is."""

    LIVE = enum.auto()  # The live tensor itself, unless the view has another dtype or device.
    UNMERGED = enum.auto()  # A copy of its training values, because the live layer merges into its own tensor too.
    COMPILED = enum.auto()  # An unprotected copy, because torch can compile no protected tensor but a parameter.


class SharedLink(Link):
    """Shows a live tensor that is not stored. It is protected, and what the user writes to it is dropped."""

    def __init__(self, paths: list[str], live: Any, form: Form) -> None:
        self.sharing = Sharing.LIVE
        super().__init__(paths, live, plain(live), form, protected=True)

    @torch.inference_mode(False)
    def _new_base(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        return self.source.to(device, dtype, copy=self.sharing is not Sharing.LIVE)

    def _unprotect(self) -> None:
        # Views of the leaf that the user still holds must go on sparing the live memory.
        if self._protection:
            self._protection.end(only=self.leaf)
            self._protection = None

    def _note_rewrite(self) -> None:
        if self.sharing is not Sharing.UNMERGED:
            self.sharing = Sharing.UNMERGED
            self.base = self._new_base(self.base.dtype, self.base.device)

    @torch.inference_mode(False)
    def show_unmerged(self, values: Tensor) -> None:
        """Show these training values of a live tensor into which something is merged now."""
        self.sharing = Sharing.UNMERGED
        self.base = values.to(self.base, copy=True)
        self.return_to_base()

    def prepare_for_graph(self) -> None:
        if self._protection is None or isinstance(self.leaf, nn.Parameter) or self.state() is not State.ON_BASE:
            return
        self._is_protected = False
        if self.sharing is Sharing.LIVE:
            self.sharing = Sharing.COMPILED
            self.base = self._new_base(self.base.dtype, self.base.device)
        self.return_to_base()


def _can_stand_on(leaf: Any, tensor: Tensor) -> bool:
    return isinstance(leaf, Tensor) and memory.is_dense(leaf) and torch_private.can_set_data(plain(leaf), tensor)


def unlinked(leaf: Any, is_saved: bool) -> Any:
    """What a copy holds for an unstored leaf that has no link: an object of its own, so that a cast stays its own."""
    if not isinstance(leaf, Tensor):
        return leaves.read_only(leaf)
    if not is_saved:
        return leaf.detach().clone()
    if memory.is_dense(leaf):
        return leaves.like(leaf, plain(leaf))
    alias = leaf.detach()
    return nn.Parameter(alias, requires_grad=False) if isinstance(leaf, nn.Parameter) else alias


def is_same(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors show the same elements the same way."""
    return memory.identity(first) == memory.identity(second) or (first.shape == second.shape and not first.numel())
