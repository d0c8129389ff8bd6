"""Reads a kernel's PTX, and the host code that launches it."""

import math
import re
from typing import NamedTuple


class Fault(Exception):
    """The kernel did something that a card does not allow, or that the simulator does not know."""


class Race(Fault):
    """On a card, the result could depend on which thread comes first."""


class Instruction(NamedTuple):
    text: str
    guard: str | None  # such as "%p1" or "!%p1"
    opcode: str
    operands: list  # a vector such as {%r1, %r2} is a list, and any other operand is a string


class Program(NamedTuple):
    parameters: list[str]
    registers: dict[str, str]  # the type of each, such as "b32"
    shared_symbol: str
    instructions: list[Instruction]
    labels: dict[str, int]  # the index of the instruction that follows each


class Launch(NamedTuple):
    grid: tuple[int, int, int]
    threads: int  # in a block
    shared_bytes: int
    buffers: list[int]  # for each of the kernel's parameters, an index into the inputs and then the outputs


def parse(ptx):
    """The program of a module that holds one kernel."""
    ptx = re.sub(r"//.*|\.loc\s.*|\.pragma\s.*", "", ptx)
    signature, body = re.search(r"\.entry \w+\((.*?)\)[^{]*\{(.*)\}", ptx, re.DOTALL).groups()
    (shared_symbol,) = re.findall(r"\.shared \.align \d+ \.b8 (\w+)", ptx)

    registers = {}
    for kind, prefix, count in re.findall(r"\.reg \.(\w+)\s+(%\w+)<(\d+)>", body):
        registers.update({f"{prefix}{number}": kind for number in range(int(count))})

    instructions, labels = [], {}
    for label, statement in re.findall(r"(\$\w+):|([^\s;][^;]*);", body):
        if label:
            labels[label] = len(instructions)
        elif not statement.startswith((".reg", ".shared")):
            instructions.append(_instruction(" ".join(statement.split())))
    return Program(re.findall(r"\w+_param_\d+", signature), registers, shared_symbol, instructions, labels)


def launch_of(host_code):
    """The launch in Mosaic's host code, which is LLVM IR. It leaves out the buffers that the kernel never uses."""
    call = re.search(r"call \w+ @mosaic_gpu_(?:launch_kernel|build_kernel_spec)\(.*", host_code)[0]
    sizes = [int(size) for size in re.findall(r"i32 (\d+)", call)]
    grid, block, shared_bytes = sizes[0:3], sizes[6:9], sizes[9]

    # The host function's last argument is an array of buffers, and it stores some of them as the parameters.
    array = re.search(r"define .*ptr (%\d+)\)", host_code)[1]
    index_at = dict(re.findall(rf"(%\d+) = getelementptr ptr, ptr {array}, i32 (\d+)", host_code))
    index_at[array] = 0
    loaded_from = dict(re.findall(r"(%\d+) = load ptr, ptr (%\d+)", host_code))
    stored = [value for value in re.findall(r"store ptr (%\d+)", host_code) if value in loaded_from]
    buffers = [int(index_at[loaded_from[value]]) for value in stored]
    return Launch(tuple(grid), math.prod(block), shared_bytes, buffers)


def _instruction(text):
    guard, opcode, rest = re.fullmatch(r"(?:@(\S+) )?(\S+) ?(.*)", text).groups()
    operands = [
        re.split(r",\s*", vector.strip()) if vector else scalar
        for vector, scalar in re.findall(r"\{(.*?)\}|([^,\s]+)", rest)
    ]
    return Instruction(text, guard, opcode, operands)
