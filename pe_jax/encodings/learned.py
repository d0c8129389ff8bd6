"""A learned vector for each position."""

import dataclasses
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from pe_jax.encodings.base import Encoding, Params
from pe_jax.encodings.checks import Checks
from pe_jax.encodings.limits import LONGEST, check_positions, require_at_most
from pe_jax.errors import UserError, require


@dataclasses.dataclass(frozen=True)
class Learned(Encoding):
    """Adds a row of a learned table to the input, as in GPT-2 and BERT.

    A position past the table raises. Under `jax.jit`, where that cannot be seen, it gives NaN.

    Attributes:
        length: The rows of the table. None leaves it to the first `at_length`: in a run, the training length.
    """

    length: int | None = None

    shift_invariant = False

    def __post_init__(self) -> None:
        require_at_most("learned", self, length=LONGEST)
        require(
            self.length is None or self.length > 0, f"Learned's length must be positive, not {self.length}"
        )

    @property
    def max_length(self) -> int | None:
        return self.length

    def at_length(self, length: int) -> Self:
        return dataclasses.replace(self, length=self.length or length)

    def init_input(self, key: PRNGKeyArray, *, model_dim: int) -> Params:
        if self.length is None:
            raise UserError("Learned needs the size of its table: write Learned(length=...)")
        return {"table": 0.02 * jax.random.normal(key, (self.length, model_dim))}

    def resampled(self, params: Params, resample: Callable[[Array], Array]) -> tuple[Self, Params]:
        table = resample(params["table"])
        return dataclasses.replace(self, length=len(table)), {"table": table}

    def input(self, params: Params, x: Array, positions: Array) -> Array:
        check_positions(self.at_length(len(params["table"])), positions)
        positions = (checks := Checks()).int32("positions", positions)
        rows = jnp.asarray(params["table"]).at[positions].get(mode="fill", wrap_negative_indices=False)
        return x + checks.guard(rows).astype(x.dtype)
