"""What differs in older versions of Lightning: which are refused, and what the callback must make up for."""

import importlib
import importlib.machinery
import importlib.util
import re
import sys
from typing import Any

_OLDEST = (1, 9)
_OLDEST_THAT_COMPARES = (2, 2)  # compare=True uses private members of the evaluation loop.
_RESTORES_CALLBACKS_TO_EVALUATE = (2, 5)
_COPIES_FOR_BACKGROUND = (2, 5, 4)


def callback_classes() -> list[type]:
    """The `Callback` of each installed package. A project's own module called `lightning` is not imported."""
    packages = []
    spec = importlib.util.find_spec("lightning")
    if spec and importlib.machinery.PathFinder.find_spec("pytorch", list(spec.submodule_search_locations or ())):
        packages.append("lightning.pytorch")
    if importlib.util.find_spec("pytorch_lightning"):
        packages.append("pytorch_lightning")
    return [importlib.import_module(package).Callback for package in packages]


def check(trainer: Any, compare: bool) -> None:
    """Refuse a version on which the callback, or its `compare=True`, cannot be relied on."""
    package = _package(trainer)
    found = f"This Trainer is of {package.__name__} {package.__version__}"
    if _version(trainer) < _OLDEST:
        raise RuntimeError(f"{found}, but EMACallback needs 1.9 or later. Upgrade it, or use ema.attach(optimizer).")
    if compare and _version(trainer) < _OLDEST_THAT_COMPARES:
        raise RuntimeError(f"{found}, but compare=True needs 2.2 or later. Upgrade it, or leave compare out.")


def restores_callbacks(trainer: Any) -> bool:
    """Up to 2.4, Lightning restores callbacks only for a fit."""
    return trainer.state.fn == "fit" or _version(trainer) >= _RESTORES_CALLBACKS_TO_EVALUATE


def may_write_later(trainer: Any) -> bool:
    """Whether the checkpoint's tensors may be read after `save_checkpoint` has returned, as a plugin's thread does."""
    plugin = type(trainer.strategy.checkpoint_io).__name__
    copies = plugin == "AsyncCheckpointIO" and _version(trainer) >= _COPIES_FOR_BACKGROUND
    return plugin != "TorchCheckpointIO" and not copies


def _package(trainer: Any) -> Any:
    """`lightning` or `pytorch_lightning`. Both may be installed, in different versions, and Trainer be subclassed."""
    names = [kind.__module__.partition(".")[0] for kind in type(trainer).__mro__]
    return sys.modules["pytorch_lightning" if "pytorch_lightning" in names else "lightning"]


def _version(trainer: Any) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", _package(trainer).__version__)[:3]))
