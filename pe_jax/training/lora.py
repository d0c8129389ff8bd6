"""Divides a model into the weights that a run trains and those that `train.lora` freezes.

The frozen weights are in no `State`, so they have no gradient, no optimiser state and no checkpoint. A step is given
them beside its batch. A run without `train.lora` freezes nothing and has no adapters.
"""

from typing import Any

import jax
from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray

from pe_jax import storage
from pe_jax.config.sections import Config, TrainConfig
from pe_jax.errors import require
from pe_jax.models import inheritance, lora, sharding, weights
from pe_jax.models.weights import Weights
from pe_jax.run_layout import ADAPTED
from pe_jax.runs import adapted, run
from pe_jax.runs.model_source import ModelSource
from pe_jax.tasks.base import Task
from pe_jax.training import mixed_precision, optimizer, parent

FROZEN = "frozen weights"  # their key in a step's batch


class Frozen:
    """The frozen part of a run's model.

    Attributes:
        shapes: The shapes, dtypes and shardings of the frozen weights.
        adapters: What is trained in their place.
        facts: What the run's manifest is to say of them, once they have been loaded.
    """

    def __init__(self, config: Config, task: Task, model: Any, mesh: Mesh) -> None:
        self._config, self._model, self._mesh = config, model, mesh
        self.shapes: dict[str, jax.ShapeDtypeStruct] = {}
        self.adapters = lora.Adapters()
        self.facts: dict[str, Any] = {}
        if config.train.lora is not None:
            base = parent.find(config)
            self.shapes = sharding.placed(_frozen_shapes(config, task, model, base), mesh)
            self.adapters = _adapters(config.train, model, self.shapes)

    def trained(self, named: Weights, key: PRNGKeyArray) -> Weights:
        """What a run trains, given all the weights of a new model."""
        unfrozen = {name: weight for name, weight in named.items() if name not in self.shapes}
        return unfrozen | self.adapters.initial(named, key)

    def with_working_copy(self, batch: dict[str, Any]) -> dict[str, Any]:
        """A step's batch, in which the frozen weights are laid out as the step computes with them."""
        if not self.shapes:
            return batch
        dtype = min((like.dtype for like in self.shapes.values()), key=lambda dtype: dtype.itemsize)
        return batch | {FROZEN: mixed_precision.working_copy(batch[FROZEN], dtype.name)}

    def spared_flops_per_token(self) -> float:
        """The products that would give the gradients of the adapted kernels and of a frozen table of logits."""
        head = "body.embed.embedding" if self._config.model.tie_embeddings else "unembed.embedding"
        names = [f"{module}.kernel" for module in self.adapters.modules]
        names += [head] if hasattr(self._model, "unembed") and head in self.shapes else []
        return 2.0 * sum(self.shapes[name].size for name in names)

    def load(self) -> Weights:
        """Reads the weights from the model in `init_from`. It raises if the run has begun with others."""
        folder, base = storage.path(self._config.run_dir), parent.find(self._config)
        has_begun = run.is_run(folder) and run.Run(folder).step is not None
        require(
            has_begun or base.stored is None or base.step == base.stored.config.train.steps,
            f"train.lora reads its frozen weights from {base.name} whenever it is opened, and that run is "
            "unfinished, so its checkpoint will be removed: finish it, or export it and start from the export",
        )
        model, record = adapted.read_base(base, self._mesh, run.Run(folder) if has_begun else None)
        trained = jax.eval_shape(self.trained, weights.split(self._model)[1], jax.random.key(0))
        self.facts = {"format": ADAPTED, "lora": {"base": record, "trained": sorted(trained)}}
        return inheritance.taken(self.shapes, self._model, model)


def _frozen_shapes(config: Config, task: Task, model: Any, base: ModelSource) -> dict[str, Any]:
    """Every weight that the base supplies whole, and that is not to be trained in full.

    A matrix is held in bfloat16 wherever that changes nothing: if it was stored so, or if the step computes so.
    """
    shapes, train = weights.split(model)[1], config.train
    in_full = {name for name in shapes if _group(name) in ("encoding", *train.lora_full)}
    in_full = {name for name in in_full if optimizer.learns(train, name)}
    for group in train.lora_full:
        require(group in map(_group, in_full), f"train.lora_full cannot apply: this run trains no {group}")
    incomplete = parent.fresh(base, task, model).keys() | _grown(shapes, base)
    dtype = "bfloat16" if "bfloat16" in (config.model.dtype, base.stored_dtype()) else "float32"
    return {
        name: like if sharding.rule_of(name) == "everywhere" else jax.ShapeDtypeStruct(like.shape, dtype)
        for name, like in shapes.items()
        if name not in in_full | incomplete
    }


def _group(name: str) -> str | None:
    """The kind of weight, for those kinds that can be trained in full."""
    parts = name.split(".")
    if "encoding" in parts:
        return "encoding"
    if parts[-1] == "embedding":
        return "embeddings"
    return "norms" if any(part.endswith("norm") for part in parts) else None


def _grown(shapes: Weights, base: ModelSource) -> set[str]:
    """The tables that have more rows than the base's."""
    theirs = weights.split(base.abstract_model())[1]
    tables = (name for name in shapes if name in theirs and ".stacks." not in name)
    return {name for name in tables if shapes[name].size > theirs[name].size}


def _adapters(train: TrainConfig, model: Any, frozen: dict[str, jax.ShapeDtypeStruct]) -> lora.Adapters:
    modules = [name for name in lora.adaptable(model) if f"{name}.kernel" in frozen]
    modules = [name for name in modules if optimizer.learns(train, f"{name}.kernel")]
    require(modules, f"train.lora cannot apply: train.only={train.only} leaves no linear layer to adapt")
    return lora.Adapters(tuple(modules), train.lora or 1, train.lora_alpha)
