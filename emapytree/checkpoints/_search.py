"""Look through a checkpoint for averages, and choose the one that is meant."""

import dataclasses
import itertools
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from .._base.errors import names
from . import _entries, _layouts
from ._entries import State, join, under
from ._layouts import Candidate
from ._tensors import AnyTensor


def choose(state: State, key: str | None, paths: Collection[str], accept_plain: bool) -> Candidate:
    """`paths` are the model's own, which mark nothing. With `accept_plain`, a bare `state_dict` is the average."""
    found = _search(state, False, paths)
    if key is not None:
        found = _chosen(state, key, found, paths)
    elif not found:
        found = _unmarked(state, accept_plain)
    if len(found) > 1:
        found.sort(key=lambda candidate: -_entries.size(_tensors_of(candidate)))
        listed = ", ".join(f"{candidate.entry!r} ({candidate.layout})" for candidate in found)
        raise ValueError(f"It has several averages: {listed}. Choose one with key= (--key).")
    if found[0].problem:
        raise ValueError(found[0].problem)
    if key is None and found[0].by_name_alone:
        _check_not_stray(found[0], state)
    return found[0]


def _tensors_of(candidate: Candidate) -> Iterable[Any]:
    return candidate.values.values() if isinstance(candidate.values, Mapping) else candidate.values


def _check_not_stray(found: Candidate, state: State) -> None:
    """Codebook statistics are called "ema" too. Beside a model, an average must look like some of the other weights."""
    groups = _entries.groups(state)
    others = {entry: group for entry, group in groups.items() if not f"{entry}.".startswith(f"{found.entry}.")}
    size = _entries.size(_tensors_of(found))
    has_model = any(e in _entries.SURE_MODEL_KEYS or _entries.size(others[e].values()) > size for e in others)
    if has_model and not any(_resembles(found, group) for group in others.values()):
        choices = names(dict.fromkeys([*_entries.likeliest_first(others), found.entry]))
        raise ValueError(
            f"{found.entry!r} is named as an average, but its tensors are not those of the weights beside it. If one "
            f"of {choices} is the average, choose it with key= (--key)."
        )


def _resembles(found: Candidate, weights: State) -> bool:
    """Whether most of an average is in tensors that have the shape and the last word of one of these weights."""
    if isinstance(found.values, list):
        shapes = {value.shape for value in weights.values() if isinstance(value, AnyTensor)}
        alike = [value for value in found.values if value.shape in shapes]
    else:
        marks = {_mark(key, value) for key, value in weights.items()}
        alike = [value for key, value in found.values.items() if _mark(key, value) in marks]
    return 2 * _entries.size(alike) > _entries.size(_tensors_of(found))


def _mark(key: str, value: Any) -> tuple[str, Any]:
    return re.split(r"[\W_]", key)[-1], getattr(value, "shape", None)


def _chosen(state: State, key: str, found: list[Candidate], paths: Collection[str]) -> list[Candidate]:
    chosen = [candidate for candidate in found if candidate.entry == key]
    chosen = chosen or [c for c in found if c.entry.endswith((f":{key}", f"-{key}", f".{key}"))]
    chosen = chosen or _layouts.own_lightning(state, only=key)
    chosen = chosen or [candidate for candidate in found if candidate.entry.startswith(f"{key}.")]
    if not chosen and (entries := _entries.descend(state, key)):
        chosen = [_placed(candidate, key, entries[1]) for candidate in _search(entries[0], True, paths)]
    if not chosen:
        choices = [candidate.entry for candidate in found] or _entries.likeliest_first(_entries.groups(state))
        raise ValueError(f"It has no weights under key={key!r}. Choose from {names(choices) or 'another file'}.")
    return chosen


def _unmarked(state: State, accept_plain: bool) -> list[Candidate]:
    groups = _entries.groups(state)
    if not groups:
        raise ValueError("It holds no weights. Pass the state that has the average.")
    if accept_plain and list(groups) == [""]:
        return [Candidate("a model's state_dict", groups[""])]
    keys = [join(entry, key) for entry, group in groups.items() for key in group]
    if named := list(filter(_entries.names_an_average, keys)):
        raise ValueError(
            f"It holds no average in a known layout, though {names(named)} are named like one. Load it with the code "
            f"that wrote it, and save the averaged model's state_dict."
        )
    if list(groups) == [""]:
        raise ValueError(
            "It holds no average, only one set of weights with nothing to mark it as one. If they are the average, "
            "as in a model that our callbacks saved, load them as they are."
        )
    choices = sorted(_entries.likeliest_first(groups), key=_entries.is_named_as_model)
    raise ValueError(
        f"It holds no average in a known layout. If one of {names(choices)} is the average, as in a model that was "
        f"saved while it held the average, choose it with key= (--key)."
    )


