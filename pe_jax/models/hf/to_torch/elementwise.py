"""The table of JAX's elementwise primitives in torch."""

from typing import Any

import jax.numpy as jnp
from jax import lax

from pe_jax.models.hf.to_torch.program import Program, Untranslatable, Value, dtype_of

_OPERATORS = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "pow": "**", "and": "&", "or": "|", "xor": "^"},
    **{"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="},
    **{"shift_left": "<<", "shift_right_arithmetic": ">>", "floor_divide": "//", "remainder": "%"},
}
_SAME_NAME = (
    "abs sign floor ceil square sqrt rsqrt exp exp2 expm1 log log1p sin cos tan asin acos atan atan2 "
    "sinh cosh tanh asinh acosh atanh erf erfc lgamma digamma real imag complex"
)
_FUNCTIONS = {name: f"torch.{name}" for name in _SAME_NAME.split()} | {
    "max": "torch.maximum",
    "min": "torch.minimum",
    "rem": "torch.fmod",
    "logistic": "torch.sigmoid",
    "is_finite": "torch.isfinite",
    "erf_inv": "torch.erfinv",
    "conj": "torch.conj_physical",
    "softplus": "functional.softplus",
    "log_sigmoid": "functional.logsigmoid",
    "relu": "functional.relu",
    "silu": "functional.silu",
}
_OTHERS = "neg", "not", "integer_pow", "round", "clamp", "select_n", "convert_element_type", "stop_gradient"

NAMES = frozenset({*_OPERATORS, *_FUNCTIONS, *_OTHERS})

# These are functions of jax.nn and jax.numpy, which are several primitives in JAX and one operation in torch.
COMPOUND = frozenset({"softplus", "log_sigmoid", "relu", "silu", "floor_divide", "remainder"})


def expression(program: Program, name: str, inputs: list[Value], params: dict[str, Any]) -> str:
    """One of `NAMES` in torch. At least one input is not a constant."""
    x, y = inputs[0], inputs[-1]
    operand, tensor = program.operand, program.tensor
    match name:
        case "add" if _is_zero(x) or _is_zero(y):
            return tensor(y if _is_zero(x) else x)
        case "neg":
            return f"-{tensor(x)}"
        case "not":
            return f"~{tensor(x)}"
        case "div" if jnp.issubdtype(x.dtype, jnp.integer):
            return f"torch.div({tensor(x)}, {operand(y)}, rounding_mode='trunc')"
        case "max" | "min" if (x.is_number or y.is_number) and x.dtype != bool:
            array, bound = (y, x) if x.is_number else (x, y)
            return f"{tensor(array)}.clamp({'min' if name == 'max' else 'max'}={operand(bound)})"
        case "clamp":
            low, clamped, high = map(tensor, inputs)
            return f"torch.clamp({clamped}, {low}, {high})"
        case "integer_pow":
            return f"{tensor(x)} ** {params['y']}"
        case "round" if params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN:
            return f"torch.round({tensor(x)})"
        case "round":
            return f"torch.sign({tensor(x)}) * torch.floor(torch.abs({tensor(x)}) + 0.5)"
        case "select_n":
            return _select(program, *inputs)
        case "convert_element_type":
            dtype = params["new_dtype"]
            return tensor(x) if dtype == x.dtype else f"{tensor(x)}.to({dtype_of(dtype)})"
        case "stop_gradient":
            return f"{tensor(x)}.detach()"
    if name in _OPERATORS:
        return f"{operand(x)} {_OPERATORS[name]} {operand(y)}"
    return f"{_FUNCTIONS[name]}({', '.join(map(tensor, inputs))})"


def _select(program: Program, which: Value, *cases: Value) -> str:
    if which.dtype != bool:
        raise Untranslatable("select_n with an integer index")
    if_false, if_true = cases
    first = program.tensor(if_true) if if_false.is_number and if_true.is_number else program.operand(if_true)
    return f"torch.where({program.tensor(which)}, {first}, {program.operand(if_false)})"


def _is_zero(value: Value) -> bool:
    return value.is_number and value.constant == 0
