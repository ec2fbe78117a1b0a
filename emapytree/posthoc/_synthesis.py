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
from .._base import arguments, errors, files
from . import _history, _mixing, _profiles, _snapshots

POOR_FIT = 0.1
_MOST_TERMS = 512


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
    schedule: schedules._Given | None = None,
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
    the raw weights, from the fit and from rounding to 16 bits. Above 0.1 there is a warning.
    """
    if (sigma_rel is None) == (schedule is None):
        raise TypeError("Pass exactly one of sigma_rel and schedule, for example sigma_rel=0.08.")
    schedule = schedules.PowerFunction(sigma_rel) if schedule is None else schedules._checked(schedule)
    dtype = arguments.float_dtype("dtype", dtype)
    folder = files.local_path(folder)
    saved = _history.history(folder, history)
    step = saved[-1].step if step is None else arguments.integer("step", step, 1)
    if step > saved[-1].step:
        raise ValueError(f"step is {step}, but the last snapshot is of step {saved[-1].step}. Ask for no more.")
    # Later snapshots add next to nothing, and would bring in the NaNs of a run that went on to diverge.
    saved = saved[: 1 + next(index for index, snapshot in enumerate(saved) if snapshot.step >= step)]
    nearest = ([snapshot for snapshot in saved if snapshot.step <= step] or saved)[-1]
    wanted, limit = _profiles.cumulative(schedule, step), max(_MOST_TERMS // len(nearest.gammas), 32)
    saved = [saved[index] for index in _profiles.spread_out([snapshot.step for snapshot in saved], wanted, limit)]
    _check_format_1(folder, saved)
    terms = [_mixing.Term(snapshot, profile) for snapshot in saved for profile in range(len(snapshot.gammas))]
    fit = _profiles.fit([(snapshot.step, snapshot.gammas[profile]) for snapshot, profile in terms], schedule, wanted)
    if not fit.residual <= POOR_FIT:
        errors.warn(
            f"the snapshots cannot represent {schedule!r} at step {step}: the residual is {fit.residual:.0%}. "
            f"Ask for a width nearer the tracked ones, at a snapshot's step, or snapshot more often."
        )

    leaves, shared = _snapshots.metadata(nearest.path, "leaves", "shared")
    averaged = [leaf["paths"][0] for leaf in leaves if leaf["rule"] == "average"]
    mix = _mixing.Mix(averaged, terms, fit.coefficients.tolist())
    rounding = fit.pair_distance and fit.pair_distance * mix.rounding(*(terms[index] for index in fit.pair))
    residual = math.hypot(fit.residual, rounding)
    if fit.residual <= POOR_FIT < residual:
        errors.warn(
            f"the snapshots are rounded to 16 bits, which hides too much of how the weights moved for {schedule!r}: "
            f"the residual is {residual:.0%}. Ask for a wider average, or track with a wider snapshot_dtype."
        )
    values = mix.means
    for file, is_shared in ((nearest.path, False), (_snapshots.file(folder, shared), True)):
        paths = [x["paths"][0] for x in leaves if x["rule"] != "average" and (x["rule"] == "share") == is_shared]
        values |= {p: t.clone() for p, t in zip(paths, _snapshots.tensors(file, [f"0/{p}" for p in paths]))}
    result = Weights()
    result.step, result.residual = step, residual
    for leaf in leaves:
        live, value = getattr(torch, leaf["dtype"]), values.pop(leaf["paths"][0])
        for index, path in enumerate(leaf["paths"]):
            result[path] = value.to(dtype if dtype and live.is_floating_point else live, copy=index > 0)
    return result


def _check_format_1(folder: Path, saved: list[_history.Snapshot]) -> None:
    """Those files have no checksums, and the digests in their names cannot be repeated for every run."""
    matches, shared_files = {}, {}
    for snapshot in (snapshot for snapshot in saved if snapshot.format_version == 1):
        leaves, shared, earlier = _snapshots.metadata(snapshot.path, "leaves", "shared", "history")
        leaves.sort(key=lambda leaf: leaf["paths"])
        copies = {"average": len(snapshot.gammas), "share": 0}
        keys = [f"{index}/{x['paths'][0]}" for x in leaves for index in range(copies.get(x["rule"], 1))]
        context = _snapshots.context(earlier, snapshot.gammas, shared)
        matches[snapshot.path] = _snapshots.matches_its_name(snapshot.path, keys, context)
        if shared:
            shared_files = {_snapshots.file(folder, shared): [x["paths"][0] for x in leaves if x["rule"] == "share"]}
    for path, paths in shared_files.items():
        if not _snapshots.matches_its_name(path, [f"0/{p}" for p in paths], ""):
            raise ValueError(f"{path} is damaged: it does not match the hash in its name. Restore it.")
    if any(matches.values()) and (others := [str(path) for path, match in matches.items() if not match]):
        errors.warn(
            f"{errors.names(others)}: the values do not match the hash in the name, as those of the run's other "
            f"snapshots do. Unless snapshot_dtype or the number of ranks changed, this is damage, and the result is "
            f"wrong. Restore the file, or move it away."
        )


@dataclass(frozen=True)
class Sweep:
    """The score and the fit's residual for each width or schedule that was tried, and the `best` of them."""

    scores: dict[Any, float]
    residuals: dict[Any, float]
    best: Any

    def plot(self, ax: Any = None) -> Any:
        """Draw the scores on these matplotlib axes, or on new ones, and return the axes."""
        ax = ax or errors.require("matplotlib.pyplot", "plot").subplots()[1]
        if all(isinstance(tried, float) for tried in self.scores):
            ax.plot(*zip(*sorted(self.scores.items())), marker="o")
            ax.axvline(self.best, color="grey", linestyle=":", label=f"best: {self.best:g}")
            ax.set(xlabel="sigma_rel", ylabel="score")
        else:
            ax.plot(list(self.scores.values()), list(map(str, self.scores)), "o")
            ax.axvline(self.scores[self.best], color="grey", linestyle=":", label=f"best: {self.best}")
            ax.set(xlabel="score")
        ax.legend()
        return ax


