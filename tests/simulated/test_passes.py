"""What a `Pass` asks of a device: its waits, how it reports what was skipped, and the uploads of its table."""

import math

import pytest
import torch

from emapytree._kernels import Pair, Pass, cuda
from emapytree._kernels.flag import UPDATES_PER_DOWNLOAD

pytestmark = pytest.mark.usefixtures("machine")


def mixed(device="cuda", home=None):
    """Two dtypes, a mask, a mirror, a float that is copied, and a counter. The averages are on `home`."""

    def pair(dtype, store, averaged=True):
        return Pair(
            [torch.ones(5, dtype=store, device=home or device)], torch.full((5,), 3).to(device, dtype), averaged
        )

    pairs = [pair(dtype, torch.float32) for dtype in (torch.float32, torch.float32, torch.bfloat16)]
    pairs[0].source[0] = pairs[0].targets[0][0] = -math.inf
    pairs[2] = pairs[2]._replace(mirror=pairs[2].targets[0].bfloat16())
    return [*pairs, pair(torch.float32, torch.float32, False), pair(torch.int64, torch.int64, False)]


@pytest.mark.parametrize("device", ["cuda", "mps"])
@pytest.mark.parametrize("skips", [True, False])
def test_only_the_look_of_foreach_waits_and_only_once(machine, kernel, device, skips):
    pairs = mixed(device)
    work = Pass(pairs, skips)
    work.run([0.25], 0)
    has_fused_kernel = kernel != "foreach" and device == "cuda"
    for seed in range(UPDATES_PER_DOWNLOAD + 2):
        pairs[1].source[0] = math.nan if seed == 2 else 3
        machine.waits = 0
        work.run([0.25], seed)
        work.take_skipped(wait=False)
        assert machine.waits == (skips and not has_fused_kernel)
    assert pairs[0].targets[0].tolist() == pytest.approx([-math.inf] + [3 - 2 * 0.75 ** (seed + 2)] * 4)
    assert math.isnan(pairs[1].targets[0].tolist()[0]) != skips


@pytest.mark.parametrize(("device", "home"), [("cuda", None), ("mps", None), ("cuda", "cpu"), ("cuda:1", "cuda:2")])
@pytest.mark.parametrize("wait", [True, False])
@pytest.mark.parametrize("place", [2, 3], ids=["averaged", "copied"])
def test_a_device_reports_a_skipped_pair_once(kernel, device, home, wait, place):
    pairs = mixed(device, home)
    work = Pass(pairs, skips=True)
    reports = []
    for seed in range(1 if wait else UPDATES_PER_DOWNLOAD + 2):
        pairs[place].source[1] = 3 if seed else math.nan
        work.run([0.25], seed)
        reports.append(work.take_skipped(wait))
    assert [report for report in reports if report is not None] == [place]
    assert work.take_skipped(wait=True) is None
    assert all(map(math.isfinite, pairs[place].targets[0].tolist()))


def test_a_report_comes_from_an_update_on_another_stream():
    pairs = mixed()
    pairs[1].source[0] = math.nan
    work, side, reports = Pass(pairs, skips=True), torch.cuda.Stream(), set()
    side.wait_stream(torch.cuda.current_stream())
    for seed in range(UPDATES_PER_DOWNLOAD + 1):
        with torch.cuda.stream(side):
            work.run([0.25], seed)
        reports.add(work.take_skipped(wait=False))
    torch.cuda.synchronize()
    assert reports == {None, 1}


def test_a_rebound_leaf_uploads_only_its_own_rows(machine, monkeypatch):
    rates = [0.25] * (cuda.AVERAGES_PER_LAUNCH + 1)
    live = [torch.zeros(cuda.ROW_ELEMENTS + 1, device="cuda") for _ in range(3)]
    work = Pass([Pair([source.clone() for _ in rates], source, True) for source in live], skips=True)
    work.run(rates, 0)
    uploads, from_numpy = [], torch.from_numpy
    monkeypatch.setattr(torch, "from_numpy", lambda rows: uploads.append(len(rows)) or from_numpy(rows))
    machine.waits = 0
    work.rebind([live[0], live[1] + 4, live[2]])
    work.run(rates, 1)
    assert uploads == [2, 2] and not machine.waits
    for pair, value in zip(work.pairs, (0, 1, 0)):
        assert all((target == value).all() for target in pair.targets)
