"""Executes a kernel, one block after another. A block's threads take each instruction together, as NumPy arrays."""

import functools
import itertools

import numpy as np

from tests.kernels.ptx import arithmetic
from tests.kernels.ptx.arithmetic import TYPES
from tests.kernels.ptx.memory import WARP, Counts, GlobalMemory, SharedMemory
from tests.kernels.ptx.program import Fault, parse


def execute(ptx, launch, inputs, output_shapes):
    """The kernel's outputs, and its `Counts`. Raises `Fault` at the first thing that it does wrong."""
    program, counts = parse(ptx), Counts()
    memory = GlobalMemory(inputs, output_shapes, counts)
    with np.errstate(all="ignore"):
        for number, block_index in enumerate(itertools.product(*map(range, launch.grid))):
            shared = SharedMemory(launch.shared_bytes, counts)
            Block(program, launch, number, block_index, shared, memory).run()
    return memory.outputs(), counts


class Block:
    def __init__(self, program, launch, number, block_index, shared, memory):
        self._program, self._shared, self._global = program, shared, memory
        self._size = launch.threads
        self._thread_ids = number * launch.threads + np.arange(launch.threads)  # in the whole grid
        self._copies = []  # begun since the last commit
        self._committed = []  # groups of copies, oldest first

        # All bits set is NaN as a float, so that a register that is read too early spoils the result.
        self._registers = {name: self._read("-1", TYPES[kind]) for name, kind in program.registers.items()}
        self._registers["%tid.x"] = np.arange(launch.threads, dtype=np.uint32)
        self._registers["%tid.y"] = self._registers["%tid.z"] = np.zeros(launch.threads, np.uint32)
        for axis, index in zip("xyz", block_index, strict=True):
            self._registers[f"%ctaid.{axis}"] = np.full(launch.threads, index, np.uint32)
        self._registers[program.shared_symbol] = np.zeros(launch.threads, np.uint64)
        for name, buffer in zip(program.parameters, launch.buffers, strict=True):
            self._registers[name] = np.full(launch.threads, memory.address_of(buffer), np.uint64)

    def run(self):
        counter = 0
        while counter is not None:
            instruction = self._program.instructions[counter]
            try:
                counter = self._step(instruction, counter)
            except Fault as fault:
                raise type(fault)(f"{fault}, at `{instruction.text}`") from None

    def _step(self, instruction, counter):
        """Executes one instruction, and gives the index of the next, or None at the end."""
        _, guard, opcode, operands = instruction
        if guard and not self._uniform(guard, TYPES["pred"]):
            return counter + 1

        match opcode.split("."):
            case ["bra"] | ["bra", "uni"]:
                return self._program.labels[operands[0]]
            case ["ret"]:
                if self._copies or self._committed:
                    raise Fault("the block ends with no wait since a copy began")
                return None
            case ["bar", "sync"]:
                self._barrier(*operands)
            case ["ld", "param" | "param::entry", "b64"]:
                self._write(operands[0], self._registers[operands[1].strip("[]")])
            case ["ld", *modifiers, "b32"]:
                self._load(self._memory(modifiers), *operands)
            case ["st", *modifiers, "b32"]:
                self._store(self._memory(modifiers), *operands)
            case ["cp", "async", "ca" | "cg", "shared", "global"]:
                self._start_copy(*operands)
            case ["cp", "async", "commit_group"]:
                self._committed.append(self._copies)
                self._copies = []
            case ["cp", "async", "wait_group"]:
                self._wait_for_copies(*operands)
            case ["ldmatrix", "sync", "aligned", "m8n8", "x4", "shared", "b16"]:
                self._load_matrices(*operands, is_transposed=False)
            case ["ldmatrix", "sync", "aligned", "m8n8", "x4", "trans", "shared", "b16"]:
                self._load_matrices(*operands, is_transposed=True)
            case ["mma", "sync", "aligned", "m16n8k16", "row", "col", "f32", kind, _, "f32"]:
                self._multiply(TYPES[kind], *operands)
            case ["shfl", "sync", "bfly", "b32"]:
                self._shuffle(*operands)
            case _:
                function, dtype = arithmetic.decode(opcode)
                self._write(operands[0], function(*(self._read(x, dtype) for x in operands[1:])))
        return counter + 1

    def _barrier(self, _, threads=None):
        if threads is not None and self._uniform(threads) != self._size:
            raise Fault("a barrier for part of the block")
        self._shared.pass_barrier()

    def _memory(self, modifiers):
        """An address with no state space is a global one, as nothing here converts a shared address."""
        if not set(modifiers) <= {"shared", "global", "nc", "v2", "v4"}:
            raise Fault("an unknown instruction")
        return self._shared if "shared" in modifiers else self._global

    def _load(self, memory, target, address):
        registers = _as_list(target)
        words = memory.load(self._address(address), len(registers))
        for register, word in zip(registers, words.T, strict=True):
            self._write(register, word)

    def _store(self, memory, address, source):
        words = np.stack([self._read(register) for register in _as_list(source)], axis=1)
        if memory is self._shared:
            memory.store(self._address(address), words)
        else:
            memory.store(self._address(address), words, self._thread_ids)

    def _start_copy(self, target, source, size):
        width = int(size) // 4
        words = self._global.load(self._address(source), width)
        self._copies.append((self._shared.start_copy(self._address(target), width), words))

    def _wait_for_copies(self, groups_left):
        while len(self._committed) > int(groups_left):
            for index, words in self._committed.pop(0):
                self._shared.finish_copy(index, words)

    def _load_matrices(self, registers, address, is_transposed):
        """Each of a warp's 32 threads points at one row of four 8 x 8 matrices, and each matrix fills a register."""
        rows = self._shared.load(self._address(address), 4)
        matrices = rows.view(np.uint16).reshape(-1, 4, 8, 8)
        if is_transposed:
            matrices = matrices.mT
        for number, register in enumerate(registers):
            self._write(register, matrices[:, number].flatten().view(np.uint32))

    def _multiply(self, dtype, targets, a, b, c):
        a, b = [self._read(x) for x in a], [self._read(x) for x in b]
        c = [self._read(x, TYPES["f32"]) for x in c]
        for register, total in zip(targets, arithmetic.multiply_accumulate(a, b, c, dtype), strict=True):
            self._write(register, total)

    def _shuffle(self, target, source, lane_mask, last_lane, members):
        if self._uniform(last_lane) != WARP - 1 or self._uniform(members) != 2**WARP - 1:
            raise Fault("a shuffle in part of a warp")
        partners = np.arange(self._size) ^ (self._read(lane_mask) % WARP)
        self._write(target, self._read(source)[partners])

    def _read(self, operand, dtype=TYPES["b32"]):
        """A register keeps its own width, and takes from `dtype` only whether it is signed or a float."""
        if isinstance(operand, list):  # the parts of one value, lowest first
            parts = np.stack([self._read(part) for part in operand], axis=1)
            return parts.view(dtype)[:, 0]
        if operand[0] in "-0123456789":
            return _literal(operand, dtype, self._size)
        if operand[0] == "!":
            return ~self._read(operand[1:])
        value = self._registers[operand]
        return value if value.dtype == bool else value.view(f"{dtype.kind}{value.itemsize}")

    def _write(self, register, value):
        if value.dtype.kind == "f":
            value = value.astype(np.float32).view(np.uint32)
        self._registers[register] = value.astype(self._registers[register].dtype)

    def _uniform(self, operand, dtype=TYPES["b32"]):
        values = self._read(operand, dtype)
        if (values != values[0]).any():
            raise Fault("the threads of a block diverge")
        return values[0]

    def _address(self, operand):
        base, _, offset = operand.strip("[]").partition("+")
        return self._registers[base].astype(np.int64) + int(offset or 0)


@functools.cache
def _literal(text, dtype, size):
    if dtype.kind == "b":
        return np.full(size, text != "0")
    bits = int(text[2:], 16) if text.startswith("0f") else int(text.removesuffix("U"), 0)
    return np.full(size, bits % 2 ** (8 * dtype.itemsize), f"u{dtype.itemsize}").view(dtype)


def _as_list(operand):
    return operand if isinstance(operand, list) else [operand]
