"""`average`: the weighted mean of saved checkpoints."""

import json
import math
import numbers
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, overload

from torch import Tensor
from tqdm import tqdm

from .. import schedules
from .._base import arguments
from .._base.errors import names, warn
from . import _adapters, _entries, _folders, _formats, _keeping, _matching, _models, _numbering, _side_files, _tensors
from ._entries import Source
from ._mean import Mean
from ._models import Model
from ._output import Output
from ._reader import Reader, agreed

Weights = Iterable[float] | Callable[[int], float] | float | None

# A decay that leaves the oldest source more of the mean than this was most likely meant per training step.
_MOST_OF_THE_OLDEST = 0.8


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
    raw: bool = False,
    keep_layout: bool = False,
    overwrite: bool = False,
    trusted: bool = False,
    progress: bool = True,
) -> dict[str, Any] | Path:
    """Compute the weighted mean of the models in several checkpoints.

    Use it when a run kept no average, or to merge runs that were fine-tuned from one model. Each tensor of the
    result is `sum(w * x) / sum(w)` over the sources, computed in at least float32. Integers come from the last
    source. Tensors are read one at a time, so with safetensors files the models need not fit in memory.

    Args:
        sources: State dicts, training checkpoints, files or folders, oldest first.
        weights: A number for each source, which may be negative, or None for equal ones. A schedule or a decay gives
            the average that one update with each source would have made.
        out: Where to write the result: a .safetensors or .pt file, or else a folder, which also gets the last
            source's configs, tokenizer, processors and model code, and the files that those name.
        key: The entry that holds the model, if a checkpoint has several. In a folder, it is a file or a subfolder.
            Dots reach further in, also into a prefix of the names, as in "state_dict.ema.ema_model".
        raw: Take the raw weights of checkpoints that were written with one of our callbacks, whose model may be the
            average. It excludes `key` and `keep_layout`.
        keep_layout: Whether to give the last source's whole checkpoint with the mean in place of its weights, so
            that the code that wrote it loads it. `out` must then be a file for a file, and a folder for a folder.
        overwrite: Whether to replace an earlier result at `out`. Other files in a folder stay. A source, and a
            folder with another model or with training state, are never replaced.
        trusted: Whether to allow real unpickling, which can run any code. Before torch 2.10, every pickle needs it.
        progress: Whether to show a progress bar, and to name what was left out.

    Returns:
        The mean as a `state_dict`, or with `keep_layout` as a checkpoint. With `out`, the path that was written.

    Raises:
        ValueError: If the sources differ in their keys, shapes or dtypes, or their mean would not be a whole,
            working model. Nothing is written then.

    Examples:
        >>> import torch
        >>> from emapytree import checkpoints
        >>> sources = [{"w": torch.tensor([1.0, 2.0])}, {"w": torch.tensor([3.0, 2.0])}]
        >>> checkpoints.average(sources, progress=False)
        {'w': tensor([2., 2.])}
        >>> checkpoints.average(sources, [3, 1], progress=False)
        {'w': tensor([1.5000, 2.0000])}
    """
    if isinstance(sources, str | os.PathLike | Mapping | set | frozenset) or not isinstance(sources, Iterable):
        raise TypeError(f"sources must be a list of checkpoints, oldest first, but is a {type(sources).__name__}.")
    # A generator may give one model's `state_dict()` again and again, with other values in it each time.
    listed = list(map(_detached, sources) if isinstance(sources, Iterator) else sources)
    if not listed:
        raise ValueError("sources is empty. Check the path or the pattern that should have listed the checkpoints.")
    _entries.check_key(key)
    keep_layout = arguments.flag("keep_layout", keep_layout)
    output = None if out is None else Output(out, overwrite, map(_entries.path_of, listed))
    result, left_out = run(
        listed, weights, output, key, raw=raw, keep_layout=keep_layout, trusted=trusted, progress=progress
    )
    if progress and left_out:
        print(left_out, file=sys.stderr)
    return result


