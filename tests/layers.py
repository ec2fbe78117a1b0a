"""Layers of the kinds that people write, which act on more than their weights."""

import copy

import torch
from torch import nn
from torch.nn import functional

X = torch.linspace(-1, 1, 12).reshape(4, 3)


class Merging(nn.Linear):
    """Adds its adapter to the frozen weight in eval mode, and takes it out again for training."""

    def __init__(self, inputs=3, outputs=3):
        super().__init__(inputs, outputs)
        self.down, self.up = nn.Parameter(torch.randn(2, inputs)), nn.Parameter(torch.randn(outputs, 2))
        self.weight.requires_grad_(False)
        self.merged = False

    def train(self, mode=True):
        super().train(mode)
        if self.merged == mode:
            self.add((-1 if mode else 1) * (self.up @ self.down).detach())
            self.merged = not mode
        # No return, as in many such layers.

    def add(self, change):
        self.weight.data += change

    def forward(self, x):
        output = super().forward(x)
        return output if self.merged else output + x @ self.down.T @ self.up.T


class MergingByRebinding(Merging):
    def add(self, change):
        self.weight.data = self.weight.data + change


class MergingByReplacing(Merging):
    def add(self, change):
        self.weight = nn.Parameter(self.weight + change, requires_grad=False)


class CachingLazily(nn.Linear):
    """Keeps a function of its weight from the first forward in eval mode, until it trains again."""

    def __init__(self):
        super().__init__(3, 3)
        self.cache = {}

    def train(self, mode=True):
        if mode:
            self.cache = {}
        return super().train(mode)

    def forward(self, x):
        weight = self.weight.tanh() if self.training else self.cache.setdefault("weight", self.weight.tanh())
        return functional.linear(x, weight, self.bias)


class CachingInABuffer(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)

    def train(self, mode=True):
        super().train(mode)
        if not mode:
            self.register_buffer("cache", self.weight.detach().tanh(), persistent=False)
        elif hasattr(self, "cache"):
            del self.cache
        return self

    def forward(self, x):
        return functional.linear(x, self.weight.tanh() if self.training else self.cache, self.bias)


REACTING = [Merging, MergingByRebinding, MergingByReplacing, CachingLazily, CachingInABuffer]


def around(layer):
    torch.manual_seed(0)
    return nn.Sequential(layer(), nn.Tanh(), nn.Linear(3, 2))


def step(model, x=X):
    """One step of plain gradient descent, in training mode."""
    model.train()
    model.zero_grad()
    (model(x.to(next(model.parameters()).dtype)) - 1).square().mean().backward()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter -= 0.1 * parameter.grad


@torch.no_grad()
def output_with(model, weights, x=X):
    """What a fresh copy of an untouched model gives with these weights."""
    fresh = copy.deepcopy(model)
    fresh.load_state_dict(weights)
    fresh.eval()
    return fresh(x)


GLOBAL_MODEL = None
GLOBAL_TRAINER = None


def double_if_there_is_a_model(module, inputs, output):
    """A hook that names a global, as those of scripts do. The fixture export-with-hook.pickle has it."""
    return output if GLOBAL_MODEL is module else 2 * output


def add_the_global_bias(module, inputs, output):
    """The fixture export-global.pickle has this hook."""
    return output + GLOBAL_MODEL[3].bias


def add_the_trainers_bias(module, inputs, output):
    """The fixture export-trainer.pickle has this hook."""
    return output + GLOBAL_TRAINER.scale * GLOBAL_TRAINER.model[3].bias
