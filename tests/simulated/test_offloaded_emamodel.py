"""`compat.EMAModel` as diffusers' scripts drive it with `--offload_ema`."""

import itertools

import pytest
import torch
from diffusers.training_utils import EMAModel as Original

from emapytree import EMAPytree
from emapytree.compat import EMAModel

from helpers import interrupted, net, shift


def offloaded_step(machine, ema, parameters):
    """Returns the operations on the device between the two moves."""
    ema.to(device="cuda", non_blocking=True)
    machine.operations.clear()
    machine.waits = 0
    ema.step(parameters)
    count = machine.operations.total()
    assert not machine.waits
    ema.to(device="cpu", non_blocking=True)
    torch.cuda.synchronize()
    return count


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_step_plans_nothing_and_takes_no_more_operations_than_the_originals(
    machine, monkeypatch, foreach, frozen, dtype
):
    monkeypatch.delattr(EMAPytree, "__init__")
    model = net().to(dtype)
    model[0].requires_grad_(not frozen)
    ours, theirs = (kind(model.parameters(), foreach=foreach) for kind in (EMAModel, Original))
    exact = Original(model.parameters())
    exact.to("cuda", torch.float64)
    model.cuda()
    for ema in (ours, theirs):
        ema.pin_memory()
    for _ in range(4):
        shift(model)
        exact.step(model.parameters())
        found, most = (offloaded_step(machine, ema, model.parameters()) for ema in (ours, theirs))
        assert 0 < found <= most
    assert (ours.optimization_step, ours.cur_decay_value) == (4, exact.cur_decay_value)
    torch.testing.assert_close([p.float() for p in ours.shadow_params], [p.cpu().float() for p in exact.shadow_params])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_an_average_that_stays_has_the_same_bits_and_the_fused_kernel(machine, dtype):
    model = net().to(dtype)
    moving, staying = (EMAModel(model.parameters(), min_decay=0.9) for _ in range(2))
    model.cuda()
    staying.to("cuda")
    for _ in range(4):
        shift(model)
        offloaded_step(machine, moving, model.parameters())
        staying.step(model.parameters())
    assert machine.operations["triton"] == 1
    torch.testing.assert_close(moving.shadow_params, [p.cpu() for p in staying.shadow_params], rtol=0, atol=0)


def test_an_interrupted_step_after_a_move_is_applied_and_counted_or_neither(machine):
    for line in itertools.count(0, 2):
        weights = [torch.zeros(1, dtype=dtype, requires_grad=True) for dtype in (torch.half, torch.half, torch.float)]
        ema = EMAModel(weights, decay=0.5, min_decay=0.5)
        ema.optimization_step = 2
        ema.to("cuda")
        weights = [(weight.detach() + 4).cuda().requires_grad_() for weight in weights]
        if not interrupted(lambda ema=ema, weights=weights: ema.step(weights), line):
            break
        assert [ema.optimization_step, *(p.item() for p in ema.shadow_params)] in ([2, 0, 0, 0], [3, 2, 2, 2])
    assert line > 20
