"""Cross-entropy over a table of tokens, a chunk of tokens at a time, so that all the logits never exist at once.

The products are in the model's dtype. The logits, and every sum over tokens or chunks, are in float32.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pe_jax.kernels import chips, softmax
from pe_jax.kernels.call import MASKED
from pe_jax.kernels.sharded import BATCH, CONTEXT, TENSOR
from pe_jax.models import cpu, sharding

Hidden = Float[Array, "B T width"]
PerToken = Float[Array, "B T"]


class Options(NamedTuple):
    vocab_size: int  # the table's later rows are padding
    soft_cap: float | None
    smoothing: float  # the share of each target that is spread evenly over the vocabulary
    logits_at_once: int  # on one device


class Head(NamedTuple):
    table: Float[Array, "rows width"]
    bias: Float[Array, "rows"] | None  # in float32


def logits(options: Options, head: Head, hidden: Hidden) -> Float[Array, "B T vocab_size"]:
    """Every logit, in float32."""
    products = cpu.unembed(hidden, sharding.constrain(head.table, "vocabulary"))
    return sharding.constrain(_from_products(options, products, head.bias), "features")[
        ..., : options.vocab_size
    ]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def losses(options: Options, head: Head, hidden: Hidden, targets: Int[Array, "B T"]) -> PerToken:
    """Each target's loss. Its gradient computes the logits a second time, which that of `total` does not."""
    table, chunks = sharding.constrain(head.table, "vocabulary"), _Chunks(options, head, targets)

    def of_chunk(chunk: tuple[Array, Array]) -> Array:
        hidden, targets = chunk
        return _softmax(options, _from_products(options, _products(hidden, table), head.bias), targets)[0]

    return chunks.join(lax.map(of_chunk, (chunks.split(hidden), chunks.split(targets))))


def _losses_forward(options: Options, *inputs: Array) -> tuple[PerToken, tuple]:
    return losses(options, *inputs), inputs


def _losses_backward(options: Options, inputs: tuple, d_losses: PerToken) -> tuple[Head, Hidden, None]:
    head, hidden, targets = inputs
    _, d_head, d_hidden = _losses_and_gradients(options, head, hidden, targets, d_losses)
    return d_head, d_hidden, None


