"""A result folder holds what its loader needs, and nothing else."""

import json

import pytest
import test_huggingface as hf
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from test_average import exact, states
from test_huggingface import fresh_accelerate  # noqa: F401
from test_results import contents, saved_model
from transformers import AutoTokenizer, BertTokenizer

from emapytree.__main__ import main
from emapytree.checkpoints import average, extract

from helpers import close, same

pytestmark = pytest.mark.filterwarnings("ignore:(?!emapytree)")
PRIVATE = ["data/train.json", "data/vocab.txt", "predictions.csv", "train.log", "all_results.json", "README.md"]
PRIVATE += [
    "train.py",
    "notes.txt",
    "train_config.json",
    "config.yaml",
    "params.json",
    "preprocessing_data.py",
    "wandb/config.json",
    ".env",
]


def fill(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))


def files_in(folder):
    return {name for name, data in contents(folder).items() if data is not False}


def checkpoints(folder, files):
    folders = [folder / "a", folder / "b"]
    for source, state in zip(folders, states(2)):
        fill(source, files)
        save_file(state, source / "model.safetensors")
        save_file({key: value + 1 for key, value in state.items()}, source / "ema.safetensors")
    return folders


@pytest.mark.parametrize("command", ["average", "extract"])
def test_nothing_private_is_copied_and_what_stays_is_named(tmp_path, command, capsys):
    config = {"train_file": "data/train.json", "data": {"test": "predictions.csv"}, "card": "README.md"}
    config |= {"id2label": {"0": "data"}, "source": "train.txt", "outside": "../a/notes.txt", "secrets": ".env"}
    config |= {"train_csv": "predictions.csv", "results_file": "all_results.json", "corpus": "notes.txt"}
    folders = checkpoints(
        tmp_path, {"config.json": config, "vocab.json": {"notes.txt": 0}} | dict.fromkeys(PRIVATE, "{}")
    )
    assert main([command, str(folders[1]), "-o", str(tmp_path / "publish")]) == 0
    assert files_in(tmp_path / "publish") == {"config.json", "vocab.json", "model.safetensors"}
    printed = capsys.readouterr().out
    assert all(repr(name.partition("/")[0]) in printed for name in PRIVATE[:-1])


def test_python_names_what_stays_and_keep_layout_keeps_it(tmp_path, capsys):
    folders = checkpoints(tmp_path, dict.fromkeys(PRIVATE[:-1], "{}"))
    average(folders, out=tmp_path / "mean")
    assert "'predictions.csv'" in capsys.readouterr().err
    assert files_in(average(folders, out=tmp_path / "kept", keep_layout=True)) == files_in(folders[1])


@pytest.mark.parametrize("command", ["average", "extract"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_the_files_that_a_config_names_are_copied(tmp_path, command, encoding):
    needed = {
        "config.json": {"auto_map": {"AutoModel": "net.Net"}, "labels": "assets/labels.txt"},
        "net.py": "from .blocks import Block\r\nfrom . import layers as parts\r\nimport torch\r\n",
        "blocks.py": "def build():\n    from .ops.fused import (\n        run,\n    )\n",
        "layers.py": "",
        "ops/fused.py": "",
        "assets/labels.txt": "cat",
        "policy_preprocessor.json": {"steps": [{"state_file": "normaliser.safetensors"}]},
        "modules.json": [{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Dense"}],
        "1_Pooling/config.json": {},
        "2_Dense/config.json": {},
    }
    folders = checkpoints(tmp_path, needed | {"assets/scores.txt": "0.9", "ops/test.py": ""})
    shared = ["normaliser.safetensors", "2_Dense/model.safetensors"]
    for folder in folders:
        for name in ("config.json", "policy_preprocessor.json"):
            (folder / name).write_text(json.dumps(needed[name], indent=2), encoding, newline="\r\n")
        for name in shared:
            save_file({"mean": torch.ones(3)}, folder / name)
    sources = folders if command == "average" else folders[1:]
    assert main([command, *map(str, sources), "-o", str(tmp_path / "out")]) == 0
    assert files_in(tmp_path / "out") == {*needed, *shared, "model.safetensors"}
    assert json.loads((tmp_path / "out" / "config.json").read_text("utf-8")) == needed["config.json"]
    same(load_file(tmp_path / "out" / shared[0]), {"mean": torch.ones(3)})
    save_file({"mean": torch.zeros(3)}, folders[0] / shared[1])
    with pytest.raises(ValueError, match="'2_Dense' beside"):
        average(folders, out=tmp_path / "stale")


def test_a_tokenizer_with_several_chat_templates_loads_from_the_result(tmp_path):
    saved_model(tmp_path / "a")
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nmean\n")
    tokenizer = BertTokenizer(str(tmp_path / "vocab.txt"))
    tokenizer.chat_template = {"default": "{{ 1 }}", "tools": "{{ 2 }}"}
    tokenizer.save_pretrained(tmp_path / "a")
    out = average([tmp_path / "a"], out=tmp_path / "mean")
    assert files_in(out) == files_in(tmp_path / "a")
    loaded = AutoTokenizer.from_pretrained(out)
    assert loaded("mean").input_ids == [2, 5, 3] and loaded.chat_template == tokenizer.chat_template


@pytest.mark.parametrize("keep_layout", [False, True])
def test_a_readme_of_the_folder_stays(tmp_path, keep_layout):
    saved_model(tmp_path / "a")
    fill(tmp_path, {"a/README.md": "one run's scores", "out/README.md": "my card"})
    for overwrite in (False, True):
        out = average([tmp_path / "a"], out=tmp_path / "out", keep_layout=keep_layout, overwrite=overwrite)
        assert contents(out).keys() == contents(tmp_path / "a").keys()
        assert (out / "README.md").read_text() == "my card"


@pytest.mark.parametrize("held", [["config.json"], ["model.safetensors", "optimizer.pt"]])
def test_overwrite_is_advised_only_where_it_works(tmp_path, held):
    saved_model(tmp_path / "a")
    fill(tmp_path / "out", dict.fromkeys(held, "theirs"))
    with pytest.raises(FileExistsError, match=r"not replaced\. Choose another place\.$"):
        average([tmp_path / "a"], out=tmp_path / "out")


@pytest.mark.parametrize("kind", ["whole", "frozen", "adapter"])
def test_the_mean_of_a_runs_averages_is_a_folder_that_loads(tmp_path, kind):
    model = hf.gpt()
    model.transformer.h.requires_grad_(kind == "whole")
    if kind == "adapter":
        model = get_peft_model(model, LoraConfig(r=2, target_modules=["c_attn"]))
    hf.trainer(tmp_path / "run", model, [hf.callback(update_every=1, trainable_only=True)], learning_rate=0.01).train()
    assert main(["average", str(tmp_path / "run"), "--last", "2", "--key", "ema", "-o", str(tmp_path / "out")]) == 0
    averages = [model.state_dict() | extract(tmp_path / "run" / f"checkpoint-{step}") for step in (4, 6)]
    if kind == "adapter":
        close(PeftModel.from_pretrained(hf.gpt(), tmp_path / "out"), exact(averages), 1e-6)
    else:
        close(type(model).from_pretrained(tmp_path / "out"), exact(averages), 1e-6)
