"""Which pairs attend, for single tokens and for whole blocks.

Every kernel knows one mask: a query sees the keys of its own segment that are within its `Reach`. Causality and a
window give all queries the same reach, and `key_start` and `key_stop` give each its own.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int

from pe_jax.kernels.call import Operands, Options, Reach

_INT32 = np.iinfo(np.int32)


def reach(options: Options, row_reach: Reach) -> Reach:
    """The rows' limits, in any layout, and where they have none, those of causality and the window."""
    least = greatest = None
    if options.window is not None:
        least, greatest = 1 - options.window, options.window - 1
    if options.is_causal:
        least = 0
    return Reach(
        least if row_reach.least is None else row_reach.least,
        greatest if row_reach.greatest is None else row_reach.greatest,
    )


def of_ranges(
    options: Options, shift: Int[Array, "B"], start: Int[Array, "B T"] | None, stop: Int[Array, "B T"] | None
) -> Reach:
    """The limits of rows that see the columns from `start` to before `stop`, within causality and the window."""

    def distance(column: Array) -> Array:
        return shift[:, None] + jnp.arange(column.shape[1], dtype=jnp.int32)[None] - column

    least, greatest = reach(options, Reach())
    return Reach(
        None if stop is None else jnp.clip(distance(stop - 1), min=least),
        None if start is None else jnp.clip(distance(start), max=greatest),
    )


def hides_nothing(options: Options, row_reach: Reach, segments: object) -> bool:
    """Whether it is known that every query sees every key."""
    return segments is None and all(limit is None for limit in reach(options, row_reach))


def visible(
    options: Options,
    distance: Int[Array, "T S"],
    row_reach: Reach,
    row_segments: Int[Array, "T 1"] | None,
    col_segments: Int[Array, "1 S"] | None,
) -> Bool[Array, "T S"]:
    """A tile's mask. `distance` is shift + row index - column index, and `row_reach` has the rows' layout."""
    least, greatest = reach(options, row_reach)
    mask = jnp.ones(distance.shape, bool) if least is None else distance >= least
    if greatest is not None:
        mask &= distance <= greatest
    if row_segments is not None and col_segments is not None:
        mask &= (row_segments == col_segments) & (col_segments != 0)
    return mask


def blocks(
    options: Options, operands: Operands, block_q: int, block_k: int
) -> tuple[Bool[Array, "B rows cols"], Bool[Array, "B rows cols"]]:
    """For each tile, whether it may hold a visible pair, and whether all of its pairs surely are visible.

    The lengths must be multiples of the block sizes: see `hooks.pad`.
    """
    batch, length, _, _ = operands.q.shape
    rows, cols = operands.rows, operands.cols
    first_col = block_k * jnp.arange(operands.k.shape[1] // block_k, dtype=jnp.int32)[None, None, :]
    last_col = first_col + (block_k - 1)
    places = operands.shift[:, None] + jnp.arange(length, dtype=jnp.int32)[None]

    def columns(limit: Array | int) -> tuple[Array, Array]:
        """The least and the greatest column that stands `limit` places before a row of each block."""
        if isinstance(limit, int):
            first = places[:, ::block_q, None] - limit
            return first, first + (block_q - 1)
        by_row = (places - limit).reshape(batch, -1, block_q)
        return by_row.min(axis=2, keepdims=True), by_row.max(axis=2, keepdims=True)

    some = every = jnp.ones((batch, length // block_q, first_col.size), bool)
    least, greatest = reach(options, rows.reach)
    if least is not None:
        low, high = columns(least)
        some, every = some & (first_col <= high), every & (last_col <= low)
    if greatest is not None:
        low, high = columns(greatest)
        some, every = some & (last_col >= low), every & (first_col >= high)

    if rows.segments is not None and cols.segments is not None:
        row_low, row_high, row_is_uniform = (x[:, :, None] for x in _documents(rows.segments, block_q))
        col_low, col_high, col_is_uniform = (x[:, None, :] for x in _documents(cols.segments, block_k))
        some &= (row_low <= col_high) & (col_low <= row_high)
        every &= row_is_uniform & col_is_uniform & (row_low == col_low)

    if (dense := operands.dense.mask) is not None:
        dense = lax.optimization_barrier(dense)  # XLA takes many seconds to reduce a constant
        height, width = 1 if dense.shape[2] == 1 else block_q, 1 if dense.shape[3] == 1 else block_k
        tiles = dense.reshape(*dense.shape[:2], -1, height, dense.shape[3] // width, width)
        some, every = some & tiles.any(axis=(1, 3, 5)), every & tiles.all(axis=(1, 3, 5))
    return some, every


def spans(some: Bool[Array, "*N count"]) -> tuple[Int[Array, "*N"], Int[Array, "*N"]]:
    """The start and stop of the shortest range that holds every true element; (0, 0) if there is none."""
    start = jnp.argmax(some, axis=-1)
    stop = jnp.where(some.any(axis=-1), some.shape[-1] - jnp.argmax(some[..., ::-1], axis=-1), 0)
    return start.astype(jnp.int32), stop.astype(jnp.int32)


def _documents(segments: Int[Array, "B T"], block: int) -> tuple[Array, Array, Array]:
    """Each block's least and greatest document, and whether one document fills it."""
    segments = segments.reshape(segments.shape[0], -1, block)
    real = segments != 0
    low = segments.min(axis=-1, where=real, initial=_INT32.max)
    high = segments.max(axis=-1, where=real, initial=_INT32.min)
    return low, high, real.all(axis=-1) & (low == high)
