import copy
import io
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from emapytree import EMAOptimizer, EMAPytree
from emapytree.schedules import Constant

from helpers import Reference, close, copied, net, refused, same, started, without_garbage_collector

X = torch.linspace(-1, 1, 12).reshape(4, 3)
OPTIONS = {"schedule": Constant(0.5)}


def backward(model):
    model.zero_grad()
    loss = (model(X) - 1).square().mean()
    loss.backward()
    return loss


def train(model, optimizer, steps=1):
    for _ in range(steps):
        optimizer.step(lambda: backward(model))


class Nested(torch.optim.SGD):
    def step(self, closure=None):
        super().step(closure)
        self.param_groups[0]["params"][0].detach().mul_(0.9)


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.LBFGS, Nested])
def test_attach_updates_once_per_step_until_removed(kind):
    model, reference = net(), Reference()
    torch.optim.SGD(model.parameters())  # A class runs hooks only once it has had an instance.
    ema, optimizer = EMAPytree(model, **OPTIONS), kind(model.parameters(), 0.1)
    handle = ema.attach(optimizer)
    assert ema.attach(optimizer) is handle
    for _ in range(3):
        train(model, optimizer)
        reference.update(model)
    handle.remove()
    train(model, optimizer)
    close(ema.weights(), reference.values)
    ema.attach(optimizer)
    train(model, optimizer)
    assert ema.step == 4


def test_a_compiled_optimizer_step_counts_once():
    model, reference = nn.Linear(3, 1), Reference()
    ema, optimizer = EMAPytree(model, **OPTIONS), torch.optim.Adam(model.parameters(), 0.1)
    ema.attach(optimizer)
    step = torch.compile(optimizer.step, backend="eager")
    for _ in range(4):
        backward(model)
        step()
        reference.update(model)
    close(ema.weights(), reference.values)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("wrapped", [False, True])
