"""Have Accelerate save `compat.EMAModel` in the given folder and resume it, and print the step."""

import copy
import sys

import accelerate
import torch

from emapytree.compat import EMAModel

from helpers import net, shift

accelerator = accelerate.Accelerator(cpu=True)
model, ema = accelerator.prepare(net(), EMAModel(net().parameters()))
accelerator.register_for_checkpointing(ema)
ema.to(accelerator.device)


def train():
    for _ in range(3):
        shift(model, 1.0)
        ema.step(model.parameters())
    return copy.deepcopy(ema.state_dict())


train()
accelerator.save_state(sys.argv[1])
expected = train()
accelerator.load_state(sys.argv[1])
torch.testing.assert_close(train(), expected, rtol=0, atol=0)
print(ema.optimization_step)
