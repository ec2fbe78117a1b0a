import json
import math
import shutil

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

from emapytree import EMAPytree, PostHocEMA, plot, posthoc
from emapytree.schedules import Constant, PowerFunction, Uniform

from helpers import FIXTURES, close, copied, net, python, refused, run, run_script, same, shift

WALK = torch.randn(4000, 2000, generator=torch.Generator().manual_seed(0)).cumsum(0)


@pytest.fixture(scope="module")
def walks(tmp_path_factory):
    folders = {}
    for every in (1, 10):
        live = WALK[0].clone()
        tracker = PostHocEMA({"w": live}, tmp_path_factory.mktemp("walk"), snapshot_every=100, update_every=every)
        for value in WALK:
            live.copy_(value)
            tracker.update()
        folders[every] = tracker.folder
    return folders


def error(found, decay, steps=4000):
    """Against the recurrence in float64, as a share of its distance from the raw weights."""
    exact = WALK[0].double()
    for t in range(2, steps + 1):
        exact.lerp_(WALK[t - 1].double(), 1 - decay(t))
    return float((found["w"] - exact).norm() / (exact - WALK[steps - 1]).norm())


@pytest.mark.parametrize(("every", "bound"), [(1, 0.01), (10, 0.05)])
@pytest.mark.parametrize("sigma_rel", [0.03, 0.04, 0.05, 0.075, 0.1, 0.15, 0.2, 0.22])
def test_accuracy_on_a_random_walk(walks, sigma_rel, every, bound):
    gamma = PowerFunction(sigma_rel).gamma
    found = posthoc.synthesize(walks[every], sigma_rel=sigma_rel)
    measured = error(found, lambda t: (1 - 1 / t) ** (gamma + 1))
    assert measured <= bound
    if every == 1:
        assert found.residual == pytest.approx(measured, rel=0.2, abs=1e-4)


@pytest.mark.parametrize(("schedule", "step"), [(Constant(0.999), 4000), (lambda t: 0.995, 2000), (Uniform(), 4000)])
def test_other_schedules_and_earlier_steps(walks, schedule, step):
    found = posthoc.synthesize(walks[1], schedule=schedule, step=step)
    assert found.step == step
    assert error(found, schedule, step) < 0.01


@pytest.mark.parametrize("request_", [{"schedule": Constant(0.5)}, {"sigma_rel": 0.05, "step": 130}])
def test_a_request_beyond_the_snapshots_warns(walks, request_):
    with pytest.warns(UserWarning, match="cannot represent"):
        assert posthoc.synthesize(walks[1], **request_).residual > 0.1


@pytest.mark.parametrize(
    ("request_", "match"),
    [({}, "exactly one"), ({"sigma_rel": 0.5}, "at most"), ({"sigma_rel": 0.1, "step": 4001}, "last snapshot")],
)
def test_bad_requests(walks, request_, match):
    with pytest.raises((TypeError, ValueError), match=match):
        posthoc.synthesize(walks[1], **request_)


@pytest.mark.parametrize(
    "options", [{"sigma_rels": ()}, {"sigma_rels": 0.1}, {"snapshot_every": 0}, {"snapshot_dtype": int}]
)
def test_bad_arguments(options, tmp_path):
    with pytest.raises(ValueError, match=next(iter(options))):
        PostHocEMA(net(), tmp_path, **options)


@pytest.mark.parametrize("overlap", [False, True])
def test_a_tracked_width_equals_the_core_for_every_kind_of_leaf(kernel, overlap, tmp_path):
    model = nn.Sequential(net(), nn.Linear(4, 2).bfloat16(), nn.Linear(4, 2))
    model[2].weight = model[0][3].weight
    model[0][0].requires_grad_(False)
    model.register_buffer("mask", torch.tensor([-math.inf, 0.3]))
    options = {"trainable_only": True, "rules": {"*running_var": "copy", "*running_mean": "keep"}}
    tracker = PostHocEMA(model, tmp_path, snapshot_every=5, overlap=overlap, **options)
    ema = EMAPytree(model, schedule=PowerFunction(0.1), **options)
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1)
    tracker.attach(optimizer)
    for _ in range(20):
        shift(dict(model[0].named_buffers()))
        for parameter in optimizer.param_groups[0]["params"]:
            parameter.grad = torch.randn_like(parameter)
        optimizer.step()
        ema.update()
    torch.testing.assert_close(dict(tracker.synthesize(0.1)), ema.weights())
    found = tracker.synthesize(0.07)
    assert torch.equal(found["mask"], model.mask)
    assert len(list(tmp_path.glob("shared-*"))) == 1
    torch.save(found, tmp_path / "found.pt")
    save_file(found, tmp_path / "found.safetensors")
    model.load_state_dict(torch.load(tmp_path / "found.pt", weights_only=True))


