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
from pe_jax.models.config import ModelConfig
from pe_jax.models.pattern import LayerKind

Hidden = Float[Array, "B T width"]


class Placement(NamedTuple):
    """Where each token stands."""

    positions: Int[Array, "B T"]
    segment_ids: Int[Array, "B T"] | None
    consecutive: bool  # whether positions rise by one from token to token, within each segment

    @property
    def documents(self) -> Int[Array, "B T"]:
        return jnp.ones_like(self.positions) if self.segment_ids is None else self.segment_ids

    def segments(self, chunk: int | None, *, is_cached: bool = False) -> Int[Array, "B T"] | None:
        """The segments, cut again wherever position // chunk changes. A cache has one document in a row."""
        if chunk is None:
            return self.segment_ids
        ids, numbers = self.documents, self.positions // chunk
        if not is_cached:
            starts = (ids != jnp.roll(ids, 1, axis=1)) | (numbers != jnp.roll(numbers, 1, axis=1))
            numbers = jnp.cumsum(starts, axis=1, dtype=jnp.int32)
        return jnp.where(ids == 0, 0, 1 + numbers)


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
        segments = placement.segments(kind.chunk, is_cached=cache is not None)
        keys, offset = Keys(layer.k, layer.v, kv_side, positions, segments), None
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
            segment_ids=segments,
            kv_segment_ids=keys.segment_ids,
            side=side,
            kv_side=keys.side,
            offset=offset,
            is_causal=self.config.causal,
            window=kind.window,
            implementation=self.config.attention,
        )
        return self.out(sharding.constrain(heads.reshape(*x.shape[:2], -1), "features")), cache


class Convolution(nnx.Module):
    """Mixes each channel over a token and those just before it in its segment. It starts as their mean."""

    def __init__(self, config: ModelConfig, size: int) -> None:
        self.norm = norm(config)
        self.taps = nnx.Param(jnp.full((size, config.width), config.init_scale / size))  # by lag

    def __call__(
        self, x: Hidden, placement: Placement, cache: LayerCache | None
    ) -> tuple[Hidden, LayerCache | None]:
        ids, length = placement.documents, x.shape[1]
        x = jnp.where(ids[..., None] == 0, 0, self.norm(x))
        taps, earlier = self.taps[...].astype(x.dtype), len(self.taps) - 1
        history = None if cache is None else cache.history
        whole = jnp.pad(x, [(0, 0), (earlier, 0), (0, 0)]) if history is None else jnp.hstack([history, x])
        whole_ids = jnp.pad(ids, [(0, 0), (earlier, 0)], "edge")

        def term(lag: int) -> Hidden:
            part = slice(earlier - lag, earlier - lag + length)
            return (
                jnp.where((whole_ids[:, part] == ids)[..., None], whole[:, part], 0) * taps[lag, None, None]
            )

        mixed = sum(map(term, range(1, len(taps))), term(0))
        return mixed, None if cache is None else cache._replace(history=whole[:, length:])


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
        self.convolution = Convolution(config, kind.conv) if kind.conv else None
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
        x, cache = self.convolve(x, placement, cache)
        attended, cache = self.attention(self.attention_norm(x), kind, placement, cache)
        x = sharding.constrain(x + dropout(attended, self.dropout, fold(key, 0)), "residual")
        x += dropout(self.mlp(self.mlp_norm(x)), self.dropout, fold(key, 1))
        return sharding.constrain(x, "residual"), cache

    def convolve(
        self, x: Hidden, placement: Placement, cache: LayerCache | None = None
    ) -> tuple[Hidden, LayerCache | None]:
        """The residual stream, as attention finds it."""
        if self.convolution is None:
            return x, cache
        mixed, cache = self.convolution(x, placement, cache)
        return x + mixed, cache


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
