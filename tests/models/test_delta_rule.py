"""The chunked delta rule against its recurrence."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pe_jax.models.mixers import delta_rule

BATCH, HEADS, K, V = 2, 3, 5, 7


def example(length, channels, strength):
    """The arrays that have gradients, and where documents start: at a chunk's edge, beside one, and twice running."""
    rng = np.random.default_rng(0)
    q, k = rng.standard_normal((2, BATCH, length, HEADS, K))
    k /= np.linalg.norm(k, axis=-1, keepdims=True)
    v, state = rng.standard_normal((BATCH, length, HEADS, V)), rng.standard_normal((BATCH, HEADS, K, V))
    log_decay = -strength * rng.random((BATCH, length, HEADS, channels)) ** 6
    beta = 2 * rng.random((BATCH, length, HEADS, 1))
    is_start = np.zeros((BATCH, length, 1, 1), bool)
    is_start[1, [n for n in (8, 15, 19, 20) if n < length]] = True
    return (q, k, v, log_decay, beta, state), is_start


def definition(arrays, is_start):
    """In NumPy, a head and a token at a time."""
    q, k, v, log_decay, beta, states = arrays
    outputs, states = np.zeros_like(v), states.copy()
    for b, t, h in np.ndindex(v.shape[:3]):
        state = np.exp(log_decay[b, t, h])[:, None] * states[b, h] * (not is_start[b, t].item())
        key, rate = k[b, t, h], beta[b, t, h, 0]
        states[b, h] = (np.eye(K) - rate * np.outer(key, key)) @ state + rate * np.outer(key, v[b, t, h])
        outputs[b, t, h] = q[b, t, h] @ states[b, h]
    return outputs, states


def both_passes(form, arrays, is_start, cotangents):
    def run(arrays):
        results, pull_back = jax.vjp(lambda *x: form(delta_rule.Inputs(*x[:5], is_start), x[5]), *arrays)
        return results, pull_back(cotangents)

    return jax.device_get(jax.jit(run)(arrays))


@pytest.mark.parametrize("channels", [1, K], ids=["delta", "kda"])
@pytest.mark.parametrize(
    ("length", "size", "strength"),
    [
        (27, 8, 2000.0),
        *(pytest.param(*x, marks=pytest.mark.slow) for x in [(2, 8, 1.0), (63, 64, 0.1), (131, 64, 2000.0)]),
    ],
)
def test_chunks_match_the_recurrence_in_float64(length, size, strength, channels):
    arrays, is_start = example(length, channels, strength)
    expected, rng = definition(arrays, is_start), np.random.default_rng(1)
    cotangents = tuple(rng.standard_normal(x.shape) for x in expected)
    with jax.enable_x64(), jax.numpy_rank_promotion("raise"):
        reference = both_passes(delta_rule.recurrent, arrays, is_start, cotangents)
        chunked = both_passes(lambda *x: delta_rule.chunked(*x, size), arrays, is_start, cotangents)
    for actual, wanted in zip((*chunked[0], *reference[0]), expected * 2, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=1e-10, rtol=0)
    for actual, wanted in zip(chunked[1], reference[1], strict=True):
        np.testing.assert_allclose(actual, wanted, atol=1e-9, rtol=0, equal_nan=False)

    # The gradients also give the definition's own slope, along a random direction.
    direction = [rng.standard_normal(x.shape) for x in arrays]

    def moved(step):
        results = definition([x + step * d for x, d in zip(arrays, direction, strict=True)], is_start)
        return sum(map(np.vdot, results, cotangents))

    slope = (moved(1e-6) - moved(-1e-6)) / 2e-6
    assert sum(map(np.vdot, chunked[1], direction)) == pytest.approx(slope, rel=1e-6)


def test_float32_holds_where_every_key_is_the_same():
    """Inverting by a power series would lose every digit here."""
    (q, k, v, log_decay, beta, state), is_start = example(64, 1, 0.0)
    arrays = q, np.broadcast_to(k[:, :1], k.shape), v, log_decay, np.full_like(beta, 1.9), state
    *narrow, state = (jnp.asarray(x, jnp.float32) for x in arrays)
    outputs, _ = jax.jit(delta_rule.chunked)(delta_rule.Inputs(*narrow, is_start), state)
    expected, _ = definition(arrays, is_start)
    np.testing.assert_allclose(outputs, expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize("channels", [1, K], ids=["delta", "kda"])
def test_no_array_grows_faster_than_the_length(channels):
    def largest(length):
        (*arrays, state), is_start = example(length, channels, 1.0)
        gradient = jax.grad(lambda x: delta_rule.chunked(delta_rule.Inputs(*x, is_start), state)[0].sum())
        jaxpr = jax.make_jaxpr(gradient)(arrays)
        assert "triangular_solve" not in str(jaxpr)
        return max(var.aval.size for equation in jaxpr.eqns for var in equation.outvars)

    assert largest(2048) == 2 * largest(1024)
