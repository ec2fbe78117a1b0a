"""What differs in older versions of Lightning: which are refused, and what the callback makes up for."""

import copy
import functools
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

_OLDEST = (1, 9)
_OLDEST_THAT_COMPARES = (2, 2)  # compare=True uses private members of the evaluation loop.
_RESTORES_CALLBACKS_TO_EVALUATE = (2, 5)


def check(trainer: Any, compare: bool) -> None:
    """Refuse a version on which the callback, or its `compare=True`, cannot be relied on."""
    package = _package(trainer)
    found = f"This Trainer is of {package.__name__} {package.__version__}"
    if _version(trainer) < _OLDEST:
        raise RuntimeError(f"{found}, but EMACallback needs 1.9 or later. Upgrade it, or use ema.attach(optimizer).")
    if compare and _version(trainer) < _OLDEST_THAT_COMPARES:
        raise RuntimeError(f"{found}, but compare=True needs 2.2 or later. Upgrade it, or leave compare out.")


def restore_for_evaluations(trainer: Any, callbacks: Callable[[Any], Sequence[Any]]) -> None:
    """Up to 2.4, Lightning restores callbacks only for a fit. Have it restore these for an evaluation too."""
    if _version(trainer) >= _RESTORES_CALLBACKS_TO_EVALUATE:
        return
    connector = trainer._checkpoint_connector
    if getattr(connector.restore_model, "func", None) is not _restore_model:
        connector.restore_model = functools.partial(_restore_model, trainer, connector.restore_model, callbacks)


def _restore_model(trainer: Any, restore_model: Callable[[], None], callbacks: Callable[[Any], Sequence[Any]]) -> None:
    """Restore the model and then the callbacks, as later versions do. The user's other callbacks are left alone."""
    restore_model()
    checkpoint = trainer._checkpoint_connector._loaded_checkpoint
    if trainer.state.fn == "fit" or "callbacks" not in checkpoint:
        return
    for callback in callbacks(trainer):
        callback.on_load_checkpoint(trainer, trainer.lightning_module, checkpoint)
        if state := checkpoint["callbacks"].get(callback.state_key):
            callback.load_state_dict(copy.deepcopy(state))


def _package(trainer: Any) -> Any:
    """`lightning` or `pytorch_lightning`. Both may be installed, in different versions, and Trainer be subclassed."""
    names = [kind.__module__.partition(".")[0] for kind in type(trainer).__mro__]
    return sys.modules["pytorch_lightning" if "pytorch_lightning" in names else "lightning"]


def _version(trainer: Any) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", _package(trainer).__version__)[:2]))
