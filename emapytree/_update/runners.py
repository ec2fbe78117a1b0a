"""Where an update runs: at once, or while training goes on."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._kernels import Pair, Pass, staging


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
            self._job = _Job(work)
        job = self._job
        if not done:
            done.append(([], []))
        now, later = done[0]
        arrivals = staging.send(job.snapshots, [work.pairs[index].source for index in job.deferred])
        for device in job.devices:
            if device not in self._streams:
                self._streams[device] = torch.cuda.Stream(device)
            self._streams[device].wait_stream(torch.cuda.current_stream(device))
        if job.immediate:
            Pass([work.pairs[index] for index in job.immediate]).run(rates, seed, now)

        def finish() -> None:
            with self._turn, contextlib.ExitStack() as stack:
                for device in job.devices:
                    stack.enter_context(torch.cuda.stream(self._streams[device]))
                for event in arrivals:
                    event.synchronize()
                job.background.run(rates, seed, later)
                then()

        if job.on_host:
            thread = threading.Thread(target=self._keeping_errors, args=(finish,), name="emapytree")
            thread.start()
            self._thread = thread
        else:
            finish()

    def _keeping_errors(self, action: Callable[[], None]) -> None:
        try:
            action()
        except BaseException as error:
            self.error = error

    def join(self) -> None:
        thread = self._thread
        if thread is not None and thread is not threading.current_thread():
            thread.join()
        for device, stream in self._streams.items():
            torch.cuda.current_stream(device).wait_stream(stream)

    def wait(self, *hook_arguments: Any) -> None:
        self.join()
        if self.error is not None:
            error, self.error = self.error, None
            raise error

    def forget(self) -> None:
        self.join()
        self._job = None


class _Job:
    """A pass's pairs with snapshots as their sources. It holds no live tensor."""

    def __init__(self, work: Pass) -> None:
        self._work = weakref.ref(work)
        self.immediate: list[int] = []  # The pairs on devices that have no side stream.
        self.deferred: list[int] = []
        self.snapshots: list[Tensor] = []
        later: list[Pair] = []
        for index, pair in enumerate(work.pairs):
            target, source = pair.targets[0], pair.source
            if not all(tensor.is_cpu or tensor.is_cuda for tensor in (target, source)):
                self.immediate.append(index)
                continue
            room = staging.buffer_like(source, source.numel(), target.device)
            self.snapshots.append(room.as_strided(target.shape, torch.empty_like(target, device="meta").stride()))
            self.deferred.append(index)
            later.append(pair._replace(source=self.snapshots[-1]))
        self.background = Pass(later)
        self.devices = {pair.source.device for pair in later if pair.source.is_cuda}
        self.on_host = any(pair.source.is_cpu for pair in later)

    def serves(self, work: Pass) -> bool:
        return self._work() is work
