"""`pe.dot_product_attention` is `jax.nn`'s, and attention takes what other people's models give it."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh

import pe_jax as pe
from pe_jax.encodings import ENCODINGS
from pe_jax.encodings.nope import in_attention
from pe_jax.encodings.parse import parse
from pe_jax.kernels import dispatch, gpu
from pe_jax.kernels.checks import parity
from tests import jaxprs
from tests.kernels import mixes


def normal(*shapes, dtype=np.float32):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def assert_close(actual, expected, tolerance=2e-5):
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        np.testing.assert_allclose(np.float64(got), np.float64(want), tolerance, tolerance, equal_nan=False)


def jax_call(seed):
    """Arguments of `jax.nn.dot_product_attention`: those that have gradients, and the rest."""
    rng = np.random.default_rng(seed)
    batch = () if seed % 4 == 3 else (3,)
    length, kv_length = [(9, 9), (5, 11), (13, 7)][seed % 3]
    kv_shape, dtype = (
        (*batch, kv_length, rng.choice([1, 2, 4]), 6),
        jnp.bfloat16 if seed % 5 == 4 else np.float32,
    )
    inputs = dict(
        zip(
            ("query", "key", "value"),
            normal((*batch, length, 4, 6), kv_shape, kv_shape, dtype=dtype),
            strict=True,
        )
    )

    def pairs():
        shape = [size if rng.random() < 0.7 else 1 for size in (*batch, 4, length, kv_length)]
        return shape[rng.integers(2) :]

    drawn = {
        "bias": rng.standard_normal(pairs()).astype(dtype),
        "mask": rng.random(pairs()) < 0.6,
        "scale": 0.7,
        "is_causal": True,
        "query_seq_lengths": rng.integers(length + 1, size=batch or 1, dtype=np.int32),
        "key_value_seq_lengths": rng.integers(kv_length + 1, size=batch or 1, dtype=np.int32),
        "local_window_size": [2, (3, 0), (1, 4), (0, 0)][rng.integers(4)],
        "implementation": "xla",
        "return_residual": True,
    }
    options = {name: value for name, value in drawn.items() if rng.random() < 0.5}
    return inputs | {name: options.pop(name) for name in options.keys() & {"bias", "scale"}}, options


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=() if n < 8 else pytest.mark.slow) for n in range(60)]
)
def test_it_gives_jaxs_values_and_gradients(seed):
    inputs, options = jax_call(seed)

    def results(function):
        def loss(inputs):
            outputs = function(**inputs, **options)
            return jnp.sin(jax.tree.leaves(outputs)[0].astype(jnp.float32)).sum(), outputs

        return jax.jit(jax.grad(loss, has_aux=True))(inputs)

    tolerance = 5e-5 if inputs["query"].dtype == np.float32 else 8e-2
    assert_close(results(pe.dot_product_attention), results(jax.nn.dot_product_attention), tolerance)


def test_it_has_jaxs_signature():
    theirs, ours = (inspect.signature(module.dot_product_attention).parameters for module in (jax.nn, pe))
    described = [[(x.name, x.kind, x.default) for x in parameters.values()] for parameters in (theirs, ours)]
    assert described[1][: len(theirs)] == described[0]


def test_it_takes_an_encoding():
    q, k, v = normal(*[(7, 2, 8)] * 3)
    positions = 3 * np.arange(7)
    out = jax.jit(functools.partial(pe.dot_product_attention, encoding=pe.RoPE(), positions=positions))(
        q, k, v
    )
    rotated = (pe.rope(x[None], positions[None])[0] for x in (q, k))
    assert_close(out, jax.nn.dot_product_attention(*rotated, v))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"query_seq_lengths": np.arange(3)}, r"query_seq_lengths must have shape \(1,\)"),
        ({"local_window_size": 1.5}, "local_window_size must be"),
        ({"offset": 1}, "offset cannot be an option"),
        ({"precision": "exact"}, "precision must be"),
        ({"q_sharding": jax.P("data")}, "use jax.set_mesh"),
        ({"num_heads": 4, "head_offset": 3}, "head_offset must be from 0 to 2"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(pe.UserError, match=message):
        pe.dot_product_attention(*normal(*[(7, 2, 8)] * 3), **options)


@pytest.mark.parametrize(
    ("name", "length", "options"),
    [
        ("rope+alibi", 1, {"window": 6}),
        ("pope+t5", 3, {"window": 6, "key_start": 12}),
        ("rope+alibi", 3, {"window": 6, "implementation": "tpu", "interpret": True}),
        ("self_extend(group=2,window=4)", 3, {}),
        ("cope", 3, {}),
    ],
)
def test_a_cache_that_wraps_round_gives_what_one_in_order_does(name, length, options):
    """One example has wrapped round its 12 slots, and the other has three that are empty and hold NaN."""
    q, k, v = normal((2, length, 4, 8), *[(2, 20, 2, 8)] * 2)
    encoding, written = parse(name), np.array([20, 9])
    options |= {"encoding": encoding, "params": encoding.init(jax.random.key(0), num_heads=4, head_dim=8)}
    indices = np.array([np.roll(np.arange(8, 20), 8), [*range(9), -1, -1, -1]])

    def wrapped(q, k, v):
        k, v = (jnp.take_along_axis(x, indices[..., None, None], 1) for x in (k, v))
        k, v = (jnp.where(indices[..., None, None] < 0, jnp.nan, x) for x in (k, v))
        return pe.attention(q, k, v, kv_indices=indices, is_causal=True, **options)

    def in_order(q, k, v):
        start = np.maximum(options.get("key_start", 0), [[8], [0]])
        settings = options | {"key_start": start, "implementation": "reference"}
        return pe.attention(q, k, v, offset=written - length, is_causal=True, **settings)

    def results(attend):
        return jax.jit(jax.value_and_grad(lambda *x: jnp.sin(attend(*x)).sum(), (0, 1, 2)))(q, k, v)

    assert_close(results(wrapped), results(in_order))


def test_kv_indices_take_the_places_of_both_sides_or_of_neither():
    q, indices = *normal((1, 4, 1, 8)), np.array([2, 3, 0, 1])
    with pytest.raises(pe.UserError, match="pass both segment_ids and kv_segment_ids"):
        pe.attention(q, q, q, kv_indices=indices, segment_ids=np.ones(4, int))
    with pytest.raises(pe.UserError, match="no kv_offset"):
        pe.attention(q, q, q, kv_indices=indices, kv_offset=1)


def test_a_cache_in_bfloat16_meets_float32_queries():
    (q,), (k, v) = normal((1, 1, 4, 8)), normal(*[(1, 9, 2, 8)] * 2, dtype=jnp.bfloat16)
    expected = jax.nn.dot_product_attention(q, np.float32(k), np.float32(v))
    assert_close(jax.jit(pe.attention)(q, k, v), expected)


@pytest.mark.parametrize("encoding", [pe.RoPE(), pe.StickBreaking()])
@pytest.mark.parametrize("precision", ["highest", jax.lax.Precision.HIGHEST, ("default", "float32")])
def test_precision_reaches_every_product_of_both_passes(encoding, precision):
    def loss(q):
        return pe.attention(q, q, q, encoding=encoding, is_causal=True, precision=precision).sum()

    equations = jaxprs.equations(jax.grad(loss), *normal((1, 600, 2, 8)))
    precisions = [x.params["precision"] for x, _ in equations if x.primitive.name == "dot_general"]
    assert len(precisions) >= 7
    assert set(precisions) == {(jax.lax.Precision.HIGHEST,) * 2}


@pytest.mark.parametrize("implementation", ["reference", "xla"])
def test_float64_keeps_its_digits(implementation):
    inputs, options = mixes.draw((*mixes.NEW[:-1], "is_causal", "segment_ids"), dtype="float64")
    inputs = jax.tree.map(np.float64, inputs)
    with jax.enable_x64():
        mixes.check(inputs, options, 1e-12, implementation=implementation)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in ("pope", "cope") else pytest.mark.slow) for x in ENCODINGS]
)
def test_every_encoding_traces_with_x64(name, dtype):
    encoding = in_attention(parse(name).at_length(64))
    case = parity.Case(length=40, head_dim=encoding.required_head_dim or 16, dtype=dtype)
    with jax.enable_x64():
        inputs, options = parity.example(encoding, case)
        gradients = jax.eval_shape(jax.grad(lambda inputs: pe.attention(**inputs, **options).sum()), inputs)
    assert gradients["q"].dtype == dtype


@pytest.mark.parametrize(
    ("platform", "chip"),
    [("tpu", ("TPU v5 lite", 1, "tpu")), ("cuda", ("NVIDIA H100 80GB HBM3", 132, "gpu"))],
)
def test_the_kernels_lower_with_x64_and_kv_indices(platform, chip):
    if platform == "cuda" and jax.__version_info__ < gpu.MIN_JAX:
        pytest.skip("Mosaic GPU needs a later jax")
    encoding = pe.Compose(pe.PoPE(), pe.ALiBi())

    def loss(q, params, indices):
        options = {"encoding": encoding, "params": params, "kv_indices": indices}
        return pe.attention(q, q, q, is_causal=True, window=300, **options).sum()

    mesh = AbstractMesh((1,), ("x",), (jax.sharding.AxisType.Auto,), abstract_device=AbstractDevice(*chip))
    with jax.enable_x64(), jax.sharding.use_abstract_mesh(mesh), dispatch.recording() as choices:
        params = jax.eval_shape(lambda: encoding.init(jax.random.key(0), num_heads=2, head_dim=64))
        q, indices = (
            jax.ShapeDtypeStruct((1, 1024, 2, 64), jnp.bfloat16),
            jax.ShapeDtypeStruct((1, 1024), int),
        )
        jax.jit(jax.grad(loss, (0, 1))).trace(q, params, indices).lower(lowering_platforms=(platform,))
    assert [choice.implementation for choice in choices] == [chip[2]]


@pytest.mark.parametrize(
    ("lengths", "encoding"),
    [
        ("b, 300; b, 300", pe.PoPE()),
        ("b, t; b, t", pe.Compose(pe.T5Bias(), pe.RoPE())),
        ("2, t; 2, s", pe.ALiBi()),
    ],
)
def test_one_export_serves_every_batch_and_length(lengths, encoding):
    params = encoding.init(jax.random.key(0), num_heads=4, head_dim=8)
    attend = functools.partial(pe.attention, encoding=encoding, params=params, is_causal=True)
    scope, (of_q, of_k) = jax.export.SymbolicScope(), lengths.split(";")
    q, k = (
        jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape, scope=scope), jnp.float32)
        for shape in (f"{of_q}, 4, 8", f"{of_k}, 2, 8")
    )
    exported = jax.export.export(jax.jit(attend))(q, k, k)
    vectors = normal((2, 300, 4, 8), *[(2, 310 if "s" in lengths else 300, 2, 8)] * 2)
    assert_close(
        exported.call(*vectors), jax.jit(functools.partial(attend, implementation="reference"))(*vectors)
    )


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in ("fox", "cope") else pytest.mark.slow) for x in ENCODINGS]
)
def test_every_encoding_takes_symbolic_shapes_with_every_mask(name):
    encoding = in_attention(parse(name).at_length(64))
    case = parity.Case(length=41, batch=5, head_dim=encoding.required_head_dim or 16, packed=True, window=9)
    inputs, options = parity.example(encoding, case)
    if not encoding.has("visit"):
        inputs |= {
            "mask": np.ones((5, 1, 41, 41), bool),
            "bias": np.ones((1, 41, 41)),
            "key_stop": np.ones((5, 1), int),
        }
    inputs["segment_ids"] = options.pop("segment_ids")
    options.pop("kv_segment_ids", None)
    symbols = dict(zip((5, 41), jax.export.symbolic_shape("b, t"), strict=True))
    params = inputs.pop("params")
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct([symbols.get(n, n) for n in x.shape], x.dtype), inputs
    )
    out = jax.eval_shape(functools.partial(pe.attention, params=params, **options), **shapes)
    assert out.shape == shapes["q"].shape


def test_forward_mode_names_the_implementation_that_has_it():
    (q,) = normal((1, 3, 1, 2))

    def loss(k, **options):
        return jnp.sin(pe.attention(q, k, q, is_causal=True, **options)).sum()

    for derivative in (jax.jacfwd(loss), jax.jit(jax.jacfwd(jax.jit(loss))), jax.jit(jax.hessian(loss))):
        with pytest.raises(pe.UserError, match="implementation='reference'"):
            derivative(q)
    forward = jax.jit(jax.jacfwd(functools.partial(loss, implementation="reference")))(q)
    assert_close(forward, jax.jit(jax.grad(lambda k: jax.vmap(loss)(k[None]).sum()))(q))
