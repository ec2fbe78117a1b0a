import math

import pytest
import torch
from torch import nn

from emapytree import EMAPytree, schedules
from emapytree.schedules import Constant

from helpers import Reference, close, copied, may_lag, may_stand_still, net, refused, run, same, shift, started

pytestmark = pytest.mark.usefixtures("kernel")
HALVES = [torch.bfloat16, torch.float16]


def test_a_module_follows_the_float64_reference():
    model, reference = net(), Reference(0.9)
    ema = EMAPytree(model, schedule=Constant(0.9))
    for _ in range(30):
        shift(model)
        ema.update()
        reference.update(model)
    close(ema.weights(), reference.values)


@pytest.mark.parametrize("dtype", HALVES)
@may_lag
def test_half_precision_weights_do_not_stall(dtype):
    tree = {"w": torch.ones(3, dtype=dtype)}
    ema = started(tree, 0.9999)
    tree["w"].fill_(2)
    for _ in range(1000):
        ema.update()
    assert ema.weights(torch.float32)["w"].tolist() == pytest.approx([1.09517] * 3, abs=2e-5)
    assert ema.weights()["w"].dtype == ema.ema_pytree["w"].dtype == dtype


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("scale", [1.0, -1.0, 2.0**-20])  # The last is subnormal in float16.
@may_lag
def test_stochastic_rounding_is_unbiased(dtype, scale):
    tree = {"w": torch.full((20_000,), scale, dtype=dtype)}
    ema = started(tree, 0.9999, dtype=dtype)
    tree["w"].mul_(2)
    for _ in range(1000):
        ema.update()
    values = ema.weights(torch.float64)["w"] / scale
    assert ema.state_dict()["average/w"].dtype == dtype
    assert abs(values.mean() - 1.09517) < 4 * values.std() / math.sqrt(len(values)) < 0.003


@pytest.mark.parametrize("dtype", HALVES)
def test_one_rounding_picks_a_neighbour_with_the_right_odds_and_no_pattern(dtype):
    spacing, count = torch.finfo(dtype).eps, 200_000
    tree = {"a": torch.ones(count), "b": torch.ones(count)}
    ema = started(tree, 0.5, dtype=dtype)
    shift(tree, 0.5 * spacing)
    ema.update()
    a, b = ((values - 1) / spacing for values in ema.weights(torch.float64).values())
    assert set(a.tolist()) == {0, 1}
    assert a.mean().item() == pytest.approx(0.25, abs=0.004)
    for x, y in [(a, b), *((a[:-lag], a[lag:]) for lag in (1, 2, 16, 768))]:
        assert abs(torch.corrcoef(torch.stack([x, y]))[0, 1]) < 0.05


def test_stochastic_rounding_leaves_the_global_generator_alone_and_ignores_key_order():
    def result(keys):
        tree = {key: torch.ones(100) for key in keys}
        ema = started(tree, 0.99, dtype=torch.bfloat16)
        shift(tree, 1)
        ema.update()
        return ema.weights()

    state = torch.get_rng_state()
    same(result("ab"), result("ba"))
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, *HALVES])
@pytest.mark.parametrize("decay", [0.3, 0.9999])
@may_lag
@may_stand_still
def test_constant_weights_do_not_drift(dtype, decay):
    values = torch.cat([torch.randn(500), torch.tensor([0, 1, 1e-7, 65504, -math.inf, math.inf])]).to(dtype)
    tree = {"mask": values, "trained": nn.Parameter(values.clone()), "finite": nn.Parameter(values[:500].clone())}
    ema = started(tree, decay, dtype=dtype)
    for _ in range(200):
        ema.update()
    same(ema.weights(), tree)


@pytest.mark.parametrize("leaf", [torch.Tensor.clone, nn.Parameter])
def test_a_mask_that_gains_minus_infinity_later_keeps_its_finite_average(leaf):
    tree = {"mask": leaf(torch.zeros(2))}
    ema = started(tree, 0.9)
    ema.update()
    tree["mask"].data[0] = -math.inf
    with pytest.warns(UserWarning, match="'mask' had a NaN or a new infinity"):
        for _ in range(3):
            ema.update()
    assert ema.weights()["mask"].tolist() == [0, 0]


