"""Which average gives the best model? docs/decay.md reports the result.

    python benchmarks/outcomes.py [--tasks flow text] [--results runs.json] [--plot docs/decay.png]

Each run keeps many averages of one training run. Choices are made on a validation set, and losses are of a test set.
"""

import argparse
import itertools
import json
import statistics
import warnings
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from emapytree import EMAPytree, compare, schedules

from tasks import TASKS

DEFAULT = "Our default"
METHODS = {
    DEFAULT: {},
    "update_every=10": {"update_every": 10},
    "0.999": {"schedule": 0.999},
    "diffusers' default": {"schedule": schedules.NumUpdates(0.9999)},
    '"auto"': {"schedule": "auto"},
}
# These only serve to find the best average in hindsight.
OTHERS = {f"decay {decay}": {"schedule": decay} for decay in (0.8, 0.9, 0.97, 0.99, 0.997)}
OTHERS |= {f"width {width}": {"schedule": schedules.PowerFunction(width)} for width in (0.01, 0.03, 0.12, 0.17, 0.25)}
CHOSEN = "Default or raw, by `compare`"
RATES, SEEDS = ("constant", "cosine"), (0, 1, 2)


def train(task, rate, seed):
    """One run. Returns each candidate's test loss and lag, and whether `compare` preferred the default to raw."""
    torch.manual_seed(seed)
    training, validation, test = task.data()
    model = task.build().train()
    optimizer = torch.optim.AdamW(model.parameters(), task.learning_rate, fused=True)
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, task.steps)
    averages = {name: EMAPytree(model, **options) for name, options in (METHODS | OTHERS).items()}
    for _ in range(task.steps):
        rows = torch.randint(len(training[0]), (task.batch,))
        optimizer.zero_grad()
        task.loss(model, *(part[rows] for part in training)).backward()
        optimizer.step()
        if rate == "cosine":
            cosine.step()
        for ema in averages.values():
            ema.update()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "emapytree: the average lags")
        chosen = compare(lambda model: task.loss(model, *validation), averages[DEFAULT])
        tested = compare(lambda model: task.loss(model, *test), *averages.values())
    losses = {"Raw weights": tested.raw, **dict(zip(averages, tested.scores))}
    losses[CHOSEN] = tested.raw if chosen.best is None else losses[DEFAULT]
    lags = {name: ema.lag / task.steps for name, ema in averages.items()}
    return {"losses": losses, "lags": lags}


def excess(run, method):
    return run["losses"][method] / min(run["losses"].values()) - 1


def is_worse_than_raw(run, method):
    return run["losses"][method] > 1.005 * run["losses"]["Raw weights"]


def report(runs):
    groups = {}
    for name, run in runs.items():
        groups.setdefault(name.rpartition(", ")[0], []).append(run)
    groups["All"] = list(runs.values())
    methods = ["Raw weights", *METHODS, CHOSEN]
    print("| Run | " + " | ".join(methods) + " |\n" + "|---" * (1 + len(methods)) + "|")
    for name, group in groups.items():
        cells = [f"{statistics.mean(excess(run, method) for run in group):.1%}" for method in methods]
        print(f"| {name} | " + " | ".join(cells) + " |")
    counts = [str(sum(is_worse_than_raw(run, method) for run in runs.values())) for method in methods]
    print(f"| Runs of {len(runs)} that are 0.5% worse than raw | " + " | ".join(counts) + " |")
    lagging = {"over": [], "at most": []}
    for run in runs.values():
        for name, lag in run["lags"].items():
            lagging["over" if lag > 1 / 3 else "at most"].append((run, name))
    for label, found in lagging.items():
        worse, poor = sum(is_worse_than_raw(*each) for each in found), sum(excess(*each) > 0.01 for each in found)
        print(f"Of {len(found)} averages with a lag {label} a third: {worse} worse than raw, {poor} with 1% excess.")


def draw(runs, path):
    figure = Figure(figsize=(10, 4), layout="constrained")
    for axes, rate in zip(figure.subplots(1, 2, sharey=True), RATES):
        group = [run for name, run in runs.items() if rate in name]
        for label, names in {"Other averages": OTHERS, **{name: [name] for name in METHODS}}.items():
            points = [(run["lags"][n], run["losses"][n] / run["losses"]["Raw weights"]) for run in group for n in names]
            style = {"color": "lightgrey", "s": 10} if names is OTHERS else {"s": 22}
            axes.scatter(*zip(*points), label=label, **style)
        axes.axhline(1, color="black", linewidth=0.8)
        axes.axvline(1 / 3, color="black", linestyle=":", label="The warning")
        axes.set(title=f"{rate.capitalize()} learning rate", xlabel="Lag, as a share of the run")
        axes.set_yscale("function", functions=(lambda y: np.arcsinh(20 * (y - 1)), lambda x: 1 + np.sinh(x) / 20))
        axes.set_yticks([0.8, 0.9, 0.95, 1, 1.05, 1.1, 1.25, 1.5, 2, 4, 8])
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    figure.axes[0].set_ylabel("Test loss over that of the raw weights")
    figure.axes[0].legend(loc="upper left")
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--results", type=Path, help="keep the runs in this file, and repeat none that it has")
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    runs = json.loads(options.results.read_text()) if options.results and options.results.exists() else {}
    for task, rate, seed in itertools.product(options.tasks, RATES, SEEDS):
        name = f"{task}, {rate}, seed {seed}"
        if name not in runs:
            runs[name] = train(TASKS[task], rate, seed)
            if options.results:
                options.results.write_text(json.dumps(runs))
    report(runs)
    if options.plot:
        draw(runs, options.plot)


if __name__ == "__main__":
    main()
