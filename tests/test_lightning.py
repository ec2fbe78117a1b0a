import importlib
import warnings

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from emapytree.lightning import EMACallback, averaged_weights
from emapytree.schedules import Constant

from helpers import Reference, close, copied, python, same

pytestmark = pytest.mark.filterwarnings("ignore:(?!emapytree)")
QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


@pytest.fixture(params=["lightning.pytorch", "pytorch_lightning"])
def pl(request):
    return importlib.import_module(request.param)


def data(batches=10):
    # Equal batches, because Lightning restarts a plain loader when it resumes within an epoch.
    return DataLoader(torch.linspace(-1, 1, 3).repeat(2 * batches, 1), batch_size=2)


def module(pl, late=False, manual=False):
    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization, self.seen, self.net = not manual, [], None
            if not late:
                self.configure_model()

        def configure_model(self):
            if self.net is None:
                torch.manual_seed(0)
                self.net, self.head = nn.Linear(3, 2), nn.Linear(2, 1)

        def training_step(self, batch, index):
            loss = (self.head(self.net(batch + self.global_rank)) - 5).square().mean()
            if not manual:
                return loss
            self.manual_backward(loss)
            for optimizer in self.optimizers()[: index % 3]:  # None, one, or both.
                optimizer.step()
                optimizer.zero_grad()

        def validation_step(self, batch, index):
            self.seen.append({key: value.detach().clone() for key, value in self.named_parameters()})

        test_step = predict_step = validation_step

        def configure_optimizers(self):
            return [torch.optim.Adam(part.parameters(), 0.05) for part in ([self.net, self.head] if manual else [self])]

    return Module()


def trainer(pl, *others, ema=None, **options):
    ema = ema or EMACallback(schedule=Constant(0.5))
    options = {"max_epochs": 1, "enable_checkpointing": False, "num_sanity_val_steps": 0, **QUIET, **options}
    return pl.Trainer(callbacks=[*others, ema], **options), ema


def recorder(pl):
    """The float64 average of the steps after which the weights had moved."""

    class Recorder(pl.Callback, Reference):
        def on_train_batch_start(self, trainer, *_):
            self.before = trainer.global_step

        def on_train_batch_end(self, trainer, model, *_):
            if trainer.global_step > self.before:
                self.update(model)

    return Recorder()


@pytest.mark.parametrize(
    ("model", "options", "updates"),
    [
        ({}, {}, 10),
        ({}, {"accumulate_grad_batches": 4}, 3),
        ({"manual": True}, {}, 6),
        ({"late": True}, {"precision": "bf16-true"}, 10),
    ],
)
def test_one_update_per_step_in_which_an_optimizer_stepped(pl, model, options, updates):
    reference = recorder(pl)
    run, callback = trainer(pl, reference, **options)
    run.fit(module(pl, **model), data())
    assert callback.ema.step == reference.count == updates
    close(callback.ema.weights(torch.float32), reference.values)


@pytest.mark.parametrize("original", [False, True])
def test_every_evaluation_uses_the_average_and_training_does_not_notice(pl, original):
    model, plain = module(pl), module(pl)
    run, callback = trainer(pl, ema=EMACallback(schedule=Constant(0.5), validate_original_weights=original))
    run.fit(model, data(), data(1))
    for evaluate in (run.validate, run.test, run.predict):
        evaluate(model, data(1))
    pl.Trainer(max_epochs=1, enable_checkpointing=False, **QUIET).fit(plain, data())
    same(model, plain)
    assert len(model.seen) == 4
    for seen in model.seen:
        same(seen, plain if original else callback.ema.weights())


def test_before_a_delayed_start_the_live_weights_are_used(pl, tmp_path):
    model = module(pl)
    run, _ = trainer(pl, ema=EMACallback(), num_sanity_val_steps=1)
    run.fit(model, data(), data(1))
    same(model.seen[-1], model)
    run.save_checkpoint(tmp_path / "early.ckpt")
    with pytest.warns(UserWarning, match="warm-up"):
        same(averaged_weights(tmp_path / "early.ckpt"), model)


@pytest.mark.parametrize("moment", ["on_validation_batch_end", "on_exception", "after fit", "weights only"])
def test_a_checkpoint_at_any_moment_has_both_sets_of_weights(pl, moment, tmp_path):
    path, model, reference = tmp_path / "any.ckpt", module(pl), recorder(pl)
    hook = "on_validation_batch_end" if moment == "weights only" else moment
    hooks = {hook: lambda _, run, *rest: run.save_checkpoint(path, weights_only=moment == "weights only")}
    if moment == "on_exception":
        hooks["on_validation_batch_start"] = lambda *_: 1 / 0
    run, _ = trainer(pl, reference, type("Saver", (pl.Callback,), hooks)())
    try:
        run.fit(model, data(), data(1))
    except ZeroDivisionError:
        assert moment == "on_exception"
    if moment == "after fit":
        run.save_checkpoint(path)
    same(torch.load(path, weights_only=True)["state_dict"], model)
    assert not torch.allclose(model.net.weight.double(), reference.values["net.weight"])
    if moment == "weights only":
        with pytest.raises(ValueError, match="no average"):
            averaged_weights(path)
    else:
        close(averaged_weights(path), reference.values)


