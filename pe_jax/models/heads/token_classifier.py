"""An encoder or a decoder with a linear head on every token, for a user's own task."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from pe_jax.models.base import Model
from pe_jax.models.config import ModelConfig


class TokenClassifier(Model):
    description = "the model of a task of your own"

    def __init__(
        self, config: ModelConfig, vocab_size: int, length: int, key: PRNGKeyArray, outputs: int
    ) -> None:
        super().__init__(config, vocab_size, length, key)
        self.head = nnx.Linear(self.body.width, outputs, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))

    def __call__(
        self,
        tokens: Int[Array, "B T"],
        key: PRNGKeyArray | None = None,
        *,
        segment_ids: Int[Array, "B T"] | None = None,
    ) -> Float[Array, "B T outputs"]:
        return self.head(self.body(tokens, segment_ids=segment_ids, key=key).astype(jnp.float32))
