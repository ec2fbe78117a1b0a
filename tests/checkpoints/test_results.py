"""What `average` writes: it touches nothing of the user's, and with `keep_layout` their own code loads it."""

import argparse
import collections
import itertools
import os
from pathlib import Path

import lightning.pytorch as pl
import pytest
import test_huggingface as hf
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from test_average import exact, states, written
from test_huggingface import fresh_accelerate  # noqa: F401
from test_reader import link

from emapytree.__main__ import main
from emapytree.checkpoints import average

from helpers import close, copied, net, same, shift

pytestmark = pytest.mark.filterwarnings("ignore:(?!emapytree)")


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def saved_model(folder, size="1GB"):
    model = hf.gpt()
    shift(model)
    model.save_pretrained(folder, max_shard_size=size)
    return model


@pytest.mark.parametrize("sizes", [("1KB", "1GB"), ("1GB", "1KB"), ("1KB", "2KB")])
def test_overwriting_a_folder_replaces_the_earlier_result_and_nothing_else(tmp_path, sizes):
    saved_model(tmp_path / "a", sizes[0])
    model = saved_model(tmp_path / "b", sizes[1])
    out = average([tmp_path / "a"], out=tmp_path / "mean")
    (out / "eval").mkdir()
    own = {"results.csv": b"0.93", "eval/scores.json": b"{}", "probe.pt": b"x", ".notes": b"y"}
    for name, data in own.items():
        (out / name).write_bytes(data)
    average([tmp_path / "b"], out=out, overwrite=True)
    assert contents(out) == contents(average([tmp_path / "b"], out=tmp_path / "fresh")) | own | {"eval": False}
    same(type(model).from_pretrained(out), model)


@pytest.mark.parametrize(
    "held",
    [["config.json"], ["model.safetensors", "optimizer.pt"], ["pytorch_model.bin"], ["adapter_model.safetensors"]],
)
def test_a_folder_that_is_no_earlier_result_is_not_overwritten(tmp_path, held):
    saved_model(tmp_path / "a")
    (out := tmp_path / "theirs").mkdir()
    for name in held:
        (out / name).write_text("theirs")
    with pytest.raises(FileExistsError, match=f"holds '{held[-1]}'"):
        average([tmp_path / "a"], out=out, overwrite=True)
    assert contents(out) == dict.fromkeys(held, b"theirs")


def test_the_final_model_in_the_folder_of_the_run_is_not_overwritten(tmp_path):
    saved_model(tmp_path / "checkpoint-1"), saved_model(tmp_path)
    before = contents(tmp_path)
    assert main(["average", str(tmp_path), "-o", str(tmp_path), "--overwrite"]) == 1
    assert contents(tmp_path) == before


def test_a_link_to_a_folder_is_written_into(tmp_path):
    (tmp_path / "disk").mkdir()
    link(tmp_path / "out", tmp_path / "disk")
    for _ in range(2):
        sources = states()
        average(sources, out=tmp_path / "out", overwrite=True)
        assert (tmp_path / "out").is_symlink()
        close(load_file(tmp_path / "disk" / "model.safetensors", backend="pread"), exact(sources))


def test_the_working_folder_is_written_into(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("draft.txt").write_text("years of work")
    average(states(), out=".")
    assert sorted(os.listdir()) == ["draft.txt", "model.safetensors"]


@pytest.mark.parametrize("failure", [OSError(5, "Input/output error"), KeyboardInterrupt()])
def test_a_failure_at_any_move_leaves_the_earlier_result(tmp_path, monkeypatch, failure):
    def replace_or_fail(*paths):
        if next(moves) == failing:
            raise failure
        os.rename(*paths)

    saved_model(tmp_path / "a"), saved_model(tmp_path / "b")
    out = average([tmp_path / "a"], out=tmp_path / "mean")
    before = contents(out)
    monkeypatch.setattr(os, "replace", replace_or_fail)
    for failing in range(2 * len(before)):  # noqa: B007
        moves = itertools.count()
        with pytest.raises(type(failure)):
            average([tmp_path / "b"], out=out, overwrite=True)
        assert contents(out) == before


class Regressor(pl.LightningModule):
    def __init__(self, width):
        super().__init__()
        self.save_hyperparameters()
        self.net = net(width)

    def training_step(self, batch, _):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1)


