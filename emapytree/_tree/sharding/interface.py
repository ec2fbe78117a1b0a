"""What the core asks of a way of sharding."""

import abc
from collections.abc import Hashable
from typing import Any, Protocol

import torch
from torch import Tensor, nn

Group = tuple[Any, torch.device]  # A process group, with the device for its collectives.


class Layout(Protocol):
    """How one full tensor is spread over the ranks, and which part this rank has."""

    @property
    def shape(self) -> torch.Size:
        """The shape of the full tensor."""

    @property
    def part(self) -> str:
        """What a state dict's key must add to say which shard this is. Empty if `wrap` gives a tensor that does."""

    def wrap(self, shard: Tensor) -> Tensor:
        """The shard as a tensor for which `layout_of` gives this layout."""

    def gather(self, shard: Tensor) -> Tensor:
        """The full tensor, on the shard's device. A collective."""

    def cut(self, whole: Tensor) -> Tensor:
        """This rank's shard of a full tensor that every rank holds."""

    def groups(self) -> list[Group]:
        """The groups over which the tensor is spread or replicated."""


class ShardedModule(abc.ABC):
    """A module whose parameters an engine has sharded, with the way to this rank's part of them.

    It keeps nothing but the module. Only `drop_gathered` and `before_update` may change that.
    """

    engine: str  # Its name, for messages.

    def __init__(self, module: nn.Module) -> None:
        self.module: Any = module

    @abc.abstractmethod
    def shards(self, what: str) -> dict[int, Tensor | None]:
        """By the id of each tensor that the model shows now, the leaf that has this rank's values.

        None in place of a leaf hides that tensor from the walk. A version or mode of the engine that is not known here
        is a TypeError, in which the module is called `what`.
        """

    @abc.abstractmethod
    def drop_gathered(self) -> None:
        """Free gathered copies, so that the next forward pass reads the shards."""

    def before_update(self) -> None:  # noqa: B027
        """Called before the shards are read. It must not communicate."""

    def fingerprint(self) -> Hashable:
        """Changes when the leaves from `shards` are out of date in a way that they do not show themselves."""
        return None
