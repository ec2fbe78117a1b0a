"""`EMAPytree`: one average of one tree. This file is its public face, and _average.py has the machinery."""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn

from . import schedules
from ._average import Average
from ._base import arguments, graphs
from ._module import AverageModule
from ._read import compiled, export, modes, swap
from ._read.supplied import SuppliedView, resolve
from ._store import checkpoint, roles
from ._store.clock import Counts
from ._store.store import empty_store
from ._tree import leaves
from ._tree.walk import materialize

# The fields of the default schedule, which are read and assigned as if they were the average's own.
_SCHEDULE_FIELDS = ("beta", "inv_gamma", "power", "min_value")
# For the attributes of other libraries' averages, what to write here.
_INSTEAD = {
    "module": "The averaged model is ema.ema_model.",
    "decay": "The present decay is ema.get_current_decay().",
    "shadow_params": "The averaged weights are ema.weights().",
    **dict.fromkeys(["store", "restore", "average_parameters"], "Evaluate inside `with ema.swapped():`."),
}


class EMAPytree(AverageModule):
    """An exponential moving average of a module, or of any nested structure of arrays.

    Build it on the model, call `update()` after each optimizer step, and then read the average: call it as a model,
    put it into the live model with `swapped()`, or take a copy with `weights()` or `export()`. Leaves are matched by
    path, and averaged in at least float32.

    `schedule`, `overlap`, `on_nonfinite`, `on_change` and the numeric arguments can be assigned later. Assigning
    `rules`, `dtype`, `device` or `trainable_only` is an error.

    Examples:
        >>> model = torch.nn.Linear(4, 1)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> ema = EMAPytree(model)
        >>> for _ in range(100):
        ...     optimizer.zero_grad()
        ...     model(torch.randn(8, 4)).square().mean().backward()
        ...     optimizer.step()
        ...     ema.update()
        >>> ema(torch.randn(8, 4)).shape
        torch.Size([8, 1])

        Any nested structure serves as well as a module:

        >>> tree = {"w": torch.zeros(2)}
        >>> ema = EMAPytree(tree, schedule=0.75)
        >>> ema.update()  # The first update copies.
        >>> tree["w"] += 1
        >>> ema.update()
        >>> ema.ema_pytree
        {'w': tensor([0.2500, 0.2500])}

    Args:
        pytree: The live tree: a module, or containers of tensors or of NumPy or JAX arrays. It is held by reference,
            and read at each update.
        ema_pytree: A tree of the same shape, or a function that makes one, whose tensors are to hold the average.
            By default the memory is allocated.
        beta: A cap on the default schedule's decay, 0.9999 unless given. That decay rises with the step, and takes
            31,700 steps to reach 0.999. For a decay of 0.999 throughout, pass `schedule=0.999`.
        update_after_step: The steps of the warm-up, during which updates copy. 100, or 0 with a `schedule`.
        update_every: Apply one update in this many, 1 unless given. The default schedule then lags that many times
            as much, so pair it with `schedule="auto"`.
        inv_gamma: The time scale of the default schedule, `schedules.InverseGamma`. 1 unless given.
        power: Its exponent, 2/3 unless given.
        min_value: Its least decay, 0 unless given.
        coerce_dtype: Allow `ema_pytree` to have other dtypes than the live tree.
        schedule: In place of the default: a constant decay, `"auto"` for a length that is a fixed share of the run, a
            schedule from `emapytree.schedules`, or a function from the step to a decay. It excludes `beta`,
            `inv_gamma`, `power` and `min_value`.
        dtype: The dtype in which averaged leaves are stored, or its name. At least float32 unless given.
        device: Keep the average on this device. By default it follows the live tree.
        rules: Globs on paths, each mapped to `"average"`, `"copy"`, `"keep"` or `"share"`. The first match wins.
        trainable_only: Do not store the parameters that are frozen now, such as the base of a LoRA model. One that
            thaws later is averaged from then on.
        on_nonfinite: What an update does with a NaN or a new infinity in the live tree: `"skip"` that element and say
            so once, `"raise"`, or `"propagate"` it into the average without a look.
        on_change: What an update does if the tree's paths or shapes have changed: `"raise"`, or `"adapt"` to it.
        overlap: Update in the background while training goes on, unless a view or a state of it is held.
        allow_different_devices: Accepted for ema-pytorch's scripts, and ignored. Devices may always differ.
    """

    _fixed: Mapping[str, str] = {
        **AverageModule._fixed,
        **dict.fromkeys(["ema_pytree", "ema_model"], "Call reset(tree) or load_weights(weights)."),
        **dict.fromkeys(
            ["decay", "ema_decay", "momentum"], "Assign a number to ema.schedule, or call update(decay=...)."
        ),
    }

    @arguments.explains_decay
    def __init__(
        self,
        pytree: Any,
        ema_pytree: Any = None,
        beta: float | None = None,
        update_after_step: int | None = None,
        update_every: int | None = None,
        inv_gamma: float | None = None,
        power: float | None = None,
        min_value: float | None = None,
        coerce_dtype: bool = False,
        *,
        schedule: Literal["auto"] | float | Callable[[int], float] | None = None,
        dtype: torch.dtype | str | None = None,
        device: torch.device | str | int | None = None,
        rules: Mapping[str, str] | None = None,
        trainable_only: bool = False,
        on_nonfinite: str = "skip",
        on_change: str = "raise",
        overlap: bool = False,
        allow_different_devices: bool = True,
    ) -> None:
        chosen = _chosen_schedule(schedule, beta=beta, inv_gamma=inv_gamma, power=power, min_value=min_value)
        if update_after_step is None:
            update_after_step = 100 if schedule is None else 0
        coerce_dtype = arguments.flag("coerce_dtype", coerce_dtype)
        store = empty_store(rules, trainable_only, dtype, device)
        if ema_pytree is not None and (dtype is not None or device is not None):
            raise ValueError(
                "The tensors of ema_pytree are the store, so dtype and device cannot be given with it. "
                "Cast or move ema_pytree itself."
            )
        supplied = None if ema_pytree is None else SuppliedView(resolve(ema_pytree), coerce_dtype)
        super().__init__(
            pytree,
            store,
            [chosen],
            supplied,
            update_after_step=update_after_step,
            update_every=1 if update_every is None else update_every,
            on_nonfinite=on_nonfinite,
            on_change=on_change,
            overlap=overlap,
            coerce_dtype=coerce_dtype,
            allow_different_devices=allow_different_devices,
        )
        if supplied is not None:  # This changes the user's tree, so it comes after all that may refuse an argument.
            supplied.freeze(self._walk(self._live))

    def _start(self, *state: Any) -> None:
        super()._start(*state)
        self._before_tracing = compiled.preparation(weakref.ref(self))

    # Changing the average.

    def update(self, pytree: Any = None, *, decay: float | None = None) -> None:
        """Count a step, and move the average toward the live tree if the step is due.

        Call it after each optimizer step, or let `attach` do so. The first update, and those of the warm-up, copy.

        Args:
            pytree: A tree that becomes the live one, for code that makes a new tree at each step, as JAX does.
            decay: Stands in for the schedule's decay, this once.

        Raises:
            ValueError: The tree's paths or shapes have changed. The average and the step stay as they were.
            RuntimeError: The average is attached, the model holds the average or a merged adapter, or the update
                would copy over weights that the average was given.
        """
        if torch.compiler.is_dynamo_compiling():
            graphs.call_outside_graph(graphs.UPDATE_IN_GRAPH, EMAPytree.update, self, pytree, decay=decay)
            return
        if decay is not None:
            decay = arguments.fraction("decay", decay)
        if self._attached:
            self._refuse_if_attached()
        self._update(None if pytree is None else self._given_or_live(pytree, "update"), decay)

    def adapt(self, pytree: Any = None) -> None:
        """Accept a model that was changed on purpose, such as by `resize_token_embeddings` or by pruning.

        Matching leaves keep their average, new ones start from their live value, one that has grown keeps the
        average of its old part, one that has shrunk starts from its live value, and removed ones go. The
        counters go on.

        Args:
            pytree: A tree that becomes the live one. By default, the live tree as it is now.
        """
        live = self._given_or_live(pytree, "adapt")
        self._refuse_to_write("adapt")
        self._take_in()
        walk = self._walk(live)
        swap.refuse_inside(self, "adapt", walk)
        self._fit(walk)
        self._live = live

    def reset(self, pytree: Any = None) -> None:
        """Start again at step 0, from the live values. With no warm-up, the next update averages and does not copy.

        Use it for a teacher or a target network that is to start as its student.

        Args:
            pytree: A tree whose values to start from instead. It does not become the live one.
        """
        tree = self._given_or_live(pytree, "reset")
        self._copy_from(tree, "reset", Counts(initted=1, is_given=tree is not self._live))

    def restart(self) -> None:
        """Become as newly built: the first update copies, so weights that are loaded before it are picked up."""
        self._copy_from(self.pytree, "restart", Counts())

    def copy_params_from_pytree_to_ema(self) -> None:
        """Copy the live values into the average, and leave the counters alone, as in ema-pytorch."""
        counts = self._counts()
        counts = counts._replace(mean_step=float(counts.step), is_given=False)
        self._copy_from(self.pytree, "copy into the average", counts, kept_too=False)

    def _copy_from(self, tree: Any, action: str, counts: Counts, kept_too: bool = True) -> None:
        self._refuse_to_write(action)
        plan = self._plan_for(tree)
        self._refuse_if_not_raw(plan, action)
        found = plan.walk().leaves
        slots = [slot for slot in self._store.slots if kept_too or slot.rule != "keep"]
        writes = [(slot, 0, leaves.as_tensor(slot.paths[0], found[slot.paths[0]])) for slot in slots]
        self._overwrite(self._store, writes, counts)

    def load_weights(self, weights: Mapping[str, Tensor], *, step: int | None = None) -> None:
        """Make these weights the average. All of them are loaded, or none.

        To resume a run exactly, use `load` or `load_state_dict`, which also restore the counters.

        Args:
            weights: `{path: tensor}`, as `weights()` returns it.
            step: How many steps lie behind the weights. The counters become those of a run of that length. By default
                the step stays, and the weights count as new. An update that would copy over them, as those of the
                warm-up do, is refused.
        """
        if not isinstance(weights, Mapping):
            raise TypeError(f"weights must map paths to tensors, but is a {type(weights).__name__}.")
        self._refuse_to_write("load")
        _, store = self._read()
        writes = checkpoint.check_weights(weights, store)
        if step is None:
            counts = self._counts().with_given_weights()
        else:
            counts = Counts(initted=1, is_given=True).at_step(arguments.integer("step", step, 0), self._timing())
        self._overwrite(store, writes, counts)

    def update_moving_average(self, ma_pytree: Any, current_pytree: Any, current_decay: float | None = None) -> None:
        """Move one tree toward another once, as in ema-pytorch: no step is counted, and a `beta` of 1 freezes it.

        Args:
            ma_pytree: The tree that is written. It is usually `ema.ema_pytree`.
            current_pytree: The tree that it moves toward.
            current_decay: By default, `get_current_decay()`.
        """
        self._refuse_to_write("update")
        decay = arguments.fraction(
            "current_decay", self.get_current_decay() if current_decay is None else current_decay
        )
        if getattr(self, "beta", None) == 1:
            return
        plan = self._plan_for(materialize(current_pytree)) if self._view and ma_pytree is self._view.tree else None
        counts = self._counts()
        if plan is not None:
            mean_step = decay * counts.mean_step + (1 - decay) * counts.step
            self._move(plan, [1 - decay], counts._replace(passes=counts.passes + 1, mean_step=mean_step))
            return
        # A second average, whose store is the caller's tree, makes the move with this one's settings.
        target = SuppliedView(materialize(ma_pytree), self.coerce_dtype)
        other = Average(
            current_pytree, empty_store(self._store.rules), [self.schedule], target, on_nonfinite=self.on_nonfinite
        )
        counts = counts._replace(passes=counts.passes + 1)  # That seeds stochastic rounding.
        other._move(other._current_plan(other._live), [1 - decay], counts)
        self._clock.set(counts)

    # Reading the average.

    @property
    def ema_pytree(self) -> Any:
        """The averaged tree, with the live tree's structure, array types and dtypes. `ema_model` is the same.

        It is built on first use, in eval mode, and a reference to it stays current as the average moves.
        """
        if torch.compiler.is_dynamo_compiling():
            return compiled.averaged_tree(self)
        return self._averaged_tree()

    ema_model = ema_pytree

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """`ema(x)` calls the averaged model with these arguments. A tree that cannot be called is returned.

        Args:
            *args: The model's positional arguments.
            **kwargs: Its named ones.
        """
        tree = self.ema_pytree
        return tree(*args, **kwargs) if callable(tree) else tree

    def weights(self, dtype: torch.dtype | str | None = None, *, gather: bool = False) -> dict[str, Tensor]:
        """A copy of the average under the model's own keys, to ship or to give to `model.load_state_dict`.

        It warns if there has been no update, or if the average lags by over a third of the run.

        Examples:
            >>> model = torch.nn.Linear(4, 1)
            >>> ema = EMAPytree(model)
            >>> ema.update()
            >>> model.load_state_dict(ema.weights())
            <All keys matched successfully>

        Args:
            dtype: For the floating-point leaves, in place of their live dtypes. It may be named.
            gather: Make full tensors of shards. Every rank must then make the call.

        Returns:
            `{path: tensor}`. Shared leaves and modules' extra state are the live ones, not copies.
        """
        dtype = arguments.float_dtype("dtype", dtype)
        self._warn_before_use()
        walk, store = self._read()
        if gather:
            roles.warn_of_gathering(self._role(), store)
        return export.weights(walk, store, dtype, gather=gather)

    def export(self, dtype: torch.dtype | str | None = None) -> Any:
        """An independent copy of the live model that holds the average, to merge, cast, strip or publish.

        Args:
            dtype: For the floating-point leaves, which are rounded once, from the stored average. It may be named.

        Returns:
            A tree like the live one as it is now, in eval mode, that shares no memory with it or with the average.
        """
        dtype = arguments.float_dtype("dtype", dtype)
        self._warn_before_use()
        return export.model(*self._read(), dtype)

    @contextlib.contextmanager
    def swapped(self) -> Iterator[Any]:
        """A block in which the live model holds the average. Afterwards it has its own exact bits back.

        Use it to evaluate a sharded or compiled model, or with code that knows only the live one. Updating or
        taking a checkpoint inside the block is an error.

        Examples:
            >>> weight = torch.zeros(())
            >>> ema = EMAPytree(weight)
            >>> ema.update()
            >>> weight += 1
            >>> with ema.swapped():
            ...     print(weight)
            tensor(0.)
            >>> weight
            tensor(1.)

        Yields:
            The live tree.

        Raises:
            RuntimeError: Layers were removed or resized in the block, so the model cannot take its weights back.
                The exception has them, as its attribute `weights`.
        """
        self._warn_before_use()
        with self._swapped():
            yield self._live

    def copy_to(self, pytree: Any = None, keep: float = 0.0) -> None:
        """Write the average into the live model for good, as at the end of training.

        Args:
            pytree: Another tree with the same paths, to write instead of the live one.
            keep: The share of the tree's own values that stays: it becomes `keep * own + (1 - keep) * average`.

        Raises:
            RuntimeError: There has been no update.
        """
        keep = arguments.fraction("keep", keep)
        tree = self._given_or_live(pytree, "copy_to")
        plan = self._plan_for(tree)
        if not self._counts().initted:
            raise RuntimeError(
                "The average has had no update, so copy_to() would overwrite the model with its weights as they were "
                "at construction. Call ema.update() after each optimizer step, or first load a saved average."
            )
        self._warn_before_use()
        swap.refuse_inside(None, "write the average for good", plan.walk())
        modes.refuse_if_merged_by_hand(plan.adapters, "write the average")
        # The store lacks the shared leaves, so another tree gets those from the live one.
        shared = {} if tree is self._live else export.shared_values(self._walk(self._live), self._store)
        plan.destinations().write_for_good(keep, shared)

    def _given_or_live(self, pytree: Any, method: str) -> Any:
        if pytree is None:
            return self._live
        tree = materialize(pytree)
        if isinstance(tree, list | tuple) and not isinstance(self._live, list | tuple) and _are_parameters(tree):
            raise ValueError(
                f"{method} was given parameters without names, but leaves are matched by path. Call ema.{method}() "
                f"with no argument, or with the model. For diffusers' way of calling, use emapytree.compat.EMAModel."
            )
        return tree

    # Settings and state.

    @property
    def schedule(self) -> Callable[[int], float]:
        """The schedule. It can be assigned whatever the constructor takes."""
        return self._schedules[0]

    @schedule.setter
    def schedule(self, value: Any) -> None:
        self._schedules = [schedules._checked(value)]

    @property
    def is_averaging(self) -> bool:
        """False until the warm-up has ended. Before that, the live weights are the ones to evaluate."""
        counts = self._counts()
        return bool(counts.initted) and (counts.applied_at >= self.update_after_step or counts.is_given)

    @property
    def lag(self) -> float:
        """The mean age of the weights in the average, in steps. Reading it waits for no device, so it can be logged."""
        counts = self._counts()
        return counts.step - counts.mean_step

    def get_current_decay(self) -> float:
        """The schedule's decay at the current step, or 0 during the warm-up."""
        counts = self._counts()
        t, n, u = counts.tick(counts.step, self.update_after_step)
        if t <= 0:
            return 0.0
        return float(1.0 - schedules._rate(self.schedule, t, n, u))

    def __setattr__(self, attribute: str, value: Any) -> None:
        if attribute in _SCHEDULE_FIELDS:
            self.schedule = dataclasses.replace(self._default_schedule(attribute), **{attribute: value})
            return
        if attribute == "coerce_dtype" and isinstance(self._view, SuppliedView):
            self._view.coerce_dtype = arguments.flag(attribute, value)
            self._drop_plan()
        super().__setattr__(attribute, value)

    def __getattr__(self, attribute: str) -> Any:
        if attribute in _SCHEDULE_FIELDS:
            return getattr(self._default_schedule(attribute), attribute)
        try:
            return super().__getattr__(attribute)
        except AttributeError:
            if attribute.startswith("_") or hasattr(type(self), attribute):
                raise
        advice = _INSTEAD.get(attribute, "")
        # `hasattr` could run a property of the model, which may ask this average in turn.
        if not advice and attribute in dir(vars(self).get("_live")):
            advice = f"For that of the averaged model, write ema.ema_model.{attribute}."
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {attribute!r}. {advice}".strip())

    def _default_schedule(self, field: str) -> schedules.InverseGamma:
        if not isinstance(self.schedule, schedules.InverseGamma):
            raise AttributeError(
                f"{field} belongs to the default schedule, but this average follows {self.schedule!r}. "
                f"Read or assign ema.schedule."
            )
        return self.schedule

    def extra_repr(self) -> str:
        """What `repr(ema)` shows: the schedule, decay, lag, step, leaves by rule, bytes held and kernel."""
        decay = self.get_current_decay()
        return f"schedule={self._schedule_label()}, decay={decay:.10g}, lag={self._lag_label()}, {super().extra_repr()}"

    def _schedule_label(self, short: bool = False) -> str:
        schedule: Any = self.schedule
        if short and schedule == schedules._AUTO:
            return '"auto"'
        if short and schedule == schedules.InverseGamma():
            return "default"
        if dataclasses.is_dataclass(schedule):
            return repr(schedule)
        # A function's repr has its address, which would differ after every resume.
        return str(getattr(schedule, "__qualname__", type(schedule).__qualname__))

    def _lag_label(self) -> str:
        """The mean age of the averaged weights, in steps and as a share of the run."""
        return f"{self.lag:.0f} ({self.lag / max(int(self.step), 1):.0%})"

    def _recorded_settings(self) -> dict[str, str]:
        return {"schedule": self._schedule_label(), **super()._recorded_settings()}


def _chosen_schedule(schedule: Any, **fields: float | None) -> Callable[[int], float]:
    """The schedule that was given, or else the default one with the fields that were given."""
    given: Any = {field: value for field, value in fields.items() if value is not None}
    if schedule is None:
        return schedules.InverseGamma(**given)
    if given:
        raise ValueError(
            f"{', '.join(given)} cannot be given with schedule, which replaces the default schedule "
            f"that they describe. Pass one or the other."
        )
    return schedules._checked(schedule)


def _are_parameters(items: Any) -> bool:
    return all(isinstance(item, nn.Parameter) for item in items)
