"""The short causal convolution, and how PaTH and Selective RoPE read the layer's input with it."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from pe_jax.encodings.base import Layer, Params
from pe_jax.encodings.numerics import broadcast_like


def init(key: PRNGKeyArray, *, model_dim: int, rank: int, size: int, heads: int, width: int) -> Params:
    """A map of low rank to `width` channels for each head, and `size` taps for each channel, by lag."""
    down, up, taps = jax.random.split(key, 3)
    return {
        "down": jax.random.normal(down, (model_dim, rank)) / model_dim**0.5,
        "up": jax.random.normal(up, (rank, heads, width)) / rank**0.5,
        "taps": jax.random.uniform(taps, (size, heads, width), minval=-1) / size**0.5,
    }


def apply(
    params: Params, x: Float[Array, "B T model_dim"], layer: Layer, carry: Any
) -> tuple[Float[Array, "B T H_kv width"], Any]:
    """The channels of each KV head, which has the parameters of its group's first head, and the next carry.

    It restarts wherever the segment changes or the position does not rise.
    """
    group, length = layer.q.shape[2] // layer.k.shape[2], x.shape[1]
    up, taps = params["up"][:, ::group], params["taps"][:, ::group]
    segments = jnp.ones_like(layer.positions) if layer.segment_ids is None else layer.segment_ids
    new = jnp.einsum("btr,rhd->bthd", x @ params["down"], up), layer.positions, segments
    if carry is None:
        carry = tuple(jnp.zeros_like(each, shape=(len(x), len(taps) - 1, *each.shape[2:])) for each in new)
    values, positions, segments = whole = [jnp.concatenate(pair, 1) for pair in zip(carry, new, strict=True)]
    follows = (positions[:, 1:] > positions[:, :-1]) & (segments[:, 1:] == segments[:, :-1])
    runs = jnp.cumsum(jnp.pad(~follows, [(0, 0), (1, 0)]), axis=1, dtype=jnp.int32)
    return convolve(values, taps, runs), tuple(each[:, length:] for each in whole)


def convolve(
    values: Float[Array, "B size-1+T ..."], taps: Float[Array, "size ..."], segments: Int[Array, "B size-1+T"]
) -> Float[Array, "B T ..."]:
    """For each of the last T tokens, the sum over lags of a tap times the value at that lag, within its segment."""
    history = len(taps) - 1
    length = values.shape[1] - history
    total = jnp.zeros_like(values[:, history:])
    for lag, tap in enumerate(taps):
        earlier = slice(history - lag, history - lag + length)
        is_within = jnp.expand_dims(segments[:, earlier] == segments[:, history:], range(2, values.ndim))
        total += jnp.where(is_within, values[:, earlier], 0) * broadcast_like(tap, total)
    return total
