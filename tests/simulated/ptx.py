"""Run the PTX that Triton generates on host memory, with every access checked for bounds and alignment.

All threads of a grid run in step as NumPy vectors. Only the instructions that our kernel needs are known, and any
other is an error. Threads that run in step need no barrier, so a race in shared memory could not be seen here. The
kernel leaves that memory to Triton, for one reduction.
"""

import ctypes
import re
from typing import NamedTuple

import numpy as np

WORD = np.uint64
TYPE = re.compile(r"pred|[busf](8|16|32|64)")
ARITHMETIC = {
    "abs": np.abs,
    "add": np.add,
    "and": np.bitwise_and,
    "fma": lambda a, b, c: (a.astype(np.longdouble) * b + c).astype(a.dtype),
    "mad": lambda a, b, c: a * b + c,
    "max": np.fmax,
    "min": np.fmin,
    "mov": lambda a: a,
    "mul": np.multiply,
    "neg": np.negative,
    "or": np.bitwise_or,
    "sub": np.subtract,
    "xor": np.bitwise_xor,
}
COMPARISONS = {
    "eq": np.equal,
    "ge": np.greater_equal,
    "gt": np.greater,
    "gtu": lambda a, b: ~(a <= b),
    "le": np.less_equal,
    "lt": np.less,
    "nan": lambda a, b: (a != a) | (b != b),
    "ne": lambda a, b: (a < b) | (a > b),
    "neu": np.not_equal,
    "num": lambda a, b: (a == a) & (b == b),
}


class Fault(Exception):
    """An access that a GPU would have trapped, or that would have corrupted other memory."""


class Instruction(NamedTuple):
    guard: str  # A predicate, perhaps after a "!". Empty for none.
    name: str
    modifiers: list[str]
    types: list[str]
    operands: list[str]


def parse(ptx):
    """The kernel's instructions, and the index that each label stands for."""
    body = ptx[ptx.index("{", ptx.index(".entry")) + 1 : ptx.index("$L__func_end0")]
    body = re.sub(r"(\$L\w+):", r"\1:;", re.sub(r"//.*|\.loc.*|\.pragma.*", "", body))
    code, labels = [], {}
    for text in (statement.strip().lstrip("{} \t\n") for statement in body.split(";")):
        if text.endswith(":"):
            labels[text[:-1]] = len(code)
        elif text and not text.startswith("."):
            guard, opcode, rest = re.match(r"(?:@(!?%\w+)\s+)?(\S+)\s*(.*)", text, re.DOTALL).groups("")
            name, *modifiers = opcode.split(".")
            operands = re.findall(r"\{[^}]*\}|\[[^]]*\]|[^,\s]+", rest)
            code.append(Instruction(guard, name, modifiers, list(filter(TYPE.fullmatch, modifiers)), operands))
    return code, labels


def dtype(kind):
    return np.dtype("u1" if kind == "pred" else f"{kind[0].translate(str.maketrans('bs', 'ui'))}{int(kind[1:]) // 8}")


def bits(values):
    return values.view(f"u{values.itemsize}").astype(WORD)


def members(operand):
    return re.findall(r"[^{},\s]+", operand)


