"""`Engine`: the one owner of an average's state. Start reading here, with `Engine.update`.

These terms recur throughout the package:

- The *live tree* is what the user trains. A *walk* of it gives each leaf a path.
- The *store* holds the averages, found by path.
- A *plan* pairs the live leaves with their averages, as one *pass* of kernels. It is kept while the tree is unchanged.
- The *view* is the averaged model that users call. It is derived from the store, and built on first use.
- A *mirror* is the view's copy of an average in another dtype, as for a bfloat16 model. The pass writes it too.

An update goes from `update` through `apply` to `move`, and the arithmetic is in `Pass.run`. A read of the view is
`averaged_tree`. The view's tensors are the store's own memory or mirrors of it, so a read seldom copies a weight.
"""

import contextlib
import copy
import dataclasses
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ._base import graphs, torch_private
from ._base.interrupts import despite_interrupts
from ._kernels import Pass
from ._read import clone, compiled, swap
from ._read.view import View
from ._read.view_base import NoView, SuppliedView
from ._store import checkpoint, lag, roles
from ._store.clock import Clock, Tick
from ._store.store import Store
from ._store.supplied import SuppliedStore
from ._tree import sharding
from ._tree.walk import Iterators, Walk, materialize
from ._update import notices, whole
from ._update.plan import Plan
from ._update.runners import Inline, Overlap
from .schedules import _is_formula, _rate

# The attributes that `_start_derived` sets. A pickle leaves them out.
_DERIVED = ("plan", "view", "notices", "before_tracing", "_finalizer", "_settings_handed_out")
# What a live tree raises if it has changed in a way that the store cannot follow, or cannot be walked at all.
BROKEN_TREE = (TypeError, ValueError, RuntimeError)


