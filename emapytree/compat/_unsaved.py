"""Float buffers that no checkpoint holds. Most are constants or caches, so they are copied and not averaged."""

from collections.abc import Collection

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ._tensors import Entry, entries, is_float


class Unsaved:
    """Copies each such buffer from the live model, unless `ema_model` has written its own.

    A cache comes with numbers that are no tensors, such as how much of it is filled, and overwriting the cache alone
    would make those wrong. So this class owns a copy of what each buffer last got. A buffer that differs from that
    copy has been written by `ema_model`.
    """

    def __init__(self, target: nn.Module | None = None) -> None:
        self._last: dict[str, Tensor] = {}
        if target is not None:
            self._last = {path: buffer.detach().clone() for path, buffer in _unsaved_buffers(target).items()}

    @property
    def paths(self) -> Collection[str]:
        """The paths of the buffers."""
        return self._last.keys()

    @torch.no_grad()
    def follow(self, path: str, own: Entry, live: Entry) -> None:
        """Bring one buffer of `ema_model` up to date with the live model's."""
        # A cache is often replaced, so the entries' own tensors may be stale.
        target = getattr(own.owner, own.key, None)
        source = getattr(live.owner, live.key, None)
        if target is None or source is None:
            return
        if target.shape != source.shape:
            return

        last = self._last.get(path, target)
        if last.is_meta or last.shape != target.shape:
            last = target  # Nothing is known of this buffer's past, so it counts as unwritten.
        # On another device than the CPU, this comparison would wait for that device.
        is_cheap_to_compare = last is not target and last.is_cpu and source.is_cpu
        if is_cheap_to_compare and torch.equal(last, source):
            return

        # The tolerance lets a cast to half precision pass. The answer stays a tensor, so nothing waits for a device.
        is_unwritten = target.isclose(last.to(target), rtol=1e-2, atol=1e-7, equal_nan=True).all()
        target.data.copy_(torch.where(is_unwritten, source.to(target), target))
        self._last[path] = source.detach().clone()


def _unsaved_buffers(module: nn.Module) -> dict[str, Tensor]:
    """The float buffers that the module's `state_dict()` leaves out, by path."""
    buffers = {}
    for path, entry in entries(module).items():
        if is_float(entry.tensor) and not isinstance(entry.tensor, nn.Parameter):
            buffers[path] = entry
    if not buffers:
        return {}
    saved = module.state_dict(keep_vars=True)
    unsaved = {path: entry.tensor for path, entry in buffers.items() if entry.name not in saved}
    return {path: buffer for path, buffer in unsaved.items() if not is_lazy(buffer)}
