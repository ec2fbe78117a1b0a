import contextlib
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


def raw_weights(callback):
    with callback.paused():
        return copied(callback.ema.pytree)


@pytest.mark.parametrize("added_later", [False, True])
def test_it_updates_on_optimizer_steps_and_evaluates_with_the_average(tmp_path, added_later):
    ema, reference = callback(), Recorder()
    ours = trainer(tmp_path / "a", None, [reference] + [ema] * (not added_later), eval_strategy="epoch")
    if added_later:
        ours.add_callback(ema)
    ours.train()
    plain = trainer(tmp_path / "b", eval_strategy="epoch")
    plain.train()
    same(raw_weights(ema), plain.model)
    same(ours.model, ema.ema.weights())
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
    again = trainer(tmp_path / "c", None, [callback()] * (not added_later), eval_strategy="epoch")
    if added_later:
        again.add_callback(callback())
    again.train(str(tmp_path / "a" / "checkpoint-2"))
    same(again.model, ours.model)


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


def saved(folder):
    return GPT2LMHeadModel.from_pretrained(folder)


def lora():
    return get_peft_model(gpt(), LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True))


def test_a_lora_run_stores_only_its_adapters_and_ships_an_ordinary_one(tmp_path):
    ours = trainer(tmp_path, lora(), [callback(), reference := Recorder()])
    ours.train()
    for file in ("ema", "raw_weights"):
        stored = [key for key in load_file(tmp_path / "checkpoint-6" / f"{file}.safetensors") if "weight" in key]
        assert len(stored) == 2 and all("lora_" in key for key in stored)
    ours.model.save_pretrained(tmp_path / "shipped")
    loaded = PeftModel.from_pretrained(gpt(), tmp_path / "shipped")
    close(loaded, reference.values)
    assert trainer(tmp_path, loaded).evaluate()["eval_loss"] == ours.evaluate()["eval_loss"]
    score = ours.evaluate()["eval_loss"]
    ours.model = ours.model.merge_and_unload()
    ours.save_model(tmp_path / "merged")
    for each in (ours, trainer(tmp_path, saved(tmp_path / "merged"))):
        assert each.evaluate()["eval_loss"] == pytest.approx(score)


def test_a_lora_checkpoint_whose_average_has_the_base_resumes(tmp_path):
    trainer(tmp_path / "a", lora(), [whole := callback(trainable_only=False)]).train()
    assert "average/base_model/model/lm_head/weight" in whole.ema.state_dict()
    trainer(tmp_path / "b", lora(), [resumed := callback()]).train(str(tmp_path / "a" / "checkpoint-2"))
    same(resumed.ema, whole.ema)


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


@pytest.mark.parametrize(("strategy", "pushes"), [("every_save", 4), ("checkpoint", 7)])
def test_every_push_to_the_hub_has_the_average(tmp_path, strategy, pushes):
    pushed = []

    def upload_folder(folder_path, **_):
        pushed.append(load_file(Path(folder_path) / "model.safetensors"))
        same(pushed[-1], {key: ema.ema.weights()[key] for key in pushed[-1]})
        return mock.Mock()

    with mock_hub() as hub:
        hub.upload_folder.side_effect = upload_folder
        ours = trainer(tmp_path, None, [ema := callback()], push_to_hub=True, hub_strategy=strategy)
        ours.train()
        ours.push_to_hub()
    assert len(pushed) == pushes


@pytest.mark.parametrize("only_model", [False, True])
def test_the_best_model_is_the_one_that_was_scored_and_keeps_its_raw_weights(tmp_path, only_model):
    options = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "greater_is_better": True}
    ours = trainer(tmp_path, None, [ema := callback(compare=True)], save_only_model=only_model, **options)
    ours.train()
    step = int(ours.state.best_model_checkpoint.rpartition("-")[2])
    (best,) = [entry for entry in ours.state.log_history if entry["step"] == step and "eval_loss" in entry]
    assert ema.ema.step == step < 6 and best["eval_loss"] == ours.state.best_metric > best["eval_raw_loss"]
    for model in (ours.model, saved(ours.state.best_model_checkpoint)):
        assert trainer(tmp_path, model).evaluate()["eval_loss"] == ours.state.best_metric
    assert ours.evaluate()["eval_raw_loss"] == best["eval_raw_loss"]


