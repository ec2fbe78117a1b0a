"""What the model holds after a run, in both trainers: the weights that were scored, with the raw ones kept."""

import pickle
import re
import warnings

import pytest
import torch
from test_callbacks_choosing import LightningRun, X, kind, loss, network  # noqa: F401
from torch.optim.swa_utils import update_bn

from emapytree import checkpoints

from helpers import copied, same

# ruff: noqa: F811  The tests take the imported fixture.
pytestmark = pytest.mark.filterwarnings("ignore:(?!emapytree)")


def score(weights):
    net = network().eval()
    net.load_state_dict({key.removeprefix("net."): value for key, value in weights.items()})
    return pytest.approx(loss(net, X, 0).item())


@pytest.mark.parametrize(
    ("options", "evaluates", "saves"),
    [
        ({}, "average", "average"),
        ({"save_average": False}, "average", "raw"),
        ({"validate_original_weights": True}, "raw", "raw"),
        ({"validate_original_weights": True, "save_average": True}, "raw", "average"),
    ],
)
def test_the_model_and_its_files_follow_what_is_evaluated_unless_that_is_given(
    kind, options, evaluates, saves, tmp_path, caplog
):
    run = kind(tmp_path, callback := kind.Callback(schedule=0.8, **options), epochs=2).fit()
    scores = {"average": score(callback.ema.weights()), "raw": score(run.weights[10])}
    assert run.history[-1][run.key()] == run.evaluate()[run.key()] == scores[evaluates]
    for weights in (run.model.state_dict(), run.shipped(), checkpoints.average([run.checkpoint(10)])):
        assert scores[saves] == score(weights).expected
    with callback.paused():
        same(run.model, run.weights[10])
    assert caplog.text.count("Resume with the EMACallback") == (saves == "average")


@pytest.mark.parametrize(("decay", "rate", "raw_wins"), [(0.9, 1, True), (0.5, 30, False)])
def test_comparing_ends_with_the_better_weights_and_says_so(kind, decay, rate, raw_wins, tmp_path, caplog):
    run = kind(tmp_path, callback := kind.Callback(schedule=decay, compare=True), epochs=2)
    run.model[3].register_forward_hook(lambda layer, _, y: y + (rate - 1) * layer.training * torch.randn_like(y))
    run.fit()
    average, raw = (run.history[-1][run.key(name)] for name in (None, "raw"))
    assert (raw < average) == raw_wins == callback.is_outscored
    assert min(raw, average) == score(run.model.state_dict()) == run.evaluate()[run.key()]
    assert min(raw, average) == score(run.shipped())
    (line,) = [line for line in caplog.messages if "so the model holds" in line]
    assert f"{average:.6g} for the average and {raw:.6g} for the raw weights" in line
    assert line.endswith("the raw weights." if raw_wins else "the average.")
    if kind is LightningRun:
        fresh = kind(tmp_path, kind.Callback(schedule=decay))
        (result,) = fresh.trainer.validate(fresh.module, fresh.sets, tmp_path / "shipped.ckpt", verbose=False)
        assert result["loss"] == min(raw, average)


def test_the_average_stays_if_no_metric_has_compared_it(kind, tmp_path):
    options = {"val_check_interval": 3} if kind is LightningRun else {"eval_strategy": "no"}
    run = kind(tmp_path, callback := kind.Callback(schedule=0.9, compare=True), epochs=2, **options).fit()
    same(run.module, callback.ema.weights())
    metrics = run.evaluate()
    assert metrics[run.key("raw")] == score(run.weights[10]) and metrics[run.key("raw")] < metrics[run.key()]


@pytest.mark.parametrize("save_average", [None, False])
def test_weights_that_are_loaded_after_the_run_are_scored_and_saved(kind, save_average, tmp_path):
    run = kind(tmp_path, kind.Callback(schedule=0.8, save_average=save_average, compare=True), epochs=1).fit()
    with torch.no_grad():
        run.model[3].weight.neg_()
    for _ in range(2):
        given = copied(run.module)
        metrics = run.evaluate()
        assert metrics[run.key()] == score(given) and run.key("raw") not in metrics
        same(run.shipped(), given)
        run.model.load_state_dict(network().state_dict())


