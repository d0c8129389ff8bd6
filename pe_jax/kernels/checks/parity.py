"""Compares an implementation with the reference, in values and in every gradient."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from pe_jax.encodings.base import TAGS, Encoding, Layer
from pe_jax.kernels import arguments, dispatch, unoptimised
from pe_jax.kernels.attention import attention

# The largest error allowed in any array, as a share of that array's largest magnitude.
TOLERANCE = {"float32": 1e-4, "float16": 5e-3, "bfloat16": 3e-2}

_MODEL_DIM = 20


@dataclasses.dataclass(frozen=True)
class Case:
    """The shapes and options of one seeded call."""

    length: int = 131
    kv_length: int | None = None  # None: as many as the queries
    batch: int = 2
    heads: int = 6
    kv_heads: int = 3
    head_dim: int = 16
    value_dim: int | None = None  # None: head_dim
    dtype: str = "float32"
    is_causal: bool = True
    window: int | None = None
    packed: bool = False  # three documents of uneven lengths, then padding that holds NaN
    scattered: bool = False  # explicit positions with gaps between them
    offsets: bool = False  # a traced offset for each sequence
    return_lse: bool = False
    axes: int = 0  # of the coordinates, if there are any
    key_start: bool = False  # a stretch of queries sees only its own keys, or fewer
    key_stop: bool = False  # a prefix-LM, with a few queries that see less
    soft_cap: float | None = None
    sinks: bool = False
    dropout_rate: float = 0.0


def errors(
    encoding: Encoding, implementation: str, case: Case, *, interpret: bool = False
) -> dict[str, float]:
    """The relative error of the output, and of the gradient of each input and parameter, by name."""
    actual = _results(encoding, implementation, case, interpret)
    expected = _results(encoding, "reference", case, False)
    # A gradient that is zero in theory, such as that of a term shared by a whole row, is rounding noise
    # in both. So no array is judged on a scale below that of the queries' gradient.
    floor = max(np.abs(expected["grad/q"]).max(), 1.0)
    return {
        name: float(np.nan_to_num(np.abs(actual[name] - want).max(), nan=np.inf))
        / float(max(np.abs(want).max(), floor if name.startswith("grad") else 1e-6))
        for name, want in expected.items()
    }


def mismatches(
    encoding: Encoding, implementation: str, case: Case, *, interpret: bool = False
) -> dict[str, float]:
    """Those of `errors` that exceed the dtype's tolerance."""
    by_name = errors(encoding, implementation, case, interpret=interpret)
    return {name: error for name, error in by_name.items() if not error <= TOLERANCE[case.dtype]}


def refusal(encoding: Encoding, implementation: str, case: Case, *, interpret: bool = False) -> str | None:
    """Why the implementation cannot run the case on this machine, or None."""
    inputs, options = _shared_example(encoding, case)
    call = arguments.resolve(**inputs, **options, interpret=interpret)
    return dispatch.load(implementation).refusal(*call)


