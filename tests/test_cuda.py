"""Everything that needs a GPU: `make test-cuda`."""

import pytest
import torch
from torch import nn

from emapytree import EMAPytree
from emapytree.schedules import Constant

from helpers import Reference, close, copied, net, run, same, shift, started

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("kernel")]


def wide(dtype=torch.float32):
    return nn.Sequential(nn.Linear(3001, 3000), nn.BatchNorm1d(3000), nn.Linear(3000, 7)).to("cuda", dtype)


def on_host(weights):
    return {key: value.cpu() for key, value in weights.items()}


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize("live", [torch.float32, torch.bfloat16, torch.float16])
def test_the_average_matches_float64(live, device, kernel):
    model, reference = wide(live), Reference(0.9)
    ema = EMAPytree(model, schedule=Constant(0.9), device=device)
    for _ in range(5):
        run(ema, 1)
        reference.update(model)
    close(on_host(ema.weights(torch.float32)), on_host(reference.values))
    assert ("kernel=triton" in repr(ema)) == (kernel != "foreach" and device is None)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_stochastic_rounding_is_unbiased_and_keeps_a_mask(dtype):
    tree = {"w": torch.ones(100_000, dtype=dtype).cuda(), "mask": torch.full((9,), -torch.inf, dtype=dtype).cuda()}
    ema = started(tree, 0.9999, dtype=dtype)
    tree["w"].fill_(2)
    for _ in range(1000):
        ema.update()
    assert ema.weights(torch.float64)["w"].mean().item() == pytest.approx(1.09517, abs=1e-3)
    assert torch.equal(ema.weights()["mask"], tree["mask"])


@pytest.mark.parametrize("overlap", [False, True])
def test_update_never_synchronises_even_to_plan_again(overlap):
    model = wide(torch.bfloat16)
    ema = started(model, overlap=overlap)
    ema.update()  # The kernel's one check of itself does wait for the device.
    torch.cuda.set_sync_debug_mode("error")
    try:
        ema.update()
        model[0].weight.data = model[0].weight.data.clone()
        ema.update()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    same(ema.weights(), model)


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize("attached", [False, True])
def test_overlap_equals_the_synchronous_result(device, attached):
    model = wide()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    averages = [started(model, device=device, overlap=overlap) for overlap in (False, True)]
    for ema in averages if attached else ():
        ema.attach(optimizer)
    for _ in range(8):
        model(torch.randn(8, 3001, device="cuda")).square().mean().backward()
        optimizer.step()
        for ema in () if attached else averages:
            ema.update()
        optimizer.zero_grad() if attached else shift(model)
    same(*averages)


def test_offload_and_its_swap_put_no_second_model_on_the_device():
    model = wide()
    shift(model)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    ema = started(model, device="cpu")
    ema.update()
    with ema.swapped():
        pass
    assert torch.cuda.max_memory_allocated() - before < 2**20


def test_a_loaded_average_follows_the_model_and_may_span_devices():
    model = net()
    ema, state = EMAPytree(model, schedule=Constant(0.5)), copied(started(model))
    ema.load_state_dict(state)
    model[0].cuda()
    shift(model, 2)
    ema.update()
    weights = ema.weights()
    assert (weights["0.bias"].is_cuda, weights["3.bias"].is_cuda) == (True, False)
    torch.testing.assert_close(weights["0.bias"].cpu(), state["average/0/bias"] + 1)
