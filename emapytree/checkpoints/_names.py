"""Give an average the model's own names, and complete it with what was not averaged."""

import collections
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from .._base.errors import names
from . import _positions
from ._entries import State, by_path, size, under, unwrapped
from ._layouts import Candidate
from ._tensors import AnyTensor, fingerprint, identity, is_float, read

_PASS_MODEL = "Pass model= to checkpoints.extract, in Python, with the trained weights loaded into it."


def for_model(found: Candidate, live: Mapping[str, Tensor], parameters: Iterable[Tensor] | None) -> dict[str, Any]:
    """By the paths of `live`, as far as the checkpoint has them. Names that it does not have are kept too."""
    raw = by_path(found.raw)
    if isinstance(found.values, list):
        raw = _aligned(raw, live, raw)
        values: dict[str, Any] = _positions.by_model(found, found.values, live, parameters, raw)
    else:
        values = _dotted(found.values, raw, live) if found.dotless else by_path(found.values)
        if values.keys().isdisjoint(raw) and len(parts := _parts(unwrapped(values), raw)) == 1:
            raw = under(f"{parts[0]}.", raw)
        # With the same names, the two are cut alike, which keeps apart submodules that look alike.
        values, raw = (
            _aligned(values, live, values),
            _aligned(raw, live, values if values.keys() <= raw.keys() else raw),
        )
    if values.keys().isdisjoint(live) and (parts := _parts(values, live)):
        raise ValueError(
            f"It is the average of the submodule {' or '.join(map(repr, parts[:5]))}, not of the whole model. Use that "
            f"in place of the model, as in model.get_submodule({parts[0]!r})."
        )
    averaged = {identity(live[path]): value for path, value in values.items() if path in live}
    ties = _ties(values, raw)
    for path, leaf in live.items():
        if path not in values and identity(leaf) in averaged:
            values[path] = averaged[identity(leaf)]
        elif path not in values and getattr(raw.get(path), "shape", None) == leaf.shape:
            values[path] = ties.get(path, raw[path])
    if not found.has_integers:
        values |= {path: leaf for path, leaf in live.items() if not (leaf.is_floating_point() or leaf.is_complex())}
    return values


def _parts(values: State, whole: State) -> list[str]:
    """The submodules of `whole` in which each of these tensors has its place."""
    first = next(iter(values), "")
    prefixes = [path.removesuffix(first) for path in whole if path.endswith(f".{first}")]
    return [p[:-1] for p in prefixes if all(_shape(whole.get(p + key)) == _shape(x) for key, x in values.items())]


def _shape(value: Any) -> torch.Size | None:
    return value.shape if isinstance(value, AnyTensor) else None


def from_file(found: Candidate) -> tuple[dict[str, Any], dict[str, Any]]:
    """With no model: the weights by name, and for each the raw tensor whose place it takes, as far as that is known.

    What was not averaged is filled in from the raw weights only if every averaged tensor has its place among them.
    Otherwise a raw tensor could be an averaged one under another name, as `save_pretrained` renames some.
    """
    raw = by_path(found.raw)
    if isinstance(found.values, list):
        values: dict[str, Any] = _positions.by_saved_order(found, found.values, raw)
    elif _is_by_index(found.values, raw):
        values = _positions.by_saved_order(found, [found.values[key] for key in sorted(found.values, key=int)], raw)
    elif found.dotless:
        values = _dotted(found.values, raw, {})
    else:
        values = by_path(found.values)
    if not found.exact_names:
        values = unwrapped(values)
    if not found.exact_names or values.keys().isdisjoint(raw):
        raw = unwrapped(raw)
    if values.keys().isdisjoint(raw):  # The average of a part, which has that part's names.
        parts = {part: under(f"{part}.", raw) for part in _parts(values, raw)}
        if len(parts) > 1 and all(len(part) > len(values) for part in parts.values()):
            raise ValueError(
                f"Its average lacks buffers or weights, which any of {names(parts)} could give. {_PASS_MODEL}"
            )
        if len(parts) != 1:
            return values, {}
        (raw,) = parts.values()

    places = {identity(value): raw[key] for key, value in values.items() if key in raw}
    homeless = {key: x for key, x in values.items() if isinstance(x, AnyTensor) and identity(x) not in places}
    rest = {key: x for key, x in raw.items() if isinstance(x, AnyTensor) and key not in values}
    other_names = _other_names(homeless, rest) if found.own_state else {}
    places |= {identity(value): raw[key] for key, value in other_names.items()}
    # A stray scalar or vector, such as a decay, cannot be a raw tensor of another shape. A matrix may have been split.
    rest_shapes = {x.shape for x in rest.values()}
    unplaced = [x for x in homeless.values() if identity(x) not in places]
    may_be_renamed = any(len(x.shape) > 1 or x.shape in rest_shapes for x in unplaced)
    is_reshaped = any(_shape(raw[key]) != _shape(x) for key, x in values.items() if key in raw)
    if may_be_renamed or is_reshaped:
        if size(rest.values()) > size(homeless.values()):
            raise ValueError(f"Its average cannot be matched with {names(rest)}, and would lack some. {_PASS_MODEL}")
        return values, {}
    replaced = {key: places.get(identity(value)) for key, value in values.items()} | raw
    return {**raw, **_ties(values, raw), **other_names, **values}, replaced


