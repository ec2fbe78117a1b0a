"""Files as people really save, copy and damage them. `extract`, `average` and `import_state` read them alike."""

import argparse
import collections
import contextlib
import datetime
import gzip
import json
import os
import pickle
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from test_huggingface import gpt

from emapytree.checkpoints import _mean, average, extract

from helpers import run_script, same, without_garbage_collector

pytestmark = pytest.mark.filterwarnings("ignore:(?!emapytree)")
STATE = {"a": torch.arange(6.0).view(2, 3), "b": torch.arange(300.0).bfloat16()}


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize(
    "extra",
    [
        argparse.Namespace(out=Path("runs/a"), lr=np.float32(0.1), device=torch.device("cpu"), dtype=torch.half),
        np.random.get_state(),
        {"best": np.float64(0.3), "seen": {1, 2}},
        collections.deque([0.1, 0.2], 5),
        collections.defaultdict(list, loss=[0.5]),
        [datetime.datetime(2024, 1, 1, tzinfo=datetime.timezone.utc), datetime.timedelta(1), torch.__version__],
    ],
    ids=lambda extra: type(extra).__name__,
)
def test_harmless_classes_are_read_and_not_left_allowed(extra, tmp_path):
    torch.save({"ema": STATE, "extra": extra}, tmp_path / "a.pt")
    before = set(torch.serialization.get_safe_globals())
    same(extract(tmp_path / "a.pt"), STATE)
    assert set(torch.serialization.get_safe_globals()) == before


@pytest.mark.parametrize("form", ["zip", "legacy", "distributed entry", "distributed metadata"])
def test_code_in_a_file_runs_only_if_it_is_trusted(form, tmp_path):
    path, code = tmp_path / "saved", MakesAFolder(tmp_path / "ran")
    if form == "distributed metadata":
        metadata = dcp.save({"ema": STATE}, checkpoint_id=path)
        metadata.extra = code
        (path / ".metadata").write_bytes(pickle.dumps(metadata))
    elif form == "distributed entry":
        dcp.save({"ema": STATE, "extra": code}, checkpoint_id=path)
    else:
        torch.save({"ema": STATE, "extra": code}, path, _use_new_zipfile_serialization=form == "zip")
    with pytest.raises(ValueError, match=r"saved.* holds .*mkdir.*trusted=True"):
        extract(path)
    assert not (tmp_path / "ran").exists()
    same(extract(path, trusted=True), STATE)
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize("save", [torch.save, save_file])
@pytest.mark.parametrize(
    ("damage", "match"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: data[:-30], "truncated"),
        (lambda data: b"<!DOCTYPE html><title>404</title>", "starts with b'<!DOCTYPE"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (gzip.compress, "gzip"),
    ],
)
def test_what_is_not_a_checkpoint_is_named_with_the_cause(save, damage, match, tmp_path):
    path = tmp_path / "model.bin"
    save(STATE, path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=f"model.bin.*{match}"):
        average([path])


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_an_archive_that_another_tool_packed_again(compression, tmp_path):
    torch.save(STATE, tmp_path / "a.pt")
    with zipfile.ZipFile(tmp_path / "a.pt") as old, zipfile.ZipFile(tmp_path / "b.pt", "w", compression) as new:
        for name in old.namelist()[::-1]:
            new.writestr(name, old.read(name))
    same(average([tmp_path / "b.pt"]), STATE)


