"""Argument checks and the wording that errors and warnings share."""

import importlib
import numbers
import operator
import os
import sys
import warnings
from collections.abc import Iterable
from types import FrameType
from typing import Any

_PACKAGE = os.path.dirname(__file__) + os.sep


def name(path: str) -> str:
    return repr(path) if path else "the root"


def names(paths: Iterable[str]) -> str:
    listed = list(paths)
    more = f" and {len(listed) - 5} more" if len(listed) > 5 else ""
    return ", ".join(map(name, listed[:5])) + more


def difference(found: Iterable[str], expected: Iterable[str]) -> str:
    """Say how two sets of paths differ, to follow "the tree" or "the checkpoint". Empty if they do not."""
    found, expected = set(found), set(expected)
    parts = [("lacks", expected - found), ("has the unexpected", found - expected)]
    return "; it ".join(f"{verb} {names(sorted(paths))}" for verb, paths in parts if paths)


def warn(message: str) -> None:
    """Warn at the caller's line, however deep in the package the cause was found."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(f"emapytree: {message}", stacklevel=level)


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


def float_dtype(argument: str, value: Any) -> None:
    if value is not None and getattr(value, "is_floating_point", None) is not True:
        raise TypeError(f"{argument} must be a floating-point torch dtype, but is {value!r}.")


def missing_extra(module: str, extra: str) -> ImportError:
    return ImportError(
        f"This part of emapytree needs {module}. Install the {extra!r} extra, emapytree[{extra}]: "
        f'in a checkout, pip install ".[{extra}]".'
    )


def require(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise missing_extra(module, extra) from error
