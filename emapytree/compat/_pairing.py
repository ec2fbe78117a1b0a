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
from .._tree.walk import Walk
from ._tensors import Entry, entries, is_float, modules


class Rules(NamedTuple):
    """ema-pytorch's three sets of names. A name that the model lacks is allowed."""

    copied: Collection[str] = ()
    ignored: Collection[str] = ()
    ignored_prefixes: Collection[str] = ()

    def rule_of(self, name: str) -> str | None:
        """What becomes of the tensor of this name: "keep", "copy", or None to leave the choice to the core."""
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


def for_the_core(live: nn.Module, target: nn.Module, rules: Rules) -> tuple[dict[str, str], set[str]]:
    """The core's `rules`, and the paths that it is to pass over in `ema_model`.

    A tied tensor goes by its first name, as in `named_parameters()`.
    """
    holders = _prefixes_of_holders(live)
    saved = Walk(live).leaves
    target_entries = entries(target)
    by_path = {f"{glob.escape(prefix)}*": "share" for prefix in holders}
    by_tensor: dict[int, str | None] = {}
    for path, entry in entries(live).items():
        if path not in saved or path.startswith(holders):
            continue
        is_in_both_models = path in target_entries and target_entries[path].tensor is entry.tensor
        rule = by_tensor.setdefault(id(entry.tensor), "share" if is_in_both_models else _rule_for(entry, rules))
        if rule is not None:
            by_path[path] = rule
    ignored = {path for path, rule in by_path.items() if rule == "share"}
    only_in_target = [path for path in target_entries if path not in saved]
    return by_path, ignored.union(path for path in only_in_target if _rule_for(target_entries[path], rules) == "share")


def _rule_for(entry: Entry, rules: Rules) -> str | None:
    """What is ignored may be anything, so the core must not store it. Nor does the original copy a sparse tensor."""
    rule = rules.rule_of(entry.name)
    is_averaged = rule is None and is_float(entry.tensor)
    is_passed_over = rule == "keep" or (entry.tensor.layout != torch.strided and not is_averaged)
    return "share" if is_passed_over else rule


def _prefixes_of_holders(root: nn.Module) -> tuple[str, ...]:
    return tuple(prefix for _, prefix, module in modules(root) if prefix and isinstance(module, Holder))
