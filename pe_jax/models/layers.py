"""The small parts that blocks and heads are made of: linear layers, norms, dropout and the MLP."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from pe_jax.encodings.numerics import broadcast_like
from pe_jax.models import cpu, sharding
from pe_jax.models.config import ModelConfig
from pe_jax.models.variants import MLPS, OffsetRMSNorm

Hidden = Float[Array, "B T width"]


class Linear(nnx.Linear):
    """Flax's layer, with the gradient of its bias summed in float32."""

    def __call__(self, inputs: Array, out_sharding: None = None) -> Array:
        kernel = self.kernel[...].astype(self.dtype)
        outputs = cpu.linear(inputs.astype(self.dtype), kernel)
        return outputs if self.bias is None else outputs + broadcast_like(self.bias[...], outputs)


class MLP(nnx.Module):
    def __init__(
        self, config: ModelConfig, key: PRNGKeyArray, inputs: int, hidden: int, outputs: int
    ) -> None:
        rngs = nnx.Rngs(key)
        self.activation, has_gate = MLPS[config.mlp]
        self.up = linear(config, inputs, hidden, rngs)
        self.down = linear(config, hidden, outputs, rngs, ends_branch=True)
        self.gate = linear(config, inputs, hidden, rngs) if has_gate else None

    def __call__(self, x: Hidden) -> Hidden:
        hidden = sharding.constrain(self.up(x), "features")
        if self.gate is None:
            return self.down(self.activation(hidden))
        return self.down(self.activation(self.gate(x)) * hidden)


def linear(
    config: ModelConfig, inputs: int, outputs: int, rngs: nnx.Rngs, *, ends_branch: bool = False
) -> Linear:
    # As in GPT-2, what is added to the residual stream starts smaller the more branches there are.
    scale = config.init_scale * ((2 * config.layers) ** -0.5 if ends_branch else 1.0)
    init, dtype = nnx.initializers.normal(scale), jnp.dtype(config.dtype)
    return Linear(inputs, outputs, use_bias=config.bias, dtype=dtype, kernel_init=init, rngs=rngs)


def norm(config: ModelConfig, width: int | None = None) -> nnx.RMSNorm | nnx.LayerNorm | OffsetRMSNorm:
    width = width or config.width
    epsilon, dtype, rngs = config.norm_epsilon, jnp.dtype(config.dtype), nnx.Rngs(0)
    if config.norm == "rms":
        return nnx.RMSNorm(width, epsilon=epsilon, dtype=dtype, rngs=rngs)
    if config.norm == "offset_rms":
        return OffsetRMSNorm(width, epsilon=epsilon, dtype=dtype)
    return nnx.LayerNorm(
        width, epsilon=epsilon, dtype=dtype, use_bias=config.bias, use_fast_variance=False, rngs=rngs
    )


def dropout(x: Array, rate: float, key: PRNGKeyArray | None) -> Array:
    """Dropout in training, which is when there is a key."""
    if key is None or rate == 0:
        return x
    return jnp.where(jax.random.bernoulli(key, 1 - rate, x.shape), x / (1 - rate), 0)


def fold(key: PRNGKeyArray | None, number: int | Array) -> PRNGKeyArray | None:
    """`jax.random.fold_in`, for a key that there is only in training."""
    return None if key is None else jax.random.fold_in(key, number)
