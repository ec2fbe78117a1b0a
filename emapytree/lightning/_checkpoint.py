"""Reading the averages in a Lightning checkpoint without a Trainer."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from .. import checkpoints, integration
from ..checkpoints._lightning import MARK, NO_RAW_WEIGHTS, load, saved_states
from ..integration import path_of_key, warn


def averaged_weights(
    checkpoint: str | os.PathLike[str] | Mapping[str, Any],
    *,
    name: str | None = None,
    raw: bool = False,
    weights_only: bool = True,
) -> dict[str, Tensor]:
    """Read a Lightning checkpoint's `state_dict`, with the average in it, or else with the raw weights.

    Use it to evaluate or ship the average of an `EMACallback` without a Trainer. Where several callbacks each
    tracked a submodule, all their averages are put in.

    Args:
        checkpoint: A .ckpt file, or what `torch.load` made of one. The folder of a sharded checkpoint is refused.
        name: The `name` of the callback that is meant, or "" for the one that has none. Of several averages of the
            same weights, the default is the one that was evaluated.
        raw: Give the raw weights, which a full checkpoint has even if its `state_dict` is the average.
        weights_only: False allows real unpickling, which can run any code. Before torch 2.10, every file needs that.

    Returns:
        A `state_dict` for the LightningModule's `load_state_dict`.

    Raises:
        ValueError: If the checkpoint lacks the weights that are asked for.
    """
    if not isinstance(checkpoint, Mapping):
        if os.path.isdir(checkpoint):
            raise ValueError(
                f"{os.fspath(checkpoint)} is a sharded checkpoint. Make one file of it with `python -m "
                f"lightning.pytorch.utilities.consolidate_checkpoint`, or use the callback's ema.weights(gather=True)."
            )
        checkpoint = load(checkpoint, weights_only)
    states = saved_states(checkpoint)
    if raw and MARK in checkpoint:
        raise ValueError(NO_RAW_WEIGHTS)
    if not states and (raw or (name is None and MARK in checkpoint)):
        return dict(checkpoint["state_dict"])
    if not states:
        raise ValueError(
            "The checkpoint has no average in it. It must be written with emapytree's EMACallback in the "
            "Trainer, and with save_weights_only it has one only if that was the model that was saved."
        )
    chosen = [(sub, state) for sub, own, state in states if (state.get("leads", True) if name is None else own == name)]
    if not chosen:
        raise ValueError(f"The checkpoint has no average named {name!r}, only {[own for _, own, _ in states]}.")
    weights = dict(checkpoint["state_dict"])
    own_keys = {path_of_key(key): key for key in weights}

    def put_in(submodule: str, values: Mapping[str, Tensor], taken: set[str]) -> None:
        keys = {path: own_keys.get(path_of_key(f"{submodule}.{path}" if submodule else path)) for path in values}
        found, prefix = set(filter(None, keys.values())), path_of_key(submodule) + "." if submodule else ""
        others = [weights[key] for path, key in own_keys.items() if key not in found and path.startswith(prefix)]
        shapes = {getattr(other, "shape", None) for other in others}
        for path, value in values.items():
            key = keys[path]
            if key is None and found and value.shape not in shapes:
                continue  # The module left it out, as is done with frozen layers. Nothing could be it by another name.
            if key is None or key in taken:
                cause = "is not in its state_dict" if key is None else "has two averages"
                raise ValueError(
                    f"{path!r} of the checkpoint {cause}. Restore it in a Trainer, and use the callback's "
                    f"ema.weights()."
                )
            weights[key] = value.to(weights[key].dtype, copy=True)
            taken.add(key)

    for submodule, _, state in states:
        if "raw" in state:  # Another average may be in the state_dict.
            by_key = {state["keys"][path]: value for path, value in state["raw"].items()}
            put_in(submodule, {path: by_key[key] for path, key in state["keys"].items()}, set())
    if raw:
        return weights
    replaced: set[str] = set()
    for submodule, state in chosen:
        integration.stored_weights(state["ema"])  # Refuses a newer format.
        if state["averaging"]:
            _warn_if_lagging(state)
            put_in(submodule, {path: state["ema"][key] for path, key in state["keys"].items()}, replaced)
        else:
            warn("the checkpoint was written before the warm-up ended, so these are the raw weights.")
    return weights


def _warn_if_lagging(state: Mapping[str, Any]) -> None:
    """Have `extract` give the warning of lag for a callback's state. It is given no weights, which it would copy."""
    keys_of_weights = set(state["keys"].values())
    counters_and_settings = {key: value for key, value in state["ema"].items() if key not in keys_of_weights}
    with contextlib.suppress(ValueError):  # The weights can be read even if the counters are damaged.
        checkpoints.extract(counters_and_settings)
