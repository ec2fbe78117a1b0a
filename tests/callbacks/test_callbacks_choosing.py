"""What both callbacks offer for choosing an average: comparing, the warning of lag, and SWA's timing.

Each test runs in both trainers, through one small interface.
"""

import csv
import random
import warnings
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics
import transformers
from accelerate.state import AcceleratorState, GradientState
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from emapytree import EMAPytree, huggingface, lightning, schedules

from helpers import close, copied, same

pytestmark = pytest.mark.filterwarnings("ignore:(?!emapytree)")
X = torch.linspace(-1, 1, 30).reshape(10, 3)
STEPS_PER_EPOCH = 5


def network():
    torch.manual_seed(0)
    random.seed(0)
    return nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1))


def loss(net, x, noise):
    """Like a diffusion model's, it draws random numbers in evaluation too."""
    return (net(x + noise * (torch.randn_like(x) + random.random())) - 1).square().mean()


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


class LightningRun:
    Callback = lightning.EMACallback

    class Module(pl.LightningModule):
        def __init__(self, noise):
            super().__init__()
            self.net, self.noise = network(), noise
            self.lowest = torchmetrics.MinMetric()

        def training_step(self, batch, index):
            return loss(self.net, batch, self.noise)

        def validation_step(self, batch, index, dataloader_idx=0):
            self.log("loss", loss(self.net, batch, self.noise), sync_dist=True)

        test_step = validation_step

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.03)

    def __init__(self, folder, *callbacks, epochs=4, sets=1, noise=0.0, stop=None, patience=None, data=X, **options):
        self.folder, self.history, self.weights = folder, [], {}
        self.module = self.Module(noise)
        self.model = self.module.net
        generator = torch.Generator().manual_seed(0) if noise else None
        self.data = DataLoader(data, 2, shuffle=bool(noise), generator=generator)
        self.sets = [DataLoader(X + index, 5, generator=generator) for index in range(sets)]
        run, metric = self, "loss" if sets == 1 else "loss/dataloader_idx_0"

        class Watcher(pl.Callback):
            def on_train_batch_end(self, trainer, *_):
                run.weights.setdefault(trainer.global_step, copied(run.model))
                trainer.should_stop |= trainer.global_step == stop

            def on_validation_end(self, trainer, module):
                if not trainer.sanity_checking:
                    run.history.append({key: float(value) for key, value in trainer.callback_metrics.items()})

        self.saver = pl.callbacks.ModelCheckpoint(folder, "{step}", monitor=metric, save_top_k=-1)
        others = [Watcher(), self.saver] + [pl.callbacks.EarlyStopping(metric, patience=patience)] * bool(patience)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        self.trainer = pl.Trainer(
            accelerator="cpu", max_epochs=epochs, callbacks=[*callbacks, *others], **{**quiet, **options}
        )

    def fit(self, resume=None):
        self.trainer.fit(self.module, self.data, self.sets, ckpt_path=resume)
        return self

    def checkpoint(self, step):
        return self.folder / f"step={step}.ckpt"

    def best(self):
        return self.saver.best_model_path.removeprefix(str(self.folder))

    def evaluate(self):
        return self.trainer.validate(self.module, self.sets, verbose=False)[0]

    def key(self, name=None):
        return f"{name}/loss" if name else "loss"

    def split(self, metrics, name):
        """The metrics under this name, less the name."""
        return {key.removeprefix(f"{name}/"): value for key, value in metrics.items() if key.startswith(f"{name}/")}

    def shipped(self):
        self.trainer.save_checkpoint(self.folder / "shipped.ckpt")
        return torch.load(self.folder / "shipped.ckpt")["state_dict"]