@pytest.mark.parametrize(
    ("fast", "slow", "evaluated"),
    [({"validate_original_weights": True}, {}, 1), ({}, {"save_average": True}, 1)],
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
    ours = trainer(tmp_path, None, [ema := callback(save_average=False)], max_steps=2)
    ours.train()
    with mock.patch.object(EMAPytree, "_swapped", autospec=True, side_effect=EMAPytree._swapped) as swaps:
        scores = ours.evaluate({"a": DATA[:8], "b": DATA[8:]})
    assert swaps.call_count == 1
    assert scores["eval_a_loss"] == trainer(tmp_path, ema.ema.export()).evaluate()["eval_loss"]


@pytest.mark.slow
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
    with mock.patch("emapytree.huggingface._callback.EMAPytree", build):
        trainer(tmp_path, None, [ema := callback(), reference := Recorder()], Limited, **options).train()
    assert len(built) > 1
    close(ema.ema.weights(), reference.values)


@pytest.mark.parametrize("layer", layers.REACTING)
def test_training_does_not_notice_with_layers_that_act_in_eval_mode(tmp_path, layer):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = layers.around(layer)

        def forward(self, input_ids, labels):
            return {"loss": self.net(input_ids[:, :3] / 32).square().mean()}

    class Last(TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            self.weights = copied(model)

    ema, ours, bare = callback(), Last(), Last()
    for callbacks in ([bare], [ema, ours]):
        run = trainer(tmp_path, Model(), callbacks, eval_strategy="steps", eval_steps=2)
        run.train()
    same(ours.weights, bare.weights)
    score = [entry["eval_loss"] for entry in run.state.log_history if "eval_loss" in entry][-1]
    run.model.train()
    assert run.evaluate()["eval_loss"] == pytest.approx(score) and ema.is_in_model()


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
    ema.restart()
    accelerator.load_state(tmp_path)
    same(ema, saved)
    assert ema.step == 3


def test_the_view_of_a_model_that_accelerate_patched_runs_the_average():
    model = Accelerator(cpu=True, mixed_precision="bf16").prepare(net())
    ema, plain, x = started(model), net().eval(), torch.randn(4, 3)
    run(ema, 2)
    plain.load_state_dict(ema.weights())
    assert torch.equal(ema(x), plain(x))


def test_a_checkpoint_that_cannot_resume_exactly_is_refused(tmp_path):
    trainer(tmp_path, None, [callback()], max_steps=2).train()
    (tmp_path / "checkpoint-2" / "raw_weights.safetensors").unlink()
    with pytest.raises(ValueError, match=r"raw_weights\.safetensors is missing"):
        trainer(tmp_path, None, [callback()]).train(True)
    # A later run that writes the same folder leaves nothing of the earlier one to be taken for its own.
    trainer(tmp_path, None, [callback(save_average=False)], max_steps=2).train()
    trainer(tmp_path, None, [ema := callback()]).train(True)
    assert ema.ema.step == 6


def test_a_kill_while_a_folder_is_written_again_leaves_none_that_resumes(tmp_path):
    trainer(tmp_path, None, [callback()], max_steps=2).train()
    with mock.patch.object(Trainer, "_save", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        trainer(tmp_path, None, [callback()], max_steps=2, learning_rate=0.5).train()
    with pytest.raises(FileNotFoundError, match="trainer_state"):
        trainer(tmp_path, None, [callback()]).train(True)


def test_a_subclass_may_write_checkpoints_in_its_own_way_or_skip_them(tmp_path):
    class Own(Trainer):
        def _save_checkpoint(self, model, *args, **kwargs):
            if self.state.global_step != 4:
                self.model.save_pretrained(tmp_path / f"checkpoint-{self.state.global_step}")

    trainer(tmp_path, None, [ema := callback()], Own).train()
    assert {folder.name for folder in tmp_path.glob("checkpoint-*")} == {"checkpoint-2", "checkpoint-6"}
    same(saved(tmp_path / "checkpoint-6"), ema.ema.weights())
    same(load_file(tmp_path / "checkpoint-6" / "ema.safetensors"), ema.ema)


@pytest.mark.parametrize("event", ["on_train_begin", "on_step_end", "on_epoch_end"])
def test_training_does_not_notice_beside_callbacks_that_write_the_weights_and_ask_for_evaluations(tmp_path, event):
    def meddle(self, args, state, control, model, **kwargs):
        model.lm_head.weight.data[state.global_step] *= 0.5
        control.should_evaluate = control.should_save = event != "on_train_begin"

    def train(name, *callbacks, resume=None):
        meddlers = [type(name, (TrainerCallback,), {event: meddle})() for name in ("Before", "After")]
        run = trainer(tmp_path / name, None, [meddlers[0], *callbacks, meddlers[1]], max_steps=4)
        run.train(resume and str(tmp_path / name / resume))
        return run.model

    for resume in (None, "checkpoint-2"):
        train("ours", ema := callback(), resume=resume)
        same(raw_weights(ema), train("bare", resume=resume))


def test_callbacks_that_save_the_model_get_the_average_and_may_not_write_it(tmp_path):
    class Uploader(TrainerCallback):
        def on_save(self, args, state, control, model, **kwargs):
            model.save_pretrained(tmp_path / "on_save")

        def on_train_end(self, args, state, control, model, **kwargs):
            trainer(tmp_path, model).save_model(tmp_path / "on_train_end")  # As W&B's callback does.

    class Writer(TrainerCallback):
        def on_save(self, args, state, control, model, **kwargs):
            with self.block():
                model.lm_head.weight.data *= 0.5

    trainer(tmp_path, None, [Uploader(), ema := callback()]).train()
    for folder in ("on_save", "on_train_end"):
        same(saved(tmp_path / folder), ema.ema.weights())
    writer = Writer()
    writer.block = contextlib.nullcontext
    (bare := trainer(tmp_path, None, [writer])).train()
    with pytest.raises(RuntimeError, match=r"in on_save.*paused\(\)"):
        trainer(tmp_path, None, [ema, writer]).train()
    writer.block = ema.paused
    trainer(tmp_path, None, [ema, writer]).train()
    same(raw_weights(ema), bare.model)


def test_a_callback_serves_every_trainer_of_its_model_and_leaves_another_model_alone(tmp_path):
    first = trainer(tmp_path, None, [ema := callback(save_average=False, compare=True)])
    second = trainer(tmp_path, first.model, [ema])
    first.train()
    assert first.evaluate()["eval_loss"] == second.evaluate()["eval_loss"] != second.evaluate()["eval_raw_loss"]
    first.model = first.model_wrapped = gpt()
    metrics = first.evaluate()
    assert metrics["eval_loss"] == trainer(tmp_path).evaluate()["eval_loss"] and "eval_raw_loss" not in metrics


def test_a_run_whose_optimizer_never_steps_is_reported(tmp_path):
    ours = trainer(tmp_path, None, [callback()], max_steps=1)
    with mock.patch("accelerate.optimizer.AcceleratedOptimizer.step"), pytest.warns(UserWarning, match="never stepped"):
        ours.train()


def test_files_that_an_earlier_run_left_in_a_checkpoint_are_not_resumed_from(tmp_path):
    trainer(tmp_path, callbacks=[callback()]).train()
    trainer(tmp_path, learning_rate=0.5).train()
    with pytest.raises(ValueError, match="written later than the average"):
        trainer(tmp_path, callbacks=[callback()]).train(str(tmp_path / "checkpoint-4"))


def test_a_pause_says_when_it_cannot_give_the_raw_weights(tmp_path):
    ours = trainer(tmp_path, callbacks=[ema := callback()], save_strategy="no")
    ours.train()
    ours.model.transformer.wte.weight.data[0].zero_()
    edited = copied(ours.model)
    with pytest.warns(UserWarning, match="changed after the run"):
        same(raw_weights(ema), edited)
