"""An encoder and a decoder of the same blocks, which share one table of tokens."""

import dataclasses

import jax
from flax import nnx
from jaxtyping import Array, Int, PRNGKeyArray

from pe_jax.errors import require
from pe_jax.models import assembly, layers
from pe_jax.models.config import ModelConfig
from pe_jax.models.language import TokenModel
from pe_jax.models.layers import Hidden
from pe_jax.models.token_info import TokenInfo
from pe_jax.models.transformer import Transformer


class Translator(TokenModel):
    """`body` is the decoder. The encoder has as many layers, and the same encoding with parameters of its own."""

    description = "a translator"
    has_source = True

    def __init__(self, config: ModelConfig, vocab_size: int, length: int, key: PRNGKeyArray) -> None:
        require(config.causal, "model.causal cannot apply: a translator has an encoder and a decoder")
        for part in (part for kind in config.pattern(length) for part in kind.parts):
            is_usable = not (part.causal_only or part.stream_width)
            require(is_usable, f"{part} cannot serve both an encoder and a decoder")
        super().__init__(config, vocab_size, length, key)
        self.encoder = assembly.transformer(
            dataclasses.replace(config, causal=False), vocab_size, length, jax.random.fold_in(key, 2)
        )
        self.encoder.embed = nnx.data(None)  # type: ignore[assignment]

    @property
    def transformers(self) -> list[Transformer]:
        return [self.encoder, self.body]

    def encode(
        self, tokens: Int[Array, "B S"], segment_ids: Int[Array, "B S"], key: PRNGKeyArray | None = None
    ) -> Hidden:
        encoder = nnx.clone(self.encoder)
        encoder.embed = self.body.embed
        encoder.set_length(tokens.shape[1])
        return encoder(tokens, segment_ids=segment_ids, key=layers.fold(key, 2**20))

    def __call__(
        self,
        source: Int[Array, "B S"],
        source_segments: Int[Array, "B S"],
        tokens: Int[Array, "B T"],
        segment_ids: Int[Array, "B T"],
        key: PRNGKeyArray | None = None,
    ) -> Hidden:
        """The decoder's final states. Each segment sees the source's segment of the same number."""
        self.body.check_length(tokens.shape[1])
        memory = self.encode(source, source_segments, key), source_segments
        return self.body.run(
            tokens, TokenInfo.from_segments(tokens, segment_ids)._replace(encoder_output=memory), key=key
        )[0]

    def flops_per_token(self, length: int) -> float:
        """For a token of the target and one of the source."""
        config = self.body.config
        across = 4 * config.heads * config.head_width * length * config.layers
        return super().flops_per_token(length) + self.encoder.flops_per_token(length) + across
