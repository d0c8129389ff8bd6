"""An encoder with the head that fills in masked tokens."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from pe_jax.models import sharding
from pe_jax.models.language import LanguageModel, Pass

_STRIDE = 8  # between the tokens that are masked at once, when all are scored


class MaskedModel(LanguageModel):
    """Where a causal model gives a likelihood, this gives a pseudo-likelihood. The two do not compare."""

    is_causal = False

    def framed(self, tokens: Int[np.ndarray, "... T"]) -> Int[np.ndarray, "... T"]:
        """The special tokens take the places of the first and the last."""
        tokens = np.array(tokens, np.int32)
        tokens[..., 0], tokens[..., -1] = self.body.specials.first, self.body.specials.last
        return tokens

    def opened(self, document: Int[np.ndarray, "T"]) -> Int[np.ndarray, "length"]:
        return self.framed(np.append(document, 0))

    def passes(self, document: Int[np.ndarray, "T"], start: int) -> list[Pass]:
        """Each target is masked alone, with all the rest in view (Salazar et al., arXiv 1910.14659)."""
        inputs, mask = self.opened(document), self.body.specials.mask
        return [
            Pass(
                np.where(np.arange(len(inputs)) == place, mask, inputs), np.array([place]), document[[place]]
            )
            for place in range(start, len(document))
        ]

    def sequence_losses(self, sequences: Int[Array, "B T+1"]) -> Float[Array, "B T"]:
        """Every eighth token is masked at once, counting from the end. The first two make room, and get NaN."""
        specials, length = self.body.specials, sequences.shape[1] - 1
        targets = sharding.constrain(jnp.pad(sequences[:, 3:], [(0, 0), (1, 1)]), "tokens")
        place = jnp.arange(length)[None]

        def one(phase: Array) -> Array:
            is_masked = (length - place) % _STRIDE == phase
            tokens = jnp.where(is_masked, specials.mask, targets)
            tokens = jnp.where(
                place == 0, specials.first, jnp.where(place == length - 1, specials.last, tokens)
            )
            return jnp.where(is_masked, self.losses(self.body(tokens), targets), 0)

        losses = jax.lax.map(one, jnp.arange(_STRIDE)).sum(axis=0)
        return jnp.pad(losses[:, 1:-1], [(0, 0), (2, 0)], constant_values=jnp.nan)
