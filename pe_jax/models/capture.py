"""Looks inside a model: it runs the forward pass a layer at a time, and keeps what each layer records."""

import logging
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from scipy import special

from pe_jax.encodings.base import Layer, Params
from pe_jax.encodings.walking import normalizes
from pe_jax.errors import require
from pe_jax.kernels import arguments, hooks, reference, regions
from pe_jax.kernels.call import MASKED, Operands, Options
from pe_jax.models import streams
from pe_jax.models.blocks import Block, BlockOutput
from pe_jax.models.language import LanguageModel
from pe_jax.models.layers import Hidden
from pe_jax.models.mixers.attention import Attention
from pe_jax.models.pattern import LayerKind
from pe_jax.models.token_info import TokenInfo
from pe_jax.models.transformer import run_layer

log = logging.getLogger(__name__)

_LOGITS_AT_ONCE = 2**24


class Captured(NamedTuple):
    """One layer's work on some sequences, each of which starts at position 0."""

    number: int  # from 0
    kind: LayerKind
    block: Block
    before: Hidden  # the residual stream
    after: Hidden
    inputs: Layer  # of attention: the normalised stream, and its queries, keys and values before any encoding
    is_unread: bool  # whether nothing reads, and so nothing trains, any stream of `after` but the first

    @property
    def mixer(self) -> Attention:
        return cast(Attention, self.block.attention)

    @property
    def params(self) -> Params:
        """The encoding's."""
        return self.mixer.encoding.get_value()

    def streams(self) -> list[tuple[int, str, Float[np.ndarray, "B T width"]]]:
        """Each named stream after this layer, numbered from 1. The first layer also gives its input, as 0."""
        width = self.kind.encoding.stream_width
        found = {(self.number + 1, name): x for name, x in streams.split(self.after, width).items()}
        if self.is_unread:
            found = dict(list(found.items())[:1])
        if self.number == 0:
            found = {(0, name): x for name, x in streams.split(self.before, width).items()} | found
        return [(number, name, np.asarray(x, np.float32)) for (number, name), x in found.items()]

    def logits(self, rows: Int[np.ndarray, "R"]) -> Iterator[tuple[np.ndarray, Float[np.ndarray, "B H r T"]]]:
        """The logits of the queries at `rows`, a few rows at a time and beside them. Hidden keys have -inf."""
        batch, length, heads, _ = self.inputs.q.shape
        size = min(max(_LOGITS_AT_ONCE // (batch * heads * length), 1), len(rows))
        for start in range(0, len(rows), size):
            part = rows[start : start + size]
            found = row_logits(self.kind, self.mixer, self.inputs, np.resize(part, size).astype(np.int32))
            yield part, np.asarray(found)[:, :, : len(part)]

    def attention(
        self, rows: Int[np.ndarray, "R"], *, with_sinks: bool = False
    ) -> Iterator[tuple[np.ndarray, Float[np.ndarray, "B H r T"]]]:
        """As `logits`, after the softmax. A row sums to 1, or `with_sinks` to its weights' real total."""
        sinks = self.mixer.sinks if with_sinks else None
        for part, logits in self.logits(rows):
            total = np.maximum(special.logsumexp(logits, axis=-1, keepdims=True), MASKED)  # of an empty row
            weights = np.exp(logits if with_sinks and not normalizes(self.kind.encoding) else logits - total)
            if sinks is not None:
                weights *= special.expit(total - np.asarray(sinks[...])[:, None, None])
            yield part, weights


def attending(model: LanguageModel, name: str = "The model") -> list[int]:
    """The numbers of the layers that have attention. It warns that the others are skipped, and raises if all are."""
    kinds = model.body.pattern * (model.body.config.layers // len(model.body.pattern))
    numbers = [number for number, kind in enumerate(kinds) if kind.attends]
    require(numbers, f"{name} has no layer with attention, which this needs")
    if skipped := [str(number) for number, kind in enumerate(kinds) if not kind.attends]:
        log.warning("%s has no attention in these layers, which are skipped: %s.", name, ", ".join(skipped))
    return numbers


def layers(model: LanguageModel, tokens: Int[np.ndarray, "B T"]) -> Iterator[Captured]:
    """Runs the model on the active mesh. A layer's activations are freed when the caller lets go of them."""
    model = model.at_length(tokens.shape[1])
    body = model.body
    body.check_length(tokens.shape[1])
    x, tags = _input(model, model.framed(tokens).astype(np.int32))
    for number in range(body.config.layers):
        repeat, place = divmod(number, len(body.pattern))
        kind, before = body.pattern[place], x
        block, (x, _, mixed) = _layer(kind, body.stacks[place], repeat, number, x, tags)
        is_unread = number == body.config.layers - 1 and body.width < x.shape[2]
        yield Captured(number, kind, block, before, x, mixed.inputs, is_unread)


@jax.jit
def _input(model: LanguageModel, tokens: Array) -> tuple[Hidden, Any]:
    x, info = model.body.input(model.inputs(tokens), TokenInfo.from_segments(tokens))
    return x, info.tags


@jax.jit(static_argnums=0)
def _layer(
    kind: LayerKind, stack: Block, repeat: Array, number: Array, x: Hidden, tags: Any
) -> tuple[Block, BlockOutput]:
    block = jax.tree.map(lambda weight: weight[repeat], stack)
    return block, run_layer(kind, block, number, x, TokenInfo.from_segments(x)._replace(tags=tags))


@jax.jit(static_argnums=0)
def row_logits(kind: LayerKind, attention: Attention, inputs: Layer, rows: Array) -> Float[Array, "B H R T"]:
    """The layer's own call of attention, for one query at a time."""
    call = attention.bind(inputs, kind, TokenInfo.from_segments(inputs.x))[0].keywords
    queries = {name: call[name] for name in ("q", "side", "positions", "segment_ids")}

    def one(row: Array) -> Array:
        query = jax.tree.map(lambda x: x[:, row, None], queries)
        options, operands = arguments.resolve(**call | query | {"offset": row})
        if options.encoding.has("attend"):
            return _implied_logits(options, operands)
        scores, mask = reference.logits(options, operands)
        return jnp.where(mask, scores, -jnp.inf)[:, :, 0]

    return jax.vmap(one, out_axes=2)(rows)


def _implied_logits(options: Options, operands: Operands) -> Float[Array, "B H S"]:
    """One query's, however the encoding makes its output.

    A key's weight is the length of the output's gradient in its value, which a rotation of the output leaves alone.
    """
    k = hooks.repeat_heads(operands.k, operands.q.shape[2]).astype(jnp.float32)

    def total(v: Array) -> tuple[Array, Any]:
        own = operands._replace(q=operands.q.astype(jnp.float32), k=k, v=v)
        out, lse = regions.attend(reference.attend, options, own)
        return out[..., 0].sum(), lse

    values = jnp.zeros((*k.shape[:3], operands.v.shape[3]))
    gradients, lse = jax.grad(total, has_aux=True)(values)
    log_weights = jax.nn.logsumexp(2 * jnp.log(jnp.abs(gradients)), axis=-1) / 2  # squares would underflow
    return (log_weights + lse).mT