@pytest.mark.parametrize("mode", ["skip", "raise", "propagate"])
def test_an_infinite_average_takes_a_finite_live_value(mode):
    tree = {"mask": torch.full((2,), -math.inf)}
    ema = started(tree, 0.9, on_nonfinite=mode)
    ema.update()
    tree["mask"][0] = 3
    ema.update()
    assert ema.weights()["mask"].tolist() == [3, -math.inf]


@pytest.mark.parametrize("options", [{}, {"overlap": True}, {"view": True}], ids=str)
@pytest.mark.parametrize("bad_steps", [(1,), (50,), (200, 201, 250)], ids=str)
def test_a_nan_that_the_loop_takes_back_is_left_out_and_told_once(bad_steps, options):
    model = nn.Linear(3, 2).bfloat16()
    ema, expected = EMAPytree(model, overlap="overlap" in options), model.weight.detach().double()
    if "view" in options:
        ema(torch.ones(3).bfloat16())
    with pytest.warns(UserWarning, match="'weight' had a NaN.*huge finite values") as caught:
        for step in range(1, 301):
            nn.init.normal_(model.weight)
            if step in bad_steps:
                model.weight.data[1, 2] = math.nan
            ema.update()
            moved = expected.lerp(model.weight.detach().double(), max(1, step - 100) ** (-2 / 3))
            expected = torch.where(moved.isnan(), expected, moved)
        close({"weight": ema.weights(torch.float32)["weight"]}, {"weight": expected})
    assert len(caught) == 1 and ema.step == 300


@pytest.mark.parametrize("dtype", [None, *HALVES])
def test_nan_propagates_and_decay_zero_clears_it(dtype):
    tree = {"w": torch.ones(64)}
    ema = started(tree, 0.9, dtype=dtype, on_nonfinite="propagate")
    tree["w"].view(torch.int32).fill_(0x7FFFFFFF)  # The NaN that rounding noise could carry to zero.
    ema.update()
    assert ema.weights()["w"].isnan().all()
    tree["w"].fill_(3)
    ema.schedule = Constant(0)
    ema.update()
    same(ema.weights(), tree)


def test_integers_and_bools_are_copied_exactly():
    tree = {"count": torch.tensor(2**60 + 1), "flag": torch.tensor(False), "w": torch.ones(1)}
    ema = EMAPytree(tree)
    for _ in range(121):
        tree["count"] += 3
        tree["flag"].logical_not_()
        ema.update()
    same(ema.weights(), tree)


def test_tied_weights_are_updated_once():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    model[1].weight = nn.init.zeros_(model[0].weight)
    ema = started(model, 0.9)
    shift(model, 1)
    ema.update()
    close(ema.weights(), dict.fromkeys(["0.weight", "1.weight"], torch.full((2, 2), 0.1)))
    assert ema.ema_pytree[0].weight is ema.ema_pytree[1].weight
    assert [key for key in ema.state_dict() if "/" in key] == ["average/0/weight"]


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_complex_weights_are_averaged(dtype):
    base = torch.zeros(2, dtype=dtype)
    ema = started({"z": base, "conjugate": base.conj()}, 0.75)
    base += 4 + 8j
    ema.update()
    same(ema.weights(), {"z": torch.full_like(base, 1 + 2j), "conjugate": torch.full_like(base, 1 - 2j)})


def test_float8_weights_are_averaged_in_float32():
    ema = started({"w": torch.zeros(2).to(torch.float8_e4m3fn)}, 0.99, on_nonfinite="raise")
    ema.update({"w": torch.ones(2).to(torch.float8_e4m3fn)})
    close(ema.weights(torch.float32), {"w": torch.full((2,), 0.01)})


def test_an_extreme_decay_is_kept_in_float64_and_warned_of_in_float32():
    tree = {"w": torch.ones(1)}
    wide, narrow = started(tree, 0.99999999, dtype=torch.float64), started(tree, 0.99999999)
    tree["w"] += 1
    wide.update()
    assert wide.get_current_decay() == 0.99999999
    assert wide.weights(torch.float64)["w"].item() == pytest.approx(1 + 1e-8, abs=1e-14)
    with pytest.warns(UserWarning, match="float64"):
        narrow.update()


