"""The maths of averaging profiles, in float64: section 3 and appendix C of Karras et al. 2024.

A profile is the weight that each step of the run has in an average. It is handled through its cumulative weight F(s),
the share of the average that steps 1 to s hold. For a power function that ends at step T, F(s) = (s / T) ** (gamma + 1)
up to T, and 1 after that.

In this file, `wanted` is F(0), F(1), ..., F(step) of the average that was asked for. `ends` and `gammas` have the T and
the gamma of each saved profile.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import schedules

Floats = NDArray[np.float64]


class Fit(NamedTuple):
    """How much of each saved profile to take, and the error to expect of the mix.

    Errors are shares of the distance between the wanted average and the raw weights. The snapshots do not have the raw
    weights, so two saved profiles that lie about as far apart serve to measure that distance.
    """

    coefficients: Floats
    residual: float
    pair: tuple[int, int]  # The indices of those two profiles.
    pair_distance: float  # How far apart they are expected to lie, as a share of that distance.


def rates(schedule: Callable[[int], float], steps: int) -> Floats:
    """`1 - decay` at steps 1 to `steps`, for an average that is updated at each. The first one copies."""
    if schedules._is_formula(schedule):
        t = np.arange(2.0, steps + 1)
        later = np.broadcast_to(schedules._rate(schedule, t, 1, t, np), t.shape)
    else:
        later = np.array([schedules._rate(schedule, step, 1, step) for step in range(2, steps + 1)])
    return np.concatenate([[1.0], later])


def cumulative(schedule: Callable[[int], float], steps: int) -> Floats:
    """F(0) to F(steps). What steps 1 to s hold in the end is the product of all the decays after s."""
    decays = 1 - rates(schedule, steps)
    products_to_the_end = np.cumprod(decays[::-1])[::-1]
    return np.append(products_to_the_end, 1.0)


def spread_out(steps: Sequence[int], wanted: Floats, limit: int) -> list[int]:
    """The indices of at most `limit` of the snapshots at these steps.

    More would add next to nothing, and the cost of a fit is cubic in their number. Half are spread evenly over the
    wanted profile's weight, a quarter evenly over time, and a quarter ever closer toward the end.
    """
    if len(steps) <= limit:
        return list(range(len(steps)))
    quarter = limit // 4
    last = len(steps) - 1
    shares = np.linspace(0, 1, 2 * quarter + 1)[1:]
    steps_of_shares = np.searchsorted(wanted, shares)
    by_weight = np.searchsorted(steps, steps_of_shares)
    by_time = np.searchsorted(steps, np.linspace(0, steps[-1], quarter))
    near_the_end = last + 1 - np.geomspace(1, last, quarter).round()
    return sorted({int(min(index, last)) for index in (*by_weight, *by_time, *near_the_end)})


def fit(saved: Sequence[tuple[int, float]], schedule: Callable[[int], float], wanted: Floats) -> Fit:
    """The least-squares mix of saved (step, gamma) profiles that gives the schedule's F, summing to 1."""
    ends, gammas = np.array(saved, dtype=np.float64).T
    if isinstance(schedule, schedules.PowerFunction):
        coefficients = _fit_density(ends, gammas, _last_step(wanted), schedule.gamma)
    else:
        coefficients = _fit_cumulative(ends, gammas, wanted)
    coefficients /= coefficients.sum()
    return _assess(coefficients, ends, gammas, wanted)


def _last_step(wanted: Floats) -> int:
    return len(wanted) - 1


def _fit_density(ends: Floats, gammas: Floats, step: int, gamma: float) -> Floats:
    """The paper's fit of the profiles themselves, in which every inner product has a closed form."""

    def inner_products(other_end: Any, other_gamma: Any) -> Floats:
        """Of each saved profile with another power function. Both are nonzero only up to the earlier end."""
        earlier_end = np.minimum(ends, other_end)
        scale = (gammas + 1) * (other_gamma + 1) / ((gammas + other_gamma + 1) * earlier_end)
        return np.asarray(scale * (earlier_end / ends) ** (gammas + 1) * (earlier_end / other_end) ** (other_gamma + 1))

    gram = inner_products(ends[:, None], gammas[:, None])
    with_wanted = inner_products(step, gamma)
    # Close snapshots make the system nearly singular, and huge coefficients would amplify rounding. So the profiles
    # are scaled to the same norm, and the directions in which they hardly differ are left out.
    norms = np.sqrt(np.diag(gram))
    scaled_solution = np.linalg.lstsq(gram / norms / norms[:, None], with_wanted / norms, rcond=1e-9)[0]
    return np.asarray(scaled_solution / norms)


