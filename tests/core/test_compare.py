import random

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from torch import nn

from emapytree import EMAOptimizer, EMAPytree, compare

from helpers import copied, net, same, shift, started

X = torch.linspace(-1, 1, 12).reshape(4, 3)


def trained(model, *decays):
    averages = [started(model, decay) for decay in decays]
    for _ in range(3):
        shift(model)
        for ema in averages:
            ema.update()
    return averages


def draw():
    return torch.rand(()).item(), random.random(), np.random.rand()


def seed():
    torch.manual_seed(1), random.seed(1), np.random.seed(1)


def loss(model):
    return model(X).square().mean()


@pytest.mark.parametrize("maximize", [False, True])
def test_the_scores_are_those_of_separate_models(maximize):
    model = net()
    averages = trained(model, 0.5, 0.9)
    result = compare(loss, *averages, maximize=maximize)
    expected = [loss(each).item() for each in (model.eval(), *(ema.export() for ema in averages))]
    assert [result.raw, *result.scores] == expected
    best = expected.index((max if maximize else min)(expected))
    assert result.best is [None, *averages][best]
    header, *rows = str(result).splitlines()
    assert header.split()[:-3] == ["weights", "lag", "score"]
    assert [row.endswith("best") for row in rows] == [index == best for index in range(3)]
    assert all(f"{score:.6g}" in row for score, row in zip(expected, rows)) and "decay=0.9" in rows[2]


@pytest.mark.parametrize(
    ("scores", "best"), [((1, 1, 1), None), ((2, 1, 1), 0), ((np.nan, 3, np.nan), 0), ((1, np.nan, 0), 1)]
)
def test_raw_wins_a_tie_and_nan_never_wins(scores, best):
    averages, given = trained(net(), 0.5, 0.9), iter(scores)
    assert compare(lambda model: next(given), *averages).best is (None if best is None else averages[best])


@pytest.mark.parametrize("fails_at", [None, 1, 2])
def test_each_call_has_the_same_conditions_and_leaves_no_trace(fails_at):
    model, seen = net(), []
    model[2].eval()
    (ema,) = trained(model, 0.5)
    weights, state = copied(model), copied(ema)

    def evaluate(given):
        assert given is model and not torch.is_grad_enabled()
        assert not any(module.training for module in model.modules())
        seen.append(draw())
        model.train()(X)  # Writes BatchNorm's statistics.
        return 1 / (len(seen) != fails_at)

    seed()
    if fails_at:
        with pytest.raises(ZeroDivisionError):
            compare(evaluate, ema)
    else:
        compare(evaluate, ema)
    assert seen == [draw()] * (fails_at or 2)
    assert [module.training for module in model.modules()] == [True, True, True, False, True]
    same(model, weights)
    same(ema, state)


class Merging(nn.Linear):
    """Like loralib's layers, it folds an adapter into its frozen weight in eval mode, and loses bits in doing so."""

    def __init__(self):
        super().__init__(3, 2)
        self.weight.requires_grad_(False)
        self.delta, self.merged = nn.Parameter(100 * torch.randn(2, 3)), False

    def train(self, mode=True):
        if self.merged == mode:
            self.weight.data += -self.delta.data if mode else self.delta.data
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.merged else x @ self.delta.T)


@pytest.mark.parametrize("trainable_only", [False, True])
def test_a_layer_that_merges_in_eval_mode_gets_its_exact_bits_back(trainable_only):
    model = Merging()
    ema = started(model, trainable_only=trainable_only)
    model.delta.data += 1
    ema.update()
    before = copied(model)
    result = compare(loss, ema)
    same(model, before)
    assert model.training and not model.merged
    assert [result.raw, *result.scores] == pytest.approx([loss(model).item(), loss(ema.export()).item()])


def test_an_average_of_a_part_may_follow_that_of_the_whole():
    model = net()
    whole, part = started(model), started(model[3])
    shift(model)
    result = compare(loss, whole, part)
    with part.swapped():
        assert result.scores[1] == loss(model.eval()).item()
    with pytest.raises(ValueError, match="with that of the whole model first"):
        compare(loss, part, whole)


def test_what_cannot_be_compared_is_refused():
    model = net()
    ema, optimizer = started(model), EMAOptimizer(torch.optim.SGD(model.parameters()))
    for arguments in ((ema, loss), (loss,), (ema,)):
        with pytest.raises(TypeError, match=r"compare\(evaluate, ema\)"):
            compare(*arguments)
    with pytest.raises(TypeError, match=r"pass its `\.ema`"):
        compare(loss, optimizer)
    with pytest.raises(ValueError, match="Average 2 has weights that the model of the first one lacks"):
        compare(loss, ema, started(net()))
    with pytest.raises(TypeError, match="What evaluate returns must be a number"):
        compare(lambda model: "1.0", ema)
    with started(model).swapped(), pytest.raises(RuntimeError, match="Cannot compare inside swapped"):
        compare(loss, ema)


