"""Attention with linear biases."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from pe_jax.encodings.base import Context, Encoding, Params, Tokens


@dataclasses.dataclass(frozen=True)
class ALiBi(Encoding):
    """Subtracts slope * distance, with a fixed slope for each head (Press et al. 2022, arXiv 2108.12409)."""

    def score(self, params: Params, logits: Array, rows: Tokens, cols: Tokens, context: Context) -> Array:
        slope = jnp.asarray(slopes(context.num_heads), jnp.float32)[context.head]
        return logits - slope * jnp.abs((rows.positions - cols.positions).astype(jnp.float32))


def slopes(num_heads: int) -> Float[np.ndarray, "num_heads"]:
    """A geometric series over the largest power of two of the heads; the rest fall between its terms.

    >>> np.log2(slopes(6)).tolist()
    [-2.0, -4.0, -6.0, -8.0, -1.0, -3.0]
    """
    count = 2 ** (num_heads.bit_length() - 1)
    steps = np.concatenate([np.arange(count) + 1.0, np.arange(num_heads - count) + 0.5])
    return 2.0 ** (-8 * steps / count)
