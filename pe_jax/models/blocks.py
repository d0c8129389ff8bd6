"""The transformer block and its parts."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, PRNGKeyArray

from pe_jax.encodings.base import Encoding, Layer, Prepared
from pe_jax.encodings.compose import users_own
from pe_jax.encodings.nope import in_attention
from pe_jax.errors import require
from pe_jax.kernels.attention import attention
from pe_jax.models import cpu, remat, sharding
from pe_jax.models.cache import LayerCache
from pe_jax.models.config import ModelConfig
from pe_jax.models.pattern import LayerKind
from pe_jax.models.token_info import TokenInfo
from pe_jax.models.variants import LAYOUTS, MLPS, Branch, Layout, OffsetRMSNorm, Sandwich

Hidden = Float[Array, "B T width"]


def broadcast_like(weight: Array, x: Array) -> Array:
    """A weight that all tokens share, in the shape and dtype of `x`.

    It is cast last, so that its gradient is summed over the tokens in float32. A sum in bfloat16 stops growing
    after a few hundred terms.
    """
    return jnp.broadcast_to(weight.astype(jnp.float32), x.shape).astype(x.dtype)


class Linear(nnx.Linear):
    """Flax's layer, with the gradient of its bias summed in float32."""

    def __call__(self, inputs: Array, out_sharding: None = None) -> Array:
        kernel, contracted = self.kernel[...].astype(self.dtype), ([inputs.ndim - 1], [0])
        outputs = cpu.dot_general(inputs.astype(self.dtype), kernel, (contracted, ([], [])))
        return outputs if self.bias is None else outputs + broadcast_like(self.bias[...], outputs)


class Projections(nnx.Module):
    """From a stream to the heads' queries, keys and values, and back."""

    def __init__(
        self, config: ModelConfig, key: PRNGKeyArray, *, width: int, head_width: int, value_width: int
    ) -> None:
        rngs, self.config = nnx.Rngs(key), config
        self.query = linear(config, width, config.heads * head_width, rngs)
        self.key = linear(config, width, config.num_kv_heads * head_width, rngs)
        self.value = linear(config, width, config.num_kv_heads * value_width, rngs)
        self.out = linear(config, config.heads * value_width, width, rngs, ends_branch=True)
        self.query_norm, self.key_norm = (
            norm(config, head_width * (count if config.qk_norm == "whole" else 1)) if config.qk_norm else None
            for count in (config.heads, config.num_kv_heads)
        )

    def heads(
        self, x: Hidden, names: Sequence[str] = ("query", "key", "value")
    ) -> list[Float[Array, "B T heads D"]]:
        def project(name: str) -> Array:
            each = sharding.constrain(getattr(self, name)(x), "features")
            if (own := {"query": self.query_norm, "key": self.key_norm}.get(name)) is not None:
                each = own(each.reshape(*x.shape[:2], -1, own.num_features))
            return each.reshape(
                *x.shape[:2], self.config.heads if name == "query" else self.config.num_kv_heads, -1
            )

        return [project(name) for name in names]

    def output(self, heads: Float[Array, "B T H D"]) -> Hidden:
        return self.out(sharding.constrain(heads.reshape(*heads.shape[:2], -1), "features"))

    @property
    def pair_width(self) -> int:
        """The multiplications for one query and one key, over all heads."""
        return self.query.out_features + self.out.in_features


