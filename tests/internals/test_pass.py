"""What a `Pass` promises on every kernel: mirrors, new sources, the look for NaNs, and interrupts."""

import math
import weakref

import pytest
import torch

from emapytree._kernels import Pair, Pass, batch, cpu, threads

from helpers import interrupted

FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
SIZES = [1, 0, 17, cpu.BLOCK + 5, 3]
pytestmark = pytest.mark.usefixtures("kernel")


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(batch, "CPU_ELEMENTS", 20_000)


def sources(dtype=torch.float32):
    """Flat ones, one in another order, and one with gaps, which no fused kernel takes."""
    flat = [torch.randn(size).to(dtype) for size in SIZES]
    return [*flat, torch.randn(150, 200).to(dtype).T, torch.randn(40_002).to(dtype)[1::2]]


def pairs_of(live, store=torch.float32, mirror=None, copies=1):
    averages = [[source.to(store, copy=True).normal_() for _ in range(copies)] for source in live]
    return [
        Pair(targets, source, True, 99 * place, mirror and targets[0].to(mirror, copy=True))
        for place, (targets, source) in enumerate(zip(averages, live))
    ]


def joined(tensors):
    return torch.cat([tensor.double().flatten() for tensor in tensors])


def averages(pairs, index=0):
    return joined(pair.targets[index] for pair in pairs)