def example(encoding: Encoding, case: Case) -> tuple[dict[str, Any], dict[str, Any]]:
    """Keyword arguments for `attention`: those that have gradients, and the rest."""
    rng = np.random.default_rng(0)
    batch, length, kv_length = case.batch, case.length, case.kv_length or case.length
    total = max(length, kv_length)

    def normal(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32)

    def sides(rows: Any, cols: Any) -> tuple[Any, Any]:  # the queries are the last tokens
        rows = jax.tree.map(lambda x: x[:, total - length :], rows)
        return rows, jax.tree.map(lambda x: x[:, :kv_length], cols)

    dtype = jnp.dtype(case.dtype)
    q = normal(batch, total, case.heads, case.head_dim).astype(dtype)
    k = normal(batch, total, case.kv_heads, case.head_dim).astype(dtype)
    v = normal(batch, total, case.kv_heads, case.value_dim or case.head_dim).astype(dtype)
    steps = rng.integers(1, 4, (batch, total)) if case.scattered else np.ones((batch, total))
    positions = (np.cumsum(steps, axis=1) - 1).astype(np.int32)

    # Initial parameters are often zero or tiny, which would hide a term that is dropped.
    params = encoding.init(
        jax.random.key(0), num_heads=case.heads, head_dim=case.head_dim, model_dim=_MODEL_DIM
    )
    params = encoding.project(jax.tree.map(lambda p: np.asarray(p) + 0.3 * normal(*p.shape), params))
    layer = Layer(*map(jnp.asarray, (normal(batch, total, _MODEL_DIM), q, k, v, positions)))
    layer = layer._replace(tags=_tags(encoding, layer.x), number=encoding.least_layers)
    side, kv_side, _ = jax.jit(encoding.prepare)(params, layer)

    options: dict[str, Any] = {"encoding": encoding, "is_causal": case.is_causal, "window": case.window}
    options["return_lse"] = case.return_lse
    if case.scattered or (case.packed and case.offsets and not encoding.shift_invariant):
        options["positions"], options["kv_positions"] = sides(positions, positions)
    if case.axes:
        places = rng.uniform(0, 30, (batch, total, case.axes))
        options["coordinates"], options["kv_coordinates"] = sides(places, places)
    if case.offsets:
        options["offset"] = np.maximum(total - length - 5 * np.arange(batch, dtype=np.int32), 0) + 3
        options["kv_offset"] = 7 * np.arange(batch, dtype=np.int32)
    if case.packed:
        ends = np.sort(rng.integers(total // 8, total + 1, (batch, 3)))
        ends[:, -1] = total - total // 10
        segments = ((np.arange(total)[None, :, None] >= ends[:, None]).sum(-1).astype(np.int32) + 1) % 4
        options["segment_ids"], options["kv_segment_ids"] = sides(segments, segments)
        for x in (q, k, v):
            x[segments == 0] = np.nan

    first = np.reshape(options.get("offset", max(kv_length - length, 0)), (-1, 1))
    places = first + np.arange(length, dtype=np.int32)
    if case.key_start:
        options["key_start"] = places - places % (total // 2 + 1) + 2 * (places % 5 == 0)
    if case.key_stop:
        options["key_stop"] = np.maximum(places + 1, total // 3) - 2 * (places % 7 == 0)
    options["soft_cap"] = case.soft_cap
    if case.dropout_rate:
        options |= {"dropout_rate": case.dropout_rate, "dropout_key": jax.random.key(3)}

    (q, side), (k, v, kv_side) = sides((q, side), (k, v, kv_side))
    inputs = {"q": q, "k": k, "v": v, "params": params, "side": side, "kv_side": kv_side}
    return inputs | ({"sink_logits": 2 + normal(case.heads)} if case.sinks else {}), options


_shared_example = functools.lru_cache(maxsize=4)(example)  # every implementation is asked about the same few


def _tags(encoding: Encoding, x: Array) -> Any:
    if not encoding.has("tag"):
        return None
    rng, fixed = np.random.default_rng(2), encoding.at_length(x.shape[1])
    params = jax.tree.map(lambda p: 20 * p, fixed.init_input(jax.random.key(0), model_dim=_MODEL_DIM))
    return encoding.tag(params, x, jnp.asarray(rng.integers(TAGS, size=x.shape[:2], dtype=np.int32)))[1]


@functools.lru_cache(maxsize=8)
def _results(encoding: Encoding, implementation: str, case: Case, interpret: bool) -> dict[str, np.ndarray]:
    inputs, options = _shared_example(encoding, case)

    def loss(inputs: dict[str, Any]) -> tuple[Array, dict[str, Array]]:
        result = attention(**inputs, **options, implementation=implementation, interpret=interpret)
        named = dict(zip(("out", "lse"), jax.tree.leaves(result), strict=False))
        if "lse" in named:  # the value of an empty row would swamp the others
            named["lse"] = jnp.where(named["lse"] < -1e29, -1.0, named["lse"])
        rng = np.random.default_rng(1)
        terms = (x.astype(jnp.float32) * rng.standard_normal(x.shape, np.float32) for x in named.values())
        return jnp.stack([term.sum() for term in terms]).sum(), named

    # What is under test is compiled as it is in use.
    jit = unoptimised.jit if implementation == "reference" else jax.jit
    # Accelerators multiply float32 matrices in a lower precision unless told not to.
    with jax.default_matmul_precision("highest" if case.dtype == "float32" else None):
        gradients, named = jit(jax.grad(loss, has_aux=True))(inputs)
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): np.asarray(x).astype(np.float64)
        for path, x in jax.tree.leaves_with_path({**named, "grad": gradients})
    }
