import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

from emapytree import EMAPytree
from emapytree.schedules import Constant, Debiased, HalfLife

from helpers import FIXTURES, copied, net, refused, run, same, started


def through_torch(state, path):
    torch.save(state, path)
    return torch.load(path, weights_only=True)


def through_safetensors(state, path):
    save_file({key: value.contiguous() for key, value in state.items()}, path)
    return load_file(path)


def awkward():
    model = nn.ModuleDict({"conv": nn.Conv2d(3, 2, 2), "net": net(), "tied": nn.Linear(4, 2)})
    model.tied.weight = model.net[3].weight
    return model.to(memory_format=torch.channels_last)


@pytest.mark.parametrize("carry", [through_torch, through_safetensors])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.parametrize(("schedule", "stop"), [(Debiased(0.9), 8), (HalfLife(5), 6), (Constant(0.9), 0)])
def test_a_resumed_run_continues_bit_for_bit(carry, dtype, schedule, stop, tmp_path):
    options = {"schedule": schedule, "dtype": dtype, "update_every": 3, "update_after_step": 2}
    model = awkward()
    whole, resumed = EMAPytree(model, **options), EMAPytree(awkward(), **options)
    run(whole, stop)
    resumed.load_state_dict(carry(whole.state_dict(), tmp_path / "state"))
    for _ in range(7):
        run(whole, 1)
        resumed.update(model)
    same(resumed, whole)
    if stop:
        same(carry(resumed.weights(), tmp_path / "weights"), whole.weights())


def test_the_format_1_fixture_loads_and_continues():
    tied = torch.tensor([8.0, 16.0], dtype=torch.bfloat16)
    tree = {"enc": [{"weight": tied}], "head/out": tied, "count": torch.tensor(0), "z": torch.tensor(4j)}
    ema = EMAPytree(tree, schedule=Constant(0.75), update_every=2)
    ema.load_state_dict(load_file(FIXTURES / "format1.safetensors"))
    assert (ema.step, ema.initted) == (4, True)
    values = {"enc.0.weight": [1, 2], "head/out": [1, 2], "count": 7, "z": 0.5j}
    assert {key: value.tolist() for key, value in ema.weights().items()} == values
    ema.update()
    assert ema.weights()["head/out"].tolist() == [2.75, 5.5]


def test_paths_that_differ_only_in_separators_get_different_keys():
    tree = {"a/b": torch.zeros(1), "a": {"b": torch.ones(1)}, "a%2Fb": torch.full((1,), 2.0)}
    ema, other = started(tree), EMAPytree(tree)
    assert len([key for key in ema.state_dict() if "/" in key]) == 3
    assert all(torch.equal(getattr(other, key), value) for key, value in other.state_dict().items())


@pytest.mark.parametrize(
    ("damage", "match"),
    [
        (lambda state: {}, "empty"),
        (lambda state: net().state_dict(), "migrate"),
        (lambda state: "ema.pt", "is a str"),
        (lambda state: started(net(5)).state_dict(), r"'0\.weight' in the checkpoint has shape \(5, 3\)"),
        (lambda state: {**state, "format_version": torch.tensor(2)}, "version 2.*Upgrade"),
        (lambda state: {**state, "average/9/weight": torch.ones(1)}, r"unexpected '9\.weight'"),
        (lambda state: {k: v for k, v in state.items() if k != "average/3/bias"}, r"lacks '3\.bias'"),
        (lambda state: {**state, "average/3/bias": torch.ones(2).long()}, "dtype"),
        (lambda state: {**state, "average/3/bias": torch.ones(2, device="meta")}, "dense"),
        (lambda state: {**state, "step": torch.tensor(-1)}, "'step'"),
        (lambda state: {**state, "applied_at": state["step"] + 1}, "'applied_at' is past its 'step'"),
        (lambda state: {**state, "settings": torch.tensor([255], dtype=torch.uint8)}, "'settings'"),
        (lambda state: {key: value.half() for key, value in state.items()}, "without casting"),
    ],
)
def test_a_bad_checkpoint_is_refused_whole(damage, match):
    ema, other = started(net()), started(net())
    run(other, 2)
    with refused(ema, (TypeError, ValueError), match):
        ema.load_state_dict(damage(other.state_dict()), strict=False)


