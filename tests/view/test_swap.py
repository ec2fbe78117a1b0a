import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from emapytree import EMAPytree

from helpers import close, copied, net, refused, run, same, shift, started


@pytest.fixture
def ema():
    ema = started(net().bfloat16())
    run(ema, 3)
    return ema


def test_a_swap_restores_the_exact_bits_and_never_writes_the_store(ema):
    live, state = copied(ema.pytree), copied(ema)
    with ema.swapped() as model:
        same(model, ema.weights())
        same(ema, state)
        model(torch.ones(2, 3).bfloat16())  # In training mode, so the statistics move.
    same(ema.pytree, live)
    same(ema, state)


def test_swaps_nest_and_survive_an_exception(ema):
    live = copied(ema.pytree)
    with pytest.raises(KeyError), ema.swapped():
        with ema.swapped():
            pass
        same(ema.pytree, ema.weights())
        raise KeyError
    same(ema.pytree, live)
    ema.update()


@pytest.mark.parametrize(
    "call", ["update()", "reset()", "copy_to()", "copy_params_from_pytree_to_ema()", "load_state_dict(state)"]
)
def test_nothing_is_fed_the_average_while_swapped(ema, call):
    with ema.swapped(), refused(ema, RuntimeError, r"inside swapped\(\)"):
        eval(f"ema.{call}", {"ema": ema, "state": copied(ema)})


def test_a_second_average_of_the_same_model_is_protected_too(ema):
    other, unrelated = started(ema.pytree), started(net())
    with ema.swapped():
        unrelated.update()
        with refused(other, RuntimeError, r"inside swapped\(\)"):
            other.update()


def test_autocast_does_not_hide_a_swap():
    model, x = nn.Linear(3, 2), torch.ones(3)
    ema = started(model)
    run(ema, 1)
    with torch.autocast("cpu"):
        raw = model(x)
        with ema.swapped():
            assert torch.equal(model(x), ema(x))
        assert torch.equal(model(x), raw)


def test_leaves_rebound_inside_a_swap_are_restored(ema):
    live = copied(ema.pytree)
    with ema.swapped():
        ema.pytree.float()
    close(ema.pytree, live, 0)


def test_values_that_cannot_be_restored_come_with_the_error(ema):
    live = copied(ema.pytree)
    with pytest.raises(RuntimeError, match=r"'3\.bias' changed shape") as caught, ema.swapped():
        ema.pytree[3].bias.data = torch.zeros(9)
    same({**ema.pytree.state_dict(), **caught.value.weights}, live)


@pytest.mark.parametrize("keep", [0, 0.25, 1])
def test_copy_to_blends_for_good(keep):
    tree = {"w": torch.zeros(1), "mask": torch.tensor([-torch.inf]), "n": torch.tensor(0)}
    ema = started(tree)
    shift(tree, 8)
    ema.update()
    ema.copy_to(keep=keep)
    assert [value.item() for value in tree.values()] == [4 + 4 * keep, -torch.inf, 1]
    with pytest.raises(ValueError, match="keep"):
        ema.copy_to(keep=2)


def test_copy_to_another_model_makes_it_whole_or_leaves_it_alone():
    model, other, narrow = net(), net(), net(3)
    model[0].requires_grad_(False)
    ema, before = started(model, trainable_only=True), copied(narrow)
    run(ema, 2)
    ema.copy_to(other)
    same(other, ema.weights())
    with pytest.raises(ValueError, match="shape"):
        ema.copy_to(narrow)
    same(narrow, before)


@pytest.mark.parametrize(
    "inside",
    [
        "model.bfloat16()",
        "model.double()",
        "model.half().float()",
        "model.to('meta')",
        "model.load_state_dict(other)",
        "model[0].load_state_dict({'weight': other['0.weight'], 'bias': other['0.bias']})",
        "model.load_state_dict(other, assign=True)",
    ],
)
@pytest.mark.parametrize("trainable_only", [False, True])
def test_what_would_round_or_replace_the_training_weights_is_undone(inside, trainable_only):
    model, other = net(), copied(net())
    model[0].requires_grad_(False)
    model.register_buffer("table", torch.rand(9), persistent=False)
    ema = started(model, trainable_only=trainable_only)
    run(ema, 2)
    live, kept, table, parameters = copied(model), copied(other), model.table.clone(), list(model.parameters())
    with ema.swapped():
        exec(inside)
    same(model, live)
    same(other, kept)
    assert vars(model[0]).keys() == vars(nn.Linear(1, 1)).keys()
    assert torch.equal(model.table, table) and all(a is b for a, b in zip(model.parameters(), parameters))


@pytest.mark.parametrize(
    "inside", ["model[3].bias.untyped_storage().resize_(0)", "del model[3]", "model[3] = nn.Linear(4, 9)"]
)
def test_a_model_that_cannot_take_its_weights_back_gives_them_with_the_error(ema, inside):
    live, average = copied(ema.pytree), ema.weights()
    with pytest.raises(RuntimeError, match=r"'3\.bias'|'0\.bias'") as caught, ema.swapped() as model:
        exec(inside, {"model": model, "nn": nn})
    same(caught.value.weights, live)
    same(ema.weights(), average)


@pytest.mark.parametrize(
    "tree", [lambda m: m.state_dict(), lambda m: m[0].weight.detach()[1:], lambda m: m[3].bias.detach().numpy()]
)
def test_an_average_of_the_same_memory_is_protected_under_any_name(tree):
    model = net()
    ema, other = started(model), started(tree(model))
    with ema.swapped(), refused(other, RuntimeError, r"inside swapped\(\)"):
        other.update()


@pytest.mark.parametrize("read", ["weights()", "export()", "swapped().__enter__()"])
def test_an_old_copy_from_the_warm_up_comes_with_a_warning(read):
    ema = EMAPytree(net(), update_every=10)
    run(ema, 8)
    with pytest.warns(UserWarning, match="warm-up of 100 steps has not ended.*step 1"):
        eval(f"ema.{read}")


@pytest.mark.parametrize("frozen", [False, True])
def test_a_layer_that_is_replaced_inside_is_reported_with_the_training_values(frozen):
    model = net().eval()
    model[0].requires_grad_(not frozen)
    ema = started(model, trainable_only=True)
    run(ema, 2)
    before = copied(model)
    with pytest.raises(RuntimeError, match=r"'0\.weight'.*replaced.*export") as raised, ema.swapped():
        model[0] = nn.utils.fuse_linear_bn_eval(model[0], model[1])
    same(raised.value.weights, before)
    if not frozen:
        same(model, before)


def test_the_weight_that_pruning_ranks_is_raw_again_after_a_forward_in_a_swap():
    layer = prune.l1_unstructured(nn.Linear(3, 3), "weight", 0.3)
    ema = started(layer)
    run(ema, 2)
    with ema.swapped():
        layer(torch.ones(3))
    assert torch.equal(layer.weight, layer.weight_orig * layer.weight_mask)
