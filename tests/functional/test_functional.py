import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import torch
from flax import nnx
from test_jax import TREES, Dropped, X, linen
from test_schedules import FORMULAS

from emapytree import EMAPytree, schedules
from emapytree.functional import average, init, optax_average, update
from emapytree.schedules import Constant, Debiased

from helpers import may_lag

VALUES = np.random.default_rng(0).normal(size=(30, 4)).astype("float32")
HALF = functools.partial(update, schedule=Constant(0.5))


@pytest.mark.parametrize("library", [jnp, torch, np])
@pytest.mark.parametrize("schedule", [*(schedule for schedule, _ in FORMULAS), lambda t: t / (t + 3)])
@pytest.mark.parametrize(("warm_up", "every"), [(0, 1), (5, 3), (6, 3)])
@may_lag
def test_it_agrees_with_the_class(library, schedule, warm_up, every):
    options = {"schedule": schedule, "update_after_step": warm_up, "update_every": every}
    trees = [{"w": library.asarray(value), "n": library.asarray(index)} for index, value in enumerate(VALUES)]
    step = functools.partial(update, **options)
    step = jax.jit(step) if library is jnp else step
    ema, state = EMAPytree(trees[-1], **options), init(trees[-1])
    for tree in trees:
        ema.update(tree)
        state = step(state, tree)
        found = average(state)
        np.testing.assert_allclose(found["w"], ema.weights()["w"], atol=2e-6)
        assert int(found["n"]) == ema.weights()["n"]
    assert type(found["w"]) is type(tree["w"])


@pytest.mark.parametrize(
    "schedule",
    [
        schedules.InverseGamma(1 - 1e-9),
        Constant(1 - 1e-7, per_step=True),
        schedules.NumUpdates(1 - 1e-9),
        Debiased(1 - 1e-7),
        schedules.Cosine(0.996, 1, 10_001_000),
        schedules.HalfLife(1e7, 0.5),
        schedules.PowerFunction(0.1),
        schedules.Uniform(),
    ],
)
@pytest.mark.parametrize("step", [1, 999, 9_999_999])
def test_the_weight_is_accurate_in_traced_float32(schedule, step):
    state = {**init(jnp.zeros(())), "step": jnp.array(step)}
    moved = jax.jit(functools.partial(update, schedule=schedule))(state, jnp.ones(()))
    assert float(average(moved)) == pytest.approx(1 - schedule(step + 1), rel=1e-5, abs=0)


def test_debiased_equals_optax():
    theirs = optax.ema(0.9)
    their_state, state, ema = (
        theirs.init(VALUES[0]),
        init(jnp.array(VALUES[0])),
        EMAPytree(VALUES[0], schedule=Debiased(0.9)),
    )
    for value in jnp.array(VALUES):
        expected, their_state = theirs.update(value, their_state)
        state = update(state, value, schedule=Debiased(0.9))
        ema.update(value)
        np.testing.assert_allclose([average(state), ema.ema_pytree], [expected, expected], atol=2e-6)


@pytest.mark.parametrize("library", [jnp, torch])
def test_half_precision_accumulates_in_float32_and_masks_survive(library):
    def tree(value):
        return {"w": library.full((2,), value, dtype=library.bfloat16), "mask": library.asarray([-np.inf])}

    step = functools.partial(update, schedule=Constant(0.9999))
    step = jax.jit(step) if library is jnp else step
    state, later = step(init(tree(1)), tree(1)), tree(2)
    for _ in range(1000):
        state = step(state, later)
    assert float(state["average"]["w"][0]) == pytest.approx(1.09517, abs=2e-5)
    assert (average(state)["w"].dtype, float(average(state)["mask"][0])) == (library.bfloat16, -np.inf)


@pytest.mark.filterwarnings("ignore:.*had a NaN")
@pytest.mark.parametrize("library", [jnp, torch, np])
def test_values_that_are_not_finite_are_left_out_as_by_the_class(library):
    nan, inf = np.nan, np.inf
    steps = np.float32([[1, 1, -inf, -inf, 1], [nan, 1, -inf, -inf, inf], [3, inf, -inf, 4, 3], [5, 5, -inf, 6, 5]])
    state, ema = init(library.asarray(steps[0])), EMAPytree(steps[0], schedule=0.5)
    for values in steps:
        state = HALF(state, library.asarray(values))
        ema.update(values)
    assert average(state).tolist() == ema.ema_pytree.tolist() == [3.5, 3, -inf, 5, 3.5]


@pytest.mark.parametrize("library", [torch, np])
def test_it_neither_changes_nor_aliases_its_inputs(library):
    tree = {"w": library.zeros(1), "n": library.asarray([0])}
    states = [init(tree)]
    states.append(HALF(states[0], tree))
    for leaf in tree.values():
        leaf += 4
    HALF(states[1], tree)
    assert [float(leaf[0]) for state in states for leaf in average(state).values()] == [0] * 4


