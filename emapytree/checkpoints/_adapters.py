"""Check that the mean of several adapters' factors is an adapter that does what they do."""

import itertools
import json
import re
import statistics
from pathlib import PureWindowsPath
from typing import Any

import torch

from . import _entries, _folders, _tensors
from ._models import Model

METADATA = "lora_adapter_metadata"  # Where diffusers keeps an adapter's config, in the file's header.
# These scale an adapter or change its meaning, without changing a shape.
_SETTINGS = ("peft_type", "lora_alpha", "alpha_pattern", "use_rslora", "projection_prng_key")
# The factors that start at random. Their cosine stays near 1 within a run, and is near 0 between two seeds.
_RANDOM_FACTOR = re.compile(r"(lora\w*|adapter)[._](a|down)\b|lora_embedding_b|hada_w1|lokr_w", re.IGNORECASE)
_LEAST_COSINE = 0.5
_MERGE_FIRST = "Merge each adapter into its model, and average those."


def check(models: list[Model], columns: dict[str, list[Any]], shares: list[float]) -> None:
    """The factors are averaged one by one, which is right only if they are scaled alike and have a common start."""
    counted = [index for index, share in enumerate(shares) if share]
    seen: dict[str, tuple[Any, str]] = {}
    for index in counted:
        for name, value in _scales(models[index]).items():
            first, label = seen.setdefault(name, (value, models[index].label))
            if value != first:
                raise ValueError(
                    f"{name} is {first!r} in {label}, but {value!r} in {models[index].label}. {_MERGE_FIRST}"
                )
    factors = [
        column for key, column in columns.items() if _RANDOM_FACTOR.search(key) and _entries.is_weight(column[0])
    ]
    for one, other in itertools.pairwise(counted if factors else []):
        cosine = statistics.fmean(_cosine(column[one], column[other]) for column in factors)
        if cosine < _LEAST_COSINE:
            raise ValueError(
                f"The adapters in {models[one].label} and {models[other].label} have unrelated A factors (cosine "
                f"{cosine:.2f}), as those of two seeds do, so their mean does what neither does. {_MERGE_FIRST}"
            )


def _cosine(one: _tensors.AnyTensor, other: _tensors.AnyTensor) -> float:
    first, second = (_tensors.read(tensor).flatten().float() for tensor in (one, other))
    return float(torch.cosine_similarity(first, second, dim=0)) if first.any() and second.any() else 1.0


def _scales(model: Model) -> dict[str, Any]:
    """What scales an adapter: in PEFT's config, in diffusers' header, or in an `alpha` beside each pair of factors."""
    scales = {}
    if model.like and (config := _folders.read_json(model.like.parent / "adapter_config.json")):
        scales = {setting: config.get(setting) or None for setting in _SETTINGS}
        if base := config.get("base_model_name_or_path"):  # The same model may lie in another place after a resume.
            scales["The base model"] = PureWindowsPath(base).name
    for setting, value in json.loads(model.metadata.get(METADATA, "{}")).items():
        if _entries.last_key(setting) in _SETTINGS:
            scales[setting] = value or None
    state = _entries.unwrapped(model.weights)
    adapted = {key.rpartition(mark)[0] for key in state for mark in (".lora", ".hada_", ".lokr_") if mark in key}
    for layer in adapted:
        alpha = state.get(f"{layer}.alpha")
        if alpha is not None and alpha.numel() == 1:
            scales[repr(f"{layer}.alpha")] = alpha.item()
    return scales
