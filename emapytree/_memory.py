"""Tensors as memory: allocating it, finding where elements lie, and cutting without copying."""

import contextlib
import mmap
from collections.abc import Hashable, Iterable, Iterator, Sequence

import torch
from torch import Tensor


def allocate(requests: Sequence[tuple[Tensor, torch.dtype, torch.device]]) -> list[Tensor]:
    """For each (layout, dtype, device), an empty tensor with a storage of its own.

    Those on the host are cut from one block of huge pages where the system has them, which spares a pass
    over a large store most of its address translations.
    """
    sizes = [-(-t.numel() * dtype.itemsize // 64) * 64 * (device.type == "cpu") for t, dtype, device in requests]
    block = None
    if sum(sizes) >= 2**20 and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):
            block = mmap.mmap(-1, sum(sizes), flags=mmap.MAP_PRIVATE)
            block.madvise(mmap.MADV_HUGEPAGE)
    tensors, start = [], 0
    for (layout, dtype, device), size in zip(requests, sizes):
        if block is None or not size:
            tensors.append(torch.empty_like(layout, dtype=dtype, device=device))
            continue
        flat = torch.frombuffer(block, dtype=dtype, count=layout.numel(), offset=start)
        strides = (layout if layout.is_contiguous() else torch.empty_like(layout, device="meta")).stride()
        tensors.append(flat.as_strided_(layout.shape, strides))
        start += size
    return tensors


def identity(tensor: Tensor) -> Hashable:
    """Equal for two tensors that show the same elements the same way, such as `p` and `p.detach()`."""
    pointer = tensor.data_ptr()
    if not pointer:
        return id(tensor)
    lazy = tensor.is_conj(), tensor.is_neg()
    return pointer, tensor.shape, tensor.stride(), tensor.dtype, tensor.device, lazy


def extent(tensor: Tensor) -> int:
    """The number of elements from the tensor's first to its last, gaps included."""
    if tensor.is_contiguous():
        return tensor.numel()
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))


def is_backed(tensor: Tensor) -> bool:
    """False if the storage was freed or shrunk. torch does not check, and would read out of bounds."""
    needed = (tensor.storage_offset() + extent(tensor)) * tensor.element_size()
    return needed <= tensor.untyped_storage().nbytes() or not tensor.numel()


def in_memory_order(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Permute tensors of one shape alike, so that the first is traversed in the order of its memory."""
    if tensors[0].is_contiguous():
        return tensors
    order = sorted(range(tensors[0].dim()), key=tensors[0].stride, reverse=True)
    return [tensor.permute(order) for tensor in tensors]


def dense_alike(tensors: Sequence[Tensor]) -> bool:
    """Whether each tensor fills one block of memory, all in the same order."""
    return all(map(Tensor.is_contiguous, in_memory_order(tensors)))


def pieces(tensors: Sequence[Tensor], limit: int) -> Iterator[Sequence[Tensor]]:
    """Cut tensors of one shape into matching views of at most `limit` elements, in the first's order."""
    tensors = in_memory_order(tensors)
    count = tensors[0].numel()
    if count <= limit:
        yield tensors
        return
    rows = limit // (count // len(tensors[0]))
    for parts in zip(*(tensor.split(rows) if rows else tensor.unbind() for tensor in tensors)):
        yield from pieces(parts, limit)


def repeats_itself(tensor: Tensor) -> bool:
    return extent(tensor) < tensor.numel() or any(
        size > 1 and stride == 0 for size, stride in zip(tensor.shape, tensor.stride())
    )


def find_overlap(written: Iterable[tuple[str, Tensor]], read: Iterable[tuple[str, Tensor]]) -> tuple[str, str] | None:
    """The labels of a written tensor and of any other whose address range meets its own."""
    spans = sorted(
        (str(t.device), t.data_ptr(), t.data_ptr() + extent(t) * t.element_size(), is_written, label)
        for is_written, group in ((True, written), (False, read))
        for label, t in group
        if t.numel()
    )
    furthest: dict[tuple[str, bool], tuple[int, str]] = {}
    for device, start, end, is_written, label in spans:
        for kind in {True, not is_written}:
            reach, other = furthest.get((device, kind), (0, ""))
            if start < reach:
                return other, label
        furthest[device, is_written] = max(furthest.get((device, is_written), (0, "")), (end, label))
    return None
