"""A method or hook that holds the live model runs the copy's weights in every kind of copy."""

import argparse
import collections
import copy
import dataclasses
import functools
import inspect
import pickle
import threading
import types
import weakref

import pytest
import torch
from accelerate.utils import convert_outputs_to_fp32
from diffusers.hooks import apply_layerwise_casting
from torch import nn
from torch.nn import functional

from emapytree import compat

from helpers import FIXTURES, copied, same, shift, started
from layers import X

pytestmark = pytest.mark.filterwarnings("ignore:(?!emapytree)")


class Trainer:
    """Holds the model beside things that cannot be copied, and things that must not be."""

    def __init__(self, model):
        self.model = model
        self.optimizer = torch.optim.Adam(model.parameters())
        self.lock = threading.Lock()
        self.log = []


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    layer: nn.Module


def after(model, hook):
    """Add `hook(x)` to the model's output."""
    model.register_forward_hook(lambda module, inputs, output: output + hook(inputs[0]))


def wrap_forward(model):
    original = model.forward

    @functools.wraps(original)
    def forward(x):
        return 2 * original(x)

    model.forward = forward


def wrap_twice(model):
    wrap_forward(model)
    original = model.forward
    model.forward = types.MethodType(lambda self, x: original(x) + self[0](x), model)


def partial_method(model):
    """As torchao does to each layer that it quantizes."""
    model.forward = types.MethodType(functools.partial(lambda self, x, inner: 2 * inner(x), inner=model.forward), model)


def through(wrap, unwrap):
    def patch(model):
        holder = wrap(model[0])
        after(model, lambda x: unwrap(holder)(x))

    return patch


def through_a_trainer(model):
    trainer = Trainer(model)
    after(model, lambda x: trainer.model[0](x))


def through_a_weak_reference_to_a_trainer(model):
    TRAINERS.append(Trainer(model))
    model.trainer = weakref.ref(TRAINERS[-1])
    model.register_forward_hook(lambda module, inputs, output: output + module.trainer().model[0](inputs[0]))


def recursive(model):
    def repeat(x, times=2):
        return repeat(model[0](x), times - 1) if times else x

    after(model, repeat)


def script(source):
    """At the top of a script, a function finds its variables among the globals."""
    return lambda model: exec(source, {"model": model, "after": after, "Trainer": Trainer})


TRAINERS = collections.deque(maxlen=2)
PATCHES = {
    "a wrapped forward": wrap_forward,
    "a method around that": wrap_twice,
    "a partial method": partial_method,
    "a partial": lambda model: setattr(model, "forward", functools.partial(nn.Sequential.forward, model)),
    "a compiled forward": lambda model: setattr(model, "forward", torch.compile(model.forward, backend="eager")),
    "a hook": lambda model: after(model, lambda x: model[0](x)),
    "a default": lambda model: after(model, lambda x, bias=model[0].bias: bias),
    "a keyword's default": lambda model: after(model, lambda x, *, bias=model[0].bias: bias),
    "an alias of a weight": through(lambda layer: layer.weight.detach().T, lambda alias: lambda x: x @ alias),
    "a tensor's method": through(lambda layer: layer.bias.mul, lambda method: method),
    "containers": through(lambda layer: {"a": [({layer},)]}, lambda held: next(iter(held["a"][0][0]))),
    "a key": through(lambda layer: {layer: 1}, lambda held: next(iter(held))),
    "a deque": through(lambda layer: collections.deque([layer]), lambda held: held[0]),
    "a namespace": through(lambda layer: types.SimpleNamespace(layer=layer), lambda held: held.layer),
    "slots": through(Record, lambda held: held.layer),
    "another module": through(lambda layer: nn.Sequential(layer, nn.Tanh()), lambda held: held),
    "a weak reference": through(weakref.ref, lambda held: held()),
    "a weak proxy": through(weakref.proxy, lambda held: held),
    "a trainer": through_a_trainer,
    "a weak reference to a trainer": through_a_weak_reference_to_a_trainer,
    "a recursive function": recursive,
    "a global model": script("after(model, lambda x: model[0](x))"),
    "a global method": script("old = model.forward\nmodel.forward = lambda x: 2 * old(x)"),
    "a global helper": script(
        "trainer = Trainer(model)\nf = lambda x: trainer.model[0](x)\nafter(model, lambda x: f(x))"
    ),
}


def patched(patch):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))
    patch(model)
    return model


def copy_of(model, kind):
    """A copy that holds the average of the model's weights and those one higher."""
    if kind == "compat.EMA":
        ema = compat.EMA(model, beta=0.5, min_value=0.5, update_after_step=-2, update_every=1)
        ema.update()
    else:
        ema = started(model)
    held = ema.ema_model if kind != "export" else None
    shift(model, 1)
    ema.update()
    return ema, ema.export() if held is None else held


