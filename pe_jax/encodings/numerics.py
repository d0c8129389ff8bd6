"""Small functions that keep the values in hooks in range."""

import jax
import jax.numpy as jnp
from jaxtyping import Array


def finite(x: Array) -> Array:
    """`x` in float32, with zeros for NaN and infinity. In `prepare`, that keeps padding's from reaching others."""
    return jnp.where(jnp.isfinite(x), x, 0).astype(jnp.float32)


def clamp(x: Array, low: float | None, high: float | None) -> Array:
    """Clips the value but not the gradient, so that a parameter at a limit can still learn."""
    frozen = jax.lax.stop_gradient(x)
    return jnp.clip(frozen, low, high) + (x - frozen)


def unit(x: Array) -> Array:
    """`x` at unit length along its last axis. Zeros stay zeros, with a finite gradient."""
    return x * jax.lax.rsqrt(jnp.square(x).sum(axis=-1, keepdims=True) + 1e-12)


def broadcast_like(weight: Array, x: Array) -> Array:
    """A weight that all tokens share, in the shape and dtype of `x`.

    It is cast last, so that its gradient is summed over the tokens in float32. A sum in bfloat16 stops growing
    after a few hundred terms.
    """
    return jnp.broadcast_to(weight.astype(jnp.float32), x.shape).astype(x.dtype)
