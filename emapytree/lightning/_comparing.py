"""`compare=True`: running Lightning's evaluation loop again on other weights, unseen by the rest of the Trainer.

Lightning has no public way to evaluate from within a fit, so this file uses the private members of its loop.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from ..integration import replaced

# For each prefix of the metrics, a context in which the model holds those weights.
Contexts = Mapping[str, contextlib.AbstractContextManager[None]]
Comparisons = Callable[[Any, list[torch.Generator]], Contexts]


class _Scores(NamedTuple):
    """The metrics of one evaluation, in the two forms in which Lightning hands them out."""

    by_loader: list[dict[str, Any]]
    for_callbacks: dict[str, Any]


def connect(trainer: Any, comparisons: Comparisons) -> None:
    """Have every validation and test of this Trainer run the further evaluations that `comparisons` gives."""
    for loop in (trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
        if getattr(loop.run, "func", None) is not _run:
            loop.run = functools.partial(_run, loop, comparisons)


def _run(loop: Any, comparisons: Comparisons) -> list[dict[str, Any]]:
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
            with weights:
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
    """Run the loop with no callbacks and no loggers, on copies of its counters and with metrics of its own."""
    trainer = loop.trainer
    connector = type(trainer._logger_connector)(trainer)
    with contextlib.ExitStack() as stack:
        stack.enter_context(replaced(trainer, callbacks=[], _loggers=[], _logger_connector=connector))
        stack.enter_context(
            replaced(
                loop,
                _results=type(loop._results)(training=False),
                batch_progress=copy.deepcopy(loop.batch_progress),
                _seen_batches_per_dataloader=copy.copy(loop._seen_batches_per_dataloader),
            )
        )
        stack.enter_context(keeping_buffer_sync(trainer))
        for module in trainer.lightning_module.modules():
            stack.enter_context(_with_copied_state(module))
        by_loader = run()
        return _Scores(by_loader, dict(trainer.callback_metrics))


def keeping_buffer_sync(trainer: Any) -> contextlib.AbstractContextManager[None]:
    """DDP sends the first rank's buffers to the others once after each step. A swap undoes that, so it stays due."""
    wrapper = trainer.strategy.model
    if not isinstance(wrapper, nn.parallel.DistributedDataParallel):
        return contextlib.nullcontext()
    return replaced(wrapper, require_forward_param_sync=wrapper.require_forward_param_sync)


def _with_copied_state(module: nn.Module) -> contextlib.AbstractContextManager[None]:
    """A torchmetrics metric may keep its state between evaluations, as one for the best score so far does."""
    if not hasattr(type(module), "metric_state"):
        return contextlib.nullcontext()
    state = {name: vars(module)[name] for name in (*module.metric_state, "_update_count", "_computed")}  # type: ignore[misc]
    return replaced(module, **copy.deepcopy(state))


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
