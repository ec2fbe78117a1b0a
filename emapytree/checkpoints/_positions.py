"""Name the tensors of an average that was saved as a list."""

import collections
from collections.abc import Hashable, Iterable, Mapping

import torch
from torch import Tensor, nn

from ._entries import State
from ._layouts import Candidate
from ._tensors import AnyTensor, identity, is_float, read

_ORDER = "Pass parameters= to import_state, in the order that the other library was given them."
_SAMPLE = 1024  # The elements of each tensor by which it is compared with the raw weights.


def by_saved_order(found: Candidate, tensors: list[AnyTensor], raw: State) -> dict[str, AnyTensor]:
    """Name a list by the raw weights, if it has a tensor for each of them."""
    distinct: dict[Hashable, str] = {}
    for key, value in raw.items():
        if is_float(value) and not key.endswith(("ing_mean", "ing_var")):
            distinct.setdefault(identity(value), key)
    values = dict(zip(distinct.values(), tensors))
    fits = [raw[key].shape for key in distinct.values()] == [tensor.shape for tensor in tensors]
    if not found.ordered or not fits or _misplaced(values, raw):
        raise ValueError(
            f"Its average ({found.layout}) is a list of {len(tensors)} tensors with no names, and no weights beside "
            f"it have its order. Pass model= to checkpoints.extract, in Python. If the order is not the model's, "
            f"pass parameters= to import_state."
        )
    return values


def by_model(
    found: Candidate, tensors: list[AnyTensor], live: Mapping[str, Tensor], given: Iterable[Tensor] | None, raw: State
) -> dict[str, AnyTensor]:
    """Name a list by the `given` parameters, or else by all the live ones or the trainable ones."""
    if not found.ordered and given is None:
        raise ValueError(
            "This NeMo average is in the order of several parameter groups, which may not be the model's. Pass "
            "parameters=[p for group in optimizer.param_groups for p in group['params']] to import_state."
        )
    paths = {id(leaf): path for path, leaf in reversed(list(live.items()))}
    distinct = list({id(leaf): leaf for leaf in live.values()}.values())
    every = [leaf for leaf in distinct if isinstance(leaf, nn.Parameter)] or distinct
    orders = [every, [leaf for leaf in every if getattr(leaf, "requires_grad", False)]]
    if given is not None:
        orders = [list(given)]
        if not all(id(leaf) in paths for leaf in orders[0]):
            raise ValueError("parameters has a tensor that is not in the live tree. Pass the model's own.")
    order = next((order for order in orders if len(order) == len(tensors)), None)
    if order is None:
        counts = f"{len(every)} parameters, {len(orders[1])} trainable" if given is None else len(orders[0])
        raise ValueError(f"It lists {len(tensors)} tensors, but here there are {counts}. {_ORDER}")
    for index, (leaf, tensor) in enumerate(zip(order, tensors)):
        if isinstance(tensor, AnyTensor) and tensor.shape != leaf.shape:
            raise ValueError(
                f"Tensor {index} of the checkpoint has shape {tuple(tensor.shape)}, but {paths[id(leaf)]!r} "
                f"in that place has {tuple(leaf.shape)}. {_ORDER}"
            )
    values = {paths[id(leaf)]: tensor for leaf, tensor in zip(order, tensors)}
    if given is None and (pair := _misplaced(values, raw)):
        raise ValueError(
            f"The tensor that it lists in the place of {pair[0]!r} is much nearer to {pair[1]!r}. {_ORDER}"
        )
    return values


def _misplaced(values: State, raw: State) -> tuple[str, str] | None:
    """The name of an average that is much nearer to another raw weight of its shape than to its own, and that one's."""
    by_shape = collections.defaultdict(list)
    for key, value in values.items():
        if is_float(value) and is_float(raw.get(key)) and raw[key].shape == value.shape and value.numel():
            by_shape[value.shape].append(key)
    for keys in (keys for keys in by_shape.values() if len(keys) > 1):
        averages, weights = (torch.stack([_sample(state[key]) for key in keys]) for state in (values, raw))
        distances = torch.cdist(averages, weights)
        own = distances.diagonal()
        # In n dimensions, chance puts another weight within a fraction f of the own distance about f**n of the time.
        fraction = min(0.7, (1e-3 / len(keys) ** 2) ** (1 / averages.shape[1]))
        # An average that lags is also near a weight that has hardly moved, but then an exchange fits no better.
        exchange_fits = distances**2 + distances.T**2 < own[:, None] ** 2 + own**2
        for row, column in ((distances < fraction * own[:, None] - 1e-6) & exchange_fits).nonzero():
            return keys[row], keys[column]
    return None


def _sample(tensor: AnyTensor) -> Tensor:
    flat = read(tensor).reshape(-1)
    return flat[:: 1 + len(flat) // _SAMPLE].to(torch.float64, copy=True)
