"""Which rule the user gave each leaf.

At an update, a leaf with the rule "average" is averaged, one with "copy" takes the live value, and one with "keep" is
left alone. A leaf with "share" is not stored at all: the averaged model uses the live one.
"""

from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from .._base.errors import name, names

RULES = ("average", "copy", "keep", "share")


def checked_rules(rules: Any) -> dict[str, str]:
    """The argument `rules` as a plain dict from globs to rules."""
    if rules is None:
        return {}
    if not isinstance(rules, Mapping) or not all(isinstance(glob, str) for glob in rules):
        raise TypeError(f"rules must map globs to rules, like {{'*.running_*': 'copy'}}, but is {rules!r}.")
    for glob, rule in rules.items():
        if rule not in RULES:
            raise ValueError(f"rules[{glob!r}] is {rule!r}. Choose one of {names(RULES)}.")
    return dict(rules)


def check_all_match(rules: Mapping[str, str], paths: Collection[str]) -> None:
    """Refuse a glob that matches no path, since that is probably a typing mistake."""
    for glob in rules:
        if glob not in paths and not any(fnmatchcase(path, glob) for path in paths):
            raise ValueError(
                f"The glob {glob!r} in rules matches no path. Correct or remove it. It must match a whole "
                f"path, and the paths are {names(paths)}."
            )


class Matcher:
    """Finds the first glob that matches a path.

    A glob that is the path itself is looked up and not searched for, so that a rule for each leaf costs linear time.
    """

    def __init__(self, rules: Mapping[str, str]) -> None:
        self._rules = rules
        self._order = {glob: index for index, glob in enumerate(rules)}
        self._with_wildcards = [glob for glob in rules if any(wildcard in glob for wildcard in "*?[")]

    def choose(self, paths: Sequence[str]) -> str | None:
        """The rule given for one tensor, which has several paths if it is tied. None if no glob matches."""
        path_by_rule = {}
        for path in paths:
            glob = self._first_match(path)
            if glob is not None:
                path_by_rule[self._rules[glob]] = path
        if len(path_by_rule) > 1:
            conflict = " and ".join(f"{name(path)} is {rule!r}" for rule, path in path_by_rule.items())
            raise ValueError(f"In rules, {conflict}, but they are one tied tensor. Give them the same rule.")
        return next(iter(path_by_rule), None)

    def _first_match(self, path: str) -> str | None:
        is_named = path in self._rules
        for glob in self._with_wildcards:
            if is_named and self._order[path] <= self._order[glob]:
                break
            if fnmatchcase(path, glob):
                return glob
        return path if is_named else None