class Attention(nnx.Module):
    """Self-attention with an encoding and a cache. A subclass says how states become heads, and back."""

    config: ModelConfig
    encoding: nnx.Param  # the encoding's parameters
    sinks: nnx.Param | None

    def project(self, x: Hidden, info: TokenInfo) -> Layer:
        """The queries, keys and values, before any encoding."""
        raise NotImplementedError

    def output(self, heads: Float[Array, "B T H D"]) -> Hidden:
        raise NotImplementedError

    def side_values(self, kind: LayerKind, layer: Layer, info: TokenInfo, carry: Any) -> Prepared:
        return kind.encoding.prepare(self.encoding.get_value(), layer, carry)

    def arguments(
        self, layer: Layer, kind: LayerKind, info: TokenInfo, cache: LayerCache | None = None
    ) -> tuple[dict[str, Any], LayerCache | None]:
        """What `pe.attention` is called with for these tokens alone, and the cache with the next carry."""
        encoding, params, within = kind.encoding, self.encoding.get_value(), in_attention(kind.encoding)
        side, kv_side, carry = self.side_values(kind, layer, info, None if cache is None else cache.carry)
        positions = None if _indices_will_do(encoding, info) else info.positions
        segments = info.segments(kind.chunk, is_cached=cache is not None)
        return {
            **{"q": layer.q, "side": side, "positions": positions, "segment_ids": segments},
            **{"k": layer.k, "v": encoding.value(params, layer), "kv_side": kv_side},
            **{"kv_positions": positions, "kv_segment_ids": segments},
            "coordinates": info.coordinates if within.reads_coordinates else None,
            **{"encoding": within, "params": params if within is encoding else None},
            **{"is_causal": self.config.causal, "window": kind.window},
            **_softmax_options(self.config, self.sinks),
        }, None if cache is None else cache._replace(carry=carry)

    def __call__(
        self,
        layer: Layer,
        kind: LayerKind,
        info: TokenInfo,
        cache: LayerCache | None,
        key: PRNGKeyArray | None = None,
    ) -> tuple[Hidden, LayerCache | None]:
        arguments, cache = self.arguments(layer, kind, info, cache)
        if cache is None:
            return self.output(_attend(self.config, key, **arguments)), None
        heads, cache = cache.attend(arguments, self.config.attention)
        return self.output(heads), cache


def sinks(config: ModelConfig) -> nnx.Param | None:
    """A logit for each head to learn, with `model.sinks`."""
    return nnx.Param(jnp.zeros(config.heads, jnp.float32)) if config.sinks else None


def _softmax_options(config: ModelConfig, sinks: nnx.Param | None) -> dict[str, Any]:
    return {
        "scale": config.attention_scale,
        "soft_cap": config.attention_soft_cap,
        "sink_logits": None if sinks is None else sinks[...],
    }


def _attend(config: ModelConfig, key: PRNGKeyArray | None, **arguments: Any) -> Float[Array, "B T H D"]:
    """Attention, with dropout in training, which is when there is a key."""
    rate = 0.0 if key is None else config.attention_dropout
    return attention(**arguments, dropout_rate=rate, dropout_key=key, implementation=config.attention)


def _indices_will_do(encoding: Encoding, info: TokenInfo) -> bool:
    """Whether attention may have array indices, for which kernels have shortcuts, in place of positions.

    In packed rows the two differ. A user's claim of `shift_invariant` is then not enough: a check can only
    sample shifts, and no check has seen the encoding of an old run.
    """
    reads_positions = any(
        part.has(hook)
        for part in users_own(encoding)
        for hook in ("transform", "attend", "query", "key", "score")
    )
    is_safe = info.segment_ids is None or not reads_positions
    return info.consecutive and encoding.shift_invariant and is_safe


class SelfAttention(Projections, Attention):
    def __init__(self, config: ModelConfig, kind: LayerKind, key: PRNGKeyArray) -> None:
        # The encoding has a key of its own, so that it does not disturb the weights that all encodings share.
        (weights_key, encoding_key), width, head_width = (
            jax.random.split(key),
            config.width,
            config.head_width,
        )
        super().__init__(config, weights_key, width=width, head_width=head_width, value_width=head_width)
        self.encoding = nnx.Param(
            kind.encoding.init(encoding_key, num_heads=config.heads, head_dim=head_width, model_dim=width)
        )
        self.sinks = sinks(config)

    def project(self, x: Hidden, info: TokenInfo) -> Layer:
        q, k, v = self.heads(x)
        return Layer(x, q, k, v, info.positions, info.tags, info.layer, info.segment_ids)


