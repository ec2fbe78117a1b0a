"""Updates that run while training goes on: on a CUDA side stream, or on a thread for a host store."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ._errors import names, warn
from ._kernels import Pair, Pass, staging
from ._plan import Plan


class Overlap:
    def __init__(self) -> None:
        # While an attached optimizer calls: the ids of its parameters, which rest until its next step.
        self.resting: set[int] = set()
        self.error: BaseException | None = None
        self._thread: threading.Thread | None = None
        self._streams: dict[torch.device, Any] = {}
        self._job: _Job | None = None
        self._lent: list[tuple[str, Tensor, int]] = []  # Leaves without a snapshot, and their versions.
        self._restless: set[str] = set()  # Parameters seen to change between optimizer steps.
        self._observed = self._racing = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Overlap, ()

    def start(self, plan: Plan, weights: Sequence[float], seed: int, then: Callable[[], None] | None) -> None:
        """Begin an update, and call `then` after it. The last one must have been waited for."""
        leaves = {slot.paths[0]: plan.walk.leaves[slot.paths[0]] for slot in plan.slots}
        lent = {path for path, leaf in leaves.items() if id(leaf) in self.resting} - self._restless
        self._lent = [(path, leaves[path], leaves[path]._version) for path in lent]
        self._racing = bool(lent) and self._observed
        if lent and not self._observed:
            # One update in the foreground shows which parameters the loop changes between steps.
            self._observed = True
            plan.work.run(weights, seed)
            return then() if then else None
        if self._job is None or self._job.pairs is not plan.pairs or self._job.lent != lent:
            self._job = _Job(plan, lent)
        job = self._job
        arrivals = staging.send(job.snapshots, job.originals)
        for device in job.devices:
            if device not in self._streams:
                self._streams[device] = torch.cuda.Stream(device)
            self._streams[device].wait_stream(torch.cuda.current_stream(device))
        job.foreground.run(weights, seed)
        background, devices = job.background, job.devices
        if not plan.lasting:
            self._job = None  # It holds borrowed leaves.

        def finish() -> None:
            with contextlib.ExitStack() as stack:
                for device in devices:
                    stack.enter_context(torch.cuda.stream(self._streams[device]))
                for event in arrivals:
                    event.synchronize()
                background.run(weights, seed)
                if then:
                    then()

        if job.on_host:
            self._thread = threading.Thread(target=self._guarded, args=(finish,), name="emapytree")
            self._thread.start()
        else:
            finish()

    def hold_up(self, module: nn.Module) -> None:
        """Make a module that runs on the store wait for the update in flight, however it is reached."""
        if not isinstance(module, torch.jit.ScriptModule):
            module.register_forward_pre_hook(self.wait)
            module.register_state_dict_pre_hook(self.wait)

    def _guarded(self, work: Callable[[], None]) -> None:
        try:
            work()
        except BaseException as error:
            self.error = error

    def join(self) -> None:
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join()
            self._thread = None
        for device, stream in self._streams.items():
            torch.cuda.current_stream(device).wait_stream(stream)

    def wait(self, *hook_arguments: Any) -> None:
        """Wait for the update in flight, and raise what it raised."""
        self.join()
        lent, self._lent = self._lent, []
        changed = [path for path, leaf, version in lent if leaf._version != version]
        self._restless.update(changed)
        if self.error is not None:
            error, self.error = self.error, None
            raise error
        if changed and self._racing:
            warn(
                f"{names(sorted(changed))} changed in place between optimizer steps, so one overlapped update "
                f"may have read the later values. From now on they are snapshotted."
            )


class _Job:
    """A plan's pairs, reading from snapshots wherever the live values might change too soon."""

    def __init__(self, plan: Plan, lent: set[str]) -> None:
        self.pairs, self.lent = plan.pairs, lent
        self.snapshots: list[Tensor] = []
        self.originals: list[Tensor] = []
        now: list[Pair] = []
        later: list[Pair] = []
        for slot, pair in zip(plan.slots, plan.pairs):
            target, source = pair.targets[0], pair.source
            if not all(tensor.is_cpu or tensor.is_cuda for tensor in (target, source)):
                now.append(pair)
            elif slot.paths[0] in lent:
                later.append(pair._replace(source=source.detach()))  # Holds the memory if `.data` is rebound.
            else:
                room = staging.buffer_like(source, source.numel(), target.device)
                snapshot = room.as_strided(target.shape, torch.empty_like(target, device="meta").stride())
                self.snapshots.append(snapshot)
                self.originals.append(source)
                later.append(pair._replace(source=snapshot))
        self.foreground, self.background = Pass(now), Pass(later)
        self.devices = {t.device for pair in later for t in (pair.targets[0], pair.source) if t.is_cuda}
        self.on_host = any(pair.targets[0].is_cpu for pair in later)
