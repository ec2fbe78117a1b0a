"""Which weights of a checkpoint `average` takes for the model, and which it leaves out."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from torch import nn

from .._base.errors import names
from . import _entries, _folders, _layouts
from ._entries import Source, State
from ._reader import Reader


@dataclass
class Model:
    """The weights in one source, not yet read, and where they are in it."""

    label: str
    checkpoint: Any  # All that the file held. The tensors of `weights` are the very objects in it.
    entry: str
    weights: State
    not_tensors: list[str]  # What lies among the weights, but cannot be averaged.
    others: list[str]  # The other sets of weights in the file and in its folder, which are not averaged.
    source: Path | None = None  # As it was given.
    file: Path | None = None  # The file, shard index or distributed checkpoint.
    metadata: dict[str, str] = field(default_factory=dict)
    like: Path | None = None  # The file again, if the config and the tokenizer beside it belong to it.


def load(source: Source, label: str, key: str | None, reader: Reader, exact: bool) -> Model:
    """`exact` is for `Reader.load`."""
    path = _entries.path_of(source)
    if path is None:
        return _in_checkpoint(label, source, key, {}, [])
    _folders.check_not_snapshots(path)
    file = path
    others: list[str] = []
    key_names_file = False
    if _is_folder(path):
        file, key_names_file, others = _in_folder(path, key)
    checkpoint = reader.load(file, exact=exact)
    # model.pt or ema.pt may have an entry of the same name, which is then meant too.
    if key and key_names_file and not _entries.descend(_entries.as_state(checkpoint) or {}, key):
        key = None
    model = _in_checkpoint(label, checkpoint, key, reader.metadata(file), others)
    model.source = path
    model.file = file
    if _is_its_folders_model(file, was_given=file == path):
        model.like = file
    return model


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not _folders.is_distributed(path)


def _is_its_folders_model(file: Path, was_given: bool) -> bool:
    """Whether the config beside these weights describes them, as it does not a value head or one of many files."""
    if was_given and not (_folders.is_usual(file) or _folders.is_index(file)):
        return False
    return _folders.usual_weights(file.parent) in (None, file)


def _in_folder(folder: Path, key: str | None) -> tuple[Path, bool, list[str]]:
    """The file that is meant, whether the key chose it, and the names of the other weights."""
    members = _folders.members(folder)
    members |= {path.name: path for path in members.values()}  # A file may be named with its suffix too.
    member = members[key] if key in members else _folders.weights(folder)
    foreign = [path for path in _folders.visible(folder) if path.suffix in _folders.FOREIGN_SUFFIXES]
    unused = {*members.values(), *foreign} - {member}
    others = sorted(path.name for path in unused if not _folders.is_training_state(path))
    if _is_folder(member):
        member, _, inner = _in_folder(member, None)
        others += inner
    return member, key in members, others


def _in_checkpoint(label: str, checkpoint: Any, key: str | None, metadata: dict[str, str], files: list[str]) -> Model:
    """`files` are the other weights in the checkpoint's folder."""
    with _entries.naming(label):
        state = _entries.checked_state(checkpoint)
    groups = _entries.groups(state)
    entry = _model_entry(label, groups) if key is None else key
    found = _entries.descend(state, entry) if entry else (state, {})
    if found is None or not _entries.weights_in(found[0]):
        choices = [*filter(None, _entries.likeliest_first(groups)), *files]
        remedy = f"Choose from {names(choices)}." if choices else "It is one set of weights, which needs no key."
        raise ValueError(f"{label} has no weights under key={key!r}. {remedy}")
    chosen, holder = found
    not_tensors = _entries.left_out(chosen)
    others = _other_weights(entry, groups, holder, not_tensors) + files
    return Model(label, checkpoint, entry, _weights(label, chosen, metadata), not_tensors, others, metadata=metadata)


def _weights(label: str, state: State, metadata: dict[str, str]) -> State:
    """The tensors of an entry. Of our own state, which has counters too, they are its averages by their paths."""
    for own in _layouts.recognise(state, [_layouts.own]):
        if own.problem:
            raise ValueError(f"{label}: {own.problem}")
        return cast(State, _layouts.with_ties(own, metadata).values)
    return _entries.weights_in(state)


def _other_weights(entry: str, groups: dict[str, State], holder: State, not_tensors: list[str]) -> list[str]:
    """The other groups, and the tensors beside the entry, that are worth naming to the user."""
    reported = tuple(_entries.join(entry, name) for name in not_tensors)
    others = [other for other in groups if other not in ("", entry) and not other.startswith(reported)]
    others = [other for other in others if _is_network(other, groups[other])]
    for name, value in holder.items():
        if isinstance(value, nn.Parameter) or (_entries.is_weight(value) and not _entries.names_statistics(name)):
            others.append(name)
    return others


def _is_network(entry: str, group: State) -> bool:
    """Whether a group of tensors is a network's weights, and not a log or the notes of a callback."""
    if entry.startswith("callbacks."):  # Of what Lightning's callbacks save, only an average counts.
        return _entries.names_an_average(entry)
    # A name such as "metrics" marks a log. But a head may be called "metric_fc", and it has a matrix.
    has_matrix = any(_entries.is_weight(value) and len(value.shape) > 1 for value in group.values())
    return has_matrix or not _entries.names_statistics(entry)


def _model_entry(label: str, groups: dict[str, State]) -> str:
    """The only set of weights, or the only one that is named as the model.

    A name that has other uses, such as "params" or that of a nested entry, counts only for the largest set.
    """
    if not groups:
        raise ValueError(f"{label} holds no weights. Leave it out.")
    named = [entry for entry in groups if _entries.is_named_as_model(entry)]
    choices = [entry for entry in named if "." not in entry] or named or list(groups)
    sizes = {entry: _entries.size(weights.values()) for entry, weights in groups.items()}
    rivals = [e for e in groups if sizes[e] > sizes[choices[0]] and not _entries.names_an_average(e)]
    if len(choices) > 1 or (rivals and choices[0] not in _entries.SURE_MODEL_KEYS):
        listed = ", ".join(map(repr, _entries.likeliest_first(groups)[:8]))
        raise ValueError(f"{label} has several sets of weights: {listed}. Choose one with key= (--key).")
    return choices[0]