class CrossAttention(Projections):
    """A decoder's attention to the encoder's states, with no encoding."""

    def __init__(self, config: ModelConfig, key: PRNGKeyArray) -> None:
        super().__init__(
            config, key, width=config.width, head_width=config.head_width, value_width=config.head_width
        )
        self.sinks = sinks(config)

    def keys_and_values(self, states: Hidden) -> list[Float[Array, "B S H_kv D"]]:
        return self.heads(states, ("key", "value"))

    def __call__(
        self, x: Hidden, info: TokenInfo, cache: LayerCache | None, key: PRNGKeyArray | None = None
    ) -> Hidden:
        (states, segment_ids), (q,) = info.encoder_output, self.heads(x, ["query"])
        k, v = self.keys_and_values(states) if cache is None else cache.source
        arguments = {"q": q, "k": k, "v": v, "segment_ids": info.documents, "kv_segment_ids": segment_ids}
        return self.output(
            _attend(self.config, key, **arguments, **_softmax_options(self.config, self.sinks))
        )


class Convolution(nnx.Module):
    """Mixes each channel over a token and those just before it in its segment. It starts as their mean."""

    def __init__(self, config: ModelConfig, size: int) -> None:
        require(config.causal, "conv(N) looks only behind, so it needs model.causal=true")
        self.norm = norm(config)
        self.taps = nnx.Param(jnp.full((size, config.width), config.init_scale / size))  # by lag

    def __call__(
        self, x: Hidden, info: TokenInfo, cache: LayerCache | None
    ) -> tuple[Hidden, LayerCache | None]:
        ids, length = info.documents, x.shape[1]
        x = jnp.where(ids[..., None] == 0, 0, self.norm(x))
        taps, earlier = self.taps[...], len(self.taps) - 1
        history = None if cache is None else cache.history
        whole = jnp.pad(x, [(0, 0), (earlier, 0), (0, 0)]) if history is None else jnp.hstack([history, x])
        whole_ids = jnp.pad(ids, [(0, 0), (earlier, 0)], "edge")

        def term(lag: int) -> Hidden:
            part = slice(earlier - lag, earlier - lag + length)
            earlier_tokens = jnp.where((whole_ids[:, part] == ids)[..., None], whole[:, part], 0)
            return earlier_tokens * broadcast_like(taps[lag], x)

        mixed = sum(map(term, range(1, len(taps))), term(0))
        return mixed, None if cache is None else cache._replace(history=whole[:, length:])


class MLP(nnx.Module):
    def __init__(
        self, config: ModelConfig, key: PRNGKeyArray, widths: tuple[int, int, int] | None = None
    ) -> None:
        """`widths` are those of the input, the hidden layer and the output, where they are not the config's."""
        rngs, (inputs, hidden, outputs) = (
            nnx.Rngs(key),
            widths or (config.width, config.hidden_width, config.width),
        )
        self.up = linear(config, inputs, hidden, rngs)
        self.down = linear(config, hidden, outputs, rngs, ends_branch=True)
        self.activation, is_gate = MLPS[config.mlp]
        self.gate = linear(config, inputs, hidden, rngs) if is_gate else None

    def __call__(self, x: Hidden) -> Hidden:
        hidden = sharding.constrain(self.up(x), "features")
        return self.down(
            self.activation(hidden) if self.gate is None else self.activation(self.gate(x)) * hidden
        )


class BlockOutput(NamedTuple):
    """What a caller does not keep costs nothing under `jax.jit`."""

    x: Hidden
    cache: LayerCache | None
    attention_inputs: Layer  # the normalised stream, and its queries, keys and values before any encoding
    attended: Hidden  # what attention gave


