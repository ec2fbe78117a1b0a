"""The stand-ins on two gloo processes, each of which imports this file and runs one of its checks."""

import copy
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from emapytree.compat import EMA, EMAModel

from helpers import Reference, close, copied, python, same


def layers():
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2))


def whole(tensors):
    return {key: value.full_tensor() for key, value in tensors.items()}


def fsdp2():
    mesh = init_device_mesh("cpu", (2,))
    model, second = (fully_shard(layers(), mesh=mesh) for _ in range(2))
    ema = EMA(model, second, beta=0.5, min_value=0.5, update_after_step=0, update_every=1)
    by_position = EMAModel(model.parameters(), decay=0.5, min_decay=0.5)
    optimizer, reference, plain, x = torch.optim.SGD(model.parameters(), 0.1), Reference(), layers(), torch.ones(3, 4)
    for _ in range(4):
        model(torch.randn(3, 4)).square().mean().backward()
        optimizer.step(), ema.update(), by_position.step(model.parameters())
        reference.update(raw := whole(copied(model)))
        plain.load_state_dict(reference.values)
        torch.testing.assert_close(ema.forward_eval(x), plain(x))
    close(whole(dict(zip(raw, by_position.shadow_params))), reference.values)
    by_position.store(model.parameters()), by_position.copy_to(model.parameters())
    close(whole(copied(model)), reference.values)
    by_position.restore(model.parameters())
    same(whole(copied(model)), raw)


def zero3():
    import deepspeed

    deepspeed.init_distributed("gloo")
    model, reference = layers(), Reference()
    plain, options = copy.deepcopy(model), {"decay": 0.5, "min_decay": 0.5}
    early = EMAModel(model.parameters(), **options)
    early.step(model.parameters()), reference.update(model)
    zero = {"stage": 3, "stage3_param_persistence_threshold": 10}  # Biases stay whole between steps.
    zero |= dict.fromkeys(["reduce_bucket_size", "allgather_bucket_size", "stage3_prefetch_bucket_size"], 1000)
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.AdamW(model.parameters(), 0.1),
        config={"train_micro_batch_size_per_gpu": 3, "zero_optimization": zero},
    )
    late = EMAModel(model.parameters(), **options)
    late.step(model.parameters())
    for _ in range(4):
        engine.backward(engine(torch.randn(3, 4)).square().mean())
        engine.step(), early.step(model.parameters()), late.step(model.parameters())
        with deepspeed.zero.GatheredParameters(list(model.parameters())):
            reference.update(raw := copied(model))
    for ema in (early, late):
        ema.copy_to(plain.parameters())
        close(plain, reference.values)
    with pytest.raises(RuntimeError, match="GatheredParameters"):
        late.store(model.parameters())
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        late.store(model.parameters()), late.copy_to(model.parameters())
        close(model, reference.values)
        late.restore(model.parameters())
        same(model, raw)


def run_as_rank(folder, check):
    torch.distributed.init_process_group("gloo", f"file://{folder}/group", rank=int(os.environ["RANK"]), world_size=2)
    torch.manual_seed(0)
    globals()[check]()
    torch.distributed.barrier()
    print("passed", flush=True)
    os._exit(0)


@pytest.mark.parametrize("check", ["fsdp2", "zero3"])
def test_sharded_weights_give_the_average_of_the_whole_ones(check, tmp_path):
    code = "import sys, test_compat_sharded; test_compat_sharded.run_as_rank(*sys.argv[1:])"
    shared = {"DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1"}
    shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "WORLD_SIZE": "2"}
    with ThreadPoolExecutor(2) as pool:
        runs = [
            pool.submit(python, code, tmp_path, check, timeout=480, RANK=rank, LOCAL_RANK=rank, **shared)
            for rank in "01"
        ]
    assert not (errors := [str(run.exception()) for run in runs if run.exception()]), "\n".join(errors)
    assert all(run.result().endswith("passed") for run in runs)
