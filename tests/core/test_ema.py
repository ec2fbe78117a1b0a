import copy
import pickle

import pytest
import torch
from torch import nn

from emapytree import EMAPytree
from emapytree.schedules import Constant

from helpers import close, copied, net, refused, run, same, shift, started


@pytest.mark.parametrize(
    "options",
    [
        {"beta": 2},
        {"update_every": 0},
        {"update_every": 2.5},
        {"update_after_step": -1},
        {"inv_gamma": 0},
        {"schedule": 1.5},
        {"schedule": Constant},
        {"beta": 0.9999, "schedule": Constant(0.9)},
        {"dtype": torch.int8},
        {"device": "nowhere"},
        {"device": "meta"},
        {"rules": ["*"]},
        {"rules": {"*": "skip"}},
        {"rules": {"missing.*": "copy"}},
        {"rules": {"*": "share"}},
        {"rules": {"*": "average"}},
        {"on_nonfinite": "ignore"},
        {"overlap": "yes"},
        {"trainable_only": "no"},
    ],
    ids=str,
)
def test_a_bad_argument_is_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        EMAPytree(net(), **options)


def test_only_the_warm_up_depends_on_whether_a_schedule_is_given():
    plain, scheduled = EMAPytree(net()), EMAPytree(net(), schedule=Constant(0.9))
    assert (plain.update_after_step, plain.update_every, plain.beta, plain.power) == (100, 1, 0.9999, 2 / 3)
    assert (scheduled.update_after_step, scheduled.update_every) == (0, 1)
    with pytest.raises(AttributeError, match=r"ema\.schedule"):
        scheduled.beta = 0.5


def test_the_bare_call_follows_the_inverse_gamma_formula_at_each_step():
    live, expected = torch.zeros((), dtype=torch.float64), 0.0
    ema = EMAPytree(live)
    for step in range(1, 301):
        live.normal_()
        ema.update()
        expected += max(1, step - 100) ** (-2 / 3) * (live.item() - expected)
    assert ema().item() == pytest.approx(expected, abs=1e-12)


def test_a_checkpoint_of_the_old_default_resumes_with_a_notice():
    old, new = EMAPytree(net(), update_every=10), EMAPytree(net())
    run(old, 125)
    with pytest.warns(UserWarning, match="update_every is 10 in the checkpoint, but 1 here"):
        new.load_state_dict(old.state_dict())
    before = new.weights()["0.weight"]
    run(new, 1)
    torch.testing.assert_close(new.weights()["0.weight"], before.lerp(new.pytree[0].weight, 26 ** (-2 / 3)))


def test_weights_loaded_after_construction_are_picked_up():
    model = net()
    ema = EMAPytree(model, schedule=Constant(0.999))
    model.load_state_dict(net().state_dict())
    ema.update()
    same(ema.weights(), model)


def test_assigning_beta_takes_effect():
    live = torch.zeros(1)
    ema = EMAPytree(live, update_after_step=0, update_every=1, power=50)
    ema.update()
    ema.beta = 0.25
    ema.update(live + 1)
    assert ema().item() == 0.75
    with pytest.raises(ValueError, match="beta"):
        ema.beta = 7


def test_counters_are_tensors_that_can_be_assigned_or_written():
    ema = EMAPytree(torch.zeros(1), schedule=Constant(0.5))
    before = ema.step
    assert (before.shape, before.dtype, ema.initted.dtype) == ((), torch.int64, torch.bool)
    ema.initted.data.copy_(torch.tensor(True))
    ema.update(torch.ones(1))
    assert (ema().item(), before, ema.step) == (0.5, 1, 1)
    ema.step += 10
    ema.update()
    assert ema.state_dict()["step"] == 12


def test_reset_restarts_from_a_tree_and_the_next_update_averages():
    tree = {"w": torch.zeros(1)}
    ema = started(tree)
    ema.reset({"w": torch.tensor([8.0], dtype=torch.float64)})
    assert (ema.step, ema.initted, ema.pytree is tree) == (0, True, True)
    ema.update()
    same(ema.weights(), {"w": torch.tensor([4.0])})


def test_a_passed_tree_becomes_the_live_one_unless_it_is_refused():
    first, second = {"w": torch.zeros(1)}, {"w": torch.ones(1)}
    ema = started(first)
    with refused(ema, ValueError, "lacks 'w'"):
        ema.update({"v": torch.ones(1)})
    assert ema.pytree is first
    ema.update(second)
    ema.update()
    assert ema.pytree is second
    assert ema()["w"].item() == 0.75


def test_the_four_rules():
    tree = {key: torch.zeros(1) for key in ("average", "copy", "keep", "share")}
    ema = started(tree, rules={"c*": "copy", "keep": "keep", "s*": "share", "*": "average"})
    shift(tree, 2)
    ema.update()
    for result in (ema.weights(), ema.ema_pytree):
        assert [value.item() for value in result.values()] == [1, 2, 0, 2]
    assert ema.ema_pytree["share"].data_ptr() == tree["share"].data_ptr()
    assert "average/share" not in ema.state_dict()


def test_tied_paths_cannot_have_two_rules():
    tied = torch.ones(1)
    with pytest.raises(ValueError, match="tied"):
        EMAPytree({"a": tied, "b": tied}, rules={"a": "copy", "b": "keep"})


