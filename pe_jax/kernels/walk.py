"""The loop that `Walking` encodings share: each block of queries visits the blocks of keys, from its own back.

The backward pass walks each block of queries again for its states alone, and then undoes the visits, farthest first.
It keeps only that block's states, so memory is linear.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from pe_jax.encodings.base import Params, Tokens
from pe_jax.encodings.walking import Tile, normalizes, walker
from pe_jax.kernels import hooks, masks, residuals, softmax, trees
from pe_jax.kernels.call import MASKED, Operands, Options, Result, Sequence

_BLOCK_Q, _BLOCK_K = 256, 128
_LEAST_BLOCK_Q = 32
_LEAST_BLOCK_K = 16  # few queries do not repay the summaries of large blocks

# In these loops a sequence's side values have heads before tokens, and its other fields have no heads.
_BY_HEAD = Sequence(None, None, 0, None, None)  # type: ignore[arg-type]


class _Shared(NamedTuple):
    """What every tile reads of the `Operands`."""

    params: Params
    shift: Int[Array, "B"]
    heads: Int[Array, "H"]


class _Rows(NamedTuple):
    """A block of queries. It visits the blocks of keys from `start` to `stop`, and those before `near` are far."""

    state: Any
    tokens: Sequence
    first: Int[Array, ""]
    start: Int[Array, ""]
    near: Int[Array, ""]
    stop: Int[Array, ""]


class _Columns(NamedTuple):
    summary: Any
    tokens: Sequence
    first: Int[Array, ""]


def attend(options: Options, operands: Operands) -> Result:
    """Runs an online softmax over what each visit gives."""
    length, dtype = operands.q.shape[1], operands.q.dtype
    block_q = _block_q(length, operands.k.shape[1])
    blocks = _blocks(options, operands, block_q, _block_k(block_q, operands.k.shape[1]))
    out, lse = (
        lax.slice_in_dim(lax.collapse(jnp.moveaxis(x, (0, 3), (1, 2)), 1, 3), 0, length, axis=1)
        for x in _softmax(options, *blocks)
    )
    return (out if normalizes(options.encoding) else out * jnp.exp(lse)[..., None]).astype(dtype), lse


def logits(options: Options, operands: Operands) -> tuple[Float[Array, "B H T S"], Bool[Array, "B H T S"]]:
    """As `reference.logits`: every query visits every block of keys."""
    length, kv_length = operands.q.shape[1], operands.k.shape[1]
    shared, row_blocks, cols, _ = _blocks(options, operands, length, _block_k(length, kv_length))
    rows = _at(row_blocks, 0)

    def step(state: Any, cols: _Columns) -> tuple[Any, Array]:
        return _visit(options, False, shared, rows._replace(state=state), cols)

    # A whole pass is unrolled, since XLA's count of FLOPs takes a loop's body only once.
    _, tiles = lax.scan(step, rows.state, cols, reverse=True, unroll=length == kv_length)
    scores = lax.collapse(jnp.moveaxis(tiles, 0, 3), 3)[..., :kv_length]
    return scores, scores > MASKED


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _softmax(options: Options, shared: _Shared, rows: _Rows, cols: _Columns, v: Array) -> tuple[Array, Array]:
    """The output and the log-sum-exp, by blocks."""

    def of_block(rows: _Rows) -> tuple[Array, Array]:
        def step(is_far: bool, index: Array, carry: tuple) -> tuple:
            state, online = carry
            state, logits = _visit(options, is_far, shared, rows._replace(state=state), _at(cols, index))
            return state, online.update(logits, lambda weights: weights @ _at(v, index))

        zeros = jnp.zeros_like(v, shape=(*v.shape[1:3], rows.tokens.positions.shape[1], v.shape[-1]))
        _, online = _walk(rows, step, (rows.state, softmax.Online.start(zeros)))
        return online.finish()

    return lax.map(of_block, rows)


def _forward(options: Options, *inputs: Any) -> tuple:
    with options.products():
        result = residuals.named(*_softmax(options, *inputs))
    return result, (inputs, result)


def _backward(options: Options, saved: tuple, cotangents: tuple[Array, Array]) -> tuple:
    ((shared, row_blocks, cols, v), (out, lse)), (d_out, d_lse) = saved, cotangents

    def of_block(carry: tuple, block: tuple) -> tuple[tuple, _Rows]:
        (states, sums), (rows, lse, delta, d_out) = carry, block

        def keep(is_far: bool, index: Array, carry: tuple) -> tuple:
            state, states = carry
            after, _ = _visit(options, is_far, shared, rows._replace(state=state), _at(cols, index))
            return after, jax.tree.map(lambda kept, x: kept.at[index].set(x), states, state)

        def undo(is_far: bool, index: Array, carry: tuple) -> tuple:
            d_rows, (d_shared, d_cols) = carry
            inputs = shared, rows._replace(state=_at(states, index)), _at(cols, index)

            def visit(floats: tuple) -> tuple:
                return trees.floats(_visit(options, is_far, *trees.with_floats(inputs, floats)))

            (_, logits), pull_back = jax.vjp(visit, trees.floats(inputs))
            weights = jnp.exp(logits - lse[..., None])
            d_logits = weights * (d_out @ _at(v, index).mT - delta[..., None])
            ((d_params, d_visitor, d_tile),) = pull_back((d_rows.state, d_logits))
            d_cols = jax.tree.map(lambda x, new: x.at[index].add(new), d_cols, (d_tile, weights.mT @ d_out))
            d_rows = d_visitor._replace(tokens=_add(d_rows.tokens, d_visitor.tokens))
            return d_rows, (_add(d_shared, d_params), d_cols)

        _, states = _walk(rows, keep, (rows.state, states))
        carry = lax.fori_loop(rows.start, rows.near, functools.partial(undo, True), (_zeros(rows), sums))
        d_rows, sums = lax.fori_loop(rows.near, rows.stop, functools.partial(undo, False), carry)
        return (states, sums), d_rows

    states = jax.tree.map(lambda x: jnp.zeros_like(x, shape=(v.shape[0], *x.shape[1:])), row_blocks.state)
    lse, delta = softmax.backward_terms(out, lse, d_out, d_lse)
    blocks = row_blocks, lse, delta, d_out
    with options.products():
        (_, (d_shared, d_cols)), d_rows = lax.scan(of_block, (states, _zeros((shared, (cols, v)))), blocks)
    return d_shared, d_rows, *d_cols


_softmax.defvjp(_forward, _backward)


def _walk(rows: _Rows, step: Callable[[bool, Array, Any], Any], carry: Any) -> Any:
    """Folds `step` over the blocks that the rows visit, nearest first."""
    carry = lax.fori_loop(-rows.stop, -rows.near, lambda n, x: step(False, -n - 1, x), carry)
    return lax.fori_loop(-rows.near, -rows.start, lambda n, x: step(True, -n - 1, x), carry)


def _block_q(queries: int, keys: int) -> int:
    """A short sequence is cut in about four, since a tile on the diagonal costs far more than one below it."""
    if not (isinstance(queries, int) and isinstance(keys, int)):  # as under `jax.export`
        return _BLOCK_K
    return min(_BLOCK_Q, max(2 ** keys.bit_length() // 8, _LEAST_BLOCK_Q), queries)


def _block_k(queries: int, keys: int) -> int:
    if not (isinstance(queries, int) and isinstance(keys, int)):
        return _BLOCK_K
    return min(_BLOCK_K, max(queries, _LEAST_BLOCK_K), keys)


def _blocks(options: Options, operands: Operands, block_q: int, block_k: int) -> tuple:
    """The arguments of `_softmax`. Arrays of heads are [blocks, B, H, size, ...]."""
    heads = operands.q.shape[2]
    operands = hooks.pad(hooks.map_queries_and_keys(options, hooks.in_float32(operands)), block_q, block_k)

    def cut(tree: PyTree, size: int) -> PyTree:
        return jax.tree.map(lambda x: x.reshape(x.shape[0], -1, size, *x.shape[2:]).swapaxes(0, 1), tree)

    def by_head(tree: PyTree, size: int) -> PyTree:
        repeated = jax.tree.map(lambda x: hooks.repeat_heads(x, heads), tree)
        return jax.tree.map(lambda x: x.swapaxes(2, 3), cut(repeated, size))

    rows = cut(operands.rows._replace(side={}), block_q)._replace(side=by_head(operands.rows.side, block_q))
    cols = cut(operands.cols._replace(side={}), block_k)._replace(side=by_head(operands.cols.side, block_k))
    part, params, side = walker(options.encoding, operands.params, cols.side)
    is_real = jnp.ones_like(cols.positions, bool) if cols.segments is None else cols.segments != 0
    state = jax.vmap(jax.vmap(jax.vmap(functools.partial(part.start, params))))(by_head(operands.q, block_q))
    summary = jax.vmap(jax.vmap(jax.vmap(part.summarize, (0, 0, None))))(
        by_head(operands.k, block_k), side, is_real
    )
    first_rows = block_q * jnp.arange(operands.q.shape[1] // block_q, dtype=jnp.int32)
    first_cols = block_k * jnp.arange(operands.k.shape[1] // block_k, dtype=jnp.int32)
    # A hidden tile may still lie on the way to one that is seen.
    some, _ = masks.blocks(options, operands, block_q, block_k)
    corners = operands.shift[:, None, None] + (first_rows[:, None] - first_cols[None])[None]
    start, stop = masks.spans(((jnp.cumsum(some, axis=2) > 0) & (corners + block_q > 0)).any(axis=0))
    near = jnp.clip((corners >= block_k - 1).all(axis=0).sum(axis=1, dtype=jnp.int32), start, stop)
    return (
        _Shared(operands.params, operands.shift, hooks.head_numbers("query", options, operands)),
        _Rows(trees.varying(state, trees.varying_axes(operands)), rows, first_rows, start, near, stop),
        _Columns(summary, cols, first_cols),
        by_head(operands.v, block_k),
    )


def _visit(
    options: Options, is_far: bool, shared: _Shared, rows: _Rows, cols: _Columns
) -> tuple[Any, Float[Array, "B H T S"]]:
    """One tile of every head, with `MASKED` for a hidden pair."""
    corner = rows.first - cols.first

    def one(state: Any, rows: Sequence, keys: Any, cols: Sequence, head: Array, shift: Array) -> tuple:
        rows, cols = hooks.as_tile(rows, cols)
        indices = jnp.indices((rows.positions.size, cols.positions.size), jnp.int32, sparse=True)
        distance = shift + corner + indices[0] - indices[1]
        visible = masks.visible(options, distance, rows.reach, rows.segments, cols.segments)

        def scored(products: Array) -> Array:
            tokens = Tokens(rows.positions, rows.side), Tokens(cols.positions, cols.side)
            return hooks.score(
                options, shared.params, softmax.capped(options, options.scale * products), *tokens, head
            )

        state, scores = walker(options.encoding)[0].visit(
            state, keys, Tile(distance, visible, is_far, scored)
        )
        return state, jnp.where(visible & ~(scores < MASKED), scores, MASKED)

    over_heads = jax.vmap(one, (0, _BY_HEAD, 0, _BY_HEAD, 0, None))
    tile = rows.state, rows.tokens, cols.summary, cols.tokens
    return jax.vmap(over_heads, (0, 0, 0, 0, None, 0))(*tile, shared.heads, shared.shift)


def _at(blocks: PyTree, index: Array | int) -> PyTree:
    return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, index, keepdims=False), blocks)


def _zeros(tree: PyTree) -> PyTree:
    return jax.tree.map(jnp.zeros_like, trees.floats(tree))


def _add(left: PyTree, right: PyTree) -> PyTree:
    return jax.tree.map(jnp.add, left, right)
