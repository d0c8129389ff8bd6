"""Splits a hook into the work that is done once, outside a kernel, and the work that is done in it.

A hook is written as plain `jax.numpy`: it looks up its head's parameters, takes cosines of positions, and
combines them with a tile. Only the last step belongs in a kernel. The others are slow there, or cannot be
compiled at all. So the hook is traced, and each operation that depends on a single group of early inputs
(say the head and parameters, or the rows' positions) moves out. Its result becomes an input of the kernel.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core
from jaxtyping import Array, PyTree

_LATE = object()


@dataclasses.dataclass(frozen=True, eq=False)
class Staged:
    """A hook in stages: `inside({name: outside[name](early[name])}, *late)` is `hook(early, *late)`."""

    outside: dict[str, Callable[[PyTree], list[Array]]]
    inside: Callable[..., Array]


def stage(hook: Callable[..., Array], early: dict[str, PyTree], *late: PyTree) -> Staged:
    """Stages `hook(early, *late)`. The inputs are arrays or `jax.ShapeDtypeStruct`s, of a tile's shapes.

    Constant arrays, which a kernel cannot close over, join the first group.
    """
    closed = jax.make_jaxpr(hook)(early, *late)
    jaxpr, first = closed.jaxpr, next(iter(early))
    constants = dict(zip(jaxpr.constvars, closed.consts, strict=True))
    groups, *late_inputs = jax.tree.unflatten(
        jax.tree.structure((early, *late)), jaxpr.invars[-len(jax.tree.leaves((early, late))) :]
    )
    inputs = {name: jax.tree.leaves(groups[name]) for name in early}

    sources: dict[Any, set[object]] = {var: {name} for name in early for var in inputs[name]}
    sources |= {var: {_LATE} for var in jax.tree.leaves(late_inputs)}
    sources |= {var: set() for var in constants}
    movable = {*constants, *(var for name in early for var in inputs[name])}
    for eqn in jaxpr.eqns:
        operands = _variables(eqn.invars)
        merged = set().union(*(sources[var] for var in operands))
        sources |= dict.fromkeys(eqn.outvars, merged)
        if len(merged) <= 1 and movable.intersection(operands) and _LATE not in merged and not _widens(eqn):
            movable.update(eqn.outvars)

    _, read = _needed(jaxpr.eqns, jaxpr.outvars, movable)
    moved = {name: [var for var in read if (sources[var] or {first}) == {name}] for name in early}

    def run(invars: list, outvars: list, values: list) -> list[Array]:
        eqns, _ = _needed(jaxpr.eqns, outvars, set(invars))
        info = jaxpr.debug_info._replace(arg_names=None, result_paths=None)
        part = core.Jaxpr([], invars, outvars, eqns, jaxpr.effects, info)
        return core.jaxpr_as_fun(core.ClosedJaxpr(part, []))(*values)

    def outside(name: str) -> Callable[[PyTree], list[Array]]:
        invars = [*constants, *inputs[name]]
        return lambda group: run(invars, moved[name], [*constants.values(), *jax.tree.leaves(group)])

    def inside(results: dict[str, list[Array]], *late: PyTree) -> Array:
        invars = jax.tree.leaves((moved, late_inputs))
        return run(invars, list(jaxpr.outvars), jax.tree.leaves((results, late)))[0]

    return Staged({name: outside(name) for name in early}, inside)


def _variables(atoms: Sequence[Any]) -> list[core.Var]:
    return [atom for atom in atoms if not isinstance(atom, core.Literal)]


def _widens(eqn: Any) -> bool:
    """A broadcast is free in a kernel, and outside it would multiply what the kernel has to load."""
    return eqn.primitive.name == "broadcast_in_dim" and eqn.outvars[0].aval.size > eqn.invars[0].aval.size


def _needed(eqns: Sequence[core.JaxprEqn], outvars: Sequence[Any], given: set) -> tuple[list, list]:
    """The equations that compute `outvars` from `given`, and the members of `given` that they read."""
    wanted, kept = dict.fromkeys(_variables(outvars)), []
    for eqn in reversed(eqns):
        if any(var in wanted and var not in given for var in eqn.outvars):
            kept.append(eqn)
            wanted |= dict.fromkeys(_variables(eqn.invars))
    return kept[::-1], [var for var in wanted if var in given]
