"""The time of each stand-in's update beside its original's, both built as a script would build them."""

import copy
import sys

import torch

from emapytree import compat

import workloads
from peers import DECAY
from timing import duration, header, interleaved, row


def _ema_pytorch(kind, model, foreach=False, widened=False, every=1):
    ema = kind(
        model,
        copy.deepcopy(model).float() if widened else None,
        beta=DECAY,
        min_value=DECAY,
        update_after_step=0,
        update_every=every,
        use_foreach=foreach,
        coerce_dtype=widened,
    )
    ema.update(), ema.update()
    return ema.update


def _diffusers(kind, model, foreach=False, widened=False):
    ema = kind(model.parameters(), decay=DECAY, min_decay=DECAY, foreach=foreach)
    if widened:
        ema.to(dtype=torch.float32)
    ema.step(model.parameters())
    return lambda: ema.step(model.parameters())


def update(device="cpu"):
    """An original gets the better of its two settings of foreach.

    On a half-precision model it is timed twice: made to keep a float32 average, as the stand-in does, and as it
    comes, when it moves fewer bytes and its average stalls.
    """
    from diffusers.training_utils import EMAModel
    from ema_pytorch import EMA

    sync = torch.cuda.synchronize if device == "cuda" else lambda: None
    header("The stand-ins", "Class", "Workload", "Original", "Stand-in", "Ratio", "Original that stalls", "Ratio")
    for build, theirs, ours in ((_ema_pytorch, EMA, compat.EMA), (_diffusers, EMAModel, compat.EMAModel)):
        for workload in workloads.CUDA if device == "cuda" else workloads.CPU:
            if workload.store != torch.float32:
                continue
            model, is_half = workload.model(device), workload.live != torch.float32
            calls = {"ours": build(ours, model)}
            for widened in (True, False) if is_half else (False,):
                calls |= {(widened, foreach): build(theirs, model, foreach, widened) for foreach in (False, True)}
            times = interleaved(calls, sync=sync)
            right, stalling = (min(times[widened, False], times[widened, True]) for widened in (is_half, False))
            row(
                f"`{ours.__name__}`",
                workload.name,
                duration(right),
                duration(times["ours"]),
                f"{right / times['ours']:.2f}",
                *((duration(stalling), f"{stalling / times['ours']:.2f}") if is_half else "--"),
            )
            del calls
    model = workloads.policy().to(device)
    skips = {kind: _ema_pytorch(kind, model, every=10**9) for kind in (EMA, compat.EMA)}
    original, standin = interleaved(skips, sync=sync).values()
    row("`EMA`", "A skipped step", duration(original), duration(standin), f"{original / standin:.2f}", *"--")


if __name__ == "__main__":
    update(*sys.argv[1:])  # The device, by default the CPU.
