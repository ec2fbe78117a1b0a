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
    while frame is not None and frame.f_code.co_filename.startswith(_NOT_THE_CALLER):
        frame, level = frame.f_back, level + 1
    warnings.warn(f"emapytree: {message}", stacklevel=level)


def require(module: str, extra: str) -> Any:
    """Import an optional package, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This part of emapytree needs {module}. Install the {extra!r} extra, emapytree[{extra}]: "
            f'in a checkout, pip install ".[{extra}]".'
        ) from error
