import dataclasses
import math
import pickle

import pytest
import torch

from emapytree import EMAPytree
from emapytree.schedules import Constant, Cosine, Debiased, HalfLife, InverseGamma, NumUpdates, PowerFunction, Uniform

from helpers import refused

FORMULAS = [
    (InverseGamma(0.9, 2, 0.75, 0.4), lambda t, n, u: 0 if t == 1 else min(max(1 - (0.5 + t / 2) ** -0.75, 0.4), 0.9)),
    (InverseGamma(beta=1), lambda t, n, u: float(t > 1)),
    (Constant(0.9), lambda t, n, u: 0.9),
    (Constant(0.9, per_step=True), lambda t, n, u: 0.9**n),
    (Constant(0, per_step=True), lambda t, n, u: 0),
    (NumUpdates(0.7), lambda t, n, u: min(0.7, (1 + u) / (10 + u))),
    (Debiased(0.9), lambda t, n, u: 1 - 0.1 / (1 - 0.9**u)),
    (Cosine(0.5, 0.99, 40), lambda t, n, u: 0.99 - 0.49 * (1 + math.cos(math.pi * min(t, 40) / 40)) / 2),
    (HalfLife(10), lambda t, n, u: 0.5 ** (n / 10)),
    (HalfLife(10, 0.3), lambda t, n, u: 0.5 ** (n / min(10, 0.3 * t))),
    (PowerFunction(gamma=3), lambda t, n, u: (1 - n / t) ** 4),
    (Uniform(), lambda t, n, u: 1 - n / t),
]


@pytest.mark.parametrize(("schedule", "formula"), [*FORMULAS, (lambda t: t / (t + 3), lambda t, n, u: t / (t + 3))])
@pytest.mark.parametrize(("warm_up", "every"), [(0, 1), (0, 4), (5, 3), (6, 3)])
def test_updates_follow_the_formula(schedule, formula, warm_up, every, kernel):
    live = torch.zeros((), dtype=torch.float64)
    ema = EMAPytree(live, schedule=schedule, update_after_step=warm_up, update_every=every)
    expected = last = updates = 0
    for k in range(1, 70):
        live.fill_(math.sin(k))
        ema.update()
        if (k - 1) % every == 0:
            t = k - warm_up
            updates += t > 0
            decay = formula(t, min(k - last, t), updates) if t > 0 else 0
            assert ema.get_current_decay() == pytest.approx(decay, abs=1e-12)
            expected, last = math.sin(k) + (decay * (expected - math.sin(k)) if k > 1 else 0), k
        assert ema().item() == pytest.approx(expected, abs=1e-12)


def test_uniform_is_the_plain_mean():
    values = torch.randn(50, 3)
    ema = EMAPytree(values[0], schedule=Uniform())
    for value in values:
        ema.update(value)
    torch.testing.assert_close(ema(), values.mean(0))


def test_power_function_widths_match_the_paper():
    assert [PowerFunction(s).gamma for s in (0.05, 0.10)] == pytest.approx([16.97, 6.94], abs=0.005)
    assert PowerFunction(gamma=6.94).sigma_rel == pytest.approx(0.1, abs=1e-4)


@pytest.mark.parametrize("schedule", [schedule for schedule, _ in FORMULAS])
def test_schedules_are_frozen_values(schedule):
    assert pickle.loads(pickle.dumps(schedule)) == dataclasses.replace(schedule) == eval(repr(schedule))
    with pytest.raises(dataclasses.FrozenInstanceError):
        schedule.decay = 0


@pytest.mark.parametrize(
    ("code", "match"),
    [
        ("Constant(1.5)", "decay"),
        ("Constant(math.nan)", "decay"),
        ("Constant('0.9')", "decay"),
        ("Debiased(1)", "Uniform"),
        ("Cosine(0.9, 1, 0)", "steps"),
        ("HalfLife(10, -1)", "rampup"),
        ("InverseGamma(0.5, min_value=0.6)", "min_value"),
        ("InverseGamma(power=-1)", "power"),
        ("PowerFunction()", "sigma_rel or gamma"),
        ("PowerFunction(0.3)", "at most"),
        ("PowerFunction(0.1, 3)", "only one"),
    ],
)
def test_bad_fields_are_named(code, match):
    with pytest.raises((TypeError, ValueError), match=match):
        eval(code)


def test_a_function_that_returns_no_decay_is_refused():
    ema = EMAPytree(torch.ones(1), schedule=lambda t: 999)
    ema.update()
    with refused(ema, ValueError, "decay at t=2"):
        ema.update()
