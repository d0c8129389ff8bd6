"""Contextual position encoding."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from pe_jax.encodings.base import Params
from pe_jax.encodings.walking import Tile, Walking, sums_after
from pe_jax.errors import require

State = tuple[Array, Array, Array]  # the queries, their logits for each whole position, and the count so far


@dataclasses.dataclass(frozen=True)
class CoPE(Walking):
    """A key's position is a count of the tokens that its query selects (Golovneva et al. 2024, arXiv 2405.18719).

    With y the plain logits, the position of the key at s is p = the sum of sigmoid(y_tu) over u from s to t. The
    logit is y + q . table[p], interpolated linearly and capped at the last row. That term is not scaled.

    Attributes:
        size: The rows of the table, which starts at zero and is shared by the heads.
    """

    size: int = 16

    def __post_init__(self) -> None:
        require(2 <= self.size <= 256, f"cope.size must be from 2 to 256, not {self.size}")

    def init(
        self, key: PRNGKeyArray, *, num_heads: int, head_dim: int, model_dim: int | None = None
    ) -> Params:
        return {"table": jnp.zeros((self.size, head_dim))}

    def start(self, params: Params, q: Array) -> State:
        require(
            q.shape[1] == params["table"].shape[1],
            f"{self} cannot be joined with an encoding that widens the queries",
        )
        return q, jnp.dot(q, params["table"].T, precision="highest"), jnp.zeros_like(q[:, :1])

    def visit(self, state: State, keys: Array, tile: Tile) -> tuple[State, Array]:
        q, terms, count = state
        logits = tile.logits(jnp.dot(q, keys.T, precision="highest"))
        gates = jnp.where(tile.visible, jax.nn.sigmoid(logits), 0)
        positions = count + gates + sums_after(gates)
        capped = jnp.minimum(positions, self.size - 1)
        below = jnp.minimum(capped.astype(jnp.int32), self.size - 2)
        low, high = (jnp.take_along_axis(terms, below + n, axis=1, mode="clip") for n in (0, 1))
        term = low + (capped - below.astype(jnp.float32)) * (high - low)
        return (q, terms, positions[:, :1]), logits + term
