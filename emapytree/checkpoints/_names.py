"""Give an average the model's own names, and complete it with what was not averaged."""

from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._base import files
from .._base.errors import names, warn
from .._base.reader import Reader
from ._entries import State, by_path, under, unwrapped
from ._layouts import Candidate

_ORDER = "Pass parameters= to import_state, in the order that the other library was given them."


def for_model(
    found: Candidate, live: Mapping[str, Tensor], parameters: Iterable[Tensor] | None, reader: Reader
) -> dict[str, Any]:
    """By the paths of `live`, as far as the checkpoint has them. Names that it does not have are kept too."""
    raw = by_path(found.raw)
    if isinstance(found.values, list):
        values = _by_position(found, found.values, live, parameters)
        raw = _aligned(raw, live, raw)
    else:
        values = _dotted(found.values, raw, live) if found.dotless else by_path(found.values)
        # With the same names, the two are cut alike, which keeps apart submodules that look alike.
        values, raw = (
            _aligned(values, live, values),
            _aligned(raw, live, values if values.keys() <= raw.keys() else raw),
        )
    averaged = {_identity(live[path]): value for path, value in values.items() if path in live}
    ties = _ties(values, raw, reader)
    for path, leaf in live.items():
        if path not in values and _identity(leaf) in averaged:
            values[path] = averaged[_identity(leaf)]
        elif path not in values and getattr(raw.get(path), "shape", None) == leaf.shape:
            values[path] = ties.get(path, raw[path])
    if not found.has_integers:
        values |= {path: leaf for path, leaf in live.items() if not (leaf.is_floating_point() or leaf.is_complex())}
    return values


def from_file(found: Candidate, reader: Reader) -> tuple[dict[str, Any], dict[str, Any]]:
    """With no model: the weights by name, and the raw weights if they have the same names."""
    raw = by_path(found.raw)
    if isinstance(found.values, list):
        values = _by_saved_order(found, found.values, raw)
    elif found.dotless:
        values = _dotted(found.values, raw, {})
    else:
        values = by_path(found.values)
    if values.keys().isdisjoint(raw) or not found.exact_names:
        values, raw = values if found.exact_names else unwrapped(values), unwrapped(raw)
    if values.keys().isdisjoint(raw):  # The average of a part, or of something else.
        return values, {}
    # safetensors keeps one name of a tied tensor, and so does our state. They may not be the same one.
    left = {key: value for key, value in raw.items() if key not in values and isinstance(value, Tensor)}
    beside = {_identity(value): raw[key] for key, value in values.items() if key in raw}
    unmatched = {key: x for key, x in values.items() if isinstance(x, Tensor) and _identity(x) not in beside}
    others = {key: [k for k in left if left[k].shape == x.shape] for key, x in unmatched.items()}
    fits = all(getattr(raw[key], "shape", 0) == getattr(x, "shape", 0) for key, x in values.items() if key in raw)
    twins = {keys[0]: values[key] for key, keys in others.items() if len(keys) == 1 and found.own_state}
    if not fits or len(twins) < sum(map(bool, others.values())):
        if _count(left.values()) > _count(values[key] for key in others):
            warn(
                f"{names(left)} were saved beside the average, but cannot be matched with it and are left out. "
                f"Pass model= to get them."
            )
        return values, {}
    beside |= {_identity(value): raw[key] for key, value in twins.items()}
    like = {key: beside.get(_identity(value)) for key, value in values.items()} | raw
    return {**raw, **_ties(values, raw, reader), **twins, **values}, like


def tied_names(state: State) -> list[list[str]]:
    """The names of each tensor that has several."""
    found: dict[Hashable, list[str]] = {}
    for key, value in state.items():
        if isinstance(value, Tensor):
            found.setdefault(_identity(value), []).append(key)
    return [keys for keys in found.values() if len(keys) > 1]


def equals_raw(values: State, raw: State, reader: Reader) -> bool:
    """Whether an average is the raw weights bit for bit. What was filled in from them does not count."""
    raw = unwrapped(raw)
    pairs = [(x, raw[key]) for key, x in unwrapped(values).items() if isinstance(raw.get(key), Tensor)]
    pairs = [(x, y) for x, y in pairs if type(x) is type(y) is Tensor and x.is_floating_point() and x is not y]
    pairs.sort(key=lambda pair: pair[0].numel())  # Most often the first, which is small, settles it.
    return bool(pairs) and all(
        x.shape == y.shape and x.layout == y.layout == torch.strided and _equal(reader.read(x), reader.read(y))
        for x, y in pairs
    )


