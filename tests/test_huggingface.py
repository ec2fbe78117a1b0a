import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

from emapytree import EMAOptimizer, EMAPytree
from emapytree.huggingface import EMACallback
from emapytree.schedules import Constant

from helpers import Reference, close, copied, net, run, same, started

pytestmark = pytest.mark.filterwarnings("ignore:(?!emapytree)")
TOKENS = torch.randint(32, (20, 6), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": row, "labels": row} for row in TOKENS]


@pytest.fixture(autouse=True)
def fresh_accelerate():
    yield
    AcceleratorState._reset_state(True)
    GradientState._reset_state()


class Recorder(TrainerCallback, Reference):
    def on_step_end(self, args, state, control, model, **kwargs):
        self.update(model)


def gpt():
    torch.manual_seed(0)
    return GPT2LMHeadModel(GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=2))


def trainer(folder, model=None, callbacks=(), **options):
    defaults = {"num_train_epochs": 2, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "learning_rate": 0.05, "save_steps": 2}
    arguments = TrainingArguments(str(folder), **{**defaults, **quiet, **options})
    return Trainer(model or gpt(), arguments, train_dataset=DATA, eval_dataset=DATA[:8], callbacks=list(callbacks))


def callback(**options):
    return EMACallback(schedule=Constant(0.5), **options)


@pytest.mark.parametrize("added_later", [False, True])
def test_it_updates_on_optimizer_steps_and_evaluates_with_the_average(tmp_path, added_later):
    ema, reference = callback(), Recorder()
    ours = trainer(tmp_path / "a", None, [reference] + [ema] * (not added_later), eval_strategy="epoch")
    if added_later:
        ours.add_callback(ema)
    ours.train()
    plain = trainer(tmp_path / "b", eval_strategy="epoch")
    plain.train()
    same(ours.model, plain.model)
    assert ema.ema.step == 6
    close(ema.ema.weights(), reference.values)

    raw = plain.evaluate()["eval_loss"]
    plain.model.load_state_dict(ema.ema.weights())
    during = [entry["eval_loss"] for entry in ours.state.log_history if "eval_loss" in entry][-1]
    assert during == ours.evaluate()["eval_loss"] == plain.evaluate()["eval_loss"] != raw
    assert ours.predict(DATA).metrics["test_loss"] == plain.predict(DATA).metrics["test_loss"]
    saved = load_file(tmp_path / "a" / "checkpoint-6" / "model.safetensors")
    same(saved, {key: ours.model.state_dict()[key] for key in saved})
    same(load_file(tmp_path / "a" / "checkpoint-6" / "ema.safetensors"), ema.ema)


def test_it_resumes_bit_for_bit_from_a_moved_folder_and_warns_without_its_file(tmp_path):
    whole, resumed, fresh = callback(), callback(), callback()
    trainer(tmp_path / "a", None, [whole]).train()
    moved = (tmp_path / "a" / "checkpoint-4").rename(tmp_path / "moved")
    trainer(tmp_path / "b", None, [resumed]).train(resume_from_checkpoint=str(moved))
    same(resumed.ema, whole.ema)
    (moved / "ema.safetensors").unlink()
    with pytest.warns(UserWarning, match=r"has no ema\.safetensors"):
        trainer(tmp_path / "c", None, [fresh]).train(resume_from_checkpoint=str(moved))
    assert fresh.ema.step == 2


def test_resuming_from_the_latest_checkpoint(tmp_path):
    class Stop(TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            control.should_training_stop = True

    ema = callback()
    trainer(tmp_path, None, [callback(), Stop()], save_total_limit=1).train()
    trainer(tmp_path, None, [ema]).train(resume_from_checkpoint=True)
    assert ema.ema.step == 6


def test_the_best_model_comes_with_its_own_average(tmp_path):
    ema = callback()
    options = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "greater_is_better": True}
    ours = trainer(tmp_path, None, [ema], **options)
    ours.train()
    assert ema.ema.step == ours.state.best_global_step < 6
    assert ours.evaluate()["eval_loss"] == ours.state.best_metric


def test_a_lora_run_stores_only_the_adapters(tmp_path):
    model = get_peft_model(gpt(), LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True))
    ema, reference = callback(trainable_only=True), Recorder()
    trainer(tmp_path, model, [ema, reference]).train()
    stored = [key for key in load_file(tmp_path / "checkpoint-6" / "ema.safetensors") if "/" in key]
    assert len(stored) == 2 and all("lora_" in key for key in stored)
    close(ema.ema.weights(), reference.values)


@pytest.mark.parametrize("wrapped", [False, True])
def test_accelerate_steps_saves_and_restores(tmp_path, wrapped):
    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    optimizer = EMAOptimizer(optimizer, schedule=Constant(0.5)) if wrapped else optimizer
    ema = optimizer.ema if wrapped else EMAPytree(model, schedule=Constant(0.5))
    model, optimizer = accelerator.prepare(model, optimizer)
    if not wrapped:
        ema.attach(optimizer)
        accelerator.register_for_checkpointing(ema)
    for _ in range(6):
        with accelerator.accumulate(model):
            accelerator.backward(model(torch.randn(4, 3)).square().sum())
            optimizer.step()
            optimizer.zero_grad()
    accelerator.save_state(tmp_path)
    saved = copied(ema)
    run(ema, 1)
    accelerator.load_state(tmp_path)
    same(ema, saved)
    assert ema.step == 3


def test_the_view_of_a_model_that_accelerate_patched_runs_the_average():
    model = Accelerator(cpu=True, mixed_precision="bf16").prepare(net())
    ema, plain, x = started(model), net().eval(), torch.randn(4, 3)
    run(ema, 2)
    plain.load_state_dict(ema.weights())
    assert torch.equal(ema(x), plain(x))
