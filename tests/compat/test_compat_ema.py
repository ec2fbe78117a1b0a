"""`compat.EMA` beside the installed ema-pytorch, and in the hands of real scripts."""

import copy
import functools
import gc
import inspect
import itertools
import pickle
import weakref

import ema_pytorch
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from emapytree import EMAPytree
from emapytree.compat import EMA

from helpers import Reference, close, copied, interrupted, net, python, run_script, same, shift

CONSTANT = {"beta": 0.5, "min_value": 0.5, "update_after_step": 0, "update_every": 1}
NAMES = st.sets(st.sampled_from(["0.weight", "0.bias", "1.running_mean", "3.bias", "unknown"]), max_size=2)
ARGUMENTS = st.fixed_dictionaries(
    {"update_after_step": st.integers(0, 3), "update_every": st.integers(1, 3)},
    optional={
        "beta": st.sampled_from([0.0, 0.5, 0.99, 1.0]),
        "inv_gamma": st.sampled_from([0.5, 4]),
        "power": st.sampled_from([0.25, 1]),
        "min_value": st.sampled_from([0.3, 0.7]),
        "param_or_buffer_names_no_ema": NAMES,
        "ignore_names": NAMES,
        "ignore_startswith_names": st.sets(st.sampled_from(["0.", "1.run", "none"])),
        "update_model_with_ema_every": st.integers(1, 4),
        "update_model_with_ema_beta": st.sampled_from([0.0, 0.25]),
        **dict.fromkeys(
            ["include_online_model", "allow_different_devices", "use_foreach", "move_ema_to_online_device"],
            st.booleans(),
        ),
        **dict.fromkeys(["coerce_dtype", "lazy_init_ema"], st.booleans()),
    },
)


def floats(module):
    return {key: value for key, value in module.state_dict().items() if "num_batches" not in key}


def train(ema, steps=1):
    for _ in range(steps):
        shift(ema.model)
        ema.update()
    return ema


def average(ema):
    return {key.removeprefix("ema_model."): v for key, v in copied(ema).items() if key.startswith("ema_model.")}


CALLS = {
    "train": train,
    "train longer": lambda ema: train(ema, 5),
    "to ema": lambda ema: ema.copy_params_from_model_to_ema(),
    "to model": lambda ema: ema.copy_params_from_ema_to_model(),
    "switch": lambda ema: ema.update_model_with_ema(0.75),
    "move": lambda ema: ema.update_moving_average(ema.ema_model, net().to(ema.model[0].weight), 0.5),
    "call": lambda ema: ema(torch.randn(4, 3).to(ema.model[0].weight)),
    "forward_eval": lambda ema: ema.forward_eval(torch.randn(4, 3).to(ema.model[0].weight)),
    "eval": lambda ema: ema.eval(),
    "train mode": lambda ema: ema.train(),
    "edit": lambda ema: ema.ema_model[0].weight.data.mul_(2),
    "double": lambda ema: (ema.double(), ema.model.double()),
    "set beta": lambda ema: setattr(ema, "beta", 0.6),
    "set step": lambda ema: ema.step.fill_(40),
    "start again": lambda ema: ema.initted.fill_(False),
    "strike a name": lambda ema: ema.parameter_names.discard("0.bias"),
    "thaw": lambda ema: ema.ema_model[3].requires_grad_(),
    "ignore": lambda ema: setattr(ema, "ignore_names", {"3.weight"}),
}


@settings(max_examples=80)
@given(ARGUMENTS, st.lists(st.sampled_from([*CALLS, "train", "train longer", "exchange", "pickle"]), max_size=10))
def test_any_arguments_and_calls_give_the_originals_numbers(arguments, calls):
    torch.manual_seed(0)
    model = net()
    ours, theirs = EMA(model, **arguments), ema_pytorch.EMA(copy.deepcopy(model), **arguments)
    for seed, call in enumerate(["train", *calls, "train longer"]):
        if call == "exchange":
            mine, other = copied(ours), copied(theirs)
            ours.load_state_dict(other), theirs.load_state_dict(mine)
        elif call == "pickle":
            ours = pickle.loads(pickle.dumps(ours))
        else:
            found, expected = ((torch.manual_seed(seed), CALLS[call](ema))[1] for ema in (ours, theirs))
            if call in ("call", "forward_eval"):
                torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)
        assert list(ours.state_dict()) == list(theirs.state_dict())
        close(floats(ours), floats(theirs), 1e-4)
        close(floats(ours.model), floats(theirs.model), 1e-4)
        assert ours.get_current_decay() == pytest.approx(theirs.get_current_decay(), abs=1e-6)
        assert [m.training for m in ours.modules()] == [m.training for m in theirs.modules()]
        assert [p.requires_grad for p in ours.parameters()] == [p.requires_grad for p in theirs.parameters()]


