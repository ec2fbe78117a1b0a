"""Train a small network on scikit-learn's digits, and compare its average with its raw weights and an annealed run."""

import sys

import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim.lr_scheduler import ConstantLR, CosineAnnealingLR
from tqdm import trange

from emapytree import EMAPytree, compare

STEPS, BATCH, EVALUATE_EVERY = 3000, 32, 25

images, labels = load_digits(return_X_y=True)
parts = train_test_split(images.astype("float32") / 16, labels, test_size=0.3, random_state=0, stratify=labels)
train_x, test_x, train_y, test_y = map(torch.from_numpy, parts)


@torch.no_grad()
def evaluate(model):
    logits = model(test_x)
    return {"accuracy": (logits.argmax(1) == test_y).float().mean(), "loss": cross_entropy(logits, test_y)}


def train(rate):
    """The average of a run with a "constant" or a "cosine" rate, and the scores of both models along the way."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 10))
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3, weight_decay=0.1)
    scheduler = CosineAnnealingLR(optimizer, STEPS) if rate == "cosine" else ConstantLR(optimizer, factor=1)
    ema = EMAPytree(model)

    raw, averaged = [], []
    for step in trange(1, STEPS + 1, desc=f"{rate} rate"):
        rows = torch.randint(len(train_x), (BATCH,))
        noisy = train_x[rows] + 0.2 * torch.randn(BATCH, 64)
        optimizer.zero_grad()
        cross_entropy(model(noisy), train_y[rows]).backward()
        optimizer.step()
        scheduler.step()
        ema.update()
        if step % EVALUATE_EVERY == 0:
            raw.append(evaluate(model))
            averaged.append(evaluate(ema))
    return ema, raw, averaged


def draw(curves, path):
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    axes = dict(zip(("accuracy", "loss"), figure.subplots(1, 2)))
    for score, ax in axes.items():
        for label, curve in curves.items():
            ax.plot(range(EVALUATE_EVERY, STEPS + 1, EVALUATE_EVERY), [each[score] for each in curve], label=label)
        ax.set(xlabel="step", ylabel=f"held-out {score}")
    axes["accuracy"].set(ylim=(0.88, 1))
    axes["loss"].set(yscale="log")
    axes["accuracy"].legend()
    figure.savefig(path)


def main(plot_path="demo.png"):
    torch.set_num_threads(1)  # The network is small, and threads crawl when another job shares the cores.
    ema, raw, averaged = train("constant")
    _, annealed, _ = train("cosine")
    draw({"constant rate, raw": raw, "cosine rate, raw": annealed, "constant rate, averaged": averaged}, plot_path)

    print(f"\nOn {len(test_y)} held-out digits, after the run with a constant rate:")
    print(compare(evaluate, ema, by="loss"))
    print(f"\nThe run with a cosine rate ends at a loss of {annealed[-1]['loss']:.4f}.")
    print("An average aims at such an annealed model's quality, at whichever step you stop.")
    print(f"\n{ema}\nThe curves are in {plot_path}")


if __name__ == "__main__":
    main(*sys.argv[1:])
