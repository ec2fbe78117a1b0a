"""The foreach kernel on the CPU, where it looks at the averages before it trusts them to torch's lerp."""

import copy
import math
import os

import pytest
import torch
from torch import nn

from helpers import Reference, close, run, run_script, same, shift, started

SHAPES = [(256, 256), (3,), (64,), (256, 256), (), (16, 16), (0, 4), (40_001,), (600, 600)]


def tree():
    leaves = {str(index): torch.randn(shape) for index, shape in enumerate(SHAPES)}
    return leaves | {"turned": torch.randn(256, 256).T, "gaps": torch.randn(64, 2)[:, 0], "count": torch.tensor(0)}


@pytest.fixture(autouse=True)
def without_numba(monkeypatch):
    monkeypatch.setenv("EMAPYTREE_KERNEL", "foreach")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_infinities_stay_and_the_rest_matches_a_reference(dtype):
    live, reference = tree(), Reference(0.7)
    ema = started(live, 0.7, dtype=dtype)
    reference.update(live)
    for step, leaf in enumerate([leaf for leaf in live.values() if leaf.is_floating_point() and leaf.numel()] * 2):
        shift(live)
        leaf[(-1,) * leaf.dim()] = -math.inf if step < len(SHAPES) else 0
        ema.update()
        reference.update(live)
        close(ema.weights(), reference.values)


def test_an_average_that_moves_to_shared_memory_is_followed():
    ema = started(tree(), 0.9)
    run(ema, 2)
    twin = copy.deepcopy(ema)
    ema.state_dict()["average/3"].share_memory_()
    for each in (ema, twin):
        each.ema_pytree["3"][0, 0] = math.inf
        shift(each.pytree, 1)
        each.update()
    same(ema.weights(), twin.weights())
    assert ema.weights()["3"][0, 0] == math.inf


def test_a_module_may_resize_its_tensors_in_the_view():
    model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(5)))
    model.register_buffer("positions", torch.zeros(16))
    ema = started(model)
    before = ema.weights()
    torch.arange(300.0, out=ema.ema_model.positions.resize_(300))
    with pytest.warns(UserWarning, match="'positions' was reshaped"):
        after = ema.weights()
    same(after | {"positions": before["positions"]}, before)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize(("choice", "leaves", "threads_run_in"), [("foreach", 20, "parent"), ("auto", 5, "child")])
def test_small_leaves_bring_no_thread_into_a_fork(choice, leaves, threads_run_in):
    assert run_script("fork_with_small_leaves", leaves, threads_run_in, EMAPYTREE_KERNEL=choice) == "0"
