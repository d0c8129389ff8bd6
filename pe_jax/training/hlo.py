"""Reads the text of a compiled XLA program."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_HEADER = re.compile(r"(?P<entry>ENTRY )?%(?P<name>\S+) \(.*\{$")
_INSTRUCTION = re.compile(
    r"\s+(?P<root>ROOT )?%(?P<name>\S+) = (?P<type>.*?) (?P<opcode>[a-z][\w-]*)\((?P<operands>[^)]*)(?P<rest>.*)"
)
_ARRAY = re.compile(r"\b(?P<dtype>pred|[a-z]+\d\w*)\[(?P<shape>[\d,]*)\]")
_NAME = re.compile(r"%([\w.-]+)")
_CALLEES = re.compile(
    r"\b(?:body|calls|to_apply|(?:true|false)_computation|branch_computations)=(\{.*?\}|\S+)"
)


class ArrayType(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    @property
    def bytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return math.prod(self.shape) * (int(bits[0]) if bits else 8) // 8

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


class Instruction(NamedTuple):
    name: str
    opcode: str
    results: list[ArrayType]
    operands: list[str]
    text: str  # from its operands on, with its attributes
    is_root: bool

    @property
    def bytes(self) -> int:
        return sum(array.bytes for array in self.results)

    @property
    def callees(self) -> list[str]:
        """The names of the computations that it runs, but for a loop's condition."""
        return [name for names in _CALLEES.findall(self.text) for name in _NAME.findall(names)]

    def find(self, pattern: str) -> str | None:
        """The first group of a regular expression, in its attributes."""
        match = re.search(pattern, self.text)
        return match[1] if match else None


Computation = dict[str, Instruction]  # in the order of the schedule


def instruction(line: str) -> Instruction | None:
    """The instruction on a line, if it has one."""
    match = _INSTRUCTION.match(line)
    if match is None:
        return None
    results = [
        ArrayType(dtype, tuple(int(size) for size in shape.split(",") if size))
        for dtype, shape in _ARRAY.findall(match["type"])
    ]
    operands, text = _NAME.findall(match["operands"]), match["operands"] + match["rest"]
    return Instruction(match["name"], match["opcode"], results, operands, text, bool(match["root"]))


class Module:
    """A program, from `Compiled.as_text()`."""

    def __init__(self, text: str) -> None:
        self.computations: dict[str, Computation] = {}
        computation: Computation = {}
        for line in text.splitlines():
            if header := _HEADER.match(line):
                computation = self.computations[header["name"]] = {}
                if header["entry"]:
                    self.entry = computation
            elif parsed := instruction(line):
                computation[parsed.name] = parsed

    def executed(self, computation: Computation, times: int = 1) -> Iterator[tuple[Computation, int]]:
        """The computation and those that it calls, each with how often it runs. Fusions are not entered.

        Every branch of a conditional is taken to run.
        """
        yield computation, times
        for caller in computation.values():
            if caller.opcode in ("while", "call", "conditional", "async-start"):
                repeats = self._trip_count(caller) if caller.opcode == "while" else 1
                for name in caller.callees:
                    yield from self.executed(self.computations[name], times * repeats)

    def _trip_count(self, loop: Instruction) -> int:
        """As XLA notes it, or else the constant in the loop's condition. A loop with neither counts once."""
        if known := loop.find(r'known_trip_count":\{"n":"(\d+)'):
            return int(known)
        condition = self.computations[loop.find(r"condition=%([\w.-]+)") or ""]
        bounds = [each.find(r"^(\d+)\)") for each in condition.values() if each.opcode == "constant"]
        return int(bounds[0] or 1) if len(bounds) == 1 else 1
