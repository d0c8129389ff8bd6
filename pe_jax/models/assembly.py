"""Chooses a transformer's parts to suit its config and its encodings, and refuses those that cannot go together."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx
from jaxtyping import PRNGKeyArray

from pe_jax.encodings.base import Encoding
from pe_jax.encodings.compose import Compose, walk
from pe_jax.encodings.extensions.base import Extension
from pe_jax.encodings.nope import NoPE, acts_within
from pe_jax.errors import require
from pe_jax.models import canon, layers, streams
from pe_jax.models.blocks import Block
from pe_jax.models.config import ModelConfig
from pe_jax.models.mixers import options
from pe_jax.models.mixers.attention import CrossAttention, SelfAttention
from pe_jax.models.mixers.base import Mixer
from pe_jax.models.mixers.convolution import Convolution
from pe_jax.models.mixers.delta import GatedDeltaNet, KimiDeltaAttention
from pe_jax.models.mixers.gated_conv import GatedConvolution
from pe_jax.models.pattern import LayerKind
from pe_jax.models.transformer import Parts, Transformer
from pe_jax.models.variants import LAYOUTS, NoNorm, Sandwich

_SOURCE_WEIGHTS, _CANON_WEIGHTS = 2, 3  # folded into a layer's key

# What may take the place of attention, by the class of its options.
MIXERS: dict[type[options.MixerOptions], Callable[..., Mixer]] = {
    options.Delta: GatedDeltaNet,
    options.KDA: KimiDeltaAttention,
    options.GatedConv: GatedConvolution,
}


def transformer(
    config: ModelConfig, vocab_size: int, length: int, key: PRNGKeyArray, has_source: bool = False
) -> Transformer:
    """A transformer for sequences of `length` tokens. With `has_source` it is a translator's decoder."""
    return Transformer(config, parts(config, length, has_source), vocab_size, key)


def parts(config: ModelConfig, length: int, has_source: bool = False) -> Parts:
    pattern = config.pattern(length)
    _check(config, pattern)
    if pattern[0].encoding.stream_width:
        return Parts(
            pattern, functools.partial(streams.block, config), streams.final_norm(config, pattern[0])
        )
    # A post-norm block ends with a norm already.
    final_norm = NoNorm(config.width) if config.block == "post_norm" else layers.norm(config)
    return Parts(pattern, functools.partial(_block, config, has_source), final_norm)


def add_to_global_layers(body: Transformer, added: Encoding) -> None:
    """Gives each layer that attends to the whole sequence one more encoding, which has no parameters.

    It is composed after the layer's own or, if it is an extension, wraps any but NoPE.
    """
    pattern = list(body.pattern)
    require(not pattern[0].encoding.stream_width, f"{pattern[0]} cannot be joined with {added}")
    for place, kind in enumerate(body.pattern):
        is_global = kind.attends and kind.window is None
        if not is_global or (isinstance(added, Extension) and kind.encoding == NoPE()):
            continue
        own = kind.encoding
        joined = dataclasses.replace(added, of=own) if isinstance(added, Extension) else Compose(own, added)
        pattern[place] = kind._replace(encoding=joined)
        _nest_parameters(body.stacks[place].attention)
        if place == 0:  # the body holds the parameters of the first layer's `input` hook
            _nest_parameters(body)
    body.pattern = tuple(pattern)


def _nest_parameters(owner: Any) -> None:
    """Lays its encoding's parameters out as those of the first of two parts."""
    owner.encoding = nnx.Param({"0": owner.encoding.get_value(), "1": {}})


def _block(config: ModelConfig, has_source: bool, kind: LayerKind, key: PRNGKeyArray) -> Block:
    layout = "pre_norm" if kind.mixer and kind.mixer.pre_norm else config.block

    def branch_norm() -> nnx.Module:
        return (
            Sandwich(layers.norm(config), layers.norm(config))
            if layout == "sandwich"
            else layers.norm(config)
        )

    mixer_key, mlp_key = jax.random.split(key)
    block = Block(
        attention_norm=branch_norm(),
        attention=_mixer(config, kind, mixer_key),
        mlp_norm=branch_norm(),
        mlp=layers.MLP(config, mlp_key, config.width, config.hidden_width, config.width),
        dropout=config.dropout,
        layout=LAYOUTS[layout],
        convolution=Convolution(config, kind.conv) if kind.conv else None,
        source_norm=branch_norm() if has_source else None,
        source=CrossAttention(config, jax.random.fold_in(key, _SOURCE_WEIGHTS)) if has_source else None,
    )
    if kind.canon is None:
        return block
    convolutions = canon.convolutions(config, kind.canon, block, jax.random.fold_in(key, _CANON_WEIGHTS))
    return canon.CanonBlock.around(block, convolutions)


def _mixer(config: ModelConfig, kind: LayerKind, key: PRNGKeyArray) -> Mixer:
    if kind.mixer is None:
        return SelfAttention(config, kind, key)
    return MIXERS[type(kind.mixer)](config, kind.mixer, key)


def _check(config: ModelConfig, pattern: tuple[LayerKind, ...]) -> None:
    first = pattern[0].encoding
    is_uniform = all(kind.encoding == first for kind in pattern)
    for place, kind in enumerate(pattern, 1):
        encoding = kind.encoding
        acts_on_input = encoding.has("input") or encoding.token_inputs
        last_layer = config.layers - len(pattern) + place
        has_stream = any(part.stream_width for part, _ in walk(encoding))
        require(
            encoding == first or not acts_on_input,
            f"{encoding} acts on the model's input, so it belongs in the first layer's encoding",
        )
        require(
            kind.attends or not (acts_within(encoding) or encoding.has("value")),
            f"{encoding} acts in attention, which a layer of {kind} does not have",
        )
        require(encoding.least_layers <= last_layer, f"{encoding} needs more than {config.layers} layers")
        require(config.causal or not encoding.causal_only, f"{encoding} needs model.causal=true")
        require(
            not has_stream or (first.stream_width and is_uniform),
            "an encoding with a stream of its own, such as streams, must be alone and in every layer",
        )
