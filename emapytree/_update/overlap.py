"""`overlap=True`: an update that runs while training goes on."""

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._base import graphs, interrupts
from .._kernels import Pair, Pass, staging

_WORKERS: "weakref.WeakSet[_Worker]" = weakref.WeakSet()  # All in the process, for a fork to wait for.


class Overlapped(Pass):
    """A pass that only takes a snapshot of its sources, and leaves the update to a second pass in the background.

    That one reads nothing but the snapshot, which lies on the averages' devices. So training may write, move or free
    its weights as soon as `run` returns, in ways that no check could see.
    """

    @staticmethod
    def can_take(pairs: Sequence[Pair]) -> bool:
        """Other devices have no side streams."""
        return all(pair.targets[0].is_cpu or pair.targets[0].is_cuda for pair in pairs)

    def __init__(self, pairs: Sequence[Pair], skips: bool) -> None:
        super().__init__(pairs, skips=False)
        averages = [pair.targets[0] for pair in pairs]
        buffers = staging.buffers_like(self.sources, [average.device for average in averages])
        snapshot = list(map(_laid_out_like, buffers, averages))
        self._transfer = staging.Transfer(snapshot, self.sources)
        self._behind = Pass(list(map(Pair.with_source, pairs, snapshot)), skips)
        self._worker = _Worker(snapshot, next((each.device for each in self.sources + snapshot if each.is_cuda), None))
        weakref.finalize(self, self._worker.join)  # An update must end before the memory that it uses is freed.

    def run(self, rates: Sequence[float], seed: int, done: list[object] | None = None, exposed: bool = False) -> None:
        """Start the update. After an interrupt, the same call does the rest."""
        self._worker.join()
        arrivals = self._transfer.start(self.sources)
        self._worker.start(functools.partial(self._behind.run, rates, seed, done, exposed), arrivals)

    def wait(self) -> None:
        """Return once no update is in flight, or raise what that update raised."""
        self._worker.join()
        error, self._worker.error = self._worker.error, None
        if error is not None:
            raise error

    def take_skipped(self, wait: bool) -> int | None:
        if wait:
            self.wait()
        return self._behind.take_skipped(wait)

    def names(self) -> set[str]:
        return self._behind.names()


class _Worker:
    """Runs one update at a time: on a side stream of each GPU that has averages, and on a thread if the host has any.

    Args:
        snapshot: What the updates read.
        gpu: One that they touch anyway, for the thread to use.
    """

    def __init__(self, snapshot: list[Tensor], gpu: torch.device | None) -> None:
        self.error: BaseException | None = None  # What the thread has raised.
        self._gpu = gpu
        self._needs_thread = any(tensor.is_cpu for tensor in snapshot)
        self._running: tuple[threading.Thread, Any] | None = None  # The last thread, and a lock held until its end.
        # An interrupted `start` may have started a thread that it never noted. The lock keeps the next one behind it.
        self._turn = threading.Lock()
        _WORKERS.add(self)
        on_gpus = [tensor for tensor in snapshot if tensor.is_cuda]
        self._streams = {device: torch.cuda.Stream(device) for device in {tensor.device for tensor in on_gpus}}
        for tensor in on_gpus:
            # Without this, torch could hand the memory out again once it is freed, while the side stream reads it.
            tensor.record_stream(self._streams[tensor.device])

    def start(self, update: Callable[[], None], arrivals: list[Any]) -> None:
        """`arrivals` are the CUDA events that the host must wait for before it reads its part of the snapshot."""
        for device, stream in self._streams.items():
            stream.wait_stream(torch.cuda.current_stream(device))
        if self._needs_thread:
            busy = threading.Lock()
            busy.acquire()
            thread = threading.Thread(target=self._in_thread, args=(update, arrivals, busy), name="emapytree")
            interrupts.start(thread)
            self._running = (thread, busy)
        else:
            self._on_side_streams(update, arrivals)  # It only queues work there.

    def _in_thread(self, update: Callable[[], None], arrivals: list[Any], busy: Any) -> None:
        try:
            if self._gpu is not None:
                torch.cuda.set_device(self._gpu)  # A new thread starts on GPU 0, and would make a context there.
            self._on_side_streams(update, arrivals)
        except BaseException as error:
            self.error = error
        finally:
            busy.release()

    def _on_side_streams(self, update: Callable[[], None], arrivals: list[Any]) -> None:
        with self._turn, contextlib.ExitStack() as stack:
            for stream in self._streams.values():
                stack.enter_context(torch.cuda.stream(stream))
            for event in arrivals:
                event.synchronize()
            update()

    def join_thread(self) -> None:
        if self._running is None:
            return
        thread, busy = self._running
        if thread is not threading.current_thread():
            with busy:  # Once `join` has been interrupted, Python takes the thread for ended although it runs.
                thread.join()

    def join(self) -> None:
        """Wait for the thread, and have each GPU's current stream wait for its side stream."""
        self.join_thread()
        if graphs.is_capturing():  # A stream's wait would spoil the capture, which began by waiting for the device.
            return
        for device, stream in self._streams.items():
            torch.cuda.current_stream(device).wait_stream(stream)


def _laid_out_like(buffer: Tensor, average: Tensor) -> Tensor:
    """A flat buffer with the shape of an average, and its dimensions in the same order, as the fused kernels need."""
    dense_strides = torch.empty_like(average, device="meta").stride()
    return buffer.as_strided(average.shape, dense_strides)


def _finish_updates() -> None:
    """A forked child gets no threads, so an update in flight would stay half done there, with its lock held."""
    for worker in list(_WORKERS):
        worker.join_thread()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_finish_updates)
