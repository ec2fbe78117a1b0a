"""Models that change while they train."""

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from emapytree import EMAPytree

from helpers import close, copied, net, refused, run, same, shift, started

pytestmark = pytest.mark.usefixtures("kernel")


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
    if how == "adapt":
        with refused(ema, ValueError, r"adapt\(\).*on_change='adapt'"):
            ema.update()
        ema.adapt()
    else:
        ema.state_dict()
    start = {
        **copied(model),
        **dict.fromkeys(["words.weight", "head.weight"], torch.cat([old["words.weight"], torch.full((2, 2), 9.0)])),
    }
    run(ema, 1)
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


@pytest.mark.parametrize("how", ["adapt", "option"])
def test_thawed_parameters_are_averaged_from_then_on(how):
    model = nn.Linear(1, 1)
    model.weight.requires_grad_(False)
    ema = started(model, trainable_only=True, on_change="raise" if how == "adapt" else "adapt")
    view, before = ema.ema_pytree, copied(model)
    model.requires_grad_(True)
    ema.adapt() if how == "adapt" else ema.update()
    shift(model, 2)
    ema.update()
    close(view, {key: value + 1 for key, value in before.items()})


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
