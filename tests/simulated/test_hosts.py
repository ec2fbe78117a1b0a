"""What the host of a GPU has to give: pinned memory, and a compiler for Triton."""

import random
import subprocess

import pytest
import torch

from emapytree._kernels import choice

from helpers import Reference, close, run, same, started
from test_cuda import on_host

# GPT-2 at a sixteenth of its width, and with a quarter of its layers.
LAYER = [(48,), (48, 144), (144,), (48, 48), (48, 192), (192, 48), (48,)]
SHAPES = {
    "a transformer": [(3141, 48), (64, 48), *LAYER * 3, (), (0,)],
    "each just over a power of two": [(4097,)] * 20,
    "at random": [(random.Random(seed).randrange(30_000),) for seed in range(20)],
}


@pytest.mark.parametrize("kind", SHAPES)
def test_an_offloaded_snapshot_pins_about_one_copy(machine, kind):
    tree = {index: torch.randn(shape, device="cuda") for index, shape in enumerate(SHAPES[kind])}
    ema = started(tree, device="cpu", overlap=True)
    size = sum(leaf.nbytes for leaf in tree.values())
    assert size <= machine.pinned < 1.25 * size
    ema.weights()


def test_leaves_that_share_pinned_memory_keep_their_own_values(machine):
    tree = {
        "channels last": torch.randn(2, 3, 4, 5, device="cuda").to(memory_format=torch.channels_last),
        "half": torch.randn(7, device="cuda").bfloat16(),
        "other gpu": torch.randn(9, device="cuda:1"),
        "host": torch.randn(3),
        "count": torch.tensor(3, device="cuda"),
        "empty": torch.zeros(0, device="cuda").double(),
        "small": torch.randn(5, device="cuda"),
    }
    overlapped, plain = started(tree, device="cpu", overlap=True), started(tree, device="cpu")
    for _ in range(3):
        run(overlapped, 1)
        plain.update()
    same(on_host(overlapped.weights(torch.float32)), on_host(plain.weights(torch.float32)))


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("Failed to find C compiler. Please specify via CC environment variable."),
        subprocess.CalledProcessError(1, ["gcc", "-I/home/me/motion_capture/.venv/include"]),
        PermissionError(13, "Permission denied", "/data/Capturing faces/.triton"),
    ],
    ids=lambda error: type(error).__name__,
)
def test_a_triton_that_cannot_build_gives_way_to_foreach(machine, request, error):
    choice.verified.cache_clear()
    request.addfinalizer(choice.verified.cache_clear)
    machine.build_error = error
    tree, reference = {"w": torch.randn(5, device="cuda")}, Reference()
    ema = started(tree)
    reference.update(tree)
    with pytest.warns(UserWarning, match="triton kernel cannot be built"):
        run(ema, 1)
    reference.update(tree)
    close(on_host(ema.weights()), on_host(reference.values))
    assert "kernel=foreach)" in repr(ema)