class Engine:
    """Owns the live tree, the settings, the store and the clock, and the plan, view and runner derived from them.

    Nothing else invalidates a plan or refreshes a view. An update and a read of the view reach the store through
    `current_plan`, and all else through the two gates, `reading` and `rewriting`.
    """

    def __init__(self, live: Any, store: Store, schedules: Sequence[Callable[[int], float]]) -> None:
        self.live = materialize(live)
        self.store = store
        self.schedules = list(schedules)  # One for each average that the store keeps. Only `PostHocEMA` has several.
        self.clock = Clock()
        self.update_after_step = 0
        self.update_every = 1
        self.on_nonfinite = "propagate"
        self.on_change = "raise"
        self.iterators: Iterators = {}  # An iterator inside the live tree can be read only once, so its items are kept.
        self.runner = Inline()
        self._start_derived()

    def _start_derived(self) -> None:
        self.plan: Plan | None = None
        # `NoView` does nothing. It stands in until the first read builds a `View`, and again if that one is given up.
        self.view = SuppliedView(self.store) if isinstance(self.store, SuppliedStore) else NoView()
        self.notices = notices.Notices()
        self.before_tracing = compiled.preparation(weakref.ref(self))
        self._settings_handed_out: Tensor | None = None
        # An update in the background must end before the memory that it uses is freed.
        self._finalizer = weakref.finalize(self, self.runner.forget)

    def __getstate__(self) -> dict[str, Any]:
        with self.reading():
            state = {key: value for key, value in vars(self).items() if key not in _DERIVED}
            state["clock"] = dataclasses.replace(self.clock, handed_out={})
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        # The live tree is not walked here: an average inside its own model is unpickled before that model is whole.
        vars(self).update(state)
        self._start_derived()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Engine":
        """Copy the live tree too. Left to `deepcopy`, a patched `forward` would go on running the original."""
        walk = self.walk_if_possible()
        # If the caller's deepcopy has reached the model first, that copy is the caller's, and may be unfinished.
        copies_the_model = not any(id(root) in memo for root in walk.roots)
        new = Engine.__new__(Engine)
        memo[id(self)] = new
        new.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        if copies_the_model:
            clone.finish_deep_copy(walk, memo)
        return new

    # Updating. docs/schedules.md states this rule for users.

    def update(self, tree: Any = None, decay: float | None = None) -> None:
        """Count a step, and apply it if it is due. A step that is not due does not look at the tree."""
        self.prepare_to_write("update")
        live = self.live if tree is None else materialize(tree)
        step = self.clock.step + 1
        if self.clock.is_due(self.update_every):
            self.apply(live, step, decay)
        else:
            self.clock.count(step)
        self.live = live  # This comes last, so that a tree that was refused does not become the live one.

    def apply(self, live: Any, step: int, decay: float | None = None) -> None:
        """The whole of one update: find how far to move, pair the leaves with their averages, move, and count."""
        tick = self.clock.tick(step, self.update_after_step)
        rates = self._rates(tick, decay)
        mean_step = self._mean_step_after(step, rates[0], decay)
        plan = self._plan_for_update(live)
        has_moved = self.move(plan, rates, count=lambda: self.clock.count(step, tick, mean_step))
        if not has_moved:  # `on_nonfinite` had it skipped, so it counts like a step that was not due.
            self.track_mean_step()
            self.clock.count(step)

    def _rates(self, tick: Tick, decay: float | None) -> list[float]:
        """`1 - decay` for each schedule. A rate of 1 is a copy, as in the first update and during the warm-up."""
        if tick.t <= 0 or not self.clock.initted:
            self.notices.if_copy_overwrites(self.update_after_step)
            return [1.0] * len(self.schedules)
        if decay is not None:  # Only `EMAPytree` takes a decay, and it has one schedule.
            return [1 - decay]
        return [_rate(schedule, *tick) for schedule in self.schedules]

    def move(self, plan: Plan, rates: Sequence[float], count: Callable[[], None] = lambda: None) -> bool:
        """Do `average += rate * (live - average)` for a plan's leaves, and call `count`: both, or neither.

        Returns False if `on_nonfinite` had the update skipped.
        """
        try:
            if swap.OPEN:  # The tree may hold some other average, which must not be taken for training weights.
                swap.refuse_inside(self, "update", plan.walk)
            self.notices.if_too_small(rates, plan, self.store)
            work = plan.work(self.view.mirrors)
            if self._is_stopped_by_nonfinite(plan, work):
                return False
            if plan.gathering:  # FSDP and ZeRO may need their shards made current before those are read.
                sharding.before_update(plan.gathering)
            self.view.before_update(self.clock.initted)
            whole.run_and_count(self.runner, work, rates, self.view, self.clock, count)
            if self.view.reacts_to_mode:
                self.runner.wait()  # The view calls its layers' own code, which must not run beside the user's.
            return True
        finally:
            if not plan.reusable:
                plan.release()

    def _is_stopped_by_nonfinite(self, plan: Plan, work: Pass) -> bool:
        """Carry out `on_nonfinite`: False to go on, True to skip, or an error. _module.py lists the valid policies."""
        if self.on_nonfinite == "propagate":
            return False
        where = plan.find_nonfinite(work)
        if where:
            notices.raise_or_warn_of_nonfinite(where, self.on_nonfinite)
        return bool(where)

    def prepare_to_write(self, action: str) -> None:
        """What even a skipped step must do: refuse in a swap or a capture, read the counters, raise a late error."""
        self._refuse_in_swap_or_capture(action)
        if self.clock.handed_out:  # The tensors of `ema.step` or `state_dict()` may have been written in place.
            self.read_back_counters()
            self.clock.handed_out.clear()
            self.store.copies_handed_out = []
        if self.runner.error:
            self.runner.wait()  # This raises what the last update raised in the background.

    def _refuse_in_swap_or_capture(self, action: str) -> None:
        if graphs.is_capturing():
            raise graphs.capture_error(action)
        swap.refuse_inside(self, action)

    # Keeping a plan that fits the live tree.

    def current_plan(self, live: Any, may_drop: bool = False) -> Plan:
        """A valid plan of `live`, which is or is about to be the live tree. The store and the view follow that tree.

        It takes the first of three roads that is open: the tree is unchanged, it has other leaves of the same form,
        or it is planned anew. Only with `may_drop` does `on_change="adapt"` let go of averages, since a mere read
        must lose nothing.
        """
        self.runner.wait()
        self.view = self.view.checked()  # This gives `NoView` if the user has altered the view past repair.
        plan = self.plan
        if plan is not None and plan.tree is live and plan.is_valid():
            return plan
        # The old plan's pointers are void. If what follows raises, the next call must not find that plan.
        self.plan = None
        if plan is not None and plan.rebind(live):
            if plan.unstored and not self.view.follows_unstored(plan.unstored):
                self.view = self.view.following(plan.walk)
        else:
            del plan  # It holds the old leaves, whose memory the new plan may need.
            plan = self._new_plan(live, may_drop)
        self.plan = plan
        return plan

    def _new_plan(self, live: Any, may_drop: bool) -> Plan:
        self.view.copy_edits_to_store()
        walk = self.walk(live)
        if self._should_adapt(walk, may_drop):
            swap.refuse_inside(self, "adapt", walk)
            self.store.adapt(walk)
        plan = Plan(walk, self.store)
        self.iterators = walk.iterators
        self.view = self.view.following(walk)
        return plan

    def _should_adapt(self, walk: Walk, may_drop: bool) -> bool:
        if self.on_change != "adapt" or self.store.fits(walk):
            return False
        if may_drop:
            return True
        _, lost = self.store.changes(walk)
        return not lost

    def _plan_for_update(self, live: Any) -> Plan:
        """`current_plan`, with a look at the two changes that leave a tree's form as it is.

        A frozen parameter *thaws* when it comes to need gradients. An adapter is *merged* when added into its weight.
        """
        plan = self.current_plan(live, may_drop=True)
        if plan.frozen and plan.has_thawed():
            plan = self._answer_thawing(plan)
        if plan.adapters:
            self.notices.if_merged(plan, self.store)
        return plan

    def _answer_thawing(self, plan: Plan) -> Plan:
        """Parameters that `trainable_only` left out now need gradients. Take them in if allowed, or else warn."""
        if self.on_change == "adapt" and not isinstance(self.store, SuppliedStore):
            self.adapt(plan.tree)
            return self.current_plan(plan.tree)
        self.notices.thawed(plan, self.store)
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

    def adapt_if_allowed(self) -> None:
        """With `on_change="adapt"`, what is saved or loaded has the shapes that the model has now."""
        if self.on_change != "adapt" or swap.OPEN:
            return
        with contextlib.suppress(*BROKEN_TREE):  # The average must still be saved.
            plan = self.current_plan(self.live)
            if plan.has_thawed():
                self._answer_thawing(plan)

    def plan_for(self, tree: Any) -> Plan:
        """A plan that reads any tree. The store follows that tree only if it is the live one."""
        if tree is self.live:
            return self.current_plan(tree)
        with self.reading() as store:
            return Plan(self.walk(tree), store, is_live=False)

    def walk(self, tree: Any) -> Walk:
        return Walk(tree, self.iterators if tree is self.live else None)

    def walk_if_possible(self) -> Walk:
        """A walk of the live tree, or an empty one if that tree cannot be walked."""
        try:
            return self.walk(self.live)
        except (TypeError, ValueError):
            return Walk(None)

    def role(self) -> str | None:
        """Which pipeline stage or experts this rank holds, if the ranks are known to hold different weights."""
        if not sharding.has_other_ranks():
            return None
        return roles.role_of(self.walk_if_possible(), self.store)

    # The two gates to the store.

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
    def rewriting(self, action: str | None) -> Iterator[Store]:
        """Like `reading`, but the plan is dropped and the view refreshed afterwards.

        An `action` changes values, and is refused by that name inside a swap. Without one the store only moves.
        """
        if action:
            self._refuse_in_swap_or_capture(action)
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
                if clock is not None:
                    self.clock = clock
                self.notices.holds_given_weights = False
                self._drop_derived()

            despite_interrupts(write)

    # The three ways of reading the average: the view, a copy, and a swap.

    def averaged_tree(self) -> Any:
        """The view's tree, which is built at the first call and checked at each."""
        if torch_private.is_in_transform():  # torch.func would wrap the tensors that the view makes and keeps.
            with torch_private.outside_transforms():
                return self.averaged_tree()
        self.read_back_counters()
        if type(self.view) is SuppliedView:  # The user's own tree is the store, so there is nothing to derive.
            self.runner.wait()
        else:
            plan = self.current_plan(self.live)  # A view that exists is checked here, and follows the live tree.
            if plan.adapters:
                plan.refuse_if_merged()
            if type(self.view) is NoView:
                graphs.refuse_first_view()
                self.view = View(self, self.store, plan.walk)
        if not self.clock.initted:  # The first update copies, and warns if that overwrites what was put in the view.
            self.view.note_first_values(self.store)
        return self.view.current(self)

    def has_view(self) -> bool:
        return isinstance(self.view, View)

    @contextlib.contextmanager
    def exporting(self) -> Iterator[tuple[Walk, Store]]:
        """`reading`, with a walk of the live tree. The store follows that tree if it can, and is given either way."""
        self.warn_before_use()
        self.runner.wait()  # Outside the `try`, since an update's own error must not pass for a broken tree.
        try:
            walk = self.current_plan(self.live).walk
        except BROKEN_TREE:
            walk = self.walk_if_possible()
        with self.reading() as store:
            yield walk, store

    @contextlib.contextmanager
    def swapped(self, write_average: bool = True) -> Iterator[Any]:
        """Back the live tree up, write the average into it unless told not to, and restore it after the block."""
        plan = self.current_plan(self.live)
        plan.refuse_if_merged()
        targets = plan.targets
        with self.reading():
            opened = swap.Swap(self, targets, plan.is_valid)
        try:
            try:
                opened.enter(write_average)
                yield self.live
            finally:
                despite_interrupts(opened.restore)
        finally:  # An interrupt may come between the block and the first attempt to restore.
            despite_interrupts(opened.restore)

    def live_devices(self) -> set[torch.device]:
        return {slot.spec.device for slot in self.store.slots}

    # Where updates run.

    def set_overlap(self, overlap: bool) -> None:
        if overlap != self.runner.overlaps:
            self.runner.wait()
            self.use_runner(Overlap() if overlap else Inline())
            self.view.wait_for(self.runner)

    def use_runner(self, runner: Inline) -> None:
        self._finalizer()
        self.runner.overlaps = False  # The view's hooks still hold the old runner, and must no longer wait for it.
        self.runner = runner
        self._finalizer = weakref.finalize(self, runner.forget)

    # Counters that the user sets, directly or through the tensors that were handed out.

    def set_counter(self, counter: str, value: int) -> None:
        clock = self.read_back_counters()
        if counter == "step" and value != clock.step:
            clock.jump_to(value, self.update_after_step, self.update_every)
        elif counter == "initted":
            clock.initted = int(bool(value))

    def read_back_counters(self) -> Clock:
        """The clock, after taking in what was written to the tensors of `state_dict()` or to `ema.step`."""
        if self.clock.handed_out and self.clock.read_back(self.update_after_step, self.update_every):
            self._finish_load_in_place()
        return self.clock

    def _finish_load_in_place(self) -> None:
        """torch.distributed.checkpoint has filled the tensors of `state_dict()`, and has called nothing of ours."""
        self.runner.wait()
        self.view = self.view.checked(keep_edits=False)
        self.store.take_back_copies()
        self._drop_derived()
        with checkpoint.recorded_settings({"settings": self._settings_handed_out}) as saved:
            self.clock.mean_step = lag.saved_mean_step(saved, self.clock.step, self.timing())
        roles.check_settings(saved, self.role(), self.store)

    def hand_out_settings(self, settings: Tensor) -> Tensor:
        """The tensor to put into a state. It is remembered, since a load in place writes the mean step into it."""
        if self._settings_handed_out is None or not torch.equal(self._settings_handed_out, settings):
            self._settings_handed_out = settings
        return self._settings_handed_out

    # How old the average is, and whether it is fit for use. _store/lag.py defines the mean step.

    def timing(self) -> lag.Timing:
        return lag.Timing(self.schedules[0], self.update_after_step, self.update_every)

    def mean_step(self) -> float:
        if self.clock.mean_step is None:
            return self.timing().mean_step(self.clock.step)
        return self.clock.mean_step

    def _mean_step_after(self, step: int, rate: float, decay: float | None) -> float | None:
        """The mean step once this update is applied, or None if that still follows from the settings."""
        follows_formula = decay is None and _is_formula(self.schedules[0])
        starts_late = step > 1 and not self.clock.initted
        if self.clock.mean_step is None and follows_formula and not starts_late:
            return None
        return rate * step + (1 - rate) * self.mean_step()

    def track_mean_step(self) -> None:
        """Call before the run departs from its settings, or they change. The mean step no longer follows from them."""
        if self.read_back_counters().initted:
            self.clock.mean_step = self.mean_step()

    def is_averaging(self) -> bool:
        clock = self.read_back_counters()
        return bool(clock.initted) and clock.applied_at >= self.update_after_step

    def warn_before_use(self) -> None:
        """Say if the weights that are about to be evaluated or shipped are not yet an average, or too old a one."""
        self.warn_if_not_averaged()
        self.warn_if_lagging()

    def warn_if_not_averaged(self, old_copy_too: bool = True) -> None:
        """Say if there has been no update. With `old_copy_too`, also if the average is a copy from the warm-up."""
        warm_up = self.update_after_step if old_copy_too else 0
        notices.if_not_averaged(self.read_back_counters(), warm_up, self.update_every)

    def warn_if_lagging(self) -> None:
        clock = self.read_back_counters()
        if clock.initted and not self.notices.lag_will_pass:
            self.notices.if_lagging(self.timing(), clock.step, clock.mean_step)
