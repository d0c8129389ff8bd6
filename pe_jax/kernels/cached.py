"""Attention through a cache, in two halves, so that a step does nothing to the old keys but read them.

A call is a dict of the arguments of `attention`.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from pe_jax.encodings.base import Context, Encoding, Params, Tokens
from pe_jax.kernels import arguments, hooks, meshes
from pe_jax.kernels.attention import serve


def maps_keys(encoding: Encoding) -> bool:
    """Whether a key can be mapped once and for all. These hooks see many keys at once, or move them."""
    return not any(map(encoding.has, ("transform", "attend", "visit")))


def key_width(encoding: Encoding, params: Params, q_shape: tuple[int, ...]) -> int:
    """Of the keys that `mapped` gives."""
    *_, heads, width = q_shape
    one = params, jnp.zeros((1, width)), jnp.zeros(1, jnp.int32), Context(jnp.int32(0), heads, 1.0, True)
    return jax.eval_shape(lambda: encoding.key(*one)).shape[1] if maps_keys(encoding) else width


def mapped(call: dict[str, Any]) -> dict[str, Any]:
    """A call that gives the same result, whose k and v may be stored: they are mapped, and finite in padding."""
    if not maps_keys(call["encoding"]):
        return call
    options, operands = arguments.resolve(**call)
    operands = hooks.map_queries_and_keys(options, operands)
    rest = Scores(options.encoding, call["q"].shape[-1])
    return call | {
        "q": operands.q,
        "k": operands.k,
        "v": operands.v,
        "encoding": rest,
        "scale": options.scale,
    }


def attention(call: dict[str, Any], implementation: str | None, *, heads_lie_apart: bool = False) -> Array:
    """The output of a call whose k and v came from `mapped`, or are zero.

    One query would be a tile of padding to the fused kernels, so by default `xla` serves it.
    """
    return _attention(**call, implementation=implementation, heads_lie_apart=heads_lie_apart)


@meshes.on_any_mesh
def _attention(
    q: Array, k: Array, v: Array, *, implementation: str | None, heads_lie_apart: bool, **call: Any
) -> Array:
    options, operands = arguments.resolve(q, k, v, **call)
    options = dataclasses.replace(options, heads_lie_apart=heads_lie_apart)
    if maps_keys(call["encoding"]):  # filling their padding again would copy them
        operands = operands._replace(k=k.astype(operands.k.dtype), v=v.astype(operands.v.dtype))
    name = implementation or ("xla" if operands.q.shape[1] == 1 else None)
    return serve(name, options, operands)[0].astype(operands.q.dtype)


@dataclasses.dataclass(frozen=True)
class Scores(Encoding):
    """What is left of an encoding for heads of `head_dim`, once its `query` and `key` hooks have run."""

    whole: Encoding
    head_dim: int

    def __str__(self) -> str:
        return str(self.whole)

    @property
    def shift_invariant(self) -> bool:
        return self.whole.shift_invariant

    @property
    def lag_horizon(self) -> int | None:
        return self.whole.lag_horizon

    def has(self, hook: str) -> bool:
        return hook in ("lag_bias", "score", "output") and self.whole.has(hook)

    def init(self, key: PRNGKeyArray, **sizes: Any) -> Params:
        return self.whole.init(key, **sizes | {"head_dim": self.head_dim})

    def lag_bias(self, params: Params, lag: Array, context: Context) -> Array:
        return self.whole.lag_bias(params, lag, context)

    def score(self, params: Params, logits: Array, rows: Tokens, cols: Tokens, context: Context) -> Array:
        return self.whole.score(params, logits, rows, cols, context)

    def output(self, params: Params, out: Array, positions: Array, context: Context) -> Array:
        return self.whole.output(params, out, positions, context)
