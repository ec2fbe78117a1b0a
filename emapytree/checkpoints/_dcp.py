"""A folder of torch.distributed.checkpoint, read one entry at a time and with no process group.

torch's own reader unpickles the metadata without restriction, and follows its paths wherever they lead.
"""

import functools
import io
import math
import pickle
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._base import torch_private
from . import _folders, _tensors, _unpickling


class _MetadataUnpickler(pickle.Unpickler):
    """Builds only the records of which the metadata consists."""

    path: Path

    def find_class(self, module: str, name: str) -> Any:
        is_record = module == "torch.distributed.checkpoint.metadata" and name.lstrip("_")[:1].isupper()
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if module.partition(".")[0] == "pathlib" and name.endswith("Path"):
            return Path
        if is_dtype or f"{module}.{name}" in ("torch.Size", "collections.OrderedDict", *torch_private.DCP_GLOBALS):
            return super().find_class(module, name)
        if is_record and "." not in name and (found := super().find_class(module, name)).__module__ == module:
            return found
        raise _unpickling.refusal(self.path, f"{module}.{name}")


class Folder:
    """The entries of one distributed checkpoint, by their flattened keys."""

    def __init__(self, folder: Path, trusted: bool) -> None:
        self._index, self._trusted = folder / _folders.DCP_METADATA, trusted
        with self._index.open("rb") as file:
            unpickler: Any = pickle.Unpickler(file) if trusted else _MetadataUnpickler(file)
            if not trusted:
                unpickler.path = self._index
            try:
                metadata = unpickler.load()
                self._entries: dict[str, Any] = metadata.state_dict_metadata
            except (pickle.UnpicklingError, EOFError, AttributeError) as error:
                raise ValueError(f"{self._index} is truncated or damaged ({error}). Restore it.") from error
        self._nesting = metadata.planner_data or {}
        self._places = {(at.fqn, tuple(at.offset or ())): place for at, place in metadata.storage_data.items()}
        self._files = {n: _folders.member(self._index, n) for n in {p.relative_path for p in self._places.values()}}

    @property
    def files(self) -> list[Path]:
        return [self._index, *self._files.values()]

    def state(self) -> dict[Any, Any]:
        """The state, nested as it was saved, with its weights not yet read."""
        state: dict[Any, Any] = {}
        for key in self._entries:
            *parents, last = self._nesting.get(key, (key,))
            holder = state
            for parent in parents:
                holder = holder.setdefault(parent, {})
            holder[last] = self._value(key)
        return state

    def _value(self, key: str) -> Any:
        entry = self._entries[key]
        if not hasattr(entry, "chunks"):
            return self._piece(key, ())
        return _tensors.saved(key, entry.size, entry.properties.dtype, functools.partial(self._tensor, key))

    def _tensor(self, key: str) -> Tensor:
        entry = self._entries[key]
        chunks = [chunk for chunk in entry.chunks if math.prod(chunk.sizes)]
        if sum(math.prod(chunk.sizes) for chunk in chunks) != math.prod(entry.size):
            raise ValueError(f"{self._index} lists only a part of {key!r}. Save it again from every rank.")
        whole = torch.empty(entry.size, dtype=entry.properties.dtype, device="cpu")
        for chunk in chunks:
            where = tuple(slice(start, start + size) for start, size in zip(chunk.offsets, chunk.sizes))
            whole[where] = self._piece(key, tuple(chunk.offsets)).detach()
        return whole

    def _piece(self, key: str, offsets: tuple[int, ...]) -> Any:
        place = self._places[key, offsets]
        path = self._files[place.relative_path]
        if getattr(place, "transform_descriptors", None):
            raise ValueError(f"{path} is compressed by an extension. Load it with torch, and save it without one.")
        with path.open("rb") as file:
            file.seek(place.offset)
            return _unpickling.load(io.BytesIO(file.read(place.length)), path, self._trusted)
