"""An average for `transformers.Trainer`."""

import contextlib
import functools
import inspect
import math
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

from . import EMAPytree, integration
from .integration import warn

integration.require("transformers", "huggingface")
from transformers import Trainer, TrainerCallback  # noqa: E402

__all__ = ["EMACallback"]

FILE = "ema.safetensors"
_AVERAGED = "model_is_averaged"  # An empty file, in a checkpoint whose model is the average.
# The metrics that say nothing of the weights: by their names, and by their endings.
_COUNTERS = ("epoch", "step", "num_input_tokens_seen", "total_flos")
_TIMINGS = ("_runtime", "_per_second", "_preparation_time")


class EMACallback(integration.Callback, TrainerCallback):
    """Averages the model while it trains, evaluates with the average, and keeps it in each checkpoint.

    Pass it in the Trainer's `callbacks`. The average is `callback.ema` once training has started, and is restored by
    `resume_from_checkpoint` and `load_best_model_at_end`. The arguments that are not listed are those of `EMAPytree`.

    Examples:
        >>> callback = EMACallback(schedule="auto", compare=True, save_average=True)
        >>> callback.file
        'ema.safetensors'

    Args:
        name: Keeps this average's file and metrics apart from those of others.
        save_average: Whether `save_model()` and `push_to_hub()` write the average. Unless it is given they write the
            raw weights, with a warning if the average was the one evaluated.
        validate_original_weights: Let the ordinary metrics be those of the raw weights.
        compare: Each `evaluate()` also gives `eval_raw_loss` and the like for the raw weights, and `eval_<name>_loss`
            for this average if it is not the one that is evaluated.
        update_every: As for `EMAPytree`, or `"epoch"` for one update at the end of each epoch.
        update_after_step: As for `EMAPytree`, or a share of the run between 0 and 1.
    """

    _first_steps = (0, 0)  # The Trainer's step and the average's, when this run began.

    @property
    def file(self) -> str:
        """The average's file in a checkpoint folder."""
        return f"ema-{self.name}.safetensors" if self.name else FILE

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._connect()

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer, resumed = self._connect()
        if self.save_average:
            _check_that_weights_are_saved(trainer)
            if args.push_to_hub and args.hub_strategy in ("checkpoint", "all_checkpoints") and not args.save_only_model:
                warn(
                    "with this hub_strategy, the model that is pushed during training has the raw weights. Call "
                    "trainer.push_to_hub() at the end to replace it with the average, or use 'every_save'."
                )
        # Every call of train() is a run of its own, and so is each attempt of auto_find_batch_size.
        self.ema = None  # Or two stores would be alive at once.
        self.ema = ema = EMAPytree(kwargs["model"], **self.options_for_run())
        self._was_evaluated = False
        if resumed:
            self._restore(ema, Path(resumed))
            if (Path(resumed) / _AVERAGED).exists():
                warn(
                    f"{resumed} was written with save_only_model and save_average, so training goes on from the "
                    f"average. For a run that can be resumed, turn save_only_model off."
                )
        self._first_steps = state.global_step, int(ema.step)
        self.forget_steps()
        self.watch([kwargs["optimizer"]])
        steps_per_epoch = _steps_per_epoch(args, kwargs["train_dataloader"])
        self.begin_run(state.max_steps, state.global_step, steps_per_epoch)
        if resumed and steps_per_epoch is None and self.options.get("update_every") == "epoch":
            # A checkpoint of an epoch's last step was written before the data ran out, so its update is still due.
            self._stepped = args.save_strategy == "steps"

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # Not in on_epoch_end, which comes after this step's evaluation and checkpoint.
        self.update_if_stepped(ends_epoch=float(state.epoch or 0).is_integer())

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Only here is it known that data without a length has run out."""
        self.update_if_stepped(ends_epoch=not control.should_training_stop)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.end_run()
        has_trained = state.global_step > self._first_steps[0]
        counts_steps = self.options.get("update_every") != "epoch"
        if self.ema is not None and has_trained and counts_steps and self.ema.step == self._first_steps[1]:
            warn(
                "the optimizer never stepped in this run, so nothing was averaged. If it updates the weights without "
                "step(), as LOMO does, call callback.ema.update() from a callback's on_step_end."
            )
        if self.ema is not None and args.load_best_model_at_end and state.best_model_checkpoint:
            self._restore(self.ema, Path(state.best_model_checkpoint))
            # The best score may be from before a resume, or from the warm-up.
            self._was_evaluated = self.ema.is_averaging and self._is_evaluated(self._connect()[0])
            self.unwatch()

    def _connect(self) -> tuple[Any, str | None]:
        """Hook into the Trainer that is calling, and return it with the checkpoint that it resumes from.

        A callback is handed neither of them, and has no event before an evaluation or within a save.
        """
        trainer, resumed = _calling_trainer()
        if sum(other.file.casefold() == self.file.casefold() for other in _callbacks(trainer)) > 1:
            raise ValueError(f"Two callbacks would write {self.file}. Give each its own name=.")
        self._is_evaluated(trainer)  # This refuses two that both save their average.
        if not vars(trainer).get("_emapytree_connected"):
            vars(trainer)["_emapytree_connected"] = True
            for method, wrapper in _WRAPPERS.items():
                original = getattr(trainer, method)
                setattr(trainer, method, functools.wraps(original)(functools.partial(wrapper, trainer, original)))
        return trainer, resumed

    def _is_evaluated(self, trainer: Any) -> bool:
        return self.leads(_callbacks(trainer) or [self]) and not self.validate_original_weights

    def _has_other_model(self, trainer: Any, action: str) -> bool:
        """Whether the average is of another model than this Trainer's, which is then said."""
        if self.ema is None or not set(self.ema.pytree.modules()).isdisjoint(trainer.model.modules()):
            return False
        warn(
            f"the callback's average is of another model than trainer.model, which is {action} as it stands. Give "
            f"each Trainer a callback of its own, and call callback.ema.copy_to() before replacing the model."
        )
        return True

    def _shipping(self, trainer: Any) -> contextlib.AbstractContextManager[None]:
        """Inside, the model holds the weights that `save_average` asks for."""
        if self.save_average is None:
            self.warn_if_saved_raw()
        elif not self.save_average:
            return self.paused(overrules=False)
        elif self.ema is None:
            warn("there is no average yet, so the raw weights are saved.")
        elif not self._has_other_model(trainer, "saved"):
            return self.evaluating()
        return contextlib.nullcontext()

    def _restore(self, ema: EMAPytree, folder: Path) -> None:
        file = integration.own_file(ema, folder / self.file)
        if not file.exists():
            warn(f"{folder} has no {file.name}, so the average starts from the loaded weights.")
            ema.restart()
            return
        self.restore(file)