@dataclasses.dataclass(eq=False, repr=False)
class Block(nnx.Module):
    """Any convolution, self-attention, any attention to a source, and an MLP: each adds to the residual stream."""

    attention_norm: Any
    attention: Any
    mlp_norm: Any
    mlp: Any
    dropout: float
    convolution: Convolution | None = None
    source_norm: Any = None
    source: CrossAttention | None = None
    layout: Layout = LAYOUTS["pre_norm"]

    def __call__(
        self, x: Hidden, kind: LayerKind, info: TokenInfo, cache: LayerCache | None, key: PRNGKeyArray | None
    ) -> BlockOutput:
        inputs, attended = cast(tuple[Layer, Hidden], (None, None))  # until attention has run

        def attend(x: Hidden) -> Hidden:
            nonlocal inputs, attended, cache
            inputs = self.attention.project(x, info)
            attended, cache = self.attention(inputs, kind, info, cache, fold(key, 3))
            return attended

        def joined(x: Hidden, run: Callable[[Hidden], Hidden], norm: Any, number: int) -> Hidden:
            def add(x: Hidden, branch: Hidden) -> Hidden:
                x = sharding.constrain(x + dropout(branch, self.dropout, fold(key, number)), "residual")
                return checkpoint_name(x, remat.STREAM)

            return self.layout(x, Branch(run, norm, add, start))

        if self.convolution is not None:
            mixed, cache = self.convolution(x, info, cache)
            x += mixed
        start = x
        x = joined(x, attend, self.attention_norm, 0)
        if (source := self.source) is not None:
            x = joined(x, lambda x: source(x, info, cache, fold(key, 4)), self.source_norm, 2)
        return BlockOutput(joined(x, self.mlp, self.mlp_norm, 1), cache, inputs, attended)


def block(config: ModelConfig, kind: LayerKind, key: PRNGKeyArray, *, has_source: bool = False) -> Block:
    """The usual block. With `has_source` it is that of a translator's decoder."""
    attention_key, mlp_key = jax.random.split(key)

    def branch_norm() -> nnx.Module:
        return Sandwich(norm(config), norm(config)) if config.block == "sandwich" else norm(config)

    return Block(
        attention_norm=branch_norm(),
        attention=SelfAttention(config, kind, attention_key),
        mlp_norm=branch_norm(),
        mlp=MLP(config, mlp_key),
        dropout=config.dropout,
        convolution=Convolution(config, kind.conv) if kind.conv else None,
        source_norm=branch_norm() if has_source else None,
        source=CrossAttention(config, jax.random.fold_in(key, 2)) if has_source else None,
        layout=LAYOUTS[config.block],
    )


def norm(config: ModelConfig, width: int | None = None) -> nnx.RMSNorm | nnx.LayerNorm | OffsetRMSNorm:
    width, options = (
        width or config.width,
        dict[str, Any](epsilon=config.norm_epsilon, dtype=jnp.dtype(config.dtype)),
    )
    if config.norm == "layer":
        return nnx.LayerNorm(
            width, use_bias=config.bias, use_fast_variance=False, rngs=nnx.Rngs(0), **options
        )
    return (
        nnx.RMSNorm(width, rngs=nnx.Rngs(0), **options)
        if config.norm == "rms"
        else OffsetRMSNorm(width, **options)
    )


def dropout(x: Array, rate: float, key: PRNGKeyArray | None) -> Array:
    """Dropout in training, which is when there is a key."""
    if key is None or rate == 0:
        return x
    return jnp.where(jax.random.bernoulli(key, 1 - rate, x.shape), x / (1 - rate), 0)


def fold(key: PRNGKeyArray | None, number: int | Array) -> PRNGKeyArray | None:
    return None if key is None else jax.random.fold_in(key, number)


def linear(
    config: ModelConfig, inputs: int, outputs: int, rngs: nnx.Rngs, *, ends_branch: bool = False
) -> Linear:
    # As in GPT-2, what is added to the residual stream starts smaller the more branches there are.
    scale = config.init_scale * ((2 * config.layers) ** -0.5 if ends_branch else 1.0)
    return Linear(
        inputs,
        outputs,
        use_bias=config.bias,
        dtype=jnp.dtype(config.dtype),
        kernel_init=nnx.initializers.normal(scale),
        rngs=rngs,
    )
