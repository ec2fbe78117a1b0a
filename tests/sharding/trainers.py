"""The callbacks under sharding engines, as run by each rank.

Where a framework insists on a GPU, only that refusal and the device are changed.
"""

import contextlib
import copy
import functools
import os
from unittest import mock

import torch
import torch.distributed as dist
from accelerate import DistributedType
from safetensors.torch import load_file
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.utils.data import DataLoader

from emapytree import EMAPytree, checkpoints

from helpers import Reference, close, same
from ranks import X, full, mlp

# FSDP1 takes a move to the CPU for a copy. On CPU ranks it thus frees a gathered parameter that it still needs, and
# saves all the moments of an optimizer as one. So it runs without that move, and with RMSprop, which has one moment.
without_offload = mock.patch(
    "torch.distributed.fsdp._flat_param.FlatParamHandle.to_cpu", lambda _: contextlib.nullcontext()
)


def check_lightning(folder, strategy, gather=full, save_average=None, optimizer=torch.optim.Adam):
    """Returns the average and the raw weights."""
    import lightning.pytorch as pl

    from emapytree.lightning import EMACallback

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.seen, self.reference = mlp(), [], Reference()

        def configure_model(self):
            if mesh := getattr(self, "device_mesh", None):
                for part in (self.net[2], self.net):
                    fully_shard(part, mesh=mesh["data_parallel"])

        def training_step(self, batch, index):
            return (self.net(batch + self.global_rank) - 1).square().mean()

        def on_train_batch_end(self, *_):
            self.weights = gather(self.trainer.model)
            self.reference.update(self.weights)

        def validation_step(self, batch, index):
            self.seen.append(self.net(batch).clone())
            self.log("output", self.seen[-1].sum())

        def configure_optimizers(self):
            return optimizer(self.trainer.model.parameters(), 0.05)

    class Saver(pl.Callback):
        def on_validation_batch_end(self, trainer, *_):
            if trainer.global_step == 6:
                trainer.save_checkpoint(folder / "validating.ckpt")

    def fit(*callbacks, resume=None):
        module, data = Module(), DataLoader(X, 4)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = pl.Trainer(
            strategy=strategy(),
            accelerator="cpu",
            devices=dist.get_world_size(),
            max_epochs=7 if resume in ("after.ckpt", "step=6.ckpt") else 6,
            callbacks=list(callbacks),
            use_distributed_sampler=False,
            enable_checkpointing=len(callbacks) > 1,
            **quiet,
        )
        trainer.fit(module, data, data, ckpt_path=resume and folder / resume)
        return module, trainer

    callback = functools.partial(EMACallback, schedule=0.5, save_average=save_average, compare=True)
    saver = pl.callbacks.ModelCheckpoint(folder, "{step}", every_n_epochs=3, save_top_k=-1)
    (module, trainer), (bare, _) = fit(whole := callback(), saver, Saver()), fit()
    same(module.weights, bare.weights)
    assert whole.ema.step == 6
    average = whole.ema.weights(gather=True)
    close(average, module.reference.values)
    same(gather(trainer.model), module.weights if save_average is False else average)
    trainer.save_checkpoint(folder / "after.ckpt")
    with whole.paused():
        same(gather(trainer.model), module.weights)
    plain = nn.ModuleDict({"net": mlp()})
    plain.load_state_dict(average)
    torch.testing.assert_close(module.seen[-1], plain.net(X))
    torch.testing.assert_close(trainer.callback_metrics["raw/output"], bare.seen[-1].sum())

    again, _ = fit(resumed := callback(), resume="step=3.ckpt")
    assert again.reference.count == 3
    same(again.weights, module.weights)
    same(resumed.ema.weights(gather=True), average)
    same(fit(callback(), resume="after.ckpt")[0].weights, fit(callback(), resume="step=6.ckpt")[0].weights)
    return average, module.weights


