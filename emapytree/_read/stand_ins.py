"""What the copy of a hook holds in place of an object that leads to the live model, such as a trainer.

The hook must find the copy's weights through that object. It must also see the trainer's settings as they change, and
what it records there, such as a layer's output, must arrive. A shallow copy would do only the first.
"""

import abc
from collections.abc import Collection
from types import SimpleNamespace
from typing import Any, ClassVar


class _StandIn:
    """Shares its attributes with an original, except those in `_unshared_names`, which lead to the model.

    Each stand-in has a class of its own, derived from this one and from the original's. The original is kept in that
    class, where the search for routes to the live model does not look.
    """

    _stands_for: ClassVar[Any]
    _unshared_names: ClassVar[Collection[str]]

    def __init_subclass__(cls) -> None:
        """Keep the new class out of any registry of subclasses that the original's class has."""

    def __getattribute__(self, name: str) -> Any:
        kind = type(self)
        if name == "__class__":
            return type(kind._stands_for)
        is_shared = name in vars(kind._stands_for) and name not in kind._unshared_names
        if is_shared:
            return getattr(kind._stands_for, name)
        return super().__getattribute__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        kind = type(self)
        # A property's setter must run on the stand-in, where it finds the copy's weights.
        is_property = isinstance(getattr(kind, name, None), property)
        if is_property or name in kind._unshared_names:
            super().__setattr__(name, value)
        else:
            setattr(kind._stands_for, name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A pickle or a copy is an object of the original's class, with the attributes as they are now."""
        kind = type(self)
        own = {name: value for name, value in vars(self).items() if name in kind._unshared_names}
        return _instance(type(kind._stands_for), vars(kind._stands_for) | own).__reduce_ex__(protocol)


def is_possible(original: Any) -> bool:
    """Whether this is an ordinary object, with all its state in its `__dict__` and nothing to do when it is freed."""
    kind: Any = type(original)
    is_made_plainly = type(kind) in (type, abc.ABCMeta) and kind.__new__ in (object.__new__, SimpleNamespace.__new__)
    has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    return is_made_plainly and bool(kind.__dictoffset__) and not has_slots and not hasattr(kind, "__del__")


def make(original: Any, unshared_names: Collection[str]) -> Any:
    """A stand-in for an object for which one `is_possible`. The caller then replaces the values of `unshared_names`."""
    kind: Any = type(original)
    if not issubclass(kind, _StandIn):  # The stand-in for a stand-in shares with the same original.
        kind = type(kind.__name__, (_StandIn, kind), {"__module__": kind.__module__})
        kind._stands_for = original
        kind._unshared_names = unshared_names
    return _instance(kind, vars(original))


def _instance(kind: Any, attributes: dict[str, Any]) -> Any:
    # `copy.copy` would ask `__getstate__`, in which a LightningModule leaves out its trainer.
    new = kind.__new__(kind)
    vars(new).update(attributes)
    return new
