"""Layers that act when their mode changes: they merge an adapter into a weight, or cache a function of their weights.

Their weights are changed only in training mode, where nothing is merged or cached, and then the mode is put back.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from .._base.errors import names
from .._tree.walk import Walk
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
        self._training: dict[nn.Module, bool] = {}
        if reacting:  # Otherwise nothing is ever switched.
            self._training = {module: module.training for _, module in walk.modules}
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
            self._switch(module, self._training[module])
        # Switching a module has switched all its children too, and some of them may have had another mode.
        for module, training in self._training.items():
            if module.training != training:
                module.training = training

    def note_weights_restored(self) -> None:
        """The weights have the bits of that moment again. A layer that had rewritten them must not do so twice."""
        for module in self._rewritten:
            quirks.mark_as_rewritten(module)

    def refuse_if_rewritten(self) -> None:
        """For a tree with shared leaves. They may be quantized, and then no layer can undo what it did to them."""
        if self._rewritten:
            raise RuntimeError(
                "The model has rescaled its weights for inference, the shared ones too, so the average does not fit "
                "them. Read the average before the model's own evaluation, or drop trainable_only."
            )

    def _switch(self, module: nn.Module, training: bool) -> None:
        if module.training == training:
            return
        # A layer may draw random numbers when its mode changes, and training must not notice our switching it.
        with torch.random.fork_rng(devices=[]):
            if not training and module in self._roots:
                module.eval()
            else:
                module.train(training)


def set_to_eval(walk: Walk) -> None:
    """Call `eval` on the outermost modules, and leave torch's random numbers alone."""
    for root in walk.roots:
        try:
            with torch.random.fork_rng(devices=[]):
                root.eval()
        except NotImplementedError:  # A module from torch.export keeps the mode that it was traced in.
            continue


# Layers that write their weights at other times than a change of mode.


def paths_that_layers_write(walk: Walk) -> set[str]:
    """The frozen weights into which an adapter can be merged, and the leaves that a forward may rewrite."""
    frozen: set[int] = set()
    for _, module in walk.modules:
        if quirks.can_merge(module):
            frozen.update(id(parameter) for parameter in module.parameters() if not parameter.requires_grad)
    return {path for path, leaf in walk.leaves.items() if id(leaf) in frozen} | _paths_that_forward_writes(walk)


def _paths_that_forward_writes(walk: Walk) -> set[str]:
    prefixes = tuple(prefix for prefix, module in walk.modules if quirks.rewrites_in_forward(module))
    return {path for path in walk.leaves if path.startswith(prefixes)}


def refuse_if_forward_writes(walk: Walk, shared: set[str]) -> None:
    """A copy cannot rely on shared leaves that the live model's next forward may rewrite."""
    if paths := _paths_that_forward_writes(walk) & shared:
        raise RuntimeError(
            f"{names(sorted(paths))} are shared with a model that rescales its weights for inference, so a copy "
            f"cannot rely on them. Drop trainable_only, or evaluate inside `with ema.swapped():`."
        )


def merged_flags(walk: Walk) -> list[tuple[Any, bool]]:
    """Adapter layers, each with whether it is merged."""
    return [(module, bool(module.merged)) for _, module in walk.modules if quirks.has_merged_flag(module)]


def trained_adapters(walk: Walk) -> dict[str, Any]:
    """By path, the adapter layers that train beside a frozen weight. To be merged is a passing state for them."""
    found = {}
    for prefix, module in walk.modules:
        if not quirks.has_merged_flag(module):
            continue
        is_trained = [parameter.requires_grad for parameter in module.parameters()]
        if any(is_trained) and not all(is_trained):
            found[prefix[:-1]] = module
    return found


def merged_by_hand(walk: Walk) -> list[str]:
    """The paths of the trained adapters that a call such as PEFT's `merge_adapter()` has merged."""
    layers = trained_adapters(walk).items()
    return [path for path, layer in layers if layer.merged and not reacts(layer) and hasattr(layer, "unmerge")]


def unmerge(walk: Walk, paths: list[str]) -> None:
    """Unmerge the adapter layers at these paths."""
    layers: dict[str, Any] = {prefix[:-1]: module for prefix, module in walk.modules}
    for path in paths:
        layers[path].unmerge()


def is_switched_off(layer: Any) -> bool:
    """Whether an adapter layer's forward leaves its adapter out for now."""
    return quirks.is_disabled(layer) or (layer.merged and not reacts(layer))
