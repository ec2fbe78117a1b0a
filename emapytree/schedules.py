"""Decay schedules.

A schedule sees three counts: `t`, the steps since the warm-up, from 1; `n`, the steps since the last
applied update; and `u`, the applied updates since the warm-up, from 1.

Wherever a schedule is taken, "auto" stands for `PowerFunction(0.075)` and a number for `Constant`.

>>> InverseGamma(power=1.0)(4)
0.75
"""

import abc
import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Literal

from ._base import arguments
from ._base.errors import warn

__all__ = [
    "Constant",
    "Cosine",
    "Debiased",
    "HalfLife",
    "InverseGamma",
    "Linear",
    "NumUpdates",
    "PowerFunction",
    "Schedule",
    "Uniform",
]

# Below this `1 - decay`, float32 rounds away any change smaller than about 1% of the value.
_FLOAT32_LEAST_RATE = 2.0**-17

# The part of the NumPy namespace that the formulas use, for Python floats.
_FLOATS = SimpleNamespace(
    expm1=math.expm1,
    log1p=lambda x: math.log1p(x) if x > -1 else -math.inf,
    sin=math.sin,
    clip=lambda x, low, high: low if x < low else high if x > high else x,
    where=lambda condition, x, y: x if condition else y,
)


class Schedule(abc.ABC):
    """The base of schedules that need more than `t`. Override `__call__`, which is given all three counts.

    >>> class PerSample(Schedule):
    ...     def __call__(self, t, n=1, u=None):
    ...         return 0.5 ** (n * 256 / 512)
    >>> PerSample()(10, n=2)
    0.5
    """

    @abc.abstractmethod
    def __call__(self, t: Any, n: Any = 1, u: Any = None) -> Any:
        """The decay at step `t`, between 0 and 1."""


class _Formula(Schedule):
    """A schedule of this module: a frozen dataclass whose formula runs in any array library."""

    def __call__(self, t: float, n: float = 1, u: float | None = None) -> float:
        """The decay at step `t`. By default, every step so far was applied."""
        return 1.0 - self._rate(t, n, t if u is None else u, _FLOATS) if t > 0 else 0.0

    def _rate(self, t: Any, n: Any, u: Any, xp: Any) -> Any:
        """`1 - decay` in the array library `xp`.

        Never formed by subtracting the decay from 1: in float32 that leaves 0.9999 three good digits.
        """
        raise NotImplementedError

    def _check(self, **checks: Callable[[str, Any], Any]) -> None:
        for field, check in checks.items():
            object.__setattr__(self, field, check(field, getattr(self, field)))


@dataclass(frozen=True)
class InverseGamma(_Formula):
    """0 at `t = 1`, then `1 - (1 + (t - 1) / inv_gamma) ** -power` within `[min_value, beta]`.

    With `beta == 1` the average is frozen after `t = 1`, as in ema-pytorch.

    `beta` is only a cap: by default the decay reaches 0.99 at `t = 1,000` and 0.999 near `t = 31,700`.
    """

    beta: float = 0.9999
    inv_gamma: float = 1.0
    power: float = 2 / 3
    min_value: float = 0.0

    def __post_init__(self) -> None:
        self._check(
            beta=arguments.fraction, inv_gamma=arguments.positive, power=arguments.real, min_value=arguments.fraction
        )
        if not self.power >= 0:
            raise ValueError(f"power must be at least 0, but is {self.power}.")
        if self.min_value > self.beta:
            raise ValueError(f"min_value ({self.min_value}) exceeds beta ({self.beta}). Lower min_value.")

    def _rate(self, t: Any, n: Any, u: Any, xp: Any) -> Any:
        highest = 0.0 if self.beta == 1 else 1 - self.min_value
        ramp = (1 + (t - 1) / self.inv_gamma) ** -self.power
        return xp.where(t <= 1, 1.0, xp.clip(ramp, 1 - self.beta, highest))


