"""Counters, settings, and the ways to choose a decay."""

import itertools
import threading

import jax
import jax.numpy as jnp
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from emapytree import EMAPytree, functional, schedules
from emapytree.schedules import Debiased, Linear, NumUpdates, Schedule

from helpers import Reference, close, copied, may_stand_still, net, refused, run, same, shift, started


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_state_that_is_filled_in_place_resumes(dtype, tmp_path):
    def build():
        model = nn.Conv2d(3, 4, 2).to(dtype, memory_format=torch.channels_last)
        return EMAPytree(model, schedule=Debiased(0.9), update_every=2)

    whole, resumed = build(), build()
    view = resumed.ema_pytree
    run(whole, 6)
    dcp.save(whole.state_dict(), checkpoint_id=tmp_path)
    dcp.load(resumed.state_dict(), checkpoint_id=tmp_path)
    for _ in range(3):
        run(whole, 1)
        resumed.update(whole.pytree)
    same(resumed, whole)
    same(view, whole.weights())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_state_that_is_kept_is_one_moment_and_a_clone_of_it_another(dtype):
    ema = EMAPytree(nn.Conv2d(3, 4, 2).to(dtype, memory_format=torch.channels_last), schedule=Debiased(0.9))
    run(ema, 10)
    kept, cloned, then = ema.state_dict(), copied(ema), (ema.weights(), ema.lag)
    run(ema, 90)
    now = ema.weights(), ema.lag
    for state, step, (weights, lag) in ((kept, 100, now), (cloned, 10, then)):
        ema.load_state_dict(state)
        assert (ema.step, ema.lag) == (step, lag)
        same(ema.weights(), weights)


@pytest.mark.parametrize("has_view", [False, True])
@pytest.mark.parametrize("change", ["model.double()", "model[3].double()", "model.pop(3), ema.adapt()"])
def test_a_kept_state_stays_one_moment_when_some_averages_get_new_memory(change, has_view):
    model = net()
    ema, reference = started(model), Reference()
    reference.update(model)
    view = ema.ema_model if has_view else None
    kept, then = ema.state_dict(), copied(ema)
    exec(change)
    for _ in range(3):
        run(ema, 1)
        reference.update(model)
    same(kept, then)
    assert ema.step == 4
    close(view or ema.weights(), {key: reference.values[key] for key in model.state_dict()})


def test_a_write_through_the_state_is_not_undone_by_a_cast_view():
    ema = started({"w": torch.ones(1, dtype=torch.bfloat16)})
    view = ema.ema_pytree
    ema.state_dict()["average/w"].fill_(5)
    ema.update()
    assert view["w"] == 3


@pytest.mark.parametrize("assign", ["ema.step = 100_000", "ema.step.fill_(100_000)", "ema.step += 100_000"])
def test_an_assigned_step_counts_as_that_many_updates(assign):
    ema = EMAPytree(torch.ones(1, dtype=torch.float64), schedule=NumUpdates(0.9999))
    ema.reset(torch.zeros(1))
    exec(assign)
    ema.update()
    assert ema().item() == pytest.approx(1e-4)


@may_stand_still
def test_reading_the_step_loses_none():
    ema, stop = started(torch.zeros(1)), threading.Event()
    ema.schedule = lambda t: 0.5 + 0 * int(ema.step)

    def log():
        while not stop.wait(1e-5):
            int(ema.step), bool(ema.initted), repr(ema)

    logger = threading.Thread(target=log)
    logger.start()
    for _ in range(3000):
        ema.update()
    stop.set()
    logger.join()
    assert ema.step == 3001


def test_a_decay_may_be_a_number_or_come_with_the_update():
    ema = EMAPytree(torch.zeros(1), schedule=0.5)
    ema.update(decay=0.9)
    assert (ema.schedule, ema.update_every, ema.update_after_step) == (schedules.Constant(0.5), 1, 0)
    ema.update(torch.tensor([8.0]), decay=0.75)
    ema.update()
    assert ema().item() == 5
    with refused(ema, ValueError, "decay"):
        ema.update(decay=2)
    state = functional.update(
        functional.update(functional.init(torch.zeros(1)), torch.zeros(1)), torch.ones(1), schedule=0.75
    )
    assert functional.average(state) == 0.25


@pytest.mark.parametrize(
    ("warm_up", "every", "steps", "counts"),
    [
        (2, 3, 10, [(2, 2, 1), (5, 3, 2), (8, 3, 3)]),
        # Here the last step of the warm-up is an applied one, which the schedule must neither see nor count.
        (4, 3, 10, [(3, 3, 1), (6, 3, 2)]),
        (2, 1, 4, [(1, 1, 1), (2, 1, 2)]),
    ],
)
def test_a_users_schedule_sees_all_three_counts(warm_up, every, steps, counts):
    seen = []

    class Spy(Schedule):
        def __call__(self, t, n=1, u=None):
            seen.append((t, n, u))
            return 0.5

    run(EMAPytree(net(), schedule=Spy(), update_after_step=warm_up, update_every=every), steps)
    assert seen == counts


