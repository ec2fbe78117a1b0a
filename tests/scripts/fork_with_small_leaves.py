"""Update small leaves and fork, and print the child's status. torch's threads run on one side of the fork only."""

import os
import signal
import sys

import torch

from helpers import started

leaves = int(sys.argv[1])
threads_run_in = sys.argv[2]
torch.set_num_threads(2)
ema = started([torch.ones(128, 128) for _ in range(leaves)], 0.9)
ema.update()
ema.update()
if threads_run_in == "parent":
    torch.ones(10**6).sum()
if os.fork() == 0:
    signal.alarm(30)
    if threads_run_in == "parent":
        ema.update()
    else:
        torch.ones(10**6).sum()
    os._exit(0)
print(os.wait()[1])
