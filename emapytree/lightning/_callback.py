"""The callback, and its hold on the Trainer's `save_checkpoint`."""

import contextlib
import functools
import importlib
import importlib.util
import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from .. import EMAPytree, integration
from ..checkpoints._lightning import MARK, key_of_state, saved_states
from ..integration import path_of_key, warn
from ..schedules import Schedule
from . import _comparing, _versions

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

    Pass it in the Trainer's `callbacks`. The average is `callback.ema` once a run has started, and is kept in each
    full checkpoint. The arguments that are not listed are those of `EMAPytree`.

    Examples:
        >>> callback = EMACallback(schedule="auto", compare=True, save_average=True)
        >>> callback.state_key
        'emapytree'

    Args:
        submodule: The dotted name of the one submodule to average. Paths in `rules` are relative to it.
        name: Keeps this average's state apart from those of others.
        save_average: Whether a checkpoint's `state_dict` holds the average. Unless given it does not, and a
            warning says so if the average was the one evaluated.
        validate_original_weights: Let the ordinary metrics be those of the raw weights.
        compare: Each validation and test also logs `raw/<metric>` for the raw weights, and `<name>/<metric>` for this
            average if it does not stand for the model.
        update_every: As for `EMAPytree`, or "epoch" for one update at the end of each epoch.
        update_after_step: As for `EMAPytree`, or a share of the run between 0 and 1.
    """

    _raw: dict[str, Tensor] | None = None  # The training weights, while a checkpoint with the average is written.
    _had_states = False  # Whether this run has loaded more than a weights-only checkpoint.
    _others: Sequence[str] = ()  # The keys of the averages in the checkpoint that this run has loaded.
    _warm_up: int | None = None  # The average's `update_after_step`, while an evaluation goes by a checkpoint's.
    _ends_epoch = False  # Whether the present batch is the last of its epoch.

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
        trainable_only: bool = False,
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
        self._restored = False  # Whether this run's checkpoint had a state for this callback.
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
        _versions.restore_for_evaluations(trainer, _callbacks)
        self._restored = False
        self._prepared = False
        self._had_states = False
        self._others = ()
        if sum(other.state_key == self.state_key for other in _callbacks(trainer)) > 1:
            raise ValueError(f"Two callbacks would save their state as {self.state_key!r}. Give each its own name=.")
        self._leads(trainer)  # This refuses two that both save their average.
        if self.save_average and _uses_deepspeed(trainer):
            raise ValueError(
                "save_average=True cannot work with DeepSpeedStrategy, whose checkpoints have no state_dict. Export "
                "with callback.ema.weights(gather=True)."
            )
        if getattr(trainer.save_checkpoint, "func", None) is not _save_checkpoint:
            # No callback is called for a weights-only checkpoint.
            trainer.save_checkpoint = functools.partial(_save_checkpoint, trainer, trainer.save_checkpoint)
        if self.compare:
            _comparing.connect(trainer, _comparisons)
        self._take_over(vars(trainer).setdefault("_emapytree_callbacks", {}), stage)

    def _take_over(self, served: dict[str, "EMACallback"], stage: str) -> None:
        """A module's `configure_callbacks` makes a new callback for each run, which replaces the one that trained."""
        earlier = served.get(self.state_key, self)
        served[self.state_key] = self
        is_fresh = self.ema is None and not self._loaded
        may_continue = stage != "fit" or repr(earlier.options) == repr(self.options)
        if is_fresh and may_continue:
            for attribute in ("ema", "_warm_up", "_left", "_was_evaluated", "_has_warned"):
                setattr(self, attribute, getattr(earlier, attribute))

    def _rivals(self, trainer: Any) -> list["EMACallback"]:
        """The other callbacks that average some of the same weights."""
        others = [other for other in _callbacks(trainer) if other is not self]
        return [other for other in others if _are_nested(self.submodule, other.submodule)]

    def _leads(self, trainer: Any) -> bool:
        """Whether this average stands for its weights. A rival that itself gives way to a third does not count."""
        for rival in self._rivals(trainer):
            in_order = [callback for callback in _callbacks(trainer) if callback is self or callback is rival]
            if rival.leads(in_order) and rival._leads(trainer):
                return False
        return True

    def _is_evaluated(self, trainer: Any) -> bool:
        return not self.validate_original_weights and self._leads(trainer)

    def _holds_model(self) -> bool:
        return self.ema is not None and integration.is_swapped(self.ema)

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
        resumed = trainer.ckpt_path and not _is_tuners(trainer.ckpt_path)
        if resumed and not self._restored:
            self._warn_of_missing_average(trains)
            self.ema = None
            self._loaded = None
        if self.ema is None or self.ema.pytree is not tree:
            self.ema = None  # Or two stores would be alive at once.
            self._warm_up = None
            if trains or resumed or self._loaded:
                self.ema = EMAPytree(tree, **self.options_for_run())
        if self.ema is not None:
            if self._warm_up is not None and (self._loaded or trains):
                self.ema.update_after_step = self._warm_up
                self._warm_up = None
            if self._loaded:
                self._restore(self.ema, self._loaded, self._file_of_experts(trainer, trainer.ckpt_path), trains)
        self._loaded = None
        self._prepared = True

    def _warn_of_missing_average(self, trains: bool) -> None:
        # With save_average, a weights-only checkpoint is the average, which is all that an evaluation needs.
        is_the_average = self.save_average and not self._had_states
        if self._others:
            warn(
                f"the checkpoint has no average in it under {self.state_key!r}, only {list(self._others)}, so "
                f"this one starts from the raw weights. To use one of those, give its name= and submodule=."
            )
        elif trains or not is_the_average:
            warn("the checkpoint has no average in it, so the average starts from the loaded weights.")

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
        self.unwatch()

    def on_fit_start(self, trainer: Any, module: nn.Module) -> None:
        """Warn now of settings that would lose the average, while the run is still cheap to restart."""
        savers = trainer.checkpoint_callbacks
        if self.save_average is None and any(getattr(saver, "save_weights_only", False) for saver in savers):
            self._has_warned = True
            warn(
                "a ModelCheckpoint has save_weights_only=True, so its files will hold the raw weights and no average. "
                "Give the callback save_average=True, or save_average=False if this is meant."
            )
        if not savers and hasattr(trainer.strategy.launcher, "_start_method"):
            warn(
                "this strategy trains in worker processes, and the average ends with them unless it is saved. "
                "Add a ModelCheckpoint, or use strategy='ddp'."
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
        self.begin_run(steps, trainer.global_step // optimizers, steps_per_epoch)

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

    def on_train_end(self, trainer: Any, module: nn.Module) -> None:
        self.end_run()

    def on_validation_start(self, trainer: Any, module: nn.Module) -> None:
        self._prepare(trainer, module)
        if self._is_evaluated(trainer) and not self.is_overruled(self._rivals(trainer)):
            self._evaluation.enter_context(_comparing.keeping_buffer_sync(trainer))
            self._evaluation.enter_context(self.evaluating(saved_raw=module, is_trial=trainer.sanity_checking))

    def on_validation_end(self, trainer: Any, module: nn.Module) -> None:
        self._evaluation.close()

    on_test_start = on_predict_start = on_validation_start
    on_test_end = on_predict_end = on_validation_end

    def on_predict_epoch_end(self, *args: Any, **kwargs: Any) -> None:
        """Version 1.9 passes one more argument, which the inherited hook refuses if the other package is newer."""

    def on_exception(self, trainer: Any, module: nn.Module, exception: BaseException) -> None:
        self._evaluation.close()
        if isinstance(exception, KeyboardInterrupt) and trainer.state.fn == "fit":
            self.end_run()
        else:
            self.unwatch()

    # Checkpoints.

    def state_dict(self) -> dict[str, Any]:
        """What Lightning keeps in a checkpoint. docs/formats.md lists the keys."""
        if self._loaded or self.ema is None:
            return dict(self._loaded or {})
        self._catch_up()  # An earlier callback, or an exception, may save before our turn.
        return {
            "ema": integration.state_of(self.ema),
            "keys": integration.state_keys(self.ema),
            "averaging": self.ema.is_averaging,
        }

    def on_save_checkpoint(self, trainer: Any, module: nn.Module, checkpoint: dict[str, Any]) -> None:
        state = checkpoint.get("callbacks", {}).get(self.state_key, {})
        if "ema" not in state:
            if self.save_average and not state and trainer.state.finished:
                warn("this process has no average, so the checkpoint holds the raw weights. Use a ModelCheckpoint.")
            return
        # Only the first rank's callback states are written, except by DeepSpeed, which gives each rank its own back.
        if not _uses_deepspeed(trainer):
            state["ema"] = integration.gathered(state["ema"], keep=_may_write(trainer))
        holders = [callback for callback in (self, *self._rivals(trainer)) if callback._holds_model()]
        state["leads"] = self in holders if holders else self._leads(trainer)
        if self._raw is not None:
            state["raw"] = self._raw

    def _start_saving(self, trainer: Any, stack: contextlib.ExitStack, weights_only: bool) -> None:
        """Put the average in if it is to be shipped, and keep the training weights if the model now lacks them."""
        if self.ema is None:
            return
        if not self.is_overruled(self._rivals(trainer)):
            self.warn_if_saved_raw("" if weights_only else "averaged_weights() reads the average from it.")
            if self.save_average and self.ema.is_averaging:
                stack.enter_context(self.evaluating())
        if weights_only and self._holds_model():  # By the lines above, or by the user.
            stack.enter_context(_marked(trainer.strategy, int(self.ema.step)))
        if not weights_only and integration.is_swapped(self.ema, by_any=self._leads(trainer)):
            live = integration.live_leaves(self.ema, raw=True)
            # Tied paths share a key, and their raw weights are kept once, under the path that sorts first.
            untied = {key: path for path, key in sorted(integration.state_keys(self.ema).items(), reverse=True)}
            raw = integration.gathered({path: live[path] for path in untied.values()}, keep=_may_write(trainer))
            self._raw = {path: value.detach().clone() for path, value in raw.items()}
            stack.callback(setattr, self, "_raw", None)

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

    def on_load_checkpoint(self, trainer: Any, module: nn.Module, checkpoint: dict[str, Any]) -> None:
        """Where the model has just been given an average, give it the training weights."""
        self._had_states = True
        states = saved_states(checkpoint)
        self._others = [key_of_state(submodule, name) for submodule, name, _ in states]
        for submodule, _, state in states:  # Also those of callbacks that this run lacks, or has renamed.
            if "raw" in state:
                integration.load_live(self._tree(trainer, module, submodule), state["raw"])
        if not states and {"current_model_state", "averaging_state", "state_dict"} <= checkpoint.keys():
            self._load_weight_averaging(module, checkpoint)

    def _load_weight_averaging(self, module: nn.Module, checkpoint: dict[str, Any]) -> None:
        """Lightning's own WeightAveraging puts its average into `state_dict`, and the raw weights beside that."""
        module.load_state_dict(checkpoint["current_model_state"], strict=getattr(module, "strict_loading", True))
        if checkpoint["averaging_state"].get("n_averaged", 1) > 0:
            prefix = path_of_key(self.submodule) + "." if self.submodule else ""
            by_path = {path_of_key(key): value for key, value in checkpoint["state_dict"].items()}
            weights = {path.removeprefix(prefix): value for path, value in by_path.items() if path.startswith(prefix)}
            self.load_state_dict({"weights": weights, "step": checkpoint["global_step"]})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Keep a checkpoint's state until the model is ready, when it is loaded into the average."""
        self._loaded = {key: value for key, value in state_dict.items() if key != "raw"}
        self._restored = True
        self._prepared = False
        self.forget_steps()


def _are_nested(first: str, second: str) -> bool:
    """Whether one of these submodules is the other or lies inside it. "" is the whole module."""
    if not first or not second:
        return True
    return all(a == b for a, b in zip(first.split("."), second.split(".")))


def _callbacks(trainer: Any) -> list[EMACallback]:
    return [callback for callback in trainer.callbacks if isinstance(callback, EMACallback)]


def _comparisons(trainer: Any, generators: list[torch.Generator]) -> _comparing.Contexts:
    callbacks = _callbacks(trainer)
    for callback in callbacks:
        callback._prepare(trainer, trainer.lightning_module)
    evaluated = [callback for callback in callbacks if callback._is_evaluated(trainer)]
    return integration.comparisons(callbacks, evaluated, generators)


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


def _marked(strategy: Any, step: int) -> contextlib.AbstractContextManager[None]:
    """A weights-only checkpoint has no callback's state, so this is how `extract` knows it to hold the average."""
    save = strategy.save_checkpoint

    def save_with_mark(checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        save({**checkpoint, MARK: step}, *args, **kwargs)

    return integration.replaced(strategy, save_checkpoint=save_with_mark)


def _save_checkpoint(
    trainer: Any, save: Callable[..., None], filepath: Any, weights_only: bool | None = None, *args: Any, **kwargs: Any
) -> None:
    """`trainer.save_checkpoint`, with the weights in the model that are to be its `state_dict`."""
    with contextlib.ExitStack() as stack:
        callbacks = _callbacks(trainer)
        for callback in callbacks:
            stack.enter_context(callback.paused(overrules=False))
        for callback in callbacks:
            if callback._loaded and callback.save_average:
                callback._prepare(trainer, trainer.lightning_module)
            callback._catch_up()
        if not _is_tuners(filepath):
            for callback in callbacks:
                callback._start_saving(trainer, stack, bool(weights_only))
        save(filepath, weights_only, *args, **kwargs)
        if not weights_only:
            for callback in callbacks:
                callback._save_experts(trainer, filepath)
