"""Check that the sources of `average` are of one model, and line up their tensors."""

import collections
import itertools
from typing import Any

from .._base.errors import difference
from . import _entries, _names, _tensors
from ._models import Model

_ONE_MODEL = "Average checkpoints of one model."


def columns(models: list[Model]) -> dict[str, list[Any]]:
    """For each key of the last source, its value in every source. Wrappers may differ, but nothing else."""
    _check_entries(models)
    states = [_entries.unwrapped(model.weights) for model in models]
    if any(len(state) < len(model.weights) for state, model in zip(states, models)):  # Two keys have become one.
        states = [dict(model.weights) for model in models]
    own_keys = dict(zip(states[-1], models[-1].weights))
    if any(state.keys() != states[-1].keys() for state in states):
        _complete_ties(states)
    for model, state in zip(models, states):
        _check_alike(model.label, state, models[-1].label, states[-1])
    return {key: [state[name] for state in states] for name, key in own_keys.items()}


def _check_entries(models: list[Model]) -> None:
    """A source that has lost its model must not be stood in for by its average, or by another network."""
    by_meaning = {}
    for model in models:
        if model.entry:
            by_meaning["the model" if _entries.is_named_as_model(model.entry) else model.entry] = model
    if len(by_meaning) > 1:
        first, second, *_ = by_meaning.values()
        raise ValueError(
            f"{first.label} has its weights under {first.entry!r}, but {second.label} under {second.entry!r}. Choose "
            f"one entry with key= (--key), or pass the state dicts themselves."
        )


def _complete_ties(states: list[dict[str, Any]]) -> None:
    """`torch.save` keeps every name of a tied tensor, and safetensors only one."""
    ties = {tuple(keys) for state in states for keys in _names.tied_names(state)}
    for state in states:
        for tied in sorted(ties):
            held = [key for key in tied if key in state]
            if len(held) == 1:
                state.update(dict.fromkeys(tied, state[held[0]]))


def _check_alike(label: str, state: dict[str, Any], last_label: str, last: dict[str, Any]) -> None:
    if mismatch := difference(state, last):
        raise ValueError(f"{label} does not match {last_label}: it {mismatch}. {_ONE_MODEL}")
    for name, wanted in last.items():
        if name.endswith("_extra_state"):
            continue
        value = state[name]
        if not _tensors.is_readable(value):
            with _entries.naming(label):
                _tensors.check_readable(name, value)
        if value.is_floating_point() and value.dtype.itemsize == 1:
            raise ValueError(f"{name!r} in {label} is quantized to {value.dtype}. Dequantize the sources.")
        if value.shape != wanted.shape:
            raise ValueError(
                f"{name!r} has shape {tuple(value.shape)} in {label}, but {tuple(wanted.shape)} in {last_label}. "
                f"{_ONE_MODEL}"
            )
        if value.dtype != wanted.dtype:
            raise ValueError(
                f"{name!r} has dtype {value.dtype} in {label}, but {wanted.dtype} in {last_label}. Cast them to one "
                f"dtype."
            )


def check_distinct(models: list[Model], columns: dict[str, list[Any]], shares: list[float], strictly: bool) -> None:
    """Refuse two sources with the same weights. If all have them the mean is right, and only `strictly` refuses."""
    counted = [index for index, share in enumerate(shares) if share]
    alike = [counted] if len(counted) > 1 else []
    tensors = [column for name, column in columns.items() if not name.endswith("_extra_state")]
    for one, other in itertools.pairwise(counted):
        is_shared = all(_tensors.identity(column[one]) == _tensors.identity(column[other]) for column in tensors)
        if is_shared and models[one].checkpoint is not models[other].checkpoint:
            raise ValueError(
                f"{models[one].label} and {models[other].label} share their memory, as the state dicts of one model "
                f"do. Keep a copy.deepcopy of each."
            )
    for column in sorted(tensors, key=lambda column: column[0].numel()):  # Most often a small one settles it.
        parts = collections.defaultdict(list)
        for number, group in enumerate(alike):
            for index in group:
                parts[number, _tensors.fingerprint(column[index])].append(index)
        alike = [group for group in parts.values() if len(group) > 1]
    if alike and (strictly or alike != [counted]):
        first, second, *_ = (models[index].label for index in alike[0])
        raise ValueError(f"{first} and {second} hold the same weights, which would count twice. Leave one out.")
