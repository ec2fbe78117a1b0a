"""The callback, and its hold on the Trainer."""

import functools
import math
import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

from transformers import Trainer, TrainerCallback

from .. import EMAPytree, integration
from ..integration import warn
from . import _checkpoint, _comparing


class EMACallback(integration.Callback, TrainerCallback):
    """Averages the model while it trains. The average is what is evaluated and saved, and what the model ends with.

    Pass it in the Trainer's `callbacks`. The average is `callback.ema` once training has started. Each checkpoint
    also has the raw weights, so `resume_from_checkpoint` is exact, and `paused()` gives them after the run. The
    arguments that are not listed are those of `EMAPytree`.

    Examples:
        >>> EMACallback().file
        'ema.safetensors'

    Args:
        name: Keeps this average's file and metrics apart from those of others.
        save_average: Whether the model holds the average when it is saved, and after the run. By default it does if the
            average is what is evaluated. With False, the model and its files stay raw.
        validate_original_weights: Let the ordinary metrics be those of the raw weights.
        compare: Each `evaluate()` also gives `eval_raw_loss` and the like for the raw weights, and `eval_<name>_loss`
            for this average if it is not the one that is evaluated. A run that would end with the average ends with
            the raw weights if they are better by `metric_for_best_model`, or else by the loss.
        update_every: As for `EMAPytree`, or `"epoch"` for one update at the end of each epoch.
        update_after_step: As for `EMAPytree`, or a share of the run between 0 and 1.
        trainable_only: As for `EMAPytree`. By default it is true for a PEFT model.
    """

    def _start_in_process(self) -> None:
        super()._start_in_process()
        self._first_steps: tuple[int, int] | None = None  # The Trainer's step and the average's, when this run began.

    @property
    def file(self) -> str:
        """The average's file in a checkpoint folder."""
        return _checkpoint.file_name(self)

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        _connect(_calling_trainer()[0])

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer, resumed = _calling_trainer()
        if _connect(trainer):  # The callback was added after the Trainer was built.
            _start_run(trainer)
        self._check_that_average_is_saved(trainer)
        self.ema = ema = EMAPytree(kwargs["model"], **self.options_for_run(kwargs["model"]))
        if resumed:
            _checkpoint.load_average(self, Path(resumed))
        self._first_steps = state.global_step, int(ema.step)
        self.forget_steps()
        self.watch([kwargs["optimizer"]])
        steps_per_epoch = _steps_per_epoch(args, kwargs["train_dataloader"])
        self.begin_run(state.max_steps, state.global_step, steps_per_epoch)
        if resumed and steps_per_epoch is None and self.options.get("update_every") == "epoch":
            # A checkpoint of an epoch's last step was written before the data ran out, so its update is still due.
            self._stepped = args.save_strategy == "steps"

    def _check_that_average_is_saved(self, trainer: Any) -> None:
        if not _checkpoint.lacks_whole_model(trainer):
            return
        problem = (
            "ZeRO-3 is configured so that save_model() and checkpoints have only the optimizer's raw weights. Set "
            "stage3_gather_16bit_weights_on_model_save to true, or pass save_average=False and ship "
            "callback.ema.weights(gather=True)."
        )
        if self.save_average:
            raise ValueError(problem)
        if self.save_average is None and not self.validate_original_weights:
            warn(problem)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # Not in on_epoch_end, which comes after this step's evaluation and checkpoint.
        self.update_if_stepped(ends_epoch=float(state.epoch or 0).is_integer())

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Only here is it known that data without a length has run out."""
        self.update_if_stepped(ends_epoch=not control.should_training_stop)

    def _end(self, state: Any) -> None:
        self.end_run()
        if self.ema is None or self._first_steps is None or self.options.get("update_every") == "epoch":
            return
        if state.global_step > self._first_steps[0] and int(self.ema.step) == self._first_steps[1]:
            warn(
                "the optimizer never stepped in this run, so nothing was averaged. If it updates the weights without "
                "step(), as LOMO does, call callback.ema.update() from a callback's on_step_end."
            )


def _calling_trainer() -> tuple[Any, str | None]:
    """The Trainer on the call stack, and the folder that its `train()` resumes from. A callback is handed neither."""
    trainer = None
    resumes = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        is_method = frame.f_code.co_varnames[:1] == ("self",)
        caller = frame.f_locals.get("self") if is_method else None
        if isinstance(caller, Trainer) and trainer in (None, caller):
            trainer = caller
            if "resume_from_checkpoint" in frame.f_locals:
                resumes.append(frame.f_locals["resume_from_checkpoint"])
        frame = frame.f_back
    if trainer is None:
        raise RuntimeError("EMACallback must be called by a transformers.Trainer. Elsewhere, use ema.attach.")
    # The innermost call has the folder. An outer one may only have True, for the latest checkpoint.
    return trainer, next(iter(resumes), None)


def _listed(trainer: Any) -> list[EMACallback]:
    return [callback for callback in trainer.callback_handler.callbacks if isinstance(callback, EMACallback)]


def _callbacks(trainer: Any) -> list[EMACallback]:
    """Our callbacks that follow this Trainer's model, each with its update made.

    An earlier callback may evaluate or save before ours hear of the step that has just ended, as on SIGTERM.
    """
    modules = set(trainer.model.modules())
    ours = [each for each in _listed(trainer) if each.ema is None or not modules.isdisjoint(each.ema.pytree.modules())]
    for callback in ours:
        callback.on_step_end(trainer.args, trainer.state, trainer.control)
    return ours


def _steps_per_epoch(args: Any, loader: Any) -> int | None:
    try:
        return math.ceil(len(loader) / int(args.gradient_accumulation_steps))
    except TypeError:  # The data has no length.
        return None


def _connect(trainer: Any) -> bool:
    """Check the callbacks, and put the wrappers below on this Trainer. False if it had them already."""
    files = [callback.file.casefold() for callback in _listed(trainer)]
    if len(set(files)) < len(files):
        raise ValueError(f"Two callbacks would write {max(files, key=files.count)}. Give each its own name=.")
    integration.leaders(_listed(trainer))  # This refuses two that both save their average.
    if vars(trainer).get("_emapytree_connected"):
        return False
    vars(trainer)["_emapytree_connected"] = True
    for owner, wrappers in ((trainer, _OF_TRAINER), (trainer.callback_handler, _OF_HANDLER)):
        for name, wrapper in wrappers.items():
            original = getattr(owner, name)
            setattr(owner, name, functools.wraps(original)(functools.partial(wrapper, trainer, original)))
    return True


def _start_run(trainer: Any) -> None:
    """Every call of train() is a run of its own, and so is each attempt of auto_find_batch_size."""
    callbacks = _listed(trainer)
    for callback in callbacks:
        callback.discard()
    _, resumed = _calling_trainer()
    if resumed and callbacks:
        _checkpoint.check_names(callbacks, Path(resumed))
        _checkpoint.load_raw(trainer, Path(resumed))


# What follows stands in for methods of the Trainer, once for all our callbacks. Each is given the Trainer, its own
# method, and the arguments, and says why no event would serve.
Method = Callable[..., Any]


def _evaluate(trainer: Any, method: Method, /, *args: Any, **kwargs: Any) -> Any:
    """No event comes between the last callback's `on_step_end`, which may write the weights, and an evaluation."""
    return _comparing.evaluate(trainer, _callbacks(trainer), method, args, kwargs)


