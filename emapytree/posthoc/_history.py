"""Which snapshots of a folder belong to one history.

A folder may hold several runs, or a run that was resumed from an earlier checkpoint and then took another course. A
history is a snapshot together with all that led to it.

Each snapshot names the one before it, but that chain would break where a file is deleted. So it also names its
stretch, which is the snapshots that one tracker wrote in a row, and the stretches before that one. Through those a
history holds together, with headers whose size does not grow.
"""

import uuid
from pathlib import Path
from typing import Any, NamedTuple

from .._base.errors import warn
from . import _snapshots

_STRETCHES_LISTED = 16


class Snapshot(NamedTuple):
    """A snapshot's place in its history."""

    name: str  # The name that it was written with.
    path: Path  # Where it is now, which has another name if the file was renamed.
    step: int
    gammas: list[float]
    previous: str | None
    stretches: dict[str, int]  # By the id of each recent stretch, its last step that led here. Its own comes last.
    format_version: int = _snapshots.FORMAT_VERSION

    @property
    def own_stretch(self) -> str:
        return list(self.stretches)[-1]

    def header(self) -> dict[str, Any]:
        """The fields that are written into the file."""
        return {field: getattr(self, field) for field in ("name", "step", "gammas", "previous", "stretches")}


def stretches_after(previous: Snapshot | None, step: int, continues: bool) -> dict[str, int]:
    """The stretches of the snapshot at `step`, which `continues` that of the previous one or starts a new one.

    Any number of runs may resume from one snapshot, so only the tracker that wrote it may continue its stretch.
    """
    stretches = dict(previous.stretches) if previous else {}
    if previous and continues:
        stretches[previous.own_stretch] = step
    else:
        stretches[uuid.uuid4().hex[:16]] = step
    return dict(list(stretches.items())[-_STRETCHES_LISTED:])


def read(path: Path) -> Snapshot:
    """The snapshot in this file, from its header alone."""
    fields = ("format_version", "name", "step", "gammas", "previous", "stretches", "history")
    version, name, step, gammas, previous, stretches, all_earlier = _snapshots.metadata(path, *fields)
    if version == 1 and all_earlier is not None:
        # Format 1 lists the names of all earlier snapshots. Each of them counts as a stretch of its own.
        name = path.stem
        previous = all_earlier[-1] if all_earlier else None
        stretches = {earlier: _snapshots.step_of(earlier) for earlier in all_earlier[-_STRETCHES_LISTED:]}
        stretches[name] = step
    is_misnamed = version != 1 and not str(name).startswith(_snapshots.prefix(step or 0))
    if None in (name, step, gammas, stretches) or is_misnamed:
        raise ValueError(f"{path} is not a snapshot, or its header is damaged. Restore it, or move it away.")
    return Snapshot(name, path, step, gammas, previous, stretches, version)


class Folder:
    """The snapshots in a folder, as it was when this was made.

    Attributes:
        snapshots: The readable ones, by the names that they were written with.
        unreadable: By the name of each file that is called like a snapshot but cannot be read, its error.
        renamed_format_1: Renamed files of format 1. Their headers do not say what they were called, so they are unused.
        renamed_unreadable: The errors of files with other names that begin as a snapshot does, but cannot be read.
    """

    def __init__(self, folder: Path) -> None:
        self.path = folder
        self.snapshots: dict[str, Snapshot] = {}
        self.unreadable: dict[str, Exception] = {}
        self.renamed_format_1: list[Path] = []
        self.renamed_unreadable: list[Exception] = []
        for path in sorted(folder.glob("[!.]*")):
            if path.suffix == _snapshots.SUFFIX and _snapshots.NAME.fullmatch(path.stem):
                self._add_snapshot(path)
            elif path.is_file():
                self._add_if_renamed_snapshot(path)

    def _add_snapshot(self, path: Path) -> None:
        try:
            snapshot = read(path)
        except (OSError, ValueError) as error:
            self.unreadable[path.stem] = error
        else:
            self.snapshots[snapshot.name] = snapshot

    def _add_if_renamed_snapshot(self, path: Path) -> None:
        try:
            snapshot = read(path)
        except (OSError, ValueError) as error:
            if _snapshots.starts_as_one(path):  # Files of any other kind may lie in the folder, and are ignored.
                self.renamed_unreadable.append(error)
            return
        if snapshot.format_version == 1:
            self.renamed_format_1.append(path)
        else:
            self.snapshots.setdefault(snapshot.name, snapshot)

    def named(self, name: str) -> Snapshot:
        """A snapshot by the name that it was written with, or by that of its file."""
        stem = name.removesuffix(_snapshots.SUFFIX)
        if stem in self.unreadable:
            raise self.unreadable[stem]
        if stem in self.snapshots:
            return self.snapshots[stem]
        usual_path = _snapshots.file(self.path, stem)
        for path in (self.path / name, usual_path):
            if path.is_file() and (snapshot := self.snapshots.get(read(path).name)):
                return snapshot
        raise FileNotFoundError(f"{usual_path} is missing. Restore it, or name another as history=.")

    def leading_to(self, last: Snapshot) -> list[Snapshot]:
        """The history that ends in this snapshot, oldest first."""
        ancestry = _Ancestry()
        members = []
        for snapshot in self._latest_first():
            if snapshot.name == last.name or ancestry.includes(snapshot):
                ancestry.add(snapshot)
                members.append(snapshot)
        return members[::-1]

    def ends(self) -> list[Snapshot]:
        """The last snapshot of each history, oldest first."""
        ancestry = _Ancestry()
        ends = []
        for snapshot in self._latest_first():
            if not ancestry.includes(snapshot):
                ends.append(snapshot)
            ancestry.add(snapshot)
        return ends[::-1]

    def _latest_first(self) -> list[Snapshot]:
        return sorted(self.snapshots.values(), key=lambda snapshot: (snapshot.step, snapshot.name), reverse=True)


