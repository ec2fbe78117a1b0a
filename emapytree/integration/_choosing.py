"""Which weights the model holds: in an evaluation, in a save, in the passes of `compare=True`, and after the run.

Each function takes all the callbacks of one trainer, in its order.
"""

import contextlib
import logging
import math
from collections.abc import Callable, Hashable, Iterator, Sequence

import torch
from torch import Tensor

from .._average import BROKEN_TREE
from .._base import randomness
from .._base.errors import warn
from .._tree import leaves, sharding
from ._callback import Callback
from ._ending import Ending, model_equals
from ._state import is_swapped, live_leaves

_LOG = logging.getLogger("emapytree")


def leaders(callbacks: Sequence[Callback]) -> list[Callback]:
    """Those that stand for their part of the model. A rival that itself gives way to a third does not count.

    Args:
        callbacks: All those of the trainer.

    Raises:
        ValueError: Several on the same weights have `save_average=True`.
    """

    def leads(callback: Callback) -> bool:
        for rival in _rivals(callback, callbacks):
            if rival.leads([each for each in callbacks if each is callback or each is rival]) and leads(rival):
                return False
        return True

    return list(filter(leads, callbacks))


def _rivals(callback: Callback, callbacks: Sequence[Callback]) -> list[Callback]:
    return [other for other in callbacks if other is not callback and callback.overlaps(other)]


def _evaluated(callbacks: Sequence[Callback]) -> list[Callback]:
    return [each for each in leaders(callbacks) if not each.validate_original_weights and not each.is_outscored]


def _shipped(callbacks: Sequence[Callback]) -> list[Callback]:
    evaluated = _evaluated(callbacks)
    shipped = []
    for callback in leaders(callbacks):
        is_wanted = callback in evaluated if callback.save_average is None else callback.save_average
        if is_wanted and not callback.is_outscored and callback.ema is not None and callback.ema.is_averaging:
            shipped.append(callback)
    return shipped


def _say(message: str) -> None:
    """Log on the first rank, at the level that Python shows by default."""
    if sharding.rank_and_world_size()[0] == 0:
        _LOG.warning("emapytree: %s", message)


# Evaluating and saving.


def scoring(callbacks: Sequence[Callback], *, is_trial: bool = False) -> contextlib.AbstractContextManager[None]:
    """Inside, the model holds the weights of the ordinary metrics, unless the user has chosen others.

    Args:
        callbacks: All those of the trainer.
        is_trial: As for `Callback.evaluating`.
    """
    return _holding(callbacks, _evaluated(callbacks), is_trial)


def saving(callbacks: Sequence[Callback], *, raw: bool = False) -> contextlib.AbstractContextManager[None]:
    """Inside, the model holds the weights that `save_average` asks for, unless the user has chosen others.

    Args:
        callbacks: All those of the trainer.
        raw: Take the raw weights in any case, as for the files from which an engine resumes.
    """
    return _holding(callbacks, [] if raw else _shipped(callbacks))


@contextlib.contextmanager
def _holding(callbacks: Sequence[Callback], averaged: Sequence[Callback], is_trial: bool = False) -> Iterator[None]:
    free = [each for each in leaders(callbacks) if not each.is_overruled(_rivals(each, callbacks))]
    with contextlib.ExitStack() as stack:
        for callback in free:
            if callback not in averaged and callback.is_in_model():
                stack.enter_context(callback.paused(overrules=False))
        for callback in free:
            if callback in averaged:
                stack.enter_context(callback.evaluating(is_trial=is_trial))
        yield


def was_written(callbacks: Sequence[Callback]) -> bool:
    """Whether a parameter has been changed inside a swap of these callbacks, whose end would undo that.

    Args:
        callbacks: All those of the trainer.
    """
    return any(each._swap is not None and not model_equals(each._built()) for each in callbacks)


def displaced_weights(callback: Callback, callbacks: Sequence[Callback], *, keep: bool = True) -> dict[str, Tensor]:
    """For a checkpoint, the raw weights of a callback's leaves, if it falls to it to keep them. Every rank must call.

    Args:
        callback: The one that is being saved.
        callbacks: All those of the trainer.
        keep: As for `gathered`.

    Returns:
        Full tensors on the CPU, by path, with a tied one under its first. Those that were held aside there are not
            copied again. It is empty if the model has its raw weights.
    """
    ema = callback.ema
    if ema is None or not (callback.is_in_model() or (callback in leaders(callbacks) and is_swapped(ema, by_any=True))):
        return {}
    if not callback._has_told_of_resume:
        callback._has_told_of_resume = True
        _say(
            "this checkpoint's model is the average, and the raw weights are beside it. Resume with the EMACallback: "
            "without one, training would go on from the average."
        )
    aside: dict[Hashable, Tensor] = {}
    ending = callback._ending
    if ending is not None and ending.is_settled and ending.is_intact():
        for shipped, raw in zip(ending.shipped, ending.raw):
            found = live_leaves(shipped)
            aside |= {leaves.identity(found[path]): values for path, values in raw.items()}
    live, beneath_swaps = live_leaves(ema), live_leaves(ema, raw=True)
    weights = {}
    for slot in ema._store.slots:
        path = slot.paths[0]
        values = aside.get(leaves.identity(live[path]), sharding.local(beneath_swaps[path]).detach())
        if slot.spec.sharding:
            values = slot.spec.sharding.gather(values.to(slot.spec.device))
        if keep:
            weights[path] = values.cpu().contiguous()
    return weights


