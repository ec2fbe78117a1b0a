"""Models that change while they train."""

import contextlib

import jax
import jax.numpy as jnp
import optax
import pytest
import torch
from flax.training.train_state import TrainState
from torch import nn
from torch.nn.utils import prune

from emapytree import EMAPytree

from helpers import close, copied, net, refused, run, same, shift, started


def grow(model):
    old = model["words"].weight.detach()
    model["words"] = nn.Embedding.from_pretrained(
        torch.cat([old, torch.full((2, 2), 9.0, dtype=old.dtype)]), freeze=False
    )
    model["head"].weight = model["words"].weight
    model["new"] = nn.Linear(1, 1).to(old.dtype)
    del model["old"]


def vocabulary(dtype=torch.float32):
    model = nn.ModuleDict({"words": nn.Embedding(3, 2), "head": nn.Linear(2, 3, bias=False), "old": nn.Linear(1, 1)})
    model["head"].weight = model["words"].weight
    return model.to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("how", ["adapt", "option"])
def test_matching_leaves_keep_their_average_and_new_ones_start_live(dtype, how):
    model = vocabulary(dtype)
    ema = started(model, on_change="raise" if how == "adapt" else "adapt")
    run(ema, 2)
    view, old = ema.ema_pytree, ema.weights(torch.float32)
    grow(model)
    grown = copied(model)
    if how == "adapt":
        with refused(ema, ValueError, r"adapt\(\).*on_change='adapt'"):
            ema.update()
        ema.adapt()
    shift(model)
    ema.update()
    fresh = grown if how == "adapt" else copied(model)  # The option adapts within the update.
    words = torch.cat([old["words.weight"], fresh["words.weight"][3:]])
    start = {**fresh, "words.weight": words, "head.weight": words}
    close(ema.weights(torch.float32), {key: (start[key].float() + value) / 2 for key, value in copied(model).items()})
    same(view, ema.weights())
    assert ema.step == 4 and view["head"].weight is view["words"].weight


def test_the_old_average_is_still_saved_and_exported(tmp_path):
    model = vocabulary()
    ema = started(model)
    run(ema, 2)
    old, _ = ema.weights(), ema.ema_pytree
    grow(model)
    same(ema.weights(), old)
    ema.save(tmp_path / "old.safetensors")
    with pytest.raises(ValueError, match=r"'old\.weight'.*have left the model.*adapt\(\)"):
        ema.export()
    model["old"] = nn.Linear(1, 1)
    with pytest.warns(UserWarning, match=r"'head\.weight'.*new or resized"):
        exported = ema.export()
    assert torch.equal(exported["words"].weight, torch.cat([old["words.weight"], model["words"].weight[3:]]))
    same(ema.weights(), old)


@pytest.mark.parametrize(
    "damage", ["model.to('meta')", "model[0].weight.untyped_storage().resize_(0)", "model.add_module('loop', model)"]
)
def test_the_average_survives_a_broken_model(damage):
    model = net()
    ema = started(model)
    run(ema, 2)
    old, state, _ = ema.weights(), copied(ema), ema.ema_pytree
    exec(damage)
    same(ema.weights(), old)
    same(ema, state)
    if "loop" not in damage:
        same(ema.export(), old)


def test_pruning_carries_the_average_over_and_back():
    model = nn.Linear(4, 4)
    ema = started(model, on_change="adapt")
    run(ema, 2)
    average = ema.weights()["weight"]
    prune.l1_unstructured(model, "weight", 0.5)
    mask = model.weight_mask
    same(ema.weights(), {"weight_orig": average, "weight_mask": mask, "bias": ema.weights()["bias"]})
    resumed = EMAPytree(model, schedule=0.5)
    resumed.load_state_dict(ema.state_dict())
    prune.remove(model, "weight")
    assert torch.equal(ema.weights()["weight"], average * mask)


@pytest.mark.parametrize("how", ["export", "adapt"])
def test_a_leaf_that_has_shrunk_starts_from_its_live_value(how):
    model = nn.Linear(2, 3)
    ema = started(model)
    run(ema, 2)
    bias = ema.weights()["bias"]
    model.weight = nn.Parameter(model.weight[[0, 2]])
    if how == "adapt":
        ema.adapt()
    with pytest.warns(UserWarning, match="resized") if how == "export" else contextlib.nullcontext():
        same(ema.export(), {"weight": model.weight.detach(), "bias": bias})


@pytest.mark.parametrize("supplied", [False, True])
def test_thawed_parameters_are_averaged_from_then_on(supplied):
    model = nn.Linear(1, 1)
    model.weight.requires_grad_(False)
    ema = started(model, trainable_only=True, ema_pytree=nn.Linear(1, 1) if supplied else None)
    view, before = ema.ema_pytree, copied(model)
    model.requires_grad_(True)
    ema.update()
    shift(model, 2)
    ema.update()
    close(view, {key: value + 1 for key, value in before.items()})


