"""`Core`: the average that makes a stand-in's updates, on the tensors that its original shows."""

from collections.abc import Mapping
from typing import Any

from .._average import Average
from .._base.errors import names
from .._read import swap
from .._read.supplied import SuppliedView
from .._store.clock import Counts
from .._store.store import empty_store
from .._update.plan import Plan
from ..schedules import Constant


class Core(Average):
    """An average that is given the decay at each update, and that behaves as the originals do where ours refuses.

    Its first update does not copy, and a NaN gets into it.
    """

    def __init__(self, live: Any, target: SuppliedView, rules: Mapping[str, str]) -> None:
        super().__init__(live, empty_store(rules), [Constant(0)], target, on_nonfinite="propagate")
        self._clock.set(Counts(initted=1))
        self._stillness = None
        self._mark_view()

    def update(self, decay: float) -> None:
        self._update(decay=decay)

    @property
    def updates(self) -> int:
        """How many updates were made. One that raised was made and counted, or neither."""
        return self._counts().step

    def _refuse_if_not_raw(self, plan: Plan, action: str) -> None:
        if swap.OPEN:
            swap.refuse_inside(self, action, plan.walk())
        merged = [prefix[:-1] for prefix, layer in plan.averaged_adapters.items() if layer.merged]
        if merged:
            self._notices.once(
                "merged",
                f"the adapters of {names(merged)} are merged into their weights, so the average will count them "
                f"twice. Unmerge them first, as they are in training.",
            )
