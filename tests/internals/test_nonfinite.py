"""What every kernel does with NaNs and infinities, against the rules written out in float64."""

import itertools
import math

import pytest
import torch

from emapytree._kernels import Pair, Pass, batch

F32, F64, BF16, F16 = FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
VALUES = [1.5, -2.0, math.inf, -math.inf, math.nan]
pytestmark = pytest.mark.usefixtures("kernel")


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(batch, "CPU_ELEMENTS", 5000)


def expected(old, live, rate, skips, copies):
    if skips and not math.isfinite(live):
        return old
    if copies or math.isinf(old) or (skips and math.isnan(old)):
        return live
    return old + rate * (live - old)


def near(found, values, dtype):
    values = torch.as_tensor(values, dtype=F64)
    torch.testing.assert_close(found.double(), values, rtol=0, atol=2 * torch.finfo(dtype).eps, equal_nan=True)


def plain_pairs(shapes=((3,), (), (4, 2), (9001,), (5,)), store=F32, live=F32):
    return [Pair([torch.ones(shape, dtype=store)], torch.full(shape, 3.0, dtype=live), True) for shape in shapes]


@pytest.mark.parametrize("skips", [True, False])
@pytest.mark.parametrize("rates", [[0.25, 0.125], [0.75, 0.25], [1.0, 1.0]], ids=str)
@pytest.mark.parametrize(("store", "live"), list(itertools.product(FLOATS, FLOATS)), ids=str)
def test_each_average_meets_each_live_value(store, live, rates, skips):
    cases = list(itertools.product(VALUES, VALUES)) * 3  # Enough for a kernel's vector loop and its tail.
    olds, lives = (torch.tensor(column) for column in zip(*cases))
    sources = [lives.to(live), lives.to(live), lives.to(live).repeat_interleave(2)[::2]]
    pairs = [Pair([olds.to(store, copy=True) for _ in rates], source, True) for source in sources]
    pairs[1] = pairs[1]._replace(mirror=olds.to(live, copy=True))
    work = Pass(pairs, skips)
    work.run(rates, 0)
    for index, rate in enumerate(rates):
        for pair in pairs:
            near(pair.targets[index], [expected(*case, rate, skips, min(rates) == 1) for case in cases], store)
    near(pairs[1].mirror, pairs[1].targets[0].to(live), live)
    assert (work.take_skipped(wait=False) is not None) == skips


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("rate", [0.25, 1.0])
@pytest.mark.parametrize(("store", "live"), [(F32, F32), (F32, BF16), (BF16, F16)], ids=str)
def test_a_bad_step_is_left_out_and_named_once_after_the_model_is_restored(store, live, rate, bad):
    for place in range(5):
        pairs = plain_pairs(store=store, live=live)
        work = Pass(pairs, skips=True)
        work.run([0.5], 0)
        assert work.take_skipped(wait=False) is None
        pairs[place].source.view(-1)[-1] = bad
        work.run([rate], 1)
        pairs[place].source.view(-1)[-1] = 3
        assert [work.take_skipped(wait=False), work.take_skipped(wait=True)] == [place, None]
        for index, pair in enumerate(pairs):
            values = torch.full(pair.source.shape, 2 + rate)
            values.view(-1)[-1] -= rate * (index == place)
            near(pair.targets[0], values, store)


def test_a_report_outlasts_a_change_of_kernels():
    pairs = plain_pairs()
    work = Pass(pairs, skips=True)
    pairs[2].source[0, 0] = math.nan
    work.run([0.25], 0)
    work.rebind([torch.ones_like(pair.source) for pair in pairs])
    work.run([1.0], 1)
    assert work.take_skipped(wait=False) == 2


@pytest.mark.parametrize("skips", [True, False])
@pytest.mark.parametrize("store", [F32, F16])
def test_a_mask_stays_and_is_never_reported_until_it_is_lifted(store, skips):
    pairs = plain_pairs(store=store)
    pairs[0].source[0] = pairs[0].targets[0][0] = -math.inf
    pairs[4].source[:] = pairs[4].targets[0][:] = -math.inf
    work = Pass(pairs, skips)
    for seed, rate in enumerate([0.25, 0.25, 0.0, 1.0, 0.25]):
        work.run([rate], seed)
    assert pairs[0].targets[0].tolist() == [-math.inf, 3, 3] and pairs[4].targets[0].isneginf().all()
    for value, average in ((7, 7), (11, 8)):
        pairs[4].source.fill_(value)
        work.run([0.25], 0)
        assert pairs[4].targets[0].tolist() == [average] * 5
    assert work.take_skipped(wait=True) is None


def test_a_weight_that_is_masked_in_mid_run_keeps_its_average():
    pairs = plain_pairs()
    work = Pass(pairs, skips=True)
    work.run([0.25], 0)
    pairs[3].source[7] = -math.inf
    for seed in range(3):
        work.run([0.25], seed)
    assert pairs[3].targets[0][6:9].tolist() == [3 - 2 * 0.75**4, 1.5, 3 - 2 * 0.75**4]


@pytest.mark.parametrize("dtype", [*FLOATS, torch.float8_e5m2], ids=str)
@pytest.mark.parametrize("rate", [0.0, 0.25, 1.0])
@pytest.mark.parametrize("skips", [True, False])
def test_a_pair_that_is_not_averaged_takes_infinities_but_no_nan(dtype, rate, skips):
    copied = Pair([torch.ones(3).to(dtype)], torch.tensor([2, math.inf, -math.inf]).to(dtype), False)
    work = Pass([Pair([torch.ones(2).to(dtype)], torch.ones(2).to(dtype), False), copied], skips)
    work.run([rate], 0)
    assert work.take_skipped(wait=True) is None
    copied.source.copy_(torch.tensor([math.nan, 4, -math.inf]))
    work.run([rate], 1)
    near(copied.targets[0], [2 if skips else math.nan, 4, -math.inf], F64)
    assert work.take_skipped(wait=True) == (1 if skips else None)


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128], ids=str)
@pytest.mark.parametrize("skips", [True, False])
def test_a_complex_number_is_one_element(dtype, skips):
    mask = complex(-math.inf, 0)
    average = torch.tensor([4j, 4j, mask, mask], dtype=dtype)
    live = torch.tensor([4, complex(4, -math.inf), mask, -1j], dtype=dtype).conj()
    work = Pass([Pair([average], live, True)], skips)
    work.run([0.25], 0)
    assert average.tolist() == [1 + 3j, 4j if skips else complex(1, math.inf), mask, 1j]
    assert work.take_skipped(wait=True) == (0 if skips else None)


def test_finite_values_whose_sum_overflows_are_averaged():
    pair = Pair([torch.zeros(64)], torch.full((64,), 2.0**15, dtype=F16), True)
    work = Pass([pair], skips=True)
    work.run([0.25], 0)
    assert pair.targets[0].tolist() == [2.0**13] * 64 and work.take_skipped(wait=True) is None
