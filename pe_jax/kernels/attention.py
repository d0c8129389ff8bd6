"""The one attention function."""

import functools
import inspect
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, Real

from pe_jax.encodings.base import Encoding, Params, Side
from pe_jax.encodings.coordinates import Coordinates
from pe_jax.encodings.nope import NoPE, in_attention
from pe_jax.errors import require, require_choice
from pe_jax.kernels import arguments, hooks, meshes, regions, sharded, softmax, unordered
from pe_jax.kernels.call import Operands, Options, Result


@meshes.on_any_mesh
def attention(
    q: Float[Array, "B T H D"],
    k: Float[Array, "B S H_kv D"],
    v: Float[Array, "B S H_kv D_v"],
    *,
    encoding: Encoding = NoPE(),  # noqa: B008 (frozen)
    params: Params | None = None,
    positions: Int[Array, "B T"] | None = None,
    kv_positions: Int[Array, "B S"] | None = None,
    coordinates: Real[ArrayLike, "B T axes"] | Coordinates | None = None,
    kv_coordinates: Real[ArrayLike, "B S axes"] | Coordinates | None = None,
    segment_ids: Int[Array, "B T"] | None = None,
    kv_segment_ids: Int[Array, "B S"] | None = None,
    side: Side | None = None,
    kv_side: Side | None = None,
    offset: Int[Array, "#B"] | int | None = None,
    kv_offset: Int[Array, "#B"] | int | None = None,
    is_causal: bool = False,
    window: int | None = None,
    scale: float | None = None,
    return_lse: bool = False,
    implementation: str | None = None,
    interpret: bool = False,
    key_start: Int[Array, "#B #T"] | int | None = None,
    key_stop: Int[Array, "#B #T"] | int | None = None,
    mask: Bool[Array, "#B #H #T #S"] | None = None,
    bias: Float[Array, "#B #H #T #S"] | None = None,
    soft_cap: float | None = None,
    sink_logits: Float[Array, "H"] | None = None,
    dropout_rate: float = 0.0,
    dropout_key: PRNGKeyArray | None = None,
    kv_indices: Int[Array, "B S"] | None = None,
    precision: jax.lax.PrecisionLike = None,
    q_sharding: jax.P | jax.NamedSharding | None = None,
    head_offset: Int[Array, ""] | int = 0,
    num_heads: int | None = None,
) -> Any:
    """Softmax attention with a positional encoding, in memory that is linear in the length.

    Masks go by offset plus array index, and encodings by position. All masks that are given apply
    together. A row with nothing to attend to gives zeros, a log-sum-exp of -1e30, and finite gradients.

    On a mesh, the call is split as `q` and `k` are: by examples, by heads, and by tokens, with ring attention.

    Args:
        q: Queries, in float32, bfloat16, float16 or float64.
        k: Keys. Each KV head serves H / H_kv consecutive query heads. Mixed dtypes are promoted.
        v: Values, which may have a width of their own.
        encoding: Its `transform`, `attend`, `query`, `key`, `lag_bias`, `score` and `output` hooks are applied.
            One that acts only elsewhere, such as `Sinusoidal`, raises.
        params: What `encoding.init` returned.
        positions: The queries' positions. By default those in `kv_positions` where the queries stand, or
            without those, offset plus index. With segments, they count from the start of each.
        kv_positions: The keys' positions. By default `positions` if T == S, else kv_offset plus index.
        coordinates: Where the queries stand on each axis, for an encoding such as `AxialRoPE`: integers or floats,
            [B, T, axes] or [T, axes]. By default those in `kv_coordinates` where the queries stand, or without
            those, the position on every axis. Pass 64-bit values into `jax.jit` as `Coordinates.of(values)`.
        kv_coordinates: The keys' coordinates. By default `coordinates`, if T == S.
        segment_ids: Tokens attend only within their own segment, and segment 0 is padding. By default
            those in `kv_segment_ids` where the queries stand.
        kv_segment_ids: The keys' segments. By default `segment_ids`, if T == S.
        side: The queries' side values, from `encoding.prepare`.
        kv_side: The keys' side values.
        offset: Where the first query stands. By default the queries are the last T of the keys.
        kv_offset: Where the first key stands. By default 0.
        is_causal: Whether a query sees only the keys that stand at or before it.
        window: A query sees only keys fewer than this many places away, so 1 is itself alone.
        scale: Multiplies the dot products, before any bias. By default 1 / sqrt(D).
        return_lse: Whether to also return each row's log-sum-exp, in float32. It is differentiable.
        implementation: "reference", "xla", "tpu", "gpu" or "cudnn". One that cannot do the job raises and
            says why. None picks the fastest that can.
        interpret: Runs a Pallas kernel on the CPU, slowly, for testing.
        key_start: Each query sees only the keys that stand here or later.
        key_stop: Each query sees only the keys that stand before this. With `key_start` it gives prefix-LM,
            block-causal and chunked attention, and the kernels skip what they hide.
        mask: True where a query may see a key. It and `bias` take quadratic memory.
        bias: Added to the logits, after the encoding's hooks. It has a gradient, and -inf hides a key.
        soft_cap: Turns each scaled dot product x into soft_cap * tanh(x / soft_cap), before any bias.
        sink_logits: For each head, one more logit in every softmax, which has no value. It has a gradient,
            and counts in the log-sum-exp.
        dropout_rate: The share of the weights that are set to zero. The rest are scaled up to match.
        dropout_key: For dropout. One key gives one pattern, on every implementation and every mesh.
        kv_indices: Where each key stands, in place of kv_offset plus index, as in a cache that wraps round.
            A negative one marks an empty slot. By default the last query then stands at the greatest.
        precision: Of the matrix products in both passes, as `jax.lax` takes it.
        q_sharding: How the mesh splits [batch, length, heads]. Give it for Auto axes on a TPU, where JAX cannot
            tell. Elsewhere it saves the gradient a second run of the forward kernel.
        head_offset: Inside your own `jax.shard_map`, the model's number for this shard's first head.
        num_heads: Inside your own `jax.shard_map`, the query heads of the whole model, which `params` are for.

    Returns:
        The output, [B, T, H, D_v] in the dtype of `q`. With `return_lse`, that and the log-sum-exp, [B, T, H].

    Example:
        >>> import jax, pe_jax as pe
        >>> q = k = v = jax.numpy.ones((1, 16, 4, 8))
        >>> params = pe.PoPE().init(jax.random.key(0), num_heads=4, head_dim=8)
        >>> pe.attention(q, k, v, encoding=pe.PoPE(), params=params, is_causal=True).shape
        (1, 16, 4, 8)
    """
    q = jnp.asarray(q)
    options, operands = arguments.resolve(
        q,
        k,
        v,
        encoding=encoding,
        params=params,
        positions=positions,
        kv_positions=kv_positions,
        coordinates=coordinates,
        kv_coordinates=kv_coordinates,
        segment_ids=segment_ids,
        kv_segment_ids=kv_segment_ids,
        side=side,
        kv_side=kv_side,
        offset=offset,
        kv_offset=kv_offset,
        is_causal=is_causal,
        window=window,
        key_start=key_start,
        key_stop=key_stop,
        mask=mask,
        bias=bias,
        scale=scale,
        soft_cap=soft_cap,
        sink_logits=sink_logits,
        dropout_rate=dropout_rate,
        dropout_key=dropout_key,
        return_lse=return_lse,
        interpret=interpret,
        kv_indices=kv_indices,
        precision=precision,
        q_sharding=q_sharding,
        head_offset=head_offset,
        num_heads=num_heads,
    )
    require(
        in_attention(encoding) is encoding,
        f"{encoding} does not act in attention: apply its input() to the embeddings, and pass no encoding here",
    )
    require(
        q.dtype != jnp.float16 or encoding.fits_float16 or implementation in (None, "xla", "reference"),
        f"{encoding} overflows float16, so only 'xla' runs it there, in float32: use bfloat16 for {implementation!r}",
    )
    out, lse = serve(implementation, options, operands)
    out = out.astype(q.dtype)
    return out if lse is None or not return_lse else (out, lse)


def check_options(options: Iterable[str], reserved: Iterable[str]) -> None:
    """Raises unless a function that sets the `reserved` arguments of `attention` can pass it these too."""
    for name in options:
        require(name not in reserved, f"{name} cannot be an option here: the layer sets it")
        require_choice("option of attention", name, inspect.signature(attention).parameters)


def serve(implementation: str | None, options: Options, operands: Operands) -> Result:
    """Runs a resolved call on the active mesh. With sinks or regions, the output is in float32."""
    kernel = functools.partial(unordered.attend, functools.partial(sharded.attend, implementation))
    out, lse = regions.attend(kernel, options, operands)
    if lse is not None and operands.sinks is not None:
        out, lse = softmax.with_sinks(out, lse, operands.sinks)
    return hooks.map_outputs(options, operands, out), lse