@pytest.mark.parametrize("kind", ["dict", "frozen", "nnx"])
def test_it_is_traced_once_even_with_everything_donated(kind):
    traces = []

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(state, tree):
        traces.append(1)
        return HALF(state, tree, update_every=2, update_after_step=1), tree

    tree = TREES[kind]()
    state = init(tree)
    for _ in range(5):
        state, tree = step(state, tree)
    assert (len(traces), int(state["step"])) == (1, 5)
    assert jax.tree.structure(average(state)) == jax.tree.structure(tree)


def test_scan_and_vmap():
    def run(values):
        state, _ = jax.lax.scan(
            lambda s, x: (update(s, x, schedule=schedules.Uniform()), None), init(values[0]), values
        )
        return average(state)

    batch = jnp.stack([VALUES, 2 * VALUES]).astype(jnp.float16)
    np.testing.assert_allclose(jax.vmap(run)(batch), np.asarray(batch, "float64").mean(1), atol=1e-3)
    states = jax.vmap(HALF)(jax.vmap(init)(batch), batch)
    assert (states["step"].shape, average(states).dtype) == ((2,), jnp.float16)


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
@pytest.mark.since("jax", "0.7", "spells meshes differently")
def test_sharding_is_kept(axis_type):
    mesh = jax.make_mesh((4,), ("x",), (getattr(jax.sharding.AxisType, axis_type),))
    sharding = jax.NamedSharding(mesh, jax.P("x"))
    with jax.set_mesh(mesh):
        tree = jax.device_put({"w": jnp.zeros((8, 2), jnp.bfloat16), "n": jnp.arange(8)}, sharding)
        step = jax.jit(HALF)
        state = step(step(init(tree), tree), {**tree, "w": tree["w"] + 2})
        assert "all-" not in step.lower(state, tree).compile().as_text()
        for leaf in jax.tree.leaves([init(tree)["average"], state["average"], average(state)]):
            assert leaf.sharding.is_equivalent_to(sharding, leaf.ndim)
        assert (average(state)["w"] == 1).all()


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.since("orbax-checkpoint", "0.6", "has another interface")
def test_an_orbax_round_trip(dtype, tmp_path):
    tree = jax.tree.map(lambda x: x.astype(dtype), linen())
    state = HALF(HALF(init(tree), tree), jax.tree.map(jnp.exp, tree))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        for target in (init(tree), None):
            restored = checkpointer.restore(tmp_path / "state", target)
            found, expected = average(HALF(restored, tree)), average(HALF(state, tree))
            jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), found, expected)


def test_prng_keys_are_copied():
    model = Dropped()
    state = init(nnx.state(model))
    model(X)
    state = jax.jit(HALF)(state, nnx.state(model))
    np.testing.assert_array_equal(nnx.merge(nnx.graphdef(model), average(state))(X), model(X))


def test_the_optax_transformation_averages_the_updated_parameters():
    optimizer = optax.chain(optax.sgd(1.0), optax_average(schedules.Uniform()))
    params = jnp.zeros(4)
    state = optimizer.init(params)
    for gradient in VALUES:
        updates, state = jax.jit(optimizer.update)(gradient, state, params)
        params = optax.apply_updates(params, updates)
    np.testing.assert_allclose(params, -VALUES.sum(0), atol=1e-5)
    np.testing.assert_allclose(average(state[-1]), -VALUES.cumsum(0).mean(0), atol=1e-5)
    with pytest.raises(ValueError, match="params"):
        optimizer.update(params, state)


def test_torch_compile():
    step, state = torch.compile(HALF, backend="eager"), init({"w": torch.zeros(1)})
    for value in (0.0, 4.0, 4.0):
        state = step(state, {"w": torch.tensor([value])})
    assert average(state)["w"] == 3


def test_bad_input_is_named():
    state = init({"w": jnp.ones(4)})
    for call, match in [
        (lambda: update(state, {"v": jnp.ones(4)}), "lacks 'w'"),
        (lambda: update(state, {"w": jnp.ones(1)}), r"'w' is float32\[1\]"),
        (lambda: update({"w": jnp.ones(4)}, state), "comes first"),
        (lambda: update(state, {"w": jnp.ones(4)}, update_every=0), "update_every"),
        (lambda: init({"net": torch.nn.Linear(1, 1)}), "'net' is an nn.Module"),
        (lambda: init({"lr": 0.1}), "no arrays"),
    ]:
        with pytest.raises((TypeError, ValueError), match=match):
            call()
