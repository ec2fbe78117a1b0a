"""The maths of averaging profiles, in float64: section 3 and appendix C of Karras et al. 2024.

A profile is handled through its cumulative weight F(s), the share of the average that steps 1 to s hold.
For a power function that ends at step T, F(s) = (s / T) ** (gamma + 1).
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import schedules

Floats = NDArray[np.float64]


class Fit(NamedTuple):
    """How much of each saved profile to take, and the error to expect of the mix."""

    coefficients: Floats
    residual: float
    # Two profiles that lie about as far apart as the wanted average does from the raw weights, and the exact ratio.
    pair: tuple[int, int]
    pair_distance: float


def rates(schedule: Callable[[int], float], steps: int) -> Floats:
    """`1 - decay` at steps 1 to `steps`, for an average that is updated at each. The first one copies."""
    t = np.arange(2.0, steps + 1)
    if schedules._is_formula(schedule):
        later = np.broadcast_to(schedules._rate(schedule, t, 1, t, np), t.shape)
    else:
        later = np.array([schedules._rate(schedule, step, 1, step) for step in range(2, steps + 1)])
    return np.concatenate([[1.0], later])


def cumulative(schedule: Callable[[int], float], steps: int) -> Floats:
    """F(0) to F(steps). What steps 1 to s hold in the end is the product of all the decays after s."""
    return np.append(np.cumprod(1 - rates(schedule, steps)[::-1])[::-1], 1.0)


def spread_out(steps: Sequence[int], wanted: Floats, limit: int) -> list[int]:
    """The indices of at most `limit` snapshots: even in the wanted profile's weight, even in time, and near its end.

    More would add next to nothing, and the cost of a fit is cubic in their number.
    """
    if len(steps) <= limit:
        return list(range(len(steps)))
    count, last = limit // 4, len(steps) - 1
    by_weight = np.searchsorted(steps, np.searchsorted(wanted, np.linspace(0, 1, 2 * count + 1)[1:]))
    by_time = np.searchsorted(steps, np.linspace(0, steps[-1], count))
    near_the_end = last + 1 - np.geomspace(1, last, count).round()
    return sorted({int(min(index, last)) for index in (*by_weight, *by_time, *near_the_end)})


def fit(saved: Sequence[tuple[int, float]], schedule: Callable[[int], float], wanted: Floats) -> Fit:
    """The least-squares mix of saved (step, gamma) profiles that gives the schedule's F, summing to 1."""
    ends, gammas = np.array(saved, dtype=np.float64).T
    step = len(wanted) - 1
    if isinstance(schedule, schedules.PowerFunction):
        coefficients = _fit_density(ends, gammas, step, schedule.gamma)
    else:
        coefficients = _fit_cumulative(ends, gammas, wanted)
    coefficients /= coefficients.sum()
    return _assessed(coefficients, ends, gammas, wanted)


def _fit_density(ends: Floats, gammas: Floats, step: int, gamma: float) -> Floats:
    """The paper's fit, in which every inner product has a closed form."""

    def inner(end: Any, exponent: Any) -> Floats:
        first = np.minimum(ends, end)
        scale = (gammas + 1) * (exponent + 1) / ((gammas + exponent + 1) * first)
        return np.asarray(scale * (first / ends) ** (gammas + 1) * (first / end) ** (exponent + 1))

    gram = inner(ends[:, None], gammas[:, None])
    # Close snapshots make the system nearly singular, and huge coefficients would amplify rounding.
    norms = np.sqrt(np.diag(gram))
    return np.asarray(np.linalg.lstsq(gram / norms / norms[:, None], inner(step, gamma) / norms, rcond=1e-9)[0] / norms)


def _fit_cumulative(ends: Floats, gammas: Floats, wanted: Floats) -> Floats:
    """A fit of F itself, over a run scaled to length 1.

    A classic decay keeps weight on the first steps, which no snapshot covers. A fit of the density drops
    that weight, where this one hands it to the nearest steps that are covered.
    """
    last = ends.max()
    end, power = ends / last, gammas + 1
    first, second = np.minimum(end, end[:, None]), np.maximum(end, end[:, None])
    later = np.where(end > end[:, None], power, power[:, None])
    both_rising = (
        (first / end) ** power * (first / end[:, None]) ** power[:, None] * first / (power + power[:, None] + 1)
    )
    one_rising = (second - first * (first / second) ** later) / (later + 1)
    gram = both_rising + one_rising + (1 - second)
    # The wanted F is taken as a straight line between the points of the grid.
    grid, target = _sampled(wanted, last)
    at = grid / last
    slopes = np.diff(target) / np.diff(at)
    overlaps = [slopes @ np.diff(_integral_above(at, *profile)) for profile in zip(end, power)]
    count = len(ends)
    system = np.block([[gram + 1e-11 * np.eye(count), np.ones((count, 1))], [np.ones((1, count)), 0]])
    return np.asarray(np.linalg.solve(system, np.append(overlaps, 1))[:count])


def _integral_above(x: Floats, end: float, power: float) -> Floats:
    """An antiderivative in x of the integral of a power profile's F from x to 1."""
    rising, beyond = np.minimum(x, end), np.maximum(x - end, 0)
    below = end**2 * (rising / end) ** (power + 2) / ((power + 1) * (power + 2))
    return np.asarray(x * (end / (power + 1) + 1 - end) - below - beyond * (end / (power + 1) + beyond / 2))


def _sampled(wanted: Floats, last: float) -> tuple[Floats, Floats]:
    """Steps from 0 to `last`, and F there. They are dense near both ends, where a profile can be steep."""
    step = len(wanted) - 1
    near = np.geomspace(1, step, 2048)
    grid = np.unique(np.concatenate([np.linspace(0, last, 4096), near, step - near]).round())
    return grid, wanted[np.minimum(grid, step).astype(int)]


def _assessed(coefficients: Floats, ends: Floats, gammas: Floats, wanted: Floats) -> Fit:
    """The residual is the error on a random walk, as a share of the wanted average's distance from the raw weights.

    On such a walk, every distance is the norm of a difference in F.
    """
    step = len(wanted) - 1
    grid, target = _sampled(wanted, ends.max())
    widths = np.gradient(grid)

    def profile(index: int) -> Floats:
        return np.asarray(np.minimum(grid / ends[index], 1) ** (gammas[index] + 1))

    mixed = sum(c * profile(index) for index, c in enumerate(coefficients))
    distance = max(float(widths @ (target * (grid < step)) ** 2), 1.0)
    first = int(coefficients.argmax())
    apart = np.array([widths @ (profile(index) - profile(first)) ** 2 for index in range(len(ends))]) / distance
    second = int(np.abs(np.log(apart + 1e-300)).argmin())
    residual = float(np.sqrt(widths @ (mixed - target) ** 2 / distance))
    return Fit(coefficients, residual, (first, second), float(np.sqrt(apart[second])))
