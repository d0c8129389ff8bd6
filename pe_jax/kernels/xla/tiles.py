"""One tile: the arrays that it reads, and its logits."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from pe_jax.encodings.base import Params, Side, Tokens
from pe_jax.kernels import hooks, masks, softmax
from pe_jax.kernels.call import MASKED, Dense, Options, Reach
from pe_jax.kernels.xla.dense import Window


class Lanes(NamedTuple):
    heads: Int[Array, "lanes R"]
    shift: Int[Array, "lanes"]
    dense_index: Int[Array, "lanes R 2"]  # see `Window`


class Rows(NamedTuple):
    q: Float[Array, "lanes R*T D"]  # the heads that share a KV head are stacked, for one product
    side: Side  # [lanes, R, T, ...]
    positions: Int[Array, "lanes T"]
    segments: Int[Array, "lanes T"] | None
    reach: Reach  # [lanes, T]
    dropout_seeds: Int[Array, "lanes R T"] | None
    start: Int[Array, ""]  # the range of column blocks that these rows may see
    stop: Int[Array, ""]


class Columns(NamedTuple):
    k: Float[Array, "lanes S D"]
    v: Float[Array, "lanes S D_v"]
    side: Side  # [lanes, S, R, ...]
    positions: Int[Array, "lanes S"]
    segments: Int[Array, "lanes S"] | None
    dropout_seeds: Int[Array, "lanes S"] | None


def logits(
    options: Options,
    products: Float[Array, "lanes R*T S"],
    params: Params,
    lanes: Lanes,
    rows: Rows,
    cols: Columns,
    corner: Int[Array, ""],
) -> Float[Array, "lanes R*T S"]:
    """The dot products, scaled, capped and hooked. `corner` is the first row's index less the first column's."""
    encoding = options.encoding
    if not (encoding.has("lag_bias") or encoding.has("score")):
        return softmax.capped(options, options.scale * products)

    def one_head(products: Array, head: Array, sides: tuple, positions: tuple, shift: Array) -> Array:
        tile = hooks.as_tile(*map(Tokens, positions, sides))
        scaled = softmax.capped(options, options.scale * products)
        if not (encoding.has("lag_bias") and options.consecutive):
            return hooks.score(options, params, scaled, *tile, head)
        context = options.context(head)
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
    dense: Dense,
    window: Window,
) -> Float[Array, "lanes R*T S"]:
    """Adds any dense bias, and replaces the logits of the pairs that do not attend."""
    group_size = lanes.heads.shape[1]
    corner = window.first_row - window.first_col
    row_indices = jnp.tile(jnp.arange(window.height, dtype=jnp.int32), (1, group_size))
    row = (lanes.shift + corner)[:, None] + row_indices
    distance = row[:, :, None] - jnp.arange(window.width, dtype=jnp.int32)[None, None]
    reach, row_segments = jax.tree.map(
        lambda x: jnp.tile(x, (1, group_size))[:, :, None], (rows.reach, rows.segments)
    )
    col_segments = None if cols.segments is None else cols.segments[:, None]
    visible = masks.visible(options, distance, reach, row_segments, col_segments)
    if dense.mask is not None:
        visible &= window.read(dense.mask)
    if dense.bias is not None:
        logits += window.read(dense.bias)
    return jnp.where(visible, logits, MASKED)


def window(lanes: Lanes, rows: Rows, cols: Columns, first_row: Array, first_col: Array) -> Window:
    """Where the tile of these rows and columns lies."""
    return Window(lanes.dense_index, first_row, first_col, rows.positions.shape[1], cols.positions.shape[1])


def kept(options: Options, rows: Rows, cols: Columns) -> Bool[Array, "lanes R*T S"] | None:
    """The pairs that dropout leaves, or None if there is no dropout."""
    if rows.dropout_seeds is None or cols.dropout_seeds is None:
        return None
    return softmax.kept(options, lax.collapse(rows.dropout_seeds, 1)[:, :, None], cols.dropout_seeds[:, None])


def _toeplitz(diagonals: Float[Array, "T+S-1"], height: int) -> Float[Array, "T S"]:
    """The matrix whose element (i, j) is `diagonals[height - 1 - i + j]`, copied a row at a time."""
    width = len(diagonals) - height + 1
    return jax.vmap(lambda start: lax.dynamic_slice(diagonals, [start], [width]))(jnp.arange(height)[::-1])
