"""Ring attention: each device keeps its queries, while the keys and values travel round the devices.

Any kernel that returns a differentiable log-sum-exp will do, so every encoding works but those that walk.

Under a causal mask, later queries have more to do. So the sequence is cut into 2n chunks for n devices, and
device d works on chunks d and 2n - 1 - d: an early one and a late one. Callers see none of that. Their
arrays arrive and leave in order, with chunks 2d and 2d + 1 on device d.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from pe_jax.encodings.base import Params
from pe_jax.kernels import hooks, masks, residuals
from pe_jax.kernels.call import MASKED, Operands, Options, Result, Sequence

Axis = tuple[str, ...]  # of the mesh
Kernel = Callable[[Options, Operands], Result]


class _Chunk(NamedTuple):
    """Queries, or keys and values, with all that goes with them."""

    floats: tuple[tuple[Array, ...], Any]  # the vectors and the side values: what has a gradient
    integers: Sequence  # without its side values
    start: Array  # the index of the first token, in the whole sequence


class _Ring(NamedTuple):
    kernel: Kernel
    options: Options
    axis: Axis


def attend(kernel: Kernel, axis: Axis, options: Options, operands: Operands) -> Result:
    """Attention over a sequence that is split along `axis` of a `jax.shard_map`, in pieces of even length."""
    q, k, v, params, rows, cols, shift, first_head, *_ = operands
    start = (2 * lax.axis_index(axis) + jnp.arange(2, dtype=jnp.int32)) * (q.shape[1] // 2)

    def deal(vectors: tuple[Array, ...], sequence: Sequence) -> _Chunk:
        whole = (vectors, sequence.side), sequence._replace(side={})
        floats, integers = jax.tree.map(lambda x: jnp.stack(jnp.split(x, 2, axis=1)), whole)
        return _zigzag(_Chunk(floats, integers, start), axis)

    ring = _Ring(kernel, dataclasses.replace(options, shift=None, return_lse=True), axis)
    result = _circle(ring, params, deal((q,), rows), deal((k, v), cols), (shift, first_head))
    return jax.tree.map(lambda x: jnp.concatenate([x[0], x[1]], axis=1), _zigzag(result, axis, undo=True))


def _zigzag(chunks: PyTree, axis: Axis, *, undo: bool = False) -> PyTree:
    """Sends each device's two chunks to the devices that work on them. Each gets one even and one odd."""
    count = lax.axis_size(axis)

    def send(x: Array, parity: int) -> Array:
        routes = [(d, min(2 * d + parity, 2 * count - 1 - 2 * d - parity)) for d in range(count)]
        return lax.ppermute(x[parity], axis, [route[::-1] for route in routes] if undo else routes)

    return jax.tree.map(lambda x: jnp.stack([send(x, 0), send(x, 1)]), chunks)


def _pass_on(tree: PyTree, axis: Axis) -> PyTree:
    count = lax.axis_size(axis)
    return lax.ppermute(tree, axis, [(d, (d + 1) % count) for d in range(count)])


def _operands(params: Params, rows: _Chunk, cols: _Chunk, fixed: tuple) -> Operands:
    """The call of one chunk of queries on one chunk of keys."""
    ((q,), side), ((k, v), kv_side), (shift, first_head) = rows.floats, cols.floats, fixed
    sequences = rows.integers._replace(side=side), cols.integers._replace(side=kv_side)
    return Operands(q, k, v, params, *sequences, shift + rows.start - cols.start, first_head)


def _pair(ring: _Ring, params: Params, rows: _Chunk, cols: _Chunk, fixed: tuple) -> tuple[Array, Array]:
    """Attention of one chunk of queries over one chunk of keys, in float32."""
    out, lse = ring.kernel(ring.options, _operands(params, rows, cols, fixed))
    assert lse is not None
    return out.astype(lse.dtype), lse


