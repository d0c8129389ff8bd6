"""Flash attention in plain XLA: the tuned path on a CPU, and the fallback everywhere."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from pe_jax.kernels import chips, hooks, masks, walk
from pe_jax.kernels.call import Operands, Options, Result
from pe_jax.kernels.xla import flash, tiling
from pe_jax.kernels.xla.tiles import Columns, Lanes, Rows


def refusal(options: Options, operands: Operands) -> str | None:
    """Why this implementation cannot serve the call: it always can."""
    return None


def attend(options: Options, operands: Operands) -> Result:
    """Maps the queries and keys, lays the call out in groups of lanes, and runs the loops over tiles.

    A lane is one KV head of one sequence, with the R query heads that it serves.
    """
    if options.encoding.has("visit"):
        return walk.attend(options, operands)
    batch, length, heads, _ = operands.q.shape
    kv_heads = operands.k.shape[2]
    dtype = operands.q.dtype
    platform = chips.current().platform
    if not chips.multiplies_quickly(dtype):
        operands = hooks.in_float32(operands)
    operands = hooks.map_queries_and_keys(options, operands)
    plan = tiling.plan(platform, options, operands)
    padded = hooks.pad(operands, plan.block_q, plan.block_k)
    q, k, v, params, rows, cols, shift, _, dense, _ = padded

    def grouped(x: Array) -> Array:  # [B, H_kv, ...] -> [groups, lanes, ...]
        return x.reshape(-1, plan.lanes, *x.shape[2:])

    def by_sequence(x: Array) -> Array:  # [B, ...] -> [groups, lanes, ...]
        return grouped(jnp.broadcast_to(x[:, None], (batch, kv_heads, *x.shape[1:])))

    def by_head(x: Array) -> Array:  # [B, T, heads, ...] -> [groups, lanes, R, T, ...]
        x = jnp.moveaxis(hooks.repeat_heads(x, heads), 1, 2)
        return grouped(x.reshape(batch, kv_heads, -1, *x.shape[2:]))

    def in_blocks(x: Array, axis: int) -> Array:  # [groups, ..., T] -> [groups, blocks, ..., block_q]
        return jnp.moveaxis(x.reshape(*x.shape[:axis], -1, plan.block_q, *x.shape[axis + 1 :]), axis, 1)

    some, _ = masks.blocks(options, padded, plan.block_q, plan.block_k)
    head_numbers = jnp.broadcast_to(hooks.head_numbers("query", options, operands), (batch, heads))
    example_and_head = [lax.broadcasted_iota(jnp.int32, (batch, heads), axis) for axis in (0, 1)]
    dense_index = jnp.stack(example_and_head, axis=2).reshape(batch, kv_heads, -1, 2)
    lanes = Lanes(
        grouped(head_numbers.reshape(batch, kv_heads, -1)), by_sequence(shift), grouped(dense_index)
    )
    start, stop = masks.spans(by_sequence(some).any(axis=1))
    row_blocks = Rows(
        q=lax.collapse(in_blocks(by_head(q), 3), 3, 5),
        side=jax.tree.map(lambda x: in_blocks(by_head(x), 3), rows.side),
        positions=in_blocks(by_sequence(rows.positions), 2),
        segments=None if rows.segments is None else in_blocks(by_sequence(rows.segments), 2),
        reach=jax.tree.map(lambda x: in_blocks(by_sequence(x), 2), rows.reach),
        dropout_seeds=None if rows.dropout_seeds is None else in_blocks(by_head(rows.dropout_seeds), 3),
        start=start,
        stop=stop,
    )
    columns = Columns(
        k=grouped(k.swapaxes(1, 2)),
        v=grouped(v.swapaxes(1, 2)),
        side=jax.tree.map(lambda x: by_head(x).swapaxes(2, 3), cols.side),
        positions=by_sequence(cols.positions),
        segments=None if cols.segments is None else by_sequence(cols.segments),
        dropout_seeds=None if cols.dropout_seeds is None else by_sequence(cols.dropout_seeds[:, :, 0]),
    )
    out, lse = flash.attend(options, plan, params, dense, lanes, row_blocks, columns)

    def restore(x: Array) -> Array:  # [groups, blocks, lanes, R * block_q, ...] -> [B, T, H, ...]
        x = x.reshape(*x.shape[:3], -1, plan.block_q, *x.shape[4:])
        x = jnp.moveaxis(x, 1, 3).reshape(batch, heads, -1, *x.shape[5:])
        return lax.slice_in_dim(x.swapaxes(1, 2), 0, length, axis=1)

    return restore(out).astype(dtype), restore(lse)
