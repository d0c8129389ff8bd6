"""Counts what one chip does in a compiled program: its products, its collectives and its memory traffic."""

import collections
import math
import re
from typing import Any, NamedTuple

import numpy as np

from pe_jax.training import hlo
from pe_jax.training.hlo import Computation, Instruction, Module

_COLLECTIVES = ("all-gather", "all-reduce", "reduce-scatter", "all-to-all", "collective-permute")
_KERNEL = re.compile(r'custom_call_target="(?:tpu_custom_call|mosaic_gpu|__cudnn\$fmha)')
_FUSIONS = ("fusion", "fusion-start")


class Counts(NamedTuple):
    """Of one chip, with each loop's body counted once for each of its turns."""

    flops: int = 0  # of the matrix products outside the attention kernels
    bytes_sent: float = 0  # to other chips, by ring algorithms
    bytes_overlapped: float = 0  # those of `bytes_sent` beside which a product or a kernel is scheduled
    memory_traffic: int = 0  # bytes read and written outside products and kernels, as if there were no cache
    kernel_calls: int = 0


def count(program: str, devices: int) -> Counts:
    """The counts of a program that was compiled for this many devices."""
    module, totals = Module(program), Counts()._asdict()
    for computation, times in module.executed(module.entry):
        for name, value in _of_computation(module, computation, devices)._asdict().items():
            totals[name] += times * value
    return Counts(**totals)


