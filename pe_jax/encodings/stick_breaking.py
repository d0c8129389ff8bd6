"""Stick-breaking attention."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array

from pe_jax.encodings.base import Params
from pe_jax.encodings.walking import Tile, Walking, sums_after

State = tuple[Array, Array]  # the queries, and the logarithm of what is left of each one's stick


@dataclasses.dataclass(frozen=True)
class StickBreaking(Walking):
    """Each key, nearest first, takes a share of the weight that is left (Tan et al. 2024, arXiv 2410.17980).

        weight_ts = sigmoid(y_ts) * the product of (1 - sigmoid(y_tu)) over s < u < t

    y is the plain logit. There is no softmax, so the weights sum to less than 1. The log-sum-exp that attention
    returns is the logarithm of that sum.

    Attributes:
        attend_current: Whether a token sees itself. If not, a document's first output is zero.
    """

    attend_current: bool = False

    @property
    def normalizes(self) -> bool:
        return False

    def start(self, params: Params, q: Array) -> State:
        return q, jnp.zeros_like(q[:, :1])

    def visit(self, state: State, keys: Array, tile: Tile) -> tuple[State, Array]:
        q, left = state
        logits = tile.logits(jnp.dot(q, keys.T, precision="highest"))
        takes = tile.visible & (tile.distance >= (0 if self.attend_current else 1))
        passed = jnp.where(takes, jax.nn.log_sigmoid(-logits), 0)
        weights = jnp.where(takes, logits + passed + left + sums_after(passed), -jnp.inf)
        return (q, left + passed.sum(axis=1, keepdims=True)), weights
