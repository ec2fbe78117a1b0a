"""Average the later arguments into the first, and print by how many MiB the peak memory grew."""

import pathlib
import sys

import torch

from emapytree.checkpoints import average


def read(field):
    return int(pathlib.Path("/proc/self/status").read_text().split(field)[1].split()[0]) / 1024


average([{"w": torch.ones(2)}] * 2, out=sys.argv[1])
pathlib.Path("/proc/self/clear_refs").write_text("5")
before = read("VmRSS:")
average(sys.argv[2:] * 3, out=sys.argv[1], overwrite=True)
print(read("VmHWM:") - before)
