"""`EMAPytree` on JAX trees."""

import equinox as eqx
import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from flax.core import FrozenDict
from safetensors.torch import load, save

from emapytree import EMAPytree, functional
from emapytree.schedules import Constant

from helpers import refused, same, started

X = jnp.linspace(-1, 1, 12).reshape(4, 3)


class Dropped(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.linear, self.dropout = nnx.Linear(3, 2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.dropout(self.linear(x))


def shifted(tree, amount):
    return jax.tree.map(lambda x: x + amount if eqx.is_inexact_array(x) else x, tree)


def linen():
    return flax.linen.Dense(2).init(jax.random.key(0), X)


TREES = {
    "dict": lambda: {"w": jnp.ones((2, 2)), "half": jnp.ones(3, jnp.bfloat16), "n": jnp.array(3), "none": None},
    "linen": linen,
    "frozen": lambda: FrozenDict(linen()),
    "nnx": lambda: nnx.state(Dropped()),
    "equinox": lambda: eqx.nn.MLP(3, 2, 4, 1, key=jax.random.key(0)),
}


@pytest.mark.parametrize("kind", TREES)
@pytest.mark.parametrize("overlap", [False, True])
def test_trees_come_back_with_their_own_types(kind, overlap, kernel):
    tree = TREES[kind]()
    ema = started(tree, overlap=overlap)
    earlier = ema.ema_pytree
    ema.update(shifted(tree, 4))
    assert ema.ema_pytree is ema.ema_pytree
    assert jax.tree.structure(ema.ema_pytree) == jax.tree.structure(tree)
    for found, expected in ((ema.ema_pytree, shifted(tree, 2)), (earlier, tree)):
        for a, b in zip(*(jax.tree.leaves(eqx.filter(t, eqx.is_array)) for t in (found, expected))):
            assert isinstance(a, jax.Array) and a.dtype == b.dtype
            assert jnp.allclose(a, b) if eqx.is_inexact_array(a) else (a == b).all()


def test_an_equinox_average_is_callable():
    model = TREES["equinox"]()
    ema = started(model)
    ema.update(shifted(model, 2))
    np.testing.assert_allclose(ema(X[0]), shifted(model, 1)(X[0]), rtol=1e-5)


def test_dropouts_keys_and_counters_are_copied_and_saved():
    model = Dropped()
    ema = started(nnx.state(model))
    model(X)
    ema.update(nnx.state(model))
    resumed = EMAPytree(nnx.state(Dropped()), schedule=Constant(0.5))
    resumed.load_state_dict(load(save(ema.state_dict())))
    np.testing.assert_array_equal(nnx.merge(nnx.graphdef(model), resumed.ema_pytree)(X), model(X))


def test_frameworks_mix_in_one_tree():
    module = torch.nn.Linear(1, 1, bias=False)
    tree = {"jax": jnp.zeros(1), "numpy": np.zeros(1), "torch": module}
    torch.nn.init.zeros_(module.weight)
    ema = started(tree)
    held = ema.ema_pytree["torch"]
    torch.nn.init.ones_(module.weight)
    ema.update({**tree, "jax": jnp.ones(1), "numpy": np.ones(1)})
    assert held.weight.item() == 0.5
    found = ema.ema_pytree
    assert isinstance(found["jax"], jax.Array) and isinstance(found["numpy"], np.ndarray)
    assert (found["jax"][0], found["numpy"][0], found["torch"] is held) == (0.5, 0.5, True)


def test_one_array_under_two_paths_is_not_a_tie():
    zeros = jnp.zeros(1)
    ema, resumed = (started({"a": zeros, "b": zeros}) for _ in range(2))
    ema.update({"a": zeros + 2, "b": zeros + 4})
    resumed.load_state_dict(ema.state_dict())
    assert [float(value[0]) for value in resumed.ema_pytree.values()] == [1, 2]


@pytest.mark.parametrize("overlap", [False, True])
def test_the_caller_may_donate_its_buffers(overlap):
    step = jax.jit(lambda tree: shifted(tree, 1), donate_argnums=0)
    tree = {"w": jnp.zeros(100_000)}
    ema = started(tree, overlap=overlap)
    for _ in range(3):
        old, tree = tree, step(tree)
        assert old["w"].is_deleted()
        ema.update(tree)
    step(tree)
    step(ema.ema_pytree)
    assert set(ema.ema_pytree["w"].tolist()) == set(ema.weights()["w"].tolist()) == {2.125}
    assert set(ema.export()["w"].tolist()) == {2.125}
    with refused(ema, RuntimeError, r"'w' was deleted.*ema\.update\(params\)"):
        ema.update()


def test_what_cannot_work_says_what_to_use():
    ema = started({"w": jnp.ones(4)})
    for call in (ema.copy_to, lambda: ema.swapped().__enter__()):
        with refused(ema, TypeError, r"'w' is immutable.*ema_pytree"):
            call()
    with refused(ema, TypeError, r"'w' is a traced value.*functional"):
        jax.jit(ema.update)(ema.pytree)
    sharding = jax.sharding.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.sharding.PartitionSpec("x"))
    with refused(ema, ValueError, r"'w' is sharded over 4 devices.*functional"):
        ema.update(jax.device_put(ema.pytree, sharding))
    with pytest.raises(ValueError, match="in place"):
        EMAPytree(ema.pytree, {"w": jnp.zeros(4)})


def test_a_flax_model_trains_averages_and_resumes():
    model, optimizer = flax.linen.Dense(2), optax.adam(0.1)

    def loss(params):
        return ((model.apply(params, X) - 1) ** 2).mean()

    @jax.jit
    def step(params, state):
        updates, state = optimizer.update(jax.grad(loss)(params), state)
        return optax.apply_updates(params, updates), state

    params = linen()
    state = optimizer.init(params)
    ema, resumed = (EMAPytree(params, schedule=Constant(0.8)) for _ in range(2))
    for index in range(60):
        params, state = step(params, state)
        ema.update(params)
        resumed.load_state_dict(load(save(ema.state_dict()))) if index == 30 else None
        resumed.update(params) if index > 30 else None
    same(resumed, ema)
    assert loss(ema.ema_pytree) < 0.01 * loss(linen())


@pytest.mark.since("flax", "0.11", "does not register a module as a pytree")
def test_what_is_written_to_a_flax_view_reaches_the_average():
    model = nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), nnx.BatchNorm(2, momentum=0.5, rngs=nnx.Rngs(0)))
    ema = started(model)
    view = ema.ema_pytree
    view.layers[0].kernel[...] = jnp.full((2, 2), 5.0)
    view.train()
    view(jnp.ones((4, 2)))
    exported = ema.export()
    assert exported.layers[0].kernel[...].tolist() == [[5, 5], [5, 5]]
    assert exported.layers[1].mean[...].tolist() == [5, 5] != model.layers[1].mean[...].tolist()


@pytest.mark.since("flax", "0.12", "has no SpectralNorm")
def test_flaxs_singular_vectors_are_copied():
    old = flax.linen.SpectralNorm(flax.linen.Dense(2)).init(jax.random.key(0), jnp.ones(2), update_stats=True)
    new = nnx.SpectralNorm(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), rngs=nnx.Rngs(0))
    assert "copy: 1" in repr(started(old)) and "copy: 1" in repr(started(new))


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_a_traced_function_may_close_over_a_tree_with_keys(impl):
    """Orbax is given the shapes of a state in this way."""
    tree = {"keys": jax.random.split(jax.random.key(0, impl=impl), 3), "w": jnp.ones(2, jnp.bfloat16)}
    state = functional.init(tree)
    shapes = jax.eval_shape(lambda: functional.init(tree))
    assert jax.tree.all(jax.tree.map(lambda a, b: (a.shape, a.dtype) == (b.shape, b.dtype), shapes, state))
    updated = jax.jit(lambda state: functional.update(state, tree, update_every=2))(state)
    assert (functional.average(updated)["keys"] == tree["keys"]).all()