def _equal(first: Tensor, second: Tensor) -> bool:
    return not (first.is_meta or second.is_meta) and torch.equal(first.cpu(), second.to("cpu", first.dtype))


def _count(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors)


def _identity(tensor: Tensor) -> Hashable:
    """Equal for the names of a tied tensor in a `state_dict`, which are separate objects."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and tensor.data_ptr()
    return (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()) if is_plain else id(tensor)


def _ties(values: State, raw: State, reader: Reader) -> dict[str, Tensor]:
    """Averages for the raw weights that have none under their own name, but equal one that does.

    Equal values are the test, because saving may have copied a tied tensor.
    """
    tensors = {key: x for key, x in raw.items() if isinstance(x, Tensor) and x.is_floating_point() and x.numel()}
    shapes = {x.shape for key, x in tensors.items() if key in values}
    shapes &= {x.shape for key, x in tensors.items() if key not in values}
    alike: dict[Hashable, list[str]] = {}
    for key, tensor in tensors.items():
        if tensor.shape in shapes:
            is_cut = tensor.is_contiguous() and not reader.is_deferred(tensor)
            start = reader.read(tensor.view(-1)[:64] if is_cut else tensor).reshape(-1)[:64]
            alike.setdefault((tensor.shape, tensor.dtype, bytes(files.raw_bytes(start.cpu()))), []).append(key)
    ties = {}
    for keys in alike.values():
        for key in (key for key in keys if key not in values):
            shared = (k for k in keys if k in values and _identity(raw[k]) == _identity(raw[key]))
            equal = (k for k in keys if k in values and _same_and_varied(reader.read(raw[k]), reader.read(raw[key])))
            if twin := next(shared, None) or next(equal, None):
                ties[key] = values[twin]
    return ties


def _same_and_varied(first: Tensor, second: Tensor) -> bool:
    """Two tensors of zeros or of ones are equal without being tied."""
    return torch.equal(first, second) and bool((first != first.reshape(-1)[0]).any())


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
    remedy = "They do not fit this model. Pass the one that was trained." if live else "Pass model=."
    raise ValueError(f"LitEma's names, such as {next(iter(values))!r}, have lost their dots. {remedy}")


def _by_saved_order(found: Candidate, tensors: list[Tensor], raw: State) -> dict[str, Tensor]:
    """Name a list by the raw weights, if it has a tensor for each of them."""
    distinct: dict[Hashable, str] = {}
    for key, value in raw.items():
        if isinstance(value, Tensor) and value.is_floating_point() and not key.endswith(("ing_mean", "ing_var")):
            distinct.setdefault(_identity(value), key)
    if not found.ordered or [raw[key].shape for key in distinct.values()] != [tensor.shape for tensor in tensors]:
        raise ValueError(
            f"Its average ({found.layout}) is a list of {len(tensors)} tensors with no names. Pass model=."
        )
    return dict(zip(distinct.values(), tensors))


def _by_position(
    found: Candidate, tensors: list[Tensor], live: Mapping[str, Tensor], parameters: Iterable[Tensor] | None
) -> dict[str, Any]:
    if not found.ordered and parameters is None:
        raise ValueError(
            "This NeMo average is in the order of several parameter groups, which may not be the model's. Pass "
            "parameters=[p for group in optimizer.param_groups for p in group['params']] to import_state."
        )
    paths = {id(leaf): path for path, leaf in reversed(list(live.items()))}
    distinct = list({id(leaf): leaf for leaf in live.values()}.values())
    every = [leaf for leaf in distinct if isinstance(leaf, nn.Parameter)] or distinct
    orders = [every, [leaf for leaf in every if getattr(leaf, "requires_grad", False)]]
    if parameters is not None:
        orders = [list(parameters)]
        if not all(id(leaf) in paths for leaf in orders[0]):
            raise ValueError("parameters has a tensor that is not in the live tree. Pass the model's own.")
    order = next((order for order in orders if len(order) == len(tensors)), None)
    if order is None:
        counts = f"{len(every)} parameters, {len(orders[1])} trainable" if parameters is None else len(orders[0])
        raise ValueError(f"It lists {len(tensors)} tensors, but here there are {counts}. {_ORDER}")
    for index, (leaf, tensor) in enumerate(zip(order, tensors)):
        if isinstance(tensor, Tensor) and tensor.shape != leaf.shape:
            raise ValueError(
                f"Tensor {index} of the checkpoint has shape {tuple(tensor.shape)}, but {paths[id(leaf)]!r} "
                f"in that place has {tuple(leaf.shape)}. {_ORDER}"
            )
    return {paths[id(leaf)]: tensor for leaf, tensor in zip(order, tensors)}
