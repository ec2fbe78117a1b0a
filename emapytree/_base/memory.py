"""Tensors as memory: finding where elements lie, and cutting without copying."""

import ctypes
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .torch_private import has_storage, storage_id, without_subclasses

LAZY = (nn.UninitializedParameter, nn.UninitializedBuffer)
GRAIN = 2**15  # torch gives an operation one thread for each so many elements.
_CHECKSUM_PIECE = 2**20  # Elements at a time, so that temporaries stay small.


def plain(tensor: Tensor) -> Tensor:
    """A tensor of torch's own class on the same memory, outside autograd."""
    with without_subclasses():
        return tensor.detach()


def castable(values: Tensor, target: Tensor) -> Tensor:
    """The values for `target.copy_`. A copy that also casts does so on the device, and MPS has no float64."""
    if target.is_cpu and values.is_mps:
        return values.cpu()
    return values


def checksum(tensor: Tensor) -> Tensor:
    """A number for a tensor's bits and their order. It is a sum of integers, which every device adds alike."""
    column = plain(tensor).resolve_conj().resolve_neg().contiguous().view(-1).unsqueeze(1)
    bits = column.view(getattr(torch, f"int{8 * min(column.element_size(), 4)}")).view(-1)
    # An odd factor for each position keeps changes from cancelling out, and the shift below does so for those of sign.
    factors = torch.arange(1, 2 * min(len(bits), _CHECKSUM_PIECE) + 1, 2, dtype=torch.int32, device=bits.device)
    total = factors.new_zeros(())
    for start in range(0, len(bits), _CHECKSUM_PIECE):
        piece = bits[start : start + _CHECKSUM_PIECE].int()
        mixed = (piece >> 15).bitwise_xor_(piece).mul_(factors[: len(piece)])
        total = 3 * total + mixed.sum(dtype=torch.int32)
    return total


def checksums(tensors: Iterable[Tensor]) -> Tensor:
    """The `checksum` of each, on one of their devices. It waits for none."""
    each = [torch.zeros((), dtype=torch.int32, device="cpu"), *map(checksum, tensors)]
    return torch.stack([number.to(each[-1].device) for number in each])


# Small tensors side by side, which one operation can then take as a single flat tensor.

SMALL = 2**13  # Up to this many elements, copying a tensor on the CPU costs less than an operation of its own.


def is_small(tensor: Tensor) -> bool:
    """Whether this is a contiguous tensor on the CPU that is worth laying beside others.

    It must also fill whole lines of 64 bytes. Its neighbour would otherwise be unaligned, and BLAS would round a
    product with that differently than with a copy.
    """
    return tensor.is_cpu and 0 < tensor.numel() <= SMALL and tensor.nbytes % 64 == 0 and tensor.is_contiguous()


def side_by_side(tensors: list[Tensor]) -> list[Tensor]:
    """Copies of small tensors of one dtype, in one block. Each has a storage of its own, as safetensors demands."""
    block = tensors[0].new_empty(sum(map(Tensor.numel, tensors))).untyped_storage()
    copies = []
    start = 0
    for tensor in tensors:
        storage = block[start : start + tensor.nbytes]
        copies.append(tensor.new_empty(0).set_(storage, 0, tensor.shape, tensor.stride()).copy_(tensor))
        start += tensor.nbytes
    return copies


def from_start_of(tensor: Tensor, count: int) -> Tensor:
    """A flat tensor on so many elements from the start of a CPU tensor. The caller must keep that memory alive."""
    span = (ctypes.c_char * (count * tensor.element_size())).from_address(tensor.data_ptr())
    return torch.frombuffer(span, dtype=tensor.dtype)


# Where one tensor lies.


def is_dense(tensor: Tensor) -> bool:
    """Whether a tensor shows its memory: a storage, an offset and strides."""
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ or isinstance(tensor, LAZY):
        return False
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        return False
    return has_storage(tensor)


