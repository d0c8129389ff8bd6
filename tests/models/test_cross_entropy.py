"""The loss and its hand-written gradient, against Optax's loss under JAX's own differentiation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from pe_jax.kernels import chips
from pe_jax.models import cross_entropy
from pe_jax.models.cross_entropy import Head, Options
from tests import jaxprs

ROWS, VOCAB, WIDTH, SHAPE = 24, 19, 6, (3, 7)


def inputs(dtype=np.float32):
    rng = np.random.default_rng(0)
    head = Head(rng.standard_normal((ROWS, WIDTH)).astype(dtype), rng.standard_normal(ROWS, np.float32))
    hidden, weights = rng.standard_normal((*SHAPE, WIDTH)).astype(dtype), rng.random(SHAPE, np.float32)
    return head, hidden, rng.integers(VOCAB, size=SHAPE), weights


def plain(options, head, hidden, targets, weights):
    logits = (hidden @ head.table.T + head.bias)[..., :VOCAB]
    if options.soft_cap:
        logits = options.soft_cap * jnp.tanh(logits / options.soft_cap)
    labels = optax.smooth_labels(jax.nn.one_hot(targets, VOCAB), options.smoothing)
    return (weights * optax.softmax_cross_entropy(logits, labels)).sum()


def by_token(options, head, hidden, targets, weights):
    return (weights * cross_entropy.losses(options, head, hidden, targets)).sum()


@pytest.mark.parametrize("loss", [cross_entropy.total, by_token], ids=["total", "losses"])
@pytest.mark.parametrize(
    ("options", "platform"),
    [
        (Options(VOCAB, None, 0.0, 10**6), "cpu"),
        (Options(VOCAB, 2.0, 0.1, 3 * ROWS), "cpu"),
        (Options(VOCAB, None, 0.2, 1), "gpu"),
    ],
)
def test_values_and_gradients_match_optax(loss, options, platform, monkeypatch):
    monkeypatch.setattr(chips, "current", lambda: chips.Chip(platform, "any"))

    def results(loss):
        return jax.jit(jax.value_and_grad(lambda *x: 3 * loss(options, *x), (0, 1, 3)))(*inputs())

    jax.tree.map(
        functools.partial(np.testing.assert_allclose, atol=1e-4, rtol=1e-5), results(loss), results(plain)
    )


def test_both_passes_take_three_products_in_the_models_dtype(monkeypatch):
    monkeypatch.setattr("pe_jax.kernels.chips._cpu_has_bfloat16", lambda: True)
    gradient = jax.grad(functools.partial(cross_entropy.total, Options(VOCAB, None, 0.0, 3 * ROWS)), (0, 1))
    equations = jaxprs.equations(gradient, *inputs(jnp.bfloat16))
    products = [equation for equation, _ in equations if equation.primitive.name == "dot_general"]
    assert [[x.aval.dtype.name for x in product.invars] for product in products] == [["bfloat16"] * 2] * 3


def test_no_targets_have_no_losses():
    head, hidden, targets, _ = inputs()
    assert cross_entropy.losses(Options(VOCAB, None, 0.0, 1), head, hidden[:, :0], targets[:, :0]).shape == (
        3,
        0,
    )