def test_steps_that_the_scaler_skips_do_not_count(fused, wrapped):
    model, scaler = nn.Linear(3, 1), torch.amp.GradScaler("cpu")
    twin = copy.deepcopy(model)
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    if wrapped:
        optimizer = EMAOptimizer(optimizer, **OPTIONS)
    ema = optimizer.ema if wrapped else EMAPytree(model, **OPTIONS)
    ema.attach(optimizer)
    for factor in (1, torch.inf, 1):
        optimizer.zero_grad()
        scaler.scale((model(X) - 1).square().mean() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    train(twin, torch.optim.Adam(twin.parameters()), 2)
    assert ema.step == 2
    close(model, twin)


def test_stepping_while_swapped_is_refused_before_the_step():
    model = net()
    ema, optimizer = started(model), torch.optim.SGD(model.parameters(), 0.1)
    ema.attach(optimizer)
    with ema.swapped(), pytest.raises(RuntimeError, match="step the optimizer"):
        train(model, optimizer)
    with pytest.raises(TypeError, match="optimizer must be"):
        ema.attach(model)


class Shrinking:
    """Like Lookahead, it writes the weights after its optimizer has stepped."""

    def __init__(self, optimizer, attribute):
        vars(self).update({attribute: optimizer}, param_groups=optimizer.param_groups, defaults={}, attribute=attribute)

    def step(self, closure=None):
        vars(self)[self.attribute].step(closure)
        self.param_groups[0]["params"][0].detach().mul_(0.9)


class ShrinkingOptimizer(Shrinking, torch.optim.Optimizer):
    """Skips Optimizer.__init__, so torch runs no hooks for it."""


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("attribute", ["optimizer", "base"])
@pytest.mark.parametrize(
    ("kind", "scheduled"), [(Shrinking, ""), (ShrinkingOptimizer, "first"), (ShrinkingOptimizer, "last")]
)
def test_attach_to_a_wrapper_sees_the_weights_after_its_whole_step(kind, scheduled, attribute):
    model, reference = nn.Linear(3, 1), Reference()
    ema, wrapper = EMAPytree(model, **OPTIONS), kind(torch.optim.SGD(model.parameters(), 0.1), attribute)
    scheduler = torch.optim.lr_scheduler.StepLR(wrapper, 1) if scheduled == "first" else None
    with ema.attach(wrapper) as handle:
        scheduler = torch.optim.lr_scheduler.StepLR(wrapper, 1) if scheduled == "last" else scheduler
        assert ema.attach(wrapper) is handle
        for _ in range(3):
            train(model, wrapper)
            reference.update(model)
            if scheduler:
                scheduler.step()
    train(model, wrapper)
    assert ema.step == 3
    close(ema.weights(), reference.values)


@pytest.mark.parametrize("attribute", ["optimizer", "base"])
def test_an_attached_wrapper_pickles_and_is_freed_at_once(attribute):
    model = nn.Linear(3, 1)
    ema, wrapper = EMAPytree(model, **OPTIONS), Shrinking(torch.optim.SGD(model.parameters(), 0.1), attribute)
    ema.attach(wrapper)
    twin, other = pickle.loads(pickle.dumps((model, wrapper)))
    train(twin, other)
    assert ema.step == 0 and not torch.equal(twin.weight, model.weight)
    with without_garbage_collector():
        held = weakref.ref(ema)
        del ema, wrapper
        assert held() is None


def test_what_cannot_be_hooked_is_told_to_call_update():
    with pytest.raises(TypeError, match=r"is a object\. Call ema\.update\(\)"):
        EMAPytree(net()).attach(object())


def test_the_step_with_which_torch_creates_an_optimizers_state_does_not_count():
    model, twin = net(), net()
    ema, optimizer = EMAPytree(model, **OPTIONS), torch.optim.Adam(model.parameters())
    ema.attach(optimizer)
    weights, state = get_state_dict(twin, torch.optim.Adam(twin.parameters()))
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
    assert optimizer.state and ema.step == 0
    train(model, optimizer)
    same(ema.weights(), model)


def wrap(model, **options):
    return EMAOptimizer(torch.optim.Adam(model.named_parameters(), 0.1), **OPTIONS, **options)


@pytest.mark.filterwarnings("error")
def test_the_wrapper_averages_swaps_and_takes_a_scheduler():
    model, reference = nn.Linear(3, 1), Reference()
    optimizer = wrap(model)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    for _ in range(3):
        train(model, optimizer)
        scheduler.step()
        reference.update(model)
    assert isinstance(optimizer, torch.optim.Optimizer)
    assert optimizer.optimizer.param_groups[0]["lr"] == 0.0125
    with optimizer.swapped():
        close(model, reference.values)


@pytest.mark.parametrize("behind_its_back", [False, True])
def test_a_new_group_is_averaged_from_its_current_values(behind_its_back):
    first, second = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.full((1,), 10.0))
    optimizer = EMAOptimizer(torch.optim.SGD([first], 1), **OPTIONS)
    first.grad = second.grad = -torch.ones(1)
    optimizer.step()
    view = optimizer.ema.ema_pytree
    (optimizer.optimizer if behind_its_back else optimizer).add_param_group({"params": [second]})
    optimizer.step()
    assert [value.item() for value in optimizer.ema.ema_pytree.values()] == [1.5, 10.5]
    assert view["0"] == 1.5


@pytest.mark.parametrize("how", ["state", "pickle"])
def test_the_wrapper_resumes_bit_for_bit(how):
    model = nn.Linear(3, 1)
    optimizer = wrap(model)
    train(model, optimizer, 3)
    if how == "pickle":
        twin, resumed = pickle.loads(pickle.dumps((model, optimizer)))
    else:
        torch.save(optimizer.state_dict(), file := io.BytesIO())
        twin = copy.deepcopy(model)
        resumed = wrap(twin)
        resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    train(model, optimizer, 3)
    train(twin, resumed, 3)
    same(resumed.ema, optimizer.ema)
    assert resumed.param_groups is resumed.optimizer.param_groups


def test_a_plain_state_starts_a_fresh_average_and_a_wrong_one_changes_nothing():
    model = nn.Linear(3, 1)
    plain, optimizer = torch.optim.Adam(model.parameters()), wrap(model)
    train(model, optimizer, 2)
    plain.load_state_dict(optimizer.state_dict())
    with refused(optimizer.ema, ValueError, "shape"):
        optimizer.load_state_dict(wrap(nn.Linear(3, 2)).state_dict())
    assert optimizer.state
    with refused(optimizer.ema, ValueError, r"no average.*restart\(\)"):
        optimizer.load_state_dict(plain.state_dict())
    optimizer.ema.restart()
    with pytest.warns(UserWarning, match="no average"):
        optimizer.load_state_dict(plain.state_dict())
    train(model, optimizer)
    same(optimizer.ema.weights(), copied(model))
    assert optimizer.ema.step == 1
