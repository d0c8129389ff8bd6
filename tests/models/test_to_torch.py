"""The table of primitives: each function is written in torch for symbolic sizes, and must give what JAX gives."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from pe_jax.models.hf.to_torch import elementwise, translate

ORDER = np.int32([4, 0, 0, 5])
UNARY = (
    "sign floor ceil square exp exp2 expm1 sin cos tan atan sinh cosh tanh asinh erf erfc logistic neg abs"
)
POSITIVE = "sqrt rsqrt log log1p asin acos atanh lgamma digamma erf_inv"

# Of x, which is [tokens, 6] in float32, and n, which is [tokens] in int32 and reaches past both ends of a row.
FUNCTIONS = {
    "unary": lambda x, n: [getattr(lax, name)(x) for name in UNARY.split()],
    "positive": lambda x, n: [getattr(lax, name)(jax.nn.sigmoid(x)) for name in POSITIVE.split()],
    "binary": lambda x, n: (2**x, 1 / x, 0 - x, x % 0.7, jnp.atan2(x, 2.0), jnp.minimum(x, x[::-1]), x**-2),
    "rounding": lambda x, n: (
        jnp.round(n / 2),
        lax.round(n / 2),
        lax.clamp(-1.0, x, 0.5),
        (3 * x).astype(jnp.int32),
    ),
    "activations": lambda x, n: [
        getattr(jax.nn, name)(x)
        for name in (*sorted(elementwise.COMPOUND), "gelu", "softmax")
        if hasattr(jax.nn, name)
    ],
    "integers": lambda x, n: (
        n // 3,
        n % -3,
        lax.div(n, 3),
        lax.rem(n, 3),
        n * 2_000_000_011,
        n >> 1,
        n << 2,
        ~n ^ 5,
    ),
    "logic": lambda x, n: (
        jnp.where((n > 0) | ~(n != -2), 1, 2),
        (x > 0).any(1),
        (x < 1).all(1),
        (x > 0).sum(1),
    ),
    "complex": lambda x, n: jnp.conj(lax.complex(x, -x) * jnp.exp(1j * n[:, None])).imag,
    "reductions": lambda x, n: (
        x.max(1),
        x.min(0),
        x.prod(),
        x.mean(0),
        x.var(1),
        x.argmax(1),
        n.argmin(),
        n.sum(()),
    ),
    "scans": lambda x, n: (
        lax.cumsum(n, reverse=True),
        lax.cummax(x, 1),
        lax.cummin(x),
        lax.cumlogsumexp(x),
        x.cumprod(1),
    ),
    "slices": lambda x, n: (
        x[:, 1::2],
        x[:, ::-1],
        x[-1],
        x[1:, :4],
        x[:-1],
        jnp.roll(x, 2, 1),
        *jnp.unstack(x, axis=1),
    ),
    "shapes": lambda x, n: (
        x.reshape(-1, 2, 3).T,
        jnp.tile(x, 2),
        jnp.repeat(x, 2, 1),
        x[:, None][:, 0, None, :, None],
    ),
    "padding": lambda x, n: (
        jnp.pad(x, [(1, 0), (0, 2)]),
        jnp.pad(x, 1, constant_values=x.sum()),
        jnp.tril(x),
    ),
    "products": lambda x, n: (
        x.T @ x,
        jnp.einsum("tab,tac->cat", *[x.reshape(-1, 2, 3)] * 2),
        jax.nn.one_hot(n, 4),
    ),
    "gathers": lambda x, n: (
        x[0][n],
        x[:, ORDER],
        x[n, n],
        x[n, 1:4],
        x.T[:, n],
        jnp.take(x[0], n),
        x[ORDER % 1],
    ),
    "batched gathers": lambda x, n: (
        jnp.take_along_axis(x, n[:, None], 1),
        jax.vmap(lambda row, start: lax.dynamic_slice(row, (start,), (3,)))(x, n),
        jax.vmap(lambda head: x[:, head])(jnp.arange(6)),
        jax.vmap(lambda head: lax.dynamic_slice(x.reshape(-1, 3, 2)[0], (head, 1), (1, 1)))(jnp.arange(3)),
        lax.dynamic_slice(x, (0, n[0]), (1, 2)),
    ),
    "scatters": lambda x, n: (x.at[:, ::2].set(-x[:, 1::2]), x.at[:, :2].add(1.0), x[0].at[n].add(x[:, 0])),
    "constants": lambda x, n: (
        x * jax.random.normal(jax.random.key(0), (1, 6)),
        x + jnp.sort(ORDER).sum() * x.shape[0],
    ),
}


def source(name):
    (tokens,), constants = jax.export.symbolic_shape("tokens", constraints=["tokens >= 2"]), {}
    shapes = {
        "x": jax.ShapeDtypeStruct((tokens, 6), jnp.float32),
        "n": jax.ShapeDtypeStruct((tokens,), jnp.int32),
    }
    method = translate.method("function", FUNCTIONS[name], shapes, constants)
    return "\n".join([*(f"{table} = {text}" for text, table in constants.items()), method])


@pytest.mark.peer
@pytest.mark.parametrize("name", FUNCTIONS)
def test_torch_computes_what_jax_does(name):
    torch = pytest.importorskip("torch")
    scope = {
        "torch": torch,
        "functional": torch.nn.functional,
        "math": math,
        "on": lambda table, device: table,
    }
    exec(source(name), scope)
    x, n = np.random.default_rng(0).standard_normal((7, 6), np.float32), np.int32([3, -2, 9, 0, -8, 5, 1])
    theirs = scope["function"](None, torch.tensor(x), torch.tensor(n))
    close = functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-5, strict=True)
    jax.tree.map(lambda a, b: close(a.numpy(), np.asarray(b)), theirs, jax.jit(FUNCTIONS[name])(x, n))