def test_a_snapshot_applies_pending_steps_and_says_what_it_is(tmp_path):
    live = torch.zeros(1)
    tracker = PostHocEMA({"w": live}, tmp_path, update_every=10)
    with pytest.raises(RuntimeError, match="first update"):
        tracker.snapshot()
    for step in range(15):
        live.fill_(step > 10)
        tracker.update()
    path = tracker.snapshot()
    assert tracker.snapshot() == path
    with safe_open(path, "pt") as file:
        metadata = {key: json.loads(value) for key, value in file.metadata().items()}
        assert file.get_tensor("1/w").item() == pytest.approx(1 - (11 / 15) ** 7.94, abs=1e-3)
    assert (metadata["step"], metadata["format_version"]) == (15, 2)
    assert metadata["gammas"] == pytest.approx([16.97, 6.94], abs=0.005)


def test_a_tracker_synthesizes_at_its_own_step_and_not_at_the_last_snapshot(tmp_path):
    live, gamma = torch.zeros(1), PowerFunction(0.1).gamma
    tracker = PostHocEMA({"w": live}, tmp_path, sigma_rels=(0.05, 0.1), snapshot_every=100, update_every=1)
    for step in range(1, 200):
        live.fill_(step)
        tracker.update()
    expected = sum(t * (t ** (gamma + 1) - (t - 1) ** (gamma + 1)) for t in range(1, 200)) / 199 ** (gamma + 1)
    assert tracker.synthesize(0.1)["w"].item() == pytest.approx(expected, rel=1e-3)


def test_float16_snapshots_keep_values_outside_its_range(tmp_path):
    tree = {"huge": torch.tensor([1e6]), "tiny": torch.tensor([1e-9]), "usual": torch.tensor([0.5, -math.inf])}
    tracker = PostHocEMA(tree, tmp_path, snapshot_dtype=torch.float16)
    tracker.update()
    assert load_file(tracker.snapshot())["0/usual"].dtype == torch.float16
    same(tracker.synthesize(0.1), tree)


def test_a_later_process_needs_only_the_folder(walks):
    code = "import sys, emapytree; print(emapytree.posthoc.synthesize(sys.argv[1], 0.07)['w'][5].item())"
    assert float(python(code, walks[1])) == pytest.approx(posthoc.synthesize(walks[1], 0.07)["w"][5].item())


@pytest.mark.parametrize("fixture", ["posthoc1", "posthoc2"])
def test_the_fixtures_of_each_format_load_and_continue(fixture, tmp_path):
    folder = shutil.copytree(FIXTURES / fixture, tmp_path / "run")
    tree = {"w": torch.tensor([21.0]), "count": torch.tensor(21), "frozen": torch.tensor([3.0])}

    def expected(steps):
        power = PowerFunction(0.1).gamma + 1
        mean = sum(t * ((t / steps) ** power - ((t - 1) / steps) ** power) for t in range(1, steps + 1))
        return {**tree, "w": torch.tensor([mean]), "count": torch.tensor(steps)}

    close(posthoc.synthesize(folder, 0.1), expected(20))
    tracker = PostHocEMA(tree, folder, rules={"frozen": "share"})
    tracker.load_state_dict(load_file(folder / "state.safetensors"))
    tracker.update()
    tracker.snapshot()
    close(posthoc.synthesize(folder, 0.1), expected(21))


def tracked(folder, steps, value, state=None):
    tracker = PostHocEMA({"w": torch.tensor([value])}, folder, snapshot_every=10)
    if state is not None:
        tracker.load_state_dict(state)
    for _ in range(steps):
        tracker.update()
    return tracker


def test_distributed_state_dict_helpers_carry_the_history(tmp_path):
    saved, fresh = (nn.ModuleDict({"tracker": tracked(tmp_path, steps, 1.0)}) for steps in (15, 0))
    set_model_state_dict(fresh, get_model_state_dict(saved))
    same(fresh, saved)
    assert fresh.tracker.synthesize(0.1, step=10).step == 10


def test_a_resumed_run_that_repeats_itself_is_one_history(tmp_path):
    first = tracked(tmp_path, 15, 1.0)
    state = copied(first)
    for _ in range(25):
        first.update()
    files = sorted(tmp_path.iterdir())
    same(tracked(tmp_path, 25, 1.0, state), first)
    assert sorted(tmp_path.iterdir()) == files


