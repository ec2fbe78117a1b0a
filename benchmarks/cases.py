"""The other ways in which people call an average, each beside what they would use otherwise."""

import copy
import itertools
import math
import sys
from functools import partial

import torch

import peers
from timing import duration, header, interleaved, row
from workloads import BY_SIZE, CPU


def _tensors(size):
    return dict(BY_SIZE[size].model().state_dict())


def _their_pytree(tree):
    from ema_pytorch import EMAPytree

    ema = EMAPytree(tree, beta=peers.DECAY, min_value=peers.DECAY, update_after_step=0, update_every=1)
    ema.update()
    return ema


def new_dict(size):
    """As in a functional loop. The tensors are made beforehand, so that allocation is timed for neither."""
    trees = [_tensors(size) for _ in range(3)]
    ours, theirs = peers.ours(trees[0]), _their_pytree(dict(trees[0]))
    our_trees, their_trees = itertools.cycle(trees), itertools.cycle(trees)

    def their_update():
        theirs.pytree.update(next(their_trees))  # It takes no tree, and flattens its own at each update.
        theirs.update()

    return lambda: ours.update(dict(next(our_trees))), their_update


def rebound_buffer(size):
    def contestant(make_update):
        model = BY_SIZE[size].model()
        model[0].register_buffer("seen", torch.zeros(4))
        update = make_update(model)

        def call():
            model[0].seen = model[0].seen + 1
            update()

        return call

    theirs = contestant(lambda model: peers.PEERS["ema-pytorch, foreach"](model, torch.float32)[0])
    return contestant(lambda model: _viewed(model).update), theirs


def _viewed(model):
    ema = peers.ours(model)
    ema.ema_pytree  # noqa: B018
    ema.update()
    return ema


def without_numba(size):
    tree = _tensors(size)
    return peers.ours(tree, kernel="foreach").update, _their_pytree(tree).update


def _plain_install(on_nonfinite):
    def contestants(size):
        model = (BY_SIZE | {"convolutions": CPU[6]})[size].model()
        ours = peers.ours(model, kernel="foreach", on_nonfinite=on_nonfinite)
        return ours.update, peers.BY_HAND["hand-written loop"](model, torch.float32)[0]

    return contestants


def looking_for_nans(size):
    """The least that torch's own operations need to leave NaNs out: a sum of each tensor before its lerp."""
    model = BY_SIZE[size].model()
    pairs = [(parameter.detach().clone(), parameter.detach()) for parameter in model.parameters()]

    def by_hand():
        for average, live in pairs:
            if math.isfinite(live.sum().item()):
                average.lerp_(live, 1 - peers.DECAY)

    return peers.ours(model, kernel="foreach").update, by_hand


def half_with_view(size):
    model = BY_SIZE[size].model().bfloat16()
    return _viewed(model).update, peers.ours(model).update


def skipping_nonfinite(size):
    model = BY_SIZE[size].model()
    return peers.ours(model).update, peers.ours(model, on_nonfinite="propagate").update


def swap(size):
    from torch_ema import ExponentialMovingAverage

    def enter_and_leave(context):
        with context():
            pass

    model = BY_SIZE[size].model()
    contexts = peers.ours(model).swapped, ExponentialMovingAverage(model.parameters(), peers.DECAY).average_parameters
    return (partial(enter_and_leave, context) for context in contexts)


def jax_tree(size):
    import jax
    import optax

    trees = [{path: jax.numpy.array(value.numpy()) for path, value in _tensors(size).items()} for _ in range(3)]
    ours, our_trees, their_trees = peers.ours(trees[0]), itertools.cycle(trees), itertools.cycle(trees)
    step, box = jax.jit(partial(optax.incremental_update, step_size=1 - peers.DECAY)), [trees[0]]
    return (
        lambda: ours.update(dict(next(our_trees))),
        lambda: box.append(jax.block_until_ready(step(dict(next(their_trees)), box.pop()))),
    )


