"""A schedule-free optimizer rewrites the weights in eval() and train(). Training must not notice the average."""

import lightning.pytorch as pl
import pytest
import schedulefree
import torch
from accelerate.state import AcceleratorState, GradientState
from transformers import Trainer, TrainerCallback, TrainingArguments

from emapytree import EMAPytree, huggingface, lightning

from helpers import Reference, close, copied, same
from ranks import X, mlp
from trainers import Regression

pytestmark = pytest.mark.filterwarnings("ignore:(?!emapytree)")


@pytest.mark.parametrize("save_average", [False, None])
def test_the_trainer(tmp_path, save_average):
    class Recorder(TrainerCallback, Reference):
        def on_step_end(self, args, state, control, model, **kwargs):
            self.update(model)

    def train(name, *callbacks, resume=None):
        AcceleratorState._reset_state(True)
        GradientState._reset_state()
        options = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 4, "max_steps": 7, "learning_rate": 0.05}
        quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True}
        arguments = TrainingArguments(str(tmp_path / name), optim="schedule_free_adamw", **options, **quiet)
        data = [{"x": row, "labels": torch.ones(1)} for row in X]
        trainer = Trainer(Regression(), arguments, None, data, data, callbacks=list(callbacks))
        trainer.train(resume)
        loss = trainer.evaluate()["eval_loss"]
        trainer.save_model()
        return trainer.model, loss

    whole, resumed = (huggingface.EMACallback(schedule=0.5, save_average=save_average) for _ in range(2))
    model, loss = train("whole", whole, reference := Recorder())
    bare, _ = train("bare")
    same(model, bare if save_average is False else whole.ema.weights())
    with whole.paused():
        same(model, bare)
    close(whole.ema.weights(), reference.values)
    assert loss == pytest.approx(whole.ema(X, torch.ones(1))["loss"].item())
    same(train("resumed", resumed, resume=str(tmp_path / "whole" / "checkpoint-4"))[0], model)
    same(resumed.ema, whole.ema)


@pytest.mark.parametrize(
    ("hook", "save_average"),
    [
        ("on_validation_model_eval", False),
        ("on_validation_start", False),
        ("on_validation_batch_start", None),
        ("on_save_checkpoint", None),
    ],
)
def test_lightning(tmp_path, hook, save_average):
    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.reference = mlp(), Reference()

        def configure_optimizers(self):
            return schedulefree.AdamWScheduleFree(self.parameters(), 0.05)

        def on_train_batch_start(self, *_):
            self.trainer.optimizers[0].train()

        def training_step(self, batch, index):
            return (self.net(batch) - 1).square().mean()

        def on_train_batch_end(self, *_):
            self.reference.update(self)

        def validation_step(self, batch, index):
            self.seen = copied(dict(self.named_parameters()))

    setattr(Module, hook, lambda self, *_: self.trainer.optimizers[0].eval())

    def fit(*callbacks):
        module, data = Module(), torch.utils.data.DataLoader(X, 2)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = pl.Trainer(
            accelerator="cpu", max_epochs=3, callbacks=list(callbacks), default_root_dir=tmp_path, **quiet
        )
        trainer.fit(module, data, data)
        return module

    module = fit(callback := lightning.EMACallback(schedule=0.5, save_average=save_average))
    bare = fit()
    for each in (module, bare):  # After the run too, it is the raw weights that the optimizer rewrites.
        each.trainer.optimizers[0].train()
    same(module, bare if save_average is False else callback.ema.weights())
    with callback.paused():
        same(module, bare)
    close(module.seen, module.reference.values)
    same(module.seen, callback.ema.weights())


def test_attach_to_the_wrapper_which_is_no_optimizer():
    model, reference = mlp(), Reference()
    optimizer = schedulefree.ScheduleFreeWrapper(torch.optim.SGD(model.parameters(), 0.01))
    ema = EMAPytree(model, schedule=0.5)
    ema.attach(optimizer)
    optimizer.train()
    for _ in range(4):
        model(X).square().mean().backward()
        optimizer.step()
        reference.update(model)
    close(ema.weights(), reference.values)
