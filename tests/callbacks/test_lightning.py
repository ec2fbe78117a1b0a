import functools
import importlib
import inspect
import sys
import threading
from importlib.metadata import version

import peft
import pytest
import torch
from packaging.version import Version
from safetensors.torch import load_model, save_model
from torch import nn
from torch.utils.data import DataLoader

from emapytree import EMAPytree
from emapytree.integration import stored_weights
from emapytree.lightning import EMACallback, averaged_weights
from emapytree.lightning._versions import callback_classes
from emapytree.schedules import Constant

import layers
from helpers import Reference, close, copied, python, same

pytestmark = pytest.mark.filterwarnings("ignore:(?!emapytree)")
QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


# The two packages are the same code. So all tests run on the second only where it is of another version.
PACKAGES = ["lightning.pytorch"] + ["pytorch_lightning"] * (version("lightning") != version("pytorch-lightning"))


@pytest.fixture(params=PACKAGES)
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


def raw_weights(callback, model):
    with callback.paused():
        return copied(model)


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
        pytest.param(
            {"late": True},
            {"precision": "bf16-true"},
            10,
            marks=pytest.mark.since("pytorch-lightning", "2.1", "has no configure_model"),
        ),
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
    same(raw_weights(callback, model), plain)
    same(model, model.seen[-1])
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
    callback = EMACallback(schedule=0.5, save_average=False)
    run, _ = trainer(pl, reference, type("Saver", (pl.Callback,), hooks)(), ema=callback)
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


@pytest.mark.parametrize(
    ("strategy", "saved", "lost"), [("ddp_spawn", False, True), ("ddp_spawn", True, False), ("ddp", False, False)]
)
def test_an_average_that_would_end_with_the_workers_is_reported(pl, strategy, saved, lost, recwarn):
    callback = EMACallback(save_average=False)
    run, _ = trainer(pl, ema=callback, devices=2, strategy=strategy, enable_checkpointing=saved)
    callback.on_fit_start(run, module(pl))
    assert any("worker processes" in str(warning.message) for warning in recwarn) == lost


def test_resuming_within_an_epoch_is_bit_exact(pl, tmp_path):
    saver = pl.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=7, save_top_k=-1)
    run, whole = trainer(pl, saver, max_epochs=2, enable_checkpointing=True)
    run.fit(module(pl), data())
    run, resumed = trainer(pl, max_epochs=2, max_steps=20)  # Older versions repeat a batch.
    run.fit(module(pl), data(), ckpt_path=tmp_path / "step=7.ckpt")
    same(resumed.ema, whole.ema)


def test_validating_a_checkpoint_without_a_fit_uses_its_average(pl, tmp_path):
    run, callback = trainer(pl)
    run.fit(module(pl), data())
    run.save_checkpoint(tmp_path / "last.ckpt")
    model = module(pl, late=hasattr(pl.LightningModule, "configure_model"))
    trainer(pl)[0].validate(model, data(1), ckpt_path=tmp_path / "last.ckpt")
    same(model.seen[0], callback.ema.weights())
    same(model, callback.ema.weights())


@pytest.mark.parametrize("save_average", [False, True])
def test_the_best_checkpoint_is_evaluated_with_its_average(pl, save_average, tmp_path):
    class Other(pl.Callback):
        loads = 0

        def state_dict(self):
            return {"some": "state"}

        def load_state_dict(self, state):
            self.loads += 1

    model, saver = module(pl), pl.callbacks.ModelCheckpoint(tmp_path, monitor="epochs")
    model.on_validation_epoch_end = lambda: model.log("epochs", float(model.current_epoch))
    callback = EMACallback(schedule=0.5, save_average=save_average)
    run, _ = trainer(pl, saver, other := Other(), ema=callback, max_epochs=2, enable_checkpointing=True)
    run.fit(model, data(), data(1))
    best, last = model.seen
    for evaluate in (run.test, run.validate, run.predict):
        evaluate(model, data(1), ckpt_path="best")
        same(model.seen[-1], best)
        same(callback.ema.weights(), best)
    assert callback.ema.step == 10
    assert not torch.equal(best["net.weight"], last["net.weight"])
    assert torch.equal(best["net.weight"], model.net.weight) == save_average
    same(raw_weights(callback, model), averaged_weights(saver.best_model_path, raw=True))
    assert other.loads == (3 if Version(pl.__version__) >= Version("2.5") else 0)


