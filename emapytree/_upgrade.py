"""Opens the pickles of earlier releases.

A pickle names each object's class by its module, and holds the object's fields. Two things can have changed since.

- A class has moved or gone. Importing this file makes its old name lead to a class that serves.
- In release 0.1 an average held its state in its own fields. `average_state` moves those into an `Engine`.
"""

import sys
from types import ModuleType, SimpleNamespace
from typing import Any

from ._engine import Engine
from ._store import store, supplied
from ._store.clock import COUNTERS, Clock
from ._store.homes import ModulePositions
from ._tree import leaves, sharding
from ._update import runners


class _OldClock(SimpleNamespace):
    """Receives the fields of release 0.1's clock, which `average_state` then reads."""


class _Watched:
    """What release 0.2 put around a hook that names a global model, in a view or an export. Now it only calls."""

    _function: Any

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)


# For each old module within this package, the class that now serves for each of its old names.
_MOVED: dict[str, dict[str, type]] = {
    "_arrays": {"Spec": leaves.Spec},
    "_clock": {"Clock": _OldClock},
    "_overlap": {"Overlap": runners.Overlap},
    "_store.homes": {"Homes": ModulePositions},
    "_read.clone": {"_Watched": _Watched, "_Live": SimpleNamespace},
    "_sharding": {"Sharding": sharding.Sharding},
    "_store": {"Slot": store.Slot, "Store": store.Store},
    "_supplied": {"SuppliedStore": supplied.SuppliedStore},
}


def _register_old_names() -> None:
    """Put the old names where `pickle` looks for them. A module that no longer exists is made up."""
    for old_module, classes in _MOVED.items():
        full_name = f"{__package__}.{old_module}"
        module = sys.modules.setdefault(full_name, ModuleType(full_name))
        for old_name, current_class in classes.items():
            setattr(module, old_name, current_class)


_register_old_names()


def average_state(state: dict[str, Any]) -> dict[str, Any]:
    """The fields of an average, given those that any release pickled."""
    if "_engine" in state:
        return state

    state = dict(state)
    is_post_hoc = "_profiles" in state
    schedules = state.pop("_profiles") if is_post_hoc else [state.pop("schedule")]
    engine = Engine(state.pop("_live"), state.pop("_store"), schedules)
    engine.iterators = state.pop("_iterators")
    for setting in ("update_after_step", "update_every", "on_nonfinite"):
        setattr(engine, setting, state.pop(setting))
    overlap = state.pop("_overlap")
    if overlap:
        engine.use_runner(overlap)  # The hooks of a supplied module wait for this very object, so it must be kept.
    _take_counters(engine, state.pop("_clock"))

    # The engine makes these anew when they are needed.
    for derived in ("_plan", "_view", "_hooks", "_warned"):
        del state[derived]
    state["_engine"] = engine
    return state


def _take_counters(engine: Engine, old_clock: _OldClock) -> None:
    counts = [getattr(old_clock, counter) for counter in COUNTERS]
    engine.clock = Clock(*counts)
    # `lent` has the tensors that were handed out, such as `ema.step`. The user may have written to one.
    for counter, tensor in old_clock.lent.items():
        if int(tensor) != getattr(old_clock, counter):
            engine.set_counter(counter, int(tensor))
