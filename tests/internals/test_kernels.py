import os
import sys

import pytest
import torch
from torch import nn

from emapytree._kernels import choice, cpu, passes, staging, threads
from emapytree._update.guard import compiled

from helpers import copied, python, run, run_script, same, shift, started

FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
needs_fused_multiply_add = pytest.mark.skipif(
    sys.platform == "win32", reason="on Windows, torch rounds the last elements of a tensor differently from the rest"
)


def ragged(dtype):
    sizes = [1, 0, 17, cpu.BLOCK - 18, cpu.BLOCK, 3, 300_001]
    tree = {f"w{size}": nn.Parameter(torch.randn(size).to(dtype)) for size in sizes}
    tree["conv"] = torch.randn(5, 4, 3, 2).to(dtype, memory_format=torch.channels_last)
    tree["tiny"] = (1e-6 * torch.randn(99)).to(dtype)
    return tree


def averaged(live, store, decay=0.9):
    torch.manual_seed(0)
    ema = started(ragged(live), decay, dtype=store)
    run(ema, 3)
    return ema


@pytest.mark.parametrize("live", FLOATS)
@pytest.mark.parametrize("store", FLOATS)
@needs_fused_multiply_add
def test_both_kernels_give_the_same_bits(live, store, monkeypatch):
    fused = [averaged(live, store, decay) for decay in (0.3, 0.9)]
    assert "kernel=numba)" in repr(fused[0])
    monkeypatch.setenv("EMAPYTREE_KERNEL", "foreach")
    for ema, decay in zip(fused, (0.3, 0.9)):
        same(averaged(live, store, decay), ema)


def test_what_numba_does_not_cover_goes_to_foreach():
    tree = {"dense": torch.ones(4), "gaps": torch.ones(8)[::2], "complex": torch.ones(2, dtype=torch.complex64)}
    assert "kernel=foreach+numba" in repr(started(tree))


def test_the_kernel_writes_nothing_outside_its_leaves():
    memory = torch.full((400_000,), 7.0)
    own = {"a": memory[5:100_003], "b": memory[100_010:399_999]}
    ema = started({key: torch.zeros_like(value) for key, value in own.items()}, ema_pytree=own)
    shift(ema.pytree, 2)
    ema.update()
    assert (int((memory == 7).sum()), int((memory == 1).sum())) == (13, 399_987)


def test_the_plan_is_checked_by_compiled_code():
    assert type(started(nn.Linear(1, 1))._engine.plan.guard._probe) is compiled.Probe


@pytest.mark.parametrize("team", [True, False])
@pytest.mark.parametrize("count", [1, 3])
def test_torchs_thread_count_is_obeyed_and_left_alone(count, team, monkeypatch):
    expected, before, callers = averaged(torch.float32, torch.bfloat16), torch.get_num_threads(), []
    if not team:
        monkeypatch.setattr(threads, "_team", None)
    torch.set_num_threads(count)
    try:
        same(averaged(torch.float32, torch.bfloat16), expected)
        threads.parallel_step(cpu.ctypes.CFUNCTYPE(None, cpu.ctypes.c_void_p)(callers.append), 1, 100)()
        assert len(callers) == torch.get_num_threads() == count
    finally:
        torch.set_num_threads(before)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_the_kernel_survives_a_fork():
    assert run_script("fork_with_a_large_leaf") == "0 0.0"


def test_compiled_code_is_cached_on_disk(tmp_path):
    code = "from helpers import *; started(net()).update()"
    logs = [python(code, NUMBA_CACHE_DIR=str(tmp_path), NUMBA_DEBUG_CACHE="1") for _ in range(2)]
    assert (logs[0].count("data saved"), logs[1].count("data saved"), logs[1].count("data loaded")) == (2, 0, 2)


def test_a_kernel_that_fails_or_disagrees_is_replaced_with_a_warning(monkeypatch):
    for steps, match in ((lambda *_: (), "disagrees"), (None, "cannot be built")):
        monkeypatch.setattr(cpu.Fused, "steps", steps)
        choice.verified.cache_clear()
        ema = started({"w": torch.zeros(1)})
        with pytest.warns(UserWarning, match=match):
            ema.update({"w": torch.ones(1)})
        assert ema()["w"] == 0.5
    choice.verified.cache_clear()


def test_an_unknown_kernel_name_is_refused(monkeypatch):
    monkeypatch.setenv("EMAPYTREE_KERNEL", "fastest")
    with pytest.raises(ValueError, match="EMAPYTREE_KERNEL"):
        started(torch.ones(1))


@pytest.mark.parametrize("store", [torch.float32, torch.bfloat16])
@needs_fused_multiply_add
def test_staging_through_bounded_buffers_changes_no_bit(store, kernel, monkeypatch):
    direct = copied(averaged(torch.bfloat16, store))
    buffers = []

    def buffer_like(*arguments, make=staging.buffer_like):
        buffers.append(make(*arguments))
        return buffers[-1]

    def crosses_devices(pair):  # Treats the live tree as if it were on another device.
        return all(pair.source.untyped_storage().data_ptr() != buffer.data_ptr() for buffer in buffers)

    monkeypatch.setattr(staging, "BUFFER_BYTES", 50_000)
    monkeypatch.setattr(staging, "buffer_like", buffer_like)
    monkeypatch.setattr(passes, "crosses_devices", crosses_devices)
    same(averaged(torch.bfloat16, store), direct)
    assert [(buffer.dtype, buffer.nbytes) for buffer in buffers] == [(torch.bfloat16, 50_000)] * 2


def test_a_check_that_a_graph_capture_broke_is_not_remembered(monkeypatch):
    def steps(*_):
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")

    ema = started({"w": torch.zeros(1)})
    shift(ema.pytree, 1)
    choice.verified.cache_clear()
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match=r"graph\.replay"):
        patch.setattr(cpu.Fused, "steps", steps)
        ema.update()
    ema.update()
    assert ema()["w"] == 0.5 and "kernel=numba)" in repr(ema)
