"""What users do to the view leaves the live model intact, and never strands the average."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.optim.swa_utils import update_bn

from emapytree import EMAPytree

from helpers import close, copied, net, refused, run, same, shift, started
from layers import REACTING, X, around, output_with, step

DTYPES = [torch.float32, torch.bfloat16]


def frozen_base(dtype=torch.float32):
    model = net().to(dtype)
    model[0].requires_grad_(False)
    return model


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("through", [lambda view: view, lambda view: nn.ModuleList([view]), lambda view: view[3]])
def test_a_load_of_other_values_for_a_shared_leaf_is_refused_before_anything_is_written(through, assign):
    model = net().bfloat16()
    model[3].requires_grad_(False)
    ema, before = started(model, trainable_only=True), copied(model)
    loaded = through(ema.ema_model)
    with refused(ema, RuntimeError, r"'3\.\w+' is shared with the live model.*export\(\)"):
        loaded.load_state_dict({key: value + 1 for key, value in loaded.state_dict().items()}, assign=assign)
    same(model, before)


@pytest.mark.parametrize("assign", [False, True])
def test_a_load_with_the_same_shared_values_works_even_if_they_are_rounded(assign):
    model = frozen_base()
    ema, before = started(model, trainable_only=True), copied(model)
    saved = ema.weights() | {"0.weight": model[0].weight.bfloat16(), "3.bias": torch.full((2,), 7.0)}
    ema.ema_model.load_state_dict(saved, assign=assign)
    same(ema.weights(), before | {"3.bias": saved["3.bias"]})
    same(model, before)
    assert ema.ema_model[0].weight.data_ptr() == model[0].weight.data_ptr() and not model[0].weight.requires_grad


def test_shared_statistics_and_arrays_are_safe_too():
    tree = {"net": net(), "array": np.zeros(2)}
    ema, before = started(tree, rules={"*.running_*": "share", "array": "share"}), copied(tree["net"])
    view = ema.ema_pytree
    view["net"].train()(X)
    same(tree["net"], before)
    with pytest.raises(ValueError, match="read-only"):
        view["array"] += 1


@pytest.mark.parametrize("compiled", [False, True])
def test_a_frozen_base_is_not_copied_by_forward_or_backward_passes(compiled):
    model = frozen_base()
    live = torch.compile(model, backend="aot_eager") if compiled else model
    ema, pointer = started(live, trainable_only=True), model[0].weight.data_ptr()
    for _ in range(2):
        ema(X.clone().requires_grad_()).sum().backward()
        step(live)
        ema.update()
        with ema.swapped():
            torch.testing.assert_close(live.eval()(X), ema(X))
            assert model[0].weight.data_ptr() == pointer
    assert ema.ema_pytree[0].weight.data_ptr() == model[0].weight.data_ptr() == pointer
    assert {type(leaf) for leaf in (*model.parameters(), *ema.ema_model.parameters())} == {nn.Parameter}
    assert type(ema(X)) is torch.Tensor


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda view: pickle.loads(pickle.dumps(view))])
def test_a_copy_of_the_view_is_an_ordinary_model(duplicate):
    ema = EMAPytree(around(REACTING[0]), trainable_only=True)
    view = ema.ema_pytree
    twin = duplicate(view)
    assert b"emapytree" not in pickle.dumps(view)
    assert {type(parameter) for parameter in twin.parameters()} == {nn.Parameter}
    twin.train()
    assert (twin[0].merged, view[0].merged) == (False, True)
    close(twin, ema.pytree)


@pytest.mark.parametrize("layer", REACTING)
@pytest.mark.parametrize("trainable_only", [False, True])
@pytest.mark.parametrize("options", [{}, {"dtype": "float64"}], ids=str)
@pytest.mark.parametrize("first_in_eval", [False, True])
def test_layers_that_merge_or_cache_give_one_average_and_leave_training_alone(
    layer, trainable_only, options, first_in_eval
):
    model, plain, pristine = around(layer), around(layer), around(layer)
    ema, view = started(model, trainable_only=trainable_only, **options), None
    unread = started(plain, trainable_only=trainable_only, **options)
    for turn in range(4):
        for each, average in ((model, ema), (plain, unread)):
            step(each)
            average.update()
        expected = output_with(pristine, unread.weights())
        if turn % 2 != first_in_eval:
            model.eval(), plain.eval()
        outputs = [ema(X) if view is None else view(X), ema.export()(X), output_with(pristine, ema.weights())]
        view = ema.ema_pytree
        view.train(), view.eval()
        with ema.swapped():
            model.eval()
            outputs.append(model(X))
        plain.eval()
        torch.testing.assert_close([*outputs, view(X)], [expected] * 5)
        assert torch.equal(model(X), plain(X))
        same(model, plain)
        same(ema, unread)


@pytest.mark.parametrize("layer", REACTING)
def test_copy_to_a_model_in_eval_mode(layer):
    model, other = around(layer), around(layer)
    ema = started(model, trainable_only=True)
    step(model)
    ema.update()
    expected = ema(X)
    model.eval(), other.eval(), model(X), other(X)
    ema.copy_to(other)
    ema.copy_to()
    torch.testing.assert_close([model(X), other(X)], [expected] * 2)


def test_a_supplied_teacher_drops_its_cache_and_one_that_merges_is_refused():
    model = around(REACTING[3])
    ema = started(model, ema_pytree=around(REACTING[3]))
    for _ in range(2):
        torch.testing.assert_close(ema(X), output_with(model.train(), ema.weights()))
        run(ema, 1)
    with pytest.raises(ValueError, match=r"would rewrite '0\.weight'"):
        EMAPytree(around(REACTING[0]), around(REACTING[0]))


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)
        self.register_buffer("scale", torch.ones(()), persistent=False)
        self.register_buffer("table", torch.arange(4.0), persistent=False)
        self.length, self.aliases = 4, [self.linear.weight.data.T, self.linear.bias[1:]]

    def forward(self, x):
        if len(x) > self.length:
            self.length, self.table = len(x), torch.arange(float(len(x)))
        return self.scale * (x @ self.aliases[0]) + self.aliases[1].sum() + self.table[: len(x), None]


@pytest.mark.parametrize("change", ["model.scale.mul_(2)", "model.scale.data.mul_(2)", "model.scale = model.scale * 2"])
def test_unsaved_buffers_and_aliases_of_weights_are_as_in_a_swap(change):
    model = Stateful()
    ema = started(model)
    view = ema.ema_pytree
    for live_rows, rows in ((4, 9), (6, 8), (12, 4), (4, 20)):
        exec(change)
        with torch.no_grad():
            model(torch.ones(live_rows, 3))
        run(ema, 1)
        x = torch.ones(rows, 3)
        found = view(x)
        with ema.swapped(), torch.no_grad():
            kept = model.length, model.table
            torch.testing.assert_close(found, model(x))
            model.length, model.table = kept


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "surgery",
    [
        "nn.utils.remove_weight_norm(view[0])",
        "del view[3]",
        "view[3] = nn.Linear(4, 9)",
        "view.to('meta')",
        "view[3] = model[3]",
    ],
)
def test_surgery_on_the_view_gets_one_message_and_the_average_goes_on(surgery, dtype):
    model = net()
    nn.utils.weight_norm(model[0])
    ema, twin = started(model.to(dtype)), started(model)
    view, before = ema.ema_pytree, copied(model)
    exec(surgery)
    with pytest.warns(UserWarning, match=r"no longer kept current.*export\(\)"):
        same(ema, twin)
    same(model, before)
    statistics = view[1].running_mean if "meta" not in surgery else torch.zeros(1)
    kept = statistics.clone()
    run(ema, 1)
    twin.update()
    same(ema, twin)
    assert torch.equal(ema(X.to(dtype)), twin(X.to(dtype))) and torch.equal(statistics, kept)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("how", ["averaged.data = live.data", "view.load_state_dict(model.state_dict(), assign=True)"])
def test_a_view_that_is_pointed_at_the_live_weights_is_parted_from_them(how, dtype, kernel):
    model = net().to(dtype)
    ema = started(model)
    view = ema.ema_pytree
    shift(model, 2)
    for averaged, live in zip(view.parameters(), model.parameters()):
        exec(how, {"averaged": averaged, "live": live, "view": view, "model": model})
    ema.update()
    start = model[0].weight.detach().clone()
    shift(model, 2)
    before = copied(model)
    ema.update()
    same(model, before)
    torch.testing.assert_close(view[0].weight, start + 1, rtol=0.01, atol=0)


def test_a_live_parameter_that_is_put_into_the_view_is_left_alone():
    model = net()
    ema = started(model)
    weight, pointer = model[0].weight, model[0].weight.data_ptr()
    ema.ema_pytree[0].weight = weight
    run(ema, 2)
    assert (weight.data_ptr(), weight.requires_grad) == (pointer, True) and ema.ema_pytree[0].weight is not weight


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float16, torch.float64])
@pytest.mark.parametrize("options", [{}, {"rules": {"1.running_*": "keep"}}], ids=str)
@pytest.mark.parametrize("update_first", [False, True])
def test_writes_reach_the_average_in_every_dtype(dtype, options, update_first, kernel):
    model = frozen_base(dtype)
    ema, plain = started(model, 1.0, **options), copy.deepcopy(model)
    for each in (ema.ema_model, plain):
        each[0].weight.data.fill_(5)
        each[3].weight.data[0] = 7
        update_bn([X.to(dtype)], each)
        each.train()(2 * X.to(dtype))
    if update_first:
        ema.update()
    close(
        {k: v for k, v in ema.weights().items() if "num" not in k},
        {k: v for k, v in copied(plain).items() if "num" not in k},
        0,
    )


def test_an_edit_takes_part_in_the_next_update_and_costs_no_other_element_its_digits(kernel):
    tree = {"w": torch.ones(2, dtype=torch.bfloat16)}
    ema = started(tree, 0.999)
    view = ema.ema_pytree
    tree["w"] += 1
    ema.update()
    view["w"].data[0] = 4
    ema.update()
    assert ema.weights(torch.float32)["w"].tolist() == pytest.approx([3.998, 1.001999], abs=1e-6)


@pytest.mark.parametrize(
    "casts",
    [
        "view.bfloat16(); ema(X.bfloat16()); view.float()",
        "view.bfloat16().float()",
        "view.half().bfloat16().double()",
        "view.half(); ema.state_dict(); view.bfloat16()",
    ],
)
def test_casts_of_the_view_never_round_the_store(casts):
    model = frozen_base()
    ema, twin = started(model, trainable_only=True), started(model, trainable_only=True)
    view, before = ema.ema_pytree, copied(model)
    exec(casts)
    same(ema, twin)
    same(model, before)
    run(ema, 1)
    twin.update()
    same(ema, twin)
    same(view, twin.weights(view[3].weight.dtype))


@pytest.mark.parametrize("convert", [torch.fx.symbolic_trace, lambda model: torch.export.export(model, (X,)).module()])
def test_traced_and_exported_modules_have_a_view(convert):
    model = nn.Sequential(nn.Linear(3, 2), nn.Tanh())
    ema = started(convert(copy.deepcopy(model)))
    run(ema, 2)
    with ema.swapped() as swapped:
        torch.testing.assert_close([ema(X), ema.export()(X), swapped(X)], [output_with(model, ema.weights())] * 3)


@pytest.mark.parametrize("kind", ["weight_norm", "spectral_norm", "orthogonal"])
@pytest.mark.parametrize("read", ["export", "__call__"])
def test_a_copys_parametrization_is_its_own(kind, read):
    model = getattr(parametrizations, kind)(nn.Linear(3, 3)).eval()
    ema = started(model)
    run(ema, 2)
    raw, averaged = model(X), output_with(model, ema.weights())
    with parametrize.cached():
        torch.testing.assert_close([ema(X), model(X), ema(X)], [averaged, raw, averaged])
    parametrize.remove_parametrizations(ema.export() if read == "export" else ema.ema_model, "weight")
    assert torch.equal(model(X), raw)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("can_merge", [False, True])
def test_a_held_alias_of_a_frozen_stored_leaf_can_be_written_again_and_again(dtype, can_merge):
    model = nn.Sequential(nn.Linear(3, 3).requires_grad_(False), nn.Linear(3, 2)).to(dtype)
    if can_merge:
        model[0].merged = False
    ema = started(model)
    held = ema.ema_model.state_dict()["0.weight"]
    for value in (1, 2, 3):
        held.fill_(value)
        assert ema.weights()["0.weight"].unique().tolist() == [value]


def test_a_merge_by_a_layer_that_keeps_no_flag_leaves_the_average_alone():
    class Adapted(nn.Linear):
        def merge(self):
            self.weight.data += self.delta
            del self.delta

    model = Adapted(3, 3).requires_grad_(False)
    model.delta = nn.Parameter(torch.ones(3, 3))
    ema = started(model)
    with refused(ema, RuntimeError, "cannot be merged"):
        ema.ema_model.merge()


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_a_cast_to_float8_and_back_leaves_the_store_its_digits(dtype):
    ema = started(nn.Linear(30, 30))
    before = ema.weights()
    ema.ema_model.to(dtype).float()
    same(ema.weights(), before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_view_that_moves_to_shared_memory_stays_current(dtype):
    model, twin = (nn.Linear(500, 500).to(dtype) for _ in range(2))
    twin.load_state_dict(model.state_dict())
    ema, plain = started(model), started(twin)
    view = ema.ema_model
    for index in range(4):
        for average in (plain, ema):
            shift(average.pytree, 1)
            average.update()
        if index == 1:
            view.share_memory()
    same(view, plain.weights())
    assert view.weight.is_shared()


@pytest.mark.parametrize("has_view", [False, True])
def test_sharing_the_average_shares_its_mirrors_and_buffers(has_view):
    model = nn.Linear(2, 2).bfloat16()
    model.register_buffer("table", torch.ones(2), persistent=False)
    ema = started(model)
    held = ema.ema_model if has_view else None
    ema.share_memory()
    view = held or ema.ema_model
    assert all(tensor.is_shared() for tensor in (view.weight, view.bias, view.table))
    address = view.weight.data_ptr()
    run(ema, 2)
    same(view, ema.weights())
    assert view.weight.data_ptr() == address and not model.weight.is_shared()


@pytest.mark.parametrize("schedule", [0.75, "auto"])
def test_loading_the_weights_that_the_view_has_starts_the_average_and_is_never_refused(schedule):
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    ema = EMAPytree(model, schedule=schedule)
    ema.ema_model.load_state_dict(model.state_dict())
    shift(model, 1)
    ema.update()
    assert ema.ema_model.weight == (0.25 if schedule == 0.75 else 1)


def test_a_parents_load_that_has_nothing_for_the_view_does_not_start_the_average():
    model = nn.Linear(1, 1, bias=False)
    ema = EMAPytree(model, schedule=0.75)
    parent = nn.ModuleDict({"student": model, "teacher": ema.ema_model})
    parent.load_state_dict({"student.weight": torch.full((1, 1), 5.0)}, strict=False)
    ema.update()
    assert ema.ema_model.weight == 5


@pytest.mark.parametrize("how", ["a load", "one by one"])
def test_constants_that_are_assigned_do_not_pass_for_a_cast_through_float8(how):
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8))
    first = copied(model)
    model[1].weight.data += 0.05
    model[1].bias.data += 5e-4
    ema = started(model)
    if how == "a load":
        ema.ema_model.load_state_dict(first, assign=True)
    else:
        ema.ema_model[1].weight = nn.Parameter(torch.ones(8))
        ema.ema_model[1].bias.data = torch.zeros(8)
    same(ema.weights(), first)


def test_a_cast_of_the_whole_view_through_float8_is_no_write():
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8))
    model[1].weight.data += 0.05
    ema = started(model)
    ema.ema_model.to(torch.float8_e4m3fn).float()
    same(ema.weights(), model.state_dict())


def test_assigning_a_shared_weight_ends_the_view_and_keeps_both_values():
    model = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 2))
    ema, before = started(model, trainable_only=True), copied(model)
    view = ema.ema_model
    view[0].weight = nn.Parameter(torch.zeros(2, 2))
    with pytest.warns(UserWarning, match=r"'0\.weight' was removed, reshaped or replaced"):
        ema.update()
    assert not view[0].weight.any()
    same(model, before)
