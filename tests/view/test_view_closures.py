"""A method or hook that holds a part of the live model runs the copy's weights in every kind of copy."""

import copy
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

from helpers import FIXTURES, shift, started
from layers import X

pytestmark = pytest.mark.filterwarnings("ignore:(?!emapytree)")


class Trainer:
    """Holds the model beside things that cannot be copied, and things that must not be."""

    def __init__(self, model):
        self.model = model
        self.optimizer = torch.optim.Adam(model.parameters())
        self.lock = threading.Lock()
        self.log = []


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


def recursive(model):
    def repeat(x, times=2):
        return repeat(model[0](x), times - 1) if times else x

    after(model, repeat)


def script(source):
    """At the top of a script, a function finds its variables among the globals."""
    return lambda model: exec(source, {"model": model, "after": after, "Trainer": Trainer})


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
    "a weak reference": through(weakref.ref, lambda held: held()),
    "a recursive function": recursive,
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
def test_a_hook_that_records_into_the_trainer_which_owns_the_model_stays_shared(kind):
    model = patched(lambda model: None)
    trainer = Trainer(model)
    model.register_forward_hook(lambda module, inputs, output: trainer.log.append(output))
    _ema, averaged = copy_of(model, kind)
    assert averaged(X) is trainer.log[0] and trainer.model is model


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "source",
    [
        "old = model.forward\nmodel.forward = lambda x: 2 * old(x)",
        "trainer = Trainer(model)\nmodel[2].forward = lambda x: trainer.model[0](x)",
        "model.forward = (lambda held: lambda x: held['layer'](x))({'layer': model[0]})",
    ],
)
def test_a_replaced_method_that_would_still_run_the_live_model_is_refused(source, kind):
    with pytest.raises(RuntimeError, match=r"\.forward reaches the live model.*`self`"):
        copy_of(patched(script(source)), kind)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "patch", [script("after(model, lambda x: model[0](x))"), through(lambda layer: [layer], lambda held: held[0])]
)
def test_a_hook_that_names_the_live_weights_is_reported(patch, kind):
    with pytest.warns(UserWarning, match=r"Sequential\._forward_hooks holds the live weights"):
        copy_of(patched(patch), kind)


@pytest.mark.parametrize("is_inside", [False, True])
@pytest.mark.parametrize("patch", ["a wrapped forward", "a compiled forward", "a weak reference"])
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


def test_an_export_with_such_a_hook_that_the_last_release_pickled_still_runs():
    exported = pickle.loads((FIXTURES / "release-0.2" / "export-with-hook.pickle").read_bytes())
    torch.testing.assert_close(exported(X), 2 * functional.linear(X, exported.weight, exported.bias))


def test_a_patched_method_keeps_its_signature():
    assert list(inspect.signature(started(patched(wrap_forward)).ema_model.forward).parameters) == ["input"]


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