def identical(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("store", FLOATS)
@pytest.mark.parametrize(("live", "shown"), [*zip(FLOATS, FLOATS), (torch.float32, torch.bfloat16)])
@pytest.mark.parametrize("skips", [True, False])
def test_a_mirrors_edits_replace_the_average_and_it_is_written_again(store, live, shown, skips):
    pairs = pairs_of(sources(live), store, shown, copies=2)
    pairs[2] = pairs[2]._replace(mirror=None)
    # Ties in both half precisions, what overflows them, and a NaN whose rounding could carry into its sign.
    special = [1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1 + 2**-8 + 2**-40, 3.4e38, -math.inf, 1e-40, -0.0]
    pairs[3].targets[0][:8] = torch.tensor(special, dtype=torch.float64)
    pairs[3].targets[0][8:10] = torch.full((2,), 2**31 - 1, dtype=torch.int32).view(torch.float32)
    pairs[3].mirror.copy_(pairs[3].targets[0])
    plain = [pair._replace(targets=[t.clone() for t in pair.targets], mirror=None) for pair in pairs]
    edits = [(0, 0, 77.0), (3, 9, 0.0), (3, 10, math.nan), (3, -1, math.inf), (5, 7, 77.0), (6, -1, 77.0)]
    for place, index, value in edits:
        pairs[place].mirror[index] = plain[place].targets[0][index] = value
    before, work, reference = joined(pair.source for pair in pairs), Pass(pairs, skips), Pass(plain, skips)
    for seed, rates in enumerate([[0.1, 0.2], [0.0, 0.0], [0.7, 0.1], [1.0, 1.0]]):
        work.run(rates, seed)
        reference.run(rates, seed)
        for index in range(2):
            identical(averages(pairs, index), averages(plain, index))
        for pair in pairs[:2] + pairs[3:]:
            identical(pair.mirror, pair.targets[0].to(shown))
    identical(joined(pair.source for pair in pairs), before)


@pytest.mark.parametrize("store", FLOATS)
@pytest.mark.parametrize("live", FLOATS)
@pytest.mark.parametrize("where", ["source", "mirror", "average"])
def test_no_bits_of_a_nan_are_rounded_into_a_number(store, live, where):
    pair = pairs_of([torch.ones(66, dtype=live)], store, live)[0]
    tensor = {"source": pair.source, "mirror": pair.mirror, "average": pair.targets[0]}[where]
    bits = tensor.view(getattr(torch, f"int{8 * tensor.itemsize}"))
    tensor.fill_(math.inf)
    bits[::3], bits[1::3], bits[2::3] = -1, torch.iinfo(bits.dtype).max, bits[2::3] + 1
    if where == "average":
        pair.mirror.copy_(tensor)
    if where == "source":
        pair.targets[0][:33] = pair.mirror[:33] = math.inf  # These would take any other live value as it is.
    Pass([pair], skips=False).run([0.1], 0)
    assert pair.targets[0].isnan().all() and pair.mirror.isnan().all()


@pytest.mark.parametrize("skips", [True, False])
@pytest.mark.parametrize("live", [torch.float32, torch.bfloat16])
def test_new_sources_are_read_and_old_ones_freed(live, skips):
    counter = torch.tensor(0)
    work = Pass([*pairs_of(sources(live)), Pair([counter], torch.tensor(0), False)], skips)
    expected = averages(work.pairs[:-1])
    for step, rate in enumerate([0.25, 0.25, 1.0, 0.25, 0.25, 0.25]):
        old = [weakref.ref(source) for source in work.sources]
        new = [*sources(live), torch.tensor(step)]
        if step % 2:
            work.rebind([])
            assert not any(reference() is not None for reference in old)
        work.rebind(new)
        assert not any(reference() is not None for reference in old)
        assert work.find_nonfinite() is None
        work.run([rate], step)
        expected = expected.lerp(joined(new[:-1]), rate)
        torch.testing.assert_close(averages(work.pairs[:-1]), expected, rtol=0, atol=1e-6)
        assert counter == step and [id(pair.source) for pair in work.pairs] == list(map(id, new))
        del new


def test_a_new_source_may_be_misaligned_or_lazily_negated():
    misaligned = torch.frombuffer(bytearray(5), dtype=torch.float32, offset=1).fill_(4)
    for source in (misaligned, torch.tensor([-4j]).conj().imag):
        average = torch.zeros(1)
        work = Pass([Pair([average], torch.zeros(1), True)], skips=True)
        work.run([0.25], 0)
        work.rebind([source])
        work.run([0.25], 1)
        assert average == 1 and work.names() == {"foreach"}


@pytest.mark.parametrize("live", FLOATS)
@pytest.mark.parametrize("has_run", [False, True])
def test_the_first_source_with_a_new_nan_or_infinity_is_found(live, has_run):
    pairs = [*pairs_of(sources(live), live), Pair([torch.zeros(2)], torch.zeros(2), False)]
    for place in (2, 6):  # A mask, and values whose sum overflows.
        for tensor in (pairs[place].source, pairs[place].targets[0]):
            tensor.fill_(torch.finfo(live).max)[1] = -math.inf
    work = Pass(pairs, skips=False)
    if has_run:
        work.run([0.1], 0)
    for place in (0, 2, 3, 5, 6, 7):
        source = pairs[place].source
        for index in (0, -1):
            for bad in (math.nan, math.inf):
                assert work.find_nonfinite() is None
                good, source[index] = source[index].clone(), bad
                assert work.find_nonfinite() == place
                source[index] = good
    pairs[7].source[0] = pairs[3].source[0] = math.nan
    assert work.find_nonfinite() == 3


@pytest.mark.parametrize("store", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("mixed", [False, True], ids=["flat", "mixed"])
def test_an_update_interrupted_anywhere_is_finished_with_nothing_applied_twice(store, mixed, monkeypatch):
    monkeypatch.setattr(batch, "CPU_ELEMENTS", 5)
    live = [torch.randn(5).half(), torch.randn(4).half()[:: 1 + mixed]]
    pairs = pairs_of(live, store, torch.float16, copies=2)
    pairs[1].mirror[0] = math.inf  # It makes its pair a suspect only until the update has mended it.
    pairs += [Pair([torch.tensor(0)], torch.tensor(1), False)] * mixed
    assert finishes_exactly(pairs, [0.1, 0.2]) > 5


def test_an_interrupt_among_threads_of_our_own_applies_nothing_twice(monkeypatch):
    monkeypatch.setattr(threads, "_team", None)
    monkeypatch.setattr(batch, "CPU_ELEMENTS", 2**20)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert finishes_exactly(pairs_of([torch.randn(24 * cpu.BLOCK)]), [0.1]) > 5


def finishes_exactly(pairs, rates):
    """Interrupt one update at each point in turn, and return how many there were."""
    written = [tensor for pair in pairs for tensor in (*pair.targets, pair.mirror) if tensor is not None]
    start, work = [tensor.clone() for tensor in written], Pass(pairs, skips=True)
    work.run(rates, 3)
    expected, point = [tensor.clone() for tensor in written], 0
    while True:
        for tensor, values in zip(written, start):
            tensor.copy_(values)
        done = []
        if not interrupted(lambda done=done: work.run(rates, 3, done, True), point, every_event=True):
            return point
        work.run(rates, 3, done, True)
        assert all(map(torch.equal, written, expected)), point
        point += 1
