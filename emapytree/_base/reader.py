"""The one reader of saved tensors: torch.save, safetensors, shard indexes and distributed checkpoints."""

import contextlib
import functools
import json
import math
import os
import struct
import sys
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import dcp, files, folders, memory, unpickling
from .source import Source

_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")  # As the first pickle of such a file spells it.


class _Origin(NamedTuple):
    """Where the bytes of a mapped storage are."""

    source: Source
    offset: int
    storage: torch.UntypedStorage  # Held, so that its address is not given to another.


class _Header(NamedTuple):
    """The start of a safetensors file, and each tensor's dtype, shape and span. None if the library must read it."""

    text: bytearray
    places: dict[str, tuple[torch.dtype, list[int], int, int] | None]


class Reader:
    """Opens checkpoints without reading their weights, and remembers where those are.

    `load` gives mapped tensors, or meta tensors where a format cannot be mapped. `read` gives the values of either.
    It bypasses the mapping, whose pages would count as the process's memory for as long as it is open.
    """

    def __init__(self, trusted: bool = False) -> None:
        self._trusted = trusted
        self._dtypes: dict[str, torch.dtype] = {}  # By their names in safetensors.
        self._headers: dict[int, _Header] = {}  # By the size of the file.
        self._origins: dict[int, _Origin] = {}
        self._deferred: dict[int, tuple[Tensor, Callable[[], Tensor]]] = {}
        self._sources: list[Source] = []

    @property
    def paths(self) -> list[Path]:
        """Every file that was loaded."""
        return [source.path for source in self._sources]

    def load(self, path: Path) -> Any:
        if not path.exists():
            raise FileNotFoundError(f"{path} does not exist. Check the path.")
        if path.is_dir():
            inner = folders.weights(path)
            return self._distributed(path) if inner == path else self.load(inner)
        return self._sharded(path) if path.name.endswith(folders.INDEX) else self._file(path)

    @contextlib.contextmanager
    def keeping_open(self) -> Iterator[None]:
        """For many reads of the files that have been loaded. Whether those have changed is checked at the end."""
        try:
            for source in self._sources:
                source.keep_open()
            yield
            for source in self._sources:
                source.check()
        finally:
            for source in self._sources:
                source.close()

    def is_deferred(self, tensor: Tensor) -> bool:
        """Whether this is a meta tensor of ours, which can only be read whole."""
        return id(tensor) in self._deferred

    def read(self, tensor: Tensor) -> Tensor:
        """The values of a loaded tensor or of a view of one, on the CPU. Any other tensor is returned as it is."""
        if self.is_deferred(tensor):
            return self._deferred[id(tensor)][1]()
        if self._origin(tensor) is None:
            return tensor
        flat = torch.empty(memory.extent(tensor), dtype=tensor.dtype, device="cpu")
        self.read_into(files.raw_bytes(flat), tensor, 0)
        return flat.as_strided(tensor.shape, tensor.stride())

    def read_into(self, buffer: Any, tensor: Tensor, start: int) -> bool:
        """Fill a buffer with a tensor's elements from `start` on, as they lie in a file. False if they are in none."""
        if origin := self._origin(tensor):
            origin.source.read_into(buffer, origin.offset + (int(tensor.storage_offset()) + start) * tensor.itemsize)
        return origin is not None

    def read_all_into(self, buffer: Any, tensors: list[Tensor]) -> None:
        """Fill a buffer with contiguous tensors, end to end. Neighbours in a file are read together."""
        into, at = memoryview(buffer).cast("B"), 0
        runs: list[list[Any]] = []
        follows = None  # The place in a file that would continue the last run.
        for tensor in tensors:
            size, origin = tensor.nbytes, self._origin(tensor)
            if origin is None:
                into[at : at + size], follows = files.raw_bytes(tensor.cpu()), None
            else:
                offset = origin.offset + int(tensor.storage_offset()) * tensor.itemsize
                if follows != (origin.source, offset):
                    runs.append([origin.source, offset, at, at])
                runs[-1][3], follows = at + size, (origin.source, offset + size)
            at += size
        for source, offset, start, end in runs:
            source.read_into(into[start:end], offset)

    def _origin(self, tensor: Tensor) -> _Origin | None:
        is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
        if not is_plain or not tensor.numel() or tensor.is_quantized or tensor.is_conj() or tensor.is_neg():
            return None
        return self._origins.get(tensor.untyped_storage().data_ptr())

    def _file(self, path: Path) -> Any:
        with path.open("rb") as file:
            head, source = file.read(64), Source(path, os.fstat(file.fileno()))
        self._sources.append(source)
        if head[8:9] == b"{":
            return self._safetensors(path, source)
        if head.startswith(b"PK"):
            return self._archive(path, source)
        if head.startswith(b"\x80") and _LEGACY_MAGIC in head:  # What torch wrote before 1.6, which cannot be mapped.
            return self._whole(path)
        if head.startswith(b"\x80"):
            raise ValueError(f"{path} is a plain pickle, not a file of torch.save. Load it, and pass the dict.")
        if head.startswith(b"version https://git-lfs"):
            raise ValueError(f"{path} is a Git LFS pointer, not the file itself. Run git lfs pull.")
        if head.startswith(b"\x1f\x8b"):
            raise ValueError(f"{path} is compressed with gzip. Unpack it.")
        cause = f"it starts with {head[:16]!r}" if head else "it is empty"
        raise ValueError(f"{path} is not a file of torch.save or safetensors: {cause}. Check the path, or restore it.")

    def _safetensors(self, path: Path, source: Source) -> dict[str, Tensor]:
        """The library's own tensors would each keep some 40 KiB of the mapping in memory."""
        header = self._headers.get(source.size)
        if header is not None:  # The checkpoints of one run have the same, so it is checked and parsed once.
            source.read_into(text := bytearray(len(header.text)), 0)
        if header is None or text != header.text:
            header = self._headers[source.size] = self._header(path, source)
        mapped = torch.from_file(str(path), False, source.size, dtype=torch.uint8, device="cpu").numpy()
        tensors = {}
        for key, place in header.places.items():
            if place is not None:
                dtype, shape, start, end = place
                tensors[key] = torch.frombuffer(mapped[start:end], dtype=dtype).view(shape)
                storage = tensors[key].untyped_storage()
                self._origins[storage.data_ptr()] = _Origin(source, start, storage)
        if len(tensors) == len(header.places):
            return tensors
        with files.opened(path) as opened:
            return {key: tensors[key] if key in tensors else opened.get_tensor(key) for key in header.places}

    def _header(self, path: Path, source: Source) -> _Header:
        with files.opened(path) as opened:  # The library checks the file.
            source.read_into(length := bytearray(8), 0)
            source.read_into(text := bytearray(8 + int.from_bytes(length, "little")), 0)
            entries, dtypes, header = json.loads(text[8:]), self._dtypes, _Header(text, {})
            for key in opened.keys():  # noqa: SIM118
                code, shape, (start, end) = (entries[key][field] for field in ("dtype", "shape", "data_offsets"))
                if code not in dtypes:
                    dtypes[code] = opened.get_tensor(key).dtype
                is_plain = 0 < math.prod(shape) * dtypes[code].itemsize == end - start and sys.byteorder == "little"
                header.places[key] = (dtypes[code], shape, len(text) + start, len(text) + end) if is_plain else None
        return header

    def _whole(self, path: Path) -> Any:
        with path.open("rb") as file:
            return unpickling.load(file, path, self._trusted, map_location="cpu")

    def _archive(self, path: Path, source: Source) -> Any:
        first = _first_tensor_offset(path)
        if first is None or path.suffix == ".safetensors":  # Given such a name, torch.load believes it.
            return self._whole(path)
        storages: list[torch.UntypedStorage] = []

        def note(storage: torch.UntypedStorage, location: str) -> torch.UntypedStorage:
            if storage.nbytes():
                storages.append(storage)
            return storage

        state = unpickling.load(str(path), path, self._trusted, map_location=note, mmap=True)
        # The file is mapped in one piece, so storages lie as far apart in memory as they do in it.
        start = min((storage.data_ptr() for storage in storages), default=0) - first
        self._origins |= {s.data_ptr(): _Origin(source, s.data_ptr() - start, s) for s in storages}
        return state

    def _sharded(self, index: Path) -> dict[str, Tensor]:
        state = {}
        for shard, keys in folders.shards(index).items():
            held = self._file(shard)
            for key in keys:
                if not isinstance(held, Mapping) or key not in held:
                    raise ValueError(f"{shard} lacks {key!r}, though {index.name} lists it there. Restore the folder.")
                state[key] = held[key]
        return state

    def _distributed(self, path: Path) -> dict[Any, Any]:
        folder = dcp.Folder(path, self._trusted)
        state: dict[Any, Any] = {}
        for key in folder.entries:
            *parents, last = folder.nesting(key)
            value = folder.outline(key)
            functools.reduce(lambda node, parent: node.setdefault(parent, {}), parents, state)[last] = value
            if isinstance(value, Tensor) and value.is_meta:
                self._deferred[id(value)] = value, functools.partial(folder.tensor, key)
        return state


def _first_tensor_offset(path: Path) -> int | None:
    """Where the first storage of a torch.save archive starts. None if its bytes cannot be used as they lie."""
    try:
        with zipfile.ZipFile(path) as archive:
            records = archive.infolist()
            orders = {archive.read(record).decode() for record in records if record.filename.endswith("/byteorder")}
    except zipfile.BadZipFile as error:
        raise ValueError(f"{path} is truncated or damaged ({error}). Restore it.") from error
    held = {record.filename.partition("/")[2] for record in records}
    if "constants.pkl" in held:
        raise ValueError(f"{path} is a TorchScript archive. Pass torch.jit.load(path).state_dict().")
    if "data.pkl" not in held:
        raise ValueError(f"{path} is a zip archive, but not one of torch.save. Load it, and pass a dict of tensors.")
    data = [record for record in records if record.filename.split("/")[1:-1] == ["data"] and record.file_size]
    if not data or (orders or {"little"}) != {sys.byteorder} or any(record.compress_type for record in data):
        return None
    header = min(record.header_offset for record in data)
    with path.open("rb") as file:
        file.seek(header + 26)  # A record's header ends in the lengths of the two fields that precede its bytes.
        return header + 30 + int(sum(struct.unpack("<HH", file.read(4))))
