"""Under torch.compile. The backends used here need no C++ compiler."""

import collections
import copy
import dataclasses
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch._dynamo.exc import Unsupported
from torch._dynamo.testing import CompileCounterWithBackend

from emapytree import EMAPytree, PostHocEMA, functional, schedules

from helpers import Reference, copied, net, run, same, shift, started

X = torch.linspace(-1, 1, 12).view(4, 3)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(function, backend="aot_eager", fullgraph=True):
    counter = CompileCounterWithBackend(backend)
    return torch.compile(function, backend=counter, fullgraph=fullgraph), counter


def expected_output(ema, x):
    model = net().to(x.dtype).eval()
    model.load_state_dict(ema.weights())
    return model(x)


def frozen_base():
    model = net()
    model[0].requires_grad_(False)
    return model


TEACHERS = {
    "float32": lambda: EMAPytree(net(), schedule=0.5),
    "bfloat16": lambda: EMAPytree(net().bfloat16(), schedule=0.5),
    "supplied": lambda: EMAPytree(net(), net(), schedule=0.5),
    "a frozen base": lambda: EMAPytree(frozen_base(), schedule=0.5, trainable_only=True),
    "a warm-up, and skipped steps": lambda: EMAPytree(net(), update_after_step=2, update_every=2),
}


@pytest.mark.parametrize("kind", TEACHERS)
def test_a_teacher_is_compiled_once_and_stays_current(kind):
    ema = TEACHERS[kind]()
    model, x = ema.pytree, X.to(ema.pytree[0].weight.dtype)
    loss, counter = compiled(lambda x: (lambda target: ((model(x) - target).square().mean(), target))(ema(x)))
    loss(x)  # Before the first update, and with no view so far.
    for step in range(6):
        run(ema, 1)
        if step == 3:
            saved = copied(ema)
            ema.reset()
            ema.load_state_dict(saved)
        value, target = loss(x)
        value.backward()
        assert not target.requires_grad
        torch.testing.assert_close(target, expected_output(ema, x), rtol=0, atol=0)
    assert counter.frame_count == 1


