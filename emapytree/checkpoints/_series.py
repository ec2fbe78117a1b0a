"""Which checkpoints the sources on a command line stand for, in which order, and with which weights."""

import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path

from .._base import files
from .._base.errors import names, warn
from . import _entries, _folders, _numbering
from ._numbering import Rank
from ._reader import Reader

_LIST_THEM = "List the checkpoints that you want by name, oldest first, without --last."
# The number of the process that wrote a file, as in mp_rank_01_model_states.pt and consolidated.01.pth.
_PROCESS = re.compile(r"(?<![a-z])(?:rank|shard|consolidated)[-_.]?\d+")


class Series:
    """The checkpoints that some files, patterns or the folder of a run stand for."""

    def __init__(self, given: Sequence[str], out: str, trusted: bool) -> None:
        self._trusted = trusted
        self._records: dict[Path, tuple[int | None, int | None]] = {}
        self._unreadable = ""  # Why a record could not be read.
        self._listed = [_expanded(files.local_path(text)) for text in given]
        result = Path(os.path.abspath(files.local_path(out)))
        # `average` sees only the sources that --last leaves, so it could not protect the others.
        if any(Path(os.path.abspath(path)) == result for group in self._listed for path in group):
            raise ValueError(f"Writing {result} would replace the source {out}. Choose another place.")
        self._is_run = False
        if len(self._listed) == len(self._listed[0]) == 1:
            inner = _checkpoints_of_run(self._listed[0][0], result)
            self._is_run = bool(inner)
            self._listed = [inner] if inner else self._listed

    def choose(
        self, last: int | None, weights: list[float] | None, needs_order: bool
    ) -> tuple[list[Path], list[float] | None]:
        """The sources, oldest first where that is known, and their weights.

        Weights go with the sources as they were typed, among which a pattern or a run stands for its checkpoints
        in their order. With `last`, there may instead be one for each that is left.
        """
        paths: list[Path] = []
        for group in self._listed:
            paths += self._sorted(group, must_agree=weights is not None) or group
        has_all_weights = weights is not None and len(weights) == len(paths)
        if not has_all_weights:
            paths = self._without_repeats(paths)
        if last is not None:
            self._check_last(last, paths)
        needs_order = needs_order or last is not None
        if self._is_run:
            # A run needs no order only for an equal mean of checkpoints whose names show that they belong together.
            needs_order = needs_order or weights is not None or _numbering.count_forms(paths) > 1
        ordered = self._sorted(paths, must_agree=needs_order)
        if weights is not None and not needs_order:
            self._warn_if_weights_may_be_misplaced(paths, ordered)
            return paths, weights
        if ordered is None and needs_order:
            self._check_stands_as_given(paths, last)
        places = [paths.index(path) for path in ordered] if ordered else list(range(len(paths)))
        places = places[-last:] if last else places
        if weights is not None and len(weights) == len(paths):
            weights = [weights[place] for place in places]
        return [paths[place] for place in places], weights

    def _check_last(self, last: int, paths: list[Path]) -> None:
        is_one_folder = len(paths) == 1 and paths[0].is_dir()
        if last > 1 and is_one_folder and not self._is_run:
            raise ValueError(
                f"No series of numbered checkpoints was found directly in {paths[0]}. If it is in a subfolder, pass "
                f"that. {_LIST_THEM}"
            )
        if not 1 <= last <= len(paths):
            raise ValueError(f"--last is {last}, but must be from 1 to {len(paths)}, the number of checkpoints.")

    def _sorted(self, paths: list[Path], must_agree: bool) -> list[Path] | None:
        """Oldest first, by their names or by the steps that they record. None if neither gives an order."""
        if len(paths) == 1:
            return paths
        named, recorded = _numbering.ranks(paths), self._recorded_ranks(paths)
        if named and recorded and not _numbering.rises_with(recorded, named):
            if not must_agree:
                return None
            raise ValueError(
                f"By their names the order is {_listed(paths, named)}, but by the steps that they record it is "
                f"{_listed(paths, recorded)}. {_LIST_THEM} Use --weights in place of --decay."
            )
        if named:
            return _by_rank(paths, named)
        return _by_rank(paths, recorded) if recorded and len(set(recorded)) == len(paths) else None

    def _recorded_ranks(self, paths: list[Path]) -> list[Rank] | None:
        """The epoch and the step, as far as every checkpoint records them."""
        columns = [column for column in zip(*map(self._record, paths)) if None not in column]
        return list(zip(*columns)) or None

    def _record(self, path: Path) -> tuple[int | None, int | None]:
        if path not in self._records:
            try:
                with Reader(self._trusted) as reader:
                    self._records[path] = _epoch_and_step(path, reader)
            except (OSError, ValueError) as error:  # This matters only if it is chosen, or if the names give no order.
                self._unreadable = f" {error}"
                self._records[path] = None, None
        return self._records[path]

    def _without_repeats(self, paths: list[Path]) -> list[Path]:
        """Less the links to other sources, such as last.pt. A copy that is named so gets a warning."""
        originals = {os.path.realpath(path) for path in paths if not path.is_symlink()}
        paths = [path for path in paths if not (path.is_symlink() and os.path.realpath(path) in originals)]
        numbered = {self._record(path): path for path in paths if _numbering.is_numbered(path)}
        numbered.pop((None, None), None)
        for path in paths:
            if not _numbering.is_numbered(path) and (twin := numbered.get(self._record(path))):
                warn(f"{path} records the same step as {twin}. If it is a copy, leave it out, or it counts twice.")
        return paths

    def _check_stands_as_given(self, paths: list[Path], last: int | None) -> None:
        """A list that was typed is in the order meant. That of a folder or a pattern is only alphabetical."""
        problem = f"Neither the names of {names(map(str, paths))} nor the steps that they record give their order."
        problem += self._unreadable
        if any(len(group) > 1 for group in self._listed):
            raise ValueError(f"{problem} {_remedy(paths)}")
        if not _is_alphabetical(paths):
            return
        # A shell may have expanded a pattern, so the list must look like a series that is oldest first.
        parts = dict(zip(paths, _numbering.distinct_parts(paths)))
        numbers = {path: set(re.findall(r"\d+", part)) for path, part in parts.items()}
        in_all = set.intersection(*numbers.values())  # Such as the 50 of resnet50.
        numbered = [path for path in paths if numbers[path] - in_all]
        if not numbered:
            return
        ordered = self._sorted(numbered, must_agree=True)
        is_out_of_order = ordered is not None and ordered != paths[: len(ordered)]
        # The end of a run is called "last" or "final", or has the name of the others without a number.
        ends = [parts[path] for path in paths[len(numbered) :]]
        ends_the_run = all(re.search("last|latest|final", end) or parts[paths[0]].startswith(end) for end in ends)
        if ordered and not is_out_of_order and ends_the_run:
            return
        if last is not None or is_out_of_order:
            problem += " They are in alphabetical order, as a shell gives a pattern."
            raise ValueError(f"{problem} {_remedy(paths)}")
        warn(f"{problem} They are taken as given, which is alphabetically. Check that the oldest is first.")

    def _warn_if_weights_may_be_misplaced(self, paths: list[Path], ordered: list[Path] | None) -> None:
        has_pattern = any(len(group) > 1 for group in self._listed)
        if not _is_alphabetical(paths) or ordered == paths:
            return
        listed = names(map(str, paths))
        if ordered is not None:
            warn(
                f"the weights go with the sources as given, {listed}, which is not oldest first. If a "
                f"shell expanded a pattern, put it in quotes."
            )
        elif has_pattern:
            warn(f"the weights go with the sources in alphabetical order, as no other is known: {listed}.")


