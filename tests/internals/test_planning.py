import jax.numpy as jnp
import numpy as np
import pytest
import torch

from emapytree._average import Average
from emapytree._tree.leaves import as_tensor
from emapytree._tree.walk import Walk
from emapytree._update.plan import Plan

from helpers import net, run, started

pytestmark = pytest.mark.usefixtures("kernel")


def test_an_unchanged_tree_is_planned_once_and_a_skipped_step_looks_at_nothing(monkeypatch):
    ema = started(net(), update_every=3)
    monkeypatch.setattr(Plan, "__init__", None)
    run(ema, 6)
    monkeypatch.setattr(Average, "_current_plan", None)
    run(ema, 2)
    assert ema.step == 9


def test_a_change_of_mode_is_no_change_of_the_tree(monkeypatch):
    ema = started(net())
    monkeypatch.setattr(Plan, "_rebind", None)
    for mode in (torch.inference_mode(), torch.no_grad(), torch.autocast("cpu")):
        with mode:
            ema.update()
    ema.pytree.requires_grad_(False)
    ema.update()
    assert ema.step == 5


def test_a_tree_of_the_same_shape_only_rebinds(monkeypatch):
    def tree():
        return {"a": [torch.rand(3), None], "n": np.random.rand(2), "j": jnp.asarray(np.random.rand(2)), "lr": 0.1}

    model = net()
    model.register_buffer("cache", torch.ones(1), persistent=False)
    averages = [started(tree()), started({"w": torch.rand(3)}), started(model)]
    views = [ema.ema_pytree for ema in averages]
    for ema in averages:
        ema.update()
    monkeypatch.setattr(Plan, "__init__", None)
    for step in range(3):
        if step == 1:
            monkeypatch.setattr(Walk, "__init__", None)
        averages[0].update(tree())
        averages[1].update({"w": torch.rand(3)})
        model[1].running_mean, model.cache = torch.rand(4), torch.rand(step + 1)
        averages[2].update()
        assert torch.equal(views[2].cache, model.cache)


def test_a_jax_array_crosses_and_copies_nothing():
    for array in (jnp.ones(64), jnp.ones(64, jnp.bfloat16)):
        assert as_tensor("", array).data_ptr() == array.unsafe_buffer_pointer()
