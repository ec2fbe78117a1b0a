"""Saved states as trees of named entries, and what the names that people give them mean."""

import collections
import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .._base import files
from .._base.errors import names
from ..integration import path_of_key
from . import _tensors
from ._optimizers import without_optimizers
from ._tensors import AnyTensor

Source = str | os.PathLike[str] | Mapping[str, Any]
State = Mapping[str, Any]

# These keys can only mean the model. The two more in MODEL_KEYS are also used for class weights and settings.
SURE_MODEL_KEYS = ("state_dict", "model", "model_state_dict", "model_state", "module", "net", "network")
MODEL_KEYS = (*SURE_MODEL_KEYS, "weights", "params")
TRAINING_STEP_KEYS = ["global_step", "step", "steps", "train_steps", "global_steps", "train_step"]
TRAINING_STEP_KEYS += ["iteration", "iter", "iter_num"]
_AVERAGE_STEP_KEYS = ("ema_step", "ema_updates", "num_updates", "updates", *TRAINING_STEP_KEYS)
_RAW = {"non", "no", "not", "without", "pre", "before", "raw", "online", "original", "backup", "collected"}
_STATISTICS = {"grad", "grads", "gradient", "gradients", "loss", "losses", "metric", "metrics", "stats", "fisher"}
_SETTINGS = re.compile(r"args|cfg|config|hparams|loops|.*hyper[-_ ]?param.*", re.IGNORECASE)
_MOST_DEPTH = 50
_MOST_REPEATS = 1000


@contextlib.contextmanager
def naming(label: object) -> Iterator[None]:
    """Put a source's name before the errors about what is in it."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{label}: {error}") from error.__cause__


def path_of(source: Any) -> Path | None:
    """None for a state that is in memory."""
    if isinstance(source, str | os.PathLike):
        return files.local_path(source)
    if not isinstance(source, Mapping):
        raise TypeError(f"A checkpoint must be a path or a dict, but is a {type(source).__name__}. Pass its state.")
    return None


def check_key(key: Any) -> None:
    if key is not None and not isinstance(key, str):
        raise TypeError(f"key must be the name of an entry, such as 'model_ema', but is {key!r}.")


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
    """Whether this is named as something other than averaged weights, even if it has the word "ema"."""
    return not _words(key).isdisjoint(_RAW | _STATISTICS)


def names_statistics(key: str) -> bool:
    return not _words(key).isdisjoint(_STATISTICS)


def as_state(value: Any) -> State | None:
    """A mapping, a list or a pickled module as a mapping with text for keys."""
    if not isinstance(value, Mapping | type) and callable(getattr(value, "state_dict", None)):
        value = value.state_dict()
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    if not isinstance(value, Mapping):
        return None
    return with_versions({str(key): item for key, item in value.items()}, value)


def with_versions(values: dict[str, Any], *likes: Any) -> dict[str, Any]:
    """With the modules' versions that torch notes on a `state_dict`, from the first of `likes` that has them.

    Some models, such as torchvision's MNASNet, refuse to load without.
    """
    for like in likes:
        if isinstance(like, collections.OrderedDict) and "_metadata" in vars(like):
            values = collections.OrderedDict(values)
            vars(values)["_metadata"] = vars(like)["_metadata"]
            break
    return values


def checked_state(loaded: Any) -> State:
    """A whole checkpoint as a state, or a refusal if a search of its entries would not end soon."""
    whole = as_state(loaded) or {}
    level = [whole]
    for _ in range(_MOST_DEPTH):
        found = [(id(state[key]), child) for state in level for key, child in children(state) if any(children(child))]
        level = [child for _, child in found]
        if not level:
            return whole
        if len(found) - len(dict(found)) > _MOST_REPEATS:
            break
    raise ValueError("It contains itself, or is nested too deeply to be searched. Pass the weights alone.")


def children(state: State) -> Iterator[tuple[str, State]]:
    """The entries in which there could be weights."""
    for key, value in without_optimizers(state).items():
        if isinstance(value, AnyTensor | str | int | float) or key.endswith("_extra_state"):
            continue
        # Reading an entry of a Hydra config can raise.
        is_settings = _SETTINGS.fullmatch(key) or type(value).__module__.startswith("omegaconf")
        child = {} if is_settings else as_state(value) or {}
        if "param_groups" in child:  # An optimizer, which may keep an average too.
            child = {name: item for name, item in child.items() if names_an_average(name)}
        if child:
            yield key, child


def weights_in(state: State) -> dict[str, Any]:
    """What a `state_dict` has, without the notes that were saved among it."""
    entries = without_optimizers(state).items()
    weights = {key: x for key, x in entries if isinstance(x, AnyTensor) or key.endswith("_extra_state")}
    return with_versions(weights, state)


def copied(state: State) -> dict[str, Any]:
    """With every tensor read into memory of its own."""
    return with_versions({key: _tensors.copied(value) for key, value in state.items()}, state)


def not_flat(state: State) -> str:
    """Why `weights_in` would lose some of these weights. Empty if it would not."""
    arrays = [key for key, x in state.items() if isinstance(x, np.ndarray) and x.dtype.kind == "f" and x.size > 1]
    nested = [key for key, child in children(state) if not names_an_average(key) and groups(child, "other")]
    lost = names(key for key in arrays + nested if not names_raw_weights(key))
    return lost and f"{lost} lie among the weights but are not tensors, and would be lost. Pass a flat dict of tensors."


def is_flat(checkpoint: Any) -> bool:
    return isinstance(checkpoint, Mapping) and all(isinstance(value, AnyTensor) for value in checkpoint.values())


def is_weight(value: Any) -> bool:
    """Whether this is a tensor that could be a weight, and not a counter, a score or a random state."""
    return isinstance(value, AnyTensor) and value.numel() > 1 and _tensors.is_continuous(value)


def size(values: Iterable[Any]) -> int:
    """The number of elements in those of the values that are tensors."""
    return sum(value.numel() for value in values if isinstance(value, AnyTensor))


def groups(state: State, entry: str = "") -> dict[str, State]:
    """Every entry that could be a model's `state_dict`. Tensors beside the model, such as a loss, are not another."""
    found: dict[str, State] = {}
    for key, child in children(state):
        found |= groups(child, join(entry, key))
    own = weights_in(state)
    if any(map(is_weight, own.values())):
        is_group = not any(join(entry, key) in found for key in SURE_MODEL_KEYS)
    else:  # A model may have nothing but integers or scalars.
        has_tensors = any(isinstance(value, AnyTensor) for value in own.values())
        is_group = has_tensors and not found and (not entry or last_key(entry) in MODEL_KEYS)
    if is_group:
        found[entry] = own
    return found


