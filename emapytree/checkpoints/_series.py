"""Which checkpoints the sources on a command line stand for, in which order, and with which weights."""

import functools
import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path

from .._base import files
from .._base.errors import names
from . import _entries, _folders, _numbering, _runs
from ._numbering import Rank
from ._reader import Reader


class Series:
    """The checkpoints that some files, patterns or the folder of a run stand for."""

    def __init__(self, given: Sequence[str], out: str, key: str | None, trusted: bool) -> None:
        self._record = functools.cache(functools.partial(_record, trusted=trusted))
        self._listed = [_expanded(files.local_path(text)) for text in given]
        result = Path(os.path.abspath(files.local_path(out)))
        # `average` sees only the sources that --last leaves, so it could not protect the others.
        if any(Path(os.path.abspath(path)) == result for group in self._listed for path in group):
            raise ValueError(f"Writing {result} would replace the source {out}. Choose another place.")
        is_one = len(self._listed) == len(self._listed[0]) == 1
        self._run = _runs.checkpoints(self._listed[0][0], result, key) if is_one else []
        if self._run:
            self._listed = [self._run]

    def choose(
        self, last: int | None, weights: list[float] | None, needs_order: bool
    ) -> tuple[list[Path], list[float] | None]:
        """The sources, oldest first where that matters, and their weights.

        Weights go with the sources as they were typed, among which a pattern or a run stands for its checkpoints
        in their order. With `last`, there may instead be one for each that is left.
        """
        paths = [path for group in self._listed for path in group]
        if weights is not None and len(weights) == len(paths):
            paths = [path for group in self._listed for path in self._sorted(group)]
        else:
            paths = _without_links(paths)
        if last is not None:
            self._check_last(last, paths)
        # A run needs no order for an equal mean of checkpoints whose names show that they belong together.
        if last is None and not needs_order and (not self._run or _numbering.count_forms(paths) == 1):
            if weights is not None and len(weights) == len(paths):
                self._check_not_from_a_shell(paths)
            elif weights is None and (ranks := self._ranks_if_from_a_shell(paths)):
                paths = _by_rank(paths, ranks)  # The last source gives the configs and counters, so it is the newest.
            return paths, weights
        chosen = self._sorted(paths)[-last:] if last else self._sorted(paths)
        if weights is not None and len(weights) == len(paths):
            weights = [weights[paths.index(path)] for path in chosen]
        return chosen, weights

    def _check_last(self, last: int, paths: list[Path]) -> None:
        is_one_folder = len(paths) == 1 and paths[0].is_dir()
        if last > 1 and is_one_folder and not self._run:
            held = _folders.visible(paths[0])
            raise ValueError(
                f"{paths[0]} holds {names(path.name for path in held) or 'nothing'}, in which --last recognises no "
                f"series. If it is in a subfolder, pass that. If each step has its model in a subfolder, name that "
                f"with --key. {_runs.remedy(held)}"
            )
        if not 1 <= last <= len(paths):
            raise ValueError(f"--last is {last}, but must be from 1 to {len(paths)}, the number of checkpoints.")

    def _sorted(self, paths: list[Path]) -> list[Path]:
        """Oldest first: by their names, by the steps that they record, or as they were typed."""
        if len(paths) == 1:
            return paths
        named, recorded = _numbering.ranks(paths), self._recorded_ranks(paths)
        if named and recorded and not _numbering.rises_with(recorded, named):
            raise ValueError(
                f"By their names the order is {_listed(_by_rank(paths, named))}, but by the steps that they record it "
                f"is {_listed(_by_rank(paths, recorded))}. {_runs.remedy([])}"
            )
        if named:
            return _by_rank(paths, named)
        if recorded and len(set(recorded)) == len(paths):
            return _by_rank(paths, recorded)
        problem = f"Neither the names of {_listed(paths)} nor the steps that they record give their order."
        problem += max(self._record(path)[2] for path in paths)
        if any(len(group) > 1 for group in self._listed):
            raise ValueError(f"{problem} {_runs.remedy(paths)}")
        if _may_be_from_a_shell(paths):
            raise ValueError(f"{problem} They are in alphabetical order, as a shell lists them. {_runs.remedy(paths)}")
        return paths

    def _recorded_ranks(self, paths: list[Path]) -> list[Rank] | None:
        """The epoch and the step, as far as every checkpoint records them."""
        columns = [column for column in zip(*(self._record(path)[:2] for path in paths)) if None not in column]
        return list(zip(*columns)) or None

    def _ranks_if_from_a_shell(self, paths: list[Path]) -> list[Rank] | None:
        """The true order of paths that a shell may have sorted alphabetically, if that is known."""
        if not _may_be_from_a_shell(paths):
            return None
        return _numbering.ranks(paths) or self._recorded_ranks(paths)

    def _check_not_from_a_shell(self, paths: list[Path]) -> None:
        """Weights go with the sources as given, but a shell puts ckpt_10 before ckpt_9."""
        ranks = self._ranks_if_from_a_shell(paths)
        if ranks and ranks != sorted(ranks):
            raise ValueError(
                f"{_listed(paths)} are in alphabetical order, as a shell lists them, and not oldest first. Put the "
                f"pattern in quotes, or list the sources and their weights in another order."
            )


def _expanded(path: Path) -> list[Path]:
    """Not every shell expands a pattern."""
    if path.exists():
        return [path]
    found = [Path(match) for match in sorted(glob.glob(str(path)))]
    if missing := [match for match in found or [path] if not match.exists()]:
        raise FileNotFoundError(f"{missing[0]} does not exist. Check the path.")
    return found


def _without_links(paths: list[Path]) -> list[Path]:
    """Each checkpoint once, though two patterns match it or a link such as last.pt leads to it."""
    originals = {os.path.realpath(path): path for path in sorted(paths, key=lambda path: not path.is_symlink())}
    return [path for path in dict.fromkeys(paths) if originals[os.path.realpath(path)] == path]


def _record(path: Path, trusted: bool) -> tuple[int | None, int | None, str]:
    """The epoch and the step in the Trainer's state, a checkpoint or a header, and why they could not be read."""
    try:
        state = _folders.read_json((path if path.is_dir() else path.parent) / "trainer_state.json")
        if state and (path.is_dir() or _folders.is_usual(path)):
            return None, _entries.step_in(state, ["global_step"]), ""
        with Reader(trusted) as reader:
            loaded = _entries.as_state(reader.load(path)) or {}
            notes = {key.removeprefix("ss_"): int(x) for key, x in reader.metadata(path).items() if x.isdecimal()}
    except (OSError, ValueError) as error:  # This matters only if it is chosen, or if the names give no order.
        return None, None, f" {error}"
    state = {**notes, **loaded}
    return _entries.step_in(state, ["epoch"]), _entries.step_in(state, _entries.TRAINING_STEP_KEYS), ""


def _by_rank(paths: list[Path], ranks: list[Rank]) -> list[Path]:
    return [path for _, path in sorted(zip(ranks, paths))]


def _listed(paths: list[Path]) -> str:
    return names(map(str, paths))


def _may_be_from_a_shell(paths: list[Path]) -> bool:
    """Whether these differ in a number, and are sorted by code points or as shells sort in most locales."""
    texts = [str(path) for path in paths]
    folded = [re.sub(r"[\W_]", "", text).lower() for text in texts]
    is_numbered = len({tuple(re.findall(r"\d+", text)) for text in texts}) > 1
    return is_numbered and (texts == sorted(texts) or folded == sorted(folded))
