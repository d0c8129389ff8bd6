"""Fixed sinusoids added to the token embeddings."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array

from pe_jax.encodings import angles
from pe_jax.encodings.base import Encoding, Params
from pe_jax.errors import require, require_choice


@dataclasses.dataclass(frozen=True)
class Sinusoidal(Encoding):
    """Adds sin and cos of position * base^(-2i / width) to the input (Vaswani et al. 2017, arXiv 1706.03762).

    Attributes:
        base: The slowest frequency is nearly 1 / base.
        layout: "interleaved" alternates sines and cosines; "half" has all sines, then all cosines.
        scale_input: Whether to multiply the embeddings by sqrt(width) first, as the paper does. Without
            that, the sinusoids drown small initial embeddings.
    """

    base: float = 10_000.0
    layout: str = "interleaved"
    scale_input: bool = True

    shift_invariant = False

    def __post_init__(self) -> None:
        require(self.base > 0, f"Sinusoidal's base must be positive, not {self.base}")
        require_choice("layout", self.layout, ("interleaved", "half"))

    def input(self, params: Params, x: Array, positions: Array) -> Array:
        width = x.shape[-1]
        require(width % 2 == 0, f"Sinusoidal needs an even model width, not {width}")
        cos, sin = angles.cos_sin(positions, angles.geometric(self.base, width // 2))
        table = jnp.stack([sin, cos], axis=-1 if self.layout == "interleaved" else -2)
        gain = width**0.5 if self.scale_input else 1.0
        return gain * x + table.reshape(*positions.shape, width).astype(x.dtype)
