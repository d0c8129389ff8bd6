"""Checks the arguments of `attention` and fills in their defaults."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from pe_jax.encodings.base import Encoding, Params, Side, check_length, check_positions
from pe_jax.errors import UserError, require
from pe_jax.kernels.call import Operands, Options, Sequence


def resolve(
    q: Array,
    k: Array,
    v: Array,
    *,
    encoding: Encoding,
    params: Params | None = None,
    positions: Array | None = None,
    kv_positions: Array | None = None,
    segment_ids: Array | None = None,
    kv_segment_ids: Array | None = None,
    side: Side | None = None,
    kv_side: Side | None = None,
    offset: Array | int | None = None,
    kv_offset: Array | int | None = None,
    is_causal: bool = False,
    window: int | None = None,
    scale: float | None = None,
    return_lse: bool = False,
    interpret: bool = False,
) -> tuple[Options, Operands]:
    """The call that these arguments of `attention` describe."""
    q, k, v = jnp.asarray(q), jnp.asarray(k), jnp.asarray(v)
    _check_vectors(q, k, v)
    (batch, length, heads, width), kv_length = q.shape, k.shape[1]
    require(
        isinstance(encoding, Encoding), f"encoding must be an instance such as pe.RoPE(), not {encoding!r}"
    )
    require(is_causal or not encoding.causal_only, f"{encoding} is defined only with is_causal=True")
    require(
        window is None or (isinstance(window, numbers.Integral) and window > 0),
        f"window must be a positive Python integer or None, not {window!r}",
    )
    require(not isinstance(scale, jax.core.Tracer), "scale must be a constant: multiply q by a traced factor")
    require(
        side is not None or kv_side is not None or not encoding.has("prepare"),
        f"{encoding} needs the side and kv_side that its prepare() returns",
    )

    shift, offset, kv_offset = _offsets(offset, kv_offset, max(kv_length - length, 0), batch)
    consecutive = positions is None and kv_positions is None
    if consecutive and shift is not None:
        check_length(encoding, max(shift + length, kv_length))
    positions, kv_positions = _pair("positions", positions, kv_positions, q, k, is_causal)
    if positions is None:
        positions = offset[:, None] + jnp.arange(length, dtype=jnp.int32)[None]
    if kv_positions is None:
        kv_positions = kv_offset[:, None] + jnp.arange(kv_length, dtype=jnp.int32)[None]
    check_positions(encoding, positions)
    check_positions(encoding, kv_positions)

    segment_ids, kv_segment_ids = _pair("segment_ids", segment_ids, kv_segment_ids, q, k, is_causal)
    require(
        (segment_ids is None) == (kv_segment_ids is None),
        "pass kv_segment_ids too: they default to segment_ids only with as many queries as keys",
    )

    options = Options(
        encoding=encoding,
        is_causal=bool(is_causal),
        window=None if window is None else int(window),
        scale=width**-0.5 if scale is None else float(scale),
        num_heads=heads,
        shift=shift,
        consecutive=consecutive,
        return_lse=return_lse,
        interpret=interpret,
    )
    operands = Operands(
        q=_clear_padding(q, segment_ids),
        k=_clear_padding(k, kv_segment_ids),
        v=_clear_padding(v, kv_segment_ids),
        params=_params(encoding, params, heads, width),
        rows=Sequence(positions, segment_ids, _side("side", side, q.shape[:3], segment_ids)),
        cols=Sequence(
            kv_positions, kv_segment_ids, _side("kv_side", kv_side, (batch, kv_length, heads), kv_segment_ids)
        ),
        shift=offset - kv_offset,
        first_head=jnp.int32(0),
    )
    return options, operands


def _check_vectors(q: Array, k: Array, v: Array) -> None:
    shapes = f"got q {q.shape}, k {k.shape} and v {v.shape}"
    require(q.ndim == k.ndim == v.ndim == 4, f"q, k and v must be [batch, length, heads, width]; {shapes}")
    require(q.size and k.size and v.size, f"q, k and v cannot be empty; {shapes}")
    require(k.shape[:3] == v.shape[:3], f"k and v must agree in batch, length and heads; {shapes}")
    require(q.shape[::3] == k.shape[::3], f"q and k must agree in batch and width; {shapes}")
    require(q.shape[2] % k.shape[2] == 0, f"the query heads must be a multiple of the KV heads; {shapes}")
    require(
        q.dtype == k.dtype == v.dtype and q.dtype in (jnp.float32, jnp.bfloat16, jnp.float16),
        f"q, k and v must all be float32, bfloat16 or float16; got {q.dtype}, {k.dtype} and {v.dtype}",
    )


def _integers(name: str, x: Any, shape: tuple[int, ...]) -> Array:
    x = jnp.asarray(x)
    require(jnp.issubdtype(x.dtype, jnp.integer), f"{name} must be integers, not {x.dtype}")
    require(x.shape in (shape, shape[1:], (1, *shape[1:])), f"{name} must have shape {shape}, not {x.shape}")
    return jnp.broadcast_to(x.astype(jnp.int32), shape)


def _offsets(offset: Any, kv_offset: Any, surplus: int, batch: int) -> tuple[int | None, Array, Array]:
    """Their difference if it is known now, and both as arrays. By default the queries are the last ones."""
    kv_offset = 0 if kv_offset is None else kv_offset
    kv_offsets = _integers("kv_offset", kv_offset, (batch,))
    if offset is None:
        return surplus, kv_offsets + surplus, kv_offsets
    known = isinstance(offset, numbers.Integral) and isinstance(kv_offset, numbers.Integral)
    return int(offset) - int(kv_offset) if known else None, _integers("offset", offset, (batch,)), kv_offsets


def _pair(name: str, rows: Any, cols: Any, q: Array, k: Array, is_causal: bool) -> tuple[Any, Any]:
    """Checks a per-token argument of each side, and fills in one from the other where they line up."""
    length, kv_length = q.shape[1], k.shape[1]
    rows = None if rows is None else _integers(name, rows, q.shape[:2])
    cols = None if cols is None else _integers(f"kv_{name}", cols, k.shape[:2])
    if rows is None and cols is not None:
        require(length == kv_length or (is_causal and length < kv_length), f"pass {name} beside kv_{name}")
        rows = cols[:, -length:]
    return rows, rows if cols is None and length == kv_length else cols


def _params(encoding: Encoding, params: Params | None, heads: int, width: int) -> Params:
    """The parameters in float32. JAX clamps an index that is out of range, so their shapes are checked."""
    params = jax.tree.map(lambda p: jnp.asarray(p, jnp.float32), {} if params is None else params)
    given = _shapes(params)

    def expected(model_dim: int) -> dict[str, tuple[int, ...]]:
        sizes = {"num_heads": heads, "head_dim": width, "model_dim": model_dim}
        return _shapes(jax.eval_shape(lambda: encoding.init(jax.random.key(0), **sizes)))

    # The model's width is not known here: an axis that changes with it may have any size.
    first, second = expected(heads * width), expected(2 * heads * width)
    fits = given.keys() == first.keys() and all(
        len(shape) == len(first[name])
        and all(n == a or a != b for n, a, b in zip(shape, first[name], second[name], strict=True))
        for name, shape in given.items()
    )
    if not fits:
        raise UserError(f"{encoding} needs params shaped {first}, as its init() returns; got {given}")
    return params


def _shapes(tree: Any) -> dict[str, tuple[int, ...]]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf.shape for path, leaf in leaves}


def _side(name: str, side: Side | None, shape: tuple[int, ...], segments: Array | None) -> Side:
    batch, length, heads = shape

    def check(x: Any) -> Array:
        require(
            np.ndim(x) in (3, 4) and x.shape[:2] == (batch, length) and heads % x.shape[2] == 0,
            f"each value of {name} must be [{batch}, {length}, heads] or [{batch}, {length}, heads, width], "
            f"where heads divides {heads}; got {np.shape(x)}",
        )
        return _clear_padding(jnp.asarray(x, jnp.float32), segments)

    return jax.tree.map(check, {} if side is None else side)


def _clear_padding(x: Array, segments: Array | None) -> Array:
    """A weight of zero does not silence a NaN, so whatever the padding holds is removed first."""
    if segments is None:
        return x
    return jnp.where(jnp.expand_dims(segments != 0, range(2, x.ndim)), x, 0)
