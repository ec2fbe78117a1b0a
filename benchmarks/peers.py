"""Each library's update, set up to give a right average at a constant decay."""

import copy
import functools
import importlib.util
import os
import warnings
from pathlib import Path
from unittest import mock

import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from emapytree import EMAPytree, schedules

DECAY = 0.999
# Nothing is trained between the updates that are timed.
warnings.filterwarnings("ignore", "emapytree: the (live tree has not changed|average lags)")


@functools.cache
def timm_ema():
    """timm's class, loaded by path: `import timm` needs torchvision, which the CPU build of torch lacks."""
    path = Path(importlib.util.find_spec("timm").origin).parent / "utils" / "model_ema.py"
    spec = importlib.util.spec_from_file_location("timm_model_ema", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.ModelEmaV3


def ours(model, store=torch.float32, kernel="auto", **options):
    """An average that has already planned, and so keeps the kernel chosen here."""
    with mock.patch.dict(os.environ, EMAPYTREE_KERNEL=kernel):
        ema = EMAPytree(model, schedule=schedules.Constant(DECAY), dtype=store, **options)
        ema.update()
        ema.update()
    return ema


def _ema_pytorch(model, store, foreach):
    from ema_pytorch import EMA

    ema = EMA(
        model,
        copy.deepcopy(model).to(store),
        beta=DECAY,
        min_value=DECAY,
        update_after_step=0,
        update_every=1,
        use_foreach=foreach,
        coerce_dtype=next(model.parameters()).dtype != store,
    )
    ema.update()
    return ema.update, ema.ema_model.parameters


def _timm(model, store):
    ema = timm_ema()(model, decay=DECAY, dtype=store)
    return lambda: ema.update(model), ema.module.parameters


def _diffusers(model, store, foreach):
    from diffusers.training_utils import EMAModel

    parameters = list(model.parameters())
    ema = EMAModel(parameters, decay=DECAY, min_decay=DECAY, foreach=foreach)
    ema.to(dtype=store)
    ema.step(parameters)
    return lambda: ema.step(parameters), lambda: ema.shadow_params


def _torch_ema(model, store):
    from torch_ema import ExponentialMovingAverage

    ema = ExponentialMovingAverage(model.parameters(), DECAY, use_num_updates=False)
    ema.to(dtype=store)
    return ema.update, lambda: ema.shadow_params


def _averaged_model(model, store):
    if next(model.parameters()).dtype == store:
        ema = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(DECAY))
    else:  # Its own foreach function rejects mixed dtypes.
        ema = AveragedModel(model, avg_fn=lambda old, new, _: old.lerp_(new.to(store), 1 - DECAY)).to(store)
    ema.update_parameters(model)
    return lambda: ema.update_parameters(model), ema.module.parameters


def _hand_written(model, store):
    """torch's foreach lerp on two cached lists, with no check, no schedule and no buffers."""
    live = [parameter.detach() for parameter in model.parameters()]
    averages = [tensor.to(store, copy=True) for tensor in live]
    if live[0].dtype == store:
        return lambda: torch._foreach_lerp_(averages, live, 1 - DECAY), lambda: averages
    return lambda: torch._foreach_lerp_(averages, [tensor.to(store) for tensor in live], 1 - DECAY), lambda: averages


def _tensordict(model, store):
    from tensordict import TensorDict

    parameters = TensorDict(dict(model.named_parameters())).unflatten_keys()
    live = parameters.data.lock_()  # Locked, it keeps its lists of leaves.
    averages = live.clone().to(store).lock_()
    same = next(model.parameters()).dtype == store
    return lambda: averages.lerp_(live if same else live.to(store), 1 - DECAY), lambda: averages.values(True, True)


BY_HAND = {"hand-written loop": _hand_written, "tensordict": _tensordict}
PEERS = {
    "timm": _timm,
    "ema-pytorch": functools.partial(_ema_pytorch, foreach=False),
    "ema-pytorch, foreach": functools.partial(_ema_pytorch, foreach=True),
    "diffusers": functools.partial(_diffusers, foreach=False),
    "diffusers, foreach": functools.partial(_diffusers, foreach=True),
    "torch-ema": _torch_ema,
    "AveragedModel": _averaged_model,
}


def updates(model, store, names=PEERS):
    """These contestants' updates. Only timm rounds stochastically, so only it is right with a bfloat16 average."""
    names = ["timm"] if store == torch.bfloat16 else names
    for name in names:
        _verify(name, next(model.parameters()).dtype, store)
    return {name: (PEERS | BY_HAND)[name](model, store)[0] for name in names}


def _verify(name, live, store):
    model = torch.nn.Linear(256, 256, bias=False).to(live)
    torch.nn.init.ones_(model.weight)
    update, averages = (PEERS | BY_HAND)[name](model, store)
    torch.nn.init.constant_(model.weight, 2)
    for _ in range(100):
        update()
    found = next(iter(averages())).double().mean().item()
    if abs(found - (2 - DECAY**100)) > 1e-3:
        raise RuntimeError(f"{name} gives {found}, not {2 - DECAY**100}, so its time would mean nothing.")
