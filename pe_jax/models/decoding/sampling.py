"""Choosing each row's next token from its logits."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from pe_jax.errors import require
from pe_jax.models import sharding
from pe_jax.models.language import LanguageModel
from pe_jax.models.layers import Hidden


@dataclasses.dataclass(frozen=True)
class Sampling:
    """How the next token is chosen.

    Attributes:
        temperature: Divides the logits. 0 is greedy.
        top_k: Keeps only this many of the likeliest tokens, and any that tie with the last.
        top_p: Then keeps the fewest likeliest tokens whose probabilities reach this sum.
    """

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None

    def __post_init__(self) -> None:
        require(0 <= self.temperature < np.inf, f"the temperature must be 0 or more, not {self.temperature}")
        require(self.top_k is None or self.top_k > 0, f"top-k must be positive, not {self.top_k}")
        require(self.top_p is None or 0 < self.top_p <= 1, f"top-p must be in (0, 1], not {self.top_p}")
        require(
            self.temperature > 0 or (self.top_k is None and self.top_p is None),
            "top-k and top-p have no effect on greedy decoding: give a temperature above 0",
        )

    def choose(self, logits: Float[Array, "vocab_size"], key: PRNGKeyArray) -> Int[Array, ""]:
        if self.temperature == 0:
            return logits.argmax()
        logits = (logits - logits.max()) / self.temperature
        if self.top_k is not None:
            least = jax.lax.top_k(logits, min(self.top_k, len(logits)))[0][-1]
            logits = jnp.where(logits >= least, logits, -jnp.inf)
        if self.top_p is not None:
            ranked = jnp.sort(logits, descending=True)
            shares = jax.nn.softmax(ranked)
            least = ranked.min(where=jnp.cumsum(shares) - shares < self.top_p, initial=0.0)
            logits = jnp.where(logits >= least, logits, -jnp.inf)
        return jax.random.categorical(key, logits)


@jax.jit(static_argnums=2)
def next_tokens(
    model: LanguageModel,
    hidden: Hidden,
    sampling: Sampling,
    seed: int,
    steps: Int[np.ndarray, "B"] | int,
    rows: Int[np.ndarray, "B"] | None = None,
) -> Array:
    """A row's random key follows from its step and its number, which by default is its place in the batch."""

    def key_for(step: Array, row: Array) -> PRNGKeyArray:
        return jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), step), row)

    numbers = jnp.arange(len(hidden)) if rows is None else jnp.asarray(rows)
    keys = jax.vmap(key_for)(jnp.broadcast_to(steps, len(hidden)), numbers)
    chosen = jax.vmap(sampling.choose)(model.logits(hidden[:, -1:])[:, 0], keys)
    return sharding.constrain(model.following(hidden[:, -1:], chosen[:, None]), "everywhere")
