"""`python -m emapytree`."""

import io
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from emapytree.__main__ import main

from helpers import ROOT, same


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def series(folder, pattern):
    for step in (8, 9, 10, 11):
        path = (
            folder
            / "run"
            / pattern.format(step=step, score=99 - step, loss=1 / step, epoch=step // 10, within=step % 10)
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        (save_file if path.suffix == ".safetensors" else torch.save)({"w": torch.full((2,), float(step))}, path)


def mean(*arguments):
    assert main(["average", *arguments, "-o", "mean.safetensors", "--overwrite"]) == 0
    return load_file("mean.safetensors")["w"][0].item()


@pytest.mark.parametrize(
    ("pattern", "given"),
    [
        ("checkpoint-{step}/model.safetensors", "run"),
        ("checkpoint-{step}/model.safetensors", "run/checkpoint-*"),
        ("checkpoint-{step}/model.safetensors", "run/*/model.safetensors"),
        ("loss={loss:.3f}-step={step}.ckpt", "run"),
        ("epoch={epoch}-step={within}.ckpt", "run/*.ckpt"),
        ("resnet50_{step}_{loss:.3f}.pth", "run"),
        ("model-{step}.pth.tar", "run"),
        ("errors{score}-epoch={step}.ckpt", "run"),
        ("val_acc={score}_{step}.pt", "run"),
        ("{step}_steps_{score}.5.pt", "run"),
    ],
)
def test_last_goes_by_the_number_of_the_step(pattern, given, tmp_path, capsys):
    series(tmp_path, pattern)
    (tmp_path / "run" / "config.json").write_text("{}")
    assert mean(given, "--last", "3") == 10
    printed = capsys.readouterr().out
    assert printed.startswith("Found 3") and printed.endswith("mean.safetensors.\n") and printed.count("\n") == 1


def test_weights_follow_the_order_given_and_a_decay_that_of_the_steps(tmp_path):
    series(tmp_path, "{step}.pt")
    assert mean("run/9.pt", "run/8.pt", "--weights", "-1", "2") == 7
    assert mean("run/10.pt", "run/9.pt", "--decay", "0.75") == 9.25
    assert mean("run", "--decay", "0") == 11


def test_extract_says_what_it_found_and_wrote(capsys):
    torch.save({"model": {"w": torch.zeros(2)}, "model_ema": {"w": torch.ones(2)}, "step": 70}, "a.pt")
    assert main(["extract", "a.pt", "-o", "b.pt"]) == 0
    same(torch.load("b.pt"), {"w": torch.ones(2)})
    assert "under 'model_ema', step 70). Wrote 1 tensors to b.pt." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("extract missing.pt -o out.pt", "missing.pt does not exist"),
        ("extract run/8.pt -o out.pt", "no average"),
        ("extract notes.pt -o out.pt", "not a file of torch.save"),
        ("extract odd.pt -o out.pt", "odd.pt"),
        ("average run/*.ckpt -o out.pt", "does not exist"),
        ("average run --last 5 -o out.pt", "from 1 to 4"),
        ("average run --last 0 -o out.pt", "from 1 to 4"),
        ("average notes.pt run/8.pt --last 1 -o out.pt", "alphabetical order"),
        ("average run --weights 1 2 -o out.pt", "2 weights for 4"),
        ("average run -o notes.pt", "--overwrite"),
        ("average run -o notes.pt/out.pt --quiet", "Could not write"),
        ("average ~nobody-of-that-name/x -o out.pt", "no known user"),
        ("extract run/8.pt -o ~nobody-of-that-name/x", "no known user"),
        ("average '' -o out.pt", "path is empty"),
        ("average run -o ''", "path is empty"),
        ("average run/8.pt nan.pt --decay 0.999 -o new/out.pt", "nan.pt"),
        ("average run/8.pt nan.pt -o new/out.pt", "NaN or infinity in nan.pt"),
        ("average run -o s3://bucket/out.pt", "URL"),
    ],
)
def test_bad_input_is_one_line_and_a_status(arguments, cause, tmp_path, capsys):
    series(tmp_path, "{step}.pt")
    (tmp_path / "notes.pt").write_text("not weights")
    torch.save({"shadow_params": None, "averaging_state": 1}, "odd.pt")
    torch.save({"w": torch.tensor([1, torch.nan])}, "nan.pt")
    before = sorted(tmp_path.iterdir())
    assert main(shlex.split(arguments)) == 1
    printed = capsys.readouterr()
    assert not printed.out and printed.err.startswith("error: ") and printed.err.count("\n") == 1
    assert cause in printed.err and sorted(tmp_path.iterdir()) == before


def test_a_bad_option_is_one_line_too(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["average", "run", "--last", "some", "-o", "out.pt"])
    assert capsys.readouterr().err.count("\n") == 1


def test_what_a_terminal_would_obey_or_cannot_show_is_escaped(tmp_path):
    torch.save({"ema": {"w": torch.ones(2)}}, "a.pt")
    command = [sys.executable, "-m", "emapytree", "extract", "a.pt", "-o", "\u5e73\u5747.pt"]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONIOENCODING": "ascii"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert result.stdout.endswith("to \\u5e73\\u5747.pt.\n") and (tmp_path / "\u5e73\u5747.pt").exists()


def test_a_control_character_in_an_error_is_escaped(capsys):
    assert main(["extract", "\x1b[2J.pt", "-o", "b.pt"]) == 1
    assert capsys.readouterr().err.startswith("error: \\x1b[2J.pt does not exist")


def test_average_names_what_it_does_not_average(capsys):
    torch.save({"model": {"w": torch.zeros(2)}, "model_ema": {"w": torch.ones(2)}}, "a.pt")
    assert mean("a.pt") == 0
    assert "Did not average 'model_ema'." in capsys.readouterr().out


def test_help(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["average", "--help"])
    assert "--last K" in capsys.readouterr().out


def test_ctrl_c_while_torch_writes_is_one_line(tmp_path, monkeypatch, capsys):
    class Interrupted(io.FileIO):
        def write(self, data):
            if len(data) > 10000:
                raise KeyboardInterrupt
            return super().write(data)

    torch.save({"ema": {"w": torch.ones(10000)}}, "a.pt")
    monkeypatch.setattr(Path, "open", lambda path, mode="r", *_, **__: Interrupted(path, mode))
    assert main(["extract", "a.pt", "-o", "b.pt"]) == 130
    assert capsys.readouterr().err == "error: Interrupted.\n"
    assert os.listdir() == ["a.pt"]
