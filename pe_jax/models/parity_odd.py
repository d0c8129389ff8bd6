"""A three-layer encoder with written-down weights that recognises Parity-Odd at every length.

A binary string is in the language if the ones at odd positions, counted from 1, are even in number. That three
layers suffice is the theorem of Zhang, Liu and Liang (Neural Networks 205). These weights are ours: one layer
to mark those ones, before the two with which Chiang and Cholak (arXiv 2202.12172) recognise parity.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from pe_jax.kernels.attention import attention

# The channels. With a first token, there are n tokens; k of them are marked, and i is a token's position.
ZERO, ONE, FIRST, I_OVER_N, COS_I_PI, K_OVER_N, ONE_OVER_N, AT_K, OUTPUT, MARK = range(WIDTH := 10)
HEADS, HEAD_WIDTH, HIDDEN = 2, 5, 3


class Weights(NamedTuple):
    """Of all three layers. There are no norms or biases."""

    query: Float[np.ndarray, "3 WIDTH HEADS HEAD_WIDTH"]
    key: Float[np.ndarray, "3 WIDTH HEADS HEAD_WIDTH"]
    value: Float[np.ndarray, "3 WIDTH HEADS HEAD_WIDTH"]
    out: Float[np.ndarray, "3 HEADS HEAD_WIDTH WIDTH"]
    up: Float[np.ndarray, "3 WIDTH HIDDEN"]
    down: Float[np.ndarray, "3 HIDDEN WIDTH"]


def weights() -> Weights:
    heads = 3, WIDTH, HEADS, HEAD_WIDTH
    shapes = heads, heads, heads, (3, HEADS, HEAD_WIDTH, WIDTH), (3, WIDTH, HIDDEN), (3, HIDDEN, WIDTH)
    w = Weights(*(np.zeros(shape, np.float32) for shape in shapes))

    # ReLU(ONE - COS_I_PI - 1) marks a one at an odd position. The three kinds of token sum to that 1.
    w.up[0, [ZERO, FIRST, COS_I_PI], 0], w.down[0, 0, MARK] = -1, 1

    # Uniform attention gives k / n and 1 / n. Three ReLUs then make a peak of 1 / n at position k.
    w.value[1, [MARK, FIRST], 0, [0, 1]], w.out[1, 0, [0, 1], [K_OVER_N, ONE_OVER_N]] = 1, 1
    w.up[1, K_OVER_N], w.up[1, I_OVER_N], w.up[1, ONE_OVER_N], w.down[1, :, AT_K] = (
        1,
        -1,
        [-1, 0, 1],
        [1, -2, 1],
    )

    # From the first token, one head favours even positions and the other odd. The one that sees more of the peak wins.
    w.query[2, FIRST, :, 0], w.key[2, COS_I_PI, :, 0] = HEAD_WIDTH**0.5, [1, -1]
    w.value[2, AT_K, :, 0], w.out[2, :, 0, OUTPUT] = 1, [1, -1]
    return w


@jax.jit
def logits(bits: Int[Array, "B T"], lengths: Int[Array, "B"]) -> Float[Array, "B"]:
    """At least 0 for each string that is in the language, where a string is the first `lengths` of its bits."""
    tokens = jnp.pad(bits, [(0, 0), (1, 0)], constant_values=FIRST)
    i, n = jnp.arange(tokens.shape[1])[None], lengths[:, None] + 1
    x = jax.nn.one_hot(tokens, WIDTH).at[..., I_OVER_N].set(i / n).at[..., COS_I_PI].set(1 - 2 * (i % 2))
    with jax.default_matmul_precision("highest"):  # the margin falls as 1 / n^2
        for query, key, value, out, up, down in zip(*weights(), strict=True):
            q, k, v = (jnp.tensordot(x, matrix, 1) for matrix in (query, key, value))
            x += jnp.tensordot(
                attention(q, k, v, segment_ids=(i < n).astype(jnp.int32), implementation="xla"), out, 2
            )
            x += jax.nn.relu(x @ up) @ down
    return x[:, 0, OUTPUT]
