"""An average for Lightning's `Trainer`, from `lightning.pytorch` or `pytorch_lightning`."""

import contextlib
import importlib
import importlib.util
import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from . import EMAPytree, integration
from .integration import path_of_key, warn

__all__ = ["EMACallback", "averaged_weights"]

# Each package's Trainer accepts only subclasses of its own Callback.
_BASES: Any = [
    importlib.import_module(package).Callback
    for package in ("lightning.pytorch", "pytorch_lightning")
    if importlib.util.find_spec(package.partition(".")[0])
]
if not _BASES:
    integration.require("lightning", "lightning")


class EMACallback(integration.Callback, *_BASES):  # type: ignore[misc]
    """Averages the LightningModule while it trains, and validates, tests and predicts with the average.

    Args:
        submodule: The dotted name of the one submodule to average. Paths in `rules` are relative to it.
        validate_original_weights: Evaluate the raw weights instead.
        options: Those of `EMAPytree`. The average itself is `self.ema`, once a run has started.
    """

    def __init__(self, *, submodule: str = "", validate_original_weights: bool = False, **options: Any) -> None:
        super().__init__(**options)
        if not isinstance(submodule, str):
            raise TypeError(f"submodule must be a name such as 'net', but is a {type(submodule).__name__}.")
        self.submodule = submodule
        self.validate_original_weights = validate_original_weights
        self._loaded: dict[str, Any] | None = None
        self._restored = self._prepared = self._updated = False
        self._evaluation = contextlib.ExitStack()

    @property
    def state_key(self) -> str:
        return f"emapytree[{self.submodule}]" if self.submodule else "emapytree"

    def setup(self, trainer: Any, module: nn.Module, stage: str) -> None:
        self._restored = self._prepared = False

    def _prepare(self, trainer: Any, module: nn.Module) -> None:
        """Once per run, and late: by now the model is built, restored and on its device."""
        if self._prepared:
            return
        tree = module.get_submodule(self.submodule)
        if trainer.ckpt_path and not self._restored:
            warn("the checkpoint has no average in it, so the average starts from the loaded weights.")
            self.ema = self._loaded = None
        if self.ema is None or self.ema.pytree is not tree:
            wanted = trainer.state.fn == "fit" or trainer.ckpt_path or self._loaded
            self.ema = EMAPytree(tree, **self.options) if wanted else None
        if self.ema is not None and self._loaded:
            self.ema.load_state_dict(self._loaded["ema"])
        self._loaded, self._prepared = None, True

    def on_fit_start(self, trainer: Any, module: nn.Module) -> None:
        """Warn now of settings that would lose the average, while the run is still cheap to restart."""
        savers = trainer.checkpoint_callbacks
        if any(getattr(saver, "save_weights_only", False) for saver in savers):
            warn(
                "a ModelCheckpoint has save_weights_only=True, so its files will hold the raw weights and no average. "
                "Set it to False, and export with averaged_weights()."
            )
        if not savers and hasattr(trainer.strategy.launcher, "_start_method"):
            warn(
                "this strategy trains in worker processes, and the average ends with them unless it is saved. "
                "Add a ModelCheckpoint, or use strategy='ddp'."
            )

    def on_train_start(self, trainer: Any, module: nn.Module) -> None:
        self._prepare(trainer, module)
        self.watch(trainer.optimizers)

    def on_train_batch_start(self, *args: Any, **kwargs: Any) -> None:
        self._updated = False
        self.forget_steps()

    def on_train_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self._updated = self._updated or self.update_if_stepped()

    def on_train_end(self, trainer: Any, module: nn.Module) -> None:
        self.unwatch()

    def on_validation_start(self, trainer: Any, module: nn.Module) -> None:
        self._prepare(trainer, module)
        if not self.validate_original_weights:
            # A checkpoint may be written meanwhile, by paths that call no callback, such as save_weights_only.
            self._evaluation.enter_context(self.evaluating(saved_raw=module))

    def on_validation_end(self, trainer: Any, module: nn.Module) -> None:
        self._evaluation.close()

    on_test_start = on_predict_start = on_validation_start
    on_test_end = on_predict_end = on_validation_end

    def on_exception(self, trainer: Any, module: nn.Module, exception: BaseException) -> None:
        self._evaluation.close()
        self.unwatch()

    def state_dict(self) -> dict[str, Any]:
        if self._loaded or self.ema is None:
            return self._loaded or {}
        self.on_train_batch_end()  # An earlier callback, or an exception, may save before our turn.
        return {
            "ema": self.ema.state_dict(),
            "keys": integration.state_keys(self.ema),
            "averaging": self.ema.is_averaging,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded, self._restored, self._prepared = state_dict, True, False


def averaged_weights(
    checkpoint: str | os.PathLike[str] | Mapping[str, Any], *, weights_only: bool = True
) -> dict[str, Tensor]:
    """A Lightning checkpoint's `state_dict` with the average in place of the raw weights.

    Where several callbacks each tracked a submodule, all their averages are put in.
    """
    if not isinstance(checkpoint, Mapping):
        checkpoint = dict(torch.load(checkpoint, map_location="cpu", weights_only=weights_only))
    states = {
        key.removeprefix("emapytree").strip("[]"): state
        for key, state in checkpoint.get("callbacks", {}).items()
        if str(key).partition("[")[0] == "emapytree"
    }
    if not states:
        raise ValueError(
            "The checkpoint has no average in it. It must be written with emapytree's EMACallback in the "
            "Trainer, and without save_weights_only."
        )
    weights = dict(checkpoint["state_dict"])
    own_keys = {path_of_key(key): key for key in weights}
    replaced: set[str] = set()
    for submodule, state in states.items():
        integration.stored_weights(state["ema"])  # Refuses a newer format.
        if not state["averaging"]:
            warn("the checkpoint was written before the warm-up ended, so these are the raw weights.")
            continue
        for path, stored in state["keys"].items():
            key = own_keys.get(path_of_key(f"{submodule}.{path}" if submodule else path))
            if key is None or key in replaced:
                cause = "is not in its state_dict" if key is None else "has two averages"
                raise ValueError(
                    f"{path!r} of the checkpoint {cause}. Restore it in a Trainer, and use the callback's "
                    f"ema.weights()."
                )
            weights[key] = state["ema"][stored].to(weights[key].dtype, copy=True)
            replaced.add(key)
    return weights
