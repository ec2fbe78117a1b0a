import pickle
import threading

import pytest
import torch
from torch import nn

from helpers import close, copied, net, run, same, shift, started

X = torch.linspace(-1, 1, 6).reshape(2, 3)


def averaged_output(ema):
    with ema.swapped():
        return ema.pytree.eval()(X)


def test_calling_runs_the_average_in_eval_mode_through_hooks():
    ema, seen = started(net()), []
    run(ema, 3)
    ema.register_forward_hook(lambda *_: seen.append(1))
    nn.Sequential(ema).train()
    output = ema(X)
    nn.Sequential(ema).train()
    assert seen and not ema.ema_pytree.training and not output.requires_grad
    assert torch.equal(output, averaged_output(ema))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_reference_stays_current_through_updates_loads_and_casts(dtype):
    model = net().to(dtype)
    model.register_buffer("cache", torch.ones(1, dtype=dtype), persistent=False)
    ema = started(model)
    view, weight, state = ema.ema_pytree, ema.ema_pytree[0].weight, copied(ema)
    for action in (lambda: run(ema, 2), lambda: ema.load_state_dict(state), ema.reset, model.half, model.double):
        action()
        run(ema, 1) if action in (model.half, model.double) else None
        held = copied(view)
        same(held, ema.weights())
        assert torch.equal(weight, held["0.weight"])
    assert ema.ema_pytree is view
    assert view.cache.dtype == torch.float64


def test_a_replaced_layer_appears_in_the_view():
    model = net()
    ema = started(model)
    view = ema.ema_pytree
    model[2] = nn.Tanh()
    ema.update()
    assert torch.equal(view(X), averaged_output(ema))


def test_a_view_that_its_user_casts_stays_current_and_costs_the_store_nothing():
    model = net()
    ema, twin = started(model), started(model)
    view = ema.ema_pytree.half()
    run(ema, 1)
    twin.update()
    same(ema, twin)
    same(view, twin.weights(torch.float16))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_writing_to_the_view_writes_the_average(dtype):
    ema, other = started(net().to(dtype)), net().to(dtype)
    ema.ema_model.load_state_dict(other.state_dict())
    same(ema.weights(), other)
    ema.ema_model[1].running_mean = torch.full((4,), 3, dtype=dtype)
    assert ema.state_dict()["average/1/running_mean"].tolist() == [3] * 4


def test_a_teacher_keeps_its_own_batch_norm_statistics():
    ema = started(net(), rules={"1.running_*": "keep", "1.num_*": "keep"})
    teacher = ema.ema_pytree.train()
    teacher(X)
    statistics = teacher[1].running_mean.clone()
    run(ema, 2)
    assert statistics.any()
    assert torch.equal(ema.weights()["1.running_mean"], statistics)


class Redrawing(nn.Linear):
    """Draws new noise at each change of mode, as a noisy layer of a Q-network may."""

    def train(self, mode=True):
        self.noise = torch.rand(()).item()
        return super().train(mode)


def test_switching_a_layers_mode_takes_no_random_number_from_training():
    ema = started(nn.Sequential(Redrawing(3, 2)))
    before = torch.get_rng_state()
    ema(X)
    ema.update()
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("supplied", [False, True])
def test_a_backward_pass_through_an_outdated_view_is_refused(dtype, supplied, kernel):
    ema = started(nn.Linear(3, 3).to(dtype), ema_pytree=nn.Linear(3, 3).to(dtype) if supplied else None)
    loss = ema(X.to(dtype, copy=True).requires_grad_()).sum()
    run(ema, 1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("wrap", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm, nn.utils.spectral_norm])
def test_reparametrised_layers_have_a_view(wrap):
    ema = started(wrap(nn.Linear(3, 2)))
    run(ema, 2)
    torch.testing.assert_close(ema(X), averaged_output(ema))


def test_a_recurrent_layer_runs_the_average():
    ema = started(nn.GRU(3, 2))
    view = ema.ema_pytree
    run(ema, 2)
    assert torch.equal(view(X)[0], averaged_output(ema)[0])


def test_a_module_that_cannot_be_copied_does_everything_but_the_view():
    model = nn.Linear(3, 2)
    model.lock = threading.Lock()
    ema, before = started(model), copied(model)
    shift(model, 2)
    ema.update()
    ema.load_state_dict(ema.state_dict())
    with ema.swapped():
        close(model, {key: value + 1 for key, value in before.items()})
    with pytest.raises(RuntimeError, match=r"swapped\(\)"):
        ema(X)


@pytest.mark.parametrize("overlap", [False, True])
def test_the_view_can_be_pickled(overlap):
    ema = started(net(), overlap=overlap)
    assert torch.equal(pickle.loads(pickle.dumps(ema.ema_pytree))(X), ema(X))


def test_the_view_keeps_its_mode_when_a_live_layer_is_replaced():
    model = net()
    ema = started(model)
    view = ema.ema_pytree
    view[1].train()
    model[2] = nn.Tanh()
    ema.update()
    assert [layer.training for layer in view] == [False, True, False, False]


def test_an_edit_of_a_cast_view_outlasts_a_cast_of_the_model():
    model = nn.Linear(1, 1).bfloat16()
    nn.init.zeros_(model.weight)
    ema = started(model)
    ema.ema_pytree.weight.fill_(8)
    model.float()
    ema.update()
    assert ema.weights()["weight"].item() == 4
