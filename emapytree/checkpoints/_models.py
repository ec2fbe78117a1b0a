"""Which weights of a checkpoint `average` takes for the model, and which it leaves out."""

import filecmp
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from torch import nn

from .._base.errors import names
from ..integration import path_of_key
from . import _entries, _extract, _folders, _formats, _layouts, _names, _search, _side_files
from ._entries import Source, State
from ._reader import Reader

# What repeats a folder's model: the Trainer's and DeepSpeed's checkpoints, and other formats and variants of its file.
_SAME_MODEL = re.compile(
    r"checkpoint-\d+|global_step\d+|(diffusion_)?(pytorch_)?model(_fsdp\w*|\..*)+|consolidated\..*"
)


@dataclass
class Model:
    """The weights in one source, not yet read, and where they are in it."""

    label: str
    checkpoint: Any  # All that the file held. The tensors of `weights` are the very objects in it.
    entry: str
    weights: State
    networks: list[str]  # The other networks in the file, which are not averaged.
    averages: list[str]  # The other averages in it.
    raw: State  # If the weights are an average, the model that was saved beside it.
    by_key: bool  # Whether `key` chose the entry, so that the other networks in the file are not meant.
    source: Path | None = None  # As it was given.
    folders: list[Path] = field(default_factory=list)  # Those on the way to the file in which `key` chose nothing.
    file: Path | None = None  # The file, shard index or distributed checkpoint.
    metadata: dict[str, str] = field(default_factory=dict)
    like: Path | None = None  # The weights to which the config and the tokenizer of this model belong.

    def complete(self) -> None:
        """Give an average the buffers and the frozen weights of its model."""
        if self.raw:
            found = _layouts.Candidate("", self.weights, raw=self.raw, exact_names=True)
            with _entries.naming(self.label):
                self.weights = _entries.with_versions(_names.from_file(found)[0], self.weights, self.raw)

    def take_raw_weights(self, source: Source, reader: Reader) -> None:
        """Put the raw weights in place of those of the checkpoint's model, under the same names."""
        raw = _extract.find_raw(source, None, reader).weights(None)
        if self.folders and self.file:
            raw = _formats.as_saved(raw, self.weights, self.file)
        else:
            raw = {key: raw[path_of_key(key)] for key in self.weights}
        self.weights = _entries.with_versions(raw, self.weights)


def load(source: Source, label: str, key: str | None, reader: Reader, keep_layout: bool, exact: bool) -> Model:
    """`exact` is for `Reader.load`."""
    path = _entries.path_of(source)
    if path is None:
        return _in_checkpoint(label, source, key, {}, keep_layout)
    _folders.check_not_snapshots(path)
    file, inner_key, folders = _in_folder(path, key)
    checkpoint = reader.load(file, exact=exact)
    state = _entries.as_state(checkpoint) or {}
    # model.pt or ema.pt may have an entry of the same name, which is then meant too.
    if key and _entries.descend(state, key):
        inner_key = key
    model = _in_checkpoint(label, checkpoint, inner_key, reader.metadata(file), keep_layout)
    model.source, model.file, model.folders = path, file, folders
    is_ours = bool(_layouts.recognise(state, [_layouts.own]))
    usual = reader.model_beside_average(file.parent)
    if usual in (None, file):
        # The config beside a file that was given does not describe it if it is one of many.
        model.like = file if file != path or _folders.is_usual(file) or _folders.is_index(file) else None
    elif usual and (is_ours or file != path):
        raw = _entries.weights_in(_entries.as_state(reader.load(usual)) or {})
        is_its_average = is_ours or _entries.names_an_average(file.stem)
        model.raw = raw if is_its_average else {}
        model.like = usual if is_its_average or raw.keys() == model.weights.keys() else None
    return model


def _in_folder(path: Path, key: str | None) -> tuple[Path, str | None, list[Path]]:
    """The file that is meant, what is left of the key for its entries, and the folders passed with no key left."""
    if not _folders.is_plain_folder(path):
        return path, key, []
    members = _folders.members(path) | _folders.registered(path)
    members |= {member.name: member for member in members.values()}  # A file may be named with its suffix too.
    for name in sorted(members, key=len, reverse=True):
        if key is not None and f"{key}.".startswith((f"{name}.", f"{name}/")):
            return _in_folder(members[name], key[len(name) + 1 :] or None)
    file, inner_key, folders = _in_folder(_folders.weights(path), key)
    return file, inner_key, [path, *folders] if key is None else folders


def networks_in_folder(models: list[Model], trusted: bool) -> list[str]:
    """The other networks in the last source's folder. One that a config names, and all sources share, is copied."""
    source, file = models[-1].source, models[-1].file
    if not source or not file or not models[-1].folders:
        return []
    copied = _side_files.needed(file)
    found = []
    for folder in models[-1].folders:
        for name, path in (_folders.members(folder) | _folders.registered(folder)).items():
            if file.is_relative_to(path) or _entries.names_an_average(name) or _SAME_MODEL.fullmatch(path.name):
                continue
            held = _folders.usual_weights(path) or path
            twins = [model.source / held.relative_to(source) for model in models if model.source]
            is_shared = held in copied and all(twin.is_file() and filecmp.cmp(twin, held, False) for twin in twins)
            if not is_shared and _holds_a_network(path, trusted):
                found.append(name)
    return found


