"""Time and peak memory of `checkpoints.average`, against loading everything and summing by hand. Needs Linux."""

import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from emapytree import checkpoints

from costs import peak_growth
from timing import duration, header, interleaved, row
from workloads import BY_SIZE


def _matrices(size, dtype, rows=1024):
    """So many MiB in matrices of 4 KiB a row, with a small vector beside each."""
    state = {}
    for index in range(size * 256 // rows):
        state[f"{index}.weight"] = torch.randn(rows, 4096 // dtype.itemsize).to(dtype)
        state[f"{index}.bias"] = torch.randn(rows).to(dtype)
    return state


def _large_matrices(size, dtype):
    return _matrices(size, dtype, rows=16384)


def _workload(size, dtype):
    return BY_SIZE[size].model().to(dtype).state_dict()


def _tiny_tensors(count, dtype):
    return {f"{index}.weight": torch.randn(16, 16).to(dtype) for index in range(count)}


UNITS = {
    _matrices: "MiB in 4 MiB matrices",
    _large_matrices: "MiB in 64 MiB matrices",
    _workload: "parameters",
    _tiny_tensors: "tiny tensors",
}
# The number of sources, their model, its size and dtype, and their format.
CASES = [
    (4, _matrices, 16, torch.float32, "safetensors"),
    (40, _matrices, 16, torch.float32, "safetensors"),
    (4, _matrices, 160, torch.float32, "safetensors"),
    (4, _matrices, 160, torch.bfloat16, "safetensors"),
    (4, _matrices, 160, torch.float32, "pt"),
    (4, _large_matrices, 256, torch.float32, "safetensors"),
    (8, _workload, "4.8M", torch.bfloat16, "safetensors"),
    (8, _tiny_tensors, 2000, torch.float32, "safetensors"),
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
    # A fixed threshold makes glibc return freed tensors at once, so that one measurement leaves nothing for the next.
    environment = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "65536"}
    return subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()


def averaging():
    columns = ("Sources", "Each", "Format", "emapytree", "By hand", "Ratio")
    header("Averaging checkpoints into a file", *columns, "Private, emapytree", "Peak, emapytree", "Peak, by hand")
    for count, build, size, dtype, suffix in CASES:
        with tempfile.TemporaryDirectory() as folder:
            paths, out = _sources(folder, count, build, size, dtype, suffix), f"{folder}/mean.safetensors"
            calls = {call: lambda call=call, paths=paths, out=out: call(paths, out) for call in (_ours, _by_hand)}
            ours, by_hand = interleaved(calls, rounds=15).values()
            each = f"{size} {UNITS[build]}, {str(dtype).removeprefix('torch.')}"
            row(
                count,
                each,
                f".{suffix}",
                duration(ours),
                duration(by_hand),
                f"{by_hand / ours:.2f}",
                *_peaks(paths, out),
            )


def _private_growth(call):
    """MiB by which the memory that no file backs rose during a call. Linux keeps no peak of it, so it is sampled."""

    def read():
        return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) / 1024

    before = peak = read()
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(call)
        while not job.done():
            peak = max(peak, read())
            time.sleep(0.0002)
        job.result()
    return peak - before


def _print_peaks(paths, out):
    _ours([{"w": torch.ones(2)}] * 2, out)  # Imports are not what is measured.
    print(f"{_private_growth(partial(_ours, paths, out)):.0f} MiB")
    for call in (_ours, _by_hand):
        print(f"{peak_growth(partial(call, paths, out)):.0f} MiB")


if __name__ == "__main__":
    _print_peaks(*json.loads(sys.argv[1])) if sys.argv[1:] else averaging()
