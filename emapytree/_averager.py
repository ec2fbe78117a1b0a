"""What every kind of average does: count steps, keep a plan, and apply updates."""

import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import _errors, _swap, _tree
from ._errors import warn
from ._hooks import StepHook, innermost
from ._module import StoreModule
from ._overlap import Overlap
from ._plan import Plan
from ._store import Store
from ._view import View


class Averager(StoreModule):
    update_every: int
    update_after_step: int
    on_nonfinite: str
    _live: Any
    _plan: Plan | None
    _view: View | None
    _hooks: list[StepHook]
    _warned: set[str]

    def __init__(
        self, pytree: Any, store: Store, warm_up: int, update_every: int, on_nonfinite: str, overlap: bool
    ) -> None:
        super().__init__(store)
        self.update_after_step = warm_up
        self.update_every = update_every
        self.on_nonfinite = on_nonfinite
        self._overlap = Overlap() if _errors.flag("overlap", overlap) else None
        self._iterators: _tree.Listed = {}
        # Set through the dict, or nn.Module would adopt a live module as a child.
        vars(self)["_live"] = _tree.listed(pytree)
        store.add(self._walk(self._live))
        self._start()

    def _start(self) -> None:
        vars(self).update(_plan=None, _view=None, _hooks=[], _warned=set())
        if self._overlap:
            weakref.finalize(self, self._overlap.join)

    def __getstate__(self) -> dict[str, Any]:
        self._settle()
        return {**vars(self), "_plan": None, "_view": None, "_hooks": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start()

    def __setattr__(self, attribute: str, value: Any) -> None:
        if attribute in ("update_every", "update_after_step"):
            value = _errors.integer(attribute, value, int(attribute == "update_every"))
        elif attribute == "on_nonfinite" and value not in ("propagate", "skip", "raise"):
            raise ValueError(f"on_nonfinite must be 'propagate', 'skip' or 'raise', but is {value!r}.")
        elif attribute in ("step", "initted"):
            self._clock.lend(attribute).fill_(_errors.integer(attribute, int(value), 0))
            return
        super().__setattr__(attribute, value)

    @property
    def pytree(self) -> Any:
        """The live tree."""
        return self._live

    @property
    def step(self) -> Tensor:
        """The number of `update()` calls, as a 0-dim tensor."""
        return self._clock.lend("step")

    @property
    def initted(self) -> Tensor:
        """Whether the average has been updated, reset or loaded, as a 0-dim tensor."""
        return self._clock.lend("initted")

    def update(self, pytree: Any = None) -> None:
        """Count a step, and apply it if it is due. A tree passed here becomes the live tree."""
        if torch.compiler.is_dynamo_compiling():  # Step out of the trace: the plan works on real memory.
            return torch.compiler.disable(Averager.update)(self, pytree)  # type: ignore[no-any-return]
        clock = self._clock
        if clock.lent or _swap.ACTIVE or (self._overlap and self._overlap.error):
            self._ready("update")
        live = self._live if pytree is None else _tree.listed(pytree)
        if not clock.initted or clock.step % self.update_every == 0:
            self._advance(live, clock.step + 1)
        clock.step += 1
        if pytree is not None:
            vars(self)["_live"] = live

    def _advance(self, live: Any, step: int) -> None:
        """Apply the update of this step: a copy until the warm-up has ended, and then a lerp."""
        clock = self._clock
        t, n, u = clock.counts(step, self.update_after_step)
        weights = self._weights(t, n, u) if clock.initted and t > 0 else [1.0] * self._store.copies
        if self._write(self._planned(live), weights):
            clock.initted, clock.applied_at, clock.gap, clock.updates = 1, step, n, u

    def _weights(self, t: int, n: int, u: int) -> Sequence[float]:
        """`1 - decay` for each average that the store keeps."""
        raise NotImplementedError

    def _write(self, plan: Plan, weights: Sequence[float]) -> bool:
        """Move the averages toward a plan's tree. False if `on_nonfinite` had the update skipped."""
        clock, view = self._clock, self._view
        try:
            if _swap.ACTIVE:
                _swap.refuse_if_swapped(self, "update", plan.walk)
            if plan.frozen or 0 < min(weights) < plan.least_weight:
                self._warn_of_lost_updates(plan, min(weights))
            if self.on_nonfinite != "propagate" and (where := plan.find_nonfinite()):
                cause = f"{where} has a NaN or an infinity that its average does not"
                if self.on_nonfinite == "raise":
                    raise FloatingPointError(
                        f"{cause}. The average is unchanged. Restore the weights, or use on_nonfinite='skip'."
                    )
                warn(f"{cause}, so this update is skipped.")
                return False
            if self._overlap:
                self._overlap.start(plan, weights, clock.passes, view.refresh if view else None)
            else:
                plan.work.run(weights, clock.passes)
                if view:
                    view.refresh()
            clock.passes += 1
            return True
        finally:
            if not plan.lasting:
                plan.release()

    def _warn_of_lost_updates(self, plan: Plan, weight: float) -> None:
        if 0 < weight < plan.least_weight and "resolution" not in self._warned:
            warn(
                f"a decay of {1 - weight:.12g} is more than float32 can resolve, so most of each update is "
                f"rounded away. Pass dtype=torch.float64, or raise update_every and lower the decay."
            )
            self._warned.add("resolution")
        if "unfrozen" not in self._warned and any(leaf.requires_grad for leaf in plan.frozen):
            paths = sorted(path for path in self._store.frozen if plan.walk.leaves[path].requires_grad)
            warn(
                f"{_errors.names(paths)} now require gradients, but trainable_only left them out when they "
                f"were frozen, so they are not averaged. Give them the rule 'average', or drop trainable_only."
            )
            self._warned.add("unfrozen")

    def _settings(self) -> dict[str, str]:
        return {
            "update_after_step": str(self.update_after_step),
            "update_every": str(self.update_every),
            "dtype": str(self._store.dtype),
            "rules": str(self._store.rules),
        }

    def extra_repr(self) -> str:
        slots = self._store.slots
        counts = Counter(slot.rule for slot in slots) + Counter(share=len(self._store.shared))
        leaves = ", ".join(f"{rule}: {count}" for rule, count in counts.items())
        held = sum(tensor.nbytes for slot in slots for tensor in slot.tensors)
        try:
            kernel = "+".join(sorted(self._planned(self._live).kernel_names())) or "none"
        except (TypeError, ValueError, RuntimeError):  # A repr must not fail. The next update says why.
            kernel = "unknown"
        return f"step={int(self.step)}, leaves={{{leaves}}}, bytes={held:,}, kernel={kernel}"

    def _walk(self, tree: Any) -> _tree.Walk:
        return _tree.Walk(tree, self._iterators if tree is self._live else None)

    def _planned(self, live: Any) -> Plan:
        """A plan for this tree that holds now, with no update in flight."""
        if self._overlap or self._view:
            self._settle()
        plan = self._plan
        if plan is None or plan.walk.tree is not live or not plan.holds():
            self._plan = None  # The old plan's pointers are void as soon as the store adapts.
            plan = Plan(self._walk(live), self._store)
            self._iterators = plan.walk.iterators
            if self._view and not self._view.has_snapshots:
                try:
                    self._view.follow(plan.walk)
                except RuntimeError as error:
                    warn(f"earlier references to ema_pytree are no longer kept current. {error}")
                    self._view = None
            self._plan = plan
        return plan

    def _extend(self, tree: Any) -> None:
        """Make this tree the live one, and start an average of each leaf that is new in it."""
        self._ready("add leaves")
        self._settle()
        self._store.add(self._walk(tree))
        vars(self).update(_live=tree, _plan=None)

    def _ready(self, action: str) -> None:
        _swap.refuse_if_swapped(self, action)
        self._clock.collect()
        if self._overlap and self._overlap.error:
            self._overlap.wait()

    def _settle(self) -> None:
        if self._overlap:
            self._overlap.wait()
        if self._view:
            self._view.absorb()

    def _rewritten(self) -> None:
        self._plan = None
        if self._view:
            self._view.refresh()

    def attach(self, optimizer: Any) -> StepHook:
        """Update after each real step of the optimizer. Returns a handle with `remove()`.

        Attaching to the same optimizer again returns the same handle.
        """
        optimizer = innermost(optimizer)
        self._hooks = [hook for hook in self._hooks if hook.active]
        for hook in self._hooks:
            if hook.optimizer is optimizer:
                return hook

        def before() -> None:
            self._ready("step the optimizer")
            if self._overlap:
                self._overlap.wait()

        def after() -> None:
            if not self._overlap:
                return self.update()
            self._overlap.resting = {id(p) for group in optimizer.param_groups for p in group["params"]}
            try:
                self.update()
            finally:
                self._overlap.resting = set()

        self._hooks.append(StepHook(optimizer, after, before, on_remove=self._settle))
        return self._hooks[-1]
