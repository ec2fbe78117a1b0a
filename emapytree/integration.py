"""What an integration with a training framework needs besides `EMAPytree`. docs/integration.md builds one."""

import contextlib
import inspect
import re
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ._base import arguments
from ._base.errors import require, warn
from ._ema import EMAPytree
from ._read import swap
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
    "gathered",
    "is_swapped",
    "live_leaves",
    "load_live",
    "path_of_key",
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
        validate_original_weights: Never evaluate this average.

    The other arguments are `EMAPytree`'s.
    """

    # Also what a callback that was pickled without them has.
    name: str | None = None
    save_average: bool | None = None
    validate_original_weights = False
    _was_evaluated = _has_warned = False
    _swap: contextlib.ExitStack | None = None
    _saved_raw: nn.Module | None = None
    _watched: Sequence[weakref.ref[Any]] = ()
    _left: Sample | None = None  # Of the weights that training, or a checkpoint, left in the model.

    def __init__(
        self,
        *,
        name: str | None = None,
        save_average: bool | None = None,
        validate_original_weights: bool = False,
        schedule: Schedule | float | Callable[[int], float] | None = None,
        beta: float | None = None,
        update_after_step: int | None = None,
        update_every: int | None = None,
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
        self.name = name
        self.save_average = None if save_average is None else arguments.flag("save_average", save_average)
        self.validate_original_weights = validate_original_weights
        self.ema: EMAPytree | None = None
        self._hooks: list[StepHook] = []
        self._stepped = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_hooks": [], "_watched": (), "_swap": None, "_saved_raw": None, "_left": None}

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

    def update_if_stepped(self) -> bool:
        """Update if an optimizer has stepped since the last call, and say whether one had."""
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

    @contextlib.contextmanager
    def evaluating(self, saved_raw: nn.Module | None = None) -> Iterator[None]:
        """Inside, the model holds the average. Until the warm-up has ended, the live weights stand for it.

        The `state_dict()` of the module `saved_raw` goes on giving the training weights meanwhile. Calls may nest.
        """
        if self.ema is None:
            warn("there is no average yet, from training or from a checkpoint, so the raw weights are evaluated.")
        if self.ema is None or not self.ema.is_averaging or self._swap is not None:
            yield
            return
        self._warn_if_replaced(self.ema)
        with contextlib.ExitStack() as stack:
            for optimizer, method in self._schedule_free():
                stack.enter_context(self._on_raw_weights(optimizer, method))
            stack.callback(self._swap_out)
            self._swap_in(saved_raw)
            self._was_evaluated = True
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
    def paused(self) -> Iterator[None]:
        """Inside, the model holds its training weights, even within `evaluating`."""
        was_swapped, saved_raw = self._swap is not None, self._saved_raw
        self._swap_out()
        try:
            yield
        finally:
            if was_swapped:
                self._swap_in(saved_raw)

    def _swap_in(self, saved_raw: nn.Module | None) -> None:
        with contextlib.ExitStack() as stack:
            if self.ema is not None:
                stack.enter_context(self.ema.swapped())
                if saved_raw is not None:
                    show = swap.OPEN[-1].show_training_values
                    stack.enter_context(saved_raw.register_state_dict_post_hook(lambda _, state, *rest: show(state)))
            self._swap, self._saved_raw = stack.pop_all(), saved_raw

    def _swap_out(self) -> None:
        stack, self._swap, self._saved_raw = self._swap, None, None
        if stack is not None:
            stack.close()

    @contextlib.contextmanager
    def _on_raw_weights(self, optimizer: Any, method: str) -> Iterator[None]:
        """A schedule-free optimizer rewrites the weights in `eval()` and `train()`, which an evaluation may call."""
        earlier = vars(optimizer).get(method)
        vars(optimizer)[method] = self.paused()(getattr(optimizer, method))
        try:
            yield
        finally:
            vars(optimizer)[method] = earlier
            if earlier is None:
                del vars(optimizer)[method]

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


def gathered(tensors: Mapping[str, Tensor], *, keep: bool = True) -> dict[str, Tensor]:
    """A `state_dict()`, or `live_leaves`, with full tensors on the CPU. Those that were so already are not copied.

    Every rank must call. One that does not `keep` the result gets an empty one, and needs no room for it.
    """
    return checkpoint.gathered(tensors, keep)


def is_swapped(ema: EMAPytree) -> bool:
    """Whether a `swapped()` of this average is open. Every rank has the same answer."""
    return any(opened.owner is ema._engine for opened in swap.OPEN)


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
