"""The model that `init_from` names, and what it supplies. A task that `has_teacher` also gets it with each batch."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from pe_jax import storage
from pe_jax.config.sections import Config
from pe_jax.errors import require
from pe_jax.models import assembly, inheritance, sharding, weights
from pe_jax.runs import run, sources
from pe_jax.tasks.base import Task


def find(config: Config) -> sources.ModelSource:
    """Opens it. No code is trusted that the new run does not name itself."""
    name = config.init_from
    require(name is not None, f"task={config.task.name} learns from a trained model: name one in init_from")
    source = sources.one(str(name), trust_code=True, objects=[*config.objects, *config.code_files])
    foreign = set(source.code_files) - set(config.code_files)
    require(
        not foreign,
        f"{name} has its encoding or task in {', '.join(foreign)}: name that in model.encoding or task too",
    )
    return source


def offered(source: sources.ModelSource, task: Task) -> inheritance.Places:
    """The source's weights, without a head that was trained on other labels than this task's."""
    shares_head = task.config.shares_labels(getattr(source.task(), "config", None))
    places = inheritance.places(source.abstract_model())
    return {name: place for name, place in places.items() if shares_head or not name.startswith("head.")}


def fresh(source: sources.ModelSource, task: Task, model: Any) -> dict[str, np.ndarray]:
    """For each array that holds any weight that the source lacks, a mask of those, which broadcasts to it."""
    given, arrays = offered(source, task), weights.split(model)[1]
    masks: dict[str, np.ndarray] = {}
    for name, (array, place) in inheritance.places(model).items():
        if name not in given:
            layers, *rest = arrays[array].shape or (1,)
            shape = () if place is None else (layers, *[1] * len(rest))
            masks.setdefault(array, np.zeros(shape, bool))[() if place is None else place] = True
    return masks


class Teacher:
    """Its transformer, computing in the new run's dtype and on its kernels. No checkpoint holds it.

    Attributes:
        source: The model that it comes from.
        shapes: The shapes and shardings of its weights.
    """

    def __init__(self, config: Config, mesh: Mesh) -> None:
        self.source, self._config, self._mesh = find(config), config, mesh
        like, ours = self.source.abstract_model(), config.model
        theirs = dataclasses.replace(like.body.config, dtype=ours.dtype, attention=ours.attention)
        sizes = like.vocab_size, config.train.length
        self.structure, shapes = weights.split(
            jax.eval_shape(lambda: assembly.transformer(theirs, *sizes, jax.random.key(0)))
        )
        self.shapes = sharding.placed(shapes, mesh)

    def load(self) -> weights.Weights:
        """Raises if the run has begun with other weights, since resuming would then change what it learns."""
        loaded, folder = self.source.model(self._mesh).body, storage.path(self._config.run_dir)
        if run.is_run(folder) and (begun := run.Run(folder)).step is not None:
            first = begun.manifest.get("teacher_step")
            require(
                first == self.source.step,
                f"{folder} learns from step {first} of {self.source.name}, which is now at step {self.source.step}",
            )
        return weights.split(loaded)[1]
