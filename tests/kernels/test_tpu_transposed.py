"""Every rule of the transposing evaluator gives the function's own values, and compiles."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl

from pe_jax.kernels.tpu import topology, transposed

RNG = np.random.default_rng(0)
INPUTS = (
    RNG.uniform(0.5, 2.0, (128, 24)).astype(np.float32),
    RNG.normal(size=24).astype(np.float32),
    RNG.integers(-50, 50, (128, 1)).astype(np.int32),
    np.float32(1.5),
)


def arithmetic(x, vector, positions, scalar):
    unary = (jnp.abs, jnp.ceil, jnp.cos, jnp.exp, jnp.exp2, jnp.floor, jnp.log, jnp.log1p, jnp.sign, jnp.sin)
    unary += (jnp.sqrt, jnp.square, jnp.tanh, lax.logistic, lax.rsqrt, jax.nn.softplus, jax.nn.gelu)
    binary = (jnp.add, jnp.subtract, jnp.multiply, jnp.divide, jnp.maximum, jnp.minimum, jnp.power)
    return [f(x) for f in unary] + [f(x, y) for f in binary for y in (vector[None], scalar)] + [x**3, -x]


def integers_and_booleans(x, vector, positions, scalar):
    lag = positions - jnp.arange(24)[None]
    near, odd = jnp.abs(lag) <= 9, positions & 1 == 1
    chosen = jnp.where((near & ~odd) | ((x > scalar) ^ (vector[None] < 0)), x, 0.0)
    whole = [lag // 7, lag % 5, jnp.clip(lag, -3, 4), lag << 2, lag >> 1, jnp.sign(lag), x.astype(jnp.int32)]
    return [chosen, jnp.where(odd, near, lag >= 3) * x, (near == odd) * x, lag**2, scalar**positions, *whole]


def rearrangements(x, vector, positions, scalar):
    rolled = [jnp.roll(x, 1, axis=1), jnp.roll(vector, 5), jnp.roll(x > 1, 3, axis=1) * x]
    padded = jnp.pad(x[:, 3:9], ((0, 0), (2, 0)), constant_values=scalar)
    joined = jnp.concatenate([*jnp.split(x, [7], axis=1)[::-1], positions * scalar], axis=1)
    return [*rolled, padded, joined, x.T, x[:, 4], positions[:, 0][None], vector[:, None] * positions.T]


def reductions_and_products(x, vector, positions, scalar):
    sums = [f(x, axis) for f in (jnp.sum, jnp.max, jnp.min) for axis in (0, 1, None)]
    gram = jnp.dot(x, x.T, precision="highest")
    return [*sums, vector.sum(), x / x.mean(axis=1, keepdims=True), gram, x.T @ x]


def gradients(x, vector, positions, scalar):
    def function(x, vector, scalar):
        hidden = jax.nn.softplus(x - x[:, :1]) * jnp.cos(vector)[None]  # softplus has its own rule at 0
        return jnp.concatenate([jnp.roll(hidden, 2, axis=1), jnp.tanh(x) ** 2 * scalar], axis=1)

    out, pull_back = jax.vjp(function, x, vector, scalar)
    return list(pull_back(out))


FUNCTIONS = [arithmetic, integers_and_booleans, rearrangements, reductions_and_products, gradients]


def mirror(x):
    return np.reshape(np.transpose(x), transposed.shape_of(np.shape(x)))


@pytest.mark.parametrize("function", FUNCTIONS)
def test_results_are_the_transposes(function):
    actual = jax.jit(lambda values: transposed.evaluate(function, INPUTS, values))([*map(mirror, INPUTS)])
    for got, want in zip(actual, jax.jit(function)(*INPUTS), strict=True):
        np.testing.assert_allclose(got, mirror(want), rtol=1e-4, atol=1e-4, strict=True)


@pytest.mark.compiler
@pytest.mark.skipif(not topology.has_compiler(), reason="needs libtpu: pip install 'jax[tpu]'")
@pytest.mark.parametrize("name", ["v4:2x2x1", "v6e:2x2"])
@pytest.mark.parametrize("function", FUNCTIONS)
def test_every_rule_compiles(function, name):
    def kernel(inputs, outputs):
        results = transposed.evaluate(function, INPUTS, [ref[...] for ref in inputs])
        for ref, result in zip(outputs, results, strict=True):
            ref[...] = result

    mesh = jax.sharding.Mesh(topology.devices(name)[:1], ("chip",))
    place = jax.NamedSharding(mesh, jax.P())
    inputs = [jax.ShapeDtypeStruct(mirror(x).shape, x.dtype, sharding=place) for x in INPUTS]
    outputs = jax.eval_shape(lambda values: transposed.evaluate(function, INPUTS, values), inputs)
    call = pl.pallas_call(kernel, ([jax.ShapeDtypeStruct(x.shape, x.dtype) for x in outputs],))
    with jax.set_mesh(mesh):
        assert "tpu_custom_call" in jax.jit(call).lower(inputs).compile().as_text()


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x[:, ::2], "strided|gather"),
        (lambda x: x[:, ::-1], "'rev'"),
        (lambda x: jnp.cumsum(x, axis=1), "'cumsum'"),
        (lambda x: x.reshape(64, 48), "reshapes"),
        (lambda x: x[..., None] * 2, "3 dimensions"),
        (lambda x: x.astype(jnp.float16) * 2, "float16"),
        (lambda x: x @ x[0], "two float32 matrices"),
        (lambda x: (x > 1).sum(axis=1), "reduces an array of int32"),
    ],
)
def test_other_operations_are_refused(function, reason):
    with pytest.raises(transposed.Unsupported, match=reason):
        jax.eval_shape(lambda x: transposed.evaluate(function, INPUTS[:1], x), mirror(INPUTS[0]))
