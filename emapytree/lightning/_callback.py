"""The callback, and its hold on the Trainer."""

import contextlib
import copy
import functools
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from .. import EMAPytree, integration
from ..checkpoints._lightning import MARK, key_of_state, saved_states
from ..integration import warn
from ..schedules import Schedule
from . import _comparing, _restoring, _versions

# Each package's Trainer accepts only subclasses of its own Callback.
_BASES: Any = _versions.callback_classes()
if not _BASES:
    integration.require("lightning", "lightning")


class EMACallback(integration.Callback, *_BASES):  # type: ignore[misc]
    """Averages the LightningModule while it trains. The average is what is evaluated and saved, and what it ends with.

    Pass it in the Trainer's `callbacks`. The average is `callback.ema` once a run has started. Each full checkpoint
    also has the raw weights, so a resume is exact, and `paused()` gives them after the fit. The arguments that are not
    listed are those of `EMAPytree`.

    Examples:
        >>> EMACallback().state_key
        'emapytree'

    Args:
        submodule: The dotted name of the one submodule to average. Paths in `rules` are relative to it, and only the
            steps of its own optimizers count.
        name: Keeps this average's state apart from those of others.
        save_average: Whether a checkpoint's `state_dict`, and the module after the fit, hold the average. By default
            they do if the average is what is evaluated. With False, they stay raw.
        validate_original_weights: Let the ordinary metrics be those of the raw weights.
        compare: Each validation and test also logs `raw/<metric>` for the raw weights, and `<name>/<metric>` for this
            average if it does not stand for the model. A fit that would end with the average ends with the raw weights
            if they are better by the metric that `ModelCheckpoint` or `EarlyStopping` monitors.
        update_every: As for `EMAPytree`, or "epoch" for one update at the end of each epoch.
        update_after_step: As for `EMAPytree`, or a share of the run between 0 and 1.
        trainable_only: As for `EMAPytree`. By default it is true for a module that has a PEFT model.
    """

    @integration.explains_decay
    def __init__(
        self,
        *,
        submodule: str = "",
        name: str | None = None,
        save_average: bool | None = None,
        validate_original_weights: bool = False,
        compare: bool = False,
        schedule: Literal["auto"] | Schedule | float | Callable[[int], float] | None = None,
        beta: float | None = None,
        update_after_step: int | float | None = None,
        update_every: int | Literal["epoch"] | None = None,
        inv_gamma: float | None = None,
        power: float | None = None,
        min_value: float | None = None,
        dtype: str | torch.dtype | None = None,
        device: str | int | torch.device | None = None,
        rules: Mapping[str, str] | None = None,
        trainable_only: bool | None = None,
        on_nonfinite: str = "skip",
        on_change: str = "raise",
        overlap: bool = False,
        ema_pytree: Any = None,
        coerce_dtype: bool = False,
        allow_different_devices: bool = True,
    ) -> None:
        # Spelt out, because LightningCLI accepts only what a signature names.
        super().__init__(**{k: v for k, v in locals().items() if k not in ("self", "submodule", "__class__")})
        if not isinstance(submodule, str):
            raise TypeError(f"submodule must be a name such as 'net', but is a {type(submodule).__name__}.")
        self.submodule = submodule
        self._loaded: dict[str, Any] | None = None  # A checkpoint's state, until there is an average to load it into.
        self._warm_up: int | None = None  # The average's `update_after_step`, while it goes by a checkpoint's.

    def _start_in_process(self) -> None:
        super()._start_in_process()
        self._is_fitting = False
        self._has_ended = True  # False from the start of a fit, or a restore, until the model has its final weights.
        self._validated_at: int | None = None  # The trainer's step at this fit's last validation.
        self._ends_epoch = False  # Whether the present batch is the last of its epoch.
        self._prepared = False  # Whether `_prepare` has run since the run began or a checkpoint was loaded.
        self._updated = False  # Whether the present batch's update has been made.
        self._evaluation = contextlib.ExitStack()  # The swap that lasts from an evaluation's start to its end.

    @property
    def state_key(self) -> str:
        """The key of this callback's state in a checkpoint."""
        return key_of_state(self.submodule, self.name)

    # Starting.

    def setup(self, trainer: Any, module: nn.Module, stage: str) -> None:
        """Lightning calls this before each run. It checks the settings and hooks into the Trainer."""
        _versions.check(trainer, self.compare)
        if sum(other.state_key == self.state_key for other in _callbacks(trainer)) > 1:
            raise ValueError(f"Two callbacks would save their state as {self.state_key!r}. Give each its own name=.")
        integration.leaders(_callbacks(trainer))  # This refuses two that both save their average.
        if self.save_average and _uses_deepspeed(trainer):
            raise ValueError(
                "save_average=True cannot work with DeepSpeedStrategy, whose checkpoints have no state_dict. Leave "
                "it out. The module still ends with the average."
            )
        _wrap(trainer, trainer, "save_checkpoint", _save_checkpoint)
        _wrap(trainer, trainer._checkpoint_connector, "restore_model", _restore_model)
        _wrap(trainer, trainer.fit_loop, "on_run_end", _end_training)
        if self.compare:
            _comparing.connect(trainer, _comparisons)
        self._take_over(vars(trainer).setdefault("_emapytree_callbacks", {}), stage)
        self._prepared = False
        if stage != "fit":
            return
        if trainer.global_step or trainer.ckpt_path:
            self.continue_run()  # This is before a strategy takes its own copy of the weights.
        else:
            self.discard()
        self._is_fitting, self._has_ended, self._validated_at = True, False, None

    def _take_over(self, served: dict[str, "EMACallback"], stage: str) -> None:
        """A module's `configure_callbacks` makes a new callback for each run, which replaces the one that trained."""
        earlier = served.get(self.state_key, self)
        served[self.state_key] = self
        is_fresh = self.ema is None and not self._loaded
        may_continue = stage != "fit" or repr(earlier.options) == repr(self.options)
        if is_fresh and may_continue:
            self.take_over(earlier)
            self._warm_up = earlier._warm_up

    def overlaps(self, other: Any) -> bool:
        """Whether one of the two submodules is the other or lies inside it."""
        if not self.submodule or not other.submodule:
            return True
        return all(a == b for a, b in zip(self.submodule.split("."), other.submodule.split(".")))

    def _tree(self, trainer: Any, module: nn.Module, submodule: str) -> nn.Module:
        """The module to average. Under FSDPStrategy that is the outermost wrapper, which has some of the shards."""
        if submodule:
            return module.get_submodule(submodule)
        followed = None if self.ema is None else self.ema.pytree
        for root in (followed, trainer.strategy.model):
            if _is_a(root, "FullyShardedDataParallel") and getattr(root, "module", None) is module:
                return root  # type: ignore[return-value]
        return module

    def _prepare(self, trainer: Any, module: nn.Module) -> None:
        """Build the average, and load a checkpoint's state into it.

        It runs once for each run or restore, and late, when the model is built, restored, sharded and on its device.
        """
        if self._prepared:
            return
        tree = self._tree(trainer, module, self.submodule)
        trains = trainer.state.fn == "fit"
        if self.ema is None or self.ema.pytree is not tree:
            self.discard()  # Or two stores would be alive at once.
            self._warm_up = None
            if trains or self._loaded:
                self.ema = EMAPytree(tree, **self.options_for_run(tree))
        if self.ema is not None:
            if self._warm_up is not None and (self._loaded or trains):
                self.ema.update_after_step = self._warm_up
                self._warm_up = None
            if self._loaded:
                self._restore(self.ema, self._loaded, self._file_of_experts(trainer, trainer.ckpt_path), trains)
        self._loaded = None
        self._prepared = True

    def _restore(self, ema: EMAPytree, state: Mapping[str, Any], own_file: Path | None, trains: bool) -> None:
        if "ema" not in state:  # It was made from a checkpoint of Lightning's WeightAveraging.
            ema.load_weights(state["weights"], step=state["step"])
        elif own_file is not None and own_file.exists():
            self.restore(own_file)
        else:
            self.restore(state["ema"])
        # An evaluation scores what the checkpoint's own run did, whatever warm-up this callback was given.
        was_averaging = state.get("averaging", True)
        if not trains and was_averaging != ema.is_averaging:
            self._warm_up = ema.update_after_step
            ema.update_after_step = 0 if was_averaging else int(ema.step) + 1
        self.is_outscored = state.get("outscored", False)

    def on_fit_start(self, trainer: Any, module: nn.Module) -> None:
        """Warn now of settings that would lose weights, while the run is still cheap to restart."""
        savers = [saver for saver in trainer.checkpoint_callbacks if not getattr(saver, "save_weights_only", False)]
        if not savers and hasattr(trainer.strategy.launcher, "_start_method") and self.save_average is False:
            warn(
                "this strategy trains in worker processes, and with save_average=False the average ends with them "
                "unless it is saved. Add a ModelCheckpoint, or use strategy='ddp'."
            )

    # Training.

    def on_train_start(self, trainer: Any, module: nn.Module) -> None:
        self.on_before_optimizer_step(trainer, module)
        self.forget_steps()
        # The trainer counts the steps of each optimizer, and we count batches. Most runs step all of them each time.
        optimizers = max(1, len(trainer.optimizers))
        steps = _known(trainer.estimated_stepping_batches)
        if optimizers > 1 and trainer.max_steps != -1:
            if 0 < self.options.get("update_after_step", 0) < 1:
                raise ValueError(
                    f"max_steps counts the steps of each of the {optimizers} optimizers, so the number of updates is "
                    f"not known. Limit the run by max_epochs alone, or give update_after_step as a number of batches."
                )
            steps = min(steps or trainer.max_steps, trainer.max_steps // optimizers)
        steps_per_epoch = _known(trainer.num_training_batches / trainer.accumulate_grad_batches)
        done = trainer.global_step if optimizers == 1 else trainer.fit_loop.epoch_loop.batch_progress.total.processed
        self.begin_run(steps, done, steps_per_epoch)

    def on_before_optimizer_step(self, trainer: Any, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        self._prepare(trainer, module)
        self.watch(trainer.optimizers)  # They may be replaced at any time.

    def on_train_batch_start(self, trainer: Any, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        self.on_before_optimizer_step(trainer, module)
        self._updated = False
        self._ends_epoch = trainer.is_last_batch
        if self.options.get("update_every") != "epoch":
            self.forget_steps()

    def on_train_batch_end(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        # An epoch's update is made here too, since on_train_epoch_end comes after its validation and checkpoint.
        self._ends_epoch = trainer.is_last_batch
        self._catch_up()

    def _catch_up(self) -> None:
        """Make this batch's update, if that is due and has not been made."""
        self._updated = self._updated or self.update_if_stepped(ends_epoch=self._ends_epoch)

    def teardown(self, trainer: Any, module: nn.Module, stage: str) -> None:
        """A fit that had nothing left to do, or only served a Tuner, has not come to the end of its loop."""
        if not self._has_ended and (self.ema is not None or self._loaded):
            _finish(trainer)
        self._is_fitting, self._has_ended = False, True

    def on_validation_start(self, trainer: Any, module: nn.Module) -> None:
        callbacks = _prepared_callbacks(trainer)
        if self is not integration.leaders(callbacks)[0]:  # One acts for all.
            return
        with contextlib.ExitStack() as stack:
            stack.enter_context(integration.scoring(callbacks, is_trial=trainer.sanity_checking))
            if any(callback.is_in_model() for callback in callbacks):
                stack.enter_context(_comparing.keeping_buffer_sync(trainer))
            self._evaluation = stack.pop_all()

    def on_validation_end(self, trainer: Any, module: nn.Module) -> None:
        self._evaluation.close()
        if not trainer.sanity_checking:
            self._validated_at = trainer.global_step

    on_test_start = on_predict_start = on_validation_start
    on_test_end = on_predict_end = on_validation_end

    def on_predict_epoch_end(self, *args: Any, **kwargs: Any) -> None:
        """Version 1.9 passes one more argument, which the inherited hook refuses if the other package is newer."""

    def on_exception(self, trainer: Any, module: nn.Module, exception: BaseException) -> None:
        callbacks = _callbacks(trainer)
        for callback in callbacks:
            callback._evaluation.close()
        if not self._is_fitting:
            return
        for callback in callbacks:
            callback._is_fitting, callback._has_ended = False, True
        integration.abort(callbacks)
        if isinstance(exception, KeyboardInterrupt):
            for callback in callbacks:
                callback._catch_up()
                callback.end_run()

    # Checkpoints.

    def state_dict(self) -> dict[str, Any]:
        """What Lightning keeps in a checkpoint. docs/formats.md lists the keys."""
        if self._loaded or self.ema is None:
            return dict(self._loaded or {})
        if not self.follows_model():
            return {}
        self._catch_up()  # An earlier callback, or an exception, may save before our turn.
        return {
            "ema": integration.state_of(self.ema),
            "keys": integration.state_keys(self.ema),
            "averaging": self.ema.is_averaging,
            "outscored": self.is_outscored,
        }

    def on_save_checkpoint(self, trainer: Any, module: nn.Module, checkpoint: dict[str, Any]) -> None:
        state = checkpoint.get("callbacks", {}).get(self.state_key, {})
        if "ema" not in state:
            return
        # Only the first rank's callback states are written, except by DeepSpeed, which gives each rank its own back.
        if not _uses_deepspeed(trainer):
            state["ema"] = integration.gathered(state["ema"], keep=_may_write(trainer))
        callbacks = _callbacks(trainer)
        holders = [each for each in callbacks if self.overlaps(each) and each.is_in_model()]
        # A swap of the user's hides the average that the run has left in the model.
        swapped = [each for each in holders if each.ema is not None and integration.is_swapped(each.ema)]
        state["leads"] = self in (swapped or holders or integration.leaders(callbacks))
        if raw := integration.displaced_weights(self, callbacks, keep=_may_write(trainer)):
            state["raw"] = raw

    def _file_of_experts(self, trainer: Any, checkpoint: Any) -> Path | None:
        """Where a checkpoint's folder has this rank's average, if the ranks hold different experts.

        DeepSpeed then gives every rank the callback's state of the first.
        """
        if self.ema is None or not checkpoint or not _uses_deepspeed(trainer):
            return None
        stem = "ema" + (f".{self.submodule}" if self.submodule else "") + (f"-{self.name}" if self.name else "")
        common = Path(checkpoint) / f"{stem}.safetensors"
        own = integration.own_file(self.ema, common)
        return None if own == common else own

    def _save_experts(self, trainer: Any, checkpoint: Any) -> None:
        if self.ema is not None and (file := self._file_of_experts(trainer, checkpoint)):
            folder = trainer.strategy.broadcast(file.parent)  # Its name may hold a metric that differs by rank.
            self.ema.save(folder / file.name, write=True)
            trainer.strategy.barrier()

    def _await_state(self, is_saved: bool) -> None:
        """The model has just been loaded. The average of its earlier weights serves only to load the new one into."""
        ema = self.ema
        self.discard()
        self.ema = ema if is_saved else None
        self._loaded, self._prepared, self._has_ended = None, False, False

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Keep a checkpoint's state until the model is ready, when it is loaded into the average."""
        self._loaded = {key: value for key, value in state_dict.items() if key != "raw"}
        self._prepared = False
        self.forget_steps()


def _callbacks(trainer: Any) -> list[EMACallback]:
    return [callback for callback in trainer.callbacks if isinstance(callback, EMACallback)]


def _prepared_callbacks(trainer: Any) -> list[EMACallback]:
    """Our callbacks, with their averages. A checkpoint that is loaded to be evaluated ends as its own run would."""
    callbacks = _callbacks(trainer)
    if trainer.state.fn != "fit" and not all(callback._has_ended for callback in callbacks):
        _finish(trainer)
    for callback in callbacks:
        callback._prepare(trainer, trainer.lightning_module)
    return callbacks


def _finish(trainer: Any) -> None:
    callbacks = _callbacks(trainer)
    for callback in callbacks:
        callback._prepare(trainer, trainer.lightning_module)
        callback._has_ended = True
    integration.finish(callbacks)


def _comparisons(trainer: Any, generators: list[torch.Generator]) -> _comparing.Contexts:
    return integration.comparisons(_prepared_callbacks(trainer), generators=generators)


def _known(count: float) -> int | None:
    """Lightning gives -1 or infinity for a length that it does not know."""
    return math.ceil(count) if 0 < count < math.inf else None


def _is_a(value: Any, kind: str) -> bool:
    """By name, since there are two packages, and torch's FSDP is slow to import."""
    return any(base.__name__ == kind for base in type(value).__mro__)


def _uses_deepspeed(trainer: Any) -> bool:
    return _is_a(trainer.strategy, "DeepSpeedStrategy")


def _may_write(trainer: Any) -> bool:
    """Under the sharding strategies, the other ranks need not hold a whole model."""
    shards = _is_a(trainer.strategy, "FSDPStrategy") or _is_a(trainer.strategy, "ModelParallelStrategy")
    return bool(trainer.is_global_zero) or not shards


def _is_tuners(path: Any) -> bool:
    """Whether this is the temporary checkpoint of a search for the learning rate or the batch size."""
    return os.path.basename(str(path)).startswith((".lr_find_", ".scale_batch_size_"))


# What follows stands in for methods of the Trainer and its parts, once for all our callbacks. Each is given the
# Trainer, its own method, and the arguments, and says why no hook would serve.


def _wrap(trainer: Any, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    method = getattr(owner, name)
    if getattr(method, "func", None) is not wrapper:
        setattr(owner, name, functools.partial(wrapper, trainer, method))


def _end_training(trainer: Any, run_hooks: Callable[[], Any]) -> Any:
    """Every `on_train_end` is to find the final weights, also in the callbacks that are listed before ours."""
    callbacks = _callbacks(trainer)
    for callback in callbacks:
        callback.end_run()
    if any(callback.compare for callback in callbacks):
        _comparing.keep_better(trainer, callbacks, is_scored=callbacks[0]._validated_at == trainer.global_step)
    _finish(trainer)
    return run_hooks()


def _restore_model(trainer: Any, restore_model: Callable[[], None]) -> None:
    """No callback is called before the module's `on_load_checkpoint`, nor at all for a weights-only checkpoint."""
    checkpoint, module = trainer._checkpoint_connector._loaded_checkpoint, trainer.lightning_module
    callbacks = _callbacks(trainer)
    if not checkpoint or not callbacks:
        return restore_model()
    trains = trainer.state.fn == "fit"
    _restoring.check_names([callback.state_key for callback in callbacks], checkpoint, trains)
    before = _restoring.marks_before_hook(module, checkpoint)
    restore_model()
    _restoring.follow_hook(module, checkpoint, before)

    states = {key_of_state(submodule, name): (submodule, state) for submodule, name, state in saved_states(checkpoint)}
    # An evaluation that has none of these averages takes the checkpoint's model as it is.
    needs_raw = trains or any(callback.state_key in states for callback in callbacks)
    for submodule, saved in states.values():
        raw = saved.pop("raw", None)  # Lightning would copy it with the rest of the state.
        if raw and needs_raw:
            integration.load_live(callbacks[0]._tree(trainer, module, submodule), raw)
    is_lightnings = not states and {"current_model_state", "averaging_state", "state_dict"} <= checkpoint.keys()
    if is_lightnings:
        module.load_state_dict(checkpoint["current_model_state"], strict=getattr(module, "strict_loading", True))

    for callback in callbacks:
        state = checkpoint.get("callbacks", {}).get(callback.state_key)
        if is_lightnings:
            state = _restoring.state_of_weight_averaging(callback.submodule, checkpoint)
        callback._await_state(bool(state))
        if state and (is_lightnings or not _versions.restores_callbacks(trainer)):
            callback.load_state_dict(state)
        elif not state and trains and not _is_tuners(trainer.ckpt_path):
            warn("the checkpoint has no average in it, so the average starts from the loaded weights.")


def _save_checkpoint(
    trainer: Any, save: Callable[..., None], filepath: Any, weights_only: bool | None = None, *args: Any, **kwargs: Any
) -> None:
    """No callback is called before the `state_dict` is taken, nor at all for a weights-only checkpoint."""
    callbacks = _callbacks(trainer)
    for callback in callbacks:
        if callback._loaded and not _is_tuners(filepath):
            callback._prepare(trainer, trainer.lightning_module)
        callback._catch_up()
    strategy = trainer.strategy
    # DeepSpeed's checkpoint is the engine's own, from which it resumes.
    with integration.saving(callbacks, raw=_uses_deepspeed(trainer)):
        steps = [int(each.ema.step) for each in callbacks if each.ema is not None and each.is_in_model()]
        mark = {MARK: steps[0]} if weights_only and steps else {}  # By this, `extract` knows it to hold the average.
        write = functools.partial(_write, trainer, strategy.save_checkpoint, mark)
        with integration.replaced(strategy, save_checkpoint=write):
            save(filepath, weights_only, *args, **kwargs)
    if not weights_only:
        for callback in callbacks:
            callback._save_experts(trainer, filepath)


def _write(
    trainer: Any,
    write: Callable[..., None],
    mark: dict[str, int],
    checkpoint: dict[str, Any],
    *args: Any,
    **kwargs: Any,
) -> None:
    checkpoint.update(mark)
    if _versions.may_write_later(trainer):  # By then the model is raw again, and the average has moved on.
        checkpoint["state_dict"] = _cloned(checkpoint.get("state_dict", {}))
        for _, _, state in saved_states(checkpoint):
            state["ema"] = _cloned(state["ema"])
    write(checkpoint, *args, **kwargs)


def _cloned(state: dict[str, Any]) -> dict[str, Any]:
    result = copy.copy(state)  # This keeps the modules' versions that torch notes on it.
    result.update({key: value.clone() for key, value in state.items() if isinstance(value, Tensor)})
    return result
