"""The programs of a run: one for each length of its schedule, all over the same weights and optimiser."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import optax
from jax.sharding import Mesh

from pe_jax.config.sections import Config
from pe_jax.errors import UserError
from pe_jax.models import sharding
from pe_jax.tasks.base import Task
from pe_jax.training.step import Program


def make_mesh(config: Config, devices: Sequence[Any] | None = None) -> Mesh:
    """The run's mesh, which suits the batch of every stage."""
    batch_sizes = (stage.batch_size // config.train.accumulate for stage in config.train.stages)
    return sharding.make_mesh(config.mesh, devices, math.gcd(*batch_sizes))


def programs(
    config: Config, task: Task, mesh: Mesh, optimizer: optax.GradientTransformation | None = None
) -> list[Program]:
    """One for each of `train.stages`. The last has `task` itself, and makes the model that the run stores."""
    found = []
    for _, length, batch_size in config.train.stages:
        try:
            train = dataclasses.replace(
                config.train, length=length, batch_size=batch_size, length_schedule=None
            )
            found.append(
                Program(dataclasses.replace(config, train=train), task.at_length(length), mesh, optimizer)
            )
        except UserError as error:
            if not found:
                raise
            raise UserError(
                f"train.length_schedule leaves {batch_size} sequences of {length:,} tokens in a step: {error}"
            ) from None
    return found
