"""The time of `update()` beside the peers', alone and within a training step."""

import random
import statistics
import tempfile
import time

import torch

from emapytree import EMAPytree

import peers
import workloads
from timing import duration, header, interleaved, row


def update():
    rivals = "Fastest library", "Hand-written loop", "tensordict"
    header("One update, and each rival's time over ours", "Workload", "Kernel", "Ours", *rivals, "Bandwidth")
    source = torch.ones(2**27)
    target = torch.zeros_like(source)
    for workload in workloads.CPU:
        model = workload.model()
        calls = peers.updates(model, workload.store, [*peers.PEERS, *peers.BY_HAND])
        calls |= {kernel: peers.ours(model, workload.store, kernel).update for kernel in ("auto", "foreach")}
        # A CPU's plain copy also reads the lines that it overwrites. An in-place add moves what it counts.
        times = interleaved({**calls, "probe": lambda: target.add_(source)})
        best = min(times.keys() & peers.PEERS.keys(), key=times.get)
        moved = sum(p.numel() for p in model.parameters()) * (workload.live.itemsize + 2 * workload.store.itemsize)
        peak = 3 * source.nbytes / times["probe"]
        for kernel, label in (("auto", "Numba"), ("foreach", "foreach")):
            ours = times[kernel]
            row(
                workload.name,
                label,
                duration(ours),
                f"{times[best] / ours:.2f} ({best})",
                *(f"{times[name] / ours:.2f}" if name in times else "-" for name in peers.BY_HAND),
                f"{moved / ours / peak:.0%} of {peak / 1e9:.0f} GB/s" if moved > 2**28 else "-",
            )
        del calls


def training_step():
    """Updates between real steps, with cold caches, and what each leaves behind for the step after it."""
    header("Within training", "Workload", "Step", "Update", "timm's update", "Step and update", "Step after an update")
    for index, shape, rounds in ((0, (1, 32, 768), 40), (3, (8, 32, 128), 100), (5, (256, 17), 2000)):
        _training_step(workloads.CPU[index], torch.randn(shape), rounds)


def _training_step(workload, batch, rounds):
    model = workload.model()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    updates = {"none": lambda: None, "ours": peers.ours(model).update, **peers.updates(model, torch.float32, ["timm"])}
    samples, order = {name: [] for name in updates}, random.Random(0)
    for _ in range(rounds):
        for name in order.sample(list(updates), len(updates)):
            start = time.perf_counter()
            updates[name]()
            middle = time.perf_counter()
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
            samples[name].append((middle - start, time.perf_counter() - middle))
    (_, plain), (ours, after), (timm, _) = (map(statistics.median, zip(*times)) for times in samples.values())
    row(workload.name, *map(duration, (plain, ours, timm)), *(f"{t / plain - 1:+.1%}" for t in (ours + after, after)))


def posthoc():
    import ema_pytorch

    from emapytree import PostHocEMA

    header("Two post-hoc profiles", "Workload", "ema-pytorch", "emapytree", "Ratio", "Relative to one average")
    for workload in workloads.CPU:
        if workload.store != torch.float32:
            continue
        model = workload.model()
        with tempfile.TemporaryDirectory() as folder:
            theirs = ema_pytorch.PostHocEMA(
                model,
                sigma_rels=(0.05, 0.1),
                update_every=1,
                checkpoint_every_num_steps="manual",
                checkpoint_folder=folder,
            )
            ours = PostHocEMA(model, folder, snapshot_every=10**9)
            ours.update()
            times = interleaved({"theirs": theirs.update, "ours": ours.update, "one": peers.ours(model).update})
        ratios = (f"{times['theirs'] / times['ours']:.2f}", f"{times['ours'] / times['one']:.2f}")
        row(workload.name, duration(times["theirs"]), duration(times["ours"]), *ratios)


def jitted():
    import jax
    import optax

    from emapytree import functional, schedules

    header(
        "A jitted update, state donated",
        "Workload",
        "functional.update",
        "optax, state only",
        "Ratio",
        "optax, with its output",
        "Ratio",
    )
    theirs, schedule = optax.ema(peers.DECAY), schedules.Debiased(peers.DECAY)
    for workload in (workloads.CPU[0], workloads.CPU[3], workloads.CPU[5]):
        tree = {path: jax.numpy.array(p.numpy()) for path, p in workload.model().state_dict().items()}

        def looped(state, step, tree=tree):
            compiled, box = jax.jit(step, donate_argnums=0), [state]
            return lambda: box.append(jax.block_until_ready(compiled(box.pop(), tree)))

        calls = {
            "ours": looped(
                functional.init(tree), lambda state, tree: functional.update(state, tree, schedule=schedule)
            ),
            # With only the state returned, XLA drops the debiased average, and both write the tree once.
            "state": looped(theirs.init(tree), lambda state, tree: theirs.update(tree, state)[1]),
            "output": looped(theirs.update(tree, theirs.init(tree)), lambda last, tree: theirs.update(tree, last[1])),
        }
        ours, *others = interleaved(calls, rounds=101).values()
        row(workload.name, duration(ours), *(cell for t in others for cell in (duration(t), f"{t / ours:.2f}")))


def scaling():
    header("Size of the tree", "Leaves", "Construction", "First update", "Later updates", "Skipped step")
    for count in (10_000, 100_000):
        tree = {f"leaf{index}": torch.ones(8) for index in range(count)}
        build = interleaved({"build": lambda tree=tree: EMAPytree(tree)}, rounds=5)["build"]
        fresh = [EMAPytree(tree) for _ in range(5)]
        first = interleaved({"first": lambda fresh=fresh: fresh.pop().update()}, rounds=3, burst=0)["first"]
        calls = {"later": peers.ours(tree).update, "skipped": peers.ours(tree, update_every=10**12).update}
        row(f"{count:,}", *map(duration, (build, first, *interleaved(calls).values())))
