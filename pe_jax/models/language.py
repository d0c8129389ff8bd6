"""A decoder with the head that predicts the next token."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from pe_jax.errors import require
from pe_jax.kernels.call import MASKED
from pe_jax.kernels.sharded import BATCH, CONTEXT, TENSOR
from pe_jax.models import sharding
from pe_jax.models.blocks import Hidden
from pe_jax.models.config import ModelConfig
from pe_jax.models.decoder import Decoder, embedding

_LOGITS_AT_ONCE = 2**25  # on one device


class LanguageModel(nnx.Module):
    def __init__(self, config: ModelConfig, vocab_size: int, length: int, key: PRNGKeyArray) -> None:
        require(config.causal, "a model that predicts the next token must not see it: set model.causal=true")
        decoder_key, head_key = jax.random.split(key)
        self.vocab_size, self.length = vocab_size, length  # what it was made for
        self.decoder = Decoder(config, vocab_size, length, decoder_key)
        self.unembed = None if config.tie_embeddings else embedding(config, vocab_size, head_key)

    def logits(self, hidden: Hidden) -> Float[Array, "B T vocab_size"]:
        """Every logit, in float32. For long sequences see `losses`."""
        return self._padded_logits(hidden, self._table())[..., : self.vocab_size]

    def losses(self, hidden: Hidden, targets: Int[Array, "B T"]) -> Float[Array, "B T"]:
        """Each target's negative log-likelihood, holding a bounded number of logits in both directions."""
        table = self._table()

        def of_chunk(chunk: tuple[Array, Array]) -> Array:
            logits = self._padded_logits(chunk[0], table)
            is_target = chunk[1][..., None] == jax.lax.broadcasted_iota(jnp.int32, logits.shape, 2)
            return jax.nn.logsumexp(logits, axis=-1) - jnp.where(is_target, logits, 0).sum(axis=-1)

        (batch, length), targets = targets.shape, targets.astype(jnp.int32)
        needed = targets.size * len(table) / (_LOGITS_AT_ONCE * sharding.ways(*BATCH, CONTEXT, TENSOR))
        if needed <= 1:
            return of_chunk((hidden, targets))
        count = min(1 << int(needed).bit_length(), length)

        def in_chunks(x: Array) -> Array:  # each takes every nth token, and so is spread over all devices
            x = jnp.pad(x, [(0, 0), (0, -length % count), *[(0, 0)] * (x.ndim - 2)])
            return jnp.moveaxis(x.reshape(batch, -1, count, *x.shape[2:]), 2, 0)

        losses = jax.lax.map(jax.checkpoint(of_chunk), (in_chunks(hidden), in_chunks(targets)))
        return jnp.moveaxis(losses, 0, 2).reshape(batch, -1)[:, :length]

    def at_length(self, length: int) -> "LanguageModel":
        """This model, sharing its weights, with its encodings fixed for sequences of `length` tokens."""
        model = nnx.clone(self)
        model.decoder.set_length(length)
        return model

    def project(self) -> None:
        self.decoder.project()

    def flops_per_token(self, length: int) -> float:
        return self.decoder.flops_per_token(length) + 2 * self.decoder.config.width * self.vocab_size

    def _table(self) -> Array:
        head = self.decoder.embed if self.unembed is None else self.unembed
        return sharding.constrain(head.embedding[...].astype(self.decoder.config.dtype), "vocabulary")

    def _padded_logits(self, hidden: Hidden, table: Array) -> Array:
        logits = jnp.einsum("btw,vw->btv", hidden, table, preferred_element_type=jnp.float32)
        if len(table) > self.vocab_size:
            logits = jnp.where(
                jax.lax.broadcasted_iota(int, logits.shape, 2) < self.vocab_size, logits, MASKED
            )
        return sharding.constrain(logits, "features")
