"""Older pickles, which name classes that have moved or gone. In 0.1 an average held its state in its own fields."""

import sys
from types import ModuleType, SimpleNamespace
from typing import Any

from ._engine import Engine
from ._store import store, supplied
from ._store.clock import COUNTERS, Clock
from ._tree import leaves, sharding
from ._update import runners


class _Watched:
    """What release 0.2 put around a hook that names a global model, in a view or an export."""

    _function: Any

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)


_MOVED: dict[str, dict[str, type]] = {
    "_arrays": {"Spec": leaves.Spec},
    "_clock": {"Clock": type("Clock", (SimpleNamespace,), {})},
    "_overlap": {"Overlap": runners.Overlap},
    "_read.clone": {"_Watched": _Watched, "_Live": SimpleNamespace},
    "_sharding": {"Sharding": sharding.Sharding},
    "_store": {"Slot": store.Slot, "Store": store.Store},
    "_supplied": {"SuppliedStore": supplied.SuppliedStore},
}

for _name, _classes in _MOVED.items():
    _name = f"{__package__}.{_name}"
    vars(sys.modules.setdefault(_name, ModuleType(_name))).update(_classes)


def average_state(state: dict[str, Any]) -> dict[str, Any]:
    """The `vars` of an average, from those that any release pickled."""
    if "_engine" in state:
        return state
    state = dict(state)
    schedules = state.pop("_profiles") if "_profiles" in state else [state.pop("schedule")]
    engine = Engine(state.pop("_live"), state.pop("_store"), schedules)
    engine.iterators = state.pop("_iterators")
    for setting in ("update_after_step", "update_every", "on_nonfinite"):
        setattr(engine, setting, state.pop(setting))
    if overlap := state.pop("_overlap"):
        engine.use_runner(overlap)  # A supplied module's hooks wait for this very object.
    old = state.pop("_clock")
    engine.clock = Clock(*(getattr(old, counter) for counter in COUNTERS))
    for counter, tensor in old.lent.items():
        if int(tensor) != getattr(old, counter):
            engine.set_counter(counter, int(tensor))
    for derived in ("_plan", "_view", "_hooks", "_warned"):
        del state[derived]
    return {**state, "_engine": engine}
