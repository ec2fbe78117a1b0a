"""What particular libraries' layers do, and the names by which to tell. No other file of this folder knows them."""

import sys
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from .._tree.walk import Walk, owner_prefix

# Their `train` leaves weights alone, and switching every transformer twice at each update would take milliseconds.
PASSIVE_MODULES = ("torch.nn.modules.module", "torch.nn.parallel.distributed", "transformers.modeling_utils")
# The first three say what has been done to a module's own weights, and the others belong to a `forward` that Accelerate
# has replaced.
_OWN_STATE = frozenset(["merged", "merged_adapters", "layers_are_rescaled", "_original_forward", "_old_forward"])


def is_own_state(attribute: str) -> bool:
    """Whether the view keeps its own value of a module's attribute, in place of following the live one.

    The view does not get hooks that are added later. So it must not get a library's record of them either: told that
    its hooks are installed, transformers would return no hidden states.
    """
    return attribute in _OWN_STATE or "hook" in attribute


# Adapters: PEFT's, loralib's and their many copies.


def merge_methods(module: nn.Module) -> list[str]:
    """The names under which this layer may have a method that adds an adapter to its weight."""
    return [method for method in ("merge", "merge_lora", "_fuse_lora") if callable(getattr(type(module), method, None))]


def unload_methods(module: nn.Module) -> list[str]:
    """The names under which this model has PEFT's methods that take its adapter layers out for good."""
    return ["merge_and_unload", "unload"] if hasattr(type(module), "merge_and_unload") else []


def has_merged_flag(module: nn.Module) -> bool:
    """Whether this layer says in `merged` if its adapter is in its weight now."""
    has_flag = "merged" in vars(module) or hasattr(type(module), "merged")
    return has_flag and isinstance(module.merged, bool)


def trains_beside_frozen(parameters: Iterable[Tensor]) -> bool:
    return {parameter.requires_grad for parameter in parameters} == {True, False}


def unmerge(layer: Any) -> None:
    """Have a merged layer know that it is not. Its weight need not come out right, since the caller restores that."""
    if hasattr(layer, "unmerge"):
        layer.unmerge()
    else:
        layer.merged = False


def alters_weights_in_eval(module: nn.Module) -> bool:
    """Whether a layer that acts on a change of mode is known to write its weights, and not only a cache."""
    return has_merged_flag(module) or rewrites_in_forward(module)


def renormalized_paths(walk: Walk) -> set[str]:
    """The weights of the embeddings that cut their rows to `max_norm` in each forward."""
    return {f"{prefix}weight" for prefix, module in walk.modules if vars(module).get("max_norm") is not None}


# RWKV divides its deeper layers' weights for inference. It puts that off until the first forward in the new mode.


def rewrites_in_forward(module: nn.Module) -> bool:
    """Whether this module's forward may rescale its weights."""
    return "layers_are_rescaled" in vars(module)


def has_rewritten(module: nn.Module) -> bool:
    """Whether its weights are rescaled now."""
    return bool(vars(module).get("layers_are_rescaled"))


def mark_as_rewritten(module: nn.Module) -> None:
    vars(module)["layers_are_rescaled"] = True


def undo_rewrite(module: Any) -> None:
    """Do now what the next forward of this module, which is in training mode, would do."""
    if hasattr(module, "_rescale_layers"):
        module._rescale_layers()
    module.layers_are_rescaled = False


# transformers, diffusers and Accelerate.


def fuse_methods(module: nn.Module) -> list[str]:
    """The name under which this model has diffusers' method that adds layers with a copy of its present weights."""
    return ["fuse_qkv_projections"] if hasattr(type(module), "fuse_qkv_projections") else []


def float32_buffers(walk: Walk) -> set[str]:
    """transformers builds rotary frequencies in float32 for a model of any dtype. Rounded, they shift far positions."""
    owners = {prefix for prefix, module in walk.modules if type(module).__module__.startswith("transformers")}
    frequencies = (path for path in walk.non_persistent if path.endswith("inv_freq"))
    return {path for path in frequencies if owner_prefix(path) in owners}


def ends_in_autocast_wrapper(module: nn.Module) -> bool:
    """Whether `forward` is the wrapper of Accelerate's mixed precision, with no later patch around it."""
    state = vars(module)
    written_in = getattr(state.get("forward"), "__globals__", {}).get("__name__")
    return "_original_forward" in state and written_in == "accelerate.utils.operations"


def offloaded_values(walk: Walk) -> dict[str, Tensor]:
    """By path, the values that Accelerate keeps for the leaves which it has left on the meta device."""
    if not any(isinstance(leaf, Tensor) and leaf.is_meta for leaf in walk.leaves.values()):
        return {}
    found = {}
    for prefix, module in walk.modules:
        hook = vars(module).get("_hf_hook")
        for each in getattr(hook, "hooks", [hook]):  # A module's one hook may be a sequence of hooks.
            offloaded = getattr(each, "weights_map", None)
            if offloaded is None:
                continue
            recurse = getattr(each, "place_submodules", False)
            for key, leaf in [*module.named_parameters(recurse=recurse), *module.named_buffers(recurse=recurse)]:
                if leaf.is_meta:
                    found[prefix + key] = offloaded[key].to(leaf.dtype)
    return found


# Flax and Equinox.


def jax_modules_to_eval(value: Any, earlier: Any) -> Any:
    """A Flax or Equinox module for inference. A Flax one takes the modes that its user gave its predecessor."""
    equinox = sys.modules.get("equinox")
    if equinox and isinstance(value, equinox.Module):
        return equinox.nn.inference_mode(value)
    nnx = sys.modules.get("flax.nnx")
    if nnx and isinstance(value, nnx.Module):
        value.eval()
        if isinstance(earlier, nnx.Module):
            _copy_flax_modes(nnx, earlier, value)
    return value


def _copy_flax_modes(nnx: Any, source: Any, target: Any) -> None:
    before = dict(nnx.iter_graph(source))
    for path, module in nnx.iter_graph(target):
        for flag in ("deterministic", "use_running_average", "decode"):
            if isinstance(module, nnx.Module) and hasattr(module, flag) and hasattr(before.get(path), flag):
                setattr(module, flag, getattr(before[path], flag))
