"""Average more files than may be open at once. Print the mean, and how many descriptors were left open."""

import os
import resource
import sys

import torch
from safetensors.torch import save_file

from emapytree.checkpoints import average

paths = [f"{sys.argv[1]}/{index}.safetensors" for index in range(301)]
for index, path in enumerate(paths):
    save_file({"w": torch.full((3,), float(index))}, path)
average(paths[:2], progress=False)
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
before = len(os.listdir("/proc/self/fd"))
taken = [os.open(paths[0], os.O_RDONLY) for _ in range(100)]
try:
    average(paths, out=f"{paths[0]}/mean.safetensors", progress=False)
except OSError as error:
    kept = error  # Its traceback keeps the frames alive, which must hold no open file.
mean = average(paths, progress=False)["w"][0].item()
for descriptor in taken:
    os.close(descriptor)
print(mean, len(os.listdir("/proc/self/fd")) - before)
