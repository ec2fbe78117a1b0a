"""Reading safetensors files, and writing them so that each is either whole or absent."""

import contextlib
import math
import os
import re
import uuid
from pathlib import Path
from typing import Any, cast

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

# A scheme has at least two letters, unlike a Windows drive. One slash is enough, since `Path` leaves one of two.
# On Windows, `Path` also turns it into a backslash.
_URL = re.compile(r"[a-zA-Z][\w+.-]+:[/\\]")
_ZIP = b"PK\x03\x04"  # How the files of `torch.save` begin.


def local_path(path: str | os.PathLike[str]) -> Path:
    """A path as a user gave it, with `~` expanded."""
    if _URL.match(os.fspath(path)):
        raise ValueError(f"{os.fspath(path)!r} is a URL, but only local paths work. Use one, and copy the files.")
    if not os.fspath(path):
        raise ValueError("A path is empty, as when a variable is not set. For the working folder, pass '.'.")
    try:
        return Path(path).expanduser()
    except RuntimeError as error:
        raise ValueError(f"{path} starts with the home folder of no known user. Write the path in full.") from error


def read(path: Path) -> dict[str, Tensor]:
    """Every tensor, as a view of a mapping, so that the ranks of one machine share the memory."""
    with opened(path, mapped=True) as file:
        return {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118


def write(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    """Write under a hidden name and then rename, so that a crash leaves either the old file or the new one."""
    partial = hidden_sibling(path)
    try:
        # safetensors makes its files private. An empty file shows which mode the user's umask would have given.
        partial.touch()
        mode = partial.stat().st_mode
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
    """A new hidden name in the same folder, from which a rename to `path` is atomic."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.{suffix}")


def sync(path: Path) -> None:
    """Flush a file to the disk. Without this before a rename, a crash could leave the new name on an empty file."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def raw_bytes(tensor: Tensor) -> memoryview:
    """The bytes of a CPU tensor in row-major order. If it is contiguous, they are its own memory."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    # A tensor of one element counts as contiguous with any stride, but viewing it as bytes needs a stride of 1.
    flat = flat.as_strided((len(flat),), (1,))
    return flat.view(torch.uint8).numpy().data


def opened(path: Path, *, mapped: bool = False) -> Any:
    """A safetensors file, which closes at the end of a `with` block or with its last reference.

    Each tensor is read into memory of its own when it is asked for. With `mapped`, tensors are views of a mapping
    of the whole file, which the system refuses for a file larger than memory and swap.
    """
    if not path.exists():
        raise FileNotFoundError(f"{path} is missing. Check the path, or restore it.")
    with path.open("rb") as file:  # For a folder, or a file that may not be read, the system's own error is best.
        start = file.read(len(_ZIP))
    try:
        return safe_open(path, "pt", backend="mmap" if mapped else "pread")
    except SafetensorError as error:
        if start == _ZIP:
            raise ValueError(
                f"{path} was written by torch.save, and is no safetensors file. Read it with torch.load, and give "
                f"the average's part of it to load_state_dict."
            ) from error
        raise _damaged(path, error) from error


class TensorFile:
    """A safetensors file of any size, read one tensor at a time. It is open until its last reference goes."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.handle = opened(path)
        self.keys: list[str] = self.handle.keys()
        # Mapping a large tensor is several times faster than reading it into fresh memory, but parses the header again.
        self._elements_to_map = max(2**20, 2**12 * len(self.keys))

    def read(self, key: str) -> Tensor:
        """One tensor. A large one is a view of a mapping of the file, so copy a tensor that is to be kept."""
        try:
            elements = math.prod(self.handle.get_slice(key).get_shape())
            if elements >= self._elements_to_map:
                # If the system refuses the mapping, the tensor is read like a small one.
                with contextlib.suppress(RuntimeError, OSError), opened(self._path, mapped=True) as mapping:
                    return cast(Tensor, mapping.get_tensor(key))
            return cast(Tensor, self.handle.get_tensor(key))
        except SafetensorError as error:
            raise _damaged(self._path, error) from error


def _damaged(path: Path, error: Exception) -> ValueError:
    return ValueError(f"{path} is truncated or damaged ({error}). Restore it, or move it away.")
