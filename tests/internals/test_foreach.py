"""The foreach kernel: what it holds, and what it asks of the CPU and, counted on meta tensors, of a device."""

import collections
import math
import os

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from emapytree._kernels import Pair, Pass, batch, mirrors, staging

from helpers import run_script

SHAPES = [(256, 256), (3,), (64,), (), (16, 16), (8, 16), (0, 4), (40_001,), (600, 600)]


@pytest.fixture(autouse=True)
def without_numba(monkeypatch):
    monkeypatch.setenv("EMAPYTREE_KERNEL", "foreach")


class Traffic(TorchDispatchMode):
    """Counts the operations that are not views, the bytes that they read and write, and their largest new tensor."""

    def __init__(self):
        super().__init__()
        self.operations = collections.Counter()
        self.lists = []  # The tensors of each foreach operation.
        self.bytes = self.largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        name = function._schema.name.removeprefix("aten::")
        if not function.is_view:
            given = tensors_in((args, kwargs))
            written = tensors_in(args[0] if name.endswith("_") else result)
            self.operations[name] += 1
            self.bytes += sum(tensor.nbytes for tensor in given + written)
            self.largest = max([self.largest, *(tensor.nbytes for tensor in written if not name.endswith("_"))])
            self.lists += [given] * name.startswith("_foreach")
        return result


def tensors_in(values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


def sources(device="cpu"):
    return [*(torch.randn(shape, device=device) for shape in SHAPES), torch.randn(256, 256, device=device).T]


def pairs_of(live, store=torch.float32):
    return [Pair([source.to(store, copy=True).normal_()], source, True) for source in live]


def third_update(work, rate=0.1):
    for seed in range(2):
        work.run([rate], seed)
    with Traffic() as traffic:
        work.run([rate], 2)
    return traffic


@pytest.mark.parametrize("store", [torch.float32, torch.float64])
@pytest.mark.parametrize("rate", [0.3, 0.7])
@pytest.mark.parametrize("skips", [True, False])
def test_a_source_whose_data_is_replaced_is_followed(store, rate, skips):
    pairs = pairs_of([*map(torch.nn.Parameter, sources()), torch.randn(64, 2)[:, 0]], store)
    expected = [pair.targets[0].to(torch.float64, copy=True) for pair in pairs]
    work = Pass(pairs, skips)
    for seed in range(3):
        for pair, values in zip(pairs, expected):
            pair.source.data = torch.empty_strided(pair.source.shape, pair.source.stride()).normal_()
            values.lerp_(pair.source.detach().double(), rate)
        work.run([rate], seed)
    torch.testing.assert_close([pair.targets[0].double() for pair in pairs], expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize(("skips", "most"), [(True, 16), (False, 12)])
@pytest.mark.parametrize("rate", [0.001, 0.7])
def test_a_device_moves_few_bytes_for_each_element(skips, most, rate):
    live = sources("meta")
    live[0].requires_grad_()
    traffic = third_update(Pass(pairs_of([source.detach() for source in live] + live[:1]), skips), rate)
    elements = sum(source.numel() for source in live + live[:1])
    assert most == pytest.approx(traffic.bytes / elements, abs=0.01)


@pytest.mark.parametrize("rate", [0.1, 1.0])
def test_a_leaf_that_is_not_dense_is_kept_out_of_the_lists_of_the_others(rate):
    live = [torch.empty(2**22, device="meta") for _ in range(3)]
    with_gaps = torch.empty(64, 2, device="meta")[:, 0]
    pairs = [pair._replace(mirror=pair.targets[0].half()) for pair in pairs_of([*live, with_gaps])]
    traffic = third_update(Pass(pairs_of([*live, with_gaps]), skips=True), rate)
    with traffic:
        staging.Transfer([pair.targets[0] for pair in pairs], [*live, with_gaps]).start([*live, with_gaps])
        mirrors.Mirrors((pair.source, pair.mirror) for pair in pairs).write()
    assert {frozenset(map(len, tensors)) for tensors in traffic.lists} == {frozenset([2**22]), frozenset([64])}


def test_a_pair_is_quick_again_once_its_values_are_finite():
    pairs = pairs_of(sources())
    work = Pass(pairs, skips=True)
    usual = third_update(work).operations
    pairs[2].source[0] = math.nan
    assert third_update(work).operations != usual
    pairs[2].source[0] = 0
    assert third_update(work).operations == usual


@pytest.mark.parametrize("store", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("value", [1.0, math.nan])
def test_temporaries_do_not_grow_with_a_leaf(store, value, monkeypatch):
    monkeypatch.setattr(batch, "CPU_ELEMENTS", 1000)
    work = Pass(pairs_of([torch.full((20_000,), value).half()], store), skips=True)
    assert 0 < third_update(work).largest <= 4000


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize(("choice", "leaves", "threads_run_in"), [("foreach", 20, "parent"), ("auto", 5, "child")])
def test_small_leaves_bring_no_thread_into_a_fork(choice, leaves, threads_run_in):
    assert run_script("fork_with_small_leaves", leaves, threads_run_in, EMAPYTREE_KERNEL=choice) == "0"
