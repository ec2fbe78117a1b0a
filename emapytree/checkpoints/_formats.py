"""Writing a result in each format. `_output` decides where it goes, and when it appears."""

import codecs
import functools
import json
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save

from .._base import files
from .._base.errors import difference, names
from . import _entries, _folders, _side_files, _tensors
from ._entries import State
from ._tensors import AnyTensor

# The files of a folder by their relative paths, each with the function that writes it to a given place.
Plan = dict[Path, Callable[[Path], object]]


def writer(tensors: State, metadata: Mapping[str, str]) -> Callable[[Path], None]:
    """Writes a flat dict as a safetensors file or as one of `torch.save`, as the name says."""

    def write(path: Path) -> None:
        if path.suffix.lower() == ".safetensors":
            _write_safetensors(path, tensors, metadata)
        else:
            write_pickle(path, _entries.copied(tensors))

    return write


def write_pickle(path: Path, state: Any) -> None:
    """`torch.save`, with the disk's own error or the user's interrupt if one of those stops it."""
    try:
        with path.open("wb") as file:
            torch.save(state, file)
    except RuntimeError as error:
        # torch tries to finish the archive after a write that failed, and raises an error of its own.
        if isinstance(error.__context__, OSError | KeyboardInterrupt):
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


def model_folder(tensors: State, metadata: Mapping[str, str], like: Path | None) -> Plan:
    """A folder for `from_pretrained`. It is cut into shards as the weights `like` are, and has their side files."""
    plan = copies(_side_files.needed(like), like.parent, _copy_without_bom) if like else {}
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
        plan[Path(f"{stem}.safetensors.index.json")] = lambda path: path.write_text(json.dumps(index, indent=2))
    else:
        shards = {f"{stem}.safetensors": list(tensors)}
    return plan | {Path(name): writer({key: tensors[key] for key in keys}, metadata) for name, keys in shards.items()}


def copies(sources: set[Path], folder: Path, copy: Callable[[Path, Path], object] = shutil.copyfile) -> Plan:
    return {path.relative_to(folder): functools.partial(copy, path) for path in sources}


def _copy_without_bom(source: Path, target: Path) -> None:
    """transformers refuses a config that starts with one."""
    if source.suffix == ".json":
        target.write_bytes(source.read_bytes().removeprefix(codecs.BOM_UTF8))
    else:
        shutil.copyfile(source, target)


def as_saved(weights: dict[str, Any], saved: Any, like: Path) -> dict[str, Any]:
    """An average under the keys and dtypes that `save_pretrained` gave its model, which is `saved` in `like`."""
    if not _entries.is_flat(saved):
        return weights
    own_keys = {_key_in_adapter(key): key for key in weights} | {key: key for key in weights}
    missing = [key for key in saved if key not in own_keys]
    # An adapter's folder has no place for the model to which it is applied, and no loader for other names.
    is_adapter = like.name.startswith("adapter_model")
    if missing:
        distinct = {_tensors.identity(value): value for value in weights.values()}
        if is_adapter or _entries.size(saved.values()) not in map(_entries.size, (distinct.values(), weights.values())):
            raise ValueError(
                f"The average of {like} {difference([], missing)}, so it makes no folder. Write a .safetensors file."
            )
        return weights  # `save_pretrained` changed the model's own names, which `from_pretrained` also takes.
    placed = {_tensors.identity(weights[own_keys[key]]) for key in saved}
    unplaced = {} if is_adapter else {key: x for key, x in weights.items() if _tensors.identity(x) not in placed}
    return unplaced | {key: _tensors.cast(weights[own_keys[key]], value.dtype) for key, value in saved.items()}


def _key_in_adapter(key: str) -> str:
    """As PEFT saves it: without the name of the adapter."""
    key = key.replace(".modules_to_save.", ".").replace(".default.", ".").removesuffix(".default")
    return key.removesuffix(".weight") if "lora_magnitude_vector" in key else key