def test_a_load_averages_the_leaves_that_its_state_does_whatever_is_frozen_now():
    def frozen():
        model = net()
        model[0].requires_grad_(False)
        return started(model, trainable_only=True)

    ema, resumed = frozen(), frozen()
    early, early_model, early_weights = copied(ema), copied(ema.pytree), copied(ema.weights())
    ema.pytree.requires_grad_(True)
    run(ema, 3)
    resumed.load_state_dict(ema.state_dict())
    resumed.update(), ema.update(resumed.pytree)
    same(resumed.weights(), ema.weights())

    ema.load_state_dict(early)
    ema.pytree.load_state_dict(early_model)
    same(ema.weights(), early_weights)


def test_a_flax_state_whose_step_becomes_an_array_is_averaged_saved_and_resumed():
    def fresh():
        return TrainState.create(apply_fn=None, params={"w": jnp.zeros(2)}, tx=optax.sgd(1.0))

    step = jax.jit(lambda state: state.apply_gradients(grads={"w": -2 * jnp.ones(2)}))
    state = fresh()
    ema, resumed = EMAPytree(state, schedule=0.5), EMAPytree(fresh(), schedule=0.5)
    for _ in range(2):
        state = step(state)
        ema.update(state)
    resumed.load_state_dict(ema.state_dict())
    for each in (ema, resumed):
        each.update(step(state))
        assert (each.ema_pytree.step, each.ema_pytree.params["w"].tolist()) == (3, [4.5, 4.5])


def test_a_supplied_teacher_must_be_changed_alike():
    model, teacher = vocabulary(), vocabulary()
    ema = started(model, ema_pytree=teacher)
    grow(model)
    with refused(ema, ValueError, "ema_pytree does not match"):
        ema.adapt()
    grow(teacher)
    ema.adapt()
    before = copied(teacher)
    run(ema, 1)
    close(teacher, {key: (before[key] + value) / 2 for key, value in copied(model).items()})


def test_adapting_is_refused_inside_a_swap_and_a_failure_changes_nothing():
    tree = {"w": torch.ones(1)}
    ema = started(tree)
    with ema.swapped(), refused(ema, RuntimeError, "inside swapped"):
        ema.adapt()
    with refused(ema, TypeError, "'odd'.*sparse"):
        ema.adapt({**tree, "odd": torch.ones(1).to_sparse()})
    assert ema.pytree is tree


@pytest.mark.parametrize("read", ["weights", "state_dict"])
def test_a_read_drops_no_average_even_if_changes_are_accepted(read):
    model = net()
    ema = started(model, on_change="adapt")
    run(ema, 3)
    before, head, model[3] = ema.weights(), model[3], nn.Identity()
    getattr(ema, read)()
    with pytest.raises(ValueError, match=r"lacks '3\.bias'.*adapt\(\)"):
        ema(torch.ones(2, 3))
    model[3] = head
    same(ema.weights(), before)


@pytest.mark.parametrize(
    ("change", "origins"),
    [
        ("del model[0]", {"0": "1", "1": "2"}),
        ("model.insert(0, nn.Linear(2, 2))", {"0": None, "1": "0", "2": "1", "3": "2"}),
        ("model[1] = nn.Sequential(model[1])", {"0": "0", "1.0": "1", "2": "2"}),
    ],
)
@pytest.mark.parametrize("met", [False, True])
def test_a_layer_that_is_renumbered_or_wrapped_takes_its_average_along(change, origins, met):
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(3)))
    ema = started(model)
    run(ema, 3)
    before = ema.weights()
    exec(change)
    if met:
        with pytest.raises(ValueError, match="adapt"):
            ema.update()
    ema.adapt()
    for now, then in origins.items():
        expected = before[f"{then}.weight"] if then else model.state_dict()[f"{now}.weight"]
        assert torch.equal(ema.weights()[f"{now}.weight"], expected)


def test_a_run_that_has_thawed_a_layer_resumes_in_a_model_thawed_alike():
    def thawed():
        model = net()
        model[0].requires_grad_(False)
        ema = started(model, trainable_only=True, on_change="adapt")
        model.requires_grad_(True)
        return ema

    first, second = thawed(), thawed()
    run(first, 3)
    second.load_state_dict(first.state_dict())
    same(second.weights(), first.weights())


def test_a_parameter_that_is_frozen_during_the_run_keeps_its_average():
    model = net()
    ema = started(model, trainable_only=True)
    run(ema, 2)
    before = ema.weights()
    model[0].requires_grad_(False)
    ema.adapt()
    same(ema.weights(), before)
