"""What a block needs of its token mixer."""

from typing import Any, NamedTuple

import jax
from flax import nnx
from jaxtyping import PRNGKeyArray, PyTree

from pe_jax.models.layers import Hidden
from pe_jax.models.pattern import LayerKind
from pe_jax.models.token_info import TokenInfo


class Mixed(NamedTuple):
    output: Hidden
    cache: Any  # with the new tokens added, or None
    inputs: Any = (
        None  # what the mixer computed on the way, for analyses. Under `jax.jit` it costs nothing if unread
    )


class Mixer(nnx.Module):
    """Lets each token read the others of its document.

    A mixer's cache is any tree of arrays, with the batch as the first axis of each that is not a scalar. The layers
    at one place in the pattern keep their caches in one stack, as they keep their weights. A mixer is given the
    whole stack, so that it can write in place. `read_cache` and `write_cache` reach its own entry.
    """

    def __call__(
        self, x: Hidden, kind: LayerKind, info: TokenInfo, cache: Any, key: PRNGKeyArray | None
    ) -> Mixed:
        """There is a `cache` only in decoding, and a `key` only in training."""
        raise NotImplementedError

    def empty_cache(self, kind: LayerKind, info: TokenInfo, capacity: int) -> PyTree:
        """One layer's cache for up to `capacity` tokens. `info` describes one token in each row of the batch."""
        raise NotImplementedError

    def project(self, kind: LayerKind) -> None:
        """Moves constrained parameters back into their range. It is called on a stack of layers after each step."""

    def mixing_flops(self, kind: LayerKind, length: int) -> float:
        """The FLOPs of one token's forward pass, other than its products with weights."""
        return 0.0


def read_cache(stack: PyTree, info: TokenInfo) -> PyTree:
    """The running layer's entry in a stack of caches."""
    return jax.tree.map(lambda x: jax.lax.dynamic_index_in_dim(x, info.repeat, keepdims=False), stack)


def write_cache(stack: PyTree, info: TokenInfo, entry: PyTree) -> PyTree:
    """The stack, with a new entry for the running layer."""
    return jax.tree.map(
        lambda x, new: jax.lax.dynamic_update_index_in_dim(x, new, info.repeat, 0), stack, entry
    )
