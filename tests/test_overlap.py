import gc
import threading
import time

import pytest
import torch

from emapytree import _kernels

from helpers import copied, net, run, same, shift, started

pytestmark = pytest.mark.usefixtures("kernel")


def in_the_worker(monkeypatch, action):
    def run_later(self, weights, seed, original=_kernels.Pass.run):
        if threading.current_thread() is not threading.main_thread():
            action()
        original(self, weights, seed)

    monkeypatch.setattr(_kernels.Pass, "run", run_later)


@pytest.fixture
def slow(monkeypatch):
    in_the_worker(monkeypatch, lambda: time.sleep(0.03))


def train(model, optimizer):
    optimizer.zero_grad()
    model(torch.randn(4, 3)).square().sum().backward()
    optimizer.step()


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_weights_may_change_right_after_update_returns(slow, dtype):
    model = net()
    plain, overlapped = started(model, dtype=dtype), started(model, dtype=dtype, overlap=True)
    for _ in range(5):
        plain.update()
        overlapped.update()
        shift(model)
    same(overlapped, plain)


def test_update_returns_before_the_work_is_done(monkeypatch):
    gate = threading.Event()
    ema = started({"w": torch.zeros(1)}, overlap=True)
    store = ema.state_dict()["average/w"]
    in_the_worker(monkeypatch, lambda: gate.wait(30))
    ema.update({"w": torch.ones(1)})
    assert store == 0
    gate.set()
    assert ema.weights()["w"] == 0.5


@pytest.mark.parametrize("read", ["ema(x)", "held(x)", "ema.weights()", "copied(ema)", "copied(held)", "swapped(ema)"])
def test_every_read_waits(slow, read):
    def swapped(ema):
        with ema.swapped() as model:
            return copied(model)

    model, results = net().bfloat16(), []
    averages = [started(model), started(model, overlap=True)]
    views = [ema.ema_pytree for ema in averages]
    shift(model)
    for ema, held in zip(averages, views):
        ema.update()
        x = torch.ones(2, 3).bfloat16()
        results.append(eval(read, {"ema": ema, "held": held, "x": x, "copied": copied, "swapped": swapped}))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_supplied_teacher_waits_when_it_is_called_directly(slow):
    model, teachers, outputs = net(), [net(), net()], []
    for teacher, overlap in zip(teachers, (False, True)):
        ema = started(model, ema_pytree=teacher, overlap=overlap)
        outputs.append(teacher(torch.ones(2, 3)))
        assert ema.step == 1
    assert torch.equal(*outputs)


@pytest.mark.parametrize("clamped", [False, True])
def test_attached_it_snapshots_only_what_changes_between_steps(slow, clamped):
    model = net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    plain, overlapped = started(model), started(model, overlap=True)
    plain.attach(optimizer)
    overlapped.attach(optimizer)
    for _ in range(5):
        train(model, optimizer)
        if clamped:
            model[0].weight.detach().clamp_(-0.01, 0.01)
    same(overlapped, plain)
    assert len(overlapped._overlap._job.snapshots) == 3 + clamped


def test_removing_the_hook_waits_for_the_update_that_relies_on_it(slow):
    model = net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    averages = [started(model), started(model, overlap=True)]
    with averages[0].attach(optimizer), averages[1].attach(optimizer):
        for _ in range(3):
            train(model, optimizer)
    train(model, optimizer)
    same(*averages)


def test_a_surprise_write_between_attached_steps_is_reported(slow):
    model = net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    started(model, overlap=True).attach(optimizer)
    for _ in range(3):
        train(model, optimizer)
    model[0].weight.detach().zero_()
    with pytest.warns(UserWarning, match=r"'0\.weight' changed in place"):
        train(model, optimizer)


@pytest.mark.parametrize("call", ["update", "state_dict"])
def test_a_workers_exception_surfaces_on_the_next_call(monkeypatch, call):
    in_the_worker(monkeypatch, lambda: 1 / 0)
    ema = started(net(), overlap=True, update_every=9)
    ema._overlap.join()
    with pytest.raises(ZeroDivisionError):
        getattr(ema, call)()


def test_no_thread_outlives_the_average(slow):
    ema = started(net(), overlap=True)
    ema(torch.ones(2, 3))
    run(ema, 2)
    del ema
    gc.collect()
    assert "emapytree" not in [thread.name for thread in threading.enumerate()]