def start(tensor: Tensor) -> tuple[str, int]:
    """The address space that a tensor lies in, and the byte at which it starts there.

    Only on the CPU and CUDA is `data_ptr()` known to be an address: MPS gives a handle, and lazy backends give 0. So
    on other devices each storage counts as an address space of its own.
    """
    if tensor.is_cpu or tensor.is_cuda:
        return str(tensor.device), tensor.data_ptr()
    return f"storage {storage_id(tensor)}", int(tensor.storage_offset()) * tensor.element_size()


def extent(tensor: Tensor) -> int:
    """The number of elements from the tensor's first to its last, gaps included."""
    if tensor.is_contiguous():
        return tensor.numel()
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))


def is_backed(tensor: Tensor) -> bool:
    """False if the storage was freed or shrunk. torch does not check, and would read out of bounds."""
    bytes_needed = (tensor.storage_offset() + extent(tensor)) * tensor.element_size()
    return bytes_needed <= tensor.untyped_storage().nbytes() or not tensor.numel()


def repeats_itself(tensor: Tensor) -> bool:
    """Whether several of a tensor's entries are one element of memory, as after `expand` or `unfold`."""
    if extent(tensor) < tensor.numel():
        return True
    return any(size > 1 and stride == 0 for size, stride in zip(tensor.shape, tensor.stride()))


# Whether tensors share memory.


def identity(tensor: Tensor) -> Hashable:
    """Equal for two tensors that show the same elements the same way, such as `p` and `p.detach()`."""
    has_no_address = tensor.is_meta or not tensor.numel() or not tensor.untyped_storage().nbytes()
    if has_no_address:
        return id(tensor)
    return start(tensor), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg()


class _Span(NamedTuple):
    """The bytes from a tensor's first element to its last. Spans sort by their addresses."""

    space: str
    begin: int
    end: int
    in_first_group: bool
    label: str


def find_overlap(
    first: Iterable[tuple[str, Tensor]], second: Iterable[tuple[str, Tensor]], *, within_first: bool = False
) -> tuple[str, str] | None:
    """The labels of a tensor of each group whose address ranges meet, or None if there are none.

    With `within_first`, two tensors of the first group count as well. The one with the lower address is named first.
    """
    spans = _spans(first, in_first_group=True) + _spans(second, in_first_group=False)
    # Going up through the addresses, a span meets an earlier one exactly if it meets the one that reaches furthest.
    furthest: dict[tuple[str, bool], _Span] = {}
    for span in sorted(spans):
        of_own_group = furthest.get((span.space, span.in_first_group))
        of_other_group = furthest.get((span.space, not span.in_first_group))
        rivals = [of_other_group]
        if within_first and span.in_first_group:
            rivals.append(of_own_group)
        for rival in rivals:
            if rival is not None and span.begin < rival.end:
                return rival.label, span.label
        if of_own_group is None or span.end >= of_own_group.end:
            furthest[span.space, span.in_first_group] = span
    return None


def _spans(labelled: Iterable[tuple[str, Tensor]], in_first_group: bool) -> list[_Span]:
    spans = []
    for label, tensor in labelled:
        if tensor.numel():
            space, begin = start(tensor)
            end = begin + extent(tensor) * tensor.element_size()
            spans.append(_Span(space, begin, end, in_first_group, label))
    return spans


# Going through several tensors of one shape together.


def in_memory_order(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Permute tensors of one shape alike, so that the first is traversed in the order of its memory."""
    leader = tensors[0]
    if leader.is_contiguous():
        return tensors
    order = sorted(range(leader.dim()), key=leader.stride, reverse=True)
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
    row_size = count // len(tensors[0])
    if row_size <= limit:
        parts = [tensor.split(limit // row_size) for tensor in tensors]
    else:  # Even one row is too large, so each row is cut in turn.
        parts = [tensor.unbind() for tensor in tensors]
    for matching in zip(*parts):
        yield from pieces(matching, limit)