@dataclass(frozen=True)
class Constant(_Formula):
    """`decay` at each applied update. With `per_step`, `decay ** n`: the horizon ignores `update_every`.

    >>> Constant(0.5, per_step=True)(10, n=2)
    0.25
    """

    decay: float
    per_step: bool = False

    def __post_init__(self) -> None:
        self._check(decay=arguments.fraction, per_step=arguments.flag)

    def _rate(self, t: Any, n: Any, u: Any, xp: Any) -> Any:
        return -xp.expm1(n * _FLOATS.log1p(self.decay - 1)) if self.per_step else 1 - self.decay


@dataclass(frozen=True)
class NumUpdates(_Formula):
    """`min(decay, (1 + u) / (10 + u))`, the ramp of TensorFlow and torch-ema."""

    decay: float

    def __post_init__(self) -> None:
        self._check(decay=arguments.fraction)

    def _rate(self, t: Any, n: Any, u: Any, xp: Any) -> Any:
        return xp.clip(9 / (10 + u), 1 - self.decay, 1.0)


@dataclass(frozen=True)
class Debiased(_Formula):
    """`1 - (1 - decay) / (1 - decay ** u)`: a zero-initialised average with Adam's bias correction."""

    decay: float

    def __post_init__(self) -> None:
        self._check(decay=arguments.fraction)
        if self.decay == 1:
            raise ValueError("decay must be below 1 for Debiased. Its limit at 1 is Uniform().")

    def _rate(self, t: Any, n: Any, u: Any, xp: Any) -> Any:
        return xp.where(u <= 1, 1.0, (self.decay - 1) / xp.expm1(u * _FLOATS.log1p(self.decay - 1)))


@dataclass(frozen=True)
class _Ramp(_Formula):
    """A decay that goes from `start` to `end` in so many steps."""

    start: float
    end: float
    steps: float

    def __post_init__(self) -> None:
        self._check(start=arguments.fraction, end=arguments.fraction, steps=arguments.positive)


@dataclass(frozen=True)
class Cosine(_Ramp):
    """`end - (end - start) * (1 + cos(pi * t / steps)) / 2`, then `end`: the ramp of BYOL and DINO."""

    def _rate(self, t: Any, n: Any, u: Any, xp: Any) -> Any:
        # The half-angle form keeps its digits near the end, where 1 + cos cancels.
        remaining = xp.sin(xp.clip((self.steps - t) / self.steps, 0.0, 1.0) * (math.pi / 2)) ** 2
        return (1 - self.end) + (self.end - self.start) * remaining


@dataclass(frozen=True)
class Linear(_Ramp):
    """`start + (end - start) * t / steps`, then `end`: the ramp of V-JEPA.

    >>> Linear(0.5, 1.0, steps=4)(2)
    0.75
    """

    def _rate(self, t: Any, n: Any, u: Any, xp: Any) -> Any:
        return (1 - self.end) + (self.end - self.start) * xp.clip((self.steps - t) / self.steps, 0.0, 1.0)


@dataclass(frozen=True)
class HalfLife(_Formula):
    """`0.5 ** (n / h)` with `h = min(steps, rampup * t)`: a step's weight halves every `h` steps."""

    steps: float
    rampup: float | None = None

    def __post_init__(self) -> None:
        self._check(steps=arguments.positive)
        if self.rampup is not None:
            self._check(rampup=arguments.positive)

    def _rate(self, t: Any, n: Any, u: Any, xp: Any) -> Any:
        half_life = self.steps if self.rampup is None else xp.clip(self.rampup * t, 0.0, self.steps)
        return -xp.expm1(-math.log(2) * n / half_life)


