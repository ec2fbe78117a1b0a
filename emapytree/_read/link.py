"""One leaf of the view, and the memory that it stands on."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from .._base import memory, torch_private
from .._base.memory import plain
from .._kernels import mirrors
from .._store.store import Slot
from .._tree import leaves
from .protection import Protection, can_protect

_HALVES = (torch.bfloat16, torch.float16)
_NARROW = (*_HALVES, torch.float32, torch.float8_e4m3fn, torch.float8_e5m2)
_ROUND_TRIPS = (*((dtype,) for dtype in _NARROW), _HALVES, _HALVES[::-1])


class Link:
    """A mutable leaf of the view, which shows a `source`: an average, or a live tensor that is not stored.

    `base` always has the source's values. It is the source itself or, in another dtype or on another device, a
    copy. The leaf stands on `base` unless a write has moved it off: a protected leaf's first, or a rebinding.
    The library writes only to memory that it allocated, whatever the leaf is rebound to.
    """

    def __init__(self, paths: list[str], live: Any, slot: Slot | None, device: torch.device, protected: bool) -> None:
        self.paths, self.slot, self._protected = paths, slot, protected
        self.source = slot.tensors[0] if slot else plain(live)
        self.dtype, self.device = slot.spec.dtype if slot else live.dtype, device
        self.live_form = self.dtype, device  # What the live tree last asked for. The user may have cast the leaf since.
        self.taken_over = False  # Whether the view's own forward has put another tensor in a buffer's place.
        self.follows_mode = False  # Whether its layer has rewritten it on a change of mode.
        self.is_apart = False  # Whether it shows a copy of a live tensor, for a compiled graph's sake.
        self.after_mode_change: Tensor | None = None  # What that left in a stored leaf, to tell later edits from it.
        self._place: Any = None  # Where it left it.
        self._protection: Protection | None = None
        self.base = self._new_base()
        self.leaf = leaves.like(live, self.base)
        self._protect()

    @property
    def is_copy(self) -> bool:
        return self.base is not self.source

    @property
    def is_mirror(self) -> bool:
        """Whether the pass of an update can keep this copy current."""
        averaged = self.slot is not None and self.slot.rule == "average"
        return averaged and self.is_copy and self.device == self.source.device and leaves.is_viewable(self.leaf)

    def suits(self, live: Any) -> bool:
        return all(isinstance(live, kind) == isinstance(self.leaf, kind) for kind in (Tensor, nn.Parameter))

    @torch.inference_mode(False)
    def _new_base(self) -> Tensor:
        # The live layer merges into its own tensor too, so the view cannot stand on that.
        return self.source.to(self.device, self.dtype, copy=(self.follows_mode or self.is_apart) and self.slot is None)

    def _unprotect(self) -> None:
        """Views of a shared leaf that the user still holds must go on sparing the live memory."""
        if self._protection:
            self._protection.end(None if self.slot else self.leaf)

    def _protect(self) -> None:
        self._unprotect()
        self._protection = Protection(self.leaf) if self._protected and can_protect(self.leaf) else None

    def values(self, leaf: Any = None) -> Tensor:
        return plain(leaves.as_tensor(self.paths[0], self.leaf if leaf is None else leaf))

    def is_on_base(self) -> bool:
        return not self.base.numel() or memory.identity(self.values()) == memory.identity(self.base)

    def is_where_it_was(self) -> bool:
        return self.is_on_base() or not leaves.is_viewable(self.leaf) or memory.identity(self.values()) == self._place

    def show(self, source: Tensor, dtype: torch.dtype, device: torch.device) -> None:
        """Stand on a new base. The leaf stays the same object if it can."""
        self.source, self.dtype, self.device = source, dtype, device
        self.base = self._new_base()
        self.return_to_base()

    @torch.inference_mode(False)
    def return_to_base(self) -> None:
        self.after_mode_change = self._place = None
        self._unprotect()
        if _can_stand_on(self.leaf, self.base):
            self.leaf.data = self.base
        elif leaves.is_viewable(self.leaf) and self.is_on_base():
            pass
        elif not leaves.is_viewable(self.leaf) and self.leaf.shape == self.base.shape:
            leaves.write(self.paths[0], self.leaf, self.base)
        else:
            self.leaf = leaves.like(self.leaf, self.base)
        self._protect()

    def undo_move(self) -> bool:
        """If only a write has moved a stored leaf off its base, put it back there with all the views of it."""
        if not (self.slot and self._protection and not self.follows_mode and self._protection.move_back(self.leaf)):
            return False
        self.copy_from_source()
        return self.is_on_base()

    def copy_from_source(self) -> None:
        if self.is_copy:
            with torch_private.inference_mode(True):
                self.base.copy_(self.source)

    def copy_edits_to_source(self, values: Tensor, rebound: bool = False) -> None:
        """Take into the average each element of `values` that is not what the view was showing."""
        with torch_private.inference_mode(True):
            if rebound:
                values = values.to(self.source.device)
                self.source.copy_(torch.where(self.unchanged(values), self.source, values.to(self.source.dtype)))
            else:
                mirrors.copy_edits([(self.source, values)])

    def note_mode_change(self, leaf: Any) -> None:
        """The layer has switched mode, and now has this leaf. What it wrote is no edit."""
        self.leaf = leaf
        if not self.is_on_base():
            if not self.follows_mode and self.slot is None:
                self.keep_apart(self.source, move_leaf=False)
            self.follows_mode, self._place = True, memory.identity(self.values())
            self.after_mode_change = self.values().clone() if self.slot else None

    @torch.inference_mode(False)
    def keep_apart(self, values: Tensor, move_leaf: bool = True) -> None:
        """Give a shared leaf a base of its own, with these values."""
        self.follows_mode, self.base = True, values.to(self.device, self.dtype, copy=True)
        if move_leaf:
            self.return_to_base()

    def prepare_for_graph(self) -> bool:
        """torch can compile a protected tensor only if it is a parameter. True if the leaf has moved to a copy."""
        if self.slot or self.taken_over or not self._protection or isinstance(self.leaf, nn.Parameter):
            return False
        self._protection.end()
        self._protection, self._protected, self.is_apart = None, False, True
        if self.is_on_base():
            self.show(self.source, self.dtype, self.device)
        return True

    def copy_edits_after_mode_change(self) -> None:
        values, before = self.values(), self.after_mode_change
        if before is None:
            return
        with torch_private.inference_mode(True):
            edited = (values != before).to(self.source.device)
            self.source.copy_(torch.where(edited, values.to(self.source), self.source))
            before.copy_(values)
        self.copy_from_source()

    def unchanged(self, values: Tensor) -> Tensor:
        """Where `values` is only a cast of what was shown. A cast there and back cannot be seen as it happens."""
        shown = self.source.to(self.dtype) if self.slot else self.base
        shown = shown if self.after_mode_change is None else self.after_mode_change
        return unchanged_by_casts(values, shown.to(values.device))

    @torch.inference_mode(False)
    def leave(self) -> None:
        """Stop showing the average. If anyone still holds the leaf, it moves to a copy."""
        if self.slot and not self.is_copy and _can_stand_on(self.leaf, self.base) and self.is_on_base():
            held, self.leaf = weakref.ref(self.leaf), None
            if (leaf := held()) is not None:
                leaf.data = self.base.clone()


def _can_stand_on(leaf: Any, tensor: Tensor) -> bool:
    return isinstance(leaf, Tensor) and memory.is_dense(leaf) and torch_private.can_set_data(plain(leaf), tensor)


def unchanged_by_casts(values: Tensor, before: Tensor) -> Tensor:
    """A mask of the elements that casts alone explain, by the one chain of casts that explains most of them."""
    best = values == before.to(values.dtype)
    for dtypes in _ROUND_TRIPS if values.is_floating_point() else ():
        if best.all():
            break
        cast = before
        for dtype in dtypes:
            cast = cast.to(dtype)
        same = values == cast.to(values.dtype)
        best = same if same.sum() > max(int(best.sum()), values.numel() // 2) else best
    return best


def unlinked(leaf: Any, is_saved: bool) -> Any:
    """What the view holds for an unstored leaf that cannot be protected: its own object, so a cast stays its own."""
    if not isinstance(leaf, Tensor):
        return leaves.read_only(leaf)
    if not is_saved:
        return leaf.detach().clone()
    if memory.is_dense(leaf):
        return leaves.like(leaf, plain(leaf))
    alias = leaf.detach()
    return nn.Parameter(alias, requires_grad=False) if isinstance(leaf, nn.Parameter) else alias
