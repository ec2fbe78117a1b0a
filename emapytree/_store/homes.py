"""Layers that were renumbered or wrapped are still the same layers, under other paths.

After an insertion into an `nn.Sequential`, "1.weight" is called "2.weight". Its average must go with it, and the new
layer at "1" must not inherit that average.
"""

import weakref
from typing import Any

from torch import nn

from .._tree.walk import Walk

# For each leaf of a layer that has moved, the path that it had. None for a new layer's leaf in a moved one's place.
Moves = dict[str, str | None]


class ModulePositions:
    """Where each module stood in a tree. It keeps none alive, and a copy or a pickle of it is empty."""

    def __init__(self, walk: Walk | None = None) -> None:
        modules = walk.modules if walk else []
        self._modules = {prefix: weakref.ref(module) for prefix, module in modules}

    def __reduce__(self) -> tuple[Any, ...]:
        return ModulePositions, ()

    def moves(self, walk: Walk) -> Moves:
        """How the leaves of this tree have moved since the positions were recorded. Unmoved ones are left out."""
        old_prefixes = self._moved_modules(dict(walk.modules))
        if not old_prefixes:
            return {}
        vacated = set(old_prefixes.values())
        moves: Moves = {}
        for path in walk.leaves:
            prefix = owner_prefix(path)
            if prefix in old_prefixes:
                moves[path] = old_prefixes[prefix] + path.removeprefix(prefix)
            elif prefix in vacated:
                moves[path] = None
        return moves

    def _moved_modules(self, now: dict[str, nn.Module]) -> dict[str, str]:
        """By the new prefix of each module that has left one place for another, its old prefix."""
        before = {}
        for prefix, reference in self._modules.items():
            if (module := reference()) is not None:
                before[prefix] = module
        left_from = {id(module): prefix for prefix, module in before.items() if now.get(prefix) is not module}

        old_prefixes = {}
        for prefix, module in now.items():
            is_new_here = before.get(prefix) is not module
            if is_new_here and id(module) in left_from:
                old_prefixes[prefix] = left_from[id(module)]
        return old_prefixes


def owner_prefix(path: str) -> str:
    """The prefix of the module that holds a leaf: "encoder.0." for "encoder.0.weight", and "" for "weight"."""
    return path[: path.rfind(".") + 1]
