"""Checks the arguments of `attention` and fills in their defaults."""

import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from pe_jax.encodings.base import Encoding, Params, Side
from pe_jax.encodings.checks import INT32, Checks, require_shape
from pe_jax.encodings.limits import check_length, check_positions
from pe_jax.encodings.walking import normalizes
from pe_jax.errors import UserError, require
from pe_jax.kernels import hooks, manual, masks, meshes, softmax, tokens, transform
from pe_jax.kernels.call import Dense, Operands, Options, Sequence


def resolve(
    q: Array,
    k: Array,
    v: Array,
    *,
    encoding: Encoding,
    params: Params | None = None,
    positions: Array | None = None,
    kv_positions: Array | None = None,
    coordinates: Any = None,
    kv_coordinates: Any = None,
    segment_ids: Array | None = None,
    kv_segment_ids: Array | None = None,
    side: Side | None = None,
    kv_side: Side | None = None,
    offset: Array | int | None = None,
    kv_offset: Array | int | None = None,
    is_causal: bool = False,
    window: int | None = None,
    key_start: Array | int | None = None,
    key_stop: Array | int | None = None,
    mask: Array | None = None,
    bias: Array | None = None,
    scale: float | None = None,
    soft_cap: float | None = None,
    sink_logits: Array | None = None,
    dropout_rate: float = 0.0,
    dropout_key: PRNGKeyArray | None = None,
    return_lse: bool = False,
    interpret: bool = False,
    kv_indices: Array | None = None,
    precision: jax.lax.PrecisionLike = None,
    q_sharding: Any = None,
    head_offset: Array | int = 0,
    num_heads: int | None = None,
) -> tuple[Options, Operands]:
    """The call that these arguments of `attention` describe."""
    q, k, v = jnp.asarray(q), jnp.asarray(k), jnp.asarray(v)
    _check_vectors(q, k, v)
    batch, length, heads, head_dim = q.shape
    kv_length = k.shape[1]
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
    _check_softmax(soft_cap, dropout_rate, dropout_key)
    require(
        not encoding.has("visit") or (mask is None and bias is None and not dropout_rate),
        f"{encoding} walks through the keys, and takes no dense mask, no bias and no dropout",
    )
    require(sink_logits is None or normalizes(encoding), f"{encoding} has no softmax for sink_logits to join")

    checks = Checks()
    first_head = manual.first_head(q, head_offset, num_heads, checks)
    model_heads = heads if num_heads is None else int(num_heads)
    layout = tokens.Layout(batch, (length, kv_length), offset, kv_offset, checks, kv_indices)
    consecutive = positions is None and kv_positions is None and kv_indices is None
    if consecutive and layout.shift is not None and layout.has_known_lengths:
        check_length(encoding, max(layout.shift + length, kv_length))
    rows, cols = layout.places((positions, kv_positions), (segment_ids, kv_segment_ids), is_causal)
    reads_absolute_positions = not encoding.shift_invariant or encoding.has("output")
    if positions is None and kv_positions is None and reads_absolute_positions:
        # Within a segment, the lags stay those of the indices.
        rows, cols = layout.within_documents(rows, cols)
    for places in (rows, cols):
        check_positions(encoding, places.positions)
    if not consecutive and (encoding.has("lag_bias") or encoding.has("score")):
        _check_lags(rows.positions, cols.positions)
    token_coordinates = transform.coordinates(
        encoding, (coordinates, kv_coordinates), layout, (rows, cols), is_causal
    )
    dtype = q.dtype if q.dtype == k.dtype == v.dtype else jnp.result_type(q, k, v)
    if dtype == jnp.float16 and not encoding.fits_float16:
        dtype = jnp.float32
    split = meshes.split_of(q, k, q_sharding)
    q, k, v = (x.astype(dtype) for x in (q, k, v))
    wide = hooks.wide_dtype(q)

    options = Options(
        encoding=encoding,
        is_causal=bool(is_causal),
        window=None if window is None or window >= tokens.FARTHEST else int(window),
        scale=head_dim**-0.5 if scale is None else float(scale),
        num_heads=model_heads,
        shift=layout.shift,
        consecutive=consecutive,
        return_lse=return_lse or sink_logits is not None or encoding.has("attend"),
        interpret=interpret,
        soft_cap=None if soft_cap is None else float(soft_cap),
        dropout_rate=float(dropout_rate),
        precision=precision_name(precision),
        split=split,
    )
    start = layout.columns("key_start", key_start, rows.segments)
    stop = layout.columns("key_stop", key_stop, rows.segments)
    reach = masks.of_ranges(options, layout.shifts, start, stop)
    row_seeds = col_seeds = None
    if dropout_rate and dropout_key is not None:
        row_seeds, col_seeds = softmax.dropout_seeds(dropout_key, q.shape[:3], (batch, kv_length, 1))

    is_transformed = token_coordinates is not None
    real_keys = layout.real_keys(cols.segments)
    q = checks.guard(_fill_padding(q, rows.segments, is_hooked=encoding.has("query") or is_transformed))
    k = _fill_padding(k, real_keys, is_hooked=encoding.has("key") or is_transformed)
    v = _fill_padding(v, real_keys, is_hooked=False)
    params = _params(encoding, params, model_heads, head_dim, wide)
    side = _side("side", side, (batch, length, heads), rows.segments, wide)
    kv_side = _side("kv_side", kv_side, (batch, kv_length, heads), real_keys, wide)
    operands = Operands(
        q=q,
        k=k,
        v=v,
        params=params,
        rows=Sequence(rows.positions, rows.segments, side, reach, row_seeds),
        cols=Sequence(
            cols.positions, cols.segments, kv_side, dropout_seeds=col_seeds, indices=layout.kv_indices
        ),
        shift=layout.shifts,
        first_head=first_head,
        dense=_dense(mask, bias, (batch, heads, length, kv_length), wide),
        sinks=None if sink_logits is None else _sinks(sink_logits, heads, wide),
    )
    manual.check_shared_keys(options, operands)
    options, operands = transform.apply(options, operands, token_coordinates)
    if num_heads is None:
        manual.check_needs_no_head(options, operands)
    return options, operands


