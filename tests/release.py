"""The runs behind tests/fixtures/release-*: how each is started, and how it goes on.

A release writes its fixtures once, and test_released.py makes every later one continue them:

    PYTHONPATH=<checkout of the release> python tests/release.py tests/fixtures/release-<version>
"""

import pickle
import shutil
import sys
import tempfile
import types
from pathlib import Path

import torch
from torch import nn

from emapytree import EMAOptimizer, EMAPytree, PostHocEMA
from emapytree.schedules import Constant, Debiased

import layers

X = torch.linspace(-1, 1, 12).reshape(4, 3)
SKIPPED = shutil.ignore_patterns("training_args.bin", "rng_state.pth")


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 2))


def special():
    """A model with state that is not a weight."""
    from torch.nn.utils import parametrizations, prune

    model = net()
    parametrizations.spectral_norm(model[0])
    prune.l1_unstructured(model[3], "weight", 0.5)
    return model


@torch.no_grad()
def advance(average, steps=3):
    """Steps that depend on nothing but the weights. Returns the state after them."""
    ema = getattr(average, "ema", average)
    tree = ema.pytree
    for _ in range(steps):
        for parameter in tree.parameters() if isinstance(tree, nn.Module) else tree.values():
            parameter.mul_(0.75).add_(0.25)
        average.step() if isinstance(average, EMAOptimizer) else ema.update()
    return {key: value.clone() for key, value in ema.state_dict().items()}


def averages():
    frozen, parent = net().bfloat16(), net()
    frozen[0].requires_grad_(False)
    parent.ema = EMAPytree(parent, schedule=Constant(0.5))
    return {
        "plain": EMAPytree(net(), beta=0.9, update_after_step=2, update_every=2),
        "rounded": EMAPytree(frozen, schedule=Debiased(0.9), dtype=torch.bfloat16, trainable_only=True),
        "supplied": EMAPytree(net(), net().double(), coerce_dtype=True, schedule=Constant(0.5)),
        "overlapped": EMAPytree(net(), schedule=Constant(0.5), overlap=True, rules={"*.running_*": "copy"}),
        "supplied-overlapped": EMAPytree(net(), net(), schedule=Constant(0.5), overlap=True, on_nonfinite="skip"),
        "inside-its-model": parent.ema,
        "optimizer": EMAOptimizer(torch.optim.SGD(net().named_parameters(), 0.1), schedule=Constant(0.5)),
        "posthoc": PostHocEMA(net(), "/", snapshot_every=1000),
    }


def stand_ins():
    """Both stand-ins, each with its model, in float32 and in bfloat16."""
    from emapytree.compat import EMA, EMAModel

    found = {}
    for name, dtype in (("float32", torch.float32), ("bfloat16", torch.bfloat16)):
        first, second = net().to(dtype), net().to(dtype)
        first.register_buffer("cache", torch.ones(2, dtype=dtype), persistent=False)
        options = {"beta": 0.9, "update_after_step": 1, "update_every": 2, "ignore_names": {"1.bias"}}
        found[f"compat-ema-{name}"] = first, EMA(first, **options)
        found[f"compat-emamodel-{name}"] = second, EMAModel(second.parameters(), decay=0.5)
    return found


@torch.no_grad()
def advance_stand_in(model, ema, steps=3):
    for _ in range(steps):
        for parameter in model.parameters():
            parameter.mul_(0.75).add_(0.25)
        ema.update() if isinstance(ema, nn.Module) else ema.step(model.parameters())
    state = ema.state_dict() if isinstance(ema, nn.Module) else dict(enumerate(ema.shadow_params))
    return {str(key): value.clone() for key, value in state.items()}


def partly_frozen():
    """Its view has a frozen layer and a non-persistent buffer."""
    model = net()
    model[0].requires_grad_(False)
    model.register_buffer("cache", torch.ones(2), persistent=False)
    return model


def resumable():
    """The average whose state is in `saved.safetensors` and in `dcp`."""
    return EMAPytree(net(), beta=0.9, update_after_step=2, update_every=2)


def fit_lightning(steps, checkpoint=None, callback=None):
    import lightning.pytorch as pl

    from emapytree.lightning import EMACallback

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net()

        def training_step(self, batch, index):
            return (self.net(batch) - 1).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    callback = callback or EMACallback(schedule=Constant(0.5))
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = pl.Trainer(max_epochs=steps, callbacks=[callback], accelerator="cpu", enable_checkpointing=False, **quiet)
    trainer.fit(Module(), torch.utils.data.DataLoader(X, 4), ckpt_path=checkpoint)
    return trainer, callback


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = net()

    def forward(self, x):
        return {"loss": (self.net(x) - 1).square().mean()}


