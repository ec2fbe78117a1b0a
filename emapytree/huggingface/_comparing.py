"""`compare=True`: running the Trainer's evaluation again on other weights, and choosing between them at the end."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from .. import integration
from ..integration import Callback

# The metrics that say nothing of the weights: by their names, and by their endings.
_COUNTERS = ("epoch", "step", "num_input_tokens_seen", "total_flos")
_TIMINGS = ("_runtime", "_per_second", "_preparation_time")


def evaluate(trainer: Any, callbacks: Sequence[Callback], method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """The ordinary evaluation, after the further ones, whose metrics join its own."""
    # With several evaluation sets, evaluate() calls itself for each. A hyperparameter search sums all the metrics.
    is_wanted = not vars(trainer).get("_emapytree_comparing") and not trainer.state.is_hyper_param_search
    further = _further_metrics(trainer, callbacks, method, args, kwargs) if is_wanted else {}
    log = trainer.log
    unlogged = dict(further)

    def log_with_further(logs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        logs.update(unlogged)
        unlogged.clear()
        return log(logs, *args, **kwargs)

    with integration.replaced(trainer, log=log_with_further, _emapytree_comparing=True), integration.scoring(callbacks):
        result = method(*args, **kwargs)
    if isinstance(result, dict):
        result.update(further)
    return result


def _further_metrics(
    trainer: Any, callbacks: Sequence[Callback], method: Callable[..., Any], args: Any, kwargs: Any
) -> dict[str, Any]:
    """Evaluate each set of weights that is to be compared. No callback hears of it, and the history is left alone."""
    further: dict[str, Any] = {}
    for name, weights in integration.comparisons(callbacks).items():
        history: list[dict[str, Any]] = []  # Some subclasses log metrics that they do not return.
        unheard = integration.replaced(trainer.callback_handler, callbacks=[])
        with weights, unheard, integration.replaced(trainer.state, log_history=history):
            history.append(method(*args, **kwargs) or {})
        prefix = _arguments(method, args, kwargs).get("metric_key_prefix", "eval")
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


def keep_better(trainer: Any, callbacks: Sequence[Callback], step: int) -> None:
    """Choose by `metric_for_best_model`, or else the loss, as it was logged at the step whose weights the model has."""
    logged: dict[str, Any] = {}
    for entry in trainer.state.log_history:
        if entry.get("step") == step:
            logged |= entry
    metric = (trainer.args.metric_for_best_model or "loss").removeprefix("eval_")
    for prefix in ("raw", *(callback.name or "ema" for callback in callbacks)):
        if f"eval_raw_{metric}" not in logged:  # The Trainer may follow the metric of a further pass.
            metric = metric.removeprefix(f"{prefix}_")

    def score(prefix: str) -> float | None:
        return logged.get(f"eval_{prefix}_{metric}" if prefix else f"eval_{metric}")

    integration.keep_better(callbacks, f"eval_{metric}", score, bool(trainer.args.greater_is_better))
