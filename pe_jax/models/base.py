"""What every model has: a transformer, under a head that its task owns."""

from typing import ClassVar, Self

from flax import nnx
from jaxtyping import Array, Int, PRNGKeyArray

from pe_jax.errors import require
from pe_jax.models import assembly
from pe_jax.models.config import ModelConfig
from pe_jax.models.transformer import Transformer


class Model(nnx.Module):
    """A model for sequences of `length` tokens. Its encodings may reach further."""

    description = "a model"  # for messages
    trained_on = "the task's loss"  # what a run's `loss` is
    has_source: ClassVar[bool] = False  # whether the body also attends to an encoder's states

    def __init__(self, config: ModelConfig, vocab_size: int, length: int, key: PRNGKeyArray) -> None:
        for kind in config.pattern(length):  # a translator's encoder may have these, to match its decoder
            require(
                config.causal or not (kind.mixer or kind.canon),
                f"{kind} looks only behind, so it needs model.causal=true",
            )
        self.vocab_size, self.length = vocab_size, length
        self.body = assembly.transformer(config, vocab_size, length, key, self.has_source)

    @property
    def transformers(self) -> list[Transformer]:
        return [self.body]

    @property
    def given_inputs(self) -> tuple[str, ...]:
        """The names of the per-token inputs that an evaluation must give it."""
        return self.body.token_inputs

    def inputs(
        self, tokens: Int[Array, "B T"], segment_ids: Int[Array, "B T"] | None = None
    ) -> Int[Array, "B T"]:
        """What an evaluation gives the body to read."""
        return tokens

    def at_length(self, length: int) -> Self:
        """This model, sharing its weights, with its encodings fixed for sequences of `length` tokens."""
        model = nnx.clone(self)
        model.body.set_length(length)
        return model

    def suited_to(self, other: "Model") -> Self:
        """This model, with its weights as `other` is to start from them."""
        return self

    def project(self) -> None:
        """Moves constrained parameters back into range."""
        for transformer in self.transformers:
            transformer.project()

    def flops_per_token(self, length: int) -> float:
        """The cost of a forward pass."""
        return self.body.flops_per_token(length)
