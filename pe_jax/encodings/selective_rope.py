"""RoPE whose steps depend on the data."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from pe_jax.encodings import angles, convolution
from pe_jax.encodings.axial_rope import rotated
from pe_jax.encodings.base import Encoding, Layer, Params, Prepared, Vectors
from pe_jax.encodings.limits import require_at_most
from pe_jax.encodings.numerics import finite
from pe_jax.errors import UserError, require, require_positive


@dataclasses.dataclass(frozen=True)
class SelectiveRoPE(Encoding):
    """Each token chooses how far each pair of channels turns (Movahedi et al. 2025, arXiv 2511.17388).

    Pair i, of channels i and i + D/2, has the angle base^(-2i/D) times the running sum of f_i. To make f, each head's
    share of the layer's input is brought to unit length, and passes a map of low rank and a short convolution.
    Where f is 1, this is RoPE.

    Attributes:
        base: Of the fixed frequencies.
        rank: Of the map to f.
        conv: How many tokens the convolution mixes.
    """

    base: float = 500_000.0
    rank: int = 32
    conv: int = 4

    causal_only = True
    reads_coordinates = False

    def __post_init__(self) -> None:
        require_positive("selective_rope", self, "base", "rank", "conv")
        require_at_most("selective_rope", self, rank=2**12, conv=2**6)

    def init(
        self, key: PRNGKeyArray, *, num_heads: int, head_dim: int, model_dim: int | None = None
    ) -> Params:
        if model_dim is None:
            raise UserError(
                "SelectiveRoPE computes its angles from the layer's input: pass model_dim to init"
            )
        require(head_dim % 2 == 0, f"{self} turns pairs of channels, so a head cannot be {head_dim} wide")
        sizes = {"rank": self.rank, "size": self.conv, "heads": num_heads, "width": head_dim // 2}
        return convolution.init(key, model_dim=model_dim, **sizes)

    def prepare(self, params: Params, layer: Layer, carry: Any = None) -> Prepared:
        x, (history, reached) = finite(layer.x), carry or (None, None)
        heads, width = layer.q.shape[2], x.shape[2]
        owners = np.arange(width) * heads // width
        squares = jnp.dot(x * x, np.eye(heads, dtype=np.float32)[owners], precision="highest")
        f, history = convolution.apply(
            params, x * jax.lax.rsqrt(squares + 1e-12)[..., owners], layer, history
        )
        angle = _running(f * angles.geometric(self.base, f.shape[3]).astype(np.float32)[None, None, None])
        if reached is not None:
            angle += reached[:, None]
        return Prepared({"angle": angle}, {"angle": angle}, (history, angle[:, -1] % (2 * np.pi)))

    def transform(self, params: Params, q: Vectors, k: Vectors) -> tuple[Vectors, Vectors]:
        q, k = (rotated(each._replace(side={}), each.side["angle"], "half") for each in (q, k))
        return q, k


def _running(steps: Float[Array, "B T H F"]) -> Float[Array, "B T H F"]:
    """The running sum, less whole turns. It is taken in integers that wrap, so it stays precise far out."""
    turns = jax.lax.stop_gradient(steps) / (2 * np.pi)
    units = 2 * jnp.round((turns - jnp.round(turns)) * 2.0**31).astype(jnp.int32)
    exact = jnp.cumsum(units, axis=1).astype(jnp.float32) * np.float32(2 * np.pi / 2.0**32)
    return exact + jnp.cumsum(steps - jax.lax.stop_gradient(steps), axis=1)
