"""What each process of test_deepspeed.py runs."""

import functools
from unittest import mock

import deepspeed
import pytest
import torch
import torch.distributed as dist

from emapytree import EMAPytree

import trainers
from helpers import Reference, close, copied, same
from ranks import Awkward, X, check_engine, check_flat_shards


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


def lightning(folder):
    from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy

    class OnCpu(DeepSpeedStrategy):
        setup_environment = DDPStrategy.setup_environment

        def setup_distributed(self):
            self.set_world_ranks()
            deepspeed.init_distributed("gloo")

        def _setup_model_and_optimizer(self, model, optimizer, lr_scheduler=None):
            return deepspeed.initialize(model=model, optimizer=optimizer, config=self.config)[:2]

    def strategy(stage=2):
        settings = config(stage)
        del settings["gradient_accumulation_steps"]
        return OnCpu(config=settings, process_group_backend="gloo")

    for stage in (1, 2, 3):
        trainers.check_lightning(folder / f"lightning{stage}", functools.partial(strategy, stage), gathered)
    with pytest.raises(ValueError, match="DeepSpeedStrategy"):
        trainers.check_lightning(folder / "refused", strategy, gathered, save_average=True)


@trainers.as_if_on_gpus()
def trainer(folder):
    def settings(stage, **zero):
        return config(stage, **zero) | {"train_micro_batch_size_per_gpu": "auto", "gradient_clipping": "auto"}

    for stage in (1, 2, 3):
        trainers.check_trainer(folder / f"trainer{stage}", gathered, deepspeed=settings(stage))
    ungathered = functools.partial(settings, 3, stage3_gather_16bit_weights_on_model_save=False)
    trainers.check_adapter(folder / "adapter", gathered, deepspeed=ungathered())
    with pytest.raises(ValueError, match="stage3_gather_16bit_weights_on_model_save"):
        trainers.check_trainer(folder / "refused", gathered, deepspeed=ungathered())
