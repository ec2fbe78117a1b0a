"""Finish a write that Ctrl-C, or a signal handler that exits, would leave half done.

An interrupt is any exception that is not an `Exception`: `KeyboardInterrupt`, or the `SystemExit` of a handler for
SIGTERM. It can come between any two lines. Such a write is therefore made safe to repeat, and is repeated until it
has finished. Only then does the interrupt go on.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future

# A handler may interrupt again and again. An action that raises of its own accord must not loop for ever.
_MOST_ATTEMPTS = 100


def despite_interrupts(action: Callable[..., object], *arguments: object) -> None:
    """Call `action`, which must be safe to repeat, until it returns. Then raise the interrupt, if there was one."""
    try:
        action(*arguments)
    except Exception:
        raise
    except BaseException:
        _repeat(action, *arguments)
        raise


def _repeat(action: Callable[..., object], *arguments: object) -> None:
    """Call `action` until one call is not interrupted."""
    for _ in range(_MOST_ATTEMPTS):
        try:
            action(*arguments)
            return
        except Exception:
            raise
        except BaseException:
            continue  # This is another interrupt. The caller raises the first one.


def start(thread: threading.Thread) -> None:
    """Start a thread, and raise an interrupt that comes meanwhile as itself.

    `Thread.start` can turn one into an error about a lock, although the thread is running.
    """
    try:
        thread.start()
    except RuntimeError as error:
        if "unlocked lock" in str(error) and error.__context__ is not None:
            raise error.__context__ from None
        raise


def submit(pool: Executor, action: Callable[[], None]) -> Future[None] | None:
    """`pool.submit(action)`, or None once Python has begun to exit and will start no more threads."""
    try:
        return pool.submit(action)
    except RuntimeError as error:
        if "interpreter shutdown" in str(error):
            return None
        raise
