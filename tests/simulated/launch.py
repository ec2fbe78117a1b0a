"""Triton's launch on a simulated device: torch's operations on the memory that the real table points to.

It is quick enough for whole training loops. test_ptx.py holds the real kernel to the same operations.
"""

import ctypes
import struct
import types

import torch

from emapytree._kernels import Pair, cuda, rounding
from emapytree._kernels.foreach import Foreach
from emapytree._kernels.mirrors import Mirrors
from emapytree._kernels.pairs import run_remaining

from device import block_of, for_real

DTYPES = {bits: dtype for dtype, bits in cuda.BITS.items()}


def by_foreach(pairs, rates, seed, flag=None):
    mirrors = Mirrors((pair.targets[0], pair.mirror) for pair in pairs if pair.mirror is not None)
    with torch.inference_mode():
        mirrors.copy_edits()
        run_remaining(Foreach(pairs, flag).steps(rates, seed, exposed=True), [])
        mirrors.write()


def tensor_at(address, count, dtype):
    return torch.frombuffer((ctypes.c_char * (count * dtype.itemsize)).from_address(address), dtype=dtype)


class Kernel:
    """Stands in for `cuda.kernel`."""

    def __init__(self, machine):
        self.machine = machine

    def __getitem__(self, grid):
        return self.launch

    def launch(self, table, count, offset, *rest, TARGET, LIVE, **options):
        if self.machine.build_error:
            raise self.machine.build_error
        *bits, block, per_row = rest
        rates = struct.unpack(f"{count}d", struct.pack(f"{count}q", *bits[:count]))
        target, live, machine = DTYPES[TARGET], DTYPES[LIVE], self.machine
        with for_real():
            rows = table.tolist()
        with machine.lock:
            blocks = [block for block in machine.blocks if block.device == machine.device()]

        def blocks_of(addresses):
            found = [next((b for b in blocks if b.start <= at < b.start + b.size), None) for at in addresses if at]
            assert all(found), "the table points to memory that was freed, or is on another device"
            return set(found)

        def pair(row):
            size = min(row[cuda.LEFT], block * per_row)
            source, mirror = (at and tensor_at(at, size, live) for at in (row[cuda.SOURCE], row[cuda.MIRROR]))
            targets = [tensor_at(at, size, target) for at in row[cuda.TARGETS :]]
            position = row[cuda.POSITION] + offset - rounding.offset(0)
            return Pair(targets, source, True, position, mirror if row[cuda.MIRROR] else None, row[cuda.NUMBER] - 1)

        def work():
            with for_real():
                address = rows[0][cuda.FLAG]
                flag = types.SimpleNamespace(word=tensor_at(address, 1, torch.int32)) if address else None
                by_foreach(list(map(pair, rows)), rates, 0, flag)

        reads = blocks_of(row[cuda.SOURCE] for row in rows) | {block_of(table)}
        writes = blocks_of(at for row in rows for at in (row[cuda.FLAG], *row[cuda.MIRROR :]))
        machine.launch("triton", machine.current_stream(), reads, writes, work)
        if machine.graph is None:
            work()
