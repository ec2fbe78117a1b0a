"""The wording that errors and warnings share."""

import contextlib
import importlib
import os
import sys
import warnings
from collections.abc import Iterable
from types import FrameType
from typing import Any

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
# Our context managers are entered through contextlib, whose line would tell the user nothing.
_NOT_THE_CALLER = (_PACKAGE, contextlib.__file__)
_MOST_NAMES = 5


def name(path: str) -> str:
    """A path as a message spells it. A tree that is a single tensor has the empty path."""
    return repr(path) if path else "the root"


def names(paths: Iterable[str]) -> str:
    """The first few of some paths, and how many more there are."""
    paths = list(paths)
    listed = ", ".join(map(name, paths[:_MOST_NAMES]))
    if len(paths) > _MOST_NAMES:
        return f"{listed} and {len(paths) - _MOST_NAMES} more"
    return listed


def difference(found: Iterable[str], expected: Iterable[str]) -> str:
    """How two sets of paths differ, to follow the word "it": "lacks 'a'; it has the unexpected 'b'". Empty if equal."""
    found = set(found)
    expected = set(expected)
    clauses = []
    if missing := expected - found:
        clauses.append(f"lacks {names(sorted(missing))}")
    if unexpected := found - expected:
        clauses.append(f"has the unexpected {names(sorted(unexpected))}")
    return "; it ".join(clauses)


def warn(message: str) -> None:
    """Warn at the caller's line, however deep in the package the cause was found.

    Args:
        message: What to say. It is given the prefix "emapytree: ", by which users filter these warnings.
    """
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(_NOT_THE_CALLER):
        frame = frame.f_back
        level += 1
    warnings.warn(f"emapytree: {message}", stacklevel=level)


def require(module: str, extra: str) -> Any:
    """Import an optional package, or say which extra installs it.

    Args:
        module: The name to import.
        extra: The extra of emapytree that installs it.
    """
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This part of emapytree needs {module}. Install the {extra!r} extra, emapytree[{extra}]: "
            f'in a checkout, pip install ".[{extra}]".'
        ) from error
