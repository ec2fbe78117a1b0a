"""The unit of work that every kernel takes."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from math import gcd
from typing import NamedTuple, Protocol, TypeVar

from torch import Tensor

from .._base import memory

# One write to the averages. Where it is a single call into C, no interrupt can fall inside it.
Step = Callable[[], object]
_CALL = getattr(operator, "call", operator.methodcaller("__call__"))  # The quicker one needs Python 3.11.
_T = TypeVar("_T")


class Pair(NamedTuple):
    """The averages of one leaf, and the live values that they move toward."""

    targets: Sequence[Tensor]  # The averages. The nth moves by the nth rate of an update.
    source: Tensor
    averaged: bool  # Else it is copied.
    trained: bool = False
    position: int = 0  # Where the first element stands in the stream of rounding noise.
    mirror: Tensor | None = None  # A cast copy of the first target on its device: see mirrors.py.


class Kernel(Protocol):
    """Built from averaged pairs that agree in devices and dtypes.

    Every kernel computes `a += rate * (b - clamp(a))`, where `clamp` limits to the finite range. For
    finite values that is a lerp. An infinite `a` stays so, where a lerp would take inf - inf.

    A kernel may also have `suspects()`, which lists its pairs whose source is not finite, and `run(rates, seed, done)`,
    a quicker `make(steps(rates, seed), done)` that needs no inference mode.
    """

    name: str
    # Whether its steps take the edits of each pair's mirror and write it again, as mirrors.py lays down. If so, it
    # is given only mirrors that pass `has_flat_mirror`, and some of its pairs may have none.
    keeps_mirrors: bool

    def rebind(self, sources: Sequence[Tensor] | None) -> bool:
        """Read from these tensors, one for each pair and laid out as its source was, and hold no older one.

        False if it cannot, as when `addresses` refuses them: the kernel is then dropped. After None, it is not
        run until it has others. The pass keeps the current sources alive.
        """

    def steps(self, rates: Sequence[float], seed: int) -> Iterable[Step]:
        """The writes of one update, each to be made before the next is asked for.

        Only the steps themselves write an average, and asking again gives as many, so that an update which
        was interrupted can be finished by skipping those that were made.
        """


def make(steps: Iterable[Step], done: list[object]) -> None:
    """Make the steps that `done` has no entry for, and add one for each."""
    # All in C, so that no interrupt falls between a step and its entry.
    done.extend(map(_CALL, islice(steps, len(done), None) if done else steps))


def is_flat(pair: Pair) -> bool:
    """Whether a kernel can treat each tensor of the pair as an aligned array, element for element."""
    tensors = [*pair.targets, pair.source]
    return (
        memory.dense_alike(tensors)
        and not pair.source.is_neg()
        and pair.source.data_ptr() != 0  # Autograd gives some gradients as zeros that have no memory.
        and not any(tensor.data_ptr() % tensor.element_size() for tensor in tensors)
    )


def has_flat_mirror(pair: Pair) -> bool:
    """Whether the pair has a mirror that a fused kernel can treat as a second array like the source."""
    mirror = pair.mirror
    return mirror is not None and mirror.dtype == pair.source.dtype and is_flat(pair._replace(source=mirror))


def table_row(pair: Pair) -> tuple[int, ...]:
    """For a fused kernel: size, noise position, a flag of its own, and where source, mirror (or 0) and targets are."""
    mirror = 0 if pair.mirror is None else pair.mirror.data_ptr()
    return pair.source.numel(), pair.position, 0, pair.source.data_ptr(), mirror, *(t.data_ptr() for t in pair.targets)


def addresses(sources: Sequence[Tensor]) -> list[int] | None:
    """Where tensors of one dtype start, or None if one is misaligned, negated or without memory: strides hide that."""
    found = list(map(Tensor.data_ptr, sources))
    size = sources[0].element_size()
    return found if gcd(size, *found) == size and all(found) and not any(map(Tensor.is_neg, sources)) else None


def pick(items: list[_T], places: Sequence[int]) -> list[_T]:
    """The items at these places, which are distinct and in order."""
    return items if len(places) == len(items) else [items[place] for place in places]


def batches(pairs: Iterable[Pair], limit: int) -> Iterator[list[Pair]]:
    """Lists of at most `limit` elements in all, with large pairs cut up, each piece in memory order."""
    batch: list[Pair] = []
    room = limit
    for pair in pairs:
        position = pair.position
        for *targets, source in memory.pieces([*pair.targets, pair.source], limit):
            count = source.numel()
            if count > room:
                yield batch
                batch, room = [], limit
            batch.append(Pair(targets, source, pair.averaged, pair.trained, position))
            room -= count
            position += count
    if batch:
        yield batch
