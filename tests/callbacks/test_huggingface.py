import contextlib
import pickle
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

from emapytree import EMAOptimizer, EMAPytree
from emapytree.huggingface import EMACallback
from emapytree.schedules import Constant

import layers
from helpers import Reference, close, copied, net, run, same, started

pytestmark = pytest.mark.filterwarnings("ignore:(?!emapytree)")
# Whole accumulations, since the versions of the Trainer treat a remainder differently.
TOKENS = torch.randint(32, (24, 6), generator=torch.Generator().manual_seed(0))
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


def trainer(folder, model=None, callbacks=(), kind=Trainer, **options):
    defaults = {"num_train_epochs": 2, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "learning_rate": 0.05, "save_steps": 2}
    defaults["label_names"] = ["labels"]  # Older versions do not find them in a PEFT model.
    arguments = TrainingArguments(str(folder), **{**defaults, **quiet, **options})
    return kind(model or gpt(), arguments, train_dataset=DATA, eval_dataset=DATA[:8], callbacks=list(callbacks))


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
    # Within the first epoch. In a later one, transformers 4.57 resumes with another order of the data.
    moved = (tmp_path / "a" / "checkpoint-2").rename(tmp_path / "moved")
    trainer(tmp_path / "b", None, [resumed]).train(resume_from_checkpoint=str(moved))
    same(resumed.ema, whole.ema)
    (moved / "ema.safetensors").unlink()
    with pytest.warns(UserWarning, match=r"has no ema\.safetensors"):
        trainer(tmp_path / "c", None, [fresh]).train(resume_from_checkpoint=str(moved))
    assert fresh.ema.step == 4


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
    assert ema.ema.step == int(ours.state.best_model_checkpoint.rpartition("-")[2]) < 6
    assert ours.evaluate()["eval_loss"] == ours.state.best_metric


def test_a_lora_run_stores_only_the_adapters(tmp_path):
    model = get_peft_model(gpt(), LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True))
    ema, reference = callback(trainable_only=True), Recorder()
    trainer(tmp_path, model, [ema, reference]).train()
    stored = [key for key in load_file(tmp_path / "checkpoint-6" / "ema.safetensors") if "/" in key]
    assert len(stored) == 2 and all("lora_" in key for key in stored)
    close(ema.ema.weights(), reference.values)


def saved(folder):
    return GPT2LMHeadModel.from_pretrained(folder)


def test_save_average_ships_the_average_and_leaves_checkpoints_raw(tmp_path):
    ours = trainer(tmp_path / "a", None, [ema := callback(save_average=True)])
    ours.train()
    raw = copied(ours.model)
    ours.save_model(tmp_path / "shipped")
    with ema.ema.swapped():
        ours.save_model()
    for folder in ("shipped", "a"):
        same(saved(tmp_path / folder), ema.ema.weights())
    same(ours.model, raw)
    same(saved(tmp_path / "a" / "checkpoint-6"), raw)
    again = trainer(tmp_path / "b", None, [resumed := callback(save_average=True)])
    again.train(str(tmp_path / "a" / "checkpoint-2"))
    same(again.model, raw)
    same(resumed.ema, ema.ema)


def test_a_shipped_adapter_is_an_ordinary_one(tmp_path):
    model = get_peft_model(gpt(), LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True))
    ours = trainer(tmp_path, model, [callback(trainable_only=True, save_average=True), reference := Recorder()])
    ours.train()
    ours.save_model(tmp_path / "shipped")
    loaded = PeftModel.from_pretrained(gpt(), tmp_path / "shipped")
    close(loaded, reference.values)
    assert trainer(tmp_path, loaded).evaluate()["eval_loss"] == ours.evaluate()["eval_loss"]


@contextlib.contextmanager
def mock_hub():
    """The Hub as the Trainer sees it: through `hf_api()`, or in older versions through two functions."""
    hub = mock.MagicMock()
    names = {"hf_api": lambda: hub, "create_repo": hub.create_repo, "upload_folder": hub.upload_folder}
    with (
        mock.patch.multiple("transformers.trainer", create=True, **names),
        mock.patch.object(Trainer, "create_model_card"),
    ):
        yield hub


