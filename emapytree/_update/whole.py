"""An update is applied and counted, or neither, even if Ctrl-C or a signal handler interrupts it.

Holding signals back during each update would cost more than a small update itself, and would miss handlers that raise.
So an interrupted update is finished instead, before the interrupt goes on. The kernels note each part that they have
completed in a list, and when they are run again with that list they do only the rest.
"""

from collections.abc import Callable, Sequence
from typing import Any

from .._base.interrupts import despite_interrupts
from .._kernels import Pass
from .._read.view_base import NoView
from .._store.clock import Clock
from .runners import Inline


def run_and_count(
    runner: Inline, work: Pass, rates: Sequence[float], view: NoView, clock: Clock, count: Callable[[], None]
) -> None:
    """Run a pass, bring the view up to date, and call `count`, which must be safe to repeat."""
    seed = clock.passes
    completed: list[Any] = []

    def attempt() -> None:
        runner.run(work, rates, seed, completed, view.after_update)
        clock.passes = seed + 1
        count()

    despite_interrupts(attempt)
