"""`schedule="auto"`, and the warning of an average that lags.

The reference for the lag is an average of the step's own number: it is the mean step, by definition.
"""

import pickle
import re
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp

from emapytree import EMAOptimizer, EMAPytree, functional, plot, schedules

from helpers import close, same

SETTINGS = {
    "defaults": {},
    "every tenth": {"update_every": 10},
    "constant": {"schedule": 0.999},
    "short constant": {"schedule": 0.9},
    "per step": {"schedule": schedules.Constant(0.999, per_step=True), "update_every": 7, "update_after_step": 10},
    "auto": {"schedule": "auto", "update_every": 3},
    "uniform": {"schedule": schedules.Uniform(), "update_after_step": 50},
    "debiased": {"schedule": schedules.Debiased(0.999)},
    "num updates": {"schedule": schedules.NumUpdates(0.9999), "update_every": 4},
    "cosine": {"schedule": schedules.Cosine(0.9, 1.0, 1500)},
    "frozen": {"beta": 1.0},
    "function": {"schedule": lambda t: 0.0 if t % 700 == 0 else 1.0},
}


def counter(**options):
    return EMAPytree(torch.zeros((), dtype=torch.float64), **options)


def count(ema, steps, **options):
    for _ in range(steps):
        ema.pytree.fill_(int(ema.step) + 1)
        ema.update(**options)
    return ema


def true_lag(ema):
    return int(ema.step) - ema().item()


def shown_lag(ema):
    return int(re.search(r"lag=(\d+)", repr(ema))[1])


def check_lag(ema):
    assert shown_lag(ema) == pytest.approx(true_lag(ema), abs=0.51, rel=0.005)
    assert type(ema.lag) is float and ema.lag == pytest.approx(true_lag(ema), abs=1e-6)


def test_auto_is_the_power_function_wherever_a_schedule_is_taken():
    profile = schedules.PowerFunction(0.075)
    ema, later = counter(schedule="auto"), counter(schedule=0.5)
    later.schedule = "auto"
    optimizer = EMAOptimizer(torch.optim.SGD([torch.zeros(1, requires_grad=True)]), schedule="auto")
    assert ema.schedule == later.schedule == optimizer.ema.schedule == profile
    assert (ema.update_every, ema.update_after_step) == (1, 0)
    state = functional.init(ema.pytree)
    for _ in range(100):
        state = functional.update(state, count(ema, 1).pytree, schedule="auto")
    steps = torch.arange(101, dtype=torch.float64)
    expected = (steps[1:] * ((steps / 100) ** (profile.gamma + 1)).diff()).sum()
    close({"class": ema(), "functional": functional.average(state)}, {"class": expected, "functional": expected})
    assert len(plot.schedules("auto", 50).axes[0].lines) == 1
    with pytest.raises(TypeError, match=r'must be "auto", a decay.*Auto'):
        counter(schedule="Auto")


def test_auto_is_right_and_quiet_at_a_million_steps_in_float32_and_warns_truly_later():
    weights = torch.randn(256)
    narrow, wide = (EMAPytree(weights, schedule="auto", dtype=dtype) for dtype in ("float32", "float64"))
    start = weights.clone()
    for ema in (narrow, wide):
        ema.load_weights({"": start}, step=990_000)
    for noise in torch.randn(10_000, 256):
        torch.add(start + 0.02, noise, alpha=0.02, out=weights)
        narrow.update()
        wide.update()
    found, expected = (ema.weights("float64")[""] for ema in (narrow, wide))
    assert (found - expected).norm() < 0.01 * (expected - start).norm()
    narrow.step = 1_600_000
    with pytest.warns(UserWarning, match="more than float32 can resolve"):
        narrow.update()


@pytest.mark.parametrize("options", SETTINGS.values(), ids=SETTINGS)
def test_repr_shows_the_mean_age_of_the_weights(options):
    ema = counter(**options)
    for steps in (1, 4, 103, 1897):
        check_lag(count(ema, steps))


def test_the_lag_follows_whatever_departs_from_the_schedule():
    ema = count(counter(schedule=0.99, on_nonfinite="skip"), 50)
    check_lag(count(ema, 30, decay=0.999))
    ema.schedule = 0.9
    check_lag(count(ema, 5))
    ema.update_every = 6
    check_lag(count(ema, 20))
    ema.update_moving_average(ema.ema_pytree, ema.pytree, 0.5)
    check_lag(ema)
    ema.copy_params_from_pytree_to_ema()
    assert shown_lag(ema) == 0
    ema.pytree.zero_()
    ema.reset()
    check_lag(count(ema, 25))


