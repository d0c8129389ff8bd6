"""The gated delta rule: token by token, as it is defined, and by chunks, as it is run.

Each head keeps a state S of shape [K, V]. A token decays it, corrects what it holds under its key, and reads it:

    S <- diag(exp(log_decay)) S
    S <- S + beta k (v - S^T k)^T
    output = S^T q

The chunked form is that of Yang et al. (arXiv 2412.06464), and takes time and memory that are linear in the length.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

State = Float[Array, "B H K V"]
Outputs = Float[Array, "B T H V"]

_exact_matmul = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


class Inputs(NamedTuple):
    """What the rule reads of each token. A token whose `beta` and `log_decay` are 0 leaves the state as it was."""

    q: Float[Array, "B T H K"]
    k: Float[Array, "B T H K"]
    v: Float[Array, "B T H V"]
    log_decay: Float[Array, "B T H #K"]  # at most 0: one for each head, or for each channel of its keys
    beta: Float[Array, "B T H 1"]
    is_start: Bool[Array, "B T 1 1"]  # of a document, before which the state is cleared


def recurrent(inputs: Inputs, state: State) -> tuple[Outputs, State]:
    """The outputs and the last state, one token at a time. It is the reference, and the step of decoding."""

    def step(state: State, token: Inputs) -> tuple[State, Array]:
        q, k, log_decay, beta, is_start = (x[..., None] for x in (token.q, token.k, *token[3:]))
        state = jnp.where(is_start, 0, jnp.exp(log_decay) * state)
        error = token.v[:, :, None] - (k * state).sum(axis=2, keepdims=True)
        state = state + beta * k * error
        return state, (q * state).sum(axis=2)

    state, outputs = lax.scan(step, state, jax.tree.map(lambda x: x.swapaxes(0, 1), inputs))
    return outputs.swapaxes(0, 1), state


def chunked(inputs: Inputs, state: State, size: int = 64) -> tuple[Outputs, State]:
    """What `recurrent` gives, by matrix products within chunks of `size` tokens. The size is a power of two."""
    batch, length, heads, _ = inputs.v.shape
    size = min(size, 1 << (length - 1).bit_length())
    q, k, v, log_decay, beta, is_start = (_in_chunks(x, size) for x in inputs)

    # A stronger decay than this also leaves nothing, and would cost the running sum its digits.
    log_decay = jnp.maximum(log_decay, float(np.log(jnp.finfo(log_decay.dtype).tiny)))
    total = jnp.cumsum(log_decay, axis=3)
    document = jnp.cumsum(is_start, axis=3, dtype=jnp.int32)  # 0 is the one that the last chunk ended in
    since_start = jnp.where(document == 0, jnp.exp(total), 0)
    until_end = jnp.where(document == document[..., -1:, :], jnp.exp(total[..., -1:, :] - total), 0)

    decayed_products = _products_by_head if total.shape[-1] == 1 else _products_by_channel
    query_key, key_key = (jnp.where(document == document.mT, x, 0) for x in decayed_products(q, k, total))
    solver = _inverse(beta * jnp.tril(key_key, -1)) * beta.mT

    def step(state: State, chunk: tuple[Array, ...]) -> tuple[State, Array]:
        q, k, v, query_key, solver, since_start, until_end = chunk
        corrections = solver @ (v - (k * since_start) @ state)
        outputs = (q * since_start) @ state + query_key @ corrections
        return since_start[..., -1:, :].mT * state + (k * until_end).mT @ corrections, outputs

    state, outputs = lax.scan(step, state, (q, k, v, query_key, solver, since_start, until_end))
    return outputs.transpose(1, 0, 3, 2, 4).reshape(batch, -1, heads, v.shape[-1])[:, :length], state


def _in_chunks(x: Float[Array, "B T H width"], size: int) -> Float[Array, "chunks B H size width"]:
    x = jnp.pad(x, [(0, 0), (0, -x.shape[1] % size), (0, 0), (0, 0)])
    return x.reshape(len(x), -1, size, *x.shape[2:]).transpose(1, 0, 3, 2, 4)


def _products_by_head(q: Array, k: Array, total: Array) -> tuple[Array, Array]:
    """The products of each query, and of each key, with the keys up to its own, as those have decayed since."""
    is_behind = np.tri(q.shape[-2], dtype=bool)[None, None, None]
    decay = jnp.exp(jnp.where(is_behind, total - total.mT, -jnp.inf))  # masked first, or it would overflow
    return q @ k.mT * decay, k @ k.mT * decay


@jax.checkpoint
def _products_by_channel(q: Array, k: Array, total: Array) -> tuple[Array, Array]:
    """The same, where each channel has its own decay.

    The decay between two tokens is that up to any point between them, times that from there. Neither factor can
    overflow. The middle of a block is such a point for all the pairs that straddle it, so each size of block takes
    one matrix product.
    """
    size = q.shape[-2]
    query_key = (q * k).sum(axis=-1, keepdims=True) * np.eye(size, dtype=q.dtype)[None, None, None]
    key_key = jnp.zeros_like(query_key)
    for half in _halves(size):
        blocks = total.reshape(*total.shape[:3], -1, 2, half, total.shape[-1])
        first, second = blocks[..., :1, :, :], blocks[..., 1:, :, :]
        middle = first[..., -1:, :]
        decay = jnp.exp(jnp.concatenate([middle - first, second - middle], axis=-3)).reshape(total.shape)
        keys = k * decay
        query_key += jnp.where(_straddles(size, half), (q * decay) @ keys.mT, 0)
        key_key += jnp.where(_straddles(size, half), keys @ keys.mT, 0)
    return query_key, key_key


@jax.custom_jvp
def _inverse(lower: Float[Array, "chunks B H size size"]) -> Float[Array, "chunks B H size size"]:
    """The inverse of I + `lower`, which is strictly lower triangular.

    It starts from the diagonal and doubles the blocks that are inverted, by matrix products alone. A power series
    would take as few steps, but cancels badly where keys are alike. LAPACK's solver can hang a CPU's backward pass.
    """
    size = lower.shape[-1]
    inverse = np.eye(size, dtype=lower.dtype)[None, None, None] - jnp.where(_straddles(size, 1), lower, 0)
    for half in _halves(size)[1:]:
        corner = jnp.where(_straddles(size, half), lower, 0)
        inverse -= _exact_matmul(_exact_matmul(inverse, corner), inverse)
    return inverse


@_inverse.defjvp
def _inverse_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = _inverse(*primals)
    return inverse, -_exact_matmul(_exact_matmul(inverse, *tangents), inverse)


def _halves(size: int) -> list[int]:
    return [2**power for power in range(size.bit_length() - 1)]


def _straddles(size: int, half: int) -> Bool[np.ndarray, "1 1 1 size size"]:
    """Whether a row is in the second half of a block of 2 x `half` tokens, and a column in the first half of it."""
    rows, columns = np.indices((1, 1, 1, size, size))[3:] // half
    return (rows % 2 == 1) & (columns == rows - 1)
