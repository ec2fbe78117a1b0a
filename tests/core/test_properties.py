"""Random trees against a plain float64 model."""

import collections
import types

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from emapytree import EMAPytree
from emapytree.schedules import Constant

from helpers import Reference, close, same, shift, started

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
