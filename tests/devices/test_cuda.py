"""Everything that needs a GPU: `make test-cuda`. `make test-simulated` runs it on a simulated one."""

import pytest
import torch
from torch import nn

from emapytree import EMAPytree, PostHocEMA, functional
from emapytree.schedules import Constant, PowerFunction

from helpers import Reference, close, copied, may_lag, net, refused, run, same, shift, started

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("kernel")]

WIDTH = 3000  # So that kernels take long enough to race, and a layer exceeds a staging buffer.


def wide(dtype=torch.float32):
    return nn.Sequential(nn.Linear(WIDTH + 1, WIDTH), nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, 7)).to("cuda", dtype)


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
@may_lag
@pytest.mark.filterwarnings("ignore:.*the average lags")  # Only so long an average moves by less than its spacing.
def test_stochastic_rounding_is_unbiased_and_keeps_a_mask(dtype):
    tree = {"w": torch.ones(100_000, dtype=dtype).cuda(), "mask": torch.full((9,), -torch.inf, dtype=dtype).cuda()}
    ema = started(tree, 0.9997, dtype=dtype)
    tree["w"].fill_(2)
    for _ in range(100):
        ema.update()
    assert ema.weights(torch.float64)["w"].mean().item() == pytest.approx(2 - 0.9997**100, abs=3e-4)
    assert torch.equal(ema.weights()["mask"], tree["mask"])


@pytest.mark.parametrize("overlap", [False, True])
def test_update_never_synchronises_even_when_a_weight_has_moved(overlap, kernel):
    model = wide(torch.bfloat16)
    # To leave NaNs out, foreach waits once in each update.
    ema = started(model, overlap=overlap, on_nonfinite="propagate" if kernel == "foreach" else "skip")
    view = ema.ema_model
    ema.update()  # The kernel's one check of itself does wait for the device.
    torch.cuda.set_sync_debug_mode("error")
    try:
        ema.update()
        model[0].weight.data = model[0].weight.data.clone()
        ema.update()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    same(view, model)


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize("attached", [False, True])
def test_overlap_equals_the_synchronous_result(device, attached):
    model = wide()
    optimizer = torch.optim.SGD(model.parameters(), 1e-9)
    averages = [started(model, device=device, overlap=overlap) for overlap in (False, True)]
    for ema in averages if attached else ():
        ema.attach(optimizer)
    for _ in range(8):
        model(torch.randn(8, WIDTH + 1, device="cuda")).square().mean().backward()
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
    assert torch.cuda.max_memory_allocated() - before < model[0].weight.nbytes / 2


@pytest.mark.parametrize("dtypes", [(torch.bfloat16, torch.float32), (torch.float32, torch.float16)], ids=str)
def test_a_model_of_mixed_precision_is_swapped_and_written(dtypes):
    model = nn.Sequential(*(nn.Linear(4, 4).to("cuda", dtype) for dtype in dtypes))
    ema = started(model)
    run(ema, 1)
    live = copied(model)
    with ema.swapped():
        same(model, ema.weights())
    same(model, live)
    ema.copy_to()
    same(model, ema.weights())


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("dtype", [torch.uint32, torch.float8_e4m3fn], ids=str)
def test_dtypes_that_the_foreach_copy_lacks(dtype, overlap):
    def tree(value):
        return {"rare": torch.full((3,), value).to(dtype).cuda()}

    ema = started(tree(2), overlap=overlap)
    view = ema.ema_pytree
    ema.update(live := tree(4))
    with ema.swapped():
        for found in (ema.weights(), view, live):
            assert found["rare"].cpu().float().tolist() == [3 if dtype.is_floating_point else 4] * 3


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


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("live", [torch.bfloat16, torch.float16])
def test_a_view_stays_current_and_its_edits_reach_the_average(live, overlap):
    model, reference = wide(live), Reference()
    ema = started(model, overlap=overlap)
    reference.update(model)
    for step in range(3):
        ema.ema_model[0].weight.data[step] = reference.values["0.weight"][step] = 5
        run(ema, 1)
        reference.update(model)
    found = copied(ema.ema_model)
    same(found, ema.weights())
    close(ema.weights(torch.float32), reference.values)


@pytest.mark.parametrize("device", [None, "cpu"])
def test_overlap_on_a_tree_that_is_new_at_each_update(device):
    reference, ema = Reference(), None
    for step in range(6):
        weights = torch.randn(WIDTH, WIDTH, device="cuda")
        tree = {"w": weights.T if step > 3 else weights}  # Only rebound, and then planned again.
        reference.update(tree)
        ema = ema or EMAPytree(tree, schedule=0.5, overlap=True, device=device)
        ema.update(tree)
        weights.zero_()
    close(on_host(ema.weights()), on_host(reference.values))


