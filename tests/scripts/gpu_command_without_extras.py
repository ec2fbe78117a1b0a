"""Import all that `make gpu` runs, with the optional packages hidden. Print the first peer that it finds absent."""

import importlib
import sys

sys.modules.update(dict.fromkeys(["hypothesis", "numba", "timm", "jax", "lightning", "transformers", "diffusers"]))
sys.path.append(sys.argv[1])
importlib.import_module("conftest")
importlib.import_module("test_cuda")
gpu = importlib.import_module("gpu")
print(gpu.absent_peers()[0])