def test_a_saver_that_drops_the_average_is_reported_before_training(pl, tmp_path):
    def fit(weights_only):
        saver = pl.callbacks.ModelCheckpoint(tmp_path / str(weights_only), save_weights_only=weights_only)
        run, _ = trainer(pl, saver, enable_checkpointing=True)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "emapytree")
            try:
                run.fit(module(pl), data())
            except UserWarning as warning:
                return run.global_step, "save_weights_only" in str(warning)
        return run.global_step, False

    assert fit(weights_only=True) == (0, True)
    assert fit(weights_only=False) == (10, False)


@pytest.mark.parametrize(
    ("strategy", "saved", "lost"),
    [("ddp_spawn", False, True), ("ddp_fork", False, True), ("ddp_spawn", True, False), ("ddp", False, False)],
)
def test_an_average_that_would_end_with_the_workers_is_reported(pl, strategy, saved, lost, recwarn):
    run, callback = trainer(pl, devices=2, strategy=strategy, enable_checkpointing=saved)
    callback.on_fit_start(run, module(pl))
    assert any("worker processes" in str(warning.message) for warning in recwarn) == lost


def test_resuming_within_an_epoch_is_bit_exact(pl, tmp_path):
    saver = pl.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=7, save_top_k=-1)
    run, whole = trainer(pl, saver, max_epochs=2, enable_checkpointing=True)
    run.fit(module(pl), data())
    run, resumed = trainer(pl, max_epochs=2)
    run.fit(module(pl), data(), ckpt_path=tmp_path / "step=7.ckpt")
    same(resumed.ema, whole.ema)


def test_validating_a_checkpoint_without_a_fit_uses_its_average(pl, tmp_path):
    run, callback = trainer(pl)
    run.fit(module(pl), data())
    run.save_checkpoint(tmp_path / "last.ckpt")
    model = module(pl, late=True)
    trainer(pl)[0].validate(model, data(1), ckpt_path=tmp_path / "last.ckpt")
    same(model.seen[0], callback.ema.weights())
    with pytest.warns(UserWarning, match="no average yet"):
        trainer(pl)[0].validate(model, data(1))


@pytest.mark.parametrize("weights_only", [False, True])
def test_a_checkpoint_without_an_average_starts_from_its_weights(pl, weights_only, tmp_path):
    plain, run = module(pl), pl.Trainer(max_steps=3, enable_checkpointing=False, **QUIET)
    run.fit(plain, data())
    run.save_checkpoint(tmp_path / "plain.ckpt", weights_only=weights_only)
    model, (run, _) = module(pl), trainer(pl)
    run.fit(model, data())
    with pytest.warns(UserWarning, match="no average in it"):
        run.test(model, data(1), ckpt_path=tmp_path / "plain.ckpt")
    same(model.seen[-1], plain)


def test_one_compiled_submodule_is_tracked_and_exported_under_the_models_keys(pl, tmp_path):
    model = module(pl)
    model.net = torch.compile(model.net, backend="eager")
    run, callback = trainer(pl, ema=EMACallback(submodule="net", schedule=Constant(0.5)))
    run.fit(model, data(), data(1))
    run.save_checkpoint(tmp_path / "last.ckpt")
    expected = {**copied(model), **{f"net._orig_mod.{key}": value for key, value in callback.ema.weights().items()}}
    same(model.seen[0], expected)
    same(averaged_weights(tmp_path / "last.ckpt"), expected)


def test_a_misspelt_option_fails_at_once():
    with pytest.raises(TypeError, match="decay"):
        EMACallback(decay=0.9)


def two_processes(folder):
    pl = importlib.import_module("lightning.pytorch")

    class Check(pl.Callback):
        def on_fit_end(self, run, model):
            close(callback.ema.weights(), reference.values)
            torch.save(callback.ema.state_dict(), f"{folder}/{run.global_rank}.pt")

    torch.set_num_threads(1)
    reference = recorder(pl)
    run, callback = trainer(pl, reference, Check(), devices=2, strategy="ddp_fork")
    run.fit(module(pl), data(), data(2))


def test_two_ddp_processes_hold_the_same_average(tmp_path):
    python("import sys, test_lightning; test_lightning.two_processes(sys.argv[1])", tmp_path, MASTER_ADDR="127.0.0.1")
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    same(first, second)
    assert first["step"] == 5
