"""One snapshot file: its name, its header and its checked tensors. docs/formats.md describes the format."""

import hashlib
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypedDict

import torch
from torch import Tensor

from .._base import files

FORMAT_VERSION = 2
SUFFIX = ".safetensors"
NAME = re.compile(r"step-\d+-[0-9a-f]{16}")
_HEADER_BYTES_SEARCHED = 2**22


class Leaf(TypedDict):
    """What a header says of one distinct leaf. Its tensors are saved under the first of its paths."""

    paths: list[str]
    rule: str
    dtype: str  # That of the live leaf, by its name in torch.


# Names.


def prefix(step: int) -> str:
    """A snapshot's name, up to its digest."""
    return f"step-{step:09d}-"


def step_of(name: str) -> int:
    return int(name.split("-")[1])


def file(folder: Path, name: str) -> Path:
    return folder / f"{name}{SUFFIX}"


def key(path: str, profile: int = 0) -> str:
    """The key of one profile's tensor for a leaf. A leaf that is not averaged has only that of profile 0."""
    return f"{profile}/{path}"


def context(previous: list[str], gammas: list[float], shared: str | None) -> str:
    """What a snapshot's digest covers besides its tensors: the last snapshot's name, the profiles, the shared file."""
    return f"{previous[-1:]}{gammas}{shared}"


# Writing.


class Contents:
    """A file in the making, whose name comes from a digest of its values.

    So ranks agree on the name without talking, and a resumed run that repeats itself finds its snapshots already
    there. A rank that does not write only needs the digest, and does not `keep` the tensors.
    """

    def __init__(self, context: str, keep: bool) -> None:
        self._hash = hashlib.sha256(context.encode())
        self._keep = keep
        self._tensors: dict[str, Tensor] = {}

    def add(self, key: str, tensor: Tensor, dtype: torch.dtype | None = None, hashed: bool = True) -> None:
        """Add a tensor, to be saved in `dtype` if it fits there. The digest is of its values before that rounding."""
        savable_dtype = torch.complex64 if tensor.is_complex() else tensor.dtype  # safetensors has no complex128.
        tensor = tensor.to("cpu", savable_dtype)
        if hashed:
            self._hash.update(f"{key}{tuple(tensor.shape)}".encode())
            self._hash.update(files.raw_bytes(tensor))
        if self._keep:
            self._tensors[key] = _narrowed(tensor, dtype) if dtype else tensor

    def digest(self) -> str:
        return self._hash.hexdigest()[:16]

    def write(self, path: Path, **metadata: Any) -> bool:
        """Write the file and return True, unless this process only hashes, or it is there already and intact."""
        if not self._keep or _is_intact(path, self._tensors):
            return False
        # The digest cannot serve as a checksum: it is of values before rounding, and only of those that ranks share.
        checksums = {key: _checksum(tensor) for key, tensor in self._tensors.items()}
        fields = {"format_version": FORMAT_VERSION, "checksums": checksums, **metadata}
        files.write(path, self._tensors, {field: json.dumps(value) for field, value in fields.items()})
        return True


def _narrowed(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The tensor in `dtype`, unless its finite values would overflow there, or all lose their digits."""
    if tensor.is_complex() or not tensor.numel():
        return tensor
    largest = float(tensor.nan_to_num(0, 0, 0).abs().max())
    limits = torch.finfo(dtype)
    fits = largest == 0 or limits.tiny <= largest <= limits.max
    return tensor.to(dtype) if fits else tensor


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(files.raw_bytes(tensor))


def _is_intact(path: Path, keys: Iterable[str]) -> bool:
    try:
        for _ in tensors(path, keys):
            pass  # Reading a tensor checks it.
    except (OSError, ValueError):
        return False
    return True


# Reading.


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
    """These tensors one at a time, each checked against its checksum. Copy one to keep it: it may map the file."""
    keys = list(keys)
    if not keys:
        return  # The file need not even exist, as that of the shared leaves does not when there are none.
    (checksums,) = metadata(path, "checksums")
    opened = files.TensorFile(path)
    for key in keys:
        tensor = opened.read(key)
        if checksums is not None and _checksum(tensor) != checksums.get(key):
            raise ValueError(
                f"{path} is damaged, perhaps by a copy that was cut short: {key!r} does not match its "
                f"checksum. Restore it, or move it away."
            )
        yield tensor


def starts_as_one(path: Path) -> bool:
    """Whether a file that cannot be read begins as a snapshot does.

    A safetensors file begins with the length of its header in eight bytes, and then that header as JSON.
    """
    try:
        with path.open("rb") as opened:
            header_size = int.from_bytes(opened.read(8), "little")
            if opened.read(1) != b"{":
                return False
            header = opened.read(min(header_size, _HEADER_BYTES_SEARCHED))
    except OSError:
        return False
    return header.startswith(b'"__metadata__"') and b'"gammas":' in header


def matches_its_name(path: Path, keys: list[str], context: str) -> bool:
    """Whether a file's tensors give the digest in its name, which is the only check that format 1 allows.

    It is also false of an intact snapshot that was narrowed, or that has the buffers of one rank among several.
    """
    contents = Contents(context, keep=False)
    for key, tensor in zip(keys, tensors(path, keys)):
        contents.add(key, tensor)
    return path.stem.endswith(contents.digest())