class TrainerRun:
    Callback = huggingface.EMACallback

    class Module(nn.Module):
        def __init__(self, noise):
            super().__init__()
            self.net, self.noise = network(), noise

        def forward(self, x, labels):
            return {"loss": loss(self.net, x, self.noise)}

    def __init__(self, folder, *callbacks, epochs=4, sets=1, noise=0.0, stop=None, patience=None, data=X, **options):
        AcceleratorState._reset_state(True)
        GradientState._reset_state()
        self.folder, self.history, self.weights = folder, [], {}
        self.module = self.Module(noise)
        self.model = self.module.net
        run = self

        class Watcher(transformers.TrainerCallback):
            def on_step_end(self, args, state, control, **kwargs):
                run.weights[state.global_step] = copied(run.model)
                control.should_training_stop |= state.global_step == stop

            def on_evaluate(self, args, state, control, metrics, **kwargs):
                run.history.append({key: value for key, value in metrics.items() if key.endswith("loss")})

        def rows(values):
            return [{"x": row, "labels": 0.0} for row in values]

        schedule = {"eval_strategy": "steps", "eval_steps": STEPS_PER_EPOCH, "save_steps": STEPS_PER_EPOCH}
        defaults = {"num_train_epochs": epochs, "per_device_train_batch_size": 2, "per_device_eval_batch_size": 5}
        defaults |= {"learning_rate": 0.03, "lr_scheduler_type": "constant", **schedule}
        defaults |= {"metric_for_best_model": "loss" if sets == 1 else "0_loss"}
        defaults |= {"load_best_model_at_end": bool(patience)}  # Older versions stop early only with it.
        quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True}
        arguments = transformers.TrainingArguments(str(folder), **{**defaults, **quiet, **options})
        evaluation = rows(X) if sets == 1 else {str(index): rows(X + index) for index in range(sets)}
        others = [Watcher()] + [transformers.EarlyStoppingCallback(patience)] * bool(patience)
        training = Stream(rows(data)) if isinstance(data, Stream) else rows(data)
        self.trainer = transformers.Trainer(
            self.module, arguments, None, training, evaluation, callbacks=[*callbacks, *others]
        )

    def fit(self, resume=None):
        self.trainer.train(resume and str(resume))
        return self

    def checkpoint(self, step):
        return self.folder / f"checkpoint-{step}"

    def best(self):
        return self.trainer.state.best_model_checkpoint.removeprefix(str(self.folder))

    def evaluate(self):
        return self.trainer.evaluate()

    def key(self, name=None):
        return f"eval_{name}_loss" if name else "eval_loss"

    def split(self, metrics, name):
        return {key.replace(f"_{name}_", "_"): value for key, value in metrics.items() if f"_{name}_" in key}

    def shipped(self):
        self.trainer.save_model(self.folder / "shipped")
        return load_file(self.folder / "shipped" / "model.safetensors")


@pytest.fixture(params=[LightningRun, TrainerRun], ids=["lightning", "trainer"])
def kind(request):
    yield request.param
    AcceleratorState._reset_state(True)
    GradientState._reset_state()


def merged(run, name=None):
    """Each metric's values over the run: those under this name, or else the unprefixed ones."""
    values = {}
    for metrics in run.history:
        unprefixed = {key: value for key, value in metrics.items() if "raw" not in key and "fast" not in key}
        for key, value in (run.split(metrics, name) if name else unprefixed).items():
            values.setdefault(key, []).append(value)
    assert values
    return values


def check_comparing(kind, folder, **options):
    def run(name, *callbacks):
        return kind(folder / name, *callbacks, noise=0.3, **options).fit()

    def pair(compare):
        slow = kind.Callback(schedule=0.8, save_average=True, compare=compare)
        return kind.Callback(schedule=0.4, name="fast", compare=compare), slow

    compared, plain, bare = run("compared", *pair(True)), run("plain", *pair(False)), run("bare")
    for step, weights in bare.weights.items():
        same(compared.weights[step], weights)
    assert merged(compared) == merged(plain) != merged(bare)
    assert compared.best() == plain.best()
    assert merged(compared, "raw") == merged(bare)
    assert merged(compared, "fast") == merged(run("fast", kind.Callback(schedule=0.4, save_average=False)))


def test_comparing_gives_the_metrics_of_separate_runs_and_changes_nothing(kind, tmp_path):
    check_comparing(kind, tmp_path, sets=2)


def test_comparing_leaves_early_stopping_alone(kind, tmp_path):
    runs = [
        kind(tmp_path / str(flag), kind.Callback(schedule=0.5, save_average=True, compare=flag), epochs=40, patience=2)
        for flag in (False, True)
    ]
    plain, compared = (len(run.fit().history) for run in runs)
    assert 2 < plain == compared < 40


