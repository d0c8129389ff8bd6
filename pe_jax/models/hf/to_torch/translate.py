"""Traces a function of arrays whose sizes may be symbolic, and writes it again in torch."""

import linecache
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, cast

import jax
import numpy as np
from jax.extend import core

from pe_jax.models.hf.to_torch import elementwise, structural
from pe_jax.models.hf.to_torch.program import (
    Program,
    Untranslatable,
    Value,
    dtype_of,
    permuted,
    shape_of,
    subscripted,
)

_CALLS = "jit", "closed_call", "checkpoint", "remat2", "custom_jvp_call", "custom_vjp_call"
_IDENTITIES = "copy", "name", "optimization_barrier", "sharding_constraint"
_JAX, _HERE = str(Path(jax.__file__).parent), str(Path(__file__).parent)
_ASSIGNMENT = re.compile(r"\s*([a-z]\w*) [-+*/]?= ", re.ASCII)


class _Code(str):
    """Text that stands without quotes in the repr of a container."""

    __repr__ = str.__str__


def method(name: str, function: Callable, arguments: Mapping[str, Any], constants: dict[str, str]) -> str:
    """The source of a method that computes `function` in torch.

    Args:
        name: The method's.
        function: Takes the arguments in order, and returns arrays in tuples and dicts.
        arguments: By name, each a `jax.ShapeDtypeStruct` or a dict of them.
        constants: Gains the source of each constant tensor that the method reads, with the name that it uses.
    """
    jaxpr, results = jax.make_jaxpr(function, return_shape=True)(*arguments.values())
    inputs = [
        Value(leaf.shape, leaf.dtype, argument + jax.tree_util.keystr(path))
        for argument, tree in arguments.items()
        for path, leaf in jax.tree.leaves_with_path(tree)
    ]
    program = Program(constants)
    outputs = _run(program, jaxpr, inputs, is_outermost=True)
    shapes, structure = jax.tree.flatten(results)
    returned = [_Code(program.tensor(value, x.shape)) for value, x in zip(outputs, shapes, strict=True)]

    # The method reads each symbolic size from the first argument that has it, and the device from its last.
    definitions = {"device": f"{inputs[-1].code}.device"}
    for value in inputs:
        for axis, size in enumerate(value.shape):
            if jax.export.is_symbolic_dim(size):
                definitions.setdefault(str(size), f"{value.code}.shape[{axis}]")
    body = program.body(repr(jax.tree.unflatten(structure, returned)), [*arguments, *definitions])
    words = set(re.findall(r"\w+", "\n".join(body)))
    lines = [f"{word} = {source}" for word, source in definitions.items() if word in words] + body
    return "\n    ".join([f"def {name}(self, {', '.join(arguments)}):", *lines])


def _run(program: Program, closed: Any, inputs: list[Value], is_outermost: bool = False) -> list[Value]:
    jaxpr, constants = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
    values = dict(
        zip([*jaxpr.constvars, *jaxpr.invars], [*map(Value.known, constants), *inputs], strict=True)
    )

    def read(variable: Any) -> Value:
        if isinstance(variable, core.Literal):
            return Value.known(np.asarray(variable.val, cast(Any, variable.aval).dtype))
        return values[variable]

    for equation in _needed(jaxpr):
        if is_outermost:
            program.label = _assigned_name(equation)
        outputs = _apply(program, equation, [read(variable) for variable in equation.invars])
        values.update(zip(equation.outvars, outputs, strict=True))
    return [read(variable) for variable in jaxpr.outvars]


def _needed(jaxpr: core.Jaxpr) -> list[core.JaxprEqn]:
    """The equations that the outputs depend on. The others, such as a debug print, need no translation."""
    wanted, equations = set(map(id, jaxpr.outvars)), []
    for equation in reversed(jaxpr.eqns):
        if not wanted.isdisjoint(map(id, equation.outvars)):
            wanted.update(map(id, equation.invars))
            equations.append(equation)
    return equations[::-1]


