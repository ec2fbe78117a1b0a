"""`Engine`: the one owner of an average's state. Start reading here."""

import contextlib
import copy
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ._base import graphs, torch_private
from ._base.interrupts import despite_interrupts, finish_after
from ._kernels import Pass
from ._read import compiled, swap
from ._read.view import View
from ._read.view_base import NoView, SuppliedView
from ._store import checkpoint, lag
from ._store.clock import Clock
from ._store.store import Store
from ._store.supplied import SuppliedStore
from ._tree import sharding
from ._tree.walk import Iterators, Walk, materialize
from ._update import notices
from ._update.plan import Plan
from ._update.runners import Inline, Overlap
from .schedules import _is_formula, _rate

_DERIVED = ("plan", "view", "notices", "_finalizer", "before_tracing", "_settings_handed_out")


class Engine:
    """Owns the live tree, the settings, the store and the clock, and the plan, view and runner derived from them.

    Nothing else invalidates a plan or refreshes a view. Outside `update`, the store is reached through the two
    gates, `reading` and `rewriting`.
    """

    def __init__(self, live: Any, store: Store, schedules: Sequence[Callable[[int], float]]) -> None:
        self.live = materialize(live)
        self.store = store
        self.schedules = list(schedules)  # One for each average that the store keeps.
        self.clock = Clock()
        self.update_after_step, self.update_every = 0, 1
        self.on_nonfinite, self.on_change = "propagate", "raise"
        self.iterators: Iterators = {}
        self.runner = Inline()
        self._start_derived()

    def _start_derived(self) -> None:
        self.plan: Plan | None = None
        self.view = SuppliedView(self.store) if isinstance(self.store, SuppliedStore) else NoView()
        self.notices = notices.Notices()
        self._settings_handed_out: Tensor | None = None
        self._finalizer = weakref.finalize(self, self.runner.forget)
        self.before_tracing = compiled.preparation(weakref.ref(self))

    def __getstate__(self) -> dict[str, Any]:
        with self.reading():
            state = {**vars(self), "clock": Clock(**{**vars(self.clock), "handed_out": {}})}
        return {key: value for key, value in state.items() if key not in _DERIVED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_derived()  # No walk: an average inside its own model is unpickled before that is whole.

    # The rule of docs/schedules.md.

    def update(self, tree: Any = None, decay: float | None = None) -> None:
        clock = self.clock
        if clock.handed_out or swap.OPEN or self.runner.error or graphs.is_capturing():
            self.prepare_to_write("update")
        live = self.live if tree is None else materialize(tree)
        if not clock.initted or clock.step % self.update_every == 0:
            self.apply(live, clock.step + 1, decay)
        else:
            clock.step += 1
        self.live = live

    def apply(self, live: Any, step: int, decay: float | None = None) -> None:
        """Make the update of this step: a copy until the warm-up has ended, and then a lerp."""
        t, n, u = self.clock.counts(step, self.update_after_step)
        if t <= 0 or not self.clock.initted:
            rates = [1.0] * len(self.schedules)
            self.notices.copying(self.update_after_step)
        elif decay is not None:
            rates = [1 - decay]
        else:
            rates = []
            for schedule in self.schedules:  # A comprehension would be one more call.
                rates.append(_rate(schedule, t, n, u))
        plan = self.current_plan(live, may_drop=True)
        if plan.frozen and plan.has_thawed():
            plan = self._answer_thawing(plan)
        if plan.adapters:
            self.notices.if_merged(plan, self.store)
        mean_step = self._mean_step_after(step, rates[0], decay)
        if not self.move(plan, rates, (step, n, u, mean_step)):
            self.track_mean_step()
            self.clock.step = step

    def _mean_step_after(self, step: int, rate: float, decay: float | None) -> float | None:
        """The mean step once this update is applied, or None if that still follows from the settings."""
        follows_formula = decay is None and _is_formula(self.schedules[0])
        starts_late = step > 1 and not self.clock.initted
        if self.clock.mean_step is None and follows_formula and not starts_late:
            return None
        return rate * step + (1 - rate) * self.mean_step()

    def move(
        self, plan: Plan, rates: Sequence[float], counts: tuple[int, int, int, float | None] | None = None
    ) -> bool:
        """Move the averages toward a plan's tree, and count the step: both or neither, whatever interrupts.

        `counts` are the step, its `n` and `u`, and the mean step. False if `on_nonfinite` had the update skipped.
        """
        clock, view = self.clock, self.view
        try:
            if swap.OPEN:
                swap.refuse_inside(self, "update", plan.walk)
            for rate in rates:
                if 0 < rate < plan.least_rate:
                    self.notices.rate_too_small(rate, self.store)
            work = plan.work(view.mirrors)
            if self.on_nonfinite != "propagate" and (where := plan.find_nonfinite(work)):
                notices.nonfinite(where, self.on_nonfinite)
                return False
            if plan.gathering:
                sharding.before_update(plan.gathering)
            view.before_update(clock.initted)
            seed = clock.passes
            done: list[Any] = []
            try:  # `despite_interrupts`, less a call.
                self._write(work, rates, seed, done, counts)
            except BaseException as error:
                finish_after(error, self._write, work, rates, seed, done, counts)
                raise
            if view.reacts_to_mode:
                self.runner.wait()  # `after_update` calls the layers' own code, which must not run beside the user's.
            return True
        finally:
            if not plan.reusable:
                plan.release()

    def _write(self, work: Pass, rates: Sequence[float], seed: int, done: list[Any], counts: Any) -> None:
        clock = self.clock
        self.runner.run(work, rates, seed, done, self.view.after_update)
        clock.passes = seed + 1
        if counts:
            clock.step, clock.gap, clock.updates, clock.mean_step = counts
            clock.applied_at, clock.initted = clock.step, 1

    # The plan.

    def current_plan(self, live: Any, may_drop: bool = False) -> Plan:
        """A valid plan of the live tree, or of its successor, with no update in flight and the view linked.

        Only with `may_drop` does `on_change="adapt"` let go of averages: a mere read must lose nothing.
        """
        if self.runner.overlaps:
            self.runner.wait()
        self.view = self.view.checked()
        plan = self.plan
        if plan is not None and plan.tree is live and plan.guard is not None and plan.guard.is_valid():
            return plan
        self.plan = None  # Its pointers are void until it is rebound, and for good once the store follows the tree.
        if plan is None or not plan.rebind(live):
            plan = None
            self.view.copy_edits_to_store()
            walk = self.walk(live)
            if (
                self.on_change == "adapt"
                and not self.store.fits(walk)
                and (may_drop or not self.store.changes(walk)[1])
            ):
                swap.refuse_inside(self, "adapt", walk)
                self.store.adapt(walk)
            plan, self.iterators = Plan(walk, self.store), walk.iterators
            self.view = self.view.following(walk)
        elif plan.unstored and not self.view.follows_unstored(plan.unstored):
            self.view = self.view.following(plan.walk)
        self.plan = plan
        return plan

    def adapt(self, live: Any) -> None:
        """Accept this tree as the live one, whatever has changed in it."""
        with self.rewriting("adapt") as store:
            walk = self.walk(live)
            swap.refuse_inside(self, "adapt", walk)
            store.adapt(walk)
            self.live = live
        self.notices.given.discard("thawed")
        self.current_plan(live)

    def _answer_thawing(self, plan: Plan) -> Plan:
        if self.on_change == "adapt" and not isinstance(self.store, SuppliedStore):
            self.adapt(plan.tree)
            return self.current_plan(plan.tree)
        self.notices.thawed(plan, self.store)
        return plan

    def adapt_if_allowed(self) -> None:
        """With `on_change="adapt"`, what is saved or loaded has the shapes that the model has now."""
        if self.on_change == "adapt" and not swap.OPEN:
            with contextlib.suppress(TypeError, ValueError, RuntimeError):  # A broken model must not strand the store.
                if (plan := self.current_plan(self.live)).has_thawed():
                    self._answer_thawing(plan)

    def plan_for(self, tree: Any) -> Plan:
        """A plan that reads any tree. The store follows it only if it is the live one."""
        if tree is self.live:
            return self.current_plan(tree)
        with self.reading() as store:
            return Plan(self.walk(tree), store, is_live=False)

    def walk(self, tree: Any) -> Walk:
        return Walk(tree, self.iterators if tree is self.live else None)

    # The two gates.

    @contextlib.contextmanager
    def reading(self) -> Iterator[Store]:
        """No update is in flight, and what the user wrote to the view or the counters has been taken in."""
        self.runner.wait()
        self.read_back_counters()
        self.view = self.view.checked()
        self.view.copy_edits_to_store()
        self.store.look_up()
        yield self.store

    @contextlib.contextmanager
    def exporting(self) -> Iterator[tuple[Walk, Store]]:
        """`reading`, with a walk of the live tree. The store follows that tree if it can, and is given either way."""
        self.warn_before_use()
        self.runner.wait()
        try:
            walk = self.current_plan(self.live).walk
        except (TypeError, ValueError, RuntimeError):
            walk = self.walk_if_possible()
        with self.reading() as store:
            yield walk, store

    def walk_if_possible(self) -> Walk:
        try:
            return self.walk(self.live)
        except (TypeError, ValueError):
            return Walk(None)

    @contextlib.contextmanager
    def rewriting(self, action: str | None) -> Iterator[Store]:
        """Like `reading`, but the plan is dropped and the view refreshed afterwards.

        An `action` changes values, and is refused by that name inside a swap. Without one the store only moves.
        """
        if action:
            swap.refuse_inside(self, action)
            if graphs.is_capturing():
                raise graphs.capture_error(action)
        with self.reading() as store:
            try:
                yield store
            finally:
                despite_interrupts(self._drop_derived)

    def _drop_derived(self) -> None:
        self.plan = None
        self.runner.forget()
        self.view.forget_first_values()
        self.view.copy_from_store()

    def rewrite(self, action: str, values: Sequence[Any], clock: Clock | None = None) -> None:
        """Write checked values into the store and replace the clock: all of it, whatever interrupts."""
        with self.rewriting(action) as store:

            def write() -> None:
                store.write(values)
                self.clock, self.notices.holds_given_weights = clock or self.clock, False
                self._drop_derived()

            despite_interrupts(write)

    def prepare_to_write(self, action: str) -> None:
        """What even a skipped step must do: refuse in a swap or a capture, read the counters, raise a late error."""
        if graphs.is_capturing():
            raise graphs.capture_error(action)
        swap.refuse_inside(self, action)
        self.read_back_counters()
        self.clock.handed_out.clear()
        self.store.copies_handed_out = []
        if self.runner.error:
            self.runner.wait()

    def read_back_counters(self) -> Clock:
        if self.clock.handed_out and self.clock.read_back(self.update_after_step, self.update_every):
            # A state was loaded through the tensors of `state_dict()`.
            self.runner.wait()
            self.view = self.view.checked(keep_edits=False)
            self.store.take_back_copies()
            self._drop_derived()
            self._read_back_mean_step()
        return self.clock

    def hand_out_settings(self, settings: Tensor) -> Tensor:
        """The tensor to put into a state. It is remembered, since a load in place writes the mean step into it."""
        if self._settings_handed_out is None or not torch.equal(self._settings_handed_out, settings):
            self._settings_handed_out = settings
        return self._settings_handed_out

    def _read_back_mean_step(self) -> None:
        with checkpoint.recorded_settings({"settings": self._settings_handed_out}) as saved:
            self.clock.mean_step = lag.saved_mean_step(saved, self.clock.step, self.timing())

    # How old the average is.

    def timing(self) -> lag.Timing:
        return lag.Timing(self.schedules[0], self.update_after_step, self.update_every)

    def mean_step(self) -> float:
        if self.clock.mean_step is None:
            return self.timing().mean_step(self.clock.step)
        return self.clock.mean_step

    def track_mean_step(self) -> None:
        """Call before the run departs from its settings, or they change. The mean step no longer follows from them."""
        if self.read_back_counters().initted:
            self.clock.mean_step = self.mean_step()

    # Putting the average into the live tree.

    @contextlib.contextmanager
    def swapped(self, write_average: bool = True) -> Iterator[Any]:
        """Back the live tree up, write the average into it unless told not to, and restore it after the block."""
        plan = self.current_plan(self.live)
        plan.refuse_if_merged()
        targets = plan.targets
        if not write_average:
            targets = copy.copy(targets)
            vars(targets)["write_average"] = lambda: None
        with self.reading():
            opened = swap.Swap(self, targets, plan.is_valid)
        try:
            try:
                opened.enter()
                yield self.live
            finally:
                despite_interrupts(opened.restore)
        finally:  # An interrupt may come just before the first attempt.
            despite_interrupts(opened.restore)

    # The rest of the derived state.

    def averaged_tree(self) -> Any:
        if torch_private.is_in_transform():  # torch.func would wrap the tensors that the view makes and keeps.
            with torch_private.outside_transforms():
                return self.averaged_tree()
        if self.clock.handed_out:
            self.read_back_counters()
        if type(self.view) is SuppliedView:
            self.runner.wait()
        else:
            plan = self.current_plan(self.live)
            if plan.adapters:
                plan.refuse_if_merged()
            if type(self.view) is NoView:
                graphs.refuse_first_view()
                self.view = View(self, self.store, plan.walk)
        if not self.clock.initted:
            self.view.note_first_values(self.store)
        return self.view.current(self)

    def live_devices(self) -> set[torch.device]:
        return {slot.spec.device for slot in self.store.slots}

    def has_view(self) -> bool:
        return isinstance(self.view, View)

    def set_overlap(self, overlap: bool) -> None:
        if overlap != self.runner.overlaps:
            self.runner.wait()
            self.use_runner(Overlap() if overlap else Inline())
            self.view.wait_for(self.runner)

    def use_runner(self, runner: Inline) -> None:
        self._finalizer()
        self.runner.overlaps = False  # The hooks that wait for it may outlast it.
        self.runner, self._finalizer = runner, weakref.finalize(self, runner.forget)

    def set_counter(self, counter: str, value: int) -> None:
        clock = self.read_back_counters()
        if counter == "step" and value != clock.step:
            clock.jump_to(value, self.update_after_step, self.update_every)
        elif counter == "initted":
            clock.initted = int(bool(value))

    def is_averaging(self) -> bool:
        clock = self.read_back_counters()
        return bool(clock.initted) and clock.applied_at >= self.update_after_step

    def warn_if_not_averaged(self, old_copy_too: bool = True) -> None:
        warm_up = self.update_after_step if old_copy_too else 0
        notices.if_not_averaged(self.read_back_counters(), warm_up, self.update_every)

    def warn_before_use(self) -> None:
        """Say if the weights that are about to be evaluated or shipped are not yet an average, or too old a one."""
        self.warn_if_not_averaged()
        self.warn_if_lagging()

    def warn_if_lagging(self) -> None:
        clock = self.read_back_counters()
        if clock.initted and not self.notices.lag_will_pass:
            self.notices.if_lagging(self.timing(), clock.step, clock.mean_step)
