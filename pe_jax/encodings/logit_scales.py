"""Factors on the logits, which keep attention sharp as the keys grow in number.

Each multiplies the queries, so a bias is not scaled. Compose one after the encoding that it is to scale.
"""

import dataclasses
import math
from typing import Self

import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from pe_jax.encodings.base import Context, Encoding, Params
from pe_jax.encodings.limits import require_at_most
from pe_jax.encodings.numerics import clamp
from pe_jax.errors import require, require_positive
from pe_jax.values import BY_LENGTH

__all__ = ["ConstantScale", "DroPEScale", "Llama4Scale", "SwanScale", "Temperature"]


@dataclasses.dataclass(frozen=True)
class ConstantScale(Encoding):
    """Multiplies every logit by `factor` (Wang et al. 2024, arXiv 2404.12224).

    Attributes:
        factor: Above 1, it sharpens attention.
    """

    factor: float = 1.2

    def __post_init__(self) -> None:
        require_positive("scale", self, "factor")

    def query(self, params: Params, q: Array, positions: Array, context: Context) -> Array:
        return q * self.factor


@dataclasses.dataclass(frozen=True)
class SwanScale(Encoding):
    """Multiplies the logits of the query at n by the logarithm of `base` + n to that base (arXiv 2504.08719).

    Attributes:
        base: The paper fits it and does not print it, so the default is ours.
    """

    base: float = 1024.0

    shift_invariant = False

    def __post_init__(self) -> None:
        require(self.base > 1, f"swan.base must be over 1, not {self.base}")

    def query(self, params: Params, q: Array, positions: Array, context: Context) -> Array:
        return q * (jnp.log(self.base + positions.astype(jnp.float32)) / math.log(self.base))[:, None]


@dataclasses.dataclass(frozen=True)
class Llama4Scale(Encoding):
    """Multiplies the logits of the query at n by 1 + factor * ln(1 + floor((n + 1) / original_length)).

    Attributes:
        factor: How fast the logits grow.
        original_length: The positions between one step of growth and the next.
    """

    factor: float = 0.1
    original_length: int = 8192

    shift_invariant = False

    def __post_init__(self) -> None:
        require_at_most("llama4", self, original_length=2**30)
        require_positive("llama4", self, "factor", "original_length")

    def query(self, params: Params, q: Array, positions: Array, context: Context) -> Array:
        whole = (positions + 1) // self.original_length
        return q * (1 + self.factor * jnp.log1p(whole.astype(jnp.float32)))[:, None]


@dataclasses.dataclass(frozen=True)
class DroPEScale(Encoding):
    """Multiplies every logit of n tokens by 1 + factor * ln(n / original_length), if that is over 1 (arXiv 2512.12167).

    Attributes:
        factor: The paper fits 0.103 for SmolLM, and 0.412 for a model of its own.
        original_length: The training length.
        length: n, which `at_length` sets.
    """

    factor: float = 0.103
    original_length: int = 1024
    length: int = dataclasses.field(default=1, kw_only=True, metadata=BY_LENGTH)

    def __post_init__(self) -> None:
        require_positive("drope", self, "factor", "original_length", "length")

    def at_length(self, length: int) -> Self:
        return dataclasses.replace(self, length=length if length > self.original_length else 1)

    def query(self, params: Params, q: Array, positions: Array, context: Context) -> Array:
        return q * (1 + self.factor * math.log(max(self.length / self.original_length, 1)))


@dataclasses.dataclass(frozen=True)
class Temperature(Encoding):
    """Multiplies each head's logits by a learned factor: its inverse temperature (arXiv 2404.12224).

    Attributes:
        initial: Where every factor starts.
        minimum: The least that one can become.
    """

    initial: float = 1.2
    minimum: float = 1.0

    def __post_init__(self) -> None:
        require(0 <= self.minimum <= self.initial, f"{self} needs 0 <= minimum <= initial")

    def init(
        self, key: PRNGKeyArray, *, num_heads: int, head_dim: int, model_dim: int | None = None
    ) -> Params:
        return {"temperature": jnp.full(num_heads, self.initial, jnp.float32)}

    def project(self, params: Params) -> Params:
        return {"temperature": jnp.maximum(params["temperature"], self.minimum)}

    def query(self, params: Params, q: Array, positions: Array, context: Context) -> Array:
        return q * clamp(params["temperature"][context.head], self.minimum, None)
