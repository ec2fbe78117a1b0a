"""Write two distributed checkpoints into the given folder, from two ranks, each sharded along another dimension."""

import os
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

rank = int(os.fork() == 0)
dist.init_process_group("gloo", f"file://{sys.argv[1]}/store", rank=rank, world_size=2)
mesh = init_device_mesh("cpu", (2,))
for dim in (0, 1):
    whole = {"w": torch.arange(35.0).view(5, 7) * (dim + 1), "row": torch.ones(1, 3) * dim}
    state = {key: distribute_tensor(value, mesh, [Shard(dim)]) for key, value in whole.items()}
    dcp.save({"app": {"model": state}}, checkpoint_id=f"{sys.argv[1]}/{dim}")
# The group is left to end with the process, since `destroy_process_group` sometimes hangs in torch 2.5.
os._exit(0 if rank else os.waitstatus_to_exitcode(os.wait()[1]))