def test_every_push_to_the_hub_has_the_average(tmp_path):
    pushed = []

    def upload_folder(folder_path, **_):
        pushed.append(load_file(Path(folder_path) / "model.safetensors"))
        same(pushed[-1], {key: ema.ema.weights()[key] for key in pushed[-1]})
        return mock.Mock()

    with mock_hub() as hub:
        hub.upload_folder.side_effect = upload_folder
        ours = trainer(tmp_path, None, [ema := callback(save_average=True)], push_to_hub=True)
        ours.train()
        ours.push_to_hub()
        assert len(pushed) == 4 and not list(tmp_path.glob("*/averaged"))
        ours.args.hub_strategy = "checkpoint"
        with pytest.raises(UserWarning, match="hub_strategy"):
            ours.train()


def test_saving_raw_what_was_scored_on_its_average_warns_once(tmp_path):
    ours = trainer(tmp_path, None, [ema := callback()])
    ours.train()
    ours.save_model()
    ours.evaluate()
    with ema.ema.swapped():
        ours.save_model()
    with pytest.warns(UserWarning, match="saved with its raw weights.*save_average=True"):
        ours.save_model()
    ours.save_model()
    same(saved(tmp_path), ours.model)


@pytest.mark.parametrize("save_average", [None, False, True])
def test_the_best_model_is_shipped_as_it_was_scored_or_that_is_said(tmp_path, save_average):
    options = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "greater_is_better": True}
    ours = trainer(tmp_path, None, [callback(save_average=save_average)], **options)
    ours.train()
    if save_average is None:
        with pytest.warns(UserWarning, match="saved with its raw weights"):
            ours.save_model()
    ours.save_model()
    score = trainer(tmp_path, saved(tmp_path)).evaluate()["eval_loss"]
    assert (score == ours.state.best_metric) == bool(save_average)


@pytest.mark.parametrize(
    ("fast", "slow", "evaluated"),
    [({}, {}, 0), ({"validate_original_weights": True}, {}, 1), ({}, {"save_average": True}, 1)],
)
def test_several_averages_are_kept_apart_and_one_is_evaluated(tmp_path, fast, slow, evaluated):
    def both():
        return [callback(**fast), EMACallback(name="slow", schedule=0.9, **slow)]

    ours = trainer(tmp_path / "a", None, (whole := both()) + [first := Recorder(), second := Recorder(0.9)])
    ours.train()
    trainer(tmp_path / "b", None, resumed := both()).train(str(tmp_path / "a" / "checkpoint-2"))
    for each, again, reference, file in zip(whole, resumed, (first, second), ("ema", "ema-slow")):
        close(each.ema.weights(), reference.values)
        same(again.ema, each.ema)
        same(load_file(tmp_path / "a" / "checkpoint-6" / f"{file}.safetensors"), each.ema)
    plain = trainer(tmp_path, whole[evaluated].ema.export())
    assert ours.evaluate()["eval_loss"] == plain.evaluate()["eval_loss"]


def test_callbacks_that_would_clash_are_refused(tmp_path):
    with pytest.raises(ValueError, match="own name="):
        trainer(tmp_path, None, [callback(), callback()])
    with pytest.raises(ValueError, match="only one"):
        trainer(tmp_path, None, [callback(save_average=True), callback(name="other", save_average=True)])


def test_a_subclass_may_take_other_arguments(tmp_path):
    class Own(Trainer):
        def train(self, resume_from_checkpoint=None, **kwargs):
            return super().train(resume_from_checkpoint, **kwargs)

        def save_model(self, folder=None, _internal_call=False, note="none"):
            super().save_model(folder, _internal_call)
            (Path(folder) / note).touch()

    trainer(tmp_path, None, [callback()], Own, max_steps=4).train()
    ours = trainer(tmp_path, None, [ema := callback(save_average=True)], Own)
    ours.train(resume_from_checkpoint=True)
    ours.save_model(folder=tmp_path / "shipped", note="noted")
    assert ema.ema.step == 6 and (tmp_path / "shipped" / "noted").exists()
    same(saved(tmp_path / "shipped"), ema.ema.weights())


@pytest.mark.since("transformers", "5", "writes no checkpoint for SIGTERM")
def test_the_checkpoint_for_sigterm_has_the_last_update(tmp_path):
    class Signal(TrainerCallback):
        def on_optimizer_step(self, args, state, control, **kwargs):
            (manager,) = [c.jit_manager for c in ours.callback_handler.callbacks if hasattr(c, "jit_manager")]
            manager.is_checkpoint_requested = state.global_step == 1

    ours = trainer(tmp_path, None, [Signal()], enable_jit_checkpoint=True, save_strategy="no")
    ours.add_callback(ema := callback())
    ours.train()
    assert ema.ema.step == 2
    same(load_file(tmp_path / "checkpoint-2" / "ema.safetensors"), ema.ema)


