"""What each gloo process runs to check ranks that hold different weights, and ranks that only seem to."""

import contextlib
import json
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

from emapytree import EMAPytree

from helpers import Reference, close, copied, net, refused, run, same, shift, started
from ranks import COLLECTIVES, X

OWN_PATH = "a path of its own"


def on_every_rank(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def check_one_rank_raises(action):
    """True on the rank that did."""
    try:
        action()
        error = ""
    except ValueError as caught:
        error = str(caught)
    assert sorted(OWN_PATH in each for each in on_every_rank(error)) == [False, True]
    return bool(error)


def check_one_path_is_refused(ema, path):
    if not check_one_rank_raises(lambda: ema.save(path)):
        before = copied(ema)
        ema.load(path)
        same(ema, before)
    dist.barrier()


def check_own_weights(model, step, folder, role):
    """The documented ways resume exactly, and the others fail. The paths must be the same on both ranks."""
    rank, reference, ema = dist.get_rank(), Reference(), EMAPytree(model, schedule=0.5)

    def train(*averages):
        for _ in range(3):
            step()
            reference.update(model)
            for average in averages:
                average.update()

    train(ema)
    with pytest.raises(AssertionError):
        close(*on_every_rank(reference.values))
    check_one_path_is_refused(ema, folder / "one.safetensors")

    ema.save(folder / f"ema-{rank}.safetensors")
    dcp.save({f"ema-{rank}": ema.state_dict()}, checkpoint_id=folder / "own keys")
    dcp.save({"ema": ema.state_dict()}, checkpoint_id=folder / "one key")
    from_file, from_dcp, other = (EMAPytree(model, schedule=0.5) for _ in range(3))
    from_file.load(folder / f"ema-{rank}.safetensors")
    dcp.load({f"ema-{rank}": from_dcp.state_dict()}, checkpoint_id=folder / "own keys")

    foreign = rf"average of {role}-{1 - rank}-of-2.*holds {role}-{rank}-of-2.*{OWN_PATH}"
    with refused(other, ValueError, foreign):
        other.load(folder / f"ema-{1 - rank}.safetensors")
    states = on_every_rank(ema.state_dict())
    with refused(other, ValueError, foreign):
        other.load_state_dict(states[1 - rank])
    dcp.load({"ema": other.state_dict()}, checkpoint_id=folder / "one key")
    check_one_rank_raises(other.update)
    with pytest.warns(UserWarning, match="not the whole model"):
        same(ema.weights(gather=True), ema.weights())

    train(ema, from_file, from_dcp)
    close(ema.weights(), reference.values)
    same(from_file, ema)
    same(from_dcp, ema)


def pipelined(model):
    """Returns a training step of this rank's stage."""
    rank = dist.get_rank()
    example = X[:2].clone().requires_grad_(rank > 0)
    stage = PipelineStage(model, rank, 2, torch.device("cpu"), input_args=example, output_args=model(example))
    schedule = ScheduleGPipe(stage, 2, loss_fn=nn.functional.mse_loss)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step():
        optimizer.zero_grad()
        if rank == 0:
            schedule.step(X)
        else:
            schedule.step(target=X.flip(0))
        optimizer.step()

    return step


def block():
    return nn.Sequential(nn.Linear(3, 3), nn.Tanh())


def pipeline(folder):
    rank = dist.get_rank()
    torch.manual_seed(rank)
    model = block()
    step = pipelined(model)
    check_own_weights(model, step, folder, "stage")

    # Before its stage is built, a rank is known by its number.
    early = EMAPytree(block(), schedule=0.5)
    with refused(early, ValueError, OWN_PATH):
        early.load(folder / f"ema-{1 - rank}.safetensors")
    early.load(folder / f"ema-{rank}.safetensors")
    assert early.step == 3

    for part in (model[0], list(model.parameters()), model.state_dict()):
        ema = started(part)
        with pytest.raises(ValueError, match=OWN_PATH):
            ema.load_state_dict(on_every_rank(ema.state_dict())[1 - rank])
    beside = started(block())
    beside.load_state_dict(on_every_rank(beside.state_dict())[1 - rank])


def pipeline_with_distinct_paths(folder):
    """Each stage keeps the names of the whole model, so that one key of a distributed checkpoint serves all."""
    rank = dist.get_rank()
    model = nn.Sequential()
    model.add_module(f"block{rank}", block())
    step, ema = pipelined(model), started(model)
    step()
    ema.update()
    dcp.save({"ema": ema.state_dict()}, checkpoint_id=folder / "distinct")
    resumed = EMAPytree(model, schedule=0.5)
    state = resumed.state_dict()
    dcp.load({"ema": state}, checkpoint_id=folder / "distinct")
    resumed.load_state_dict(state)
    same(resumed, ema)
    check_one_path_is_refused(ema, folder / "distinct.safetensors")
    with refused(ema, ValueError, OWN_PATH):
        ema.load_state_dict(on_every_rank(ema.state_dict())[1 - rank])


def split_by_hand(folder):
    """Nothing says that these ranks differ, until they save."""
    torch.manual_seed(dist.get_rank())
    for tree in (block(), {"w": torch.rand(5000).bfloat16(), "empty": torch.zeros(0), "one": torch.tensor(1.0)}):
        check_one_path_is_refused(started(tree), folder / "by hand.safetensors")


def replicas_save_as_they_like(folder):
    rank, path = dist.get_rank(), folder / "replicas.safetensors"
    torch.manual_seed(rank)
    model = net()
    ema = EMAPytree(model, schedule=0.5)
    ema.save(path)  # The weights differ until DDP is built.
    wrapped = nn.parallel.DistributedDataParallel(model)
    model(X + rank)  # BatchNorm's statistics differ for good.
    started(model).save(path, write=rank == 0)  # As with shards. This must not put the ranks' counts out of step.
    for _ in range(2):  # Two runs come to the same step with other weights.
        shift(model, 1.0)
        for tree in (model, wrapped, model.state_dict()):
            started(tree).save(path)
    torch.manual_seed(0)
    run(ema, 2)
    assert not {"role", "rank", "paths"} & json.loads(bytes(ema.state_dict()["settings"].tolist())).keys()

    dist.barrier()
    with contextlib.ExitStack() as stack:
        for collective in COLLECTIVES:
            stack.enter_context(mock.patch.object(dist, collective, side_effect=AssertionError(collective)))
        if rank == 0:
            ema.save(path)
    dist.barrier()
    resumed = EMAPytree(model, schedule=0.5)
    resumed.load(path)
    same(resumed, on_every_rank(ema.state_dict())[0])

    # After rank 0 has saved alone, rank 1's next save at that step is compared with it. The error has a way out.
    other = EMAPytree(model, schedule=0.5)
    shift(model, 1.0)
    run(other, 2)
    if rank == 1:
        with pytest.raises(ValueError, match="have rank 0 alone save"):
            other.save(path)
    else:
        other.save(path)

    gone = dist.DistNetworkError("the rank that served the store has finished")
    with mock.patch("emapytree._base.torch_private.default_store", side_effect=gone):
        ema.save(folder / f"last-{rank}.safetensors")
    assert (folder / f"last-{rank}.safetensors").exists()
