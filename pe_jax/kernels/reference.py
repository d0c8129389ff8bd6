"""Dense attention, written to be read. Every other implementation is checked against it."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from pe_jax.encodings.base import Tokens
from pe_jax.encodings.walking import normalizes
from pe_jax.kernels import hooks, masks, softmax, walk
from pe_jax.kernels.call import MASKED, Operands, Options, Result


def refusal(options: Options, operands: Operands) -> str | None:
    """Why this implementation cannot serve the call: it always can."""
    return None


def attend(options: Options, operands: Operands) -> Result:
    """Attention in float32 with the whole matrix of logits in memory."""
    scores, mask = logits(options, operands)
    weights = jnp.where(mask, (jax.nn.softmax if normalizes(options.encoding) else jnp.exp)(scores), 0.0)
    row_seeds, col_seeds = operands.rows.dropout_seeds, operands.cols.dropout_seeds
    if row_seeds is not None and col_seeds is not None:
        kept = softmax.kept(options, row_seeds.mT[..., None], col_seeds.mT[:, :, None])
        weights = softmax.dropped(options, weights, kept)
    v = hooks.repeat_heads(hooks.widened(operands.v), operands.q.shape[2])
    out = jnp.einsum("bhts,bshd->bthd", weights, v, precision="highest")
    return out.astype(operands.q.dtype), jax.nn.logsumexp(scores, axis=-1).swapaxes(1, 2)


def logits(options: Options, operands: Operands) -> tuple[Float[Array, "B H T S"], Bool[Array, "B #H T S"]]:
    """Every logit, with `MASKED` for a pair that is hidden, and whether each pair is visible."""
    if options.encoding.has("visit"):
        return walk.logits(options, operands)
    heads = operands.q.shape[2]
    operands = hooks.in_float32(operands)
    q, k, _, params, rows, cols, shift, _, dense, _ = hooks.map_queries_and_keys(options, operands)

    def one_head(vectors: tuple, sides: tuple, head: Array, positions: tuple) -> Array:
        products = jnp.dot(vectors[0], vectors[1].T, precision="highest")
        scaled = softmax.capped(options, options.scale * products)
        return hooks.score(options, params, scaled, *hooks.as_tile(*map(Tokens, positions, sides)), head)

    def one_sequence(vectors: tuple, sides: tuple, positions: tuple) -> Array:
        numbers = hooks.head_numbers("query", options, operands)
        return jax.vmap(one_head, (1, 1, 0, None))(vectors, sides, numbers, positions)

    def one_mask(of_rows: tuple, col_segments: Array | None, shift: Array) -> Array:
        distance = shift + jnp.arange(q.shape[1])[:, None] - jnp.arange(k.shape[1])[None, :]
        of_rows, col_segments = hooks.as_tile(of_rows, col_segments)
        return masks.visible(options, distance, of_rows[0], of_rows[1], col_segments)[None]

    vectors, sides = jax.tree.map(lambda x: hooks.repeat_heads(x, heads), ((q, k), (rows.side, cols.side)))
    scores = jax.vmap(one_sequence)(vectors, sides, (rows.positions, cols.positions))
    mask = jax.vmap(one_mask)((rows.reach, rows.segments), cols.segments, shift)
    if dense.mask is not None:
        mask &= dense.mask
    if dense.bias is not None:
        scores, mask = scores + dense.bias, mask & ~(dense.bias < MASKED / 2)
    return jnp.where(mask, scores, MASKED), mask
