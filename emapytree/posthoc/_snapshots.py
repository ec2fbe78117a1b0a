"""Snapshot files, and which of them belong to one history. docs/posthoc.md describes the format."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base import files

FORMAT_VERSION = 1
SUFFIX = ".safetensors"
_NAME = re.compile(r"step-\d+-[0-9a-f]{16}")
_REOPEN_BYTES = 2**22


class Snapshot(NamedTuple):
    """What a snapshot's header says."""

    name: str
    step: int
    gammas: list[float]
    history: list[str]  # The names of the run's earlier snapshots.


def prefix(step: int) -> str:
    """A snapshot's name, up to its digest."""
    return f"step-{step:09d}-"


def step_of(name: str) -> int:
    return int(name.split("-")[1])


def file(folder: Path, name: str) -> Path:
    return folder / f"{name}{SUFFIX}"


def names(folder: Path) -> list[str]:
    return sorted(path.stem for path in folder.glob(f"*{SUFFIX}") if _NAME.fullmatch(path.stem))


class Contents:
    """A file in the making. Its name comes from its values, so ranks agree on it without talking, and a
    resumed run that repeats itself finds its snapshots already there.
    """

    def __init__(self, context: str, keep: bool) -> None:
        self._hash = hashlib.sha256(context.encode())
        self._tensors: dict[str, Tensor] | None = {} if keep else None

    def add(self, key: str, tensor: Tensor, dtype: torch.dtype | None = None, hashed: bool = True) -> None:
        # safetensors has no complex128.
        tensor = tensor.to("cpu", torch.complex64 if tensor.is_complex() else tensor.dtype)
        if hashed:
            self._hash.update(f"{key}{tuple(tensor.shape)}".encode())
            self._hash.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
        if self._tensors is not None:
            self._tensors[key] = _narrowed(tensor, dtype) if dtype else tensor

    def digest(self) -> str:
        return self._hash.hexdigest()[:16]

    def write(self, folder: Path, name: str, **metadata: Any) -> None:
        """Write the file, unless this process only hashes, or the file is there already and intact."""
        if self._tensors is None:
            return
        try:
            read_metadata(folder, name, ())
        except (OSError, ValueError):
            fields = {"format_version": FORMAT_VERSION, **metadata}
            files.write(file(folder, name), self._tensors, {key: json.dumps(value) for key, value in fields.items()})


def _narrowed(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The tensor in `dtype`, unless its finite values would overflow there, or all lose their digits."""
    if tensor.is_complex() or not tensor.numel():
        return tensor
    largest, limits = float(tensor.nan_to_num(0, 0, 0).abs().max()), torch.finfo(dtype)
    return tensor.to(dtype) if largest == 0 or limits.tiny <= largest <= limits.max else tensor


def read_metadata(folder: Path, name: str, keys: Iterable[str]) -> list[Any]:
    path = file(folder, name)
    with files.opened(path) as opened:
        fields = opened.metadata() or {}
    if fields.get("format_version") != str(FORMAT_VERSION):
        raise ValueError(
            f"{path} has format version {fields.get('format_version')}, but this emapytree reads version "
            f"{FORMAT_VERSION}. Upgrade emapytree, or move the file away."
        )
    return [json.loads(fields[key]) for key in keys]


def read(folder: Path, name: str) -> Snapshot:
    return Snapshot(name, *read_metadata(folder, name, ("step", "gammas", "history")))


def tensors(folder: Path, name: str, keys: Iterable[str]) -> Iterator[Tensor]:
    """One at a time. The file is reopened as it goes, because mapped pages count as memory until it closes."""
    pending = list(keys)[::-1]
    while pending:
        with files.opened(file(folder, name)) as opened:
            mapped = 0
            while pending and mapped < _REOPEN_BYTES:
                tensor = opened.get_tensor(pending.pop())
                mapped += tensor.nbytes
                yield tensor


def history(folder: Path, last: str | None) -> list[Snapshot]:
    """The snapshots that led to `last`, oldest first. Without `last`, the folder must hold one history."""
    present = names(folder)
    if not present:
        raise FileNotFoundError(f"{folder} has no snapshots. Check the path, or call snapshot() first.")
    if last is None:
        earlier = {name for later in present for name in read(folder, later).history}
        last, *others = ends = [name for name in present if name not in earlier]
        if others:
            raise ValueError(
                f"{folder} holds {len(ends)} histories, from different runs or a resumed one. They end in "
                f"{', '.join(ends)}. Pass one of these names as history=."
            )
    elif (last := last.removesuffix(SUFFIX)) not in present:
        raise FileNotFoundError(f"{file(folder, last)} is missing. Restore it, or name another as history=.")
    members = {last, *read(folder, last).history}
    return [read(folder, name)._replace(history=[]) for name in present if name in members]
