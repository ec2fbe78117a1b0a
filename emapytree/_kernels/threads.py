"""Run a C function on as many threads as torch uses.

The threads are torch's own OpenMP team where that can be reached. A second pool would compete with the team, which
spins between operations, and Numba's pools change the thread count or do not survive a fork. Where there is no team,
a large job gets short-lived threads of its own.
"""

import ctypes
import functools
import os
import threading
from collections.abc import Callable
from typing import Any

import torch

from .._base import interrupts, torch_private

# A job's *shares* are the parts that threads can take up separately. With fewer than this, waking threads that will
# find nothing to do costs more than it saves.
SHARES_TO_WAKE = 4
# Starting a thread pays only if it has this many to do.
_SHARES_TO_START = 8


def _find_team() -> Any:
    """OpenMP's `GOMP_parallel(function, argument, threads, flags)`, from the runtime that torch uses, or None."""
    try:
        parallel = torch_private.library().GOMP_parallel
    except (OSError, AttributeError):
        return None
    parallel.restype = None  # It needs no `argtypes`, since it is given only pointers and small integers.
    return parallel


def _leave_team() -> None:
    """In a forked child the team's threads are gone, and OpenMP would wait for them for ever."""
    global _team
    _team = None


_team = _find_team()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_team)


def parallel_step(work: Any, job: ctypes.c_void_p, shares: int) -> Callable[[], None]:
    """A function that calls `work(job)` on several threads at once, which share the job out among themselves.

    Args:
        work: A C function. Each call takes up shares of the job until none is left.
        job: The address to pass to it.
        shares: How many threads the job could keep busy.
    """
    count = torch.get_num_threads()
    if _team is not None:
        if count > 1 and shares >= min(count, SHARES_TO_WAKE):
            # It is always the whole team, since OpenMP would end the threads that a smaller one leaves out.
            return functools.partial(_team, work, job, count, 0)
    else:
        worth_starting = min(count, shares // _SHARES_TO_START)
        if worth_starting > 1:
            return functools.partial(_run_on_new_threads, work, job, worth_starting)
    return functools.partial(work, job)


def _run_on_new_threads(work: Callable[[Any], None], job: ctypes.c_void_p, count: int) -> None:
    """Call `work(job)` on this thread and on `count - 1` new ones.

    However it is interrupted, no thread is working once it has raised, and another call does what is left of the job.
    """
    # A helper works only while it holds its permit.
    permits = [threading.RLock() for _ in range(count - 1)]

    def help_if_permitted(permit: Any) -> None:
        if permit.acquire(blocking=False):
            work(job)
            permit.release()

    def take_permits() -> None:
        for permit in permits:
            permit.acquire()

    helpers = [threading.Thread(target=help_if_permitted, args=(permit,)) for permit in permits]
    try:
        for helper in helpers:
            interrupts.start(helper)
        work(job)
        for helper in helpers:
            helper.join()
    except BaseException:
        # A thread whose start was interrupted cannot be joined. Taking its permit waits for it if it is working, and
        # otherwise keeps it from starting to.
        interrupts.despite_interrupts(take_permits)
        raise
