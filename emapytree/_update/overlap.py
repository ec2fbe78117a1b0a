"""`overlap=True`: an update that runs while training goes on."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._base import graphs, interrupts
from .._kernels import Pass, staging

_WORKER_NAME = "emapytree"

# The CUDA stream on which updates run, for each GPU that has averages.
_SideStreams = dict[torch.device, Any]


class Overlap:
    """Runs an update on a CUDA side stream, or on a thread if the averages are on the host. One runs at a time.

    It owns a snapshot of the live values, and the update reads nothing else: training may write, move or free
    its weights as soon as `run` returns, in ways that no check could see.
    """

    def __init__(self) -> None:
        self._error: BaseException | None = None  # What an update has raised, until `wait` raises it.
        self._thread: threading.Thread | None = None
        # An interrupted `run` may have started a thread that it never noted. The lock keeps the next one behind it.
        self._turn = threading.Lock()
        self._streams: _SideStreams = {}
        self._snapshot: _Snapshot | None = None

    def run(self, work: Pass, rates: Sequence[float], seed: int, done: list[Any]) -> None:
        """Start `work.run(rates, seed, done)`. After an interrupt, the same call does the rest."""
        self._join()
        snapshot = self._snapshot_for(work)
        if snapshot is None:
            work.run(rates, seed, done)
            return
        arrivals = snapshot.take(work, self._streams)

        def update() -> None:
            with self._turn, contextlib.ExitStack() as stack:
                for device in snapshot.gpus:
                    stack.enter_context(torch.cuda.stream(self._streams[device]))
                for event in arrivals:
                    event.synchronize()
                snapshot.work.run(rates, seed, done)

        if snapshot.is_on_host:
            thread = threading.Thread(target=self._in_thread, args=(update, snapshot.first_gpu), name=_WORKER_NAME)
            interrupts.start(thread)
            self._thread = thread
        else:
            update()  # It only queues work on the side streams.

    def _snapshot_for(self, work: Pass) -> "_Snapshot | None":
        """The room for this pass's sources, or None if one of its averages is on a device without side streams."""
        if self._snapshot is None or not self._snapshot.serves(work):
            self._snapshot = None  # The old one is freed first, so that two are never alive at once.
            if all(pair.targets[0].is_cpu or pair.targets[0].is_cuda for pair in work.pairs):
                self._snapshot = _Snapshot(work, self._streams)
        return self._snapshot

    def _in_thread(self, update: Callable[[], None], gpu: torch.device | None) -> None:
        try:
            if gpu is not None:
                torch.cuda.set_device(gpu)  # A new thread starts on GPU 0, and would make a context there.
            update()
        except BaseException as error:
            self._error = error

    def _join(self) -> None:
        """Wait for the thread, and have each GPU's current stream wait for its side stream."""
        thread = self._thread
        if thread is not None and thread is not threading.current_thread():
            thread.join()
        if graphs.is_capturing():  # A stream's wait would spoil the capture, which began by waiting for the device.
            return
        for device, stream in self._streams.items():
            torch.cuda.current_stream(device).wait_stream(stream)

    def wait(self) -> None:
        """Return once no update is in flight, or raise what that update raised."""
        if self._snapshot is None:
            return
        self._join()
        error = self._error
        if error is not None:
            self._error = None
            raise error

    def stand_in_for(self, work: Pass) -> Pass:
        """The pass that really runs when this one is given to `run`."""
        if self._snapshot is not None and self._snapshot.serves(work):
            return self._snapshot.work
        return work

    def forget(self) -> None:
        """Let go of the snapshot."""
        self._join()
        self._snapshot = None


class _Snapshot:
    """Room for a copy of each source of a pass, on its average's device. It holds no live tensor.

    Attributes:
        work: A pass like the given one, which reads the copies instead.
        gpus: The GPUs that have copies.
        is_on_host: Whether any copy is on the CPU, so that the update needs a thread.
        first_gpu: A GPU that the update touches anyway, for that thread to use.
    """

    def __init__(self, original: Pass, streams: _SideStreams) -> None:
        """Adds the side streams that are missing to `streams`."""
        self._original = weakref.ref(original)
        pairs = original.pairs
        averages = [pair.targets[0] for pair in pairs]
        buffers = staging.buffers_like(original.sources, [average.device for average in averages])
        copies = [_laid_out_like(buffer, average) for buffer, average in zip(buffers, averages)]
        self.work = Pass([pair.with_source(copy) for pair, copy in zip(pairs, copies)], original.skips)
        self._transfer = staging.Transfer(copies, original.sources)

        self.gpus = {copy.device for copy in copies if copy.is_cuda}
        self.is_on_host = any(copy.is_cpu for copy in copies)
        self.first_gpu = next((tensor.device for tensor in (*original.sources, *copies) if tensor.is_cuda), None)

        for device in self.gpus - streams.keys():
            streams[device] = torch.cuda.Stream(device)
        for snapshot in copies:
            if snapshot.is_cuda:
                # Without this, torch could hand the memory out again once it is freed, while the side stream reads it.
                snapshot.record_stream(streams[snapshot.device])

    def serves(self, original: Pass) -> bool:
        return self._original() is original

    def take(self, original: Pass, streams: _SideStreams) -> list[Any]:
        """Start to copy the sources, with the side streams waiting behind that.

        Returns:
            The CUDA events that the host must wait for before it reads its copies.
        """
        arrivals = self._transfer.start(original.sources)
        for device in self.gpus:
            streams[device].wait_stream(torch.cuda.current_stream(device))
        return arrivals


def _laid_out_like(buffer: Tensor, average: Tensor) -> Tensor:
    """A flat buffer with the shape of an average, and its dimensions in the same order, as the fused kernels need."""
    dense_strides = torch.empty_like(average, device="meta").stride()
    return buffer.as_strided(average.shape, dense_strides)


def _finish_updates() -> None:
    """A forked child gets no threads, so an update in flight would stay half done there, with its lock held."""
    for thread in threading.enumerate():
        is_other_worker = thread.name == _WORKER_NAME and thread is not threading.current_thread()
        if is_other_worker and thread.is_alive():
            thread.join()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_finish_updates)
