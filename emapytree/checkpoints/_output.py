"""Stream a result to a file or a model's folder, which is either whole or absent."""

import functools
import json
import os
import shutil
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save
from torch import Tensor

from .._base import arguments, files, folders
from .._base.errors import names, warn
from .._base.reader import Reader
from . import _pieces
from ._pieces import Item

_OTHER_WEIGHTS = (".distcp", ".pkl", ".h5", ".msgpack", ".ot", ".onnx", ".gguf", ".tflite")
_OTHER_FILES = (".safetensor", ".sft", ".npz", ".npy", ".pickle", ".zip", ".gz", ".json")
_NOT_CARRIED = (*folders.SUFFIXES, folders.INDEX, *_OTHER_WEIGHTS, "trainer_state.json")


def checked_target(out: str | os.PathLike[str], overwrite: bool, sources: Iterable[Path | None]) -> Path:
    target = Path(os.path.abspath(files.local_path(out)))
    suffix = target.suffix.lower()
    if target.suffix not in folders.SUFFIXES and suffix in (*folders.SUFFIXES, *_OTHER_WEIGHTS, *_OTHER_FILES):
        raise ValueError(f"{target} is named as a kind of file that cannot be written. End it in .safetensors or .pt.")
    place = Path(os.path.realpath(target))
    for source in filter(None, sources):
        folder = source.parent if source.name.endswith(folders.INDEX) else source
        # `from_pretrained` would load such a file in place of the weights that are there.
        hides = folders.is_usual(target) and os.path.realpath(folder) == os.path.realpath(target.parent)
        if hides or (os.path.lexists(target) and Path(os.path.realpath(source)).is_relative_to(place)):
            raise ValueError(f"Writing {target} would replace the source {source}. Choose another place.")
    _check_free(target, arguments.flag("overwrite", overwrite))
    return target


def check_not_read(target: Path, read: Iterable[Path]) -> None:
    """A source may be many files, such as shards, which are known once it is loaded."""
    for path in read if target.is_file() else ():
        if path.samefile(target):
            raise ValueError(f"Writing {target} would replace the source {path}. Choose another place.")


def _check_free(target: Path, overwrite: bool) -> None:
    is_file = target.suffix in folders.SUFFIXES
    if not os.path.lexists(target) or (not is_file and target.is_dir() and not any(target.iterdir())):
        return
    if not overwrite:
        raise FileExistsError(f"{target} exists. Choose another place, or pass overwrite=True (--overwrite).")
    if is_file != target.is_file() or not (is_file or _is_only_a_model(target)):
        kind = "a file" if is_file else "a folder with one model and no training state"
        raise FileExistsError(f"{target} is not {kind}, so it is not replaced. Choose another place.")


def _is_only_a_model(folder: Path) -> bool:
    weights = folders.usual_weights(folder) if folder.is_dir() else None
    if weights is None:
        return False
    own = {weights, *(folders.shards(weights) if weights.name.endswith(folders.INDEX) else ())}
    return all(path in own or _is_side_file(path) for path in folder.iterdir())


def _is_side_file(path: Path) -> bool:
    """A config, a tokenizer or the like. No weights, and no state of the training run."""
    if path.is_dir():
        return all(x.is_dir() or x.suffix in (".json", ".jinja", ".txt") for x in path.rglob("*"))
    return not path.name.startswith(".") and not path.name.endswith(_NOT_CARRIED)


def write(target: Path, items: Mapping[str, Any], reader: Reader, like: Path | None, overwrite: bool) -> None:
    """`target` appears when it is complete. A folder is laid out as `like` is, and has its side files."""
    is_pickle = target.suffix in folders.SUFFIXES and target.suffix != ".safetensors"
    if not is_pickle and (other := [key for key, x in items.items() if not isinstance(x, Item) or not _code(x.dtype)]):
        raise ValueError(f"safetensors cannot hold {names(other)}. Write a .pt file.")
    partial, old = files.hidden_sibling(target), files.hidden_sibling(target, "replaced")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with reader.keeping_open():
            if is_pickle:
                _pickle(partial, items)
            elif target.suffix == ".safetensors":
                _stream(partial, items)
            else:
                _write_folder(partial, items, like)
        _check_free(target, overwrite)  # Again: the work may have taken long.
        if target.is_dir():
            target.rename(old)
        os.replace(partial, target)
        _remove(old)
    except OSError as error:
        if error.errno is None:  # One of ours.
            raise
        raise OSError(f"Could not write {target}: {error}. Nothing was changed.") from error
    finally:
        if os.path.lexists(old) and not os.path.lexists(target):
            old.rename(target)
        _remove(partial)


