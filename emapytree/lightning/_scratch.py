"""Keeps what a module's hooks remember in one pass of `compare=True` away from the other passes.

Hooks keep lists of outputs, the best score so far, and torchmetrics metrics. In a further pass they work on copies.
"""

import contextlib
import copy
import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from ..integration import replaced

_CONTAINERS = (list, dict, set)


class Scratch:
    """Owns the values that the passes of one prefix have set, such as their best score, for their next pass.

    Containers are not kept, since whatever empties them may not run in these passes.
    """

    def __init__(self) -> None:
        self._kept: dict[str, dict[str, Any]] = {}  # By the name of the module that has them.

    @contextlib.contextmanager
    def in_use(self, root: nn.Module) -> Iterator[None]:
        """Inside, the plain attributes of a LightningModule and of its metrics are this object's."""
        torchmetrics = sys.modules["torchmetrics"]  # Lightning has imported it.
        with contextlib.ExitStack() as stack:
            for name, module in root.named_modules():
                is_metric = isinstance(module, torchmetrics.Metric | torchmetrics.MetricCollection)
                if is_metric or module is root:
                    stack.enter_context(_on_copies(module, self._kept.setdefault(name, {}), is_metric))
            yield


@contextlib.contextmanager
def _on_copies(module: nn.Module, kept: dict[str, Any], is_metric: bool) -> Iterator[None]:
    before = _plain_attributes(module)
    copies = {name: _copied(value, is_metric) for name, value in before.items()}
    with replaced(module, **{**copies, **kept}):
        try:
            yield
        finally:
            for name, value in _plain_attributes(module).items():
                if name not in before:
                    del vars(module)[name]
                # `_computed` is a metric's cache of its last result.
                if name == "_computed" or isinstance(value, _CONTAINERS):
                    continue
                if name not in before or _was_set(value, copies[name], before[name]):
                    kept[name] = value


def _plain_attributes(module: nn.Module) -> dict[str, Any]:
    """Without torch's tables of parameters and hooks, and without what Lightning keeps on a LightningModule."""
    base = next((kind for kind in type(module).__mro__ if kind.__name__ == "LightningModule"), nn.Module)
    frameworks = vars(base())
    return {name: value for name, value in vars(module).items() if name not in frameworks}


def _copied(value: Any, is_metric: bool) -> Any:
    """A copy of what a hook may change in place. A module's larger tensors are data, and are not copied."""
    if isinstance(value, Tensor) and (is_metric or value.numel() == 1):
        return value.clone()
    if not isinstance(value, _CONTAINERS):
        return value
    result = copy.copy(value)
    if isinstance(result, dict):
        result.update({key: copy.copy(item) for key, item in result.items() if isinstance(item, _CONTAINERS)})
    return result


def _was_set(value: Any, given: Any, original: Any) -> bool:
    if value is not given:
        return True
    return isinstance(value, Tensor) and value is not original and not value.equal(original)