def _search(state: State, marked: bool, paths: Collection[str]) -> list[Candidate]:
    """`marked` says that a key on the way here named an average."""
    is_the_model = bool(paths) and all(path in paths for path in _entries.unwrapped(state))
    found = _layouts.recognise(state, [_layouts.own_lightning])
    if found:
        state = {key: value for key, value in state.items() if key != "callbacks"}
    if not is_the_model:
        if whole := _layouts.recognise(state, _layouts.WHOLE):
            return found + whole
        found += _submodules(state, marked, paths) or _numbered(state, paths)
    weights = _entries.groups(state).get("") if marked else None
    for key, child in _entries.children(state):
        is_average = _entries.names_an_average(key) or (marked and not weights and not _entries.names_raw_weights(key))
        if isinstance(state[key], list | tuple) and all(isinstance(item, AnyTensor) for item in state[key]):
            is_average &= any(item.numel() > 1 for item in state[key])  # Or it is a log, as of a smoothed loss.
            inner = [Candidate("a list of tensors", list(state[key]), by_name_alone=True)] if is_average else []
        else:
            inner = _search(child, is_average, paths)
        found += [_placed(candidate, key, state) for candidate in inner]
    if weights and not found:
        step = _entries.step_in({key: value for key, value in state.items() if key not in weights})
        found = [Candidate("a state_dict", weights, step, problem=_entries.not_flat(state), by_name_alone=True)]
    return found


def _placed(candidate: Candidate, key: str, parent: State) -> Candidate:
    """A candidate that was found under a key, with what its surroundings add."""
    has_step = candidate.step is not None or not candidate.has_integers or candidate.layout == "Composer"
    return dataclasses.replace(
        candidate,
        entry=join(key, candidate.entry),
        raw=candidate.raw or raw_beside(candidate, key, parent),
        step=candidate.step if has_step else _entries.step_in(parent),
    )


def raw_beside(candidate: Candidate, key: str, parent: State) -> State:
    """The entry that is named as the model. Or else all the weights there, among which `_names` finds the model."""
    others = {name: value for name, value in parent.items() if name != key}
    named = _entries.model_beside(others, key)
    # What only `key=` calls an average, such as a teacher, may be a whole network that is smaller than its student.
    if named or (candidate.by_name_alone and not _entries.names_an_average(key)):
        return named
    groups = {entry: group for entry, group in _entries.groups(others).items() if not _entries.names_an_average(entry)}
    if isinstance(candidate.values, list) or candidate.dotless:
        return next(iter(groups.values())) if len(groups) == 1 else {}
    return {join(entry, name): x for entry, group in groups.items() for name, x in _entries.unwrapped(group).items()}


def _numbered(state: State, paths: Collection[str]) -> list[Candidate]:
    """Lists that a model kept as numbered buffers, such as ema.weight_0 and ema.weight_1."""
    weights = _entries.weights_in(state)
    raw = {key: value for key, value in weights.items() if not _entries.names_an_average(key)}
    shapes = {getattr(value, "shape", None) for value in raw.values()}
    found = []
    for stem in (key[:-1] for key in weights if key.endswith(("_0", ".0")) and key not in raw and key not in paths):
        keys = itertools.takewhile(weights.__contains__, (f"{stem}{index}" for index in itertools.count()))
        tensors = [weights[key] for key in keys]
        if not raw or all(tensor.shape in shapes for tensor in tensors):
            found.append(Candidate("a list of tensors", tensors, entry=stem[:-1], raw=raw))
    return found


def _submodules(state: State, marked: bool, paths: Collection[str]) -> list[Candidate]:
    """Averages that were attributes of the model, and so are in its `state_dict` under a prefix."""
    keys = [key for key in state if "." in key and key not in paths]
    found: dict[str, list[Candidate]] = {}
    for prefix, _, last in (key.rpartition(".") for key in keys):
        if last in _layouts.MARKERS and prefix not in found:
            found[prefix] = _layouts.recognise(under(f"{prefix}.", state), _layouts.WHOLE)
    taken = tuple(f"{prefix}." for prefix, candidates in found.items() if candidates)
    rest = {key: value for key, value in _entries.weights_in(state).items() if not key.startswith(taken)}
    for prefix in dict.fromkeys(key.partition(".")[0] for key in keys if key in rest):
        is_named = _entries.names_an_average(prefix)
        if (is_named or (marked and _entries.names_a_copy(prefix))) and _has_twin(prefix, rest, is_named):
            found[prefix] = [Candidate("a submodule named as an average", under(f"{prefix}.", rest))]
    taken = tuple(f"{prefix}." for prefix, candidates in found.items() if candidates)
    raw = {key: value for key, value in rest.items() if not key.startswith(taken)}
    return [
        dataclasses.replace(candidate, entry=join(prefix, candidate.entry), raw=candidate.raw or raw)
        for prefix, candidates in found.items()
        for candidate in candidates
    ]


def _has_twin(prefix: str, state: State, is_named: bool) -> bool:
    """Whether the raw weights are there too. A layer may be called "ema" without being a copy of anything.

    Nor is it a copy of any layer that has its shapes. So a single layer, or a block called "swa", which is also
    sliding-window attention, counts only beside something that is named as the model.
    """
    inner = _entries.unwrapped(under(f"{prefix}.", state))
    others = _entries.by_path({key: value for key, value in state.items() if not key.startswith(f"{prefix}.")})
    first = next(iter(inner))
    any_name = is_named and prefix.lower() != "swa" and any("." in key for key in inner)
    return any(
        all(getattr(others.get(start + k), "shape", 0) == getattr(value, "shape", 0) for k, value in inner.items())
        for start in (key.removesuffix(first) for key in others if f".{key}".endswith(f".{first}"))
        if not any(map(_entries.names_an_average, start.split(".")))
        if any_name or _entries.names_the_model(start.removesuffix("."), prefix)
    )