def precision_name(precision: Any) -> str | None:
    """The precision as `jax.default_matmul_precision` names it. Of a pair, the higher serves both operands."""
    if precision is None:
        return jax.config.values["jax_default_matmul_precision"]
    if isinstance(precision, jax.lax.DotAlgorithmPreset):
        return precision.name if precision.name != "DEFAULT" else "default"
    if isinstance(precision, str) and precision in jax.lax.DotAlgorithmPreset.__members__:
        return precision_name(jax.lax.DotAlgorithmPreset[precision])
    try:
        levels = [
            jax.lax.Precision(x) for x in (precision if isinstance(precision, tuple | list) else [precision])
        ]
    except ValueError:
        raise UserError(
            f"precision must be a jax.lax.Precision, a DotAlgorithmPreset or the name of one, not {precision!r}"
        ) from None
    return max(levels, key=lambda level: level.value).name.lower()


def _check_vectors(q: Array, k: Array, v: Array) -> None:
    shapes = f"got q {q.shape}, k {k.shape} and v {v.shape}"
    for x in (q, k, v):
        require_shape(x, (None,) * 4, f"q, k and v must be [batch, length, heads, width]; {shapes}")
        require(x.size, f"q, k and v cannot be empty; {shapes}")
    require_shape(v, (*k.shape[:3], None), f"k and v must agree in batch, length and heads; {shapes}")
    require_shape(k, (q.shape[0], ..., q.shape[3]), f"q and k must agree in batch and width; {shapes}")
    require(q.shape[2] % k.shape[2] == 0, f"the query heads must be a multiple of the KV heads; {shapes}")
    require(
        all(x.dtype in (jnp.float32, jnp.bfloat16, jnp.float16, jnp.float64) for x in (q, k, v)),
        f"q, k and v must be float32, bfloat16, float16 or float64; got {q.dtype}, {k.dtype} and {v.dtype}",
    )


def _check_softmax(soft_cap: Any, dropout_rate: Any, dropout_key: Any) -> None:
    def is_number(x: Any) -> bool:
        return isinstance(x, numbers.Real) and not isinstance(x, bool)

    require(
        soft_cap is None or (is_number(soft_cap) and 0 < soft_cap < math.inf),
        f"soft_cap must be a positive Python number or None, not {soft_cap!r}",
    )
    require(
        is_number(dropout_rate) and 0 <= dropout_rate < 1,
        f"dropout_rate must be a Python number in [0, 1), not {dropout_rate!r}",
    )
    require(
        dropout_rate == 0 or isinstance(dropout_key, jax.Array),
        f"dropout needs a dropout_key from jax.random.key, not {dropout_key!r}; for none, pass dropout_rate=0",
    )


