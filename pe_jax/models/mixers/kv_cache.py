"""What attention keeps of the tokens that it has read, for any encoding."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pe_jax.encodings.base import Layer, Params, Side
from pe_jax.kernels import cached
from pe_jax.models import cpu, sharding
from pe_jax.models.config import ModelConfig
from pe_jax.models.mixers.base import read_cache, write_cache
from pe_jax.models.pattern import LayerKind
from pe_jax.models.token_info import TokenInfo


class Keys(NamedTuple):
    """The columns of attention, under the names of its arguments. `k` is as `cached.mapped` leaves it."""

    k: Float[Array, "B S H_kv width"]
    v: Float[Array, "B S H_kv D"]
    kv_side: Side
    kv_positions: Int[Array, "B S"]
    kv_segment_ids: Int[Array, "B S"]  # 0 where a slot is empty


class KVCache(NamedTuple):
    """A full layer has a slot for every token. In a windowed one, a token takes the slot of the oldest.

    A layer writes its new tokens straight into the stack of caches, so no step copies it. A head's vectors lie
    together, as [B, H, S, D].
    """

    keys: Keys
    carry: Any  # of the encoding's `prepare`
    filled: Int[Array, ""]

    @classmethod
    def empty(
        cls, config: ModelConfig, kind: LayerKind, tags: Any, params: Params, batch: int, capacity: int
    ) -> "KVCache":
        """`tags` is `Layer.tags` for one token in each row."""
        slots = min(kind.window or capacity, capacity)
        x = jnp.zeros((batch, 1, config.width), config.dtype)
        q, v = (
            jnp.zeros((batch, 1, n, config.head_width), x.dtype) for n in (config.heads, config.num_kv_heads)
        )
        places = jnp.zeros((batch, 1), jnp.int32)
        _, side, carry = jax.eval_shape(kind.encoding.prepare, params, Layer(x, q, v, v, places, tags))
        k = jnp.zeros_like(v, shape=(*v.shape[:3], cached.key_width(kind.encoding, params, q.shape)))
        keys = jax.tree.map(
            lambda one: _turned(jnp.zeros((batch, slots, *one.shape[2:]), one.dtype)),
            Keys(k, v, side, places, places),
        )
        return cls(_laid_out(keys), jax.tree.map(jnp.zeros_like, carry), jnp.int32(0))

    def attend(
        self, call: dict[str, Any], carry: Any, info: TokenInfo, implementation: str | None
    ) -> tuple[Array, "KVCache"]:
        """The attention of new tokens to themselves and all before, given the arguments for them alone."""
        call = cached.mapped(call)
        new = Keys._make(call[name] for name in Keys._fields)
        filled = read_cache(self.filled, info)
        count, slots = new.k.shape[1], self.keys.kv_positions.shape[-1]
        is_ring = slots == call["window"]
        needs_order = count > 1 or any(map(call["encoding"].has, ("attend", "visit")))
        if is_ring and needs_order:
            in_order = jax.tree.map(lambda x: jnp.roll(x, -filled, 1), _read(self.keys, info))
            keys = jax.tree.map(lambda old, added: jnp.concatenate([old, added], 1), in_order, new)
            newest = jax.tree.map(lambda x: jnp.roll(x[:, count:], filled + count, 1), keys)
            stack = _write(self.keys, info, newest, 0, filled)
        else:
            stack = _write(self.keys, info, new, filled % slots, filled)
            keys = _read(stack, info)
        offset = None if is_ring else filled
        whole_call = call | keys._asdict() | {"offset": offset}
        heads = cached.attention(whole_call, implementation, heads_lie_apart=True)
        return heads, KVCache(
            stack, write_cache(self.carry, info, carry), write_cache(self.filled, info, filled + count)
        )


def _read(stack: Keys, info: TokenInfo) -> Keys:
    return jax.tree.map(_turned, read_cache(stack, info))


def _write(stack: Keys, info: TokenInfo, new: Keys, slot: Array | int, filled: Array) -> Keys:
    def write(stack: Array, part: Array) -> Array:
        corner = (0, 0, slot, 0) if part.ndim == 4 else (0, slot, 0)[: part.ndim]
        return lax.dynamic_update_slice(stack, _turned(part)[None], (info.repeat, *corner))

    return _laid_out(cpu.unfused(lambda stack: jax.tree.map(write, stack, new), stack, filled))


def _laid_out(keys: Keys) -> Keys:
    return keys._replace(k=sharding.constrain(keys.k, "cache"), v=sharding.constrain(keys.v, "cache"))


def _turned(x: Array) -> Array:
    """From the layout of attention's arguments to the cache's, or back."""
    return x.swapaxes(1, 2) if x.ndim == 4 else x
