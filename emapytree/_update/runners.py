"""Where an update runs: at once, or while training goes on."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._base import graphs, interrupts
from .._kernels import Pass, staging

_CANNOT_WAIT = (
    "A graph cannot wait for an update in the background, so it would read a half-written average. Set "
    "ema.overlap = False first."
)
_WORKER_NAME = "emapytree"


def _finish_updates() -> None:
    """A forked child gets no threads, so an update in flight would stay half done there, with its lock held."""
    for thread in threading.enumerate():
        if thread.name == _WORKER_NAME and thread.is_alive() and thread is not threading.current_thread():
            thread.join()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_finish_updates)


class Inline:
    """Has finished by the time `run` returns."""

    error: BaseException | None = None  # What an update that was left running has raised.
    overlaps = False

    def run(self, work: Pass, rates: Sequence[float], seed: int, done: list[Any], then: Callable[[], None]) -> None:
        """Run a pass, and call `then` after it. After an interrupt, the same call finishes what it began."""
        work.run(rates, seed, done)
        then()

    def wait(self, *hook_arguments: Any) -> None:
        """Return once no update is in flight, or raise what that update raised."""

    @contextlib.contextmanager
    def idle(self) -> Iterator[None]:
        self.wait()
        yield

    def forget(self) -> None:
        """Let go of whatever was kept for the last pass."""


class Overlap(Inline):
    """Runs an update on a CUDA side stream, or on a thread for a host store.

    It owns a snapshot of the live values, and the update reads nothing else: training may write, move or free
    its weights as soon as `run` returns, in ways that no check could see.
    """

    overlaps = True

    def __init__(self) -> None:
        self.error = None
        self._thread: threading.Thread | None = None
        self._turn = threading.Lock()  # An interrupted `run` may have started a thread that it never noted.
        self._streams: dict[torch.device, Any] = {}
        self._job: _Job | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Overlap, ()

    def run(self, work: Pass, rates: Sequence[float], seed: int, done: list[Any], then: Callable[[], None]) -> None:
        self.join()
        if self._job is None or not self._job.serves(work):
            self._job = None  # Or two snapshots would be alive at once.
            self._job = _Job(work, self._streams)
        job = self._job
        if job.background is None:
            return super().run(work, rates, seed, done, then)
        background, arrivals = job.background, job.take_snapshot(work, self._streams)

        def finish() -> None:
            with self._turn, contextlib.ExitStack() as stack:
                for device in job.devices:
                    stack.enter_context(torch.cuda.stream(self._streams[device]))
                for event in arrivals:
                    event.synchronize()
                background.run(rates, seed, done)
                then()

        if job.on_host:
            thread = threading.Thread(target=self._work, args=(finish, job.first_gpu), name=_WORKER_NAME)
            interrupts.start(thread)
            self._thread = thread
        else:
            finish()

    def _work(self, action: Callable[[], None], gpu: torch.device | None) -> None:
        try:
            if gpu is not None:
                torch.cuda.set_device(gpu)  # A new thread starts on GPU 0, and would make a context there.
            action()
        except BaseException as error:
            self.error = error

    def join(self) -> None:
        thread = self._thread
        if thread is not None and thread is not threading.current_thread():
            thread.join()
        # Only a finalizer gets here during a capture, which such a wait would spoil.
        for device, stream in self._streams.items() if not graphs.is_capturing() else ():
            torch.cuda.current_stream(device).wait_stream(stream)

    def wait(self, *hook_arguments: Any) -> None:
        if not self.overlaps:
            return None
        if torch.compiler.is_dynamo_compiling():
            return graphs.outside(_CANNOT_WAIT, Overlap.wait, self)  # type: ignore[no-any-return]
        if graphs.is_capturing():
            raise RuntimeError(_CANNOT_WAIT)
        self.join()
        if self.error is not None:
            error, self.error = self.error, None
            raise error

    def forget(self) -> None:
        self.join()
        self._job = None


class _Job:
    """The snapshots of a pass's sources, and the pass that reads them instead. It holds no live tensor.

    It has no such pass if an average is on a device without side streams.
    """

    def __init__(self, work: Pass, streams: dict[torch.device, Any]) -> None:
        self._work, pairs = weakref.ref(work), work.pairs
        self.background: Pass | None = None
        if not all(pair.targets[0].is_cpu or pair.targets[0].is_cuda for pair in pairs):
            return
        averages = [pair.targets[0] for pair in pairs]
        buffers = staging.buffers_like(work.sources, [average.device for average in averages])
        snapshots = list(map(_laid_out_like, buffers, averages))
        self.background = Pass([pair._replace(source=snapshot) for pair, snapshot in zip(pairs, snapshots)])
        self._transfer = staging.Transfer(snapshots, work.sources)
        self.devices = {snapshot.device for snapshot in snapshots if snapshot.is_cuda}
        self.on_host = any(snapshot.is_cpu for snapshot in snapshots)
        self.first_gpu = next((tensor.device for tensor in (*work.sources, *snapshots) if tensor.is_cuda), None)
        for device in self.devices - streams.keys():
            streams[device] = torch.cuda.Stream(device)
        for snapshot in snapshots:
            if snapshot.is_cuda:  # Or, once freed, it could be handed out again while the side stream reads it.
                snapshot.record_stream(streams[snapshot.device])

    def serves(self, work: Pass) -> bool:
        return self._work() is work

    def take_snapshot(self, work: Pass, streams: dict[torch.device, Any]) -> list[Any]:
        """Start it, with the side streams waiting behind it. Returns the events that the host must wait for."""
        arrivals = self._transfer.start(work.sources)
        for device in self.devices:
            streams[device].wait_stream(torch.cuda.current_stream(device))
        return arrivals


def _laid_out_like(buffer: Tensor, average: Tensor) -> Tensor:
    return buffer.as_strided(average.shape, torch.empty_like(average, device="meta").stride())
