"""Functional interpolation for relative positions."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from pe_jax.encodings.base import Context, Encoding, Params, Tokens
from pe_jax.encodings.limits import require_at_most
from pe_jax.errors import require


@dataclasses.dataclass(frozen=True)
class FIRE(Encoding):
    """A small network maps the lag, scaled by the query's position, to a bias (Li et al., arXiv 2310.04418).

        bias = MLP(psi(lag) / (psi(max(query position, L)) + 1e-6)),    psi(x) = ln(1 + |c x|)

    The network has one hidden ReLU layer. It, `c` and a multiplier of L are learned. The output has no
    bias term, which a softmax would cancel.

    Attributes:
        hidden: The width of the hidden layer.
        threshold: The initial L.
    """

    hidden: int = 32
    threshold: float = 512.0

    shift_invariant = False
    causal_only = True

    def __post_init__(self) -> None:
        require_at_most("fire", self, hidden=2**10)
        require(self.hidden > 0 and self.threshold > 0, f"the options of {self} must be positive")

    def init(
        self, key: PRNGKeyArray, *, num_heads: int, head_dim: int, model_dim: int | None = None
    ) -> Params:
        weights = jax.random.uniform(key, (2 + num_heads, self.hidden), minval=-1.0)
        return {
            "c": jnp.float32(0.1),
            "multiplier": jnp.float32(1.0),
            "w_in": weights[0],
            "b_in": weights[1],
            "w_out": weights[2:] * self.hidden**-0.5,
        }

    def score(self, params: Params, logits: Array, rows: Tokens, cols: Tokens, context: Context) -> Array:
        def psi(x: Array) -> Array:
            return jnp.log1p(jnp.abs(params["c"] * x))

        lag = (rows.positions - cols.positions).astype(jnp.float32)
        span = jnp.maximum(rows.positions.astype(jnp.float32), jnp.abs(self.threshold * params["multiplier"]))
        relative = (psi(lag) / (psi(span) + 1e-6))[..., None]
        hidden = jax.nn.relu(relative * params["w_in"][None, None] + params["b_in"][None, None])
        return logits + hidden @ params["w_out"][context.head]