@pytest.mark.parametrize(
    "wrap", [float, torch.tensor, lambda x: torch.tensor([[x]]), lambda x: np.array([x]), jnp.array]
)
def test_a_score_may_be_any_one_number(wrap):
    scores = iter([2.0, 1.0])
    result = compare(lambda model: wrap(next(scores)), *trained(net(), 0.5))
    assert (result.raw, result.scores) == (2.0, [1.0]) and type(result.raw) is float


@pytest.mark.parametrize(("by", "wins"), [("fid", True), ("loss", False)])
def test_one_of_several_scores_decides_and_all_are_printed(by, wins):
    (ema,) = trained(net(), 0.5)
    scores = [{"loss": 1.0, "fid": 9.5, "a\nb": 0.0}, {"loss": 2.0, "fid": 7.25, "a\nb": 0.0}]
    given = ({key: torch.tensor([value]) for key, value in score.items()} for score in scores)
    result = compare(lambda model: next(given), ema, by=by)
    assert [result.raw, *result.scores] == scores and (result.best is ema) == wins
    header, raw, averaged = str(result).splitlines()
    assert header.split()[:-3] == ["weights", "lag", "loss", "fid", repr("a\nb")]
    assert "9.5" in raw and "7.25" in averaged and averaged.endswith("best") == wins
    assert compare(lambda model: {"only": loss(model)}, ema).raw.keys() == {"only"}


@pytest.mark.parametrize(
    ("score", "by", "match"),
    [
        ({"a": 1, "b": 2}, None, "'a', 'b'.*by="),
        ({"a": 1}, "fid", "no score 'fid'.*'a'"),
        ({}, None, "empty"),
        (1.0, "fid", "returns one number"),
        ({"a": torch.ones(2)}, "a", r"'a' must be one number, but has shape \(2,\)"),
        ({"a": np.nan, "b": 1}, "a", "NaN for the raw weights and for every average"),
    ],
)
def test_scores_that_decide_nothing_are_refused_with_the_model_as_it_was(score, by, match):
    (ema,) = trained(net(), 0.5)
    before = copied(ema.pytree)
    with pytest.raises((TypeError, ValueError), match=match):
        compare(lambda model: score, ema, by=by)
    same(ema.pytree, before)
    assert ema.pytree.training


@pytest.mark.parametrize("maximize", [False, True])
def test_keep_best_leaves_the_weights_that_won_in_the_model(maximize):
    model = net()
    averages = trained(model, 0.5, 0.9)
    result = compare(loss, *averages, maximize=maximize)
    assert result.keep_best() is model
    assert loss(model.eval()).item() == (max if maximize else min)(result.raw, *result.scores)
    averages[0].update()
    with pytest.raises(RuntimeError, match="Call compare again"):
        result.keep_best()


def test_a_jax_tree_is_compared_and_takes_the_best_arrays():
    params = {"layer": [jnp.ones(2)]}
    ema = started(params)
    params = {"layer": [-jnp.ones(2)]}
    ema.update(params)
    result = compare(lambda tree: jnp.abs(tree["layer"][0]).sum(), ema)
    assert (result.raw, result.scores, params["layer"][0].tolist()) == (2, [0], [-1, -1])
    assert result.keep_best() is params and params["layer"][0].tolist() == [0, 0]


@pytest.mark.since("flax", "0.11", "does not register a module as a pytree")
def test_a_flax_module_is_scored_in_eval_mode_and_left_as_it_was():
    model = nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(0)))
    linear, dropout = model.layers
    linear.kernel[...] = jnp.ones((2, 2))
    ema = started(model)
    linear.kernel[...] = jnp.full((2, 2), 3.0)
    ema.update()
    result = compare(lambda model: model(jnp.ones(2)).sum(), ema)
    assert (result.raw, result.scores, dropout.deterministic, dropout.rngs.count[...]) == (12, [8], False, 0)
    result.keep_best()
    assert (linear.kernel[...] == 2).all() and not dropout.deterministic


def test_a_model_that_cannot_be_changed_is_told_where_the_winner_is():
    model = equinox.nn.Linear(2, 2, key=jax.random.key(0))
    ema = started(model)
    ema.update(jax.tree.map(lambda leaf: 3 * leaf, model))
    result = compare(lambda model: jnp.abs(model.weight).sum(), ema)
    with pytest.raises(TypeError, match=r"'weight'.*result\.best\.export\(\)"):
        result.keep_best()
    np.testing.assert_allclose(result.best.export().weight, 2 * model.weight, rtol=1e-6)


def test_it_says_why_a_lagging_average_loses():
    weight = torch.ones(())
    ema = EMAPytree(weight, schedule=0.999)
    for _ in range(200):
        weight *= 0.9
        ema.update()
    with pytest.warns(UserWarning, match="the average lags"):
        result = compare(torch.abs, ema)
    assert result.best is None and "180 (90%)" in str(result)
