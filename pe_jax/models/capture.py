"""The one way to look inside a model: its activations, one layer at a time."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from pe_jax.encodings.base import Layer, Params
from pe_jax.models.blocks import Block, Hidden, Placement
from pe_jax.models.config import LayerKind
from pe_jax.models.decoder import Decoder
from pe_jax.models.language import LanguageModel


class Captured(NamedTuple):
    """One layer's work on some sequences, each of which starts at position 0."""

    number: int  # from 0
    kind: LayerKind
    block: Block
    before: Hidden  # the residual stream
    after: Hidden
    inputs: Layer  # of attention: the normalised stream, and its queries, keys and values before any encoding

    @property
    def params(self) -> Params:
        """The encoding's."""
        return self.block.attention.encoding.get_value()


def layers(model: LanguageModel, tokens: Int[np.ndarray, "B T"]) -> Iterator[Captured]:
    """Runs the model on the active mesh. A layer's activations are freed when the caller lets go of them."""
    decoder = model.at_length(tokens.shape[1]).decoder
    decoder.check_length(tokens.shape[1])
    x = _input(decoder, np.asarray(tokens, np.int32))
    for number in range(decoder.config.layers):
        repeat, place = divmod(number, len(decoder.pattern))
        kind, before = decoder.pattern[place], x
        block, inputs, x = _layer(kind, decoder.stacks[place], repeat, x)
        yield Captured(number, kind, block, before, x, inputs)


@jax.jit
def _input(decoder: Decoder, tokens: Array) -> Hidden:
    return decoder.input(tokens, _placement(tokens))


@functools.partial(jax.jit, static_argnums=0)
def _layer(kind: LayerKind, stack: Block, repeat: Array, x: Hidden) -> tuple[Block, Layer, Hidden]:
    block, placement = jax.tree.map(lambda weight: weight[repeat], stack), _placement(x)
    inputs = block.attention.layer(block.attention_norm(x), placement)
    return block, inputs, block(x, kind, placement, None, None)[0]


def _placement(like: Array) -> Placement:
    return Placement(jax.lax.broadcasted_iota(jnp.int32, like.shape[:2], 1), None, consecutive=True)
