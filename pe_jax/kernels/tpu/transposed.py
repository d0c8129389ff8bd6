"""Evaluates a `jax.numpy` function inside a TPU kernel, on the transposes of its arrays.

Hooks are written for [tokens, features] and [rows, columns], and the kernels hold both the other way
round. So a hook is traced, and replayed with each operation mirrored. Every value is a matrix there:
a scalar is [1, 1], and a vector lies whichever way it was made until an operation needs it turned.

Only operations that Mosaic compiles have a rule, so this is also the test of what a kernel can hold.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jaxtyping import Array, PyTree

Shape = tuple[int, ...]
Equation = Any  # of a jaxpr

_ELEMENTWISE = frozenset({
    "abs", "add", "add_any", "and", "ceil", "convert_element_type", "cos", "div", "eq", "exp", "exp2",
    "floor", "ge", "gt", "integer_pow", "le", "log", "log1p", "logistic", "lt", "max", "min", "mul", "ne",
    "neg", "not", "one_minus_square", "or", "pow", "rem", "rsqrt", "select_n", "shift_left",
    "shift_right_arithmetic", "sign", "sin", "sqrt", "square", "sub", "tanh", "xor",
})  # fmt: skip
_IDENTITIES = frozenset({"copy", "name", "optimization_barrier", "reshard", "stop_gradient"})
_CALLS = frozenset({"checkpoint", "closed_call", "custom_jvp_call", "custom_vjp_call", "jit", "remat2"})
_REDUCTIONS: dict[str, Callable[..., Array]] = {
    "reduce_max": jnp.max,
    "reduce_min": jnp.min,
    "reduce_sum": jnp.sum,
}
# Mask registers have only the logical operations.
_LOGIC: dict[str, Callable[..., Array]] = {
    "eq": lambda a, b: ~(a ^ b),
    "ne": lambda a, b: a ^ b,
    "select_n": lambda which, a, b: (~which & a) | (which & b),
}


class Unsupported(Exception):
    """A function does something that a TPU kernel cannot. The message completes "the hook ..."."""


def evaluate(function: Callable[..., PyTree], like: PyTree, values: PyTree) -> PyTree:
    """`function(*like)`, transposed. `like` gives the shapes that it expects, and `values` the transposes."""
    closed, result = jax.make_jaxpr(function, return_shape=True)(*like)
    outputs = _run(closed, jax.tree.leaves(values))
    return jax.tree.unflatten(jax.tree.structure(result), outputs)


def shape_of(shape: Shape) -> Shape:
    """The shape in which a kernel holds an array."""
    if len(shape) > 2:
        raise Unsupported(f"makes an array of {len(shape)} dimensions")
    return (*shape[::-1], 1, 1)[:2]


def turn(x: Array, shape: Shape) -> Array:
    """`x` or its transpose, whichever has this shape."""
    return x if x.shape == shape else _as_numbers(jnp.transpose, x)


def _run(jaxpr: Any, inputs: Sequence[Array]) -> list[Array]:
    values = dict(zip(getattr(jaxpr, "jaxpr", jaxpr).invars, inputs, strict=True))

    def read(atom: Any) -> Array:
        shape, dtype = shape_of(atom.aval.shape), atom.aval.dtype
        if dtype not in (jnp.float32, jnp.int32, jnp.bool_):
            raise Unsupported(f"computes in {dtype}")
        if isinstance(atom, core.Literal) and shape == (1, 1):
            return jnp.full(shape, np.asarray(atom.val).item(), dtype)
        if isinstance(atom, core.Literal) or atom not in values:
            raise Unsupported("holds a constant array inside a nested function")
        return turn(values[atom], shape)

    for eqn in jaxpr.eqns:
        values.update(zip(eqn.outvars, _mirror(eqn, [read(atom) for atom in eqn.invars]), strict=True))
    return [read(atom) for atom in getattr(jaxpr, "jaxpr", jaxpr).outvars]


def _mirror(eqn: Equation, inputs: list[Array]) -> Sequence[Array]:
    name = eqn.primitive.name
    if name in _IDENTITIES:
        return inputs
    if name in _CALLS:
        return _run(eqn.params.get("jaxpr") or eqn.params["call_jaxpr"], inputs)
    if name == "split":
        return _split(eqn, *inputs)
    shape = shape_of(eqn.outvars[0].aval.shape)
    if name in _ELEMENTWISE:
        return [_elementwise(eqn, shape, *inputs)]
    if name not in _RULES:
        raise Unsupported(f"uses the operation {name!r}")
    return [_as_numbers(functools.partial(_RULES[name], eqn, shape), *inputs)]


def _as_numbers(move: Callable[..., Array], *inputs: Array) -> Array:
    """Booleans live in mask registers, which cannot be rearranged."""
    if inputs and inputs[0].dtype == jnp.bool_:
        return move(*(x.astype(jnp.int32) for x in inputs)) != 0
    return move(*inputs)


def _spread(x: Array, shape: Shape) -> Array:
    return x if x.shape == shape else _as_numbers(lambda x: jnp.broadcast_to(x, shape), x)


def _axis(atom: Any, axis: int) -> int:
    """Where an axis of the function's array lies in the kernel's."""
    return atom.aval.ndim - 1 - axis


def _elementwise(eqn: Equation, shape: Shape, *inputs: Array) -> Array:
    name = eqn.primitive.name
    if name == "convert_element_type":
        return inputs[0].astype(eqn.params["new_dtype"])
    inputs = tuple(_spread(x.astype(jnp.float32) if name == "pow" else x, shape) for x in inputs)
    if inputs[-1].dtype != jnp.bool_ or name in ("and", "not", "or", "xor"):
        return eqn.primitive.bind(*inputs, **eqn.params)
    if name not in _LOGIC:
        raise Unsupported(f"uses the operation {name!r} on booleans")
    return _LOGIC[name](*inputs)


def _broadcast(eqn: Equation, shape: Shape, x: Array) -> Array:
    sizes = dict(zip(eqn.params["broadcast_dimensions"], eqn.invars[0].aval.shape, strict=True))
    kept = tuple(sizes.get(axis, 1) for axis in range(eqn.outvars[0].aval.ndim))
    return _spread(turn(x, shape_of(kept)), shape)


def _reshape(eqn: Equation, shape: Shape, x: Array) -> Array:
    if x.shape != shape and not (1 in x.shape and 1 in shape):
        raise Unsupported(f"reshapes {eqn.invars[0].aval.shape} to {eqn.outvars[0].aval.shape}")
    return x


def _transpose(eqn: Equation, shape: Shape, x: Array) -> Array:
    return x.T if tuple(eqn.params["permutation"]) == (1, 0) else x


def _iota(eqn: Equation, shape: Shape) -> Array:
    axis = _axis(eqn.outvars[0], eqn.params["dimension"])
    return lax.broadcasted_iota(jnp.int32, shape, axis).astype(eqn.params["dtype"])


def _slice(eqn: Equation, shape: Shape, x: Array) -> Array:
    if any(stride != 1 for stride in eqn.params["strides"] or ()):
        raise Unsupported("takes a strided slice")
    return x[tuple(map(slice, eqn.params["start_indices"], eqn.params["limit_indices"]))[::-1]]


def _split(eqn: Equation, x: Array) -> list[Array]:
    axis = _axis(eqn.invars[0], eqn.params["axis"])
    edges = itertools.pairwise(itertools.accumulate(map(int, eqn.params["sizes"]), initial=0))
    cuts = (functools.partial(lax.slice_in_dim, start_index=a, limit_index=b, axis=axis) for a, b in edges)
    return [_as_numbers(cut, x) for cut in cuts]


def _concatenate(eqn: Equation, shape: Shape, *parts: Array) -> Array:
    return jnp.concatenate(parts, _axis(eqn.outvars[0], eqn.params["dimension"]))


def _pad(eqn: Equation, shape: Shape, x: Array, fill: Array) -> Array:
    for axis, (before, after, between) in enumerate(eqn.params["padding_config"][::-1]):
        if between or min(before, after) < 0:
            raise Unsupported("pads between elements, or by a negative amount")
        head, tail = ((*x.shape[:axis], int(size), *x.shape[axis + 1 :]) for size in (before, after))
        x = jnp.concatenate([_spread(fill, head), x], axis) if before else x
        x = jnp.concatenate([x, _spread(fill, tail)], axis) if after else x
    return x


def _reduce(eqn: Equation, shape: Shape, x: Array) -> Array:
    if x.dtype != jnp.float32:
        raise Unsupported(f"reduces an array of {x.dtype}")
    for axis in sorted(_axis(eqn.invars[0], axis) for axis in eqn.params["axes"]):
        x = x if x.shape[axis] == 1 else _REDUCTIONS[eqn.primitive.name](x, axis, keepdims=True)
    return x


def _dot(eqn: Equation, shape: Shape, a: Array, b: Array) -> Array:
    (left, right), (batch, _) = eqn.params["dimension_numbers"]
    if batch or len(left) != 1 or 1 in (*a.shape, *b.shape) or not a.dtype == b.dtype == jnp.float32:
        raise Unsupported("takes a product that is not of two float32 matrices")
    usual = eqn.params["precision"] in (None, (lax.Precision.DEFAULT,) * 2)
    numbers = ((1 - right[0],), (1 - left[0],)), ((), ())
    return lax.dot_general(b, a, numbers, lax.Precision.DEFAULT if usual else lax.Precision.HIGHEST)


_RULES: dict[str, Callable[..., Array]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "dot_general": _dot,
    "iota": _iota,
    "pad": _pad,
    "reshape": _reshape,
    "slice": _slice,
    "squeeze": _reshape,
    "transpose": _transpose,
    **dict.fromkeys(_REDUCTIONS, _reduce),
}
