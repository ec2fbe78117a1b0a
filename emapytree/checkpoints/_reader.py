"""The one reader of checkpoints: torch.save, safetensors, shard indexes and distributed checkpoints."""

import functools
import mmap
import os
import sys
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._base import arguments, files
from . import _dcp, _folders, _tensors, _unpickling

_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")  # As the first pickle of such a file spells it.


class Reader:
    """Loads checkpoints without reading their weights, and owns the open files until its `with` block ends.

    The weights of safetensors files and distributed checkpoints are `LazyTensor`s. Those of `torch.save` are views
    of a mapping. What was read from either can be trusted only once `check_unchanged` has passed, which the end of
    the block calls.
    """

    def __init__(self, trusted: bool) -> None:
        self._trusted = arguments.flag("trusted", trusted)
        self._versions: dict[Path, tuple[int, int]] = {}
        self._metadata: dict[Path, dict[str, str]] = {}
        self._dtypes: dict[str, torch.dtype] = {}  # By their codes in safetensors.
        # Half of the files that a process may have open are left to the rest of it.
        most_open = 1024 if sys.platform == "win32" else os.sysconf("SC_OPEN_MAX") // 2
        self._opened = functools.lru_cache(most_open)(files.TensorFile)
        # Many sources may lie in one folder, which is then listed once.
        self.model_beside_average = functools.cache(_folders.model_beside_average)

    def __enter__(self) -> "Reader":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        self._opened.cache_clear()
        if kind is None or issubclass(kind, Exception):  # A change is the likely cause of any other error.
            self.check_unchanged()

    @property
    def paths(self) -> list[Path]:
        """Every file that was loaded."""
        return list(self._versions)

    def check_unchanged(self) -> None:
        for path, version in self._versions.items():
            # A file that was deleted, as old checkpoints are during a run, was read as it was or not at all.
            if path.exists() and _version(path) != version:
                raise OSError(f"{path} changed while it was being read. Try again once it is complete.")

    def metadata(self, path: Path) -> dict[str, str]:
        """The notes in the header of a safetensors file that was loaded, or those that an index's shards share."""
        return self._metadata.get(path, {})

    def load(self, path: Path, *, exact: bool = False) -> Any:
        """What a file or a model's folder holds. With `exact`, the result is fit to be saved again."""
        if not path.exists():
            raise FileNotFoundError(f"{path} does not exist. Check the path.")
        if _folders.is_distributed(path):
            folder = _dcp.Folder(path, self._trusted)
            self._versions |= {file: _version(file) for file in folder.files}
            return folder.state()
        if path.is_dir():
            return self.load(_folders.weights(path), exact=exact)
        self._versions.setdefault(path, _version(path))
        return self._sharded(path) if _folders.is_index(path) else self._file(path, exact)

    def _file(self, path: Path, exact: bool) -> Any:
        """The first bytes say what a file is. Its name may not."""
        with path.open("rb") as file:
            head = file.read(64)
        if head[8:9] == b"{":
            return self._safetensors(path)
        if head.startswith(b"PK") and _can_be_mapped(path):
            return self._mapped(path, exact)
        if head.startswith(b"PK") or (head.startswith(b"\x80") and _LEGACY_MAGIC in head):
            with path.open("rb") as file:
                return _unpickling.load(file, path, self._trusted, exact=exact)
        if head.startswith(b"\x80"):
            raise ValueError(f"{path} is a plain pickle, not a file of torch.save. Load it, and pass the dict.")
        if head.startswith(b"version https://git-lfs"):
            raise ValueError(f"{path} is a Git LFS pointer, not the file itself. Run git lfs pull.")
        if head.startswith(b"\x1f\x8b"):
            raise ValueError(f"{path} is compressed with gzip. Unpack it.")
        cause = f"it starts with {head[:16]!r}" if head else "it is empty"
        raise ValueError(f"{path} is not a file of torch.save or safetensors: {cause}. Check the path, or restore it.")

    def _safetensors(self, path: Path) -> dict[str, _tensors.AnyTensor]:
        file = self._opened(path)
        self._metadata[path] = file.handle.metadata() or {}
        state = {}
        for key in file.keys:
            entry = file.handle.get_slice(key)
            code = entry.get_dtype()
            read = functools.partial(self._read, path, key)
            if code not in self._dtypes:
                self._dtypes[code] = read().dtype  # The library has no public table of its codes.
            # Two float4 values make one element in torch, so the header does not have the tensor's shape.
            state[key] = read() if code == "F4" else _tensors.saved(key, entry.get_shape(), self._dtypes[code], read)
        return state

    def _read(self, path: Path, key: str) -> Tensor:
        return self._opened(path).read(key)

    def _mapped(self, path: Path, exact: bool) -> Any:
        load = functools.partial(_unpickling.load, str(path), path, self._trusted, exact=exact, mmap=True)
        try:
            return load()
        except _unpickling.MappingRefusedError:
            # A private mapping must fit in memory and swap. A shared one need not, but torch opens it for writing.
            if sys.platform == "win32" or not os.access(path, os.W_OK):
                raise
            with torch.serialization.set_default_mmap_options(mmap.MAP_SHARED):
                return load()

    def _sharded(self, index: Path) -> dict[str, _tensors.AnyTensor]:
        state = {}
        shards = _folders.shards(index)
        for shard, keys in shards.items():
            self._versions.setdefault(shard, _version(shard))
            held = self._file(shard, exact=False)
            for key in keys:
                if not isinstance(held, Mapping) or key not in held:
                    raise ValueError(f"{shard} lacks {key!r}, though {index.name} lists it there. Restore the folder.")
                state[key] = held[key]
        self._metadata[index] = agreed(map(self.metadata, shards))
        return state


def agreed(notes: Iterable[Mapping[str, str]]) -> dict[str, str]:
    """The items that all these mappings have."""
    first, *others = list(notes) or [{}]
    return {key: value for key, value in first.items() if all(other.get(key) == value for other in others)}


def _version(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _can_be_mapped(path: Path) -> bool:
    """Whether `torch.load` can map this zip archive. One that `torch.save` did not write is refused."""
    try:
        with zipfile.ZipFile(path) as archive:
            records = archive.infolist()
    except zipfile.BadZipFile as error:
        raise ValueError(f"{path} is truncated or damaged ({error}). Restore it.") from error
    held = {record.filename.partition("/")[2] for record in records}
    if "constants.pkl" in held:
        raise ValueError(f"{path} is a TorchScript archive. Pass torch.jit.load(path).state_dict().")
    if "data.pkl" not in held:
        raise ValueError(f"{path} is a zip archive, but not one of torch.save. Load it, and pass a dict of tensors.")
    # Mapping needs the file's name, and `torch.load` believes a name that ends in .safetensors.
    return path.suffix != ".safetensors" and not any(record.compress_type for record in records)
