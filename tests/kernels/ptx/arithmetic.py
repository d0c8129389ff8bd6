"""The instructions that compute in registers. Every array holds one value for each thread of a block."""

import functools
import operator

import jax.numpy as jnp
import numpy as np

from tests.kernels.ptx.program import Fault

TYPES = {
    "pred": np.dtype(bool),
    "bf16": np.dtype(jnp.bfloat16),
    "f16": np.dtype(np.float16),
    "f32": np.dtype(np.float32),
    **{f"b{bits}": np.dtype(f"uint{bits}") for bits in (16, 32, 64)},
    **{f"u{bits}": np.dtype(f"uint{bits}") for bits in (16, 32, 64)},
    **{f"s{bits}": np.dtype(f"int{bits}") for bits in (16, 32, 64)},
}

_COMPARISONS = {
    "eq": operator.eq,
    "ne": lambda a, b: (a < b) | (a > b),  # false for NaN, like the others
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
}


def _widen(x):
    return x.astype(f"{x.dtype.kind}{2 * x.itemsize}")


def _flush_subnormals(x):
    return x * (np.abs(x) >= np.finfo(np.float32).smallest_normal)


def _extract_bits(x, start, count):
    above = 8 * x.itemsize - start - count
    return (x << above) >> (above + start)


def _round_pair(dtype, upper, lower):
    return np.stack([lower, upper], axis=1).astype(dtype).view(np.uint32)[:, 0]


# By opcode, without the type that ends it.
_OPERATIONS = {
    "mov": lambda x: x,
    "cvta.to.global": lambda x: x,
    "add": operator.add,
    "add.rn": operator.add,
    "sub": operator.sub,
    "sub.rn": operator.sub,
    "neg": operator.neg,
    "abs": np.abs,
    "mul": operator.mul,
    "mul.rn": operator.mul,
    "mul.lo": operator.mul,
    "mul.hi": lambda a, b: (_widen(a) * b) >> (8 * a.itemsize),
    "mul.wide": lambda a, b: _widen(a) * b,
    "mad.lo": lambda a, b, c: a * b + c,
    "mad.wide": lambda a, b, c: _widen(a) * b + c,
    "fma.rn": lambda a, b, c: _widen(a) * b + c,
    "div.full": np.divide,
    "min": np.fmin,
    "max": np.fmax,
    "min.NaN": np.minimum,
    "max.NaN": np.maximum,
    "rcp.approx": np.reciprocal,
    "sqrt.approx": np.sqrt,
    "rsqrt.approx": lambda x: 1 / np.sqrt(x),
    "ex2.approx.ftz": lambda x: _flush_subnormals(np.exp2(x)),
    "lg2.approx.ftz": lambda x: np.log2(_flush_subnormals(x)),
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "bfe": _extract_bits,
    "selp": lambda a, b, predicate: np.where(predicate, a, b),
    "cvt.rn.f32": lambda x: x.astype(np.float32),
    "cvt.rn.f16": lambda x: x.astype(TYPES["f16"]).view(np.uint16),
    "cvt.rn.bf16": lambda x: x.astype(TYPES["bf16"]).view(np.uint16),
    "cvt.rn.f16x2": functools.partial(_round_pair, TYPES["f16"]),
    "cvt.rn.bf16x2": functools.partial(_round_pair, TYPES["bf16"]),
}


@functools.cache
def decode(opcode):
    """The function that an opcode stands for, and the type of its operands."""
    name, _, kind = opcode.rpartition(".")
    match name.split("."):
        case _ if kind not in TYPES:
            raise Fault("an unknown instruction")
        case _ if name in _OPERATIONS:
            function = _OPERATIONS[name]
        case ["cvt", target] if target[0] in "su" and kind[0] in "su":
            function = operator.methodcaller("astype", TYPES[kind])  # the write to the register does the rest
        case ["setp", comparison] if comparison in _COMPARISONS:
            function = _COMPARISONS[comparison]
        case ["setp", comparison, "and" | "or" as logic] if comparison in _COMPARISONS:
            function = functools.partial(_compare_and_combine, _COMPARISONS[comparison], _OPERATIONS[logic])
        case _:
            raise Fault("an unknown instruction")
    return function, TYPES[kind]


def _compare_and_combine(compare, combine, a, b, predicate):
    return combine(compare(a, b), predicate)


def multiply_accumulate(a, b, c, dtype):
    """`mma.m16n8k16`: each warp's a @ b + c, from lists of 4, 2 and 4 registers.

    Across a warp, a register of 16-bit pairs holds an 8 x 8 matrix, row by row. Those of `b` are transposed.
    Two registers of `c` together hold such a matrix in float32.
    """
    a0, a1, a2, a3, b0, b1 = np.stack([*a, *b]).view(dtype).astype(np.float32).reshape(6, -1, 8, 8)
    upper = a0 @ b0.mT + a2 @ b1.mT
    lower = a1 @ b0.mT + a3 @ b1.mT
    products = [*upper.reshape(-1, 2).T, *lower.reshape(-1, 2).T]
    return [product + addend for product, addend in zip(products, c, strict=True)]
