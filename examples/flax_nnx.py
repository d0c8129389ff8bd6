"""`pe.attention` in a Flax NNX model: PoPE, with its phases kept in range and free of weight decay."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import pe_jax as pe


class Attention(nnx.Module):
    def __init__(self, width, heads, encoding, *, rngs):
        self.encoding = encoding
        self.qkv = nnx.LinearGeneral(width, (3, heads, width // heads), rngs=rngs)
        self.out = nnx.LinearGeneral((heads, width // heads), width, axis=(-2, -1), rngs=rngs)
        params = encoding.init(rngs.params(), num_heads=heads, head_dim=width // heads)
        self.encoding_params = nnx.data(jax.tree.map(nnx.Param, params))

    def __call__(self, x):
        q, k, v = jnp.unstack(self.qkv(x), axis=2)
        params = nnx.as_pure(self.encoding_params)
        return self.out(pe.attention(q, k, v, encoding=self.encoding, params=params, is_causal=True))

    def project(self):
        nnx.update(self, {"encoding_params": self.encoding.project(nnx.as_pure(self.encoding_params))})


def decays(weights):
    return jax.tree.map_with_path(lambda path, _: "kernel" in jax.tree_util.keystr(path), weights)


@nnx.jit
def step(model, optimizer, x):
    """Learns to give back the token before."""
    loss, gradients = nnx.value_and_grad(lambda model: jnp.square(model(x)[:, 1:] - x[:, :-1]).mean())(model)
    optimizer.update(model, gradients)
    model.project()
    return loss


model = Attention(32, 2, pe.PoPE(), rngs=nnx.Rngs(0))
optimizer = nnx.Optimizer(model, optax.adamw(3e-2, mask=decays), wrt=nnx.Param)
x = jax.random.normal(jax.random.key(1), (4, 32, 32))
for number in range(60):
    loss = step(model, optimizer, x)
    if number % 59 == 0:
        print(f"step {number}: loss {loss:.3f}")
