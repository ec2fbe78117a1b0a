"""The view inside torch.compile: the graph reads the view's leaves, which each update keeps current."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from .._base import graphs, torch_private


def averaged_tree(average: Any) -> Any:
    """What is read here becomes a guard of the graph, so that is not used with another view."""
    if torch.compiler.is_dynamo_compiling():  # Not so after a graph break, if torch runs this frame as it is.
        average._before_tracing()
        if average._view is not None and not average._view.has_immutables:
            return average._view.tree
    reason = "The averaged tree has immutable leaves, which are made anew at each read. Use tensors."
    return graphs.call_outside_graph(reason, average._averaged_tree)


def preparation(held: "weakref.ref[Any]") -> Callable[[], bool]:
    """What builds the view while a graph is traced. It is a closure, since the graph would be tied to any argument."""

    @torch_private.called_while_tracing
    def prepare() -> bool:
        average: Any = held()
        average._averaged_tree()
        return True

    return prepare
