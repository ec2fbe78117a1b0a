"""What an integration with a training framework needs besides `EMAPytree`. docs/integration.md builds one."""

import contextlib
import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from ._base.errors import require, warn
from ._ema import EMAPytree
from ._read import swap
from ._store import checkpoint
from ._tree import leaves
from ._tree.walk import path_of_key
from ._update.hooks import StepHook

__all__ = [
    "Callback",
    "StepHook",
    "check_weights",
    "live_leaves",
    "path_of_key",
    "require",
    "state_keys",
    "stored_weights",
    "warn",
]


class Callback:
    """The part of a framework's callback that is the same everywhere. It owns `ema`, which the subclass builds.

    There is one update for each training step in which a watched optimizer really stepped.
    """

    def __init__(self, **options: Any) -> None:
        inspect.signature(EMAPytree).bind(None, **options)  # A misspelt option fails now, not in the run.
        self.options = options
        self.ema: EMAPytree | None = None
        self._hooks: list[StepHook] = []
        self._stepped = False

    def watch(self, optimizers: Iterable[Any]) -> None:
        """Notice the real steps of these optimizers, and no longer of any others."""
        self.unwatch()
        self._hooks = [StepHook(optimizer, lambda: setattr(self, "_stepped", True)) for optimizer in optimizers]

    def unwatch(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def forget_steps(self) -> None:
        """Do not count the steps since the last update, such as those of a learning-rate search."""
        self._stepped = False

    def update_if_stepped(self) -> bool:
        """Update if an optimizer has stepped since the last call, and say whether one had."""
        stepped, self._stepped = self._stepped, False
        if stepped and self.ema is not None:
            self.ema.update()
        return stepped

    @contextlib.contextmanager
    def evaluating(self, saved_raw: nn.Module | None = None) -> Iterator[None]:
        """Inside, the model holds the average. Until the warm-up has ended, the live weights stand for it.

        The `state_dict()` of the module `saved_raw` goes on giving the training weights meanwhile.
        """
        if self.ema is None:
            warn("there is no average yet, from training or from a checkpoint, so the raw weights are evaluated.")
        with contextlib.ExitStack() as stack:
            if self.ema is not None and self.ema.is_averaging:
                stack.enter_context(self.ema.swapped())
                if saved_raw is not None:
                    show = swap.OPEN[-1].show_training_values
                    stack.enter_context(saved_raw.register_state_dict_post_hook(lambda _, state, *rest: show(state)))
            yield


def live_leaves(ema: EMAPytree) -> dict[str, Any]:
    """The arrays of the live tree by path, in the tree's order. Tensors are the tree's own objects."""
    found = ema._engine.walk(ema.pytree).leaves.items()
    return {p: x if isinstance(x, Tensor) else leaves.as_tensor(p, x) for p, x in found if leaves.is_array(x)}


def check_weights(ema: EMAPytree, weights: Mapping[str, Any]) -> None:
    """Raise what `ema.load_weights` would, and load nothing."""
    with ema._engine.reading() as store:
        checkpoint.check_weights(weights, store)


def state_keys(ema: EMAPytree) -> dict[str, str]:
    """For each stored path, the key of its average in `state_dict()`. Tied paths have the same key."""
    return {path: checkpoint.key(slot.paths[0]) for path, slot in ema._engine.store.by_path.items()}


def stored_weights(state: Mapping[str, Any]) -> dict[str, Tensor]:
    """The averages in a `state_dict()` by path, as they are stored. A tied tensor is under one of its paths."""
    checkpoint.check_version(state)
    return {checkpoint.parse(key)[1]: value for key, value in state.items() if key.startswith("average/")}
