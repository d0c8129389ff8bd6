"""Reads what a function would compute, without compiling it."""

import jax
import jax.extend
from jax.interpreters import partial_eval


def equations(function, *arguments):
    """Each equation that a result depends on, with the number of times that it runs. Kernels are not entered."""
    jaxpr = jax.make_jaxpr(function)(*arguments).jaxpr
    return list(_walk(partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0], 1))


def _walk(jaxpr, times):
    used = set(map(id, [*jaxpr.outvars, *(x for equation in jaxpr.eqns for x in equation.invars)]))
    for equation in jaxpr.eqns:
        if not equation.effects and used.isdisjoint(map(id, equation.outvars)):
            continue  # JAX leaves an unused kernel for XLA to drop
        yield equation, times
        if equation.primitive.name not in ("pallas_call", "mpmd_map", "core_map"):
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from _walk(inner, times * equation.params.get("length", 1))
