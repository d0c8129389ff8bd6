"""Self-attention with any encoding, and a decoder's attention to an encoder."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from pe_jax.encodings.base import Layer, Prepared
from pe_jax.encodings.nope import in_attention
from pe_jax.kernels import indices
from pe_jax.kernels.attention import attention
from pe_jax.models import layers, sharding
from pe_jax.models.config import ModelConfig
from pe_jax.models.layers import Hidden
from pe_jax.models.mixers.base import Mixed, Mixer, read_cache
from pe_jax.models.mixers.kv_cache import KVCache
from pe_jax.models.pattern import LayerKind
from pe_jax.models.token_info import TokenInfo

Heads = Float[Array, "B T heads D"]


class Projections(nnx.Module):
    """From the residual stream to the heads' queries, keys and values, and back."""

    def __init__(
        self, config: ModelConfig, key: PRNGKeyArray, *, width: int, head_width: int, value_width: int
    ) -> None:
        self.config = config
        heads, kv_heads, rngs = config.heads, config.num_kv_heads, nnx.Rngs(key)
        self.query = layers.linear(config, width, heads * head_width, rngs)
        self.key = layers.linear(config, width, kv_heads * head_width, rngs)
        self.value = layers.linear(config, width, kv_heads * value_width, rngs)
        self.out = layers.linear(config, heads * value_width, width, rngs, ends_branch=True)
        self.query_norm = _qk_norm(config, heads, head_width)
        self.key_norm = _qk_norm(config, kv_heads, head_width)

    def queries(self, x: Hidden) -> Heads:
        return _split_heads(self.query(x), self.config.heads, self.query_norm)

    def keys_and_values(self, x: Hidden) -> tuple[Heads, Heads]:
        kv_heads = self.config.num_kv_heads
        return _split_heads(self.key(x), kv_heads, self.key_norm), _split_heads(self.value(x), kv_heads)

    def output(self, heads: Heads) -> Hidden:
        return self.out(sharding.constrain(heads.reshape(*heads.shape[:2], -1), "features"))

    @property
    def pair_width(self) -> int:
        """The multiplications for one query and one key, over all heads."""
        return self.query.out_features + self.out.in_features


class Attention(Mixer):
    """Self-attention with an encoding and a cache. A subclass says how states become heads, and back."""

    config: ModelConfig
    encoding: nnx.Param  # the encoding's parameters
    sinks: nnx.Param | None

    def __call__(
        self, x: Hidden, kind: LayerKind, info: TokenInfo, cache: KVCache | None, key: PRNGKeyArray | None
    ) -> Mixed:
        return self.attend(self.inputs(x, info), kind, info, cache, key)

    def attend(
        self, layer: Layer, kind: LayerKind, info: TokenInfo, cache: KVCache | None, key: PRNGKeyArray | None
    ) -> Mixed:
        """All that follows the projections of queries, keys and values."""
        if cache is None:
            attend, _ = self.bind(layer, kind, info)
            heads = attend(
                mask=info.mask,
                dropout_rate=_dropout_rate(self.config, key),
                dropout_key=key,
                implementation=self.config.attention,
            )
        else:
            attend, carry = self.bind(layer, kind, info, read_cache(cache.carry, info))
            heads, cache = cache.attend(attend.keywords, carry, info, self.config.attention)
        return Mixed(self.output(heads), cache, layer)

    def bind(
        self, layer: Layer, kind: LayerKind, info: TokenInfo, carry: Any = None
    ) -> tuple[functools.partial, Any]:
        """`pe.attention` with its arguments for these tokens alone, and the encoding's next carry."""
        params = self.encoding.get_value()
        prepared = self.prepare(kind, layer, info, carry)
        encoding = in_attention(kind.encoding)
        # Kernels have shortcuts for calls without positions.
        indices_will_do = info.consecutive and indices.will_do(
            kind.encoding, params, prepared, layer, self.config.causal
        )
        positions = None if indices_will_do else info.positions
        segment_ids = info.segments(kind.chunk)
        attend = functools.partial(
            attention,
            q=layer.q,
            k=layer.k,
            v=kind.encoding.value(params, layer),
            encoding=encoding,
            params=params if encoding is kind.encoding else None,
            side=prepared.side,
            kv_side=prepared.kv_side,
            positions=positions,
            kv_positions=positions,
            coordinates=info.coordinates if encoding.reads_coordinates else None,
            segment_ids=segment_ids,
            kv_segment_ids=segment_ids,
            is_causal=self.config.causal,
            window=kind.window,
            num_heads=layer.q.shape[2],
            scale=self.config.attention_scale,
            soft_cap=self.config.attention_soft_cap,
            sink_logits=None if self.sinks is None else self.sinks[...],
        )
        return attend, prepared.carry

    def inputs(self, x: Hidden, info: TokenInfo) -> Layer:
        """The queries, keys and values, before any encoding."""
        raise NotImplementedError

    def prepare(self, kind: LayerKind, layer: Layer, info: TokenInfo, carry: Any) -> Prepared:
        return kind.encoding.prepare(self.encoding.get_value(), layer, carry)

    def output(self, heads: Heads) -> Hidden:
        raise NotImplementedError

    @property
    def pair_width(self) -> int:
        raise NotImplementedError

    def empty_cache(self, kind: LayerKind, info: TokenInfo, capacity: int) -> KVCache:
        return KVCache.empty(
            self.config, kind, info.tags, self.encoding.get_value(), len(info.positions), capacity
        )

    def project(self, kind: LayerKind) -> None:
        if jax.tree.leaves(self.encoding):
            self.encoding.set_value(jax.vmap(kind.encoding.project)(self.encoding.get_value()))

    def mixing_flops(self, kind: LayerKind, length: int) -> float:
        """Masked pairs do not count, nor does what an encoding adds."""
        window, chunk = min(kind.window or length, length), min(kind.chunk or length, length)
        keys_behind = window - window * (window - 1) / (
            2 * chunk
        )  # the mean over queries, with their own keys
        keys = keys_behind if self.config.causal else 2 * keys_behind - 1
        return 2 * self.pair_width * keys


class SelfAttention(Projections, Attention):
    def __init__(self, config: ModelConfig, kind: LayerKind, key: PRNGKeyArray) -> None:
        # The encoding has a key of its own, so that it does not disturb the weights that all encodings share.
        weights_key, encoding_key = jax.random.split(key)
        width, head_width = config.width, config.head_width
        super().__init__(config, weights_key, width=width, head_width=head_width, value_width=head_width)
        params = kind.encoding.init(
            encoding_key, num_heads=config.heads, head_dim=head_width, model_dim=width
        )
        self.encoding = nnx.Param(params)
        self.sinks = sinks(config)

    def inputs(self, x: Hidden, info: TokenInfo) -> Layer:
        q = self.queries(x)
        k, v = self.keys_and_values(x)
        return Layer(x, q, k, v, info.positions, info.tags, info.layer, info.segment_ids)


class CrossAttention(Projections):
    """A decoder's attention to the encoder's states, with no encoding. Its cache is their keys and values."""

    def __init__(self, config: ModelConfig, key: PRNGKeyArray) -> None:
        super().__init__(
            config, key, width=config.width, head_width=config.head_width, value_width=config.head_width
        )
        self.sinks = sinks(config)

    def __call__(self, x: Hidden, info: TokenInfo, cache: Any, key: PRNGKeyArray | None) -> Hidden:
        states, source_segment_ids = info.encoder_output
        k, v = self.keys_and_values(states) if cache is None else read_cache(cache, info)
        heads = attention(
            self.queries(x),
            k,
            v,
            segment_ids=info.documents,
            kv_segment_ids=source_segment_ids,
            scale=self.config.attention_scale,
            soft_cap=self.config.attention_soft_cap,
            sink_logits=None if self.sinks is None else self.sinks[...],
            dropout_rate=_dropout_rate(self.config, key),
            dropout_key=key,
            implementation=self.config.attention,
        )
        return self.output(heads)


def sinks(config: ModelConfig) -> nnx.Param | None:
    """A logit for each head to learn, with `model.sinks`."""
    return nnx.Param(jnp.zeros(config.heads, jnp.float32)) if config.sinks else None


def _qk_norm(config: ModelConfig, heads: int, head_width: int) -> Any:
    if not config.qk_norm:
        return None
    return layers.norm(config, heads * head_width if config.qk_norm == "whole" else head_width)


def _split_heads(features: Array, heads: int, norm: Any = None) -> Heads:
    features = sharding.constrain(features, "features")
    batch, length, _ = features.shape
    if norm is not None:
        features = norm(features.reshape(batch, length, -1, norm.num_features))
    return features.reshape(batch, length, heads, -1)


def _dropout_rate(config: ModelConfig, key: PRNGKeyArray | None) -> float:
    return 0.0 if key is None else config.attention_dropout
