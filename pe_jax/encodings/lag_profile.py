"""Inkling's relative bias."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from pe_jax.encodings.base import Attended, Call, Context, Encoding, Layer, Params, Prepared, Tokens
from pe_jax.encodings.limits import require_at_most
from pe_jax.encodings.nope import NoPE
from pe_jax.encodings.numerics import finite
from pe_jax.errors import UserError, require_positive


@dataclasses.dataclass(frozen=True)
class LagProfile(Encoding):
    """Each query chooses among learned curves over the lag, and past their end the layer is NoPE, as in Inkling.

        logit = scale * q . k + (x @ weight[:, head]) . profiles[:, lag]    if lag < extent
        logit = scale * q . k                                              otherwise

    x is the layer's input at the query. Heads share the curves. Only the last `extent` keys can have a bias, and
    attention to all earlier ones is a call of NoPE, which the fused kernels serve.

    Attributes:
        extent: How many lags the curves cover, from 0. Keep it within the training length.
        rank: How many curves there are.

    Example:
        >>> params = LagProfile(extent=8).init(jax.random.key(0), num_heads=4, head_dim=8, model_dim=32)
        >>> jax.tree.map(lambda p: p.shape, params)
        {'profiles': (16, 8), 'weight': (32, 4, 16)}
    """

    extent: int = 32
    rank: int = 16

    causal_only = True
    inert_at_zero = ("profiles",)

    def __post_init__(self) -> None:
        require_positive("lag_profile", self, "extent", "rank")
        require_at_most("lag_profile", self, extent=2**14, rank=2**10)

    def init(
        self, key: PRNGKeyArray, *, num_heads: int, head_dim: int, model_dim: int | None = None
    ) -> Params:
        if model_dim is None:
            raise UserError("LagProfile reads the layer's input, so its init() needs model_dim")
        weight_key, profiles_key = jax.random.split(key)
        return {
            "weight": jax.random.normal(weight_key, (model_dim, num_heads, self.rank)) / model_dim**0.5,
            "profiles": 0.02 * jax.random.normal(profiles_key, (self.rank, self.extent)),
        }

    def prepare(self, params: Params, layer: Layer, carry: None = None) -> Prepared:
        return Prepared({"choice": jnp.einsum("btm,mhr->bthr", finite(layer.x), params["weight"])}, {})

    def score(self, params: Params, logits: Array, rows: Tokens, cols: Tokens, context: Context) -> Array:
        lag = rows.positions - cols.positions
        by_lag = rows.side["choice"] @ params["profiles"]
        bias = jnp.take_along_axis(
            by_lag, jnp.clip(lag, 0, self.extent - 1), axis=1, mode="promise_in_bounds"
        )
        return logits + jnp.where((lag >= 0) & (lag < self.extent), bias, 0)

    def attend(self, params: Params, call: Call) -> Attended:
        band = call.attention(window=self.extent)
        rest = call.attention(least_lag=self.extent, encoding=NoPE())
        return call.merge(band, rest)
