"""An average's settings as descriptors: an assignment is checked and takes effect, or says that it cannot."""

import dataclasses
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ._base import arguments
from ._base.errors import warn
from .schedules import InverseGamma


class _Named:
    """Knows the attribute that it stands for."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, average: Any, owner: type | None = None) -> Any:
        if average is None:  # It was looked up on the class.
            return self
        return self.read(average)

    def read(self, average: Any) -> Any:
        raise NotImplementedError


class Setting(_Named):
    """The engine's attribute of the same name."""

    def __init__(self, check: Callable[[str, Any], Any]) -> None:
        self._check = check

    def read(self, average: Any) -> Any:
        return getattr(average._engine, self.name)

    def __set__(self, average: Any, value: Any) -> None:
        setattr(average._engine, self.name, self._check(self.name, value))


class TimingSetting(Setting):
    """A setting on which the age of the average depends."""

    def __set__(self, average: Any, value: Any) -> None:
        if self._check(self.name, value) != self.read(average):
            average._engine.track_mean_step()
        super().__set__(average, value)


class _Step(Tensor):
    """The tensor `ema.step`. It is a subclass only to give a useful error to diffusers' users, who try to call it.

    The other methods see to it that whatever is computed, copied or printed from it is as for a plain tensor.
    """

    __torch_function__ = nn.Parameter.__torch_function__

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError(
            "ema.step is the number of steps so far, not a method. Call ema.update(), with no arguments. For "
            "diffusers' step(parameters), use emapytree.compat.EMAModel."
        )

    def __setattr__(self, attribute: str, value: Any) -> None:
        if attribute == "data":  # The clock watches this tensor's memory, so the value must go there.
            self.copy_(value)
        else:
            super().__setattr__(attribute, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.detach())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec)


class Counter(_Named):
    """One of the clock's counters, as a tensor that may also be written in place."""

    def __init__(self, doc: str) -> None:
        self.__doc__ = doc

    def read(self, average: Any) -> Any:
        tensor = average._engine.clock.as_tensor(self.name)
        return tensor.as_subclass(_Step) if self.name == "step" else tensor

    def __set__(self, average: Any, value: Any) -> None:
        average._engine.set_counter(self.name, arguments.integer(self.name, int(value), 0))


class ScheduleField(_Named):
    """A field of the default schedule, such as `beta`. Schedules are frozen, so an assignment makes a new one."""

    def read(self, average: Any) -> Any:
        return getattr(self._schedule(average), self.name)

    def __set__(self, average: Any, value: Any) -> None:
        average.schedule = dataclasses.replace(self._schedule(average), **{self.name: value})

    def _schedule(self, average: Any) -> InverseGamma:
        if not isinstance(average.schedule, InverseGamma):
            raise AttributeError(
                f"{self.name} belongs to the default schedule, but this average follows {average.schedule!r}. "
                f"Read or assign ema.schedule."
            )
        return average.schedule


class Fixed(_Named):
    """A name that looks like a setting, but cannot be one. It is kept as any attribute is, with a warning."""

    def __init__(self, remedy: str = "Pass it to a new average, and move the values over with load_weights().") -> None:
        self._remedy = remedy

    def read(self, average: Any) -> Any:
        if self.name not in vars(average):
            raise AttributeError(self.name)
        return vars(average)[self.name]

    def __set__(self, average: Any, value: Any) -> None:
        warn(f"assigning {self.name} has no effect on the average. {self._remedy}")
        vars(average)[self.name] = value
