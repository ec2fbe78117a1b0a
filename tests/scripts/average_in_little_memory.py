"""Average the later arguments into the first, with 100 MiB of memory to spare."""

import pathlib
import resource
import sys

import torch

from emapytree.checkpoints import average

average([{"w": torch.ones(2**19)}] * 2, out=sys.argv[1])
used = int(pathlib.Path("/proc/self/status").read_text().split("VmData:")[1].split()[0]) * 1024
resource.setrlimit(resource.RLIMIT_DATA, (used + 100 * 2**20,) * 2)
average(sys.argv[2:], out=sys.argv[1], overwrite=True)
