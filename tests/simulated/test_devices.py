"""What only a simulation can count or see, and proof that it sees it."""

import pytest
import torch
from torch import nn

from emapytree import EMAPytree, PostHocEMA, functional
from emapytree._kernels import choice, staging
from emapytree._update import overlap as background
from emapytree._update import plan

import test_cuda
from helpers import Reference, close, net, run, shift, started


def layers(count):
    """With integer buffers."""
    return nn.Sequential(*(nn.BatchNorm1d(4) for _ in range(count))).to("cuda", torch.bfloat16)


def with_view(ema):
    assert ema.ema_model is not ema.pytree
    return ema


AVERAGES = {
    "plain": (lambda model, folder: started(model), 2),
    "into bfloat16": (lambda model, folder: started(model, dtype=torch.bfloat16), 2),
    "with a view": (lambda model, folder: with_view(started(model)), 2),
    "overlapped": (lambda model, folder: started(model, overlap=True), 4),
    "on_nonfinite": (lambda model, folder: started(model, on_nonfinite="raise"), 10),
    "four profiles": (lambda model, folder: PostHocEMA(model, folder, (0.05, 0.1, 0.15, 0.2)), 2),
}


@pytest.mark.parametrize("kind", AVERAGES)
def test_an_update_is_a_few_operations_whatever_the_number_of_leaves(machine, kernel, kind, tmp_path):
    def counted(count):
        ema = build(layers(count), tmp_path)
        run(ema, 3)
        machine.operations.clear()
        machine.waits = 0
        ema.update()
        assert machine.waits == (kind == "on_nonfinite" or kernel == "foreach")
        return machine.operations.copy()

    build, most = AVERAGES[kind]
    operations = counted(12)
    assert operations == counted(2)
    assert kernel == "foreach" or (operations["triton"] == 1 and operations.total() <= most)


@pytest.mark.parametrize("options", [{}, {"overlap": True}, {"device": "cpu"}])
def test_a_rebuilt_tree_keeps_its_buffers_and_takes_no_more_operations(machine, options, monkeypatch):
    def counted(count):
        trees = [{key: torch.randn(4, device="cuda") for key in range(count)} for _ in range(4)]
        ema = started(trees[0], **options)
        ema.update(trees[1])
        machine.operations.clear()
        with monkeypatch.context() as patch:
            patch.delattr(staging, "buffer_like")
            ema.update(trees[2])
        return machine.operations.total()

    assert counted(2) == counted(20) <= 3


@pytest.mark.parametrize("device", [None, "cpu"])
def test_a_rank_touches_no_gpu_but_its_own(machine, device):
    torch.cuda.set_device(3)
    ema = started(net().cuda(), device=device, overlap=True)
    run(ema, 2)
    ema.weights()
    assert machine.contexts == {torch.device("cuda", 3)}


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("device", [None, "cuda:2"])
def test_a_model_may_span_gpus_that_are_not_the_current_one(machine, kernel, device, overlap):
    model, reference = net().to("cuda:1"), Reference()
    model[3].to("cuda:2")
    ema = EMAPytree(model, schedule=0.5, device=device, overlap=overlap)
    for _ in range(3):
        run(ema, 1)
        reference.update(model)
    close(test_cuda.on_host(ema.weights()), test_cuda.on_host(reference.values))


def freed_on_another_stream():
    ema, other = started(net().cuda(), overlap=True, on_nonfinite="propagate"), torch.cuda.Stream()
    run(ema, 1)
    other.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(other):
        ema.overlap = False
    torch.cuda.synchronize()


def test_a_snapshot_outlasts_the_side_streams_reads_wherever_it_is_freed(machine):
    freed_on_another_stream()
    assert not machine.faults


def overlapped(device=None):
    ema = started(test_cuda.wide(), overlap=True, device=device)
    run(ema, 2)
    ema.weights()


@pytest.mark.parametrize(
    ("module", "removed", "scenario", "fault"),
    [
        (background, "stream.wait_stream(torch.cuda.current_stream(device))", overlapped, "race"),
        (background, "torch.cuda.current_stream(device).wait_stream(stream)", overlapped, "race"),
        (background, "event.synchronize()", lambda: overlapped("cpu"), "race: the host"),
        (background, "tensor.record_stream(self._streams[tensor.device])", freed_on_another_stream, "early free"),
        (staging, "event.synchronize()", lambda: started(test_cuda.wide(), device="cpu"), "race: the host"),
    ],
    ids=["the side stream's wait", "the wait for it", "the worker's wait", "record_stream", "staging's wait"],
)
def test_the_simulation_notices_what_is_removed(machine, mutated, monkeypatch, module, removed, scenario, fault):
    owner, name = (plan, "Overlapped") if module is background else (choice, "Staged")
    monkeypatch.setattr(owner, name, getattr(mutated(module, removed, "pass"), name))
    scenario()
    assert any(found.startswith(fault) for found in machine.faults)
    machine.faults.clear()


def test_the_simulation_notices_a_worker_on_the_wrong_gpu(machine, mutated, monkeypatch):
    monkeypatch.setattr(plan, "Overlapped", mutated(background, "torch.cuda.set_device(self._gpu)", "pass").Overlapped)
    with pytest.raises(AssertionError):
        test_a_rank_touches_no_gpu_but_its_own(machine, "cpu")


@pytest.mark.parametrize("options", [{}, {"overlap": True}, {"overlap": True, "device": "cpu"}, {"ema_pytree": ...}])
def test_mps_handles_are_not_taken_for_addresses(machine, options):
    model, reference = net(3000).to("mps"), Reference()
    options = {"ema_pytree": net(3000).to("mps")} if "ema_pytree" in options else options
    ema = EMAPytree(model, schedule=0.5, **options)
    for _ in range(3):
        run(ema, 1)
        reference.update(test_cuda.on_host(model.state_dict()))
    with started(net(3000).to("mps")).swapped():
        close(test_cuda.on_host(ema.weights()), reference.values)
        ema.update()
    with pytest.raises(ValueError, match="shares memory"):
        EMAPytree({"w": model[0].bias[1:]}, {"w": model[0].bias.detach()[:-1]})


def test_advice_on_precision_works_on_mps(machine):
    tree = {"w": torch.ones(3, device="mps")}
    with pytest.warns(UserWarning, match=r"dtype=torch\.float64 and device='cpu'"):
        started(tree, 0.999999).update()
    with pytest.warns(UserWarning, match=r"dtype=torch\.float64 and device='cpu'"):
        functional.update(functional.update(functional.init(tree), tree), tree, schedule=0.999999)
    with pytest.raises(TypeError, match=r"'w'.*MPS.*device='cpu'"):
        EMAPytree(tree, dtype=torch.float64)
    with pytest.raises(TypeError, match=r"'w'.*MPS.*device='cpu'"):
        EMAPytree({"w": torch.ones(3)}, dtype=torch.float64).to("mps")

    ema = started(tree, 0.999999, dtype=torch.float64, device="cpu")
    ema.reset()
    shift(tree, 1)
    ema.update()
    assert ema.weights(torch.float64)["w"].tolist() == pytest.approx([1.000001] * 3, abs=1e-12)
    with ema.swapped():
        assert tree["w"].tolist() == pytest.approx([1.000001] * 3)
    ema.copy_to(keep=0.5)
    assert tree["w"].tolist() == pytest.approx([1.5] * 3)
