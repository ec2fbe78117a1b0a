"""Pretend CUDA and MPS devices on host memory. They say nothing about speed.

A storage is marked with its device, and tensors report the mark. Operations run at once on the CPU, and are entered
in a `Machine`, which checks that a real device would have run them in a safe order.
"""

import contextlib
import functools
import re
import threading

import pytest
import torch
import torch._dynamo  # Before CUDA appears to exist.
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from ordering import Block, Machine, Stream, merge

CPU, BASE = torch.device("cpu"), torch._C.TensorBase
READ_BY_HOST = ("_local_scalar_dense", "item", "is_nonzero", "equal", "nonzero", "allclose")
COPIES = ("copy_", "_foreach_copy_")
wanted = threading.local()  # Its `device` is where new tensors go, whatever the inputs are.


@contextlib.contextmanager
def for_real():
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


def block_of(tensor):
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), "simulated", None) if torch._C._has_storage(tensor) else None


def device_of(tensor):
    block = block_of(tensor)
    with torch._C.DisableTorchFunction():
        return block.device if block else BASE.device.__get__(tensor)


def mark(machine, tensor, device):
    with torch._C.DisableTorchFunction():
        if device.type == "mps" and tensor.dtype == torch.float64:
            raise TypeError("Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support it.")
        if device.type == "mps" and "float8" in str(tensor.dtype):
            raise TypeError(f"Trying to convert {tensor.dtype} to the MPS backend, which does not have that dtype.")
        if block_of(tensor) is None and not tensor.is_meta:
            Block(machine, tensor.untyped_storage(), device)
    return tensor


def tensors_in(values):
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def check_fused_copy(targets, sources):
    """The limits of CUDA's foreach copy in the oldest torch: sources of one dtype get the first target's kernel."""
    if len({source.dtype for source in sources}) == 1:
        assert len({target.dtype for target in targets}) == 1, "targets were written in the first one's dtype"
        for dtype in (targets[0].dtype, sources[0].dtype):
            if re.search("uint(16|32|64)|float[48]|complex32", str(dtype)):
                raise NotImplementedError(f'"foreach_tensor_copy" not implemented for {dtype}')


class Operations(TorchDispatchMode):
    """Runs each operation on the CPU, marks its results, and enters it as a launch."""

    def __init__(self, machine):
        super().__init__()
        self.machine = machine

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            return self.run(function, function._schema.name.removeprefix("aten::"), args, kwargs or {})

    def run(self, function, name, args, kwargs):
        machine, schema = self.machine, function._schema.arguments
        given, inputs = dict(zip((argument.name for argument in schema), args)) | kwargs, tensors_in((args, kwargs))
        written = tensors_in([given.get(a.name) for a in schema if a.alias_info and a.alias_info.is_write])
        devices = {device_of(tensor) for tensor in inputs if block_of(tensor)} - {CPU}
        device = getattr(wanted, "device", None) or next(iter(devices), CPU)
        if device == CPU:
            for tensor in filter(block_of, inputs if not function.is_view and "empty" not in name else ()):
                block_of(tensor).touch(None, any(tensor is other for other in written))
            return function(*args, **kwargs)
        if name in COPIES:
            return self.copy(name, tensors_in(args[0]), tensors_in(args[1]), given.get("non_blocking"), args[0])
        on_host = [tensor for tensor in inputs if device_of(tensor) == CPU and tensor.dim() and tensor.numel()]
        if devices and (on_host or devices - {device}) and "empty" not in name and not name.startswith("_has_"):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
        stream = machine.current_stream(device)
        if name in READ_BY_HOST:
            machine.wait(stream.clock)
        if written and machine.graph is not None:
            result = args[0] if function._schema.returns else None
        else:
            result = function(*args, **kwargs)
        fresh = [mark(machine, tensor, device) for tensor in tensors_in(result) if not block_of(tensor)]

        def again():
            for old, new in zip(tensors_in(result), tensors_in(function(*args, **kwargs))):
                old.copy_(new)

        if (fresh or written) and "empty" not in name:
            machine.launch(name, stream, map(block_of, inputs), map(block_of, written + fresh), again)
        return result

    def copy(self, name, targets, sources, non_blocking, first):
        """Within a device, one launch. Between two, the waits that torch makes."""
        machine, target, source = self.machine, device_of(targets[0]), device_of(sources[0])
        if source.type == "mps" and targets[0].dtype == torch.float64:
            raise TypeError("Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support it.")
        if name == "_foreach_copy_" and source == target and source.type == "cuda":
            check_fused_copy(targets, sources)
        streams = [machine.current_stream(device) for device in (source, target) if device != CPU]
        merge(streams[0].clock, streams[-1].clock)
        again = functools.partial(torch._foreach_copy_, targets, sources)
        if machine.graph is None:
            again()
        machine.launch(name, streams[0], map(block_of, sources), map(block_of, targets), again)
        merge(streams[-1].clock, streams[0].clock)
        if CPU in (source, target) and not (non_blocking and all(map(block_of, targets + sources))):
            machine.wait(streams[0].clock)
        return first if name == "copy_" else None


