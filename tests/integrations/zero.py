"""What each process of test_deepspeed.py runs."""

import functools
from unittest import mock

import deepspeed
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from emapytree import EMAPytree

import trainers
from helpers import Reference, close, copied, same
from ranks import Awkward, X, check_engine, check_flat_shards
from stages import check_own_weights


def config(stage, dtype=torch.float32, **zero):
    if stage == 3:  # Biases stay gathered between steps, and weights do not.
        zero = {"stage3_param_persistence_threshold": 10, "stage3_gather_16bit_weights_on_model_save": True, **zero}
        zero["stage3_prefetch_bucket_size"] = 1000
    return {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": 2,
        "zero_force_ds_cpu_optimizer": False,
        "bf16": {"enabled": dtype == torch.bfloat16},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000, **zero},
    }


def gathered(model):
    model = getattr(model, "module", model)
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return copied(model)


class ZeroRun:
    def __init__(self, stage, dtype=torch.float32, attach_to="engine", early=None, born_sharded=False, **zero):
        deepspeed.init_distributed("gloo")
        with deepspeed.zero.Init(config_dict_or_path=config(stage, dtype, **zero), dtype=dtype, enabled=born_sharded):
            net = Awkward()
        trained = [parameter for parameter in net.parameters() if parameter.requires_grad]
        client = torch.optim.AdamW([{"params": trained[:2]}, {"params": trained[2:]}], 0.05)
        if early:
            early(net, client)
        self.model, wrapper, *_ = deepspeed.initialize(model=net, optimizer=client, config=config(stage, dtype, **zero))
        self.optimizer = {"engine": self.model, "wrapper": wrapper, "client": client}[attach_to]
        self.dtype = self.compute_dtype = dtype

    def step(self, factor=1.0):
        for _ in range(2):
            self.model.backward((self.model(X.to(self.dtype) + dist.get_rank()) - 1).square().mean() * factor)
            self.model.step()

    def gathered(self):
        return gathered(self.model)


def stages(folder):
    for stage in (0, 1, 2, 3):
        check_engine(functools.partial(ZeroRun, stage, attach_to="client"), folder)
        check_engine(functools.partial(ZeroRun, stage, torch.bfloat16, "wrapper"), folder, trainable_only=True)
    check_flat_shards(*check_engine(functools.partial(ZeroRun, 3), folder), "ZeRO-3")
    run, ema = check_engine(functools.partial(ZeroRun, 2), folder)
    with torch.no_grad(), ema.swapped():
        swapped = run.model(X)
    torch.testing.assert_close(ema(X), swapped)
    torch.testing.assert_close(ema.export()(X), swapped)
    inner = run.model.module.eval()  # Its hooks hold an engine that is outside the tree.
    torch.testing.assert_close(EMAPytree(inner)(X), inner(X))


def offloaded(folder):
    host = {"device": "cpu", "pin_memory": False}
    check_engine(functools.partial(ZeroRun, 2, torch.bfloat16, offload_optimizer=host), folder)
    check_engine(functools.partial(ZeroRun, 3, born_sharded=True, offload_optimizer=host, offload_param=host), folder)


def skipped_steps(folder):
    for stage in (2, 3):
        run, reference = ZeroRun(stage), Reference()
        ema = EMAPytree(run.model.module, schedule=0.5)
        with ema.attach(run.model):
            for factor in (1.0, torch.inf, 1.0):
                run.step(factor)
                if factor == 1:
                    reference.update(run.gathered())
        run.step()
        assert (ema.step, run.model.skipped_steps) == (2, 1)
        close(ema.weights(gather=True), reference.values)


def training_goes_on_from_a_copied_average(folder):
    for stage in (2, 3):
        run = ZeroRun(stage)
        ema = EMAPytree(run.model, schedule=0.9)
        with ema.attach(run.model):
            for _ in range(3):
                run.step()
        ema.copy_to()
        run.model.optimizer.refresh_fp32_params()
        for group in run.model.optimizer.param_groups:
            group["lr"] = 0.0
        run.step()
        same(run.gathered(), ema.weights(gather=True))


def refusals(folder):
    run = ZeroRun(2, early=lambda net, client: EMAPytree(net).attach(client))
    with pytest.raises(RuntimeError, match=r"attach\(engine\) after"):
        run.step()
    model = ZeroRun(3).model
    with mock.patch.object(deepspeed, "__version__", "1.3.0"), pytest.raises(TypeError, match=r"version 1\.3\.0"):
        EMAPytree(model)
    with pytest.raises(TypeError, match="zero_hpz_partition_size"):
        EMAPytree(ZeroRun(3, zero_hpz_partition_size=2).model)


class Mixture(nn.Module):
    """Two experts, of which each rank has one under the same path. Routing draws no random numbers."""

    def __init__(self, ep_size=2):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = nn.Linear(3, 4), nn.Linear(4, 1)
        options = {"use_rts": False, "drop_tokens": False, "min_capacity": 1}
        self.experts = deepspeed.moe.layer.MoE(4, nn.Linear(4, 4), num_experts=2, ep_size=ep_size, **options)

    def forward(self, x):
        return self.last(self.experts(self.first(x).tanh())[0])


