"""`lag_bias` for consecutive positions: XLA evaluates it once a lag, and the kernels spread it over tiles.

A tile is then constant along its diagonals. So each band of 128 keys is a slice of one strip, whose
row r is the tile's window of lags moved r places to the right.
"""

import jax
import jax.numpy as jnp
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Int

from pe_jax.kernels.call import Operands, Options
from pe_jax.kernels.tpu.tables import LANES, SUBLANES, Table


def tabulate(options: Options, operands: Operands, window: int) -> tuple[Table, Int[Array, "B"]]:
    """Each head's bias at consecutive lags, and the first of those lags.

    `window` is the sum of a tile's sides. Every tile's window starts at a multiple of 128 in the table.
    Past the encoding's horizon the table stops, and far tiles share the window at its end.
    """
    (batch, length, heads, _), kv_length = operands.q.shape, operands.k.shape[1]
    shift = operands.shift if options.shift is None else jnp.full(1, options.shift, jnp.int32)
    first, count = shift - kv_length, length + kv_length
    if (horizon := options.encoding.lag_horizon) is not None:
        reach = -(-horizon // LANES) * LANES + window + LANES
        if 2 * reach < count:
            first, count = shift % LANES - reach, 2 * reach

    def one_head(first: Array, head: Array) -> Array:
        lag = first + jnp.arange(count, dtype=jnp.int32)
        return options.encoding.lag_bias(operands.params, lag, options.context(head)).astype(jnp.float32)

    numbers = operands.first_head + jnp.arange(heads, dtype=jnp.int32)
    bias = jax.vmap(jax.vmap(one_head, (None, 0)), (0, None))(first, numbers)
    learned = bool(jax.tree.leaves(operands.params))
    return Table(bias[:, :, None], None, learned), jnp.broadcast_to(first, batch)


def spread(window: Float[Array, "1 keys+queries"], keys: int, skews: bool) -> Float[Array, "keys queries"]:
    """The tile whose element [j, i] is window[keys + i - j]. `skews`: whether to roll all rows at once."""
    strip, width = window, window.shape[1]
    if skews:
        strip = pltpu.roll(jnp.broadcast_to(window, (LANES, width)), 0, 1, stride=1, stride_axis=0)
    else:
        while len(strip) < SUBLANES:
            strip = jnp.concatenate([strip, pltpu.roll(strip, len(strip), 1)])
        strip = jnp.concatenate([pltpu.roll(strip, row, 1) for row in range(0, LANES, SUBLANES)])
    return jnp.concatenate([strip[:, keys - j : width - j] for j in range(0, keys, LANES)])


def collect(tile: Float[Array, "keys queries"]) -> Float[Array, "1 keys+queries"]:
    """The sums of a tile's diagonals: the transpose of `spread`."""
    keys, queries = tile.shape

    def square(start: int) -> Array:
        corners = ((j, start - keys + j) for j in range(0, keys, LANES))
        parts = [tile[j : j + LANES, i : i + LANES] for j, i in corners if 0 <= i < queries]
        return sum(parts[1:], parts[0]) if parts else jnp.zeros((LANES, LANES), tile.dtype)

    strip = jnp.concatenate([square(start) for start in range(0, keys + queries, LANES)], axis=1)
    while (half := len(strip) // 2) > 0:
        strip = strip[:half] + pltpu.roll(strip[half:], keys + queries - half, 1)
    return strip


def collect_level(tile: Float[Array, "keys queries"]) -> Float[Array, "1 queries"]:
    """The sums down a tile, in bands. As one long chain they would starve the rest of its schedule."""
    bands = [
        band.reshape(-1, SUBLANES, tile.shape[1]).sum(axis=0) for band in jnp.split(tile, len(tile) // 64)
    ]
    return jnp.concatenate(bands).sum(axis=0, keepdims=True)
