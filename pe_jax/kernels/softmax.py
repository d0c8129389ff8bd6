"""The online softmax, and what a call may add round it: a cap before it, sinks in it, and dropout after it."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from pe_jax.kernels import chips
from pe_jax.kernels.call import MASKED, Options

# MurmurHash3's finaliser, less its last shift, which moves only the low bits.
_ROUNDS = ((16, 0x85EBCA6B - 2**32), (13, 0xC2B2AE35 - 2**32))
_MOST_FOLDS = 16


class Online(NamedTuple):
    """A softmax over the tiles of keys that have been seen so far, for the loops that run in plain XLA."""

    peak: Float[Array, "*N T"]  # the greatest logit
    total: Float[Array, "*N T"]  # the sum of the weights, which are exp(logit - peak)
    out: Float[Array, "*N T D_v"]  # the sum of the weighted values

    @classmethod
    def start(cls, zeros: Float[Array, "*N T D_v"]) -> "Online":
        """The peak starts above a masked logit, so that masked pairs always weigh nothing."""
        return cls(zeros[..., 0] + MASKED / 2, zeros[..., 0], zeros)

    def update(self, logits: Float[Array, "*N T S"], weigh_values: Callable[[Array], Array]) -> "Online":
        """With one more tile. `weigh_values` multiplies the tile's weights by its values."""
        peak = jnp.maximum(self.peak, row_max(logits))
        weights = jnp.exp(logits - peak[..., None])
        decay = jnp.exp(self.peak - peak)
        out = decay[..., None] * self.out + weigh_values(weights)
        return Online(peak, decay * self.total + weights.sum(axis=-1), out)

    def finish(self) -> tuple[Array, Array]:
        """The output and the log-sum-exp. A row that saw nothing has zeros and `MASKED`."""
        is_empty = self.total == 0
        out = self.out / jnp.where(is_empty, 1.0, self.total)[..., None]
        return out, jnp.where(is_empty, MASKED, self.peak + jnp.log(self.total))


def row_max(x: Float[Array, "*N S"]) -> Float[Array, "*N"]:
    """`x.max(axis=-1)`. On a CPU, jax 0.10 vectorises no reduction along a row, so the row is folded first."""
    length = x.shape[-1]
    if chips.current().platform != "cpu" or jax.__version_info__ >= (0, 11) or length < 32:
        return x.max(axis=-1)
    width = 8 * -(-length // (8 * _MOST_FOLDS))
    starts = (min(start, length - width) for start in range(0, length, width))
    return functools.reduce(jnp.maximum, (x[..., start : start + width] for start in starts)).max(axis=-1)


def backward_terms(out: Array, lse: Array, d_out: Array, d_lse: Array) -> tuple[Array, Array]:
    """Each row's lse and delta, with which weights = exp(logits - lse) and d_logits = weights * (d_weights - delta)."""
    delta = (out.astype(lse.dtype) * d_out.astype(lse.dtype)).sum(axis=-1) - d_lse
    return jnp.maximum(lse, MASKED / 2), delta


def capped(options: Options, logits: Array) -> Array:
    """Scaled dot products, after any `soft_cap`."""
    if options.soft_cap is None:
        return logits
    return options.soft_cap * jnp.tanh(logits * (1 / options.soft_cap))


def with_sinks(
    out: Float[Array, "B T H D_v"], lse: Float[Array, "B T H"], sinks: Float[Array, "H"]
) -> tuple[Array, Array]:
    """The result with one more term in each softmax's sum. That only scales a row, so no kernel need know of it."""
    sinks = sinks[None, None]
    return jax.nn.sigmoid(lse - sinks)[..., None] * out.astype(lse.dtype), jnp.logaddexp(lse, sinks)


def dropout_seeds(key: PRNGKeyArray, *shapes: tuple[int, ...]) -> list[Int[Array, "B T heads"]]:
    """A random seed for each token. Whether a pair is dropped is a hash of its two seeds.

    So the pattern takes linear memory, and is the same in both passes however the call is tiled or sharded.
    """
    keys = jax.random.split(key, len(shapes))
    drawn = (jax.random.bits(key, shape, jnp.uint32) for key, shape in zip(keys, shapes, strict=True))
    return [lax.bitcast_convert_type(bits, jnp.int32) for bits in drawn]


def kept(options: Options, row_seeds: Int[Array, "T 1"], col_seeds: Int[Array, "1 S"]) -> Bool[Array, "T S"]:
    """Which pairs dropout leaves."""
    x = row_seeds + col_seeds
    for shift, factor in _ROUNDS:
        x = (x ^ lax.shift_right_logical(x, np.int32(shift))) * factor
    return x >= int(options.dropout_rate * 2**32) - 2**31


def dropped(options: Options, weights: Array, kept: Array | None) -> Array:
    """A tile's weights, or their cotangent, after dropout. `kept` is None where there is none."""
    return weights if kept is None else jnp.where(kept, weights * (1 / (1 - options.dropout_rate)), 0.0)
