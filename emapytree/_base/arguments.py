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
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{argument} must be a whole number, but is {value!r}.")
    if value < low:
        raise ValueError(f"{argument} must be at least {low}, but is {value!r}.")
    return operator.index(value)


def real(argument: str, value: Any) -> float:
    if getattr(value, "shape", None) == ():
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{argument} must be a number, but is {value!r}.")
    return float(value)


def fraction(argument: str, value: Any) -> float:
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
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"{argument} must be a floating-point torch dtype or its name, but is {value!r}.")
    return dtype


def storage_dtype(argument: str, value: Any) -> torch.dtype | None:
    """Like `float_dtype`, for the dtypes in which an average can be kept."""
    dtype = _named_dtype(value)
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype in STORAGE_DTYPES):
        listed = ", ".join(map(str, STORAGE_DTYPES))
        raise ValueError(f"{argument} must be one of {listed}, or its name, but is {value!r}.")
    return dtype


def explains_decay(constructor: Callable[_P, None]) -> Callable[_P, None]:
    """Decorates a constructor, so that other libraries' names for the decay get an error that says what to write."""

    @functools.wraps(constructor)
    def checked(*args: _P.args, **kwargs: _P.kwargs) -> None:
        for name in ("decay", "ema_decay"):
            if name in kwargs:
                raise TypeError(
                    f'There is no argument {name!r}. Write schedule="auto" for an average whose length grows with '
                    f"the run, or schedule={kwargs[name]!r} for that constant decay."
                )
        constructor(*args, **kwargs)

    return checked


def _named_dtype(value: Any) -> Any:
    return vars(torch).get(value.removeprefix("torch."), value) if isinstance(value, str) else value
