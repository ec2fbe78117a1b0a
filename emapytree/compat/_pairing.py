"""Which tensors of the live model and of `ema_model` the core is given, and under which rules.

ema-pytorch's arguments name tensors, may name what a model lacks, and let an ignored tensor be anything. The core goes
by path and is strict. These functions translate from the one to the other, and change neither module.
"""

import glob
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .._base import torch_private
from ._tensors import entries, is_float, modules


class Rules(NamedTuple):
    """ema-pytorch's three sets of names. A name that the model lacks is allowed."""

    copied: Collection[str] = ()
    ignored: Collection[str] = ()
    ignored_prefixes: Collection[str] = ()

    def rule_of(self, name: str) -> str | None:
        """The core's rule for the tensor of this name, or None to leave the choice to the core."""
        if name in self.ignored or name.startswith(tuple(self.ignored_prefixes)):
            return "keep"
        if name in self.copied:
            return "copy"
        return None


class Holder:
    """Marks a module that holds an average. Inside the model that it follows, it is no part of that model."""


def is_dense(leaf: Tensor) -> bool:
    """Whether it has memory of the ordinary kind, which a lazy or a sparse tensor does not."""
    return not is_lazy(leaf) and leaf.layout == torch.strided


def names_only_in(live: nn.Module, target: nn.Module) -> frozenset[str]:
    """The names of what a teacher was built without, such as BYOL's predictor. The original passes over those."""
    live_entries = entries(live)
    target_entries = entries(target)
    followed = {id(entry.tensor) for path, entry in live_entries.items() if path in target_entries}
    names = set()
    for entry in live_entries.values():
        is_saved = entry.key not in torch_private.non_persistent_names(entry.owner)
        if is_saved and id(entry.tensor) not in followed:
            names.add(entry.name)
    return frozenset(names)


def paths_to_leave_out(live: nn.Module, target: nn.Module, rules: Rules) -> set[str]:
    """The paths that need no average and that the core would refuse: it needs two dense tensors of one shape."""
    live_entries = entries(live)
    target_entries = entries(target)
    left_out = set()
    for path, entry in (target_entries | live_entries).items():
        rule = rules.rule_of(entry.name)
        if rule == "keep":
            tensors = [side[path].tensor for side in (live_entries, target_entries) if path in side]
            is_dense_pair = len(tensors) == 2 and all(map(is_dense, tensors))
            if not is_dense_pair or tensors[0].shape != tensors[1].shape:
                left_out.add(path)
        elif entry.tensor.layout != torch.strided:
            # The original does not change a sparse tensor either, unless it is to be averaged.
            is_averaged = rule is None and is_float(entry.tensor)
            if not is_averaged:
                left_out.add(path)
    return left_out


def saved_leaves(root: nn.Module, left_out: Collection[str] = ()) -> dict[str, Tensor]:
    """What the core would find in a module, by path, except at the paths that are left out."""
    saved = {id(value) for value in root.state_dict(keep_vars=True).values()}
    holders = _prefixes_of_holders(root)
    leaves = {}
    for path, entry in entries(root).items():
        if path in left_out or path.startswith(holders):
            continue
        if isinstance(entry.tensor, nn.Parameter) or id(entry.tensor) in saved:
            leaves[path] = entry.tensor
    return leaves


def rules_by_path(live: nn.Module, target: nn.Module, rules: Rules) -> dict[str, str]:
    """The core's `rules` argument. A tied tensor goes by its first name, as in `named_parameters()`."""
    saved = saved_leaves(live)
    target_entries = entries(target)
    by_path = {f"{glob.escape(prefix)}*": "share" for prefix in _prefixes_of_holders(live)}
    by_tensor: dict[int, str | None] = {}
    for path, entry in entries(live).items():
        if path not in saved:
            continue
        if id(entry.tensor) not in by_tensor:
            is_in_both_models = path in target_entries and target_entries[path].tensor is entry.tensor
            by_tensor[id(entry.tensor)] = "share" if is_in_both_models else rules.rule_of(entry.name)
        rule = by_tensor[id(entry.tensor)]
        if rule is not None:
            by_path[path] = rule
    return by_path


def _prefixes_of_holders(root: nn.Module) -> tuple[str, ...]:
    return tuple(prefix for _, prefix, module in modules(root) if prefix and isinstance(module, Holder))
