"""The order that the numbers in checkpoints' names give, where they leave no doubt."""

import os
import re
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

Rank = tuple[Decimal | int, ...]  # Checkpoints are sorted by it.

_DATE = re.compile(r"(?<!\d)(20[123]\d)[-_.]?(0[1-9]|1[012])[-_.]?(0[1-9]|[12]\d|3[01])(?!\d)")
_NUMBER = re.compile(
    r"(?P<word>(?:top[15]|f1)(?=[-_= ]\d)|[a-z]*)[-_= .]?-?"
    r"(?P<digits>\d+(?:\.\d+)*(?:e[-+]?\d{1,2}(?!\d))?)(?P<unit>[kmb](?![a-z]))?"
)
_UNITS = {None: 1, "k": 10**3, "m": 10**6, "b": 10**9}
# The kinds of number by the word before them, in the order in which they decide.
_KINDS = {
    "score": r"(val|valid|eval|test|train|best|m)?"
    r"(loss|acc|accuracy|top[15]?|f1?|auc|map|iou|dice|wer|cer|bleu|ppl|fid|psnr|score|reward|lr|err|errors?)"
    r"|val|valid|test",
    "epoch": r".*epoch.*|e|ep|eps|epo",
    "step": r".*(step|iter|update).*|it|itr|ba|gs|kimg",
    "date": r"date",
    "plain": r".*",
}
# What starts again within an epoch or a day, as in epoch_3_500 and 2026-11-30_2310.
_WITHIN = {"epoch": ("step", "plain"), "date": ("plain",)}


def is_numbered(path: Path) -> bool:
    """Whether its own name has a number that could count the steps."""
    return any(kind != "score" for kind, _ in _parse(path.name)[1])


def count_forms(paths: Sequence[Path]) -> int:
    """How many different names these have, apart from their numbers."""
    return len({_parse(path.name)[0] for path in paths})


def ranks(paths: Sequence[Path]) -> list[Rank] | None:
    """A different rank for each path, or None if the names leave the order in doubt.

    The names must be alike but for their numbers. Folders count too where they are, as in epoch_2/step_100.pt.
    """
    own_names = [path.name for path in paths]
    if len(set(own_names)) == 1:
        own_names = [path.absolute().parent.name for path in paths]
    for texts in (list(map(os.path.abspath, paths)), own_names):
        forms, rows = zip(*map(_parse, texts))
        if len(set(forms)) == 1:
            found = _ranks_of(rows)
            return found if found and len(set(found)) == len(paths) else None
    return None


def rises_with(values: Sequence[Any], by: Sequence[Rank]) -> bool:
    """Whether the values never fall when they are taken in the order of these ranks."""
    ordered = [value for _, value in sorted(zip(by, values))]
    return ordered == sorted(ordered)


def _parse(name: str) -> tuple[str, list[tuple[str, Decimal]]]:
    """The name without its suffix and its numbers, and the kind and the value of each number."""
    name = re.sub(r"\.[a-z]+$", "", name.lower())
    name = _DATE.sub(lambda date: "_date" + "".join(date.groups()), name)
    return _NUMBER.sub(r"\g<word>#", name), list(map(_number, _NUMBER.finditer(name)))


def _number(match: re.Match[str]) -> tuple[str, Decimal]:
    digits = match["digits"]
    is_scaled = "e" in digits or match["unit"]
    if digits.count(".") > bool(is_scaled):
        return "score", Decimal(0)
    value = Decimal(digits) * _UNITS[match["unit"]]
    kind = next(kind for kind, words in _KINDS.items() if re.fullmatch(words, match["word"]))
    return "score" if value % 1 else kind, value


def _ranks_of(rows: Sequence[list[tuple[str, Decimal]]]) -> list[Rank] | None:
    """The numbers that differ between the names, and are no scores, must all give one order."""
    columns = []
    for numbers in zip(*rows):
        kinds, values = zip(*numbers)
        if "score" not in kinds and len(set(values)) > 1:
            columns.append((kinds[0], values))
    if not columns:
        return None
    deciding = sorted(columns, key=lambda column: list(_KINDS).index(column[0]))
    found: list[Rank] = list(zip(*(values for _, values in deciding)))
    first = columns.index(deciding[0])
    within = _WITHIN.get(deciding[0][0], ())
    must_rise = [values for place, (kind, values) in enumerate(columns) if place < first or kind not in within]
    return found if all(rises_with(values, found) for values in must_rise) else None
