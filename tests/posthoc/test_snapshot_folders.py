"""Post-hoc folders as they are after a while: copied, renamed, thinned out, resumed and very large."""

import copy
import os
import shutil
import sys
import tracemalloc
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from test_posthoc import tracked

from emapytree import PostHocEMA, posthoc
from emapytree.schedules import Constant, PowerFunction

from helpers import FIXTURES, close, copied, run, same


def walk(steps, size):
    return torch.randn(steps, size, generator=torch.Generator().manual_seed(0)).cumsum(0)


def follow(values, folder, **options):
    live = values[0].clone()
    tracker = PostHocEMA({"w": live}, folder, **options)
    for value in values:
        live.copy_(value)
        tracker.update()
    return tracker


def error(found, values, schedule):
    exact = values[0].double()
    for t in range(2, len(values) + 1):
        exact.lerp_(values[t - 1].double(), 1 - schedule(t))
    return float((found["w"] - exact).norm() / (exact - values[-1]).norm())


def zero_the_tail(path, count=4):
    path.write_bytes(path.read_bytes()[:-count] + bytes(count))


@pytest.mark.parametrize("dtype", [None, torch.float16])
@pytest.mark.parametrize("which", ["step-*20-*", "step-*30-*", "shared-*"])
def test_a_file_whose_tail_is_zeros_is_named_and_a_repeated_run_mends_it(tmp_path, which, dtype):
    def train():
        tree = {"w": torch.tensor([0.3, 0.7]), "frozen": torch.tensor([0.1])}
        tracker = PostHocEMA(tree, tmp_path, snapshot_every=10, snapshot_dtype=dtype, rules={"frozen": "share"})
        for _ in range(30):
            tracker.update()

    train()
    expected = posthoc.synthesize(tmp_path, 0.1)
    (path,) = tmp_path.glob(which)
    zero_the_tail(path)
    with pytest.raises(ValueError, match=f"{path.name} is damaged"):
        posthoc.synthesize(tmp_path, 0.1)
    train()
    same(posthoc.synthesize(tmp_path, 0.1), expected)


def test_format_1_is_checked_by_the_hashes_in_its_names(tmp_path):
    folder = shutil.copytree(FIXTURES / "posthoc1", tmp_path / "run")
    (snapshot,), (shared,) = folder.glob("step-*10-*"), folder.glob("shared-*")
    zero_the_tail(snapshot)
    with pytest.warns(UserWarning, match=f"{snapshot.name}.*do not match the hash"):
        posthoc.synthesize(folder, 0.1)
    zero_the_tail(shared)
    with pytest.raises(ValueError, match=f"{shared.name} is damaged"):
        posthoc.synthesize(folder, 0.1)


@pytest.mark.parametrize("name", ["final.safetensors", "last.bak", "step-000000005-0123456789abcdef.safetensors"])
@pytest.mark.parametrize("index", [4, -1])
@pytest.mark.parametrize("move", [os.rename, shutil.copy])
def test_a_renamed_snapshot_is_used_and_a_copy_is_used_once(tmp_path, name, index, move):
    tracker = follow(walk(100, 4), tmp_path, snapshot_every=10)
    expected = posthoc.synthesize(tmp_path, 0.07)
    move(sorted(tmp_path.iterdir())[index], tmp_path / name)
    (tmp_path / "notes.txt").write_text("the best run")
    tracker.save(tmp_path / "state.safetensors")
    same(posthoc.synthesize(tmp_path, 0.07), expected)
    same(tracker.synthesize(0.07), expected)
    assert posthoc.synthesize(tmp_path, 0.1, history=name).step == (50 if index == 4 else 100)
    resumed = PostHocEMA({"w": torch.zeros(4)}, tmp_path, snapshot_every=10)
    resumed.load(tmp_path / "state.safetensors")
    run(resumed, 10)
    assert posthoc.synthesize(tmp_path, 0.1).step == 110


def test_a_renamed_snapshot_of_format_1_is_named(tmp_path):
    folder = shutil.copytree(FIXTURES / "posthoc1", tmp_path / "run")
    next(folder.glob("step-*20-*")).rename(folder / "final.safetensors")
    with pytest.warns(UserWarning, match=r"final\.safetensors is a snapshot of step 20"):
        assert posthoc.synthesize(folder, 0.1).step == 10


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no permissions for group and others")
@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o007, 0o660), (0o077, 0o600)])
def test_files_have_the_mode_of_the_umask(tmp_path, umask, mode):
    before = os.umask(umask)
    try:
        tracked(tmp_path, 10, 1.0).save(tmp_path / "state.safetensors")
    finally:
        os.umask(before)
    assert [path.stat().st_mode & 0o777 for path in tmp_path.iterdir()] == [mode, mode]


def test_a_home_folder_is_expanded_and_a_url_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("USERPROFILE" if sys.platform == "win32" else "HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    assert tracked("~/run", 10, 1.0).folder == tmp_path / "home" / "run"
    assert posthoc.synthesize("~/run", 0.1).step == 10
    for url in ("s3://bucket/run", Path("gs://bucket/run")):
        with pytest.raises(ValueError, match="is a URL"):
            tracked(url, 0, 1.0)
        with pytest.raises(ValueError, match="is a URL"):
            posthoc.synthesize(url, 0.1)
    assert [path.name for path in tmp_path.iterdir()] == ["home"]


def test_thousands_of_snapshots_take_linear_disk_and_little_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda file: None)
    values = walk(2500, 16)
    follow(values, tmp_path, snapshot_every=1)
    assert max(path.stat().st_size for path in tmp_path.iterdir()) < 1024
    tracemalloc.start()
    found = posthoc.synthesize(tmp_path, 0.03)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 32 * 2**20
    assert error(found, values, PowerFunction(0.03)) < 1e-3
    assert error(posthoc.synthesize(tmp_path, schedule=0.99), values, Constant(0.99)) < 0.01


