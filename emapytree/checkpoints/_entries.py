"""Saved states as trees of named entries, and what the names that people give them mean."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from .._base import files
from .._base.errors import names
from ..integration import path_of_key

Source = str | os.PathLike[str] | Mapping[str, Any]
State = Mapping[str, Any]

MODEL_KEYS = ("state_dict", "model", "model_state_dict", "model_state", "module", "net", "network", "weights", "params")
_STEP_KEYS = ["ema_step", "ema_updates", "num_updates", "updates", "global_step", "step", "steps", "train_steps"]
_STEP_KEYS += ["global_steps", "train_step", "iteration", "iter", "iter_num"]
_NOT_AVERAGED = {"non", "no", "not", "without", "pre", "before", "raw", "online", "original", "backup", "collected"}
_NOT_AVERAGED |= {"grad", "grads", "gradient", "gradients", "loss", "losses", "metric", "metrics", "stats", "fisher"}
_NOT_WEIGHTS = {"opt", "optim", "optimizer", "optimizers", "scheduler", "schedulers", "scaler", "rng", "loops"}
_NOT_WEIGHTS |= {"args", "cfg", "config", "hparams", "hyper"}  # Reading an entry of a Hydra config can raise.


def path_of(source: Any) -> Path | None:
    """None for a state that is in memory."""
    if isinstance(source, str | os.PathLike):
        return files.local_path(source)
    if not isinstance(source, Mapping):
        raise TypeError(f"A checkpoint must be a path or a dict, but is a {type(source).__name__}. Pass its state.")
    return None


def _words(key: str) -> set[str]:
    return {word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", key)}


def names_an_average(key: str) -> bool:
    """True of "model_ema" and "EMAModel", but not of "schema" or "non_ema"."""
    return (not _words(key).isdisjoint({"ema", "emas", "swa"}) or key == "model_avg") and not names_raw_weights(key)


def names_a_copy(key: str) -> bool:
    """What a class that averages calls its own weights, if it holds the model too."""
    return not _words(key).isdisjoint({"shadow", "avg", "average", "averaged", "module"})


def names_the_model(key: str, average: str) -> bool:
    """Whether `key` is a likely name for the model of which `average` is the average."""
    words = _words(key)
    return not words or key in MODEL_KEYS or names_raw_weights(key) or words <= _words(average) - {"ema", "swa"}


def names_raw_weights(key: str) -> bool:
    return not _words(key).isdisjoint(_NOT_AVERAGED)


def as_state(value: Any) -> State | None:
    """A mapping, a list or a pickled module as a mapping with text for keys."""
    if not isinstance(value, Mapping | type) and callable(getattr(value, "state_dict", None)):
        value = value.state_dict()
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    return {str(key): item for key, item in value.items()} if isinstance(value, Mapping) else None


def children(state: State) -> Iterator[tuple[str, State]]:
    """The entries in which there could be weights."""
    for key, value in state.items():
        if isinstance(value, Tensor | str | int | float) or key.endswith("_extra_state"):
            continue
        # A callback's name may be any word.
        if (key.startswith("ema-") or _words(key).isdisjoint(_NOT_WEIGHTS)) and (child := as_state(value)):
            yield key, child


def weights_in(state: State) -> dict[str, Any]:
    """What a `state_dict` has, without the notes that were saved among it."""
    return {key: value for key, value in state.items() if isinstance(value, Tensor) or key.endswith("_extra_state")}


def left_out(state: State) -> list[str]:
    """The entries that look like weights, but that `weights_in` does not take."""
    arrays = [key for key, x in state.items() if isinstance(x, np.ndarray) and x.dtype.kind == "f" and x.size > 1]
    nested = [key for key, child in children(state) if not names_an_average(key) and groups(child, "other")]
    return [key for key in arrays + nested if not names_raw_weights(key)]


def left_out_warning(keys: list[str]) -> str:
    return f"{names(keys)} lie among the weights but are not tensors, and are left out. Pass a flat dict of tensors."


def groups(state: State, entry: str = "") -> dict[str, State]:
    """Every entry that could be a model's `state_dict`. Tensors beside one, such as a loss, are not another."""
    found = {name: group for key, child in children(state) for name, group in groups(child, join(entry, key)).items()}
    tensors = [value for value in state.values() if isinstance(value, Tensor)]
    large = [tensor for tensor in tensors if tensor.numel() > 1 and (tensor.is_floating_point() or tensor.is_complex())]
    is_usual = not entry or entry.rpartition(".")[2] in MODEL_KEYS
    if (large and not any(join(entry, key) in found for key in MODEL_KEYS)) or (tensors and is_usual and not found):
        found[entry] = weights_in(state)
    return found


def model_beside(state: State) -> State:
    """The training weights in a checkpoint, if they are under one of the usual keys."""
    found = (weights_in(as_state(state.get(key)) or {}) for key in MODEL_KEYS)
    return next(filter(None, found), {})


def step_in(state: State) -> int | None:
    for value in (state.get(key) for key in _STEP_KEYS):
        number = value.item() if value is not None and getattr(value, "shape", None) in ((), (1,)) else value
        if type(number) in (int, float) and number is not None and number >= 0 and float(number).is_integer():
            return int(number)
    return None


def descend(state: State, key: str) -> tuple[State, State] | None:
    """The entry at a dotted key, and the one that holds it."""
    for name, value in state.items():
        child = as_state(value) if f"{key}.".startswith(f"{name}.") else None
        if child is not None and (found := (child, state) if key == name else descend(child, key[len(name) + 1 :])):
            return found
    inner = under(f"{key}.", state)
    return (inner, {}) if inner else None


def join(entry: str, key: str) -> str:
    return f"{entry}.{key}" if entry and key else entry or key


def under(prefix: str, state: State) -> dict[str, Any]:
    return {key[len(prefix) :]: value for key, value in state.items() if key.startswith(prefix)}


def by_path(state: State) -> dict[str, Any]:
    """Without the segments that torch.compile and activation checkpointing add."""
    return {path_of_key(key): value for key, value in state.items()}


def unwrapped(state: State) -> dict[str, Any]:
    """Also without the "module." that DDP and timm each put before every key."""
    values = by_path(state)
    while values and all(key.startswith("module.") for key in values):
        values = under("module.", values)
    return values
