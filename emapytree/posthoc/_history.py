"""Which snapshots of a folder belong to one history.

A snapshot names the one before it, and its stretch: the snapshots that one tracker wrote in a row. Through the
stretches a history holds together when files are deleted, with headers whose size does not grow.
"""

import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from .._base.errors import warn
from . import _snapshots

_STRETCHES_LISTED = 16


class Snapshot(NamedTuple):
    """A snapshot's place in its history."""

    name: str
    path: Path  # Which has another name if the file was renamed.
    step: int
    gammas: list[float]
    previous: str | None
    stretches: dict[str, int]  # For the latest ones, the last step that led here. Its own comes last.
    format_version: int = _snapshots.FORMAT_VERSION

    def header(self) -> dict[str, Any]:
        return {field: getattr(self, field) for field in ("name", "step", "gammas", "previous", "stretches")}


def stretches_after(previous: Snapshot | None, step: int, continues: bool) -> dict[str, int]:
    """Those of the next snapshot. Any number of runs may resume from one snapshot, so each starts its own."""
    earlier = list(previous.stretches.items()) if previous else []
    own = earlier.pop()[0] if continues else uuid.uuid4().hex[:16]
    return dict([*earlier, (own, step)][-_STRETCHES_LISTED:])


def read(path: Path) -> Snapshot:
    fields = ("format_version", "name", "step", "gammas", "previous", "stretches", "history")
    version, name, step, gammas, previous, stretches, earlier = _snapshots.metadata(path, *fields)
    if version == 1 and earlier is not None:  # Each counts as a stretch of its own.
        name, previous = path.stem, earlier[-1] if earlier else None
        stretches = {other: _snapshots.step_of(other) for other in earlier[-_STRETCHES_LISTED:]} | {name: step}
    is_misnamed = version != 1 and not str(name).startswith(_snapshots.prefix(step or 0))
    if None in (name, step, gammas, stretches) or is_misnamed:
        raise ValueError(f"{path} is not a snapshot, or its header is damaged. Restore it, or move it away.")
    return Snapshot(name, path, step, gammas, previous, stretches, version)


class Folder:
    """The snapshots in a folder by the names that they were written with, and the errors of unreadable ones."""

    def __init__(self, folder: Path) -> None:
        self.path = folder
        self.snapshots: dict[str, Snapshot] = {}
        self.unreadable: dict[str, Exception] = {}
        self.renamed_format_1: list[Path] = []  # Whose headers do not say what they were called.
        self.renamed_unreadable: list[Exception] = []
        for path in sorted(folder.glob("[!.]*")):
            if path.suffix == _snapshots.SUFFIX and _snapshots.NAME.fullmatch(path.stem):
                try:
                    snapshot = read(path)
                    self.snapshots[snapshot.name] = snapshot
                except (OSError, ValueError) as error:
                    self.unreadable[path.stem] = error
            elif path.is_file():
                try:
                    if (snapshot := read(path)).format_version == 1:
                        self.renamed_format_1.append(path)
                    else:
                        self.snapshots.setdefault(snapshot.name, snapshot)
                except (OSError, ValueError) as error:
                    if _snapshots.starts_as_one(path):  # Any other file may be here too.
                        self.renamed_unreadable.append(error)

    def named(self, name: str) -> Snapshot:
        """By its own name, or by that of its file."""
        stem = name.removesuffix(_snapshots.SUFFIX)
        if stem in self.unreadable:
            raise self.unreadable[stem]
        found = self.snapshots.get(stem)
        for path in (self.path / name, _snapshots.file(self.path, stem)):
            found = found or (self.snapshots.get(read(path).name) if path.is_file() else None)
        if found is None:
            raise FileNotFoundError(
                f"{_snapshots.file(self.path, stem)} is missing. Restore it, or name another as history=."
            )
        return found

    def leading_to(self, last: Snapshot) -> list[Snapshot]:
        """The history that ends in this snapshot, oldest first."""
        return [snapshot for snapshot, _ in self._follow(last)][::-1]

    def ends(self) -> list[Snapshot]:
        """The last snapshot of each history."""
        return [snapshot for snapshot, is_end in self._follow(None) if is_end][::-1]

    def _follow(self, last: Snapshot | None) -> Iterator[tuple[Snapshot, bool]]:
        """Back from `last`, or else from every end. With each snapshot, whether no later one led to it."""
        named: set[str | None] = set()
        listed: set[str] = set()
        reach: dict[str, int] = {}
        for snapshot in sorted(self.snapshots.values(), key=lambda s: (s.step, s.name), reverse=True):
            *_, own = snapshot.stretches
            is_reached = snapshot.name in named or snapshot.name in listed or snapshot.step <= reach.get(own, 0)
            if is_reached or last is None or snapshot.name == last.name:
                named.add(snapshot.previous)
                reach |= {stretch: max(step, reach.get(stretch, 0)) for stretch, step in snapshot.stretches.items()}
                if snapshot.format_version == 1 and snapshot.name not in listed:  # It lists all before it.
                    listed.update(*_snapshots.metadata(snapshot.path, "history"))
                yield snapshot, not is_reached


def find(folder: Path, name: str) -> Snapshot:
    path = _snapshots.file(folder, name)
    return read(path) if path.exists() else Folder(folder).named(name)


def history(path: Path, last: str | None) -> list[Snapshot]:
    """The snapshots that led to `last`, oldest first. Without `last`, the folder must hold one history."""
    folder = Folder(path)
    for error in folder.renamed_unreadable:
        warn(f"a renamed snapshot is left out: {error}")
    for renamed in folder.renamed_format_1:
        (step,) = _snapshots.metadata(renamed, "step")
        if not any(snapshot.step == step for snapshot in folder.snapshots.values()):
            warn(
                f"{renamed} is a snapshot of step {step} in format 1, and is left out because it was renamed. "
                f"Call it {_snapshots.prefix(step)}<hash>{_snapshots.SUFFIX} again."
            )
    if not folder.snapshots and not folder.unreadable:
        raise FileNotFoundError(f"{path} has no snapshots. Check the path, or call snapshot() first.")
    if last is None and folder.unreadable:
        raise next(iter(folder.unreadable.values()))
    ends = folder.ends() if last is None else [folder.named(last)]
    if len(ends) > 1:
        raise ValueError(
            f"{path} holds {len(ends)} histories, from different runs or a resumed one. They end in "
            f"{', '.join(end.path.name.removesuffix(_snapshots.SUFFIX) for end in ends)}. Pass one of these names "
            f"as history=."
        )
    members = folder.leading_to(ends[0])
    for name in folder.unreadable.keys() & {snapshot.previous for snapshot in members}:
        raise folder.unreadable[name]
    return members
