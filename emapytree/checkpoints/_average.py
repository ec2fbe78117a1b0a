"""`average`: the weighted mean of saved checkpoints."""

import math
import numbers
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, overload

from torch import Tensor

from .. import schedules
from .._base import arguments, files, folders
from .._base.errors import difference, names, warn
from .._base.reader import Reader
from . import _entries, _names, _output, _pieces
from ._entries import Source, State
from ._mean import Mean

Weights = Iterable[float] | Callable[[int], float] | float | None
# These scale an adapter or change its meaning, without changing a shape.
_ADAPTER_SETTINGS = ("peft_type", "lora_alpha", "alpha_pattern", "use_rslora")


class _Model(NamedTuple):
    """The weights in one source."""

    label: str
    entry: str
    state: State
    left_out: list[str]


@overload
def average(
    sources: Iterable[Source], weights: Weights = ..., *, out: None = ..., **options: Any
) -> dict[str, Any]: ...
@overload
def average(
    sources: Iterable[Source], weights: Weights = ..., *, out: str | os.PathLike[str], **options: Any
) -> Path: ...
def average(  # type: ignore[misc]
    sources: Iterable[Source],
    weights: Weights = None,
    *,
    out: str | os.PathLike[str] | None = None,
    key: str | None = None,
    overwrite: bool = False,
    trusted: bool = False,
    progress: bool = True,
) -> dict[str, Any] | Path:
    """The weighted mean of the models in these checkpoints, or the path to which it was streamed.

    >>> import torch
    >>> average([{"w": torch.tensor([1.0, 2.0])}, {"w": torch.tensor([3.0, 2.0])}], [3, 1], progress=False)
    {'w': tensor([1.5000, 2.0000])}

    Args:
        sources: State dicts, training checkpoints, files or folders, oldest first. Integers come from the last.
        weights: A number for each, divided by their sum. Or a schedule or a decay, for the average that one update
            with each checkpoint would have given. Equal by default.
        out: A .safetensors or .pt file, or else a folder, which also gets the last source's config and tokenizer.
        key: The entry that holds the model, if a checkpoint has several.
        overwrite: Replace `out` if it exists.
        trusted: Allow real unpickling, which can run any code.
    """
    from tqdm import tqdm

    if isinstance(sources, str | os.PathLike | Mapping | set | frozenset) or not isinstance(sources, Iterable):
        raise TypeError(f"sources must be a list of checkpoints, oldest first, but is a {type(sources).__name__}.")
    # A generator may give one model's `state_dict()` again and again, with other values in it each time.
    listed = list(map(_detached, sources) if isinstance(sources, Iterator) else sources)
    if not listed:
        raise ValueError("sources is empty. Check the path or the pattern that should have listed the checkpoints.")
    shares = _shares(weights, len(listed))
    paths = [_entries.path_of(source) for source in listed]
    target = None if out is None else _output.checked_target(out, overwrite, paths)
    reader = Reader(arguments.flag("trusted", trusted))
    models = [
        _model(str(path or f"sources[{index}]"), source if path is None else reader.load(path), key)
        for index, (source, path) in enumerate(zip(listed, paths))
    ]
    if target is not None:
        _output.check_not_read(target, reader.paths)
    _check_entries(models)
    _check_adapters([folders.model_folder(path) or path for path in paths if path])
    columns = _columns(models, reader)
    total = sum(column[0].nbytes for column in columns.values() if isinstance(column[0], Tensor))
    with tqdm(total=total, desc="average", unit="B", unit_scale=True, disable=not progress) as bar:
        mean = Mean(shares, reader, bar.update)
        items = mean.items(columns)
        if target is None:
            with reader.keeping_open():
                result: dict[str, Any] | Path = _pieces.gathered(items)
        else:
            like = next(filter(None, (folders.model_folder(path) for path in paths[::-1] if path)), None)
            _output.write(target, items, reader, like, overwrite)
            result = target
    if mean.not_finite:
        culprits = [models[index].label for index in sorted(set(mean.not_finite.values()))]
        warn(
            f"the mean of {names(sorted(mean.not_finite))} has NaN or infinity, from {names(culprits)}. If the run "
            f"diverged there, leave those sources out."
        )
    if mean.overflowed:
        warn(f"the mean of {names(sorted(mean.overflowed))} overflows its dtype. Cast the sources to a wider one.")
    if left_out := models[-1].left_out:
        warn(f"{models[-1].label}: {_entries.left_out_warning(left_out)}")
    if mean.unequal:
        warn(
            f"{names(sorted(mean.unequal))} hold integers that differ between the sources, and are taken from the "
            f"last. If they are quantized weights, the result is not their mean: dequantize the sources first."
        )
    return result


def _detached(source: Any) -> Any:
    if isinstance(source, Mapping):
        return {key: _detached(value) for key, value in source.items()}
    return source.detach().to("cpu", copy=True) if isinstance(source, Tensor) and not source.is_meta else source


