"""safetensors files that are either whole or absent."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor


def local_path(path: str | os.PathLike[str]) -> Path:
    """A path as a user gave it, with `~` expanded."""
    if "://" in os.fspath(path):
        raise ValueError(f"{os.fspath(path)!r} is a URL, but only local paths work. Use one, and copy the files.")
    return Path(path).expanduser()


def read(path: Path) -> dict[str, Tensor]:
    with opened(path) as file:
        return {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118


def write(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        save_file(tensors, partial, metadata)
        with partial.open("rb+") as file:
            os.fsync(file.fileno())  # Or a crash could leave the new name on an empty file.
        os.replace(partial, path)
    except (OSError, SafetensorError) as error:
        raise OSError(f"Could not write {path}: {error}. Earlier files are intact. Check the disk.") from error
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated or damaged ({error}). Restore it, or move it away.") from error