def test_comparing_goes_on_after_a_resume(kind, tmp_path):
    def run(name):
        return kind(tmp_path / name, kind.Callback(schedule=0.8, save_average=True, compare=True))

    whole = run("whole").fit()
    resumed = run("resumed").fit(whole.checkpoint(10))
    same(resumed.model, whole.model)
    assert resumed.history[-2:] == whole.history[-2:] and len(whole.history[-1]) == 2


def test_an_average_that_does_not_stand_for_the_model_is_scored_as_ema(kind, tmp_path):
    callback = kind.Callback(schedule=0.8, validate_original_weights=True, compare=True)
    run = kind(tmp_path, callback).fit()
    metrics = run.evaluate()
    assert metrics[run.key("ema")] == pytest.approx(loss(callback.ema.export().net, X, 0).item())
    assert metrics[run.key()] == metrics[run.key("raw")] != metrics[run.key("ema")]


@pytest.mark.parametrize("save_average", [None, False])
def test_a_swap_or_a_pause_of_the_users_decides_what_is_scored_and_saved(kind, save_average, tmp_path):
    slow = kind.Callback(schedule=0.8, save_average=save_average, compare=True)
    fast = kind.Callback(schedule=0.4, name="fast", save_average=False)
    run = kind(tmp_path, slow, fast).fit()
    left, own = copied(run.module), EMAPytree(run.module, schedule=0.5)
    raw = {f"net.{key}": value for key, value in run.weights[20].items()}
    own.load_weights({key: value * 2 for key, value in raw.items()})
    choices = [
        (fast.ema.swapped, fast.ema.weights()),
        (own.swapped, own.weights()),
        (slow.ema.swapped, slow.ema.weights()),
    ]
    choices += [(fast.evaluating, fast.ema.weights()), (slow.paused, raw), (fast.paused, raw)]
    for choose, weights in choices:
        expected = type(run.module)(0.0).eval()
        expected.load_state_dict(weights)
        with choose():
            metrics, shipped = run.evaluate(), run.shipped()
        assert metrics[run.key()] == pytest.approx(loss(expected.net, X, 0).item())
        assert run.key("raw") not in metrics
        same(shipped, weights)
        same(run.module, left)


def test_a_lightning_checkpoint_of_a_chosen_average_resumes_and_exports(tmp_path):
    def callbacks():
        return lightning.EMACallback(schedule=0.4, name="fast"), lightning.EMACallback(schedule=0.8, save_average=True)

    fast, slow = callbacks()
    run = LightningRun(tmp_path, fast, slow, epochs=2).fit()
    with fast.ema.swapped():
        run.shipped()
    same(lightning.averaged_weights(tmp_path / "shipped.ckpt"), fast.ema.weights())
    resumed = LightningRun(tmp_path / "resumed", *callbacks()).fit(tmp_path / "shipped.ckpt")
    same(resumed.weights[20], LightningRun(tmp_path / "bare").fit().model)


class Remembering(LightningRun.Module):
    """Its hook does what real ones do: it keeps scores, steps a scheduler, draws samples and saves the best."""

    def __init__(self, folder):
        super().__init__(0.0)
        self.automatic_optimization, self.folder = False, folder
        self.errors = torchmetrics.MetricCollection([torchmetrics.MeanSquaredError(), torchmetrics.MeanAbsoluteError()])
        self.outputs, self.best, self.total = [], torch.inf, torch.zeros(())

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]

    def training_step(self, batch, index):
        self.optimizers().zero_grad()
        self.manual_backward(value := super().training_step(batch, index))
        self.optimizers().step()
        self.log("trained", value)

    def validation_step(self, batch, index):
        self.outputs.append(loss(self.net, batch, 0))
        self.errors.update(self.net(batch), torch.ones(len(batch), 1))
        self.log_dict(self.errors)

    def on_validation_epoch_end(self):
        value = torch.stack(self.outputs).mean()
        self.lowest.update(value)
        self.total += value
        self.log_dict({"loss": value, "lowest": self.lowest.compute(), "total": self.total})
        self.logger.experiment.log_metrics({"samples": 1})
        assert self.trainer.checkpoint_callback.dirpath and self.logger.log_dir
        assert "trained" in self.trainer.callback_metrics
        self.lr_schedulers().step()
        if value < self.best:
            self.best = value.item()
            self.trainer.save_checkpoint(self.folder / "own.ckpt")
        self.log("best", self.best)