def _is_by_index(values: State, raw: State) -> bool:
    """Whether these are a model's parameters under their indexes, as an optimizer with no names keeps their average."""
    could_be_of_raw = 0 < size(values.values()) <= size(raw.values())
    return could_be_of_raw and all(key.isdecimal() and key not in raw for key in values)


def _other_names(homeless: State, rest: State) -> dict[str, AnyTensor]:
    """Averages for the raw tensors that are the only one of their shape without an average, and the reverse.

    safetensors keeps one name of a tied tensor, and so does our state. They may not be the same one.
    """
    counts = collections.Counter(x.shape for x in rest.values())
    averages = collections.defaultdict(list)
    for value in homeless.values():
        averages[value.shape].append(value)
    return {key: averages[x.shape][0] for key, x in rest.items() if counts[x.shape] == len(averages[x.shape]) == 1}


def tied_names(state: State) -> list[list[str]]:
    """The names of each tensor that has several."""
    found: dict[Hashable, list[str]] = {}
    for key, value in state.items():
        if isinstance(value, AnyTensor):
            found.setdefault(identity(value), []).append(key)
    return [keys for keys in found.values() if len(keys) > 1]


def equals_raw(values: State, raw: State) -> bool:
    """Whether an average is the raw weights bit for bit. What was filled in from them does not count."""
    raw = unwrapped(raw)
    pairs = [(x, raw.get(key)) for key, x in unwrapped(values).items()]
    floats: list[Any] = [(x, y) for x, y in pairs if is_float(x) and is_float(y) and x is not y]
    floats.sort(key=lambda pair: pair[0].numel())  # Most often the first, which is small, settles it.
    return bool(floats) and all(x.shape == y.shape and torch.equal(read(x), read(y).to(x.dtype)) for x, y in floats)


def _ties(values: State, raw: State) -> dict[str, AnyTensor]:
    """Averages for the raw weights that have none under their own name, but are tied to one that does.

    Saving may have copied a tied tensor, so equal values count as a tie too, unless they are constant.
    """
    floats = {key: x for key, x in raw.items() if is_float(x) and x.numel()}
    shapes = {x.shape for key, x in floats.items() if key in values}
    shapes &= {x.shape for key, x in floats.items() if key not in values}
    averaged = [key for key, x in floats.items() if key in values and x.shape in shapes]
    others = [key for key, x in floats.items() if key not in values and x.shape in shapes]
    by_memory = {identity(raw[key]): key for key in averaged}
    by_values = {_fingerprint(raw[key]): key for key in averaged}
    by_values.pop(None, None)
    ties = {}
    for key in others:
        twin = by_memory.get(identity(raw[key])) or by_values.get(_fingerprint(raw[key]))
        if twin:
            ties[key] = values[twin]
    return ties


def _fingerprint(tensor: AnyTensor) -> Hashable:
    """Equal for equal tensors. None for a constant one: two of zeros or of ones are equal without being tied."""
    flat = read(tensor).reshape(-1)
    return (tensor.shape, fingerprint(flat)) if (flat != flat[0]).any() else None


def _aligned(values: State, live: Collection[str], guide: State) -> dict[str, Any]:
    """Without the prefix, such as "module." or a submodule's name, whose removal gives `guide` most live paths."""
    shortest = min(guide, key=len, default="").split(".")
    prefixes = ["".join(f"{part}." for part in shortest[:count]) for count in range(len(shortest))]
    options = [(cut, added) for added in ("", "module.") for cut in prefixes if all(k.startswith(cut) for k in guide)]
    cut, added = max(options, key=lambda option: sum(option[1] + key[len(option[0]) :] in live for key in guide))
    return {added + key: value for key, value in under(cut, values).items()}


def _dotted(values: State, raw: Collection[str], live: Collection[str]) -> dict[str, Any]:
    """LitEma's names with their dots back, by the raw weights or the model, under whichever prefix has them all."""
    for known in (raw, live):
        matches: dict[str, dict[str, list[str]]] = {}
        for key in known:
            parts = key.split(".")
            for count in range(len(parts)):
                if (name := "".join(parts[count:])) in values:
                    matches.setdefault(".".join(parts[:count]), {}).setdefault(name, []).append(key)
        whole = [prefix for prefix, found in matches.items() if len(found) == len(values)]
        if len(whole) == 1 or "model" in whole:
            found = matches["model" if "model" in whole else whole[0]]
            if clash := next((keys for keys in found.values() if len(keys) > 1), None):
                raise ValueError(f"{names(clash)} have one name in LitEma, which deletes dots. Load it with LitEma.")
            return {keys[0]: values[name] for name, keys in found.items()}
    remedy = "Pass model= to checkpoints.extract, in Python."
    if live:
        remedy = "They do not fit this model. Pass the one that was trained."
    raise ValueError(f"LitEma's names, such as {next(iter(values))!r}, have lost their dots. {remedy}")
