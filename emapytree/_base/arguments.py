"""Checks of arguments. Each takes the argument's name and its value, and returns the value in its plain form."""

import functools
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

import torch

from .errors import names

_P = ParamSpec("_P")
STORAGE_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


def integer(argument: str, value: Any, low: int) -> int:
    """A whole number of at least `low`. A float such as `1e4` is accepted, and a bool is not."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{argument} must be a whole number, but is {value!r}.")
    if value < low:
        raise ValueError(f"{argument} must be at least {low}, but is {value!r}.")
    return operator.index(value)


def real(argument: str, value: Any) -> float:
    """Any real number, which may come as a tensor or an array with no dimensions."""
    if getattr(value, "shape", None) == ():
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{argument} must be a number, but is {value!r}.")
    return float(value)


def fraction(argument: str, value: Any) -> float:
    """A number from 0 to 1, both included."""
    number = real(argument, value)
    if not 0 <= number <= 1:
        raise ValueError(f"{argument} must be between 0 and 1, but is {value!r}.")
    return number


def positive(argument: str, value: Any) -> float:
    number = real(argument, value)
    if not 0 < number < float("inf"):
        raise ValueError(f"{argument} must be positive and finite, but is {value!r}.")
    return number


def flag(argument: str, value: Any) -> bool:
    """True or False. 0 and 1 are accepted, but not a string such as "false", which would count as true."""
    if value not in (True, False):
        raise TypeError(f"{argument} must be True or False, but is {value!r}.")
    return bool(value)


def choice(argument: str, value: Any, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{argument} must be one of {names(choices)}, but is {value!r}.")
    return value


def float_dtype(argument: str, value: Any) -> torch.dtype | None:
    """A floating-point dtype or None. It may be named: "bfloat16" or "torch.bfloat16"."""
    dtype = _named_dtype(value)
    if dtype is None:
        return None
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise TypeError(f"{argument} must be a floating-point torch dtype or its name, but is {value!r}.")
    return dtype


def storage_dtype(argument: str, value: Any) -> torch.dtype | None:
    """Like `float_dtype`, for the dtypes in which an average can be kept."""
    dtype = _named_dtype(value)
    if dtype is None:
        return None
    if not isinstance(dtype, torch.dtype) or dtype not in STORAGE_DTYPES:
        listed = ", ".join(map(str, STORAGE_DTYPES))
        raise ValueError(f"{argument} must be one of {listed}, or its name, but is {value!r}.")
    return dtype


def explains_decay(constructor: Callable[_P, None]) -> Callable[_P, None]:
    """Decorates a constructor, so that other libraries' names for the decay get an error that says what to write.

    Args:
        constructor: An `__init__` that takes `schedule`.
    """

    @functools.wraps(constructor)
    def checked(*args: _P.args, **kwargs: _P.kwargs) -> None:
        for name in ("decay", "ema_decay"):
            if name in kwargs:
                raise TypeError(
                    f"There is no argument {name!r}. Leave it out for an average whose length grows with "
                    f"the run, or write schedule={kwargs[name]!r} for that constant decay."
                )
        constructor(*args, **kwargs)

    return checked


def _named_dtype(value: Any) -> Any:
    """What torch has under this name. Anything else is left as it is, for the caller to judge."""
    if not isinstance(value, str):
        return value
    # `getattr` would import a submodule of torch that happens to have the name.
    return vars(torch).get(value.removeprefix("torch."), value)
