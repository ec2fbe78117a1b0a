"""Float buffers that no checkpoint holds. Most are constants or caches, so they are not averaged."""

from collections.abc import Collection

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ._tensors import Entry, entries, is_float


class Unsaved:
    """Copies each such buffer from the live model, unless `ema_model` has written its own.

    A cache comes with numbers that are no tensors, such as how much of it is filled. Overwriting it would belie them.
    """

    def __init__(self, target: nn.Module | None = None) -> None:
        own = {} if target is None else entries(target)
        own = {p: e for p, e in own.items() if is_float(e.tensor) and not isinstance(e.tensor, nn.Parameter)}
        saved = target.state_dict(keep_vars=True) if target is not None and own else {}
        unsaved = ((path, e.tensor) for path, e in own.items() if e.name not in saved and not is_lazy(e.tensor))
        self._last = {path: leaf.detach().clone() for path, leaf in unsaved}  # What each holds, unless it was written.

    @property
    def paths(self) -> Collection[str]:
        return self._last.keys()

    @torch.no_grad()
    def follow(self, path: str, own: Entry, live: Entry) -> None:
        target, source = getattr(own.owner, own.key, None), getattr(live.owner, live.key, None)
        if target is None or source is None or target.shape != source.shape:
            return
        last: Tensor = self._last.get(path, target)
        if last.is_meta or last.shape != target.shape:
            last = target
        elif last is not target and last.is_cpu and source.is_cpu and torch.equal(last, source):
            return
        # The tolerance lets a cast to half precision pass. Nothing here waits for a device.
        is_unwritten = target.isclose(last.to(target), rtol=1e-2, atol=1e-7, equal_nan=True).all()
        target.data.copy_(torch.where(is_unwritten, source.to(target), target))
        self._last[path] = source.detach().clone()
