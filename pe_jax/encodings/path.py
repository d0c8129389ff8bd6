"""PaTH: position as a product of Householder-like matrices that depend on the data."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from pe_jax.encodings import convolution
from pe_jax.encodings.base import Layer, Params, Prepared, Side
from pe_jax.encodings.limits import require_at_most
from pe_jax.encodings.numerics import finite, unit
from pe_jax.encodings.walking import Tile, Walking
from pe_jax.errors import UserError, require, require_positive

_dot = functools.partial(jnp.matmul, precision="highest")  # rounding compounds along the walk


class _Block(NamedTuple):
    """A block's product in the UT form: for a query after all of it, the product is I - w.T @ tw."""

    k: Float[Array, "S D"]
    w: Float[Array, "S D"]
    tw: Float[Array, "S D"]
    tv: Float[Array, "S S"]
    far_k: Float[Array, "S D"]  # each key, carried to the end of the block
    product: Float[Array, "D D"]


@dataclasses.dataclass(frozen=True)
class PaTH(Walking):
    """Each token between a key and its query transforms the key (Yang et al. 2025, arXiv 2505.16381).

        logit = scale * q_t . H_t H_(t-1) ... H_(s+1) k_s,    H_u = I - beta_u w_u w_u^T

    beta is twice a sigmoid of the layer's input. w is a map of low rank, a short convolution and SiLU, at unit length.
    `Compose(PaTH(), FoX())` adds the forget gate.

    Attributes:
        rank: Of the map to w.
        conv: How many tokens the convolution mixes.
    """

    rank: int = 32
    conv: int = 3

    def __post_init__(self) -> None:
        require_positive("path", self, "rank", "conv")
        require_at_most("path", self, rank=2**12, conv=2**6)

    def init(
        self, key: PRNGKeyArray, *, num_heads: int, head_dim: int, model_dim: int | None = None
    ) -> Params:
        if model_dim is None:
            raise UserError("PaTH computes its matrices from the layer's input: pass model_dim to init")
        w_key, beta_key = jax.random.split(key)
        sizes = {"rank": self.rank, "size": self.conv, "heads": num_heads, "width": head_dim}
        return convolution.init(w_key, model_dim=model_dim, **sizes) | {
            "weight": 0.02 * jax.random.normal(beta_key, (model_dim, num_heads)),
            "bias": jnp.zeros(num_heads),
        }

    def prepare(self, params: Params, layer: Layer, carry: Any = None) -> Prepared:
        x, group = finite(layer.x), layer.q.shape[2] // layer.k.shape[2]
        w, carry = convolution.apply(params, x, layer, carry)
        beta = 2 * jax.nn.sigmoid(x @ params["weight"][:, ::group] + params["bias"][None, None, ::group])
        return Prepared({}, {"w": unit(jax.nn.silu(w)), "beta": beta}, carry)

    def summarize(self, k: Array, side: Side, is_real: Array) -> _Block:
        w, beta = side["w"], jnp.where(is_real, side["beta"], 0)[:, None]
        require(w.shape == k.shape, f"{self} cannot be joined with an encoding that widens the keys")
        right = beta * jnp.hstack([w, jnp.tril(_dot(w, k.T), -1)])
        tw, tv = jnp.split(_dot(_inverse(beta * _dot(w, w.T)), right), [w.shape[1]], axis=1)
        return _Block(k, w, tw, tv, k - _dot(tv.T, w), jnp.eye(w.shape[1], dtype=w.dtype) - _dot(w.T, tw))

    def visit(self, state: Array, keys: _Block, tile: Tile) -> tuple[Array, Array]:
        if tile.is_far:
            return _dot(state, keys.product), tile.logits(_dot(state, keys.far_k.T))
        u = jnp.where(tile.distance >= 0, _dot(state, keys.w.T), 0)
        return state - _dot(u, keys.tw), tile.logits(_dot(state, keys.k.T) - _dot(u, keys.tv))


@jax.custom_jvp
def _inverse(x: Float[Array, "S S"]) -> Float[Array, "S S"]:
    """Of the identity plus what `x` has below its diagonal, by joining diagonal blocks in pairs.

    On a CPU with few threads, two of JAX's batched triangular solves can wait for each other for ever.
    """
    size, whole = len(x), 1 << (len(x) - 1).bit_length()
    x, blocks = jnp.pad(x, (0, whole - size)), jnp.ones((whole, 1, 1), x.dtype)
    while len(blocks) > 1:
        first, second, half = blocks[::2], blocks[1::2], blocks.shape[1]
        between = jnp.einsum("nanb->nab", x.reshape(len(first), 2, half, len(first), 2, half)[:, 1, :, :, 0])
        corner = -_dot(second, _dot(between, first))
        blocks = jnp.block([[first, jnp.zeros_like(first)], [corner, second]])
    return blocks[0, :size, :size]


_inverse.defjvps(lambda tangent, inverse, _: -_dot(inverse, _dot(jnp.tril(tangent, -1), inverse)))