def test_ties_must_agree_with_the_checkpoint():
    one = torch.ones(1)
    tied = started({"a": one, "b": one})
    tied.load_state_dict(started({"a": one * 2, "b": one * 2}).state_dict())
    assert tied.weights()["b"] == 2
    with refused(tied, ValueError, "tied here"):
        tied.load_state_dict(started({"a": one * 2, "b": one * 3}).state_dict())


def test_the_constructors_settings_win_with_a_warning():
    ema = started(net(), 0.9)
    with pytest.warns(UserWarning, match=r"decay=0\.5.*in the checkpoint.*decay=0\.9.*update_every is 2"):
        ema.load_state_dict(started(net(), update_every=2).state_dict())
    assert (ema.schedule, ema.update_every) == (Constant(0.9), 1)


class Parent(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = net()
        self.ema = started(self.net)
        run(self.ema, 2)


def test_a_parent_saves_and_loads_the_average_but_has_no_new_parameters():
    parent, other = Parent(), Parent()
    other.load_state_dict(parent.state_dict())
    same(other.ema, parent.ema)
    assert (len(list(parent.parameters())), len(list(parent.buffers()))) == (6, 3)
    assert "ema.step" in other.load_state_dict(other.net.state_dict(prefix="net."), strict=False).missing_keys
    with refused(other.ema, RuntimeError, r"In 'ema'.*lacks '0\.bias'"):
        other.load_state_dict({k: v for k, v in parent.state_dict().items() if k != "ema.average/0/bias"})


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: torch.compile(model, backend="eager")])
def test_distributed_state_dict_helpers_work_on_a_parent(wrap):
    parent, other = Parent(), Parent()
    set_model_state_dict(wrap(other), get_model_state_dict(wrap(parent)))
    same(other, parent)


def test_casting_and_assigning_keep_the_precision():
    parent = Parent()
    before = copied(parent.ema)
    parent.half().to(torch.bfloat16).ema.half()
    same(parent.ema, before)
    narrow = {key: value.bfloat16() if value.is_floating_point() else value for key, value in copied(parent).items()}
    parent.load_state_dict(narrow, assign=True)
    assert parent.ema.state_dict()["average/0/weight"].dtype == torch.float32


def test_moving_a_parent_moves_the_store_unless_it_has_a_device():
    moved, pinned = started(net()), started(net(), device="cpu")
    nn.Sequential(moved, pinned).to("meta", torch.bfloat16)
    found = [ema.state_dict()["average/0/weight"] for ema in (moved, pinned)]
    assert [(tensor.device.type, tensor.dtype) for tensor in found] == [("meta", torch.float32), ("cpu", torch.float32)]


def test_a_checkpoint_with_more_digits_than_the_average_keeps_draws_a_warning():
    with pytest.warns(UserWarning, match=r"float64 in the checkpoint, but torch\.float32 here"):
        started(net()).load_state_dict(started(net().double()).state_dict())


def test_a_change_at_the_end_of_a_long_setting_is_reported():
    path = "layer" * 50
    ema, saved = (started({path: torch.ones(1), "w": torch.ones(1)}, rules={path: rule}) for rule in ("copy", "keep"))
    with pytest.warns(UserWarning, match="rules is"):
        ema.load_state_dict(saved.state_dict())


def test_a_float64_average_keeps_its_digits_when_the_model_is_cast_down():
    model = net().double()
    ema = started(model)
    model.float()
    ema.update()
    assert ema.state_dict()["average/0/weight"].dtype == torch.float64
