"""Costs that only a fresh process shows: imports, the first call, and peak memory (which needs Linux)."""

import compileall
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import workloads
from timing import duration, header, row


def _fresh(function, *arguments, **environment):
    command = [sys.executable, __file__, function.__name__, json.dumps(arguments)]
    # A fixed threshold makes glibc return freed tensors at once, so that reuse cannot hide a temporary.
    environment = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "65536", **environment}
    return json.loads(subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout)


def peak_growth(call):
    """MiB by which the resident set rose, at its highest, during a call."""

    def read(field):
        return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) / 1024

    Path("/proc/self/clear_refs").write_text("5")
    before = read("VmRSS")
    call()
    return read("VmHWM") - before


def _start_up():
    start = time.perf_counter()
    import emapytree

    imported = time.perf_counter()
    ema = emapytree.EMAPytree(workloads.policy(), schedule=emapytree.schedules.Constant(0.99))
    ema.update()
    ema.update()
    return imported - start, time.perf_counter() - imported


def start_up():
    compileall.compile_dir(Path(__file__).parent.parent / "emapytree", quiet=1)  # As pip does when it installs.
    header("Start-up", "Case", "`import emapytree` after torch", "Construction and two updates")
    with tempfile.TemporaryDirectory() as cache:
        for case, kernel, runs in (
            ("Numba, compiling", "auto", 1),
            ("Numba, cached", "auto", 5),
            ("Foreach", "foreach", 5),
        ):
            samples = [_fresh(_start_up, NUMBA_CACHE_DIR=cache, EMAPYTREE_KERNEL=kernel) for _ in range(runs)]
            row(case, *(duration(statistics.median(column)) for column in zip(*samples)))


def _update_memory(index, kernel):
    import peers

    workload = workloads.CPU[index]
    model = workload.model()
    if kernel in peers.PEERS:
        return peak_growth(peers.PEERS[kernel](model, workload.store)[0])
    return peak_growth(peers.ours(model, workload.store, kernel).update)


def _synthesis_memory(folder):
    from emapytree import posthoc

    return peak_growth(lambda: posthoc.synthesize(folder, sigma_rel=0.07))


def memory():
    from emapytree import PostHocEMA

    header("Peak memory of an update, beyond the store", "Workload", "Numba", "Foreach", "timm")
    for index, workload in enumerate(workloads.CPU[:3]):
        row(workload.name, *(f"{_fresh(_update_memory, index, k):.0f} MiB" for k in ("auto", "foreach", "timm")))

    header("Peak memory of a synthesis", "Snapshots", "float32 model", "Largest leaf", "Peak")
    tree = {f"leaf{index}": torch.randn(2**20) for index in range(16)}
    with tempfile.TemporaryDirectory() as folder:
        tracker = PostHocEMA(tree, folder, snapshot_every=10, snapshot_dtype=torch.float16)
        for count in (20, 200):
            while tracker.step < 10 * count:
                tracker.update()
            row(count, "64 MiB", "4 MiB", f"{_fresh(_synthesis_memory, folder):.0f} MiB")


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))))
