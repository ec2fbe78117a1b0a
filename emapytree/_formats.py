"""Find the average, and its step, in other libraries' checkpoints."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from .integration import path_of_key, warn


class Found(NamedTuple):
    """An average as another library saved it."""

    source: str
    values: Mapping[str, Any] | list[Tensor]  # By path, or by position.
    step: int | None = None
    started: bool = True
    has_integers: bool = True  # False if they were cast to floats, which lost them.


def recognise(state: Mapping[str, Any], paths: set[str], step: int | None, ordered: bool) -> Found:
    """`step` and `ordered` say whether the caller supplied what some layouts lack."""
    if "format_version" in state and "settings" in state:
        raise ValueError("This is emapytree's own state. Use ema.load_state_dict(state).")
    if "shadow_params" in state:
        if "optimization_step" in state:
            return Found("diffusers", list(state["shadow_params"]), int(state["optimization_step"]))
        return Found("torch-ema", list(state["shadow_params"]), state.get("num_updates"))
    if "averaging_state" in state and "current_model_state" in state:
        return _lightning(state, paths)
    optimizers = [item for item in [state, *state.get("optimizer_states", ())] if {"opt", "ema"} <= item.keys()]
    if optimizers:
        return _nemo(optimizers, ordered)
    nested = [key for key in ("state_dict_ema", "model_ema") if isinstance(state.get(key), Mapping)]
    if len(nested) > 1:
        raise ValueError(f"The checkpoint has two averages, {nested}. Pass the one that you mean.")
    if nested:
        return recognise(state[nested[0]], paths, step, ordered)
    if inner := [key for key, value in state.items() if isinstance(value, Mapping) and "_extra_state" not in key]:
        raise ValueError(
            f"The checkpoint holds no average in a known layout. If one of {', '.join(map(repr, inner))} is the "
            f"average, pass that entry itself."
        )
    if "initted" in state and "step" in state and "initted" not in paths:
        return _ema_pytorch(state, step)
    if any(str(key).startswith("ema_models.") for key in state.keys() - paths):
        raise ValueError(
            "This ema-pytorch PostHocEMA state has several averages. Pass one: the entries under "
            "'ema_models.<i>.', without that prefix."
        )
    if "n_averaged" in state and "n_averaged" not in paths:
        count = int(state["n_averaged"])
        return Found("AveragedModel", _under("module.", state), count, started=count > 0)
    if not any(isinstance(value, Tensor) for value in state.values()):
        raise ValueError("The checkpoint holds no weights. Pass the state that has the average.")
    return Found("model", _less_wrappers(state, paths))


def _under(prefix: str, state: Mapping[str, Any]) -> dict[str, Any]:
    return {path_of_key(key[len(prefix) :]): value for key, value in state.items() if key.startswith(prefix)}


def _less_wrappers(state: Mapping[str, Any], paths: set[str]) -> dict[str, Any]:
    """timm and DDP each put "module." before every key, but so may the model itself."""
    values = {path_of_key(str(key)): value for key, value in state.items()}
    while paths.isdisjoint(values) and all(key.startswith("module.") for key in values):
        values = _under("module.", values)
    return values


def _ema_pytorch(state: Mapping[str, Any], step: int | None) -> Found:
    values = _under("ema_model.", state)
    if not values and (values := _under("ema_pytree.", state)):
        warn("ema-pytorch's EMAPytree never updates a module, so these weights are probably its initial ones.")
    if not values:
        raise ValueError(
            "This ema-pytorch EMAPytree state has no weights, only a step: that class does not save the average "
            "of a dict. If the run is alive, call ema.reset(theirs.ema_pytree) and set ema.step."
        )
    if state["step"].is_floating_point() and step is None:
        raise ValueError(
            "This looks like an ema-pytorch post-hoc snapshot, whose step was rounded to a float. Pass step= "
            "from the file's name, <index>.<step>.pt."
        )
    step = int(state["step"]) if step is None else step
    return Found("ema-pytorch", values, step, bool(state["initted"]), not state["step"].is_floating_point())


def _lightning(state: Mapping[str, Any], paths: set[str]) -> Found:
    batches = state.get("loops", {}).get("fit_loop", {}).get("epoch_loop.val_loop.batch_progress", {}).get("current")
    if batches and batches["ready"] != batches["completed"]:
        raise ValueError(
            "This Lightning checkpoint was written during validation, when WeightAveraging has exchanged the "
            "average with the raw weights. Use another, or pass checkpoint['current_model_state'] with step=."
        )
    count = int(state["averaging_state"]["n_averaged"])
    steps = [item["latest_update_step"] for item in state.get("callbacks", {}).values() if "latest_update_step" in item]
    return Found("Lightning", _less_wrappers(state["state_dict"], paths), max([count, *steps]), count > 0)


def _nemo(optimizers: list[Mapping[str, Any]], ordered: bool) -> Found:
    if len(optimizers) > 1:
        raise ValueError(
            f"This NeMo checkpoint has {len(optimizers)} averages. Pass one of its 'optimizer_states', with "
            f"parameters= in that optimizer's order."
        )
    (state,) = optimizers
    if len(state["opt"].get("param_groups", ())) > 1 and not ordered:
        raise ValueError(
            "This NeMo average is in the order of several parameter groups, which may not be the model's. Pass "
            "parameters=[p for group in optimizer.param_groups for p in group['params']]."
        )
    return Found("NeMo", list(state["ema"]), int(state["current_step"]))
