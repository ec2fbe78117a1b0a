"""Checkpoints that the real libraries wrote, and a real pretrained model."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from emapytree import EMAPytree
from emapytree.__main__ import main
from emapytree.checkpoints import extract
from emapytree.huggingface import EMACallback
from emapytree.migrate import import_state

from helpers import ROOT, close, net, same

pytestmark = pytest.mark.filterwarnings("ignore:(?!emapytree)")


@pytest.fixture
def write(tmp_path, monkeypatch):
    def written_by(library):
        paths = os.pathsep.join([str(ROOT), str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")])
        command = [sys.executable, Path(__file__).with_name("file_writers.py"), library]
        result = subprocess.run(command, env={**os.environ, "PYTHONPATH": paths}, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr[-4000:]
        return torch.load("expected.pt")

    monkeypatch.chdir(tmp_path)
    return written_by


def imported(model, path, **options):
    ema = EMAPytree(model, schedule=0.9)
    import_state(ema, path, **options)
    return ema


def test_mmengine(write):
    expected = write("mmengine")
    with pytest.raises(ValueError, match="trusted=True"):
        extract("epoch_1.pth")
    same(extract("epoch_1.pth", trusted=True), expected)
    ema = imported(nn.ModuleDict({"net": net()}), "epoch_1.pth", trusted=True)
    same(ema.weights(), expected)
    assert ema.step == 10


def test_composer_with_its_average_active_and_not(write):
    expected = write("composer")
    for path in ("active.pt", "inactive.pt"):
        same(extract(path), expected)
        same(imported(nn.ModuleDict({"net": net()}), path).weights(), expected)


def test_ultralytics(write):
    expected = write("ultralytics")
    same(extract("last.pt", trusted=True), expected)
    assert imported(net(), "last.pt", trusted=True).step == 10
    with pytest.raises(ValueError, match="If one of 'model' is the average"):
        extract("best.pt", trusted=True)
    same(extract("best.pt", key="model", trusted=True), expected)


def test_stable_diffusion(write):
    expected = write("stable_diffusion")
    same(extract("last.ckpt"), expected)
    ema = imported(nn.ModuleDict({"diffusion_model": net()}), "last.ckpt")
    same(ema.weights(), {key[6:]: value for key, value in expected.items() if key.startswith("model.")})
    assert ema.step == 10


def test_a_fine_tuned_distilgpt2_is_extracted_and_averaged_into_folders_that_load(tmp_path):
    name = "distilbert/distilgpt2"
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    model.transformer.h[:5].requires_grad_(False)
    tokens = tokenizer("The mean of the last few checkpoints is often better than the last one.").input_ids
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "optim": "sgd", "learning_rate": 0.01}
    arguments = TrainingArguments(str(tmp_path / "run"), max_steps=3, save_steps=1, **quiet)
    callback, data = EMACallback(schedule=0.5, trainable_only=True), [{"input_ids": tokens, "labels": tokens}]
    Trainer(model, arguments, train_dataset=data, processing_class=tokenizer, callbacks=[callback]).train()

    expected = callback.ema.weights()
    same(extract(tmp_path / "run" / "checkpoint-3"), expected)
    assert main(["extract", str(tmp_path / "run" / "checkpoint-3"), "-o", str(tmp_path / "extracted")]) == 0
    same(AutoModelForCausalLM.from_pretrained(tmp_path / "extracted"), expected)

    # The same average again, from the raw weights of the checkpoints, of which the last is now in shards.
    (tmp_path / "run" / "checkpoint-3" / "model.safetensors").unlink()
    model.save_pretrained(tmp_path / "run" / "checkpoint-3", max_shard_size="100MB")
    assert main(["average", str(tmp_path / "run"), "--raw", "--decay", "0.5", "-o", str(tmp_path / "mean")]) == 0
    mean = AutoModelForCausalLM.from_pretrained(tmp_path / "mean")
    close(mean, expected, 1e-6)
    same(mean.transformer.h[:5], model.transformer.h[:5])
    assert AutoTokenizer.from_pretrained(tmp_path / "mean").decode(tokens) == tokenizer.decode(tokens)