def _remedy(paths: list[Path]) -> str:
    """What to pass in place of these, which have no order. If they mix several series, a pattern for each."""
    shared = set.intersection(*(set(path.parts) for path in paths))  # Such as the run's folder, whose numbers stay.
    patterns = set()
    for path in paths:
        parts = [part if part in shared else re.sub(r"\d+", "[0-9]*", part) for part in path.parts]
        patterns.add(str(Path(*parts)))
    matches = {pattern: [Path(match) for match in glob.glob(pattern)] for pattern in sorted(patterns)}
    series = {pattern: found for pattern, found in matches.items() if len(found) > 1}
    # To offer only some of the series would lead the user to take the wrong one.
    if not series or not all(set(found) < set(paths) and _numbering.ranks(found) for found in series.values()):
        return _LIST_THEM
    return f"{_LIST_THEM} Or pass one series, in quotes: {names(series)}."


def _expanded(path: Path) -> list[Path]:
    """Not every shell expands a pattern."""
    if path.exists():
        return [path]
    found = [Path(match) for match in sorted(glob.glob(str(path)))]
    if missing := [match for match in found or [path] if not match.exists()]:
        raise FileNotFoundError(f"{missing[0]} does not exist. Check the path.")
    return found


def _checkpoints_of_run(folder: Path, out: Path) -> list[Path]:
    """The numbered checkpoints in a folder. Empty if it is a model's own."""
    if not folder.is_dir() or _folders.is_distributed(folder):
        return []
    members = set(_folders.members(folder).values())
    members |= set(filter(_may_have_models_in_subfolders, _folders.visible(folder)))
    found = sorted(path for path in members if Path(os.path.abspath(path)) != out)
    numbered = [path for path in found if _numbering.is_numbered(path) and not _folders.is_usual(path)]
    # Beside a plain series, best_acc_91.pt or a folder of saved samples is no part of it.
    numbered = [path for path in numbered if _is_plainly_a_checkpoint(path)] or numbered
    if _folders.usual_weights(folder) and not any(path.is_dir() for path in numbered):
        return []
    _check_not_parts(folder, numbered)
    _check_one_series(folder, numbered)
    if numbered and out.exists() and out.parent.samefile(folder) and _numbering.ranks([*numbered, out]):
        raise ValueError(f"{out} is named as a checkpoint of the run, so it is not replaced. Choose another place.")
    unnumbered = [path.name for path in sorted(set(found) - set(numbered)) if not path.is_symlink()]
    if numbered and unnumbered:
        warn(f"{names(unnumbered)} in {folder} are left out, because they are not numbered as its checkpoints are.")
    return numbered