losses.defvjp(_losses_forward, _losses_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def total(
    options: Options, head: Head, hidden: Hidden, targets: Int[Array, "B T"], weights: PerToken
) -> Float[Array, ""]:
    """The weighted sum of the losses.

    With the weights known, the forward pass takes each chunk's gradient while it has the logits. So both passes
    together need three products with the table.
    """
    return (weights * losses(options, head, hidden, targets)).sum()


def _total_forward(
    options: Options, head: Head, hidden: Hidden, targets: Array, weights: PerToken
) -> tuple[Array, tuple]:
    by_token, d_head, d_hidden = _losses_and_gradients(options, head, hidden, targets, weights)
    return (weights * by_token).sum(), (d_head, d_hidden, None, by_token)


def _total_backward(_: Options, gradients: tuple, d_total: Array) -> tuple:
    return jax.tree.map(lambda x: (d_total * x.astype(jnp.float32)).astype(x.dtype), gradients)


total.defvjp(_total_forward, _total_backward)


def _losses_and_gradients(
    options: Options, head: Head, hidden: Hidden, targets: Array, weights: PerToken
) -> tuple[PerToken, Head, Hidden]:
    """Each target's loss, and the gradients of their weighted sum."""
    table, chunks = sharding.constrain(head.table, "vocabulary"), _Chunks(options, head, targets)

    def of_chunk(sums: Head, chunk: tuple[Array, Array, Array]) -> tuple[Head, Any]:
        hidden, targets, weights = chunk
        logits, pull_back = jax.vjp(
            functools.partial(_from_products, options), _products(hidden, table), head.bias
        )
        by_token, d_logits = _softmax(options, logits, targets)
        d_products, d_bias = pull_back(weights[..., None] * d_logits)
        d_products = d_products.astype(table.dtype)
        d_hidden = jnp.einsum("bcnv,vw->bcnw", d_products, table)
        d_table = cpu.transposed_product(hidden, d_products)
        sums = jax.tree.map(jnp.add, sums, Head(sharding.constrain(d_table, "logits"), d_bias))
        return sums, (by_token, d_hidden)

    # Each device sums the table's gradient over its own tokens, and the devices' sums meet once, at the end.
    d_table = sharding.constrain(jnp.zeros((*chunks.shards, *table.T.shape), jnp.float32), "logits")
    zeros = Head(d_table, jax.tree.map(jnp.zeros_like, head.bias))
    scanned = chunks.split(hidden), chunks.split(targets), chunks.split(weights)
    sums, (by_token, d_hidden) = lax.scan(of_chunk, zeros, scanned)
    d_table = sharding.constrain(sums.table.astype(table.dtype).sum((0, 1), dtype=table.dtype).T, "embed")
    return chunks.join(by_token), Head(d_table, sums.bias), chunks.join(d_hidden)


def _products(hidden: Float[Array, "b c n width"], table: Array) -> Float[Array, "b c n rows"]:
    products = jnp.einsum("bcnw,vw->bcnv", hidden, table, preferred_element_type=jnp.float32)
    return sharding.constrain(products, "logits")


def _from_products(options: Options, products: Array, bias: Array | None) -> Array:
    """The logits. Those of the table's padding are masked."""
    logits = products if bias is None else products + lax.broadcast_to_rank(bias, products.ndim)
    if options.soft_cap is not None:
        logits = options.soft_cap * jnp.tanh(logits / options.soft_cap)
    if logits.shape[-1] > options.vocab_size:
        logits = jnp.where(_token_ids(logits) < options.vocab_size, logits, MASKED)
    return logits


def _softmax(options: Options, logits: Array, targets: Array) -> tuple[Array, Array]:
    """Each target's loss, and its gradient with respect to the logits."""
    ids = _token_ids(logits)
    is_target = ids == targets[..., None]
    wanted = jnp.where(is_target, 1 - options.smoothing, 0.0)
    if options.smoothing:
        wanted += jnp.where(ids < options.vocab_size, options.smoothing / options.vocab_size, 0.0)
    peak, total = _peak_and_sum(logits)
    chances = jnp.exp(logits - peak[..., None]) * (1 / total[..., None])
    return peak + jnp.log(total) - (wanted * logits).sum(axis=-1), chances - wanted


def _peak_and_sum(logits: Array) -> tuple[Array, Array]:
    """The greatest logit, and the sum of exp(logit - peak). A GPU waits for memory, so it finds both at once."""
    if chips.current().platform != "gpu":
        peak = softmax.row_max(logits)
        return peak, jnp.exp(logits - peak[..., None]).sum(axis=-1)

    def merge(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
        (left_peak, left_sum), (right_peak, right_sum) = left, right
        peak = jnp.maximum(left_peak, right_peak)
        return peak, left_sum * jnp.exp(left_peak - peak) + right_sum * jnp.exp(right_peak - peak)

    nothing = jnp.float32(MASKED), jnp.float32(0)
    return lax.reduce((logits, jnp.ones_like(logits)), nothing, merge, [logits.ndim - 1])


def _token_ids(logits: Array) -> Array:
    return lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim - 1)


class _Chunks:
    """Cuts the tokens that each device holds into equal chunks, so that no token changes its device."""

    def __init__(self, options: Options, head: Head, targets: Int[Array, "B T"]) -> None:
        ways = sharding.ways(*BATCH), sharding.ways(CONTEXT)
        self.shards = tuple(1 if size % n else n for size, n in zip(targets.shape, ways, strict=True))
        self.shard_shape = tuple(size // n for size, n in zip(targets.shape, self.shards, strict=True))
        self.tokens = math.prod(self.shard_shape)  # on one device
        rows = len(head.table) / sharding.ways(TENSOR)
        needed = min(math.ceil(self.tokens * rows / options.logits_at_once), self.tokens)
        self.count = 1 << max(needed - 1, 0).bit_length()
        self.size = math.ceil(self.tokens / self.count)

    def split(self, x: Array) -> Array:
        """[B, T, ...] -> [chunks, shards of the batch, shards of the length, tokens, ...], padded with zeros."""
        (b, c), (batch, length), rest = self.shards, self.shard_shape, x.shape[2:]
        x = x.reshape(b, batch, c, length, *rest).swapaxes(1, 2).reshape(b, c, self.tokens, *rest)
        x = jnp.pad(x, [(0, 0), (0, 0), (0, -self.tokens % self.count), *[(0, 0)] * len(rest)])
        return jnp.moveaxis(x.reshape(b, c, self.count, self.size, *rest), 2, 0)

    def join(self, x: Array) -> Array:
        """The inverse of `split`."""
        (b, c), (batch, length), rest = self.shards, self.shard_shape, x.shape[4:]
        x = jnp.moveaxis(x, 0, 2).reshape(b, c, self.count * self.size, *rest)[:, :, : self.tokens]
        return x.reshape(b, c, batch, length, *rest).swapaxes(1, 2).reshape(b * batch, c * length, *rest)
