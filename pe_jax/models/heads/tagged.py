"""Language models whose encoding reads syntactic tags. They learn to predict the tags too."""

from typing import Self

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from pe_jax.data import per_token
from pe_jax.encodings.base import NON_TERMINALS, TERMINALS
from pe_jax.errors import require_choice
from pe_jax.models import layers, sharding
from pe_jax.models.config import ModelConfig
from pe_jax.models.heads.masked import MaskedModel
from pe_jax.models.language import LanguageModel
from pe_jax.models.layers import Hidden
from pe_jax.models.token_info import TokenInfo

# The ways to score a decoder, each beside its name in results.
MODES = {
    "causal": "causal",  # its tags are its own guesses, from the prefix alone: a true likelihood
    "conditional": "conditional on the parse",  # which tells it of what follows: not a likelihood
    "joint": "joint bound",  # it pays for the parse's tags as well as the words: an upper bound on the loss
}

_BOTH_LOSSES = "the loss given the parse, plus that of the tags"


class TagHead(nnx.Module):
    """Logits for a terminal tag, of which the first is for having no tags, and for a non-terminal one."""

    def __init__(self, config: ModelConfig, inputs: int, key: PRNGKeyArray) -> None:
        rngs = nnx.Rngs(key)
        self.hidden = layers.linear(config, inputs, config.width, rngs)
        self.tags = layers.linear(config, config.width, 1 + TERMINALS + NON_TERMINALS, rngs)

    def __call__(self, x: Hidden) -> list[Float[Array, "B T classes"]]:
        return jnp.split(self.tags(jax.nn.gelu(self.hidden(x))).astype(jnp.float32), [1 + TERMINALS], axis=-1)

    def losses(self, x: Hidden, tags: Int[Array, "B T"]) -> Float[Array, "B T"]:
        labels = (tags - 1) // NON_TERMINALS + 1, (tags - 1) % NON_TERMINALS
        first, second = map(optax.softmax_cross_entropy_with_integer_labels, self(x), labels)
        return first + jnp.where(tags > 0, second, 0)

    def guess(self, x: Hidden) -> Int[Array, "B T"]:
        """Whether there is a tag is settled first, since the terminals split that chance between them."""
        first, second = self(x)
        has_tag = jax.nn.logsumexp(first[..., 1:], axis=-1) > first[..., 0]
        return jnp.where(has_tag, 1 + NON_TERMINALS * first[..., 1:].argmax(-1) + second.argmax(-1), 0)

    @property
    def flops_per_token(self) -> float:
        return 2.0 * (self.hidden.kernel.size + self.tags.kernel.size)


class TaggedDecoder(LanguageModel):
    """From each state it predicts the next token, and then from the two that token's tags."""

    trained_on = _BOTH_LOSSES

    def __init__(self, config: ModelConfig, vocab_size: int, length: int, key: PRNGKeyArray) -> None:
        super().__init__(config, vocab_size, length, key)
        self.mode, self.token_norm = "causal", layers.norm(config)
        self.tag_head = TagHead(config, 2 * config.width, jax.random.fold_in(key, 3))

    def in_mode(self, mode: str) -> Self:
        """This model, sharing its weights, to be scored in one of the `MODES`."""
        require_choice("way to score", mode, MODES)
        model = nnx.clone(self)
        model.mode = mode
        return model

    @property
    def given_inputs(self) -> tuple[str, ...]:
        return () if self.mode == "causal" else self.body.token_inputs

    def inputs(
        self, tokens: Int[Array, "B T"], segment_ids: Int[Array, "B T"] | None = None
    ) -> Int[Array, "B T"]:
        return tokens if self.given_inputs else _with_own_tags(self, tokens, segment_ids)

    def following(self, hidden: Hidden, tokens: Int[Array, "B T"]) -> Int[Array, "B T"]:
        return per_token.join(tokens, tags=self.tag_head.guess(self._with_token(hidden, tokens)))

    def objective(
        self, hidden: Hidden, targets: Int[Array, "B T"], weights: Float[Array, "B T"]
    ) -> Float[Array, ""]:
        return self.total_loss(hidden, targets, weights) + (weights * self._tag_losses(hidden, targets)).sum()

    def extra_losses(self, hidden: Hidden, targets: Int[Array, "B T"]) -> Float[Array, "B T"] | float:
        return self._tag_losses(hidden, targets) if self.mode == "joint" else 0.0

    def flops_per_token(self, length: int) -> float:
        return super().flops_per_token(length) + self.tag_head.flops_per_token

    def _tag_losses(self, hidden: Hidden, targets: Array) -> Array:
        return self.tag_head.losses(self._with_token(hidden, targets), per_token.get(targets, "tags"))

    def _with_token(self, hidden: Hidden, tokens: Array) -> Hidden:
        return jnp.concatenate([hidden, self.token_norm(self.body.embedded(tokens))], axis=-1)


class TaggedEncoder(MaskedModel):
    """It predicts the tags of a masked token that has any. It is always scored conditionally on the others'."""

    trained_on = _BOTH_LOSSES

    def __init__(self, config: ModelConfig, vocab_size: int, length: int, key: PRNGKeyArray) -> None:
        super().__init__(config, vocab_size, length, key)
        self.tag_head = TagHead(config, config.width, jax.random.fold_in(key, 3))

    def objective(
        self, hidden: Hidden, targets: Int[Array, "B T"], weights: Float[Array, "B T"]
    ) -> Float[Array, ""]:
        tags = per_token.get(targets, "tags")
        tag_losses = jnp.where(tags > 0, self.tag_head.losses(hidden, tags), 0)
        return self.total_loss(hidden, targets, weights) + (weights * tag_losses).sum()

    def flops_per_token(self, length: int) -> float:
        return super().flops_per_token(length) + self.tag_head.flops_per_token


def _with_own_tags(model: TaggedDecoder, tokens: Array, segment_ids: Array | None) -> Array:
    """The tokens with the tags that reading them one at a time would give. A segment's first has none.

    All are guessed at once from the last guesses, until none changes. A tag depends only on earlier ones, so each
    pass settles at least one more, and there is just one such fixed point. In practice few passes are needed.
    """
    info = TokenInfo.from_segments(tokens, segment_ids)
    can_tell = (info.positions > 0) & (info.documents > 0)

    def again(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        passes, _, known = state
        before = jnp.roll(model.body.run(known, info)[0], 1, axis=1)
        return passes + 1, known, jnp.where(can_tell, model.following(before, known), per_token.ids(known))

    def is_moving(state: tuple[Array, Array, Array]) -> Array:
        return (state[0] < tokens.shape[1]) & (state[1] != state[2]).any()

    start = jnp.int32(0), jnp.full(tokens.shape, -1, jnp.int32), per_token.ids(tokens)
    return sharding.constrain(jax.lax.while_loop(is_moving, again, start)[2], "tokens")
