"""Which rule applies to each leaf."""

from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from ._errors import name, names

RULES = ("average", "copy", "keep", "share")


def checked(rules: Any) -> dict[str, str]:
    if rules is None:
        return {}
    if not isinstance(rules, Mapping) or not all(isinstance(glob, str) for glob in rules):
        raise TypeError(f"rules must map globs to rules, like {{'*.running_*': 'copy'}}, but is {rules!r}.")
    for glob, rule in rules.items():
        if rule not in RULES:
            raise ValueError(f"rules[{glob!r}] is {rule!r}. Choose one of {names(RULES)}.")
    return dict(rules)


def _matches(path: str, glob: str) -> bool:
    return path == glob or fnmatchcase(path, glob)


def check_all_match(rules: Mapping[str, str], paths: Iterable[str]) -> None:
    paths = list(paths)
    for glob in rules:
        if not any(_matches(path, glob) for path in paths):
            raise ValueError(
                f"The glob {glob!r} in rules matches no path. Correct or remove it. It must match a whole "
                f"path, and the paths are {names(paths)}."
            )


def choose(rules: Mapping[str, str], paths: Sequence[str]) -> str | None:
    """The rule given for one tensor, which has several paths if it is tied. None if no glob matches."""
    given = {}
    for path in paths:
        for glob, rule in rules.items():
            if _matches(path, glob):
                given[rule] = path
                break
    if len(given) > 1:
        conflict = " and ".join(f"{name(path)} is {rule!r}" for rule, path in given.items())
        raise ValueError(f"In rules, {conflict}, but they are one tied tensor. Give them the same rule.")
    return next(iter(given), None)