def _predict(trainer: Any, method: Method, /, *args: Any, **kwargs: Any) -> Any:
    """No event comes before a prediction."""
    with integration.scoring(_callbacks(trainer)):
        return method(*args, **kwargs)


def _save_model(trainer: Any, method: Method, /, *args: Any, **kwargs: Any) -> Any:
    """The model is raw when a callback calls this between two steps, or the user after Ctrl-C."""
    with _checkpoint.saving(trainer, _callbacks(trainer)):
        return method(*args, **kwargs)


def _save_checkpoint(trainer: Any, method: Method, /, *args: Any, **kwargs: Any) -> Any:
    """`on_save` comes only after the model is written and older checkpoints are deleted."""
    with _checkpoint.writing(trainer, _callbacks(trainer), trainer._get_output_dir(getattr(trainer, "_trial", None))):
        return method(*args, **kwargs)


def _save_for_ray(trainer: Any, method: Method, /, checkpoint_dir: str) -> Any:
    """A search with Ray Tune writes its checkpoints with no event at all."""
    with _checkpoint.writing(trainer, _callbacks(trainer), checkpoint_dir):
        return method(checkpoint_dir)


def _save_optimizer(trainer: Any, method: Method, /, *args: Any, **kwargs: Any) -> Any:
    """In this part of a checkpoint, FSDP and DeepSpeed write the weights from which they resume."""
    with integration.saving(_callbacks(trainer), raw=_checkpoint.has_engine(trainer)):
        return method(*args, **kwargs)


def _train(trainer: Any, method: Method, /, *args: Any, **kwargs: Any) -> Any:
    """No event follows an exception or Ctrl-C."""
    for callback in _listed(trainer):
        callback._first_steps = None
    try:
        return method(*args, **kwargs)
    except BaseException:
        integration.abort([callback for callback in _listed(trainer) if callback._first_steps is not None])
        raise


def _on_train_begin(trainer: Any, method: Method, /, *args: Any, **kwargs: Any) -> Any:
    """After a resume, the callbacks that are listed before ours must find the raw weights too."""
    _start_run(trainer)
    return method(*args, **kwargs)


def _on_save(trainer: Any, method: Method, /, *args: Any, **kwargs: Any) -> Any:
    """Callbacks write their own copies of the model here, wherever they are listed."""
    callbacks = _callbacks(trainer)
    with _checkpoint.saving(trainer, callbacks):
        control = method(*args, **kwargs)
        if integration.was_written(callbacks):
            raise RuntimeError(
                "A callback has changed the weights in on_save, where the model holds the average, so training would "
                "lose the change. Make it inside `with callback.paused():`, or in on_step_end."
            )
    return control


def _on_train_end(trainer: Any, method: Method, /, *args: Any, **kwargs: Any) -> Any:
    """The loggers that upload the model, such as W&B's, hear of the end before our callbacks do."""
    callbacks = _callbacks(trainer)
    step = trainer.state.global_step
    for callback in callbacks:
        callback._end(trainer.state)
    best = trainer.state.best_model_checkpoint
    if callbacks and trainer.args.load_best_model_at_end and best:
        _checkpoint.load_raw(trainer, Path(best))
        for callback in callbacks:
            _checkpoint.load_average(callback, Path(best))
        number = Path(best).name.rpartition("-")[2]
        step = int(number) if number.isdecimal() else -1
    _comparing.keep_better(trainer, callbacks, step)
    integration.finish(callbacks)
    return method(*args, **kwargs)


_OF_TRAINER: dict[str, Method] = {
    "train": _train,
    "evaluate": _evaluate,
    "predict": _predict,
    "save_model": _save_model,
    "_save_checkpoint": _save_checkpoint,
    "_tune_save_checkpoint": _save_for_ray,
    "_save_optimizer_and_scheduler": _save_optimizer,
}
_OF_HANDLER: dict[str, Method] = {"on_train_begin": _on_train_begin, "on_save": _on_save, "on_train_end": _on_train_end}