def _pickle(path: Path, items: Mapping[str, Any]) -> None:
    state = _pieces.gathered(items)
    try:
        with path.open("wb") as file:
            torch.save(state, file)
    except RuntimeError as error:
        if isinstance(error.__context__, OSError):  # torch has tried to finish the archive after a failed write.
            raise error.__context__ from None
        raise
    files.sync(path)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()


def _write_folder(folder: Path, items: Mapping[str, Item], like: Path | None) -> None:
    folder.mkdir()
    weights = folders.weights(like) if like else None
    stem = weights.name.partition(".")[0] if weights and weights.is_file() else "model"
    stem = "model" if stem.startswith("pytorch_model") else stem
    cuts = list(folders.shards(weights).values()) if weights and weights.name.endswith(folders.INDEX) else []
    if len(cuts) > 1 and {key for keys in cuts for key in keys} == items.keys():
        shards = {f"{stem}-{i:05d}-of-{len(cuts):05d}.safetensors": keys for i, keys in enumerate(cuts, 1)}
        index = {
            "metadata": {"total_size": sum(item.count * item.dtype.itemsize for item in items.values())},
            "weight_map": {key: name for name, keys in shards.items() for key in keys},
        }
        (folder / f"{stem}.safetensors{folders.INDEX}").write_text(json.dumps(index, indent=2))
    else:
        shards = {f"{stem}.safetensors": list(items)}
    for path in _side_files(like) if like else ():
        (folder / path.relative_to(like or "")).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / path.relative_to(like or ""))
    for name, keys in shards.items():
        _stream(folder / name, {key: items[key] for key in keys})


def _side_files(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if _is_side_file(path) and not path.name.startswith("."):
            yield from (file for file in (path.rglob("*") if path.is_dir() else [path]) if file.is_file())
        elif not path.name.startswith((".", "checkpoint-")) and folders.usual_weights(path) not in (None, path):
            warn(f"{path} is a model of its own, and is left out. Average it separately, into the same place.")


@functools.cache
def _code(dtype: torch.dtype) -> str | None:
    """What safetensors calls a dtype, if it has it."""
    try:
        sample = save({"x": torch.empty(1, dtype=dtype, device="cpu")})
    except (KeyError, ValueError, SafetensorError):
        return None
    return str(json.loads(sample[8 : 8 + int.from_bytes(sample[:8], "little")])["x"]["dtype"])


def _stream(path: Path, items: Mapping[str, Item]) -> None:
    """A safetensors file, whose own writer needs every tensor in memory at once."""
    keys = sorted(items, key=lambda key: -items[key].dtype.itemsize)  # Which keeps each one aligned.
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for key in keys:
        item = items[key]
        start, end = end, end + item.count * item.dtype.itemsize
        header[key] = {"dtype": _code(item.dtype), "shape": list(item.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    buffers, lock = _pieces.Buffers(), threading.Lock()

    def put(key: str, span: slice, part: Tensor) -> None:
        dtype = items[key].dtype
        data = files.raw_bytes(part if part.dtype == dtype else _pieces.copy(buffers.get("", dtype, len(part)), part))
        offset = 8 + len(text) + header[key]["data_offsets"][0] + span.start * dtype.itemsize
        with lock:
            file.seek(offset)
            wrote(file.write(data))
        if sys.platform == "linux" and len(data) >= 2**20:  # Sends it to the disk now, even while a sync is running.
            os.posix_fadvise(file.fileno(), offset, len(data), os.POSIX_FADV_DONTNEED)

    with path.open("wb") as file, files.syncing(file) as wrote:
        file.write(len(text).to_bytes(8, "little") + text)
        _pieces.compute({key: items[key] for key in keys}, put)
