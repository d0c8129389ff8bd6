"""An encoder or a decoder with the head that labels a text, or a pair of texts."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from pe_jax.models import layers
from pe_jax.models.base import Model
from pe_jax.models.config import ModelConfig


class Classifier(Model):
    description = "a classifier"

    def __init__(
        self, config: ModelConfig, vocab_size: int, length: int, key: PRNGKeyArray, outputs: int
    ) -> None:
        super().__init__(config, vocab_size, length, jax.random.split(key)[0])
        self.head = nnx.Linear(self.body.width, outputs, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))

    def __call__(
        self,
        tokens: Int[Array, "B T"],
        is_separator: Bool[Array, "B T"],
        segment_ids: Int[Array, "B T"],
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, "B outputs"]:
        """Each row has separators before, between and after its texts, and then padding.

        An encoder has its own special tokens for them, and is read at the first. A decoder is read at the last.
        The second text of a pair has the second of `model.token_types`, if there is one.
        """
        config, specials = self.body.config, self.body.specials
        place, read = jnp.arange(tokens.shape[1])[None], segment_ids.sum(axis=1, keepdims=True) - 1
        if not config.causal:
            tokens = jnp.where(place == 0, specials.first, jnp.where(is_separator, specials.last, tokens))
            read = jnp.zeros_like(read)
        is_second = (jnp.cumsum(is_separator, axis=1) - is_separator.astype(int) > 1) & (
            config.token_types > 1
        )
        hidden = self.body(tokens, segment_ids=segment_ids, types=is_second.astype(jnp.int32), key=key)
        state = jnp.where((place == read)[..., None], hidden, 0).sum(axis=1).astype(jnp.float32)
        return self.head(layers.dropout(state, config.dropout, layers.fold(key, config.layers + 1)))
