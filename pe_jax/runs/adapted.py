"""A run that was trained with LoRA. Its checkpoints hold what it trained, and its base model has the rest."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from pe_jax.errors import require
from pe_jax.models import inheritance, lora, sharding, weights
from pe_jax.runs import checkpoints, run
from pe_jax.runs.model_source import ModelSource


def lossless(base: ModelSource) -> ModelSource:
    """The base in bfloat16, if it was stored in that."""
    return base.in_dtype("bfloat16") if base.stored_dtype() == "bfloat16" else base


def read_base(base: ModelSource, mesh: Mesh, begun: run.Run | None) -> tuple[Any, dict[str, Any]]:
    """The base's model, and the record by which a run knows those weights again.

    A run that has `begun` gets the very weights that it began with, or else an error.
    """
    known = None if begun is None else begun.manifest["lora"]["base"]
    if known and base.stored:
        _require_same(checkpoints.checksum(base.stored.folder / run.CHECKPOINTS, known["step"]), base, begun)
        base = base.at_step(known["step"])  # it may have been extended since
    model = lossless(base).model(mesh)
    checksum = base.checksum if base.stored else int(_checksum(weights.split(model)[1]))
    if known:
        _require_same(checksum, base, begun)
    return model, known or {"checksum": checksum, "step": base.step, "revision": base.revision()}


def merged(stored: run.Run, base: ModelSource, mesh: Mesh) -> Any:
    """The run's model as a plain one, with its adapters added into the base's kernels."""
    model, train = stored.abstract_model(), stored.config.train
    structure, shapes = weights.split(model)
    names = stored.manifest["lora"]["trained"]
    adapters = lora.Adapters.among(names, train.lora or 1, train.lora_alpha)
    factors = jax.eval_shape(adapters.initial, shapes, jax.random.key(0))
    trained = stored.saved_weights({name: (shapes | factors)[name] for name in names}, mesh)

    placed = sharding.placed(shapes, mesh)
    frozen_shapes = {name: like for name, like in placed.items() if name not in trained}
    shardings = {name: like.sharding for name, like in placed.items()}

    @functools.partial(jax.jit, donate_argnums=0, out_shardings=shardings)
    def merge(frozen: weights.Weights, trained: weights.Weights) -> weights.Weights:
        return adapters.merged(frozen | trained)

    with jax.set_mesh(mesh):
        frozen = inheritance.taken(frozen_shapes, model, read_base(base, mesh, stored)[0])
        return structure.merge(merge(frozen, trained))


@jax.jit
def _checksum(named: Mapping[str, jax.Array]) -> jax.Array:
    """The same whatever dtype holds the values."""
    return checkpoints.sum_of_bits([weight.astype(jnp.float32) for weight in named.values()])


def _require_same(checksum: int | None, base: ModelSource, begun: Any) -> None:
    known = begun.manifest["lora"]["base"]
    version = f"step {known['step']}" if known["step"] else f"revision {known['revision']}"
    wanted = f"its {version}" if known["step"] or known["revision"] else "the original"
    require(
        checksum == known["checksum"],
        f"{begun.folder} holds adapters for {base.name}, which no longer has the weights that they were trained on. "
        f"Put {wanted} back, or name a copy of it as init_from in {begun.folder / run.CONFIG}",
    )
