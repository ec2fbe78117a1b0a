"""The order that the numbers in checkpoints' names give, where they leave no doubt."""

import collections
import itertools
import math
import os
import re
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from . import _folders

Rank = tuple[Decimal | int, ...]  # Checkpoints are sorted by it.

_EPOCH = re.compile(r"epoch[a-z]*$|^(e|ep|eps|epo)$")
_STEP = re.compile(r"(step|iter|update)[a-z]*$|^(it|itr|ba|gs|kimg)$")
_LABEL_AFTER = re.compile(r"[-_ ]?(steps|iters|iterations|updates|epochs)|step|iter|epoch")  # As in 900_steps.
_SCORE = re.compile(
    r"(val|valid|eval|test|train|best|m)?"
    r"(loss|acc|accuracy|top|f|auc|map|iou|dice|wer|cer|bleu|ppl|fid|psnr|score|reward|lr|err|errors?)"
    r"|val|valid|test"
)
_RESTART = re.compile(r"stage|phase|round|cycle|task|run|v|version|seed|fold|trial")  # Steps may start again.
_DATE = re.compile(r"(?<!\d)(20[123]\d)[-_.]?(0[1-9]|1[012])[-_.]?(0[1-9]|[12]\d|3[01])(?!\d)")
_NUMBER = re.compile(
    r"(?P<word>(?:top[15]|f1)(?=[-_= ]\d)|[a-z]*)(?P<gap>[-_= .]?-?)"
    r"(?P<digits>\d+(?:\.\d+)?(?:e[-+]?\d{1,2}(?!\d))?)(?P<unit>[kmb](?![a-z]))?"
)
_UNITS = {None: 1, "k": 10**3, "m": 10**6, "b": 10**9}


class _Number(NamedTuple):
    """A number in a name. Its kind is "epoch", "step", "restart", "date", "score", "plain" or "doubtful"."""

    kind: str
    value: Decimal


def is_numbered(path: Path, *, surely: bool = False) -> bool:
    """Whether its own name has a number that could count the steps. With `surely`, one that cannot be a score."""
    others = ("score", "doubtful") if surely else ("score",)
    return any(number.kind not in others for number in _parse(_bare_name(path.name))[1])


def count_forms(paths: Sequence[Path]) -> int:
    """How many different names these have, apart from their numbers."""
    return len({_parse(_bare_name(path.name))[0] for path in paths})


def ranks(paths: Sequence[Path]) -> list[Rank] | None:
    """A different rank for each path, or None if the names leave the order in doubt.

    The names must be alike but for their numbers. Folders count too where they are, as in epoch_2/step_100.pt.
    """
    own_names = [_bare_name(path.name) for path in paths]
    if len(set(own_names)) == 1:
        own_names = [path.absolute().parent.name for path in paths]
    for texts in (distinct_parts(paths), own_names):
        forms, rows = zip(*map(_parse, texts))
        if len(set(forms)) == 1:
            found = _ranks_of(rows)
            return found if found and len(set(found)) == len(paths) else None
    return None


def distinct_parts(paths: Sequence[Path]) -> list[str]:
    """Each path without its suffix, and without the folders that all of them are in."""
    parts = [Path(os.path.abspath(path)).parts for path in paths]
    while all(len(own) > 1 and own[0] == parts[0][0] for own in parts):
        parts = [own[1:] for own in parts]
    return ["/".join([*own[:-1], _bare_name(own[-1])]) for own in parts]


def _bare_name(name: str) -> str:
    stem, suffix = os.path.splitext(name)
    return stem if suffix.lower() in _folders.SUFFIXES else name


def _parse(name: str) -> tuple[str, list[_Number]]:
    """The name without its numbers, and those."""
    name = _DATE.sub(lambda date: "_date" + "".join(date.groups()), name.lower())
    numbers = [_number(match) for match in _NUMBER.finditer(name)]
    return _NUMBER.sub(r"\g<word>#", name), numbers


