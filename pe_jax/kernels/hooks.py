"""Runs an encoding's hooks in plain XLA: the steps that all implementations share."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from pe_jax.encodings.base import Params, Tokens
from pe_jax.encodings.checks import require_shape
from pe_jax.kernels.call import Operands, Options, Sequence


def head_numbers(name: str, options: Options, operands: Operands) -> Int[Array, "heads"]:
    """The model's numbers of the heads that the hook of this name sees: those of k for `key`, and else of q."""
    heads, kv_heads = operands.q.shape[2], operands.k.shape[2]
    numbers = operands.first_head + jnp.arange(heads, dtype=jnp.int32)
    return (
        numbers[:: heads // kv_heads] // (options.group_size or heads // kv_heads)
        if name == "key"
        else numbers
    )


def map_vectors(name: str, options: Options, operands: Operands) -> Array:
    """The queries after the `query` hook, or the keys after the `key` hook. They keep their dtype."""
    x, sequence = (operands.q, operands.rows) if name == "query" else (operands.k, operands.cols)
    if not options.encoding.has(name):
        return x
    hook: Callable[..., Array] = getattr(options.encoding, name)

    def one_head(x: Array, positions: Array, head: Array) -> Array:
        return hook(operands.params, widened(x), positions, options.context(head)).astype(x.dtype)

    heads = head_numbers(name, options, operands)
    return jax.vmap(jax.vmap(one_head, (1, None, 0), 1), (0, 0, None))(x, sequence.positions, heads)


def map_queries_and_keys(options: Options, operands: Operands) -> Operands:
    """The operands with the `query` and `key` hooks applied to q and k."""
    q, k = map_vectors("query", options, operands), map_vectors("key", options, operands)
    message = f"{options.encoding} must map each query and key to one width; got q {q.shape} and k {k.shape}"
    for mapped, given in ((q, operands.q), (k, operands.k)):
        require_shape(mapped, (*given.shape[:3], q.shape[-1]), message)
    return operands._replace(q=q, k=k)


def map_outputs(
    options: Options, operands: Operands, out: Float[Array, "B T H D_v"]
) -> Float[Array, "B T H D_v"]:
    """The result of a whole call with the `output` hook applied. It keeps its dtype, and padding stays zero."""
    encoding = options.encoding
    if not encoding.has("output"):
        return out

    def one_head(x: Array, positions: Array, head: Array) -> Array:
        mapped = encoding.output(operands.params, widened(x), positions, options.context(head))
        require_shape(mapped, x.shape, f"{encoding}'s output hook turns {x.shape} into {mapped.shape}")
        return mapped.astype(x.dtype)

    all_heads = jax.vmap(jax.vmap(one_head, (1, None, 0), 1), (0, 0, None))
    rows, heads = operands.rows, head_numbers("output", options, operands)
    if rows.segments is None:
        return all_heads(out, rows.positions, heads)
    is_real = (rows.segments != 0)[..., None, None]
    filled = jnp.where(is_real, out, 1)  # a hook may normalise what it is given
    return jnp.where(is_real, all_heads(filled, rows.positions, heads), 0)


def wide_dtype(x: Array) -> jnp.dtype:
    """The dtype in which sums of `x` are taken: float32, or float64 for float64."""
    return jnp.dtype(jnp.float64 if x.dtype == jnp.float64 else jnp.float32)


def widened(x: Array) -> Array:
    return x.astype(wide_dtype(x))


def in_float32(operands: Operands) -> Operands:
    """The operands with q, k and v in float32, unless they are wider."""
    q, k, v = map(widened, (operands.q, operands.k, operands.v))
    return operands._replace(q=q, k=k, v=v)


def as_tile(rows: PyTree, cols: PyTree) -> tuple[PyTree, PyTree]:
    """Turns one head's per-token scalars into a column for the rows and a row for the columns."""
    rows = jax.tree.map(lambda x: x[:, None] if x.ndim == 1 else x, rows)
    cols = jax.tree.map(lambda x: x[None, :] if x.ndim == 1 else x, cols)
    return rows, cols


def score(
    options: Options, params: Params, logits: Float[Array, "T S"], rows: Tokens, cols: Tokens, head: Array
) -> Float[Array, "T S"]:
    """Applies the `lag_bias` and `score` hooks to one head's tile, for any positions."""
    encoding, context = options.encoding, options.context(head)
    if encoding.has("lag_bias"):
        logits += encoding.lag_bias(params, rows.positions - cols.positions, context)
    return encoding.score(params, logits, rows, cols, context)


def repeat_heads(x: Float[Array, "B T heads ..."], count: int) -> Float[Array, "B T count ..."]:
    """Gives each of `count` query heads its own copy of what consecutive heads share."""
    return x if x.shape[2] == count else jnp.repeat(x, count // x.shape[2], axis=2)


def pad(operands: Operands, block_q: int, block_k: int) -> Operands:
    """Extends both lengths to whole blocks, with tokens that nothing attends to.

    Added rows may attend to real columns: drop them from the result. What a hook may read repeats the last
    token's, which keeps the hook within its usual range.
    """
    q, k, v, _, rows, cols, *_ = operands
    # Written so, a padded length is known to be a multiple of its block even if it is symbolic.
    extra_rows = (q.shape[1] + block_q - 1) // block_q * block_q - q.shape[1]
    extra_cols = (k.shape[1] + block_k - 1) // block_k * block_k - k.shape[1]
    if extra_cols != 0 and cols.segments is None:
        rows, cols = (s._replace(segments=jnp.ones_like(s.positions)) for s in (rows, cols))

    def extend(x: Array, extra: int) -> Array:
        return jnp.pad(x, [(0, 0), (0, extra), *[(0, 0)] * (x.ndim - 2)]) if extra != 0 else x

    def repeat_last(x: Array, extra: int) -> Array:
        """The copies have no gradient, which would be zero and would take a pass over `x` to add."""
        if extra == 0:
            return x
        extended = extend(x, extra)
        is_added = jax.lax.broadcasted_iota(jnp.int32, extended.shape, 1) >= x.shape[1]
        return jnp.where(is_added, jax.lax.stop_gradient(x[:, -1:]), extended)

    def extend_sequence(sequence: Sequence, extra: int) -> Sequence:
        segments = None if sequence.segments is None else extend(sequence.segments, extra)
        rest = jax.tree.map(lambda x: repeat_last(x, extra), sequence._replace(segments=None))
        return rest._replace(segments=segments)

    def extend_pairs(x: Array) -> Array:
        extras = (0, 0, extra_rows, extra_cols)
        return jnp.pad(
            x, [(0, 0 if size == 1 else extra) for extra, size in zip(extras, x.shape, strict=True)]
        )

    return operands._replace(
        q=repeat_last(q, extra_rows),
        k=repeat_last(k, extra_cols),
        v=extend(v, extra_cols),
        rows=extend_sequence(rows, extra_rows),
        cols=extend_sequence(cols, extra_cols),
        dense=jax.tree.map(extend_pairs, operands.dense),
    )