def check_lightning_files(folder, strategy, is_one_file, save_average, **options):
    from emapytree.lightning import averaged_weights

    average, raw = check_lightning(folder, strategy, save_average=save_average, **options)
    for file in ("step=6.ckpt", "validating.ckpt", "after.ckpt") if is_one_file else ():
        same(torch.load(folder / file)["state_dict"], raw if save_average is False else average)
        same(averaged_weights(folder / file), average)
    same(checkpoints.extract(folder / "step=6.ckpt"), average)
    same(checkpoints.extract(folder / "after.ckpt", raw=True), raw)


def lightning_fsdp2(folder):
    from lightning.pytorch.strategies import ModelParallelStrategy

    for one_file in (True, False):
        sizes = {"data_parallel_size": dist.get_world_size(), "tensor_parallel_size": 1}
        strategy = functools.partial(ModelParallelStrategy, **sizes, save_distributed_checkpoint=not one_file)
        for save_average in (False, None):
            check_lightning_files(folder / f"fsdp2-{one_file}-{save_average}", strategy, one_file, save_average)


@without_offload
def lightning_fsdp1(folder):
    from lightning.pytorch.strategies import FSDPStrategy

    class OnCpu(FSDPStrategy):
        def _setup_model(self, model):
            return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **self.kwargs)

    for kind, save_average in (("full", False), ("full", None), ("sharded", None)):
        strategy = functools.partial(
            OnCpu, state_dict_type=kind, auto_wrap_policy={nn.Linear} if save_average is None else None
        )
        check_lightning_files(
            folder / f"fsdp1-{kind}-{save_average}",
            strategy,
            kind == "full",
            save_average,
            optimizer=torch.optim.RMSprop,
        )


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, x, labels):
        return {"loss": (self.net(x.to(self.net[0].weight.dtype)) - labels).square().mean()}


@contextlib.contextmanager
def as_if_on_gpus():
    """Accelerate turns FSDP and DeepSpeed on only for several accelerators."""
    backend = mock.patch("accelerate.PartialState._prepare_backend", lambda *_: ("gloo", DistributedType.MULTI_GPU))
    with backend, mock.patch.dict(os.environ, ACCELERATE_TORCH_DEVICE="cpu"):
        yield


def check_trainer(folder, gather=full, ships=True, optim="adamw_torch", save_average=None, **options):
    from accelerate.state import AcceleratorState, GradientState
    from transformers import Trainer, TrainerCallback, TrainingArguments

    from emapytree.huggingface import EMACallback

    class Recorder(TrainerCallback, Reference):
        def on_step_end(self, args, state, control, model, **kwargs):
            self.weights = gather(model)
            self.update(self.weights)

    def train(name, *callbacks, resume=None):
        AcceleratorState._reset_state(True)
        GradientState._reset_state()
        data = [{"x": row + shift, "labels": torch.ones(1)} for shift in (0, 1) for row in X]
        sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "per_device_eval_batch_size": 4}
        arguments = TrainingArguments(
            str(folder / name),
            max_steps=4,
            save_steps=2,
            eval_strategy="steps",
            eval_steps=2,
            learning_rate=0.05,
            weight_decay=0.1,  # Makes two parameter groups.
            optim=optim,
            greater_is_better=True,  # The average lags in so short a run, and is to win all the same.
            report_to=[],
            disable_tqdm=True,
            ddp_backend="gloo",
            **sizes,
            **copy.deepcopy(options),
        )
        recorder = Recorder()
        trainer = Trainer(Regression(), arguments, None, data, data, callbacks=[*callbacks, recorder])
        trainer.train(resume and str(resume))
        return trainer, recorder

    callback = functools.partial(EMACallback, schedule=0.5, save_average=save_average, compare=True)
    trainer, recorder = train("whole", whole := callback())
    assert whole.ema.step == 4
    close(whole.ema.weights(torch.float32, gather=True), recorder.values)
    average = whole.ema.weights(gather=True)
    plain = Regression().to(average["net.0.bias"].dtype)
    plain.load_state_dict(average)
    expected = plain(torch.cat([X, X + 1]), torch.ones(1))["loss"].item()
    assert abs(trainer.evaluate()["eval_loss"] - expected) < 1e-5 * expected
    trainer.save_model(folder / "shipped")
    dist.barrier()
    if ships:
        same(load_file(folder / "shipped" / "model.safetensors"), average)
        same(load_file(folder / "whole" / "checkpoint-4" / "model.safetensors"), average)
    same(gather(trainer.model), average)
    same(checkpoints.extract(folder / "whole" / "checkpoint-4", plain, raw=True), recorder.weights)
    single = EMAPytree(plain, schedule=0.5)
    single.load(folder / "whole" / "checkpoint-4" / "ema.safetensors")
    same(single.weights(), average)
    same(checkpoints.extract(folder / "whole" / "checkpoint-4", plain), average)

    raw_loss = trainer.evaluate()["eval_raw_loss"]
    bare, bare_recorder = train("bare")
    same(bare_recorder.weights, recorder.weights)
    assert raw_loss == bare.evaluate()["eval_loss"]
    _, again = train("resumed", resumed := callback(), resume=folder / "whole" / "checkpoint-2")
    assert again.count == 2
    same(again.weights, recorder.weights)
    same(resumed.ema.weights(gather=True), average)


