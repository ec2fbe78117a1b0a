"""Finish a write that Ctrl-C, or a signal handler that exits, would leave half done."""

import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future

# A handler may interrupt again and again. An action that raises of its own accord must not loop for ever.
_MOST_ATTEMPTS = 100


def despite_interrupts(action: Callable[..., object], *arguments: object) -> None:
    """Call `action`, which must be safe to repeat, until it returns. Then raise the interrupt, if there was one."""
    try:
        action(*arguments)
    except BaseException as error:
        finish_after(error, action, *arguments)
        raise


def start(thread: threading.Thread) -> None:
    """`thread.start()`, which can turn an interrupt into an error about a lock, with the thread running."""
    try:
        thread.start()
    except RuntimeError as error:
        if "unlocked lock" in str(error) and error.__context__ is not None:
            raise error.__context__ from None
        raise


def submit(pool: Executor, action: Callable[[], None]) -> Future[None] | None:
    """None once Python has begun to exit, when it starts no thread."""
    try:
        return pool.submit(action)
    except RuntimeError as error:
        if "interpreter shutdown" in str(error):
            return None
        raise


def finish_after(error: BaseException, action: Callable[..., object], *arguments: object) -> None:
    """If the error that ended a call of `action` was an interrupt, repeat that call until it returns."""
    for _ in range(0 if isinstance(error, Exception) else _MOST_ATTEMPTS):
        try:
            action(*arguments)
            break
        except Exception:
            raise
        except BaseException:
            continue