# Comparing.


def comparisons(
    callbacks: Sequence[Callback],
    evaluated: Sequence[Callback] | None = None,
    generators: Sequence[torch.Generator] = (),
) -> dict[str, contextlib.AbstractContextManager[None]]:
    """The further evaluations that `compare=True` asks for: for each prefix of the metrics, a context to run it in.

    Each context leaves the weights and the random generators as they were. There are none while the user has a swap
    or a pause open, or has given the model other weights.

    Args:
        callbacks: All those of the trainer.
        evaluated: Those whose averages the ordinary evaluation scores. By default, those of `scoring`.
        generators: Any besides the global ones that an evaluation draws from, such as its data loaders'.
    """
    evaluated = _evaluated(callbacks) if evaluated is None else evaluated
    trained = [callback for callback in callbacks if callback.ema is not None]
    asking = [callback for callback in trained if callback.compare]
    if not asking or any(callback._pauses or is_swapped(callback._built(), by_any=True) for callback in trained):
        return {}
    if not all(ending.is_intact() for ending in _endings(trained)):
        return {}
    by_prefix: dict[str, list[Callback]] = {}
    for callback in asking:
        if callback not in evaluated:
            by_prefix.setdefault(callback.name or "ema", []).append(callback)
    contexts = {"raw": _further_pass([], trained, generators)}
    for prefix, chosen in by_prefix.items():
        contexts[prefix] = _further_pass([*chosen, *evaluated], trained, generators)
    return dict(contexts)


@contextlib.contextmanager
def _further_pass(
    averaged: list[Callback], trained: list[Callback], generators: Sequence[torch.Generator]
) -> Iterator[None]:
    """Inside, each part of the model holds the first of the `averaged` that covers it, or else its raw weights."""
    devices = {slot.spec.device for callback in trained for slot in callback._built()._store.slots}
    with contextlib.ExitStack() as stack:
        stack.enter_context(randomness.preserved(devices, generators))
        for ending in _endings(trained):
            stack.enter_context(ending.lifted())
        for callback in [*averaged, *trained]:
            if callback.ema is not None and not is_swapped(callback.ema, by_any=True):
                stack.enter_context(callback._holding(callback in averaged and callback.ema.is_averaging))
        yield


def keep_better(
    callbacks: Sequence[Callback], metric: str, score: Callable[[str], float | None], higher_is_better: bool
) -> None:
    """With `compare=True`, let the raw weights stand for the model if they beat the average. Call it before `finish`.

    Args:
        callbacks: All those of the trainer.
        metric: The name of the trainer's own metric.
        score: From a prefix, or "" for the ordinary evaluation, to that metric for the weights as they are now. It
            gives None if they were not scored, and the same on every rank.
        higher_is_better: The metric's direction.
    """
    shipped = _shipped(callbacks)
    asking = next((callback for callback in shipped if callback.compare), None)
    if asking is None:
        return
    raw = score("raw")
    average = score("" if asking in _evaluated(callbacks) else asking.name or "ema")
    if raw is None or average is None:
        _say("no metric of the trainer has compared the final weights, so the model holds the average.")
        return
    raw_is_better = raw > average if higher_is_better else raw < average
    raw_wins = raw_is_better or (math.isnan(average) and not math.isnan(raw))
    for callback in shipped:
        callback.is_outscored = raw_wins
    winner = "the raw weights" if raw_wins else "the average"
    _say(f"{metric} is {average:.6g} for the average and {raw:.6g} for the raw weights, so the model holds {winner}.")


# The end of a run.


def finish(callbacks: Sequence[Callback]) -> None:
    """Leave the weights that are saved in the model. Call it at a run's normal end, after each `end_run`.

    Args:
        callbacks: All those of the trainer.
    """
    shipped = []
    for callback in _shipped(callbacks):
        ema = callback._built()
        try:
            ema._plan_for(ema.pytree).destinations().check_ties()
            shipped.append(ema)
        except BROKEN_TREE as error:
            warn(f"the model keeps its raw weights, since it was changed after the last update. {error}")
    _leave(callbacks, Ending([each.ema for each in callbacks if each.ema is not None], shipped))


def abort(callbacks: Sequence[Callback]) -> None:
    """Leave the raw weights in the model. Call it when an exception ends a run. No other rank need call.

    Args:
        callbacks: All those of the trainer.
    """
    with contextlib.suppress(*BROKEN_TREE):  # A broken model or device may be why the run has ended.
        for callback in callbacks:
            callback.unwatch()
        for ending in _endings(callbacks):
            if ending.is_intact(ask_ranks=False):
                ending.take_back()
        _leave(callbacks, Ending([each.ema for each in callbacks if each.ema is not None], []))


def _leave(callbacks: Sequence[Callback], ending: Ending) -> None:
    for callback in callbacks:
        callback._drop_ending()
        callback._ending = ending
    ending.settle()


def _endings(callbacks: Sequence[Callback]) -> list[Ending]:
    return list(dict.fromkeys(each._ending for each in callbacks if each._ending is not None))