def _calling_trainer() -> tuple[Any, str | None]:
    """The Trainer on the call stack, and the folder that its `train()` resumes from."""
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


def _callbacks(trainer: Any) -> list[EMACallback]:
    """Our callbacks on this Trainer, each with its update made.

    On SIGTERM the Trainer writes a checkpoint before the callbacks hear of the step that has just ended.
    """
    ours = [c for c in trainer.callback_handler.callbacks if isinstance(c, EMACallback)]
    for callback in ours:
        callback.on_step_end(trainer.args, trainer.state, trainer.control)
    return ours


def _steps_per_epoch(args: Any, loader: Any) -> int | None:
    try:
        return math.ceil(len(loader) / int(args.gradient_accumulation_steps))
    except TypeError:  # The data has no length.
        return None


def _check_that_weights_are_saved(trainer: Any) -> None:
    engine = trainer.deepspeed if trainer.is_deepspeed_enabled else None
    if engine is None or engine.zero_optimization_stage() != 3 or hasattr(trainer.model, "peft_config"):
        return
    if not engine.zero_gather_16bit_weights_on_model_save():
        raise ValueError(
            "Under this ZeRO-3 configuration save_model() writes the optimizer's raw weights, so save_average=True "
            "cannot work. Set stage3_gather_16bit_weights_on_model_save to true."
        )


# What follows stands in for methods of the Trainer. Each is given the Trainer, its own method, and the arguments.


@contextlib.contextmanager
def _raw(trainer: Any) -> Iterator[None]:
    """Inside, the model holds its training weights."""
    with contextlib.ExitStack() as stack:
        for callback in _callbacks(trainer):
            stack.enter_context(callback.paused(overrules=False))
        yield