@pytest.mark.parametrize(("old", "compare", "needed"), [("1.8.6", False, "1.9"), ("2.1.4", True, "2.2")])
def test_a_version_that_is_too_old_is_refused_by_name(pl, old, compare, needed, monkeypatch):
    package = pl.__name__.partition(".")[0]
    monkeypatch.setattr(f"{package}.__version__", old)
    run, _ = trainer(pl, ema=EMACallback(compare=compare))
    with pytest.raises(RuntimeError, match=f"of {package} {old}, but .* needs {needed} or later"):
        run.fit(module(pl), data())


@pytest.mark.parametrize("weights_only", [False, True])
def test_a_checkpoint_without_an_average_is_taken_as_it_is(pl, weights_only, tmp_path):
    # Under Lightning 1, a module's state_dict() fails once its Trainer is collected, so this one keeps its own name.
    plain, plain_run = module(pl), pl.Trainer(max_steps=3, enable_checkpointing=False, **QUIET)
    plain_run.fit(plain, data())
    plain_run.save_checkpoint(tmp_path / "plain.ckpt", weights_only=weights_only)
    model, (run, _) = module(pl), trainer(pl)
    run.fit(model, data())
    run.test(model, data(1), ckpt_path=tmp_path / "plain.ckpt")
    same(model.seen[-1], plain)
    if not weights_only:
        with pytest.warns(UserWarning, match="no average in it"):
            trainer(pl, max_epochs=2)[0].fit(module(pl), data(), ckpt_path=tmp_path / "plain.ckpt")


def test_one_compiled_submodule_is_tracked_and_exported_under_the_models_keys(pl, tmp_path):
    model = module(pl)
    model.net = torch.compile(model.net, backend="eager")
    run, callback = trainer(pl, ema=EMACallback(submodule="net", schedule=Constant(0.5), save_average=False))
    run.fit(model, data(), data(1))
    run.save_checkpoint(tmp_path / "last.ckpt")
    expected = {**copied(model), **{f"net._orig_mod.{key}": value for key, value in callback.ema.weights().items()}}
    same(model.seen[0], expected)
    same(averaged_weights(tmp_path / "last.ckpt"), expected)


def test_a_misspelt_option_fails_at_once():
    with pytest.raises(TypeError, match="decay"):
        EMACallback(decay=0.9)


def test_the_signature_has_every_option_of_the_average():
    assert inspect.signature(EMAPytree).parameters.keys() - inspect.signature(EMACallback).parameters.keys() == {
        "pytree"
    }
    options = {"beta": 0.9, "dtype": "float64", "rules": {"a": "copy"}, "overlap": True, "update_every": 1}
    assert EMACallback(name="a", submodule="net", **options).options == options


@pytest.fixture
def lightning():
    """Where the two packages cannot differ, one is enough."""
    return importlib.import_module("lightning.pytorch")


def shipping(**options):
    return EMACallback(schedule=0.5, save_average=True, **options)


@pytest.mark.parametrize("submodule", ["", "net"])
def test_a_shipped_checkpoint_loads_as_the_average_and_resumes_with_the_raw_weights(pl, submodule, tmp_path):
    savers = [
        pl.callbacks.ModelCheckpoint(str(tmp_path), "{step}", every_n_train_steps=10, save_top_k=-1),
        pl.callbacks.ModelCheckpoint(str(tmp_path), "{epoch}", save_weights_only=True),
    ]
    model = module(pl)
    run, whole = trainer(
        pl, *savers, ema=EMACallback(schedule=0.5, submodule=submodule), max_epochs=2, enable_checkpointing=True
    )
    run.fit(model, data(), data(1))
    raw = raw_weights(whole, model)
    assert not torch.equal(model.seen[-1]["net.weight"], raw["net.weight"])
    for file in ("step=20.ckpt", "epoch=1.ckpt"):
        same(type(model).load_from_checkpoint(tmp_path / file), model.seen[-1])
    same(averaged_weights(tmp_path / "step=20.ckpt"), model.seen[-1])
    length = {"max_epochs": 2, "max_steps": 20}  # Older versions repeat a batch.
    for save_average in (True, False):
        resumed = EMACallback(schedule=0.5, save_average=save_average, submodule=submodule)
        trainer(pl, ema=resumed, **length)[0].fit(again := module(pl), data(), ckpt_path=tmp_path / "step=10.ckpt")
        same(raw_weights(resumed, again), raw)
        same(resumed.ema, whole.ema)
    run.test(model, data(1), ckpt_path=tmp_path / "epoch=1.ckpt")
    same(model.seen[-1], model.seen[-2])


