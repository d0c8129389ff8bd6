"""What an encoding's hooks receive and return."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pe_jax.encodings.coordinates import Coordinates


class Context(NamedTuple):
    """What the `query`, `key`, `lag_bias`, `score` and `output` hooks know about the call. They see one head.

    Attributes:
        head: Its number in the whole model, however that is sharded. In `key` it is a KV head's.
        num_heads: The query heads in the whole model.
        scale: What the dot products are multiplied by.
        is_causal: Whether the call has a causal mask.
    """

    head: Int[Array, ""]
    num_heads: int
    scale: float
    is_causal: bool


class Tokens(NamedTuple):
    """The rows or the columns of a tile of logits, as `score` sees them.

    Attributes:
        positions: Shaped to broadcast against the tile: [T, 1] for rows and [1, S] for columns.
        side: This head's side values. Scalars are shaped as the positions, and vectors [T, width] or [S, width].
    """

    positions: Int[Array, "#T #S"]
    side: dict[str, Any]


class Vectors(NamedTuple):
    """All of a call's queries, or all of its keys, as `transform` sees them.

    Attributes:
        x: The vectors, in float32.
        coordinates: Each token's. If the call gave none, there is one axis, which holds the positions.
        side: Their side values from `prepare`, for all heads.
    """

    x: Float[Array, "B T heads D"]
    coordinates: Coordinates
    side: dict[str, Any]


class Layer(NamedTuple):
    """What `prepare` and `value` see: a whole batch, in sequence order.

    Attributes:
        x: The layer's normalised input.
        q: The queries, before any hook.
        k: The keys, before any hook.
        v: The values.
        positions: Each token's position.
        tags: The second result of the `tag` hook.
        number: The layer's number, from 1.
        segment_ids: Each token's segment, if rows are packed or padded.
    """

    x: Float[Array, "B T model_dim"]
    q: Float[Array, "B T H D"]
    k: Float[Array, "B T H_kv D"]
    v: Float[Array, "B T H_kv D_v"]
    positions: Int[Array, "B T"]
    tags: Any = None
    number: Int[Array, ""] | int = 1
    segment_ids: Int[Array, "B T"] | None = None

    def without_padding(self, segment_ids: Int[Array, "B T"] | None) -> "Layer":
        """This layer with its segments, and with zeros in segment 0, so that no hook can read what padding held.

        Args:
            segment_ids: As `attention` takes them. None means that there is no padding.

        Returns:
            The layer to pass to `prepare` and `value`.

        Example:
            >>> x = jnp.array([[[jnp.nan], [3.0]]])
            >>> layer = Layer(x, x[..., None], x[..., None], x[..., None], jnp.array([[-1, 0]]))
            >>> layer.without_padding(jnp.array([[0, 1]])).x.tolist()
            [[[0.0], [3.0]]]
        """
        if segment_ids is None:
            return self
        is_real = jnp.broadcast_to(segment_ids != 0, self.x.shape[:2])
        x, q, k, v, positions = (
            jnp.where(jnp.expand_dims(is_real, range(2, a.ndim)), a, 0) for a in self[:5]
        )
        return Layer(
            x, q, k, v, positions, self.tags, self.number, jnp.broadcast_to(segment_ids, is_real.shape)
        )


class Prepared(NamedTuple):
    """What `prepare` gives. A side value is [B, T, heads] or [B, T, heads, width]; heads is H, H_kv or 1.

    Attributes:
        side: The queries' side values, by name. `score` gets them as `rows.side`.
        kv_side: The keys', which a cache keeps. `score` gets them as `cols.side`.
        carry: Any arrays that the call on the following tokens needs. Their first axis is the batch.
    """

    side: dict[str, Any]
    kv_side: dict[str, Any]
    carry: Any = None


Attended = tuple[Float[Array, "B T H D_v"], Float[Array, "B T H"]]  # the output and its log-sum-exp


class Call(NamedTuple):
    """What `attend` sees: one call of attention, which it may make again with changes.

    Attributes:
        q: The queries, before the `query` hook.
        positions: Theirs.
        kv_positions: The keys'.
        attention: Makes the call, with the encoding's other hooks, and gives the output and its log-sum-exp. Its
            keywords replace `q`, `positions`, `kv_positions` or `encoding`. With `least_lag` and `greatest_lag`,
            each a number or [B, T], a query sees only the keys that stand so many places before it. A `window`
            narrows the call's own, and unlike `greatest_lag` it lets the kernels choose tiles that suit it.
    """

    q: Float[Array, "B T H D"]
    positions: Int[Array, "B T"]
    kv_positions: Int[Array, "B S"]
    attention: Callable[..., Any]

    @staticmethod
    def merge(*regions: Attended) -> Attended:
        """Attention over several regions as one softmax. No pair may be in two of them.

        Args:
            *regions: What `attention` gave for each.

        Returns:
            The output, in float32, and its log-sum-exp.

        Example:
            >>> ones, lse = jnp.ones((1, 1, 1, 1)), jnp.zeros((1, 1, 1))
            >>> Call.merge((ones, lse), (3 * ones, lse))[0].item()
            2.0
        """
        outputs, lses = (jnp.stack(each).astype(jnp.float32) for each in zip(*regions, strict=True))
        return (jax.nn.softmax(lses, axis=0)[..., None] * outputs).sum(axis=0), jax.nn.logsumexp(lses, axis=0)
