"""Slips that would spoil or lose an average are refused or told, with a remedy that works."""

import copy
import gc
import os
import pickle
import weakref

import jax.numpy as jnp
import pytest
import torch
from torch import nn

from emapytree import EMAOptimizer, EMAPytree, PostHocEMA, schedules

from helpers import close, copied, net, refused, run, same, shift, started


def write_by_hand(ema, weights):
    for name, parameter in ema.ema_model.named_parameters():
        parameter.data.copy_(weights[name])


GIVING = {
    "load_weights": lambda ema, weights: ema.load_weights(weights),
    "a step within the warm-up": lambda ema, weights: ema.load_weights(weights, step=0),
    "reset": lambda ema, weights: ema.reset(weights),
    "the view": lambda ema, weights: ema.ema_model.load_state_dict(weights),
    "by hand": write_by_hand,
}


def linear(dtype=torch.float32):
    return nn.Linear(3, 2).to(dtype)


@pytest.mark.parametrize("way", GIVING)
@pytest.mark.parametrize(
    "options",
    [{}, {"schedule": "auto"}, {"schedule": schedules.Debiased(0.9)}, {"ema_pytree": linear}, {"update_after_step": 0}],
    ids=lambda options: ",".join(options),
)
def test_an_update_that_would_copy_over_given_weights_is_refused(way, options):
    ema, weights = EMAPytree(linear(), **options), copied(linear())
    GIVING[way](ema, weights)
    for _ in range(2):
        with refused(ema, RuntimeError, r"load_weights\(weights, step="):
            ema.update()
    same(ema.weights(), weights)
    ema.load_weights(weights, step=1000)
    ema.update()
    close(ema.weights(), weights, 0.1)


@pytest.mark.parametrize("way", GIVING)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_under_a_constant_decay_the_average_goes_on_from_given_weights(way, dtype):
    model, weights = linear(dtype), copied(linear(dtype))
    ema = EMAPytree(model, schedule=0.5)
    GIVING[way](ema, weights)
    ema.update()
    close(ema.weights("float32"), {key: (value.float() + copied(model)[key]) / 2 for key, value in weights.items()})


@pytest.mark.parametrize("way", ["load_weights", "the view"])
def test_weights_that_are_given_during_the_warm_up_stay_safe_through_a_resume(way):
    ema, resumed = EMAPytree(linear()), EMAPytree(linear())
    run(ema, 5)
    GIVING[way](ema, copied(linear()))
    resumed.load_state_dict(ema.state_dict())
    for each in (ema, resumed, pickle.loads(pickle.dumps(ema))):
        with refused(each, RuntimeError, "load_weights"):
            each.update()
    ema.restart()
    run(ema, 1)
    same(ema.weights(), ema.pytree)


@pytest.mark.parametrize("asking", [{"schedule": 0.0}, {"decay": 0}])
def test_a_decay_of_zero_that_was_asked_for_copies(asking):
    ema = EMAPytree(linear(), schedule=asking.get("schedule", 0.5))
    ema.load_weights(copied(linear()))
    ema.update(decay=asking.get("decay"))
    same(ema.weights(), ema.pytree)


def test_a_plain_reset_and_what_a_teachers_forward_writes_are_no_given_weights():
    model = nn.Sequential(nn.Embedding(4, 4, max_norm=0.1), nn.BatchNorm1d(4))
    ema = EMAPytree(model)
    ema.reset()
    for _ in range(3):
        ema.ema_model.train()(torch.arange(4))
        run(ema, 1)
    same(ema.weights(), model)


@pytest.mark.parametrize("zeros", [torch.zeros, jnp.zeros])
@pytest.mark.parametrize("steps", [30, 200])
@pytest.mark.parametrize("read", ["ema.weights()", "ema.export()", "ema.ema_pytree"])
def test_an_average_of_a_tree_that_the_loop_has_left_behind_says_so(zeros, steps, read):
    params = {"w": zeros(3)}
    ema = EMAPytree(params)
    for _ in range(steps):
        params = {"w": params["w"] + 1}
        ema.update()
    with pytest.warns(UserWarning, match=r"has not changed in \d+ steps.*ema\.update\(params\)"):
        eval(read)


def test_an_average_that_is_attached_to_another_models_optimizer_says_so_at_once_and_during_the_run():
    model, other = net(), net()
    ema, optimizer = EMAPytree(model), torch.optim.SGD(other.parameters())
    with pytest.warns(UserWarning, match="none of the live tree's tensors"):
        ema.attach(optimizer)
    with pytest.warns(UserWarning, match="has not changed") as caught:
        for _ in range(600):
            model[1].running_mean += 1
            optimizer.step()
    assert len(caught) == 1


@pytest.mark.parametrize("into", [None, net()], ids=["live", "another"])
def test_copy_to_before_any_update_is_refused(into):
    model = net()
    ema = EMAPytree(model)
    shift(model)
    before = copied(into or model)
    with refused(ema, RuntimeError, "no update"):
        ema.copy_to(into)
    same(into or model, before)


