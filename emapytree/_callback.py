"""What the Lightning and Hugging Face callbacks share."""

import inspect
from collections.abc import Iterable
from typing import Any

from ._ema import EMAPytree
from ._errors import warn
from ._hooks import StepHook


class Callback:
    """Makes one update for each training step in which an optimizer really stepped."""

    def __init__(self, **options: Any) -> None:
        inspect.signature(EMAPytree).bind(None, **options)  # A misspelt option fails now, not in the run.
        self.options = options
        self.ema: EMAPytree | None = None
        self._hooks: list[StepHook] = []
        self._stepped = False

    def _watch(self, optimizers: Iterable[Any]) -> None:
        self._unwatch()
        self._hooks = [StepHook(optimizer, lambda: setattr(self, "_stepped", True)) for optimizer in optimizers]

    def _unwatch(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _update_if_stepped(self) -> None:
        stepped, self._stepped = self._stepped, False
        if stepped and self.ema is not None:
            self.ema.update()

    def _to_evaluate(self) -> EMAPytree | None:
        """The average to evaluate with. Until the warm-up ends, the live weights stand for it."""
        if self.ema is None:
            warn("there is no average yet, from training or from a checkpoint, so the raw weights are evaluated.")
        return self.ema if self.ema is not None and self.ema._is_averaging() else None
