"""Check that the sources of `average` are of one model, and line up their tensors."""

import json
from typing import Any

from .._base.errors import difference
from . import _entries, _folders, _names, _tensors
from ._models import Model

# These scale an adapter or change its meaning, without changing a shape.
_ADAPTER_SETTINGS = ("peft_type", "lora_alpha", "alpha_pattern", "use_rslora")
_MERGE_FIRST = "Merge each adapter into its model, and average those."
_ONE_MODEL = "Average checkpoints of one model."
ADAPTER_METADATA = "lora_adapter_metadata"  # Where diffusers keeps an adapter's config, in the file's header.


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
    _check_adapters(models, states)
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


def _check_adapters(models: list[Model], states: list[dict[str, Any]]) -> None:
    """The mean of adapters that are scaled differently is none of theirs."""
    scales = [(model.label, _adapter_scales(model, state)) for model, state in zip(models, states)]
    scales = [(label, found) for label, found in scales if found]
    for label, found in scales:
        last_label, last = scales[-1]
        for name in found.keys() & last.keys():
            if found[name] != last[name]:
                raise ValueError(
                    f"{name} is {found[name]!r} in {label}, but {last[name]!r} in {last_label}. {_MERGE_FIRST}"
                )


def _adapter_scales(model: Model, state: dict[str, Any]) -> dict[str, Any]:
    """What scales an adapter: in PEFT's config, in diffusers' header, or in an `alpha` beside each pair of factors."""
    scales = {}
    if model.like and (config := _folders.read_json(model.like.parent / "adapter_config.json")):
        scales = {setting: config.get(setting) or None for setting in _ADAPTER_SETTINGS}
    for setting, value in json.loads(model.metadata.get(ADAPTER_METADATA, "{}")).items():
        if _entries.last_key(setting) in _ADAPTER_SETTINGS:
            scales[setting] = value or None
    adapted = {key.rpartition(mark)[0] for key in state for mark in (".lora", ".hada_", ".lokr_") if mark in key}
    for layer in adapted:
        alpha = state.get(f"{layer}.alpha")
        if alpha is not None and alpha.numel() == 1:
            scales[f"{layer + '.alpha'!r}"] = alpha.item()
    return scales