def test_several_evaluation_sets_share_one_swap(tmp_path):
    ours = trainer(tmp_path, None, [ema := callback()], max_steps=2)
    ours.train()
    with mock.patch.object(EMAPytree, "swapped", autospec=True, side_effect=EMAPytree.swapped) as swaps:
        scores = ours.evaluate({"a": DATA[:8], "b": DATA[8:]})
    assert swaps.call_count == 1
    assert scores["eval_a_loss"] == trainer(tmp_path, ema.ema.export()).evaluate()["eval_loss"]


def test_a_search_for_the_batch_size_holds_one_average_at_a_time(tmp_path):
    class Limited(Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            if len(inputs["labels"]) > 2:
                raise RuntimeError("CUDA out of memory.")
            return super().compute_loss(model, inputs, **kwargs)

    def build(*args, **kwargs):
        assert not any(earlier() for earlier in built)
        built.append(weakref.ref(ema := EMAPytree(*args, **kwargs)))
        return ema

    built, options = [], {"auto_find_batch_size": True, "per_device_train_batch_size": 4}
    with mock.patch("emapytree.huggingface.EMAPytree", build):
        trainer(tmp_path, None, [ema := callback(), reference := Recorder()], Limited, **options).train()
    assert len(built) > 1
    close(ema.ema.weights(), reference.values)


@pytest.mark.parametrize("trainable_only", [False, True])
@pytest.mark.parametrize("layer", layers.REACTING)
def test_training_does_not_notice_with_layers_that_act_in_eval_mode(tmp_path, layer, trainable_only):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = layers.around(layer)

        def forward(self, input_ids, labels):
            return {"loss": self.net(input_ids[:, :3] / 32).square().mean()}

    ema = callback(save_average=True, trainable_only=trainable_only)
    runs = [trainer(tmp_path, Model(), callbacks, eval_strategy="steps", eval_steps=2) for callbacks in ([ema], [])]
    for each in runs:
        each.train()
        each.save_model()
    same(runs[0].model, runs[1].model)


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


def test_checkpoints_of_the_model_alone_are_shipped_ones(tmp_path):
    options = {"eval_strategy": "steps", "eval_steps": 2, "save_only_model": True}
    ours = trainer(tmp_path, None, [callback(save_average=True), reference := Recorder()], **options)
    ours.train()
    close(saved(tmp_path / "checkpoint-6"), reference.values)
    bare = trainer(tmp_path / "bare", **options)
    bare.train()
    same(ours.model, bare.model)
    with pytest.raises(UserWarning, match="training goes on from the average"):
        ours.train(str(tmp_path / "checkpoint-4"))
    with pytest.warns(UserWarning, match="saved with its raw weights"):
        trainer(tmp_path, None, [callback()], **options).train()
    trainer(tmp_path, None, [callback(save_average=False)], **options).train(str(tmp_path / "checkpoint-4"))


def test_pushing_raw_what_was_scored_on_its_average_warns(tmp_path):
    with mock_hub():
        ours = trainer(tmp_path, None, [callback()], push_to_hub=True, eval_strategy="steps", eval_steps=2)
        with pytest.raises(UserWarning, match="saved with its raw weights"):
            ours.train()


def test_a_callback_serves_every_trainer_of_its_model_and_says_when_the_model_is_another(tmp_path):
    first = trainer(tmp_path, None, [ema := callback(save_average=True)])
    second = trainer(tmp_path, first.model, [ema])
    first.train()
    trainer(tmp_path, first.model, [ema])
    assert first.evaluate()["eval_loss"] == second.evaluate()["eval_loss"]
    first.save_model()
    same(saved(tmp_path), ema.ema.weights())
    same(pickle.loads(pickle.dumps(ema)).ema, ema.ema)
    first.model = first.model_wrapped = gpt()
    for action in (first.evaluate, first.save_model):
        with pytest.warns(UserWarning, match="of another model than trainer.model"):
            action()


def test_weights_that_were_loaded_after_training_are_not_passed_over_in_silence(tmp_path):
    ours = trainer(tmp_path, None, [callback(save_average=True)])
    ours.train()
    ours.model.load_state_dict(gpt().state_dict())
    with pytest.warns(UserWarning, match="changed or loaded after training"):
        ours.save_model()


def test_a_run_whose_optimizer_never_steps_is_reported(tmp_path):
    ours = trainer(tmp_path, None, [callback()], max_steps=1)
    with mock.patch("accelerate.optimizer.AcceleratedOptimizer.step"), pytest.warns(UserWarning, match="never stepped"):
        ours.train()
