"""The Triton kernel through Triton's own launch path and compiler. In place of a driver, ptx.py runs the result."""

import copy
import itertools
import types

import pytest
import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from emapytree._kernels import Pair, Pass, choice, cuda
from emapytree._kernels.flag import Flag
from emapytree._kernels.pairs import run_remaining

import ptx
from launch import by_foreach

CPU = torch.device("cpu")
F32, BF16 = torch.float32, torch.bfloat16
TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


class Driver:
    """Has what Triton asks of a driver. A launch may touch `tensors` and its table, and nothing else."""

    def __init__(self, module, target, tensors):
        self.module, self.target, self.tensors = module, target, tensors
        self.utils = types.SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": 2**16},
            load_binary=lambda name, binary, *rest: (1, binary, 0, 0, 1024),
            unload_module=lambda module: None,
        )
        self.programs = []

    def get_current_device(self):
        return self.target  # Triton keeps compiled kernels by device.

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return TARGETS[self.target]

    def launcher_cls(self, source, metadata):
        return lambda *arguments: driver.active.launch(metadata, *arguments)

    def launch(self, metadata, blocks, y, z, stream, binary, *arguments):
        compiled = self.module.kernel.device_caches[self.target][0].values()
        (program,) = (program for program in compiled if program.metadata.hash == metadata.hash)
        self.programs.append(program)
        if "ptx" in program.asm:
            table, *numbers = arguments[4:]
            spans = [(tensor.data_ptr(), tensor.nbytes) for tensor in (table, *self.tensors)]
            ptx.execute(program.asm["ptx"], blocks, 32 * metadata.num_warps, [table.data_ptr(), *numbers], spans)


def launched(pairs, rates, target="sm_80", module=cuda, fused=None, flag=None):
    """The programs that an update has run. The driver stays, since Triton calls it when it frees one."""
    driver.set_active(Driver(module, target, tensors_of(pairs, flag)))
    run_remaining((fused or module.Fused(pairs, flag)).steps(rates, 5, False), [])
    return driver.active.programs


def tensors_of(pairs, flag):
    tensors = [t for pair in pairs for t in (pair.source, pair.mirror, *pair.targets) if t is not None]
    return [*tensors, flag.word] if flag else tensors


def sample(store, live, copies=1):
    """Leaves that are tiny, end within a block, span rows and are misaligned. Some have mirrors, with edits."""
    sizes = [1, cuda.BLOCK + 3, cuda.BLOCK * cuda.BLOCKS_PER_ROW + 77]
    sources = [torch.randn(size).to(live) for size in sizes] + [torch.randn(cuda.BLOCK + 9).to(live)[1:]]
    pairs = []
    for place, source in enumerate(sources):
        targets = [torch.randn(source.shape, dtype=torch.float64).to(store) for _ in range(copies)]
        if place:
            source[:3] = targets[0][:3] = torch.tensor([-torch.inf, torch.inf, 1e-6])
            source[3] = targets[0][6] = torch.nan
            source[7] = targets[-1][8] = torch.inf
        mirror = targets[0].to(live) if place >= 2 and store != live else None
        if mirror is not None:
            mirror[5::7] += 1
            mirror[4] = torch.nan
        pairs.append(Pair(targets, source, True, noise_position=2**32 - 5, mirror=mirror, place=place))
    return pairs


def check(pairs, before, rates, skips=False):
    """Against foreach, whose bits only a fused multiply-add may change, and against float64."""
    expected, store = copy.deepcopy(before), pairs[0].targets[0].dtype
    by_foreach(expected, rates, 5, Flag(CPU) if skips else None)
    eps = torch.finfo(store).eps
    for index, rate in enumerate(rates):
        ours, theirs = (torch.cat([pair.targets[index] for pair in each]).double() for each in (pairs, expected))
        torch.testing.assert_close(ours, theirs, rtol=2 * eps, atol=2 * eps, equal_nan=True)
        assert store.itemsize > 2 or ours.isclose(theirs, 0, 0, equal_nan=True).double().mean() > 0.998
        exact = (1 - rate) * before[1].targets[index].double() + rate * before[1].source.double()
        finite = exact.isfinite()
        torch.testing.assert_close(pairs[1].targets[index].double()[finite], exact[finite], rtol=2 * eps, atol=4 * eps)
    for pair in pairs:
        if pair.mirror is not None:
            torch.testing.assert_close(pair.mirror, pair.targets[0].to(pair.mirror), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("target", "store", "live"),
    [
        *itertools.product(["sm_80"], cuda.BITS, cuda.BITS),
        *(("sm_90", *dtypes) for dtypes in [(F32, F32), (F32, BF16), (F32, torch.float16), (BF16, BF16)]),
    ],
    ids=str,
)
def test_the_generated_code_matches_foreach_in_bounds(target, store, live):
    for flag in (None, Flag(CPU)):
        pairs = sample(store, live, 2)
        before = copy.deepcopy(pairs)
        (program,) = launched(pairs, [0.1, 0.7], target, flag=flag)
        check(pairs, before, [0.1, 0.7], skips=flag is not None)
    assert flag.take(wait=True) in (1, 2, 3)
    assert program.asm["cubin"] and target in program.asm["ptx"]
    assert "ld.global.v" in program.asm["ptx"] and "st.global.v" in program.asm["ptx"]
    assert program.metadata.shared <= 4 * cuda.OPTIONS["num_warps"]  # One word for each warp's report.


