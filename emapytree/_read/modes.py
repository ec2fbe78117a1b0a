"""Layers that act when their mode changes: they merge an adapter into a weight, or cache a function of their weights.

One rule serves them all. Weights are written only in training mode, where nothing is merged or cached.
"""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from .._base.errors import names
from .._tree.walk import Walk, owner_prefix
from . import quirks


def reacting(walk: Walk) -> list[nn.Module]:
    """The modules that `reacts` finds, and the roots that override `eval`. Parents come first."""
    roots = set(map(id, walk.roots))
    found = []
    for _, module in walk.modules:
        # A parent's `eval` calls only `train` on its children, so no other module's `eval` ever runs.
        if reacts(module) or (id(module) in roots and _overrides(module, "eval")):
            found.append(module)
    return found


def reacts(module: nn.Module) -> bool:
    """Whether a module may act on a change of mode, at once or in its next forward."""
    return _overrides(module, "train") or quirks.rewrites_in_forward(module)


def _overrides(module: nn.Module, method: str) -> bool:
    return getattr(type(module), method).__module__ not in quirks.PASSIVE_MODULES


def any_in_eval(modules: Collection[nn.Module]) -> bool:
    """Whether any of these reacting modules is in eval mode, or still has the weights that it had there."""
    return any(not module.training or quirks.has_rewritten(module) for module in modules)


class Modes:
    """The modes of a tree's modules at one moment. Switching leaves torch's random numbers alone."""

    def __init__(self, walk: Walk, reacting: list[nn.Module]) -> None:
        self._reacting = reacting
        self._roots = walk.roots
        self._modules = walk.modules if reacting else []  # Otherwise nothing is ever switched.
        self._training = {id(module): module.training for _, module in self._modules}
        self._rewritten = list(filter(quirks.has_rewritten, reacting))
        self.any_in_eval = any_in_eval(reacting)

    def to_training(self) -> None:
        """Have every layer unmerge its weights and drop its caches."""
        for module in self._reacting:
            self._switch(module, True)
            if quirks.has_rewritten(module):
                quirks.undo_rewrite(module)

    def restore(self) -> None:
        """Give every module the mode that it had at that moment."""
        for module in self._reacting:
            self._switch(module, self._training[id(module)])
        # Switching a module has switched all its children too, and some of them may have had another mode.
        for _, module in self._modules:
            if module.training != self._training[id(module)]:
                module.training = self._training[id(module)]

    def note_weights_restored(self) -> None:
        """The weights have the bits of that moment again. A layer that had rewritten them must not do so twice."""
        for module in self._rewritten:
            quirks.mark_as_rewritten(module)

    def _switch(self, module: nn.Module, training: bool) -> None:
        if module.training == training:
            return
        with _same_random_numbers():
            if not training and any(module is root for root in self._roots):
                module.eval()
            else:
                module.train(training)


def _same_random_numbers() -> contextlib.AbstractContextManager[None]:
    """A layer may draw random numbers when its mode changes, and training must not notice our switching it."""
    return torch.random.fork_rng(devices=[])


def set_mode(module: nn.Module, training: bool) -> None:
    with _same_random_numbers():
        module.train(training)


@contextlib.contextmanager
def in_training_mode(walk: Walk, reacting: list[nn.Module]) -> Iterator[None]:
    """A block in which to write a tree's weights. A layer may replace a leaf on the way in, so walk it inside."""
    before = Modes(walk, reacting)
    try:
        before.to_training()
        yield
    finally:
        before.restore()


def set_to_eval(walk: Walk) -> None:
    """Call `eval` on the outermost modules, and leave torch's random numbers alone."""
    for root in walk.roots:
        # A module from torch.export refuses, and keeps the mode that it was traced in.
        with _same_random_numbers(), contextlib.suppress(NotImplementedError):
            root.eval()


# The weights that layers alter.


def adapters(walk: Walk) -> dict[str, Any]:
    """By prefix, the layers that train an adapter beside a frozen weight, and say whether it is merged."""
    found = {}
    for prefix, module in walk.modules:
        if quirks.has_merged_flag(module) and quirks.trains_beside_frozen(module.parameters()):
            found[prefix] = module
    return found


def refuse_if_merged(adapters: Mapping[str, Any], action: str) -> None:
    """Raise if any of these adapters is in its weight now, where it would count twice."""
    merged = [prefix[:-1] for prefix, layer in adapters.items() if layer.merged]
    if merged:
        raise RuntimeError(
            f"Cannot {action} while the adapters of {names(merged)} are merged into their weights. Unmerge them first, "
            f"with unmerge_adapter() or train(). To ship a merged average, merge ema.export()."
        )


def merged_by_hand(adapters: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the adapters that only a call, such as PEFT's `merge_adapter()`, merges, and no change of mode does."""
    return {prefix: layer for prefix, layer in adapters.items() if not reacts(layer)}


def refuse_if_merged_by_hand(adapters: Mapping[str, Any], action: str) -> None:
    refuse_if_merged(merged_by_hand(adapters), action)


def mergeable(walk: Walk) -> dict[str, Any]:
    """By prefix, the layers that have a method to merge an adapter. Other layers may have one of the same name."""
    found = {}
    for prefix, module in walk.modules:
        if not quirks.merge_methods(module):
            continue
        has_frozen_weight = any(not parameter.requires_grad for parameter in module.parameters(recurse=False))
        if quirks.has_merged_flag(module) or (has_frozen_weight and quirks.trains_beside_frozen(module.parameters())):
            found[prefix] = module
    return found


def self_altered_paths(walk: Walk) -> set[str]:
    """The weights that a layer alters unasked: frozen ones on a change of mode, or any in its forward."""
    altered: set[int] = set()
    for module in reacting(walk):
        if quirks.rewrites_in_forward(module):
            altered.update(map(id, module.parameters()))
            continue
        parameters = list(module.parameters(recurse=quirks.has_merged_flag(module)))
        if quirks.has_merged_flag(module) or quirks.trains_beside_frozen(parameters):
            altered.update(id(parameter) for parameter in parameters if not parameter.requires_grad)
    return {path for path, leaf in walk.leaves.items() if id(leaf) in altered}


def statistics_among(paths: Collection[str], walk: Walk) -> set[str]:
    """Those of the paths that have a buffer which a forward may write, as BatchNorm's does. Packed weights are not."""
    owners = {prefix for prefix, _ in walk.modules}
    found = set()
    for path in paths:
        leaf = walk.leaves[path]
        is_buffer = type(leaf) is torch.Tensor and owner_prefix(path) in owners
        if is_buffer and (leaf.is_floating_point() or leaf.dim() == 0):
            found.add(path)
    return found


def refuse_if_forward_writes(walk: Walk, shared: Collection[str]) -> None:
    """A copy cannot rely on shared leaves that the live model's next forward may rewrite."""
    prefixes = tuple(prefix for prefix, module in walk.modules if quirks.rewrites_in_forward(module))
    if paths := [path for path in shared if path.startswith(prefixes)]:
        raise RuntimeError(
            f"{names(sorted(paths))} are shared with a model that rescales its weights for inference, so a copy "
            f"cannot rely on them. Drop trainable_only, or evaluate inside `with ema.swapped():`."
        )
