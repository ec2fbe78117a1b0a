"""Which weights of a checkpoint `average` takes for the model, and which it leaves out."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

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
        return _in_checkpoint(label, source, key, {})
    _folders.check_not_snapshots(path)
    file = path
    others: list[str] = []
    if _is_folder(path):
        file, key, others = _in_folder(path, key)
    checkpoint = reader.load(file, exact=exact)
    model = _in_checkpoint(label, checkpoint, key, reader.metadata(file))
    model.source = path
    model.file = file
    model.others += others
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


def _in_folder(folder: Path, key: str | None) -> tuple[Path, str | None, list[str]]:
    """The file that is meant, the key if it is still to be looked up in that, and the names of the other weights."""
    members = _folders.members(folder)
    is_chosen = key in members and key not in _entries.MODEL_KEYS and members[key] != _folders.usual_weights(folder)
    member = members[key] if key and is_chosen else _folders.weights(folder)
    foreign = [x for x in _folders.visible(folder) if x.suffix in _folders.FOREIGN_SUFFIXES]
    others = [x.name for x in [*members.values(), *foreign] if x != member and not _folders.is_training_state(x)]
    if is_chosen or (key is not None and members.get(key) == member and member.is_dir()):
        key = None
    if _is_folder(member):
        member, _, inner = _in_folder(member, None)
        others += inner
    return member, key, others


def _in_checkpoint(label: str, checkpoint: Any, key: str | None, metadata: dict[str, str]) -> Model:
    with _entries.naming(label):
        state = _entries.checked_state(checkpoint)
    groups = _entries.groups(state)
    entry = _model_entry(label, groups) if key is None else key
    whole, holder = (state, {}) if not entry else _entries.descend(state, entry) or ({}, {})
    weights = _entries.weights_in(whole)
    if not weights:
        choices = _entries.likeliest_first(groups)
        remedy = f"Choose from {names(choices)}." if any(choices) else "It is one set of weights, which needs no key."
        raise ValueError(f"{label} has no weights under key={key!r}. {remedy}")
    not_tensors = _entries.left_out(whole)
    among_weights = tuple(_entries.join(entry, name) for name in not_tensors)
    others = [other for other in groups if other and other != entry and not other.startswith(among_weights)]
    others += [name for name, value in holder.items() if _entries.is_weight(value) and not name.startswith(f"{entry}.")]
    others = [other for other in others if not _entries.names_statistics(other) and not other.startswith("callbacks.")]
    for own in _layouts.recognise(whole, [_layouts.own]):  # Our state has counters too, and keys of its own.
        if own.problem:
            raise ValueError(f"{label}: {own.problem}")
        weights = dict(_layouts.with_ties(own, metadata).values)  # type: ignore[arg-type]
    return Model(label, checkpoint, entry, weights, not_tensors, others, metadata=metadata)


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