def test_it_has_the_originals_arguments_and_members():
    ours, theirs = (inspect.signature(kind.__init__).parameters.values() for kind in (EMA, ema_pytorch.EMA))
    assert [(p.name, p.default) for p in ours] == [(p.name, p.default) for p in theirs]
    ours, theirs = EMA(net()), ema_pytorch.EMA(net())
    assert not {name for name in dir(theirs) if not name.startswith("_")} - set(dir(ours))
    assert (ours.parameter_names, ours.buffer_names) == (theirs.parameter_names, theirs.buffer_names)
    for method in ("get_params_iter", "get_buffers_iter"):
        assert list(dict(getattr(ours, method)(ours.model))) == list(dict(getattr(theirs, method)(theirs.model)))
    assert ours.eval() is ours.ema_model and ours.model.training
    assert isinstance(EMA({"w": torch.ones(1)}, beta=0.5), EMAPytree)


def test_neither_original_is_imported():
    assert python("import sys, emapytree.compat; print({'ema_pytorch', 'diffusers'} & set(sys.modules))") == "set()"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("cast", ["before", "parent", "apart", "average only"])
def test_half_precision_accumulates_in_float32(dtype, cast):
    model, reference = net().to(dtype).float(), Reference(0.99)
    ema = EMA(model.to(dtype) if cast == "before" else model, **CONSTANT | {"beta": 0.99, "min_value": 0.99})
    ema.update(), reference.update(model)
    if cast == "parent":
        nn.ModuleList([ema]).to(dtype)
    elif cast != "before":
        ema.ema_model.to(dtype), model.to(dtype if cast == "apart" else torch.float32)
    held = ema.ema_model
    for _ in range(20):
        shift(model, 0.01)
        ema.update(), reference.update(model)
    close(average(ema), reference.values, 1e-6)
    same(held, {k: v.to(dtype) if v.is_floating_point() else v for k, v in average(ema).items()})
    assert held is ema.ema_model and ema(torch.ones(2, 3, dtype=dtype)).dtype == dtype


def loaded(ema, **options):
    other = EMA(net().to(ema.model[0].weight), **CONSTANT)
    nn.ModuleDict({"ema": other}).load_state_dict(copied(nn.ModuleDict({"ema": ema})), **options)
    return other


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "resume",
    [
        loaded,
        lambda ema: loaded(ema, assign=True),
        lambda ema: loaded(loaded(ema)),
        copy.deepcopy,
        lambda ema: pickle.loads(pickle.dumps(ema)),
    ],
)
def test_a_resume_continues_bit_for_bit(dtype, resume):
    ema = train(EMA(net().to(dtype), **CONSTANT), 5)
    other = resume(ema)
    same(other, ema)
    for each in (ema, other):
        torch.manual_seed(1)
        train(each, 3)
    same(other, ema)
    same(other.ema_model, ema.ema_model)


def test_a_cast_through_the_ema_keeps_the_averages_digits():
    ema = train(EMA(net(), **CONSTANT), 4)
    before = average(ema)
    same(average(ema.bfloat16()), before)


def test_half_precision_checkpoints_cross_both_ways():
    ours, theirs = (train(kind(net().bfloat16(), **CONSTANT), 4) for kind in (EMA, ema_pytorch.EMA))
    mine, other, shown = copied(ours), copied(theirs), copied(ours.ema_model)
    ours.load_state_dict(other), theirs.load_state_dict(mine)
    close(ours, other, 0)
    same(theirs.ema_model, shown)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("how", ["in place", "rebound", "assigned", "replaced"])
