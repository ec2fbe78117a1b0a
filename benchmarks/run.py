"""Run the benchmarks and print their tables. docs/performance.md explains them."""

import argparse
import platform

import torch

import averaging
import cases
import costs
import speed
import standins

TABLES = {
    "update": speed.update,
    "cases": cases.table,
    "step": speed.training_step,
    "scaling": speed.scaling,
    "start-up": costs.start_up,
    "memory": costs.memory,
    "posthoc": speed.posthoc,
    "jax": speed.jitted,
    "stand-ins": standins.update,
    "averaging": averaging.averaging,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(TABLES)} (default: all)")
    options = parser.parse_args()
    if unknown := set(options.tables) - set(TABLES):
        parser.error(f"unknown tables {sorted(unknown)}: choose from {list(TABLES)}")
    threads = torch.get_num_threads()
    print(f"torch {torch.__version__}, Python {platform.python_version()}, {platform.machine()}, {threads} threads")
    for table in options.tables or TABLES:
        TABLES[table]()