def test_the_last_step_of_the_warm_up_copies_and_the_next_averages():
    ema = EMAPytree(torch.zeros(1), schedule=0.5, update_after_step=3)
    found = []
    for value in (2.0, 4.0, 8.0, 16.0):
        ema.update(torch.tensor([value]))
        found.append(ema().item())
    assert found == [2, 4, 8, 12]


def test_the_linear_ramp():
    assert [Linear(0.9, 1.0, 10)(t) for t in (1, 5, 10, 99)] == pytest.approx([0.91, 0.95, 1, 1])


@pytest.mark.parametrize("name", ["bfloat16", "torch.bfloat16"])
def test_a_dtype_may_be_named(name):
    ema = started(torch.zeros(1), dtype=name)
    assert ema.state_dict()["average/"].dtype == ema.weights(name)[""].dtype == torch.bfloat16
    with pytest.raises(ValueError, match=r"dtype must be.*'bf16'"):
        EMAPytree(net(), dtype="bf16")


def test_save_and_load(tmp_path):
    ema, resumed, path = started(net()), EMAPytree(net(), schedule=0.5), tmp_path / "new" / "ema.safetensors"
    run(ema, 2)
    ema.save(path)
    resumed.load(str(path))
    same(resumed, ema)
    path.write_bytes(path.read_bytes()[:-9])
    with refused(resumed, ValueError, r"ema\.safetensors is truncated"):
        resumed.load(path)


def test_load_weights_restart_and_is_averaging():
    ema, weights = EMAPytree(net(), update_after_step=4, update_every=1), copied(net())
    ema.load_weights(weights, step=9)
    same(ema.weights(), weights)
    assert (ema.step, ema.is_averaging) == (9, True)
    with refused(ema, ValueError, r"lacks '0\.bias'"):
        ema.load_weights({key: value for key, value in weights.items() if key != "0.bias"})
    ema.restart()
    assert (ema.step, ema.initted, ema.is_averaging) == (0, False, False)
    run(ema, 1)
    same(ema.weights(), ema.pytree)


def test_a_decay_that_float32_cannot_resolve_is_reported():
    tree = {"w": torch.ones(1)}
    with pytest.warns(UserWarning, match="float32 can resolve"):
        started(tree, 0.999999).update()
    with pytest.warns(UserWarning, match="float32 can resolve"):
        functional.update(functional.update(functional.init(tree), tree), tree, schedule=0.999999)
    with pytest.warns(UserWarning, match="float32 can resolve"):
        jax.jit(lambda state: functional.update(state, jnp.ones(1), schedule=0.999999))(functional.init(jnp.ones(1)))
    shift(tree)
    started(tree, 0.99999).update()


def test_an_endless_iterator_is_refused():
    with pytest.raises(ValueError, match=r"'w' is an iterator that yields over 1,000,000"):
        EMAPytree({"w": itertools.cycle([torch.ones(1)])})


def test_the_first_matching_rule_wins_among_names_and_globs():
    tree = {key: torch.zeros(1) for key in ("a", "ab", "b", "c[0]")}
    ema = started(tree, rules={"ab": "keep", "a*": "copy", "a": "keep", "c[0]": "keep"})
    shift(tree, 2)
    ema.update()
    assert [value.item() for value in ema.weights().values()] == [2, 0, 1, 0]


def test_a_tree_that_comes_with_a_step_that_is_not_due_becomes_the_live_one():
    ema = started(torch.zeros(1), update_every=2)
    ema.update(torch.tensor([8.0]))
    ema.update()
    assert ema().item() == 4


def test_averaging_begins_with_the_last_copy_of_the_warm_up():
    ema = EMAPytree(net(), update_after_step=3, update_every=1)
    found = []
    for _ in range(4):
        ema.update()
        found.append(ema.is_averaging)
    assert found == [False, False, True, True]


def test_the_first_update_copies_even_at_a_step_that_is_not_due():
    ema = EMAPytree(torch.zeros(1), schedule=0.5, update_every=10)
    ema.step = 5
    ema.update(torch.tensor([8.0]))
    assert ema().item() == 8


def test_an_assigned_step_goes_on_like_a_run_that_got_there():
    whole, assigned = (EMAPytree(torch.zeros(1), schedule=schedules.HalfLife(5), update_every=3) for _ in range(2))
    for _ in range(5):
        whole.update()
    assigned.update()
    assigned.step = 5
    for ema in (whole, assigned):
        ema.update(torch.ones(1))
        ema.update()
        assert ema().item() == pytest.approx(1 - 0.5 ** (3 / 5))


def test_a_state_that_is_filled_in_place_is_taken_even_if_no_counter_changes():
    ema, saved = (started(nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)) for _ in range(2))
    for key, tensor in ema.state_dict().items():
        tensor.copy_(saved.state_dict()[key])
    same(ema.weights(), saved.weights())


def test_clearing_initted_in_place_lets_go_of_given_weights():
    tree = {"w": torch.ones(1)}
    ema = EMAPytree(tree)
    ema.load_weights({"w": torch.zeros(1)})
    ema.initted.fill_(False)
    ema.update()
    assert ema.weights()["w"] == 1
