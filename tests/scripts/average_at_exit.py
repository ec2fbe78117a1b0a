"""Average into the given file while the interpreter exits."""

import atexit
import sys

import torch

from emapytree.checkpoints import average

torch.set_num_threads(2)
average([{"w": torch.ones(2)}])
atexit.register(average, [{"w": torch.full((2**21,), x)} for x in (1.0, 3.0)], out=sys.argv[1])