def _holds_a_network(path: Path, trusted: bool) -> bool:
    try:
        with Reader(trusted) as reader:
            groups = _entries.groups(_entries.checked_state(reader.load(path)))
    except (OSError, ValueError):
        return not _folders.is_training_state(path)
    return any(_is_network(entry, group) and not _is_average(entry, group) for entry, group in groups.items())


def _in_checkpoint(label: str, checkpoint: Any, key: str | None, metadata: dict[str, str], keep_layout: bool) -> Model:
    with _entries.naming(label):
        state = _entries.checked_state(checkpoint)
    groups = _entries.groups(state)
    if any("_packed_params" in entry for entry in groups):
        raise ValueError(f"{label} has packed quantized weights, which have no mean. Average before you quantize.")
    entry = _model_entry(label, groups) if key is None else key
    found = _entries.descend(state, entry) if entry else (state, {})
    if key and found and not keep_layout and _is_another_librarys_average(found[0]):
        with _entries.naming(label):
            named, _ = _names.from_file(_search.choose(state, key, (), accept_plain=False))
        return Model(label, checkpoint, entry, named, [], [], {}, by_key=True, metadata=metadata)
    if found is None or not _entries.weights_in(found[0]):
        choices = names(filter(None, _entries.likeliest_first(groups)))
        remedy = f"Choose from {choices}." if choices else "Leave key out, or name a file or a subfolder."
        raise ValueError(f"{label} has no weights under key={key!r}. {remedy}")
    chosen, holder = found
    if key != "" and (problem := _entries.not_flat(chosen)):
        raise ValueError(f"{label}: {problem}")
    others = [other for other in groups if other not in ("", entry) and _is_network(other, groups[other])]
    averages = [other for other in others if _is_average(other, groups[other])]
    networks = [other for other in others if other not in averages]
    for name, value in holder.items():
        if isinstance(value, nn.Parameter) or (_entries.is_weight(value) and not _entries.names_statistics(name)):
            networks.append(name)
    average = _layouts.Candidate("", chosen, by_name_alone=True)
    raw = _search.raw_beside(average, _entries.last_key(entry), holder) if _is_average(entry, chosen) else {}
    weights = _weights(label, chosen, metadata)
    return Model(label, checkpoint, entry, weights, networks, averages, raw, key is not None, metadata=metadata)


def _is_another_librarys_average(state: State) -> bool:
    """Such a state has counters and maybe the raw model too, or no names, so that no model could load its mean."""
    return any(not found.layout.startswith("emapytree") for found in _layouts.recognise(state, _layouts.WHOLE))


def _weights(label: str, state: State, metadata: dict[str, str]) -> State:
    """The tensors of an entry. Of our own state, which has counters too, they are its averages by their paths."""
    for own in _layouts.recognise(state, [_layouts.own]):
        if own.problem:
            raise ValueError(f"{label}: {own.problem}")
        return cast(State, _layouts.with_ties(own, metadata).values)
    return _entries.weights_in(state)


def _is_average(entry: str, group: State) -> bool:
    """Whether a group is another copy of a model, kept by something that averages it."""
    is_listed = _entries.last_key(entry) in ("shadow_params", "collected_params", "current_model_state")
    return is_listed or _entries.names_an_average(entry) or bool(_layouts.recognise(group, _layouts.WHOLE))


def _is_network(entry: str, group: State) -> bool:
    """Whether a group of tensors is a network's weights, and not a log or the notes of a callback."""
    if entry.startswith("callbacks."):  # Of what Lightning's callbacks save, only an average counts.
        return _entries.names_an_average(entry)
    # A name such as "metrics" marks a log. But a head may be called "metric_fc", and it has a matrix.
    weights = {_entries.join(entry, key): value for key, value in group.items() if _entries.is_weight(value)}
    return any(len(value.shape) > 1 or not _entries.names_statistics(key) for key, value in weights.items())


def _model_entry(label: str, groups: dict[str, State]) -> str:
    """The only set of weights, or the only one that is named as the model."""
    if not groups:
        raise ValueError(f"{label} holds no weights. Leave it out.")
    choices = [entry for entry in groups if entry in _entries.SURE_MODEL_KEYS]
    networks = [entry for entry, group in groups.items() if _is_network(entry, group) and not _is_average(entry, group)]
    # A name that has other uses, such as "params" or that of a nested entry, counts only for the one network.
    if not choices and len(networks) == 1 and _entries.is_named_as_model(networks[0]):
        choices = networks
    if len(choices := choices or list(groups)) > 1:
        listed = ", ".join(map(repr, _entries.likeliest_first(groups)[:8]))
        raise ValueError(f"{label} has several sets of weights: {listed}. Choose one with key= (--key).")
    return choices[0]
