"""The pre-norm transformer block and its parts."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from pe_jax.encodings.base import Layer
from pe_jax.kernels.attention import attention
from pe_jax.models import cpu, sharding
from pe_jax.models.cache import Keys, LayerCache
from pe_jax.models.config import LayerKind, ModelConfig

Hidden = Float[Array, "B T width"]


class Placement(NamedTuple):
    """Where each token stands."""

    positions: Int[Array, "B T"]
    segment_ids: Int[Array, "B T"] | None
    consecutive: bool  # whether positions rise by one from token to token, within each segment


class SelfAttention(nnx.Module):
    def __init__(self, config: ModelConfig, kind: LayerKind, key: PRNGKeyArray) -> None:
        # The encoding has a key of its own, so that it does not disturb the weights that all encodings share.
        weights_key, encoding_key = jax.random.split(key)
        rngs, width, head_width = nnx.Rngs(weights_key), config.width, config.head_width
        self.config = config
        self.query = _linear(config, width, config.heads * head_width, rngs)
        self.key = _linear(config, width, config.num_kv_heads * head_width, rngs)
        self.value = _linear(config, width, config.num_kv_heads * head_width, rngs)
        self.out = _linear(config, config.heads * head_width, width, rngs, ends_branch=True)
        self.encoding = nnx.Param(
            kind.encoding.init(encoding_key, num_heads=config.heads, head_dim=head_width, model_dim=width)
        )

    def layer(self, x: Hidden, placement: Placement) -> Layer:
        """The queries, keys and values, before any encoding."""
        q, k, v = (
            sharding.constrain(project(x), "features").reshape(*x.shape[:2], -1, self.config.head_width)
            for project in (self.query, self.key, self.value)
        )
        return Layer(x, q, k, v, placement.positions)

    def __call__(
        self, x: Hidden, kind: LayerKind, placement: Placement, cache: LayerCache | None = None
    ) -> tuple[Hidden, LayerCache | None]:
        encoding, params, layer = kind.encoding, self.encoding.get_value(), self.layer(x, placement)
        side, kv_side, carry = encoding.prepare(params, layer, None if cache is None else cache.carry)
        # Where only lags matter, array indices give the same ones, and kernels have shortcuts for those.
        positions = None if placement.consecutive and encoding.shift_invariant else placement.positions
        keys, offset = Keys(layer.k, layer.v, kv_side, positions, placement.segment_ids), None
        if cache is not None:
            keys, offset, cache = cache.append(keys, carry, kind.window)
        heads = attention(
            layer.q,
            keys.k,
            keys.v,
            encoding=encoding,
            params=params,
            positions=positions,
            kv_positions=keys.positions,
            segment_ids=placement.segment_ids,
            kv_segment_ids=keys.segment_ids,
            side=side,
            kv_side=keys.side,
            offset=offset,
            is_causal=True,
            window=kind.window,
            implementation=self.config.attention,
        )
        return self.out(sharding.constrain(heads.reshape(*x.shape[:2], -1), "features")), cache


class MLP(nnx.Module):
    def __init__(self, config: ModelConfig, key: PRNGKeyArray) -> None:
        rngs = nnx.Rngs(key)
        self.up = _linear(config, config.width, config.hidden_width, rngs)
        self.down = _linear(config, config.hidden_width, config.width, rngs, ends_branch=True)
        self.gate = (
            _linear(config, config.width, config.hidden_width, rngs) if config.mlp == "swiglu" else None
        )

    def __call__(self, x: Hidden) -> Hidden:
        hidden = sharding.constrain(self.up(x), "features")
        return self.down(jax.nn.gelu(hidden) if self.gate is None else jax.nn.silu(self.gate(x)) * hidden)


class Block(nnx.Module):
    def __init__(self, config: ModelConfig, kind: LayerKind, key: PRNGKeyArray) -> None:
        attention_key, mlp_key = jax.random.split(key)
        self.dropout = config.dropout
        self.attention_norm = norm(config)
        self.attention = SelfAttention(config, kind, attention_key)
        self.mlp_norm = norm(config)
        self.mlp = MLP(config, mlp_key)

    def __call__(
        self,
        x: Hidden,
        kind: LayerKind,
        placement: Placement,
        cache: LayerCache | None,
        key: PRNGKeyArray | None,
    ) -> tuple[Hidden, LayerCache | None]:
        attended, cache = self.attention(self.attention_norm(x), kind, placement, cache)
        x = sharding.constrain(x + dropout(attended, self.dropout, fold(key, 0)), "residual")
        x += dropout(self.mlp(self.mlp_norm(x)), self.dropout, fold(key, 1))
        return sharding.constrain(x, "residual"), cache


def norm(config: ModelConfig) -> nnx.RMSNorm | nnx.LayerNorm:
    options: dict[str, Any] = {
        "epsilon": config.norm_epsilon,
        "dtype": jnp.dtype(config.dtype),
        "rngs": nnx.Rngs(0),
    }
    if config.norm == "rms":
        return nnx.RMSNorm(config.width, **options)
    return nnx.LayerNorm(config.width, use_bias=config.bias, use_fast_variance=False, **options)


def dropout(x: Array, rate: float, key: PRNGKeyArray | None) -> Array:
    """Dropout in training, which is when there is a key."""
    if key is None or rate == 0:
        return x
    return jnp.where(jax.random.bernoulli(key, 1 - rate, x.shape), x / (1 - rate), 0)


def fold(key: PRNGKeyArray | None, number: int | Array) -> PRNGKeyArray | None:
    return None if key is None else jax.random.fold_in(key, number)


def _linear(
    config: ModelConfig, inputs: int, outputs: int, rngs: nnx.Rngs, *, ends_branch: bool = False
) -> nnx.Linear:
    # As in GPT-2, what is added to the residual stream starts smaller the more branches there are.
    scale = config.init_scale * ((2 * config.layers) ** -0.5 if ends_branch else 1.0)
    return nnx.Linear(
        inputs,
        outputs,
        use_bias=config.bias,
        dtype=jnp.dtype(config.dtype),
        dot_general=cpu.dot_general,
        kernel_init=nnx.initializers.normal(scale),
        rngs=rngs,
    )