def _number(match: re.Match[str]) -> _Number:
    word, digits = match["word"], match["digits"]
    value = Decimal(digits) * _UNITS[match["unit"]]
    is_glued = bool(word) and not match["gap"]
    is_score = bool(_SCORE.fullmatch(word.rstrip("15")))
    has_fraction = value % 1 != 0 or ("." in digits and "e" not in digits and not match["unit"])
    if has_fraction and is_glued and not is_score and "e" not in digits and value >= 1:
        return _Number("doubtful", Decimal(digits.partition(".")[2]))  # As in resnet50.8, or else a score.
    if has_fraction or (is_score and (is_glued or "=" in match["gap"])):
        return _Number("score", value)
    if is_score:
        return _Number("doubtful", value)  # In best_acc_900 it may be the accuracy or the step.
    if not word and match["gap"] == ".":
        return _Number("doubtful", value)  # In model.10.0.44 it may be the decimals of a loss.
    following = _LABEL_AFTER.match(match.string, match.end())
    for label in (word, following[0] if following else ""):
        if _EPOCH.search(label):
            return _Number("epoch", value)
        if _STEP.search(label):
            return _Number("step", value)
    if word == "date":
        return _Number("date", value)
    return _Number("restart" if _RESTART.fullmatch(word) else "plain", value)


def _ranks_of(rows: Sequence[list[_Number]]) -> list[Rank] | None:
    """Only numbers that differ between the names count. The first of these kinds that the names have decides."""
    columns: dict[str, list[list[Decimal]]] = collections.defaultdict(list)
    before_steps: list[list[Decimal]] = []
    for numbers in zip(*rows):
        values = [number.value for number in numbers]
        if len({number.kind for number in numbers}) == 1 < len(set(values)):
            columns[numbers[0].kind].append(values)
            if numbers[0].kind == "step":
                before_steps = list(columns["plain"])
    counters = columns["epoch"] + columns["step"] or columns["date"]
    found: list[Rank]
    if counters:
        found = list(zip(*counters, *columns["plain"]))  # The plain ones settle ties, as in epoch_3_500.
        must_rise = columns["epoch"] + columns["date"]
        if len(columns["step"]) > 1:
            must_rise += columns["step"]
        if not columns["epoch"]:  # In ckpt_2_step_600 the 2 may be an epoch, with which the steps start again.
            must_rise += [column for column in before_steps if _counts(set(column), fewest=2)]
    elif columns["plain"] or columns["restart"]:
        first, *others = columns["plain"] + columns["restart"]
        found = list(zip(first, *others))
        # The first may be a score or a day of the month, unless it is, or rises with, all that look like counters.
        counting = [column for column in others if len(set(column)) == len(rows) and _counts(set(column))]
        repeats = len(set(first)) < len(rows)  # As the epoch does in 0_900, 1_100, 1_200.
        is_counter = bool(counting) or _counts(set(first), fewest=2 if repeats else 3)
        must_rise = counting if is_counter else others
    else:
        counting = [column for column in columns["doubtful"] if _counts(set(column))]
        return list(zip(*counting)) if len(counting) == 1 else None
    return found if all(rises_with(column, found) for column in must_rise + columns["restart"]) else None


def rises_with(values: Sequence[Decimal] | Sequence[Rank], by: Sequence[Rank]) -> bool:
    """Whether the values never fall when they are taken in the order of these ranks."""
    ordered = [value for _, value in sorted(zip(by, values))]
    return ordered == sorted(ordered)  # type: ignore[type-var]


def _counts(values: set[Decimal], fewest: int = 3) -> bool:
    """Whether these look like a counter or a clock, as no score would: equal steps, round numbers or Unix times."""
    gaps = {after - before for before, after in itertools.pairwise(sorted(values))}
    if len(gaps) == 1 and len(values) >= (fewest if gaps == {1} else 3):
        return True
    return math.gcd(*map(int, values)) >= 100 or min(values) > 10**9
