"""Tensors that are not leaves but may be views of one, such as a `weight.T` that a layer keeps as an attribute."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._base import memory, torch_private
from .._tree import leaves


class Aliases(TorchFunctionMode):
    """Knows a model's leaves, each with its copy. While it is entered, deepcopy keeps a view of a leaf a view."""

    def __init__(self, pairs: Iterable[tuple[Any, Any]]) -> None:
        super().__init__()
        self._by_storage: dict[int, list[tuple[Tensor, Tensor]]] = {}
        self._moves: dict[torch.device, torch.device] = {}
        for leaf, new in pairs:
            if leaves.is_inspectable(leaf) and isinstance(new, Tensor):
                self._by_storage.setdefault(torch_private.storage_id(leaf), []).append((leaf, new))
                if not leaf.is_cpu:
                    self._moves[leaf.device] = new.device

    def is_alias(self, value: Any) -> bool:
        """Whether this is a tensor in the memory of one of the leaves."""
        return leaves.is_inspectable(value) and torch_private.storage_id(value) in self._by_storage

    def same_view(self, alias: Tensor) -> Tensor | None:
        """The view of a leaf's copy that `alias` is of the leaf. None if there is none."""
        for leaf, new in self._by_storage.get(torch_private.storage_id(alias), ()):
            start = alias.storage_offset() - leaf.storage_offset()
            is_inside = 0 <= start <= memory.extent(leaf) - memory.extent(alias)
            is_laid_out_alike = (leaf.shape, leaf.stride()) == (new.shape, new.stride())
            if is_inside and is_laid_out_alike and alias.dtype == leaf.dtype:
                return new.detach().as_strided(alias.shape, alias.stride(), new.storage_offset() + start)
        return None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") != "__deepcopy__":
            return func(*args, **(kwargs or {}))
        # Tensors are detached because deepcopy refuses computed ones, like the weight that weight_norm leaves.
        tensor, memo = args
        if not leaves.is_inspectable(tensor):
            return func(tensor if tensor.is_leaf else tensor.detach(), memo)
        view = self.same_view(tensor)
        if view is not None:
            return view
        return tensor.detach().to(self._moves.get(tensor.device, tensor.device), copy=True)