@pytest.mark.parametrize("kind", ["EMAPytree", "PostHocEMA", "EMAOptimizer"])
def test_an_attached_average_counts_a_step_once_and_goes_when_it_is_dropped(kind, tmp_path):
    model = linear()
    optimizer = torch.optim.SGD(model.parameters())
    references = []
    for _ in range(4):  # As when a notebook's cell is run again.
        if kind == "EMAOptimizer":
            ema = EMAOptimizer(optimizer).ema
        else:
            ema = EMAPytree(model) if kind == "EMAPytree" else PostHocEMA(model, tmp_path)
            handle = ema.attach(optimizer)
        references.append(weakref.ref(ema))
    gc.collect()
    optimizer.step()
    assert [reference() is not None for reference in references] == [False, False, False, True]
    with refused(ema, RuntimeError, r"count the step twice.*remove\(\)"):
        ema.update()
    assert ema.step == 1
    if kind != "EMAOptimizer":
        handle.remove()
        ema.update()
        assert ema.step == 2


@pytest.mark.parametrize(
    ("setting", "value", "remedy"),
    [
        ("decay", 0.5, "ema.schedule"),
        ("rules", {}, "new average"),
        ("dtype", torch.float64, "new average"),
        ("device", "cpu", r"ema\.to"),
        ("trainable_only", True, "new average"),
        ("ema_model", net(), "load_weights"),
    ],
)
def test_an_assignment_that_cannot_take_effect_raises(setting, value, remedy):
    ema = started(net())
    with refused(ema, AttributeError, f"{setting} cannot be assigned.*{remedy}"):
        setattr(ema, setting, value)


def test_a_trackers_assignments_take_effect_or_raise(tmp_path):
    tracker = PostHocEMA(linear(), tmp_path / "first")
    for setting, value in (("sigma_rels", (0.2,)), ("schedule", 0.5), ("update_after_step", 9), ("snapshot_every", 0)):
        with pytest.raises((AttributeError, ValueError), match=setting):
            setattr(tracker, setting, value)
    tracker.folder, tracker.snapshot_every = str(tmp_path / "second"), 1
    tracker.update()
    assert len(list((tmp_path / "second").iterdir())) == 1


def test_on_nonfinite_can_be_changed_in_mid_run():
    ema = started(torch.zeros(1))
    ema.update()
    ema.on_nonfinite = "propagate"
    ema.update(torch.tensor([torch.nan]))
    assert ema().isnan()


@pytest.mark.parametrize(
    "checkpoint", ["ema.state_dict()", "other.state_dict()", "parent.state_dict()", "pickle.dumps(ema)"]
)
def test_a_checkpoint_inside_a_swap_is_refused_and_the_average_alone_can_be_saved(checkpoint, tmp_path):
    model = net()
    ema, other, unrelated = started(model), started(model), started(net())
    parent = nn.ModuleDict({"model": model, "ema": ema})
    run(ema, 2)
    with ema.swapped():
        with pytest.raises(RuntimeError, match=r"lack the raw weights.*after the `with` block"):
            eval(checkpoint, {"ema": ema, "other": other, "parent": parent, "pickle": pickle})
        ema.save(tmp_path / "ema.safetensors")
        unrelated.state_dict(), copy.deepcopy(parent)
    other.load(tmp_path / "ema.safetensors")
    same(other, ema)


def test_load_says_what_it_was_given(tmp_path, monkeypatch):
    ema = started(net())
    torch.save(ema.state_dict(), tmp_path / "ema.pt")
    with refused(ema, ValueError, r"ema\.pt was written by torch\.save.*load_state_dict"):
        ema.load(tmp_path / "ema.pt")
    with refused(ema, OSError, tmp_path.name):
        ema.load(tmp_path)

    def forbidden(path, *args, **kwargs):  # Permissions do not stop a test that runs as root.
        raise PermissionError(13, os.strerror(13), str(path))

    monkeypatch.setattr(type(tmp_path), "open", forbidden)
    with pytest.raises(PermissionError, match=r"ema\.pt"):
        ema.load(tmp_path / "ema.pt")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("has_view", [False, True])
def test_a_mask_that_is_loaded_before_the_first_update_is_no_fault(kernel, dtype, has_view):
    model = nn.Linear(2, 2).to(dtype)
    model.register_buffer("mask", torch.zeros(3, dtype=dtype))
    ema = EMAPytree(model, schedule=0.5)
    view = ema.ema_model if has_view else None
    model.mask[0] = -torch.inf
    run(ema, 3)
    assert ema.weights()["mask"][0] == (view or ema.ema_model).mask[0] == -torch.inf


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_constant_weights_that_are_loaded_into_the_view_are_noticed_too(dtype):
    model = nn.Linear(2, 2, bias=False).to(dtype)
    nn.init.zeros_(model.weight)
    ema = EMAPytree(model)
    ema.ema_model.load_state_dict({"weight": torch.full((2, 2), 2.0)})
    with pytest.raises(RuntimeError, match="step="):
        ema.update()
