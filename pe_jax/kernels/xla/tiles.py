"""One tile: the arrays that it reads, and its logits."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pe_jax.encodings.base import Params, Side, Tokens
from pe_jax.kernels import hooks, masks
from pe_jax.kernels.call import MASKED, Options


class Lanes(NamedTuple):
    heads: Int[Array, "lanes R"]
    shift: Int[Array, "lanes"]


class Rows(NamedTuple):
    q: Float[Array, "lanes R*T D"]  # the heads that share a KV head are stacked, for one product
    side: Side  # [lanes, R, T, ...]
    positions: Int[Array, "lanes T"]
    segments: Int[Array, "lanes T"] | None
    start: Int[Array, ""]  # the range of column blocks that these rows may see
    stop: Int[Array, ""]


class Columns(NamedTuple):
    k: Float[Array, "lanes S D"]
    v: Float[Array, "lanes S D_v"]
    side: Side  # [lanes, S, R, ...]
    positions: Int[Array, "lanes S"]
    segments: Int[Array, "lanes S"] | None


def logits(
    options: Options,
    products: Float[Array, "lanes R*T S"],
    params: Params,
    lanes: Lanes,
    rows: Rows,
    cols: Columns,
    corner: Int[Array, ""],
) -> Float[Array, "lanes R*T S"]:
    """Scales the dot products and applies the hooks. `corner` is the first row's index less the first column's."""
    encoding = options.encoding
    if not (encoding.has("lag_bias") or encoding.has("score")):
        return options.scale * products

    def one_head(products: Array, head: Array, sides: tuple, positions: tuple, shift: Array) -> Array:
        tile, context = hooks.as_tile(*map(Tokens, positions, sides)), options.context(head)
        scaled = options.scale * products
        if not (encoding.has("lag_bias") and options.consecutive):
            return hooks.score(options, params, scaled, *tile, head)
        height, width = products.shape
        lags = shift + corner + jnp.arange(height - 1, -width, -1, dtype=jnp.int32)
        bias = _toeplitz(encoding.lag_bias(params, lags, context), height)
        return encoding.score(params, scaled + bias, *tile, context)

    one_lane = jax.vmap(one_head, (0, 0, (0, 1), None, None))
    sides, positions = (rows.side, cols.side), (rows.positions, cols.positions)
    by_head = products.reshape(*lanes.heads.shape, -1, products.shape[-1])
    return jax.vmap(one_lane)(by_head, lanes.heads, sides, positions, lanes.shift).reshape(products.shape)


def mask(
    options: Options,
    logits: Float[Array, "lanes R*T S"],
    lanes: Lanes,
    rows: Rows,
    cols: Columns,
    corner: Array,
) -> Float[Array, "lanes R*T S"]:
    """Replaces the logits of the pairs that do not attend."""
    stacked, (height, width) = lanes.heads.shape[1], (rows.positions.shape[1], cols.positions.shape[1])
    row = (lanes.shift + corner)[:, None] + jnp.tile(jnp.arange(height, dtype=jnp.int32), (1, stacked))
    distance = row[:, :, None] - jnp.arange(width, dtype=jnp.int32)[None, None]
    row_segments = None if rows.segments is None else jnp.tile(rows.segments, (1, stacked))[:, :, None]
    col_segments = None if cols.segments is None else cols.segments[:, None]
    return jnp.where(masks.visible(options, distance, row_segments, col_segments), logits, MASKED)


def _toeplitz(diagonals: Float[Array, "T+S-1"], height: int) -> Float[Array, "T S"]:
    """The matrix whose element (i, j) is `diagonals[height - 1 - i + j]`, copied a row at a time."""
    width = len(diagonals) - height + 1
    return jax.vmap(lambda start: lax.dynamic_slice(diagonals, [start], [width]))(jnp.arange(height)[::-1])
