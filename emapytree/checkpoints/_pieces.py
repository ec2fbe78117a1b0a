"""Tensors that are computed one piece at a time, on a few threads.

Each thread's arithmetic stays on that thread. torch's own threads would meet after every small operation, which
on a busy machine made an average fifteen times slower.
"""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .._base import files, torch_private
from .._base.interrupts import submit
from .._base.memory import GRAIN
from .._base.reader import Reader

PIECE = 2**19  # Elements: enough that the time goes to memory, not to Python.
_MOST_THREADS = 4


@dataclass
class Item:
    """A tensor of the result. `piece(span)` gives those of its elements, valid until that thread's next call."""

    shape: torch.Size
    dtype: torch.dtype
    piece: Callable[[slice], Tensor]
    can_be_cut: bool
    # Small items are computed together. They have one `piece`, which gives them all, and this one from here on.
    start: int | None = None

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def spans(self) -> Iterator[slice]:
        count = self.count
        size = PIECE if self.can_be_cut else max(count, 1)
        return (slice(start, min(start + size, count)) for start in range(0, count, size))


class Buffers(threading.local):
    """Memory that each thread uses again for piece after piece."""

    def get(self, use: str, dtype: torch.dtype, count: int) -> Tensor:
        if count > PIECE:
            return torch.empty(count, dtype=dtype, device="cpu")
        if (name := f"{use} {dtype}") not in vars(self):
            vars(self)[name] = torch.empty(PIECE, dtype=dtype, device="cpu")
        return vars(self)[name][:count]  # type: ignore[no-any-return]


def cut(flat: Tensor) -> tuple[Tensor, ...]:
    """For foreach operations that stay on this thread."""
    return tuple(flat.split(GRAIN))


def copy(target: Tensor, source: Tensor) -> Tensor:
    torch_private.foreach_copy_(cut(target), cut(source))
    return target


def check_readable(key: str, tensor: Tensor, reader: Reader) -> None:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_quantized
    if not is_plain or (tensor.is_meta and not reader.is_deferred(tensor)):
        raise ValueError(f"{key!r} is sparse, quantized, sharded or has no values. Save it as a whole, dense tensor.")


def can_be_cut(tensor: Tensor, reader: Reader) -> bool:
    return tensor.is_contiguous() and not reader.is_deferred(tensor)


def read(tensor: Any, span: slice, reader: Reader, scratch: Tensor) -> Tensor:
    """These elements in row-major order on the CPU: in `scratch`, which has their number, if they are in a file."""
    if read_into(files.raw_bytes(scratch), tensor, span, reader):
        return scratch
    return reader.read(tensor).detach().reshape(-1)[span].cpu()


def read_into(buffer: Any, tensor: Tensor | list[Tensor], span: slice, reader: Reader) -> bool:
    """False if a tensor's elements do not lie in a file in that order. A list is always read, and whole."""
    if isinstance(tensor, list):
        reader.read_all_into(buffer, tensor)
        return True
    return tensor.is_contiguous() and reader.read_into(buffer, tensor, span.start)


def copied(key: str, tensor: Tensor, dtype: torch.dtype, reader: Reader, buffers: Buffers) -> Item:
    def piece(span: slice) -> Tensor:
        return read(tensor, span, reader, buffers.get("read", tensor.dtype, span.stop - span.start))

    check_readable(key, tensor, reader)
    return Item(tensor.shape, dtype, piece, can_be_cut(tensor, reader))


def compute(items: Mapping[str, Item], take: Callable[[str, slice, Tensor], Any]) -> None:
    """Give `take` every piece of every item, in any order and from several threads."""
    jobs = _jobs(items)
    next_job, one_large, stop = threading.Lock(), threading.Lock(), threading.Event()
    inference = torch.is_inference_mode_enabled()

    def work() -> None:
        try:
            with torch.inference_mode(inference):
                while not stop.is_set():
                    with next_job:
                        job = next(jobs, None)
                    if job is None:
                        return
                    keys, span = job
                    with one_large if span.stop - span.start > PIECE else contextlib.nullcontext():
                        part = items[keys[0]].piece(span)
                        for key in keys:
                            start, count = items[key].start, items[key].count
                            if start is None:
                                take(key, span, part)
                            else:
                                take(key, slice(0, count), part[start : start + count])
        except BaseException:
            stop.set()
            raise

    is_large = sum(item.count for item in items.values()) > PIECE
    count = min(torch.get_num_threads(), _MOST_THREADS) - 1 if is_large else 0
    with ThreadPoolExecutor(max(count, 1)) as pool:
        try:
            helpers = [submit(pool, work) for _ in range(count)]
            work()
            for helper in filter(None, helpers):
                helper.result()
        finally:
            stop.set()


def _jobs(items: Mapping[str, Item]) -> Iterator[tuple[list[str], slice]]:
    together: dict[Any, list[str]] = {}
    for key, item in items.items():
        together.setdefault(key if item.start is None else item.piece, []).append(key)
    return ((keys, span) for keys in together.values() for span in items[keys[0]].spans())


def gathered(items: Mapping[str, Any]) -> dict[str, Any]:
    """Each item as a tensor, and any other value as it is."""
    tensors = {key: item for key, item in items.items() if isinstance(item, Item)}
    result = {key: torch.empty(item.shape, dtype=item.dtype, device="cpu") for key, item in tensors.items()}
    compute(tensors, lambda key, span, part: copy(result[key].view(-1)[span], part))
    return {**items, **result}
