"""`Average`: the state of an average, and its update. Start reading at the method `Average._update`.

These terms recur throughout the package:

- The *live tree* is what the user trains. A *walk* of it gives each leaf a path.
- The *store* holds the averages, found by path, and the *clock* counts the steps. These two are the state.
- A *plan* pairs the live leaves with their averages, as one *pass* of kernels. It is kept while its *guard* holds.
- The *view* is the averaged model that users call. Its tensors are the store's own, or *mirrors*: casts of them, as for
  a bfloat16 model, which the pass writes too. To *take in* is to bring what the user has written there into the store.
- *Given* weights are those that the user has loaded into the average. No update may copy over them. While updates may
  copy, the view keeps checksums, its *marks*, which show whether weights were loaded into it.
- During a *swap*, the live tree holds the average in place of its own, *raw*, weights.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from . import schedules
from ._base import arguments, graphs, torch_private
from ._base.errors import names, warn
from ._base.interrupts import despite_interrupts
from ._read import modes, swap
from ._read.built import BuiltView
from ._read.marks import Marks
from ._read.supplied import SuppliedView
from ._read.view import View
from ._store import fitting, lag, moves, roles
from ._store.clock import Clock, Counts
from ._store.store import Store, Write, write_values
from ._tree import sharding
from ._tree.walk import Iterators, Walk, materialize
from ._update.notices import Notices
from ._update.plan import Plan
from ._update.stillness import Stillness

# What a live tree raises if it has changed in a way that the store cannot follow, or cannot be walked at all.
BROKEN_TREE = (TypeError, ValueError, RuntimeError)
# Each setting that can be assigned at any time, with the check of its value.
_SETTINGS: dict[str, Callable[[str, Any], Any]] = {
    "update_after_step": lambda setting, value: arguments.integer(setting, value, 0),
    "update_every": lambda setting, value: arguments.integer(setting, value, 1),
    "on_nonfinite": lambda setting, value: arguments.choice(setting, value, ("skip", "raise", "propagate")),
    "on_change": lambda setting, value: arguments.choice(setting, value, ("raise", "adapt")),
    "overlap": arguments.flag,
}


class Average:
    """A store and a clock that follow a live tree. All else that it has is derived, and is dropped when out of date.

    Everything is checked before anything is written, and a write that an interrupt cuts short is finished before the
    interrupt goes on. Its methods are private, since users meet it as the base of `EMAPytree` and `PostHocEMA`.

    Args:
        live: The live tree.
        store: An empty store, with the user's options.
        decays: A schedule for each average that the store keeps. Only `PostHocEMA` has several.
        supplied: The user's second tree, if that is to hold the average.
        **settings: Attributes to assign first. Each is checked as it would be in a later assignment.
    """

    update_after_step: int = 0
    """The steps of the warm-up, during which updates copy. It can be assigned."""
    update_every: int = 1
    """One update in this many is applied, and the others are only counted. It can be assigned."""
    on_nonfinite: str = "skip"
    """What an update does with a NaN or a new infinity: `"skip"`, `"raise"` or `"propagate"`. It can be assigned."""
    on_change: str = "raise"
    """What an update does if the tree's paths or shapes have changed: `"raise"` or `"adapt"`. It can be assigned."""
    overlap: bool = False
    """Whether updates run in the background. They do not while a view or a state is held. It can be assigned."""

    def __init__(
        self,
        live: Any,
        store: Store,
        decays: Sequence[Callable[[int], float]],
        supplied: SuppliedView | None = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        self._live = materialize(live)
        self._iterators: Iterators = {}  # The items of iterators in the live tree, which can be read only once.
        self._schedules = list(decays)
        self._start(store, Counts(), supplied)
        for setting, value in settings.items():
            setattr(self, setting, value)
        self._fit(self._walk(self._live))

    def _start(self, store: Store, counts: Counts, view: View | None) -> None:
        """Take this state, with nothing derived from it yet."""
        self._store = store
        self._clock = Clock(counts)
        self._view = view
        self._plan: Plan | None = None
        self._stillness: Stillness | None = Stillness()  # It looks once whether the live tree ever changes.
        self._notices = Notices()

    def __setattr__(self, attribute: str, value: Any) -> None:
        if attribute.startswith("_"):  # `nn.Module` would adopt the live tree as a submodule.
            object.__setattr__(self, attribute, value)
            return
        if attribute in _SETTINGS:
            value = _SETTINGS[attribute](attribute, value)
        if attribute in ("on_nonfinite", "overlap"):
            self._drop_plan()
        super().__setattr__(attribute, value)

    # Updating. docs/decay.md states this rule for users.

    def _update(self, tree: Any = None, decay: float | None = None) -> None:
        """Count a step, and apply it if it is due. A step that is not due does not look at the tree."""
        self._refuse_to_write("update")
        counts = self._counts()
        live = self._live if tree is None else materialize(tree)
        if counts.initted and counts.step % self.update_every:
            self._clock.set(counts._replace(step=counts.step + 1))
        else:
            self._apply_update(live, counts, counts.step + 1, decay)
        if live is not self._live:  # This comes last, so that a tree that was refused is not kept.
            self._live = live
        elif self._stillness is not None:
            self._watch_for_stillness(self._stillness, counts.step + 1)

    def _apply_update(self, live: Any, counts: Counts, step: int, decay: float | None = None) -> None:
        """The whole of one update: pair the leaves with their averages, find how far to move, move, and count."""
        if self._view is not None and self._view.marks:  # The user may have loaded weights into it.
            self._take_in()
            counts = self._counts()
        plan = self._current_plan(live, may_drop=True)
        t, n, u = counts.tick(step, self.update_after_step)
        if t <= 0 or not counts.initted:  # The first update copies, and so do those of the warm-up.
            rates = [1.0] * len(self._schedules)
        elif decay is not None:  # Only `EMAPytree` takes a decay, and it has one schedule.
            rates = [1 - decay]
        else:
            rates = [schedules._rate(schedule, t, n, u) for schedule in self._schedules]
        if counts.is_given or min(rates) < schedules._FLOAT32_LEAST_RATE:
            self._check_rates(rates, counts, u, decay)
        self._move(plan, rates, counts.after_update(step, n, u, rates[0]), is_first=not counts.initted)

    def _move(self, plan: Plan, rates: Sequence[float], counts: Counts, is_first: bool = False) -> None:
        """Do `average += rate * (live - average)` and set the clock. An interrupt lets both finish first."""
        view = self._view
        done: list[object] = []  # The parts of the pass that have run. A second attempt makes only the others.

        def attempt() -> None:
            plan.run(rates, counts.passes - 1, done)
            self._clock.set(counts)
            if view is not None:
                view.after_update()

        if swap.OPEN or plan.adapters:  # Otherwise the tree can hold nothing but its raw weights.
            self._refuse_if_not_raw(plan, "update")
        try:
            plan.prepare(is_first)
            if view is not None:
                view.before_update()
            despite_interrupts(attempt)
        finally:
            plan.release()
        if view is not None and (view.marks or not counts.updates):
            self._mark_view()
        if plan.overlaps and self._clock.is_shown():  # A state that the user holds must be of one moment.
            plan.wait()
        if (path := plan.take_skipped(wait=False)) is not None:
            self._notices.of_skipping(path)

    def _check_rates(self, rates: Sequence[float], counts: Counts, u: int, decay: float | None) -> None:
        """Refuse to copy over weights that the user gave, and warn of a rate that float32 would round away."""
        if counts.is_given and rates[0] == 1 and not self._asks_for_copies(decay):
            raise RuntimeError(
                f"This update would copy the live weights over the weights that the average was given, since it comes "
                f"in the warm-up or at the start of the schedule. Say how many steps lie behind those weights: "
                f"ema.load_weights(weights, step=...), with a step above {self.update_after_step}. Or build the "
                f"average with a constant decay, such as schedule=0.999. To let go of them, call ema.restart()."
            )
        schedule = self._schedules[0]
        is_lasting = u == 1 or (decay is None and schedules._is_formula(schedule))
        # A decay that only ends near 1, as a teacher's does, is meant to stop the average.
        if 0 < min(rates) < schedules._FLOAT32_LEAST_RATE and is_lasting and not schedules._comes_to_rest(schedule):
            self._notices.of_resolution(min(rates), self._store)

    def _asks_for_copies(self, decay: float | None) -> bool:
        """Whether the user has chosen a decay of 0, as for a target network with hard updates."""
        return decay == 0 or (decay is None and self._schedules[0] == schedules.Constant(0))

    def _refuse_if_not_raw(self, plan: Plan, action: str) -> None:
        """Raise if a tree holds something else than its training weights now."""
        if swap.OPEN:
            swap.refuse_inside(self, action, plan.walk())
        modes.refuse_if_merged(plan.averaged_adapters, action)

    def _refuse_to_write(self, action: str) -> None:
        if graphs.is_capturing():
            raise graphs.capture_error(action)
        if swap.OPEN:
            swap.refuse_inside(self, action)

    def _overwrite(self, store: Store, writes: list[Write], counts: Counts) -> None:
        """Take this store, write checked values into it and set the clock: all of it, whatever interrupts."""
        self._drop_plan()

        def attempt() -> None:
            if self._view is not None and store is not self._store:
                self._view.follow(self._walk(self._live), store)
            self._store = store
            write_values(writes)
            self._clock.set(counts)
            self._restart_stillness()
            if self._view is not None:
                self._view.show_store()
            self._mark_view()

        despite_interrupts(attempt)

    # Keeping the store, the view and the plan fitted to the live tree.

    def _current_plan(self, live: Any, may_drop: bool = False) -> Plan:
        """A plan of `live`, which is or is about to be the live tree. The store and the view follow that tree.

        Only with `may_drop` does `on_change="adapt"` let go of averages, since a mere read must lose nothing.
        """
        if self._view is not None and not self._view.holds():
            self._take_in()
        plan = self._plan
        if plan is not None and plan.follows(live):
            return plan

        del plan  # It holds the old leaves, whose memory the new plan may need.
        self._take_in()
        self._drop_plan()
        walk = self._walk(live)
        may_adapt = self.on_change == "adapt" and not any(each.has_written(walk) for each in swap.OPEN)
        if not may_adapt or (not may_drop and moves.lost(self._store, walk)):
            self._store.check(walk)
        self._fit(walk)
        self._plan = self._plan_of(walk)
        return self._plan

    def _fit(self, walk: Walk) -> None:
        """Give the store and the view the form of this tree, whatever has changed in it."""
        self._drop_plan()
        self._take_store(self._fitted(walk))
        walk.forget_other_iterators()
        if self._view is None:
            return
        try:
            self._view.follow(walk, self._store)
        except RuntimeError as error:
            self._give_up_view(f"earlier references to ema.ema_pytree are no longer kept current. {error}")
        self._mark_view()

    def _take_store(self, store: Store) -> None:
        """A state that the user holds must be of one moment. If some of its averages stay behind, all of it does."""
        is_own_memory = not isinstance(self._view, SuppliedView)
        if is_own_memory and self._clock.is_shown() and not store.has_tensors_of(self._store):
            store = store.apart_from(self._store)
            self._clock = Clock(self._counts())
        self._store = store

    def _fitted(self, walk: Walk, thaw: Collection[str] = ()) -> Store:
        if self._view is None:
            return fitting.fitted(self._store, walk, thaw=thaw)
        return self._view.fitted(self._store, walk, thaw)

    def _plan_of(self, walk: Walk) -> Plan:
        return Plan(walk, self._store, self._view, self.on_nonfinite, overlap=self.overlap)

    def _plan_for(self, tree: Any) -> Plan:
        """A plan that reads any tree. The store follows that tree only if it is the live one."""
        self._take_in()
        if tree is self._live:
            return self._current_plan(tree)
        walk = Walk(tree)
        self._store.check(walk)
        if numbers := self._store.by_path.keys() - walk.leaves.keys():
            raise ValueError(f"The tree has a Python number for {names(sorted(numbers))}. Make it an array.")
        return self._plan_of(walk)

    def _drop_plan(self) -> None:
        self._finish_updates()
        self._plan = None

    def _finish_updates(self) -> None:
        """Wait for an update in the background and for the devices, and say if those have left something out."""
        if self._plan is not None and (path := self._plan.take_skipped(wait=True)) is not None:
            self._notices.of_skipping(path)

    def _walk(self, tree: Any) -> Walk:
        return Walk(tree, self._iterators)

    def _take_in(self) -> None:
        """End an update in the background, and take in the view's edits. Call it before using the store's values."""
        if self._plan is not None:
            self._plan.wait()
        view = self._view
        if view is None:
            return
        if not view.holds():
            self._drop_plan()
        if cause := view.take_in(self._store):
            self._give_up_view(
                f"{cause} in ema.ema_pytree, so that tree is no longer kept current. The average goes on, and "
                f"ema.ema_pytree gives a new view. To strip or reshape the averaged model, use ema.export()."
            )
        elif view.marks:
            self._take_in_loads(view.marks)

    def _take_in_loads(self, marks: Marks) -> None:
        """Weights that the user has put into the view are where the average starts. A copy may replace equal ones."""
        are_new = marks.were_overwritten()
        if not are_new and not marks.was_loaded():
            return
        if counts := self._clock.as_set():  # Otherwise a whole state has been filled in place.
            self._clock.set(counts.with_given_weights() if are_new else counts._replace(initted=1))
        self._mark_view()

    def _mark_view(self) -> None:
        """While the next update may copy, note the view's values, to tell whether the user loads weights into it."""
        if self._view is None:
            return
        counts = self._counts()
        may_copy_over_weights = not counts.initted or not (counts.updates or self._asks_for_copies(None))
        self._view.set_marks(may_copy_over_weights)

    def _give_up_view(self, warning: str) -> None:
        if self._view is not None:
            self._view.give_up()
        self._view = None
        self._drop_plan()
        warn(warning)

    # The three ways of reading the average: the view, a copy, and a swap.

    def _averaged_tree(self) -> Any:
        """The view's tree, which is built at the first call and checked at each."""
        if torch_private.is_in_transform():  # torch.func would wrap the tensors that the view makes and keeps.
            with torch_private.outside_transforms():
                return self._averaged_tree()
        if isinstance(self._view, SuppliedView):
            return self._view.tree
        plan = self._current_plan(self._live)
        if plan.adapters:
            modes.refuse_if_merged_by_hand(plan.adapters, "run the average")
        if self._view is None:
            graphs.refuse_first_view()
            self._drop_plan()
            self._view = BuiltView(plan.walk().again(), self._store)
            self._mark_view()
        if self._stillness is not None:
            self._warn_if_still()
        return self._view.current(plan.walk)

    def _read(self) -> tuple[Walk, Store]:
        """A walk of the live tree, and the store. That follows the tree if it can, and is given in any case."""
        self._take_in()  # This is outside the blocks, since an update's own error must not pass for a broken tree.
        with contextlib.suppress(*BROKEN_TREE):
            self._current_plan(self._live)
        with contextlib.suppress(*BROKEN_TREE):
            return self._walk(self._live), self._store
        return Walk(None), self._store

    @contextlib.contextmanager
    def _swapped(self, *, writes: bool = True, is_saved: bool = False) -> Iterator[swap.Swap]:
        """`swap.swapped`, for the live tree."""
        plan = self._plan_for(self._live)
        modes.refuse_if_merged_by_hand(plan.adapters, "swap the average in")
        with swap.swapped(self, plan.destinations(), writes=writes, is_saved=is_saved) as opened:
            yield opened

    # The clock.

    def _counts(self) -> Counts:
        """The counts. After torch.distributed.checkpoint has filled a state in place, they are that state's."""
        if counts := self._clock.as_set():
            return counts
        roles.check_settings(self._clock.settings(), self._role(), self._store)
        return self._clock.decoded(self._timing())

    def _timing(self) -> lag.Timing:
        return lag.Timing(self._schedules[0], self.update_after_step, self.update_every)

    def _role(self) -> str | None:
        """Which pipeline stage or experts this rank holds, if the ranks are known to hold different weights."""
        if not sharding.has_other_ranks():
            return None
        with contextlib.suppress(*BROKEN_TREE):
            return roles.role_of(self._walk(self._live), self._store)
        return None

    # When to warn.

    def _warn_before_use(self) -> None:
        """Say if the weights that are about to be evaluated or shipped are not a sound average."""
        self._take_in()
        self._finish_updates()
        self._warn_if_still()
        self._notices.of_age(self._counts(), self._timing())

    def _watch_for_stillness(self, watch: Stillness, step: int) -> None:
        if self._plan is not None and watch.note_update(self._plan.walk, self._store, step):
            self._warn_if_still()

    def _restart_stillness(self) -> None:
        if self._stillness is not None:
            self._stillness = Stillness()

    def _warn_if_still(self) -> None:
        watch, step = self._stillness, self._counts().step
        if watch is None or not watch.can_tell(step) or swap.OPEN or graphs.is_capturing():
            return
        self._stillness = None
        watch.warn_if_still(*self._read(), step)
