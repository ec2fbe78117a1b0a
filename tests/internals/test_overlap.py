import os
import signal
import threading
import time

import pytest
import torch

from emapytree import _kernels

from helpers import copied, net, run, same, shift, started

pytestmark = pytest.mark.usefixtures("kernel")


def in_the_worker(monkeypatch, action):
    def run_later(self, *arguments, original=_kernels.Pass.run):
        if threading.current_thread() is not threading.main_thread():
            action()
        original(self, *arguments)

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


@pytest.mark.parametrize("read", ["ema(x)", "ema.weights()", "copied(ema)", "swapped(ema)"])
def test_every_read_waits(slow, read):
    def swapped(ema):
        with ema.swapped() as model:
            return copied(model)

    model, results = net().bfloat16(), []
    averages = [started(model), started(model, overlap=True)]
    shift(model)
    for ema in averages:
        ema.update()
        x = torch.ones(2, 3).bfloat16()
        results.append(eval(read, {"ema": ema, "x": x, "copied": copied, "swapped": swapped}))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_state_that_is_held_is_of_one_moment(slow):
    ema = started({"w": torch.zeros(1)}, overlap=True)
    state = ema.state_dict()
    ema.update({"w": torch.ones(1)})
    assert (state["step"], state["average/w"]) == (2, 0.5)


@pytest.mark.parametrize("supplied", [False, True])
def test_an_average_with_a_view_updates_in_the_foreground(monkeypatch, supplied):
    ema = started(net(), overlap=True, ema_pytree=net() if supplied else None)
    held = ema.ema_model
    in_the_worker(monkeypatch, lambda: 1 / 0)
    run(ema, 2)
    same(held, ema.weights())


WRITES = {
    "nothing": lambda model: None,
    "in place": lambda model: model[0].weight.detach().clamp_(-0.01, 0.01),
    "through data": lambda model: model[0].weight.data.clamp_(-0.01, 0.01),
    "a second, fused optimizer": lambda model: torch.optim.Adam(model.parameters(), 0.1, fused=True).step(),
    "to shared memory": lambda model: model.share_memory(),
    "freed and refilled": lambda model: model[0].weight.untyped_storage().resize_(0).resize_(48).fill_(0),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("start", [0, 3])
def test_attached_it_is_right_whatever_happens_between_steps(slow, write, start):
    model = net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    plain, overlapped = started(model), started(model, overlap=True)
    plain.attach(optimizer)
    overlapped.attach(optimizer)
    for step in range(5):
        train(model, optimizer)
        if step >= start:
            WRITES[write](model)
    same(overlapped, plain)


def test_overlap_can_be_switched_on_and_off(slow):
    model = net().bfloat16()
    plain, switched = started(model), started(model)
    for overlap in (True, False):
        switched.overlap = overlap
        run(plain, 1)
        switched.update()
        assert ("emapytree" in [thread.name for thread in threading.enumerate()]) == overlap
        same(switched, plain)


def test_training_may_go_on_once_the_hook_is_removed(slow):
    model = net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    averages = [started(model), started(model, overlap=True)]
    with averages[0].attach(optimizer), averages[1].attach(optimizer):
        for _ in range(3):
            train(model, optimizer)
    train(model, optimizer)
    same(*averages)


@pytest.mark.parametrize("call", ["update", "state_dict"])
def test_a_workers_exception_surfaces_on_the_next_call(monkeypatch, call):
    in_the_worker(monkeypatch, lambda: 1 / 0)
    ema = started(net(), overlap=True)
    with pytest.raises(ZeroDivisionError):
        getattr(ema, call)()


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs a signal that interrupts a wait")
def test_a_read_waits_again_after_its_wait_was_interrupted(monkeypatch):
    def interrupt_the_wait():
        gate.wait(30)
        time.sleep(0.1)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        time.sleep(0.3)

    gate, ema = threading.Event(), started({"w": torch.zeros(1)}, overlap=True)
    ema.weights()
    in_the_worker(monkeypatch, interrupt_the_wait)
    ema.update({"w": torch.ones(1)})
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            gate.set(), ema.weights(), time.sleep(30)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert ema.weights()["w"] == 0.5


def test_no_thread_outlives_the_average(monkeypatch):
    ema = started({"w": torch.zeros(1)}, overlap=True)
    ema.weights()
    in_the_worker(monkeypatch, lambda: time.sleep(0.5))
    ema.update()
    assert "emapytree" in [thread.name for thread in threading.enumerate()]
    del ema
    assert "emapytree" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_has_the_whole_update_and_can_make_its_own(monkeypatch):
    tree = {"w": torch.zeros(1)}
    ema = started(tree, overlap=True)
    run(ema, 1)  # The kernel is compiled before the fork.
    expected = (ema.weights()["w"].item() + 8) / 2
    in_the_worker(monkeypatch, lambda: time.sleep(0.2))
    tree["w"].fill_(8)
    ema.update()
    child = os.fork()
    if child == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(30)
            assert ema.weights()["w"].item() == pytest.approx(expected)
            ema.update()
            assert ema.weights()["w"].item() == pytest.approx((expected + 8) / 2)
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