def _fit_cumulative(ends: Floats, gammas: Floats, wanted: Floats) -> Floats:
    """A fit of F itself, over a run scaled to length 1.

    A classic decay keeps weight on the first steps, which no snapshot covers. A fit of the density drops
    that weight, where this one hands it to the nearest steps that are covered.
    """
    last_end = ends.max()
    scaled_ends = ends / last_end
    powers = gammas + 1
    gram = _cumulative_gram(scaled_ends, powers)

    # The wanted F is taken as a straight line between the points of a grid. Integrating by parts, its inner product
    # with a saved F is then a sum over its slopes.
    grid, target = _sample(wanted, last_end)
    scaled_grid = grid / last_end
    slopes = np.diff(target) / np.diff(scaled_grid)
    with_wanted = [
        slopes @ np.diff(_integral_above(scaled_grid, end, power)) for end, power in zip(scaled_ends, powers)
    ]

    # A small ridge keeps close snapshots from getting huge coefficients. The last row and column are the Lagrange
    # condition that the coefficients sum to 1.
    count = len(ends)
    system = np.block([[gram + 1e-11 * np.eye(count), np.ones((count, 1))], [np.ones((1, count)), 0]])
    solution = np.linalg.solve(system, np.append(with_wanted, 1))
    return np.asarray(solution[:count])


def _cumulative_gram(ends: Floats, powers: Floats) -> Floats:
    """For each two profiles, the integral from 0 to 1 of the product of their F's.

    It has three parts. Both rise until the earlier end, one rises until the later end, and after that both are 1.
    """
    row_ends = ends[:, None]
    row_powers = powers[:, None]
    earlier = np.minimum(ends, row_ends)
    later = np.maximum(ends, row_ends)
    later_power = np.where(ends > row_ends, powers, row_powers)

    product_at_earlier = (earlier / ends) ** powers * (earlier / row_ends) ** row_powers
    both_rising = product_at_earlier * earlier / (powers + row_powers + 1)
    one_rising = (later - earlier * (earlier / later) ** later_power) / (later_power + 1)
    return np.asarray(both_rising + one_rising + (1 - later))


def _integral_above(x: Floats, end: float, power: float) -> Floats:
    """An antiderivative in x of the integral of a power profile's F from x to 1."""
    area_while_rising = end / (power + 1)
    whole_area = area_while_rising + 1 - end
    # From x times the whole area goes the antiderivative of the area below x, which has a part on each side of the end.
    up_to_end = np.minimum(x, end)
    past_end = np.maximum(x - end, 0)
    while_rising = end**2 * (up_to_end / end) ** (power + 2) / ((power + 1) * (power + 2))
    after_rising = past_end * (area_while_rising + past_end / 2)
    return np.asarray(x * whole_area - while_rising - after_rising)


def _sample(wanted: Floats, last: float) -> tuple[Floats, Floats]:
    """Steps from 0 to `last`, and F there. They are dense near both ends, where a profile can be steep."""
    step = _last_step(wanted)
    distances = np.geomspace(1, step, 2048)
    even = np.linspace(0, last, 4096)
    grid = np.unique(np.concatenate([even, distances, step - distances]).round())
    return grid, wanted[np.minimum(grid, step).astype(int)]


def _assess(coefficients: Floats, ends: Floats, gammas: Floats, wanted: Floats) -> Fit:
    """Work out what error to expect of a mix, if the weights take a random walk.

    On such a walk, the distance between any two averages is the norm of the difference of their F's.
    """
    grid, target = _sample(wanted, ends.max())
    widths = np.gradient(grid)

    def saved(index: int) -> Floats:
        return np.asarray(np.minimum(grid / ends[index], 1) ** (gammas[index] + 1))

    # The raw weights are the average whose F is 0 before the last step, and 1 from there on.
    difference_to_raw = target * (grid < _last_step(wanted))
    squared_distance_to_raw = max(float(widths @ difference_to_raw**2), 1.0)

    def relative_squared_distance(one: Any, other: Floats) -> float:
        return float(widths @ (one - other) ** 2) / squared_distance_to_raw

    mixed = sum(coefficient * saved(index) for index, coefficient in enumerate(coefficients))
    residual = float(np.sqrt(relative_squared_distance(mixed, target)))

    # The pair is the profile with the most weight, and the one whose relative distance from it is nearest to 1.
    heaviest = int(coefficients.argmax())
    from_heaviest = np.array([relative_squared_distance(saved(index), saved(heaviest)) for index in range(len(ends))])
    partner = int(np.abs(np.log(from_heaviest + 1e-300)).argmin())
    return Fit(coefficients, residual, (heaviest, partner), float(np.sqrt(from_heaviest[partner])))
