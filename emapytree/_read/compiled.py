"""The view inside torch.compile: the graph reads the view's leaves, which each update keeps current."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from .._base import graphs, torch_private
from .._base.errors import warn
from .view_base import NoView


def averaged_tree(engine: Any) -> Any:
    """What is read here becomes a guard, so the graph is not used with another kind of view or runner."""
    if torch.compiler.is_dynamo_compiling():  # Not so after a graph break, if torch runs this frame as it is.
        engine.before_tracing()
        is_kept_current = type(engine.view) is not NoView and not engine.view.has_snapshots
        if is_kept_current and not engine.runner.overlaps:
            return engine.view.tree
    reason = "The averaged tree has immutable leaves, which are made anew at each read. Use tensors."
    return graphs.call_outside_graph(reason, engine.averaged_tree)


def preparation(held: "weakref.ref[Any]") -> Callable[[], bool]:
    """A closure, since torch.compile would tie its graph to any object that it was given as an argument."""

    @torch_private.called_while_tracing
    def prepare() -> bool:
        engine: Any = held()
        if engine.runner.overlaps:
            warn("a compiled ema(x) cannot wait for an update in the background, so overlap is switched off.")
            engine.set_overlap(False)
        engine.averaged_tree()
        engine.view.prepare_for_graph()
        return True

    return prepare
