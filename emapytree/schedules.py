"""Decay schedules: how much of the old average each update keeps.

An update computes `average = decay * average + (1 - decay) * live`, and the schedule gives that decay. The default,
`InverseGamma`, suits most runs. Wherever a schedule is taken, a number stands for `Constant`, `"auto"` stands for
`PowerFunction(0.075)`, and any function from the step `t` to a decay serves too.

The formulas use three counts:

- `t` is the number of steps since the warm-up, from 1.
- `n` is the number of steps since the last applied update. That is `update_every`, but at most `t`.
- `u` is the number of applied updates since the warm-up, from 1.

A decay *per step* allows for `n`, so the length of its average does not depend on `update_every`. A decay *per update*
does not, and with `update_every=10` its average is ten times as long.

Examples:
    Call a schedule to see its decay at a step:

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


class Schedule(abc.ABC):
    """The base class of schedules.

    Subclass it for a schedule of your own that needs `n` or `u`. If `t` is enough, a plain function will do. Either
    must depend on its arguments alone, because it is also asked about steps other than the present one.

    Examples:
        A half-life of 512 samples, at 256 samples a step:

        >>> class PerSample(Schedule):
        ...     def __call__(self, t, n=1, u=None):
        ...         return 0.5 ** (n * 256 / 512)
        >>> PerSample()(10, n=2)
        0.5
    """

    @abc.abstractmethod
    def __call__(self, t: Any, n: Any = 1, u: Any = None) -> Any:
        """Give the decay of one update.

        Args:
            t: The number of steps since the warm-up, from 1.
            n: The number of steps since the last applied update.
            u: The number of applied updates since the warm-up, from 1.

        Returns:
            The decay, between 0 and 1.
        """


class _Formula(Schedule):
    """A schedule of this module: a frozen dataclass whose formula runs in any array library."""

    def __call__(self, t: float, n: float = 1, u: float | None = None) -> float:
        """Give the decay of one update.

        Args:
            t: The number of steps since the warm-up, from 1.
            n: The number of steps since the last applied update.
            u: The number of applied updates since the warm-up. By default, every step so far was applied.

        Returns:
            The decay, between 0 and 1. It is 0 during the warm-up, where `t <= 0`.
        """
        if not t > 0:
            return 0.0
        if u is None:
            u = t
        rate: float = self._rate(t, n, u, _FLOATS)
        return 1.0 - rate

    def _rate(self, t: Any, n: Any, u: Any, xp: Any) -> Any:
        """The rate, which is `1 - decay`, computed in the array library `xp`: NumPy, torch, JAX or `_FLOATS`.

        The counts may be traced values, so a formula uses `xp.where` and `xp.clip`, and never `if`, on them. It must
        not subtract a computed decay from 1: in float32, that leaves the rate of 0.9999 only three good digits.
        """
        raise NotImplementedError

    def _check(self, **checks: Callable[[str, Any], Any]) -> None:
        """Check each named field with its function from `arguments`, and keep the plain value that this returns."""
        for field, check in checks.items():
            object.__setattr__(self, field, check(field, getattr(self, field)))


@dataclass(frozen=True)
class PowerFunction(_Formula):
    """An average whose length is a fixed share of the run so far.

    The decay is `(1 - n / t) ** (gamma + 1)`, per step, which weights step `s` in proportion to `s ** gamma`. It suits
    a run of any length, and the first weights leave no trace. `schedule="auto"` is `PowerFunction(0.075)`.

    From Karras et al. 2024, [Analyzing and Improving the Training Dynamics of Diffusion
    Models](https://arxiv.org/abs/2312.02696), section 3.

    Args:
        sigma_rel: The width of the profile, which is its standard deviation as a share of the run. It is at most
            0.2886, the width of a uniform average.
        gamma: The exponent, which is at least 0. Give either this or `sigma_rel`, and the other is derived.

    Examples:
        >>> round(PowerFunction(sigma_rel=0.05).gamma, 2)
        16.97
        >>> [round(PowerFunction(0.075)(t), 4) for t in (100, 1000, 10_000)]
        [0.8927, 0.9888, 0.9989]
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
        if sigma_rel is None:
            sigma_rel = _sigma_rel(gamma)
        elif not math.isclose(sigma_rel, _sigma_rel(gamma)):
            raise ValueError(f"sigma_rel={sigma_rel} and gamma={gamma} disagree. Pass only one of them.")
        object.__setattr__(self, "sigma_rel", sigma_rel)
        object.__setattr__(self, "gamma", gamma)

    def _rate(self, t: Any, n: Any, u: Any, xp: Any) -> Any:
        return -xp.expm1((self.gamma + 1) * xp.log1p(-n / t))


def _sigma_rel(gamma: float) -> float:
    """The width of the power function with this exponent."""
    return math.sqrt((gamma + 1) / (gamma + 3)) / (gamma + 2)


def _gamma(sigma_rel: float) -> float:
    """The inverse of `_sigma_rel`. Bisection gives the same bits on every machine, as resuming a run needs."""
    if sigma_rel > _sigma_rel(0):
        raise ValueError(f"sigma_rel must be at most 0.2886 (a uniform average), but is {sigma_rel}.")
    # The width falls as gamma grows, and is always below 1 / gamma.
    low = 0.0
    high = 1 / sigma_rel
    for _ in range(100):
        middle = (low + high) / 2
        if _sigma_rel(middle) > sigma_rel:
            low = middle
        else:
            high = middle
    return low


@dataclass(frozen=True)
class Constant(_Formula):
    """The same decay at every update: the classic exponential moving average.

    It remembers about `1 / (1 - decay)` updates. Use it for a target network or a teacher, or to follow a published
    recipe. In a run that is not much longer than that, the first weights make up much of the average.

    Args:
        decay: The decay, from 0 to 1.
        per_step: Whether an update uses `decay ** n`, so that the length does not depend on `update_every`.

    Examples:
        >>> Constant(0.5)(10, n=2)
        0.5
        >>> Constant(0.5, per_step=True)(10, n=2)
        0.25
    """

    decay: float
    per_step: bool = False

    def __post_init__(self) -> None:
        self._check(decay=arguments.fraction, per_step=arguments.flag)

    def _rate(self, t: Any, n: Any, u: Any, xp: Any) -> Any:
        if self.per_step:
            return -xp.expm1(n * _log1p(self.decay - 1))
        return 1 - self.decay


@dataclass(frozen=True)
class InverseGamma(_Formula):
    """The warm-up of ema-pytorch, and the schedule of an `EMAPytree` that is given none.

    The decay is 0 at `t = 1`. After that it is `1 - (1 + (t - 1) / inv_gamma) ** -power`, per update, kept within
    `[min_value, beta]`. Use it to reproduce a run that was made with ema-pytorch.

    Args:
        beta: The highest decay. It is only a cap: by default the decay reaches 0.99 at `t = 1,000`, and 0.999 near
            `t = 31,700`. With `beta == 1` the average is frozen after `t = 1`, as in ema-pytorch.
        inv_gamma: Stretches the ramp over so many times as many steps.
        power: How fast the decay approaches 1.
        min_value: The lowest decay after `t = 1`.

    Examples:
        >>> [round(InverseGamma()(t), 4) for t in (1, 1000, 31_700)]
        [0.0, 0.99, 0.999]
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
        lowest_rate = 1 - self.beta
        highest_rate = 0.0 if self.beta == 1 else 1 - self.min_value
        ramp = (1 + (t - 1) / self.inv_gamma) ** -self.power
        return xp.where(t <= 1, 1.0, xp.clip(ramp, lowest_rate, highest_rate))


@dataclass(frozen=True)
class NumUpdates(_Formula):
    """The ramp of TensorFlow and torch-ema, and the default of diffusers.

    The decay is `min(decay, (1 + u) / (10 + u))`, per update. Until it reaches the cap, the weights in the average are
    about a tenth of the run old, so it behaves much like `"auto"`.

    Args:
        decay: The highest decay.

    Examples:
        >>> [round(NumUpdates(0.99)(t), 4) for t in (8, 90, 10_000)]
        [0.5, 0.91, 0.99]
    """

    decay: float

    def __post_init__(self) -> None:
        self._check(decay=arguments.fraction)

    def _rate(self, t: Any, n: Any, u: Any, xp: Any) -> Any:
        return xp.clip(9 / (10 + u), 1 - self.decay, 1.0)


@dataclass(frozen=True)
class Debiased(_Formula):
    """A constant decay that gives the first weights no more than their share.

    The decay is `1 - (1 - decay) / (1 - decay ** u)`, per update. The result equals an average that starts from zero
    and is divided by `1 - decay ** u`, which is what `optax.ema` returns. Use it in place of `Constant` when the run
    is not much longer than the average.

    The correction is that of Kingma and Ba 2014, [Adam](https://arxiv.org/abs/1412.6980).

    Args:
        decay: The decay that it approaches, which must be below 1.

    Examples:
        >>> [round(Debiased(0.9)(t), 3) for t in (1, 2, 100)]
        [0.0, 0.474, 0.9]
    """

    decay: float

    def __post_init__(self) -> None:
        self._check(decay=arguments.fraction)
        if self.decay == 1:
            raise ValueError("decay must be below 1 for Debiased. Its limit at 1 is Uniform().")

    def _rate(self, t: Any, n: Any, u: Any, xp: Any) -> Any:
        correction = -xp.expm1(u * _log1p(self.decay - 1))  # This is 1 - decay ** u.
        return xp.where(u <= 1, 1.0, (1 - self.decay) / correction)


@dataclass(frozen=True)
class _Ramp(_Formula):
    """A decay that goes from `start` to `end` in so many steps."""

    start: float
    end: float
    steps: float

    def __post_init__(self) -> None:
        self._check(start=arguments.fraction, end=arguments.fraction, steps=arguments.positive)

    def _share_left(self, t: Any, xp: Any) -> Any:
        """How much of the ramp's steps is still to come, from 1 down to 0."""
        return xp.clip((self.steps - t) / self.steps, 0.0, 1.0)


@dataclass(frozen=True)
class Cosine(_Ramp):
    """A decay that follows half a cosine, for the teacher in self-supervised learning.

    The decay is `end - (end - start) * (1 + cos(pi * t / steps)) / 2`, per update, and `end` after that. It is the ramp
    of [BYOL](https://arxiv.org/abs/2006.07733) and [DINO](https://arxiv.org/abs/2104.14294).

    Args:
        start: The decay at `t = 0`.
        end: The decay from `t = steps` on.
        steps: The length of the ramp, which is usually that of the run.

    Examples:
        >>> [round(Cosine(0.996, 1.0, steps=1000)(t), 4) for t in (1, 500, 1000)]
        [0.996, 0.998, 1.0]
    """

    def _rate(self, t: Any, n: Any, u: Any, xp: Any) -> Any:
        # This half-angle form keeps its digits near the end, where 1 + cos cancels.
        rise_left = xp.sin(self._share_left(t, xp) * (math.pi / 2)) ** 2
        return (1 - self.end) + (self.end - self.start) * rise_left


@dataclass(frozen=True)
class Linear(_Ramp):
    """A decay that follows a straight line, for the teacher in self-supervised learning.

    The decay is `start + (end - start) * t / steps`, per update, and `end` after that. It is the ramp of
    [V-JEPA](https://arxiv.org/abs/2404.08471).

    Args:
        start: The decay at `t = 0`.
        end: The decay from `t = steps` on.
        steps: The length of the ramp, which is usually that of the run.

    Examples:
        >>> Linear(0.5, 1.0, steps=4)(2)
        0.75
    """

    def _rate(self, t: Any, n: Any, u: Any, xp: Any) -> Any:
        return (1 - self.end) + (self.end - self.start) * self._share_left(t, xp)


@dataclass(frozen=True)
class HalfLife(_Formula):
    """A decay given as the number of steps in which a weight halves.

    The decay is `0.5 ** (n / h)`, per step, with the half-life `h = min(steps, rampup * t)`. Use it for a recipe that
    states its average in samples: divide those by the batch size, and the average holds when that changes.

    Args:
        steps: The half-life, in steps.
        rampup: If given, the half-life is at most this share of the run so far, so that early weights fade quickly.

    Examples:
        >>> HalfLife(100)(1000, n=100)
        0.5
        >>> HalfLife(100, rampup=0.05)(20)
        0.5
    """

    steps: float
    rampup: float | None = None

    def __post_init__(self) -> None:
        self._check(steps=arguments.positive)
        if self.rampup is not None:
            self._check(rampup=arguments.positive)

    def _rate(self, t: Any, n: Any, u: Any, xp: Any) -> Any:
        half_life = self.steps
        if self.rampup is not None:
            half_life = xp.clip(self.rampup * t, 0.0, self.steps)
        return -xp.expm1(-math.log(2) * n / half_life)


@dataclass(frozen=True)
class Uniform(_Formula):
    """The plain mean of all steps since the warm-up: stochastic weight averaging.

    The decay is `1 - n / t`, per step. Nothing is ever forgotten, so start it late in the run, with
    `update_after_step`.

    From Izmailov et al. 2018, [Averaging Weights Leads to Wider Optima and Better
    Generalization](https://arxiv.org/abs/1803.05407).

    Examples:
        >>> [Uniform()(t) for t in (1, 2, 4)]
        [0.0, 0.5, 0.75]
    """

    def _rate(self, t: Any, n: Any, u: Any, xp: Any) -> Any:
        return n / t


# The rest of this file is how the package takes schedules and evaluates them.


def _log1p(x: float) -> float:
    """`math.log1p`, but minus infinity at -1 as in NumPy. A decay of 0 needs that."""
    return math.log1p(x) if x > -1 else -math.inf


def _clip(x: float, low: float, high: float) -> float:
    if x < low:
        return low
    if x > high:
        return high
    return x


def _where(condition: bool, if_true: float, if_false: float) -> float:
    return if_true if condition else if_false


# An array library for Python's own numbers: the part of NumPy's namespace that the formulas use.
_FLOATS = SimpleNamespace(expm1=math.expm1, log1p=_log1p, sin=math.sin, clip=_clip, where=_where)

# What the `schedule` arguments take.
_Given = Callable[[Any], Any] | float | Literal["auto"]
# The meaning of schedule="auto", which later releases keep.
_AUTO = PowerFunction(sigma_rel=0.075)
# Below this rate, float32 rounds away any change smaller than about 1% of the value.
_FLOAT32_LEAST_RATE = 2.0**-17


def _checked(schedule: Any) -> Callable[[int], float]:
    """A `schedule` argument as a schedule object or a function."""
    if isinstance(schedule, str) and schedule == "auto":
        return _AUTO
    is_number = isinstance(schedule, numbers.Real) or getattr(schedule, "shape", None) == ()
    if is_number:
        return Constant(arguments.fraction("schedule", schedule))
    if isinstance(schedule, type) or not callable(schedule):
        raise TypeError(
            f'schedule must be "auto", a decay such as 0.999, a schedule object or a function from the step to a '
            f"decay, but is {schedule!r}."
        )
    return schedule  # type: ignore[no-any-return]


def _is_formula(schedule: Any) -> bool:
    """Whether this is one of the schedules above, and not a user's subclass with a `__call__` of its own."""
    return type(schedule).__call__ is _Formula.__call__


def _rate(schedule: Any, t: Any, n: Any, u: Any, xp: Any = _FLOATS) -> Any:
    """`1 - decay` for any schedule, or for a plain function of `t`."""
    if _is_formula(schedule):
        return schedule._rate(t, n, u, xp)
    decay = schedule(t, n, u) if isinstance(schedule, Schedule) else schedule(t)
    if xp is _FLOATS:  # Otherwise the decay may be a traced value, which cannot be checked.
        decay = arguments.fraction(f"The schedule's decay at t={t}", decay)
    return 1 - decay


def _comes_to_rest(schedule: Any) -> bool:
    """Whether a schedule rises to a decay of 1, so that its last updates are meant to change next to nothing."""
    return isinstance(schedule, Cosine | Linear) and schedule.end == 1


def _warn_of_float32(rate: float, remedy: str) -> None:
    warn(
        f"a decay of {1 - rate:.12g} is more than float32 can resolve, so most of each update is rounded away. "
        f"{remedy}, or raise update_every and lower the decay."
    )
