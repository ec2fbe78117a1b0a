"""Random trees, and random sequences of calls, against a plain float64 model."""

import collections
import io
import types

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test
from torch import nn

from emapytree import EMAPytree
from emapytree.schedules import Constant

from helpers import Reference, close, copied, net, refused, same, shift, started

pytestmark = pytest.mark.usefixtures("kernel")
FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]

leaves = st.tuples(
    st.sampled_from(["tensor", "parameter", "transposed", "numpy"]),
    st.lists(st.integers(0, 5), max_size=3),
    st.sampled_from([*FLOATS, torch.int64]),
)
recipes = st.recursive(
    leaves,
    lambda inner: st.tuples(
        st.sampled_from(["dict", "list", "tuple", "ordered", "space"]), st.lists(inner, min_size=1)
    ),
    max_leaves=10,
)


def grow(recipe, path, flat):
    """Build a tree, and note a torch view of each leaf under its expected path."""
    if len(recipe) == 3:
        kind, shape, dtype = recipe
        tensor = (10 * torch.rand(shape)).to(dtype)
        tensor = flat[".".join(path)] = tensor.transpose(0, -1) if kind == "transposed" else tensor
        if kind == "numpy" and dtype != torch.bfloat16:
            return tensor.numpy()
        return nn.Parameter(tensor, tensor.is_floating_point()) if kind == "parameter" else tensor
    kind, parts = recipe
    keys = [str(index) if kind in ("list", "tuple") else f"k{-index}" for index in range(len(parts))]
    children = {key: grow(part, [*path, key], flat) for key, part in zip(keys, parts)}
    if kind in ("list", "tuple"):
        return {"list": list, "tuple": tuple}[kind](children.values())
    return {"dict": dict, "ordered": collections.OrderedDict, "space": types.SimpleNamespace}[kind](**children)


@settings(max_examples=120)
@given(recipes, st.floats(0, 0.999))
def test_random_trees(recipe, decay):
    flat, reference = {}, Reference(decay)
    tree = grow(recipe, [], flat)
    ema = EMAPytree(tree, schedule=Constant(decay))
    view = ema.ema_pytree
    for _ in range(4):
        shift(flat)
        ema.update()
        reference.update(flat)
    close(ema.weights(torch.float64), reference.values)
    assert isinstance(view, np.ndarray) == isinstance(tree, np.ndarray)
    same(started(view).weights(), ema.weights())


class Run(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.model, self.reference, self.saved, self.view = net(), Reference(0.8), None, None
        self.ema = started(self.model, 0.8)
        self.reference.update(self.model)

    @rule()
    def update(self):
        shift(self.model)
        self.ema.update()
        self.reference.update(self.model)

    @rule()
    def swap(self):
        live = copied(self.model)
        with self.ema.swapped():
            close(self.model, self.reference.values, 0.01)
        same(self.model, live)

    @rule(how=st.sampled_from(["data", "parameter", "assign", "layer"]))
    def rebind(self, how):
        layer = self.model[0]
        if how == "data":
            layer.weight.data = torch.randn_like(layer.weight).T.contiguous().T
        elif how == "parameter":
            layer.bias = nn.Parameter(torch.randn_like(layer.bias))
        elif how == "assign":
            self.model.load_state_dict(copied(self.model), assign=True)
        else:
            self.model[0] = nn.Linear(3, 4).to(layer.weight.dtype)

    @rule(dtype=st.sampled_from(FLOATS))
    def cast(self, dtype):
        nn.ModuleList([self.model, self.ema]).to(dtype)

    @rule()
    def take_the_view(self):
        self.view = self.ema.ema_pytree

    @rule()
    def offer_a_wrong_tree(self):
        with refused(self.ema, ValueError, "shape"):
            self.ema.update(net(5))

    @rule()
    def save(self):
        file = io.BytesIO()
        torch.save(self.ema.state_dict(), file)
        self.saved = file.getvalue(), dict(self.reference.values), self.reference.count

    @precondition(lambda self: self.saved)
    @rule(fresh=st.booleans())
    def load(self, fresh):
        data, values, self.reference.count = self.saved
        self.reference.values = dict(values)
        if fresh:
            self.ema, self.view = EMAPytree(self.model, schedule=Constant(0.8)), None
        self.ema.load_state_dict(torch.load(io.BytesIO(data), weights_only=True))

    @invariant()
    def agrees(self):
        # Through the state and the held view, since reading weights() would bring the plan up to date.
        state = self.ema.state_dict()
        close({key: state["average/" + key.replace(".", "/")] for key in self.reference.values}, self.reference.values)
        assert state["step"] == self.reference.count
        if self.view is not None:
            close(self.view, self.reference.values, 0.01)


def test_random_sequences_of_calls():
    run_state_machine_as_test(Run, settings=settings(max_examples=40, stateful_step_count=25))