def test_what_is_written_to_ema_model_is_the_average(dtype, how):
    ema, other = train(EMA(net().to(dtype), **CONSTANT), 3), net().to(dtype)
    start = copied(other)
    if how == "rebound":
        ema.ema_model[0].weight.data = other[0].weight.data
    elif how == "replaced":
        ema.ema_model = other
    else:
        ema.ema_model.load_state_dict(other.state_dict(), assign=how == "assigned")
    train(ema)
    expected = (start["0.weight"].float() + ema.model[0].weight.float()) / 2
    torch.testing.assert_close(average(ema)["0.weight"], expected)
    assert torch.equal(ema.ema_model[0].weight, average(ema)["0.weight"].to(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_ties_integers_and_buffers_that_are_rebound_or_unsaved(dtype):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    for name, value in {"count": torch.tensor(0), "mean": torch.zeros(2)}.items():
        model.register_buffer(name, value)
    model.register_buffer("mask", torch.zeros(2), persistent=False)
    ema, reference = EMA(model.to(dtype), **CONSTANT), Reference()
    for _ in range(4):
        shift(model)
        model.mean, model.mask = model.mean + 1, model.mask - torch.inf
        ema.update(), reference.update(model)
    close(average(ema), reference.values)
    assert ema.ema_model.mask.isneginf().all() and ema.ema_model[0].weight is ema.ema_model[1].weight


def test_a_supplied_model_may_come_from_a_factory_and_share_a_backbone():
    model = net()
    teacher = nn.Sequential(model[0], *net()[1:])
    ema, reference = EMA(model, lambda: teacher, **CONSTANT), Reference()
    for _ in range(3):
        train(ema), reference.update(model)
    assert ema.ema_model is teacher and teacher.training and model[0].weight.requires_grad
    close(teacher[3], {key: reference.values[f"3.{key}"] for key in ("weight", "bias")})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("lazy", [False, True])
def test_an_average_inside_its_own_model(dtype, lazy):
    model, reference = nn.ModuleDict({"net": net()}).to(dtype), Reference()
    model.ema = EMA(model, include_online_model=False, lazy_init_ema=lazy, **CONSTANT)
    for _ in range(3):
        shift(model.net)
        model.ema.update(), reference.update(model.net)
    close(average(model.ema), {f"net.{key}": value for key, value in reference.values.items()})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("wrap", [lambda m: torch.compile(m, backend="eager"), nn.DataParallel])
def test_wrappers_keep_their_keys_and_names(dtype, wrap):
    models = [wrap(net().to(dtype)), wrap(net())]
    models[1].load_state_dict(models[0].state_dict())
    options = CONSTANT | {"ignore_names": {next(models[0].named_parameters())[0]}}
    ours, theirs = EMA(models[0], **options), ema_pytorch.EMA(models[1], **options)
    for _ in range(3):
        shift(models[0]), models[1].load_state_dict(models[0].state_dict())
        ours.update(), theirs.update()
    close(floats(ours), floats(theirs))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_scripted_model(dtype):
    ema, reference = EMA(torch.jit.script(net().to(dtype)), **CONSTANT), Reference()
    for _ in range(3):
        reference.update(train(ema).model)
    close(average(ema), reference.values)
    assert not any(parameter.requires_grad for parameter in ema.ema_model.parameters())


def test_ddp_and_accelerate(tmp_path):
    assert run_script("ema_under_accelerate", tmp_path).endswith("4")


def test_methods_are_forwarded_and_lazy_models_resume():
    class Sampler(nn.Sequential):
        def sample(self):
            return self(torch.ones(3))

    def build():
        return EMA(Sampler(nn.LazyLinear(2)), forward_method_names=("sample",), lazy_init_ema=True, **CONSTANT)

    ema, other = build(), build()
    with pytest.raises(RuntimeError, match="no ema_model yet"):
        ema(torch.ones(3))
    ema.model.sample()
    other.load_state_dict(train(ema, 3).state_dict())
    for each in (ema, other, twin := copy.deepcopy(ema)):
        shift(each.model, 1.0), each.update()
    assert ema.sample().equal(other.sample()) and ema.sample().equal(twin.sample())
    assert not ema.sample().equal(ema.model.sample())


def test_the_optimizer_hook_can_be_removed():
    ema = EMA(net())
    optimizer = torch.optim.SGD(ema.model.parameters(), 0.1)
    handle = ema.add_to_optimizer_post_step_hook(optimizer)
    optimizer.step(), handle.remove(), optimizer.step()
    assert ema.step == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("how", ["strict", "lenient", "patched"])
def test_what_a_checkpoint_lacks_starts_from_the_live_weights(dtype, how):
    state = copied(train(ema_pytorch.EMA(net().to(dtype), include_online_model=False, **CONSTANT), 5))
    del state["ema_model.3.weight"]
    ema = EMA(net().to(dtype), include_online_model=False, **CONSTANT)
    with pytest.warns(UserWarning, match=r"no average that fits '3\.weight'"):
        if how == "lenient":
            assert ema.load_state_dict(state, strict=False).missing_keys == ["ema_model.3.weight"]
        else:
            with pytest.raises(RuntimeError, match="Missing key"):
                ema.load_state_dict(state)
        if how == "patched":
            ema.load_state_dict(ema.state_dict() | state)
    assert not ema.initted and ema.step == 5
    train(ema)
    assert ema.initted and torch.equal(ema.ema_model[3].weight, ema.model[3].weight)
    expected = (state["ema_model.0.bias"].float() + ema.model[0].bias.float()) / 2
    torch.testing.assert_close(average(ema)["0.bias"], expected)


def test_a_whole_checkpoint_after_a_partial_one_is_trusted():
    state, ema = copied(train(EMA(net(), **CONSTANT), 3)), EMA(net(), **CONSTANT)
    with pytest.warns(UserWarning, match="no average that fits"), pytest.raises(RuntimeError, match="size mismatch"):
        ema.load_state_dict(copied(train(EMA(net(5), **CONSTANT), 3)))
    assert not ema.initted
    ema.load_state_dict(state)
    same(ema, state)


@pytest.mark.parametrize("lazy", [False, True])
def test_counters_without_weights_are_not_believed(lazy):
    ema = EMA(net(), lazy_init_ema=lazy)
    with pytest.warns(UserWarning, match="starts again at step 0"):
        ema.load_state_dict({"step": torch.tensor(900), "initted": torch.tensor(True)}, strict=False)
    assert not ema.initted and ema.step == 0
    same(train(ema).ema_model, ema.model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_foreign_checkpoint_patched_with_our_own_weights_is_not_believed(dtype):
    ema = EMA(net().to(dtype), **CONSTANT)
    foreign = {"step": torch.tensor(900), "initted": torch.tensor(True), "weights": torch.ones(1)}
    shift(ema.model)
    with pytest.warns(UserWarning, match="starts again"), pytest.raises(RuntimeError, match="Missing key"):
        ema.load_state_dict(foreign)
    with pytest.warns(UserWarning, match="starts again"):
        ema.load_state_dict({key: foreign.get(key, value) for key, value in ema.state_dict().items()})
    assert not ema.initted and ema.step == 0
    same(train(ema).ema_model, ema.model)


def test_loading_only_the_live_weights_leaves_the_average_alone():
    ema = train(EMA(net(), **CONSTANT), 3)
    before = average(ema)
    ema.load_state_dict({f"online_model.{key}": value for key, value in copied(net()).items()}, strict=False)
    same(average(ema), before)
    assert ema.initted


def test_an_average_without_its_counters_warns_that_it_will_be_overwritten():
    with pytest.warns(UserWarning, match="first update overwrites"):
        EMA(net()).load_state_dict({f"ema_model.{key}": value for key, value in copied(net()).items()}, strict=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_changed_model_is_refused_until_ema_model_is_changed_alike(dtype):
    ema = train(EMA(net().to(dtype), **CONSTANT), 3)
    ema.model.append(nn.Linear(2, 2, dtype=dtype))
    before = copied(ema)
    with pytest.raises(ValueError, match=r"change both alike.*'4\.bias'"):
        ema.update()
    same(ema, before)
    ema.ema_model.append(copy.deepcopy(ema.model[4]))
    assert train(ema).step == 4


@pytest.mark.parametrize(
    ("arguments", "match"),
    [
        ({"beta": 2}, "beta"),
        ({"update_every": 0}, "update_every"),
        ({"ignore_names": "0.bias"}, "set of names"),
        ({"lazy_init_ema": True, "ema_model": net}, "one or the other"),
    ],
)
def test_wrong_arguments_are_named(arguments, match):
    with pytest.raises((TypeError, ValueError), match=match):
        EMA(net(), **arguments)


def test_a_model_that_cannot_be_copied_is_an_error_and_not_an_exit():
    model = net()
    model.cache = model[0].weight * 2
    with pytest.raises(RuntimeError, match="Pass a second one"):
        EMA(model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_updates_inside_inference_mode_and_compiled_steps(dtype):
    ema, reference = EMA(net().to(dtype), **CONSTANT), Reference()
    for update in (torch.inference_mode()(ema.update), ema.update, torch.compile(ema.update, backend="eager")):
        shift(ema.model)
        update(), reference.update(ema.model)
    close(average(ema), reference.values)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_memory_goes_with_the_last_reference(dtype):
    ema = train(EMA(net().to(dtype), **CONSTANT), 3)
    gc.disable()
    try:
        held = weakref.ref(ema.ema_model[0].weight)
        del ema
        assert held() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("steps", "options", "stride"),
    [
        (0, {"lazy_init_ema": True}, 197),
        (3, {"update_after_step": 5, "ignore_names": {"bias"}}, 13),
        (3, {}, 3),
        (4, {}, 197),
    ],
    ids=["first", "warm-up", "lerp", "resumed"],
)
def test_an_interrupted_update_is_applied_and_counted_or_neither(dtype, steps, options, stride):
    def build():
        torch.manual_seed(0)
        ema = train(EMA(nn.Linear(2, 2, dtype=dtype), **CONSTANT | options), steps)
        if steps == 4:
            ema.load_state_dict(copied(ema))
            ema.ignore_names = {"unknown"}  # Either makes the next update plan anew.
        shift(ema.model, 1.0)
        return ema

    whole = build()
    whole.update()
    after, later = copied(whole), copied(whole.update() or whole)
    for line in itertools.count(0, stride):
        ema = build()
        if not interrupted(ema.update, line):
            break
        if ema.step == steps:
            ema.update()
        same(ema, after)
        ema.update()
        same(ema, later)
    assert line > 10 * stride


class Holding(nn.Sequential):
    def __init__(self, how):
        super().__init__(nn.Linear(2, 2), nn.ReLU())
        layer, relu, forward, bias = self[0], self[1], self[0].forward, self[0].bias
        if how == "lambda":
            self.project = lambda x: self[0](x)
        elif how == "hook":
            relu.register_forward_hook(lambda module, inputs, output, bias=bias: output + bias)
        elif how == "patched":
            layer.forward = functools.partial(lambda scale, x: scale * forward(x), 2)
        else:  # These are copied with the model, or hold no weights.
            self.project, self.methods = lambda x: relu(x), [forward, functools.partial(torch.add, bias)]


@pytest.mark.parametrize(
    ("how", "match"),
    [
        ("lambda", r"Holding\.project holds the live"),
        ("hook", r"ReLU\._forward_hooks holds the live"),
        ("patched", r"Linear\.forward holds the live"),
    ],
)
def test_a_closure_over_the_live_weights_in_the_callers_own_copy_is_named(how, match):
    model = Holding(how)
    with pytest.warns(UserWarning, match=match):
        EMA(model, copy.deepcopy(model))
    EMA(model, Holding(how)), EMA(model), EMA(Holding("harmless"))


class Rotary(nn.Linear):
    """Fills a table as far as it has been asked for, and keeps that length in a number."""

    def __init__(self):
        super().__init__(2, 2)
        self.register_buffer("table", torch.zeros(8), persistent=False)
        self.register_buffer("temperature", torch.tensor(0.3), persistent=False)
        self.filled = 0

    def forward(self, length):
        if length > self.filled:
            self.table[:length], self.filled = torch.arange(1, length + 1), length
        return self.table[:length].tolist()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("between", [lambda ema: ema, copy.deepcopy, lambda ema: ema.half().float()])
def test_each_model_keeps_the_cache_that_it_has_filled(dtype, between):
    ema = EMA(Rotary().to(dtype), **CONSTANT)
    ema(5)
    for length in (2, 3):
        ema = between(ema)
        ema.model(length), ema.model.temperature.add_(1)
        assert train(ema)(5) == [1, 2, 3, 4, 5] and ema.ema_model.temperature == ema.model.temperature
    ema.model(7), ema.update_model_with_ema(), ema.update_model_with_ema(0.5)
    assert ema.model(7) == [1, 2, 3, 4, 5, 6, 7]


@pytest.mark.parametrize("through", [torch.float32, torch.float64, torch.float16])
def test_casts_there_and_back_keep_the_averages_digits(through):
    ema = train(EMA(net().bfloat16(), **CONSTANT), 5)
    before = average(ema)
    close(average(ema.to(through)), before, 0)
    same(average(ema.bfloat16()), before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_on_the_meta_device_takes_a_checkpoint(dtype):
    ema, other = train(EMA(net().to(dtype), **CONSTANT), 5), EMA(net().to("meta", dtype), **CONSTANT)
    other.load_state_dict(copied(ema), assign=True)
    ema.update(), other.update()
    same(other, ema)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_expanded_buffer_is_followed(dtype):
    model, ids = net().to(dtype), torch.arange(3)
    model.register_buffer("ids", ids.expand(2, 3))
    ema = EMA(model, **CONSTANT)
    ema.update(), ids.add_(1), ema.update()
    assert ema.ema_model.ids.tolist() == [[1, 2, 3]] * 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("steps", [0, 3])
def test_shared_memory_stays_shared_and_current(dtype, steps):
    ema = train(EMA(net().to(dtype), **CONSTANT), steps)
    elsewhere = ema.ema_model.share_memory()[0].weight.detach()  # As another process holds it.
    ema.model[0].weight.data.fill_(2)
    for _ in range(30):
        ema.update()
    assert ema.ema_model[0].weight.is_shared() and elsewhere.eq(2).all()
