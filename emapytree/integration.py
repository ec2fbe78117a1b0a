"""What an integration with a training framework needs besides `EMAPytree`. docs/integration.md builds one."""

import contextlib
import inspect
import os
import re
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ._base import arguments, files
from ._base.arguments import explains_decay
from ._base.errors import require, warn
from ._ema import EMAPytree
from ._read import randomness, swap
from ._read.sample import Sample
from ._store import checkpoint
from ._store.store import Slot
from ._tree import leaves, sharding
from ._tree.walk import Walk, path_of_key
from ._update.hooks import StepHook, acting_layers, layers
from .schedules import Schedule

__all__ = [
    "Callback",
    "StepHook",
    "check_weights",
    "comparisons",
    "explains_decay",
    "gathered",
    "is_swapped",
    "live_leaves",
    "load_live",
    "own_file",
    "path_of_key",
    "replaced",
    "require",
    "state_keys",
    "stored_weights",
    "warn",
]


class Callback:
    """The part of a framework's callback that is the same everywhere. It owns `ema`, which the subclass builds.

    There is one update for each training step in which a watched optimizer really stepped.

    Args:
        name: Keeps this average's state and files apart from those of others.
        save_average: Whether the model that is saved holds the average. Unless given it does not, and a warning
            says so if the average was the one evaluated.
        validate_original_weights: Do not let this average stand for the model in evaluations.
        compare: Each evaluation also scores the raw weights, and this average if it does not stand for the model.
        update_every: As for `EMAPytree`, or "epoch" for one update at the end of each epoch.
        update_after_step: As for `EMAPytree`, or a share of the run between 0 and 1.

    The other arguments are `EMAPytree`'s.
    """

    # Also what a callback that was pickled without them has.
    name: str | None = None
    save_average: bool | None = None
    validate_original_weights = False
    compare = False
    _pauses = 0  # The open `paused()` blocks that overrule the framework's evaluations and saves.
    _writes_average = True  # False while `_swap` only protects the raw weights.
    _was_evaluated = _has_warned = False
    _swap: contextlib.ExitStack | None = None
    _saved_raw: nn.Module | None = None
    _watched: Sequence[weakref.ref[Any]] = ()
    _left: Sample | None = None  # Of the weights that training, or a checkpoint, left in the model.

    @explains_decay
    def __init__(
        self,
        *,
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
        on_nonfinite: str = "propagate",
        on_change: str = "raise",
        overlap: bool = False,
        ema_pytree: Any = None,
        coerce_dtype: bool = False,
        allow_different_devices: bool = True,
    ) -> None:
        given, options = locals(), inspect.signature(EMAPytree).parameters
        self.options = {key: given[key] for key in options if key in given and given[key] is not options[key].default}
        if name is not None and not (isinstance(name, str) and re.fullmatch(r"[\w.-]+", name)):
            raise ValueError(f"name goes into file names, so use letters, digits, '.', '_' and '-'. It is {name!r}.")
        self.compare = arguments.flag("compare", compare)
        if compare and name == "raw":
            raise ValueError("With compare=True, 'raw' is the prefix of the raw weights' metrics. Choose another name.")
        self.name = name
        self.save_average = None if save_average is None else arguments.flag("save_average", save_average)
        self.validate_original_weights = validate_original_weights
        self.ema: EMAPytree | None = None
        self._hooks: list[StepHook] = []
        self._stepped = False

    def __getstate__(self) -> dict[str, Any]:
        return {
            **vars(self),
            "_hooks": [],
            "_watched": (),
            "_swap": None,
            "_saved_raw": None,
            "_left": None,
            "_pauses": 0,
        }

    # Starting and ending a run.

    def options_for_run(self) -> dict[str, Any]:
        """`options` as `EMAPytree` takes them. A start that depends on the run is left for `begin_run` to set."""
        options = dict(self.options)
        if self._is_by_epoch():
            options["update_every"] = 1  # The average's steps are epochs.
        if self._start_depends_on_run():
            options["update_after_step"] = 0
        return options

    def restore(self, saved: Mapping[str, Any] | str | os.PathLike[str]) -> None:
        """Load a `state_dict()` or a saved file into `ema`, with the start that its run had worked out."""
        ema = self._built()
        state = saved if isinstance(saved, Mapping) else files.read(files.local_path(saved))
        if self._start_depends_on_run():
            checkpoint.check_version(state)
            with checkpoint.recorded_settings(state) as settings:
                ema.update_after_step = int(settings["update_after_step"])
        ema.load_state_dict(state)

    def begin_run(self, steps: int | None, done: int = 0, steps_per_epoch: int | None = None) -> None:
        """Call before the first step. It works out the start, and warns if the average will lag at the end.

        Args:
            steps: The optimizer steps of the whole run, or None if that is not known.
            done: How many of them were made before a resume.
            steps_per_epoch: None if that is not known.
        """
        ema = self._built()
        steps_per_call = steps_per_epoch if self._is_by_epoch() else 1
        if self._start_depends_on_run():
            self._set_start(ema, steps, done, steps_per_call)
        notices = ema._engine.notices
        notices.steps_per_call = steps_per_call or 1
        if steps is None or steps_per_call is None:
            return
        calls = int(ema.step) + max(0, steps // steps_per_call - done // steps_per_call)
        with contextlib.suppress(LookupError, ValueError):  # A user's schedule may end before the trainer's limit.
            notices.if_lagging(ema._engine.timing(), calls, None, is_forecast=True)
            notices.lag_will_pass = True

    def _set_start(self, ema: EMAPytree, steps: int | None, done: int, steps_per_call: int | None) -> None:
        given = self.options.get("update_after_step", 0)
        is_share = _is_share(given)
        if not is_share and arguments.integer("update_after_step", given, 0) == 0:
            return
        if steps_per_call is None or (is_share and steps is None):
            raise ValueError(
                f"update_after_step={given} cannot be placed, since the trainer does not know how many steps "
                f"{'an epoch' if steps_per_call is None else 'the run'} has. Give the data a length, or give "
                f"update_after_step and update_every as numbers of steps."
            )
        first_step = round(given * steps, 6) if is_share else given  # 0.29 * 100 falls just short of 29.
        latest = int(first_step // steps_per_call)
        # The average counts fewer calls than the trainer if it joined late, or if steps were skipped. It counts more
        # if it comes from an earlier run. A start that these explain is kept, so that a resume is exact.
        missed = max(0, done // steps_per_call - int(ema.step)) if done else -int(ema.step)
        start = max(latest - missed, min(ema.update_after_step, latest))
        if ema.is_averaging and start > ema.update_after_step:
            warn(
                f"in this run, update_after_step={given} means step {int(first_step)}, which is later than when the "
                f"average began. Any steps before that overwrite it. To go on with it, pass the earlier step instead."
            )
        ema.update_after_step = start

    def end_run(self) -> None:
        """Call when training has ended. It warns if the run stopped with an average that lags or has not begun."""
        self.unwatch()
        if self.ema is None:
            return
        if self._start_depends_on_run() and not self.ema.is_averaging:
            warn(
                "the run ended before the average began, so the raw weights stand for it. Pass an earlier "
                "update_after_step, or a number as update_every if no epoch is completed."
            )
        self.ema._engine.warn_if_lagging()

    def _built(self) -> EMAPytree:
        if self.ema is None:
            raise RuntimeError("The callback has no average yet. Set its `ema` first.")
        return self.ema

    def _is_by_epoch(self) -> bool:
        return self.options.get("update_every") == "epoch"

    def _start_depends_on_run(self) -> bool:
        return self._is_by_epoch() or _is_share(self.options.get("update_after_step"))

    # Counting steps.

    def watch(self, optimizers: Iterable[Any]) -> None:
        """Notice the real steps of these optimizers, and no longer of any others. Cheap if they are the same."""
        optimizers = list(optimizers)
        chain = [layer for optimizer in optimizers for layer in layers(optimizer)]
        if self._hooks and list(map(id, chain)) == [id(watched()) for watched in self._watched]:
            return
        self._remove_hooks()
        self._hooks = [StepHook(optimizer, lambda: setattr(self, "_stepped", True)) for optimizer in optimizers]
        self._watched = list(map(weakref.ref, chain))

    def unwatch(self) -> None:
        """Call when training has ended, or a checkpoint is restored. `evaluating` warns if the weights change later."""
        self._remove_hooks()
        if self.ema is not None:
            self.ema._engine.notices.lag_will_pass = False
        if self.ema is not None and not self._schedule_free():
            with contextlib.suppress(TypeError, ValueError, RuntimeError):  # A broken model may be why training ended.
                self._left = Sample(self.ema._engine.store, live_leaves(self.ema, raw=True))

    def _remove_hooks(self) -> None:
        self._left = None
        while self._hooks:
            self._hooks.pop().remove()

    def forget_steps(self) -> None:
        """Do not count the steps since the last update, such as those of a learning-rate search."""
        self._stepped = False

    def update_if_stepped(self, *, ends_epoch: bool = False) -> bool:
        """Update if an optimizer has stepped since the last update, and say whether one had.

        With `update_every="epoch"`, only a call with `ends_epoch` does so.
        """
        if self._is_by_epoch() and not ends_epoch:
            return False
        stepped, self._stepped = self._stepped, False
        if stepped and self.ema is not None:
            self.ema.update()
        return stepped

    # Evaluating and saving.

    def leads(self, rivals: Sequence["Callback"]) -> bool:
        """Whether, of these callbacks on the same weights, this one stands for the model.

        That is the one with `save_average=True`, or else the first that may be evaluated.
        """
        if sum(bool(rival.save_average) for rival in rivals) > 1:
            raise ValueError("Several callbacks on the same weights have save_average=True. Give it to only one.")
        return self is min(rivals, key=lambda rival: (not rival.save_average, rival.validate_original_weights))

    def is_overruled(self, rivals: Iterable["Callback"]) -> bool:
        """Whether the user has chosen other weights, by pausing one of these callbacks or swapping another average in.

        An evaluation or a save then takes the model as it stands.
        """
        if any(callback._pauses for callback in (self, *rivals)):
            return True
        return self.ema is not None and is_swapped(self.ema, by_any=True) and not is_swapped(self.ema)

    @contextlib.contextmanager
    def evaluating(self, saved_raw: nn.Module | None = None, *, is_trial: bool = False) -> Iterator[None]:
        """Inside, the model holds the average. Until the warm-up has ended, the live weights stand for it.

        The `state_dict()` of the module `saved_raw` goes on giving the training weights meanwhile. Calls may nest.
        A trial, such as a check of the code before training, draws no warning of lag.
        """
        if self.ema is None:
            warn("there is no average yet, from training or from a checkpoint, so the raw weights are evaluated.")
        if self.ema is None or not self.ema.is_averaging or self._swap is not None:
            yield
            return
        self._warn_if_replaced(self.ema)
        quiet = replaced(self.ema._engine.notices, lag_will_pass=True) if is_trial else contextlib.nullcontext()
        with quiet, self._holding(saved_raw, write_average=True):
            self._was_evaluated = True
            yield

    @contextlib.contextmanager
    def _holding(self, saved_raw: nn.Module | None, write_average: bool) -> Iterator[None]:
        """A swap that `paused` can interrupt. One that writes no average still undoes what is done to the weights."""
        with contextlib.ExitStack() as stack:
            for optimizer, method in self._schedule_free():
                # Such an optimizer rewrites the raw weights in `eval()` and `train()`, which an evaluation may call.
                on_raw_weights = self.paused(overrules=False)(getattr(optimizer, method))
                stack.enter_context(replaced(optimizer, **{method: on_raw_weights}))
            stack.callback(self._swap_out)
            self._writes_average = write_average
            self._swap_in(saved_raw)
            yield

    def _warn_if_replaced(self, ema: EMAPytree) -> None:
        with ema._engine.reading() as store:
            if self._left is None or not self._left.was_replaced(store, live_leaves(ema, raw=True)):
                return
        self._left = None
        warn(
            "the model's weights were changed or loaded after training, but it is the average from training that is "
            "evaluated and shipped. To use the weights as they are now, call callback.ema.restart()."
        )

    def _schedule_free(self) -> list[tuple[Any, str]]:
        """The methods of the watched optimizers that rewrite the weights outside a step."""
        alive = [optimizer for watched in self._watched if (optimizer := watched()) is not None]
        acting = [layer for layer in alive if acting_layers(layer)[0] is layer]
        return [(layer, way) for layer in acting for way in ("eval", "train") if callable(getattr(layer, way, None))]

    @contextlib.contextmanager
    def paused(self, *, overrules: bool = True) -> Iterator[None]:
        """Inside, the model holds its training weights, even within `evaluating`.

        The trainer's evaluations and saves use those too, unless `overrules` is False.
        """
        was_swapped, saved_raw = self._swap is not None, self._saved_raw
        self._swap_out()
        self._pauses += overrules
        try:
            yield
        finally:
            self._pauses -= overrules
            if was_swapped:
                self._swap_in(saved_raw)

    def _swap_in(self, saved_raw: nn.Module | None) -> None:
        with contextlib.ExitStack() as stack:
            if self.ema is not None:
                if self._writes_average:
                    stack.enter_context(self.ema.swapped())
                else:
                    stack.enter_context(self.ema._engine.swapped(write_average=False))
                if saved_raw is not None:
                    show = swap.OPEN[-1].show_training_values
                    stack.enter_context(saved_raw.register_state_dict_post_hook(lambda _, state, *rest: show(state)))
            self._swap, self._saved_raw = stack.pop_all(), saved_raw

    def _swap_out(self) -> None:
        stack, self._swap, self._saved_raw = self._swap, None, None
        if stack is not None:
            stack.close()

    def warn_if_saved_raw(self, remedy: str = "") -> None:
        """Call when the model is saved as it stands. Says once if that is not the model that was evaluated."""
        if self.save_average is not None or self._has_warned or not self._was_evaluated or self.ema is None:
            return
        live = live_leaves(self.ema)
        with self.ema._engine.reading() as store:
            pairs = [(sharding.local(live[p]), slot.tensors[0]) for p, slot in store.by_path.items() if p in live]
            # The user may have put the average in, by swapped() or copy_to().
            if all(torch.equal(raw, average.to(raw)) for raw, average in pairs):
                return
        self._has_warned = True
        warn(
            f"the model is saved with its raw weights, but its scores are those of the average. Give the callback "
            f"save_average=True to save the average, or save_average=False if this is meant. {remedy}".strip()
        )


def _is_share(value: Any) -> bool:
    return isinstance(value, float) and 0 < value < 1


def comparisons(
    callbacks: Sequence[Callback], evaluated: Sequence[Callback], generators: Sequence[torch.Generator] = ()
) -> dict[str, contextlib.AbstractContextManager[None]]:
    """The further evaluations that `compare=True` asks for: for each prefix of the metrics, a context to run it in.

    Each context leaves the weights and the random generators as they were. There are none while the user has a swap
    or a pause open.

    Args:
        callbacks: All those of the trainer.
        evaluated: Those whose averages the ordinary evaluation scores.
        generators: Any besides the global ones that an evaluation draws from, such as its data loaders'.
    """
    trained = [callback for callback in callbacks if callback.ema is not None]
    asking = [callback for callback in trained if callback.compare]
    if not asking or any(callback._pauses or is_swapped(callback._built(), by_any=True) for callback in trained):
        return {}
    by_prefix: dict[str, list[Callback]] = {}
    for callback in asking:
        if callback not in evaluated:
            by_prefix.setdefault(callback.name or "ema", []).append(callback)
    contexts = {"raw": _scoring([], trained, generators)}
    for prefix, chosen in by_prefix.items():
        contexts[prefix] = _scoring([*chosen, *evaluated], trained, generators)
    return dict(contexts)


@contextlib.contextmanager
def _scoring(
    averaged: list[Callback], trained: list[Callback], generators: Sequence[torch.Generator]
) -> Iterator[None]:
    """Inside, each part of the model holds the first of the `averaged` that covers it, or else its raw weights."""
    devices = {device for callback in trained for device in callback._built()._engine.live_devices()}
    with contextlib.ExitStack() as stack:
        stack.enter_context(randomness.preserved(devices, generators))
        for callback in [*averaged, *trained]:
            if callback.ema is not None and not is_swapped(callback.ema, by_any=True):
                stack.enter_context(callback._holding(None, callback in averaged and callback.ema.is_averaging))
        yield


@contextlib.contextmanager
def replaced(owner: object, **attributes: Any) -> Iterator[None]:
    """Inside, an object has these attributes of its own. Afterwards it has what it had, or its class's again."""
    own = vars(owner)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(before)


def gathered(tensors: Mapping[str, Tensor], *, keep: bool = True) -> dict[str, Tensor]:
    """A `state_dict()`, or `live_leaves`, with full tensors on the CPU. Those that were so already are not copied.

    Every rank must call. One that does not `keep` the result gets an empty one, and needs no room for it.
    """
    return checkpoint.gathered(tensors, keep)


def own_file(ema: EMAPytree, file: Path) -> Path:
    """The file itself if it serves all ranks, or else one beside it for this rank's pipeline stage or experts."""
    role = ema._engine.role()
    return file.with_suffix(f".{role}{file.suffix}") if role else file


def is_swapped(ema: EMAPytree, *, by_any: bool = False) -> bool:
    """Whether a `swapped()` of this average is open, or with `by_any`, of any average of some of the same weights."""
    if any(opened.owner is ema._engine for opened in swap.OPEN):
        return True
    return by_any and any(opened.has_written(ema._engine.walk(ema.pytree)) for opened in swap.OPEN)


def live_leaves(ema: EMAPytree, *, raw: bool = False) -> dict[str, Any]:
    """The arrays of the live tree by path, in the tree's order. Tensors are the tree's own, or its shards.

    With `raw`, one that an open `swapped()` has overwritten is given as the training values that are held aside.
    """
    found = ema._engine.walk(ema.pytree).leaves.items()
    live = {p: x if isinstance(x, Tensor) else leaves.as_tensor(p, x) for p, x in found if leaves.is_array(x)}
    for opened in swap.OPEN if raw else ():  # The outermost has the training values, and then no other matches.
        held = dict(live)
        opened.show_training_values(held)
        live = {path: x if x is live[path] else sharding.like(live[path], x) for path, x in held.items()}
    return live


def load_live(tree: Any, weights: Mapping[str, Tensor]) -> None:
    """Write full tensors into a tree's leaves by path, sharded or not. All of them, or none."""
    walk, parts = Walk(tree), {}
    for path, value in weights.items():
        if path not in walk.leaves:
            raise ValueError(f"The checkpoint has weights for {path!r}, which the model lacks. Load it into its own.")
        spec = leaves.describe(path, walk.leaves[path])
        parts[path] = checkpoint.fitted(Slot([path], "keep", spec, []), {path: value})
    sharding.drop_gathered(walk.gathering())
    for path, part in parts.items():
        leaves.write(path, walk.leaves[path], part)


def check_weights(ema: EMAPytree, weights: Mapping[str, Any]) -> None:
    """Raise what `ema.load_weights` would, and load nothing."""
    with ema._engine.reading() as store:
        checkpoint.check_weights(weights, store)


def state_keys(ema: EMAPytree) -> dict[str, str]:
    """For each stored path, the key of its average in `state_dict()`. Tied paths have the same key."""
    return {path: checkpoint.key(slot.paths[0]) for path, slot in ema._engine.store.by_path.items()}


def stored_weights(state: Mapping[str, Any]) -> dict[str, Tensor]:
    """The averages in a `state_dict()` by path, as they are stored. A tied tensor is under one of its paths."""
    checkpoint.check_version(state)
    if any(key != checkpoint.whole_key(key) for key in state):
        raise ValueError("The state holds only one rank's shards. Load it on the ranks that wrote it, and call save().")
    return {checkpoint.parse(key)[1]: value for key, value in state.items() if key.startswith("average/")}