def test_a_shipped_checkpoint_can_be_written_during_validation_and_during_the_warm_up(lightning, tmp_path):
    class Saver(lightning.Callback):
        def on_validation_batch_start(self, run, *_):
            run.save_checkpoint(tmp_path / f"{run.global_step}.ckpt")

    model = module(lightning)
    run, callback = trainer(lightning, Saver(), ema=shipping(update_after_step=13), max_epochs=2)
    run.fit(model, data(), data(1))
    early, late = (torch.load(tmp_path / f"{step}.ckpt") for step in (10, 20))
    same(early["state_dict"], model.seen[0])
    same(late["state_dict"], callback.ema.weights())
    same(late["state_dict"], model.seen[1])
    same(late["callbacks"]["emapytree"]["raw"], raw_weights(callback, model))


@pytest.mark.parametrize(
    ("fast", "slow", "evaluated"),
    [
        ({"save_average": False}, {}, "fast"),
        ({"validate_original_weights": True}, {"save_average": False}, "slow"),
        ({}, {"save_average": True}, "slow"),
    ],
)
def test_several_averages_are_kept_apart_and_one_is_evaluated(lightning, fast, slow, evaluated, tmp_path):
    def fit(epochs, resume=None):
        both = [EMACallback(name="fast", schedule=0.5, **fast), EMACallback(name="slow", schedule=0.9, **slow)]
        references = [recorder(lightning), recorder(lightning)]
        references[1].decay = 0.9
        run, _ = trainer(lightning, *references, both[0], ema=both[1], max_epochs=epochs)
        run.fit(model := module(lightning), data(), data(1), ckpt_path=resume)
        run.save_checkpoint(tmp_path / f"{epochs}.ckpt")
        return model, both, references

    model, both, references = fit(2)
    for callback, reference in zip(both, references):
        close(averaged_weights(tmp_path / "2.ckpt", name=callback.name), reference.values)
    same(model.seen[-1], averaged_weights(tmp_path / "2.ckpt", name=evaluated))
    same(model.seen[-1], averaged_weights(tmp_path / "2.ckpt"))
    fit(1)
    again, resumed, _ = fit(2, tmp_path / "1.ckpt")
    same(again, model)
    for callback, other in zip(both, resumed):
        same(other.ema, callback.ema)
    with pytest.raises(ValueError, match=r"no average named 'other'.*fast"):
        averaged_weights(tmp_path / "2.ckpt", name="other")


def test_callbacks_that_would_clash_are_refused(lightning):
    with pytest.raises((ValueError, RuntimeError), match=r"own name=|state_key"):
        trainer(lightning, EMACallback())[0].fit(module(lightning), data())
    with pytest.raises(ValueError, match="only one"):
        trainer(lightning, shipping(submodule="net"), ema=shipping())[0].fit(module(lightning), data())
    with pytest.raises(ValueError, match="file names"):
        EMACallback(name="a/b")


@pytest.mark.parametrize("how", ["setup_optimizers", "lr_find"])
def test_averaging_goes_on_after_the_optimizers_are_replaced(lightning, how, tmp_path):
    class Replacing(lightning.callbacks.LearningRateFinder):
        def on_fit_start(self, *_): ...

        def on_train_epoch_start(self, run, model):
            if run.current_epoch == 1:
                self.lr_find(run, model) if how == "lr_find" else run.strategy.setup_optimizers(run)

    reference, finder = recorder(lightning), Replacing(num_training_steps=12, update_attr=False, attr_name="lr")
    run, callback = trainer(lightning, reference, finder, max_epochs=3, default_root_dir=tmp_path)
    (model := module(lightning)).lr = 0.05
    run.fit(model, data())
    assert callback.ema.step == reference.count == run.global_step >= 20
    close(callback.ema.weights(), reference.values)


