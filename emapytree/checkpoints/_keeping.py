"""`keep_layout`: the last source's whole checkpoint, with the mean in place of its weights."""

import copy
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from ..integration import AVERAGED_FILE, RAW_FILE
from . import _entries, _folders, _formats, _lightning
from ._entries import State
from ._models import Model
from ._output import Output
from ._tensors import AnyTensor


def check(last: Model, output: Output | None) -> None:
    """Refuse a layout that cannot be kept, before any work is done."""
    if last.file and last.file.is_dir():
        raise ValueError(
            f"{last.label} is a distributed checkpoint, whose layout cannot be kept. Leave keep_layout out."
        )
    if output is None:
        return
    if last.source and (last.source.is_dir() or _folders.is_index(last.source)):
        kind, fits = "a folder", not output.is_file
    elif _entries.is_flat(last.checkpoint):
        kind, fits = "a file", output.is_file
    else:
        kind, fits = "a file of torch.save, such as mean.pt", output.is_file and output.path.suffix != ".safetensors"
    if not fits:
        raise ValueError(f"To keep the layout of {last.label}, out (-o) must name {kind}, but is {output.path}.")


def checkpoint_with(mean: State, last: Model) -> Any:
    """A copy of the last source, tied to no file, with the mean in it."""
    values = _entries.copied(mean)
    # deepcopy takes what its memo has for an object in place of a copy, wherever in the checkpoint that object is.
    memo = {id(last.weights[key]): value for key, value in values.items() if isinstance(value, AnyTensor)}
    try:
        whole = copy.deepcopy(last.checkpoint, memo)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"{last.label} cannot be copied ({error}). Save it, and pass the file.") from error
    _load_into_module(whole, last, values)
    if last.entry == "state_dict" and isinstance(whole, Mapping):
        for _, _, state in _lightning.saved_states(whole):
            state.pop("raw", None)  # Our callback would load these over the mean.
    return whole


def _load_into_module(whole: Any, last: Model, values: State) -> None:
    """A pickled module's `state_dict` is made anew at each call, so the copy has not received the mean."""
    module, prefix = whole, last.entry
    while prefix and not isinstance(module, nn.Module):
        state = _entries.as_state(module) or {}
        name = next((name for name in state if f"{prefix}.".startswith(f"{name}.")), None)
        if name is None:
            break
        module, prefix = state[name], prefix[len(name) + 1 :]
    if isinstance(module, nn.Module):
        module.load_state_dict(module.state_dict() | {_entries.join(prefix, key): x for key, x in values.items()})
    elif not isinstance(module, Mapping | list | tuple):
        raise ValueError(
            f"{last.label} has its weights in a {type(module).__name__}, into which the mean cannot be put. Leave "
            f"keep_layout out."
        )


def folder(mean: State, last: Model, metadata: Mapping[str, str]) -> _formats.Plan:
    """All the files of the source's folder."""
    assert last.source and last.file
    source = last.source if last.source.is_dir() else last.source.parent
    held = {path for member in _folders.visible(source) for path in (member, *member.rglob("*")) if path.is_file()}
    if _folders.is_usual(last.file):  # Our callback would load the raw weights over the mean.
        held -= {last.file.with_name(RAW_FILE), last.file.with_name(AVERAGED_FILE)}
    plan = _formats.copies(held, source)
    if not _folders.is_index(last.file):
        return plan | {last.file.relative_to(source): file(mean, last, metadata, last.file)}
    tensors = _flat_with(mean, last)
    for shard, keys in _folders.shards(last.file).items():
        plan[shard.relative_to(source)] = _formats.writer({key: tensors[key] for key in keys}, metadata)
    return plan


def file(mean: State, last: Model, metadata: Mapping[str, str], name: Path) -> Callable[[Path], None]:
    """Writes the source's one file, in the format that `name` says."""
    if name.suffix.lower() == ".safetensors":
        return _formats.writer(_flat_with(mean, last), metadata)
    return lambda path: _formats.write_pickle(path, checkpoint_with(mean, last))


def _flat_with(mean: State, last: Model) -> dict[str, Any]:
    """Like `checkpoint_with` for a flat dict of tensors, but nothing is read yet."""
    by_id = {id(last.weights[key]): value for key, value in mean.items()}
    return {key: by_id.get(id(value), value) for key, value in last.checkpoint.items()}
