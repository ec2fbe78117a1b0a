"""The view and the swap, on devices that lack a dtype or run ahead of the host."""

import pytest
import torch
from torch import nn

from helpers import copied, run, same, started


class Counting(nn.Linear):
    """Its forward puts a new tensor in the place of a non-persistent buffer."""

    def __init__(self):
        super().__init__(3, 3)
        self.register_buffer("calls", torch.zeros(3), persistent=False)

    def forward(self, x):
        self.calls = self.calls + 1
        return super().forward(x)


def test_the_simulated_mps_has_no_float8(machine):
    with pytest.raises(TypeError, match="float8"):
        torch.ones(1, device="mps").to(torch.float8_e4m3fn)


def test_on_mps_a_forward_may_rebind_a_buffer(machine):
    model, x = Counting().to("mps"), torch.ones(3, device="mps")
    ema = started(model)
    ema(x)
    run(ema, 1)
    with ema.swapped():
        assert torch.equal(model(x), ema.export()(x))
    assert model.calls.tolist() == [1, 1, 1]


def upload(tree):
    """As FSDP's CPU offload does before a forward: on a stream of its own, with no wait."""
    with torch.cuda.stream(torch.cuda.Stream()):
        return tree["w"].to("cuda", non_blocking=True)


@pytest.mark.parametrize("when", ["before a swap", "inside a swap", "before copy_to"])
def test_pinned_leaves_are_written_only_once_their_uploads_have_ended(machine, when):
    tree = {"w": torch.zeros(4).pin_memory()}
    ema = started(tree)
    run(ema, 1)
    before = copied(tree)
    if when != "inside a swap":
        upload(tree)
    if when == "before copy_to":
        ema.copy_to()
    else:
        with ema.swapped():
            if when == "inside a swap":
                upload(tree)
        same(tree, before)
    assert not machine.faults


def test_a_swap_of_leaves_on_the_device_waits_only_to_hear_of_nans(machine):
    ema = started({"w": torch.zeros(4, device="cuda"), "on the host": torch.zeros(4)})
    machine.waits = 0
    with ema.swapped():
        pass
    assert machine.waits == 1