class Placement(TorchFunctionMode):
    """Takes the devices out of calls, before torch finds that it has none."""

    def __init__(self, machine):
        super().__init__()
        self.machine = machine

    def __torch_function__(self, function, types, args=(), kwargs=None):
        machine, kwargs, name = self.machine, dict(kwargs or {}), getattr(function, "__name__", "")
        if name in ("cuda", "cpu"):
            return self.moved(args[0], machine.device(next(iter(args[1:]), None) or name), args[0].dtype)
        if name == "pin_memory":
            return mark(machine, args[0].clone(), CPU)
        if name == "tolist" and device_of(args[0]) != CPU:
            machine.wait(machine.current_stream(device_of(args[0])).clock)
        if name == "to":
            copy, rest = kwargs.pop("copy", False), args[1:]
            rest = (rest[0].device, rest[0].dtype) if rest and isinstance(rest[0], Tensor) else rest
            device, dtype, non_blocking, _ = torch._C._nn._parse_to(*rest, **kwargs)
            device = machine.device(device or args[0].device)
            if device.type == "meta" or device == args[0].device:
                return function(args[0], "meta" if device.type == "meta" else CPU, dtype, copy=copy)
            return self.moved(args[0], device, dtype or args[0].dtype, non_blocking)
        is_pinned, device = kwargs.pop("pin_memory", False), kwargs.get("device")
        if device is None or name == "_parse_to" or (device := machine.device(device)).type == "meta":
            return function(*args, **kwargs)
        result = made_on(device, function, *args, **kwargs | {"device": CPU})
        return mark(machine, result, device) if is_pinned or device != CPU else result

    def moved(self, tensor, device, dtype, non_blocking=False):
        if tensor.device == device:
            return tensor
        return made_on(device, torch.empty_like, tensor, dtype=dtype).copy_(tensor, non_blocking=non_blocking)


def made_on(where, function, /, *args, **kwargs):
    wanted.device = where
    try:
        return function(*args, **kwargs)
    finally:
        wanted.device = None


class Graph(list):
    def replay(self):
        with for_real(), torch.inference_mode():
            for work in self:
                work()


def cuda_module(machine):
    """What stands in for the functions of `torch.cuda`."""

    @contextlib.contextmanager
    def device(new):
        old = machine.device()
        machine.set_device(new)
        try:
            yield
        finally:
            machine.set_device(old)

    @contextlib.contextmanager
    def stream(new):
        old = machine.current_stream(), machine.current_stream(new.device)  # As torch does: it looks at both.
        machine.set_stream(new)
        try:
            with device(new.device):
                yield
        finally:
            machine.set_stream(old[1])

    def synchronize(device=None):
        clock = {}
        for each in machine.streams:
            merge(clock, each.clock)
        machine.wait(clock)

    @contextlib.contextmanager
    def graph(recorded):
        synchronize()
        machine.graph = recorded
        try:
            with stream(Stream(machine)):
                yield
        finally:
            machine.graph = None
            synchronize()

    return {
        "CUDAGraph": Graph,
        "Stream": functools.partial(Stream, machine),
        "current_stream": machine.current_stream,
        "device": device,
        "device_count": lambda: 4,
        "empty_cache": lambda: None,
        "get_device_name": lambda: "a simulated device",
        "graph": graph,
        "is_available": lambda: True,
        "is_current_stream_capturing": lambda: machine.graph is not None,
        "is_initialized": lambda: True,
        "manual_seed_all": lambda seed: None,
        "max_memory_allocated": lambda: machine.peak,
        "memory_allocated": lambda: machine.held,
        "reset_peak_memory_stats": lambda: setattr(machine, "peak", machine.held),
        "set_device": machine.set_device,
        "set_sync_debug_mode": lambda mode: setattr(machine, "forbids_waits", mode == "error"),
        "stream": stream,
        "synchronize": synchronize,
    }


def data_ptr(tensor):
    """MPS gives the address of a small object that stands for the buffer, plus the tensor's offset."""
    block, pointer = block_of(tensor), BASE.data_ptr(tensor)
    return id(block) + pointer - block.start if block and block.device.type == "mps" else pointer


@contextlib.contextmanager
def simulated():
    """Inside the block, torch has the devices. Gives their `Machine`."""
    machine, run = Machine(), threading.Thread.run

    def run_simulated(thread):
        with Placement(machine), Operations(machine):
            run(thread)

    members = {
        "data_ptr": data_ptr,
        "device": property(device_of),
        "is_cpu": property(lambda tensor: device_of(tensor) == CPU),
        "is_cuda": property(lambda tensor: device_of(tensor).type == "cuda"),
        "is_mps": property(lambda tensor: device_of(tensor).type == "mps"),
        "is_pinned": lambda tensor: bool(block_of(tensor)) and block_of(tensor).is_pinned,
        "record_stream": lambda tensor, stream: block_of(tensor).recorded.add(stream),
    }
    with pytest.MonkeyPatch.context() as patch:
        for owner, replacements in ((torch.cuda, cuda_module(machine)), (Tensor, members)):
            for name, value in replacements.items():
                patch.setattr(owner, name, value, raising=False)
        patch.setattr(threading.Thread, "run", run_simulated)
        with Placement(machine), Operations(machine):
            yield machine