def fit_trainer(folder, checkpoint=None, callback=None, **others):
    from transformers import Trainer, TrainingArguments

    from emapytree.huggingface import EMACallback

    callback = callback or EMACallback(schedule=Constant(0.5))
    options = {"optim": "sgd", "learning_rate": 0.1, "use_cpu": True, "report_to": [], "disable_tqdm": True}
    arguments = TrainingArguments(str(folder), max_steps=6, save_steps=3, **options, **others)
    Trainer(Regression(), arguments, train_dataset=[{"x": row} for row in X], callbacks=[callback]).train(checkpoint)
    return callback


def write_files(folder, expected):
    import torch.distributed.checkpoint as dcp

    ema = resumable()
    advance(ema, 5)
    ema.save(folder / "saved.safetensors")
    dcp.save(ema.state_dict(), checkpoint_id=folder / "dcp")
    expected["model of the files"] = {key: value.clone() for key, value in ema.pytree.state_dict().items()}
    expected["files"] = advance(ema)


def write_exports(folder, expected):
    """A plain export, and two whose hooks reach the model through a global variable."""
    hooks = {
        "export": None,
        "export-global": layers.add_the_global_bias,
        "export-trainer": layers.add_the_trainers_bias,
    }
    for name, hook in hooks.items():
        model = layers.GLOBAL_MODEL = net()
        layers.GLOBAL_TRAINER = types.SimpleNamespace(model=model, scale=2)
        if hook:
            model.register_forward_hook(hook)
        ema = EMAPytree(model, schedule=Constant(0.5))
        advance(ema)
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(ema.export()))
        with ema.swapped(), torch.no_grad():
            expected[name] = {"output": model.eval()(X)}


def write_shipped_averages(folder, expected):
    """What each trainer writes with `save_average=True`, and each callback as it is after training."""
    from emapytree import huggingface, lightning

    options = {"schedule": Constant(0.5), "save_average": True, "name": "slow"}
    trainer, callback = fit_lightning(3, None, lightning.EMACallback(**options, submodule="net"))
    trainer.save_checkpoint(folder / "save-average.ckpt")
    trainer.save_checkpoint(folder / "save-average-weights-only.ckpt", weights_only=True)
    del callback.log, callback.log_dict  # Lightning put them there, and they lead to its whole Trainer.
    (folder / "lightning-callback-trained.pickle").write_bytes(pickle.dumps(callback))
    expected["lightning-callback-trained"] = advance(callback.ema)
    with tempfile.TemporaryDirectory() as scratch:
        callback = fit_trainer(scratch, None, huggingface.EMACallback(**options))
        shutil.copytree(Path(scratch) / "checkpoint-3", folder / "save-average" / "checkpoint-3", ignore=SKIPPED)
        (folder / "huggingface-callback-trained.pickle").write_bytes(pickle.dumps(callback))
        expected["huggingface-callback-trained"] = advance(callback.ema)
        fit_trainer(scratch, None, huggingface.EMACallback(**options), save_only_model=True)
        for stale in ("optimizer.pt", "scheduler.pt"):
            (Path(scratch) / "checkpoint-6" / stale).unlink()
        shutil.copytree(Path(scratch) / "checkpoint-6", folder / "only-model" / "checkpoint-6", ignore=SKIPPED)


def write(folder):
    from emapytree import huggingface, lightning

    expected = {}
    for name, average in averages().items():
        advance(average, 5)
        int(getattr(average, "ema", average).step)
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(average))
        expected[name] = advance(average)

    ema = EMAPytree(net(), schedule=Constant(0.5), overlap=True)
    advance(ema)
    (folder / "view.pickle").write_bytes(pickle.dumps(ema.ema_pytree))
    expected["view"] = {"output": ema(X)}

    ema = EMAPytree(partly_frozen(), schedule=Constant(0.5), trainable_only=True)
    advance(ema)
    (folder / "frozen-view.pickle").write_bytes(pickle.dumps(ema.ema_pytree))
    expected["frozen-view"] = {"output": ema(X)}

    for name, pair in stand_ins().items():
        advance_stand_in(*pair, 5)
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(pair))
        expected[name] = advance_stand_in(*pair)

    write_files(folder, expected)
    write_shipped_averages(folder, expected)
    write_exports(folder, expected)

    ema = EMAPytree(special(), schedule=Constant(0.5))
    expected["special"] = advance(ema)

    for module in (lightning, huggingface):
        callback = module.EMACallback(schedule=Constant(0.5), update_every=2)
        (folder / f"{module.__name__.partition('.')[2]}-callback.pickle").write_bytes(pickle.dumps(callback))
    fit_lightning(3)[0].save_checkpoint(folder / "lightning.ckpt")
    expected["lightning"] = dict(fit_lightning(6)[1].ema.state_dict())
    with tempfile.TemporaryDirectory() as scratch:
        expected["trainer"] = dict(fit_trainer(scratch).ema.state_dict())
        shutil.copytree(Path(scratch) / "checkpoint-3", folder / "checkpoint-3", ignore=SKIPPED)
    torch.save(expected, folder / "expected.pt")


if __name__ == "__main__":
    import release  # The pickles must name this module, and not `__main__`.

    release.write(Path(sys.argv[1]))
