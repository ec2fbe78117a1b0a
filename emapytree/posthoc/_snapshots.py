"""One snapshot file: its name, its header and its checked tensors. docs/posthoc.md describes the format."""

import hashlib
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._base import files

FORMAT_VERSION = 2
SUFFIX = ".safetensors"
NAME = re.compile(r"step-\d+-[0-9a-f]{16}")
_HEADER_BYTES_SEARCHED = 2**22


def prefix(step: int) -> str:
    """A snapshot's name, up to its digest."""
    return f"step-{step:09d}-"


def step_of(name: str) -> int:
    return int(name.split("-")[1])


def file(folder: Path, name: str) -> Path:
    return folder / f"{name}{SUFFIX}"


def context(previous: list[str], gammas: list[float], shared: str | None) -> str:
    """What a snapshot's digest covers besides its tensors."""
    return f"{previous[-1:]}{gammas}{shared}"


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
            self._hash.update(files.raw_bytes(tensor))
        if self._tensors is not None:
            self._tensors[key] = _narrowed(tensor, dtype) if dtype else tensor

    def digest(self) -> str:
        return self._hash.hexdigest()[:16]

    def write(self, path: Path, **metadata: Any) -> bool:
        """Write the file and return True, unless this process only hashes, or it is there already and intact."""
        if self._tensors is None or _is_intact(path, self._tensors):
            return False
        # The digest cannot serve: it is of values before rounding, and only of those that all ranks share.
        checksums = {key: zlib.crc32(files.raw_bytes(tensor)) for key, tensor in self._tensors.items()}
        fields = {"format_version": FORMAT_VERSION, "checksums": checksums, **metadata}
        files.write(path, self._tensors, {key: json.dumps(value) for key, value in fields.items()})
        return True


def _narrowed(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The tensor in `dtype`, unless its finite values would overflow there, or all lose their digits."""
    if tensor.is_complex() or not tensor.numel():
        return tensor
    largest, limits = float(tensor.nan_to_num(0, 0, 0).abs().max()), torch.finfo(dtype)
    return tensor.to(dtype) if largest == 0 or limits.tiny <= largest <= limits.max else tensor


def _is_intact(path: Path, keys: Iterable[str]) -> bool:
    try:
        return all(tensor is not None for tensor in tensors(path, keys))
    except (OSError, ValueError):
        return False


def starts_as_one(path: Path) -> bool:
    """Whether a file that cannot be read has a snapshot's header."""
    try:
        with path.open("rb") as opened:
            start = opened.read(9)
            size = int.from_bytes(start[:8], "little") if start[8:] == b"{" else 0
            header = opened.read(min(size, _HEADER_BYTES_SEARCHED))
    except OSError:
        return False
    return header.startswith(b'"__metadata__"') and b'"gammas":' in header


def metadata(path: Path, *keys: str) -> list[Any]:
    """These values of the header. None for one that its format does not have."""
    with files.opened(path) as opened:
        fields = opened.metadata() or {}
    if fields.get("format_version") not in ("1", "2"):
        raise ValueError(
            f"{path} has format version {fields.get('format_version')}, but this emapytree reads up to version "
            f"{FORMAT_VERSION}. Upgrade emapytree, or move the file away."
        )
    try:
        return [json.loads(fields.get(key, "null")) for key in keys]
    except ValueError as error:
        raise ValueError(f"{path} has a damaged header ({error}). Restore it, or move it away.") from error


def tensors(path: Path, keys: Iterable[str]) -> Iterator[Tensor]:
    """One at a time, each checked against its checksum. Copy one to keep it."""
    keys = list(keys)
    if not keys:
        return
    (checksums,) = metadata(path, "checksums")
    opened = files.TensorFile(path)
    for key in keys:
        tensor = opened.read(key)
        if checksums is not None and zlib.crc32(files.raw_bytes(tensor)) != checksums.get(key):
            raise ValueError(
                f"{path} is damaged, perhaps by a copy that was cut short: {key!r} does not match its "
                f"checksum. Restore it, or move it away."
            )
        yield tensor


def matches_its_name(path: Path, keys: list[str], context: str) -> bool:
    """All that format 1 allows. Also false of intact snapshots that were narrowed, or had buffers on several ranks."""
    contents = Contents(context, keep=False)
    for key, tensor in zip(keys, tensors(path, keys)):
        contents.add(key, tensor)
    return path.stem.endswith(contents.digest())
