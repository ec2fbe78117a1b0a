"""Checkpoints written by the installed libraries are imported, and both averages then go on alike."""

import copy

import ema_pytorch
import lightning.pytorch as pl
import pytest
import torch
from diffusers.training_utils import EMAModel
from test_lightning import QUIET, data, module
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch_ema import ExponentialMovingAverage

from emapytree import EMAPytree
from emapytree.migrate import import_state
from emapytree.schedules import Constant, Debiased, InverseGamma, NumUpdates, Uniform

from helpers import close, copied, net, refused, run, same, shift, started
from peers import timm_ema

SLOW = {"update_after_step": 2, "update_every": 3}


def _ema_pytorch(model, **options):
    peer = ema_pytorch.EMA(model, **SLOW, **options)
    return peer, peer.update, peer.ema_model.parameters, SLOW


def _timm(model):
    peer = timm_ema()(model, 0.9)
    return peer, lambda: peer.update(model), peer.module.parameters, {"schedule": Constant(0.9)}


def _diffusers(model):
    peer = EMAModel(model.parameters(), 0.9)
    ours = {"schedule": NumUpdates(0.9), "update_after_step": 1}
    return peer, lambda: peer.step(model.parameters()), lambda: peer.shadow_params, ours


def _torch_ema(model):
    peer = ExponentialMovingAverage(model.parameters(), 0.9)
    return peer, peer.update, lambda: peer.shadow_params, {"schedule": NumUpdates(0.9)}


def _averaged(model):
    peer = AveragedModel(model)
    return peer, lambda: peer.update_parameters(model), peer.module.parameters, {"schedule": Uniform()}


@pytest.mark.parametrize(
    "build",
    [_ema_pytorch, lambda m: _ema_pytorch(m, include_online_model=False), _timm, _diffusers, _torch_ema, _averaged],
)
def test_a_half_finished_run_continues(build, tmp_path):
    model = net()
    peer, update, parameters, options = build(model)
    ema = EMAPytree(model, **options)
    for step in range(1, 22):
        shift(model)
        update()
        if step == 11:
            torch.save(peer.state_dict(), tmp_path / "theirs.pt")
            import_state(ema, torch.load(tmp_path / "theirs.pt"))
            assert build is _timm or ema.step == 11
        elif step > 11:
            ema.update()
    torch.testing.assert_close(list(ema.ema_pytree.parameters()), list(parameters()))


@pytest.mark.parametrize("nest", [lambda s: s, lambda s: {"state_dict_ema": s, "state_dict": {}, "epoch": 3}])
@pytest.mark.parametrize("schedule", [InverseGamma(0.999), Debiased(0.999), NumUpdates(0.999)])
def test_weights_without_a_step_count_as_fully_warmed_up(schedule, nest):
    ema, weights = EMAPytree(net(), schedule=schedule, update_after_step=100, update_every=10), copied(net())
    import_state(ema, nest(weights))
    same(ema.weights(), weights)
    ema.update()
    assert ema.get_current_decay() == pytest.approx(0.999, abs=1e-12)


def test_a_step_within_the_warm_up_is_not_overwritten():
    ema, weights = EMAPytree(net(), update_every=1, power=1), copied(net())
    with pytest.warns(UserWarning, match="update_after_step is now 0"):
        import_state(ema, weights, step=9)
    ema.update()
    torch.testing.assert_close(ema.weights()["0.bias"], 0.9 * weights["0.bias"] + 0.1 * ema.pytree[0].bias)


@pytest.mark.parametrize("step", [0, 1])
def test_an_average_at_the_first_steps_is_not_overwritten(step):
    ema, weights = EMAPytree(net(), schedule=0.9), copied(net())
    import_state(ema, {"ema": weights, "step": step})
    ema.update()
    torch.testing.assert_close(ema.weights()["0.bias"], 0.9 * weights["0.bias"] + 0.1 * ema.pytree[0].bias)


def test_a_list_of_the_trainable_parameters_is_recognised():
    model = net()
    model[0].requires_grad_(False)
    peer = EMAModel([p for p in model.parameters() if p.requires_grad])
    expected = copied(model)
    shift(dict(model[3].named_parameters()))
    ema = EMAPytree(model, trainable_only=True)
    import_state(ema, peer.state_dict(), step=500)
    same(ema.weights(), expected)


