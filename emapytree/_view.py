"""The averaged tree that users call, derived from the store and kept current."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from . import _arrays, _memory
from ._clone import clone
from ._guard import Guard
from ._store import Store
from ._tree import Walk


class View:
    """Mutable leaves alias the store, or are copies written after each update. Immutable ones are remade."""

    def __init__(self, store: Store, before_use: Callable[..., None] | None) -> None:
        self.tree: Any = None
        self._store, self._before_use = store, before_use
        self._live: Walk | None = None
        self._leaves: dict[str, Any] = {}
        self._kinds: dict[str, Hashable] = {}  # What each leaf was made from.
        self._modules: dict[str, nn.Module] = {}
        self._architecture: list[tuple[str, type]] = []
        self._sources: dict[str, Tensor] = {}
        self._guard: Guard | None = None
        self._aliases: list[Tensor] = []
        self._copies: dict[str, Any] = {}
        self._versions: list[int] = []
        self.has_snapshots = False

    @torch.inference_mode(False)
    def follow(self, live: Walk) -> None:
        """Match a new walk of the live tree. Leaves and modules that were handed out are changed in place."""
        if live is self._live:
            return
        slots, device = self._store.by_path(), self._store.slots[0].tensors[0].device
        leaves, kinds, sources, made = {}, {}, {}, {}
        for path, leaf in live.leaves.items():
            if path in slots:
                source, dtype = slots[path].tensors[0], slots[path].spec.dtype
                place = source.device
            elif _arrays.is_inspectable(leaf):
                source, dtype, place = leaf, leaf.dtype, self._store.device or leaf.device
            else:
                leaves[path] = leaf
                continue
            sources[path] = source
            kind = kinds[path] = _memory.identity(source), dtype, type(leaf)
            if kind in made:
                leaves[path] = made[kind]
            elif kind == self._kinds.get(path) and not _arrays.is_immutable(leaf):
                leaves[path] = made[kind] = self._leaves[path]
            else:
                leaves[path] = made[kind] = _arrays.like(leaf, source.detach().to(place, dtype))
        self._reuse(leaves)
        architecture = [(prefix, type(module)) for prefix, module in live.modules]
        changed = kinds != self._kinds or architecture != self._architecture

        def module_for(prefix: str, module: nn.Module) -> nn.Module:
            old = self._modules.get(prefix)
            if old is not None and not changed:
                return old
            new = clone(prefix, module, leaves, self._store.shared, device)
            if self._before_use and not isinstance(new, torch.jit.ScriptModule):
                new.register_forward_pre_hook(self._before_use)
                new.register_state_dict_pre_hook(self._before_use)
            if old is not None and type(old) is type(new):
                old.__dict__ = vars(new.train(old.training))
                return old
            return self._modules.setdefault(prefix, new) if old is None else new

        if self._live is None or any(leaves[path] is not self._leaves.get(path) for path in leaves) or changed:
            tree = live.rebuild(leaves, module_for)
            # Keep the containers too, unless a leaf outside the modules had to be replaced.
            if self._live is None or not _same_leaves(Walk(self.tree), Walk(tree)):
                self.tree = tree
        self._live, self._leaves, self._kinds, self._sources = live, leaves, kinds, sources
        self._architecture = architecture
        self.has_snapshots = any(map(_arrays.is_immutable, leaves.values()))
        self._link()
        self.refresh()

    def _reuse(self, leaves: dict[str, Any]) -> None:
        """Point the tensors already handed out at the new memory, and keep them in place of the new ones."""
        kept: dict[int, Any] = {}
        taken = {id(leaf) for leaf in leaves.values()}
        for path, new in leaves.items():
            old = self._leaves.get(path)
            if id(new) not in kept and id(old) not in taken and type(old) is type(new) in _arrays.PLAIN:
                if old is not None and torch._has_compatible_shallow_copy_type(old, new) and path in self._kinds:
                    old.data = new
                    kept[id(new)] = old
                    taken.add(id(old))
        leaves.update({path: kept[id(new)] for path, new in leaves.items() if id(new) in kept})

    def _link(self) -> None:
        """Find out which of the view's leaves alias the store. Its user may have cast or rebound any."""
        own = Walk(self.tree)
        self._aliases, self._copies = [], {}
        for path, source in self._sources.items():
            leaf = own.leaves.get(path)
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
            if not self._copies or self._versions == _versions(self._copies):
                return
            written = [p for p, a, b in zip(self._copies, self._versions, _versions(self._copies)) if a != b]
        else:
            before = self._leaves
            self._link()
            self._leaves = {**before, **self._copies}
            # A leaf that was only cast or moved holds nothing new, and has lost digits.
            written = [p for p, leaf in self._copies.items() if self._kinds[p][1] == _arrays.describe(p, leaf).dtype]  # type: ignore[index]
        with torch.inference_mode():
            for path in set(written) - self._store.shared:
                source = self._sources[path]
                values = _arrays.as_tensor(path, self._copies[path]).to(source.device)
                source.copy_(torch.where(values == source.to(values.dtype), source, values.to(source.dtype)))
        self.refresh()

    def refresh(self) -> None:
        for path, leaf in self._copies.items():
            _arrays.write(path, leaf, self._sources[path])
        self._versions = _versions(self._copies)
        # The fused kernels write behind autograd's back. It must still refuse a stale backward pass.
        torch.autograd.graph.increment_version(self._aliases)


def _versions(leaves: dict[str, Any]) -> list[int]:
    return [leaf._version if isinstance(leaf, Tensor) and not leaf.is_inference() else 0 for leaf in leaves.values()]


def _same_leaves(old: Walk, new: Walk) -> bool:
    return all(old.leaves.get(path) is leaf for path, leaf in new.leaves.items())
