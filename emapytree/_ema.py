"""`EMAPytree`: one average of one tree. It checks arguments and documents them, and the `Engine` does the work."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn

from . import _settings, schedules
from ._base import arguments, graphs
from ._engine import Engine
from ._module import Average
from ._read import compiled, export, swap
from ._read.view_base import SuppliedView
from ._store import checkpoint, roles
from ._store.clock import Clock
from ._store.store import Store
from ._store.supplied import SuppliedStore, resolve
from ._tree import leaves
from ._tree.walk import materialize
from ._update.plan import Plan


class EMAPytree(Average):
    """An exponential moving average of a module, or of any nested structure of arrays.

    Build it on the model, call `update()` after each optimizer step, and then read the average: call it as a model,
    put it into the live model with `swapped()`, or take a copy with `weights()` or `export()`. Leaves are matched by
    path, and averaged in at least float32.

    `schedule`, `overlap`, `on_nonfinite`, `on_change` and the numeric arguments can be assigned later. Assigning
    `rules`, `dtype`, `device` or `trainable_only` has no effect, and says so.

    Examples:
        >>> model = torch.nn.Linear(4, 1)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> ema = EMAPytree(model, schedule="auto")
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
        update_every: Apply one update in this many. 10, or 1 with a `schedule`.
        inv_gamma: The time scale of the default schedule, `schedules.InverseGamma`. 1 unless given.
        power: Its exponent, 2/3 unless given.
        min_value: Its least decay, 0 unless given.
        coerce_dtype: Allow `ema_pytree` to have other dtypes than the live tree.
        schedule: `"auto"`, for an average whose length grows with the run, which suits most runs. Or a constant
            decay, a schedule from `emapytree.schedules`, or a function from the step to a decay. It excludes `beta`,
            `inv_gamma`, `power` and `min_value`. Without it, the schedule and the defaults are ema-pytorch's.
        dtype: The dtype in which averaged leaves are stored, or its name. At least float32 unless given.
        device: Keep the average on this device. By default it follows the live tree.
        rules: Globs on paths, each mapped to `"average"`, `"copy"`, `"keep"` or `"share"`. The first match wins.
        trainable_only: Do not store the parameters that are frozen now, such as the base of a LoRA model. If one
            thaws later there is a warning, and `adapt()` takes it in.
        on_nonfinite: What an update does with a NaN or a new infinity in the live tree: `"propagate"` it, `"skip"`
            the update with a warning, or `"raise"`.
        on_change: What an update does if the tree's paths or shapes have changed: `"raise"`, or `"adapt"` to it.
        overlap: Update in the background while training goes on.
        allow_different_devices: Accepted for ema-pytorch's scripts, and ignored. Devices may always differ.
    """

    beta = _settings.ScheduleField()
    inv_gamma = _settings.ScheduleField()
    power = _settings.ScheduleField()
    min_value = _settings.ScheduleField()
    on_change = _settings.Setting(lambda name, value: arguments.choice(name, value, ("raise", "adapt")))
    decay = _settings.Fixed("Assign ema.schedule, which may be a number, or call ema.update(decay=...).")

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
        on_nonfinite: str = "propagate",
        on_change: str = "raise",
        overlap: bool = False,
        allow_different_devices: bool = True,
    ) -> None:
        chosen = _chosen_schedule(schedule, beta=beta, inv_gamma=inv_gamma, power=power, min_value=min_value)
        if update_after_step is None:
            update_after_step = 100 if schedule is None else 0
        if update_every is None:
            update_every = 10 if schedule is None else 1
        coerce_dtype = arguments.flag("coerce_dtype", coerce_dtype)
        overlap = arguments.flag("overlap", overlap)

        options: Any = {"rules": rules, "trainable_only": trainable_only, "dtype": dtype, "device": device}
        store = Store(**options) if ema_pytree is None else SuppliedStore(resolve(ema_pytree), coerce_dtype, **options)
        super().__init__(
            Engine(pytree, store, [chosen]),
            update_after_step=update_after_step,
            update_every=update_every,
            on_nonfinite=on_nonfinite,
            on_change=on_change,
            coerce_dtype=coerce_dtype,
            allow_different_devices=allow_different_devices,
        )
        # These two change the user's `ema_pytree`, so they come after everything that may refuse an argument.
        if isinstance(self._engine.view, SuppliedView):
            self._engine.view.freeze()
        self.overlap = overlap

    # Changing the average.

    def update(self, pytree: Any = None, *, decay: float | None = None) -> None:
        """Count a step, and move the average toward the live tree if the step is due.

        Call it after each optimizer step, or let `attach` do so. The first update, and those of the warm-up, copy.

        Args:
            pytree: A tree that becomes the live one, for code that makes a new tree at each step, as JAX does.
            decay: Stands in for the schedule's decay, this once.

        Raises:
            ValueError: The tree's paths or shapes have changed. The average and the step stay as they were.
        """
        if torch.compiler.is_dynamo_compiling():
            graphs.call_outside_graph(graphs.UPDATE_IN_GRAPH, EMAPytree.update, self, pytree, decay=decay)
            return
        if decay is not None:
            decay = arguments.fraction("decay", decay)
        self._engine.update(pytree, decay)

    def adapt(self, pytree: Any = None) -> None:
        """Accept a model that was changed on purpose, such as by `resize_token_embeddings` or by pruning.

        Matching leaves keep their average, new ones start from their live value, a resized one keeps the part
        that overlaps, and removed ones go. The counters go on.

        Args:
            pytree: A tree that becomes the live one. By default, the live tree as it is now.
        """
        self._engine.adapt(self._given_or_live(pytree))

    def reset(self, pytree: Any = None) -> None:
        """Start again at step 0, from the live values. With no warm-up, the next update averages and does not copy.

        Use it for a teacher or a target network that is to start as its student.

        Args:
            pytree: A tree whose values to start from instead. It does not become the live one.
        """
        self._copy_from(self._given_or_live(pytree), "reset", Clock(initted=1, mean_step=0.0))
        self._engine.notices.holds_given_weights = pytree is not None and pytree is not self.pytree

    def restart(self) -> None:
        """Become as newly built: the first update copies, so weights that are loaded before it are picked up."""
        self._copy_from(self.pytree, "restart", Clock())

    def copy_params_from_pytree_to_ema(self) -> None:
        """Copy the live values into the average, and leave the counters alone, as in ema-pytorch."""
        self._copy_from(self.pytree, "copy into the average", None)
        self._engine.clock.mean_step = float(self._engine.clock.step)

    def _copy_from(self, tree: Any, action: str, new_clock: Clock | None) -> None:
        engine = self._engine
        swap.refuse_inside(engine, action)
        plan = engine.plan_for(tree)
        swap.refuse_inside(engine, action, plan.walk)
        engine.notices.if_merged(plan, engine.store)
        values = []
        for slot in engine.store.slots:
            # A leaf with the rule "keep" is overwritten only when the whole average starts again.
            if new_clock is not None or slot.rule != "keep":
                path = slot.paths[0]
                values.append((slot, 0, leaves.as_tensor(path, plan.walk.leaves[path])))
        engine.rewrite(action, values, new_clock)

    def load_weights(self, weights: Mapping[str, Tensor], *, step: int | None = None) -> None:
        """Make these weights the average. All of them are loaded, or none.

        To resume a run exactly, use `load` or `load_state_dict`, which also restore the counters.

        Args:
            weights: `{path: tensor}`, as `weights()` returns it.
            step: The counters become those of a regular run after this many steps. By default the step stays, and
                the weights count as new for the warning of lag.
        """
        engine = self._engine
        if not isinstance(weights, Mapping):
            raise TypeError(f"weights must map paths to tensors, but is a {type(weights).__name__}.")
        engine.adapt_if_allowed()
        with engine.reading() as store:
            values = checkpoint.check_weights(weights, store)
        if step is None:
            clock = dataclasses.replace(engine.clock, initted=1, handed_out={}, mean_step=float(engine.clock.step))
        else:
            clock = Clock(initted=1)
            clock.jump_to(arguments.integer("step", step, 0), self.update_after_step, self.update_every)
        engine.rewrite("load", values, clock)
        engine.notices.holds_given_weights = step is None and not engine.is_averaging()

    def update_moving_average(self, ma_pytree: Any, current_pytree: Any, current_decay: float | None = None) -> None:
        """Move one tree toward another once, as in ema-pytorch: no step is counted, and a `beta` of 1 freezes it.

        Args:
            ma_pytree: The tree that is written. It is usually `ema.ema_pytree`.
            current_pytree: The tree that it moves toward.
            current_decay: By default, `get_current_decay()`.
        """
        engine = self._engine
        engine.prepare_to_write("update")
        if current_decay is None:
            current_decay = self.get_current_decay()
        rate = 1 - arguments.fraction("current_decay", current_decay)
        current = materialize(current_pytree)
        if getattr(self, "beta", None) == 1:
            return
        if ma_pytree is not engine.view.tree:
            self._move_other_tree(materialize(ma_pytree), current, rate)
            return
        mean_step = rate * engine.clock.step + (1 - rate) * engine.mean_step()
        if engine.move(engine.plan_for(current), [rate]):
            engine.clock.mean_step = mean_step

    def _move_other_tree(self, target: Any, current: Any, rate: float) -> None:
        """A second engine, whose store is the caller's tree, makes the move with this one's settings."""
        engine = self._engine
        with engine.reading():  # The caller's tree may hold leaves of the view, which must be current.
            other = Engine(current, SuppliedStore(target, self.coerce_dtype, rules=engine.store.rules), [])
            other.store.start(other.walk(current))
            other.clock = engine.clock
            other.on_nonfinite = engine.on_nonfinite
            other.notices = engine.notices
            other.move(Plan(other.walk(current), other.store), [rate])

    # Reading the average.

    @property
    def ema_pytree(self) -> Any:
        """The averaged tree, with the live tree's structure, array types and dtypes. `ema_model` is the same.

        It is built on first use, in eval mode, and a reference to it stays current as the average moves.
        """
        if torch.compiler.is_dynamo_compiling():
            return compiled.averaged_tree(self._engine)
        return self._engine.averaged_tree()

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
            >>> ema = EMAPytree(model, schedule="auto")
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
        with self._engine.exporting() as (walk, store):
            if gather:
                roles.warn_of_gathering(self._engine.role(), store)
            return export.weights(walk, store, dtype, gather)

    def export(self, dtype: torch.dtype | str | None = None) -> Any:
        """An independent copy of the live model that holds the average, to merge, cast, strip or publish.

        Args:
            dtype: For the floating-point leaves, which are rounded once, from the stored average. It may be named.

        Returns:
            A tree like the live one as it is now, in eval mode, that shares no memory with it or with the average.
        """
        dtype = arguments.float_dtype("dtype", dtype)
        with self._engine.exporting() as (walk, store):
            return export.model(walk, store, dtype)

    @contextlib.contextmanager
    def swapped(self) -> Iterator[Any]:
        """A block in which the live model holds the average. Afterwards it has its own exact bits back.

        Use it to evaluate a sharded or compiled model, or with code that knows only the live one. Updating inside
        the block is an error.

        Examples:
            >>> weight = torch.zeros(())
            >>> ema = EMAPytree(weight, schedule="auto")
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
        self._engine.warn_before_use()
        with self._engine.swapped() as tree:
            yield tree

    def copy_to(self, pytree: Any = None, keep: float = 0.0) -> None:
        """Write the average into the live model for good, as at the end of training.

        Args:
            pytree: Another tree with the same paths, to write instead of the live one.
            keep: The share of the tree's own values that stays: it becomes `keep * own + (1 - keep) * average`.
        """
        engine = self._engine
        keep = arguments.fraction("keep", keep)
        engine.warn_before_use()
        tree = self._given_or_live(pytree)
        try:
            plan = engine.plan_for(tree)
        except ValueError as error:
            if _is_parameter_list(tree) and not isinstance(engine.live, list | tuple):
                raise ValueError(
                    "copy_to was given parameters without names, but leaves are matched by path. Call ema.copy_to() "
                    "or ema.copy_to(model). For diffusers' copy_to(parameters), use emapytree.compat.EMAModel."
                ) from error
            raise
        plan.refuse_if_merged()
        swap.refuse_inside(None, "write the average for good", plan.walk)
        with engine.reading() as store:
            # The store lacks the shared leaves, so another tree gets those from the live one.
            shared = {} if plan.tree is engine.live else export.shared_values(engine.walk(engine.live), store)
            plan.targets.write_for_good(keep, shared)

    def _given_or_live(self, pytree: Any) -> Any:
        return self.pytree if pytree is None else materialize(pytree)

    # Settings and state.

    @property
    def schedule(self) -> Callable[[int], float]:
        """The schedule. It can be assigned whatever the constructor takes."""
        return self._engine.schedules[0]

    @property
    def is_averaging(self) -> bool:
        """False until the warm-up has ended. Before that, the live weights are the ones to evaluate."""
        return self._engine.is_averaging()

    def get_current_decay(self) -> float:
        """The schedule's decay at the current step, or 0 during the warm-up."""
        clock = self._engine.read_back_counters()
        tick = clock.tick(clock.step, self.update_after_step)
        if tick.t <= 0:
            return 0.0
        return float(1.0 - schedules._rate(self.schedule, *tick))

    def __setattr__(self, attribute: str, value: Any) -> None:
        # nn.Module adopts any module that is assigned before it looks for a property, so these are handled here.
        if attribute in ("pytree", "ema_pytree", "ema_model"):
            raise AttributeError(f"{attribute} cannot be assigned. Use update(tree) or reset(tree).")
        if attribute == "schedule":
            self._set_schedule(schedules._checked(value))
            return
        if attribute == "coerce_dtype" and isinstance(self._engine.store, SuppliedStore):
            with self._engine.rewriting(None):
                self._engine.store.coerce_dtype = value
        super().__setattr__(attribute, value)

    def _set_schedule(self, schedule: Callable[[int], float]) -> None:
        if schedule != self.schedule:
            self._engine.track_mean_step()
        self._engine.schedules = [schedule]

    def __getattr__(self, attribute: str) -> Any:
        try:
            return super().__getattr__(attribute)
        except AttributeError:
            if attribute.startswith("_") or hasattr(type(self), attribute):
                raise
        raise AttributeError(
            f"{type(self).__name__!r} object has no attribute {attribute!r}. For that of the averaged model, write "
            f"ema.ema_model.{attribute}."
        )

    def extra_repr(self) -> str:
        """What `repr(ema)` shows: the schedule, decay, lag, step, leaves by rule, bytes held and kernel."""
        decay = self.get_current_decay()
        return f"schedule={self._schedule_label()}, decay={decay:.10g}, lag={self._lag_label()}, {super().extra_repr()}"

    def _schedule_label(self, short: bool = False) -> str:
        schedule: Any = self.schedule
        if short and schedule == schedules._AUTO:
            return '"auto"'
        if dataclasses.is_dataclass(schedule):
            return repr(schedule)
        # A function's repr has its address, which would differ after every resume.
        return str(getattr(schedule, "__qualname__", type(schedule).__qualname__))

    def _lag_label(self) -> str:
        """The mean age of the averaged weights, in steps and as a share of the run."""
        step = self._engine.read_back_counters().step
        lag = step - self._engine.mean_step()
        return f"{lag:.0f} ({lag / max(step, 1):.0%})"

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


def _is_parameter_list(tree: Any) -> bool:
    return isinstance(tree, list | tuple) and all(isinstance(leaf, nn.Parameter) for leaf in tree)
