"""Fourier position embedding (Hua et al. 2024, arXiv 2412.17739), whose random coefficients are frozen.

pe-jax check --encoding examples/encodings/fope.py:FoPE
pe-jax train model.encoding=examples/encodings/fope.py:FoPE
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import pe_jax as pe
from pe_jax.encodings import angles


@dataclasses.dataclass(frozen=True)
class FoPE(pe.Encoding):
    """RoPE in which each pair of channels follows a Fourier series: its own frequency, and a little of the others.

    Frequencies that do not complete a turn within the training length are dropped, and their channels carry no
    position. Here all of a layer's heads share one set of coefficients.
    """

    train_length: int = 128
    noise: float = 0.3
    base: float = 10_000.0

    shift_invariant = False  # products of two different frequencies depend on where the tokens stand

    def init(self, key, *, num_heads, head_dim, model_dim=None):
        count = len(self._frequencies(head_dim))
        noise = self.noise / count**0.5 * jax.random.normal(key, (2, count, count))
        return {"cos": jnp.eye(count) + noise[0], "sin": jnp.eye(count) + noise[1]}

    def query(self, params, q, positions, context):
        params = jax.lax.stop_gradient(params)  # they are drawn once, stored with the run, and never trained
        cos, sin = angles.cos_sin(positions, self._frequencies(q.shape[1]))  # exact at any position
        unrotated = [(0, 0), (0, q.shape[1] // 2 - cos.shape[1])]
        cos = jnp.pad(cos @ params["cos"], unrotated, constant_values=1.0)
        sin = jnp.pad(sin @ params["sin"], unrotated)
        first, second = jnp.split(q, 2, axis=1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=1)

    def key(self, params, k, positions, context):
        return self.query(params, k, positions, context)

    def _frequencies(self, head_dim):
        frequencies = angles.geometric(self.base, head_dim // 2)
        return frequencies[frequencies > 2 * np.pi / self.train_length]