def test_lightning_loads_and_resumes_a_mean(tmp_path):
    def fit(epochs, **options):
        saver = pl.callbacks.ModelCheckpoint(tmp_path / "run", save_top_k=-1)
        trainer = pl.Trainer(max_epochs=epochs, callbacks=[saver], logger=False, accelerator="cpu")
        trainer.fit(Regressor(7), torch.utils.data.DataLoader(torch.randn(8, 3), 4), **options)
        return trainer

    fit(3)
    sources = [torch.load(path)["state_dict"] for path in sorted((tmp_path / "run").iterdir())]
    assert main(["average", str(tmp_path / "run"), "--last", "2", "--keep-layout", "-o", f"{tmp_path}/mean.ckpt"]) == 0
    close(Regressor.load_from_checkpoint(tmp_path / "mean.ckpt"), exact(sources[1:]), 1e-6)
    assert fit(4, ckpt_path=tmp_path / "mean.ckpt").global_step == 8


def test_a_home_made_loader_loads_a_mean(tmp_path):
    sources = states(3, net(6))
    checkpoints = [
        {"model": s, "args": argparse.Namespace(width=6, out=tmp_path), 7: (i,)} for i, s in enumerate(sources)
    ]
    paths = written(tmp_path, checkpoints)
    saved = torch.load(average(paths, out=tmp_path / "mean.pt", keep_layout=True), weights_only=False)
    for found in (saved, average(paths, keep_layout=True), average(checkpoints, keep_layout=True)):
        model = net(found["args"].width)
        model.load_state_dict(found["model"])
        close(model, exact(sources), 1e-6)
        assert found["args"].out.is_dir() and found[7] == (2,)
    assert checkpoints[-1]["model"] is sources[-1]
    same(sources[-1], torch.load(paths[-1], weights_only=False)["model"])


@pytest.mark.parametrize(
    ("build", "key", "inside"),
    [
        (lambda m: {"model": m, "epoch": 3}, None, lambda found: found["model"]),
        (lambda m: m, None, lambda found: found),
        (lambda m: {"model": torch.nn.ModuleDict({"a": m})}, "model.a", lambda found: found["model"]["a"]),
        (lambda m: [m.state_dict(), 3], None, lambda found: found[0]),
        (lambda m: {"model": copied(net()), "ema": [m.state_dict()]}, "ema.0", lambda found: found["ema"][0]),
        (lambda m: m.state_dict(prefix="g."), "g", lambda found: {key[2:]: x for key, x in found.items()}),
    ],
)
def test_the_mean_takes_the_place_of_the_weights_wherever_they_are(tmp_path, build, key, inside):
    models = [net(), net()]
    paths = written(tmp_path, list(map(build, models)))
    out = average(paths, out=tmp_path / "mean.pt", key=key, keep_layout=True, trusted=True)
    found = torch.load(out, weights_only=False)
    assert type(found) is type(build(net()))
    close(inside(found), exact(list(map(copied, models))), 1e-6)


def test_an_average_beside_the_model_is_kept_and_named():
    sources = [{"model": state, "ema": copied(net())} for state in states(2)]
    with pytest.warns(UserWarning, match="'ema', which are kept as they are"):
        same(average(sources, keep_layout=True)["ema"], sources[-1]["ema"])


def test_no_container_changes_its_kind(tmp_path):
    paths = written(tmp_path, [{"model": state, "recent": collections.deque([1], 5)} for state in states(2)])
    with pytest.raises(ValueError, match="trusted=True"):
        average(paths, keep_layout=True)
    assert average(paths, keep_layout=True, trusted=True)["recent"].maxlen == 5


def test_the_trainer_resumes_from_a_mean(tmp_path):
    trainer = hf.trainer(tmp_path / "run", None, [])
    trainer.train()
    folders = sorted((tmp_path / "run").glob("checkpoint-*"))
    out = average(folders, out=tmp_path / "mean", keep_layout=True)
    last, found = contents(folders[-1]), contents(out)
    assert [name for name in last if last[name] != found[name]] == ["model.safetensors"]
    resumed = hf.trainer(tmp_path / "again", None, [])
    resumed.train(str(out))
    close(resumed.model, exact([copied(type(trainer.model).from_pretrained(folder)) for folder in folders]), 1e-6)
    average(folders[:1], out=out, keep_layout=True, overwrite=True)
    assert contents(out)["optimizer.pt"] == contents(folders[0])["optimizer.pt"]


def test_a_layout_that_cannot_be_kept_is_refused(tmp_path):
    paths = written(tmp_path, [{"model": states(1)[0]}])
    (tmp_path / "folder").mkdir()
    save_file(states(1)[0], tmp_path / "folder" / "model.safetensors")
    dcp.save(states(1)[0], checkpoint_id=tmp_path / "distributed")
    for source, out, match in [
        (paths[0], "mean.safetensors", "must name a file of torch.save"),
        (paths[0], "mean", "must name a file of torch.save"),
        (tmp_path / "folder", "mean.pt", "must name a folder"),
        (tmp_path / "distributed", "mean", "cannot be kept"),
    ]:
        with pytest.raises(ValueError, match=match):
            average([source], out=tmp_path / out, keep_layout=True)
