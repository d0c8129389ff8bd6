"""The table of JAX's primitives that move, reduce or contract the entries of arrays, in torch."""

import string
from collections.abc import Sequence
from typing import Any

from jax.extend import core

from pe_jax.models.hf.to_torch import indexing
from pe_jax.models.hf.to_torch.program import (
    Program,
    Untranslatable,
    Value,
    dtype_of,
    permuted,
    shape_of,
    size,
    sizes,
    subscripted,
)

_REDUCTIONS = {"reduce_max": "amax", "reduce_min": "amin", "reduce_and": "all", "reduce_or": "any"}
_SCANS = {
    "cumsum": "{x}.cumsum({axis}, dtype={dtype})",
    "cumprod": "{x}.cumprod({axis}, dtype={dtype})",
    "cummax": "{x}.cummax({axis}).values",
    "cummin": "{x}.cummin({axis}).values",
    "cumlogsumexp": "{x}.logcumsumexp({axis})",
}


def expressions(program: Program, equation: core.JaxprEqn, inputs: list[Value]) -> list[str]:
    """Each result of the equation in torch, in its whole shape."""
    name, params = equation.primitive.name, equation.params
    shapes = [shape_of(variable) for variable in equation.invars]
    tensors = [program.tensor(value, shape) for value, shape in zip(inputs, shapes, strict=True)]
    match name:
        case "split":
            parts = program.add(f"{tensors[0]}.split({sizes(params['sizes'])}, {params['axis']})")
            return [f"{parts}[{index}]" for index in range(len(equation.outvars))]
        case "unstack":
            return [
                f"{tensors[0]}.select({params['axis']}, {index})" for index in range(len(equation.outvars))
            ]
        case "gather":
            return [indexing.gather(program, tensors[0], inputs[1], shapes[0], shapes[1], **params)]
        case "scatter" | "scatter-add":
            return [indexing.scatter(program, tensors, inputs[1], shapes, name == "scatter-add", **params)]
        case "dynamic_slice":
            return [indexing.dynamic_slice(program, tensors[0], inputs[1:], shapes[0], params["slice_sizes"])]
        case "pad":
            return [_pad(program, tensors[0], inputs[1], params["padding_config"])]
    return [_expression(name, tensors, shapes, equation.outvars[0].aval, params)]


def _expression(
    name: str, tensors: list[str], shapes: list[tuple], result: Any, params: dict[str, Any]
) -> str:
    x, dtype = next(iter(tensors), ""), dtype_of(result.dtype)
    match name:
        case "squeeze":
            return subscripted(
                x, ["0" if axis in params["dimensions"] else ":" for axis in range(len(shapes[0]))]
            )
        case "reshape" if params["dimensions"] is None:
            return _reshape(x, shapes[0], result.shape)
        case "reshape":
            return f"{permuted(x, params['dimensions'])}.reshape({sizes(result.shape)})"
        case "slice":
            steps = params["strides"] or [1] * len(shapes[0])
            spans = map(indexing.span, params["start_indices"], params["limit_indices"], shapes[0], steps)
            return subscripted(x, list(spans))
        case "rev":
            return f"{x}.flip({sizes(params['dimensions'])})"
        case "concatenate":
            return f"torch.cat([{', '.join(tensors)}], {params['dimension']})"
        case "stack":
            return f"torch.stack([{', '.join(tensors)}], {params['axis']})"
        case "tile":
            return f"{x}.tile({sizes(params['reps'])})"
        case "iota":
            return f"{indexing.arange(result.shape, params['dimension'])}.to({dtype}).expand({sizes(result.shape)})"
        case "dim_as_value":
            return f"torch.full((), {size(params['dim'])}, dtype={dtype}, device=device)"
        case "dot_general":
            operands = [
                tensor if result.dtype == "float32" else f"{tensor}.to({dtype})" for tensor in tensors
            ]
            return f"torch.einsum({_einsum(shapes, *params['dimension_numbers'])!r}, {', '.join(operands)})"
        case "argmax" | "argmin":
            return f"{x}.float().{name}({params['axes'][0]}).to({dtype})"
        case _ if name.startswith("reduce_") and params.get("axes") == ():  # torch would reduce every axis
            return x
        case "reduce_sum":
            return f"{x}.sum({sizes(params['axes'])}, dtype={dtype})"
        case "reduce_prod":
            return x + "".join(
                f".prod({axis}, dtype={dtype})" for axis in sorted(params["axes"], reverse=True)
            )
        case _ if name in _REDUCTIONS:
            return f"{x}.{_REDUCTIONS[name]}({sizes(params['axes'])})"
        case _ if name in _SCANS:
            flip = f".flip({params['axis']})" * params["reverse"]
            return _SCANS[name].format(x=x + flip, axis=params["axis"], dtype=dtype) + flip
    raise Untranslatable(f"the primitive {name}")


def _reshape(x: str, old: tuple, new: tuple) -> str:
    """As a subscript, if it only adds and drops axes of size 1."""
    if [size for size in old if size != 1] != [size for size in new if size != 1]:
        return f"{x}.reshape({sizes(new)})"
    squeezed = subscripted(x, ["0" if size == 1 else ":" for size in old])
    return subscripted(squeezed, ["None" if size == 1 else ":" for size in new])


def _pad(program: Program, x: str, filler: Value, config: Sequence[tuple]) -> str:
    if any(interior for _, _, interior in config):
        raise Untranslatable("the primitive pad, between entries")
    widths = sizes(width for low, high, _ in reversed(config) for width in (low, high))
    if filler.is_number:
        return f"functional.pad({x}, {widths}, value={program.operand(filler)})"
    is_inside = f"functional.pad(torch.ones_like({x}, dtype=torch.bool), {widths})"
    return f"torch.where({is_inside}, functional.pad({x}, {widths}), {program.tensor(filler)})"


def _einsum(shapes: list[tuple], contracted: tuple, batched: tuple) -> str:
    letters = iter(string.ascii_lowercase)
    left, right = ([next(letters) for _ in shape] for shape in shapes)
    for pair in (contracted, batched):
        for left_axis, right_axis in zip(*pair, strict=True):
            right[right_axis] = left[left_axis]
    free = [letter for letter in left + right if (letter in left) != (letter in right)]
    result = [left[axis] for axis in batched[0]] + free
    return f"{''.join(left)},{''.join(right)}->{''.join(result)}"
