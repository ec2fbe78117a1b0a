"""The averaged tree that users call, derived from the store and kept current."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from . import _arrays, _memory
from ._clone import clone
from ._guard import Guard
from ._store import Store
from ._tree import Walk


class _Kind(NamedTuple):
    """What a leaf of the view was made from. It can be kept for as long as this stays the same."""

    source: Hashable
    dtype: torch.dtype
    array_type: type


class View:
    """Mutable leaves alias the store, or are copies written after each update. Immutable ones are remade."""

    def __init__(self, store: Store, on_copy: Callable[[nn.Module], None] | None) -> None:
        self.tree: Any = None
        self.has_snapshots = False
        self._written = False
        self._store, self._on_copy = store, on_copy
        self._live: Walk | None = None
        self._leaves: dict[str, Any] = {}
        self._kinds: dict[str, _Kind] = {}
        self._sources: dict[str, Tensor] = {}
        self._modules: dict[str, nn.Module] = {}
        self._guard: Guard | None = None
        self._aliases: list[Tensor] = []
        self._copies: dict[str, Any] = {}
        self._versions: dict[str, int] = {}

    @torch.inference_mode(False)
    def follow(self, live: Walk) -> None:
        """Match a new walk of the live tree. Leaves and modules that were handed out are changed in place."""
        if live is self._live:
            return
        leaves, kinds = self._make_leaves(live)
        if kinds != self._kinds or self._live is None or _architecture(live) != _architecture(self._live):
            tree = live.rebuild(leaves, lambda prefix, module: self._copy_module(prefix, module, leaves))
        else:
            tree = live.rebuild(leaves, lambda prefix, _: self._modules[prefix])
        # Keep the containers too, unless one of their leaves had to be replaced.
        before = Walk(self.tree).leaves
        if any(before.get(path) is not leaf for path, leaf in Walk(tree).leaves.items()):
            self.tree = tree
        self._live, self._leaves, self._kinds = live, leaves, kinds
        self._link()
        self.refresh()
        self.has_snapshots, self._written = any(map(_arrays.is_immutable, leaves.values())), False

    def snapshots_are_current(self) -> bool:
        """False once the store has been written, or a snapshot has been donated to a jitted function."""
        return not self._written and not any(_arrays.is_jax(x) and x.is_deleted() for x in self._leaves.values())

    def _make_leaves(self, live: Walk) -> tuple[dict[str, Any], dict[str, _Kind]]:
        slots, leaves, kinds = self._store.by_path(), dict(live.leaves), {}
        made: dict[_Kind, Any] = {}
        reused: set[int] = set()
        for path, leaf in live.leaves.items():
            if path in slots:
                source, dtype, device = slots[path].tensors[0], slots[path].spec.dtype, slots[path].tensors[0].device
            elif _arrays.is_inspectable(leaf):
                source, dtype, device = leaf, leaf.dtype, self._store.device or leaf.device
            else:
                continue
            self._sources[path] = source
            kind = kinds[path] = _Kind(_memory.identity(source), dtype, type(leaf))
            if kind not in made:
                new = old = self._leaves[path] if path in self._kinds else None
                if kind != self._kinds.get(path) or _arrays.is_immutable(leaf) or id(old) in reused:
                    new = _arrays.like(leaf, source.detach().to(device, dtype))
                    if isinstance(old, Tensor) and id(old) not in reused and _can_become(old, new):
                        old.data, new = new, old
                made[kind] = new
                reused.add(id(new))
            leaves[path] = made[kind]
        return leaves, kinds

    def _copy_module(self, prefix: str, module: nn.Module, leaves: dict[str, Any]) -> nn.Module:
        new = clone(prefix, module, leaves, self._store.shared, self._store.slots[0].tensors[0].device)
        if self._on_copy:
            self._on_copy(new)
        old = self._modules.get(prefix)
        if old is not None and type(old) is type(new):
            old.__dict__, new = vars(new.train(old.training)), old
        self._modules[prefix] = new
        return new

    def _link(self) -> None:
        """Find out which of the view's leaves alias the store. Its user may have cast or rebound any."""
        own = Walk(self.tree)
        self._aliases, self._copies = [], {}
        for path in self._kinds:
            leaf, source = own.leaves.get(path), self._sources[path]
            if leaf is None or _arrays.describe(path, leaf).shape != source.shape:
                raise ValueError(
                    f"{path!r} was removed from ema.ema_pytree or reshaped there. Put it back, and make such "
                    f"changes to a copy.deepcopy of ema.ema_pytree."
                )
            if _arrays.is_immutable(leaf) or not source.numel():
                continue
            tensor = _arrays.as_tensor(path, leaf)
            if _memory.identity(tensor) != _memory.identity(source):
                self._copies[path] = leaf
            elif path not in self._store.shared:
                self._aliases.append(tensor)
        self._guard = Guard([own]) if own.watchable else None

    def absorb(self) -> None:
        """Take into the store what was written to copied leaves, as an alias would have passed it on."""
        if self._guard is not None and self._guard.holds():
            if not self._copies or (now := self._current_versions()) == self._versions:
                return
            written = [path for path, version in now.items() if version != self._versions.get(path)]
        else:
            self._link()
            # A leaf that was only cast holds nothing new, and may have lost digits.
            written = [p for p, x in self._copies.items() if _arrays.describe(p, x).dtype == self._kinds[p].dtype]
        with torch.inference_mode():
            for path in set(written) - self._store.shared:
                source = self._sources[path]
                values = _arrays.as_tensor(path, self._copies[path]).to(source.device)
                source.copy_(torch.where(values == source.to(values.dtype), source, values.to(source.dtype)))
        self.refresh()

    def refresh(self) -> None:
        self._written = True
        for path, leaf in self._copies.items():
            _arrays.write(path, leaf, self._sources[path])
        self._versions = self._current_versions()
        # The fused kernels write behind autograd's back. It must still refuse a stale backward pass.
        torch.autograd.graph.increment_version(self._aliases)

    def _current_versions(self) -> dict[str, int]:
        return {p: x._version for p, x in self._copies.items() if isinstance(x, Tensor) and not x.is_inference()}


def _architecture(walk: Walk) -> list[tuple[str, type]]:
    return [(prefix, type(module)) for prefix, module in walk.modules]


def _can_become(old: Tensor, new: Any) -> bool:
    return type(old) is type(new) in _arrays.PLAIN and torch._has_compatible_shallow_copy_type(old, new)
