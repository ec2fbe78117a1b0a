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
from ._history import Snapshot
from ._snapshots import Leaf

POOR_FIT = 0.1  # A residual above this draws a warning.
# A fit uses at most so many saved profiles, unless that would leave it with too few snapshots.
_MOST_TERMS = 512
_FEWEST_SNAPSHOTS = 32


class Weights(dict[str, Tensor]):
    """A synthesized average as `{path: tensor}`, which `load_state_dict` accepts.

    Attributes:
        step: The step at which the average ends.
        residual: The error to expect, as a share of the distance between the exact average and the raw weights.
    """

    step: int
    residual: float

    def __reduce__(self) -> tuple[Any, ...]:
        # It is saved as an ordinary mapping, so that torch.load(weights_only=True) accepts it.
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
    """Build the average that a run would have had, from the snapshots of a `PostHocEMA`.

    It needs only the folder, so it works in any process, during the run or after it. The result is the weighted sum of
    the saved averages whose profile is closest to the wanted one, by least squares. Files are read one at a time, so
    the memory needed does not grow with their number. Leaves that are not averaged come from the last snapshot at or
    before `step`.

    Args:
        folder: Where the snapshots are.
        sigma_rel: The width of a power-function profile, as a share of the run.
        step: When the average ends. By default, at the last snapshot.
        schedule: In place of `sigma_rel`, any schedule, as if applied at every step with no warm-up.
        history: The name of the last snapshot of the run that is meant, if the folder holds several runs.
        dtype: The dtype of the floating-point leaves, in place of their live ones.

    Returns:
        `{path: tensor}` on the CPU, as from `EMAPytree.weights()` but without modules' extra state. Its attribute
            `step` says when it ends. Its `residual` estimates the error, from the fit and from rounding to 16 bits, as
            a share of the distance between the exact average and the raw weights. Above 0.1 there is a warning.

    Examples:
        >>> import tempfile
        >>> from emapytree import PostHocEMA
        >>> folder = tempfile.TemporaryDirectory()
        >>> model = {"w": torch.zeros(())}
        >>> tracker = PostHocEMA(model, folder.name, snapshot_every=20)
        >>> for _ in range(200):
        ...     model["w"] += 1
        ...     tracker.update()
        >>> weights = synthesize(folder.name, sigma_rel=0.075)
        >>> weights.step, round(weights["w"].item()), weights.residual < 0.01
        (200, 184, True)
        >>> folder.cleanup()
    """
    if (sigma_rel is None) == (schedule is None):
        raise TypeError("Pass exactly one of sigma_rel and schedule, for example sigma_rel=0.08.")
    schedule = schedules.PowerFunction(sigma_rel) if schedule is None else schedules._checked(schedule)
    dtype = arguments.float_dtype("dtype", dtype)
    folder = files.local_path(folder)
    snapshots = _history.history(folder, history)
    step = _checked_step(step, snapshots[-1])
    snapshots = _up_to(step, snapshots)
    nearest = _last_at_or_before(step, snapshots)

    wanted = _profiles.cumulative(schedule, step)
    terms = _choose_terms(folder, snapshots, wanted, profiles_per_snapshot=len(nearest.gammas))
    saved_profiles = [(term.snapshot.step, term.snapshot.gammas[term.profile]) for term in terms]
    fit = _profiles.fit(saved_profiles, schedule, wanted)
    if not fit.residual <= POOR_FIT:  # This is also true of NaN.
        errors.warn(
            f"the snapshots cannot represent {schedule!r} at step {step}: the residual is {fit.residual:.0%}. "
            f"Ask for a width nearer the tracked ones, at a snapshot's step, or snapshot more often."
        )

    leaves, shared_name = _snapshots.metadata(nearest.path, "leaves", "shared")
    mix = _mixing.Mix(_first_paths(leaves, "average"), terms, fit.coefficients.tolist())
    residual = math.hypot(fit.residual, _rounding_error(mix, fit, terms))
    if fit.residual <= POOR_FIT < residual:
        errors.warn(
            f"the snapshots are rounded to 16 bits, which hides too much of how the weights moved for {schedule!r}: "
            f"the residual is {residual:.0%}. Ask for a wider average, or track with a wider snapshot_dtype."
        )

    values = mix.means
    values |= _read_copies(nearest.path, _first_paths(leaves, "copy", "keep"))
    values |= _read_copies(_snapshots.file(folder, shared_name), _first_paths(leaves, "share"))
    weights = _under_all_paths(values, leaves, dtype)
    weights.step = step
    weights.residual = residual
    return weights


