"""Tensors as memory: finding where elements lie, and cutting without copying."""

from collections.abc import Hashable, Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn

from .torch_private import has_storage, storage_id, without_subclasses

LAZY = (nn.UninitializedParameter, nn.UninitializedBuffer)
GRAIN = 2**15  # torch gives an operation one thread for each so many elements.


def plain(tensor: Tensor) -> Tensor:
    """A tensor of torch's own class on the same memory, outside autograd."""
    with without_subclasses():
        return tensor.detach()


def is_dense(tensor: Tensor) -> bool:
    """Whether a tensor shows its memory: a storage, an offset and strides."""
    return (
        type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and not isinstance(tensor, LAZY)
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_quantized)
        and has_storage(tensor)
    )


def same_storage(first: Tensor, second: Tensor) -> bool:
    return is_dense(first) and is_dense(second) and storage_id(first) == storage_id(second)


def start(tensor: Tensor) -> tuple[str, int]:
    """The address space that a tensor lies in, and the byte at which it starts there.

    Only on the CPU and CUDA is `data_ptr()` known to be an address. MPS gives a handle, and lazy backends 0.
    """
    if tensor.is_cpu or tensor.is_cuda:
        return str(tensor.device), tensor.data_ptr()
    return f"storage {storage_id(tensor)}", int(tensor.storage_offset()) * tensor.element_size()


def identity(tensor: Tensor) -> Hashable:
    """Equal for two tensors that show the same elements the same way, such as `p` and `p.detach()`."""
    if tensor.is_meta or not tensor.numel() or not tensor.untyped_storage().nbytes():
        return id(tensor)
    return start(tensor), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg()


def castable(values: Tensor, target: Tensor) -> Tensor:
    """The values for `target.copy_`. A copy that also casts does so on the device, and MPS has no float64."""
    return values.cpu() if target.is_cpu and values.is_mps else values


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


def any_overlap(first: Iterable[Tensor], second: Iterable[Tensor]) -> bool:
    """Whether the address range of a tensor in one group meets that of a tensor in the other."""
    spans = sorted((*_span(t), side) for side, group in enumerate((first, second)) for t in group if t.numel())
    reach: dict[tuple[str, int], int] = {}
    for space, begin, end, side in spans:
        if begin < reach.get((space, 1 - side), 0):
            return True
        reach[space, side] = max(end, reach.get((space, side), 0))
    return False


def _span(tensor: Tensor) -> tuple[str, int, int]:
    space, first = start(tensor)
    return space, first, first + extent(tensor) * tensor.element_size()


def find_overlap(written: Iterable[tuple[str, Tensor]], read: Iterable[tuple[str, Tensor]]) -> tuple[str, str] | None:
    """The labels of a written tensor and of any other whose address range meets its own."""
    spans = sorted(
        (*_span(t), is_written, label)
        for is_written, group in ((True, written), (False, read))
        for label, t in group
        if t.numel()
    )
    furthest: dict[tuple[str, bool], tuple[int, str]] = {}
    for space, begin, end, is_written, label in spans:
        for kind in {True, not is_written}:
            reach, other = furthest.get((space, kind), (0, ""))
            if begin < reach:
                return other, label
        furthest[space, is_written] = max(furthest.get((space, is_written), (0, "")), (end, label))
    return None
