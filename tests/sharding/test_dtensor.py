"""DTensors on four gloo ranks. There is no forward pass under FSDP2, which torch 2.5 runs only on a GPU."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from emapytree import EMAPytree

from helpers import Reference, close, same
from ranks import full, fully_shard, launch, sharded

pytestmark = pytest.mark.slow


def fsdp_over_tensor_parallel():
    """Both cut the rows of the first layer, so its shards are strided."""
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 4))
    parallelize_module(model, mesh["tensor"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    return fully_shard(model, mesh=mesh["data"])


@torch.no_grad()
def step(ema):
    for parameter in ema.pytree.parameters():
        parameter.to_local().mul_(1.5).add_(0.25)
    ema.update()


def check_resume(build, folder):
    ema, reference = EMAPytree(build(), schedule=0.5), Reference()
    for _ in range(3):
        step(ema)
        reference.update(raw := full(ema.pytree))
    close(ema.weights(gather=True), reference.values)
    with ema.swapped() as model:
        close(full(model), reference.values)
    same(full(ema.pytree), raw)

    folder.mkdir(exist_ok=True)
    ema.save(folder / "ema.safetensors")
    dcp.save(ema.state_dict(), checkpoint_id=folder / "dcp")
    dist.barrier()
    from_file, from_dcp = (EMAPytree(ema.pytree, schedule=0.5) for _ in range(2))
    with CommDebugMode() as traffic:
        from_file.load(folder / "ema.safetensors")
    assert traffic.get_total_counts() == 0
    dcp.load(state := from_dcp.state_dict(), checkpoint_id=folder / "dcp")
    from_dcp.load_state_dict(state)

    step(ema)
    for resumed in (from_file, from_dcp):
        resumed.update()
        assert resumed.step == 4
        same(resumed.weights(gather=True), ema.weights(gather=True))


def every_layout(folder):
    for layout in ("fsdp", "hsdp"):
        check_resume(functools.partial(sharded, layout), folder / layout)
    check_resume(fsdp_over_tensor_parallel, folder / "both")


def test_every_layout_is_averaged_swapped_and_resumed(tmp_path):
    launch(4, tmp_path, "every_layout", module="test_dtensor")


def test_tensor_parallelism_trains_and_runs_the_view(tmp_path):
    launch(2, tmp_path, "tensor_parallel")
