"""Layers that act when their mode changes: they merge an adapter into a weight, or cache a function of their weights.

Their weights are changed only in training mode, where nothing is merged or cached, and then the mode is put back.
"""

import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from .._base.errors import names
from .._tree.walk import Walk

# Their `train` leaves weights alone, and switching every transformer twice at each update would take milliseconds.
_PASSIVE = ("torch.nn.modules.module", "torch.nn.parallel.distributed", "transformers.modeling_utils")


def reacting(walk: Walk) -> list[nn.Module]:
    """The modules that override `train`, and the roots that override `eval`. Parents come first."""
    roots = set(map(id, walk.roots))
    return [m for _, m in walk.modules if reacts(m) or (id(m) in roots and _overrides(m, "eval"))]


def reacts(module: nn.Module) -> bool:
    return _overrides(module, "train")


def _overrides(module: nn.Module, method: str) -> bool:
    return getattr(type(module), method).__module__ not in _PASSIVE


class Modes:
    """The modes of a tree's modules at one moment. Switching leaves torch's random numbers alone."""

    def __init__(self, walk: Walk, reacting: list[nn.Module]) -> None:
        self._reacting, self._roots = reacting, walk.roots
        self._training = {module: module.training for _, module in walk.modules} if reacting else {}
        self.any_in_eval = not all(module.training for module in reacting)

    def to_training(self) -> None:
        self._switch((module, True) for module in self._reacting)

    def restore(self) -> None:
        self._switch((module, self._training[module]) for module in self._reacting)
        for module, training in self._training.items():
            if module.training != training:
                module.training = training

    def _switch(self, wanted: Iterable[tuple[nn.Module, bool]]) -> None:
        for module, training in wanted:
            if module.training != training:
                with torch.random.fork_rng(devices=[]):
                    module.eval() if not training and module in self._roots else module.train(training)


class Rescaling:
    """Models that rewrite their weights in the first forward after a change of mode, and note that in a flag.

    RWKV divides its deeper layers this way. The average is of the undivided weights, so it goes with a clear flag.
    """

    FLAG = "layers_are_rescaled"

    def __init__(self, walk: Walk) -> None:
        self._flags = {prefix: vars(module) for prefix, module in walk.modules if self.FLAG in vars(module)}

    def __bool__(self) -> bool:
        return bool(self._flags)

    def is_on(self) -> bool:
        return any(state[self.FLAG] for state in self._flags.values())

    def clear(self) -> list[tuple[dict[str, Any], bool]]:
        """Clear the flags. Returns each one's dict with what it was, for `put_back`."""
        before = [(state, state[self.FLAG]) for state in self._flags.values()]
        self.put_back([(state, False) for state, _ in before])
        return before

    def put_back(self, flags: list[tuple[dict[str, Any], bool]]) -> None:
        for state, value in flags:
            state[self.FLAG] = value

    def paths(self, walk: Walk, shared: set[str]) -> set[str]:
        """The leaves that a forward may rewrite. None may be shared, as the live model rewrites those too."""
        paths = {path for prefix in self._flags for path in walk.leaves if path.startswith(prefix)}
        if paths & shared:
            raise RuntimeError(
                f"{names(sorted(paths & shared))} are shared with a model that rescales its weights for inference, so "
                f"a copy cannot rely on them. Drop trainable_only, or evaluate inside `with ema.swapped():`."
            )
        return paths


def set_to_eval(walk: Walk) -> None:
    for root in walk.roots:
        try:
            with torch.random.fork_rng(devices=[]):
                root.eval()
        except NotImplementedError:  # A module from torch.export keeps the mode that it was traced in.
            continue


def merged_flags(walk: Walk) -> list[tuple[Any, bool]]:
    """Adapter layers, each with whether it is merged. PEFT, loralib and their copies all call that `merged`."""
    layers: Iterable[Any] = (m for _, m in walk.modules if "merged" in vars(m) or hasattr(type(m), "merged"))
    return [(layer, merged) for layer in layers if isinstance(merged := layer.merged, bool)]


def trained_adapters(walk: Walk) -> dict[str, Any]:
    """By path, the adapter layers that train beside a frozen weight. To be merged is a passing state for them."""
    layers = {id(layer) for layer, _ in merged_flags(walk)}
    found = ((prefix[:-1], module) for prefix, module in walk.modules if id(module) in layers)
    return {path: layer for path, layer in found if {p.requires_grad for p in layer.parameters()} == {True, False}}


def merged_by_hand(walk: Walk) -> list[str]:
    """The paths of the trained adapters that a call such as PEFT's `merge_adapter()` has merged."""
    layers = trained_adapters(walk).items()
    return [path for path, layer in layers if layer.merged and not reacts(layer) and hasattr(layer, "unmerge")]


def unmerge(walk: Walk, paths: list[str]) -> None:
    for prefix, layer in walk.modules if paths else ():
        if prefix[:-1] in paths:
            layer.unmerge()  # type: ignore[operator]


def is_switched_off(layer: Any) -> bool:
    """Whether an adapter layer is passed over for now, as inside PEFT's `disable_adapter()`."""
    return getattr(layer, "disable_adapters", None) is True or (layer.merged and not reacts(layer))


def jax_modules_to_eval(value: Any, earlier: Any) -> Any:
    """A Flax or Equinox module for inference. A Flax one takes the modes that its user gave its predecessor."""
    nnx, equinox = sys.modules.get("flax.nnx"), sys.modules.get("equinox")
    if equinox and isinstance(value, equinox.Module):
        return equinox.nn.inference_mode(value)
    if nnx and isinstance(value, nnx.Module):
        value.eval()
        before = dict(nnx.iter_graph(earlier)) if isinstance(earlier, nnx.Module) else {}
        for path, module in nnx.iter_graph(value) if before else ():
            for flag in ("deterministic", "use_running_average", "decode"):
                if isinstance(module, nnx.Module) and hasattr(module, flag) and hasattr(before.get(path), flag):
                    setattr(module, flag, getattr(before[path], flag))
    return value
