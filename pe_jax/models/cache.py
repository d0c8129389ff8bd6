"""What a layer keeps of the tokens that it has read, for any encoding."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pe_jax.encodings.base import Layer, Params, Side
from pe_jax.models.config import ModelConfig
from pe_jax.models.pattern import LayerKind


class Keys(NamedTuple):
    """The columns of attention. `k` is as projected: the encoding's `key` hook runs at each use."""

    k: Float[Array, "B S H_kv D"]
    v: Float[Array, "B S H_kv D"]
    side: Side
    positions: Int[Array, "B S"] | None
    segment_ids: Int[Array, "B S"] | None  # 0 where a slot is empty


class LayerCache(NamedTuple):
    """A full layer has a slot for every token. A windowed one has the window less one, the newest last."""

    keys: Keys
    carry: Any  # of the encoding's `prepare`
    filled: Int[Array, ""]
    history: Float[Array, "B conv-1 width"] | None  # what a convolution last read
    source: Any = None  # in a translator, the keys and values of the encoder's states

    @classmethod
    def empty(
        cls, config: ModelConfig, kind: LayerKind, tags: Any, params: Params, batch: int, capacity: int
    ) -> "LayerCache":
        """`tags` is `Layer.tags` for one token in each row."""
        slots = min(kind.window - 1, capacity) if kind.window else capacity
        x = jnp.zeros((batch, 1, config.width), config.dtype)
        q, k = (
            jnp.zeros((batch, 1, n, config.head_width), x.dtype) for n in (config.heads, config.num_kv_heads)
        )
        places = jnp.zeros((batch, 1), jnp.int32)
        _, side, carry = jax.eval_shape(kind.encoding.prepare, params, Layer(x, q, k, k, places, tags))
        keys = jax.tree.map(
            lambda one: jnp.zeros((batch, slots, *one.shape[2:]), one.dtype), Keys(k, k, side, places, places)
        )
        history = jnp.zeros((batch, kind.conv - 1, config.width), x.dtype) if kind.conv else None
        return cls(keys, jax.tree.map(jnp.zeros_like, carry), jnp.int32(0), history)

    def append(self, new: Keys, carry: Any, window: int | None) -> tuple[Keys, Array | None, "LayerCache"]:
        """The keys for the new tokens to attend to, the `offset` of those tokens, and the next cache."""
        count = new.k.shape[1]
        after = self._replace(carry=carry, filled=self.filled + count)
        if window is None:
            keys = jax.tree.map(
                lambda old, part: jax.lax.dynamic_update_slice_in_dim(old, part, self.filled, 1),
                self.keys,
                new,
            )
            return keys, self.filled, after._replace(keys=keys)
        keys = jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), self.keys, new)
        return keys, None, after._replace(keys=jax.tree.map(lambda x: x[:, count:], keys))
