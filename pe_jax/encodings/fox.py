"""The Forgetting Transformer's data-dependent decay."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from pe_jax.encodings.base import Context, Encoding, Layer, Params, Prepared, Tokens
from pe_jax.encodings.numerics import finite
from pe_jax.errors import UserError


@dataclasses.dataclass(frozen=True)
class FoX(Encoding):
    """Each token has a forget gate f for each head (Lin et al. 2025, arXiv 2503.02130).

    The bias between a key at s and a query at t is the sum of ln f over (s, t], taken as a difference
    of float32 running sums, so its rounding error grows with the length. The gates' initial biases are our
    choice: they spread the heads' memories from 4 tokens to 256.
    """

    causal_only = True

    def init(
        self, key: PRNGKeyArray, *, num_heads: int, head_dim: int, model_dim: int | None = None
    ) -> Params:
        if model_dim is None:
            raise UserError("FoX computes its gates from the layer's input: pass model_dim to init")
        return {
            "weight": 0.02 * jax.random.normal(key, (model_dim, num_heads)),
            "bias": jnp.linspace(jnp.log(4.0), jnp.log(256.0), num_heads),
        }

    def prepare(self, params: Params, layer: Layer, carry: Float[Array, "B H"] | None = None) -> Prepared:
        gates = finite(layer.x) @ params["weight"] + params["bias"][None, None]
        decay = jnp.cumsum(jax.nn.log_sigmoid(gates), axis=1)
        if carry is not None:
            decay += carry[:, None]
        return Prepared({"decay": decay}, {"decay": decay}, decay[:, -1])

    def score(self, params: Params, logits: Array, rows: Tokens, cols: Tokens, context: Context) -> Array:
        return logits + (rows.side["decay"] - cols.side["decay"])
