"""An update of averages that will not stay where they are, for which a plan would cost more than it saves."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from .._base.copies import copier
from .._base.interrupts import despite_interrupts
from .._base.torch_private import foreach_lerp_
from .._kernels.pairs import Step, run_remaining


def update_unplanned(
    averages: Sequence[Tensor], parameters: Sequence[Tensor], rate: float, foreach: bool, count: Callable[[], None]
) -> None:
    """Move the averages by `rate` and then call `count`: both or neither, whatever interrupts.

    A parameter that needs no gradient is copied. The others are cast to their average's dtype and device if need be:
    all at once with `foreach`, and else one at a time, which takes less memory. `count` must be safe to repeat.
    """
    # One foreach operation serves the pairs that agree in all that decides how they are updated.
    groups: dict[tuple[object, ...], tuple[list[Tensor], list[Tensor]]] = {}
    for average, parameter in zip(averages, parameters):
        kind = (parameter.requires_grad, parameter.dtype, parameter.device, average.dtype, average.device)
        targets, sources = groups.setdefault(kind, ([], []))
        targets.append(average)
        sources.append(parameter)

    def steps() -> Iterator[Step]:
        for targets, sources in groups.values():
            yield from _steps_of_group(targets, sources, rate, foreach)
        yield count

    done: list[object] = []  # After an interrupt, the steps that have an entry here are not made again.
    with torch.inference_mode():  # Only this mode may write both ordinary and inference tensors.
        despite_interrupts(lambda: run_remaining(steps(), done))


def _steps_of_group(targets: list[Tensor], sources: list[Tensor], rate: float, foreach: bool) -> Iterator[Step]:
    """The operations that update one group. The first pair stands for all in its dtypes and devices."""
    target = targets[0]
    source = sources[0]
    if rate == 1 or not source.requires_grad:
        yield partial(copier(target, source), targets, sources)
    elif (target.dtype, target.device) == (source.dtype, source.device):
        yield partial(foreach_lerp_, targets, sources, rate)
    elif foreach:
        casts = [torch.empty_like(average) for average in targets]
        copy_all = copier(target, source)
        copy_all(casts, sources)
        yield partial(foreach_lerp_, targets, casts, rate)
    else:
        for average, parameter in zip(targets, sources):
            yield partial(average.lerp_, parameter.to(average), rate)
