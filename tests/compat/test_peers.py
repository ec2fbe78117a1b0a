"""The same numbers as the installed peers, with the arguments that docs/migration.md gives."""

import ema_pytorch
import pytest
import torch
from diffusers.training_utils import EMAModel
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch_ema import ExponentialMovingAverage

from emapytree import EMAPytree
from emapytree.schedules import Constant, NumUpdates, PowerFunction, Uniform

from helpers import close, net, shift
from peers import timm_ema

pytestmark = pytest.mark.usefixtures("kernel")


@settings(max_examples=60)
@given(
    st.one_of(st.floats(0.5, 0.9999), st.just(1.0)),
    st.integers(0, 12),
    st.integers(1, 5),
    st.floats(0.2, 10),
    st.floats(0.1, 2),
    st.floats(0, 0.5),
    st.booleans(),
)
def test_a_script_for_ema_pytorch_gives_the_same_numbers(beta, warm_up, every, inv_gamma, power, floor, supplied):
    def script(library):
        torch.manual_seed(0)
        tree = {"a": torch.randn(5), "b": [torch.randn(2, 3)], "name": "x"}
        own = {"a": torch.ones(5).double(), "b": [torch.ones(2, 3).double()], "name": "x"} if supplied else None
        ema = library(tree, own, beta, warm_up, every, inv_gamma, power, floor, coerce_dtype=supplied)
        seen = []
        for step in range(40):
            shift({"a": tree["a"], "b": tree["b"][0]})
            ema.update()
            if step == 20:
                ema.copy_params_from_pytree_to_ema()
            if step == 30:
                ema.update_moving_average(ema.ema_pytree, ema.pytree)
            decay = ema.get_current_decay() if beta < 1 else 0  # Frozen, the peer reports a decay that it ignores.
            seen.append(
                [ema()["a"].clone(), ema.ema_model["b"][0].clone(), int(ema.step), bool(ema.initted), decay + 0.0]
            )
        return seen

    torch.testing.assert_close(script(EMAPytree), script(ema_pytorch.EMAPytree), rtol=1e-5, atol=1e-5)


def test_karras_ema_is_the_power_function_one_step_later():
    model = net()
    peer, ours = ema_pytorch.KarrasEMA(model, 0.1, update_every=1), EMAPytree(model, schedule=PowerFunction(0.1))
    for step in range(12):
        shift(model), peer.update(), ours.update()
        ours.step += step == 0
    close(dict(ours.ema_model.named_parameters()), dict(peer.ema_model.named_parameters()))


def ema_pytorch_module(model, **options):
    peer = ema_pytorch.EMA(model, update_after_step=3, update_every=2, **options)
    return peer.update, peer.ema_model.parameters


def timm(model, counted=False, **options):
    peer, steps = timm_ema()(model, 0.9, **options), iter(range(1, 99))
    return lambda: peer.update(model, next(steps) if counted else None), peer.module.parameters


def diffusers(model, **options):
    peer = EMAModel(model.parameters(), 0.9, update_after_step=3, **options)
    return lambda: peer.step(model.parameters()), lambda: peer.shadow_params


def torch_ema(model, **options):
    peer = ExponentialMovingAverage(model.parameters(), 0.7, **options)
    return peer.update, lambda: peer.shadow_params


def averaged(model, **options):
    peer = AveragedModel(model, **options)
    return lambda: peer.update_parameters(model), peer.module.parameters


SLOW = {"update_after_step": 3, "update_every": 2}
RAMP = {"beta": 0.9, "update_after_step": 3, "update_every": 1, "inv_gamma": 2, "power": 0.8, "min_value": 0.4}
TIMM_RAMP = {"use_warmup": True, "warmup_gamma": 2, "warmup_power": 0.8, "min_decay": 0.4, "update_after_step": 3}


@pytest.mark.parametrize(
    ("peer", "theirs", "ours", "reset"),
    [
        (ema_pytorch_module, {}, SLOW, False),
        (
            ema_pytorch_module,
            {"param_or_buffer_names_no_ema": {"0.bias"}},
            {**SLOW, "rules": {"0.bias": "copy"}},
            False,
        ),
        (timm, {}, {"schedule": Constant(0.9)}, True),
        (timm, {"counted": True, "update_after_step": 3}, {"schedule": Constant(0.9), "update_after_step": 4}, False),
        (timm, {"counted": True, **TIMM_RAMP}, RAMP, False),
        (diffusers, {}, {"schedule": NumUpdates(0.9), "update_after_step": 4}, False),
        (diffusers, {"use_ema_warmup": True, "inv_gamma": 2, "power": 0.8, "min_decay": 0.4}, RAMP, False),
        (torch_ema, {}, {"schedule": NumUpdates(0.7)}, True),
        (torch_ema, {"use_num_updates": False}, {"schedule": Constant(0.7)}, True),
        (averaged, {}, {"schedule": Uniform()}, False),
        (averaged, {"multi_avg_fn": get_ema_multi_avg_fn(0.9)}, {"schedule": Constant(0.9)}, False),
    ],
)
def test_the_migration_table(peer, theirs, ours, reset):
    model = net()
    (update, parameters), ema = peer(model, **theirs), EMAPytree(model, **ours)
    if reset:
        ema.reset()
    for _ in range(40):
        shift(model)
        update()
        ema.update()
        torch.testing.assert_close(list(ema.ema_pytree.parameters()), list(parameters()))


def test_timms_excluded_buffers_are_copy_rules():
    model = net()
    peer = timm_ema()(model, 0.9, exclude_buffers=True)
    ema = EMAPytree(model, schedule=Constant(0.9), rules={name: "copy" for name, _ in model.named_buffers()})
    ema.reset()
    shift(model)
    peer.update(model)
    ema.update()
    close(ema.weights(), peer.module)


def test_ema_pytorchs_ignored_names_and_switching():
    ours, theirs = nn.Linear(2, 2), nn.Linear(2, 2)
    theirs.load_state_dict(ours.state_dict())
    options = {"update_after_step": 0, "update_every": 1}
    peer = ema_pytorch.EMA(
        theirs, ignore_names={"bias"}, update_model_with_ema_every=5, update_model_with_ema_beta=0.3, **options
    )
    ema = EMAPytree(ours, rules={"bias": "keep"}, allow_different_devices=True, **options)
    for step in range(12):
        peer.update()
        ema.update()
        if step and step % 5 == 0:
            ema.copy_to(keep=0.3)
        shift(ours, 1)
        shift(theirs, 1)
    close(ema.weights(), peer.ema_model)
    torch.testing.assert_close(ours.weight, theirs.weight)