def test_tensors_that_were_saved_on_a_gpu_load_without_one(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("torch.serialization.location_tag", lambda storage: "cuda:7")
        torch.save(STATE, tmp_path / "a.pt")
    same(average([tmp_path / "a.pt"]), STATE)


@contextlib.contextmanager
def limited(name, most):
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(getattr(resource, name))
    resource.setrlimit(getattr(resource, name), (most, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(getattr(resource, name), before)


def link(path, target):
    with contextlib.suppress(OSError):
        path.symlink_to(target, target.is_dir())
    if not path.is_symlink():  # Windows refuses without a privilege, and Wine does nothing.
        pytest.skip("this account may not make symbolic links")


def sharded(folder, encoding="utf-8", **moved):
    folder.mkdir()
    for key, value in STATE.items():
        save_file({key: value}, folder / f"model-{key}-of-2.safetensors")
    index = {"weight_map": {key: f"model-{key}-of-2.safetensors" for key in STATE} | moved}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2), encoding, newline="\r\n")
    return folder


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_from_windows_and_shards_that_are_links_into_a_cache(tmp_path, encoding):
    shard = sharded(tmp_path / "model", encoding) / "model-a-of-2.safetensors"
    link(shard, shard.rename(tmp_path / "blob"))
    same(average([tmp_path / "model"]), STATE)


@pytest.mark.parametrize("name", ["../outside", "{}/outside", "sub/../../outside", "..\\outside", "C:outside"])
def test_an_index_cannot_point_outside_its_folder(name, tmp_path):
    save_file(STATE, tmp_path / "outside")
    with pytest.raises(ValueError, match="points outside its folder"):
        average([sharded(tmp_path / "model", a=name.format(tmp_path))])
    metadata = dcp.save(STATE, checkpoint_id=tmp_path / "dcp")
    next(iter(metadata.storage_data.values())).relative_path = name.format(tmp_path)
    (tmp_path / "dcp" / ".metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(ValueError, match="points outside its folder"):
        average([tmp_path / "dcp"])


@pytest.mark.parametrize(
    ("removed", "match"),
    [("*-a-*", "a-of-2.safetensors is missing"), ("*.json", "Restore the index"), ("*", "holds nothing")],
)
def test_an_incomplete_folder(removed, match, tmp_path):
    for path in sharded(tmp_path / "model").glob(removed):
        path.unlink()
    with pytest.raises((OSError, ValueError), match=match):
        average([tmp_path / "model"])


@pytest.mark.parametrize(
    ("name", "damage", "match"),
    [
        (".metadata", Path.unlink, "lacks .metadata"),
        (".metadata", lambda path: os.truncate(path, 99), "metadata is truncated"),
        ("__0_0.distcp", lambda path: os.truncate(path, 99), "distcp is damaged"),
    ],
)
def test_an_incomplete_distributed_checkpoint(name, damage, match, tmp_path):
    dcp.save(STATE, checkpoint_id=tmp_path)
    damage(tmp_path / name)
    with pytest.raises(ValueError, match=match):
        average([tmp_path])


def test_a_distributed_checkpoint_with_an_index_for_each_rank_is_not_called_incomplete(tmp_path):
    dcp.save(STATE, checkpoint_id=tmp_path, use_collectives=False)
    with pytest.raises(ValueError, match=r"use_collectives=False.*Load it with torch"):
        average([tmp_path])


def while_averaging(monkeypatch, action):
    """Do something once, when the first tensor has been read."""

    def average_and_act(*arguments):
        monkeypatch.undo()
        means = _mean.weighted_means(*arguments)
        action()
        return means

    monkeypatch.setattr(_mean, "weighted_means", average_and_act)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows does not let a mapped file be rewritten")
@pytest.mark.parametrize("out", [None, "mean.safetensors", "mean.pt", "mean"])
@pytest.mark.parametrize("save", [torch.save, save_file])
def test_a_source_that_is_rewritten_while_it_is_read_gives_no_mixture(tmp_path, monkeypatch, save, out):
    def rewrite():
        save({key: value + 1 for key, value in STATE.items()}, path)
        os.utime(path, (1, 1))

    path = tmp_path / "last"
    save(STATE, path)
    while_averaging(monkeypatch, rewrite)
    with pytest.raises(OSError, match="changed while"):
        average([path], out=out and tmp_path / out)
    assert list(tmp_path.iterdir()) == [path]


def test_a_safetensors_file_that_shrinks_is_noticed(tmp_path, monkeypatch):
    save_file(STATE, tmp_path / "last")
    while_averaging(monkeypatch, lambda: os.truncate(tmp_path / "last", 99))
    with pytest.raises(OSError, match="changed while"):
        average([tmp_path / "last"])


@pytest.mark.skipif(sys.platform == "win32", reason="Windows does not let an open file be deleted")
@pytest.mark.parametrize("save", [torch.save, save_file])
def test_a_source_that_the_run_deletes_meanwhile_is_read_as_it_was(tmp_path, monkeypatch, save):
    save(STATE, tmp_path / "old")
    while_averaging(monkeypatch, (tmp_path / "old").unlink)
    same(average([tmp_path / "old"]), STATE)


@pytest.mark.parametrize("save", [torch.save, save_file])
def test_a_result_does_not_depend_on_its_source_afterwards(tmp_path, save):
    state = {
        "ema.w": torch.ones(2**22),
        "model.w": torch.zeros(2**22),
        "ema.n": torch.arange(9),
        "model.n": torch.arange(9),
    }
    path = tmp_path / "last"
    save(state, path)
    results = [extract(path), average([path]), average([path], key="ema", keep_layout=True)]
    path.write_bytes(bytes(path.stat().st_size))
    same(results[0], {"w": state["ema.w"], "n": state["ema.n"]})
    same(results[1], state)
    same(results[2], state)


@pytest.mark.skipif(sys.platform != "linux", reason="limits private memory as only Linux does")
@pytest.mark.slow
def test_a_source_that_is_larger_than_the_memory_is_streamed(tmp_path):
    state = {str(index): torch.full((2**22,), index, dtype=torch.half) for index in range(20)}
    torch.save(state, tmp_path / "a")
    save_file({key: value + 2 for key, value in state.items()}, tmp_path / "b")
    out = tmp_path / "mean.safetensors"
    run_script("average_in_little_memory", out, tmp_path / "a", tmp_path / "b", OMP_NUM_THREADS="1")
    assert all((value == int(key) + 1).all() for key, value in load_file(out).items())


@pytest.mark.skipif(sys.platform != "linux", reason="lists the mapped files in /proc")
def test_no_source_stays_mapped_where_windows_could_not_delete_it(tmp_path):
    torch.save({"state": {"model": STATE, "ema": {key: x + 1 for key, x in STATE.items()}}}, path := tmp_path / "a.pt")
    with without_garbage_collector():
        results = [extract(path), average([path]), average([path], key="state.ema", keep_layout=True)]
        assert all(results) and str(path) not in Path("/proc/self/maps").read_text()


@pytest.mark.since("transformers", "5", "loads every model in float32")
def test_the_shards_of_a_variant(tmp_path):
    model = gpt().half()
    model.save_pretrained(tmp_path / "model", variant="fp16", max_shard_size="1KB")
    out = average([tmp_path / "model"] * 2, out=tmp_path / "mean")
    same(type(model).from_pretrained(out), model)
    out = average([tmp_path / "model"] * 2, out=tmp_path / "kept", keep_layout=True)
    same(type(model).from_pretrained(out, variant="fp16"), model)


def test_an_index_with_a_control_character_or_endless_nesting(tmp_path):
    folder = sharded(tmp_path / "model", a="\x1b[2J.safetensors")
    with pytest.raises(ValueError, match="control character") as error:
        average([folder])
    assert str(error.value).isprintable()
    (folder / "model.safetensors.index.json").write_text("[" * 200_000)
    with pytest.raises(ValueError, match="not valid JSON"):
        average([folder])


@pytest.mark.parametrize("tool", [extract, lambda path: average([path])])
def test_a_dict_that_contains_itself_or_doubles_at_each_level(tmp_path, tool):
    cyclic, doubling = {"ema": STATE}, {"ema": STATE}
    cyclic["self"] = cyclic
    for _ in range(40):
        doubling = {"a": doubling, "b": doubling}
    for name, state, match in (("a.pt", cyclic, "contains itself"), ("b.pt", doubling, "nested too deeply")):
        torch.save(state, tmp_path / name)
        with pytest.raises(ValueError, match=f"{name}.*{match}"):
            tool(tmp_path / name)


@pytest.mark.skipif(sys.platform != "linux", reason="lists the open files in /proc")
def test_more_sources_than_a_process_may_have_open_and_none_stays_open(tmp_path):
    before = set(os.listdir("/proc/self/fd"))
    most = 2 * len(before) + 64
    paths = [tmp_path / f"{index}.safetensors" for index in range(most + 1)]
    for index, path in enumerate(paths):
        save_file({"w": torch.full((3,), float(index))}, path)
    with limited("RLIMIT_NOFILE", most):
        # Its traceback keeps the frames alive, which must hold no open file.
        with pytest.raises(OSError, match="Could not write") as kept:
            average(paths, out=paths[0] / "mean.safetensors", progress=False)
        assert average(paths, progress=False)["w"][0] == most / 2
    assert kept and len(os.listdir("/proc/self/fd")) <= len(before)


@pytest.mark.parametrize("legacy", [False, True])
def test_a_file_of_torch_that_is_named_safetensors(tmp_path, legacy):
    torch.save(STATE, tmp_path / "a.safetensors", _use_new_zipfile_serialization=not legacy)
    same(average([tmp_path / "a.safetensors"]), STATE)


def test_a_sound_file_of_another_kind_is_not_called_damaged(tmp_path):
    np.savez(tmp_path / "a.npz", w=np.ones(2))
    (tmp_path / "a.pkl").write_bytes(pickle.dumps({"w": [1.0]}))
    for name, match in (("a.npz", "not one of torch.save"), ("a.pkl", "plain pickle")):
        with pytest.raises(ValueError, match=match):
            average([tmp_path / name])
