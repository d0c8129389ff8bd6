"""The loops over tiles, forward and backward. Neither keeps more than one tile of logits."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from pe_jax.encodings.base import Params
from pe_jax.kernels import hooks, residuals, softmax
from pe_jax.kernels.call import Dense, Options
from pe_jax.kernels.xla import tiles
from pe_jax.kernels.xla.products import of_keys, of_values, product
from pe_jax.kernels.xla.tiles import Columns, Lanes, Rows
from pe_jax.kernels.xla.tiling import Plan

Carry = TypeVar("Carry")


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def attend(
    options: Options, plan: Plan, params: Params, dense: Dense, lanes: Lanes, rows: Rows, cols: Columns
) -> tuple[Array, Array]:
    """The output and the log-sum-exp. Arrays lead with an axis of groups; those of rows, then one of blocks."""

    def one_block(lanes: Lanes, cols: Columns, rows: Rows, first_row: Array) -> tuple[Array, Array]:
        def step(tile: Columns, first_col: Array, online: softmax.Online) -> softmax.Online:
            def weigh_values(weights: Array) -> Array:
                weights = softmax.dropped(options, weights, tiles.kept(options, rows, tile))
                return of_values(plan, weights, tile.v)

            products = of_keys(plan, rows.q, tile.k)
            logits = tiles.logits(options, products, params, lanes, rows, tile, first_row - first_col)
            window = tiles.window(lanes, rows, tile, first_row, first_col)
            return online.update(tiles.mask(options, logits, lanes, rows, tile, dense, window), weigh_values)

        zeros = jnp.zeros_like(rows.q, hooks.wide_dtype(rows.q), shape=(*rows.q.shape[:-1], cols.v.shape[-1]))
        out, lse = _sweep(plan, rows, cols, step, softmax.Online.start(zeros)).finish()
        return out.astype(rows.q.dtype), lse

    def one_group(group: tuple[Lanes, Rows, Columns]) -> tuple[Array, Array]:
        lanes, rows, cols = group
        return lax.map(lambda block: one_block(lanes, cols, *block), (rows, _first_rows(plan, rows)))

    return lax.map(one_group, (lanes, rows, cols))


def _forward(options: Options, plan: Plan, *inputs: Any) -> tuple:
    with options.products():
        result = residuals.named(*attend(options, plan, *inputs))
    return result, (inputs, result)


def _backward(options: Options, plan: Plan, saved: tuple, cotangents: tuple[Array, Array]) -> tuple:
    (params, dense, lanes, rows, cols), (out, lse) = saved
    d_out, d_lse = cotangents
    lse, delta = softmax.backward_terms(out, lse, d_out, d_lse)

    def one_block(lanes: Lanes, cols: Columns, sums: tuple, block: tuple) -> Any:
        rows, first_row, lse, delta, d_out = block
        # Keys' and values' gradients are accumulated transposed, so that only these small arrays are.
        q_t, d_out_t = lax.optimization_barrier((rows.q.mT, d_out.mT))

        def step(tile: Columns, first_col: Array, carry: tuple) -> tuple:
            ((d_params, d_bias), (d_k, d_v, d_col_side)), d_rows = carry
            window = tiles.window(lanes, rows, tile, first_row, first_col)
            kept = tiles.kept(options, rows, tile)

            def score(products: Array, params: Params, row_side: Any, col_side: Any) -> Array:
                sides = rows._replace(side=row_side), tile._replace(side=col_side)
                return tiles.logits(options, products, params, lanes, *sides, first_row - first_col)

            products = product("ntd,nsd->nts", rows.q, tile.k)
            logits, pull_back = jax.vjp(score, products, params, rows.side, tile.side)
            weights = jnp.exp(tiles.mask(options, logits, lanes, rows, tile, dense, window) - lse[..., None])
            d_weights = softmax.dropped(options, product("ntd,nsd->nts", d_out, tile.v), kept)
            d_logits = weights * (d_weights - delta[..., None])
            d_products, d_tile_params, d_row_side, d_tile_side = pull_back(d_logits)
            d_products = d_products.astype(tile.k.dtype)
            weights = softmax.dropped(options, weights, kept).astype(tile.k.dtype)

            d_cols = (
                _add_at(d_k, product("ndt,nts->nds", q_t, d_products), first_col, 2),
                _add_at(d_v, product("ndt,nts->nds", d_out_t, weights), first_col, 2),
                jax.tree.map(lambda total, part: _add_at(total, part, first_col, 1), d_col_side, d_tile_side),
            )
            d_rows = _add(d_rows, (product("nts,nsd->ntd", d_products, tile.k), d_row_side))
            d_shared = _add(d_params, d_tile_params), None if d_bias is None else window.add(d_bias, d_logits)
            return (d_shared, d_cols), d_rows

        return _sweep(plan, rows, cols, step, (sums, _zeros((rows.q, rows.side))))

    def one_group(d_shared: tuple, group: tuple) -> Any:
        lanes, rows, cols, *by_row = group
        sums = d_shared, _zeros((cols.k.mT, cols.v.mT, cols.side))
        blocks = rows, _first_rows(plan, rows), *by_row
        (d_shared, d_cols), d_rows = lax.scan(functools.partial(one_block, lanes, cols), sums, blocks)
        return d_shared, (d_rows, d_cols)

    groups = lanes, rows, cols, lse, delta, d_out
    with options.products():
        (d_params, d_bias), by_token = lax.scan(one_group, _zeros((params, dense.bias)), groups)
    (d_q, d_row_side), (d_k, d_v, d_col_side) = by_token
    d_q, d_k, d_v = (x.astype(rows.q.dtype) for x in (d_q, d_k.mT, d_v.mT))
    no_rows, no_cols = jax.tree.map(lambda _: None, (rows, cols))  # the integers have no gradient
    return (
        d_params,
        Dense(None, d_bias),
        None,
        no_rows._replace(q=d_q, side=d_row_side),
        no_cols._replace(k=d_k, v=d_v, side=d_col_side),
    )


attend.defvjp(_forward, _backward)


def _sweep(
    plan: Plan, rows: Rows, cols: Columns, step: Callable[[Columns, Array, Carry], Carry], carry: Carry
) -> Carry:
    """Folds `step` over the columns that the rows may see: in the widest tiles, then the rest in narrower.

    A fixed set of widths keeps the program's size independent of the length.
    """

    def one_tile(start: Array, stride: int, index: Array, carry: Carry) -> Carry:
        first = (start + index * stride) * plan.block_k
        width = stride * plan.block_k
        return step(jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, first, width, 1), cols), first, carry)

    if cols.k.shape[1] == plan.block_k:
        return step(cols, jnp.int32(0), carry)
    start = rows.start
    for stride in plan.strides:
        count = (rows.stop - start) // stride
        carry = lax.fori_loop(0, count, functools.partial(one_tile, start, stride), carry)
        start += count * stride
    return carry


def _first_rows(plan: Plan, rows: Rows) -> Array:
    return plan.block_q * jnp.arange(rows.q.shape[0], dtype=jnp.int32)


def _zeros(tree: Any) -> Any:
    return jax.tree.map(lambda x: jnp.zeros_like(x, hooks.wide_dtype(x)), tree)


def _add(left: Any, right: Any) -> Any:
    return jax.tree.map(jnp.add, left, right)


def _add_at(total: Array, part: Array, first: Array, axis: int) -> Array:
    current = lax.dynamic_slice_in_dim(total, first, part.shape[axis], axis)
    return lax.dynamic_update_slice_in_dim(total, current + part, first, axis)