def test_one_program_serves_any_number_of_averages_and_any_rates():
    rates, pairs = [0.3, 0.0, 1e-4, 1.0, 0.5], sample(F32, BF16, 5)
    before = copy.deepcopy(pairs)
    first, second = launched(pairs, rates)
    check(pairs, before, rates)
    assert first is second


def test_a_kernel_reads_the_sources_that_it_is_rebound_to():
    old = sample(F32, BF16)
    fused = cuda.Fused(old, None)
    pairs = [pair._replace(source=torch.randn(len(pair.source) + 1).to(BF16)[1:]) for pair in old]  # Misaligned.
    before = copy.deepcopy(pairs)
    assert fused.rebind([]) and fused.rebind([pair.source for pair in pairs])
    launched(pairs, [0.1], fused=fused)
    check(pairs, before, [0.1])


def test_it_compiles_for_rocm():
    (program,) = launched(sample(F32, BF16), [0.1], "gfx942")
    assert "dwordx4" in program.asm["amdgcn"]


@pytest.mark.parametrize(
    ("test", "without", "fault"),
    [
        ("part + index < left", "index >= 0", "out of bounds"),
        ("start + BLOCK <= left", "start < left", "out of bounds"),
        ("tl.load(row + _UNALIGNED) == 0", "left > 0", "misaligned"),
    ],
)
def test_the_executor_notices_a_test_that_is_removed(mutated, test, without, fault):
    with pytest.raises(ptx.Fault, match=fault):
        launched(sample(F32, F32), [0.1], module=mutated(cuda, test, without))


@pytest.fixture
def first_update(monkeypatch):
    """Gives the kernels that a pass chooses, if a module like `cuda` is the one for its device."""

    def update(module, store, live):
        def build(self, pairs, flag, build=module.Fused.__init__):
            driver.set_active(Driver(module, "sm_80", tensors_of(pairs, flag)))
            build(self, pairs, flag)

        monkeypatch.setattr(module.Fused, "__init__", build)
        monkeypatch.setattr(choice, "_import", lambda *names: module)
        average = torch.zeros(3, dtype=store)
        work = Pass([Pair([average], torch.full((3,), 4, dtype=live), True)], skips=True)
        work.run([0.25], 0)
        assert average.tolist() == [1, 1, 1]
        return work.names()

    return update


@pytest.mark.parametrize(("store", "live"), [(F32, F32), (F32, BF16), (BF16, BF16)], ids=str)
def test_the_generated_code_passes_its_trial(first_update, store, live):
    assert first_update(cuda, store, live) == {"triton"}


PLANTED_ERRORS = {
    "the source of a later row": ("rows[:, SOURCE] += before * self._source_size", "pass"),
    "the noise of a later row": ("rows[:, POSITION] += before", "pass"),
    "the mirror of a later row": ("rows[has_mirror, MIRROR] += before[has_mirror] * self._source_size", "pass"),
    "an unaligned leaf": ("np.bitwise_or.reduce(rows[:, SOURCE:], axis=1) % 16", "0"),
    "a mirror's edits": ("shown == _nearest(value, LIVE)", "shown == shown"),
    "the second rate": ("tl.where(n == 0, rate0, rate1)", "rate0"),
    "a live NaN": ("is_finite = tl.abs(live) <= largest", "is_finite = tl.abs(live) != float('inf')"),
    "an average that is NaN": ("tl.abs(value) <= largest", "tl.abs(value) != float('inf')"),
    "an infinite average without skipping": ("live, moved)", "moved, moved)"),
    "the pair that is reported": ("pair.place + 1, *", "1, *"),
}


@pytest.mark.parametrize("error", PLANTED_ERRORS)
def test_the_trial_catches_a_planted_error_and_foreach_runs(first_update, mutated, error):
    with pytest.warns(UserWarning, match="triton kernel (disagrees|cannot be built .Fault)"):
        assert first_update(mutated(cuda, *PLANTED_ERRORS[error]), BF16, BF16) == {"foreach"}
