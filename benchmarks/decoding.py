"""A step of decoding, to time on any chip or to compile for one."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pe_jax.kernels import chips
from pe_jax.models.blocks import LayerCache
from pe_jax.models.config import ModelConfig
from pe_jax.models.decoding.reader import Reader, empty_caches, enter, run_stage
from pe_jax.models.decoding.sampling import Sampling, next_tokens
from pe_jax.models.language import LanguageModel


def after_context(model: LanguageModel, batch: int, context: int, room: int) -> Reader:
    """A reader whose cache holds `context` random keys and values, which is quicker than reading a prompt."""
    reader = Reader(model.body, batch, context + room)

    @jax.jit(donate_argnums=0)
    def fill(layer: LayerCache) -> LayerCache:
        cache = layer.mixer
        keys, places = cache.keys, jax.lax.broadcasted_iota(jnp.int32, cache.keys.kv_positions.shape, 2)
        k, v = (
            x + 0.1 * jax.random.normal(jax.random.key(seed), (1, 1, *x.shape[2:]), x.dtype)
            for seed, x in enumerate(keys[:2])
        )
        keys = keys._replace(k=k, v=v, kv_positions=places, kv_segment_ids=jnp.int32(places < context))
        return layer._replace(mixer=cache._replace(keys=keys, filled=cache.filled + context))

    reader.caches = [list(map(fill, stage)) for stage in reader.caches]
    reader.filled, reader.lengths = context, reader.lengths + context
    return reader


def stepper(model: LanguageModel, reader: Reader) -> Callable[[], None]:
    """Does what `generate` does for each token: reads the last one, chooses the next, and fetches it."""
    tokens = np.ones((len(reader.lengths), 1), np.int32)

    def step() -> None:
        nonlocal tokens
        tokens = np.asarray(next_tokens(model, reader.read(tokens), Sampling(), 0, 0))

    return step


def reading(model: LanguageModel, reader: Reader) -> Callable[[], object]:
    """Only sums the weights and the cache, which no step can beat by much."""
    total = jax.jit(lambda arrays: sum(x.sum() for x in arrays))
    weights = jax.tree.leaves(model)
    return lambda: total(
        [*weights, *(x for stage in reader.caches for own in stage for x in own.mixer.keys[:2])]
    )


def lowered_step(config: ModelConfig, mesh: Any, batch: int, capacity: int) -> tuple[Any, list[LayerCache]]:
    """All layers' step for one token, lowered for the mesh's chip, and the shapes of its caches."""
    with jax.sharding.use_abstract_mesh(getattr(mesh, "abstract_mesh", mesh)):
        body = jax.eval_shape(lambda: LanguageModel(config, 256, capacity, jax.random.key(0))).body
        caches = jax.eval_shape(lambda body: empty_caches(body, batch, capacity), body)
        token, (arrays, structure) = (
            jax.ShapeDtypeStruct((batch, 1), "int32"),
            jax.tree.flatten(list(body.stacks)),
        )
        inputs = arrays, caches, *jax.eval_shape(enter, body, token, token, token)
        everywhere = jax.NamedSharding(mesh, jax.P())
        inputs = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=everywhere), inputs)
        traced = run_stage.trace((config, body.pattern, structure), *inputs, 0)
        return traced.lower(lowering_platforms=(chips.current().platform.replace("gpu", "cuda"),)), caches


def size(arrays: Any) -> int:
    """In bytes."""
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(arrays))
