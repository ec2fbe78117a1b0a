"""The models that the benchmarks average."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn


def transformer(layers, width):
    return nn.Sequential(
        *(nn.TransformerEncoderLayer(width, width // 64, 4 * width, 0.0, batch_first=True) for _ in range(layers))
    )


def policy():
    return nn.Sequential(nn.Linear(17, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 6))


def convolutions():
    return nn.Sequential(*(layer for _ in range(40) for layer in (nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16))))


class Workload(NamedTuple):
    name: str
    build: Callable[[], nn.Module]
    live: torch.dtype = torch.float32
    store: torch.dtype = torch.float32

    def model(self, device="cpu"):
        torch.manual_seed(0)
        with torch.device(device):
            return self.build().to(self.live)


def in_three_precisions(size, build):
    return [
        Workload(f"{size}, fp32", build),
        Workload(f"{size}, bf16, fp32 average", build, torch.bfloat16),
        Workload(f"{size}, bf16, bf16 average", build, torch.bfloat16, torch.bfloat16),
    ]


CPU = [
    *in_three_precisions("85M", lambda: transformer(12, 768)),
    Workload("4.8M in 288 tensors", lambda: transformer(24, 128)),
    Workload("1000 Linear(16, 16)", lambda: nn.Sequential(*(nn.Linear(16, 16) for _ in range(1000)))),
    Workload("RL policy", policy),
    Workload("40 convolutions with BatchNorm", convolutions),
]
BY_SIZE = {"85M": CPU[0], "4.8M": CPU[3], "many": CPU[4], "policy": CPU[5]}
