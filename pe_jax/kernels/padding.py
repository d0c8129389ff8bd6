"""Keeps padding out of a cache. A call's real tokens move to its front, and its padding is later overwritten."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PyTree

from pe_jax.encodings.base import Encoding, Layer, Params
from pe_jax.encodings.checks import Checks
from pe_jax.encodings.coordinates import Coordinates
from pe_jax.errors import require


def real_first(is_real: Bool[Array, "B T"]) -> Int[Array, "B T"]:
    """The indices of each row's real tokens, in their order, and then those of its padding."""
    return jnp.argsort(~is_real, axis=1, stable=True)


def reordered(arrays: PyTree, order: Int[Array, "B T"], axis: int = 1) -> PyTree:
    """The arrays, with the tokens along `axis` in each row's order. An axis of size 1 is shared, and stays."""

    def reorder(x: Array) -> Array:
        if x.shape[axis] == 1:
            return x
        require(
            x.shape[0] in (1, len(order)) and x.shape[axis] == order.shape[1],
            f"an array of {x.shape} does not fit {len(order)} rows of {order.shape[1]} tokens, on its axis {axis}",
        )
        others = [other for other in range(1, x.ndim) if other != axis]
        return jnp.take_along_axis(jnp.asarray(x), jnp.expand_dims(order, others), axis)

    return jax.tree.map(reorder, arrays)


def options_for_slots(
    options: dict[str, Any], order: Int[Array, "B T"], is_real: Bool[Array, "B S"]
) -> dict[str, Any]:
    """The options of `attention`, for queries in this order and for a cache that holds only the real keys.

    The caller states them for the tokens as they were given, where `is_real` tells the keys from the padding.
    """
    given = {name: value for name, value in options.items() if value is not None}
    moved = {}
    if "coordinates" in given:
        moved["coordinates"] = reordered(Coordinates.of(given["coordinates"]), order)
    for name in given.keys() & {"mask", "bias"}:
        pairs = jax.lax.broadcast_to_rank(jnp.asarray(given[name]), 4)
        moved[name] = reordered(reordered(pairs, order, axis=2), real_first(is_real), axis=3)
    for name in given.keys() & {"key_start", "key_stop"}:
        limits = reordered(jax.lax.broadcast_to_rank(Checks().int32(name, given[name]), 2), order)
        keys_before = jnp.cumulative_sum(is_real.astype(jnp.int32), axis=1, include_initial=True)
        moved[name] = jnp.take_along_axis(keys_before, limits.clip(0, is_real.shape[1]), axis=1)
    return options | moved


def carry_of_real_tokens(encoding: Encoding, params: Params, layer: Layer, before: Any, after: Any) -> Any:
    """The carry of `prepare` as if the layer had no padding, given the carries before and after all of its tokens.

    Rows end at different tokens, and `prepare` gives only its last carry, so padded rows are read token by token.
    """
    if not jax.tree.leaves(after):
        return after
    require(
        all(jnp.shape(x)[:1] == (len(layer.x),) for x in jax.tree.leaves(after)),
        f"to decode with segment_ids, each array in the carry of {encoding} needs the batch as its first axis",
    )

    def step(carry: Any, token: Layer) -> tuple[Any, None]:
        is_real = token.segment_ids[:, 0] != 0  # type: ignore[index]

        def choose(new: Array, old: Array) -> Array:
            return jnp.where(jnp.expand_dims(is_real, range(1, new.ndim)), new, old)

        following = encoding.prepare(params, token._replace(number=layer.number), carry)[2]
        return jax.tree.map(choose, following, carry), None

    def token_by_token() -> Any:
        tokens = jax.tree.map(lambda x: x.swapaxes(0, 1)[:, :, None], layer._replace(number=None))  # type: ignore[arg-type]
        return jax.lax.scan(step, before, tokens)[0]

    return jax.lax.cond(jnp.all(layer.segment_ids != 0), lambda: after, token_by_token)
