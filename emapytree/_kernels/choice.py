"""Which kernel takes which pairs.

Flat pairs go to their device's fused kernel, if its compiler is installed and it passes the trial of trial.py.
All others go to the foreach kernel. A compiler is imported only when its kernel is about to run, and
`EMAPYTREE_KERNEL=foreach` switches all of them off.
"""

import functools
import importlib
import importlib.util
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from .._base.arguments import STORAGE_DTYPES
from .._base.errors import warn
from .._base.grouping import grouped
from . import joined
from .batch import CPU_ELEMENTS
from .flag import Flag
from .foreach import Foreach
from .pairs import Kernel, Pair, has_flat_mirror, is_flat, kind_of
from .staging import Staged
from .trial import agrees_with_foreach

# For each kind of device, the compiler of its fused kernel, which is in cpu.py or cuda.py.
_COMPILERS = {"cpu": "numba", "cuda": "triton"}
# The words of CUDA and ROCm for a call that a capture forbids. It may be another thread that is capturing.
_CAPTURE_ERROR = "not permitted when stream is capturing"


def choose(pairs: list[Pair], flags: Mapping[torch.device, Flag], copies: bool) -> list[Kernel]:
    """Kernels that take each of these pairs once.

    Args:
        pairs: Each has some elements.
        flags: One for each device that has averages, or none without skipping.
        copies: Whether the averaged pairs are to be copied too. That needs no compiler.
    """
    kernels: list[Kernel] = []
    left = []
    for alike in grouped(pairs, kind_of):
        first = alike[0]
        if crosses_devices(first):
            kernels.append(Staged(alike, functools.partial(choose, flags=flags, copies=copies)))
            continue
        fused: Any = _fused_class(first) if first.averaged and not copies else None
        flat = []
        for pair in alike:
            if fused is not None and is_flat(pair):
                flat.append(_without_unfit_mirror(pair))
            else:
                left.append(pair)
        if flat:
            kernels.append(fused(flat, flags.get(first.source.device)))

    for together in grouped(left, lambda pair: pair.source.device):
        kernels += _foreach_kernels(together, flags.get(together[0].source.device), copies)
    return kernels


def crosses_devices(pair: Pair) -> bool:
    return pair.targets[0].device != pair.source.device


def _foreach_kernels(pairs: list[Pair], flag: Flag | None, copies: bool) -> list[Kernel]:
    """Foreach kernels for the pairs of one device.

    An accelerator gets one, and so is waited for once. The CPU gets several, so that what a kernel has read in its look
    for NaNs is still in cache for its lerp.
    """
    if not pairs[0].source.is_cpu:
        return [Foreach(pairs, flag, copies)]
    runs, others = joined.split(pairs)
    kernels: list[Kernel] = [joined.Joined(run, flag, copies) for run in runs]
    return kernels + [Foreach(chunk, flag, copies) for chunk in _chunks(others, CPU_ELEMENTS if flag else math.inf)]


def _chunks(pairs: list[Pair], limit: float) -> Iterator[list[Pair]]:
    """The pairs in lists, each of which ends with the pair that takes it to `limit` elements."""
    chunk = []
    count = 0
    for pair in pairs:
        chunk.append(pair)
        count += pair.source.numel()
        if count >= limit or pair is pairs[-1]:
            yield chunk
            chunk, count = [], 0


def expected_name(average: torch.Tensor, live: torch.dtype) -> str:
    """The name of the kernel that `choose` should give an average, told without importing or compiling it."""
    compiler = _COMPILERS.get(average.device.type)
    can_fuse = average.dtype in STORAGE_DTYPES and live in STORAGE_DTYPES
    if can_fuse and compiler is not None and _is_available(compiler):
        return compiler  # A fused kernel is named after its compiler.
    return Foreach.name


def _fused_class(pair: Pair) -> Any:
    """The class of the fused kernel for this pair's device and dtypes, or None if there is none that works."""
    target = pair.targets[0]
    if expected_name(target, pair.source.dtype) == Foreach.name:
        return None
    module = _import(f"_kernels.{target.device.type}", _COMPILERS[target.device.type])
    return module and verified(module, target.device, target.dtype, pair.source.dtype)


def _without_unfit_mirror(pair: Pair) -> Pair:
    """A mirror that a fused kernel could not keep is hidden from it, and left to the pass."""
    if pair.mirror is None or has_flat_mirror(pair):
        return pair
    return pair._replace(mirror=None)


@functools.cache
def verified(module: Any, device: torch.device, target: torch.dtype, source: torch.dtype) -> Any:
    """A module's kernel class, if it has these dtypes, builds, and agrees with foreach on a small case. Else None."""
    kernel_class = module.Fused
    if target not in kernel_class.dtypes or source not in kernel_class.dtypes:
        return None
    try:
        if agrees_with_foreach(kernel_class, device, target, source):
            return kernel_class
        problem = "disagrees with foreach"
    except Exception as error:
        # Two failures are no verdict on the kernel, so they are raised, and an exception is not cached. One is a lack
        # of memory. The other is a capture, which forbids the trial's wait for the device.
        if isinstance(error, (MemoryError, torch.OutOfMemoryError)) or "out of memory" in str(error):
            raise
        is_capturing = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        if is_capturing or _CAPTURE_ERROR in str(error):
            raise RuntimeError(
                f"The {kernel_class.name} kernel cannot check itself while a CUDA graph is being captured. Call "
                f"update() outside the capture, after graph.replay()."
            ) from error
        problem = f"cannot be built ({error!r})"
    warn(f"the {kernel_class.name} kernel {problem} on {device}, so the slower foreach kernel runs.")
    return None


def compiled(module: str, compiler: str) -> Any:
    """A module of this package that needs a compiler, or None if that is missing, broken or switched off."""
    return _import(module, compiler) if _is_available(compiler) else None


def _is_available(compiler: str) -> bool:
    choice = os.environ.get("EMAPYTREE_KERNEL") or "auto"
    if choice not in ("auto", "foreach"):
        raise ValueError(f"EMAPYTREE_KERNEL is {choice!r}. Set it to 'auto' or 'foreach', or unset it.")
    return choice == "auto" and _is_installed(compiler)


@functools.cache
def _is_installed(compiler: str) -> bool:
    return importlib.util.find_spec(compiler) is not None


@functools.cache
def _import(module: str, compiler: str) -> Any:
    try:
        return importlib.import_module(f"..{module}", __package__)
    except Exception as error:
        warn(f"{compiler} is installed but failed to load, so the slower foreach kernel runs: {error!r}")
        return None
