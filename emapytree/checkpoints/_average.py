"""`average`: the weighted mean of saved checkpoints."""

import math
import numbers
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, overload

from torch import Tensor

from .. import schedules
from .._base import arguments
from .._base.errors import names, warn
from . import _entries, _formats, _keeping, _matching, _models, _tensors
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
        weights: A number for each source, or None for equal ones. A schedule or a decay gives the average that one
            update with each source would have made.
        out: Where to write the result: a .safetensors or .pt file, or else a folder, which also gets the last
            source's config and tokenizer.
        key: The entry that holds the model, if a checkpoint has several. In a folder, it is a file or a subfolder.
        keep_layout: Whether to give the last source's whole checkpoint with the mean in place of its weights, so
            that the code that wrote it loads it.
        overwrite: Whether to replace an earlier result at `out`. Other files in a folder stay.
        trusted: Whether to allow real unpickling, which can run any code.
        progress: Whether to show a progress bar.

    Returns:
        The mean as a `state_dict`, or with `keep_layout` as a checkpoint. With `out`, the path that was written.

    Raises:
        ValueError: If the sources differ in their keys, shapes or dtypes, or it is unclear which entry is the model.

    Examples:
        >>> import torch
        >>> from emapytree import checkpoints
        >>> sources = [{"w": torch.tensor([1.0, 2.0])}, {"w": torch.tensor([3.0, 2.0])}]
        >>> checkpoints.average(sources, progress=False)
        {'w': tensor([2., 2.])}
        >>> checkpoints.average(sources, [3, 1], progress=False)
        {'w': tensor([1.5000, 2.0000])}
    """
    from tqdm import tqdm

    if isinstance(sources, str | os.PathLike | Mapping | set | frozenset) or not isinstance(sources, Iterable):
        raise TypeError(f"sources must be a list of checkpoints, oldest first, but is a {type(sources).__name__}.")
    # A generator may give one model's `state_dict()` again and again, with other values in it each time.
    listed = list(map(_detached, sources) if isinstance(sources, Iterator) else sources)
    if not listed:
        raise ValueError("sources is empty. Check the path or the pattern that should have listed the checkpoints.")
    shares = _shares(weights, len(listed))
    _entries.check_key(key)
    keep_layout = arguments.flag("keep_layout", keep_layout)
    paths = [_entries.path_of(source) for source in listed]
    output = None if out is None else Output(out, overwrite, paths)
    with Reader(trusted) as reader:
        models = []
        for index, (source, path) in enumerate(zip(listed, paths)):
            is_kept = keep_layout and index == len(listed) - 1
            models.append(_models.load(source, str(path or f"sources[{index}]"), key, reader, exact=is_kept))
        columns = _matching.columns(models)
        if keep_layout:
            _keeping.check(models[-1], output)
        _warn_of_repeats(models)
        _warn_of_left_out(models, key, keep_layout)
        summed = [column[-1] for name, column in columns.items() if not name.endswith("_extra_state")]
        total = sum(map(_tensors.nbytes, summed))
        with tqdm(total=total, desc="average", unit="B", unit_scale=True, disable=not progress) as bar:
            mean = Mean(shares, [model.label for model in models], bar.update)
            state = {name: mean.of(name, column) for name, column in columns.items()}
            state = _entries.with_versions(state, models[-1].weights)
            result: dict[str, Any] | Path
            if output is not None:
                _write(output, state, models, reader, keep_layout)
                result = output.path
            elif keep_layout:
                result = _keeping.checkpoint_with(state, models[-1])
            else:
                result = _entries.copied(state)
    mean.warn()
    return result


def _write(output: Output, state: dict[str, Any], models: list[Model], reader: Reader, keep_layout: bool) -> None:
    last = models[-1]
    metadata = agreed(model.metadata for model in models)
    if _matching.ADAPTER_METADATA in last.metadata:  # Its scales agree, but it lists a set in any order.
        metadata[_matching.ADAPTER_METADATA] = last.metadata[_matching.ADAPTER_METADATA]
    if not keep_layout:
        metadata.pop("tied", None)  # Our own note, about keys that the result does not have.
    with output.writing(reader) as path:
        if keep_layout:
            _keeping.write(path, state, last, metadata)
        elif output.is_file:
            _formats.write_file(path, state, metadata)
        else:
            like = next((model.like for model in reversed(models) if model.like), None)
            _formats.write_model_folder(path, state, metadata, like)


def _warn_of_repeats(models: list[Model]) -> None:
    """A path that is given twice is meant twice. A link such as last.pt is most likely not."""
    first_labels: dict[str, str] = {}
    for model in models:
        if model.source:
            first = first_labels.setdefault(os.path.realpath(model.source), model.label)
            if first != model.label:
                warn(f"{first} and {model.label} are one checkpoint, which counts twice. Leave one out.")


def _warn_of_left_out(models: list[Model], key: str | None, keep_layout: bool) -> None:
    last = models[-1]
    if last.not_tensors:
        warn(f"{last.label}: {_entries.left_out_warning(last.not_tensors)}")
    if key is not None:
        return
    if keep_layout:
        if last.others:
            warn(
                f"{last.label} also has weights in {names(last.others)}, which are kept as they are. If your code "
                f"loads those, average them with key= (--key)."
            )
        return
    # An average that was saved beside the model is no missing part of it.
    labels = {other: model.label for model in models for other in model.others if not _entries.names_an_average(other)}
    if labels:
        warn(
            f"the weights in {names(labels)} of {names(dict.fromkeys(labels.values()))} are left out. Average each "
            f"separately, with key= (--key)."
        )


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