def _check_not_parts(folder: Path, numbered: list[Path]) -> None:
    """The parts that each process saves of a model have equal keys and shapes, so nothing later would refuse them."""
    processes = {tuple(_PROCESS.findall(path.name.lower())) for path in numbered} - {()}
    if len(processes) > 1:
        raise ValueError(
            f"{names(path.name for path in numbered)} in {folder} are named as the parts that several processes saved "
            f"of a model. Merge each checkpoint's parts first. If each file is a whole model, list the files by name."
        )


def _check_one_series(folder: Path, numbered: list[Path]) -> None:
    """Refuse a folder in which some checkpoints are named alike and others are not.

    A pretrained model or another experiment records a step too, and would be sorted into the series by it. Names
    that all differ, as they do with a hash in each, are let through, and are ordered by the recorded steps.
    """
    if 1 < _numbering.count_forms(numbered) < len(numbered):
        raise ValueError(
            f"The checkpoints in {folder} are not named alike, so they may not be of one run: "
            f"{names(path.name for path in numbered)}. {_remedy(numbered)}"
        )


def _may_have_models_in_subfolders(path: Path) -> bool:
    """As the training checkpoints and the pipelines of diffusers do."""
    # Unlike pathlib's, this test does not raise for a folder that may not be read, such as lost+found.
    is_pipeline = os.path.isfile(path / "model_index.json")
    return is_pipeline or (path.is_dir() and path.name.startswith("checkpoint"))


def _is_plainly_a_checkpoint(path: Path) -> bool:
    is_model = not path.is_dir() or _may_have_models_in_subfolders(path) or _folders.usual_weights(path) is not None
    return is_model and _numbering.is_numbered(path, surely=True)


def _epoch_and_step(path: Path, reader: Reader) -> tuple[int | None, int | None]:
    """As the Trainer, a training checkpoint or the header of a safetensors file records them."""
    state = _folders.read_json((path if path.is_dir() else path.parent) / "trainer_state.json")
    if state and (path.is_dir() or _folders.is_usual(path)):
        return None, _entries.step_in(state, ["global_step"])
    loaded = reader.load(path)
    notes = reader.metadata(path)
    state = {key.removeprefix("ss_"): int(value) for key, value in notes.items() if value.isdecimal()}
    state |= _entries.as_state(loaded) or {}
    return _entries.step_in(state, ["epoch"]), _entries.step_in(state, _entries.TRAINING_STEP_KEYS)


def _by_rank(paths: list[Path], ranks: list[Rank]) -> list[Path]:
    return [path for _, path in sorted(zip(ranks, paths))]


def _listed(paths: list[Path], ranks: list[Rank]) -> str:
    return names(map(str, _by_rank(paths, ranks)))


def _is_alphabetical(paths: list[Path]) -> bool:
    """By code points, or without regard to case and punctuation, as shells sort in most locales."""
    texts = [str(path) for path in paths]
    folded = [re.sub(r"[\W_]", "", text).lower() for text in texts]
    return texts == sorted(texts) or folded == sorted(folded)