def _predict(trainer: Any, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call the method with the leading average in the model, unless the user has chosen other weights."""
    callbacks = _callbacks(trainer)
    evaluated = next((callback for callback in callbacks if callback._is_evaluated(trainer)), None)
    if evaluated is None or evaluated.is_overruled(callbacks) or evaluated._has_other_model(trainer, "evaluated"):
        return method(*args, **kwargs)
    with evaluated.evaluating():
        return method(*args, **kwargs)


def _evaluate(trainer: Any, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`_predict`, after the further evaluations of `compare=True`, whose metrics join the ordinary ones."""
    callbacks = _callbacks(trainer)
    asking = [callback for callback in callbacks if callback.compare]
    # With several evaluation sets, evaluate() calls itself for each. A hyperparameter search sums all the metrics.
    is_wanted = asking and not vars(trainer).get("_emapytree_comparing") and not trainer.state.is_hyper_param_search
    if not is_wanted or any(callback._has_other_model(trainer, "evaluated") for callback in asking):
        return _predict(trainer, method, *args, **kwargs)

    further = _further_metrics(trainer, method, args, kwargs)
    log = trainer.log
    unlogged = dict(further)

    def log_with_further(logs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        logs.update(unlogged)
        unlogged.clear()
        return log(logs, *args, **kwargs)

    with integration.replaced(trainer, log=log_with_further, _emapytree_comparing=True):
        result = _predict(trainer, method, *args, **kwargs)
    if isinstance(result, dict):
        result.update(further)
    return result


def _further_metrics(trainer: Any, method: Callable[..., Any], args: Any, kwargs: Any) -> dict[str, Any]:
    """Evaluate each set of weights that is to be compared. No callback hears of it, and the history is left alone."""
    callbacks = _callbacks(trainer)
    evaluated = [callback for callback in callbacks if callback._is_evaluated(trainer)]
    prefix = _arguments(method, args, kwargs).get("metric_key_prefix", "eval")
    further: dict[str, Any] = {}
    for name, weights in integration.comparisons(callbacks, evaluated).items():
        history: list[dict[str, Any]] = []  # Some subclasses log metrics that they do not return.
        unheard = integration.replaced(trainer.callback_handler, callbacks=[])
        with weights, unheard, integration.replaced(trainer.state, log_history=history):
            history.append(method(*args, **kwargs) or {})
        for metrics in history:
            further |= _renamed(metrics, prefix, name)
    return further


def _arguments(method: Callable[..., Any], args: Any, kwargs: Any) -> dict[str, Any]:
    """A call's arguments by name. A subclass may have given the method another signature."""
    bound = inspect.signature(method).bind(*args, **kwargs)
    bound.apply_defaults()
    return {**bound.arguments, **kwargs}


def _renamed(metrics: dict[str, Any], prefix: str, name: str) -> dict[str, Any]:
    """An evaluation's scores with `name` after their prefix, as in `eval_raw_loss`."""
    renamed = {}
    for key, value in metrics.items():
        if key.startswith(f"{prefix}_"):
            renamed[f"{prefix}_{name}{key.removeprefix(prefix)}"] = value
        elif key not in _COUNTERS:
            renamed[f"{name}_{key}"] = value
    return {key: value for key, value in renamed.items() if not key.endswith(_TIMINGS)}


def _save_checkpoint(trainer: Any, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _raw(trainer):  # Another callback may ask for one during an evaluation.
        return method(*args, **kwargs)


def _save_model(trainer: Any, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Ship the weights that `save_average` asks for. In a checkpoint, save the raw ones with each average beside."""
    callbacks = _callbacks(trainer)
    leader = next((callback for callback in callbacks if callback.leads(callbacks)), None)
    if leader is None:
        return method(*args, **kwargs)
    given = _arguments(method, args, kwargs)
    folder = args[0] if args else given.get("output_dir")
    is_checkpoint = given.get("_internal_call") and folder and Path(folder).name.startswith("checkpoint-")
    if not is_checkpoint:
        if leader.is_overruled(callbacks):
            return method(*args, **kwargs)
        with leader._shipping(trainer):
            return method(*args, **kwargs)
    with _raw(trainer), contextlib.ExitStack() as stack:
        if trainer.args.save_only_model:  # Without the optimizer's state, it serves to ship the model, not to resume.
            stack.enter_context(leader._shipping(trainer))
        result = method(*args, **kwargs)
        is_averaged = leader.ema is not None and integration.is_swapped(leader.ema)
    _save_averages(trainer, callbacks, Path(str(folder)), is_averaged)
    return result


def _save_averages(trainer: Any, callbacks: list[EMACallback], folder: Path, model_is_averaged: bool) -> None:
    """`on_save` would be too late: older checkpoints are deleted before it, so a kill could lose the average."""
    for callback in callbacks:
        if callback.ema is not None:
            file = integration.own_file(callback.ema, folder / callback.file)
            is_own = file.name != callback.file  # The rank that saves for the Trainer may lack these weights.
            callback.ema.save(file, write=is_own or trainer.args.should_save)
    if trainer.args.should_save:
        (folder / _AVERAGED).unlink(missing_ok=True)  # An earlier run may have written this folder.
        if model_is_averaged:
            (folder / _AVERAGED).touch()


def _push_from_checkpoint(trainer: Any, method: Callable[..., Any], /, folder: str, *args: Any, **kwargs: Any) -> Any:
    """The Trainer copies the model to push out of a checkpoint, where it is raw."""
    callbacks = _callbacks(trainer)
    if trainer.args.hub_strategy != "end":
        for callback in callbacks:
            callback.warn_if_saved_raw()
    if trainer.args.hub_strategy != "every_save" or not any(callback.save_average for callback in callbacks):
        return method(folder, *args, **kwargs)
    averaged = str(Path(folder) / "averaged")
    try:
        trainer.save_model(averaged, _internal_call=True)
        return method(averaged, *args, **kwargs)
    finally:
        if trainer.args.should_save:
            shutil.rmtree(averaged, ignore_errors=True)


# One set for each Trainer, whatever the number of callbacks, so that only one average is ever in the model.
_WRAPPERS = {
    "evaluate": _evaluate,
    "predict": _predict,
    "save_model": _save_model,
    "_save_checkpoint": _save_checkpoint,
    "_push_from_checkpoint": _push_from_checkpoint,
}