@pytest.mark.parametrize("resumed", [False, True])
def test_two_histories_are_never_mixed_and_nothing_is_deleted(tmp_path, resumed):
    first = tracked(tmp_path / "both", 15, 1.0)
    state = copied(first) if resumed else None
    shutil.copytree(tmp_path / "both", tmp_path / "alone") if resumed else None
    run(first, 25)
    expected, files = first.synthesize(0.15), set((tmp_path / "both").iterdir())
    with pytest.warns(UserWarning, match="another run"):
        second = tracked(tmp_path / "both", 25 if resumed else 40, -7.0, state)
    alone = tracked(tmp_path / "alone", 25 if resumed else 40, -7.0, state)
    same(second.synthesize(0.15), alone.synthesize(0.15))
    assert files < set((tmp_path / "both").iterdir())
    with pytest.raises(ValueError, match=f"2 histories.*{first.snapshot().stem}"):
        posthoc.synthesize(tmp_path / "both", 0.15)
    same(posthoc.synthesize(tmp_path / "both", 0.15, history=first.snapshot().name), expected)


def test_other_widths_cannot_resume_and_another_folder_warns(tmp_path):
    state = tracked(tmp_path / "a", 10, 1.0).state_dict()
    other = PostHocEMA({"w": torch.ones(1)}, tmp_path / "a", (0.05, 0.2))
    with refused(other, ValueError, "same sigma_rels"):
        other.load_state_dict(state)
    with pytest.warns(UserWarning, match="last snapshot cannot be read"):
        tracked(tmp_path / "b", 0, 1.0, state)


def test_a_full_disk_loses_nothing_and_can_be_retried(tmp_path, monkeypatch):
    def fill_the_disk(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    tracker = tracked(tmp_path, 19, 1.0)
    files = list(tmp_path.iterdir())
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr("emapytree._base.files.save_file", fill_the_disk)
        tracker.update()
    assert list(tmp_path.iterdir()) == files
    tracker.snapshot()
    assert tracker.synthesize(0.1).step == 20


def test_a_kill_during_a_write_loses_nothing(tmp_path):
    run_script("die_during_a_snapshot", tmp_path)
    assert len(list(tmp_path.iterdir())) == 3
    assert posthoc.synthesize(tmp_path, 0.1).step == 20


def test_truncated_newer_and_absent_files_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="no snapshots"):
        posthoc.synthesize(tmp_path, 0.1)
    tracked(tmp_path, 30, 1.0)
    path = sorted(tmp_path.iterdir())[1]
    path.write_bytes(path.read_bytes()[:-2])
    with pytest.raises(ValueError, match=f"{path.name} is truncated"):
        posthoc.synthesize(tmp_path, 0.1)
    save_file({}, path, {"format_version": "3"})
    with pytest.raises(ValueError, match=f"{path.name} has format version 3"):
        posthoc.synthesize(tmp_path, 0.1)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_sweep_finds_the_width_that_it_is_scored_against(walks, sign, capsys):
    target = posthoc.synthesize(walks[1], 0.08)["w"]
    widths = [0.04, 0.08, 0.12]
    result = posthoc.sweep(walks[1], lambda found: sign * (found["w"] - target).norm(), widths, maximize=sign < 0)
    assert (result.best, result.scores[0.08], list(result.residuals)) == (0.08, 0, widths)
    assert "3/3" in capsys.readouterr().err
    assert list(result.plot().lines[0].get_ydata()) == list(result.scores.values())


def test_a_sweep_takes_schedules_beside_widths(walks):
    target = posthoc.synthesize(walks[1], schedule="auto")["w"]

    def distance(found):
        return (found["w"] - target).norm()

    result = posthoc.sweep(walks[1], distance, [0.075, Constant(0.99)], schedules=[0.995, "auto"], progress=False)
    assert list(result.scores) == [PowerFunction(0.075), Constant(0.99), Constant(0.995), "auto"]
    assert result.scores["auto"] == result.scores[PowerFunction(0.075)] == 0
    assert result.scores[Constant(0.995)] == distance(posthoc.synthesize(walks[1], schedule=0.995)) > 0
    assert list(result.plot().lines[0].get_xdata()) == list(result.scores.values())


def test_a_schedules_plot_shows_its_decay_and_its_profile():
    decay, profile = plot.schedules(Constant(0.9), 50).axes
    assert decay.lines[0].get_ydata()[-1] == pytest.approx(0.1)
    assert list(profile.lines[0].get_ydata()) == pytest.approx([0.1 * 0.9 ** (50 - t) for t in range(2, 51)])


def test_a_nan_enters_no_average_and_no_snapshot(tmp_path, kernel):
    live = torch.ones(3)
    tracker = PostHocEMA({"w": live}, tmp_path, snapshot_every=4)
    with pytest.warns(UserWarning, match="'w'"):
        for step in range(8):
            live[1] = math.nan if step == 3 else 1
            tracker.update()
    close(tracker.synthesize(0.1, step=4), {"w": torch.ones(3)})
    close(tracker.synthesize(0.1), {"w": torch.ones(3)})
