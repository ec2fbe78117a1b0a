"""`Ending`: what a run has left in the model, and the raw weights that the average has displaced there."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._average import BROKEN_TREE
from .._base import memory
from .._base.interrupts import despite_interrupts
from .._ema import EMAPytree
from .._read import modes
from .._tree import leaves, sharding
from ._state import is_swapped, live_leaves, writing

# For each dtype that a tensor has or may be cast to, its checksum in that dtype. Its own dtype comes first.
Mark = dict[torch.dtype, tuple[int, ...]]
_CASTS = (torch.float32, torch.bfloat16, torch.float16)


class Ending:
    """Owns the only copy of the raw weights, on the host, for as long as the model holds the shipped averages.

    The model is an ordinary one meanwhile, so checksums tell whether it still has what was left in it. Its parameters
    decide that. Buffers do not, since a forward moves them and DDP overwrites them. The callbacks of a run share one
    ending, whose fields are plain data.

    Args:
        averages: All those of the run.
        shipped: Those that `settle` puts into the model.
    """

    def __init__(self, averages: Sequence[EMAPytree], shipped: Sequence[EMAPytree]) -> None:
        self.averages = list(averages)
        self.shipped = list(shipped)
        self.raw: list[dict[str, Tensor]] = [{} for _ in shipped]  # For each shipped average, this rank's part.
        self.left: list[dict[str, Mark]] = []  # For each average, the marks of the leaves as they were left.
        self.written: list[dict[str, Mark]] = []  # For each shipped average, its own marks when it was put in.
        self.is_settled = False  # False while the model has its raw weights back.
        self.is_over = False  # Whether another run has begun.

    @torch.inference_mode(False)
    def settle(self) -> None:
        """Take the raw weights out of the model, and put the shipped averages in."""
        for ema, raw in zip(self.shipped, self.raw):
            with writing(ema.pytree) as found:
                for path in _stored(ema).keys() & found.keys():
                    now = _values(found[path])
                    # The model may have been cast meanwhile, and then the earlier copy has more digits.
                    if path not in raw or not torch.equal(raw[path].to(now.dtype), now.cpu()):
                        raw[path] = now.to("cpu", copy=True)
        despite_interrupts(self._put_in)

    def _put_in(self) -> None:
        for ema in self.shipped:
            _write(ema, _stored(ema))
        self._mark()
        self.is_settled = True

    def _mark(self) -> None:
        self.left = [_marks_of_model(ema) for ema in self.averages]
        self.written = [_marks_of_average(ema) for ema in self.shipped]

    def holds(self, ema: EMAPytree | None) -> bool:
        """Whether this average was put into the model, and has not been taken out."""
        return self.is_settled and any(ema is shipped for shipped in self.shipped)

    def is_intact(self, ask_ranks: bool = True) -> bool:
        """Whether the model still has what was left in it. A move or a cast is no change. Shards agree by a vote."""
        if not self.is_settled:
            return True
        is_changed = any(_has_other_weights(ema, left) for ema, left in zip(self.averages, self.left))
        layouts = [slot.spec.sharding for ema in self.averages for slot in ema._store.slots]
        return not sharding.any_rank(is_changed, sharding.process_groups(layouts) if ask_ranks else [])

    @torch.inference_mode(False)
    def catch_up(self) -> None:
        """Make an intact model and its average agree again, after `update_bn` on either, for example."""
        if not self.is_settled or self._is_in_swap():
            return
        is_stale = False
        for ema, raw, written in zip(self.shipped, self.raw, self.written):
            left = next(marks for each, marks in zip(self.averages, self.left) if each is ema)
            is_stale |= _take_in_buffers(ema, raw, left) or _marks_of_average(ema) != written
        if is_stale:
            despite_interrupts(self._put_in)

    def take_back(self) -> None:
        """Give an intact model its raw weights."""
        self.catch_up()
        if self.is_settled:
            despite_interrupts(self._write_raw)

    def _write_raw(self) -> None:
        for ema, raw in zip(self.shipped, self.raw):
            _write(ema, raw)
        self.is_settled = False

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        """Inside, the model has its raw weights, unless the user has put others there. Changes to them last."""
        if not self.is_settled or self._is_in_swap() or not self.is_intact():
            yield
            return
        try:
            self.take_back()
            yield
        finally:
            if not self.is_over and not self.is_settled:
                self.settle()

    def _is_in_swap(self) -> bool:
        return any(is_swapped(ema, by_any=True) for ema in self.averages)


def model_equals(ema: EMAPytree) -> bool:
    """Whether the model's parameters are this average. Shards agree by a vote."""
    live = live_leaves(ema)
    altered = _altered_by_layers(ema)
    differs = False
    for path, average in _stored(ema).items():
        if path not in live:
            differs = True
        elif isinstance(live[path], nn.Parameter) and path not in altered:
            now = _values(live[path])
            differs |= _checksum(now) != _checksum(average.to(now.dtype))
    return not sharding.any_rank(differs, sharding.process_groups(slot.spec.sharding for slot in ema._store.slots))


