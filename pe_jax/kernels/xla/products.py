"""The two products of a tile's forward pass. On a CPU, a single query needs forms of its own."""

import functools
import operator
from collections.abc import Iterable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from pe_jax.kernels import chips, hooks
from pe_jax.kernels.xla.tiling import BAND, VECTOR, Plan


def product(subscripts: str, left: Array, right: Array) -> Array:
    """An einsum that sums in float32, or in float64 for float64."""
    return jnp.einsum(subscripts, left, right, preferred_element_type=hooks.wide_dtype(left))


def of_keys(
    plan: Plan, q: Float[Array, "lanes T D"], k: Float[Array, "lanes S D"]
) -> Float[Array, "lanes T S"]:
    """The dot product of each query with each key."""
    if plan.interleaved_heads > 1:
        return _of_interleaved_keys(q, _by_token(k, plan.interleaved_heads))
    if plan.block_q == 1 and chips.current().platform == "cpu":
        # The right operand of a product is repacked, so it had better not be the keys.
        return lax.optimization_barrier(product("nsd,ntd->nst", k, q)).mT
    return product("ntd,nsd->nts", q, k)


def of_values(
    plan: Plan, weights: Float[Array, "lanes T S"], v: Float[Array, "lanes S D"]
) -> Float[Array, "lanes T D"]:
    """Each query's weighted sum of the values."""
    if plan.interleaved_heads > 1:
        heads = plan.interleaved_heads
        return _of_interleaved_values(_by_token(weights.mT, heads), _by_token(v, heads))
    return product("nts,nsd->ntd", weights.astype(v.dtype), v)


# A matrix product wants each head's vectors together, and gathering them takes longer than one query's product. These
# two are written out element by element, so they read [B, S, heads, D] as it lies. Each barrier keeps the sum before
# it in one loop, out of a library that would make a pass for every term.


def _of_interleaved_keys(
    q: Float[Array, "lanes R D"], k: Float[Array, "B S heads D"]
) -> Float[Array, "lanes R S"]:
    batch, kv_length, heads, width = k.shape
    q = hooks.widened(q.reshape(batch, 1, heads, -1, width))
    k = hooks.widened(k[:, :, :, None])
    channels = (slice(first, first + VECTOR) for first in range(0, width, VECTOR))
    vectors = _sum(q[..., part] * k[..., part] for part in channels)
    products = lax.optimization_barrier(vectors).sum(axis=-1)
    return jnp.moveaxis(products, 1, 3).reshape(batch * heads, -1, kv_length)


def _of_interleaved_values(
    weights: Float[Array, "B S heads R"], v: Float[Array, "B S heads D"]
) -> Float[Array, "lanes R D"]:
    batch, kv_length, heads, width = v.shape
    whole = kv_length - kv_length % BAND
    weights, v = weights[..., None], hooks.widened(v[:, :, :, None])
    weight_bands, value_bands = (x[:, :whole].reshape(batch, -1, BAND, *x.shape[2:]) for x in (weights, v))
    bands = _sum(weight_bands[:, :, place] * value_bands[:, :, place] for place in range(BAND))
    ones, bands = lax.optimization_barrier((jnp.ones((batch, 1, whole // BAND), v.dtype), bands))
    rest = (weights[:, whole:] * v[:, whole:]).sum(axis=1)
    total = (ones @ lax.collapse(bands, 2)).reshape(rest.shape) + rest
    return total.reshape(batch * heads, -1, width)


def _by_token(x: Float[Array, "lanes S D"], heads: int) -> Float[Array, "B S heads D"]:
    """Undoes the transpose that made the lanes, so that XLA does neither."""
    return x.reshape(-1, heads, *x.shape[1:]).swapaxes(1, 2)


def _sum(terms: Iterable[Array]) -> Array:
    return functools.reduce(operator.add, terms)