KINDS = ["the view", "export", "compat.EMA"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("patch", PATCHES)
def test_the_copy_runs_the_average_and_the_model_its_own_weights(patch, kind):
    model, expected = patched(PATCHES[patch]), patched(PATCHES[patch])
    _ema, averaged = copy_of(model, kind)
    shift(expected, 0.5)
    torch.testing.assert_close(averaged(X), expected(X))
    shift(expected, 0.5)
    torch.testing.assert_close(model(X), expected(X))


@pytest.mark.parametrize("kind", KINDS)
def test_what_does_not_lead_to_the_model_stays_shared(kind):
    model, calls = patched(lambda model: None), 0
    trainer = Trainer(model)

    def hook(module, inputs, output):
        nonlocal calls
        calls += 1
        trainer.log.append(trainer.model[0].bias.clone())

    model.register_forward_hook(hook)
    _ema, averaged = copy_of(model, kind)
    averaged(X)
    assert calls == 1 and torch.equal(*trainer.log, averaged[0].bias)
    assert trainer.model is model and trainer.optimizer.param_groups[0]["params"][0] is model[0].weight


class System(nn.Module):
    """Holds the model as a LightningModule does, with a hook that reads a setting and records an output."""

    def __init__(self):
        super().__init__()
        self.net = patched(lambda model: None)
        self.trainer = types.SimpleNamespace(system=self, step=1)
        self.net.register_forward_hook(lambda module, inputs, output: self.record(output))

    def record(self, output):
        self.features = self.trainer.step * output + self.net[0].bias

    def __getstate__(self):
        return {**vars(self), "trainer": None}


@pytest.mark.parametrize("kind", [*KINDS, "a copy of an export"])
def test_a_hook_reads_and_assigns_the_current_attributes_of_what_holds_the_model(kind):
    system = System()
    _ema, averaged = copy_of(system.net, kind if kind in KINDS else "export")
    if kind not in KINDS:
        averaged = started(averaged).export()
    for step in (2, 3):
        system.trainer.step = step
        system.net(X)
        output = averaged(X)
        torch.testing.assert_close(system.features, step * output + averaged[0].bias)
    assert system.trainer.system is system and not torch.equal(system.net[0].bias, averaged[0].bias)


def test_such_a_hook_can_be_compiled():
    system = System()
    _ema, view = copy_of(system.net, "the view")
    compiled = torch.compile(view, backend="eager")
    for step in (2, 3):
        system.trainer.step = step
        output = compiled(X)
        torch.testing.assert_close(system.features, step * output + view[0].bias)


def test_the_class_of_what_holds_the_model_sees_no_new_subclass():
    registry = []

    class Registered(Trainer):
        def __init_subclass__(cls):
            registry.append(cls)

    _ema, view = copy_of(patched(through(Registered, lambda trainer: trainer.model)), "the view")
    view(X)
    assert not registry


def scale_by_the_global_trainer(module, inputs, output):
    return TRAINER.scale * output + TRAINER.model[0].bias


TRAINER = None


@pytest.mark.parametrize("holder", [types.SimpleNamespace, argparse.Namespace])
def test_a_pickle_has_the_attributes_that_a_global_trainer_had_then(monkeypatch, holder):
    model = patched(lambda model: model.register_forward_hook(scale_by_the_global_trainer))
    monkeypatch.setitem(globals(), "TRAINER", holder(model=model, scale=1))
    ema, exported = copy_of(model, "export")
    TRAINER.scale = 2
    with ema.swapped():
        expected = model(X)
    saved = pickle.dumps(exported)
    TRAINER.scale = 3
    torch.testing.assert_close(pickle.loads(saved)(X), expected)


@pytest.mark.parametrize("is_inside", [False, True])
@pytest.mark.parametrize("patch", ["a wrapped forward", "a compiled forward", "a weak reference", "a trainer"])
def test_a_deep_copy_of_the_average_runs_its_own_weights(patch, is_inside):
    model = patched(PATCHES[patch])
    ema, view = copy_of(model, "the view")
    if is_inside:
        model[0].ema = ema
    expected = view(X)
    kept = copy.deepcopy(ema)
    nn.init.zeros_(model[0].weight)
    ema.update()
    torch.testing.assert_close(kept(X), expected)


def test_a_cache_of_the_models_that_a_closure_holds_is_the_copys_own():
    model = patched(lambda model: None)
    cache = model.cache = {}
    after(model, lambda x: cache.setdefault("bias", model[0].bias.clone()))
    _ema, view = copy_of(model, "the view")
    view(X)
    assert not cache and torch.equal(view.cache["bias"], view[0].bias)


def test_a_scripts_hook_reads_and_assigns_its_other_globals():
    model = patched(lambda model: None)
    scope = {"model": model, "scale": 1, "calls": 0}
    exec("def hook(*_):\n global calls, seen\n calls += 1\n seen = scale * model[0].bias", scope)
    model.register_forward_hook(scope["hook"])
    _ema, view = copy_of(model, "the view")
    scope["scale"] = 3
    view(X)
    assert scope["calls"] == 1 and scope["model"] is model and torch.equal(scope["seen"], 3 * view[0].bias)


def add_the_global_models_bias(module, inputs, output):
    return output + MODEL[0].bias


MODEL = None


def test_a_copy_whose_hook_names_a_global_model_can_be_pickled_and_copied(monkeypatch):
    monkeypatch.setitem(globals(), "MODEL", patched(lambda m: m.register_forward_hook(add_the_global_models_bias)))
    ema, exported = copy_of(MODEL, "export")
    with ema.swapped():
        expected = MODEL(X)
    for each in (pickle.loads(pickle.dumps(exported)), copy.deepcopy(exported), started(exported)):
        torch.testing.assert_close(each(X), expected)


def test_an_export_with_such_a_hook_that_the_last_release_pickled_still_runs():
    exported = pickle.loads((FIXTURES / "release-0.2" / "export-with-hook.pickle").read_bytes())
    torch.testing.assert_close(exported(X), 2 * functional.linear(X, exported.weight, exported.bias))


def test_a_patched_method_keeps_its_signature():
    assert list(inspect.signature(started(patched(wrap_forward)).ema_model.forward).parameters) == ["input"]


def test_a_hook_that_writes_what_it_holds_spares_a_shared_weight():
    model = patched(lambda model: model[0].requires_grad_(False))
    alias = model[0].weight.detach()[0]
    after(model, lambda x: alias.zero_())
    before = copied(model)
    started(model, trainable_only=True)(X)
    same(model, before)


def test_a_closure_may_hold_another_module_of_the_tree():
    tree = {"first": nn.Linear(3, 3), "second": nn.Linear(3, 3)}
    first = tree["first"]
    after(tree["second"], lambda x: first(x))
    ema = started(tree)
    shift(first, 1)
    ema.update()
    with ema.swapped():
        expected = tree["second"](X)
    torch.testing.assert_close([ema.ema_pytree["second"](X), ema.export()["second"](X)], [expected] * 2)


def forever(layer):
    while True:
        yield layer


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "patch",
    [
        through(forever, next),
        through(lambda layer: functools.cache(layer.forward), lambda cached: cached),
        through(lambda layer: layer.bias.detach().view(torch.int32), lambda bits: lambda x: torch.add(x, bits)),
    ],
    ids=["a generator", "a cached method", "a weight's bits"],
)
def test_what_cannot_be_copied_is_refused_when_it_is_used(patch, kind):
    _ema, averaged = copy_of(patched(patch), kind)
    with pytest.raises(RuntimeError, match=r"closure.*cannot be copied.*second model"):
        averaged(X)


