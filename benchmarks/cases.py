"""The other ways in which people call an average, each beside what they would use otherwise."""

import copy
import itertools
from functools import partial

import torch

import peers
from timing import duration, header, interleaved, row
from workloads import BY_SIZE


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


def half_with_view(size):
    model = BY_SIZE[size].model().bfloat16()
    return _viewed(model).update, peers.ours(model).update


def skipping_nonfinite(size):
    model = BY_SIZE[size].model()
    return peers.ours(model, on_nonfinite="skip").update, peers.ours(model).update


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


CASES = [
    ("A new dict of new tensors at each update", "ema-pytorch's `EMAPytree`", new_dict, ("4.8M", "many", "policy")),
    ("A module that rebinds a buffer, with a view", "ema-pytorch, foreach", rebound_buffer, ("4.8M",)),
    ("A dict of plain tensors, without Numba", "ema-pytorch's `EMAPytree`", without_numba, tuple(BY_SIZE)),
    ("A bf16 model whose view is in use", "ourselves with no view", half_with_view, ("85M", "4.8M")),
    ('`on_nonfinite="skip"`', "ourselves without it", skipping_nonfinite, ("4.8M",)),
    ("Entering and leaving `swapped()`", "torch-ema", swap, ("4.8M",)),
    ("`update(jax_tree)`", "jitted `optax.incremental_update`", jax_tree, ("4.8M",)),
    ("`ema(x)` on a batch of 1", "a deepcopy's forward", forward, ("policy",)),
]


def table():
    header("Other ways of calling it", "Case", "Against", "Workload", "Theirs", "Ours", "Ratio")
    for case, rival, contestants, sizes in CASES:
        for size in sizes:
            ours, theirs = interleaved(dict(enumerate(contestants(size))), rounds=31).values()
            row(case, rival, size, duration(theirs), duration(ours), f"{theirs / ours:.2f}")
