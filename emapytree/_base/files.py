"""safetensors files that are either whole or absent."""

import contextlib
import json
import os
import re
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from .interrupts import submit


def local_path(path: str | os.PathLike[str]) -> Path:
    """A path as a user gave it, with `~` expanded."""
    if re.match(r"[a-zA-Z][\w+.-]+:/", os.fspath(path)):  # Path() leaves one slash of two. A drive has one letter.
        raise ValueError(f"{os.fspath(path)!r} is a URL, but only local paths work. Use one, and copy the files.")
    return Path(path).expanduser()


def read(path: Path) -> dict[str, Tensor]:
    with opened(path) as file:
        return {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118


def write(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    partial = hidden_sibling(path)
    try:
        partial.touch()
        mode = partial.stat().st_mode  # What the umask allows. safetensors makes its files private.
        save_file(tensors, partial, metadata)
        if partial.stat().st_mode != mode:
            partial.chmod(mode)
        sync(partial)
        os.replace(partial, path)
    except (OSError, SafetensorError) as error:
        raise OSError(f"Could not write {path}: {error}. Earlier files are intact. Check the disk.") from error
    finally:
        partial.unlink(missing_ok=True)


def hidden_sibling(path: Path, suffix: str = "partial") -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.{suffix}")


def sync(path: Path) -> None:
    """Before a rename, or a crash could leave the new name on an empty file."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


@contextlib.contextmanager
def syncing(file: BinaryIO) -> Iterator[Callable[[int], None]]:
    """`sync` a file at the end of the block, with the disk kept at work while it is written.

    Gives a function to call with the number of bytes after each write, from one thread at a time.
    """
    waiting = 0
    job: Future[None] | None = None

    def wrote(count: int) -> None:
        nonlocal waiting, job
        waiting += count
        if waiting >= 2**20 and (job is None or job.done()):
            if job:
                job.result()  # The system reports a failed write only once.
            job = submit(pool, keep_up)

    def keep_up() -> None:
        nonlocal waiting
        while waiting >= 2**20:
            waiting = 0
            os.fsync(file.fileno())

    with ThreadPoolExecutor(1) as pool:
        try:
            yield wrote
        finally:
            waiting = 0
        file.flush()
        os.fsync(file.fileno())
        if job:
            job.result()


def raw_bytes(tensor: Tensor) -> memoryview:
    """The bytes of a CPU tensor in row-major order. If it is contiguous, they are its own memory."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    return flat.as_strided((len(flat),), (1,)).view(torch.uint8).numpy().data


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a JSON object ({error}). Restore it.") from error


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Any]:
    if not path.exists():
        raise FileNotFoundError(f"{path} is missing. Check the path, or restore it.")
    try:
        with safe_open(path, "pt") as file:
            yield file
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated or damaged ({error}). Restore it, or move it away.") from error