def test_trainable_only_stores_no_frozen_parameter():
    model = net()
    model[0].requires_grad_(False)
    ema = started(model, trainable_only=True)
    assert not [key for key in ema.state_dict() if key.startswith("average/0")]
    net().load_state_dict(ema.weights())


def test_weights_are_copies_that_load_strictly():
    class Noted(nn.Linear):
        def get_extra_state(self):
            return {"note": 1}

        def set_extra_state(self, state):
            self.note = state["note"]

    model = nn.Sequential(Noted(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    ema = started(model)
    weights = ema.weights()
    model.load_state_dict(weights)
    weights["0.weight"].zero_()
    assert model[0].note == 1
    assert torch.equal(ema.weights()["0.weight"], model[0].weight)
    with pytest.raises(TypeError, match="dtype"):
        ema.weights(torch.int32)


@pytest.mark.parametrize("export", ["weights()", "swapped().__enter__()"])
def test_exporting_after_no_update_warns(export):
    with pytest.warns(UserWarning, match="no update"):
        eval(f"ema.{export}", {"ema": EMAPytree(net())})


def test_repr_tells_the_state(kernel):
    text = repr(started(net(), 0.75))
    for part in ("Constant(decay=0.75", "step=1", "average: 8, copy: 1", "bytes=176", f"kernel={kernel}"):
        assert part in text


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda ema: pickle.loads(pickle.dumps(ema))])
@pytest.mark.parametrize("options", [{}, {"overlap": True}, {"ema_pytree": net}])
def test_a_copy_of_an_average_is_independent(duplicate, options):
    ema = started(net(), **options)
    run(ema, 2)
    ema(torch.ones(2, 3))
    twin, before = duplicate(ema), ema.weights()
    shift(twin.pytree, 1)
    twin.update()
    same(ema.weights(), before)
    shift(ema.pytree, 1)
    ema.update()
    same(twin.ema_pytree, ema.ema_pytree)


def test_inference_mode_leaves_no_trace():
    model = net().bfloat16()
    with torch.inference_mode():
        ema = started(model)
        ema.update()
        view, state = ema.ema_pytree, copied(ema)
        ema.load_state_dict(state)
        frozen = started({"w": torch.ones(2)})
    run(ema, 2)
    same(view, ema.weights())
    view(torch.ones(2, 3, dtype=torch.bfloat16, requires_grad=True)).sum().backward()
    with frozen.swapped():
        assert frozen.pytree["w"].tolist() == [1, 1]


class TestSupplied:
    @pytest.mark.parametrize("factory", [False, True])
    def test_its_tensors_are_updated_in_place(self, factory):
        model, teacher = net(), net()
        weight = teacher[0].weight
        ema = started(model, ema_pytree=(lambda: teacher) if factory else teacher)
        shift(model, 2)
        ema.update()
        assert ema.ema_pytree is ema.ema_model is teacher
        assert not weight.requires_grad
        torch.testing.assert_close(weight, model[0].weight - 1)

    def test_other_dtypes_need_coerce_dtype(self):
        live, own = {"w": torch.ones(1).bfloat16()}, {"w": torch.zeros(1)}
        with pytest.raises(TypeError, match=r"'w'.*coerce_dtype"):
            EMAPytree(live, own)
        ema = started(live, 0.999, ema_pytree=own, coerce_dtype=True)
        live["w"] += 1
        ema.update()
        assert own["w"].item() == pytest.approx(1.001)

    def test_memory_that_is_shared_is_refused(self):
        base, other = torch.zeros(6), torch.zeros(6)
        live = {"a": base[:2], "b": base[2:4]}
        for own in (live, {"a": base[3:5], "b": other[:2]}, {"a": other[:2], "b": other[1:3]}):
            with pytest.raises(ValueError, match="shares memory"):
                EMAPytree(live, own)
        with pytest.raises(ValueError, match=r"'a' of ema_pytree.*expanded"):
            EMAPytree(live, {"a": other[:1].expand(2), "b": other[2:4]})

    def test_a_mismatch_is_refused_and_leaves_the_tree_trainable(self):
        teacher = net(5)
        with pytest.raises(ValueError, match="shape"):
            EMAPytree(net(), teacher)
        assert teacher.training and teacher[0].weight.requires_grad

    def test_it_is_followed_when_rebound_or_untied(self):
        tied, own = torch.zeros(1), {"a": torch.ones(1), "b": torch.ones(1)}
        ema = started({"a": tied, "b": tied}, ema_pytree=own)
        own["a"] = torch.tensor([4.0])
        assert ema.state_dict()["average/a"] == 4
        tied += 2
        ema.update()
        assert [value.item() for value in own.values()] == [3, 1]

    def test_its_own_frozen_parameters_follow_the_live_ones(self):
        model, teacher = net(), net()
        model[0].requires_grad_(False)
        started(model, ema_pytree=teacher, trainable_only=True)
        same(teacher, model)


def test_update_moving_average_counts_no_step_and_takes_any_two_trees():
    live = {"w": torch.zeros(1).bfloat16()}
    ema = started(live)
    ema.update_moving_average(ema.ema_pytree, {"w": torch.ones(1).bfloat16()}, 0.999)
    close(ema.weights(torch.float32), {"w": torch.tensor([0.001])}, 1e-8)
    other = {"v": nn.Parameter(torch.zeros(1))}
    ema.update_moving_average(other, {"v": torch.ones(1)})
    assert (other["v"].item(), other["v"].requires_grad, ema.step) == (0.5, True, 1)