def test_what_a_lightning_modules_hooks_remember_and_do_stays_within_their_pass(tmp_path):
    class Clearing(pl.Callback):
        def on_validation_end(self, trainer, module):
            module.outputs.clear()

    def fit(name, *callbacks):
        logger = pl.loggers.CSVLogger(tmp_path / name)
        run = LightningRun(tmp_path / name, *callbacks, Clearing(), logger=logger, num_sanity_val_steps=0, epochs=6)
        run.module = Remembering(tmp_path / name)
        run.model = run.module.net
        return run.fit()

    compared, plain = (fit(str(c), lightning.EMACallback(schedule=0.8, save_average=True, compare=c)) for c in (1, 0))
    bare = fit("bare")
    same(compared.weights[30], bare.model)
    assert merged(compared) == merged(plain)
    assert merged(compared, "raw") == {key: values for key, values in merged(bare).items() if key != "trained"}
    same(*(torch.load(run.folder / "own.ckpt")["state_dict"] for run in (compared, plain)))
    logs = [times_logged(run, "samples") for run in (compared, plain)]
    assert logs[0] == logs[1] == 6


def times_logged(run, name):
    with open(Path(run.trainer.log_dir) / "metrics.csv") as file:
        return sum(bool(row[name]) for row in csv.DictReader(file))


def test_lightning_logs_and_prints_the_further_metrics(tmp_path, capsys):
    callback = lightning.EMACallback(schedule=0.8, save_average=True, compare=True)
    run = LightningRun(tmp_path, callback, epochs=3, logger=pl.loggers.CSVLogger(tmp_path)).fit()
    (result,) = run.trainer.test(run.module, run.sets, ckpt_path=run.checkpoint(10))
    assert result == pytest.approx({key: run.history[1][key] for key in ("loss", "raw/loss")})
    assert "raw/loss" in capsys.readouterr().out
    assert "raw/loss" in (tmp_path / "lightning_logs" / "version_0" / "metrics.csv").read_text()


def test_the_trainer_logs_all_metrics_of_an_evaluation_together(tmp_path):
    run = TrainerRun(tmp_path, huggingface.EMACallback(schedule=0.8, compare=True)).fit()
    entries = [entry for entry in run.trainer.state.log_history if "eval_loss" in entry or "eval_raw_loss" in entry]
    assert [entry["eval_raw_loss"] for entry in entries] == merged(run, "raw")["eval_loss"] and len(entries) == 4
    assert "final_raw_loss" in run.trainer.evaluate(metric_key_prefix="final")
    assert "log" not in vars(run.trainer)


def test_a_trainer_subclass_has_its_own_prefix_and_metrics_compared(tmp_path):
    class Own(transformers.Trainer):
        def evaluate(self, eval_dataset=None, ignore_keys=None, metric_key_prefix="val"):
            metrics = super().evaluate(eval_dataset, ignore_keys, metric_key_prefix)
            return {**metrics, "double": 2 * metrics["val_loss"]}

    given = TrainerRun(tmp_path, eval_strategy="no").trainer
    callbacks = [huggingface.EMACallback(schedule=0.8, compare=True)]
    own = Own(given.model, given.args, None, given.train_dataset, given.eval_dataset, callbacks=callbacks)
    own.train()
    metrics = own.evaluate()
    assert metrics["raw_double"] == 2 * metrics["val_raw_loss"] != metrics["double"]


def test_a_callback_says_what_to_write_for_decay_and_refuses_the_name_raw(kind):
    with pytest.raises(TypeError, match=r"schedule=0\.99 for"):
        kind.Callback(decay=0.99)
    with pytest.raises(ValueError, match="Choose another name"):
        kind.Callback(name="raw", compare=True)


# The warning of lag.


def lag_warnings(run):
    """Each of our warnings in a fit, an evaluation and a save, with the number of steps before it."""
    found = []
    with warnings.catch_warnings():
        warnings.filterwarnings("always", "emapytree")
        warnings.showwarning = lambda message, *_: found.append((len(run.weights), str(message)))
        run.fit().evaluate()
        run.shipped()
    return [(steps, message) for steps, message in found if message.startswith("emapytree")]


