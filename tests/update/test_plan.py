"""A tree that changes between updates is followed, or refused with nothing changed."""

import collections
import math
import types

import pytest
import torch
from torch import nn

from helpers import Reference, close, copied, net, refused, run, same, shift, started

pytestmark = pytest.mark.usefixtures("kernel")


def planned(tree, **options):
    ema = started(tree, **options)
    ema.update()  # The second update is the first to build a kernel.
    return ema


@pytest.mark.parametrize(
    "change",
    [
        "model[0].weight = nn.Parameter(torch.randn(4, 3))",
        "model[0].weight.data = torch.randn(4, 3)",
        "model[0].weight.data = torch.randn(3, 4).T",
        "model[0].weight.data = model[0].weight.data.as_strided((4, 3), (1, 4))",
        "model[0].bias.detach().set_(torch.randn(4))",
        "model[1].running_mean = torch.randn(4)",
        "model.load_state_dict(net().state_dict(), assign=True)",
        "model[3] = nn.Linear(4, 2)",
        "model._modules = dict(reversed(net()._modules.items()))",
        "model[0]._parameters = nn.Linear(3, 4)._parameters",
        "torch.utils.swap_tensors(model[0].bias, nn.Parameter(torch.randn(4)))",
        "model.to(torch.bfloat16)",
        "model.double()",
        "model.share_memory()",
        "ema.share_memory()",
        "[t.share_memory_() for t in ema.state_dict().values()]",
    ],
)
def test_changes_to_a_module_are_followed(change):
    model, reference = net(), Reference()
    ema = planned(model)
    reference.update(model)
    exec(change, {"model": model, "ema": ema, "torch": torch, "nn": nn, "net": net})
    for _ in range(2):
        shift(model)
        ema.update()
        reference.update(model)
    close(ema.weights(torch.float64), reference.values)
    assert ema.weights()["0.weight"].dtype == model[0].weight.dtype


def test_rebinding_in_every_kind_of_container_is_followed():
    tree = {"d": torch.zeros(1), "l": [torch.zeros(1)], "n": types.SimpleNamespace(w=torch.zeros(1))}
    ema = planned(tree)
    for change in ("tree['d'] = new", "tree['l'][0] = new", "tree['n'].w = new"):
        exec(change, {"tree": tree, "new": torch.tensor([8.0])})
        ema.update()
    assert [value.item() for value in ema.weights().values()] == [7, 6, 4]


@pytest.mark.parametrize("kind", [dict, collections.OrderedDict])
def test_entries_that_have_moved_within_their_dict_are_still_watched(kind):
    tree = kind((key, torch.zeros(1)) for key in ["gone", *range(50), "a", "b"])
    del tree["gone"]
    ema = planned(tree)
    for key in [*range(50), "b", "a"]:
        tree[key] = tree.pop(key)
    ema.update()
    tree["b"] = tree.pop("b") + 8
    ema.update()
    assert {key: value.item() for key, value in ema.weights().items() if value} == {"b": 4}


def test_reordered_and_exchanged_keys_are_matched_by_path():
    tree = {"a": torch.zeros(1), "b": torch.ones(1)}
    ema = planned(tree)
    ema.update(dict(reversed(tree.items())))
    same(ema.weights(), tree)
    ema.update(tree)
    tree["a"], tree["b"] = tree["b"], tree["a"]
    ema.update()
    assert [value.item() for value in ema.weights().values()] == [0.5, 0.5]


def test_channels_last_is_followed_on_the_same_kernel(kernel):
    model, reference = nn.Conv2d(3, 4, 2), Reference()
    ema = planned(model)
    reference.update(model)
    run(ema.pytree.to(memory_format=torch.channels_last) and ema, 1)
    reference.update(model)
    close(ema.weights(), reference.values)
    assert f"kernel={kernel})" in repr(ema)


@pytest.mark.parametrize(
    ("change", "error", "match"),
    [
        ("model[3].register_buffer('extra', torch.ones(1))", ValueError, r"unexpected '3\.extra'"),
        ("model[2].weight = nn.Parameter(torch.ones(1))", ValueError, r"unexpected '2\.weight'"),
        ("model.append(nn.Linear(1, 1))", ValueError, r"unexpected '4\.bias'"),
        ("model[3].bias = None", ValueError, r"lacks '3\.bias'"),
        ("del model[2]", ValueError, r"lacks '3\.bias'"),
        ("model[0].bias.data = model[0].bias.data[:1]", ValueError, r"'0\.bias' has shape \(1,\).*\(4,\)"),
        ("model[0].weight.data = model[0].weight.data.view(3, 4)", ValueError, r"'0\.weight' has shape"),
        ("model[1].running_var.unsqueeze_(0)", ValueError, r"'1\.running_var' has shape"),
        ("model[1].running_var.data = model[1].running_var.view(torch.int32)", TypeError, "running_var' has dtype"),
        ("model[3].weight.untyped_storage().resize_(0)", RuntimeError, r"'3\.weight' was freed"),
        ("model[3].weight.untyped_storage().resize_(8)", RuntimeError, r"'3\.weight' was freed"),
        ("model[3].weight.ds_id = 0; model[3].weight.data = torch.empty(0)", TypeError, "DeepSpeed ZeRO-3.*FSDP2"),
    ],
)
def test_other_changes_are_refused(change, error, match):
    model = net()
    ema = planned(model)
    shift(model)
    exec(change, {"model": model, "torch": torch, "nn": nn})
    with refused(ema, error, match):
        ema.update()