def _checked_step(step: int | None, last: Snapshot) -> int:
    if step is None:
        return last.step
    step = arguments.integer("step", step, 1)
    if step > last.step:
        raise ValueError(f"step is {step}, but the last snapshot is of step {last.step}. Ask for no more.")
    return step


def _up_to(step: int, snapshots: list[Snapshot]) -> list[Snapshot]:
    """The snapshots up to the first that covers this step.

    Later ones add next to nothing, and would bring in the NaNs of a run that went on to diverge.
    """
    earlier = [snapshot for snapshot in snapshots if snapshot.step < step]
    return snapshots[: len(earlier) + 1]


def _last_at_or_before(step: int, snapshots: list[Snapshot]) -> Snapshot:
    """If there is none so early, the first one."""
    early_enough = [snapshot for snapshot in snapshots if snapshot.step <= step]
    return early_enough[-1] if early_enough else snapshots[0]


def _choose_terms(
    folder: Path, snapshots: list[Snapshot], wanted: _profiles.Floats, profiles_per_snapshot: int
) -> list[_mixing.Term]:
    """The saved profiles that the fit may use: those of all snapshots, or of a selection from a long history."""
    limit = max(_MOST_TERMS // profiles_per_snapshot, _FEWEST_SNAPSHOTS)
    steps = [snapshot.step for snapshot in snapshots]
    chosen = [snapshots[index] for index in _profiles.spread_out(steps, wanted, limit)]
    _check_format_1(folder, [snapshot for snapshot in chosen if snapshot.format_version == 1])
    return [_mixing.Term(snapshot, profile) for snapshot in chosen for profile in range(len(snapshot.gammas))]


def _rounding_error(mix: _mixing.Mix, fit: _profiles.Fit, terms: list[_mixing.Term]) -> float:
    """What the rounding of 16-bit snapshots adds to the residual."""
    if not fit.pair_distance:  # There is only one profile, so nothing to measure a distance by.
        return 0.0
    first, second = fit.pair
    return fit.pair_distance * mix.rounding(terms[first], terms[second])


def _first_paths(leaves: list[Leaf], *rules: str) -> list[str]:
    """The paths under which the leaves with these rules are saved."""
    return [leaf["paths"][0] for leaf in leaves if leaf["rule"] in rules]


def _read_copies(file: Path, paths: list[str]) -> dict[str, Tensor]:
    """Leaves that are not averaged, in memory of their own."""
    tensors = _snapshots.tensors(file, map(_snapshots.key, paths))
    return {path: tensor.clone() for path, tensor in zip(paths, tensors)}


def _under_all_paths(values: dict[str, Tensor], leaves: list[Leaf], float_dtype: torch.dtype | None) -> Weights:
    """Cast each value, and give each of its paths a tensor of its own. `values` is emptied, to free it on the way."""
    weights = Weights()
    for leaf in leaves:
        first_path, *tied_paths = leaf["paths"]
        value = values.pop(first_path)
        dtype = getattr(torch, leaf["dtype"])
        if float_dtype and dtype.is_floating_point:
            dtype = float_dtype
        weights[first_path] = value.to(dtype)
        for path in tied_paths:
            weights[path] = value.to(dtype, copy=True)
    return weights


def _check_format_1(folder: Path, snapshots: list[Snapshot]) -> None:
    """Check files of format 1, which have no checksums, against the digests in their names.

    For some runs those digests cannot be repeated. So a mismatch is reported only if other snapshots of the run match.
    """
    mismatched = []
    shared_file = None
    shared_keys: list[str] = []
    for snapshot in snapshots:
        leaves, shared_name, all_earlier = _snapshots.metadata(snapshot.path, "leaves", "shared", "history")
        leaves.sort(key=lambda leaf: leaf["paths"])
        context = _snapshots.context(all_earlier, snapshot.gammas, shared_name)
        if not _snapshots.matches_its_name(snapshot.path, _saved_keys(leaves, len(snapshot.gammas)), context):
            mismatched.append(str(snapshot.path))
        if shared_name:
            shared_file = _snapshots.file(folder, shared_name)
            shared_keys = [_snapshots.key(path) for path in _first_paths(leaves, "share")]

    # Shared leaves are never narrowed and are hashed whole, so the digest of their file can always be repeated.
    if shared_file and not _snapshots.matches_its_name(shared_file, shared_keys, ""):
        raise ValueError(f"{shared_file} is damaged: it does not match the hash in its name. Restore it.")
    if 0 < len(mismatched) < len(snapshots):
        errors.warn(
            f"{errors.names(mismatched)}: the values do not match the hash in the name, as those of the run's other "
            f"snapshots do. Unless snapshot_dtype or the number of ranks changed, this is damage, and the result is "
            f"wrong. Restore the file, or move it away."
        )


def _saved_keys(leaves: list[Leaf], profiles: int) -> list[str]:
    """The keys of a snapshot with these leaves, in their order."""
    keys = []
    for leaf in leaves:
        path = leaf["paths"][0]
        if leaf["rule"] == "average":
            keys += [_snapshots.key(path, profile) for profile in range(profiles)]
        elif leaf["rule"] != "share":
            keys.append(_snapshots.key(path))
    return keys


# Scoring several averages.


@dataclass(frozen=True)
class Sweep:
    """The result of `sweep`.

    Attributes:
        scores: What `evaluate` returned for each width or schedule.
        residuals: The error to expect of each synthesized average, as `synthesize` reports it.
        best: The width or schedule with the best score.
    """

    scores: dict[Any, float]
    residuals: dict[Any, float]
    best: Any

    def plot(self, ax: Any = None) -> Any:
        """Draw the scores, with the best one marked. Needs the `plot` extra.

        Args:
            ax: The matplotlib axes to draw on. By default, those of a new figure.

        Returns:
            The axes.
        """
        if ax is None:
            _, ax = errors.require("matplotlib.pyplot", "plot").subplots()
        only_widths = all(isinstance(tried, float) for tried in self.scores)
        if only_widths:
            widths = sorted(self.scores)
            ax.plot(widths, [self.scores[width] for width in widths], marker="o")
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
    """Synthesize several averages of a run and score each, to find the best length.

    Only one average is in memory at a time, and none is kept. Pass the result's `best` to `synthesize` to get it again.

    Args:
        folder: Where the snapshots are.
        evaluate: Gives a number for `{path: tensor}`. It usually loads those into a model and computes a loss.
        sigma_rels: The widths to try. A schedule among them stands for itself.
        schedules: The schedules to try. A number among them is a decay. With any schedule, all the keys of the
            result are schedules: a width is a `PowerFunction` there, and a decay a `Constant`.
        maximize: Whether the highest score is the best. By default the lowest is.
        progress: Whether to show a progress bar.
        **options: `step`, `history` and `dtype`, as for `synthesize`.

    Returns:
        An object with the `scores` and the `residuals` by width or schedule, the `best` of those, and a method
            `plot()`. A score of NaN is never the best.

    Examples:
        >>> import tempfile
        >>> from emapytree import PostHocEMA
        >>> folder = tempfile.TemporaryDirectory()
        >>> model = {"w": torch.zeros(())}
        >>> tracker = PostHocEMA(model, folder.name, snapshot_every=20)
        >>> for _ in range(200):
        ...     model["w"] += 1
        ...     tracker.update()
        >>> result = sweep(folder.name, lambda weights: abs(weights["w"] - 180), [0.05, 0.1, 0.15], progress=False)
        >>> result.best
        0.1
        >>> folder.cleanup()
    """
    from tqdm import tqdm

    candidates = _candidates(sigma_rels, schedules)
    scores = {}
    residuals = {}
    for key, schedule in tqdm(candidates.items(), desc="sweep", disable=not progress):
        weights = synthesize(folder, schedule=schedule, **options)
        scores[key] = arguments.real("What evaluate returns", evaluate(weights))
        residuals[key] = weights.residual
        del weights  # Otherwise two models would be in memory during the next synthesis.

    valid = [key for key, score in scores.items() if not math.isnan(score)]
    if not valid:
        raise ValueError("evaluate returned NaN for every width. Check it, and the weights that it is given.")
    choose = max if maximize else min
    return Sweep(scores, residuals, best=choose(valid, key=lambda key: scores[key]))


def _candidates(sigma_rels: Iterable[Any], more_schedules: Iterable[Any]) -> dict[Any, Callable[[int], float]]:
    """The schedules to try, each under the key that it will have in the result."""
    widths = []
    given_schedules = []
    for given in sigma_rels:
        if isinstance(given, str) or callable(given):
            given_schedules.append(given)
        else:
            widths.append(given)
    given_schedules.extend(more_schedules)

    candidates: dict[Any, Any] = {}
    for width in widths:
        profile = schedules.PowerFunction(width)
        # Beside schedules, a bare number would be taken for a decay by whoever passes `best` on as a schedule.
        key = profile if given_schedules else profile.sigma_rel
        candidates[key] = profile
    for given in given_schedules:
        schedule = schedules._checked(given)
        candidates[given if isinstance(given, str) else schedule] = schedule
    if not candidates:
        raise ValueError("sigma_rels is empty. Pass the widths to try, for example [0.03, 0.06, 0.1], or schedules=.")
    return candidates
