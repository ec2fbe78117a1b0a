"""Continue an average that another library started. docs/migration.md lists the layouts."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from . import _arrays, _checkpoint, _errors, _layouts, _tree, schedules
from ._clock import Clock, regular_updates
from ._ema import EMAPytree
from ._errors import name, warn

__all__ = ["import_state"]


def import_state(
    ema: EMAPytree, state: Mapping[str, Any], *, step: int | None = None, parameters: Iterable[Tensor] | None = None
) -> None:
    """Load another library's checkpoint, or a plain model `state_dict`, as the average.

    Args:
        step: The number of steps behind the average. It overrides the checkpoint's own. With neither, the
            average counts as fully warmed up.
        parameters: For a layout without names, the live parameters in the order that the other library
            was given them. By default, all or else the trainable ones, in the model's order.
    """
    if not isinstance(ema, EMAPytree):
        raise TypeError(f"ema must be an EMAPytree, but is a {type(ema).__name__}. Pass its `.ema`, if it has one.")
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be a dict, but is a {type(state).__name__}. Read a file with torch.load.")
    step = None if step is None else _errors.integer("step", step, 0)
    ema._before_load()
    walk = ema._planned(ema.pytree).walk
    found = _layouts.recognise(state, set(walk.leaves), step, ordered=parameters is not None)
    values = found.values if isinstance(found.values, Mapping) else _by_position(found.values, walk, parameters)
    stored = ema._store.by_path()
    given = [path for path in values if path not in ema._store.shared and not path.endswith("_extra_state")]
    absent = [slot.paths[0] for slot in ema._store.slots if values.keys().isdisjoint(slot.paths)]
    if mismatch := _errors.difference(given, [*absent, *(path for path in given if path in stored)]):
        raise ValueError(
            f"The {found.source} checkpoint does not match the tree: it {mismatch}. Build the EMAPytree on "
            f"the same model, or rename the keys."
        )
    writes = [
        (slot.tensors[0], _checkpoint.fitted(slot, {path: values[path] for path in slot.paths if path in values}))
        for slot in ema._store.slots
        if found.has_integers or _arrays.category(slot.spec.dtype) != "integer"
    ]

    step = found.step if step is None else step
    step = _warmed_up(ema) if step is None else step
    warm_up, every = ema.update_after_step, ema.update_every
    if found.started and 0 < step <= warm_up:
        warn(
            f"the imported average is at step {step}, and a warm-up of {warm_up} steps would overwrite it. "
            f"update_after_step is now 0: pass that when you resume."
        )
        warm_up = ema.update_after_step = 0
    applied_at = step - (step - 1) % every if step else 0
    updates = max(0, regular_updates(step, warm_up, every))
    ema._load(_checkpoint.Loaded(writes, Clock(step, int(found.started), applied_at, every, updates), {}))


def _warmed_up(ema: EMAPytree) -> int:
    """A step from which the decay no longer changes."""
    every = ema.update_every
    steps: list[int] = [10**exponent * every for exponent in range(13)]
    weights = [schedules._weight(ema.schedule, t, every, t // every) for t in steps]
    if weights[-1] != weights[-2]:
        raise ValueError(
            f"The checkpoint has no step, and the decay of {ema.schedule!r} never levels off. Pass step=, "
            f"the number of steps behind the average."
        )
    return ema.update_after_step + steps[weights.index(weights[-1])]


def _by_position(tensors: list[Tensor], walk: _tree.Walk, parameters: Iterable[Tensor] | None) -> dict[str, Any]:
    """Name a list of averaged parameters. Whatever it leaves out, such as buffers, takes its live value."""
    paths = {id(leaf): path for path, leaf in reversed(walk.leaves.items())}
    distinct = list({id(leaf): leaf for leaf in walk.leaves.values() if _arrays.is_array(leaf)}.values())
    every = [leaf for leaf in distinct if isinstance(leaf, nn.Parameter)] or distinct
    orders = [every, [leaf for leaf in every if getattr(leaf, "requires_grad", False)]]
    if parameters is not None:
        orders = [list(parameters)]
        if not all(id(leaf) in paths for leaf in orders[0]):
            raise ValueError("parameters has a tensor that is not in the live tree. Pass the model's own.")
    order = next((order for order in orders if len(order) == len(tensors)), None)
    advice = "Pass parameters=, in the order that the other library was given them."
    if order is None:
        counts = f"{len(every)} parameters, {len(orders[1])} trainable" if parameters is None else len(orders[0])
        raise ValueError(f"The checkpoint lists {len(tensors)} tensors, but here there are {counts}. {advice}")
    values = {
        paths[id(leaf)]: leaf.detach() if isinstance(leaf, Tensor) else _arrays.as_tensor(paths[id(leaf)], leaf)
        for leaf in distinct
    }
    for index, (leaf, tensor) in enumerate(zip(order, tensors)):
        if isinstance(tensor, Tensor) and tensor.shape != leaf.shape:
            raise ValueError(
                f"Tensor {index} of the checkpoint has shape {tuple(tensor.shape)}, but {name(paths[id(leaf)])} "
                f"in that place has {tuple(leaf.shape)}. {advice}"
            )
        values[paths[id(leaf)]] = tensor
    return values
