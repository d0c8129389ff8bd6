"""Prepares a call for the kernels, and ties the backward ones to the forward one."""

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array

from pe_jax.kernels import hooks, residuals
from pe_jax.kernels.call import Operands, Options, Result
from pe_jax.kernels.gpu.common import lags, pairwise, slopes
from pe_jax.kernels.gpu.common.backward import backward
from pe_jax.kernels.gpu.common.forward import forward
from pe_jax.kernels.gpu.common.pairwise import Terms
from pe_jax.kernels.gpu.common.pipeline import PADDING, Pipeline
from pe_jax.kernels.gpu.common.tiles import Inputs, Plan


def attend(pipeline: Pipeline, options: Options, operands: Operands) -> Result:
    """Attention in the kernels, on operands to which the `query` and `key` hooks have been applied."""
    length, value_width = operands.q.shape[1], operands.v.shape[3]
    operands = hooks.pad(operands, PADDING, PADDING)
    q, k, v = (jnp.pad(x, [(0, 0)] * 3 + [(0, -x.shape[3] % 64)]) for x in operands[:3])

    hook, terms, reach = None, Terms([], [], []), lags.horizon(options)
    by_head = slopes.of_heads(options, operands)
    if by_head is None and (staged := pairwise.stage(options, operands)):
        hook, terms = staged[0], staged[1](operands)
    table = None if reach is None else lags.table(options, operands, reach)
    rows, cols = operands.rows, operands.cols
    dropout_seeds = jax.tree.map(lambda x: x.mT, (rows.dropout_seeds, cols.dropout_seeds))

    inputs = Inputs(
        q,
        k,
        v,
        terms,
        table,
        by_head,
        (rows.segments, cols.segments),
        rows.reach,
        dropout_seeds,
        operands.shift,
    )
    out, lse = _flash(Plan(options, hook, pipeline), inputs)
    return out[:, :length, :, :value_width], lse.swapaxes(1, 2)[:, :length]


_flash = jax.custom_vjp(forward, nondiff_argnums=(0,))


def _forward_rule(plan: Plan, primals: Inputs) -> tuple[tuple, tuple]:
    inputs = jax.tree.map(lambda primal: primal.value, primals)
    # Summing a term's gradient costs time in every tile, so constants get none.
    learned = jax.tree.map(lambda x: x.value if x.perturbed and x.value.dtype != jnp.int32 else None, primals)
    results = residuals.named(*forward(plan, inputs))
    return results, (inputs, learned, results)


def _backward_rule(plan: Plan, saved: tuple, cotangents: tuple) -> tuple[Inputs]:
    def instantiate(x: Array | SymbolicZero) -> Array:
        return jnp.zeros(x.shape, x.dtype) if isinstance(x, SymbolicZero) else x

    inputs, learned, results = saved
    return (backward(plan, inputs, learned, results, tuple(map(instantiate, cotangents))),)


_flash.defvjp(_forward_rule, _backward_rule, symbolic_zeros=True)
