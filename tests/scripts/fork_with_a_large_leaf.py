"""Update a large leaf in a forked child. Print the child's status and the parent's average."""

import os
import signal

import torch

from helpers import started

live = torch.zeros(2_000_000)
ema = started(live)
ema.update()
live.numpy()[:] = 2
if os.fork() == 0:
    signal.alarm(60)
    ema.update()
    os._exit(int((ema.state_dict()["average/"].numpy() != 1).any()))
print(os.wait()[1], ema.weights()[""].max().item())
