"""The model under evaluation."""

import dataclasses
from collections.abc import Callable, Sequence

from pe_jax.data.prepared.tagging import Tagger
from pe_jax.data.tokenizers import Tokenizer, Tokens
from pe_jax.errors import require
from pe_jax.models.language import LanguageModel


@dataclasses.dataclass(frozen=True)
class LoadedModel:
    """A model with its weights, beside what an evaluation needs to give it text."""

    name: str
    model: LanguageModel
    tokenizer: Tokenizer
    train_length: int
    stop_tokens: tuple[int, ...] = ()  # that end a generation, in place of the separator
    tagger: Callable[[], Tagger] | None = None  # for a model that needs a parse

    def documents(self, texts: Sequence[str]) -> list[Tokens]:
        """Each text as the separator and its tokens, with tags if the model needs a parse."""
        encoder = self.tagger() if self.tagger else self.tokenizer
        return [self.tokenizer.opened(tokens) for tokens in encoder.encode_batch(list(texts))]

    def require_causal(self) -> None:
        require(
            self.model.is_causal,
            f"{self.name} is an encoder, and this needs a model that predicts what follows",
        )