def test_nemo_needs_the_order_when_it_has_several_groups():
    model, other = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    ema = EMAPytree(model, schedule=Constant(0.9))

    def checkpoint(*groups):
        optimizer = torch.optim.SGD([{"params": list(group.parameters())} for group in groups])
        averages = tuple(p.detach() for group in groups for p in group.parameters())
        state = {"opt": optimizer.state_dict(), "ema": averages, "current_step": 7, "decay": 0.9, "every_n_steps": 1}
        return {"state_dict": {}, "optimizer_states": [state]}

    with refused(ema, ValueError, "parameters="):
        import_state(ema, checkpoint(other[1], other[0]))
    import_state(ema, checkpoint(other[1], other[0]), parameters=[*model[1].parameters(), *model[0].parameters()])
    same(ema.weights(), other)
    import_state(ema, checkpoint(model))
    same(ema.weights(), model)
    assert ema.step == 7


@pytest.mark.filterwarnings("ignore:(?!emapytree)")
def test_lightnings_weight_averaging(tmp_path):
    class Saver(pl.Callback):
        def on_validation_batch_end(self, trainer, *_):
            trainer.save_checkpoint(tmp_path / "validating.ckpt")

    theirs = pl.callbacks.EMAWeightAveraging(decay=0.5)
    saver = pl.callbacks.ModelCheckpoint(tmp_path, "last")
    pl.Trainer(max_epochs=1, callbacks=[theirs, saver, Saver()], num_sanity_val_steps=0, **QUIET).fit(
        module(pl), data(), data(1)
    )
    ema = EMAPytree(module(pl), schedule=Constant(0.5))
    import_state(ema, torch.load(tmp_path / "last.ckpt"))
    same(ema.weights(), theirs._average_model.module)
    assert ema.step == 10
    with refused(ema, ValueError, "during validation"):
        import_state(ema, torch.load(tmp_path / "validating.ckpt"))


def test_ema_pytorchs_other_classes(tmp_path):
    model = net()
    ema = EMAPytree(model, schedule=Constant(0.9))
    posthoc = ema_pytorch.PostHocEMA(model, sigma_rels=(0.05, 0.1), checkpoint_folder=tmp_path)
    posthoc.update()
    posthoc.checkpoint()
    with refused(ema, ValueError, "several averages"):
        import_state(ema, posthoc.state_dict())
    with refused(ema, ValueError, "file's name"):
        import_state(ema, torch.load(tmp_path / "0.1.pt"))
    import_state(ema, torch.load(tmp_path / "0.1.pt"), step=1)
    close(ema.weights(), model, 1e-3)
    with refused(ema, ValueError, "no weights"):
        import_state(ema, ema_pytorch.EMAPytree({"w": torch.ones(1)}).state_dict())
    with pytest.warns(UserWarning, match="never updates a module"):
        import_state(ema, ema_pytorch.EMAPytree(copy.deepcopy(model)).state_dict())


@pytest.mark.parametrize(
    ("state", "match"),
    [
        (lambda: {}, "no weights"),
        (lambda: net().state_dict(), "Pass step="),
        (lambda: net(5).state_dict(), "shape"),
        (lambda: net()[:2].state_dict(), r"lacks '3\.bias'"),
        (lambda: {"model": net().state_dict(), "epoch": 1}, "'model' is the average"),
        (lambda: {"model_ema": copied(net()), "state_dict_ema": copied(net())}, "several averages"),
        (lambda: EMAModel(net()[:2].parameters()).state_dict(), "lists 4 tensors"),
        (lambda: EMAModel(list(net().parameters())[::-1]).state_dict(), r"Tensor 0.*'0\.weight'"),
        (lambda: started(net()[:2]).state_dict(), r"lacks '3\.bias'"),
    ],
)
def test_what_cannot_be_imported_is_refused_with_the_reason(state, match):
    ema = EMAPytree(net(), schedule=Uniform())
    with refused(ema, ValueError, match):
        import_state(ema, state())


def test_an_imported_average_lags_only_by_the_steps_since():
    model = nn.Linear(2, 2)
    ema = EMAPytree(model, schedule=0.9999)
    import_state(ema, {"ema": copied(model), "step": 50})
    same(ema.weights(), copied(model))
    run(ema, 50)
    with pytest.warns(UserWarning, match="after 100 steps, the mean age of its weights is 50 steps"):
        ema.weights()