def test_a_run_that_resumes_after_every_snapshot_has_bounded_headers_and_survives_thinning(tmp_path):
    tracker = tracked(tmp_path, 10, 1.0)
    for _ in range(49):
        tracker = tracked(tmp_path, 10, 1.0, copied(tracker))
    paths = sorted(tmp_path.iterdir())
    assert paths[-1].stat().st_size < paths[20].stat().st_size + 32
    for path in set(paths) - set(paths[9::10]):
        path.unlink()
    assert posthoc.synthesize(tmp_path, 0.1, step=100).step == 100


@pytest.mark.parametrize("fork", ["load", "copy"])
def test_histories_that_fork_stay_apart_when_most_files_are_deleted(tmp_path, fork):
    first = follow(walk(200, 1), tmp_path, snapshot_every=10)
    second = tracked(tmp_path, 0, 1.0, copied(first)) if fork == "load" else copy.deepcopy(first)
    run(first, 200)
    with pytest.warns(UserWarning, match="another run"):
        run(second, 200)
    expected = [tracker.synthesize(0.1, step=300) for tracker in (first, second)]
    for path in tmp_path.iterdir():
        if int(path.name.split("-")[1]) not in (100, 300, 400):
            path.unlink()
    with pytest.raises(ValueError, match="2 histories"):
        posthoc.synthesize(tmp_path, 0.1)
    for tracker, weights in zip((first, second), expected):
        close(tracker.synthesize(0.1, step=300), weights)
        assert tracker.synthesize(0.1, step=100).step == 100


@pytest.mark.parametrize("sigma_rel", [0.03, 0.05, 0.15])
@pytest.mark.parametrize("offset", [0, 1000, 30000])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_residual_and_its_warning_cover_rounding(tmp_path, recwarn, dtype, offset, sigma_rel):
    values = walk(1000, 2000) + offset * torch.rand(2000)
    found = follow(values, tmp_path, snapshot_every=50, snapshot_dtype=dtype).synthesize(sigma_rel)
    measured = error(found, values, PowerFunction(sigma_rel))
    assert measured / 1.5 < found.residual < measured * (1.5 if measured < 1 else 5)
    assert any("rounded to 16 bits" in str(warning.message) for warning in recwarn) == (found.residual > 0.1)


def test_a_frozen_half_precision_base_does_not_count_as_rounding(tmp_path):
    tree = {"base": (1000 * torch.randn(10000)).bfloat16(), "w": torch.zeros(100)}
    tracker = PostHocEMA(tree, tmp_path, snapshot_every=20, snapshot_dtype=torch.bfloat16)
    for value in walk(400, 100):
        tree["w"].copy_(value)
        tracker.update()
    assert tracker.synthesize(0.07).residual < 0.05


@pytest.mark.filterwarnings("ignore:(?!emapytree)")
@pytest.mark.parametrize("then", [lambda t: t, copy.deepcopy, lambda t: tracked(t.folder, 0, 1.0, t.state_dict())])
def test_the_history_survives_a_load_in_place(tmp_path, then):
    first = tracked(tmp_path / "run", 25, 1.0)
    dcp.save(first.state_dict(), checkpoint_id=tmp_path / "checkpoint")
    second = tracked(tmp_path / "run", 0, 1.0)
    dcp.load(second.state_dict(), checkpoint_id=tmp_path / "checkpoint")
    second = then(second)
    same(second, first)
    for _ in range(15):
        second.update()
    assert second.synthesize(0.1, step=10).step == 10
    assert posthoc.synthesize(tmp_path / "run", 0.1).step == 40

    other = PostHocEMA({"w": torch.ones(1)}, tmp_path / "run", (0.05, 0.2))
    dcp.load(other.state_dict(), checkpoint_id=tmp_path / "checkpoint")
    with pytest.raises(ValueError, match="same sigma_rels"):
        other.update()


def test_a_snapshot_that_is_both_renamed_and_cut_short_is_named(tmp_path):
    follow(walk(30, 16), tmp_path, snapshot_every=10)
    last = max(tmp_path.glob("step-*")).rename(tmp_path / "final.safetensors")
    os.truncate(last, last.stat().st_size - 9)
    with pytest.warns(UserWarning, match=r"final\.safetensors is truncated"):
        assert posthoc.synthesize(tmp_path, 0.1).step == 20


def test_a_header_whose_step_is_damaged_is_named(tmp_path):
    follow(walk(30, 16), tmp_path, snapshot_every=10)
    last = max(tmp_path.glob("step-*"))
    last.write_bytes(last.read_bytes().replace(b'"step":"30"', b'"step":"38"'))
    with pytest.raises(ValueError, match=f"{last.name}.*header is damaged"):
        posthoc.synthesize(tmp_path, 0.1)
