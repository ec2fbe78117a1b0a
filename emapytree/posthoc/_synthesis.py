"""Averages of any length, rebuilt from a folder of snapshots."""

import math
import os
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import schedules
from .._base import arguments, errors, memory
from . import _profiles, _snapshots

POOR_FIT = 0.1


class Weights(dict[str, Tensor]):
    """`{path: tensor}`, with the `step` that it stands for and the `residual` of its fit."""

    step: int
    residual: float

    def __reduce__(self) -> tuple[Any, ...]:
        # Saved as an ordinary mapping, so that torch.load(weights_only=True) accepts it.
        return OrderedDict, (), None, None, iter(self.items())


def synthesize(
    folder: str | os.PathLike[str],
    sigma_rel: float | None = None,
    step: int | None = None,
    *,
    schedule: Callable[[int], float] | float | None = None,
    history: str | None = None,
    dtype: torch.dtype | str | None = None,
) -> Weights:
    """The average that a run would have had, in the form of `EMAPytree.weights()`, on the CPU.

    Args:
        sigma_rel: The width of a power-function profile, as a share of the run.
        step: When the average ends. By default, at the last snapshot.
        schedule: In place of `sigma_rel`, any schedule, as if applied at every step with no warm-up.
        history: The name of the last snapshot of the run that is meant, if the folder holds several.
        dtype: For floating-point leaves, in place of their live dtypes.

    The result's `residual` estimates its error, as a share of the distance between the exact average and
    the raw weights. Above 0.1 there is a warning.
    """
    if (sigma_rel is None) == (schedule is None):
        raise TypeError("Pass exactly one of sigma_rel and schedule, for example sigma_rel=0.08.")
    schedule = schedules.PowerFunction(sigma_rel) if schedule is None else schedules._checked(schedule)
    dtype = arguments.float_dtype("dtype", dtype)
    folder = Path(folder)
    saved = _snapshots.history(folder, history)
    step = saved[-1].step if step is None else arguments.integer("step", step, 1)
    if step > saved[-1].step:
        raise ValueError(f"step is {step}, but the last snapshot is of step {saved[-1].step}. Ask for no more.")
    # Later snapshots add next to nothing, and would bring in the NaNs of a run that went on to diverge.
    saved = saved[: 1 + next(index for index, snapshot in enumerate(saved) if snapshot.step >= step)]
    terms = [(snapshot, index) for snapshot in saved for index in range(len(snapshot.gammas))]
    fit = _profiles.fit([(snapshot.step, snapshot.gammas[index]) for snapshot, index in terms], schedule, step)
    if not fit.residual <= POOR_FIT:
        errors.warn(
            f"the snapshots cannot represent {schedule!r} at step {step}: the residual is {fit.residual:.0%}. "
            f"Ask for a width nearer the tracked ones, at a snapshot's step, or snapshot more often."
        )

    nearest = ([snapshot for snapshot in saved if snapshot.step <= step] or saved)[-1].name
    leaves, shared = _snapshots.read_metadata(folder, nearest, ("leaves", "shared"))
    averaged = [leaf["paths"][0] for leaf in leaves if leaf["rule"] == "average"]
    values = _mix(folder, averaged, [(s.name, i, float(c)) for (s, i), c in zip(terms, fit.coefficients)])
    for name, is_shared in ((nearest, False), (shared, True)):
        paths = [x["paths"][0] for x in leaves if x["rule"] != "average" and (x["rule"] == "share") == is_shared]
        values |= {p: t.clone() for p, t in zip(paths, _snapshots.tensors(folder, name, [f"0/{p}" for p in paths]))}
    result = Weights()
    result.step, result.residual = step, fit.residual
    for leaf in leaves:
        live, value = getattr(torch, leaf["dtype"]), values.pop(leaf["paths"][0])
        for index, path in enumerate(leaf["paths"]):
            result[path] = value.to(dtype if dtype and live.is_floating_point else live, copy=index > 0)
    return result


def _mix(folder: Path, paths: list[str], terms: list[tuple[str, int, float]]) -> dict[str, Tensor]:
    """The weighted sum as a running mean, which leaves a constant value exact, an infinite one too."""
    means: dict[str, Tensor] = {}
    total = 0.0
    # Largest first, so the partial sums of the coefficients stay away from zero.
    for name, index, coefficient in sorted(terms, key=lambda term: -term[2]):
        total += coefficient
        for path, tensor in zip(paths, _snapshots.tensors(folder, name, [f"{index}/{path}" for path in paths])):
            if path not in means:
                means[path] = tensor.to(torch.promote_types(tensor.dtype, torch.float32), copy=True)
                continue
            for mean, part in memory.pieces([means[path], tensor], 2**17):
                mean.add_(torch.where(part == mean, 0, part - mean), alpha=coefficient / total)
    return means


@dataclass(frozen=True)
class Sweep:
    """The score and the fit's residual for each `sigma_rel`, and the `best` of them."""

    scores: dict[float, float]
    residuals: dict[float, float]
    best: float

    def plot(self, ax: Any = None) -> Any:
        """Draw the scores on these matplotlib axes, or on new ones, and return the axes."""
        ax = ax or errors.require("matplotlib.pyplot", "plot").subplots()[1]
        ax.plot(*zip(*sorted(self.scores.items())), marker="o")
        ax.axvline(self.best, color="grey", linestyle=":", label=f"best: {self.best:g}")
        ax.set(xlabel="sigma_rel", ylabel="score")
        ax.legend()
        return ax


def sweep(
    folder: str | os.PathLike[str],
    evaluate: Callable[[dict[str, Tensor]], Any],
    sigma_rels: Iterable[float],
    *,
    maximize: bool = False,
    progress: bool = True,
    **options: Any,
) -> Sweep:
    """Score `evaluate(weights)` for each width. The lowest is the best, unless `maximize`.

    The options are those of `synthesize`.
    """
    from tqdm import tqdm

    widths = [schedules.PowerFunction(sigma_rel).sigma_rel for sigma_rel in sigma_rels]
    if not widths:
        raise ValueError("sigma_rels is empty. Pass the widths to try, for example [0.03, 0.06, 0.1].")
    scores, residuals = {}, {}
    for width in tqdm(widths, desc="sigma_rel", disable=not progress):
        weights = synthesize(folder, width, **options)
        scores[width] = arguments.real("What evaluate returns", evaluate(weights))
        residuals[width] = weights.residual
        del weights  # Or two models would be alive during the next synthesis.
    valid = [width for width in widths if not math.isnan(scores[width])]
    if not valid:
        raise ValueError("evaluate returned NaN for every width. Check it, and the weights that it is given.")
    return Sweep(scores, residuals, (max if maximize else min)(valid, key=scores.__getitem__))