class Lookup(nn.Module):
    """Reads a frozen table and an unsaved buffer in the ways that transformers do."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(4, 3).requires_grad_(False), nn.Linear(3, 3)
        self.register_buffer("angles", torch.arange(8.0), persistent=False)

    def forward(self, ids):
        x = self.table(ids) + self.table.weight[ids]
        x += self.angles[None, :3].float().expand(2, -1).to(x.device).cos() * self.angles.chunk(2)[1][0]
        return self.head(x) @ self.table.weight.T


def test_leaves_that_are_shared_with_the_live_model_are_read_in_a_full_graph():
    ema, ids = started(Lookup(), trainable_only=True), torch.tensor([0, 2])
    call, counter = compiled(lambda ids: ema(ids))
    for _ in range(3):
        shift(ema.pytree)
        ema.pytree.angles += 1
        ema.update()
        output = call(ids)
        assert type(output) is torch.Tensor
        torch.testing.assert_close(output, ema.export()(ids))
    ema.pytree.angles = torch.ones(8)
    torch.testing.assert_close(ema(ids), ema.export()(ids))
    ema.pytree.angles += 1
    torch.testing.assert_close(ema(ids), ema.export()(ids))
    torch.testing.assert_close(call(ids), ema.export()(ids))
    assert counter.frame_count == 1
    assert ema.ema_model.table.weight.data_ptr() == ema.pytree.table.weight.data_ptr()


def test_a_view_with_an_unsaved_buffer_and_a_frozen_base_compiles_whole_by_itself():
    ema, ids = started(Lookup(), trainable_only=True), torch.tensor([0, 2])
    torch.testing.assert_close(compiled(ema.ema_model)[0](ids), ema.export()(ids))


def test_a_buffer_with_the_rule_share_is_current_in_a_graph():
    ema = started(net(), rules={"1.running_*": "share"})
    call, counter = compiled(lambda x: ema(x))
    for _ in range(3):
        run(ema, 1)
        torch.testing.assert_close(call(X), expected_output(ema, X))
    shift(ema.pytree)
    torch.testing.assert_close(ema(X), expected_output(ema, X))
    assert counter.frame_count == 1


@pytest.mark.parametrize("norm", [nn.BatchNorm1d, nn.InstanceNorm1d])
def test_a_teacher_with_a_frozen_norm_layer_compiles_in_training_mode(norm):
    model = nn.Sequential(norm(4, affine=True, track_running_stats=True).requires_grad_(False), nn.Linear(3, 3))
    ema, other, x = started(model), started(model), torch.stack([X, X.square()])
    for teacher in (ema, other):
        teacher.ema_model.train()
    torch.testing.assert_close(compiled(lambda x: ema(x))[0](x), other(x))
    torch.testing.assert_close(ema.weights(), other.weights())


def test_a_parent_with_its_teacher_compiles_and_its_copy_reads_its_own():
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.student = net()
            self.teacher = started(self.student)

        def forward(self, x):
            return self.teacher(x), self.teacher.ema_model[0].bias + 0

    first = Pair()
    call, counter = compiled(lambda pair: pair(X))
    for pair in (first, copy.deepcopy(first), Pair(), first):
        run(pair.teacher, 1)
        assert pair.teacher.ema_model is not None  # With a view at hand, it can use another's graph.
        output, bias = call(pair)
        torch.testing.assert_close(output, expected_output(pair.teacher, X))
        assert torch.equal(bias, pair.teacher.weights()["0.bias"])
    assert counter.frame_count == 1


def test_a_compiled_teacher_follows_a_model_that_is_cast_and_a_view_that_is_given_up():
    ema = started(net())
    call, _ = compiled(lambda x: ema(x))
    call(X)
    ema.pytree.double()
    run(ema, 1)
    torch.testing.assert_close(call(X.double()), expected_output(ema, X.double()))
    del ema.ema_model[3].bias
    with pytest.warns(UserWarning, match="no longer kept current"):
        run(ema, 1)
    torch.testing.assert_close(call(X.double()), expected_output(ema, X.double()))


@pytest.mark.parametrize("supplied", [None, net])
def test_a_compiled_teacher_is_current_under_overlap(supplied):
    ema = started(net(), ema_pytree=supplied, overlap=True)
    for call in (compiled(lambda x: ema(x))[0], compiled(ema.ema_model)[0]):
        run(ema, 2)
        torch.testing.assert_close(call(X), expected_output(ema, X))


def test_a_step_with_graph_breaks_may_hold_both_the_teacher_and_the_update():
    ema = started(net().bfloat16())

    def step(x):
        ema.update()
        print(end="")
        return ema(x)

    call, _ = compiled(step, "eager", fullgraph=False)
    for _ in range(12):
        shift(ema.pytree)
        torch.testing.assert_close(call(X.bfloat16()), expected_output(ema, X.bfloat16()), rtol=0, atol=0)
    assert ema.step == 13


def test_immutable_leaves_are_read_outside_the_graph():
    tree = {"w": torch.zeros(1), "scale": np.float32(0)}
    ema = started(tree)
    read, _ = compiled(lambda: ema.ema_pytree["w"] + float(ema.ema_pytree["scale"]), "eager", fullgraph=False)
    assert read() == 0
    ema.update({"w": torch.ones(1), "scale": np.float32(4)})
    assert read() == 2.5


@pytest.mark.parametrize("posthoc", [False, True])
def test_update_in_a_full_graph_points_to_functional(posthoc, tmp_path):
    ema = PostHocEMA(net(), tmp_path) if posthoc else EMAPytree(net())
    with pytest.raises(Unsupported, match=r"after the compiled step.*emapytree\.functional"):
        compiled(lambda: ema.update())[0]()
    assert ema.step == 0


@pytest.mark.parametrize(
    "schedule",
    [
        0.9,
        schedules.InverseGamma(),
        schedules.Constant(0.9, per_step=True),
        schedules.NumUpdates(0.9),
        schedules.Debiased(0.9),
        schedules.Cosine(0.5, 1.0, 5),
        schedules.Linear(0.5, 1.0, 5),
        schedules.HalfLife(3, rampup=0.5),
        schedules.PowerFunction(0.1),
        schedules.Uniform(),
        lambda t: t / (t + 3),
    ],
    ids=lambda schedule: type(schedule).__name__,
)
def test_functional_update_is_one_graph_that_follows_the_class(schedule):
    options = {"schedule": schedule, "update_after_step": 3, "update_every": 2}
    tree = {"w": torch.randn(3, dtype=torch.float64), "count": torch.tensor(0)}
    state, ema = functional.init(tree), EMAPytree(tree, **options)
    step, counter = compiled(lambda state, tree: functional.update(state, tree, **options), "eager")
    for _ in range(12):
        run(ema, 1)
        state = step(state, tree)
        torch.testing.assert_close(functional.average(state), ema.ema_pytree, rtol=1e-13, atol=0)
    assert (counter.frame_count, state["step"]) == (1, 12)


def test_a_whole_step_with_its_average_and_its_teacher_is_one_graph():
    model, reference = nn.Linear(3, 2).bfloat16(), Reference(0.75)
    params = {key: value.detach() for key, value in model.named_parameters()}

    def loss(params, target):
        return (torch.func.functional_call(model, params, X.bfloat16()) - target - 1).square().mean()

    def train(params, state):
        target = torch.func.functional_call(model, functional.average(state), X.bfloat16())
        gradients = torch.func.grad(loss)(params, target)
        params = {key: value - 0.1 * gradients[key] for key, value in params.items()}
        return params, functional.update(state, params, schedule=0.75)

    (step, counter), state = compiled(train), functional.init(params)
    for _ in range(5):
        params, state = step(params, state)
        reference.update(params)
    torch.testing.assert_close(state["average"], {key: value.float() for key, value in reference.values.items()})
    assert counter.frame_count == 1


Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass(frozen=True)
class Record:
    value: torch.Tensor
    label: str = "kept"


def test_containers_and_special_values_come_out_of_a_graph_as_they_do_without_one():
    def tree(value):
        leaves = [torch.tensor([value, -torch.inf], dtype=dtype) for dtype in (torch.half, torch.cfloat, torch.float)]
        ordered = collections.OrderedDict(b=leaves[0], a=nn.Parameter(leaves[2]))
        by_default = collections.defaultdict(list, key=torch.tensor(value > 1))
        return {3: [ordered, (leaves[1], None)], "point": Point(leaves[0] + 1, by_default), "record": Record(leaves[2])}

    step, counter = compiled(functional.update)
    found = expected = functional.init(tree(0.0))
    for value in (1.0, 2.0, 5.0):
        found, expected = step(found, tree(value)), functional.update(expected, tree(value))
    assert repr(found) == repr(expected)
    assert counter.frame_count == 1


def test_a_container_that_no_graph_can_open_is_named_or_walked_outside():
    tree = {"box": types.SimpleNamespace(w=torch.zeros(2))}
    state = functional.init(tree)
    with pytest.raises(Unsupported, match="'box' is a SimpleNamespace"):
        compiled(functional.update)[0](state, tree)
    step, _ = compiled(functional.update, "eager", fullgraph=False)
    for _ in range(3):
        shift(vars(tree["box"]), 4)
        state = step(state, tree, schedule=0.5)
    same(vars(state["average"]["box"]), {"w": torch.full((2,), 9.0)})


def test_a_decay_beyond_float32_warns_from_inside_a_full_graph():
    tree = {"w": torch.zeros(1)}
    step, _ = compiled(lambda state: functional.update(state, tree, schedule=0.999999))
    with pytest.warns(UserWarning, match="more than float32 can resolve"):
        step(functional.init(tree))
