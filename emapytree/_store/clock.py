"""The counters of an average, and the memory in which a state shows them."""

import json
import struct
import weakref
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from .._base.interrupts import despite_interrupts
from .lag import Timing, regular_updates

# The counts that a state has as tensors. It has the other two among its settings, which are JSON.
COUNTERS = ("step", "initted", "applied_at", "gap", "updates", "passes")
# The size is fixed, because torch.distributed.checkpoint loads into tensors of the same shape.
SETTINGS_BYTES = 2048
_SETTINGS_START = 8 * len(COUNTERS)
# The settings are an *opening*, which has those two counts, and the *rest*. See `Clock`.
_OPENING_BYTES = 64
_REST_BYTES = SETTINGS_BYTES - _OPENING_BYTES
_HEAD = struct.Struct(f"<{len(COUNTERS)}q{_OPENING_BYTES}s")


class Counts(NamedTuple):
    """Where an average stands at one moment."""

    step: int = 0  # The calls of `update`, applied or not.
    initted: int = 0  # 1 once the average has been updated, reset or loaded.
    applied_at: int = 0  # The step of the last applied update.
    gap: int = 0  # The steps between that update and the one before: its `n`.
    updates: int = 0  # The applied updates since the warm-up: its `u`.
    passes: int = 0  # The runs of the kernels so far, which seed stochastic rounding.
    mean_step: float = 0.0  # See lag.py.
    is_given: bool = False  # Whether the average is weights that the user gave, which no update has moved yet.

    def tick(self, step: int, warm_up: int) -> tuple[int, int, int]:
        """The `t`, `n` and `u` of schedules.py for an update at this step. The warm-up is steps 1 to `warm_up`."""
        t = step - warm_up
        if t <= 0:
            return t, 0, 0
        if step == self.applied_at:  # `get_current_decay` asks about the update that was just made.
            return t, max(1, min(self.gap, t)), max(1, self.updates)
        return t, min(step - self.applied_at, t), self.updates + 1

    def after_update(self, step: int, n: int, u: int, rate: float) -> "Counts":
        mean_step = rate * step + (1 - rate) * self.mean_step
        initted, applied_at, passes = 1, step, self.passes + 1
        return Counts(step, initted, applied_at, n, u, passes, mean_step)

    def at_step(self, step: int, timing: Timing) -> "Counts":
        """The counts of a regular run after so many steps."""
        return self._replace(
            step=step,
            applied_at=timing.last_applied(step),
            gap=timing.update_every,
            updates=max(0, regular_updates(step, timing.warm_up, timing.update_every)),
            mean_step=timing.mean_step(step),
        )

    def with_given_weights(self) -> "Counts":
        """The counts once the user has put weights into the average. Those count as new."""
        return self._replace(initted=1, mean_step=float(self.step), is_given=True)


def saved_counts(counters: list[int], settings: Mapping[str, str], timing: Timing) -> Counts:
    """The counts of a state. If it records no mean step, as before release 0.4, its run is taken to be regular."""
    step, initted, applied_at, gap, updates, passes = counters
    if "mean_step" in settings:
        mean_step = float(settings["mean_step"])
    else:
        warm_up, update_every = int(settings["update_after_step"]), int(settings["update_every"])
        mean_step = Timing(timing.schedule, warm_up, update_every).mean_step(step)
    return Counts(step, initted, applied_at, gap, updates, passes, mean_step, settings.get("given") == "1")


class Clock:
    """Owns the memory that a state's counters and settings are tensors on.

    So a state that is kept moves on with the averages, and one that is filled in place, as
    torch.distributed.checkpoint does, sets the clock. The memory is the `COUNTERS` as int64, and then the settings:

        step initted applied_at gap updates passes {"mean_step": "9.5", "given": "0"    , "update_every": "1", ...}

    The format has no counters for the last two counts, so they open the settings. The *rest* starts at the comma.
    """

    def __init__(self, counts: Counts) -> None:
        self._memory = bytearray()
        self._written = b""  # What the memory holds, unless the user has written to it.
        self._in_use: Callable[[], memoryview | None] = lambda: None  # A weak reference, which the tensors keep alive.
        self._write(counts, b"}".ljust(_REST_BYTES))

    def is_shown(self) -> bool:
        """Whether someone holds a tensor on the memory."""
        return self._in_use() is not None

    def set(self, counts: Counts) -> None:
        """Take these counts. Formatting them is slow, so while no tensor shows the memory, `tensor` writes it later."""
        if self._in_use() is None and self._memory == self._written:
            self._counts = counts
        else:
            self._write(counts)

    def _write(self, counts: Counts, rest: bytes | None = None) -> None:
        """Write the counts, and any new `rest` of the settings. Cut short, that would pass for a load in place."""
        opening = b'{"mean_step": "%.17g", "given": "%d"' % (counts.mean_step, counts.is_given)
        head = _HEAD.pack(*counts[: len(COUNTERS)], opening.ljust(_OPENING_BYTES))
        despite_interrupts(self._commit, counts, head + (rest or self._written[_HEAD.size :]))

    def _commit(self, counts: Counts, written: bytes) -> None:
        self._counts = counts
        self._memory[:] = self._written = written

    def as_set(self) -> Counts | None:
        """The counts, or None if a tensor has been written in place since. Then `decoded` gives them."""
        return self._counts if self._memory == self._written else None

    def decoded(self, timing: Timing) -> Counts:
        """The counts that the memory holds. If only `step` was written, the others are made to agree with it."""
        *counters, _ = _HEAD.unpack_from(self._memory)
        after_two_counters = slice(16, None)
        if self._memory[after_two_counters] != self._written[after_two_counters]:
            return saved_counts(counters, self.settings(), timing)
        step, initted = counters[:2]
        counts = self._counts._replace(initted=initted, is_given=bool(initted) and self._counts.is_given)
        return counts if step == counts.step else counts.at_step(step, timing)

    def settings(self) -> dict[str, str]:
        return dict(json.loads(self._memory[_SETTINGS_START:]))

    def record(self, counts: Counts, settings: Mapping[str, str]) -> None:
        """`set`, with these settings from now on."""
        rest = f", {json.dumps(settings)[1:]}".encode()
        self._write(counts, rest.ljust(_REST_BYTES)[:_REST_BYTES])

    @torch.inference_mode(False)
    def tensor(self, key: str) -> Tensor:
        """A tensor on the memory of a counter, or of the "settings"."""
        memory = self._in_use()
        if memory is None:
            memory = memoryview(self._memory)
            if self.as_set():
                self._write(self._counts)
            self._in_use = weakref.ref(memory)
        if key == "settings":
            return torch.frombuffer(memory, dtype=torch.uint8, offset=_SETTINGS_START)
        dtype = torch.bool if key == "initted" else torch.int64
        return torch.frombuffer(memory, dtype=dtype, count=1, offset=8 * COUNTERS.index(key)).view(())
