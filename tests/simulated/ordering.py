"""What a real device could get wrong, found with vector clocks: races, and memory that is freed while in use.

A clock says how far each stream is known to have got. Work is ordered only if it is in the clock of what follows it.
"""

import collections
import sys
import threading
import weakref

import torch


def merge(clock, other):
    for stream, tick in list(other.items()):
        clock[stream] = max(clock.get(stream, 0), tick)


def place():
    """The innermost line of the package that is running."""
    frame = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("emapytree"):
        frame = frame.f_back
    return f"{frame.f_globals['__name__']}:{frame.f_lineno}" if frame else "the test"


class Machine:
    """The streams, allocations and counts of one simulation. Each thread has a current device and current streams."""

    def __init__(self):
        self.faults = []
        self.operations = collections.Counter()
        self.waits = self.held = self.peak = 0
        self.pinned = 0  # The bytes of host memory that are locked.
        self.build_error = None  # What Triton raises at a launch, on a machine where it cannot compile.
        self.contexts = set()  # The devices that any thread has used.
        self.forbids_waits = False
        self.graph = None  # While capturing, the work to do at each replay.
        self.host_clock, self.streams = {}, []
        self.blocks = weakref.WeakSet()
        self.lock = threading.RLock()
        self._default_streams, self._thread = {}, threading.local()

    def device(self, device=None):
        """With its index, which by default is the thread's current one."""
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device or "cuda")
        if device.type in ("cuda", "mps") and device.index is None:
            return torch.device(device.type, getattr(self._thread, "index", 0) if device.type == "cuda" else 0)
        return device

    def set_device(self, device):
        self._thread.index = self.device(device).index

    def current_stream(self, device=None):
        device = self.device(device)
        self.contexts.add(device)
        if device not in self._default_streams:
            self._default_streams[device] = Stream(self, device)
        return vars(self._thread).get(str(device), self._default_streams[device])

    def set_stream(self, stream):
        vars(self._thread)[str(stream.device)] = stream

    def wait(self, clock):
        """The host waits."""
        if self.graph is not None:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        if self.forbids_waits:
            raise RuntimeError(f"called a synchronizing CUDA operation at {place()}")
        self.waits += 1
        self.contexts.add(self.device())
        with self.lock:
            merge(self.host_clock, clock)

    def launch(self, name, stream, reads, writes, again):
        with self.lock:
            stream.clock[stream] = stream.clock.get(stream, 0) + 1
            self.operations[name] += 1
            for blocks, is_write in ((reads, False), (writes, True)):
                for block in filter(None, blocks):
                    block.touch(stream, is_write)
        if self.graph is not None:
            self.graph.append(again)

    def has_seen(self, stream, other, tick):
        """Whether new work on a stream, or on the host for None, comes after this tick of another."""
        return max(stream.clock.get(other, 0) if stream else 0, self.host_clock.get(other, 0)) >= tick


class Stream:
    def __init__(self, machine, device=None):
        self.machine, self.device, self.clock = machine, machine.device(device), {}
        self.name = f"stream {len(machine.streams)}"
        machine.streams.append(self)

    def wait_stream(self, other):
        if self.machine.graph is not None:
            raise RuntimeError("CUDA error: dependency created on uncaptured work in another stream")
        merge(self.clock, other.clock)

    def synchronize(self):
        self.machine.wait(self.clock)

    def record_event(self):
        return Event(self.machine, dict(self.clock))


class Event:
    def __init__(self, machine, clock):
        self.machine, self.clock, self.was_asked = machine, clock, False

    def synchronize(self):
        self.machine.wait(self.clock)

    def query(self):
        """The device is always a little behind: it has got here only when it is asked a second time."""
        has_passed, self.was_asked = self.was_asked, True
        if has_passed:
            with self.machine.lock:
                merge(self.machine.host_clock, self.clock)
        return has_passed


class Block:
    """An allocation on a device, or pinned on the host, with each stream's last read and write."""

    def __init__(self, machine, storage, device):
        self.machine, self.device, self.is_pinned = machine, device, device.type == "cpu"
        self.start, self.size = storage.data_ptr(), storage.nbytes()
        # torch's allocator of pinned memory rounds each request up to a power of two.
        self.locked = 1 << (self.size - 1).bit_length() if self.is_pinned and self.size else 0
        self.owner = None if self.is_pinned else machine.current_stream(device)
        self.reads, self.writes, self.recorded = {}, {}, set()
        storage.simulated = self
        with machine.lock:
            machine.blocks.add(self)
            machine.pinned += self.locked
            machine.held += 0 if self.is_pinned else self.size
            machine.peak = max(machine.peak, machine.held)

    def touch(self, stream, is_write):
        for other, (tick, where) in [*self.writes.items(), *(self.reads.items() if is_write else ())]:
            if not self.machine.has_seen(stream, other, tick):
                who = stream.name if stream else "the host"
                self.machine.faults.append(f"race: {who} at {place()} with {other.name} at {where}")
        if stream:
            (self.writes if is_write else self.reads)[stream] = stream.clock[stream], place()

    def __del__(self):
        self.machine.pinned -= self.locked
        if self.is_pinned:  # That allocator waits for transfers by itself.
            return
        self.machine.held -= self.size
        # The caching allocator gives the memory straight to the next tensor of the stream that it was made on.
        for other, (tick, where) in [*self.writes.items(), *self.reads.items()]:
            if other not in self.recorded and not self.machine.has_seen(self.owner, other, tick):
                self.machine.faults.append(f"early free: at {place()}, while {other.name} may still run {where}")