@pytest.mark.parametrize("options", [{"schedule": lambda t: 0.999}, {"schedule": 0.999, "update_every": "epoch"}])
def test_a_run_that_will_end_with_a_lag_is_told_once_before_its_first_step(kind, options, tmp_path):
    ((steps, message),) = lag_warnings(kind(tmp_path, kind.Callback(save_average=True, **options), epochs=10))
    assert steps == 0 and "will lag: at the end of these 50 steps" in message
    assert ("45 steps, 90%" if "update_every" in options else "48 steps, 96%") in message


def test_a_lag_that_will_pass_is_not_mentioned_even_after_a_resume(kind, tmp_path):
    def run(name):
        return kind(tmp_path / name, kind.Callback(schedule=0.95), epochs=14)

    whole = run("whole")
    assert not lag_warnings(whole)
    run("resumed").fit(whole.checkpoint(30))


def test_the_steps_of_a_last_epoch_that_is_cut_short_count_as_lag(kind, tmp_path):
    callback = kind.Callback(schedule="auto", update_every="epoch", save_average=True)
    ((steps, message),) = lag_warnings(kind(tmp_path, callback, data=X.repeat(3, 1), max_steps=28))
    assert steps == 0 and "13 steps, 46% of the run" in message and "The last 13 steps complete no epoch" in message


def test_reading_a_lagging_average_from_a_lightning_checkpoint_warns(tmp_path):
    run = LightningRun(tmp_path, lightning.EMACallback(schedule=0.999, save_average=False), epochs=10)
    lag_warnings(run)
    with pytest.warns(UserWarning, match="after 50 steps, the mean age of its weights is 48 steps"):
        lightning.averaged_weights(run.checkpoint(50))


def test_a_run_that_stops_early_with_a_lag_is_told_at_its_end(kind, tmp_path):
    run = kind(tmp_path, kind.Callback(schedule=0.95, save_average=False), epochs=14, stop=30)
    ((steps, message),) = lag_warnings(run)
    assert steps == 30 and "the average lags: after 30 steps" in message


def test_a_run_with_two_optimizers_is_forecast_by_its_batches(tmp_path):
    class Adversarial(LightningRun.Module):
        automatic_optimization = False

        def configure_optimizers(self):
            return [torch.optim.SGD(part.parameters()) for part in (self.net[0], self.net[3])]

        def training_step(self, batch, index):
            for optimizer in self.optimizers():
                optimizer.step()

    def run(**options):
        run = LightningRun(tmp_path, lightning.EMACallback(save_average=True, **options), epochs=-1, max_steps=60)
        run.module = Adversarial(0.0)
        return run

    ((steps, message),) = lag_warnings(run(schedule=0.999))
    assert steps == 0 and "these 30 steps" in message
    with pytest.raises(ValueError, match="max_steps counts the steps of each of the 2 optimizers"):
        run(schedule="auto", update_after_step=0.5).fit()


def test_a_run_of_unknown_length_is_told_at_an_evaluation(tmp_path):
    run = LightningRun(tmp_path, lightning.EMACallback(schedule=0.999, save_average=True), epochs=-1, stop=40)
    assert [steps for steps, _ in lag_warnings(run)] == [25]


# Updates by the epoch, and a start that is a share of the run.


def mean_of(run, steps):
    stacked = {key: torch.stack([run.weights[step][key] for step in steps]) for key in run.model.state_dict()}
    return {
        f"net.{key}": values.mean(0) if values.is_floating_point() else values[-1] for key, values in stacked.items()
    }


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"update_every": "epoch", "update_after_step": 0.7}, [30, 35, 40]),
        ({"update_after_step": 0.75}, range(31, 41)),
    ],
)
def test_swa_is_the_plain_mean_and_resumes_exactly(kind, options, steps, tmp_path):
    def run(name):
        callback = kind.Callback(schedule=schedules.Uniform(), save_average=True, **options)
        return kind(tmp_path / name, callback, epochs=8), callback

    whole, callback = run("whole")
    whole.fit()
    close(callback.ema.weights(), mean_of(whole, steps))
    assert whole.history[-1][whole.key()] == pytest.approx(loss(callback.ema.export().net, X, 0).item())
    for step in (10, 35):
        resumed, again = run(f"from-{step}")
        resumed.fit(whole.checkpoint(step))
        same(again.ema, callback.ema)


