"""Run the benchmarks and print their tables. docs/performance.md explains them."""

import argparse
import functools
import platform

import torch

import costs
import speed

CPU = {
    "update": speed.update,
    "step": speed.training_step,
    "scaling": speed.scaling,
    "start-up": costs.start_up,
    "memory": costs.memory,
    "posthoc": speed.posthoc,
    "jax": speed.jitted,
}
CUDA = {"update": functools.partial(speed.update, "cuda"), "offload": speed.offload}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join({**CPU, **CUDA})} (default: all)")
    parser.add_argument("--cuda", action="store_true", help="run the GPU benchmarks instead")
    options = parser.parse_args()
    tables = CUDA if options.cuda else CPU
    if options.cuda and not torch.cuda.is_available():
        parser.error("--cuda needs a CUDA device and a CUDA build of torch")
    if unknown := set(options.tables) - set(tables):
        parser.error(f"unknown tables {sorted(unknown)}: choose from {list(tables)}")
    device = torch.cuda.get_device_name() if options.cuda else f"{torch.get_num_threads()} threads"
    print(f"torch {torch.__version__}, Python {platform.python_version()}, {platform.machine()}, {device}")
    for table in options.tables or tables:
        tables[table]()