def _each_pair(
    ring: _Ring, rows: _Chunk, cols: _Chunk, fixed: tuple, step: Callable, carry: PyTree
) -> PyTree:
    """Folds `step(i, j, carry)` over the pairs of this device's chunks that the mask does not rule out."""
    size = rows.integers.positions.shape[2]

    def visit(pair: Array, carry: PyTree) -> PyTree:
        i, j = pair // 2, pair % 2
        some, _ = masks.blocks(ring.options, _operands({}, _at(rows, i), _at(cols, j), fixed), size, size)
        return lax.cond(some.any(), functools.partial(step, i, j), lambda carry: carry, carry)

    return lax.fori_loop(0, 4, visit, carry)


def _at(tree: PyTree, index: Array) -> PyTree:
    return jax.tree.map(lambda x: x[index], tree)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _circle(ring: _Ring, params: Params, rows: _Chunk, cols: _Chunk, fixed: tuple) -> tuple[Array, Array]:
    def turn(_: Array, carry: tuple) -> tuple:
        cols, result = carry

        def merge(i: Array, j: Array, result: tuple[Array, Array]) -> tuple[Array, Array]:
            out, lse = _at(result, i)
            new_out, new_lse = _pair(ring, params, _at(rows, i), _at(cols, j), fixed)
            total = jnp.logaddexp(lse, new_lse)
            out = jnp.exp(lse - total)[..., None] * out + jnp.exp(new_lse - total)[..., None] * new_out
            return result[0].at[i].set(out), result[1].at[i].set(total)

        return _pass_on(cols, ring.axis), _each_pair(ring, rows, cols, fixed, merge, result)

    (q,), (_, v) = rows.floats[0], cols.floats[0]
    out = jnp.zeros((*q.shape[:-1], v.shape[-1]), hooks.wide_dtype(q))
    lse = jnp.full(q.shape[:-1], MASKED, out.dtype)
    _, (out, lse) = lax.fori_loop(0, lax.axis_size(ring.axis), turn, (cols, (out, lse)))
    return out.astype(q.dtype), lse


def _forward(ring: _Ring, *inputs: Any) -> tuple:
    result = residuals.named(*_circle(ring, *inputs))
    return result, (inputs, result)


def _backward(ring: _Ring, saved: tuple, cotangents: tuple[Array, Array]) -> tuple:
    """Goes round again, with the keys' gradients travelling beside them.

    Differentiating the forward loop would keep every turn's keys and values, which is all of them.
    """
    (params, rows, cols, fixed), result = saved
    by_row = jax.tree.map(hooks.widened, (result, cotangents))

    def turn(_: Array, carry: tuple) -> tuple:
        cols, sums = carry

        def accumulate(i: Array, j: Array, sums: tuple) -> tuple:
            row, col, ((out, lse), (d_out, d_lse)) = _at(rows, i), _at(cols, j), _at(by_row, i)

            def pair(params: Params, row_floats: PyTree, col_floats: PyTree) -> tuple[Array, Array]:
                return _pair(
                    ring, params, row._replace(floats=row_floats), col._replace(floats=col_floats), fixed
                )

            (part, part_lse), pull_back = jax.vjp(pair, params, row.floats, col.floats)
            share = jnp.exp(part_lse - jnp.maximum(lse, MASKED / 2))
            d_share = ((part - out) * d_out).sum(axis=-1) + d_lse
            d_params, d_row, d_col = pull_back((share[..., None] * d_out, share * d_share))
            return (
                jax.tree.map(jnp.add, sums[0], d_params),
                jax.tree.map(lambda total, d: total.at[i].add(d.astype(total.dtype)), sums[1], d_row),
                jax.tree.map(lambda total, d: total.at[j].add(d.astype(total.dtype)), sums[2], d_col),
            )

        d_params, d_rows, d_cols = _each_pair(ring, rows, cols, fixed, accumulate, sums)
        return _pass_on(cols, ring.axis), (d_params, d_rows, _pass_on(d_cols, ring.axis))

    inputs = params, rows.floats, cols.floats
    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, hooks.wide_dtype(x)), inputs)
    _, sums = lax.fori_loop(0, lax.axis_size(ring.axis), turn, (cols, zeros))
    d_params, d_rows, d_cols = jax.tree.map(lambda total, x: total.astype(x.dtype), sums, inputs)
    return d_params, *(_Chunk._make((floats, None, None)) for floats in (d_rows, d_cols)), None


_circle.defvjp(_forward, _backward)
