"""Layers that were renumbered or wrapped are still the same layers, under other paths."""

import weakref
from typing import Any

from .._tree.walk import Walk


class Homes:
    """Where each module stood in a tree. It keeps none alive, and a copy or a pickle of it is empty."""

    def __init__(self, walk: Walk | None = None) -> None:
        self._modules = {prefix: weakref.ref(module) for prefix, module in walk.modules} if walk else {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Homes, ()

    def earlier_paths(self, walk: Walk) -> dict[str, str | None]:
        """For each leaf that a move concerns, its path then, or None if a new layer took over a moved one's place."""
        then = {prefix: module for prefix, held in self._modules.items() if (module := held()) is not None}
        now = dict(walk.modules)
        left = {id(module): prefix for prefix, module in then.items() if now.get(prefix) is not module}
        moved = {prefix: left[id(m)] for prefix, m in now.items() if id(m) in left and then.get(prefix) is not m}
        vacated = set(moved.values())
        found: dict[str, str | None] = {}
        for path in walk.leaves if moved else ():
            prefix = path[: path.rfind(".") + 1]
            if prefix in moved:
                found[path] = moved[prefix] + path[len(prefix) :]
            elif prefix in vacated:
                found[path] = None
        return found