@pytest.mark.parametrize("trainable_only", [False, True])
def test_a_frozen_layer_that_diffusers_casts_for_each_forward(trainable_only):
    model = patched(lambda model: model[0].requires_grad_(False))
    apply_layerwise_casting(model[0], torch.float8_e4m3fn, torch.float32, skip_modules_pattern=None)
    ema = started(model, trainable_only=trainable_only)
    for _ in range(2):
        shift(model[2])
        model(X)
        ema.update()
        with ema.swapped():
            expected = model(X)
        torch.testing.assert_close([ema(X), ema.export()(X)], [expected] * 2)
    assert model[0].weight.dtype == torch.float8_e4m3fn


@pytest.mark.parametrize("patched_again", [False, True])
def test_accelerates_autocast_is_left_out_unless_a_later_patch_holds_it(patched_again):
    model = nn.Linear(3, 3)
    plain = copy.deepcopy(model)
    # This is what `Accelerator.prepare` does under mixed precision.
    model._original_forward = model.forward
    model.forward = types.MethodType(convert_outputs_to_fp32(torch.autocast("cpu")(nn.Linear.forward)), model)
    if patched_again:
        wrap_forward(model)
    expected = model(X) if patched_again else plain(X)
    ema = started(model)
    shift(model)
    assert torch.equal(ema(X), expected) and torch.equal(ema.export()(X), expected)