def _stored(ema: EMAPytree) -> dict[str, Tensor]:
    ema._take_in()
    return {slot.paths[0]: slot.tensors[0] for slot in ema._store.slots}


def _values(leaf: Any) -> Tensor:
    return memory.plain(sharding.local(leaf))


def _write(ema: EMAPytree, values: Mapping[str, Tensor]) -> None:
    with writing(ema.pytree) as found:
        for path, value in values.items():
            slot = ema._store.by_path.get(path)
            fits = slot and path in found and (slot.rule == "copy" or _values(found[path]).shape == value.shape)
            if fits:
                leaves.assign(path, found[path], value)


def _take_in_buffers(ema: EMAPytree, raw: dict[str, Tensor], left: Mapping[str, Mark]) -> bool:
    """Give the average the buffers that were changed in the model. Raw ones that equalled them follow too."""
    live = live_leaves(ema)
    writes = []
    for path, mark in left.items():
        slot, now = ema._store.by_path[path], _values(live[path])
        if not isinstance(live[path], nn.Parameter) and not has_mark(now, mark) and slot.takes_shape(now.shape):
            writes.append((slot, 0, now))
            if has_mark(raw[path], mark):
                raw[path] = now.to("cpu", copy=True)
    if writes:
        ema._overwrite(ema._store, writes, ema._counts())
    return bool(writes)


# Telling whether the weights have changed.


def _has_other_weights(ema: EMAPytree, left: Mapping[str, Mark]) -> bool:
    try:
        live = live_leaves(ema)
        beneath_swaps = live_leaves(ema, raw=True)
    except BROKEN_TREE:
        return True
    adapters = modes.merged_by_hand(modes.mergeable(ema._walk(ema.pytree)))
    if not left.keys() <= live.keys() or any(getattr(layer, "merged", False) for layer in adapters.values()):
        return True
    parameters = [path for path in left if isinstance(live[path], nn.Parameter)]
    return not all(has_mark(_values(beneath_swaps[path]), left[path]) for path in parameters)


def _altered_by_layers(ema: EMAPytree) -> set[str]:
    """The frozen weights into which a layer merges its adapter on a change of mode."""
    walk = ema._walk(ema.pytree)
    return {path for path in modes.self_altered_paths(walk) if not walk.leaves[path].requires_grad}


def _marks_of_model(ema: EMAPytree) -> dict[str, Mark]:
    live = live_leaves(ema)
    paths = (_stored(ema).keys() & live.keys()) - _altered_by_layers(ema)
    return {path: mark_of(_values(live[path]), _CASTS) for path in paths}


def _marks_of_average(ema: EMAPytree) -> dict[str, Mark]:
    return {path: mark_of(average) for path, average in _stored(ema).items()}


def mark_of(tensor: Tensor, casts: Sequence[torch.dtype] = ()) -> Mark:
    """A few numbers by which `has_mark` knows a tensor's values again.

    Args:
        tensor: A plain tensor.
        casts: Narrower dtypes in which it is to be known too.
    """
    is_castable = tensor.is_floating_point() and tensor.element_size() > 1
    dtypes = dict.fromkeys([tensor.dtype, *(casts if is_castable else ())])
    return {dtype: _checksum(tensor.to(dtype)) for dtype in dtypes}


def has_mark(tensor: Tensor, mark: Mark) -> bool:
    """Whether a tensor has the values of which a mark was made, perhaps in a wider dtype.

    Args:
        tensor: A plain tensor.
        mark: What `mark_of` returned.
    """
    dtype = tensor.dtype if tensor.dtype in mark else next(iter(mark))
    return _checksum(tensor.to(dtype)) == mark[dtype]


def _checksum(tensor: Tensor) -> tuple[int, ...]:
    return (*tensor.shape, int(memory.checksum(tensor)))
