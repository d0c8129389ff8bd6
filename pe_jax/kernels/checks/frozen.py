"""Finds the parameters that a function reads only under `stop_gradient`."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core
from jaxtyping import PyTree

_CALLS = "jit", "closed_call", "checkpoint", "remat2", "custom_jvp_call", "custom_vjp_call", "scan"


def mask(function: Callable[[PyTree], Any], params: PyTree) -> PyTree:
    """For each parameter, whether it is frozen. One that the result does not depend on at all is not."""
    jaxpr = jax.make_jaxpr(function)(params).jaxpr
    sources = [{number} for number in range(len(jaxpr.invars))]
    read = set().union(*_dependencies(jaxpr, sources, crosses_stops=True))
    differentiated = set().union(*_dependencies(jaxpr, sources, crosses_stops=False))
    is_frozen = [number in read - differentiated for number in range(len(sources))]
    return jax.tree.unflatten(jax.tree.structure(params), is_frozen)


def _dependencies(jaxpr: core.Jaxpr, sources: list[set[int]], crosses_stops: bool) -> list[set[int]]:
    """The parameters that each output depends on, given those that each input depends on."""
    known = dict(zip(jaxpr.invars, sources, strict=True))

    def of(variable: Any) -> set[int]:
        return set() if isinstance(variable, core.Literal) else known.get(variable, set())

    for equation in jaxpr.eqns:
        name, inputs = equation.primitive.name, [of(variable) for variable in equation.invars]
        if name == "stop_gradient" and not crosses_stops:
            continue
        if name in _CALLS:
            (body,) = core.jaxprs_in_params(equation.params)
            inputs = _dependencies(body, inputs, crosses_stops)
        if name in _CALLS and name != "scan":  # a loop's carry may pass from any of its outputs to any other
            known.update(zip(equation.outvars, inputs, strict=True))
        else:
            known.update(dict.fromkeys(equation.outvars, set().union(*inputs)))
    return [of(variable) for variable in jaxpr.outvars]
