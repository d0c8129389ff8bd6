"""`attention`, with the signature and the conventions of Flax's `dot_product_attention`. It needs no Flax."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from pe_jax.encodings.base import Encoding, Params
from pe_jax.encodings.checks import Checks
from pe_jax.encodings.limits import check_length
from pe_jax.encodings.nope import NoPE, acts_within
from pe_jax.errors import require
from pe_jax.kernels import hooks, meshes
from pe_jax.kernels.attention import attention, check_options
from pe_jax.kernels.call import MASKED

_FLAX_GIVES = "q", "k", "v", "mask", "dropout_rate", "dropout_key", "return_lse"
_PLACES = {"positions", "kv_positions", "segment_ids", "kv_segment_ids"}


def attention_fn(
    encoding: Encoding = NoPE(),  # noqa: B008 (frozen)
    params: Params | None = None,
    **options: Any,
) -> Callable[..., Array]:
    """Makes the `attention_fn` of a `MultiHeadAttention`, in Flax NNX or Linen.

    With no encoding it gives what Flax's own does, with the same dropout for the same key. With one,
    `decode=True` gives what a whole pass does. What it cannot honour raises.

    Args:
        encoding: One that acts in attention, and has no `prepare` hook. For those, use `pe.nnx.Attention`.
        params: What `encoding.init` returned. In Linen they learn if they come from `self.param`. In NNX they
            are constants: to learn them, use `pe.nnx.Attention`.
        **options: Those of `pe.attention`, such as `is_causal`, `window` and `coordinates`.

    Returns:
        A function with the arguments of Flax's `dot_product_attention`.

    Example:
        >>> import pe_jax as pe
        >>> from flax import nnx
        >>> attend = pe.attention_fn(pe.RoPE(), is_causal=True)
        >>> layer = nnx.MultiHeadAttention(2, 16, attention_fn=attend, decode=False, rngs=nnx.Rngs(0))
        >>> jax.eval_shape(layer, jnp.ones((1, 5, 16))).shape
        (1, 5, 16)
    """
    check_layer(encoding, options, _FLAX_GIVES)
    require(
        not (encoding.has("prepare") or encoding.has("value")),
        f"{encoding} reads the layer's input, which Flax does not pass on: use pe.nnx.Attention",
    )
    require(not encoding.has("output"), f"{encoding} maps the output of attention: use pe.nnx.Attention")
    has_places = "window" in options or acts_within(encoding)

    def attend(
        query: Array,
        key: Array,
        value: Array,
        bias: Array | None = None,
        mask: Array | None = None,
        broadcast_dropout: bool = True,
        dropout_rng: PRNGKeyArray | None = None,
        dropout_rate: float = 0.0,
        deterministic: bool = False,
        dtype: Any = None,
        precision: Any = None,
        module: Any = None,
        *,
        is_causal: bool = False,
        input_positions: Array | None = None,
        force_fp32_for_softmax: bool = True,  # which it always is
        # Linen passes only the arguments that a function names, so these are named in order to refuse them.
        qk_attn_weights_einsum: Any = None,
        attn_weights_value_einsum: Any = None,
    ) -> Array:
        require(
            qk_attn_weights_einsum is None and attn_weights_value_einsum is None,
            "fused attention has no einsum to replace",
        )
        batch, dtype = query.shape[:-3], dtype or jnp.result_type(query, key, value)
        q, k, v = (jnp.asarray(x, dtype).reshape(-1, *x.shape[-3:]) for x in (query, key, value))
        call = {"encoding": encoding, "params": params, **options}
        call["is_causal"] = is_causal or options.get("is_causal", False)
        if precision is not None:
            require("precision" not in options, "precision is given twice: to attention_fn, and in the call")
            call["precision"] = precision
        if bias is not None:
            require("bias" not in options, "bias is given twice: to attention_fn, and in the call")
            call["bias"] = _flattened(bias, batch)
        if mask is not None:
            call["mask"] = _flattened(mask, batch) != 0
        if input_positions is not None:
            require("positions" not in options, "positions are given twice: to attention_fn, and in the call")
            require(
                q.shape[1] == k.shape[1] or "kv_positions" in options,
                "Flax's cache keeps no input_positions: use pe.nnx.Attention, or give attention_fn kv_positions",
            )
            call["positions"] = input_positions.reshape(-1, q.shape[1])

        checks = Checks()
        if q.shape[1] != k.shape[1] and "offset" not in options:
            call |= _alignment(q, k, call, has_places, checks)
        if "mask" in call and not encoding.shift_invariant and not call.keys() & _PLACES:
            _check_one_document(call["mask"], call.get("offset", 0), checks)
        keep = None
        if dropout_rate and not deterministic:
            require(0 < dropout_rate < 1, f"dropout_rate must be in [0, 1), not {dropout_rate}")
            require(dropout_rng is not None, "dropout needs a dropout_rng")
            leading = (1,) * (len(batch) + 1) if broadcast_dropout else (*batch, q.shape[2])
            drawn = jax.random.bernoulli(dropout_rng, 1 - dropout_rate, (*leading, q.shape[1], k.shape[1]))  # type: ignore[arg-type]
            keep = _flattened(drawn, batch)
        if module is not None:
            _sow(
                module,
                _weights(q, k, v, **call).astype(dtype).reshape(*batch, q.shape[2], q.shape[1], k.shape[1]),
            )
        out = checks.guard(_as_flax(q, k, v, keep=keep, rate=dropout_rate, **call))
        return out.astype(dtype).reshape(*batch, *out.shape[1:])

    return attend


def check_layer(encoding: Encoding, options: Mapping[str, Any], reserved: Iterable[str]) -> None:
    """Raises unless one layer can apply all of the encoding, and can pass these options to `attention`."""
    require(
        isinstance(encoding, Encoding), f"encoding must be an instance such as pe.RoPE(), not {encoding!r}"
    )
    require(
        not (encoding.has("input") or encoding.has("tag")),
        f"{encoding} acts on a model's input, which an attention layer cannot do: apply that part to the embeddings",
    )
    check_options(options, reserved)


def _weights(q: Array, k: Array, v: Array, **call: Any) -> Float[Array, "B H T S"]:
    """The weights before dropout, in quadratic memory. They are the output for values that are one-hot."""
    one_hot = jnp.broadcast_to(jnp.eye(v.shape[1], dtype=v.dtype)[None, :, None], (*v.shape[:3], v.shape[1]))
    return _as_flax(q, k, one_hot, keep=None, rate=0.0, **call | {"implementation": "reference"}).swapaxes(
        1, 2
    )


def _sow(module: Any, weights: Array) -> None:
    """Stores the weights where the module's own function would."""
    from flax import nnx

    module.sow(
        nnx.Intermediate if isinstance(module, nnx.Module) else "intermediates", "attention_weights", weights
    )