@dataclass(frozen=True)
class PowerFunction(_Formula):
    """`(1 - n / t) ** (gamma + 1)`, from Karras et al. 2024 (arXiv 2312.02696).

    Give `gamma`, or `sigma_rel`, the width of the profile as a share of the run. The other is derived.

    >>> round(PowerFunction(sigma_rel=0.05).gamma, 2)
    16.97
    """

    sigma_rel: float
    gamma: float

    def __init__(self, sigma_rel: float | None = None, gamma: float | None = None) -> None:
        if gamma is None and sigma_rel is None:
            raise TypeError("PowerFunction needs sigma_rel or gamma, for example sigma_rel=0.05.")
        if gamma is None:
            sigma_rel = arguments.positive("sigma_rel", sigma_rel)
            gamma = _gamma(sigma_rel)
        gamma = arguments.real("gamma", gamma)
        if not 0 <= gamma < math.inf:
            raise ValueError(f"gamma must be at least 0 and finite, but is {gamma}.")
        if sigma_rel is not None and not math.isclose(sigma_rel, _sigma_rel(gamma)):
            raise ValueError(f"sigma_rel={sigma_rel} and gamma={gamma} disagree. Pass only one of them.")
        object.__setattr__(self, "sigma_rel", sigma_rel or _sigma_rel(gamma))
        object.__setattr__(self, "gamma", gamma)

    def _rate(self, t: Any, n: Any, u: Any, xp: Any) -> Any:
        return -xp.expm1((self.gamma + 1) * xp.log1p(-n / t))


@dataclass(frozen=True)
class Uniform(_Formula):
    """`1 - n / t`: every step since the warm-up counts equally (stochastic weight averaging)."""

    def _rate(self, t: Any, n: Any, u: Any, xp: Any) -> Any:
        return n / t


def _sigma_rel(gamma: float) -> float:
    return math.sqrt((gamma + 1) / (gamma + 3)) / (gamma + 2)


def _gamma(sigma_rel: float) -> float:
    if sigma_rel > _sigma_rel(0):
        raise ValueError(f"sigma_rel must be at most 0.2886 (a uniform average), but is {sigma_rel}.")
    # The width falls as gamma grows, and is below 1 / gamma. Bisection gives the same bits everywhere.
    low, high = 0.0, 1 / sigma_rel
    for _ in range(100):
        middle = (low + high) / 2
        low, high = (middle, high) if _sigma_rel(middle) > sigma_rel else (low, middle)
    return low


# What the `schedule` arguments take.
_Given = Callable[[Any], Any] | float | Literal["auto"]
# The meaning of schedule="auto", which later releases keep. docs/decay.md shows how it fares.
_AUTO = PowerFunction(sigma_rel=0.075)


def _checked(schedule: Any) -> Callable[[int], float]:
    if isinstance(schedule, str) and schedule == "auto":
        return _AUTO
    if isinstance(schedule, numbers.Real) or getattr(schedule, "shape", None) == ():
        return Constant(arguments.fraction("schedule", schedule))
    if isinstance(schedule, type) or not callable(schedule):
        raise TypeError(
            f'schedule must be "auto", a decay such as 0.999, a schedule object or a function from the step to a '
            f"decay, but is {schedule!r}."
        )
    return schedule  # type: ignore[no-any-return]


def _warn_of_float32(rate: float, remedy: str) -> None:
    warn(
        f"a decay of {1 - rate:.12g} is more than float32 can resolve, so most of each update is rounded away. "
        f"{remedy}, or raise update_every and lower the decay."
    )


def _is_formula(schedule: Any) -> bool:
    return type(schedule).__call__ is _Formula.__call__


def _rate(schedule: Any, t: Any, n: Any, u: Any, xp: Any = _FLOATS) -> Any:
    """`1 - decay` for any schedule, or for a plain function of `t`."""
    if _is_formula(schedule):
        return schedule._rate(t, n, u, xp)
    decay = schedule(t, n, u) if isinstance(schedule, Schedule) else schedule(t)
    return 1 - (arguments.fraction(f"The schedule's decay at t={t}", decay) if xp is _FLOATS else decay)
