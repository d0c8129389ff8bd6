"""The model that `init_from` names. A task that `has_teacher` also gets it, frozen, with each batch."""

import dataclasses

import jax
from jax.sharding import Mesh

from pe_jax import storage
from pe_jax.config.sections import Config
from pe_jax.errors import require
from pe_jax.models import assembly, sharding, weights
from pe_jax.runs import run, sources


def find(config: Config) -> sources.ModelSource:
    """Opens it. No code is trusted that the new run does not name itself."""
    name = config.init_from
    require(name is not None, f"task={config.task.name} learns from a trained model: name one in init_from")
    source = sources.one(str(name), trust_code=True, objects=config.objects)
    foreign = set(source.code_files) - set(config.code_files)
    require(
        not foreign,
        f"{name} has its encoding or task in {', '.join(foreign)}: name that in model.encoding or task too",
    )
    return source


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
