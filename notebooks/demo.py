"""Train a small network on scikit-learn's digits, and compare its raw and averaged weights."""

import sys

import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.nn.functional import cross_entropy
from tqdm import trange

from emapytree import EMAPytree, compare

STEPS, BATCH, EVALUATE_EVERY = 3000, 32, 25


def main(plot_path="demo.png"):
    torch.manual_seed(0)
    images, labels = load_digits(return_X_y=True)
    parts = train_test_split(images.astype("float32") / 16, labels, test_size=0.3, random_state=0, stratify=labels)
    train_x, test_x, train_y, test_y = map(torch.from_numpy, parts)

    model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 10))
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3, weight_decay=0.1)
    ema = EMAPytree(model, schedule="auto")
    ema.attach(optimizer)

    curves = {"raw": [], "averaged": []}
    for step in trange(1, STEPS + 1, desc="training"):
        rows = torch.randint(len(train_x), (BATCH,))
        noisy = train_x[rows] + 0.2 * torch.randn(BATCH, 64)
        optimizer.zero_grad()
        cross_entropy(model(noisy), train_y[rows]).backward()
        optimizer.step()
        if step % EVALUATE_EVERY == 0:
            with torch.no_grad():
                for curve, logits in zip(curves.values(), (model(test_x), ema(test_x))):
                    accuracy = (logits.argmax(1) == test_y).float().mean()
                    curve.append((step, accuracy.item(), cross_entropy(logits, test_y).item()))

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    for label, curve in curves.items():
        steps, accuracies, losses = zip(*curve)
        left.plot(steps, accuracies, label=label)
        right.plot(steps, losses, label=label)
    left.set(xlabel="step", ylabel="held-out accuracy", ylim=(0.88, 1))
    right.set(xlabel="step", ylabel="held-out loss", yscale="log")
    left.legend()
    figure.savefig(plot_path)

    print(f"Loss on {len(test_y)} held-out digits:")
    print(compare(lambda model: cross_entropy(model(test_x), test_y), ema))
    print("\nAccuracy:")
    print(compare(lambda model: (model(test_x).argmax(1) == test_y).float().mean(), ema, maximize=True))
    print(f"\n{ema}\nThe curves are in {plot_path}")


if __name__ == "__main__":
    main(*sys.argv[1:])