class _Ancestry:
    """All that the snapshots added so far say has led to them. They are added from the latest to the earliest."""

    def __init__(self) -> None:
        self._previous: set[str | None] = set()
        self._listed_by_format_1: set[str] = set()
        self._last_steps: dict[str, int] = {}  # By the id of each stretch, how much of it is included.

    def includes(self, snapshot: Snapshot) -> bool:
        is_named = snapshot.name in self._previous or snapshot.name in self._listed_by_format_1
        return is_named or snapshot.step <= self._last_steps.get(snapshot.own_stretch, 0)

    def add(self, snapshot: Snapshot) -> None:
        self._previous.add(snapshot.previous)
        for stretch, step in snapshot.stretches.items():
            self._last_steps[stretch] = max(step, self._last_steps.get(stretch, 0))
        # A header of format 1 lists all snapshots before it, so that of one which is already listed adds nothing.
        if snapshot.format_version == 1 and snapshot.name not in self._listed_by_format_1:
            (all_earlier,) = _snapshots.metadata(snapshot.path, "history")
            self._listed_by_format_1.update(all_earlier)


def find(folder: Path, name: str) -> Snapshot:
    """One snapshot by name. The whole folder is read only if its file is not there under that name."""
    path = _snapshots.file(folder, name)
    if path.exists():
        return read(path)
    return Folder(folder).named(name)


def history(path: Path, last: str | None) -> list[Snapshot]:
    """The snapshots that led to `last`, oldest first. Without `last`, the folder must hold one history."""
    folder = Folder(path)
    _warn_of_unused_files(folder)
    if not folder.snapshots and not folder.unreadable:
        raise FileNotFoundError(f"{path} has no snapshots. Check the path, or call snapshot() first.")
    end = _only_end(folder) if last is None else folder.named(last)
    members = folder.leading_to(end)
    # A deleted snapshot only makes the fit worse, but a damaged one is something that the user must hear of.
    for member in members:
        if member.previous in folder.unreadable:
            raise folder.unreadable[member.previous]
    return members


def _only_end(folder: Folder) -> Snapshot:
    if folder.unreadable:  # Such a file could be the end, or belong to another history.
        raise next(iter(folder.unreadable.values()))
    ends = folder.ends()
    if len(ends) > 1:
        names = ", ".join(end.path.name.removesuffix(_snapshots.SUFFIX) for end in ends)
        raise ValueError(
            f"{folder.path} holds {len(ends)} histories, from different runs or a resumed one. They end in {names}. "
            f"Pass one of these names as history=."
        )
    return ends[0]


def _warn_of_unused_files(folder: Folder) -> None:
    for error in folder.renamed_unreadable:
        warn(f"a renamed snapshot is left out: {error}")
    steps_present = {snapshot.step for snapshot in folder.snapshots.values()}
    for renamed in folder.renamed_format_1:
        (step,) = _snapshots.metadata(renamed, "step")
        if step not in steps_present:  # Otherwise it is probably a copy, and nothing is missing.
            warn(
                f"{renamed} is a snapshot of step {step} in format 1, and is left out because it was renamed. "
                f"Call it {_snapshots.prefix(step)}<hash>{_snapshots.SUFFIX} again."
            )
