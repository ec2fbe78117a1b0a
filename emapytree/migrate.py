"""Continue an average that another library started. docs/migration.md lists the layouts."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from . import EMAPytree, _formats, schedules
from .integration import check_weights, live_leaves, warn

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
    live = live_leaves(ema)
    found = _formats.recognise(state, set(live), step, ordered=parameters is not None)
    values = dict(found.values) if isinstance(found.values, Mapping) else _by_position(found.values, live, parameters)
    if not found.has_integers:
        values |= {path: leaf for path, leaf in live.items() if not (leaf.is_floating_point() or leaf.is_complex())}
    step = found.step if step is None else step
    check_weights(ema, values)
    step = _warmed_up(ema) if step is None else step
    ema.load_weights(values, step=step)
    ema.initted = found.started
    if found.started and 0 < step <= ema.update_after_step:
        warn(
            f"the imported average is at step {step}, and a warm-up of {ema.update_after_step} steps would overwrite "
            f"it. update_after_step is now 0: pass that when you resume."
        )
        ema.update_after_step = 0
        ema.load_weights(values, step=step)  # The count of updates depends on the warm-up.


def _warmed_up(ema: EMAPytree) -> int:
    """A step from which the decay no longer changes."""
    every = ema.update_every
    steps: list[int] = [10**exponent * every for exponent in range(13)]
    schedule: Any = ema.schedule
    decays = [
        schedule(t, every, t // every) if isinstance(schedule, schedules.Schedule) else schedule(t) for t in steps
    ]
    if decays[-1] != decays[-2]:
        raise ValueError(
            f"The checkpoint has no step, and the decay of {ema.schedule!r} never levels off. Pass step=, "
            f"the number of steps behind the average."
        )
    return int(ema.update_after_step) + steps[decays.index(decays[-1])]


def _by_position(tensors: list[Tensor], live: dict[str, Tensor], parameters: Iterable[Tensor] | None) -> dict[str, Any]:
    """Name a list of averaged parameters. Whatever it leaves out, such as buffers, takes its live value."""
    paths = {id(leaf): path for path, leaf in reversed(live.items())}
    distinct = list({id(leaf): leaf for leaf in live.values()}.values())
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
    values = {paths[id(leaf)]: leaf.detach() for leaf in distinct}
    for index, (leaf, tensor) in enumerate(zip(order, tensors)):
        if isinstance(tensor, Tensor) and tensor.shape != leaf.shape:
            raise ValueError(
                f"Tensor {index} of the checkpoint has shape {tuple(tensor.shape)}, but {paths[id(leaf)]!r} "
                f"in that place has {tuple(leaf.shape)}. {advice}"
            )
        values[paths[id(leaf)]] = tensor
    return values
