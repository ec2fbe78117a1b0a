"""`EMAPytree`: one average of one tree, and the ways to read it."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from . import _settings, schedules
from ._base import arguments, graphs
from ._engine import Engine
from ._module import Average
from ._read import compiled, export, swap
from ._read.view_base import SuppliedView
from ._store import checkpoint
from ._store.clock import Clock
from ._store.store import Store
from ._store.supplied import SuppliedStore, resolve
from ._tree import leaves
from ._tree.walk import materialize
from ._update.plan import Plan


class EMAPytree(Average):
    """An exponential moving average of a module, or of any nested structure of arrays.

    >>> tree = {"w": torch.zeros(2)}
    >>> ema = EMAPytree(tree, schedule=0.75)
    >>> ema.update()  # The first update copies.
    >>> tree["w"] += 1
    >>> ema.update()
    >>> ema.ema_pytree
    {'w': tensor([0.2500, 0.2500])}

    Args:
        pytree: The live tree. It is held by reference and read at each update.
        ema_pytree: A tree of the same shape, or a factory of one, whose tensors become the store.
        beta, inv_gamma, power, min_value: The fields of the default schedule, `schedules.InverseGamma`:
            0.9999, 1, 2/3 and 0 unless given. `beta` is only a cap on its rising decay, which takes 31,700 steps
            to reach 0.999. For a decay of 0.999 throughout, pass `schedule=0.999`.
        update_after_step: The warm-up, during which updates copy. 100, or 0 with a `schedule`.
        update_every: Apply one update in this many. 10, or 1 with a `schedule`.
        coerce_dtype: Allow `ema_pytree` to have other dtypes than the live tree.
        schedule: "auto", for an average whose length grows with the run. Or a constant decay, a schedule from
            `emapytree.schedules`, or a function from the step to a decay.
        dtype: The storage of averaged leaves. At least float32 unless given. It may be named.
        device: Keep the store here, wherever the live tree goes.
        rules: Globs on paths, each mapped to "average", "copy", "keep" or "share". The first match wins.
        trainable_only: Do not store the parameters that are frozen now.
        on_nonfinite: "propagate", "skip" or "raise", for an update that meets a NaN or a new infinity.
        on_change: "raise" or "adapt", for a tree whose paths or shapes have changed. See `adapt`.
        overlap: Update in the background while training goes on.
        allow_different_devices: Accepted for ema-pytorch's sake. Devices may always differ.
    """

    beta, inv_gamma, power, min_value = (_settings.ScheduleField() for _ in range(4))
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
        schedule: schedules._Given | None = None,
        dtype: torch.dtype | str | None = None,
        device: torch.device | str | int | None = None,
        rules: Mapping[str, str] | None = None,
        trainable_only: bool = False,
        on_nonfinite: str = "propagate",
        on_change: str = "raise",
        overlap: bool = False,
        allow_different_devices: bool = True,
    ) -> None:
        fields = {"beta": beta, "inv_gamma": inv_gamma, "power": power, "min_value": min_value}
        scalars = {field: value for field, value in fields.items() if value is not None}
        if schedule is not None and scalars:
            raise ValueError(
                f"{', '.join(scalars)} cannot be given with schedule, which replaces the default schedule "
                f"that they describe. Pass one or the other."
            )
        warm_up, every = (100, 10) if schedule is None else (0, 1)
        schedule = schedules.InverseGamma(**scalars) if schedule is None else schedules._checked(schedule)
        coerce_dtype, overlap = arguments.flag("coerce_dtype", coerce_dtype), arguments.flag("overlap", overlap)
        options: Any = {"rules": rules, "trainable_only": trainable_only, "dtype": dtype, "device": device}
        store = Store(**options) if ema_pytree is None else SuppliedStore(resolve(ema_pytree), coerce_dtype, **options)
        super().__init__(
            Engine(pytree, store, [schedule]),
            update_after_step=warm_up if update_after_step is None else update_after_step,
            update_every=every if update_every is None else update_every,
            on_nonfinite=on_nonfinite,
            on_change=on_change,
            coerce_dtype=coerce_dtype,
            allow_different_devices=allow_different_devices,
        )
        if isinstance(self._engine.view, SuppliedView):
            self._engine.view.freeze()
        self.overlap = overlap

    def __setattr__(self, attribute: str, value: Any) -> None:
        if attribute in ("pytree", "ema_pytree", "ema_model"):  # nn.Module would adopt a module under these names.
            raise AttributeError(f"{attribute} cannot be assigned. Use update(tree) or reset(tree).")
        if attribute == "coerce_dtype" and isinstance(self._engine.store, SuppliedStore):
            with self._engine.rewriting(None):
                self._engine.store.coerce_dtype = value
        if attribute == "schedule":  # A schedule may be a module too.
            schedule = schedules._checked(value)
            if schedule != self.schedule:
                self._engine.track_mean_step()
            self._engine.schedules = [schedule]
        else:
            super().__setattr__(attribute, value)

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

    @property
    def schedule(self) -> Callable[[int], float]:
        """It can be assigned whatever the constructor takes."""
        return self._engine.schedules[0]

    @property
    def is_averaging(self) -> bool:
        """False until the warm-up has ended. Before that, the live weights are the ones to evaluate."""
        return self._engine.is_averaging()

    def get_current_decay(self) -> float:
        """The schedule's decay at the current step: 0 during the warm-up."""
        clock = self._engine.read_back_counters()
        t, n, u = clock.counts(clock.step, self.update_after_step)
        return 1.0 - schedules._rate(self.schedule, t, n, u) if t > 0 else 0.0

    def _schedule_label(self, short: bool = False) -> str:
        schedule: Any = self.schedule
        if short and schedule == schedules._AUTO:
            return '"auto"'
        if dataclasses.is_dataclass(schedule):
            return repr(schedule)
        return str(getattr(schedule, "__qualname__", type(schedule).__qualname__))

    def _lag_label(self) -> str:
        """The mean age of the averaged weights, in steps and as a share of the run."""
        step = self._engine.read_back_counters().step
        lag = step - self._engine.mean_step()
        return f"{lag:.0f} ({lag / max(step, 1):.0%})"

    def _recorded_settings(self) -> dict[str, str]:
        return {"schedule": self._schedule_label(), **super()._recorded_settings()}

    def extra_repr(self) -> str:
        decay = self.get_current_decay()
        return f"schedule={self._schedule_label()}, decay={decay:.10g}, lag={self._lag_label()}, {super().extra_repr()}"

    # Changing the average.

    def update(self, pytree: Any = None, *, decay: float | None = None) -> None:
        """Count a step, and apply it if it is due. A tree passed here becomes the live tree.

        `decay` stands in for the schedule's, this once. The first update and those of the warm-up still copy.
        """
        if torch.compiler.is_dynamo_compiling():
            return graphs.outside(graphs.UPDATE_IN_GRAPH, EMAPytree.update, self, pytree, decay=decay)  # type: ignore[no-any-return]
        self._engine.update(pytree, None if decay is None else arguments.fraction("decay", decay))

    def adapt(self, pytree: Any = None) -> None:
        """Accept the live tree as it is now, or this tree as the live one. The counters go on.

        Matching leaves keep their average, new ones start from their live value, a resized one keeps the part
        that overlaps, and removed ones go. Pruning's `weight` and `weight_orig` count as the same leaf.
        """
        self._engine.adapt(self._tree(pytree))

    def reset(self, pytree: Any = None) -> None:
        """Start again from the live values, or from this tree's, at step 0."""
        self._copy_from(self._tree(pytree), "reset", Clock(initted=1, mean_step=0.0))
        self._engine.notices.holds_given_weights = pytree is not None and pytree is not self.pytree

    def restart(self) -> None:
        """Become as newly built: the first update copies, so weights that are loaded before it are picked up."""
        self._copy_from(self.pytree, "restart", Clock())

    def copy_params_from_pytree_to_ema(self) -> None:
        """Copy the live values into the average, and leave the counters alone."""
        self._copy_from(self.pytree, "copy into the average", None)
        self._engine.clock.mean_step = float(self._engine.clock.step)

    def _copy_from(self, tree: Any, action: str, clock: Clock | None) -> None:
        engine = self._engine
        swap.refuse_inside(engine, action)
        plan = engine.plan_for(tree)
        walk = plan.walk
        swap.refuse_inside(engine, action, walk)
        engine.notices.if_merged(plan, engine.store)
        slots = [slot for slot in engine.store.slots if clock or slot.rule != "keep"]
        values = [(slot, 0, leaves.as_tensor(slot.paths[0], walk.leaves[slot.paths[0]])) for slot in slots]
        engine.rewrite(action, values, clock)

    def load_weights(self, weights: Mapping[str, Tensor], *, step: int | None = None) -> None:
        """Make `{path: tensor}`, as `weights()` returns it, the average. All of it is loaded, or nothing.

        The counters become those of a regular run after `step` steps. By default the step stays.
        """
        engine = self._engine
        if not isinstance(weights, Mapping):
            raise TypeError(f"weights must map paths to tensors, but is a {type(weights).__name__}.")
        engine.adapt_if_allowed()
        with engine.reading() as store:
            values = checkpoint.check_weights(weights, store)
            clock = dataclasses.replace(engine.clock, initted=1, handed_out={})
            clock.mean_step = float(clock.step)  # Nothing is known of their age.
        if step is not None:
            clock = Clock(initted=1)
            clock.jump_to(arguments.integer("step", step, 0), self.update_after_step, self.update_every)
        engine.rewrite("load", values, clock)
        engine.notices.holds_given_weights = step is None and not engine.is_averaging()

    def update_moving_average(self, ma_pytree: Any, current_pytree: Any, current_decay: float | None = None) -> None:
        """Move `ma_pytree` toward `current_pytree` once, by the current decay unless one is given.

        As in ema-pytorch, no step is counted, and nothing happens while `beta` is 1.
        """
        engine = self._engine
        engine.prepare_to_write("update")
        decay = self.get_current_decay() if current_decay is None else current_decay
        decay = arguments.fraction("current_decay", decay)
        rates = [1 - decay]
        current = materialize(current_pytree)
        if getattr(self, "beta", None) == 1:
            return
        if ma_pytree is engine.view.tree:
            mean_step = rates[0] * engine.clock.step + decay * engine.mean_step()
            if engine.move(engine.plan_for(current), rates):
                engine.clock.mean_step = mean_step
            return
        # Some other tree of the caller's, which may hold the view's own leaves.
        with engine.reading():
            other = Engine(
                current, SuppliedStore(materialize(ma_pytree), self.coerce_dtype, rules=engine.store.rules), []
            )
            other.store.start(other.walk(current))
            other.clock, other.on_nonfinite, other.notices = engine.clock, engine.on_nonfinite, engine.notices
            other.move(Plan(other.walk(current), other.store), rates)

    # Reading it.

    @property
    def ema_pytree(self) -> Any:
        """The averaged tree, with the live tree's structure, array types and dtypes."""
        if torch.compiler.is_dynamo_compiling():
            return compiled.averaged_tree(self._engine)
        return self._engine.averaged_tree()

    ema_model = ema_pytree

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the averaged tree if it is callable, else return it."""
        tree = self.ema_pytree
        return tree(*args, **kwargs) if callable(tree) else tree

    def weights(self, dtype: torch.dtype | str | None = None, *, gather: bool = False) -> dict[str, Tensor]:
        """A copy of the average as `{path: tensor}`, in the live dtypes or with floats in `dtype`.

        With `gather`, shards become full tensors. Every rank must then make the call.
        """
        dtype = arguments.float_dtype("dtype", dtype)
        with self._engine.exporting() as (walk, store):
            return export.weights(walk, store, dtype, gather)

    def export(self, dtype: torch.dtype | str | None = None) -> Any:
        """An independent copy of the live tree as it is now, holding the average, in eval mode.

        It is safe to merge, cast, strip and publish. With `dtype`, floats are rounded once, from the store.
        """
        dtype = arguments.float_dtype("dtype", dtype)
        with self._engine.exporting() as (walk, store):
            return export.model(walk, store, dtype)

    @contextlib.contextmanager
    def swapped(self) -> Iterator[Any]:
        """Inside the block the live tree holds the average. Afterwards it has its own exact bits back.

        If it cannot have them back, the exception that is raised has them, as `weights`.
        """
        self._engine.warn_before_use()
        with self._engine.swapped() as tree:
            yield tree

    def copy_to(self, pytree: Any = None, keep: float = 0.0) -> None:
        """Write `keep * live + (1 - keep) * average` into the live tree, or into this one, for good."""
        engine, keep = self._engine, arguments.fraction("keep", keep)
        engine.warn_before_use()
        tree = self._tree(pytree)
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
            shared = {} if plan.tree is engine.live else export.shared_values(engine.walk(engine.live), store)
            plan.targets.write_for_good(keep, shared)

    def _tree(self, pytree: Any) -> Any:
        return self.pytree if pytree is None else materialize(pytree)


def _is_parameter_list(tree: Any) -> bool:
    return isinstance(tree, list | tuple) and all(isinstance(leaf, nn.Parameter) for leaf in tree)