def is_named_as_model(entry: str) -> bool:
    return last_key(entry) in MODEL_KEYS and not names_an_average(entry)


def likeliest_first(found: Mapping[str, State]) -> list[str]:
    """These groups in the order in which to offer them as the model: averages last, and the largest first."""
    return sorted(found, key=lambda e: (names_an_average(e), e not in SURE_MODEL_KEYS, -size(found[e].values())))


def model_beside(state: State, average: str = "") -> State:
    """The training weights in a checkpoint: "teacher" if the average is "teacher_ema", or else a usual key."""
    namesakes = [key for key in state if _stem(key) == _stem(average) and not names_an_average(key)]
    found = (weights_in(as_state(state.get(key)) or {}) for key in (*namesakes, *MODEL_KEYS))
    return next(filter(None, found), {})


def _stem(key: str) -> str:
    return re.sub(r"ema|swa|[\W_]", "", key.lower())


def step_in(state: State, keys: Iterable[str] = _AVERAGE_STEP_KEYS) -> int | None:
    """The whole number under the first of these keys that has one."""
    for key in keys:
        value: Any = state.get(key)
        if getattr(value, "shape", None) in ((), (1,)):
            value = value.item()
        if type(value) in (int, float) and value >= 0 and value % 1 == 0:
            return int(value)
    return None


def descend(state: State, key: str) -> tuple[State, State] | None:
    """The entry at a dotted key, and the one that holds it."""
    for name, value in without_optimizers(state).items():
        child = as_state(value) if f"{key}.".startswith(f"{name}.") else None
        if child is not None and (found := (child, state) if key == name else descend(child, key[len(name) + 1 :])):
            return found
    inner = under(f"{key}.", without_optimizers(state))
    return (inner, {}) if inner else None


def join(entry: str, key: str) -> str:
    return f"{entry}.{key}" if entry and key else entry or key


def last_key(entry: str) -> str:
    return entry.rpartition(".")[2]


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
