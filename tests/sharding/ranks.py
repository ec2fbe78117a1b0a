"""What each gloo process of test_distributed.py runs. Every check compares with an unsharded model."""

import contextlib
import datetime
import functools
import os
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, ShardingStrategy
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from emapytree import EMAPytree, PostHocEMA, compare, posthoc
from emapytree.compat import EMAModel
from emapytree.schedules import Constant

from helpers import Reference, close, copied, net, python, same, started

if torch.__version__ >= "2.6":
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
else:
    from torch.distributed._composable.fsdp import MixedPrecisionPolicy, fully_shard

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
    found, expected = (compare(lambda model: model(X).sum(), each) for each in (ema, single))
    assert [found.raw, *found.scores] == pytest.approx([expected.raw, *expected.scores], rel=1e-5)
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


def parts_of_a_sharded_model(folder):
    """The root keeps gathered copies of leaves that are averaged without it."""
    for part in (lambda model: model[0], lambda model: list(model.parameters())):
        (model, ema), (plain, single) = [(m, started(part(m))) for m in (sharded(), mlp())]
        for _ in range(2):
            model.reshard()  # Or the new optimizer would be given the gathered parameters.
            train(ema, 2, model)
            train(single, 2, plain)
            with torch.no_grad():
                with ema.swapped(), single.swapped():
                    torch.testing.assert_close(model(X), plain(X))
                torch.testing.assert_close(model(X), plain(X))
        ema.copy_to()
        single.copy_to()
        torch.testing.assert_close(model(X), plain(X))
    pairs = [(m, t, started(m[0], ema_pytree=t[0])) for m, t in ((sharded(), sharded()), (mlp(), mlp()))]
    for _ in range(2):
        with torch.no_grad():
            torch.testing.assert_close(*(teacher(X) for _, teacher, _ in pairs))
        pairs[0][0].reshard()
        for model, _, ema in pairs:
            train(ema, 1, model)


def emamodel_with_gathered_parameters(folder):
    """A forward pass with no backward leaves FSDP2's root gathered."""
    model, plain = sharded(), mlp()
    ema, single = (EMAModel(each.parameters(), min_decay=0.5) for each in (model, plain))
    for each, average in ((model, ema), (plain, single)):
        optimizer = torch.optim.SGD(each.parameters(), 0.1, foreach=False)
        for _ in range(3):
            each(X).sum().backward()
            optimizer.step()
            with torch.no_grad():
                each(X)
            average.step(each.parameters())
    torch.testing.assert_close([average.full_tensor() for average in ema.shadow_params], single.shadow_params)

    def refused_while_gathered(method):
        with torch.no_grad():
            before = model(X)
            with pytest.raises(RuntimeError, match=r"model\.reshard\(\)"):
                method(model.parameters())
            assert torch.equal(model(X), before)
        model.reshard()

    too_late = EMAModel(model.parameters())
    model.reshard()
    raw = full(model)
    with pytest.raises(RuntimeError, match=r"model\.reshard\(\) first"):
        too_late.step(model.parameters())
    for method in (ema.store, ema.copy_to, ema.restore):
        refused_while_gathered(method)
        method(model.parameters())
    same(full(model), raw)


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


def foreign_shard(folder):
    ema = train(holder(sharded()).ema)
    torch.save(ema.state_dict(), folder / f"own{dist.get_rank()}.pt")
    dist.barrier()
    ema.load_state_dict(torch.load(folder / f"own{dist.get_rank()}.pt", weights_only=False))
    with pytest.raises(ValueError, match="shard of another rank"):
        ema.load_state_dict(torch.load(folder / f"own{1 - dist.get_rank()}.pt", weights_only=False))