def collectives(program: str) -> list[dict[str, Any]]:
    """The arrays that a compiled program's collectives leave on one chip, largest first.

    `count` is of instructions: one inside a scan over layers runs once for each layer.
    """
    arrays = set()
    for instruction in filter(None, map(hlo.instruction, program.splitlines())):
        if (kind := instruction.opcode.removesuffix("-start")) not in _COLLECTIVES:
            continue
        results = instruction.results
        if kind not in (instruction.opcode, "all-reduce"):  # it gives its operands, its results, and scalars
            results = [array for array in results if array.shape]
            results = results[len(results) // 2 :]
        arrays |= {(_identity(instruction), place, kind, array) for place, array in enumerate(results)}
    repeats = collections.Counter(entry[2:] for entry in arrays)
    rows = [
        {"kind": kind, "array": str(array), "bytes": array.bytes, "count": times}
        for (kind, array), times in repeats.items()
    ]
    return sorted(rows, key=lambda row: (-row["bytes"], row["kind"], row["array"]))


def _identity(collective: Instruction) -> tuple[str | None, ...]:
    """The TPU compiler cuts one collective into several steps, which share a channel. A start is never cut."""
    if collective.opcode.endswith("-start"):
        return (collective.name,)
    channel = collective.find(r"channel_id=(\d+)")
    return (channel, collective.find(r'op_name="([^"]*)"')) if channel else (collective.name,)


def _of_computation(module: Module, computation: Computation, devices: int) -> Counts:
    flops = memory_traffic = kernel_calls = 0
    sent: dict[tuple, float] = {}
    in_flight: dict[str, tuple] = {}
    overlapped: set[tuple] = set()
    for instruction in computation.values():
        parts = _parts(module, computation, instruction)
        products = sum(_flops(*part) for part in parts)
        kernels = sum(bool(_KERNEL.search(part.text)) for _, part in parts if part.opcode == "custom-call")
        flops, kernel_calls = flops + products, kernel_calls + kernels
        for owner, part in parts:
            if part.opcode.removesuffix("-start") in _COLLECTIVES:
                sent[_identity(part)] = _bytes_sent(owner, part, devices)
                if part.opcode.endswith("-start"):
                    in_flight[instruction.name] = _identity(part)
        if instruction.opcode.endswith("-done"):
            in_flight.pop(instruction.operands[0], None)
        if products or kernels or instruction.opcode == "while":
            overlapped.update(in_flight.values())
        elif instruction.opcode in _FUSIONS:
            memory_traffic += _fusion_traffic(module.computations[instruction.callees[0]])
        elif instruction.opcode == "copy":
            memory_traffic += 2 * instruction.bytes
    return Counts(
        flops, sum(sent.values()), sum(sent[key] for key in overlapped), memory_traffic, kernel_calls
    )


def _parts(
    module: Module, owner: Computation, instruction: Instruction
) -> list[tuple[Computation, Instruction]]:
    """The instruction, or those that are fused into it, each with the computation that holds it."""
    if instruction.opcode not in _FUSIONS:
        return [(owner, instruction)]
    fused = module.computations[instruction.callees[0]]
    return [part for inner in fused.values() for part in _parts(module, fused, inner)]


def _flops(owner: Computation, instruction: Instruction) -> int:
    if instruction.opcode == "convolution":
        return _convolution_flops(owner, instruction)
    if instruction.opcode != "dot" and not instruction.find(r'custom_call_target="(__cublas)'):
        return 0
    contracted = instruction.find(r'lhs_contracting_dim(?:s=\{|ensions":\[)([^}\]]*)') or ""
    left = owner[instruction.operands[0]].results[0].shape
    terms = math.prod(left[int(axis)] for axis in re.findall(r"\d+", contracted))
    return 2 * terms * math.prod(instruction.results[0].shape)


def _convolution_flops(owner: Computation, instruction: Instruction) -> int:
    """A TPU's products are convolutions, with windows that mostly fall on padding. Those places are not counted."""
    labels = re.split("_|->", instruction.find(r"dim_labels=([\w>-]+)") or "")
    arrays = *(owner[name].results[0] for name in instruction.operands), instruction.results[0]
    image, kernel, out = (
        dict(zip(axes, x.shape, strict=True)) for axes, x in zip(labels, arrays, strict=True)
    )
    window = dict(field.split("=") for field in (instruction.find(r"window=\{(.*?)\}") or "").split())

    def setting(name: str, axis: str, default: int) -> int:
        return int(window[name].split("x")[int(axis)].split("_")[0]) if name in window else default

    flops = 2 * out["b"] * out["f"] * kernel["i"]
    for axis in filter(str.isdigit, out):
        starts = np.arange(out[axis]) * setting("stride", axis, 1) - setting("pad", axis, 0)
        places = np.add.outer(starts, np.arange(kernel[axis]) * setting("rhs_dilate", axis, 1))
        indices, gaps = np.divmod(places, setting("lhs_dilate", axis, 1))
        flops *= int(((gaps == 0) & (indices >= 0) & (indices < image[axis])).sum())
    return flops


def _bytes_sent(owner: Computation, collective: Instruction, devices: int) -> float:
    given = sum(owner[name].bytes for name in collective.operands)
    size = _group_size(collective) or devices
    others = (size - 1) / size
    shares = {"all-gather": size - 1, "all-reduce": 2 * others, "collective-permute": 1}
    return given * shares.get(collective.opcode.removesuffix("-start"), others)


def _group_size(collective: Instruction) -> int | None:
    """XLA writes the groups as axes of a mesh, as the shape of a grid, or as lists. No group means all devices."""
    if mesh := collective.find(r"replica_groups=mesh\[(.*?)\]"):
        sizes = dict(re.findall(r"'(\w+)'=(\d+)", mesh))
        axes = re.findall(
            r"'(\w+)'(?::\(\d+\)(\d+))?", collective.find(r"replica_groups=mesh.*? \{('.*?)\}") or ""
        )
        return math.prod(int(part or sizes[axis]) for axis, part in axes)
    if size := collective.find(r"replica_groups=\[\d+,(\d+)\]"):
        return int(size)
    members = collective.find(r"replica_groups=\{\{([\d,]+)\}")
    return len(members.split(",")) if members else None


def _fusion_traffic(fused: Computation) -> int:
    """Its parameters and its results. A slice reads only the slice, and an update in place writes only the update."""
    users = collections.defaultdict(list)
    for user in fused.values():
        for place, operand in enumerate(user.operands):
            users[operand].append((user, place))

    def read(value: Instruction) -> int:
        total = 0
        for user, place in users[value.name]:
            if user.opcode == "bitcast":
                total += read(user)
            elif place == 0 and user.opcode in ("slice", "dynamic-slice", "gather"):
                total += user.bytes
            elif place != 0 or user.opcode not in ("dynamic-update-slice", "scatter"):
                return value.bytes
        return min(total, value.bytes)

    def written(value: Instruction) -> int:
        if value.opcode in ("tuple", "bitcast"):
            return sum(written(fused[name]) for name in value.operands)
        update = {"dynamic-update-slice": 1, "scatter": 2}.get(value.opcode)
        return value.bytes if update is None else fused[value.operands[update]].bytes

    root = next(value for value in fused.values() if value.is_root)
    return written(root) + sum(read(value) for value in fused.values() if value.opcode == "parameter")
