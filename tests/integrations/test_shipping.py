"""With a bare callback, every way to ship a model gives the reported score, in a process that lacks emapytree."""

import json
import shutil
from pathlib import Path
from unittest import mock

import lightning.pytorch as pl
import pytest
import shipped
import torch
from peft import LoraConfig, get_peft_model
from test_huggingface import mock_hub
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainerCallback, TrainingArguments

from emapytree import huggingface, lightning

from helpers import python

pytestmark = pytest.mark.filterwarnings("ignore:(?!emapytree)")


def scores(kind, *paths):
    return json.loads(python(Path(shipped.__file__).read_text(), kind, *paths).splitlines()[-1])


def test_a_lora_fine_tune_of_distilgpt2(tmp_path):
    class Logger(TrainerCallback):
        """Like W&B's callback, it is listed before ours and saves through a second Trainer."""

        def on_train_end(self, args, state, control, model, **kwargs):
            Trainer(model, TrainingArguments(str(tmp_path / "unused"), **quiet)).save_model(out / "logged")

    def upload_folder(folder_path, **_):
        shutil.copytree(folder_path, out / "pushed", ignore=shutil.ignore_patterns("checkpoint-*"), dirs_exist_ok=True)
        return mock.Mock()

    torch.manual_seed(0)
    out, quiet = tmp_path / "shipped", {"use_cpu": True, "report_to": [], "disable_tqdm": True}
    tokenizer = AutoTokenizer.from_pretrained(shipped.GPT)
    adapter = LoraConfig(r=4, target_modules=["c_attn"], layers_to_transform=[5], fan_in_fan_out=True)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(shipped.GPT), adapter)
    data = [{"input_ids": ids, "labels": ids} for ids in [tokenizer(shipped.TEXT).input_ids]]
    # The default warm-up has 100 steps, and the first evaluation comes after it.
    options = {"max_steps": 120, "eval_strategy": "steps", "eval_steps": 110, "save_steps": 110, "learning_rate": 1e-3}
    options |= {"load_best_model_at_end": True, "lr_scheduler_type": "constant", "label_names": ["labels"]}
    arguments = TrainingArguments(str(tmp_path / "run"), **options, **quiet)
    callback = huggingface.EMACallback()
    trainer = Trainer(model, arguments, None, data, data, callbacks=[Logger(), callback])
    trainer.train()

    best = Path(trainer.state.best_model_checkpoint)
    assert (best / "ema.safetensors").stat().st_size < 2 * (best / "adapter_model.safetensors").stat().st_size
    trainer.save_model(out / "save_model")
    model.save_pretrained(out / "save_pretrained")
    with mock_hub() as hub:
        hub.upload_folder.side_effect = upload_folder
        trainer.push_to_hub()
    with callback.paused():
        trainer.save_model(tmp_path / "raw")
    model.merge_and_unload().save_pretrained(out / "merged")

    raw, *found = scores("gpt", tmp_path / "raw", best, *out.iterdir())
    assert found == pytest.approx([trainer.state.best_metric] * 6, rel=1e-4)
    assert raw != pytest.approx(trainer.state.best_metric, rel=1e-3)


@pytest.mark.parametrize("strategy", ["auto", "ddp_spawn"])
def test_a_lightning_classifier_with_early_stopping(tmp_path, strategy):
    savers = [
        pl.callbacks.ModelCheckpoint(tmp_path, "best", monitor="loss"),
        pl.callbacks.ModelCheckpoint(
            tmp_path, "weights", monitor="loss", mode="min", save_weights_only=True, every_n_epochs=2
        ),
    ]
    callbacks = [lightning.EMACallback(), pl.callbacks.EarlyStopping("loss", patience=3), *savers]
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = {"plugins": [pl.plugins.io.AsyncCheckpointIO()]} if strategy == "auto" else {"devices": 2}
    trainer = pl.Trainer(accelerator="cpu", strategy=strategy, max_epochs=200, callbacks=callbacks, **options, **quiet)
    model = shipped.Classifier(tmp_path)
    trainer.fit(model, *shipped.loaders())
    torch.save({"state_dict": model.state_dict()}, tmp_path / "after.ckpt")

    history = json.loads((tmp_path / "history.json").read_text())
    assert 10 < len(history) < 200 and history[-1] == float(trainer.callback_metrics["loss"])
    files = [tmp_path / f"{name}.ckpt" for name in ("after", "validated", "best", "weights")]
    expected = [history[-1], history[-1], min(history), min(history[1::2])]
    assert scores("classifier", *files) == pytest.approx(expected, rel=1e-5)
    torch.save({"state_dict": lightning.averaged_weights(tmp_path / "best.ckpt", raw=True)}, tmp_path / "raw.ckpt")
    assert scores("classifier", tmp_path / "raw.ckpt") != pytest.approx([min(history)], rel=1e-3)
