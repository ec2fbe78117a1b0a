"""Run a C function on as many threads as torch uses.

The threads are torch's own OpenMP team where that can be reached. A second pool would compete with the
team, which spins between operations, and Numba's pools change the thread count or do not survive a fork.
"""

import ctypes
import functools
import os
import threading
from collections.abc import Callable
from typing import Any

import torch

from .._base import torch_private
from .._base.interrupts import despite_interrupts, start

SHARES_TO_WAKE = 4  # For fewer, waking threads that will find nothing to do costs more than it saves.
_SHARES_TO_START = 8  # What a new thread must find to do.


def _find_team() -> Any:
    try:
        parallel = torch_private.library().GOMP_parallel
    except (OSError, AttributeError):
        return None
    parallel.restype = None  # Without `argtypes` a call is quicker, and it is given only pointers and small integers.
    return parallel


def _leave_team() -> None:
    """In a forked child the team's threads are gone, and OpenMP would wait for them for ever."""
    global _team
    _team = None


_team = _find_team()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_team)


def call(work: Any, job: ctypes.c_void_p, shares: int) -> Callable[[], None]:
    """A call of `work(job)` at once from several threads, which share the job out among themselves.

    `shares` is how many threads the job could keep busy.
    """
    count = torch.get_num_threads()
    if _team is not None and count > 1 and (shares >= count or shares >= SHARES_TO_WAKE):
        # Always the whole team: a smaller one would end the other threads.
        return functools.partial(_team, work, job, count, 0)
    if _team is None and count > 1 and shares >= 2 * _SHARES_TO_START:
        return functools.partial(_on_new_threads, work, job, min(count, shares // _SHARES_TO_START))
    return functools.partial(work, job)


def _on_new_threads(work: Callable[[Any], None], job: ctypes.c_void_p, count: int) -> None:
    """However it is interrupted, no thread works once it has left, and another call does what is left of the job."""
    turns = [threading.RLock() for _ in range(count - 1)]

    def take_part(turn: Any) -> None:
        if turn.acquire(blocking=False):
            work(job)
            turn.release()

    helpers = [threading.Thread(target=take_part, args=(turn,)) for turn in turns]
    try:
        for helper in helpers:
            start(helper)
        work(job)
        for helper in helpers:
            helper.join()
    except BaseException:
        # A thread whose start was interrupted cannot be joined, but it can be kept from its turn.
        despite_interrupts(lambda: [turn.acquire() for turn in turns])
        raise
