"""Encodings in which a pair's logit depends on the tokens between them, so that keys must be visited in order."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pe_jax.encodings.base import Encoding, Params, Side
from pe_jax.encodings.compose import Composite
from pe_jax.errors import require


class Tile(NamedTuple):
    """Some of one head's queries, against one block of keys.

    Attributes:
        distance: How many places each key stands before each query.
        visible: Whether each pair passes the call's masks.
        is_far: Whether it is known that no distance is negative.
        logits: Turns dot products into logits, with the scale, any cap, and the `lag_bias` and `score` hooks.
    """

    distance: Int[Array, "T S"]
    visible: Bool[Array, "T S"]
    is_far: bool
    logits: Callable[[Array], Array]


@dataclasses.dataclass(frozen=True)
class Walking(Encoding):
    """Each query walks back through the blocks of keys, nearest first, with a state. These hooks see one head."""

    causal_only = True

    @property
    def normalizes(self) -> bool:
        """Whether a softmax follows. If not, `visit` gives the logarithms of the weights themselves."""
        return True

    def start(self, params: Params, q: Float[Array, "T D"]) -> Any:
        """The state of each query before any key: arrays whose first axis is T."""
        return q

    def summarize(self, k: Float[Array, "S D"], side: Side, is_real: Bool[Array, "S"]) -> Any:
        """What `visit` is to get of one block of keys. It runs once a block."""
        return k

    def visit(self, state: Any, keys: Any, tile: Tile) -> tuple[Any, Float[Array, "T S"]]:
        """The state for the block before this one, and this tile's logits."""
        raise NotImplementedError


def walker(encoding: Encoding, *trees: dict) -> tuple[Any, ...]:
    """The part that walks, and its share of each tree of parameters or side values."""
    if not isinstance(encoding, Composite):
        return encoding, *trees
    (number, part), *others = ((str(n), x) for n, x in enumerate(encoding.parts) if x.has("visit"))
    require(not others, f"only one part of {encoding} can walk through the keys")
    return walker(part, *(tree.get(number, {}) for tree in trees))


def normalizes(encoding: Encoding) -> bool:
    """Whether the weights are a softmax of the logits, and not their exponentials."""
    return not encoding.has("visit") or walker(encoding)[0].normalizes


def sums_after(x: Float[Array, "T S"]) -> Float[Array, "T S"]:
    """For each key of a tile, the sum over the later ones. A product is quicker than a cumulative sum."""
    return jnp.dot(x, jnp.tri(x.shape[1], k=-1), precision="highest")
