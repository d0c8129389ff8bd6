"""RoPE with an exponential decay for each frequency."""

import dataclasses
from typing import Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from pe_jax.encodings.base import Context, Encoding, Params
from pe_jax.encodings.limits import LONGEST, require_at_most
from pe_jax.encodings.rope import RoPE
from pe_jax.errors import require
from pe_jax.values import BY_LENGTH

# In units of `scale_base`. The fastest pair's factor is e^60 this far from the centre; float32 ends at e^88.
_REACH = 48


@dataclasses.dataclass(frozen=True)
class XPos(Encoding):
    """Interleaved RoPE whose pair i decays by z_i^(lag / scale_base) (Sun et al. 2022, arXiv 2212.10554).

    z_i = (2i + 0.4 D) / (1.4 D). Queries and keys carry reciprocal factors, which overflow far from
    `centre`, so the length is limited: to 49,152 at the default `scale_base`, once centred.

    Attributes:
        base: RoPE's base.
        scale_base: The lag over which pair i decays by z_i.
        centre: The position where both factors are 1. It changes only rounding; `at_length` sets it.
    """

    base: float = 10_000.0
    scale_base: int = 512
    centre: int = dataclasses.field(default=0, kw_only=True, metadata=BY_LENGTH)

    fits_float16 = False
    causal_only = True

    def __post_init__(self) -> None:
        require_at_most("xpos", self, scale_base=LONGEST)
        require(self.base > 0 and self.scale_base > 0, f"the options of {self} must be positive")
        reach = _REACH * self.scale_base
        require(0 <= self.centre <= reach, f"XPos's centre must be from 0 to {reach}, not {self.centre}")

    @property
    def max_length(self) -> int:
        return self.centre + _REACH * self.scale_base

    def at_length(self, length: int) -> Self:
        steps = -(-length // (2 * self.scale_base))  # in whole steps, so that nearby lengths share a program
        return dataclasses.replace(self, centre=min(steps, _REACH) * self.scale_base)

    def query(self, params: Params, q: Array, positions: Array, context: Context) -> Array:
        return self._rope.query({}, q, positions, context) * self._decay(positions - self.centre, q.shape[-1])

    def key(self, params: Params, k: Array, positions: Array, context: Context) -> Array:
        return self._rope.key({}, k, positions, context) * self._decay(self.centre - positions, k.shape[-1])

    @property
    def _rope(self) -> RoPE:
        return RoPE(self.base, "interleaved")

    def _decay(self, steps: Array, width: int) -> Array:
        z = (np.arange(width) // 2 * 2 + 0.4 * width) / (1.4 * width)
        rates = (np.log(z) / self.scale_base).astype(np.float32)
        return jnp.exp(steps.astype(jnp.float32)[:, None] * rates[None])
