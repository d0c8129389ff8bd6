"""Says when attention may be given no positions, and so may count the tokens of a row from 0."""

import jax
import jax.numpy as jnp

from pe_jax.encodings.base import Context, Encoding, Layer, Params, Prepared, Tokens
from pe_jax.encodings.compose import users_own
from pe_jax.kernels import hooks

_READ_POSITIONS = ("transform", "attend", "query", "key")


def will_do(encoding: Encoding, params: Params, prepared: Prepared, layer: Layer, is_causal: bool) -> bool:
    """Whether indices serve in place of positions that rise by one within each document.

    In packed rows the two differ by a shift. The built-in encodings are tested under such shifts. For any other, the
    contract can only sample some, so its hooks must provably see nothing but differences of positions.
    """
    if layer.segment_ids is None or not encoding.shift_invariant:
        return encoding.shift_invariant
    if encoding.has("output"):  # it must see the positions that `value` saw
        return False
    untested = users_own(encoding)
    if any(part.has(hook) for part in untested for hook in _READ_POSITIONS):
        return False
    if not any(part.has("score") for part in untested):
        return True
    return _only_subtracts(encoding, params, prepared, layer, is_causal)


def _only_subtracts(
    encoding: Encoding, params: Params, prepared: Prepared, layer: Layer, is_causal: bool
) -> bool:
    """Whether all that `score` does with the positions of rows and columns is to subtract one from the other."""

    def score(rows: jax.Array, cols: jax.Array) -> jax.Array:
        one_head = jax.tree.map(lambda x: x[0, :1, 0].astype(jnp.float32), (prepared.side, prepared.kv_side))
        side, kv_side = hooks.as_tile(*one_head)
        context = Context(jnp.int32(0), layer.q.shape[2], 1.0, is_causal)
        return encoding.score(params, jnp.zeros((1, 1)), Tokens(rows, side), Tokens(cols, kv_side), context)

    position = jax.ShapeDtypeStruct((1, 1), jnp.int32)
    jaxpr = jax.make_jaxpr(score)(position, position).jaxpr
    positions = set(map(id, jaxpr.invars))
    uses = [eqn for eqn in jaxpr.eqns if not positions.isdisjoint(map(id, eqn.invars))]
    return all(eqn.primitive.name == "sub" and set(map(id, eqn.invars)) == positions for eqn in uses)
