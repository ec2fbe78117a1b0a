"""Print an average, and whether that has imported Numba."""

import sys

import torch

import emapytree

print(torch.nn.Sequential(emapytree.EMAPytree(torch.nn.Linear(2, 2))), "numba" in sys.modules)
