"""Which pairs attend, for single tokens and for whole blocks."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from pe_jax.kernels.call import Operands, Options


def band(options: Options) -> tuple[int | None, int | None]:
    """The least and the greatest distance from a column to a row that attends to it. None: no limit."""
    greatest = None if options.window is None else options.window - 1
    if options.is_causal:
        return 0, greatest
    return None if greatest is None else -greatest, greatest


def visible(
    options: Options,
    distance: Int[Array, "T S"],
    row_segments: Int[Array, "T 1"] | None,
    col_segments: Int[Array, "1 S"] | None,
) -> Bool[Array, "T S"]:
    """The mask of a tile. `distance` is shift + row index - column index."""
    least, greatest = band(options)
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
    first_row = np.arange(0, operands.q.shape[1], block_q, dtype=np.int32)[None, :, None]
    first_col = np.arange(0, operands.k.shape[1], block_k, dtype=np.int32)[None, None, :]
    corner = operands.shift[:, None, None] + first_row - first_col
    nearest, farthest = corner - (block_k - 1), corner + (block_q - 1)

    some = every = jnp.ones(corner.shape, bool)
    least, greatest = band(options)
    if least is not None:
        some, every = some & (farthest >= least), every & (nearest >= least)
    if greatest is not None:
        some, every = some & (nearest <= greatest), every & (farthest <= greatest)

    if operands.rows.segments is not None and operands.cols.segments is not None:
        row_low, row_high, row_one = (x[:, :, None] for x in _ranges(operands.rows.segments, block_q))
        col_low, col_high, col_one = (x[:, None, :] for x in _ranges(operands.cols.segments, block_k))
        some &= (row_low <= col_high) & (col_low <= row_high)
        every &= row_one & col_one & (row_low == col_low)
    return some, every


def spans(some: Bool[Array, "*N count"]) -> tuple[Int[Array, "*N"], Int[Array, "*N"]]:
    """The start and stop of the shortest range that holds every true element; (0, 0) if there is none."""
    start = jnp.argmax(some, axis=-1)
    stop = jnp.where(some.any(axis=-1), some.shape[-1] - jnp.argmax(some[..., ::-1], axis=-1), 0)
    return start.astype(jnp.int32), stop.astype(jnp.int32)


def _ranges(segments: Int[Array, "B T"], block: int) -> tuple[Array, Array, Array]:
    """Each block's least and greatest document, and whether one document fills it."""
    segments = segments.reshape(len(segments), -1, block)
    real, limits = segments != 0, np.iinfo(np.int32)
    low = segments.min(axis=-1, where=real, initial=limits.max)
    high = segments.max(axis=-1, where=real, initial=limits.min)
    return low, high, real.all(axis=-1) & (low == high)
