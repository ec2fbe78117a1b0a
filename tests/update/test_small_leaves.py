"""Without Numba, small leaves are updated as one flat tensor. None of that may show."""

import io
import math

import pytest
import torch
from safetensors.torch import load, save
from torch import nn

from emapytree import EMAPytree, PostHocEMA

from helpers import Reference, close, same

SHAPES = [(16, 16), (16,), (8, 16), (3,), (), (32,), (4, 4, 4), (16, 16), (64,), (300, 300), (48,), (2, 16)]


@pytest.fixture(autouse=True)
def without_numba(monkeypatch):
    monkeypatch.setenv("EMAPYTREE_KERNEL", "foreach")


def tree(dtype=torch.float32, shapes=SHAPES):
    return {f"w{index}": torch.randn(shape).to(dtype) for index, shape in enumerate(shapes)}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("shapes", [SHAPES, [(64, 128)] * 70], ids=["mixed", "more than the buffer holds"])
def test_they_follow_the_reference_in_place_and_when_replaced(dtype, shapes):
    live, reference = tree(dtype, shapes), Reference(0.75)
    ema = EMAPytree(live, schedule=0.75)
    for step in range(6):
        if step % 3 == 2:
            live = tree(dtype, shapes)
        for leaf in live.values():
            leaf.add_(1)
        ema.update(live)
        reference.update(live)
    close(ema.weights(torch.float32), reference.values)


def test_a_nan_is_left_out_and_its_leaf_is_named():
    live = {key: value.fill_(1) for key, value in tree().items()}
    ema = EMAPytree(live, schedule=0.5)
    ema.update()
    live["w8"].fill_(3)[5] = math.nan
    with pytest.warns(UserWarning, match="'w8' had a NaN"):
        ema.update()
    assert ema.weights()["w8"].tolist() == [2] * 5 + [1] + [2] * 58


def test_each_average_has_an_aligned_storage_of_its_own(tmp_path):
    for ema in (EMAPytree(tree()), PostHocEMA(tree(), tmp_path)):
        ema.update()
        state = {key: value for key, value in ema.state_dict().items() if key.startswith("average")}
        assert all(each.untyped_storage().nbytes() == each.nbytes for each in state.values())
        assert all(each.data_ptr() % 64 == 0 for each in state.values())
        same(load(save(state)), state)
        torch.save(state, file := io.BytesIO())
        same(torch.load(io.BytesIO(file.getvalue())), state)


def test_they_go_on_after_a_move_to_shared_memory_or_the_loss_of_a_layer():
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(6)))
    ema, reference = EMAPytree(model, schedule=0.5, on_change="adapt"), Reference(0.5)
    for change in (lambda: None, lambda: None, lambda: model.pop(5), ema.share_memory, lambda: None):
        change()
        for parameter in model.parameters():
            parameter.data.add_(1)
        ema.update()
        reference.update(model.state_dict())
    close(ema.weights(), {key: reference.values[key] for key in model.state_dict()})


def test_more_of_them_take_no_more_operations():
    def operations(count):
        ema = EMAPytree(tree(shapes=[(16,), (4, 4)] * count), schedule=0.9)
        for _ in range(2):
            ema.update()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            ema.update()
        return {event.key: event.count for event in profile.key_averages() if event.key in ("aten::sum", "aten::lerp_")}

    assert operations(4) == operations(100) == {"aten::sum": 2, "aten::lerp_": 2}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_they_are_updated_under_autocast(dtype):
    live = {key: value.fill_(1) for key, value in tree(dtype).items()}
    ema = EMAPytree(live, schedule=0.75)
    with torch.autocast("cpu", torch.bfloat16):
        for _ in range(4):
            ema.update()
            for leaf in live.values():
                leaf.fill_(2)
    assert all((average == 2 - 0.75**3).all() for average in ema.weights(torch.float32).values())