def _dense(mask: Any, bias: Any, shape: tuple[int, ...], dtype: Any) -> Dense:
    def check(name: str, x: Any, kind: Any, advice: str) -> Array:
        x = jnp.asarray(x)
        require(jnp.issubdtype(x.dtype, kind), f"{name} cannot be {x.dtype}: {advice}")
        padded_shape = (1,) * (4 - x.ndim) + x.shape
        require(
            x.ndim <= 4 and all(n in (1, m) for n, m in zip(padded_shape, shape, strict=True)),
            f"{name} must broadcast to [batch, heads, queries, keys], which is {shape}; got {x.shape}",
        )
        return x.reshape(padded_shape)

    if mask is not None:
        mask = check(
            "mask", mask, jnp.bool_, "it is True where a query sees a key, and bias is what is added"
        )
    if bias is not None:
        bias = check("bias", bias, jnp.floating, "it is added to the logits, and mask is what hides keys")
    return Dense(mask, None if bias is None else bias.astype(dtype))


def _sinks(logits: Any, heads: int, dtype: Any) -> Array:
    logits = jnp.asarray(logits, dtype)
    require_shape(
        logits, (heads,), f"sink_logits must be [{heads}], one for each query head; got {logits.shape}"
    )
    return logits


def _check_lags(*positions: Array) -> None:
    known = [x for x in map(tokens.known, positions) if x is not None]
    span = max((x.max() for x in known), default=0) - min((x.min() for x in known), default=0)
    require(span <= INT32.max, f"differences of positions must fit in int32, and reach {span}")


def _params(encoding: Encoding, params: Params | None, heads: int, head_dim: int, dtype: Any) -> Params:
    """The parameters in this dtype. JAX clamps an index that is out of range, so their shapes are checked."""
    params = jax.tree.map(lambda p: jnp.asarray(p, dtype), {} if params is None else params)
    given = _shapes(params)

    def expected(model_dim: int) -> dict[str, tuple[int, ...]]:
        sizes = {"num_heads": heads, "head_dim": head_dim, "model_dim": model_dim}
        return _shapes(jax.eval_shape(lambda: encoding.init(jax.random.key(0), **sizes)))

    # The model's width is not known here: an axis that changes with it may have any size.
    narrow, wide = expected(heads * head_dim), expected(2 * heads * head_dim)

    def fits(name: str) -> bool:
        axes = zip(given[name], narrow[name], wide[name], strict=True)
        return len(given[name]) == len(narrow[name]) and all(size == a or a != b for size, a, b in axes)

    if given.keys() != narrow.keys() or not all(map(fits, given)):
        advice = (
            f". In jax.shard_map, {manual.ADVICE}" if jax.sharding.get_abstract_mesh().manual_axes else ""
        )
        raise UserError(
            f"{encoding} needs params shaped {narrow}, as its init() returns; got {given}{advice}"
        )
    return params


def _shapes(tree: Any) -> dict[str, tuple[int, ...]]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf.shape for path, leaf in leaves}


def _side(name: str, side: Side | None, shape: tuple[int, ...], segments: Array | None, dtype: Any) -> Side:
    batch, length, heads = shape

    def check(x: Any) -> Array:
        require(
            np.ndim(x) in (3, 4) and x.shape[:2] == (batch, length) and heads % x.shape[2] == 0,
            f"each value of {name} must be [{batch}, {length}, heads] or [{batch}, {length}, heads, width], "
            f"where heads divides {heads}; got {np.shape(x)}",
        )
        return _fill_padding(jnp.asarray(x, dtype), segments, is_hooked=True)

    return jax.tree.map(check, {} if side is None else side)


def _fill_padding(x: Array, segments: Array | None, *, is_hooked: bool) -> Array:
    """A weight of zero does not silence a NaN, so whatever the padding holds is replaced first.

    A hook may divide by what it is given, or normalise it, so there the filler is positive and not constant.
    """
    if segments is None:
        return x
    ramp = np.linspace(0.5, 0.75, x.shape[3]) if x.ndim == 4 else np.array([0.5])
    filler = np.expand_dims(ramp.astype(x.dtype), tuple(range(x.ndim - 1))) if is_hooked else 0
    return jnp.where(jnp.expand_dims(segments != 0, range(2, x.ndim)), x, filler)
