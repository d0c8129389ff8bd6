"""Models that predict tokens."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from pe_jax.data import per_token
from pe_jax.errors import require
from pe_jax.kernels import chips
from pe_jax.models import cross_entropy, embeddings, layers, sharding
from pe_jax.models.base import Model
from pe_jax.models.config import ModelConfig
from pe_jax.models.layers import Hidden
from pe_jax.models.variants import MLPS

_LOGITS_AT_ONCE = 2**25  # on one CPU device


class Pass(NamedTuple):
    """One run of a model over `inputs`, whose states at `places` predict `targets`."""

    inputs: Int[np.ndarray, "length"]
    places: Int[np.ndarray, "count"]
    targets: Int[np.ndarray, "count"]


class Transform(nnx.Module):
    """What BERT has around its table of logits: a layer and a norm before it, and a bias after."""

    def __init__(self, config: ModelConfig, width: int, vocab_size: int, key: PRNGKeyArray) -> None:
        self.dense, self.norm = layers.linear(config, width, width, nnx.Rngs(key)), layers.norm(config, width)
        self.activation, self.bias = MLPS[config.mlp].function, nnx.Param(jnp.zeros(vocab_size, jnp.float32))

    def __call__(self, hidden: Hidden) -> Hidden:
        return self.norm(self.activation(self.dense(hidden)))


class TokenModel(Model):
    """A model whose head gives a distribution over tokens."""

    def __init__(self, config: ModelConfig, vocab_size: int, length: int, key: PRNGKeyArray) -> None:
        body_key, head_key = jax.random.split(key)
        super().__init__(config, vocab_size, length, body_key)
        can_tie = self.body.width == config.width
        require(can_tie or not config.tie_embeddings, "this head is wider than the embeddings: untie them")
        self.unembed = (
            None
            if config.tie_embeddings
            else embeddings.token_table(config, vocab_size, head_key, self.body.width)
        )
        sizes = self.body.width, vocab_size, jax.random.fold_in(head_key, 1)
        self.transform = Transform(config, *sizes) if config.output == "transformed" else None

    def logits(self, hidden: Hidden) -> Float[Array, "B T vocab_size"]:
        """Every logit, in float32. For long sequences see `losses`."""
        return cross_entropy.logits(self._options(), self._head(), self._head_input(hidden))

    def losses(self, hidden: Hidden, targets: Int[Array, "B T"]) -> Float[Array, "B T"]:
        """Each target's negative log-likelihood, holding a bounded number of logits."""
        return cross_entropy.losses(
            self._options(), self._head(), self._head_input(hidden), per_token.ids(targets)
        )

    def total_loss(
        self, hidden: Hidden, targets: Int[Array, "B T"], weights: Float[Array, "B T"], smoothing: float = 0.0
    ) -> Float[Array, ""]:
        """The weighted sum of the `losses`, which is cheaper to differentiate than they are.

        `smoothing` is the share of the target that is spread evenly over the vocabulary.
        """
        hidden, targets = self._head_input(hidden), per_token.ids(targets)
        return cross_entropy.total(self._options(smoothing), self._head(), hidden, targets, weights)

    def flops_per_token(self, length: int) -> float:
        return super().flops_per_token(length) + 2 * self.body.width * self.vocab_size

    def _options(self, smoothing: float = 0.0) -> cross_entropy.Options:
        # Each chunk rewrites the table's whole gradient, which for an accelerator takes longer than a small product.
        logits_at_once = _LOGITS_AT_ONCE * (1 if chips.current().platform == "cpu" else 4)
        return cross_entropy.Options(
            self.vocab_size, self.body.config.logit_soft_cap, smoothing, logits_at_once
        )

    def _head(self) -> cross_entropy.Head:
        embed = self.body.embed if self.unembed is None else self.unembed
        table = embed.embedding[...].astype(self.body.config.dtype)
        if self.transform is None:
            return cross_entropy.Head(table, None)
        bias = self.transform.bias[...].astype(jnp.float32)
        return cross_entropy.Head(table, jnp.pad(bias, (0, len(table) - len(bias))))

    def _head_input(self, hidden: Hidden) -> Hidden:
        return hidden if self.transform is None else self.transform(hidden)


class LanguageModel(TokenModel):
    """A causal model, which predicts the next token."""

    description = "a language model"
    is_causal = True

    def __init__(self, config: ModelConfig, vocab_size: int, length: int, key: PRNGKeyArray) -> None:
        advice = "must not see it: set model.causal=true" if self.is_causal else "needs model.causal=false"
        subject = "the next token" if self.is_causal else "masked tokens"
        require(config.causal == self.is_causal, f"a model that predicts {subject} {advice}")
        super().__init__(config, vocab_size, length, key)

    def __call__(
        self,
        tokens: Int[Array, "B T"],
        key: PRNGKeyArray | None = None,
        *,
        segment_ids: Int[Array, "B T"] | None = None,
    ) -> Float[Array, "B T vocab_size"]:
        """Every logit, in float32. A key turns dropout on."""
        return self.logits(self.body(tokens, segment_ids=segment_ids, key=key))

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

    def objective(
        self, hidden: Hidden, targets: Int[Array, "B T"], weights: Float[Array, "B T"]
    ) -> Float[Array, ""]:
        """What training lowers, as a weighted sum over the targets."""
        return self.total_loss(hidden, targets, weights)

    def extra_losses(self, hidden: Hidden, targets: Int[Array, "B T"]) -> Float[Array, "B T"] | float:
        """What an evaluation adds to `losses`."""
        return 0.0

    def following(self, hidden: Hidden, tokens: Int[Array, "B T"]) -> Int[Array, "B T"]:
        """What the body is to read next, when each token has been chosen after its state."""
        return tokens