@pytest.mark.since("transformers", "5", "does not resume exactly within an epoch")
def test_the_trainer_resumes_within_an_epoch_and_counts_accumulated_steps(tmp_path):
    def run(name):
        callback = huggingface.EMACallback(schedule=schedules.Uniform(), update_every="epoch", update_after_step=0.5)
        return TrainerRun(tmp_path / name, callback, gradient_accumulation_steps=2, eval_strategy="no"), callback

    (whole, callback), (resumed, again) = run("whole"), run("resumed")
    whole.fit()
    close(callback.ema.weights(), mean_of(whole, [9, 12]))
    resumed.fit(whole.checkpoint(10))
    same(again.ema, callback.ema)


def test_lightning_samples_whole_epochs_under_accumulation_and_limits(tmp_path):
    callback = lightning.EMACallback(schedule=schedules.Uniform(), update_every="epoch", save_average=True)
    run = LightningRun(tmp_path, callback, accumulate_grad_batches=2, limit_train_batches=3, max_steps=7).fit()
    assert callback.ema.step == 3
    close(callback.ema.weights(), mean_of(run, [2, 4, 6]))


@pytest.mark.since("lightning", "2.6", "has no WeightAveraging")
def test_epochs_agree_with_lightnings_own_averaging(tmp_path):
    class ByEpoch(pl.callbacks.WeightAveraging):
        def should_update(self, step_idx=None, epoch_idx=None):
            return epoch_idx is not None and epoch_idx >= 2

    options = {"schedule": schedules.Uniform(), "update_every": "epoch", "update_after_step": 0.5}
    callback = lightning.EMACallback(**options, save_average=True)
    LightningRun(tmp_path / "ours", callback).fit()
    theirs = LightningRun(tmp_path / "theirs", ByEpoch(use_buffers=False)).fit()
    close(dict(callback.ema.export().named_parameters()), dict(theirs.module.named_parameters()))


def test_data_without_a_length_has_epochs_but_no_share_of_them(kind, tmp_path):
    def run(name, resume=None, **options):
        callback = kind.Callback(schedule=schedules.Uniform(), update_every="epoch", save_average=True, **options)
        return kind(tmp_path / name, callback, data=Stream(X), max_steps=17).fit(resume), callback

    whole, callback = run("whole")
    close(callback.ema.weights(), mean_of(whole, [5, 10, 15]))
    # Resumed where such data ran out, the Trainer of transformers 4 stops.
    if kind is LightningRun or not transformers.__version__.startswith("4."):
        same(run("resumed", whole.checkpoint(5))[1].ema, callback.ema)
    with pytest.raises(ValueError, match="does not know how many steps an epoch has"):
        run("refused", update_after_step=0.5)


def test_a_run_that_ends_before_its_average_begins_says_so(kind, tmp_path):
    run = kind(tmp_path, kind.Callback(schedule="auto", update_after_step=0.75), stop=10)
    with pytest.warns(UserWarning, match="ended before the average began"):
        run.fit()


def test_a_longer_run_moves_the_start_and_says_so(kind, tmp_path):
    def callback():
        return kind.Callback(schedule=schedules.Uniform(), update_after_step=0.5, save_average=True)

    first = kind(tmp_path / "first", callback(), epochs=2).fit()
    with pytest.warns(UserWarning, match="means step 15, which is later"):
        longer = kind(tmp_path / "longer", later := callback(), epochs=6).fit(first.checkpoint(10))
    close(later.ema.weights(), mean_of(longer, range(16, 31)))


def test_a_lightning_checkpoint_with_a_share_is_evaluated_without_a_fit(tmp_path):
    def run(name):
        options = {"schedule": schedules.Uniform(), "update_after_step": 0.6, "update_every": "epoch"}
        return LightningRun(tmp_path / name, lightning.EMACallback(**options, save_average=False))

    whole = run("whole").fit()
    for index, step in ((0, 5), (3, 20)):
        fresh = run("fresh")
        (result,) = fresh.trainer.validate(fresh.module, fresh.sets, whole.checkpoint(step), verbose=False)
        assert result == whole.history[index]