@pytest.mark.parametrize("read", ["weights", "export", "swapped", "copy_to"])
def test_a_read_for_use_warns_once_at_the_callers_line(read):
    ema = count(counter(schedule=0.999), 200)
    lag = true_lag(ema)
    ema(), ema.ema_pytree, ema.state_dict(), repr(ema)
    with pytest.warns(UserWarning, match=rf'{lag:.0f} steps, {lag / 200:.0%} of the run.*schedule="auto"') as caught:
        if read == "swapped":
            with ema.swapped():
                pass
        else:
            getattr(ema, read)()
    assert [warning.filename for warning in caught] == [__file__]
    count(ema, 10).weights()


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("steps", [8, 150, 2000])
def test_it_warns_exactly_when_the_lag_is_over_a_third_of_a_real_run(name, steps):
    ema = count(counter(**SETTINGS[name]), steps)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ema.weights()
    expected = true_lag(ema) > steps / 3 and steps > 8 and name != "uniform"
    assert sum("the average lags" in str(warning.message) for warning in caught) == expected


@pytest.mark.parametrize("schedule", [schedules.Uniform(), schedules.PowerFunction(0.28)])
def test_an_average_that_is_as_long_as_was_asked_is_quiet_unless_it_is_given_other_decays(schedule):
    ema = count(counter(schedule=schedule), 100)
    assert true_lag(ema) > 40
    ema.weights()
    count(ema, 1, decay=0.99).weights()
    with pytest.warns(UserWarning, match="the average lags"):
        count(ema, 200, decay=0.9999).weights()


@pytest.mark.parametrize("decay", [None, 0.998])
@pytest.mark.parametrize("way", ["state", "file", "in place", "pickle"])
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_lag_survives_a_resume(way, decay, tmp_path):
    whole, resumed = count(counter(schedule=0.999), 100, decay=decay), counter(schedule=0.999)
    if way == "state":
        resumed.load_state_dict(whole.state_dict())
    elif way == "file":
        whole.save(tmp_path / "ema.safetensors")
        resumed.load(tmp_path / "ema.safetensors")
    elif way == "in place":
        dcp.save(whole.state_dict(), checkpoint_id=tmp_path)
        state = resumed.state_dict()
        resumed.state_dict()
        dcp.load(state, checkpoint_id=tmp_path)
    else:
        resumed = pickle.loads(pickle.dumps(whole))
    check_lag(resumed)
    same(count(resumed, 20, decay=0.9999), count(whole, 20, decay=0.9999))
    with pytest.warns(UserWarning, match="the average lags"):
        resumed.weights()


@pytest.mark.parametrize(("saved", "loading"), [("constant", "auto"), ("auto", "defaults"), ("function", "auto")])
def test_a_state_keeps_its_own_lag_under_other_settings(saved, loading):
    ema = counter(**SETTINGS[loading])
    with pytest.warns(UserWarning, match="The settings given here are kept"):
        ema.load_state_dict(count(counter(**SETTINGS[saved]), 300).state_dict())
    check_lag(ema)
    check_lag(count(ema, 30))


def test_the_lag_of_a_very_long_run_is_found_quickly():
    ema = counter(schedule=0.9999)
    ema.load_weights({"": torch.zeros((), dtype=torch.float64)}, step=10**12)
    assert shown_lag(ema) == 9999


def test_the_warm_ups_warning_points_at_the_caller():
    ema = count(counter(update_every=10), 25)
    with pytest.warns(UserWarning, match="warm-up") as caught:
        ema.weights()
    assert caught[0].filename == __file__


def test_likely_slips_are_told_what_to_write():
    model = torch.nn.Linear(2, 2)
    with pytest.raises(TypeError, match=r"Write EMAPytree\(tree, schedule=0.99\)"):
        EMAPytree(model, 0.99)
    with pytest.raises(TypeError, match=r"Write EMAPytree\(tree, schedule='auto'\)"):
        EMAPytree(model, "auto")
    with pytest.raises(TypeError, match=r"no argument 'decay'.*schedule=0.99 for"):
        EMAPytree(model, decay=0.99)
    with pytest.raises(TypeError, match=r"no argument 'decay'"):
        EMAOptimizer(torch.optim.SGD(model.parameters()), decay=0.99)
    with pytest.raises(AttributeError, match=r"ema\.ema_model\.generate"):
        EMAPytree(type("Model", (torch.nn.Linear,), {"generate": print})(2, 2)).generate()
    for attribute, advice in (("module", r"is ema\.ema_model\.$"), ("restore", r"swapped\(\)"), ("other", "'other'.$")):
        with pytest.raises(AttributeError, match=advice):
            getattr(EMAPytree(model), attribute)
    for on_change in ("raise", "adapt"):
        with pytest.raises(ValueError, match=r"Call ema\.update\(\) with no argument"):
            EMAPytree(model, on_change=on_change).update(model.parameters())
    assert plot.schedules({0.99: 0.99}, 9).axes[1].get_legend().get_texts()[0].get_text().startswith("0.99")
