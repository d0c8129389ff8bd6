"""Dense attention, written to be read. Every other implementation is checked against it."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from pe_jax.encodings.base import Tokens
from pe_jax.kernels import hooks, masks
from pe_jax.kernels.call import MASKED, Operands, Options, Result


def refusal(options: Options, operands: Operands) -> str | None:
    """Why this implementation cannot serve the call: it always can."""
    return None


def attend(options: Options, operands: Operands) -> Result:
    """Attention in float32 with the whole matrix of logits in memory."""
    dtype, heads = operands.q.dtype, operands.q.shape[2]
    operands = operands._replace(q=operands.q.astype(jnp.float32), k=operands.k.astype(jnp.float32))
    q, k, v, params, rows, cols, shift, first_head = hooks.map_queries_and_keys(options, operands)

    def one_head(vectors: tuple, sides: tuple, head: Array, positions: tuple, mask: Array) -> Result:
        q, k, v = vectors
        logits = options.scale * jnp.dot(q, k.T, precision="highest")
        tile = hooks.as_tile(*map(Tokens, positions, sides))
        logits = jnp.where(mask, hooks.score(options, params, logits, *tile, head), MASKED)
        weights = jnp.where(mask, jax.nn.softmax(logits), 0.0)
        return jnp.dot(weights, v, precision="highest").astype(dtype), jax.nn.logsumexp(logits, axis=1)

    def one_sequence(vectors: tuple, sides: tuple, positions: tuple, segments: tuple, shift: Array) -> Result:
        distance = shift + jnp.arange(q.shape[1])[:, None] - jnp.arange(k.shape[1])[None, :]
        mask = masks.visible(options, distance, *hooks.as_tile(*segments))
        numbers = first_head + jnp.arange(heads, dtype=jnp.int32)
        return jax.vmap(one_head, (1, 1, 0, None, None), 1)(vectors, sides, numbers, positions, mask)

    by_head = (q, k, v.astype(jnp.float32)), (rows.side, cols.side)
    vectors, sides = jax.tree.map(lambda x: hooks.repeat_heads(x, heads), by_head)
    positions, segments = (rows.positions, cols.positions), (rows.segments, cols.segments)
    return jax.vmap(one_sequence)(vectors, sides, positions, segments, shift)