def check_adapter(folder, gather=full, **options):
    """A LoRA run ships an ordinary adapter."""
    from accelerate.state import AcceleratorState
    from peft import LoraConfig, PeftModel, get_peft_model
    from transformers import Trainer, TrainerCallback, TrainingArguments

    from emapytree.huggingface import EMACallback

    class Recorder(TrainerCallback, Reference):
        def on_step_end(self, args, state, control, model, **kwargs):
            self.update(gather(model))

    AcceleratorState._reset_state(True)
    sizes = {"max_steps": 4, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    quiet = {"report_to": [], "disable_tqdm": True, "save_strategy": "no", "remove_unused_columns": False}
    arguments = TrainingArguments(str(folder), learning_rate=0.05, optim="adamw_torch", **sizes, **quiet, **options)
    model = get_peft_model(Regression(), LoraConfig(r=3, target_modules=["0", "2"]))
    callbacks = [EMACallback(schedule=0.5), recorder := Recorder()]
    trainer = Trainer(model, arguments, None, [{"x": row, "labels": torch.ones(1)} for row in X], callbacks=callbacks)
    trainer.train()
    trainer.save_model()
    dist.barrier()
    close(PeftModel.from_pretrained(Regression(), folder), recorder.values)


def comparing_under_ddp(folder):
    import test_callbacks_choosing as choosing

    options = {"sets": 2, "data": torch.cat([choosing.X, -choosing.X])}
    choosing.check_comparing(choosing.LightningRun, folder / "lightning", **options, strategy="ddp", devices=2)
    choosing.check_comparing(choosing.TrainerRun, folder / "trainer", **options, ddp_backend="gloo")


def trainer_ddp(folder):
    check_trainer(folder / "ddp", use_cpu=True)


@without_offload
@as_if_on_gpus()
def trainer_fsdp(folder):
    for version, kind in ((2, "FULL"), (2, "SHARDED"), (1, "FULL"), (1, "SHARDED")):
        config = {"version": version, "state_dict_type": f"{kind}_STATE_DICT", "auto_wrap_policy": "NO_WRAP"}
        config |= {"cpu_ram_efficient_loading": False, "sync_module_states": False}
        # Accelerate restores no optimizer state from FSDP1's shards, with an average or without.
        optim = "adamw_torch" if version == 2 else "rmsprop" if kind == "FULL" else "sgd"
        check_trainer(folder / f"{version}{kind}", ships=kind == "FULL", optim=optim, fsdp=True, fsdp_config=config)
        if kind == "FULL":
            check_adapter(folder / f"adapter{version}", fsdp=True, fsdp_config=config)