trains_after_its_search = pytest.mark.since("lightning", "2.5", "does not train after a LearningRateFinder")


@pytest.mark.parametrize(
    "finder", [pytest.param("LearningRateFinder", marks=trains_after_its_search), "BatchSizeFinder"]
)
def test_a_finder_is_neither_averaged_nor_reported(lightning, finder, tmp_path):
    model, reference = module(lightning), recorder(lightning)
    model.lr, model.batch_size, model.train_dataloader, model.val_dataloader = 0.05, 2, data, data
    options = {"max_trials": 2} if finder == "BatchSizeFinder" else {"num_training_steps": 12, "update_attr": False}
    finder = getattr(lightning.callbacks, finder)(**options)
    run, callback = trainer(lightning, reference, finder, ema=shipping(), default_root_dir=tmp_path)
    run.fit(model)
    assert callback.ema.step == reference.count == 10
    close(callback.ema.weights(), reference.values)


@pytest.mark.since("lightning", "2.6", "has no WeightAveraging")
def test_a_run_of_lightnings_own_averaging_is_taken_over(lightning, tmp_path):
    theirs = functools.partial(lightning.callbacks.EMAWeightAveraging, decay=0.5)
    saver = lightning.callbacks.ModelCheckpoint(tmp_path, "{step}", save_top_k=-1)
    trainer(lightning, saver, ema=theirs(), max_epochs=2, enable_checkpointing=True)[0].fit(module(lightning), data())
    run, callback = trainer(lightning, max_epochs=2)
    run.fit(model := module(lightning), data(), ckpt_path=tmp_path / "step=10.ckpt")
    last = torch.load(tmp_path / "step=20.ckpt")
    same(raw_weights(callback, model), last["current_model_state"])
    close(callback.ema.weights(), last["state_dict"])
    assert callback.ema.step == 20


@pytest.mark.parametrize("layer", layers.REACTING)
def test_training_does_not_notice_with_layers_that_act_in_eval_mode(lightning, layer, tmp_path):
    def fit(*callbacks):
        model = module(lightning)
        model.net = layers.around(layer)
        model.validation_step = lambda batch, batch_idx=0: model.seen.append(model.net(batch))
        model.on_validation_end = model.train  # Lightning itself only puts the `training` flags back.
        saver = lightning.callbacks.ModelCheckpoint(tmp_path)
        lightning.Trainer(max_epochs=3, callbacks=[*callbacks, saver], **QUIET).fit(model, data(3), data(1))
        return model

    model = fit(callback := EMACallback(schedule=0.5, trainable_only=True))
    same(raw_weights(callback, model), fit())
    average = {key[4:]: value for key, value in callback.ema.weights().items() if key.startswith("net.")}
    torch.testing.assert_close(model.seen[-1], layers.output_with(layers.around(layer), average, next(iter(data(1)))))


def test_fabrics_wrapper_is_left_out_of_the_paths(lightning):
    fabric, model, reference = (
        importlib.import_module("lightning.fabric").Fabric(accelerator="cpu"),
        nn.Linear(3, 1),
        Reference(),
    )
    wrapped, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.1))
    ema = EMAPytree(wrapped, schedule=0.5)
    ema.attach(optimizer)
    for _ in range(3):
        fabric.backward(wrapped(layers.X).sum())
        optimizer.step()
        reference.update(model)
    close(ema.weights(), reference.values)
    torch.testing.assert_close(ema(layers.X), layers.output_with(nn.Linear(3, 1), ema.weights()))


def test_a_module_with_a_teacher_beside_its_average_goes_into_safetensors(tmp_path):
    def build():
        parent = nn.ModuleDict({"student": nn.Linear(3, 1), "teacher": nn.Linear(3, 1)})
        parent.ema = EMAPytree(parent.student, parent.teacher, schedule=0.5)
        return parent

    parent, other = build(), build()
    for _ in range(2):
        layers.step(parent.student)
        parent.ema.update()
    save_model(parent, tmp_path / "parent.safetensors")
    load_model(other, tmp_path / "parent.safetensors")
    same(other, parent)
    assert other.ema.step == 2


