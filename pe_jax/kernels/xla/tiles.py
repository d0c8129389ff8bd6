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
    q: Float[Array, "lanes R T D"]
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
    products: Float[Array, "lanes R T S"],
    params: Params,
    lanes: Lanes,
    rows: Rows,
    cols: Columns,
    corner: Int[Array, ""],
) -> Float[Array, "lanes R T S"]:
    """Scales the dot products and applies the hooks. `corner` is the first row's index less the first column's."""
    encoding = options.encoding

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
    return jax.vmap(one_lane)(products, lanes.heads, sides, positions, lanes.shift)


def mask(
    options: Options,
    logits: Float[Array, "lanes R T S"],
    lanes: Lanes,
    rows: Rows,
    cols: Columns,
    corner: Array,
) -> Float[Array, "lanes R T S"]:
    """Replaces the logits of the pairs that do not attend."""

    def one_lane(logits: Array, shift: Array, segments: tuple) -> Array:
        row, column = (lax.broadcasted_iota(jnp.int32, logits.shape[1:], axis) for axis in (0, 1))
        visible = masks.visible(options, shift + corner + row - column, *hooks.as_tile(*segments))
        return jnp.where(visible[None], logits, MASKED)

    return jax.vmap(one_lane)(logits, lanes.shift, (rows.segments, cols.segments))


def _toeplitz(diagonals: Float[Array, "T+S-1"], height: int) -> Float[Array, "T S"]:
    """The matrix whose element (i, j) is `diagonals[height - 1 - i + j]`, copied a row at a time."""
    width = len(diagonals) - height + 1
    return jax.vmap(lambda start: lax.dynamic_slice(diagonals, [start], [width]))(jnp.arange(height)[::-1])
