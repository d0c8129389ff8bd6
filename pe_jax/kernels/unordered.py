"""Serves `kv_indices`: keys that do not lie in the order in which they stand, as in a cache that wraps round.

Once such keys are sorted, each query sees a range of them, which is a mask that the kernels have.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from pe_jax.kernels import masks
from pe_jax.kernels.call import Operands, Options, Reach, Result
from pe_jax.kernels.tokens import FARTHEST, ranks_among


def attend(kernel: Callable[[Options, Operands], Result], options: Options, operands: Operands) -> Result:
    """Runs `kernel` on a call that gives the same result, and whose masks go by array index."""
    indices = operands.cols.indices
    if indices is None:
        return kernel(options, operands)
    places = operands.shift[:, None] + jnp.arange(operands.q.shape[1], dtype=jnp.int32)[None]
    least, greatest = masks.reach(options, operands.rows.reach)
    start = jnp.zeros_like(places) if greatest is None else jnp.maximum(places - greatest, 0)
    stop = jnp.full_like(places, FARTHEST) if least is None else places - least + 1

    options = dataclasses.replace(options, window=None, shift=None)
    operands = operands._replace(cols=operands.cols._replace(indices=None))
    after_all_keys = jnp.full_like(operands.shift, operands.k.shape[1])
    walks = options.encoding.has("visit")
    if operands.q.shape[1] == 1 and not walks:  # a step of decoding reads the cache where it lies
        is_seen = (start <= indices) & (indices < stop)
        return kernel(options, _only_keys(operands._replace(shift=after_all_keys), is_seen))

    order = jnp.argsort(indices, axis=1)
    ascending = jnp.take_along_axis(indices, order, axis=1)
    start, stop, own = (ranks_among(ascending, x) for x in (start, stop, places[:, :1]))
    shift = own[:, 0] if walks else after_all_keys  # a walk starts from each query's own key
    rows = operands.rows._replace(reach=masks.of_ranges(options, shift, start, stop))
    return kernel(options, _sorted(operands, order)._replace(rows=rows, shift=shift))


def _only_keys(operands: Operands, is_seen: Array) -> Operands:
    """The call of one query, in which the other keys count as padding."""
    rows, cols = operands.rows, operands.cols
    segments = jnp.ones_like(rows.positions) if rows.segments is None else rows.segments
    kv_segments = jnp.where(is_seen, jnp.int32(1) if cols.segments is None else cols.segments, 0)
    return operands._replace(
        rows=rows._replace(segments=segments, reach=Reach()), cols=cols._replace(segments=kv_segments)
    )


def _sorted(operands: Operands, order: Int[Array, "B S"]) -> Operands:
    def by_key(x: Array) -> Array:
        return jax.vmap(lambda x, order: x[order])(x, order)

    def by_pair(x: Array) -> Array:
        return x if x.shape[3] == 1 else jnp.take_along_axis(x, order[:, None, None], axis=3)

    k, v, cols = jax.tree.map(by_key, (operands.k, operands.v, operands.cols))
    return operands._replace(k=k, v=v, cols=cols, dense=jax.tree.map(by_pair, operands.dense))