def two_processes(folder):
    pl = importlib.import_module("lightning.pytorch")

    class Check(pl.Callback):
        def on_fit_end(self, run, model):
            close(callback.ema.weights(), reference.values)
            torch.save(callback.ema.state_dict(), f"{folder}/{run.global_rank}.pt")

    torch.set_num_threads(1)
    reference = recorder(pl)
    run, callback = trainer(pl, reference, Check(), devices=2, strategy="ddp_fork")
    run.fit(model := module(pl), data(), data(2))
    torch.save(model.state_dict(), f"{folder}/returned.pt")


@pytest.mark.skipif(sys.platform != "linux", reason="forks a process that has loaded torch")
@pytest.mark.slow
def test_two_ddp_processes_hold_the_same_average_and_hand_it_back(tmp_path):
    python("import sys, test_lightning; test_lightning.two_processes(sys.argv[1])", tmp_path, MASTER_ADDR="127.0.0.1")
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    same(first, second)
    assert first["step"] == 5
    same(torch.load(tmp_path / "returned.pt"), stored_weights(first))


def score(pl, model, *callbacks, **options):
    """The weights that a test sees."""
    pl.Trainer(callbacks=list(callbacks), **QUIET).test(model, data(1), verbose=False, **options)
    return model.seen[-1]


@pytest.mark.parametrize(("trained", "tested"), [(0, 100), (100, 0)])
def test_a_checkpoint_is_scored_as_in_its_own_run_whatever_the_warm_up_here(lightning, trained, tested, tmp_path):
    ours, _ = trainer(lightning, ema=EMACallback(schedule=0.5, update_after_step=trained, save_average=True))
    ours.fit(first := module(lightning), data(), data(1))
    ours.save_checkpoint(tmp_path / "a.ckpt")
    model, callback = module(lightning), EMACallback(schedule=0.5, update_after_step=tested)
    with pytest.warns(UserWarning, match="update_after_step is"):
        same(score(lightning, model, callback, ckpt_path=tmp_path / "a.ckpt"), first.seen[-1])
    trainer(lightning, ema=callback)[0].fit(model, data(1))
    assert callback.ema.update_after_step == tested
    with pytest.warns(UserWarning, match=r"under 'emapytree:other', only \['emapytree'\]"):
        score(lightning, model, EMACallback(name="other"), ckpt_path=tmp_path / "a.ckpt")


def test_a_callback_that_the_module_configures_keeps_its_average_between_runs(lightning, tmp_path):
    model = module(lightning)
    model.configure_callbacks = lambda: EMACallback(schedule=0.5, save_average=True)
    ours = lightning.Trainer(callbacks=[reference := recorder(lightning)], enable_checkpointing=False, **QUIET)
    for epochs in (1, 2):
        ours.fit_loop.max_epochs = epochs
        ours.fit(model, data(3))
        ours.test(model, data(1), verbose=False)
        close(model.seen[-1], reference.values)
    ours.save_checkpoint(tmp_path / "a.ckpt", weights_only=True)
    close(torch.load(tmp_path / "a.ckpt")["state_dict"], reference.values)


@pytest.mark.parametrize("save_average", [None, False, True])
def test_a_checkpoint_from_inside_the_users_own_swap_resumes_with_the_raw_weights(lightning, save_average, tmp_path):
    ours, callback = trainer(lightning, ema=EMACallback(schedule=0.5, save_average=save_average))
    ours.fit(model := module(lightning), data())
    with callback.ema.swapped():
        ours.save_checkpoint(tmp_path / "a.ckpt")
    same(torch.load(tmp_path / "a.ckpt")["state_dict"], callback.ema.weights())
    again, other = trainer(lightning)
    again.fit(resumed := module(lightning), data(), ckpt_path=tmp_path / "a.ckpt")
    same(raw_weights(other, resumed), raw_weights(callback, model))
    same(resumed, callback.ema.weights())  # Although the run had no step left to make.