@pytest.mark.parametrize("given", [False, True])
@may_lag
def test_a_decay_that_rises_to_one_draws_no_advice_on_precision(given):
    cosine = schedules.Cosine(0.996, 1.0, steps=1000)
    ema = EMAPytree(torch.zeros(1), schedule=0.996 if given else cosine)
    for step in range(1, 1001):
        ema.update(torch.ones(1), decay=cosine(step) if given else None)
    assert ema.weights()[""] == 1


@pytest.mark.parametrize("trainable_only", [False, True])
def test_toggling_requires_grad_changes_nothing(trainable_only):
    model = nn.Linear(2, 2)
    ema, before = started(model, 0.9, trainable_only=trainable_only), copied(model)
    shift(model.requires_grad_(False), 1)
    ema.update()
    close(ema.weights(), {key: value + 0.1 for key, value in before.items()})


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_on_nonfinite_protects_the_average(bad):
    tree = {"mask": torch.tensor([-math.inf]), "huge": torch.full((9,), 6e4).half(), "w": torch.zeros(2)}
    raising, skipping = started(tree, on_nonfinite="raise"), started(tree, on_nonfinite="skip")
    tree["w"][1] = bad
    with refused(raising, FloatingPointError, "'w' has a NaN"):
        raising.update()
    with pytest.warns(UserWarning, match="'w' had a NaN"):
        skipping.update()
    tree["w"].fill_(2)
    for ema, step in ((raising, 2), (skipping, 3)):
        ema.update()
        same(ema.weights(), {**tree, "w": torch.ones(2)})
        assert ema.step == step


def test_large_leaves_are_cut_into_pieces_without_a_seam():
    tree = {"a": torch.rand(3, 300_001), "b": torch.rand(700, 900).T, "c": nn.Parameter(torch.rand(600_001).bfloat16())}
    ema, reference = started(tree, 0.75), Reference(0.75)
    reference.update(tree)
    run(ema, 1)
    reference.update(tree)
    close(ema.weights(torch.float32), reference.values)


@pytest.mark.parametrize("store", [None, torch.bfloat16])
@pytest.mark.parametrize("live", HALVES)
@pytest.mark.parametrize(
    "context",
    [lambda: torch.autocast("cpu"), lambda: torch.autocast("cpu", torch.float16), lambda: torch.device("meta")],
    ids=["autocast to bfloat16", "autocast to float16", "another default device"],
)
def test_the_callers_context_changes_nothing(context, live, store):
    model = net().to(live)
    inside, outside = (started(model, dtype=store, on_nonfinite="raise") for _ in range(2))
    views = inside.ema_model, outside.ema_model
    for _ in range(2):
        run(outside, 1)
        with context():
            inside.update()
            found = inside.weights(torch.float32)
    same(found, outside.weights(torch.float32))
    same(*views)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_on_nonfinite_takes_dtypes_without_reductions():
    tree = {"z": torch.ones(2).to(torch.complex32)}
    if hasattr(torch, "float4_e2m1fn_x2"):
        tree["packed"] = torch.full((2,), 255, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    ema = started(tree, on_nonfinite="raise")
    ema.update()
    torch.view_as_real(tree["z"])[1, 1] = math.nan
    with pytest.raises(FloatingPointError, match="'z'"):
        ema.update()


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_a_running_average_sees_one_bad_element_at_either_end_of_any_leaf(dtype, value, kernel):
    tree = {str(size): torch.ones(size, dtype=dtype) for size in (1, 37, 150_001)}
    ema = started(tree, on_nonfinite="raise")
    ema.update()
    for path, leaf in tree.items():
        for index in (0, -1):
            leaf[index] = value
            with refused(ema, FloatingPointError, f"'{path}' has a NaN"):
                ema.update()
            leaf[index] = torch.finfo(dtype).max / 4
            ema.update()
