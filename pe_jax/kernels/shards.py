"""One device's share of an attention call: which parts of the operands it gets, and what it does with them."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, PyTree

from pe_jax.kernels import ring
from pe_jax.kernels.call import Operands, Options, Result
from pe_jax.kernels.meshes import Axes, Split

Kernel = Callable[[Options, Operands], Result]

# The leading dimensions of an array, each by the name of its field in `Split`.
BY_QUERY, BY_KEY = P("batch", "queries", "heads"), P("batch", "keys", "heads")
BY_PAIR = P("batch", "heads", "queries", "keys")


def dimensions(operands: Operands) -> Operands:
    """For each operand, what its leading dimensions are."""

    def label(arrays: PyTree, names: P) -> Any:
        return jax.tree.map(lambda x: P(*names[: x.ndim]), arrays)

    q, rows, shift = label((operands.q, operands.rows, operands.shift), BY_QUERY)
    k, v, cols = label((operands.k, operands.v, operands.cols), BY_KEY)
    dense = label(operands.dense, BY_PAIR)
    return label(operands, P())._replace(q=q, k=k, v=v, rows=rows, cols=cols, shift=shift, dense=dense)


def specs(split: Split, arrays: PyTree, labels: PyTree) -> PyTree:
    """The spec of each array. One with too few heads for all the shards is split over fewer axes."""

    def spec(x: Array, names: P) -> P:
        sizes = zip(names, x.shape, strict=False)
        return P(*(split.dividing(getattr(split, name), size) or None for name, size in sizes))

    return jax.tree.map(spec, arrays, labels)


def fitted(split: Split, options: Options, operands: Operands) -> Split:
    """The split that `attend` can run. An axis that does not divide its dimension repeats the work.

    Axes that split both the queries and the keys form a ring. Otherwise the shorter side is given up.
    """
    batch, length, heads, _ = operands.q.shape
    kv_length = operands.k.shape[1]
    split = split._replace(batch=split.dividing(split.batch, batch), heads=split.dividing(split.heads, heads))
    walks = options.encoding.has("visit")  # and so needs all the keys, in order
    is_dense = bool(jax.tree.leaves(operands.dense))  # beside which the keys are small

    queries, keys = split.queries, split.keys
    if (
        queries
        and length == kv_length
        and length % (2 * split.shards(queries)) == 0
        and not (walks or is_dense)
    ):
        return split._replace(keys=queries)
    if walks or (queries and length >= kv_length):
        keys = ()
    keys = split.dividing(keys, kv_length)
    queries = split.dividing(tuple(axis for axis in queries if axis not in keys), length)
    return split._replace(queries=queries, keys=keys)


def attend(kernel: Kernel, split: Split, options: Options, whole: Operands, operands: Operands) -> Result:
    """This device's part of the result, given its part of the operands. Only the shapes of `whole` are read."""
    if split.heads:
        options = dataclasses.replace(options, group_size=whole.q.shape[2] // whole.k.shape[2])
        operands = _own_heads(split, whole, operands)

    if split.queries and split.queries == split.keys:
        out, lse = ring.attend(kernel, split.queries, options, operands)
    elif split.queries or split.keys:
        shift = operands.shift + _first(split.queries, operands.q) - _first(split.keys, operands.k)
        moved = dataclasses.replace(options, shift=None, return_lse=options.return_lse or bool(split.keys))
        out, lse = kernel(moved, operands._replace(shift=shift))
        if split.keys and lse is not None:
            out, lse = _merged(out, lse, split.keys)
    else:
        out, lse = kernel(options, operands)
    return out, lse if options.return_lse else None


def _first(axes: Axes, x: Array) -> Array | int:
    """The index of this device's first token in the whole sequence."""
    return lax.axis_index(axes) * x.shape[1] if axes else 0


def _own_heads(split: Split, whole: Operands, operands: Operands) -> Operands:
    """Numbers this device's query heads. Of an array that it shares with other devices, it keeps the heads it needs."""
    heads, local_heads = whole.q.shape[2], operands.q.shape[2]
    first_head = lax.axis_index(split.heads) * local_heads

    def keep(x: Array, whole: Array, names: P) -> Array:
        if (
            names not in (BY_QUERY, BY_KEY)
            or whole.shape[2] == 1
            or whole.shape[2] % split.shards(split.heads) == 0
        ):
            return x
        group_size = heads // whole.shape[2]
        queries = first_head + jnp.arange(0, local_heads, math.gcd(group_size, local_heads), jnp.int32)
        return x[:, :, queries // group_size % x.shape[2]]

    kept = jax.tree.map(keep, operands, whole, dimensions(operands))
    return kept._replace(first_head=operands.first_head + first_head)


def _merged(out: Array, lse: Array, axes: Axes) -> tuple[Array, Array]:
    """The result over all the keys, from each device's over its own."""
    peak = lax.pmax(lax.stop_gradient(lse), axes)
    weight = jnp.exp(lse - peak)
    weighted, total = lax.psum((weight[..., None] * out.astype(lse.dtype), weight), axes)
    return (weighted / total[..., None]).astype(out.dtype), peak + jnp.log(total)