def test_pruning_that_is_made_permanent_at_the_end_is_that_of_the_average(lightning, tmp_path):
    pruning = lightning.callbacks.ModelPruning("l1_unstructured", amount=0.5, parameter_names=["weight"])
    ours, callback = trainer(lightning, pruning, ema=EMACallback(schedule=0.5, on_change="adapt"), max_epochs=2)
    ours.fit(model := module(lightning), data(2))
    ours.save_checkpoint(tmp_path / "a.ckpt")
    same(torch.load(tmp_path / "a.ckpt")["state_dict"], score(lightning, model, callback))
    assert (model.net.weight == 0).sum() == 3 and torch.equal(model.net.bias, callback.ema.weights()["net.bias"])


@pytest.mark.parametrize("change", [None, "cast", "forward", "load"])
def test_a_continued_fit_goes_on_from_the_raw_weights_unless_the_model_was_given_others(lightning, change):
    def fit(*callbacks):
        model = module(lightning)
        model.net = nn.Sequential(model.net, nn.BatchNorm1d(2))
        first = copied(model)
        run = lightning.Trainer(callbacks=list(callbacks), max_epochs=1, enable_checkpointing=False, **QUIET)
        run.fit(model, data(3))
        if change == "cast":
            model.double().float()
        if change == "forward":
            model.net(layers.X)
        if change == "load":
            model.load_state_dict(first)
        run.fit_loop.max_epochs = 2
        run.fit(model, data(3))
        return model

    model, bare = fit(callback := EMACallback(schedule=0.5)), fit()
    with callback.paused():
        same(dict(model.named_parameters()), dict(bare.named_parameters()))
    assert callback.ema.step == (3 if change == "load" else 6)


def test_another_module_is_evaluated_as_it_is_and_costs_the_first_nothing(lightning, tmp_path):
    run, callback = trainer(lightning)
    run.fit(model := module(lightning), data())
    raw, average = raw_weights(callback, model), copied(model)
    run.test(other := module(lightning), data(1), verbose=False)
    run.save_checkpoint(tmp_path / "other.ckpt")
    same(other.seen[-1], module(lightning))
    assert "emapytree" not in torch.load(tmp_path / "other.ckpt")["callbacks"]
    same(raw_weights(callback, model), raw)
    run.fit_loop.max_epochs = 2
    run.fit(other, data())
    same(model, average)


def test_of_a_peft_model_only_the_adapters_are_stored_and_a_frozen_one_loads_them(lightning, tmp_path):
    def build():
        model = module(lightning)
        model.net = peft.get_peft_model(nn.Sequential(model.net), peft.LoraConfig(r=1, target_modules=["0"]))
        return model

    run, callback = trainer(lightning)
    run.fit(model := build(), data())
    run.save_checkpoint(tmp_path / "a.ckpt")
    assert not [key for key in callback.ema.state_dict() if "base_layer" in key]
    frozen = build().requires_grad_(False)
    same(score(lightning, frozen, EMACallback(schedule=Constant(0.5)), ckpt_path=tmp_path / "a.ckpt"), model)
    assert not any(parameter.requires_grad for parameter in frozen.parameters())


def test_every_hook_of_a_validation_and_of_the_end_finds_the_average(pl):
    class Reader(pl.Callback):
        def on_validation_epoch_end(self, run, model):
            model.seen.append(copied(model))

        on_train_end = on_fit_end = on_validation_epoch_end

    run, callback = trainer(pl, Reader())
    run.fit(model := module(pl), data(), data(1))
    assert len(model.seen) == 4
    for seen in model.seen:
        same(seen, callback.ema.weights())


def test_a_checkpoint_that_is_written_in_the_background_is_of_its_own_moment(pl, tmp_path):
    class Late(pl.plugins.io.TorchCheckpointIO):
        def save_checkpoint(self, *args, **kwargs):
            pending.append(threading.Thread(target=super().save_checkpoint, args=args, kwargs=kwargs))

    pending, saver = [], pl.callbacks.ModelCheckpoint(tmp_path, "{step}", save_top_k=-1)
    run, _ = trainer(pl, saver, plugins=[Late()], max_epochs=2, enable_checkpointing=True)
    run.fit(model := module(pl), data(), data(1))
    pending[0].start()
    pending[0].join()
    same(torch.load(tmp_path / "step=10.ckpt")["state_dict"], model.seen[0])
    same(averaged_weights(tmp_path / "step=10.ckpt"), model.seen[0])