def sweep(
    folder: str | os.PathLike[str],
    evaluate: Callable[[dict[str, Tensor]], Any],
    sigma_rels: Iterable[schedules._Given] = (),
    *,
    schedules: Iterable[schedules._Given] = (),
    maximize: bool = False,
    progress: bool = True,
    **options: Any,
) -> Sweep:
    """Score `evaluate(weights)` for several averages of a run.

    Args:
        sigma_rels: The widths to try. A schedule among them stands for itself.
        schedules: The schedules to try. A number among them is a decay. With any schedule, all the keys of the
            result are schedules: a width is a `PowerFunction` there, and a decay a `Constant`.
        maximize: Whether the highest score is the best. By default the lowest is.
        options: Those of `synthesize`.
    """
    from tqdm import tqdm

    candidates = _candidates(sigma_rels, schedules)
    scores, residuals = {}, {}
    for key, schedule in tqdm(candidates.items(), desc="sweep", disable=not progress):
        weights = synthesize(folder, schedule=schedule, **options)
        scores[key] = arguments.real("What evaluate returns", evaluate(weights))
        residuals[key] = weights.residual
        del weights  # Or two models would be alive during the next synthesis.
    valid = [key for key, score in scores.items() if not math.isnan(score)]
    if not valid:
        raise ValueError("evaluate returned NaN for every width. Check it, and the weights that it is given.")
    return Sweep(scores, residuals, (max if maximize else min)(valid, key=scores.__getitem__))


def _candidates(sigma_rels: Iterable[Any], others: Iterable[Any]) -> dict[Any, Callable[[int], float]]:
    """The schedules to try, each under the key that it will have in the result."""
    candidates: dict[Any, Any] = {}
    widths = list(sigma_rels)
    named = [given for given in widths if isinstance(given, str) or callable(given)] + list(others)
    for given in widths:
        if not (isinstance(given, str) or callable(given)):
            profile = schedules.PowerFunction(given)
            # Beside schedules, a bare number would be taken for a decay by whoever passes `best` on as a schedule.
            candidates[profile if named else profile.sigma_rel] = profile
    for given in named:
        schedule = schedules._checked(given)
        candidates[given if isinstance(given, str) else schedule] = schedule
    if not candidates:
        raise ValueError("sigma_rels is empty. Pass the widths to try, for example [0.03, 0.06, 0.1], or schedules=.")
    return candidates