def _flattened(x: Array, batch: tuple[int, ...]) -> Array:
    """What broadcasts to [*batch, H, T, S], with one axis for the batch."""
    require(
        x.ndim <= len(batch) + 3, f"a mask or bias must broadcast to [*batch, heads, T, S], not {x.shape}"
    )
    x = jax.lax.broadcast_to_rank(jnp.asarray(x), len(batch) + 3)
    shared = math.prod(x.shape[:-3]) == 1
    return (x if shared else jnp.broadcast_to(x, (*batch, *x.shape[-3:]))).reshape(-1, *x.shape[-3:])


def _alignment(q: Array, k: Array, call: dict[str, Any], has_places: bool, checks: Checks) -> dict[str, Any]:
    """Where the queries stand among more keys, or fewer. Flax shows its cache's index only through the mask."""
    if q.shape[1] > 1 or "mask" not in call:
        is_placed = {"positions", "kv_positions"} <= call.keys() or {
            "coordinates",
            "kv_coordinates",
        } <= call.keys()
        require(
            is_placed or not has_places,
            f"where do {q.shape[1]} queries stand among {k.shape[1]} keys? Give attention_fn an offset",
        )
        return {"offset": 0}  # Flax's causal mask starts at the first key
    if not has_places:
        return {"is_causal": False}  # the mask hides the later slots already

    def last(flags: Array) -> Array:
        return jnp.where(flags, jnp.arange(k.shape[1]), -1).max()

    check_length(call["encoding"], k.shape[1])
    index, written = last(call["mask"].any(axis=(0, 1, 2))), last((k != 0).any(axis=(0, 2, 3)))
    checks.require(
        (index < 0) | (written <= index),
        "cannot tell where the query stands: in Flax's cache it is the last key that the mask shows, and only "
        "zeros follow it. Use pe.nnx.Attention, or give attention_fn an offset",
    )
    return {"offset": jnp.maximum(index, 0) + call.get("kv_offset", 0)}


def _check_one_document(mask: Bool[Array, "#B #H #T #S"], offset: Any, checks: Checks) -> None:
    """Refuses a mask that shows padding or packing, in which an index is not a token's place in its document.

    In a whole pass, that is a later query whose first key is itself. In decoding, it is any hidden first key.
    """
    first_key = mask.argmax(axis=3)
    is_cut = first_key > 0
    if mask.shape[2] > 1:
        is_cut &= first_key == jnp.reshape(offset, (-1, 1, 1)) + jnp.arange(mask.shape[2])[None, None]
    checks.require(
        ~is_cut,
        "this encoding counts positions from each document's start, and the mask hides the start of a row: "
        "give attention_fn segment_ids or positions (kv_positions in decoding), or use pe.nnx.Attention",
    )


@meshes.on_any_mesh
def _as_flax(
    q: Array, k: Array, v: Array, *, keep: Bool[Array, "#B #H T S"] | None, rate: float, **call: Any
) -> Float[Array, "B T H D_v"]:
    """With this pattern of dropout. A query whose keys are all masked weighs them all alike, as in Flax."""
    if keep is None and "mask" not in call:
        return attention(q, k, v, **call)
    out, lse = attention(q, k, v, **call, return_lse=True)
    values = hooks.widened(hooks.repeat_heads(v, q.shape[2]))
    mean = values.mean(axis=1, keepdims=True)
    if keep is not None:  # a softmax over the pairs that are kept, scaled by their share of the whole
        out, kept = attention(q, k, v, **call | {"mask": keep & call.get("mask", True)}, return_lse=True)
        out = hooks.widened(out) * jnp.exp(kept - lse)[..., None] / (1 - rate)
        mean = jnp.einsum(
            "bhts,bshd->bthd", keep.astype(values.dtype), values, precision=call.get("precision")
        ) / (k.shape[1] * (1 - rate))
    return jnp.where((lse < MASKED / 2)[..., None], mean, hooks.widened(out)) if "mask" in call else out
