"""The vocabulary of this folder: a `Pair` to update, a `Step` that writes, and a `Kernel` that gives steps."""

import math
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import islice
from typing import Any, NamedTuple, Protocol, TypeVar

from torch import Tensor

from .._base import memory

_T = TypeVar("_T")

# One write to the averages. A step that an interrupt cuts short is made again, and a lerp must not be. So a lerp's step
# is, wherever it can be, a single call into C, such as a `partial` of a torch operation: no interrupt falls inside one.
Step = Callable[[], object]

# Calls its argument, from C. `operator.call` is the quicker of the two, but needs Python 3.11.
_CALL = getattr(operator, "call", operator.methodcaller("__call__"))

NO_SOURCE: Any = None  # Stands in a pair that is kept without its source.


class Pair(NamedTuple):
    """The averages of one leaf, and the live values that they move toward."""

    targets: Sequence[Tensor]  # The averages. The nth moves by the nth rate of an update.
    source: Tensor  # The live values, which are only read.
    averaged: bool  # False for a leaf that every update copies, such as a counter.
    noise_position: int = 0  # Where the first element stands in the stream of rounding noise. See rounding.py.
    mirror: Tensor | None = None  # A cast copy of the first target. See mirrors.py.
    place: int = 0  # The pair's index among those of its pass, which sets it.

    def with_source(self, source: Tensor) -> "Pair":
        return Pair(self.targets, source, self.averaged, self.noise_position, self.mirror, self.place)


class Kernel(Protocol):
    """The arithmetic for some pairs. It is built from them and a `Flag`.

    Every kernel computes `a += rate * (b - a)`, where `a` is an element of an average and `b` is that of its source.
    A kernel *skips* if it has a flag, and None in its place otherwise. That decides what it does with other values:

    - Skipping, `a` stays if `b` is not finite, and the flag is raised unless the two are equal. Otherwise an `a` that
      is not finite becomes `b`. A pair that is not averaged leaves out only a NaN.
    - Without skipping, an infinite `a` becomes `b`, where the formula would take inf - inf.
    """

    name: str  # Empty if it only copies.
    places: list[int]  # Of its pairs.
    # A fused kernel works on raw pointers, and so needs no inference mode. Its steps also take in the edits of each
    # pair's mirror and write the mirror again, as mirrors.py lays down. It gets only those that pass `has_flat_mirror`.
    is_fused: bool

    def steps(self, rates: Sequence[float], seed: int, exposed: bool) -> Iterable[Step]:
        """The writes of one update. Each must be made before the next is asked for, in inference mode if need be.

        Only the steps themselves write an average, and asking again gives as many. So an update that was
        interrupted can be finished by skipping the steps that were made, as `run_remaining` does.

        The arguments are those of `Pass.run`.
        """

    def rebind(self, sources: list[Tensor]) -> bool:
        """Read from these tensors, one for each pair and laid out as its source was, and hold no older one.

        After an empty list, the kernel is not run until it has others. The pass keeps the current sources alive.

        Returns:
            False if the kernel cannot read them, in which case the pass drops it.
        """


def run_remaining(steps: Iterable[Step], done: list[object]) -> None:
    """Make the steps that `done` has no entry for, and add an entry for each."""
    remaining = islice(steps, len(done), None) if done else steps
    # A `for` loop could be interrupted between a step and its entry. `extend` and `map` do both in C, where Python
    # raises no interrupt.
    done.extend(map(_CALL, remaining))


def pick(items: list[_T], indices: Sequence[int]) -> list[_T]:
    return [items[index] for index in indices]


def kind_of(pair: Pair) -> Hashable:
    """Equal for pairs that one operation can take together.

    On a device, torch takes a whole list one tensor at a time if any of them is not dense. So those stand apart.
    """
    target, source = pair.targets[0], pair.source
    is_apart = target.device == source.device and not memory.dense_alike([*pair.targets, source])
    return target.device, source.device, target.dtype, source.dtype, pair.averaged, is_apart


def columns_of(rows: Iterable[Sequence[Tensor]]) -> list[list[Tensor]]:
    """From each pair's targets to the lists that a foreach operation takes: all first targets, all second ones..."""
    return [list(column) for column in zip(*rows)]


# What the fused kernels need of a pair.


def is_flat(pair: Pair) -> bool:
    """Whether a kernel can treat each tensor of the pair as an aligned array, element for element."""
    tensors = [*pair.targets, pair.source]
    if not memory.dense_alike(tensors):
        return False
    if pair.source.is_neg():  # torch negates such a tensor as it reads it, so its memory has the wrong sign.
        return False
    if pair.source.data_ptr() == 0:  # Autograd gives some gradients as zeros that have no memory.
        return False
    return all(tensor.data_ptr() % tensor.element_size() == 0 for tensor in tensors)


def has_flat_mirror(pair: Pair) -> bool:
    """Whether the pair has a mirror that a fused kernel can treat as a second array like the source."""
    if pair.mirror is None or pair.mirror.dtype != pair.source.dtype:
        return False
    return pair.mirror.device == pair.source.device and is_flat(pair.with_source(pair.mirror))


def addresses_of(pair: Pair) -> list[int]:
    """Where the source, the mirror and each target start. A missing mirror has the address 0."""
    mirror = 0 if pair.mirror is None else pair.mirror.data_ptr()
    targets = [target.data_ptr() for target in pair.targets]
    return [pair.source.data_ptr(), mirror, *targets]


def flat_addresses(sources: Sequence[Tensor]) -> list[int] | None:
    """Where new sources of one dtype start, or None if a fused kernel cannot read one of them.

    They are known to have the strides of flat ones, so this repeats only the other tests of `is_flat`.
    """
    addresses = [source.data_ptr() for source in sources]
    element_size = sources[0].element_size()
    all_aligned = math.gcd(*addresses) % element_size == 0
    any_negated = any(map(Tensor.is_neg, sources))
    if not all_aligned or any_negated or 0 in addresses:
        return None
    return addresses
