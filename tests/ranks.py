"""What each gloo process of test_distributed.py runs. Every check compares with an unsharded model."""

import datetime
import os
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from emapytree import EMAPytree, PostHocEMA, posthoc
from emapytree.schedules import Constant

from helpers import close, copied, net, same, started

X = torch.linspace(-1, 1, 12).reshape(4, 3)


def mlp():
    torch.manual_seed(0)
    # Rows of 7 and 1 give uneven and empty shards.
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 7), nn.Tanh(), nn.Linear(7, 1))


def sharded(layout="fsdp"):
    model, ranks = mlp(), dist.get_world_size()
    if layout == "tp":
        mesh = init_device_mesh("cpu", (ranks,))
        return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    shape, names = ((2, ranks // 2), ("replicate", "shard")) if layout == "hsdp" else ((ranks,), None)
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
    fully_shard(model[2], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def train(ema, steps=4, model=None):
    model = model or ema.pytree
    optimizer = torch.optim.SGD(model.parameters(), 0.1, foreach=False)
    for _ in range(steps):
        optimizer.zero_grad()
        (model(X) - 1).square().mean().backward()
        optimizer.step()
        with torch.no_grad():
            model(X)  # Leaves FSDP2's root gathered.
        ema.update()
    return ema


def check_layout(layout, **options):
    ema, single = (train(EMAPytree(model, schedule=Constant(0.7), **options)) for model in (sharded(layout), mlp()))
    close(ema.weights(gather=True), single.weights())
    assert "kernel=numba)" in repr(ema)
    with torch.no_grad():
        raw = ema.pytree(X)
        with ema.swapped() as model:
            torch.testing.assert_close(model(X), single(X))
        assert torch.equal(model(X), raw)
    with CommDebugMode() as traffic:
        ema.update()
    assert traffic.get_total_counts() == 0
    single.update()
    close(train(ema).weights(gather=True), train(single).weights())
    return ema, single


def fsdp(folder):
    ema, _ = check_layout("fsdp")
    assert ema.state_dict()["average/4/weight"].to_local().numel() == (7 if dist.get_rank() == 0 else 0)
    with pytest.raises(RuntimeError, match=r"FSDP2.*swapped"):
        ema(X)


def offload_and_overlap(folder):
    check_layout("fsdp", device="cpu", overlap=True)


def hsdp(folder):
    check_layout("hsdp")


def tensor_parallel(folder):
    ema, single = check_layout("tp")
    torch.testing.assert_close(ema(X), single(X))


def sharded_teacher(folder):
    ema, single = (started(build(), ema_pytree=build()) for build in (sharded, mlp))
    for _ in range(2):
        with torch.no_grad():
            torch.testing.assert_close(ema(X), single(X))
        train(ema, 1)
        train(single, 1)


def holder(model):
    parent = nn.ModuleDict({"net": model})
    parent.ema = EMAPytree(model, schedule=Constant(0.7))
    return parent


def save(folder):
    parent = holder(sharded())
    train(parent.ema)
    dcp.save(get_model_state_dict(parent), checkpoint_id=folder / "state")


def load(folder, build=sharded):
    parent, single = holder(build()), train(holder(mlp()).ema)
    state = get_model_state_dict(parent)
    dcp.load(state, checkpoint_id=folder / "state")
    set_model_state_dict(parent, state)
    assert parent.ema.step == 4
    close(train(parent.ema).weights(gather=True), train(single).weights())


def full_state_into_shards(folder):
    ema, single = holder(sharded()).ema, train(holder(mlp()).ema)
    ema.load_state_dict(single.state_dict())
    same(ema.weights(gather=True), single.weights())
    with pytest.raises(ValueError, match="sharded differently"):
        single.load_state_dict(ema.state_dict())
    with pytest.raises(ValueError, match="after sharding"):
        single.update(ema.pytree)


def nonfinite(folder):
    layouts = [sharded("hsdp"), nn.parallel.DistributedDataParallel(mlp())]
    for model in layouts:
        ema = started(model, on_nonfinite="raise")
        if dist.get_rank() == 1:
            weight = next(model.parameters()).detach()
            getattr(weight, "_local_tensor", weight).fill_(torch.nan)
        with pytest.raises(FloatingPointError):
            ema.update()
        assert ema.step == 1


class Parent(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = net(256)
        self.ema = EMAPytree(self.net, schedule=Constant(0.9), dtype=torch.bfloat16)

    def forward(self, x):
        return self.net(x + dist.get_rank())


def ddp(folder):
    torch.manual_seed(dist.get_rank())  # DDP makes the weights agree only after the average was built.
    parent = Parent()
    model = nn.parallel.DistributedDataParallel(parent)
    with mock.patch.object(dist, "_broadcast_coalesced", wraps=dist._broadcast_coalesced) as broadcast:
        train(parent.ema, model=model)
    sent = [sum(tensor.numel() for tensor in call.args[1]) for call in broadcast.call_args_list]
    assert max(sent) == sum(buffer.numel() for buffer in parent.net.buffers())
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, {k: v for k, v in copied(parent.ema).items() if "running" not in k})
    same(everyone[0], everyone[-1])
    wrapped = started(nn.parallel.DistributedDataParallel(mlp()))
    same(wrapped.ema_pytree, mlp())


def fsdp1(folder):
    for use_orig_params in (False, True):
        model = FullyShardedDataParallel(mlp(), device_id=torch.device("cpu"), use_orig_params=use_orig_params)
        with pytest.raises(TypeError, match=r"FSDP1.*fully_shard"):
            EMAPytree(model)


def snapshots(folder):
    rank = dist.get_rank()
    single = train(PostHocEMA(mlp(), folder / f"single{rank}", snapshot_every=2, write=True), 8)
    if rank:
        with pytest.warns(UserWarning, match="write=True"):
            train(PostHocEMA(mlp(), folder / "nobody", snapshot_every=1))
    for name, model in (("fsdp", sharded()), ("ddp", nn.parallel.DistributedDataParallel(mlp()))):
        with mock.patch("os.replace", wraps=os.replace) as writes:
            tracker = train(PostHocEMA(model, folder / name, snapshot_every=2), 8)
        assert writes.call_count == (0 if rank else 4)
        dist.barrier()
        close(tracker.synthesize(0.1), single.synthesize(0.1))
        same(posthoc.synthesize(folder / name, 0.1), tracker.synthesize(0.1))
        tracker.load_state_dict(tracker.state_dict())


if __name__ == "__main__":
    rank, ranks, folder = int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3])
    warnings.filterwarnings("error", "emapytree")
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / f"store{ranks}"), ranks)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=datetime.timedelta(seconds=90))
    for check in sys.argv[4:]:
        globals()[check](folder)
        print(check, flush=True)
    dist.barrier()
    dist.destroy_process_group()
