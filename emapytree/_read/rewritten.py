"""The leaves of a built view that are written from their source at each refresh, and never read back."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from .._base import torch_private
from .._store.store import Store
from .._tree import leaves
from .._tree.walk import Walk
from . import export, modes


class Rewritten:
    """The weights that layers alter, shared statistics, and shared leaves that the view has cast or moved.

    Attributes:
        altered: The paths that are among them whatever their dtype and device.
        has_statistics: Whether a live forward may write a source. torch does not count BatchNorm's writes.
    """

    def __init__(self, live: Walk, store: Store) -> None:
        statistics = modes.statistics_among(store.shared, live)
        unviewable = {path for path in store.by_path if _has_foreign_byte_order(live.leaves[path])}
        self.altered = modes.self_altered_paths(live) | statistics | unviewable
        self.has_statistics = bool(statistics)
        self._versions: dict[str, int | None] = {}  # By path, that of the source when it was last copied.
        self._unaltered: Callable[[], dict[str, Tensor]] = dict  # Gives shared weights that live layers have altered.

    def __bool__(self) -> bool:
        return bool(self._versions)

    def follow(self, live: Walk, store: Store) -> None:
        has_altered_shared = not self.altered.isdisjoint(store.shared)
        self._unaltered = functools.partial(export.unaltered_values, live, store) if has_altered_shared else dict

    def set_paths(self, paths: Iterable[str]) -> None:
        self._versions = {path: self._versions.get(path) for path in paths}

    def write(self, own: Mapping[str, Any], shared: Mapping[str, Any], source_of: Callable[[str], Any]) -> None:
        """`own` has the view's leaves by path, and `shared` the live ones that have no average."""
        unaltered = self._unaltered()
        for path, version in self._versions.items():
            live: Any = shared.get(path)
            is_frozen_base = isinstance(live, nn.Parameter) and not live.requires_grad and path not in self.altered
            if is_frozen_base:  # That is too large to copy at each update.
                self._versions[path] = torch_private.version(live)
                if self._versions[path] == version:
                    continue
            leaves.write(path, own[path], unaltered.get(path, source_of(path)))


def _has_foreign_byte_order(leaf: Any) -> bool:
    """Whether this is a NumPy array that torch cannot view for that reason."""
    return not isinstance(leaf, Tensor) and not leaves.is_immutable(leaf) and not leaf.dtype.isnative