def _shares(weights: Weights, count: int) -> list[float]:
    """Each source's part of the mean."""
    if weights is None:
        return [1 / count] * count
    if isinstance(weights, numbers.Real):
        weights = schedules.Constant(arguments.fraction("weights, as a decay,", weights))
    if callable(weights):
        shares, left = [], 1.0
        for t in range(count, 1, -1):
            given_decay = weights(t, 1, t) if isinstance(weights, schedules.Schedule) else weights(t)
            decay = arguments.fraction(f"The schedule's decay at t={t}", given_decay)
            shares.append(left * (1 - decay))
            left *= decay
        return [left, *shares[::-1]]  # The first update copies.
    if isinstance(weights, str | Mapping) or not isinstance(weights, Iterable):
        raise TypeError(f"weights must be a list of numbers, a schedule or a decay, but is {weights!r}.")
    given = [arguments.real("Each of weights", weight) for weight in weights]
    if len(given) != count:
        raise ValueError(f"There are {len(given)} weights for {count} sources. Pass one for each.")
    if not all(map(math.isfinite, given)) or abs(math.fsum(given)) <= 1e-12 * max(map(abs, given)):
        raise ValueError(f"weights must be finite and not sum to 0, as they are divided by their sum, but are {given}.")
    total = math.fsum(given)
    return [weight / total for weight in given]


def _model(label: str, loaded: Any, key: str | None) -> _Model:
    state = _entries.as_state(loaded) or {}
    groups = _entries.groups(state)
    if key is not None:
        chosen = _entries.descend(state, key)
        if chosen is None or not _entries.weights_in(chosen[0]):
            raise ValueError(f"{label} has no weights under key={key!r}. Choose from {names(groups)}.")
        return _Model(label, key, _entries.weights_in(chosen[0]), _entries.left_out(chosen[0]))
    if not groups:
        raise ValueError(f"{label} holds no weights. Leave it out.")
    usual = [entry for entry in groups if entry.rpartition(".")[2] in _entries.MODEL_KEYS]
    usual = [entry for entry in usual if not _entries.names_an_average(entry)]
    entries = [entry for entry in usual if "." not in entry] or usual or list(groups)
    if len(entries) > 1:
        raise ValueError(f"{label} has several sets of weights: {names(entries)}. Choose one with key= (--key).")
    whole = (_entries.descend(state, entries[0]) or [{}])[0] if entries[0] else state
    return _Model(label, entries[0], groups[entries[0]], _entries.left_out(whole))


def _check_entries(models: list[_Model]) -> None:
    """A source that has lost its model must not be stood in for by its average, or by another network."""
    meanings = {
        "" if model.entry.rpartition(".")[2] in _entries.MODEL_KEYS and not _entries.names_an_average(model.entry)
        else model.entry: model
        for model in models
        if model.entry
    }  # fmt: skip
    if len(meanings) > 1:
        first, second, *_ = meanings.values()
        raise ValueError(
            f"{first.label} has its weights under {first.entry!r}, but {second.label} under {second.entry!r}. Choose "
            f"one entry with key= (--key), or pass the state dicts themselves."
        )


def _check_adapters(paths: list[Path]) -> None:
    configs = {path: files.read_json(file) for path in paths if (file := path / "adapter_config.json").is_file()}
    for setting in _ADAPTER_SETTINGS:
        values = [(path, config.get(setting) or None) for path, config in configs.items()]
        for path, value in values:
            if value != values[-1][1]:
                raise ValueError(
                    f"{setting} is {value!r} in {path}, but {values[-1][1]!r} in {values[-1][0]}. Merge each adapter "
                    f"into its model, and average those."
                )


def _complete_ties(states: list[dict[str, Any]]) -> None:
    """`torch.save` keeps every name of a tied tensor, and safetensors only one."""
    for ties in [_names.tied_names(state) for state in states]:
        for state in states:
            for tied in ties:
                if len(held := [key for key in tied if key in state]) == 1:
                    state.update(dict.fromkeys(tied, state[held[0]]))


def _columns(models: list[_Model], reader: Reader) -> dict[str, list[Any]]:
    """For each key of the last source, its value in every source. Wrappers may differ, but nothing else."""
    last, remedy = models[-1], "Average checkpoints of one model."
    states = [_entries.unwrapped(model.state) for model in models]
    if any(len(state) < len(model.state) for state, model in zip(states, models)):  # Two keys have become one.
        states = [dict(model.state) for model in models]
    own_names = list(states[-1])
    if any(state.keys() != states[-1].keys() for state in states):
        _complete_ties(states)
    for model, state in zip(models, states):
        if mismatch := difference(state, states[-1]):
            raise ValueError(f"{model.label} does not match {last.label}: it {mismatch}. {remedy}")
        for name, wanted in states[-1].items():
            if name.endswith("_extra_state"):
                continue
            value = state[name]
            try:
                _pieces.check_readable(name, value, reader)
            except ValueError as error:
                raise ValueError(f"{model.label}: {error}") from None
            if value.is_floating_point() and value.element_size() == 1:
                raise ValueError(f"{name!r} in {model.label} is quantized to {value.dtype}. Dequantize the sources.")
            for what, found, expected, advice in (
                ("shape", tuple(value.shape), tuple(wanted.shape), remedy),
                ("dtype", value.dtype, wanted.dtype, "Cast them to one dtype."),
            ):
                if found != expected:
                    raise ValueError(
                        f"{name!r} has {what} {found} in {model.label}, but {expected} in {last.label}. {advice}"
                    )
    return {
        key: [states[-1][name]] if name.endswith("_extra_state") else [state[name] for state in states]
        for key, name in zip(last.state, own_names)
    }
