"""Normalisation of an absolute encoding, along positions."""

import dataclasses
from typing import Self

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from pe_jax.encodings.base import Encoding, Params
from pe_jax.encodings.limits import LONGEST, check_length, require_at_most
from pe_jax.encodings.sinusoidal import Sinusoidal
from pe_jax.errors import UserError, require, require_choice, require_positive

FORMS = "standardised", "centred", "each_position"


@dataclasses.dataclass(frozen=True)
class PeNorm(Encoding):
    """Takes from an absolute encoding what all its positions share (Zhang, Liu and Liang, Neural Networks 205).

    We have not seen the paper's equation, so this formula is ours. For a table P, in each channel:

        PeNorm(P) = scale * (gain * (P - mean) / sqrt(variance + epsilon) + bias)

    The mean and variance are over positions 0 to `length` - 1, whatever the input's own length. The gain starts
    at 1, the bias at 0, and the scale at the root mean square of P, so that the table keeps its size.

    Attributes:
        of: An encoding that only adds to the input, such as `Sinusoidal` or `Learned`.
        form: "standardised" is the above. "centred" does not divide. "each_position" takes the mean and variance
            over each position's channels instead, which is another reading of the paper's abstract.
        length: None leaves it to the first `at_length`: in a run, the training length.
        epsilon: It bounds the result past `length`, where a slow channel leaves the range that it had within.
    """

    of: Encoding = Sinusoidal()  # noqa: RUF009 (it is frozen)
    form: str = "standardised"
    length: int | None = None
    epsilon: float = 1e-5

    shift_invariant = False

    def __post_init__(self) -> None:
        require_at_most("penorm", self, length=LONGEST)
        others = "tag", "value", "prepare", "query", "key", "lag_bias", "score", "output"
        is_absolute = (
            isinstance(self.of, Encoding) and self.of.has("input") and not any(map(self.of.has, others))
        )
        require(is_absolute, f"PeNorm wraps an encoding that only adds to the input, not {self.of}")
        require_choice("penorm.form", self.form, FORMS)
        require_positive("penorm", self, "length", "epsilon")
        check_length(self.of, self.length or 0)

    @property
    def max_length(self) -> int | None:
        return self.of.max_length

    def at_length(self, length: int) -> Self:
        inner = self.of.at_length(max(length, self.length or 0))
        return dataclasses.replace(
            self, of=inner, length=self.length or min(length, inner.max_length or length)
        )

    def init_input(self, key: PRNGKeyArray, *, model_dim: int) -> Params:
        inner = self.of.init_input(key, model_dim=model_dim)
        size = jnp.sqrt(jnp.mean(jnp.square(self._reference(inner, model_dim))))
        scale = jnp.ones_like(size) if self.form == "centred" else size
        return {"of": inner, "gain": jnp.ones(model_dim), "bias": jnp.zeros(model_dim), "scale": scale}

    def input(self, params: Params, x: Array, positions: Array) -> Array:
        raw = self.of.input(params["of"], jnp.zeros(x.shape), positions)
        over, axis = (
            (raw, 2) if self.form == "each_position" else (self._reference(params["of"], x.shape[2]), 1)
        )
        normed = raw - over.mean(axis, keepdims=True)
        if self.form != "centred":
            normed /= jnp.sqrt(over.var(axis, keepdims=True) + self.epsilon)
        added = params["scale"] * (params["gain"][None, None] * normed + params["bias"][None, None])
        return (self.of.input(params["of"], x.astype(jnp.float32), positions) - raw + added).astype(x.dtype)

    def _reference(self, inner: Params, width: int) -> Float[Array, "1 length width"]:
        if self.length is None:
            raise UserError("PeNorm needs the length that its statistics are over: write PeNorm(length=...)")
        return self.of.input(inner, jnp.zeros((1, self.length, width)), jnp.arange(self.length)[None])
