"""Compiles a training step for chips that this machine does not have, and reads the result."""

import contextlib
import dataclasses
import itertools
import logging
import math
import os
import re
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from pe_jax.config.sections import Config
from pe_jax.errors import UserError, require, require_choice
from pe_jax.kernels import chips, cudnn
from pe_jax.kernels.checks import preflight
from pe_jax.kernels.gpu import cards
from pe_jax.kernels.tpu import topology as tpu
from pe_jax.training import counts, stages
from pe_jax.training.step import Program

log = logging.getLogger(__name__)

_MOST_CARDS = 4096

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
    mesh = stages.make_mesh(config, devices(topology))
    found = [_of_stage(program, topology) for program in stages.programs(config, config.make_task(), mesh)]
    largest = max(found, key=lambda report: (not report["fits"], report["memory_per_chip"] or math.inf))
    return largest | ({"stages": found} if found[1:] else {})


def plan_sweep(configs: Sequence[Config], topology: str) -> Iterator[dict[str, Any]]:
    """The `plan` of each run in turn, with its folder as "run". Runs that differ only in their seed share one."""
    reports: dict[str, dict[str, Any]] = {}
    for number, config in enumerate(configs, 1):
        log.info("Run %d of %d: %s", number, len(configs), config.run_dir)
        program = repr(dataclasses.replace(config, seed=0, run_dir=configs[0].run_dir))
        if program not in reports:
            reports[program] = plan(config, topology)
        yield {"run": config.run_dir, **reports[program]}


def _of_stage(program: Program, topology: str) -> dict[str, Any]:
    mesh, kind = program.mesh, program.mesh.devices.flat[0].device_kind
    log.info("Tracing a step of length %d", program.config.train.length)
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
        "model_flops_outside_attention": program.flops_outside_attention,
        "attention": preflight.describe(choices),
        "memory_limit": _memory_limit(chip),
    }
    try:
        with _progress(f"Compiling it for {mesh.size} x {kind}"):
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
    step = counts.count(text, mesh.size)
    return report | {
        "fits": needed <= report["memory_limit"],
        "memory_per_chip": needed,
        "state_per_chip": held,
        "kernels": step.kernel_calls,
        "collectives": counts.collectives(text),
        "executed_flops": step.flops * mesh.size,
        "bytes_sent": round(step.bytes_sent),
        "bytes_overlapped": round(step.bytes_overlapped),
        "memory_traffic": step.memory_traffic,
        "least_seconds": {
            "executed_flops": step.flops / chip.flops,
            "bytes_sent": step.bytes_sent / chip.links,
            "memory_traffic": step.memory_traffic / chip.bandwidth,
        },
    }


@contextlib.contextmanager
def _progress(task: str) -> Iterator[None]:
    """Logs the task, and then the time that it has taken, every few seconds. The compiler cannot say what is left."""
    log.info("%s", task)
    is_done = threading.Event()

    def tick() -> None:
        for seconds in itertools.count(5, 5):
            if is_done.wait(5):
                return
            log.info("  %d s so far", seconds)

    threading.Thread(target=tick, daemon=True).start()
    try:
        yield
    finally:
        is_done.set()


def _memory_limit(chip: chips.Specification) -> int:
    """JAX takes a share of a card's memory. A part of that is kept for cuDNN, which compiles only on a card."""
    if not chip.capability:
        return chip.memory
    share = os.environ.get("XLA_CLIENT_MEM_FRACTION") or os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION")
    return int(chip.memory * float(share or 0.75)) - cudnn.MOST_WORKSPACE
