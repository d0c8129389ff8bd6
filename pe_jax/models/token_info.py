"""What the layers know of the tokens beside their states: above all, each one's position and segment."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int


class TokenInfo(NamedTuple):
    positions: Int[Array, "B T"]
    segment_ids: Int[Array, "B T"] | None
    consecutive: bool  # whether positions rise by one from token to token, within each segment
    encoder_output: Any = None  # in a translator, the encoder's states and their segments
    tags: Any = None  # what an encoding's `tag` hook gave
    layer: Int[Array, ""] | int = 1  # the one that is running, from 1
    coordinates: Any = None  # of an image's patches
    types: Any = None  # with `model.token_types`, each token's. By default all are 0
    repeat: Any = None  # in decoding, the running layer's place in the stacks of caches
    mask: Any = None  # of the pairs that attention may join, as `pe.attention` takes it

    @classmethod
    def from_segments(cls, like: Array, segment_ids: Int[Array, "B T"] | None = None) -> "TokenInfo":
        """Positions that start from 0 in each segment."""
        index = jax.lax.broadcasted_iota(jnp.int32, like.shape[:2], 1)
        return cls(index if segment_ids is None else _before(segment_ids), segment_ids, consecutive=True)

    @property
    def neighbours(self) -> tuple[Int[Array, "B T"], Int[Array, "B T"]]:
        """How many tokens of its own segment lie before each token, and how many after."""
        return _before(self.documents), _before(self.documents[:, ::-1])[:, ::-1]

    @property
    def documents(self) -> Int[Array, "B T"]:
        return jnp.ones_like(self.positions) if self.segment_ids is None else self.segment_ids

    def segments(self, chunk: int | None) -> Int[Array, "B T"] | None:
        """The segments, cut again wherever position // chunk changes. A cache has one document in a row."""
        if chunk is None:
            return self.segment_ids
        ids, numbers = self.documents, self.positions // chunk
        if self.repeat is None:
            starts = (ids != jnp.roll(ids, 1, axis=1)) | (numbers != jnp.roll(numbers, 1, axis=1))
            numbers = jnp.cumsum(starts, axis=1, dtype=jnp.int32)
        return jnp.where(ids == 0, 0, 1 + numbers)


def _before(segment_ids: Array) -> Array:
    index = jax.lax.broadcasted_iota(jnp.int32, segment_ids.shape, 1)
    starts = jnp.where(segment_ids != jnp.roll(segment_ids, 1, axis=1), index, 0)
    return index - jax.lax.cummax(starts, axis=1)