def test_only_the_steps_of_the_averaged_weights_own_optimizer_count(lightning, tmp_path):
    def training_step(self, batch, index):
        self.manual_backward(self.head(self.net(batch)).square().mean())
        generator, critic = self.optimizers()
        (generator if index % 6 == 5 else critic).step()
        self.zero_grad()

    def fit(name, resume=None, **options):
        model = module(lightning, manual=True)
        type(model).training_step = training_step
        saver = lightning.callbacks.ModelCheckpoint(tmp_path / name, "{step}", save_top_k=-1)
        callback = EMACallback(submodule="net", schedule=0.5, **options)
        run, _ = trainer(lightning, saver, ema=callback, max_epochs=2, enable_checkpointing=True)
        run.fit(model, data(30), ckpt_path=resume)
        return callback.ema

    assert fit("plain").step == 10
    late = fit("late", update_after_step=0.7)
    assert (late.step, late.update_after_step) == (10, 7)
    same(fit("resumed", tmp_path / "late" / "step=30.ckpt", update_after_step=0.7), late)


@pytest.mark.since("lightning", "2.2", "has no strict_loading")
@pytest.mark.parametrize("save_average", [None, False])
def test_what_the_modules_hook_changes_in_a_checkpoint_stays_changed(lightning, save_average, tmp_path):
    def fit(hook=None):
        model = module(lightning)
        model.register_buffer("scale", torch.tensor(1.0))
        run, callback = trainer(lightning, ema=EMACallback(schedule=0.5, save_average=save_average))
        if hook:
            model.strict_loading = False
            model.on_load_checkpoint = lambda checkpoint: hook(checkpoint["state_dict"])
        run.fit(model, data(), ckpt_path=hook and tmp_path / "a.ckpt")
        return run, raw_weights(callback, model), callback.ema.weights()

    run, *saved = fit()
    run.save_checkpoint(tmp_path / "a.ckpt")
    for found, expected in zip(fit(lambda state: state["scale"].fill_(2))[1:], saved):
        same(found, expected | {"scale": torch.tensor(2.0)})
    for found, expected in zip(fit(lambda state: state.pop("head.bias"))[1:], saved):
        same(found, expected | {"head.bias": module(lightning).head.bias})
    with pytest.raises(ValueError, match=r"Module\.on_load_checkpoint has changed 'head\.bias'"):
        fit(lambda state: state["head.bias"].mul_(2))


def test_the_other_package_serves_too_even_beside_a_module_of_the_project_that_is_called_lightning(
    tmp_path, monkeypatch
):
    pl = importlib.import_module("pytorch_lightning")
    run, callback = trainer(pl)
    run.fit(model := module(pl), data(3))
    same(model, callback.ema.weights())
    (tmp_path / "lightning.py").write_text("raise SystemExit(1)")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "lightning")
    assert callback_classes() == [pl.Callback]


def test_an_average_that_gives_way_holds_back_no_other(lightning):
    net, whole, head = (EMACallback(schedule=0.5, submodule=part) for part in ("net", "", "head"))
    trainer(lightning, net, whole, ema=head)[0].fit(model := module(lightning), data(), data(1))
    same(model.seen[-1], {f"{c.submodule}.{k}": v for c in (net, head) for k, v in c.ema.weights().items()})


def test_the_average_is_read_from_a_checkpoint_that_leaves_things_out(lightning, tmp_path):
    ours, callback = trainer(lightning, ema=EMACallback(schedule=0.5, save_average=True))
    ours.fit(module(lightning), data())
    ours.save_checkpoint(tmp_path / "a.ckpt", weights_only=True)
    same(averaged_weights(tmp_path / "a.ckpt"), callback.ema.weights())
    ours.save_checkpoint(tmp_path / "a.ckpt")
    checkpoint = torch.load(tmp_path / "a.ckpt")
    dropped = checkpoint["state_dict"].pop("net.weight")
    same(averaged_weights(checkpoint), {k: v for k, v in callback.ema.weights().items() if k != "net.weight"})
    checkpoint["state_dict"]["renamed"] = dropped
    with pytest.raises(ValueError, match=r"'net\.weight' of the checkpoint is not in its state_dict"):
        averaged_weights(checkpoint)
