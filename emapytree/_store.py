"""The accumulators: one per distinct leaf, matched to the live tree by path."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from . import _arrays, _errors, _memory, _rules
from ._arrays import Spec, category
from ._errors import name
from ._tree import Walk

DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
REBUILD = "If the model was changed on purpose, build a new EMAPytree."


@dataclass(eq=False)
class Slot:
    paths: list[str]  # Sorted, so that a tied tensor's first name does not depend on the tree's order.
    rule: str
    spec: Spec  # Of the live leaf, when last seen.
    tensors: list[Tensor]  # One for each average that is kept of the leaf.


def group(paths: Iterable[str], key: Callable[[str], Hashable]) -> list[list[str]]:
    groups: dict[Hashable, list[str]] = {}
    for path in paths:
        groups.setdefault(key(path), []).append(path)
    return [sorted(tied) for tied in groups.values()]


class Store:
    """A store that the library allocates. It follows the live leaves' dtypes, devices and layouts."""

    def __init__(self, *, rules: Any, trainable_only: bool, dtype: Any, device: Any, copies: int = 1) -> None:
        if dtype is not None and dtype not in DTYPES:
            raise ValueError(f"dtype must be one of {', '.join(map(str, DTYPES))}, but is {dtype!r}.")
        try:
            self.device = None if device is None else torch.empty(0, device=device).device
        except (RuntimeError, TypeError, AssertionError) as error:
            raise ValueError(f"device={device!r} cannot be used: {error}") from error
        if self.device is not None and self.device.type == "meta":
            raise ValueError("device='meta' cannot hold an average. Choose a real device.")
        self.rules = _rules.checked(rules)
        self.trainable_only = _errors.flag("trainable_only", trainable_only)
        self.dtype: torch.dtype | None = dtype
        self.copies = copies
        self.slots: list[Slot] = []
        self.shared: set[str] = set()
        self.frozen: set[str] = set()  # The shared paths that `trainable_only` chose.

    def by_path(self) -> dict[str, Slot]:
        return {path: slot for slot in self.slots for path in slot.paths}

    @torch.inference_mode(False)
    def add(self, walk: Walk) -> None:
        """Start an average of each leaf that has none."""
        if not walk.leaves:
            raise ValueError(
                f"The tree, a {type(walk.tree).__name__}, holds no arrays. Pass a module or a container of "
                f"tensors. Python numbers are not averaged: wrap them in torch.tensor()."
            )
        _rules.check_all_match(self.rules, walk.leaves)
        known = self.shared.union(self.by_path())
        slots, shared, frozen = [], [], []
        new = [path for path in walk.leaves if path not in known]
        for paths in group(new, lambda path: _arrays.identity(walk.leaves[path])):
            path, leaf = paths[0], walk.leaves[paths[0]]
            rule = _rules.choose(self.rules, paths)
            if not rule and self.trainable_only and isinstance(leaf, nn.Parameter) and not leaf.requires_grad:
                rule = "share"
                frozen += paths
            if rule == "share":
                shared += paths
                continue
            spec = _arrays.describe(path, leaf)
            exact = category(spec.dtype) == "integer"
            if exact and rule == "average":
                raise ValueError(
                    f"{name(path)} has dtype {spec.dtype}, which cannot be averaged. Put a 'copy' rule for "
                    f"it first in rules."
                )
            slots.append(Slot(paths, rule or ("copy" if exact else "average"), spec, []))
        if not self.slots and not slots:
            raise ValueError("Every leaf is shared, so nothing is averaged. Check rules and trainable_only.")
        self._fill(slots, walk)
        self.slots += slots
        self.shared.update(shared)
        self.frozen.update(frozen)

    def _fill(self, slots: list[Slot], walk: Walk) -> None:
        sources = [
            (slot, _arrays.as_tensor(slot.paths[0], walk.leaves[slot.paths[0]]).detach())
            for slot in slots
            for _ in range(self.copies if slot.rule == "average" else 1)
        ]
        requests = [(t, self._storage_dtype(slot.rule, t.dtype), self.device or t.device) for slot, t in sources]
        for (slot, live), tensor in zip(sources, _memory.allocate(requests)):
            slot.tensors.append(tensor.copy_(live))

    def _storage_dtype(self, rule: str, live: torch.dtype, held: torch.dtype | None = None) -> torch.dtype:
        if rule != "average":
            return live
        wide = {self.dtype} if self.dtype else {live, held}
        if live.is_complex:
            return torch.complex128 if wide & {torch.float64, torch.complex128} else torch.complex64
        return self.dtype or (torch.float64 if torch.float64 in wide else torch.float32)

    def check(self, walk: Walk, what: str = "The tree") -> dict[str, Spec]:
        """The specs of a tree's stored leaves, or an error if they do not match the averages."""
        slots = self.by_path()
        if mismatch := _errors.difference(walk.leaves, self.shared.union(slots)):
            raise ValueError(f"{what} does not match the average: it {mismatch}. {REBUILD}")
        specs = {}
        for path, slot in slots.items():
            new = specs[path] = _arrays.describe(path, walk.leaves[path])
            old = slot.spec
            if new.sharding != old.sharding:
                raise ValueError(
                    f"{name(path)} is sharded differently from its average. Build the EMAPytree after "
                    f"sharding, and move an average between layouts with torch.distributed.checkpoint."
                )
            if new.shape != old.shape:
                raise ValueError(
                    f"{name(path)} has shape {tuple(new.shape)}, but its average has {tuple(old.shape)}. {REBUILD}"
                )
            if category(new.dtype) != category(old.dtype):
                raise TypeError(f"{name(path)} has dtype {new.dtype}, but it had {old.dtype}. {REBUILD}")
        return specs

    @torch.inference_mode(False)
    def follow(self, walk: Walk) -> list[Walk]:
        """Check the live tree and adapt to it. Returns the walks of any other trees that must be watched."""
        specs = self.check(walk)
        for slot in [slot for slot in self.slots if len(slot.paths) > 1]:
            slot.paths, *untied = group(slot.paths, lambda path: _arrays.identity(walk.leaves[path]))
            self.slots += [replace(slot, paths=p, tensors=[t.clone() for t in slot.tensors]) for p in untied]
        for slot in self.slots:
            spec, held, live = specs[slot.paths[0]], slot.tensors[0], walk.leaves[slot.paths[0]]
            device = spec.device if self.device is None and spec.device != slot.spec.device else held.device
            dtype = self._storage_dtype(slot.rule, spec.dtype, held.dtype)
            # The fused kernels need both sides laid out alike, after a switch to channels_last too.
            relay = type(live) in _arrays.PLAIN and live.stride() != held.stride() and _memory.dense_alike([live])
            aliased = type(live) in _arrays.PLAIN and held.numel() and live.data_ptr() == held.data_ptr()
            if aliased:
                _errors.warn(
                    f"{name(slot.paths[0])} was made to share memory with its average, so training wrote to both. "
                    f"They are apart again. To put the average into the model, use copy_to() or swapped()."
                )
            if aliased or relay or device != held.device or dtype != held.dtype:
                layout = live if relay else held
                slot.tensors = [
                    torch.empty_strided(spec.shape, layout.stride(), dtype=dtype, device=device).copy_(tensor)
                    for tensor in slot.tensors
                ]
            slot.spec = spec
        return []

    def refresh(self) -> None:
        """Make `Slot.tensors` current without looking at the live tree. They always are, in this class."""

    @torch.inference_mode(False)
    def move(self, device: torch.device) -> None:
        if self.device is None:
            for slot in self.slots:
                slot.tensors = [tensor.to(device) for tensor in slot.tensors]