def forward(size):
    model, observation = BY_SIZE[size].model(), torch.randn(1, 17)
    return partial(peers.ours(model), observation), partial(copy.deepcopy(model).requires_grad_(False), observation)


def _llama():
    """Its rotary frequencies are two small non-persistent buffers."""
    from transformers import LlamaConfig, LlamaModel

    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 8, "num_attention_heads": 2}
    return LlamaModel(LlamaConfig(**sizes, vocab_size=256)), torch.arange(8)[None]


def _rotate(layer, inputs):
    (x,) = inputs
    return x * layer.cos[: x.shape[1]] + x.roll(1, -1) * layer.sin[: x.shape[1]]


def _with_tables():
    """Each layer keeps its frequencies, and their cosines and sines for 2,048 positions, as older models do."""
    model = BY_SIZE["4.8M"].model()
    frequencies = 10000 ** -torch.linspace(0, 1, 128)
    angles = torch.outer(torch.arange(2048.0), frequencies)
    for layer in model:
        for name, values in {"frequencies": frequencies, "cos": angles.cos(), "sin": angles.sin()}.items():
            layer.register_buffer(name, values.clone(), persistent=False)
        layer.register_forward_pre_hook(_rotate)
    return model, torch.randn(1, 8, 128).bfloat16()


ROTARY = {"2M Llama": _llama, "4.8M with tables": _with_tables}


def rotary_update(size):
    model = ROTARY[size]()[0].bfloat16()
    return _viewed(model).update, peers.ours(model).update


def rotary_forward(size):
    model, x = ROTARY[size]()
    model.bfloat16().eval()
    return partial(_viewed(model), x), partial(copy.deepcopy(model).requires_grad_(False), x)


CASES = [
    ("A new dict of new tensors at each update", "ema-pytorch's `EMAPytree`", new_dict, ("4.8M", "many", "policy")),
    ("A module that rebinds a buffer, with a view", "ema-pytorch, foreach", rebound_buffer, ("4.8M",)),
    ("A dict of plain tensors, without Numba", "ema-pytorch's `EMAPytree`", without_numba, tuple(BY_SIZE)),
    ("A module, without Numba", "the hand-written loop", _plain_install("skip"), (*BY_SIZE, "convolutions")),
    ('With `"propagate"`, without Numba', "the hand-written loop", _plain_install("propagate"), ("85M", "4.8M")),
    ("A module, without Numba", "a loop that looks for NaNs too", looking_for_nans, tuple(BY_SIZE)),
    ("A bf16 model whose view is in use", "ourselves with no view", half_with_view, ("85M", "4.8M")),
    ("Leaving NaNs out, with Numba", '`"propagate"`', skipping_nonfinite, tuple(BY_SIZE)),
    ("Entering and leaving `swapped()`", "torch-ema", swap, ("4.8M",)),
    ("`update(jax_tree)`", "jitted `optax.incremental_update`", jax_tree, ("4.8M",)),
    ("`ema(x)` on a batch of 1", "a deepcopy's forward", forward, ("policy",)),
    ("A bf16 teacher with rotary buffers: `update()`", "ourselves with no view", rotary_update, tuple(ROTARY)),
    ("A bf16 teacher with rotary buffers: `ema(x)`", "a deepcopy's forward", rotary_forward, tuple(ROTARY)),
]


def table(word=""):
    """With a `word`, only the cases whose description has it."""
    header("Other ways of calling it", "Case", "Against", "Workload", "Theirs", "Ours", "Ratio")
    for case, rival, contestants, sizes in (entry for entry in CASES if word in entry[0]):
        for size in sizes:
            ours, theirs = interleaved(dict(enumerate(contestants(size))), rounds=31).values()
            row(case, rival, size, duration(theirs), duration(ours), f"{theirs / ours:.2f}")


if __name__ == "__main__":
    table(*sys.argv[1:])