class Awkward(nn.Module):
    """Sizes that no number of ranks divides, one element alone, a tie, a frozen layer and a buffer."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.inner = nn.Linear(3, 7), nn.Sequential(nn.Linear(7, 7), nn.Tanh(), nn.Linear(7, 7))
        self.inner[2].weight = self.inner[0].weight
        self.frozen, self.last = nn.Linear(7, 5).requires_grad_(False), nn.Linear(5, 1)
        self.register_buffer("scale", torch.tensor(2.0))

    def forward(self, x):
        return self.last(self.frozen(self.inner(self.first(x)).tanh())) * self.scale


class Fsdp1Run:
    """What `check_engine` needs of an engine."""

    def __init__(self, dtype=torch.float32, **options):
        options["device_id"] = torch.device("cpu")
        net = Awkward().to(dtype)
        net.inner, net.frozen = (FullyShardedDataParallel(part, **options) for part in (net.inner, net.frozen))
        self.model, self.dtype = FullyShardedDataParallel(net, **options), dtype
        self.compute_dtype = getattr(options.get("mixed_precision"), "param_dtype", dtype)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.05)

    def step(self):
        self.optimizer.zero_grad()
        (self.model(X.to(self.dtype) + dist.get_rank()) - 1).square().mean().backward()
        self.optimizer.step()

    def gathered(self):
        return copied(self.model)


class Fsdp2Run(Fsdp1Run):
    def __init__(self, dtype=torch.float32, compute_dtype=None, **options):
        self.model, self.dtype, self.compute_dtype = Awkward().to(dtype), dtype, compute_dtype or dtype
        mesh, policy = init_device_mesh("cpu", (dist.get_world_size(),)), MixedPrecisionPolicy(compute_dtype)
        for part in (self.model.inner, self.model.frozen, self.model):
            fully_shard(part, mesh=mesh, mp_policy=policy, **options)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.05)

    def gathered(self):
        return full(self.model)


def full(model):
    """The weights as torch gathers them."""
    state = model.state_dict()
    return copied({key: value.full_tensor() if isinstance(value, DTensor) else value for key, value in state.items()})


COLLECTIVES = ("all_reduce", "all_gather", "all_gather_into_tensor", "broadcast", "barrier")


def check_engine(build, folder, **options):
    """Against the float64 average of the weights that the engine itself gathers, and against a run with no average."""
    run, bare, reference = build(), build(), Reference(0.7)
    ema = EMAPytree(run.model, schedule=0.7, **options)
    handle = ema.attach(run.optimizer)
    plain, x = Awkward().to(run.compute_dtype), X.to(run.dtype)
    for _ in range(4):
        run.step()
        bare.step()
        reference.update(bare.gathered())
        close(ema.weights(torch.float32, gather=True), reference.values)
        plain.load_state_dict(ema.weights(gather=True))
        with torch.no_grad():
            raw = run.model(x)  # Leaves gathered copies behind.
            with ema.swapped():
                torch.testing.assert_close(run.model(x), plain(x.to(run.compute_dtype)), check_dtype=False)
            assert torch.equal(run.model(x), raw)
    assert ema.step == 4 and "kernel=numba)" in repr(ema)
    same(run.gathered(), bare.gathered())

    ema.save(folder / "ema.safetensors")
    single = EMAPytree(Awkward().to(run.dtype), schedule=0.7, **options)
    single.load(folder / "ema.safetensors")
    same(single.weights(torch.float32), ema.weights(torch.float32, gather=True))
    dcp.save(ema.state_dict(), checkpoint_id=folder / "parts")
    for load in (
        lambda e: e.load(folder / "ema.safetensors"),
        lambda e: dcp.load(e.state_dict(), checkpoint_id=folder / "parts"),
    ):
        resumed = EMAPytree(bare.model, schedule=0.7, **options)
        load(resumed)
        same(resumed, ema)
    handle.remove()
    with contextlib.ExitStack() as stack:
        for collective in COLLECTIVES:
            stack.enter_context(mock.patch.object(dist, collective, side_effect=AssertionError(collective)))
        ema.update()
    dist.barrier()
    return run, ema


def check_flat_shards(run, ema, engine):
    """What holds where each rank has only a range of each parameter."""
    held = torch.tensor(sum(value.numel() for key, value in ema.state_dict().items() if "%[" in key))
    assert held < (total := sum(parameter.numel() for parameter in Awkward().parameters()))
    dist.all_reduce(held)
    assert held == total
    states = [None] * dist.get_world_size()
    dist.all_gather_object(states, ema.state_dict())
    ema.load_state_dict(states[dist.get_rank()])
    with pytest.raises(ValueError, match="shard of another rank"):
        ema.load_state_dict(states[dist.get_rank() - 1])
    with pytest.raises(RuntimeError, match=rf"{engine}.*swapped"):
        ema(X)
    with pytest.raises(RuntimeError, match=engine):
        ema.export()
    with pytest.raises(TypeError, match=rf"{engine}.*not its parameters"):
        EMAPytree(run.model.parameters())
    ema.copy_to()
    same(run.gathered(), ema.weights(gather=True))


def fsdp2(folder):
    check_engine(functools.partial(Fsdp2Run, torch.bfloat16), folder, trainable_only=True)
    run, _ = check_engine(
        functools.partial(Fsdp2Run, compute_dtype=torch.bfloat16, reshard_after_forward=False), folder
    )
    with (
        mock.patch.object(type(run.model), "_get_fsdp_state", object),
        pytest.raises(TypeError, match="FSDP2 of torch"),
    ):
        EMAPytree(run.model)


def fsdp1(folder):
    mixed = MixedPrecision(param_dtype=torch.bfloat16, buffer_dtype=torch.float32)
    for use_orig_params in (False, True):
        build = functools.partial(Fsdp1Run, use_orig_params=use_orig_params)
        check_engine(functools.partial(build, torch.bfloat16), folder, trainable_only=True)
        check_engine(functools.partial(build, mixed_precision=mixed), folder)
        for strategy in (ShardingStrategy.NO_SHARD, ShardingStrategy.SHARD_GRAD_OP):
            check_engine(functools.partial(build, sharding_strategy=strategy), folder)
        run, ema = check_engine(build, folder)
        check_flat_shards(run, ema, "FSDP1")
        with pytest.raises(TypeError, match=r"FSDP1.*not a module inside"):
            EMAPytree(run.model.module)
        with FullyShardedDataParallel.summon_full_params(run.model), pytest.raises(RuntimeError, match="summon"):
            ema.copy_to()
        with mock.patch.object(run.model, "_handle", object()), pytest.raises(TypeError, match="FSDP1 of torch"):
            EMAPytree(run.model)


def fsdp1_hybrid(folder):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    groups = mesh.get_group("shard"), mesh.get_group("replicate")
    check_engine(lambda: Fsdp1Run(sharding_strategy=ShardingStrategy.HYBRID_SHARD, process_group=groups), folder)


def fsdp1_loads_what_other_ranks_saved(folder):
    ema, single = EMAPytree(Fsdp1Run().model, schedule=0.7), EMAPytree(Awkward(), schedule=0.7)
    for each in (ema, single):
        each.load(folder / "ema.safetensors")
    same(ema.weights(gather=True), single.weights())
    assert ema.step == 4


def fsdp1_channels_last_and_snapshots(folder):
    torch.manual_seed(0)
    conv = nn.Conv2d(3, 5, 2).to(memory_format=torch.channels_last)
    before, model = copied(conv), FullyShardedDataParallel(conv, device_id=torch.device("cpu"))
    ema = started(model)
    same(ema.weights(gather=True), before)
    ema.load_weights(after := {key: value + 1 for key, value in before.items()})
    ema.copy_to()
    same(model, after)
    trackers = [
        train(PostHocEMA(tree, folder / f"flat{name}", snapshot_every=2, write=write))
        for name, tree, write in [
            ("", FullyShardedDataParallel(mlp(), device_id=torch.device("cpu")), None),
            (dist.get_rank(), mlp(), True),
        ]
    ]
    dist.barrier()
    close(*(tracker.synthesize(0.1) for tracker in trackers))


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


def main(checks):
    """Run the checks named on the command line, as one rank."""
    rank, ranks, folder = int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3])
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
    warnings.filterwarnings("error", "emapytree")
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / f"store{ranks}"), ranks)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=datetime.timedelta(seconds=90))
    for check in sys.argv[4:]:
        checks[check](folder)
        print(f"\n{check}", flush=True)
    dist.barrier()
    dist.destroy_process_group()


def launch(count, folder, *checks, module="ranks", **environment):
    if sys.platform == "win32":
        pytest.skip("torch.distributed is only a prototype on Windows")
    code = f"import ranks, {module}; ranks.main(vars({module}))"
    environment = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "OMP_NUM_THREADS": "1", **environment}
    with ThreadPoolExecutor(count) as pool:
        runs = [pool.submit(python, code, n, count, folder, *checks, timeout=480, **environment) for n in range(count)]
    # The rank that failed first takes the others down, so every error is shown.
    assert not (errors := [str(run.exception()) for run in runs if run.exception()]), "\n".join(errors)
    for run in runs:
        assert [line for line in run.result().splitlines() if line in checks] == list(checks)
