"""Which kernel takes which pairs. Compilers are imported only when a kernel is about to run."""

import functools
import importlib
import importlib.util
import os
from collections.abc import Sequence
from typing import Any

import torch

from .._base import torch_private
from .._base.arguments import STORAGE_DTYPES
from .._base.errors import warn
from .foreach import Foreach
from .pairs import Kernel, Pair, has_flat_mirror, is_flat, make

# For each kind of device, the module with its fused kernel and the compiler that it needs.
_FUSED = {"cpu": ("_kernels.cpu", "numba"), "cuda": ("_kernels.cuda", "triton")}
# The words of CUDA and ROCm for a call that a capture forbids. It may be another thread that is capturing.
_CAPTURE_ERROR = "not permitted when stream is capturing"


def choose(pairs: Sequence[Pair], places: list[int]) -> list[tuple[list[int], Kernel]]:
    """Kernels for the averaged pairs at these places, which agree in devices and dtypes, each with its places."""
    target, source = pairs[places[0]].targets[0], pairs[places[0]].source
    module = compiled(*_FUSED[target.device.type]) if target.device.type in _FUSED else None
    fused: Any = module and verified(module, target.device, target.dtype, source.dtype)
    shares: dict[Any, list[int]] = {}
    for place in places:
        shares.setdefault(fused if fused and is_flat(pairs[place]) else Foreach, []).append(place)
    return [(share, kind([_less_unfit_mirror(pairs[place]) for place in share])) for kind, share in shares.items()]


def _less_unfit_mirror(pair: Pair) -> Pair:
    return pair if pair.mirror is None or has_flat_mirror(pair) else pair._replace(mirror=None)


def expected_name(average: torch.Tensor, live: torch.dtype, flat: bool = True) -> str:
    """The name of the kernel that `choose` should give an average, told without importing or compiling it."""
    compiler = _FUSED.get(average.device.type, ("", ""))[1]
    fits = flat and average.dtype in STORAGE_DTYPES and live in STORAGE_DTYPES
    return compiler if fits and compiler and _may_compile() and _is_installed(compiler) else Foreach.name


@functools.cache
@torch.inference_mode(False)
def verified(module: Any, device: torch.device, target: torch.dtype, source: torch.dtype) -> Any:
    """A module's kernel for these dtypes, if it has one that builds and agrees with foreach on a small case."""
    kernel = module.Fused
    if target not in kernel.dtypes or source not in kernel.dtypes:
        return None
    try:
        old, new = (torch.linspace(*span, kernel.trial_size, device=device) for span in ((-3, 2), (5, -1)))
        old[1] = new[1] = -torch.inf
        found, expected = (Pair([old.to(target, copy=True)], new.to(source), True) for _ in range(2))
        with torch_private.inference_mode(True):
            for tried in (kernel([found]), Foreach([expected])):
                make(tried.steps([0.3], 1), [])
        # Where only one side fuses the multiply-add, a rare value rounds the other way.
        ours, theirs = found.targets[0].double(), expected.targets[0].double()
        if ours.isclose(theirs, 0.02, 1e-5).all() and ours.isclose(theirs, 1e-5, 1e-5).double().mean() > 0.995:
            return kernel
        problem = "disagrees with foreach"
    except Exception as error:
        # The check waits for the device, which a capture forbids. That is no verdict, and an exception is not cached.
        is_capturing = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        if is_capturing or _CAPTURE_ERROR in str(error):
            raise RuntimeError(
                f"The {kernel.name} kernel cannot check itself while a CUDA graph is being captured. Call update() "
                f"outside the capture, after graph.replay()."
            ) from error
        problem = f"cannot be built ({error!r})"
    warn(f"the {kernel.name} kernel {problem} on {device}, so the slower foreach kernel runs.")
    return None


def compiled(module: str, compiler: str) -> Any:
    """A module of this package that needs a compiler, or None if that is missing or switched off."""
    return _import(module, compiler) if _may_compile() and _is_installed(compiler) else None


def _may_compile() -> bool:
    choice = os.environ.get("EMAPYTREE_KERNEL") or "auto"
    if choice not in ("auto", "foreach"):
        raise ValueError(f"EMAPYTREE_KERNEL is {choice!r}. Set it to 'auto' or 'foreach', or unset it.")
    return choice == "auto"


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
