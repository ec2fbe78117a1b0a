"""Train `compat.EMA` beside ema-pytorch under DDP and Accelerate, resume from the given folder, and print the step."""

import sys

import accelerate
import ema_pytorch
import torch

from emapytree.compat import EMA

from helpers import close, copied, net, same

accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
torch.distributed.init_process_group("gloo", init_method=f"file://{sys.argv[1]}/group", rank=0, world_size=1)
model = net()
del model[1]
ddp = torch.nn.parallel.DistributedDataParallel(model)
ours, theirs = (kind(ddp, update_after_step=0, update_every=1) for kind in (EMA, ema_pytorch.EMA))
ddp, optimizer, ours = accelerator.prepare(ddp, torch.optim.SGD(model.parameters(), 0.1), ours)
ours.add_to_optimizer_post_step_hook(optimizer)


def train():
    for _ in range(4):
        accelerator.backward(ddp(torch.randn(4, 3)).square().mean())
        optimizer.step()
        optimizer.zero_grad()
        theirs.update()


train()
close(ours, theirs)
torch.testing.assert_close(ours(torch.ones(3)), theirs(torch.ones(3)))
accelerator.save_state(sys.argv[1])
saved = copied(ours)
train()
accelerator.load_state(sys.argv[1])
same(ours, saved)
print(int(ours.step))