class Threads:
    """Threads that are at the same instruction. Each register is a vector of raw bits."""

    def __init__(self, registers):
        self.registers, self.count = registers, len(registers["%tid.x"])

    def only(self, chosen):
        return Threads({name: values[chosen] for name, values in self.registers.items()})

    def read(self, operand, kind):
        if operand.startswith("%"):
            # The compiler reads registers that hold no value yet, where the result goes unused.
            values = self.registers.get(operand, np.zeros(self.count, WORD))
        elif operand == "global_smem":
            values = np.zeros(self.count, WORD)
        else:
            is_float = operand[:2] in ("0f", "0d")
            number = int(operand[2:], 16) if is_float else int(operand.rstrip("U"), 0)
            values = np.full(self.count, number % 2**64, WORD)
        return values.astype(f"u{dtype(kind).itemsize}").view(dtype(kind))

    def passing(self, guard):
        return (
            (self.read(guard.lstrip("!"), "pred") != 0) ^ guard.startswith("!") if guard else np.ones(self.count, bool)
        )

    def compute(self, instruction):
        _, name, modifiers, types, (target, *operands) = instruction
        assert not instruction.guard, instruction
        if name == "setp" and "f16x2" in modifiers:
            for shift, predicate in zip((0, 16), target.split("|")):
                halves = ((self.read(operand, "u32") >> shift).astype("u2").view("f2") for operand in operands)
                self.registers[predicate] = bits(COMPARISONS[modifiers[0]](*halves))
        elif name == "mov" and "{" in target:
            width = dtype(types[0]).itemsize * 4
            (low, high), whole = members(target), bits(self.read(operands[0], types[0]))
            self.registers[low], self.registers[high] = whole % WORD(2**width), whole >> WORD(width)
        else:
            self.registers[target] = bits(self.value(name, modifiers, types, operands))

    def value(self, name, modifiers, types, operands):
        kind, read = types[-1], self.read
        if name == "mov" and "{" in operands[0]:
            width = dtype(kind).itemsize * 4
            low, high = (bits(read(member, f"u{width}")) for member in members(operands[0]))
            return low | high << WORD(width)
        if name == "cvt":
            assert not {"rz", "rm", "rp", "ftz", "sat"} & set(modifiers), modifiers
            if "f16x2" in modifiers:
                high, low = (bits(read(operand, kind).astype("f2")) for operand in operands)
                return low | high << WORD(16)
            return read(operands[0], kind).astype(dtype(types[0]))
        assert len(types) == 1 and "hi" not in modifiers, (name, modifiers)
        first = read(operands[0], kind)
        if name == "setp":
            return COMPARISONS[modifiers[0]](first, read(operands[1], kind))
        if name == "redux":
            assert "max" in modifiers, modifiers
            return self.by_warp(first).max(axis=1).repeat(32)
        if name == "shfl":
            assert "bfly" in modifiers, modifiers
            return self.by_warp(first)[:, np.arange(32) ^ int(operands[1])].ravel()
        if name == "selp":
            return np.where(read(operands[2], "pred") != 0, first, read(operands[1], kind))
        if name in ("shl", "shr"):
            return (np.left_shift if name == "shl" else np.right_shift)(
                first, read(operands[1], "u32").astype(first.dtype)
            )
        if name == "not":
            return first == 0 if kind == "pred" else ~first
        if name == "bfe":
            assert kind.startswith("u"), kind
            return bits(first) >> WORD(operands[1]) & WORD(2 ** int(operands[2]) - 1)
        if name == "prmt":
            pool, picks = bits(first) | bits(read(operands[1], kind)) << WORD(32), int(operands[2].rstrip("U"), 0)
            return sum((pool >> WORD(8 * (picks >> 4 * i & 7)) & WORD(255)) << WORD(8 * i) for i in range(4))
        if "wide" in modifiers:
            product = first.astype(np.int64) * read(operands[1], kind)
            return product + read(operands[2], "s64") if name == "mad" else product
        return ARITHMETIC[name](first, *(read(operand, kind) for operand in operands[1:]))

    def by_warp(self, values):
        """A row for each warp, none of whose threads may have branched away."""
        assert (self.registers["%tid.x"].reshape(-1, 32) % WORD(32) == np.arange(32)).all()
        return values.reshape(-1, 32)

    def access(self, instruction, spans, shared):
        """A load or a store, within one of the (address, bytes) spans, or within the block's row of `shared`."""
        guard, name, modifiers, types, operands = instruction
        address, registers = operands if name == "st" else operands[::-1]
        base, _, offset = address.strip("[] ").replace(" ", "").partition("+")
        at, size = self.read(base, "u64") + WORD(int(offset or 0) % 2**64), dtype(types[-1]).itemsize
        if "shared" in modifiers:
            at = at + WORD(shared.ctypes.data) + self.registers["%ctaid.x"] * WORD(shared.strides[0])
            spans = [(shared.ctypes.data, shared.nbytes)]
        registers, pending = members(registers), self.passing(guard)
        width = WORD(size * len(registers))
        if (at[pending] % width).any():
            raise Fault("misaligned address")
        for start, length in spans:
            inside = pending & (at >= start) & (at + width <= start + length)
            if inside.any():
                pending = pending & ~inside
                memory = np.frombuffer((ctypes.c_char * length).from_address(start), f"u{size}", length // size)
                index = ((at[inside] - WORD(start)) // WORD(size)).astype(np.int64)
                for place, register in enumerate(registers):
                    if name == "st":
                        memory[index + place] = self.read(register, f"u{8 * size}")[inside]
                    else:
                        self.registers[register] = self.read(register, "u64")
                        self.registers[register][inside] = memory[index + place]
        if pending.any():
            raise Fault("out of bounds")


def execute(ptx, blocks, threads_per_block, parameters, spans):
    code, labels = parse(ptx)
    lanes = np.arange(blocks * threads_per_block, dtype=WORD)
    shared = np.zeros((blocks, threads_per_block), np.uint32)
    waiting = [(0, Threads({"%tid.x": lanes % WORD(threads_per_block), "%ctaid.x": lanes // WORD(threads_per_block)}))]
    while waiting:
        place, threads = waiting.pop()
        while threads.count and code[place].name != "ret":
            instruction, place = code[place], place + 1
            name, operands = instruction.name, instruction.operands
            if name == "bra":
                jumping = threads.passing(instruction.guard)
                if jumping.all():
                    place = labels[operands[0]]
                elif jumping.any():
                    waiting.append((labels[operands[0]], threads.only(jumping)))
                    threads = threads.only(~jumping)
            elif "param" in instruction.modifiers:
                value = parameters[int(operands[1].strip("[]").rpartition("_")[2])]
                threads.registers[operands[0]] = np.full(threads.count, value % 2**64, WORD)
            elif name in ("ld", "st"):
                threads.access(instruction, spans, shared)
            elif name != "bar":
                with np.errstate(all="ignore"):
                    threads.compute(instruction)
