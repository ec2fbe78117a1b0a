"""Which rule the user gave each leaf."""

from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from .._base.errors import name, names

RULES = ("average", "copy", "keep", "share")


def checked_rules(rules: Any) -> dict[str, str]:
    if rules is None:
        return {}
    if not isinstance(rules, Mapping) or not all(isinstance(glob, str) for glob in rules):
        raise TypeError(f"rules must map globs to rules, like {{'*.running_*': 'copy'}}, but is {rules!r}.")
    for glob, rule in rules.items():
        if rule not in RULES:
            raise ValueError(f"rules[{glob!r}] is {rule!r}. Choose one of {names(RULES)}.")
    return dict(rules)


def check_all_match(rules: Mapping[str, str], paths: Collection[str]) -> None:
    for glob in rules:
        if glob not in paths and not any(fnmatchcase(path, glob) for path in paths):
            raise ValueError(
                f"The glob {glob!r} in rules matches no path. Correct or remove it. It must match a whole "
                f"path, and the paths are {names(paths)}."
            )


class Matcher:
    """Finds the first glob that matches a path. Plain names are looked up, so one for each leaf costs linear time."""

    def __init__(self, rules: Mapping[str, str]) -> None:
        self._rules = list(rules.values())
        self._names = {glob: index for index, glob in enumerate(rules)}
        self._patterns = [(index, glob) for glob, index in self._names.items() if not set(glob).isdisjoint("*?[")]

    def choose(self, paths: Sequence[str]) -> str | None:
        """The rule given for one tensor, which has several paths if it is tied. None if no glob matches."""
        given = {}
        for path in paths if self._rules else ():
            last = self._names.get(path, len(self._rules))
            first = next((index for index, glob in self._patterns if index < last and fnmatchcase(path, glob)), last)
            if first < len(self._rules):
                given[self._rules[first]] = path
        if len(given) > 1:
            conflict = " and ".join(f"{name(path)} is {rule!r}" for rule, path in given.items())
            raise ValueError(f"In rules, {conflict}, but they are one tied tensor. Give them the same rule.")
        return next(iter(given), None)
