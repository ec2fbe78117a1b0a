"""Train with another library and leave its checkpoints in a folder, with `expected.pt`: the average as it holds it.

Each runs in a process of its own, since packages that they import and do not need here are mocked.
"""

import copy
import importlib.metadata
import os
import sys
import types
from pathlib import Path
from unittest import mock

import torch
from torch import nn

from helpers import copied, net, shift


def mocked(*modules):
    sys.modules.update({module: mock.MagicMock() for module in modules})


def mmengine():
    from mmengine.model import BaseModel
    from mmengine.runner import Runner

    class Model(BaseModel):
        def __init__(self):
            super().__init__()
            self.net = net()

        def forward(self, x, mode):
            return {"loss": (self.net(x) - 1).square().mean()}

    runner = Runner(
        Model(),
        ".",
        train_dataloader=torch.utils.data.DataLoader([{"x": x} for x in torch.randn(40, 3)], 4),
        train_cfg={"by_epoch": True, "max_epochs": 1},
        optim_wrapper={"optimizer": {"type": "SGD", "lr": 0.1}},
        custom_hooks=[{"type": "EMAHook", "momentum": 0.2}],
    )
    runner.train()
    (hook,) = (hook for hook in runner.hooks if type(hook).__name__ == "EMAHook")
    return copied(hook.ema_model.module), runner.model


def composer():
    parts = ["datasets", "models", "models.resnet", "ops", "transforms", "transforms.functional", "utils"]
    for module in ("torchmetrics", "transformers.modeling_utils"):  # These must not find the mock.
        importlib.import_module(module)
    mocked("mcli", "torchvision", *(f"torchvision.{part}" for part in parts))
    sys.modules["torchvision.datasets"].VisionDataset = type("VisionDataset", (), {})
    from composer import ComposerModel, Trainer
    from composer.algorithms import EMA

    class Model(ComposerModel):
        def __init__(self):
            super().__init__()
            self.net = net()
            self.net[0].requires_grad_(False)

        def forward(self, batch):
            return self.net(batch)

        def loss(self, outputs, batch):
            return (outputs - 1).square().mean()

    model, ema = Model(), EMA(half_life="3ba")
    trainer = Trainer(
        model=model,
        train_dataloader=torch.utils.data.DataLoader(torch.randn(40, 3), 4),
        optimizers=torch.optim.SGD(model.parameters(), 0.1),
        algorithms=[ema],
        max_duration="1ep",
        save_folder=".",
        save_filename="active.pt",
        device="cpu",
        progress_bar=False,
    )
    trainer.fit()
    assert ema.ema_weights_active
    average = copied(model)
    ema._ensure_training_weights_active(trainer.state)
    trainer.save_checkpoint("inactive.pt")
    return average, model


def ultralytics():
    os.environ.update(YOLO_OFFLINE="1", YOLO_CONFIG_DIR=os.getcwd())
    version = importlib.metadata.version
    with mock.patch("importlib.metadata.version", lambda name: "0.28.0" if name == "torchvision" else version(name)):
        from ultralytics.engine.trainer import BaseTrainer
        from ultralytics.utils.torch_utils import ModelEMA, strip_optimizer

    model = net()
    ema = ModelEMA(model, tau=3)
    for _ in range(10):
        shift(model)
        ema.update(model)
    trainer = types.SimpleNamespace(
        model=model,
        ema=ema,
        optimizer=torch.optim.SGD(model.parameters()),
        scaler=torch.amp.GradScaler(enabled=False),
        stopper=types.SimpleNamespace(best_fitness=1, best_epoch=1),
        args=types.SimpleNamespace(),
        metrics={},
        read_results_csv=dict,
        **{"epoch": 1, "fitness": 1, "best_fitness": 1, "save_period": 0},
        **{"wdir": Path(), "last": Path("last.pt"), "best": Path("best.pt")},
    )
    BaseTrainer.save_model(trainer)
    strip_optimizer("best.pt")
    return copied(copy.deepcopy(ema.ema).half()), model


def stable_diffusion():
    from ldm.modules.ema import LitEma

    whole = nn.ModuleDict({"model": nn.ModuleDict({"diffusion_model": net()}), "first_stage_model": net()})
    whole["model_ema"] = LitEma(whole.model)
    for _ in range(10):
        shift(whole.model)
        whole.model_ema(whole.model)
    torch.save({"state_dict": whole.state_dict(), "global_step": 5}, "last.ckpt")
    ema = whole.pop("model_ema")
    raw = copy.deepcopy(whole)
    ema.copy_to(whole.model)
    return copied(whole), raw


if __name__ == "__main__":
    average, raw = globals()[sys.argv[1]]()
    assert not all(torch.equal(value, raw.state_dict()[key].to(value)) for key, value in average.items())
    torch.save(average, "expected.pt")
