"""Time and peak memory of `checkpoints.average`, against loading everything and summing by hand. Needs Linux."""

import json
import os
import subprocess
import sys
import tempfile
from functools import partial

import torch
from safetensors.torch import load_file, save_file

from emapytree import checkpoints

from costs import peak_growth
from timing import duration, header, interleaved, row
from workloads import BY_SIZE


def _matrices(size, dtype):
    """So many MiB in 4 MiB matrices, with a small vector beside each."""
    state = {}
    for index in range(size // 4):
        state[f"{index}.weight"] = torch.randn(1024, 4096 // dtype.itemsize).to(dtype)
        state[f"{index}.bias"] = torch.randn(1024).to(dtype)
    return state


def _workload(size, dtype):
    return BY_SIZE[size].model().to(dtype).state_dict()


# The number of sources, their model, its size and dtype, and their format.
CASES = [
    (4, _matrices, 16, torch.float32, "safetensors"),
    (40, _matrices, 16, torch.float32, "safetensors"),
    (4, _matrices, 160, torch.float32, "safetensors"),
    (4, _matrices, 160, torch.bfloat16, "safetensors"),
    (4, _matrices, 160, torch.float32, "pt"),
    (8, _workload, "4.8M", torch.bfloat16, "safetensors"),
]


def _ours(paths, out):
    checkpoints.average(paths, out=out, overwrite=True, progress=False)


def _by_hand(paths, out):
    states = [torch.load(path) if path.endswith(".pt") else load_file(path) for path in paths]
    mean = {}
    for key, first in states[0].items():
        total = first.to(torch.float32, copy=True)
        for state in states[1:]:
            total += state[key]
        mean[key] = total.div_(len(states)).to(first.dtype)
    save_file(mean, out)
    with open(out, "rb+") as file:
        os.fsync(file.fileno())  # As ours does, or only one of the two would wait for the disk.


def _sources(folder, count, build, size, dtype, suffix):
    state = build(size, dtype)
    paths = [f"{folder}/{index}.{suffix}" for index in range(count)]
    for path in paths:
        state = {key: value * 1.01 for key, value in state.items()}
        (torch.save if suffix == "pt" else save_file)(state, path)
    os.sync()
    return paths


def _peaks(paths, out):
    """In a fresh process, whose memory has no freed blocks to reuse."""
    command = [sys.executable, __file__, json.dumps([paths, out])]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()


def averaging():
    columns = ("Sources", "Each", "Format", "emapytree", "By hand", "Peak, emapytree", "Peak, by hand")
    header("Averaging checkpoints into a file", *columns)
    for count, build, size, dtype, suffix in CASES:
        with tempfile.TemporaryDirectory() as folder:
            paths, out = _sources(folder, count, build, size, dtype, suffix), f"{folder}/mean.safetensors"
            calls = {call: lambda call=call, paths=paths, out=out: call(paths, out) for call in (_ours, _by_hand)}
            times = map(duration, interleaved(calls, rounds=15).values())
            each = f"{size}{' MiB' * (build is _matrices)}, {str(dtype).removeprefix('torch.')}"
            row(count, each, f".{suffix}", *times, *_peaks(paths, out))


def _print_peaks(paths, out):
    _ours([{"w": torch.ones(2)}] * 2, out)  # Imports are not what is measured.
    for call in (_ours, _by_hand):
        print(f"{peak_growth(partial(call, paths, out)):.0f} MiB")


if __name__ == "__main__":
    _print_peaks(*json.loads(sys.argv[1])) if sys.argv[1:] else averaging()
