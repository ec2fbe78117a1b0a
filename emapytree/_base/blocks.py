"""Small tensors side by side in host memory, so that one operation can read many of them."""

import contextlib
import ctypes
import math
import mmap
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

_LARGEST = 2**18  # Elements. Beside the reading of a larger tensor, one more operation costs nothing.
_LEAST_BYTES = 2**20  # Nor is anything gained on less than this in all.
_BLOCK_BYTES = 2**25  # A block is freed with the last of its tensors.
_ALIGNMENT = 64  # As torch's own allocator has it.


class Blocks:
    """Allocates tensors one after another. Each has a storage of its own, so files and checks see no sharing."""

    def __init__(self, shapes: Iterable[Sequence[int]]) -> None:
        """The shapes of what may be asked for tell how much room to take."""
        expected = sum(_aligned(4 * count) for count in map(math.prod, shapes) if count <= _LARGEST)
        self._size = min(expected, _BLOCK_BYTES) if expected >= _LEAST_BYTES else 0
        self._block: torch.UntypedStorage | None = None
        self._used = 0

    def empty_like(self, like: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
        size = like.numel() * dtype.itemsize
        if not (device.type == "cpu" and type(like) is Tensor and like.numel() <= _LARGEST and 0 < size <= self._size):
            return torch.empty_like(like, dtype=dtype, device=device)
        if self._block is None or self._used + size > self._size:
            self._block, self._used = _new_block(self._size), 0
        storage = self._block[self._used : self._used + size]
        self._used += _aligned(size)
        strides = (like if like.is_contiguous() else torch.empty_like(like, device="meta")).stride()
        return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, like.shape, strides)


def _new_block(size: int) -> torch.UntypedStorage:
    pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)  # Private, so that a forked child has its own.
    with contextlib.suppress(AttributeError, OSError):  # Only Linux has huge pages, and not every build of it.
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()


def joined(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Host tensors of one dtype, with each run of them that fills a stretch of memory as one flat tensor.

    Such a tensor does not own its memory: it is valid only while those that it joins stay where they are.
    """
    runs: list[list[Tensor]] = []
    end = None
    for tensor in sorted(tensors, key=Tensor.data_ptr):
        is_solid = tensor.is_contiguous() and not (tensor.is_neg() or tensor.is_conj())
        if is_solid and tensor.data_ptr() == end:
            runs[-1].append(tensor)
        else:
            runs.append([tensor])
        end = tensor.data_ptr() + tensor.nbytes if is_solid else None
    return [_over(run) if run[1:] else run[0] for run in runs]


def _over(run: list[Tensor]) -> Tensor:
    start, end = run[0].data_ptr(), run[-1].data_ptr() + run[-1].nbytes
    return torch.frombuffer((ctypes.c_char * (end - start)).from_address(start), dtype=run[0].dtype)


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT
