"""The block of the three-stream encoder, whose state is a semantic stream and then a position stream."""

from typing import Any, cast

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from pe_jax.encodings.base import Layer, Prepared
from pe_jax.encodings.streams import Streams
from pe_jax.errors import require
from pe_jax.models import blocks, layers
from pe_jax.models.config import ModelConfig
from pe_jax.models.layers import MLP, Hidden
from pe_jax.models.mixers import attention
from pe_jax.models.pattern import LayerKind
from pe_jax.models.token_info import TokenInfo
from pe_jax.models.variants import MLPS, OntoNorm, PreNorm


class Norm(nnx.Module):
    """Each stream by its own statistics and gains. Without a `position_width` it drops that stream."""

    def __init__(self, config: ModelConfig, position_width: int) -> None:
        self.width, self.num_features = config.width, config.width + position_width
        self.semantic = layers.norm(config)
        self.position = layers.norm(config, position_width) if position_width else None

    def __call__(self, x: Hidden) -> Hidden:
        semantic = self.semantic(x[..., : self.width])
        return semantic if self.position is None else _join(semantic, self.position(x[..., self.width :]))


class Attention(attention.Attention):
    """One softmax for both streams: their queries, keys and values lie side by side in each head."""

    def __init__(self, config: ModelConfig, options: Streams, key: PRNGKeyArray) -> None:
        keys, widths = jax.random.split(key, 3), (config.width, options.width)
        self.config, self.options = config, options
        head_width = config.head_dim or sum(widths) // config.heads
        self.semantic, self.position = (
            attention.Projections(
                config, key, width=width, head_width=head_width, value_width=width // config.heads
            )
            for key, width in zip(keys, widths, strict=False)
        )
        self.encoding = nnx.Param(options.init(keys[2], num_heads=config.heads, head_dim=head_width))
        self.sinks = attention.sinks(config)

    def inputs(self, x: Hidden, info: TokenInfo) -> Layer:
        content, position = x[..., : self.config.width], x[..., self.config.width :]
        semantic = self.semantic.queries(content), *self.semantic.keys_and_values(content)
        q, (k, v) = self.position.queries(position), self.position.keys_and_values(position)
        if self.options.special_terms:  # which take the place of P
            is_special = (jnp.minimum(*info.neighbours) == 0)[..., None, None]
            q, k = jnp.where(is_special, 0, q), jnp.where(is_special, 0, k)
        q, k, v = map(_join, semantic, (q, k, v))
        q = q * 2**0.5  # for the scale of one stream's head
        return Layer(x, q, k, v, info.positions, segment_ids=info.segment_ids)

    def prepare(self, kind: LayerKind, layer: Layer, info: TokenInfo, carry: Any) -> Prepared:
        if not self.options.special_terms:
            return Prepared({}, {})
        return self.options.special(self.encoding.get_value(), *info.neighbours)

    def output(self, heads: Float[Array, "B T H D"]) -> Hidden:
        edge = self.config.width // self.config.heads
        return _join(self.semantic.output(heads[..., :edge]), self.position.output(heads[..., edge:]))

    @property
    def pair_width(self) -> int:
        return self.semantic.pair_width + self.position.pair_width


class SplitMLP(nnx.Module):
    """An MLP for each stream's output, which is one MLP whose last matrix is block-diagonal."""

    def __init__(self, config: ModelConfig, options: Streams, hidden: int, key: PRNGKeyArray) -> None:
        total, (first, second) = config.width + options.width, jax.random.split(key)
        self.width, self.reads_both = config.width, options.mlp == "block_diagonal"
        own = max(hidden * options.width // total // 8 * 8, 8)
        require(own < hidden, f"model.mlp_width={hidden} leaves no units for the semantic stream")
        self.semantic = MLP(
            config, first, total if self.reads_both else config.width, hidden - own, config.width
        )
        self.position = MLP(config, second, total if self.reads_both else options.width, own, options.width)

    def __call__(self, x: Hidden) -> Hidden:
        semantic, position = (x, x) if self.reads_both else jnp.split(x, [self.width], axis=-1)
        return _join(self.semantic(semantic), self.position(position))


def block(config: ModelConfig, kind: LayerKind, key: PRNGKeyArray) -> blocks.Block:
    """The block for a state of two streams."""
    (attention_key, mlp_key), options = jax.random.split(key), _options(kind)
    require(
        not (config.causal or kind.conv), "streams is an encoder: it needs model.causal=false, and no conv"
    )
    for name in ("block", "embedding", "token_types", "attention_scale"):
        require(getattr(config, name) == getattr(ModelConfig, name), f"model.{name} cannot apply to streams")
    for name, width in (("streams", options.width), ("model", config.width)):
        require(width % config.heads == 0, f"{name}.width={width} is not a multiple of model.heads")
    total = config.width + options.width
    hidden = config.mlp_width or (-(-total // 3) * 8 if MLPS[config.mlp].is_gate else 4 * total)
    is_mixed = options.mlp == "mixed"
    return blocks.Block(
        attention_norm=Norm(config, options.width),
        attention=Attention(config, options, attention_key),
        mlp_norm=Norm(config, options.width),
        mlp=MLP(config, mlp_key, total, hidden, total)
        if is_mixed
        else SplitMLP(config, options, hidden, mlp_key),
        dropout=config.dropout,
        layout=OntoNorm if options.residual == "normalised" else PreNorm,
    )


def final_norm(config: ModelConfig, kind: LayerKind) -> Norm:
    """What follows the last block. It keeps only the streams that the head reads."""
    return Norm(config, _options(kind).width if _options(kind).reads == "both" else 0)


def split(x: Hidden, position_width: int) -> dict[str, Hidden]:
    """The named parts of a state, in a model of either kind."""
    if not position_width:
        return {"residual": x}
    return {"semantic": x[..., :-position_width], "position": x[..., -position_width:]}


def _options(kind: LayerKind) -> Streams:
    return cast(Streams, kind.encoding)


def _join(semantic: Array, position: Array) -> Array:
    return jnp.concatenate([semantic, position], axis=-1)
