"""Models that predict tokens."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from pe_jax.data import per_token
from pe_jax.errors import require
from pe_jax.kernels.call import MASKED
from pe_jax.kernels.sharded import BATCH, CONTEXT, TENSOR
from pe_jax.models import blocks, cpu, sharding
from pe_jax.models.base import Model
from pe_jax.models.blocks import Hidden
from pe_jax.models.config import ModelConfig
from pe_jax.models.transformer import embedding
from pe_jax.models.variants import MLPS

_LOGITS_AT_ONCE = 2**25  # on one device


class Pass(NamedTuple):
    """One run of a model over `inputs`, whose states at `places` predict `targets`."""

    inputs: Int[np.ndarray, "length"]
    places: Int[np.ndarray, "count"]
    targets: Int[np.ndarray, "count"]


class Transform(nnx.Module):
    """What BERT has around its table of logits: a layer and a norm before it, and a bias after."""

    def __init__(self, config: ModelConfig, width: int, vocab_size: int, key: PRNGKeyArray) -> None:
        self.dense, self.norm = blocks.linear(config, width, width, nnx.Rngs(key)), blocks.norm(config, width)
        self.activation, self.bias = MLPS[config.mlp].function, nnx.Param(jnp.zeros(vocab_size, jnp.float32))

    def __call__(self, hidden: Hidden, unembed: Callable[[Hidden], Array]) -> Array:
        logits = unembed(self.norm(self.activation(self.dense(hidden))))
        return (
            logits
            + jnp.pad(self.bias[...].astype(logits.dtype), (0, logits.shape[2] - len(self.bias)))[None, None]
        )


class TokenModel(Model):
    """A model whose head gives a distribution over tokens."""

    def __init__(self, config: ModelConfig, vocab_size: int, length: int, key: PRNGKeyArray) -> None:
        body_key, head_key = jax.random.split(key)
        super().__init__(config, vocab_size, length, body_key)
        can_tie = self.body.width == config.width
        require(can_tie or not config.tie_embeddings, "this head is wider than the embeddings: untie them")
        self.unembed = (
            None if config.tie_embeddings else embedding(config, vocab_size, head_key, self.body.width)
        )
        sizes = self.body.width, vocab_size, jax.random.fold_in(head_key, 1)
        self.transform = Transform(config, *sizes) if config.output == "transformed" else None

    def logits(self, hidden: Hidden) -> Float[Array, "B T vocab_size"]:
        """Every logit, in float32. For long sequences see `losses`."""
        return self._padded_logits(hidden, self._table())[..., : self.vocab_size]

    def losses(
        self, hidden: Hidden, targets: Int[Array, "B T"], smoothing: float = 0.0
    ) -> Float[Array, "B T"]:
        """Each target's negative log-likelihood, holding a bounded number of logits in both directions.

        `smoothing` is the share of the target that is spread evenly over the vocabulary.
        """
        table = self._table()

        def of_chunk(chunk: tuple[Array, Array]) -> Array:
            logits = self._padded_logits(chunk[0], table)
            is_target = chunk[1][..., None] == jax.lax.broadcasted_iota(jnp.int32, logits.shape, 2)
            wanted = jnp.where(is_target, logits, 0).sum(axis=-1)
            if smoothing:
                wanted += smoothing * (
                    jnp.where(logits > MASKED, logits, 0).sum(axis=-1) / self.vocab_size - wanted
                )
            return jax.nn.logsumexp(logits, axis=-1) - wanted

        (batch, length), targets = targets.shape, per_token.ids(targets)
        needed = targets.size * len(table) / (_LOGITS_AT_ONCE * sharding.ways(*BATCH, CONTEXT, TENSOR))
        if needed <= 1:
            return of_chunk((hidden, targets))
        count = min(1 << int(needed).bit_length(), length)

        def in_chunks(x: Array) -> Array:  # each takes every nth token, and so is spread over all devices
            x = jnp.pad(x, [(0, 0), (0, -length % count), *[(0, 0)] * (x.ndim - 2)])
            return jnp.moveaxis(x.reshape(batch, -1, count, *x.shape[2:]), 2, 0)

        losses = jax.lax.map(jax.checkpoint(of_chunk), (in_chunks(hidden), in_chunks(targets)))
        return jnp.moveaxis(losses, 0, 2).reshape(batch, -1)[:, :length]

    def flops_per_token(self, length: int) -> float:
        return super().flops_per_token(length) + 2 * self.body.width * self.vocab_size

    def _table(self) -> Array:
        head = self.body.embed if self.unembed is None else self.unembed
        return sharding.constrain(head.embedding[...], "vocabulary")

    def _padded_logits(self, hidden: Hidden, table: Array) -> Array:
        # The cast is inside each chunk, so that the chunks' gradients are summed in float32.
        unembed = functools.partial(cpu.unembed, table=table.astype(self.body.config.dtype))
        logits = unembed(hidden) if self.transform is None else self.transform(hidden, unembed)
        if (cap := self.body.config.logit_soft_cap) is not None:
            logits = cap * jnp.tanh(logits / cap)
        if len(table) > self.vocab_size:
            logits = jnp.where(
                jax.lax.broadcasted_iota(int, logits.shape, 2) < self.vocab_size, logits, MASKED
            )
        return sharding.constrain(logits, "features")


class LanguageModel(TokenModel):
    """A causal model, which predicts the next token."""

    description = "a language model"
    is_causal = True

    def __init__(self, config: ModelConfig, vocab_size: int, length: int, key: PRNGKeyArray) -> None:
        advice = "must not see it: set model.causal=true" if self.is_causal else "needs model.causal=false"
        subject = "the next token" if self.is_causal else "masked tokens"
        require(config.causal == self.is_causal, f"a model that predicts {subject} {advice}")
        super().__init__(config, vocab_size, length, key)

    def framed(self, tokens: Int[np.ndarray, "... T"]) -> Int[np.ndarray, "... T"]:
        """A stretch of text as an input of the same length."""
        return tokens

    def opened(self, document: Int[np.ndarray, "T"]) -> Int[np.ndarray, "length"]:
        """A whole document, which starts with the separator, as an input. Its tokens keep their places."""
        return document

    def passes(self, document: Int[np.ndarray, "T"], start: int) -> list[Pass]:
        """What scores `document[start:]`."""
        return [Pass(document[:-1], np.arange(start - 1, len(document) - 1), document[start:])]

    def sequence_losses(self, sequences: Int[Array, "B T+1"]) -> Float[Array, "B T"]:
        """The loss of each token but the first, from inputs of T tokens."""
        tokens, targets = (sharding.constrain(x, "tokens") for x in (sequences[:, :-1], sequences[:, 1:]))
        hidden = self.body(self.inputs(tokens))
        return self.losses(hidden, targets) + self.extra_losses(hidden, targets)

    def objective(self, hidden: Hidden, targets: Int[Array, "B T"]) -> Float[Array, "B T"]:
        """What training lowers."""
        return self.losses(hidden, targets)

    def extra_losses(self, hidden: Hidden, targets: Int[Array, "B T"]) -> Float[Array, "B T"] | float:
        """What an evaluation adds to `losses`."""
        return 0.0

    def following(self, hidden: Hidden, tokens: Int[Array, "B T"]) -> Int[Array, "B T"]:
        """What the body is to read next, when each token has been chosen after its state."""
        return tokens