def test_updates_go_on_once_a_change_is_undone():
    tree = {"w": torch.zeros(1)}
    ema = planned(tree)
    tree["extra"] = torch.ones(1)
    with refused(ema, ValueError, "extra"):
        ema.update()
    tree["w"] += 2 * tree.pop("extra")
    ema.update()
    assert ema()["w"].item() == 1


def test_an_average_without_values_is_refused_and_not_a_crash():
    model = net()
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True), pytest.raises(TypeError, match="FakeTensorMode"):
        started(model)


def test_a_store_freed_through_an_alias_is_an_error_and_not_a_crash():
    ema = planned({"w": torch.ones(1000)})
    ema.state_dict()["average/w"].untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="average of 'w' was freed"):
        ema.update()


def test_a_live_leaf_that_is_pointed_at_its_average_is_separated_with_a_warning():
    tree = {"w": torch.zeros(1)}
    ema = planned(tree)
    tree["w"].data = ema.ema_pytree["w"].data
    with pytest.warns(UserWarning, match="'w' was made to share memory"):
        ema.update()
    tree["w"] += 2
    ema.update()
    assert (tree["w"], ema()["w"]) == (2, 1)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_compiled_step_may_update_and_call_the_average():
    model, reference, x = nn.Linear(3, 2), Reference(), torch.ones(3)
    ema = planned(model)
    reference.update(model)

    @torch.compile(backend="eager")
    def step():
        ema.update()
        return ema(x)

    for _ in range(4):
        shift(model)
        output = step()
        reference.update(model)
    close({"y": output}, {"y": reference.values["weight"].sum(1) + reference.values["bias"]})


def test_weights_that_are_untied_get_separate_averages():
    tied = torch.zeros(1)
    tree = {"a": tied, "b": tied}
    ema = planned(tree)
    tree["b"] = torch.tensor([4.0])
    ema.update()
    assert [value.item() for value in ema.weights().values()] == [0, 2]
    tree["b"] = tied
    before = copied(tree)
    with pytest.raises(ValueError, match="tied"):
        ema.copy_to()
    same(tree, before)


@pytest.mark.parametrize("written", [math.nan, -math.inf])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("width", [3, 16], ids=["apart", "side by side"])
@pytest.mark.parametrize("through", ["a held view", "a state"])
def test_what_the_user_writes_into_an_average_gives_way_to_a_finite_live_value(written, dtype, width, through):
    tree = {key: torch.ones(width, dtype=dtype) for key in "abcde"}
    ema = started(tree, 0.75)
    view = ema.ema_pytree if through == "a held view" else None
    run(ema, 3)
    (view["c"] if view else ema.state_dict()["average/c"]).data[1] = written
    ema.update()
    average = ema.weights(torch.float32)["c"]
    assert average[1] == tree["c"][1] and average.isfinite().all()


def test_a_float16_average_that_has_overflowed_takes_the_next_live_value():
    weight = torch.ones(3)
    ema = planned(weight, dtype=torch.float16)
    for value in (1e6, 2):
        weight.fill_(value)
        ema.update()
    assert ema.weights()[""].tolist() == [2, 2, 2]


@pytest.mark.parametrize("method", ["reset", "copy_to"])
def test_another_tree_with_a_number_in_the_place_of_an_array_is_refused(method):
    ema = planned({"w": torch.ones(1), "step": torch.tensor(0)})
    with refused(ema, ValueError, "Python number for 'step'"):
        getattr(ema, method)({"w": torch.ones(1), "step": 0})


@pytest.mark.parametrize("on_nonfinite", ["skip", "raise", "propagate"])
@pytest.mark.parametrize("width", [3, 16], ids=["apart", "side by side"])
def test_a_mask_that_is_loaded_in_place_on_both_sides_stays(on_nonfinite, width):
    tree = {key: torch.ones(width) for key in "abcde"}
    ema = started(tree, 0.75, on_nonfinite=on_nonfinite)
    run(ema, 3)
    tree["c"][1] = ema.state_dict()["average/c"][1] = -math.inf
    run(ema, 3)
    assert ema.weights()["c"][1] == -math.inf
