"""Refuses a run that cannot fit in memory, before anything is compiled or allocated."""

import math
import os
import resource

import jax
import jax.numpy as jnp

from pe_jax.errors import require
from pe_jax.training.step import Program


def check(program: Program) -> None:
    """It counts only what a step is sure to hold, so a run that passes may yet run out."""
    model, train, mesh = program.config.model, program.config.train, program.mesh
    arrays = jax.tree.leaves((program.state, program.frozen.shapes))
    state = sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in arrays)
    tokens = program.tokens_per_step // train.accumulate
    # Each trained layer's input is kept for the backward pass, beside one layer's own activations.
    numbers = (1 if train.only else model.layers) * model.width + model.width + model.hidden_width
    activations = tokens * numbers * jnp.dtype(model.dtype).itemsize // mesh.size
    cause = (
        f"its {program.parameters:,} weights and their optimiser. Make the model smaller, or raise mesh.fsdp"
        if state > activations
        else f"{tokens:,} tokens at once. Lower train.batch_size or train.length, or raise train.accumulate"
    )
    available = _memory(mesh.local_devices[0])
    require(
        state + activations <= available,
        f"a device has {available / 2**30:,.1f} GiB, and this run needs over "
        f"{(state + activations) / 2**30:,.1f} GiB on each, mostly for {cause}",
    )


def _memory(device: jax.Device) -> float:
    if device.platform != "cpu":
        return (device.memory_stats() or {}).get("bytes_limit", math.inf)
    caps = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([installed, *(cap for cap in caps if cap != resource.RLIM_INFINITY)])
