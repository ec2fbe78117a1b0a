"""Averages that lie side by side behave as separate tensors, and one sum over many of them misses nothing."""

import copy
import io
import math
import os

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from emapytree import PostHocEMA
from emapytree._base import blocks
from emapytree._kernels.finite import Finite

from helpers import Reference, close, copied, python, run, same, shift, started, without_garbage_collector

SHAPES = [
    (256, 256),
    (3,),
    (64,),
    (256, 256),
    (),
    (16, 16),
    (0, 4),
    (40_001,),
    (40_001,),
    (600, 600),
    (256, 256),
    (32,),
]


def tree():
    leaves = {str(index): torch.randn(shape) for index, shape in enumerate(SHAPES)}
    return leaves | {"turned": torch.randn(256, 256).T, "gaps": torch.randn(64, 2)[:, 0], "count": torch.tensor(0)}


def averages(ema, index=0):
    return [slot.tensors[index] for slot in ema._engine.store.slots if slot.rule == "average"]


@pytest.fixture(autouse=True)
def without_numba(monkeypatch):
    monkeypatch.setenv("EMAPYTREE_KERNEL", "foreach")


@pytest.fixture(params=[1, 2, 3])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


def test_many_averages_are_a_few_runs_of_memory_and_each_is_aligned(tmp_path):
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(100))).state_dict()
    tracker = PostHocEMA(model, tmp_path)
    for tensors in (averages(started(model)), averages(tracker, 0), averages(tracker, 1)):
        assert [run.numel() for run in blocks.joined(tensors)] == [100 * 65 * 64]
    for tensor in averages(started(tree())):
        assert tensor.data_ptr() % 64 == 0 and tensor.untyped_storage().nbytes() == tensor.nbytes


def test_a_sum_sees_each_end_of_each_tensor_and_nothing_between(threads):
    memory, tensors, start = torch.full((700_000,), math.nan), [], 0
    for size, gap in [(5, 0), (9_000, 1), (7, 3), *[(65_536, 0)] * 3, (65_536, 1), *[(40_001, 0)] * 2, (98_304, 0)]:
        tensors.append(memory[start : start + size].zero_())
        start += size + gap
    tensors += [memory[start : start + 8 : 2].zero_(), memory[start + 8 : start + 10].zero_()]
    look = Finite(reversed(tensors))
    for tensor in tensors:
        for index in (0, len(tensor) // 2, -1):
            assert look()
            tensor[index] = -math.inf
            assert not look()
            tensor[index] = 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_infinities_stay_and_the_rest_matches_a_reference(threads, dtype):
    live, reference = tree(), Reference(0.9)
    ema = started(live, 0.9, dtype=dtype)
    reference.update(live)
    for step, leaf in enumerate([leaf for leaf in live.values() if leaf.is_floating_point() and leaf.numel()] * 2):
        shift(live)
        leaf[(-1,) * leaf.dim()] = -math.inf if step < len(SHAPES) else 0
        ema.update()
        reference.update(live)
        close(ema.weights(), reference.values)


@pytest.mark.parametrize("move", ["ema.share_memory()", "ema.state_dict()['average/3'].share_memory_()"])
def test_an_average_that_leaves_its_block_is_followed(move):
    ema = started(tree(), 0.9)
    run(ema, 2)
    twin = copy.deepcopy(ema)
    eval(move)
    for each in (ema, twin):
        each.ema_pytree["3"][0, 0] = math.inf
        shift(each.pytree, 1)
        each.update()
    same(ema.weights(), twin.weights())
    assert ema.weights()["3"][0, 0] == math.inf


def test_a_saved_average_holds_no_neighbour(tmp_path):
    ema, file = started(tree()), io.BytesIO()
    run(ema, 1)
    torch.save(ema.state_dict()["average/2"], file)
    assert len(file.getvalue()) < 4_000
    ema.save(tmp_path / "ema.safetensors")
    other = started(tree())
    other.load(tmp_path / "ema.safetensors")
    same(other, copied(ema))


def test_a_module_may_resize_its_tensors_in_the_view():
    model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(5)))
    model.register_buffer("positions", torch.zeros(16))
    ema = started(model)
    before = ema.weights()
    torch.arange(300.0, out=ema.ema_model.positions.resize_(300))
    with pytest.warns(UserWarning, match="'positions' was reshaped"):
        after = ema.weights()
    same(after | {"positions": before["positions"]}, before)


def test_a_resize_that_a_block_refuses_is_reported():
    ema = started(tree())
    with pytest.raises(RuntimeError, match="not resizable"):
        ema.ema_pytree["2"].resize_(65)
    with pytest.warns(UserWarning, match="'2' failed to grow.*other averages"):
        ema.update()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize(
    ("choice", "leaves", "before", "after"),
    [("foreach", 20, "torch.ones(10**6).sum()", "ema.update()"), ("auto", 5, "", "torch.ones(10**6).sum()")],
)
def test_small_leaves_bring_no_thread_into_a_fork(choice, leaves, before, after):
    code = f"""
import os, signal, torch
from helpers import started
torch.set_num_threads(2)
ema = started([torch.ones(128, 128) for _ in range({leaves})], 0.9)
ema.update()
ema.update()
{before}
if os.fork() == 0:
    signal.alarm(30)
    {after}
    os._exit(0)
print(os.wait()[1])
"""
    assert python(code, EMAPYTREE_KERNEL=choice) == "0"


def test_a_block_lasts_as_long_as_its_last_tensor():
    with without_garbage_collector():
        room = blocks.Blocks([(2**18,), (4,)])
        first, second = (room.empty_like(torch.ones(4), torch.float32, torch.device("cpu")) for _ in range(2))
        block = StorageWeakRef(room._block)
        del room, first
        assert not block.expired() and second.fill_(2).sum() == 8
        del second
        assert block.expired()
