"""What a device without a fused kernel is asked to do, counted on meta tensors, and that it gives the right values."""

import math
import weakref

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from emapytree._kernels import Pair, Pass, batch, nonfinite

F32, BF16 = torch.float32, torch.bfloat16


class Meter(TorchDispatchMode):
    """Counts the operations that are not views, and the most bytes that new tensors held at once."""

    def __init__(self):
        super().__init__()
        self.operations = self.held = self.peak = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        given = {t.untyped_storage()._cdata for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)}
        made = [t.untyped_storage() for t in tree_leaves(result) if isinstance(t, torch.Tensor)]
        made = [storage for storage in made if storage._cdata not in given]
        self.operations += bool(made) or not function.is_view
        for storage in made:
            self.hold(storage.nbytes())
            weakref.finalize(storage, self.hold, -storage.nbytes())
        return result

    def hold(self, count):
        self.held += count
        self.peak = max(self.peak, self.held)


@pytest.fixture(scope="module")
def billion():
    layer = nn.TransformerEncoderLayer(2048, 32, 8192, device="meta")
    shapes = [parameter.shape for parameter in layer.parameters()] * 20
    assert sum(shape.numel() for shape in shapes) > 10**9
    return shapes


def on_meta(shapes, live=F32, store=F32, copies=1, mirror=False):
    def new(shape, dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    averaged = store.is_floating_point
    return [
        Pair([new(s, store) for _ in range(copies)], new(s, live), averaged, 0, new(s, live) if mirror else None)
        for s in shapes
    ]


def measured(pairs, rates):
    work = Pass(pairs, skips=True)
    work.run(rates, 0)
    with Meter() as meter:
        work.run(rates, 0)
    assert meter.peak <= 256 * 2**20
    return meter.operations


@pytest.mark.parametrize(
    ("options", "most"),
    [
        ({}, 10),
        ({"live": BF16}, 150),
        ({"live": BF16, "store": BF16}, 1000),
        ({"live": BF16, "mirror": True}, 700),
    ],
    ids=["fp32", "from bf16", "into bf16", "with a view"],
)
def test_a_billion_parameters_take_few_operations_and_bounded_memory(billion, options, most):
    assert 0 < measured(on_meta(billion, **options), [0.001]) <= most


@pytest.mark.parametrize("options", [{}, {"live": BF16, "mirror": True}, {"live": BF16, "store": torch.float16}])
@pytest.mark.parametrize("rates", [[0.01, 0.6, 0.1], [1.0, 1.0, 1.0]])
def test_more_leaves_take_no_more_operations(options, rates):
    def operations(count):
        counters = on_meta([()] * count, torch.int64, torch.int64)
        return measured(on_meta([(4, 4)] * count, copies=len(rates), **options) + counters, rates)

    assert operations(2) == operations(30)


@pytest.fixture
def as_on_a_device(monkeypatch):
    """CPU tensors take the branches that a device's do. Gives the list of reads that would wait for it."""
    waits = []
    monkeypatch.setenv("EMAPYTREE_KERNEL", "foreach")
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    monkeypatch.setattr(batch, "DEVICE_BYTES", 4000)
    for name in ("item", "tolist", "__bool__"):
        read = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda self, read=read: waits.append(read) or read(self))
    return waits


def test_the_look_for_nans_takes_a_few_operations_and_one_wait(as_on_a_device):
    def look(count, mask):
        sources = [torch.ones(3, dtype=dtype) for dtype in (F32, BF16, torch.int64) for _ in range(count)]
        sources[0][0] = mask
        work = Pass([Pair([source.clone()], source, source.is_floating_point()) for source in sources], skips=False)
        as_on_a_device.clear()
        with Meter() as meter:
            assert work.find_nonfinite() is None
        assert len(as_on_a_device) == 1 + bool(mask)  # A suspect costs a second wait.
        sources[count + 1][2] = math.nan
        assert work.find_nonfinite() == count + 1
        return meter.operations

    assert look(2, 0) == look(50, 0) <= 10
    assert look(2, -math.inf) == look(50, -math.inf) <= 20


def test_a_norm_that_overflows_is_only_a_suspect(as_on_a_device):
    huge = torch.full((9,), 6e4).half()
    assert nonfinite.suspects([([7], [huge])]) == {7}
    assert Pass([Pair([torch.zeros(9)], huge, True)], skips=False).find_nonfinite() is None
