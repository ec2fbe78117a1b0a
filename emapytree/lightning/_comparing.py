"""`compare=True`: running Lightning's evaluation loop again on other weights, unseen by the rest of the Trainer.

Lightning has no public way to evaluate from within a fit, so this file uses the private members of its loop.
"""

import contextlib
import copy
import functools
import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from .. import integration
from ..integration import Callback, replaced
from ._scratch import Scratch

# For each prefix of the metrics, a context in which the model holds those weights.
Contexts = Mapping[str, contextlib.AbstractContextManager[None]]
Comparisons = Callable[[Any, list[torch.Generator]], Contexts]

_EVENTS = ("start", "epoch_start", "batch_start", "batch_end", "epoch_end", "end")
_HOOKS = [f"on_{stage}_{event}" for stage in ("validation", "test") for event in _EVENTS]


class _Scores(NamedTuple):
    """The metrics of one evaluation, in the two forms in which Lightning hands them out."""

    by_loader: list[dict[str, Any]]
    for_callbacks: dict[str, Any]


def connect(trainer: Any, comparisons: Comparisons) -> None:
    """Have every validation and test of this Trainer run the further evaluations that `comparisons` gives."""
    scratches: dict[str, Scratch] = {}  # By prefix.
    for loop in (trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
        if getattr(loop.run, "func", None) is not _run:
            loop.run = functools.partial(_run, loop, comparisons, scratches)


def keep_better(trainer: Any, callbacks: Sequence[Callback], is_scored: bool) -> None:
    """Choose by the first compared metric that a ModelCheckpoint or an EarlyStopping monitors.

    `is_scored` says whether the last validation saw the final weights.
    """
    own = {key: float(x) for key, x in trainer.callback_metrics.items() if x.numel() == 1}
    logged: dict[str, float] = trainer.strategy.broadcast(own if is_scored else {})  # A metric may differ by rank.
    prefixes = ["", "raw/", *(f"{callback.name or 'ema'}/" for callback in callbacks)]
    monitors = []
    for watcher in [*trainer.checkpoint_callbacks, *trainer.early_stopping_callbacks]:
        names = [(getattr(watcher, "monitor", None) or "").removeprefix(prefix) for prefix in prefixes]
        monitors += [(name, watcher.mode) for name in names if f"raw/{name}" in logged]
    metric, mode = monitors[0] if monitors else ("", "min")

    def score(prefix: str) -> float | None:
        return logged.get(f"{prefix}/{metric}" if prefix else metric)

    integration.keep_better(callbacks, metric, score, mode == "max")


def _run(loop: Any, comparisons: Comparisons, scratches: dict[str, Scratch]) -> list[dict[str, Any]]:
    """The further evaluations come first, so that the callbacks can monitor their metrics after the ordinary one."""
    trainer = loop.trainer
    run = functools.partial(type(loop).run, loop)
    if trainer.sanity_checking:
        return run()  # type: ignore[no-any-return]
    # Making the loaders may draw random numbers and call the user's hooks, so it is done once for all the passes.
    with torch.no_grad():
        loop.setup_data()
    if loop.skip:
        return []
    with replaced(loop, setup_data=lambda: None, verbose=False):
        further = []
        for prefix, weights in comparisons(trainer, _generators(loop)).items():
            scratch = scratches.setdefault(prefix, Scratch())
            with weights, scratch.in_use(trainer.lightning_module):
                further.append(_prefixed(_run_unseen(loop, run), prefix))
        for scores in further:
            trainer.callback_metrics.update(scores.for_callbacks)
            logged = {key: value for metrics in scores.by_loader for key, value in metrics.items()}
            trainer._logger_connector.log_metrics(logged)
        results: list[dict[str, Any]] = run()
    for scores in further:
        for result, metrics in zip(results, scores.by_loader):
            result.update(metrics)
    if loop.verbose and trainer.is_global_zero:
        loop._print_results(results, loop._stage.value)
    return results


def _run_unseen(loop: Any, run: Callable[[], Any]) -> _Scores:
    """Run the loop on copies of its counters and with metrics of its own, so that the Trainer is left as it was.

    The module's hooks run, and find the Trainer whole. But no callback hears of the pass, and nothing is logged,
    saved or scheduled.
    """
    trainer = loop.trainer
    earlier = dict(trainer.callback_metrics)
    connector = type(trainer._logger_connector)(trainer)
    connector._callback_metrics.update(earlier)
    contexts = [
        keeping_buffer_sync(trainer),
        replaced(
            trainer,
            _logger_connector=connector,
            _loggers=[_silent_twin(logger, trainer) for logger in trainer.loggers],
            save_checkpoint=_do_nothing,
            should_stop=trainer.should_stop,
        ),
        replaced(
            loop,
            _results=type(loop._results)(training=False),
            batch_progress=copy.deepcopy(loop.batch_progress),
            _seen_batches_per_dataloader=copy.copy(loop._seen_batches_per_dataloader),
        ),
        *(replaced(callback, **dict.fromkeys(_HOOKS, _do_nothing)) for callback in trainer.callbacks),
        *(replaced(config.scheduler, step=_do_nothing) for config in trainer.lr_scheduler_configs),
    ]
    with contextlib.ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context)
        by_loader = run()
        logged = {key: value for key, value in trainer.callback_metrics.items() if value is not earlier.get(key)}
    return _Scores(by_loader, logged)


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _silent_twin(logger: Any, trainer: Any) -> Any:
    """Lightning's logger that accepts any call and writes nothing, with the real one's name and folders."""
    package = type(trainer._logger_connector).__module__.partition(".trainer.")[0]
    dummy = importlib.import_module(f"{package}.loggers.logger").DummyLogger
    facts = {name: getattr(logger, name) for name in ("name", "version", "log_dir", "save_dir", "root_dir")}
    return type("SilentLogger", (dummy,), facts)()


def keeping_buffer_sync(trainer: Any) -> contextlib.AbstractContextManager[None]:
    """DDP sends the first rank's buffers to the others once after each step. A swap undoes that, so it stays due."""
    wrapper = trainer.strategy.model
    if not isinstance(wrapper, nn.parallel.DistributedDataParallel):
        return contextlib.nullcontext()
    return replaced(wrapper, require_forward_param_sync=wrapper.require_forward_param_sync)


def _prefixed(scores: _Scores, prefix: str) -> _Scores:
    def renamed(metrics: dict[str, Any]) -> dict[str, Any]:
        # A metric named "step" tells the loggers where to plot the others.
        return {key if key == "step" else f"{prefix}/{key}": value for key, value in metrics.items()}

    return _Scores(list(map(renamed, scores.by_loader)), renamed(scores.for_callbacks))


def _generators(loop: Any) -> list[torch.Generator]:
    """A loader draws a seed from its generator at each pass, and may share that generator with the training data."""
    loaders = loop._combined_loader.flattened
    owners = [*loaders, *(getattr(loader, "sampler", None) for loader in loaders)]
    found = [getattr(owner, "generator", None) for owner in owners]
    return [generator for generator in found if isinstance(generator, torch.Generator)]
