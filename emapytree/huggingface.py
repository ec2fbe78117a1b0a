"""An average for `transformers.Trainer`."""

import contextlib
import functools
import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

from . import EMAPytree, integration
from .integration import warn

integration.require("transformers", "huggingface")
from transformers import Trainer, TrainerCallback  # noqa: E402

__all__ = ["EMACallback"]

FILE = "ema.safetensors"


class EMACallback(integration.Callback, TrainerCallback):
    """Averages the model while it trains, evaluates with the average, and keeps it in each checkpoint.

    The options are `EMAPytree`'s. The average itself is `self.ema`, once training has started.
    """

    _trainer: Any = None

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._connect()

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        resumed = self._connect()
        # Every call of train() is a run of its own, from step 0 or from a checkpoint.
        self.ema = EMAPytree(kwargs["model"], **self.options)
        if resumed:
            self._restore(self.ema, Path(resumed))
        self.watch([kwargs["optimizer"]])

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.update_if_stepped()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.unwatch()
        if self.ema is not None and args.load_best_model_at_end and state.best_model_checkpoint:
            self._restore(self.ema, Path(state.best_model_checkpoint))

    def _connect(self) -> str | None:
        """Hook into the Trainer that is calling, and return the checkpoint that it resumes from.

        A callback is handed neither of them, and has no event before an evaluation or within a save.
        """
        frame: FrameType | None = sys._getframe()
        trainer = resumed = None
        while frame is not None:
            caller = frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None
            if isinstance(caller, Trainer) and trainer in (None, caller):
                trainer = caller
                resumed = resumed or frame.f_locals.get("resume_from_checkpoint")
            frame = frame.f_back
        if trainer is None:
            raise RuntimeError("EMACallback must be called by a transformers.Trainer. Elsewhere, use ema.attach.")
        if trainer is not self._trainer:
            self._trainer = trainer
            for method in ("evaluate", "predict"):
                setattr(trainer, method, self._with_average(trainer, getattr(trainer, method)))
            vars(trainer)["save_model"] = self._saving_too(trainer, trainer.save_model)
        return resumed

    def _serves(self, trainer: Any) -> bool:
        return trainer is self._trainer and self in trainer.callback_handler.callbacks

    def _with_average(self, trainer: Any, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def evaluate(*args: Any, **kwargs: Any) -> Any:
            with self.evaluating() if self._serves(trainer) else contextlib.nullcontext():
                return method(*args, **kwargs)

        return evaluate

    def _saving_too(self, trainer: Any, method: Callable[..., None]) -> Callable[..., None]:
        # Not on_save, which comes after older checkpoints are deleted: a kill in between would lose the average.
        @functools.wraps(method)
        def save_model(output_dir: str | None = None, _internal_call: bool = False) -> None:
            method(output_dir, _internal_call=_internal_call)
            is_checkpoint = _internal_call and Path(output_dir or "").name.startswith("checkpoint-")
            takes_part = trainer.args.should_save or trainer.is_fsdp_enabled  # Shards are gathered by all ranks.
            if output_dir and is_checkpoint and takes_part and self.ema is not None and self._serves(trainer):
                self.ema.save(Path(output_dir) / FILE)

        return save_model

    @staticmethod
    def _restore(ema: EMAPytree, folder: Path) -> None:
        if not (folder / FILE).exists():
            warn(f"{folder} has no {FILE}, so the average starts from the loaded weights.")
            ema.restart()
            return
        ema.load(folder / FILE)
