"""Opens the pickles of releases 0.1 to 0.3, which name private classes. Later ones hold only plain data.

Importing this file makes each of those names lead to `_Remains`, which only receives the fields, unless the name is
still in use. The functions below then pick the data out of those fields.
"""

import sys
from types import FunctionType, ModuleType
from typing import Any

from ._read import clone, closures  # noqa: F401  They must be loaded before names are added to them.
from ._store.clock import COUNTERS
from ._tree.sharding import Sharding


class _Remains:
    """An object of a class that is gone: its fields, or the items of a named tuple."""

    items: tuple[Any, ...]

    def __new__(cls, *items: Any) -> "_Remains":
        self = super().__new__(cls)
        self.items = items
        return self

    def __iter__(self) -> Any:
        return iter(self.items)

    def wait(self, *hook_arguments: Any) -> None:
        """A view of an overlapped average had this method of its runner as a hook."""


class _Overlapping(_Remains):
    """The runner of an average with `overlap=True`."""

    overlaps = True


class _Hook:
    """What stood in a view or an export for a function that names the model, or a trainer, as a global."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        fields = vars(self)
        if "_message" in fields:  # It stood for something that could not be copied.
            raise RuntimeError(fields["_message"])
        if "_function" in fields:  # Release 0.2 left the globals as they were.
            return fields["_function"](*args, **kwargs)
        old = fields["function"]
        new = FunctionType(old.__code__, old.__globals__ | fields["replaced"], None, old.__defaults__, old.__closure__)
        new.__kwdefaults__ = old.__kwdefaults__
        return new(*args, **kwargs)


# For each old module within this package, its names that pickles have, and what serves for each now.
_OLD_NAMES: dict[str, dict[str, type]] = {
    "_arrays": {"Spec": _Remains},
    "_clock": {"Clock": _Remains},
    "_engine": {"Engine": _Remains},
    "_overlap": {"Overlap": _Remains},
    "_read.clone": {"_Watched": _Hook, "_Live": _Remains},
    "_read.closures": {"_WithGlobals": _Hook, "_Uncopied": _Hook},
    "_sharding": {"Sharding": Sharding},
    "_store": {"Slot": _Remains, "Store": _Remains},
    "_store.homes": {"Homes": _Remains, "ModulePositions": _Remains},
    "_store.supplied": {"SuppliedStore": _Remains},
    "_supplied": {"SuppliedStore": _Remains},
    "_update.runners": {"Inline": _Remains, "Overlap": _Overlapping},
    "compat._unsaved": {"Unsaved": _Remains},
}


def _register_old_names() -> None:
    """Put the old names where `pickle` looks for them. A module that no longer exists is made up."""
    for old_module, classes in _OLD_NAMES.items():
        full_name = f"{__package__}.{old_module}"
        vars(sys.modules.setdefault(full_name, ModuleType(full_name))).update(classes)


_register_old_names()


def average_fields(saved: dict[str, Any]) -> dict[str, Any]:
    """What `AverageModule.__getstate__` gives, from what any release's gave."""
    if "_data" in saved:
        return saved
    saved = dict(saved)
    old = _fields_of_engine(saved) if "_engine" in saved else _fields_of_first_release(saved)
    store, clock = vars(old["store"]), vars(old["clock"])
    options = ("rules", "trainable_only", "dtype", "device", "copies", "shared", "frozen")
    data = {
        "store": {option: store[option] for option in options},
        "slots": [(slot.paths, slot.rule, plain_spec(slot.spec), slot.tensors) for slot in store["slots"]],
        "counts": {counter: int(clock[counter]) for counter in COUNTERS} | {"mean_step": clock.get("mean_step")},
        "supplied": (store["tree"], store["coerce_dtype"]) if "tree" in store else None,
    }
    # These were kept when they were assigned, and had no effect.
    for ignored in ("decay", "rules", "trainable_only", "dtype", "device"):
        saved.pop(ignored, None)
    settings = ("update_after_step", "update_every", "on_nonfinite", "on_change", "overlap")
    saved |= {setting: old[setting] for setting in settings if setting in old}
    return saved | {"_data": data, "_live": old["live"], "_iterators": old["iterators"], "_schedules": old["schedules"]}


def stand_in_fields(saved: dict[str, Any]) -> dict[str, Any]:
    """What `compat.EMA.__getstate__` gives, from what any release's gave."""
    if "_digits" in saved:
        return saved
    return {"_names_without_average": frozenset(), **saved, "_digits": saved["_follower"]._finer, "_own_buffers": ()}


def plain_spec(spec: Any) -> tuple[Any, ...]:
    """A leaf's `Spec` as builtins."""
    shape, dtype, device, sharding = spec
    return tuple(shape), dtype, device, sharding and tuple(sharding)


def _fields_of_engine(saved: dict[str, Any]) -> dict[str, Any]:
    """In releases 0.2 and 0.3, an `Engine` held the state."""
    old: dict[str, Any] = vars(saved.pop("_engine"))
    return old | {"overlap": getattr(old["runner"], "overlaps", False)}


def _fields_of_first_release(saved: dict[str, Any]) -> dict[str, Any]:
    old = {field: saved.pop(f"_{field}") for field in ("live", "store", "clock", "iterators")}
    old["schedules"] = saved.pop("_profiles", None) or [saved.pop("schedule")]
    old["overlap"] = bool(saved.pop("_overlap"))
    # The user may have written to a counter's tensor, such as `ema.step`.
    vars(old["clock"]).update(old["clock"].lent)
    for derived in ("_plan", "_view", "_hooks", "_warned"):
        del saved[derived]
    return old


def callback_fields(saved: dict[str, Any]) -> dict[str, Any]:
    """What `integration.Callback.__getstate__` gives, from what any release's gave."""
    if "_ending" in saved:
        return saved
    lacking = {"name": None, "save_average": None, "validate_original_weights": False, "compare": False}
    lacking |= {"is_outscored": False, "_other_stepped": False, "_lag_will_pass": False, "_has_told_of_resume": False}
    gone = ("_was_evaluated", "_has_warned", "_left", "_saved_raw", "_raw", "_had_states", "_others", "_restored")
    kept = {field: value for field, value in saved.items() if field not in gone}
    of_lightning = {"_warm_up": None} if "submodule" in saved else {}
    return {**lacking, **of_lightning, "_steps_per_call": 1, **kept, "_ending": None}
