"""A new tree at each update takes a shortcut, which must notice all that a full walk does."""

import weakref

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn

from helpers import Reference, close, net, refused, same, shift, started

pytestmark = pytest.mark.usefixtures("kernel")


def tree():
    tied = torch.rand(2)
    return {"a": torch.rand(2, 2), "n": torch.randint(9, ()), "t": [tied, tied], "none": None, "lr": 0.1}


def flat(tree):
    return {"a": tree["a"].resolve_neg(), "n": tree["n"], "t.0": tree["t"][0], "t.1": tree["t"][1]}


def warmed_up(**options):
    first, reference = tree(), Reference()
    ema = started(first, **options)
    reference.update(flat(first))
    for _ in range(3):
        ema.update(new := tree())
        reference.update(flat(new))
    return ema, reference


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        "pass",
        "new['a'] = new['a'].T",
        "new['a'] = new['a'].double()",
        "new['a'] = torch.rand(9)[3:7].view(2, 2)",
        "new['a'] = torch.rand(1).expand(2, 2)",
        "new['a'] = new['a']._neg_view()",
        "new['a'] = torch.frombuffer(bytearray(b'?' * 17), dtype=torch.float32, offset=1).view(2, 2)",
        "new['a'] = torch.autograd.grad(new['a'].requires_grad_().sgn().sum(), new['a'])[0]",  # It has no memory.
        "new['a'] = nn.Parameter(new['a'])",
        "new['t'][1] = torch.rand(2)",
        "new['t'] = tuple(new['t'])",
        "new['a'] = new.pop('a')",
        "new['lr'] = 'constant'",
    ],
)
def test_what_can_be_followed_is(change, overlap):
    ema, reference = warmed_up(overlap=overlap)
    view = ema.ema_pytree
    for changed in (True, True, False):
        new = tree()
        if changed:
            exec(change)
        ema.update(new)
        reference.update(flat(new))
    close(ema.weights(), reference.values)
    close({"a": view["a"]}, {"a": reference.values["a"]})


@pytest.mark.parametrize(
    ("change", "match"),
    [
        ("new['a'] = torch.rand(4)", "'a' has shape"),
        ("new['a'] = torch.rand(2, 2, 1)", "'a' has shape"),
        ("new['a'] = new['a'].view(torch.int32)", "'a' has dtype"),
        ("new['a'] = new['a'].to('meta')", "'a' is on the meta"),
        ("new['a'] = new['a'].to_sparse()", "'a' is a torch.sparse"),
        ("new['a'].untyped_storage().resize_(8)", "'a' was freed"),
        ("new['a'] = None", "lacks 'a'"),
        ("new['a'] = {'inner': new['a']}", "lacks 'a'"),
        ("new['none'] = torch.ones(1)", "unexpected 'none'"),
        ("new['lr'] = [torch.ones(1)]", r"unexpected 'lr\.0'"),
        ("new['t'].append(torch.ones(1))", r"unexpected 't\.2'"),
        ("new['b'] = new.pop('a')", "lacks 'a'"),
    ],
)
def test_the_rest_is_refused(change, match):
    (ema, _), new = warmed_up(), tree()
    exec(change)
    with refused(ema, (TypeError, ValueError, RuntimeError), match):
        ema.update(new)


def test_a_new_leaf_that_is_the_average_itself_is_parted_from_it():
    ema, _ = warmed_up()
    with pytest.warns(UserWarning, match="'a' was made to share memory"):
        ema.update({**tree(), "a": ema.ema_pytree["a"].detach()})


@pytest.mark.parametrize("change", ["model[3] = nn.Linear(4, 2)", "model[1].running_var.data = torch.rand(4)", "pass"])
def test_a_module_that_rebinds_a_buffer_at_each_step_and_then_settles(change):
    model, reference = net(), Reference()
    ema = started(model)
    view = ema.ema_pytree
    reference.update(model)
    for step in range(30):
        if step < 6:
            model[1].running_mean = torch.rand(4)
        if step in (4, 25):
            exec(change, {"model": model, "nn": nn, "torch": torch})
        shift(model)
        ema.update()
        reference.update(model)
    close(view, reference.values)
    same(view, ema.weights())


def test_a_buffer_that_is_registered_again_as_unsaved_is_missed():
    model = net()
    ema = started(model)
    for _ in range(2):
        model[1].running_mean = torch.rand(4)
        ema.update()
    model[1].register_buffer("running_mean", torch.rand(4), persistent=False)
    with refused(ema, ValueError, r"lacks '1\.running_mean'"):
        ema.update()


@pytest.mark.parametrize("make", [np.asarray, jnp.asarray, lambda x: jnp.asarray(x, jnp.bfloat16)])
def test_new_arrays_are_read_and_checked(make):
    ema = started({"w": make(np.zeros(2))})
    for value in (8.0, 8.0, 16.0):
        ema.update({"w": make(np.full(2, value))})
    assert ema.weights()["w"].tolist() == [11, 11]
    with refused(ema, ValueError, "'w' has shape"):
        ema.update({"w": make(np.zeros(3))})


@pytest.mark.parametrize("on_change", ["raise", "adapt"])
def test_a_generator_in_each_new_tree_is_read_once_and_not_kept(on_change):
    def tree(value, dtype):
        leaf = torch.full((2,), value, dtype=dtype)
        old.append(weakref.ref(leaf))
        return {"a": (each for each in [leaf]), "b": torch.zeros(1)}

    old = []
    ema = started(tree(0, torch.float32), on_change=on_change)
    for dtype in [torch.float32] * 3 + [torch.float64] * 3:
        ema.update(tree(64, dtype))
    assert ema.weights()["a.0"].tolist() == [63, 63]
    assert sum(reference() is not None for reference in old) == 1
