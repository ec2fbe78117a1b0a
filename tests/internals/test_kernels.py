"""The Numba kernel beside foreach, the choice between them, and staging."""

import math
import os
import sys

import pytest
import torch

from emapytree._kernels import Pair, Pass, choice, cpu, staging, threads

from helpers import python, run_script

FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
needs_fused_multiply_add = pytest.mark.skipif(
    sys.platform == "win32", reason="on Windows, torch rounds the last elements of a tensor differently from the rest"
)


@pytest.fixture
def untried():
    """The kernels have their trial before them, and its verdict is forgotten afterwards."""
    choice.verified.cache_clear()
    yield
    choice.verified.cache_clear()


def ragged(dtype):
    sources = [torch.randn(size).to(dtype) for size in [1, 0, 17, cpu.BLOCK - 18, cpu.BLOCK, 3, 150_001]]
    channels_last = torch.randn(5, 4, 3, 2).to(dtype, memory_format=torch.channels_last)
    return [*sources, channels_last, (1e-6 * torch.randn(99)).to(dtype)]


def averaged(live, store):
    """A pass that has made some updates, of which one met a NaN in the pair at place 6."""
    torch.manual_seed(0)
    pairs = [Pair([source.to(store, copy=True)], source, True, 99 * place) for place, source in enumerate(ragged(live))]
    work = Pass(pairs, skips=True)
    for seed, rate in enumerate([0.7, 0.1, 0.1]):
        for source in work.sources:
            source.mul_(-1.3)
        work.sources[6][-1] = math.nan if seed == 1 else 1
        work.run([rate], seed)
    return work


def same_averages(first, second):
    torch.testing.assert_close([p.targets for p in first.pairs], [p.targets for p in second.pairs], rtol=0, atol=0)


def halfway():
    return Pass([Pair([torch.zeros(1)], torch.ones(1), True)], skips=True)


@pytest.mark.parametrize("live", FLOATS)
@pytest.mark.parametrize("store", FLOATS)
@needs_fused_multiply_add
def test_both_kernels_give_the_same_bits(live, store, monkeypatch):
    fused = averaged(live, store)
    monkeypatch.setenv("EMAPYTREE_KERNEL", "foreach")
    plain = averaged(live, store)
    assert (fused.names(), plain.names()) == ({"numba"}, {"foreach"})
    same_averages(fused, plain)


@pytest.mark.parametrize(
    ("source", "is_averaged", "names"),
    [
        (torch.ones(4), True, {"numba"}),
        (torch.ones(8)[::2], True, {"foreach"}),
        (torch.ones(2, dtype=torch.complex64), True, {"foreach"}),
        (torch.ones(4), False, set()),
    ],
    ids=["dense", "with gaps", "complex", "copied"],
)
def test_a_pass_names_its_kernels(source, is_averaged, names):
    work = Pass([Pair([source.clone()], source, is_averaged)], skips=True)
    work.run([0.5], 0)
    assert work.names() == names


def test_the_kernel_writes_nothing_outside_its_leaves():
    memory = torch.full((400_000,), 7.0)
    averages = [memory[5:100_003], memory[100_010:399_999]]
    Pass([Pair([average], torch.ones_like(average), True) for average in averages], skips=True).run([0.5], 0)
    assert (int((memory == 7).sum()), int((memory == 4).sum())) == (13, 399_987)


@pytest.mark.parametrize("team", [True, False])
@pytest.mark.parametrize("count", [1, 3])
def test_torchs_thread_count_is_obeyed_and_left_alone(count, team, monkeypatch):
    expected, before, callers = averaged(torch.float32, torch.bfloat16), torch.get_num_threads(), []
    if not team:
        monkeypatch.setattr(threads, "_team", None)
    torch.set_num_threads(count)
    try:
        same_averages(averaged(torch.float32, torch.bfloat16), expected)
        threads.parallel_step(cpu.ctypes.CFUNCTYPE(None, cpu.ctypes.c_void_p)(callers.append), 1, 100)()
        assert len(callers) == torch.get_num_threads() == count
    finally:
        torch.set_num_threads(before)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_the_kernel_survives_a_fork():
    assert run_script("fork_with_a_large_leaf") == "0 0.0"


@pytest.mark.slow
def test_compiled_code_is_cached_on_disk(tmp_path):
    code = "import torch; from emapytree._kernels import *; x = torch.ones(1)"
    code += "; Pass([Pair([x + 1], x, True)], True).run([0.5], 0)"
    logs = [python(code, NUMBA_CACHE_DIR=str(tmp_path), NUMBA_DEBUG_CACHE="1") for _ in range(2)]
    assert (logs[0].count("data saved"), logs[1].count("data saved"), logs[1].count("data loaded")) == (1, 0, 1)


@pytest.mark.parametrize(("steps", "match"), [(lambda *_: (), "disagrees"), (None, "cannot be built")])
def test_a_kernel_that_fails_or_disagrees_is_replaced_with_a_warning(steps, match, untried, monkeypatch):
    monkeypatch.setattr(cpu.Fused, "steps", steps)
    work = halfway()
    with pytest.warns(UserWarning, match=match):
        work.run([0.5], 0)
    assert work.pairs[0].targets[0] == 0.5 and work.names() == {"foreach"}


@pytest.mark.parametrize(
    ("error", "match"),
    [
        (RuntimeError("CUDA error: operation not permitted when stream is capturing"), r"graph\.replay"),
        (torch.OutOfMemoryError("Tried to allocate 2.00 MiB"), "allocate"),
        (RuntimeError("Triton Error [CUDA]: out of memory"), "out of memory"),
    ],
    ids=["a capture", "torch's memory", "the driver's memory"],
)
def test_a_trial_that_was_cut_short_is_made_again(error, match, untried, monkeypatch):
    def steps(*_):
        raise error

    work = halfway()
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match=match):
        patch.setattr(cpu.Fused, "steps", steps)
        work.run([0.5], 0)
    work.run([0.5], 0)
    assert work.pairs[0].targets[0] == 0.5 and work.names() == {"numba"}


def test_an_unknown_kernel_name_is_refused(monkeypatch):
    monkeypatch.setenv("EMAPYTREE_KERNEL", "fastest")
    with pytest.raises(ValueError, match="EMAPYTREE_KERNEL"):
        halfway().run([0.5], 0)


@pytest.mark.parametrize("store", [torch.float32, torch.bfloat16])
@needs_fused_multiply_add
def test_staging_through_bounded_buffers_changes_no_bit(store, kernel, monkeypatch):
    direct = averaged(torch.bfloat16, store)
    buffers = []

    def buffer_like(*arguments, make=staging.buffer_like):
        buffers.append(make(*arguments))
        return buffers[-1]

    def crosses_devices(pair):  # Treats the live tree as if it were on another device.
        return all(pair.source.untyped_storage().data_ptr() != buffer.data_ptr() for buffer in buffers)

    monkeypatch.setattr(staging, "BUFFER_BYTES", 50_000)
    monkeypatch.setattr(staging, "buffer_like", buffer_like)
    monkeypatch.setattr(choice, "crosses_devices", crosses_devices)
    staged = averaged(torch.bfloat16, store)
    same_averages(staged, direct)
    assert [(buffer.dtype, buffer.nbytes) for buffer in buffers] == [(torch.bfloat16, 50_000)] * 2
    assert [staged.take_skipped(wait=False) for _ in range(2)] == [6, None]