def test_post_hoc_profiles_match_their_own_averages(tmp_path):
    model, widths = net().cuda(), (0.05, 0.1, 0.15, 0.2, 0.25)
    tracker = PostHocEMA(model, tmp_path, widths, snapshot_every=6)
    references = [Reference() for _ in widths]
    for step in range(1, 7):
        run(tracker, 1)
        for width, reference in zip(widths, references):
            reference.decay = PowerFunction(width)(step)
            reference.update(model)
    for width, reference in zip(widths, references):
        close(on_host(tracker.synthesize(width)), on_host(reference.values), 1e-4)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("live", [torch.float32, torch.bfloat16])
def test_on_nonfinite_finds_one_element(live, value):
    model = wide(live)
    ema = started(model, on_nonfinite="raise")
    run(ema, 1)
    model[0].weight.data[-1, -2] = value
    with refused(ema, FloatingPointError, r"'0\.weight'"):
        ema.update()


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("live", [torch.float32, torch.bfloat16])
def test_moving_to_the_host_leaves_nothing_on_the_device(live, overlap):
    before = torch.cuda.memory_allocated()
    model = wide(live)
    ema = started(model, overlap=overlap)
    view = ema.ema_model
    run(ema, 2)
    model.cpu()
    ema.cpu()
    assert torch.cuda.memory_allocated() <= before
    run(ema, 1)
    assert ema.ema_model is view
    same(view, ema.weights())


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("call", ["update", "skipped", "posthoc", "optimizer", "update_moving_average", "reset"])
def test_an_update_is_refused_during_capture_and_works_afterwards(call, tmp_path):
    model = net().cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    ema = PostHocEMA(model, tmp_path) if call == "posthoc" else started(model, update_every=1 + (call == "skipped"))
    handle = ema.attach(optimizer)
    if call != "optimizer":
        handle.remove()
    calls = {
        "optimizer": optimizer.step,
        "update_moving_average": lambda: ema.update_moving_average(None, model),
        "reset": lambda: ema.reset(),
    }
    with refused(ema, RuntimeError, r"after graph\.replay\(\)"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        calls.get(call, ema.update)()
    step = int(ema.step)
    handle.remove()
    ema.update()
    assert ema.step == step + 1


def test_a_captured_step_with_a_teacher_is_averaged_after_each_replay():
    model, x, reference = nn.Linear(8, 8).cuda(), torch.randn(4, 8, device="cuda"), Reference()
    ema, graph = started(model), torch.cuda.CUDAGraph()
    reference.update(model)
    ema(x)
    with torch.cuda.graph(graph):
        target = ema(x)
        shift(model, 1)
    for _ in range(3):
        graph.replay()
        close({"y": target}, {"y": x.double() @ reference.values["weight"].T + reference.values["bias"]}, 1e-4)
        ema.update()
        reference.update(model)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_teacher_is_not_first_called_during_capture():
    ema, x = started(nn.Linear(8, 8).to("cuda", torch.bfloat16)), torch.ones(8).to("cuda", torch.bfloat16)
    with refused(ema, RuntimeError, "once before the capture"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        ema(x)
    assert torch.equal(ema(x), ema.pytree(x))


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_teacher_can_be_captured_under_overlap():
    ema, x = started(nn.Linear(8, 8).cuda(), overlap=True), torch.ones(8, device="cuda")
    view = ema.ema_model
    view(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = view(x)
    run(ema, 1)
    graph.replay()
    torch.testing.assert_close(output, ema(x))


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_functional_update_is_captured_once_its_step_is_on_the_device():
    tree, graph = {"w": torch.zeros(3, device="cuda")}, torch.cuda.CUDAGraph()
    state = functional.init(tree)
    with pytest.raises(RuntimeError, match=r"\.cuda\(\)"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        functional.update(state, tree)
    state["step"] = state["step"].cuda()
    with torch.cuda.graph(graph):
        new = functional.update(state, tree, schedule=PowerFunction(gamma=0))  # A plain mean.
        state["step"].copy_(new["step"])
        state["average"]["w"].copy_(new["average"]["w"])
    for _ in range(5):
        tree["w"] += 1
        graph.replay()
    assert state["average"]["w"].tolist() == pytest.approx([3] * 3)


def test_a_teacher_and_an_average_in_compiled_graphs():
    model, x = nn.Linear(8, 8).cuda(), torch.randn(4, 8, device="cuda")
    ema, state = EMAPytree(model, schedule=0.5), functional.init(model.state_dict())
    teacher, update = (torch.compile(call, fullgraph=True) for call in (lambda x: ema(x), functional.update))
    for _ in range(3):
        run(ema, 1)
        state = update(state, model.state_dict(), schedule=0.5)
        close({"y": teacher(x)}, {"y": nn.functional.linear(x, **functional.average(state))}, 1e-4)
