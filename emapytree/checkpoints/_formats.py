"""Writing a result in each format. `_output` decides where it goes, and when it appears."""

import functools
import json
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save

from .._base import files
from .._base.errors import names
from . import _entries, _folders, _tensors
from ._entries import State
from ._tensors import AnyTensor


def write_file(path: Path, tensors: State, metadata: Mapping[str, str]) -> None:
    """A flat dict as a safetensors file or as one of `torch.save`, as the name says."""
    if path.suffix.lower() == ".safetensors":
        _write_safetensors(path, tensors, metadata)
    else:
        write_pickle(path, _entries.copied(tensors))


def write_pickle(path: Path, state: Any) -> None:
    """`torch.save`, with the disk's own error if the disk fails."""
    try:
        with path.open("wb") as file:
            torch.save(state, file)
    except RuntimeError as error:
        if isinstance(error.__context__, OSError):  # torch has tried to finish the archive after a failed write.
            raise error.__context__ from None
        raise


def _write_safetensors(path: Path, tensors: State, metadata: Mapping[str, str]) -> None:
    """One tensor at a time. The library's own writer needs them all in memory at once."""
    if others := [str(key) for key, x in tensors.items() if not isinstance(x, AnyTensor) or not _code(x.dtype)]:
        raise ValueError(f"safetensors cannot hold {names(others)}. Write a .pt file.")
    # With the widest dtypes first, each tensor is aligned.
    keys = sorted(tensors, key=lambda key: -tensors[key].dtype.itemsize)
    header: dict[str, Any] = {"__metadata__": {"format": "pt", **metadata}}
    offset = 0
    for key in keys:
        tensor = tensors[key]
        span = [offset, offset + _tensors.nbytes(tensor)]
        header[key] = {"dtype": _code(tensor.dtype), "shape": list(tensor.shape), "data_offsets": span}
        offset = span[1]
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for key in keys:
            file.write(files.raw_bytes(_tensors.read(tensors[key])))


@functools.cache
def _code(dtype: torch.dtype) -> str | None:
    """What safetensors calls a dtype, if it has it."""
    try:
        sample = save({"x": torch.empty(1, dtype=dtype, device="cpu")})
    except (KeyError, ValueError, SafetensorError):
        return None
    return str(json.loads(sample[8 : 8 + int.from_bytes(sample[:8], "little")])["x"]["dtype"])


def write_model_folder(folder: Path, tensors: State, metadata: Mapping[str, str], like: Path | None) -> None:
    """A folder for `from_pretrained`. It is cut into shards as the weights `like` are, and has their side files."""
    stem = like.name.partition(".")[0] if like and like.is_file() else "model"
    if stem.startswith("pytorch_model"):
        stem = "model"
    cuts = list(_folders.shards(like).values()) if like and _folders.is_index(like) else []
    if len(cuts) > 1 and {key for keys in cuts for key in keys} == tensors.keys():
        shards = {f"{stem}-{i:05d}-of-{len(cuts):05d}.safetensors": keys for i, keys in enumerate(cuts, 1)}
        index = {
            "metadata": {"total_size": sum(map(_tensors.nbytes, tensors.values()))},
            "weight_map": {key: name for name, keys in shards.items() for key in keys},
        }
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=2))
    else:
        shards = {f"{stem}.safetensors": list(tensors)}
    for name, keys in shards.items():
        write_file(folder / name, {key: tensors[key] for key in keys}, metadata)
    if like:
        for path in filter(_is_side_file, _folders.visible(like.parent)):
            copy_files(path, like.parent, folder)


def _is_side_file(path: Path) -> bool:
    """A config, a tokenizer or the like. No weights, and no state of the training run."""
    if path.is_dir():
        return all(x.is_dir() or x.suffix in (".json", ".jinja", ".txt") for x in path.rglob("*"))
    is_weights = _folders.holds_tensors(path) or path.suffix in _folders.FOREIGN_SUFFIXES
    return not is_weights and not _folders.is_training_state(path)


def copy_files(path: Path, source: Path, folder: Path) -> None:
    """Copy a file or a subfolder of `source` to the same place in `folder`, but for what is there already."""
    for file in files_in(path):
        copy = folder / file.relative_to(source)
        if not copy.exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)


def files_in(path: Path) -> Iterator[Path]:
    """This file, or every file below this folder."""
    return (file for file in (sorted(path.rglob("*")) if path.is_dir() else [path]) if file.is_file())
