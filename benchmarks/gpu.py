"""The whole GPU picture: the CUDA tests, and then the benchmarks.

It needs torch, Triton, pytest and the package's requirements. The peers that are installed take part.
"""

import argparse
import gc
import importlib.util
import platform
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))  # A checkout serves without being installed.

import torch  # noqa: E402
from torch import nn  # noqa: E402

from emapytree import PostHocEMA  # noqa: E402

import peers  # noqa: E402
from timing import duration, header, interleaved, row  # noqa: E402
from workloads import Workload, in_three_precisions, transformer  # noqa: E402

LARGE = in_three_precisions("1B", lambda: transformer(20, 2048))
SMALL = [
    Workload("4.8M in 288 tensors", lambda: transformer(24, 128)),
    Workload("1000 Linear(16, 16)", lambda: nn.Sequential(*(nn.Linear(16, 16) for _ in range(1000)))),
]
BATCH = (4, 512, 2048)  # Of a training step of the large model.
COPIED_BYTES = 2**30
ROUNDS = 9
PACKAGES = {"timm": "timm", "ema-pytorch": "ema_pytorch", "diffusers": "diffusers", "torch-ema": "torch_ema"}


def absent_peers():
    return [name for name, package in PACKAGES.items() if not importlib.util.find_spec(package)]


def timed(build, rounds=None):
    """Seconds for each call of what `build` returns. Contestants exist one at a time: each holds a whole model."""
    seconds = interleaved({"call": build()}, rounds=rounds or ROUNDS, sync=torch.cuda.synchronize)["call"]
    gc.collect()
    torch.cuda.empty_cache()
    return seconds


def copy_bandwidth():
    source, target = (torch.ones(COPIED_BYTES // 4, device="cuda") for _ in range(2))
    return 2 * COPIED_BYTES / timed(lambda: lambda: target.copy_(source))


def update():
    peak = copy_bandwidth()
    columns = "emapytree", "Bandwidth", "Foreach kernel", "Hand-written loop", "timm", "Fastest peer", "Ratio"
    header("One update", "Workload", *columns)
    for workload in LARGE + SMALL:
        row(workload.name, *_update_cells(workload, peak))


def _update_cells(workload, peak):
    model, store = workload.model("cuda"), workload.store
    ours, foreach = (timed(lambda k=kernel: peers.ours(model, store, k).update) for kernel in ("auto", "foreach"))
    moved = sum(p.numel() for p in model.parameters()) * (workload.live.itemsize + 2 * store.itemsize)
    bandwidth = f"{moved / ours / peak:.0%} of {peak / 1e9:.0f} GB/s" if moved > COPIED_BYTES else "-"
    names = [name for name in peers.PEERS if name.partition(",")[0] not in absent_peers()]
    if store == torch.bfloat16:  # Without stochastic rounding, such an average does not move.
        names, times = [name for name in names if name == "timm"], {}
    else:
        times = {"hand-written": timed(lambda: peers.BY_HAND["hand-written loop"](model, store)[0])}
    for name in names:
        try:
            times[name] = timed(lambda name=name: peers.updates(model, store, [name])[name])
        except Exception as error:  # Another release of a peer must not cost the rest of the run.
            print(f"{name} failed on {workload.name}, and is left out: {error!r}", file=sys.stderr)
    named = [duration(times[name]) if name in times else "-" for name in ("hand-written", "timm")]
    best = min(times, key=times.get, default=None)
    fastest = (f"{duration(times[best])} ({best})", f"{times[best] / ours:.2f}") if best else ("-", "-")
    return duration(ours), bandwidth, duration(foreach), *named, *fastest


def options():
    """What each option adds to an update of bfloat16 weights."""
    header("Options, from bf16", "Workload", "Plain", "With a view", "overlap", "on_nonfinite", "Two post-hoc profiles")
    for workload in (LARGE[0], *SMALL):
        row(workload.name.partition(", fp32")[0], *_option_cells(workload._replace(live=torch.bfloat16).model("cuda")))


def _option_cells(model):
    def with_view():
        ema = peers.ours(model)
        assert ema.ema_model is not model
        return ema.update

    with tempfile.TemporaryDirectory() as folder:
        builds = [
            lambda: peers.ours(model).update,
            with_view,
            lambda: peers.ours(model, overlap=True).update,
            lambda: peers.ours(model, on_nonfinite="raise").update,
            lambda: PostHocEMA(model, folder, snapshot_every=10**9).update,
        ]
        return [duration(timed(build)) for build in builds]


def offload(steps=4):
    """The stall of a training loop whose average lives on the host."""
    header("Offload", "Workload", "Plain step", "Stall: overlap", "Stall: no overlap", "Stall: timm")
    model, batch = LARGE[0].model("cuda"), torch.randn(BATCH, device="cuda")
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)

    def loop(update, finish=lambda: None):
        def train():
            for _ in range(steps):
                optimizer.zero_grad()
                model(batch).square().mean().backward()
                optimizer.step()
                update()
            finish()

        return train

    def ours(overlap):
        ema = peers.ours(model, device="cpu", overlap=overlap)
        return loop(ema.update, ema.state_dict)  # The last update must end within the time that is taken.

    def timm():
        ema = peers.timm_ema()(model, decay=peers.DECAY, device="cpu")
        return loop(lambda: ema.update(model))

    builds = [lambda: loop(lambda: None), lambda: ours(True), lambda: ours(False)]
    plain, *others = (timed(build, 3) / steps for build in builds + ([] if "timm" in absent_peers() else [timm]))
    stalls = [duration(max(0, other - plain)) for other in others]
    row(LARGE[0].name, duration(plain), *(stalls + ["-"])[:3])


TABLES = {"update": update, "options": options, "offload": offload}


def main(arguments=None):
    """Returns the tests' exit status. The benchmarks run whatever it is: time on a GPU may be scarce."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(TABLES)} (default: all)")
    parser.add_argument("--no-tests", action="store_true", help="run only the benchmarks")
    given = parser.parse_args(arguments)
    if unknown := set(given.tables) - set(TABLES):
        parser.error(f"unknown tables {sorted(unknown)}: choose from {list(TABLES)}")
    if not torch.cuda.is_available():
        parser.error("torch finds no CUDA device. `make test-simulated` runs the CUDA tests without one")
    tests = [sys.executable, "-m", "pytest", "-q", "tests/devices/test_cuda.py"]
    status = 0 if given.no_tests else subprocess.run(tests, cwd=ROOT).returncode
    print(f"torch {torch.__version__}, Python {platform.python_version()}, {torch.cuda.get_device_name()}")
    if absent := absent_peers():
        print(f"Not installed, and left out: {', '.join(absent)}")
    for table in given.tables or TABLES:
        TABLES[table]()
    print(f"\nPeak device memory: {torch.cuda.max_memory_allocated() / 1e9:.1f} GB")
    if status:
        print("The CUDA tests failed: see above.")
    return status


if __name__ == "__main__":
    sys.exit(main())