def _apply(program: Program, equation: core.JaxprEqn, inputs: list[Value]) -> list[Value]:
    name, params = equation.primitive.name, equation.params
    avals: list[Any] = [variable.aval for variable in equation.outvars]
    is_known = all(value.constant is not None for value in inputs)
    if name in _IDENTITIES:
        return inputs
    if name == "platform_index":  # the branch for any other platform
        platforms = params["platforms"]
        if None not in platforms:
            raise Untranslatable("a branch for each platform, with no default")
        return [Value.known(np.int32(platforms.index(None)))]
    if name == "cond" and inputs[0].is_number:
        return _run(program, params["branches"][int(inputs[0].constant)], inputs[1:])
    if name == "jit" and not is_known and _is_compound(equation):
        name = params["name"]
    elif name in _CALLS:
        return _run(program, params.get("jaxpr") or params["call_jaxpr"], inputs)

    if name in ("broadcast_in_dim", "transpose"):
        return [_with_axes_moved(program, inputs[0], params, avals[0].ndim)]
    if name in elementwise.NAMES and is_known:
        return [
            Value.known(
                equation.primitive.bind(*np.broadcast_arrays(*(x.constant for x in inputs)), **params)
            )
        ]
    if name in elementwise.NAMES:
        dtype_of(avals[0].dtype)
        shapes = [value.shape for value in inputs if value.shape]
        shape = tuple(next((size for size in sizes if size != 1), 1) for sizes in zip(*shapes, strict=True))
        return [
            Value(shape, avals[0].dtype, program.add(elementwise.expression(program, name, inputs, params)))
        ]
    if is_known and name != "dim_as_value" and not _is_symbolic(equation):
        return _evaluated(equation, inputs)
    expressions = structural.expressions(program, equation, inputs)
    return [Value(aval.shape, aval.dtype, program.add(x)) for aval, x in zip(avals, expressions, strict=True)]


def _evaluated(equation: core.JaxprEqn, inputs: list[Value]) -> list[Value]:
    """The results of an equation whose inputs are all constants."""
    arrays = [
        x.constant if x.shape == (shape := shape_of(variable)) else np.broadcast_to(x.constant, shape)
        for x, variable in zip(inputs, equation.invars, strict=True)
    ]
    if any(core.jaxprs_in_params(equation.params)):
        raise Untranslatable(f"the primitive {equation.primitive.name}")
    return [Value.known(x) for x in jax.tree.leaves(equation.primitive.bind(*arrays, **equation.params))]


def _with_axes_moved(program: Program, x: Value, params: dict[str, Any], rank: int) -> Value:
    """A transposition, or a broadcast. The latter only adds axes of size 1, which torch stretches as it needs."""
    if x.shape == ():
        return x
    if "permutation" in params:
        order = params["permutation"]
        if x.constant is not None:
            return Value.known(x.constant.transpose(order))
        return Value(tuple(x.shape[axis] for axis in order), x.dtype, program.add(permuted(x.code, order)))
    kept = dict(zip(params["broadcast_dimensions"], x.shape, strict=True))
    shape = tuple(kept.get(axis, 1) for axis in range(rank))
    if x.constant is not None:
        return Value.known(x.constant.reshape(shape))
    subscripts = [":" if axis in kept else "None" for axis in range(rank)]
    return Value(shape, x.dtype, program.add(subscripted(x.code, subscripts)))


def _is_compound(call: core.JaxprEqn) -> bool:
    """Whether it calls one of JAX's own functions that torch has too, on arguments that need no promotion."""
    result: Any = call.outvars[0].aval
    arguments: list[Any] = [variable.aval for variable in call.invars]
    return (
        call.params["name"] in elementwise.COMPOUND
        and _JAX in call.params["jaxpr"].jaxpr.debug_info.func_src_info
        and all(x.dtype == result.dtype and x.ndim in (0, result.ndim) for x in arguments)
    )


def _is_symbolic(equation: core.JaxprEqn) -> bool:
    shapes = [shape_of(variable) for variable in (*equation.invars, *equation.outvars)]
    return any(jax.export.is_symbolic_dim(size) for shape in shapes for size in shape)


def _assigned_name(equation: core.JaxprEqn) -> str | None:
    """The variable that the hook's source assigns this equation's result to, or a result that it is part of."""
    for frame in getattr(equation.source_info.traceback, "frames", ()):
        if frame.file_name.startswith(_HERE):
            break
        line = "" if frame.file_name.startswith(_JAX) else linecache.getline(frame.file_name, frame.line_num)
        if assignment := _ASSIGNMENT.match(line):
            return assignment[1]
    return None