class MixtureRun(ZeroRun):
    def __init__(self, ep_size=2):
        deepspeed.init_distributed("gloo")
        net, self.dtype = Mixture(ep_size), torch.float32
        client = torch.optim.SGD(net.parameters(), 0.1)
        self.model, *_ = deepspeed.initialize(model=net, optimizer=client, config=config(0))


def experts(folder):
    run = MixtureRun()
    check_own_weights(run.model.module, run.step, folder, "experts")
    # With every expert on every rank, the first rank's file serves all.
    run = MixtureRun(ep_size=1)
    ema, resumed = (EMAPytree(run.model, schedule=0.5) for _ in range(2))
    run.step()
    ema.update()
    ema.save(folder / "whole.safetensors", write=dist.get_rank() == 0)
    dist.barrier()
    resumed.load(folder / "whole.safetensors")
    same(resumed, ema)


def strategy(stage=2):
    from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy

    class OnCpu(DeepSpeedStrategy):
        setup_environment = DDPStrategy.setup_environment

        def setup_distributed(self):
            self.set_world_ranks()
            deepspeed.init_distributed("gloo")

        def _setup_model_and_optimizer(self, model, optimizer, lr_scheduler=None):
            return deepspeed.initialize(model=model, optimizer=optimizer, config=self.config)[:2]

    settings = config(stage)
    del settings["gradient_accumulation_steps"]
    return OnCpu(config=settings, process_group_backend="gloo")


def lightning(folder):
    for stage in (1, 2, 3):
        trainers.check_lightning(folder / f"lightning{stage}", functools.partial(strategy, stage), gathered)
    with pytest.raises(ValueError, match="DeepSpeedStrategy"):
        trainers.check_lightning(folder / "refused", strategy, gathered, save_average=True)


def lightning_with_experts(folder):
    import lightning.pytorch as pl

    from emapytree.lightning import EMACallback

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.reference = Mixture(), Reference()

        def training_step(self, batch, index):
            return (self.net(batch + self.global_rank) - 1).square().mean()

        def on_train_batch_end(self, *_):
            self.reference.update(self)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def fit(name, resume=None):
        module, callback = Module(), EMACallback(schedule=0.5)
        saver = pl.callbacks.ModelCheckpoint(folder / name, "{step}", every_n_epochs=2, save_top_k=-1)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        ranks = {"strategy": strategy(0), "accelerator": "cpu", "devices": 2, "use_distributed_sampler": False}
        trainer = pl.Trainer(max_epochs=4, callbacks=[callback, saver], **ranks, **quiet)
        trainer.fit(module, DataLoader(X, 4), ckpt_path=resume)
        return callback.ema, module.reference

    whole, reference = fit("lightning")
    close(whole.weights(), reference.values)
    resumed, reference = fit("lightning again", folder / "lightning" / "step=2.ckpt")
    assert reference.count == 2
    same(resumed, whole)


@trainers.as_if_on_gpus()
def trainer(folder):
    def settings(stage, **zero):
        return config(stage, **zero) | {"train_micro_batch_size_per_gpu": "auto", "gradient_clipping": "auto"}

    for stage in (1, 2, 3):
        trainers.check_trainer(folder / f"trainer{stage}", gathered, deepspeed=settings(stage))
    ungathered = functools.partial(settings, 3, stage3_gather_16bit_weights_on_model_save=False)
    trainers.check_adapter(folder / "adapter", gathered, deepspeed=ungathered())
    with pytest.raises(ValueError, match="stage3_gather_16bit_weights_on_model_save"):
        trainers.check_trainer(folder / "refused", gathered, save_average=True, deepspeed=ungathered())


@trainers.as_if_on_gpus()
def trainer_with_experts(folder):
    from accelerate.state import AcceleratorState, GradientState
    from transformers import Trainer, TrainerCallback, TrainingArguments

    from emapytree.huggingface import EMACallback

    class Regression(Mixture):
        def forward(self, x, labels):
            return {"loss": (super().forward(x) - labels).square().mean()}

    class Recorder(TrainerCallback, Reference):
        def on_step_end(self, args, state, control, model, **kwargs):
            self.update(model)

    def train(name, resume=None):
        AcceleratorState._reset_state(True)
        GradientState._reset_state()
        data = [{"x": row + shift, "labels": torch.ones(1)} for shift in range(4) for row in X]
        sizes = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
        options = {"report_to": [], "disable_tqdm": True, "ddp_backend": "gloo", "optim": "adamw_torch"}
        settings = config(0) | {"gradient_clipping": "auto"}
        arguments = TrainingArguments(str(folder / name), learning_rate=0.05, deepspeed=settings, **sizes, **options)
        callback, recorder = EMACallback(schedule=0.5), Recorder()
        Trainer(Regression(), arguments, None, data, callbacks=[callback, recorder]).train(resume)
        dist.barrier()
        return callback.ema, recorder

    whole, recorder = train("whole")
    close(whole.weights(), recorder.values)
    checkpoint = folder / "whole" / "checkpoint-2"
    assert {file.name for file in checkpoint.glob("ema*")} == {f"ema.experts-{n}-of-2.safetensors" for n in (0, 1)}
    resumed, recorder = train("resumed", str(checkpoint))
    assert recorder.count == 2
    same(resumed, whole)
