"""`EMAPytree`: one average of one tree, and the ways to read it."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from . import _errors, _export, _swap, _tree, schedules
from ._averager import Averager
from ._clock import Clock
from ._errors import warn
from ._kernels import Pass
from ._plan import Plan
from ._store import Store
from ._supplied import SuppliedStore, resolve
from ._view import View

_SCALARS = ("beta", "inv_gamma", "power", "min_value")


class EMAPytree(Averager):
    """An exponential moving average of a module, or of any nested structure of arrays.

    >>> tree = {"w": torch.zeros(2)}
    >>> ema = EMAPytree(tree, schedule=schedules.Constant(0.75))
    >>> ema.update()  # The first update copies.
    >>> tree["w"] += 1
    >>> ema.update()
    >>> ema.ema_pytree
    {'w': tensor([0.2500, 0.2500])}

    Args:
        pytree: The live tree. It is held by reference and read at each update.
        ema_pytree: A tree of the same shape, or a factory of one, whose tensors become the store.
        beta, inv_gamma, power, min_value: The fields of the default schedule, `schedules.InverseGamma`:
            0.9999, 1, 2/3 and 0 unless given.
        update_after_step: The warm-up, during which updates copy. 100, or 0 with a `schedule`.
        update_every: Apply one update in this many. 10, or 1 with a `schedule`.
        coerce_dtype: Allow `ema_pytree` to have other dtypes than the live tree.
        schedule: A schedule from `emapytree.schedules`, or a function from the step to a decay.
        dtype: The storage of averaged leaves. At least float32 unless given.
        device: Keep the store here, wherever the live tree goes.
        rules: Globs on paths, each mapped to "average", "copy", "keep" or "share". The first match wins.
        trainable_only: Do not store the parameters that are frozen now.
        on_nonfinite: "propagate", "skip" or "raise", for an update that meets a NaN or a new infinity.
        overlap: Update in the background while training goes on.
        allow_different_devices: Accepted for ema-pytorch's sake. Devices may always differ.
    """

    schedule: Callable[[int], float]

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
        schedule: Callable[[int], float] | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | int | None = None,
        rules: Mapping[str, str] | None = None,
        trainable_only: bool = False,
        on_nonfinite: str = "propagate",
        overlap: bool = False,
        allow_different_devices: bool = True,
    ) -> None:
        scalars = {k: v for k, v in zip(_SCALARS, (beta, inv_gamma, power, min_value)) if v is not None}
        if schedule is not None and scalars:
            raise ValueError(
                f"{', '.join(scalars)} cannot be given with schedule, which replaces the default schedule "
                f"that they describe. Pass one or the other."
            )
        warm_up, every = (100, 10) if schedule is None else (0, 1)
        schedule = schedules.InverseGamma(**scalars) if schedule is None else schedules._checked(schedule)
        coerce_dtype = _errors.flag("coerce_dtype", coerce_dtype)
        options: Any = {"rules": rules, "trainable_only": trainable_only, "dtype": dtype, "device": device}
        store = Store(**options) if ema_pytree is None else SuppliedStore(resolve(ema_pytree), coerce_dtype, **options)
        super().__init__(
            pytree,
            store,
            warm_up if update_after_step is None else update_after_step,
            every if update_every is None else update_every,
            on_nonfinite,
            overlap,
        )
        self.schedule = schedule
        self.coerce_dtype = coerce_dtype
        self.allow_different_devices = allow_different_devices
        if isinstance(store, SuppliedStore):
            store.freeze()
            if self._overlap:
                for _, module in store.walk().modules:
                    self._overlap.hold_up(module)

    def __getattr__(self, attribute: str) -> Any:
        if attribute in _SCALARS:
            return getattr(self._inverse_gamma(attribute), attribute)
        return super().__getattr__(attribute)

    def __setattr__(self, attribute: str, value: Any) -> None:
        if attribute in _SCALARS:
            self.schedule = dataclasses.replace(self._inverse_gamma(attribute), **{attribute: value})
        elif attribute == "schedule":
            vars(self)["schedule"] = schedules._checked(value)
        elif attribute in ("pytree", "ema_pytree", "ema_model"):
            raise AttributeError(f"{attribute} cannot be assigned. Use update(tree) or reset(tree).")
        else:
            if attribute == "coerce_dtype" and isinstance(self._store, SuppliedStore):
                self._store.coerce_dtype, self._plan = value, None
            super().__setattr__(attribute, value)

    def _inverse_gamma(self, attribute: str) -> schedules.InverseGamma:
        if not isinstance(self.schedule, schedules.InverseGamma):
            raise AttributeError(
                f"{attribute} belongs to the default schedule, but this average follows {self.schedule!r}. "
                f"Read or assign ema.schedule."
            )
        return self.schedule

    def _weights(self, t: int, n: int, u: int) -> Sequence[float]:
        return (schedules._weight(self.schedule, t, n, u),)

    def _settings(self) -> dict[str, str]:
        schedule: Any = self.schedule
        label = repr(schedule) if dataclasses.is_dataclass(schedule) else None
        label = label or getattr(schedule, "__qualname__", type(schedule).__qualname__)
        return {"schedule": str(label), **super()._settings()}

    def get_current_decay(self) -> float:
        """The schedule's decay at the current step: 0 during the warm-up."""
        self._clock.collect()
        t, n, u = self._clock.counts(self._clock.step, self.update_after_step)
        return 1.0 - self._weights(t, n, u)[0] if t > 0 else 0.0

    def reset(self, pytree: Any = None) -> None:
        """Start again from the live values, or from this tree's, at step 0."""
        self._ready("reset")
        self._copy_from(self._live if pytree is None else _tree.listed(pytree), kept_too=True)
        self._clock = Clock(initted=1)

    def _restart(self) -> None:
        """Become as newly built: the first update copies, so weights loaded before it are picked up."""
        self.reset()
        self._clock.initted = 0

    def copy_params_from_pytree_to_ema(self) -> None:
        """Copy the live values into the average, and leave the counters alone."""
        self._ready("copy into the average")
        self._copy_from(self._live, kept_too=False)

    def _copy_from(self, tree: Any, kept_too: bool) -> None:
        plan = self._borrowed(tree)
        _swap.refuse_if_swapped(self, "copy into the average", plan.walk)
        Pass([plan.pair(slot) for slot in (self._store.slots if kept_too else plan.slots)]).run([1.0], 0)
        self._rewritten()

    def _borrowed(self, tree: Any) -> Plan:
        """A plan that reads some tree, which the store adapts to only if it is the live one."""
        if tree is self._live:
            return self._planned(tree)
        self._settle()
        return Plan(self._walk(tree), self._store, adapt=False)

    def update_moving_average(self, ma_pytree: Any, current_pytree: Any, current_decay: float | None = None) -> None:
        """Move `ma_pytree` toward `current_pytree` once, by the current decay unless one is given.

        As in ema-pytorch, no step is counted, and nothing happens while `beta` is 1.
        """
        self._ready("update")
        decay = self.get_current_decay() if current_decay is None else current_decay
        weights = [1 - _errors.fraction("current_decay", decay)]
        current = _tree.listed(current_pytree)
        if getattr(self, "beta", None) == 1:
            return
        if self._view and ma_pytree is self._view.tree:
            self._write(self._borrowed(current), weights)
            return
        self._settle()
        options: Any = {"rules": self._store.rules, "trainable_only": False, "dtype": None, "device": None}
        store, walk = (SuppliedStore(_tree.listed(ma_pytree), self.coerce_dtype, **options), self._walk(current))
        store.add(walk)
        self._write(Plan(walk, store), weights)
        self._settle()

    @property
    def ema_pytree(self) -> Any:
        """The averaged tree, with the live tree's structure, array types and dtypes."""
        return (
            torch.compiler.disable(self._averaged_tree) if torch.compiler.is_dynamo_compiling() else self._averaged_tree
        )()

    def _averaged_tree(self) -> Any:
        if isinstance(self._store, SuppliedStore):
            self._settle()
            return self._store.tree
        if self._view and self._view.has_snapshots:
            self._settle()
            if self._view.snapshots_are_current():
                return self._view.tree
        walk = self._planned(self._live).walk
        view = self._view or View(self._store, self._overlap.hold_up if self._overlap else None)
        view.follow(walk)
        if view is not self._view:
            self._view = view
        return view.tree

    ema_model = ema_pytree

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the averaged tree if it is callable, else return it."""
        tree = self.ema_pytree
        return tree(*args, **kwargs) if callable(tree) else tree

    def weights(self, dtype: torch.dtype | None = None, *, gather: bool = False) -> dict[str, Tensor]:
        """A copy of the average as `{path: tensor}`, in the live dtypes or with floats in `dtype`.

        With `gather`, DTensors become full tensors. Every rank must then make the call.
        """
        return _export.weights(self._exported(self._live), self._store, dtype, gather)

    @contextlib.contextmanager
    def swapped(self) -> Iterator[Any]:
        """Inside the block the live tree holds the average. Afterwards it has its own exact bits back."""
        swap = _swap.Swap(self, self._exported(self._live), self._store)
        try:
            yield self._live
        finally:
            swap.restore()

    def copy_to(self, pytree: Any = None, keep: float = 0.0) -> None:
        """Write `keep * live + (1 - keep) * average` into the live tree, or into this one, for good."""
        keep = _errors.fraction("keep", keep)
        walk = self._exported(self._live if pytree is None else _tree.listed(pytree))
        _swap.refuse_if_swapped(None, "write the average for good", walk)
        _swap.blend(walk, self._store, keep)
        if walk.tree is not self._live:
            _swap.copy_shared(self._walk(self._live), walk, self._store)

    def _exported(self, tree: Any) -> _tree.Walk:
        self._clock.collect()
        if not self._clock.initted:
            warn(
                "the average has had no update, so it is still the tree as it was at construction. Call "
                "ema.update() after each optimizer step, or ema.attach(optimizer)."
            )
        return self._borrowed(tree).walk

    def _is_averaging(self) -> bool:
        """False until the warm-up has ended. Before that, the live weights are the ones to evaluate."""
        self._clock.collect()
        return bool(self._clock.initted) and self._clock.applied_at >= self.update_after_step

    def extra_repr(self) -> str:
        schedule, decay = self._settings()["schedule"], self.get_current_decay()
        return f"schedule={schedule}, decay={decay:.10g}, {super().extra_repr()}"
