"""Files as people really save, copy and damage them. `extract`, `average` and `import_state` read them alike."""

import argparse
import collections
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
from safetensors.torch import save_file

from emapytree._base.reader import Reader
from emapytree.checkpoints import average, extract

from helpers import python, same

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
        {"best": np.float64(0.3), "seen": {1, 2}, "recent": collections.deque([0.1, 0.2], 5)},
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
    shard.symlink_to(shard.rename(tmp_path / "blob"))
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


def test_a_file_that_is_replaced_while_it_is_read_is_noticed(tmp_path):
    torch.save(STATE, tmp_path / "last.pt")
    reader = Reader()
    state = reader.load(tmp_path / "last.pt")
    torch.save({"epoch": 2, **STATE, "c": torch.ones(3)}, tmp_path / "last.pt")
    with pytest.raises(OSError, match="changed while"):
        reader.read(state["a"])


@pytest.mark.parametrize("size", [0, 20_000])
def test_a_file_that_shrinks_between_two_reads_is_noticed(tmp_path, size):
    torch.save({"w": torch.ones(9999)}, tmp_path / "last.pt")
    reader = Reader()
    tensor = reader.load(tmp_path / "last.pt")["w"]
    assert reader.read(tensor).sum() == 9999
    os.truncate(tmp_path / "last.pt", size)
    with pytest.raises(OSError, match="changed while"):
        reader.read(tensor)


@pytest.mark.parametrize("out", [None, "mean.safetensors", "mean.pt"])
def test_a_source_that_is_rewritten_between_two_pieces_gives_no_mixture(tmp_path, monkeypatch, out):
    def read_and_rewrite(*arguments):
        found = read_into(*arguments)
        torch.save({"w": torch.zeros(8)}, path)
        os.utime(path, (1, 1))
        return found

    path, read_into = tmp_path / "last.pt", Reader.read_into
    torch.save({"w": torch.ones(8)}, path)
    monkeypatch.setattr("emapytree.checkpoints._pieces.PIECE", 4)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    monkeypatch.setattr(Reader, "read_into", read_and_rewrite)
    with pytest.raises(OSError, match="changed while"):
        average([path], out=out and tmp_path / out)
    assert list(tmp_path.iterdir()) == [path]


def test_a_source_that_is_deleted_is_not_called_a_failed_write(tmp_path, monkeypatch):
    torch.save(STATE, tmp_path / "last.pt")
    monkeypatch.setattr("emapytree.checkpoints._average._check_entries", lambda _: (tmp_path / "last.pt").unlink())
    with pytest.raises(OSError, match=r"^Could not read .*last\.pt: No such file"):
        average([tmp_path / "last.pt"], out=tmp_path / "mean.safetensors")


def test_files_of_one_size_are_each_read_by_their_own_header(tmp_path):
    sizes = [{"a": 2, "b": 4}, {"a": 4, "b": 2}, {"a": 4, "c": 2}, {"a": 4, "c": 2}, {"a": 2, "b": 4}]
    states, reader = [{key: torch.rand(n) for key, n in x.items()} | {"e": torch.ones(0)} for x in sizes], Reader()
    paths = [tmp_path / f"{index}.safetensors" for index in range(len(states))]
    for state, path in zip(states, paths):
        save_file(state, path)
        same({key: reader.read(value) for key, value in reader.load(path).items()}, state)
    assert len({path.stat().st_size for path in paths}) == 1
    paths[0].write_bytes(paths[0].read_bytes().replace(b"F32", b"F64"))
    with pytest.raises(ValueError, match="truncated or damaged"):
        reader.load(paths[0])


@pytest.mark.skipif(sys.platform != "linux", reason="lists the open files in /proc")
def test_more_sources_than_a_process_may_have_open_and_none_stays_open(tmp_path):
    code = """
import os, resource, sys, torch
from safetensors.torch import save_file
from emapytree.checkpoints import average
paths = [f"{sys.argv[1]}/{index}.safetensors" for index in range(301)]
for index, path in enumerate(paths):
    save_file({"w": torch.full((3,), float(index))}, path)
average(paths[:2], progress=False)
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
before = len(os.listdir("/proc/self/fd"))
taken = [open(paths[0]) for _ in range(100)]
try:
    average(paths, out=f"{paths[0]}/mean.safetensors", progress=False)
except OSError as error:
    kept = error
mean = average(paths, progress=False)["w"][0].item()
del taken
print(mean, len(os.listdir("/proc/self/fd")) - before)
"""
    assert python(code, tmp_path) == "150.0 0"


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
