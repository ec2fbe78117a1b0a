"""Recorded graphs, CUDA's and torch.compile's. They replay operations, and none of the Python around them."""

from collections.abc import Callable
from typing import Any

import torch

from . import torch_private

# A build of torch has one kind of accelerator. Intel's records graphs as CUDA does, in the releases that have them.
_HAS_XPU_GRAPHS = bool(getattr(torch.version, "xpu", None)) and hasattr(torch.xpu, "graph")
_BACKEND: Any = torch.xpu if _HAS_XPU_GRAPHS else torch.cuda

UPDATE_IN_GRAPH = (
    "ema.update() counts its steps in Python, so it cannot be part of a graph. Call it after the compiled step, or "
    "keep the average inside the step with emapytree.functional."
)


def is_capturing() -> bool:
    """Whether the current stream is being recorded into a device graph. Asking does not start the device."""
    return _BACKEND.is_initialized() and _BACKEND.is_current_stream_capturing()  # type: ignore[no-any-return]


def capture_error(action: str) -> RuntimeError:
    """The refusal of an action, such as "update", during a capture."""
    return RuntimeError(
        f"Cannot {action} while a CUDA graph is being captured: the average counts its steps in Python, so every "
        f"replay would repeat this one step and its decay. Leave the average out of the capture, unattached, and "
        f"call ema.update() after graph.replay()."
    )


def refuse_first_view() -> None:
    """Refuse to build a view during a capture.

    The casts that fill it would be recorded and not run, and the next update would take its unset memory for edits.
    """
    if is_capturing():
        raise RuntimeError(
            "Cannot build the averaged model while a CUDA graph is being captured: its weights would have no values "
            "until a replay. Call ema(x) once before the capture."
        )


def call_outside_graph(reason: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """From code that torch.compile is tracing, end the graph and call a function for real.

    With `fullgraph=True` the compilation fails instead, and its error gives the `reason`.
    """
    torch_private.graph_break(reason)
    return torch.compiler.disable(function)(*args, **kwargs)
