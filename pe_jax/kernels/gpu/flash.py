"""Prepares a call for the kernels, and ties the backward ones to the forward one."""

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array

from pe_jax.kernels import hooks
from pe_jax.kernels.call import Operands, Options, Result
from pe_jax.kernels.gpu import lags, pairwise
from pe_jax.kernels.gpu.backward import backward
from pe_jax.kernels.gpu.forward import forward
from pe_jax.kernels.gpu.pairwise import Hook, Terms
from pe_jax.kernels.gpu.pipeline import BLOCK
from pe_jax.kernels.gpu.tiles import Inputs


def attend(options: Options, operands: Operands) -> Result:
    """The `query` and `key` hooks in XLA, and everything else in the kernels."""
    length, value_width = operands.q.shape[1], operands.v.shape[3]
    operands = hooks.pad(hooks.map_queries_and_keys(options, operands), BLOCK, BLOCK)
    q, k, v = (jnp.pad(x, [(0, 0)] * 3 + [(0, -x.shape[3] % 64)]) for x in operands[:3])

    hook, terms, reach = None, Terms([], [], []), lags.horizon(options)
    if staged := pairwise.stage(options, operands):
        hook, terms = staged[0], staged[1](operands)
    table = None if reach is None else lags.table(options, operands, reach)
    segments = operands.rows.segments, operands.cols.segments

    out, lse = _flash(options, hook, Inputs(q, k, v, terms, table, segments, operands.shift))
    return out[:, :length, :, :value_width], lse.swapaxes(1, 2)[:, :length]


_flash = jax.custom_vjp(forward, nondiff_argnums=(0, 1))


def _forward_rule(options: Options, hook: Hook | None, primals: Inputs) -> tuple[tuple, tuple]:
    inputs = jax.tree.map(lambda primal: primal.value, primals)
    # Summing a term's gradient costs time in every tile, so constants such as ALiBi's slopes get none.
    learned = jax.tree.map(lambda x: x.value if x.perturbed and x.value.dtype != jnp.int32 else None, primals)
    results = forward(options, hook, inputs)
    return results, (inputs, learned, results)


def _backward_rule(options: Options, hook: Hook | None, residuals: tuple, cotangents: tuple) -> tuple[Inputs]:
    def instantiate(x: Array | SymbolicZero) -> Array:
        return jnp.zeros(x.shape, x.dtype) if isinstance(x, SymbolicZero) else x

    inputs, learned, results = residuals
    return (backward(options, hook, inputs, learned, results, tuple(map(instantiate, cotangents))),)


_flash.defvjp(_forward_rule, _backward_rule, symbolic_zeros=True)
