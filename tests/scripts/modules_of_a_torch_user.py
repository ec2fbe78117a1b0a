"""Print the loaded modules, once after the imports and once after an average has been used."""

import sys

import torch

import emapytree
import emapytree.functional
import emapytree.migrate
import emapytree.plot

print(*sys.modules)
ema = emapytree.EMAPytree(torch.nn.Linear(2, 2), update_every=1, update_after_step=0)
ema.update()
ema.update()
ema(torch.ones(2))
emapytree.functional.init(torch.ones(1))
print(*sys.modules)
