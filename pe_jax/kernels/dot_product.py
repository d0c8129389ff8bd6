"""`attention`, with the signature and the conventions of `jax.nn.dot_product_attention`."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from pe_jax.encodings.base import Encoding, Params
from pe_jax.encodings.checks import integers, require_shape
from pe_jax.encodings.nope import NoPE
from pe_jax.errors import require
from pe_jax.kernels import hooks, meshes
from pe_jax.kernels.attention import attention, check_options
from pe_jax.kernels.call import MASKED

_SET_HERE = (
    "q",
    "k",
    "v",
    "offset",
    "kv_offset",
    "kv_indices",
    "window",
    "key_start",
    "key_stop",
    "return_lse",
)


def dot_product_attention(
    query: Float[ArrayLike, "*B T H D"],
    key: Float[ArrayLike, "*B S H_kv D"],
    value: Float[ArrayLike, "*B S H_kv D"],
    bias: Float[ArrayLike, "*#B #H #T #S"] | None = None,
    mask: Bool[ArrayLike, "*#B #H #T #S"] | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: Int[ArrayLike, "B"] | None = None,
    key_value_seq_lengths: Int[ArrayLike, "B"] | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: str | None = None,
    return_residual: bool = False,
    encoding: Encoding = NoPE(),  # noqa: B008 (frozen)
    params: Params | None = None,
    positions: Int[Array, "*B T"] | None = None,
    **options: Any,
) -> Any:
    """A drop-in for `jax.nn.dot_product_attention` that takes an encoding, in memory that is linear in the length.

    It keeps JAX's conventions where those of `pe.attention` differ. The first query stands at the first key, and
    a query whose keys are all masked gets the mean of the values.

    Args:
        query: [B, T, H, D], or [T, H, D] for one example.
        key: [B, S, H_kv, D], or [S, H_kv, D].
        value: Shaped as `key`.
        bias: Added to the logits. It broadcasts to [B, H, T, S].
        mask: True where a query may see a key. It broadcasts to [B, H, T, S].
        scale: Multiplies the dot products. By default 1 / sqrt(D).
        is_causal: Whether query i sees only the keys up to key i.
        query_seq_lengths: How many queries of each example are real. The rest give zeros.
        key_value_seq_lengths: How many keys of each example are real.
        local_window_size: How many keys a query sees before its own, and how many after it. One number is both.
        implementation: As in `pe.attention`.
        return_residual: Whether to also return each row's log-sum-exp, which has no gradient.
        encoding: As in `pe.attention`.
        params: What `encoding.init` returned.
        positions: The queries' positions, and with as many keys, also theirs. By default they count from 0.
        **options: Those of `pe.attention`, such as `precision`, `q_sharding` and `segment_ids`.

    Returns:
        The output, shaped as `query`. With `return_residual`, that and the log-sum-exp, [B, T, H] or [T, H].

    Example:
        >>> import pe_jax as pe
        >>> q = k = v = jnp.ones((16, 4, 8))
        >>> pe.dot_product_attention(q, k, v, is_causal=True, encoding=pe.RoPE()).shape
        (16, 4, 8)
    """
    check_options(options, _SET_HERE)
    added_axes = max(4 - np.ndim(query), 0)
    q, k, v = (lax.broadcast_to_rank(jnp.asarray(x), max(np.ndim(x), 4)) for x in (query, key, value))
    if isinstance(scale, jax.core.Tracer) and isinstance(encoding, NoPE):
        q, scale = (q * scale).astype(q.dtype), 1.0
    if bias is not None:
        bias = jnp.asarray(bias, jnp.result_type(bias, float))
    out, residual = _as_jax(
        q,
        k,
        v,
        lengths=_lengths("query_seq_lengths", query_seq_lengths, q),
        kv_lengths=_lengths("key_value_seq_lengths", key_value_seq_lengths, q),
        sides=_sides(local_window_size),
        return_residual=return_residual,
        bias=bias,
        mask=mask,
        scale=scale,
        is_causal=is_causal,
        implementation=implementation,
        encoding=encoding,
        params=params,
        positions=positions,
        **options,
    )
    out, residual = jax.tree.map(lambda x: x.squeeze(range(added_axes)), (out, residual))
    return (out, residual) if return_residual else out


@meshes.on_any_mesh
def _as_jax(
    q: Array,
    k: Array,
    v: Array,
    *,
    lengths: Int[Array, "B 1"] | None,
    kv_lengths: Int[Array, "B 1"] | None,
    sides: tuple[int, int] | None,
    return_residual: bool,
    **options: Any,
) -> tuple[Array, Array | None]:
    masks = _masks(q.shape[1], k.shape[1], kv_lengths, sides, options["is_causal"])
    may_hide_a_row = "key_stop" in masks or options["mask"] is not None or options["bias"] is not None
    if may_hide_a_row or return_residual:
        out, lse = attention(q, k, v, offset=0, return_lse=True, **masks, **options)
    else:
        out, lse = attention(q, k, v, offset=0, **masks, **options), None
    if may_hide_a_row:
        mean = hooks.repeat_heads(v.mean(axis=1, keepdims=True), q.shape[2]).astype(out.dtype)
        out = jnp.where((lse < MASKED / 2)[..., None], mean, out)
    if lengths is not None:
        is_real = jnp.arange(q.shape[1], dtype=jnp.int32)[None] < lengths
        out = jnp.where(is_real[..., None, None], out, 0)
        lse = None if lse is None else jnp.where(is_real[..., None], lse, MASKED)
    if not return_residual:
        return out, None
    masked_in_jax = -0.7 * float(np.finfo(np.float32).max)
    return out, lax.stop_gradient(jnp.where(lse < MASKED / 2, masked_in_jax, lse).astype(out.dtype))


def _masks(
    length: int, kv_length: int, kv_lengths: Array | None, sides: tuple[int, int] | None, is_causal: bool
) -> dict[str, Any]:
    """The arguments of `attention` that hide the same keys. A `window` is preferred, as every kernel takes one."""
    masks: dict[str, Any] = {} if kv_lengths is None else {"key_stop": kv_lengths}
    if sides is None:
        return masks
    before, after = sides
    if length == kv_length and min(sides) >= 0 and (is_causal or before == after):
        return masks | {"window": before + 1}
    places = jnp.arange(length, dtype=jnp.int32)[None]
    stop = places + after + 1
    return {"key_start": places - before, "key_stop": jnp.minimum(stop, masks.get("key_stop", stop))}


def _lengths(name: str, lengths: Any, q: Array) -> Int[Array, "B 1"] | None:
    if lengths is None:
        return None
    lengths = integers(name, lengths)
    require_shape(lengths, q.shape[:1], f"{name} must have shape {q.shape[:1]}, not {lengths.shape}")
    return jnp.asarray(lengths, jnp.int32)[:, None]


def _sides(size: Any) -> tuple[int, int] | None:
    if size is None:
        return None
    sides = size if isinstance(size, tuple | list) else (size, size)
    require(
        len(sides) == 2 and all(isinstance(side, numbers.Integral) for side in sides),
        f"local_window_size must be a Python integer or a pair of them, not {size!r}",
    )
    before, after = (min(int(side), 2**29) for side in sides)  # which is past any key, and sums in int32
    return before, after
