"""Loading a checkpoint: giving the model its raw weights, without undoing the module's `on_load_checkpoint`."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from .. import integration
from ..checkpoints._lightning import key_of_state, saved_states
from ..integration import path_of_key, warn


def marks_before_hook(module: nn.Module, checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """By path, the marks of the tensors in the `state_dict`, if the module has a hook that may change them."""
    has_hook = not getattr(module.on_load_checkpoint, "__qualname__", "").startswith("CheckpointHooks.")
    if not has_hook or not saved_states(checkpoint):
        return {}
    return {path: integration.mark_of(value) for path, value in _tensors(checkpoint.get("state_dict", {})).items()}


def follow_hook(module: nn.Module, checkpoint: Mapping[str, Any], before: Mapping[str, Any]) -> None:
    """Where the hook has changed or dropped a tensor, give the saved averages and raw weights the model's value."""
    if not before:
        return
    after, loaded = _tensors(checkpoint.get("state_dict", {})), _tensors(module.state_dict())
    for submodule, _, state in saved_states(checkpoint):
        for path, key in state["keys"].items():
            whole = path_of_key(f"{submodule}.{path}" if submodule else path)
            if whole not in before or whole not in loaded:
                continue
            if whole in after and integration.has_mark(after[whole], before[whole]):
                continue
            places = [(state["ema"], key)]
            if path in state.get("raw", ()):
                places.append((state["raw"], path))
            for saved, name in places:
                value = loaded[whole].to(saved[name], copy=True)
                was_the_same = integration.has_mark(saved[name], before[whole])
                has_followed = value.shape == saved[name].shape and value.equal(saved[name])  # As for a tied tensor.
                if whole in after and not was_the_same and not has_followed:
                    raise ValueError(
                        f"{type(module).__name__}.on_load_checkpoint has changed {whole!r}, whose average differs from "
                        f"its raw value, so only one of the two would have the change. Have the hook drop the key and "
                        f"set the module's own tensor, with strict_loading=False. Both then start from that value."
                    )
                saved[name] = value


def _tensors(state_dict: Mapping[str, Any]) -> dict[str, Tensor]:
    return {path_of_key(key): value for key, value in state_dict.items() if isinstance(value, Tensor)}


def check_names(wanted: Sequence[str], checkpoint: Mapping[str, Any], trains: bool) -> None:
    """Refuse a resume in which an average would be dropped, while a callback of another name starts anew."""
    saved = [key_of_state(submodule, name) for submodule, name, _ in saved_states(checkpoint)]
    lacking = [key for key in wanted if key not in saved]
    unclaimed = [key for key in saved if key not in wanted]
    if not lacking or not unclaimed:
        return
    problem = (
        f"has no average under {lacking[0]!r}, only {unclaimed}. Give the callback the name= and submodule= of one of "
        f"those. To start a new average, add a second callback."
    )
    if trains:
        raise ValueError(f"The checkpoint {problem}")
    warn(f"the checkpoint {problem}")


def state_of_weight_averaging(submodule: str, checkpoint: Mapping[str, Any]) -> dict[str, Any] | None:
    """Lightning's own WeightAveraging puts its average into `state_dict`. This is that, as a state of the callback."""
    if checkpoint["averaging_state"].get("n_averaged", 1) == 0:
        return None
    prefix = path_of_key(submodule) + "." if submodule else ""
    by_path = {path_of_key(key): value for key, value in checkpoint["state_dict"].items()}
    weights = {path.removeprefix(prefix): value for path, value in by_path.items() if path.startswith(prefix)}
    return {"weights": weights, "step": checkpoint["global_step"]}
