"""Every option of both callbacks, from YAML, through the real LightningCLI and Hydra."""

import inspect
import sys

import pytest
import torch
import yaml
from hydra.utils import instantiate
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringModel
from omegaconf import OmegaConf

from emapytree import EMAPytree, huggingface, lightning, schedules

pytestmark = pytest.mark.filterwarnings("ignore:(?!emapytree)")
# Apart from `schedule` and `ema_pytree`, which are objects.
OPTIONS = {
    "name": "slow",
    "save_average": True,
    "validate_original_weights": True,
    "compare": True,
    "beta": 0.9,
    "update_after_step": 2,
    "update_every": 3,
    "inv_gamma": 2.0,
    "power": 0.5,
    "min_value": 0.25,
    "dtype": "float64",
    "device": "cpu",
    "rules": {"*bias": "copy"},
    "trainable_only": True,
    "on_nonfinite": "skip",
    "on_change": "adapt",
    "overlap": True,
    "coerce_dtype": True,
    "allow_different_devices": False,
}
SCHEDULES = [
    ("Constant", {"decay": 0.9, "per_step": True}),
    ("Cosine", {"start": 0.5, "end": 0.9, "steps": 10}),
    ("Debiased", {"decay": 0.9}),
    ("HalfLife", {"steps": 4}),
    ("InverseGamma", {"beta": 0.9}),
    ("Linear", {"start": 0.5, "end": 0.9, "steps": 10}),
    ("NumUpdates", {"decay": 0.9}),
    ("PowerFunction", {"sigma_rel": 0.1}),
    ("Uniform", {}),
]


@pytest.fixture
def fit(tmp_path, monkeypatch):
    """Runs `fit --config`, and returns the callback as built again from the config that the run saved."""
    monkeypatch.chdir(tmp_path)

    def fit(updates=8, **options):
        callback = {"class_path": "emapytree.lightning.EMACallback", "init_args": options}
        trainer = {"callbacks": [callback], "max_steps": 8, "accelerator": "cpu", "limit_val_batches": 0}
        trainer |= {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
        trainer["limit_train_batches"] = 2
        (tmp_path / "config.yaml").write_text(yaml.safe_dump({"trainer": trainer}))
        for given, saved in (("config.yaml", "saved.yaml"), ("saved.yaml", "again.yaml")):
            monkeypatch.setattr(sys, "argv", ["main.py", "fit", "--config", given])
            cli = LightningCLI(BoringModel, save_config_kwargs={"config_filename": saved, "overwrite": True})
        (found,) = [each for each in cli.trainer.callbacks if isinstance(each, lightning.EMACallback)]
        assert found.ema.step == updates
        return found

    return fit


def check_options(callback, ema):
    assert inspect.signature(type(callback)).parameters.keys() - OPTIONS.keys() <= {
        "schedule",
        "ema_pytree",
        "submodule",
    }
    assert (callback.name, callback.save_average, callback.validate_original_weights) == ("slow", True, True)
    expected = {key: value for key, value in OPTIONS.items() if not hasattr(callback, key)}
    assert callback.options == expected
    assert (ema.beta, ema.update_every, ema.overlap) == (0.9, 3, True)
    assert [ema.state_dict()[f"average/{key}"].dtype for key in ("weight", "bias")] == [torch.float64, torch.float32]


def test_lightning_cli_gives_every_plain_option(fit):
    callback = fit(submodule="layer", **OPTIONS)
    check_options(callback, callback.ema)
    assert list(callback.ema.weights()) == ["weight", "bias"]


@pytest.mark.parametrize(("kind", "fields"), SCHEDULES)
def test_lightning_cli_gives_a_schedule_by_its_class(fit, kind, fields):
    callback = fit(schedule={"class_path": f"emapytree.schedules.{kind}", "init_args": fields})
    assert callback.ema.schedule == getattr(schedules, kind)(**fields)


def halving(step):
    return 0.5


def test_lightning_cli_gives_a_number_a_function_and_a_model(fit):
    assert fit(schedule=0.99, dtype="torch.bfloat16").ema.schedule == schedules.Constant(0.99)
    assert fit(schedule=f"{__name__}.halving").ema.schedule is halving
    teacher = {"class_path": "torch.nn.Linear", "init_args": {"in_features": 32, "out_features": 2}}
    callback = fit(schedule=0.5, submodule="layer", ema_pytree=teacher)
    assert callback.ema.ema_pytree is callback.options["ema_pytree"]


def test_lightning_cli_gives_auto_epochs_and_a_share(fit):
    assert fit(schedule="auto").ema.schedule == schedules.PowerFunction(0.075)
    assert fit(schedule="auto", update_after_step=0.75).ema.update_after_step == 6
    assert fit(schedule="auto", update_every="epoch", updates=4).options["update_every"] == "epoch"


@pytest.mark.parametrize("module", [lightning, huggingface])
def test_hydra_gives_every_option(module):
    def build(**options):
        callback = instantiate(
            OmegaConf.create(yaml.safe_dump({"_target_": f"{module.__name__}.EMACallback", **options}))
        )
        return callback, EMAPytree(torch.nn.Linear(2, 2), **callback.options)

    check_options(*build(**OPTIONS))
    assert build(schedule="auto")[1].schedule == schedules.PowerFunction(0.075)
    for kind, fields in SCHEDULES:
        _, ema = build(schedule={"_target_": f"emapytree.schedules.{kind}", **fields})
        assert ema.schedule == getattr(schedules, kind)(**fields)
    callback, ema = build(ema_pytree={"_target_": "torch.nn.Linear", "in_features": 2, "out_features": 2})
    assert ema.ema_pytree is callback.options["ema_pytree"]