@pytest.mark.parametrize("on", ["model", "average"])
def test_statistics_that_are_measured_after_the_run_are_scored_and_saved(kind, on, tmp_path):
    run = kind(tmp_path, callback := kind.Callback(schedule=0.8), epochs=1).fit()
    update_bn([3 * X], measured := run.model if on == "model" else callback.ema.ema_model.net)
    expected = copied(measured)
    assert run.evaluate()[run.key()] == score(expected)
    same(run.shipped(), callback.ema.weights())
    with callback.paused():
        same(dict(run.model.named_parameters()), {key: run.weights[5][key] for key, _ in run.model.named_parameters()})
        assert torch.equal(run.model[1].running_var, run.weights[5]["1.running_var"])
    same(run.model, expected)


def test_after_the_run_the_model_is_an_ordinary_one_and_a_pickle_has_both_sets_of_weights(kind, tmp_path):
    run = kind(tmp_path, callback := kind.Callback(schedule=0.8), epochs=1).fit()
    callback.ema.copy_to()
    callback.ema.save(tmp_path / "ema.safetensors")
    same(checkpoints.extract(callback.ema.state_dict()), run.module)
    run.model.bfloat16()
    with callback.paused():
        same(run.model, {key: x.bfloat16() if x.is_floating_point() else x for key, x in run.weights[5].items()})
    run.model.float()
    with callback.paused():
        same(dict(run.model.named_parameters()), {key: run.weights[5][key] for key, _ in run.model.named_parameters()})
    if kind is not LightningRun:  # Lightning ties a callback to its Trainer, which has this test's local classes.
        data = pickle.dumps(callback)
        assert not re.search(rb"emapytree[\w.]*\._", data)
        with (copy := pickle.loads(data)).paused():
            assert torch.equal(copy.ema.pytree.net[0].weight, run.weights[5]["0.weight"])


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_after_an_exception_in_an_evaluation_the_model_is_raw(kind, error, tmp_path, monkeypatch):
    def fail(layer, *_):
        if not layer.training and len(run.weights) == 10:
            hook.remove()
            raise error

    monkeypatch.setattr("signal.signal", lambda *_: None)  # After Ctrl-C, Lightning would ignore any further one.
    run = kind(tmp_path, callback := kind.Callback(schedule=0.8))
    hook = run.model.register_forward_hook(fail)
    with pytest.raises((error, SystemExit)):
        run.fit()
        raise error  # Older versions of Lightning return after Ctrl-C.
    same(run.model, run.weights[10])
    assert run.evaluate()[run.key()] == score(callback.ema.weights())
    same(run.shipped(), callback.ema.weights())
    run.model.load_state_dict(network().state_dict())
    assert run.evaluate()[run.key()] == score(network().state_dict())


def test_a_second_fold_starts_a_new_average_and_is_warned_again(kind, tmp_path):
    def fold(callback, module=None):
        run = kind(tmp_path, callback, epochs=5)
        if module is not None:
            run.module = module
            if kind is not LightningRun:
                run.trainer.model = run.trainer.model_wrapped = module
        return run.fit().module

    callback = kind.Callback(schedule=0.999)
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("default", "emapytree")
        module = fold(callback)
        first = copied(callback.ema)
        module.net.load_state_dict(network().state_dict())
        fold(callback, module)
    same(callback.ema, first)
    assert sum("will lag" in str(warning.message) for warning in caught) == 2


def test_a_resume_under_another_name_is_refused(kind, tmp_path):
    first = kind(tmp_path, kind.Callback(schedule=0.8, name="slow"), epochs=1).fit()
    with pytest.raises(ValueError, match=r"no average .*slow.*Give the callback"):
        kind(tmp_path, kind.Callback(schedule=0.8)).fit(first.checkpoint(5))
    both = [kind.Callback(schedule=0.8), kind.Callback(schedule=0.8, name="slow")]
    with pytest.warns(UserWarning, match="starts from the loaded weights"):
        resumed = kind(tmp_path, *both, epochs=2).fit(first.checkpoint(5))
    assert [int(callback.ema.step) for callback in both] == [5, 10]
    same(resumed.weights[10], kind(tmp_path / "bare", epochs=2).fit().model)