def run(
    sources: Sequence[Source],
    weights: Weights,
    output: Output | None,
    key: str | None,
    *,
    keep_layout: bool,
    trusted: bool,
    progress: bool,
    distinct: bool = False,
    raw: bool = False,
) -> tuple[dict[str, Any] | Path, str]:
    """The result of `average`, and a report of what it left out. With `distinct`, no two sources may be equal."""
    if raw and (key is not None or keep_layout):
        raise ValueError("raw (--raw) gives the mean of the raw weights as a model. Leave key and keep_layout out.")
    paths = [_entries.path_of(source) for source in sources]
    if callable(weights) or isinstance(weights, numbers.Real):
        _check_oldest_first([path for path in paths if path])
    shares = _shares(weights, len(sources))
    with Reader(trusted) as reader:
        models = []
        for index, (source, path) in enumerate(zip(sources, paths)):
            is_kept = keep_layout and index == len(sources) - 1
            models.append(_models.load(source, str(path or f"sources[{index}]"), key, reader, keep_layout, is_kept))
            if raw:
                models[-1].take_raw_weights(source, reader)
            elif not keep_layout:
                models[-1].complete()
        columns = _matching.columns(models)
        if keep_layout:
            _keeping.check(models[-1], output)
        _check_whole(models, key, keep_layout, trusted)
        _check_labels(models)
        _adapters.check(models, columns, shares)
        _matching.check_distinct(models, columns, shares, strictly=distinct)
        total = sum(_tensors.nbytes(column[-1]) for name, column in columns.items() if "_extra_state" not in name)
        with tqdm(total=total, desc="average", unit="B", unit_scale=True, disable=not progress, leave=False) as bar:
            mean = Mean(shares, [model.label for model in models], bar.update)
            state = {name: mean.of(name, column) for name, column in columns.items()}
            state = _entries.with_versions(state, models[-1].weights)
            result: dict[str, Any] | Path
            if output is not None:
                _write(output, state, models, reader, keep_layout)
                result = output.path
            else:
                result = _keeping.checkpoint_with(state, models[-1]) if keep_layout else _entries.copied(state)
            bar.leave = True  # After a refusal, no bar stays above the error.
    last = models[-1]
    report = [f"Did not average {names(others)}."] if (others := last.networks + last.averages) else []
    if output and not output.is_file and not keep_layout:
        report += _side_files.report(last.like, last.folders)
    return result, " ".join(report)


def _write(output: Output, state: dict[str, Any], models: list[Model], reader: Reader, keep_layout: bool) -> None:
    last = models[-1]
    metadata = agreed(model.metadata for model in models)
    if _adapters.METADATA in last.metadata:  # Its scales agree, but it lists a set in any order.
        metadata[_adapters.METADATA] = last.metadata[_adapters.METADATA]
    if keep_layout and output.is_file:
        return output.write_file(_keeping.file(state, last, metadata, output.path), reader)
    if keep_layout:
        return output.write_folder(_keeping.folder(state, last, metadata), reader)
    metadata.pop("tied", None)  # Our own note, about keys that the result does not have.
    if output.is_file:
        return output.write_file(_formats.writer(state, metadata), reader)
    described = next((model for model in reversed(models) if model.like), last)
    if described.like and described.like != described.file:
        state = _formats.as_saved(state, reader.load(described.like), described.like)
    return output.write_folder(_formats.model_folder(state, metadata, described.like), reader)


def _check_oldest_first(paths: list[Path]) -> None:
    """`sorted` puts step-10 before step-9, and a glob has no order at all."""
    ranks = _numbering.ranks(paths) if len(paths) > 1 else None
    if ranks and ranks != sorted(ranks):
        raise ValueError(
            f"A decay needs the sources oldest first, and by their names {names(map(str, paths))} are not. Sort them "
            f"by their steps, or pass a weight for each."
        )


def _check_whole(models: list[Model], key: str | None, keep_layout: bool, trusted: bool) -> None:
    """Where no key chooses, the user means all the networks. An average beside the model is no missing part of it."""
    last = models[-1]
    in_folder = _models.networks_in_folder(models, trusted)
    if keep_layout:
        if kept := in_folder + ([] if last.by_key else last.networks + last.averages):
            warn(
                f"{last.label} also has weights in {names(kept)}, which are kept as they are. If your code loads "
                f"those, average them with key= (--key)."
            )
        return
    found = [(model.label, model.entry, model.networks) for model in models if not model.by_key]
    if last.file:
        found.append((last.label, last.file.name, in_folder))
    for label, own, others in found:
        if others:
            raise ValueError(
                f"{label} has weights in {names(others)} beside {own!r}, which the result would lack. Average each "
                f"on its own, as with key={_entries.join(key or '', own)!r} (--key), or pass keep_layout=True "
                f"(--keep-layout)."
            )


def _check_labels(models: list[Model]) -> None:
    """Classifiers that number their classes differently have the same shapes, but rows of other meanings."""
    seen: dict[str, str] = {}
    for model in models:
        if model.like and (labels := _folders.read_json(model.like.parent / "config.json").get("id2label")):
            seen.setdefault(json.dumps(labels, sort_keys=True), model.label)
    if len(seen) > 1:
        raise ValueError(f"{names(seen.values())} differ in id2label. Average only models with the same classes.")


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
        shares = []
        left = 1.0
        for t in range(count, 1, -1):
            given_decay = weights(t, 1, t) if isinstance(weights, schedules.Schedule) else weights(t)
            decay = arguments.fraction(f"The schedule's decay at t={t}", given_decay)
            shares.append(left * (1 - decay))
            left *= decay
        if count > 1 and left > _MOST_OF_THE_OLDEST:
            warn(
                f"the oldest of the {count} sources makes {left:.1%} of the mean, because the decay is applied once "
                f"for each checkpoint. For a decay of d per step and checkpoints n steps apart, pass d**n."
            )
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
