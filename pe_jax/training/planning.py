"""Compiles a training step for chips that this machine does not have, and reads the result."""

import collections
import math
import re
from collections.abc import Sequence
from typing import Any

import jax

from pe_jax.config.sections import Config
from pe_jax.errors import UserError, require, require_choice
from pe_jax.kernels import chips, preflight
from pe_jax.kernels.gpu import cards
from pe_jax.kernels.tpu import topology as tpu
from pe_jax.models import sharding
from pe_jax.training import stages
from pe_jax.training.step import Program

_MOST_CARDS = 4096

_COLLECTIVE = re.compile(
    r" = (?P<type>.*?) (?P<kind>all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)"
    r"(?P<start>-start)?\((?P<rest>.*)"
)
_ARRAY = re.compile(r"\b(?P<dtype>pred|[a-z]+(?P<bits>\d+))\[(?P<shape>[\d,]*)\]")
_KERNEL = re.compile(r'custom_call_target="(?:tpu_custom_call|mosaic_gpu|__cudnn\$fmha)')
_OUT_OF_MEMORY = re.compile(r"(?:Used|required for HLO temporaries \()\s*([\d.]+)([KMGT])")


def devices(topology: str) -> Sequence[Any]:
    """The devices of a TPU slice such as "v5e:16x16", or of one host's cards, such as "a100:8"."""
    chip, _, size = topology.lower().partition(":")
    require_choice("the topology's chip", chip, [known.name for known in chips.CHIPS])
    if chip not in chips.CARDS:
        return tpu.devices(topology.lower())
    is_count = size.isdecimal() and 0 < int(size) <= _MOST_CARDS
    require(is_count, f"write a number of cards, up to {_MOST_CARDS}, as {chip}:8, not {topology}")
    return cards.absent(chip, int(size))


def plan(config: Config, topology: str) -> dict[str, Any]:
    """What a step of this run would need on `topology`. No data is read, and nothing is run.

    With a schedule of lengths it is the stage that needs most memory, and "stages" has every one.
    """
    mesh = sharding.make_mesh(config.mesh, devices(topology))
    found = [_of_stage(program, topology) for program in stages.programs(config, config.make_task(), mesh)]
    largest = max(found, key=lambda report: (not report["fits"], report["memory_per_chip"] or math.inf))
    return largest | ({"stages": found} if found[1:] else {})


def _of_stage(program: Program, topology: str) -> dict[str, Any]:
    mesh, kind = program.mesh, program.mesh.devices.flat[0].device_kind
    lowered, choices = program.lower()
    chip = chips.specification(kind)
    if chip is None:
        raise UserError(f"the memory of a {kind} is not known")
    report = {
        "topology": topology,
        "chip": kind,
        "chips": mesh.size,
        "mesh": dict(mesh.shape),
        "parameters": program.parameters,
        "length": program.config.train.length,
        "batch_size": program.config.train.batch_size,
        "tokens_per_step": program.tokens_per_step,
        "flops_per_step": program.flops_per_step,
        "attention": preflight.describe(choices),
        "memory_limit": chip.memory,
    }
    try:
        compiled = lowered.compile()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error) or "hbm" not in str(error).lower():
            raise
        found = _OUT_OF_MEMORY.search(str(error))
        needed = round(float(found[1]) * 1024 ** (1 + "KMGT".index(found[2]))) if found else None
        return report | {"fits": False, "memory_per_chip": needed, "kernels": None, "collectives": []}

    usage: Any = compiled.memory_analysis()
    held = usage.argument_size_in_bytes + usage.output_size_in_bytes - usage.alias_size_in_bytes
    needed = held + usage.temp_size_in_bytes + usage.generated_code_size_in_bytes
    text = compiled.as_text() or ""
    return report | {
        "fits": needed <= chip.memory,
        "memory_per_chip": needed,
        "state_per_chip": held,
        "kernels": len(_KERNEL.findall(text)),
        "collectives": collectives(text),
    }


def collectives(program: str) -> list[dict[str, Any]]:
    """The arrays that a compiled program's collectives leave on one chip, largest first.

    `count` is of instructions: one inside the scan over layers runs once for each layer.
    """
    found = set()
    for number, match in enumerate(_COLLECTIVE.finditer(program)):
        arrays = [array for array in _ARRAY.finditer(match["type"]) if array["shape"] or not match["start"]]
        if match["start"] and match["kind"] != "all-reduce":  # which gives its operands, then its results
            arrays = arrays[len(arrays) // 2 :]
        # The TPU compiler cuts one collective into several steps, which share a channel.
        channel = re.search(r"channel_id=(\d+)", match["rest"])
        name = re.search(r'op_name="([^"]*)"', match["rest"])
        identity = (channel[1], name and name[1]) if channel else number
        for place, array in enumerate(arrays):
            size = math.prod(map(int, filter(None, array["shape"].split(",")))) * int(array["bits"] or 8) // 8
            found.add((identity, place, match["kind"], array[0], size))
    counts = collections.Counter(entry[2:] for entry in found)
    rows = [
        {"kind": kind, "array": array, "bytes": size, "count": n} for (kind, array, size), n in counts.items()
    ]
    return sorted(rows, key=lambda row: (-row["bytes"], row["kind"], row["array"]))
